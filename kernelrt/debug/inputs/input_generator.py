"""Generates seeded inputs that are valid for a model."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from kernelrt.debug.inputs.shape_solver import DEFAULT_LENGTH, Dims, Shapes, choose_shapes, resolve_partial_shapes
from kernelrt.debug.inputs.value_constraints import Role, ValueConstraint, infer_input_constraints
from kernelrt.dtypes import BOOL, FLOAT32, FLOAT64, OBJECT, get_finite_range, is_integer
from kernelrt.errors import InputError
from kernelrt.formatting import format_byte_count
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.model.kernel_graph import ModelSource
from kernelrt.graph.model.onnx_import import import_type
from kernelrt.graph.model.schemas import find_schema
from kernelrt.runtime.feed_validation import get_required_inputs

MAX_GENERATED_BYTES = 4 << 30
"""The limit on generated inputs. A larger request is probably a typo, and would take minutes to generate."""

MAX_PARAMETER_ELEMENTS = 3
"""A float input with at most this many elements is treated as a scale or threshold, and gets values in (0, 1)."""

SEQUENCE_LENGTH = 2
WORDS = np.array(["the", "a", "of", "kernel", "runs", "graph", "quickly", "on", "one", "device"], OBJECT)


def make_inputs(
    model: ModelSource | KernelGraph,
    dims: Dims | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    provided: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return feeds for `model`: the `provided` values, plus values generated from `seed` for the other inputs.

    `dims` sets sizes by their symbolic names in the model, and `shapes` sets complete shapes by input name. The graph
    determines the elements: indices are in range, lengths cover their axis, masks exclude nothing, and operands of
    roots and logarithms are positive.

    Raises InputError if `dims` or `shapes` conflict with the model, if an input's dtype or rank is unknown, or if the
    generated inputs would exceed 4 GiB.
    """
    graph, provided = model if isinstance(model, KernelGraph) else KernelGraph.from_onnx(model), dict(provided or {})
    partial_shapes = resolve_partial_shapes(graph, dims or {}, shapes or {}, provided)
    missing = [spec for spec in get_required_inputs(graph) if spec.name not in provided]
    if not missing:
        return provided
    for spec in missing:
        if spec.container is not None:
            provided[spec.name] = _generate_container(spec.container, np.random.default_rng(seed))
        elif spec.dtype is None or partial_shapes[spec.name] is None:
            attribute, suggested_fix = (
                ("dtype", "a file") if spec.dtype is None else ("rank", "its shape with --shape, or a file")
            )
            raise InputError(
                f"the model does not declare the {attribute} of input {spec.name!r}; provide {suggested_fix}"
            )
    input_shapes, segment = choose_shapes(graph, partial_shapes, provided)
    tensors = {spec.name: np.dtype(spec.dtype) for spec in missing if spec.container is None}
    if (
        nbytes := sum(math.prod(input_shapes[name]) * dtype.itemsize for name, dtype in tensors.items())
    ) > MAX_GENERATED_BYTES:
        raise InputError(
            f"generated inputs would take {format_byte_count(nbytes)}, "
            f"but at most {format_byte_count(MAX_GENERATED_BYTES)} is allowed"
        )
    constraints = {} if segment is None else infer_input_constraints(segment)
    feeds, parameters = {}, _find_formal_parameters(graph, tensors)
    for slot, name in enumerate(spec.name for spec in graph.inputs if spec.name in provided or spec.name in tensors):
        if name in provided:
            feeds[name] = provided[name]
            continue
        # Each input has its own generator, so that providing or resizing one input changes no other.
        rng = np.random.default_rng([seed, *name.encode(errors="replace")])
        feeds[name] = _generate_tensor(
            tensors[name], input_shapes[name], constraints.get(slot, ValueConstraint(Role.UNTRACED)), rng
        )
        if ("Reshape", "shape") in parameters[name]:
            feeds[name].flat[:1] = -1
        elif any(parameter in ("axis", "axes") for _, parameter in parameters[name]):
            feeds[name].flat = np.arange(feeds[name].size)
    return feeds | provided


