"""Emits a fused step's formula at a point of its loop nest. All kernels use it for their elementwise operations."""

import itertools
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, INT32, INT64
from kernelrt.graph.fusion.fused_step import (
    REQUIRE,
    Access,
    AnchorResult,
    Apply,
    Formula,
    Lookup,
    Position,
    Reduction,
    ScalarConstant,
    Term,
)
from kernelrt.graph.views import Axis, View
from kernelrt.kernel.language import CACHE_LINE, Int, LaneRange, Pointer, Val
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import BAD_INDEX, KernelInvocation
from kernelrt.plan.status import FAILED_REQUIREMENT_BASE


def get_operands(term: Term) -> tuple[int, ...]:
    return term.operands if isinstance(term, Apply | Reduction | Lookup) else ()


def collect_views(formula: Formula) -> list[View]:
    viewed = (term for term in formula.terms if isinstance(term, Access | Lookup | Position))
    return list(dict.fromkeys([formula.destination.view, *(term.view for term in viewed)]))


def compute_varying_axes(formula: Formula) -> list[frozenset[int]]:
    """Return, for each term of `formula`, the axes along which its value varies."""
    result: list[frozenset[int]] = []
    for term in formula.terms:
        axes = set().union(*(result[operand] for operand in get_operands(term)))
        if isinstance(term, Access | Lookup | Position):
            axes |= {axis for axis in range(len(formula.shape)) if term.view.get_stride(axis) != 0}
        elif isinstance(term, AnchorResult):
            axes = set(range(len(formula.shape)))
        result.append(frozenset(axes - set(formula.reduced_axes) if isinstance(term, Reduction) else axes))
    return result


def estimate_term_cycles(term: Term) -> int:
    """Estimate the cycles that `term` takes for one vector."""
    return (
        scalar_ops.estimate_cycles(term.op) if isinstance(term, Apply) else 0 if isinstance(term, ScalarConstant) else 1
    )


def compute_axis_offset(call: KernelInvocation, axis: Axis, coordinate: Int) -> Int:
    """Return the element offset of `coordinate`, a scalar or a vector, along the possibly nested `axis`."""
    coordinates = call.k.unravel_index(coordinate, [call.size(mode.extent) for mode in axis])
    return sum(
        position * call.size(mode.stride) for position, mode in zip(coordinates, axis, strict=True) if mode.stride != 0
    )


def locate(call: KernelInvocation, access: Access, *coordinates: Int) -> Pointer:
    """Return the address of the element of `access` at the leading `coordinates`, with the other coordinates at 0."""
    offsets = (
        compute_axis_offset(call, axis, position) for axis, position in zip(access.view.axes, coordinates, strict=False)
    )
    return call.get_address(access.address, access.dtype) + sum(offsets)


def load_along_axis(call: KernelInvocation, first: Pointer, axis: Axis, lanes: int, mask: Val) -> Val:
    """Load a vector from `first` along `axis`, which must not be nested. Load a scalar if the axis is broadcast."""
    if not axis or axis[0].stride == 0:
        return first.load()
    return first.load_strided(call.size(axis[0].stride), lanes, mask)


