"""Reverse-mode differentiation of values, which applies each primitive's gradient rule from the outputs back."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from kernelrt.dtypes import OBJECT, is_float
from kernelrt.errors import UnsupportedError
from kernelrt.graph.core import basic as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core import value as values
from kernelrt.graph.core.scope import get_current_scope

if TYPE_CHECKING:
    from kernelrt.graph.core.value import Value

MAX_RECOMPUTE_DEPTH = 12
"""The longest chain of elementwise operations that is recomputed rather than stored. A GELU has about six."""


def get_sources(value: Value) -> Sequence[Value]:
    """Return the values from which `value` is computed, either by a kernel or by a host call between two segments."""
    call = get_current_scope().host_calls.get(value.op.slot) if isinstance(value.op, P.Input) else None
    return value.inputs if call is None else call[1]


def format_origin_nodes(value: Value) -> str:
    call = get_current_scope().host_calls.get(value.op.slot) if isinstance(value.op, P.Input) else None
    return " or ".join(map(repr, value.origins)) if call is None else repr(call[0])


def find_values_between(inputs: Collection[Value], outputs: Collection[Value]) -> list[Value]:
    """Return `inputs` and the values on paths from them to `outputs`, in topological order."""
    reached = dict.fromkeys(inputs)
    for value in values.sort_topologically(outputs, lambda value: value in inputs or value.is_constant, get_sources):
        if any(source in reached for source in get_sources(value)):
            reached.setdefault(value)
    return list(reached)


def backpropagate(upstream: Mapping[Value, Value], inputs: Sequence[Value]) -> list[Value | None]:
    """Return the gradient for each of `inputs`, or None where it is zero.

    `upstream` maps each output to its own gradient. Raises UnsupportedError if a primitive between an input and an
    output has no gradient rule.
    """
    scope, saved_origins = get_current_scope(), get_current_scope().origins
    varying = dict.fromkeys(inputs)
    for value in find_values_between(varying, upstream)[len(varying) :]:
        if (is_float(value.dtype) or value.dtype == OBJECT) and any(x in varying for x in get_sources(value)):
            varying[value] = None
    rematerialiser, accumulator = _Rematerialiser(list(upstream), set(inputs)), _GradientAccumulator()
    for value, seed in upstream.items():
        accumulator.add(value, seed)
    for value in reversed(list(varying)[len(set(inputs)) :]):
        scope.origins = value.origins
        if (gradient := accumulator.pop_total(value)) is None:
            continue
        if isinstance(value.op, P.Slice) and accumulator.add_slice(value, value.op, gradient):
            continue
        contributions = value.op.compute_gradients(
            gradient, rematerialiser.rematerialise(value), *map(rematerialiser.rematerialise, value.inputs)
        )
        if contributions is None:
            raise UnsupportedError(
                f"node {format_origin_nodes(value)} has no gradient, but lies between a weight and the loss"
            )
        for operand, contribution in zip(value.inputs, contributions, strict=False):
            if contribution is not None and operand in varying:
                accumulator.add(operand, contribution)
    scope.origins = saved_origins
    gradients = {x: accumulator.pop_total(x) for x in set(inputs)}
    return [gradients[x] for x in inputs]


def find_gradient_blocker(source: Value, outputs: Collection[Value]) -> Value | None:
    """Return the first value between `source` and `outputs` that is piecewise constant or not a float, or None.

    This explains why no gradient reaches `source`.
    """
    path = find_values_between([source], outputs)[1:]
    step_functions = [P.Elementwise(name) for name in ("floor", "ceil", "round")]
    blocks_gradient = (not is_float(v.dtype) or v.op in step_functions for v in path)
    return next(itertools.compress(path, blocks_gradient), None)


class _GradientAccumulator:
    """Collects the contributions to each value's gradient during the backward pass."""

    def __init__(self) -> None:
        self._contributions: dict[Value, list[Value]] = defaultdict(list)
        self._slice_gradients: dict[Value, list[tuple[int, int, int, Value]]] = defaultdict(list)

    def add(self, value: Value, gradient: Value) -> None:
        self._contributions[value].append(F.require_shape(gradient, value.shape))

    def add_slice(self, value: Value, slice_op: P.Slice, gradient: Value) -> bool:
        """Record the `gradient` of `value`, the result of `slice_op`. Return False if it is strided or symbolic.

        `pop_total` concatenates these gradients, since padding each of n slices to full size takes n times the work.
        """
        if slice_op.step != 1 or not isinstance(slice_op.start, int) or not isinstance(slice_op.extent, int):
            return False
        self._slice_gradients[value.inputs[0]].append((slice_op.axis, slice_op.start, slice_op.extent, gradient))
        return True

    def pop_total(self, value: Value) -> Value | None:
        """Remove the contributions to the gradient of `value` and return their sum, or None if there are none."""
        slices = sorted(self._slice_gradients.pop(value, []), key=lambda entry: entry[:3])
        for axis, axis_slices in itertools.groupby(slices, operator.itemgetter(0)):
            # Each layer is a run of slices that do not overlap, so they can be concatenated.
            layers: list[tuple[list[Value], int]] = []
            for _, start, extent, gradient in axis_slices:
                layer_index = next((index for index, (_, end) in enumerate(layers) if end <= start), None)
                parts, end = ([], 0) if layer_index is None else layers.pop(layer_index)
                layers.append(([*parts, F.pad_axis(gradient, axis, start - end, 0)], start + extent))
            for parts, end in layers:
                self.add(value, F.pad_axis(F.concat(parts, axis), axis, 0, value.shape[axis] - end))
        contributions = self._contributions.pop(value, None)
        return functools.reduce(operator.add, contributions) if contributions else None


class _Rematerialiser:
    """Supplies the forward values that the backward pass reads.

    The forward pass never stores a value that only elementwise operations read, so such a value is recomputed from
    stored ones.
    """

    def __init__(self, outputs: Sequence[Value], inputs: Collection[Value]) -> None:
        order = values.sort_topologically(outputs, lambda value: value.is_constant or value in inputs)
        stored = {P.get_base(x) for value in order if not _is_cheap_to_recompute(value) for x in value.inputs}
        self._depths: dict[Value, int] = {}
        for value in order:
            if _is_cheap_to_recompute(value) and value not in stored and value not in inputs and not value.is_constant:
                depth = max(self._depths.get(x, 0) for x in value.inputs) + (not isinstance(value.op, P.Remap))
                if 0 < depth <= MAX_RECOMPUTE_DEPTH:
                    self._depths[value] = depth
        self._recomputed: dict[Value, Value] = {}

    def rematerialise(self, value: Value) -> Value:
        """Return a recomputed copy of `value` if the forward pass would not store it, and otherwise `value` itself."""
        if value not in self._depths:
            return value
        scope, origins = get_current_scope(), get_current_scope().origins
        for dependency in values.sort_topologically([value], lambda x: x in self._recomputed or x not in self._depths):
            scope.origins = dependency.origins
            if dependency not in self._depths:
                # The alias keeps the copies distinct from the originals, so they fuse into the backward pass.
                self._recomputed[dependency] = dependency if dependency.is_constant else P.Alias()(dependency)
            elif dependency not in self._recomputed:
                self._recomputed[dependency] = dependency.op(*(self._recomputed[x] for x in dependency.inputs))
        scope.origins = origins
        return self._recomputed[value]


def _is_cheap_to_recompute(value: Value) -> bool:
    return isinstance(value.op, P.Elementwise | P.Cast | P.Remap) and value.op not in (P.COPY, P.STORE)
