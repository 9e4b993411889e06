"""Infers the dtypes of each user node without lowering, so that a device can decide whether to decline it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, INT64, OBJECT, is_float
from kernelrt.errors import Error
from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.graph.custom.definition import CustomOperator
from kernelrt.graph.model.function_bodies import bind_attributes
from kernelrt.graph.model.onnx_export import export_node, export_type
from kernelrt.graph.model.onnx_import import import_type
from kernelrt.graph.model.schemas import find_schema
from kernelrt.graph.operators.registry import OperatorName, find_operator
from kernelrt.graph.weights import Weight
from kernelrt.lazy_imports import onnx

UNKNOWN = TensorSpec("")


@attrs.frozen(eq=False)
class TypedNode:
    node: Node
    dtypes: Mapping[str, np.dtype]
    """The known dtypes of the node's inputs and outputs. A sequence, map or optional counts as `object`."""
    inner: Sequence[TypedNode]
    """The nodes of this node's subgraphs, or of the model function that it calls."""

    def walk(self) -> Iterator[TypedNode]:
        yield self
        for inner in self.inner:
            yield from inner.walk()


def infer_node_dtypes(graph: KernelGraph) -> list[TypedNode]:
    """Return the nodes of `graph` with their dtypes. `check_supported` must have rejected recursive functions."""
    return _infer_graph_types(graph, {}, graph.functions)[0]


def _infer_graph_types(
    graph: KernelGraph, input_types: Mapping[str, TensorSpec], functions: Mapping[OperatorName, KernelGraph]
) -> tuple[list[TypedNode], list[TensorSpec]]:
    """Return the typed nodes of `graph` and the types of its outputs, with `input_types` overriding its inputs."""
    types = {spec.name: spec for spec in graph.inputs} | {name: x for name, x in input_types.items() if _is_known(x)}
    types |= {name: TensorSpec(name, weight.dtype) for name, weight in graph.weights.items()}
    typed = []
    for node in graph.nodes:
        inner, results = _infer_node_types(node, types, functions)
        types.update((name, result) for name, result in zip(node.outputs, results, strict=False) if name)
        used = {name: types.get(name, UNKNOWN) for name in (*node.reads, *node.outputs)}
        dtypes = {name: x.dtype if x.container is None else OBJECT for name, x in used.items()}
        typed.append(TypedNode(node, {name: x for name, x in dtypes.items() if x is not None}, inner))
    return typed, [types.get(spec.name, UNKNOWN) for spec in graph.outputs]


def _infer_node_types(
    node: Node, types: Mapping[str, TensorSpec], functions: Mapping[OperatorName, KernelGraph]
) -> tuple[list[TypedNode], list[TensorSpec]]:
    operands = [types.get(name, UNKNOWN) for name in node.inputs]
    if body := functions.get((node.domain, node.op_type)):
        input_types = {spec.name: operand for spec, operand in zip(body.inputs, operands, strict=False)}
        return _infer_graph_types(bind_attributes(body, {**body.defaults, **node.attributes}), input_types, functions)
    if not node.subgraphs:
        return [], _infer_output_types(node, operands)
    if node.op_type == "Loop":
        operands = [TensorSpec("", INT64), TensorSpec("", BOOL), *operands[2:]]
    captured = {name: types.get(outer, UNKNOWN) for name, outer in zip(node.captured_names, node.captures, strict=True)}
    inner: list[TypedNode] = []
    for body in node.subgraphs:
        # Inputs are matched from the end, because those that only the node or only its body has come first.
        input_types = {spec.name: operand for spec, operand in zip(body.inputs[::-1], operands[::-1], strict=False)}
        nodes, results = _infer_graph_types(body, captured | input_types, functions)
        inner += nodes
    if node.op_type == "SequenceMap":
        return inner, [_to_sequence_spec(result) for result in results]
    return inner, results[1:] if node.op_type == "Loop" else results


def _infer_output_types(node: Node, operands: Sequence[TensorSpec]) -> list[TensorSpec]:
    if node.op_type == "Constant" and isinstance(value := node.attributes.get("value"), Weight):
        return [TensorSpec("", value.dtype)]
    if isinstance(operator := find_operator(node), CustomOperator):
        return [
            TensorSpec("", dtype) for dtype in operator.resolve_output_dtypes(node, next(iter(operands), UNKNOWN).dtype)
        ]
    if schema := find_schema(node.domain, node.op_type, node.version):
        # A node that ONNX cannot type may still be valid. If it is not, lowering reports the error.
        with contextlib.suppress(Error, ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            shapeless = [export_type(attrs.evolve(operand, shape=None)) for operand in operands]
            types = dict(zip(node.inputs, shapeless, strict=True))
            output_types = onnx.shape_inference.infer_node_outputs(schema, export_node(node), types)
            return [import_type(name, output_types[name]) if name in output_types else UNKNOWN for name in node.outputs]
        return []
    # Nearly all operators of other domains return the float dtype of their first input.
    return [operand for operand in operands[:1] if operand.dtype is not None and is_float(operand.dtype)]


def _to_sequence_spec(item: TensorSpec) -> TensorSpec:
    return import_type("", onnx.helper.make_sequence_type_proto(export_type(attrs.evolve(item, shape=None))))


def _is_known(spec: TensorSpec) -> bool:
    return spec.dtype is not None or spec.container is not None