@attrs.frozen(eq=False)
class FormulaEmitter:
    """Emits a formula with some of its axes fixed, one of which may be vectorised.

    Fixing an axis returns a new emitter, so values that are emitted inside a loop are never used outside it.
    """

    call: KernelInvocation
    formula: Formula
    varying_axes: Sequence[frozenset[int]]
    pointers: Mapping[int, Pointer]
    offsets: Mapping[View, Int]
    values: dict[int, Val] = attrs.Factory(dict)
    fixed_axes: frozenset[int] = frozenset()
    lane_axis: int | None = None
    lane_range: LaneRange = attrs.Factory(lambda: LaneRange(0))

    @staticmethod
    def from_formula(call: KernelInvocation, formula: Formula) -> FormulaEmitter:
        accesses = [formula.destination, *(term for term in formula.terms if isinstance(term, Access | Lookup))]
        pointers = {access.address: call.get_address(access.address, access.dtype) for access in accesses}
        offsets = {view: call.size(view.offset) for view in collect_views(formula)}
        return FormulaEmitter(call, formula, compute_varying_axes(formula), pointers, offsets)

    def fix_axes(self, coordinates: Mapping[int, Int]) -> FormulaEmitter:
        """Return an emitter in which each axis in `coordinates` is fixed at its coordinate."""
        offsets = {
            view: offset
            + sum(compute_axis_offset(self.call, view.axes[axis], position) for axis, position in coordinates.items())
            for view, offset in self.offsets.items()
        }
        return attrs.evolve(
            self, offsets=offsets, values=dict(self.values), fixed_axes=self.fixed_axes | set(coordinates)
        )

    def vectorise(self, axis: int, lane_range: LaneRange) -> FormulaEmitter:
        """Return an emitter whose lanes cover `lane_range` along `axis`."""
        return attrs.evolve(
            self, values=dict(self.values), fixed_axes=self.fixed_axes | {axis}, lane_axis=axis, lane_range=lane_range
        )

    def hoist_invariants(self, term_index: int = -1) -> FormulaEmitter:
        """Emit the subexpressions of term `term_index` that vary only along fixed axes, and return this emitter."""
        ready: set[int] = set(self.values)
        for needed in self._find_missing_terms(term_index):
            term = self.formula.terms[needed]
            if (
                self.varying_axes[needed] <= self.fixed_axes
                and ready >= set(get_operands(term))
                and not isinstance(term, Reduction | AnchorResult)
            ):
                self.evaluate(needed)
                ready.add(needed)
        return self

    def _find_missing_terms(self, term_index: int) -> list[int]:
        required = {term_index % len(self.formula.terms)}
        for candidate in range(max(required), -1, -1):
            if candidate in required and candidate not in self.values:
                required.update(get_operands(self.formula.terms[candidate]))
        return sorted(required - set(self.values))

    def evaluate(self, term_index: int = -1) -> Val:
        """Emit term `term_index`, by default the result, and any of its operands not yet emitted. Return its value."""
        for needed in self._find_missing_terms(term_index):
            self.values[needed] = self._emit_term(self.formula.terms[needed])
        return self.values[term_index % len(self.formula.terms)]

    def store(self, produced: Val | None = None) -> None:
        """Store the formula's result. `produced` is the anchor's output at this point, if there is an anchor."""
        if produced is not None:
            self.values[self.formula.terms.index(AnchorResult(produced.dtype))] = produced
        destination, result = self.formula.destination, self.evaluate()
        pointer, stride = self._locate_lanes(destination)
        if stride is None:
            pointer.scatter(self._compute_lane_offsets(destination.view), result, self.lane_range.mask)
        elif isinstance(stride, int) and stride == 0:
            pointer.store(result[0])
        else:
            pointer.store_strided(stride, result.splat(self.lane_range.lanes), self.lane_range.mask)

    def prefetch(self) -> None:
        """Prefetch the current lanes of the result and of each operand of the same size, such as a residual."""
        nontrivial_axes = frozenset(axis for axis, size in enumerate(self.formula.shape) if size != 1)
        full_size_operands = [
            term
            for term, axes in zip(self.formula.terms, self.varying_axes, strict=True)
            if isinstance(term, Access) and axes >= nontrivial_axes
        ]
        for access in [*full_size_operands, self.formula.destination]:
            pointer, stride = self._locate_lanes(access)
            for lane in range(0, self.lane_range.lanes, CACHE_LINE // access.dtype.itemsize) if stride == 1 else ():
                (pointer + lane).prefetch()

    def get_address(self, access: Access | Lookup) -> Pointer:
        """Return the address of `access`, with the unfixed axes and the vectorised axis at coordinate 0."""
        return self.pointers[access.address] + self.offsets[access.view]

    def _locate_lanes(self, access: Access | Lookup) -> tuple[Pointer, Int | None]:
        """Return the address of the first lane of `access`, and the stride between lanes.

        If the vectorised axis is nested, return the base address for `_compute_lane_offsets`, and None.
        """
        pointer = self.get_address(access)
        stride = 0 if self.lane_axis is None else access.view.get_stride(self.lane_axis)
        if stride is None:
            return pointer, None
        lane_stride = self.call.size(stride)
        return pointer if stride == 0 else pointer + self.lane_range.start * lane_stride, lane_stride

    def _compute_lane_offsets(self, view: View) -> Val:
        if self.lane_axis is None or view.get_stride(self.lane_axis) == 0:
            return self.call.k.constant(0)
        coordinates = self.call.k.vector(range(self.lane_range.lanes)) + self.lane_range.start
        return self.call.k.constant(compute_axis_offset(self.call, view.axes[self.lane_axis], coordinates))

    def _load(self, access: Access | Lookup, extra_offset: Int = 0) -> Val:
        pointer, stride = self._locate_lanes(access)
        if stride is None or (isinstance(extra_offset, Val) and extra_offset.lanes > 1):
            return self.get_address(access).gather(
                (self._compute_lane_offsets(access.view) + extra_offset).splat(self.lane_range.lanes),
                self.lane_range.mask,
            )
        if isinstance(stride, int) and stride == 0:
            return (pointer + extra_offset).load()
        return (pointer + extra_offset).load_strided(stride, self.lane_range.lanes, self.lane_range.mask)

    def _emit_term(self, term: Term) -> Val:
        k, operands = self.call.k, [self.values[operand] for operand in get_operands(term)]
        match term:
            case Access():
                return self._load(term)
            case Lookup():
                return self._emit_lookup(term, operands)
            case ScalarConstant():
                return k.constant(np.frombuffer(term.data, term.dtype)[0], term.dtype)
            case Position():
                position = result = self._compute_lane_offsets(term.view) + self.offsets[term.view]
                for index, size in enumerate(term.sizes or ()):
                    result = k.select(position.eq(index), self.call.size(size), result)
                return result.astype(term.dtype)
            case Apply(op) if op == REQUIRE:
                condition, mask = operands[0], self.lane_range.mask
                with k.when((~condition if mask is None or condition.lanes == 1 else ~condition & mask).any()):
                    k.emit_return(FAILED_REQUIREMENT_BASE + self.formula.terms.index(term))
                return operands[1]
            case Apply():
                return scalar_ops.emit_primitive(term.op, *operands)
        raise AssertionError(f"the kernel must supply the value of term {term} before evaluating the formula")

    def _emit_lookup(self, lookup: Lookup, indices: list[Val]) -> Val:
        size, mask = self.call.size, self.lane_range.mask
        positions = [check_index(index, size(n), mask) for index, n in zip(indices, lookup.extents, strict=True)]
        offsets = [position * size(stride) for position, stride in zip(positions, lookup.strides, strict=True)]
        vector_axes = [axis for axis, position in enumerate(positions) if position.lanes > 1]
        pointer, stride = self._locate_lanes(lookup)
        if len(vector_axes) == 1 and lookup.strides[vector_axes[0]] == 1 and isinstance(stride, int) and stride == 0:
            row = pointer + sum(offset for offset in offsets if offset.lanes == 1)
            return gather_in_row(row, positions[vector_axes[0]], size(lookup.extents[vector_axes[0]]), mask)
        return self._load(lookup, sum(offsets))


def gather_in_row(row: Pointer, positions: Val, length: Int, mask: Val | None) -> Val:
    """Gather `positions` from `row`. Nearby positions, as in an image resize, take only a few loads and permutes."""
    k, lanes = row.k, row.k.target.count_lanes(FLOAT32)
    if not k.target.has_feature("avx512f") or row.dtype.itemsize != FLOAT32.itemsize or positions.lanes % lanes:
        return row.gather(positions, mask)
    masks = mask.split(lanes) if mask is not None else itertools.repeat(None)
    parts = zip(positions.split(lanes), masks, strict=False)
    return k.join([_gather_vector(row, part, length, active) for part, active in parts])


def _gather_vector(row: Pointer, positions: Val, length: Int, mask: Val | None) -> Val:
    k, lanes = row.k, positions.lanes
    first = k.maximum(positions[0] - lanes // 2, 0)
    permutation, result = (positions - first).astype(INT32), k.variable(k.constant(0, row.dtype).splat(lanes))

    def has_lane_outside(vector_count: int) -> Val:
        is_far = (positions - first).view(np.uint64) >= vector_count * lanes
        return (is_far if mask is None else is_far & mask).any()

    def load_permuted(start: Val) -> Val:
        load_mask = k.create_lane_mask(k.minimum(length - start, 2 * lanes), 2 * lanes)
        low, high = (row + start).view(FLOAT32).load(2 * lanes, load_mask).split(lanes)
        return k.call("llvm.x86.avx512.vpermi2var.ps.512", (FLOAT32, lanes), low, permutation, high).view(row.dtype)

    with k.when(is_wide := has_lane_outside(2)):
        with k.when(is_scattered := has_lane_outside(4)):
            result.set(row.gather(positions, mask))
        with k.when(~is_scattered):
            result.set(k.select(permutation < 2 * lanes, load_permuted(first), load_permuted(first + 2 * lanes)))
    with k.when(~is_wide):
        result.set(load_permuted(first))
    return result.get()


def check_index(index: Val, extent: Int, mask: Val | None = None) -> Val:
    """Return `index` as a nonnegative position. The kernel returns BAD_INDEX if it is out of range for `extent`."""
    k, wide = index.k, index.astype(INT64)
    position = k.select(wide < 0, wide + extent, wide) if index.dtype.kind == "i" else wide
    is_out_of_range = (position < 0) | (position >= extent)
    with k.when((is_out_of_range if mask is None or index.lanes == 1 else is_out_of_range & mask).any()):
        k.emit_return(BAD_INDEX)
    return position
