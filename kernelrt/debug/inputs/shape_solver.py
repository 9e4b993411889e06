"""Chooses values for a model's dynamic dimensions that satisfy the shape constraints of all its nodes."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.debug.inputs.value_constraints import get_index_extents, infer_max_elements, list_lowered_values
from kernelrt.errors import Error, InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.lowering.driver import Lowering
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.shape_constraints import RELATIONS, Guard
from kernelrt.graph.sizes import create_size_evaluator, get_symbols
from kernelrt.runtime.feed_validation import get_required_inputs

type Dims = Mapping[str, int]
type Shapes = Mapping[str, Sequence[int]]
type PartialShapes = dict[str, tuple[int | str | None, ...] | None]
type FreeDimension = str | tuple[str, int]
"""A dimension whose size must be chosen: its symbolic name, or (input name, axis) if it has none."""

DEFAULT_BATCH_SIZE, DEFAULT_LENGTH, DEFAULT_IMAGE_SIZE = 1, 16, 224

MIN_SIZE_CANDIDATES = (1, 32, 256, 1024, 16384)
"""Lower bounds tried in order for non-batch sizes. Strided layers need powers of two, and audio many samples."""

MAX_REPAIR_DISTANCE = 2048
"""How far a size may move to satisfy one guard. Beyond that, the next of MIN_SIZE_CANDIDATES is tried."""

MAX_REPAIRS = 16
"""Guards repeat from layer to layer, so a model that needs more repairs than this has an unsatisfiable guard."""


def resolve_partial_shapes(
    graph: KernelGraph, dims: Dims, shapes: Shapes, provided: Mapping[str, Any] | None = None
) -> PartialShapes:
    """Return each input's shape as far as `graph`, `dims`, `shapes` and the `provided` arrays determine it."""
    specs = {spec.name: spec for spec in graph.inputs}
    names = list(dict.fromkeys(size for spec in graph.inputs for size in spec.shape or () if _is_dimension_name(size)))
    dims = {_match_name(names, name, "size"): size for name, size in dims.items()}
    complete_shapes = {_match_name(list(specs), name, "input"): tuple(shape) for name, shape in shapes.items()}
    for name, array in (provided or {}).items():
        if (
            name in specs
            and isinstance(array, np.ndarray)
            and complete_shapes.setdefault(name, array.shape) != array.shape
        ):
            raise InputError(
                f"input {name!r} has shape {list(array.shape)}, but {list(complete_shapes[name])} was requested"
            )
    inferred: dict[Any, int] = {}
    for name, shape in complete_shapes.items():
        declared = shape if specs[name].shape is None else specs[name].shape or ()
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(isinstance(size, int) and size != n for size, n in pairs):
            raise InputError(f"input {name!r} is {specs[name].type_text}, and cannot be {list(shape)}")
        for size, n in pairs:
            if isinstance(size, str) and dims.get(size, n) != n:
                raise InputError(f"input {name!r} is {list(shape)}, so {size} is {n} and cannot be {dims[size]}")
            inferred |= {size: n} if _is_dimension_name(size) and size not in inferred else {}
    known: dict[Any, int] = inferred | dims
    return {
        name: complete_shapes.get(name, spec.shape and tuple(known.get(size, size) for size in spec.shape))
        for name, spec in specs.items()
    }


def _is_dimension_name(size: object) -> bool:
    """Return whether `size` is a symbolic name. "?" is not, because exporters use it for unrelated dimensions."""
    return isinstance(size, str) and any(map(str.isalnum, size))


def _match_name(names: Sequence[Any], prefix: str, kind: str) -> str:
    """Return the entry of `names` that equals `prefix`, or else the only entry that starts with it."""
    matches = [prefix] if prefix in names else [name for name in names if name.startswith(prefix)]
    if len(matches) != 1:
        problem = "is ambiguous: it matches" if matches else f"matches no {kind} of the model, which has"
        raise InputError(f"{prefix!r} {problem} {', '.join(map(repr, matches or names)) or 'none with a name'}")
    return str(matches[0])


def choose_shapes(
    graph: KernelGraph, partial_shapes: PartialShapes, provided: Mapping[str, Any]
) -> tuple[dict[str, tuple[int, ...]], LoweredSegment | None]:
    """Return the shape of every tensor input, and the graph's first segment lowered at those shapes.

    If no candidate is valid, return the one that passed the most checks, so that a run reports the error.
    """
    input_specs = [attrs.evolve(spec, shape=partial_shapes[spec.name]) for spec in _get_runtime_inputs(graph, provided)]
    # Each attempt starts with the number of checks that it passed.
    attempts: list[tuple[int, dict[str, tuple[int, ...]], LoweredSegment | None]] = []
    for sizes in _generate_candidates(graph, input_specs):
        shapes = {
            spec.name: tuple(sizes.get(key, key) for key in _get_dimension_keys(spec))
            for spec in input_specs
            if not spec.container
        }
        attempts.append((0, shapes, None))
        placeholders = [
            provided.get(s.name) if s.container else _create_placeholder(s, shapes[s.name], provided)
            for s in input_specs
        ]
        try:
            segment = _start_lowering(graph, input_specs).lower_next_segment(dict(enumerate(placeholders)))
        except InputError:
            continue
        except Error:
            break
        hints: list[Any] = segment.scope.assumptions.hints
        is_valid = all(_is_satisfied(guard, hints) for guard in _collect_index_guards(segment))
        if is_valid and not any(_is_satisfied(Guard(value.size, "=="), hints) for value in segment.outputs.values()):
            return shapes, segment
        attempts.append((1 + is_valid, shapes, segment))
    return max(attempts, key=lambda attempt: attempt[0])[1:]