def _find_formal_parameters(graph: KernelGraph, names: Collection[str]) -> dict[str, set[tuple[str, str]]]:
    """Map each input in `names` to the (op_type, ONNX formal parameter) pairs that read it.

    This identifies shape and axis operands, which no longer appear as operands after lowering.
    """
    parameters: dict[str, set[tuple[str, str]]] = {name: set() for name in names}
    for node in (node for node in graph.nodes if parameters.keys() & node.inputs):
        schema = find_schema(node.domain, node.op_type, node.version)
        for name, formal in zip(node.inputs, schema.inputs if schema else (), strict=False):
            parameters.get(name, set()).add((node.op_type, formal.name))
    return parameters


def format_types(tensors: Mapping[str, Any] | None) -> dict[str, str]:
    """Format the type of each of `tensors`, such as "float32[1, 3]", or "list" for a sequence."""
    return {
        name: f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else type(x).__name__.lower()
        for name, x in (tensors or {}).items()
    }


def _generate_tensor(
    dtype: np.dtype, shape: tuple[int, ...], constraint: ValueConstraint, rng: np.random.Generator
) -> np.ndarray:
    role, is_integral = constraint.role, is_integer(dtype)
    dtype_max = int(get_finite_range(dtype)[1]) if is_integral else 2**24
    max_value = dtype_max if constraint.max_index is None else max(min(constraint.max_index, dtype_max), 0)
    elements: Any
    if dtype == OBJECT:
        return np.array(rng.choice(WORDS, shape), OBJECT)
    if dtype == BOOL:
        elements = Role.INVERTED_MASK not in role
    elif constraint.length is not None and (is_integral or len(shape) <= 1):
        elements = min(max(constraint.length, 0), max_value)
    elif Role.UNTRACED in role and (is_integral or constraint.max_index is not None):
        elements = min(1, max_value)
    elif constraint.max_index is not None:
        elements = rng.integers(min(Role.POSITIVE in role, max_value), max_value, shape, endpoint=True)
    elif is_integral and dtype.itemsize == 1 and len(shape) > 2 and not role & (Role.POSITIVE | Role.INVERTED_MASK):
        elements = rng.integers(int(get_finite_range(dtype)[0]), dtype_max, shape, np.int16, endpoint=True)  # an image
    elif role & (Role.MASK | Role.INVERTED_MASK):
        elements = Role.INVERTED_MASK not in role
    elif is_integral:
        elements = rng.integers(1, min(dtype_max, 9), shape, np.int8, endpoint=True)
    else:
        sample_dtype: Any = FLOAT64 if dtype == FLOAT64 else FLOAT32
        if role & (Role.POSITIVE | Role.ABOVE_ONE) or math.prod(shape) <= MAX_PARAMETER_ELEMENTS:
            elements = (Role.ABOVE_ONE in role) + 0.5 + 0.45 * rng.random(shape, sample_dtype)
        else:
            return np.asarray(rng.standard_normal(shape, sample_dtype)).astype(dtype, copy=False)
    return np.broadcast_to(elements, shape).astype(dtype, order="C")


def _generate_container(declared: onnx.TypeProto, rng: np.random.Generator) -> Any:
    if declared.HasField("sequence_type"):
        return [_generate_container(declared.sequence_type.elem_type, rng) for _ in range(SEQUENCE_LENGTH)]
    if declared.HasField("tensor_type"):
        spec: TensorSpec = import_type("", declared)
        sizes = (None,) if spec.shape is None else spec.shape
        shape = tuple(size if isinstance(size, int) else DEFAULT_LENGTH for size in sizes)
        return _generate_tensor(
            FLOAT32 if spec.dtype is None else spec.dtype, shape, ValueConstraint(Role.UNTRACED), rng
        )
    return {} if declared.HasField("map_type") else None