def _get_runtime_inputs(graph: KernelGraph, provided: Mapping[str, Any]) -> list[TensorSpec]:
    required = {spec.name for spec in get_required_inputs(graph)}
    return [spec for spec in graph.inputs if spec.name in required or spec.name in provided]


def _create_placeholder(spec: TensorSpec, shape: tuple[int, ...], provided: Mapping[str, Any]) -> np.ndarray:
    """Create an array of `shape` without storage, which suffices because lowering a first segment reads no elements."""
    dtype = np.asarray(provided[spec.name]).dtype if spec.dtype is None else spec.dtype
    try:
        return np.broadcast_to(np.zeros((), dtype), shape)
    except ValueError:
        raise InputError(f"input {spec.name!r} cannot be as large as {list(shape)}") from None


def _start_lowering(graph: KernelGraph, input_specs: Sequence[TensorSpec]) -> Lowering:
    return Lowering.from_graph(graph, input_specs, graph.output_names)


def _get_dimension_keys(spec: TensorSpec) -> list[Any]:
    """Return, for each axis of `spec`, its static size or its FreeDimension."""
    sizes = enumerate(spec.shape or ())
    return [size if isinstance(size, int) or _is_dimension_name(size) else (spec.name, axis) for axis, size in sizes]


def _choose_default_sizes(input_specs: Sequence[TensorSpec]) -> dict[FreeDimension, int]:
    default_sizes: dict[FreeDimension, int] = {}
    for spec in input_specs:
        keys = _get_dimension_keys(spec)
        is_image = len(keys) == 4 and sum(not isinstance(key, int) for key in keys[1:]) >= 2
        is_time_first = len(keys) == 3 and keys[1] == 1 and isinstance(keys[2], int)
        for axis, key in enumerate(keys):
            if not isinstance(key, int):
                is_batch = axis == 0 and len(keys) > 1 and not is_time_first
                size = DEFAULT_BATCH_SIZE if is_batch else DEFAULT_IMAGE_SIZE if is_image else DEFAULT_LENGTH
                default_sizes[key] = min(size, default_sizes.get(key, size))
    return default_sizes


def _generate_candidates(graph: KernelGraph, input_specs: Sequence[TensorSpec]) -> Iterator[dict[Any, Any]]:
    """Yield candidate sizes for the free dimensions of `input_specs`, starting with the defaults."""
    yield (default_sizes := _choose_default_sizes(input_specs))
    tried, guards = [default_sizes], _collect_guards(graph, input_specs) if default_sizes else []
    keys = [
        key for spec in input_specs for key in _get_dimension_keys(spec)
    ]  # lowering numbers its symbols in this order
    for min_size in MIN_SIZE_CANDIDATES:
        larger = {
            key: size if size == DEFAULT_BATCH_SIZE else max(size, min_size) for key, size in default_sizes.items()
        }
        for sizes in (larger, _repair_sizes(larger, guards, keys)):
            if sizes not in tried:
                tried.append(sizes)
                yield sizes


def _collect_guards(graph: KernelGraph, input_specs: Sequence[TensorSpec]) -> list[Guard]:
    """Return the guards on the sizes of `input_specs` that lowering can derive without concrete sizes."""
    if any(spec.shape is None or spec.dtype is None for spec in input_specs):
        return []
    try:
        segment = _start_lowering(graph, input_specs).lower_next_segment(None)
    except Error:
        return []
    return [guard for guard in (*segment.guards, *_collect_index_guards(segment)) if guard.relation != "!="]


def _collect_index_guards(segment: LoweredSegment) -> list[Guard]:
    """Return guards that keep generated positions, such as a Range, in bounds. Otherwise only a run checks them."""
    values = list_lowered_values(segment)
    max_elements = infer_max_elements(values)
    pairs = (pair for value in values for pair in get_index_extents(value))
    return [Guard(extent - 1 - max_elements[index], ">=") for index, extent in pairs if index in max_elements]


def _is_satisfied(guard: Guard, symbols: Sequence[int]) -> bool:
    return bool(RELATIONS[guard.relation](create_size_evaluator(symbols)(guard.size), 0))


def _repair_sizes(
    sizes: dict[FreeDimension, int], guards: Sequence[Guard], keys: Sequence[Any]
) -> dict[FreeDimension, int]:
    """Return `sizes` adjusted to satisfy `guards`.

    For each failing guard, the dimension that the fewest inputs share moves to the nearest value that satisfies it.
    """
    use_counts, remaining = collections.Counter(keys), list(guards)

    def is_satisfied_by(guard: Guard, sizes: Mapping[Any, int]) -> bool:
        return _is_satisfied(guard, [sizes.get(key, key) for key in keys])

    for _ in range(MAX_REPAIRS):
        if (violated := next((guard for guard in remaining if not is_satisfied_by(guard, sizes)), None)) is None:
            break
        movable = dict.fromkeys(keys[index] for index in sorted(s.index for s in get_symbols(violated.size)))
        candidates = (
            sizes | {key: size}
            for key in sorted(
                (key for key in movable if key in sizes), key=lambda k: (sizes[k] == DEFAULT_BATCH_SIZE, use_counts[k])
            )
            for distance in range(1, MAX_REPAIR_DISTANCE)
            for size in (sizes[key] + distance, sizes[key] - distance)
            if size > 0
        )
        if (
            repaired := next((candidate for candidate in candidates if is_satisfied_by(violated, candidate)), None)
        ) is None:
            remaining.remove(violated)
        sizes = repaired or sizes
    return sizes
