"""The kernel for fused steps without an anchor: elementwise operations, gathers, reductions, pooling and norms.

For each point of the non-reduced axes, each reduction is one sweep over the reduced axes, and a final sweep writes the
result, as in a softmax. The cheapest axis is vectorised: either along a row, or across many columns at once.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import attrs

from kernelrt.dtypes import FLOAT32, FLOAT64
from kernelrt.graph import primitives as P
from kernelrt.graph import sizes
from kernelrt.graph.fusion.fused_step import Access, Apply, Formula, Lookup, Reduction
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, greater_equal, prod, round_up
from kernelrt.kernel import loop_nest
from kernelrt.kernel.formula_emitter import (
    FormulaEmitter,
    collect_views,
    compute_varying_axes,
    estimate_term_cycles,
    get_operands,
)
from kernelrt.kernel.language import CACHE_LINE, Int, Pointer, Val
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import CHUNK_CYCLES, Kernel, KernelInvocation, kernel_for

MAX_UNROLLED_WINDOW = 9
"""A sweep over at most this many points, such as a 3×3 window, is fully unrolled."""

MIN_CACHED_TERM_CYCLES = 4
"""A term that a later sweep needs again is cached in scratch if it costs at least this many cycles."""

MIN_MEMMOVE_BYTES = 8192
"""From this length memmove is faster, because it need not read the cache lines that it overwrites."""

MIN_STRIDED_BLOCK_COLUMNS = 64
"""With strided lanes a chunk is a tile at least this wide, so that each cache line serves several rows."""


@kernel_for(None)
@attrs.frozen
class Loops(Kernel):
    @cached_property
    def formula(self) -> Formula:
        return loop_nest.simplify_loop_nest(self.work.formula)

    @cached_property
    def lanes(self) -> int:
        """The number of elements of the widest computed dtype that fit in a register, counting at most 4 bytes each."""
        varying = [t for t, axes in zip(self.formula.terms, compute_varying_axes(self.formula), strict=True) if axes]
        widest = max(term.dtype.itemsize for term in (*varying, self.formula.destination))
        return self.target.vector_bytes // min(widest, 4)

    @cached_property
    def lane_axis(self) -> int:
        return loop_nest.choose_lane_axis(self.formula, self.lanes)

    @cached_property
    def is_strided(self) -> bool:
        return any(view.get_stride(self.lane_axis) not in (0, 1) for view in collect_views(self.formula))

    @cached_property
    def is_scattered(self) -> bool:
        """Whether the formula only gathers, with one index per element. Scalar loads then beat a vector gather."""
        *indices, last = self.formula.terms
        are_per_element = (isinstance(x, Access) and x.view.covers_buffer(prod(self.formula.shape)) for x in indices)
        return isinstance(last, Lookup) and all(are_per_element)

    @cached_property
    def widths(self) -> tuple[int, ...]:
        if self.formula.shape[self.lane_axis] == 1 or self.is_scattered:
            return (1,)
        unroll = self.target.register_count // 8  # Long formulas spill a little, but gain more from the overlap.
        return (self.lanes,) if self.is_strided else (unroll * self.lanes, self.lanes)

    @cached_property
    def copy_source(self) -> Access | None:
        """The source operand, if the formula only copies contiguous rows that may be long; otherwise None."""
        (source, *others) = self.formula.terms
        is_dense = all(v.get_stride(-1) == 1 for v in collect_views(self.formula))
        is_short = isinstance(self.column_count, int) and self.column_count * source.dtype.itemsize < MIN_MEMMOVE_BYTES
        is_along_rows = is_dense and self.lane_axis == len(self.formula.shape) - 1
        return source if isinstance(source, Access) and not others and is_along_rows and not is_short else None

    @cached_property
    def row_axes(self) -> list[int]:
        return [
            axis for axis in range(len(self.formula.shape)) if axis not in (*self.formula.reduced_axes, self.lane_axis)
        ]

    @cached_property
    def row_count(self) -> Size:
        return prod(self.formula.shape[axis] for axis in self.row_axes)

    @cached_property
    def column_count(self) -> Size:
        """The extent of the vectorised axis, or 1 if that axis is reduced."""
        return 1 if self.lane_axis in self.formula.reduced_axes else self.formula.shape[self.lane_axis]

    @cached_property
    def reduction_size(self) -> Size:
        return prod(self.formula.shape[axis] for axis in self.formula.reduced_axes)

    @cached_property
    def chunk_elements(self) -> int:
        return CHUNK_CYCLES * self.lanes // loop_nest.estimate_vector_cycles(self.formula, self.lane_axis, self.lanes)

    @cached_property
    def block_columns(self) -> Size:
        column_elements = sizes.maximum(self.reduction_size * (self.row_count if self.is_strided else 1), 1)
        min_columns = sizes.maximum(
            self.chunk_elements // column_elements, MIN_STRIDED_BLOCK_COLUMNS if self.is_strided else 1
        )
        return round_up(min_columns, self.widths[0])

    @cached_property
    def block_rows(self) -> Size:
        row_elements = sizes.minimum(self.column_count, self.block_columns) * self.reduction_size
        return sizes.maximum(self.chunk_elements // sizes.maximum(row_elements, self.lanes), 1)

    @property
    def bind_time_sizes(self) -> Sequence[Size]:
        return self.block_rows, self.block_columns, ceildiv(self.column_count, self.block_columns)

    @property
    def chunk_count(self) -> Size:
        chunks = ceildiv(self.row_count, self.block_rows) * ceildiv(self.column_count, self.block_columns)
        return chunks * greater_equal(self.reduction_size, 1) if self.writes_rows else chunks

    @property
    def cycles(self) -> Size:
        return (
            prod(self.formula.shape)
            * loop_nest.estimate_vector_cycles(self.formula, self.lane_axis, self.lanes)
            // self.lanes
        )

    @cached_property
    def writes_rows(self) -> bool:
        """Whether the result varies along the reduced axes, as a softmax does and a sum does not."""
        return any(self.formula.destination.view.get_stride(axis) != 0 for axis in self.formula.reduced_axes)

    @cached_property
    def cached_terms(self) -> dict[int, int]:
        """Maps the index of each term that is cached in scratch to that of the reduction whose sweep computes it."""
        terms, varying = self.formula.terms, compute_varying_axes(self.formula)
        is_swept = [not axes.isdisjoint(self.formula.reduced_axes) for axes in varying]
        cycles: list[int] = []
        for term, is_term_swept in zip(terms, is_swept, strict=True):
            cycles.append(
                is_term_swept * (estimate_term_cycles(term) + sum(cycles[operand] for operand in get_operands(term)))
            )
        first_sweep: dict[int, int] = {}
        cached = {}
        for sweep in [*(index for index, term in enumerate(terms) if isinstance(term, Reduction)), len(terms)]:
            required = {len(terms) - 1} if sweep == len(terms) else set(get_operands(terms[sweep]))
            for term_index in (index for index in reversed(range(sweep)) if index in required and is_swept[index]):
                if first_sweep.setdefault(term_index, sweep) != sweep and cycles[term_index] >= MIN_CACHED_TERM_CYCLES:
                    cached[term_index] = first_sweep[term_index]
                elif isinstance(terms[term_index], Apply | Access):
                    required.update(get_operands(terms[term_index]))
        return cached

    @cached_property
    def cached_term_bytes(self) -> Size:
        """The scratch size of one cached term."""
        lanes = 1 if self.lane_axis in self.formula.reduced_axes else self.widths[0]
        itemsize = max((self.formula.terms[term_index].dtype.itemsize for term_index in self.cached_terms), default=0)
        return round_up(self.reduction_size * lanes * itemsize, CACHE_LINE)

    @property
    def scratch_bytes(self) -> Size:
        return len(self.cached_terms) * self.cached_term_bytes

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, size = call.k, call.size
        block_rows, block_columns = size(self.block_rows), size(self.block_columns)
        column_blocks = ceildiv(self.column_count, self.block_columns)
        row_block, column_block = (
            (call.chunk, 0) if column_blocks == 1 else k.unravel_index(call.chunk, [0, size(column_blocks)])
        )
        first_row, first_column = row_block * block_rows, column_block * block_columns
        row_stop = k.minimum(first_row + block_rows, size(self.row_count))
        column_count = (
            size(self.column_count)
            if column_blocks == 1
            else k.minimum(block_columns, size(self.column_count) - first_column)
        )
        cache_buffers = {
            term_index: call.scratch + size(i * self.cached_term_bytes)
            for i, term_index in enumerate(self.cached_terms)
        }
        emitter = FormulaEmitter.from_formula(call, self.formula)
        extents = [size(self.formula.shape[axis]) for axis in self.row_axes]
        for coordinates in k.iterate_coordinates(first_row, row_stop, extents) if extents else [[]]:
            row_emitter = emitter.fix_axes(dict(zip(self.row_axes, coordinates, strict=True)))
            if self.lane_axis in self.formula.reduced_axes:
                self._emit_sweeps(row_emitter, cache_buffers)
                continue
            uses_vectors: Val | bool = True
            if source := self.copy_source:
                start = row_emitter.fix_axes({self.lane_axis: first_column})
                nbytes = k.constant(column_count * source.dtype.itemsize)
                with k.when(~(uses_vectors := nbytes < MIN_MEMMOVE_BYTES)):
                    k.call(
                        "memmove", None, start.get_address(self.formula.destination), start.get_address(source), nbytes
                    )
            with k.when(uses_vectors):
                row_emitter.hoist_invariants()
                for lane_range in k.iterate_lanes(first_column, column_count, self.widths):
                    self._emit_sweeps(row_emitter.vectorise(self.lane_axis, lane_range), cache_buffers)

    def _emit_sweeps(self, emitter: FormulaEmitter, cache_buffers: dict[int, Pointer]) -> None:
        for term_index, term in enumerate(self.formula.terms):
            if isinstance(term, Reduction):
                emitter.values[term_index] = self._emit_reduction(emitter, term_index, term, cache_buffers)
        if not self.writes_rows:
            emitter.store()
            return
        for inner, _ in self._iterate_sweep(emitter.hoist_invariants(), len(self.formula.terms), cache_buffers):
            inner.store()

    def _emit_reduction(
        self, emitter: FormulaEmitter, term_index: int, reduction: Reduction, cache_buffers: dict[int, Pointer]
    ) -> Val:
        """Emit the sweep of `reduction`, and return its result.

        A float32 sum is added sequentially if it is short, and otherwise in float64. Either way the result is bitwise
        independent of which axis is vectorised, and a long sum does not accumulate error.
        """
        k, combine, (operand,) = emitter.call.k, scalar_ops.get_operation(reduction.name), reduction.operands
        is_along_row = self.lane_axis in self.formula.reduced_axes
        is_float32_sum = (reduction.name, reduction.dtype) == ("add", FLOAT32)
        is_short = isinstance(self.reduction_size, int) and self.reduction_size <= MAX_UNROLLED_WINDOW
        dtype = FLOAT64 if is_float32_sum and not is_short else reduction.dtype
        identity = k.constant(P.get_reduction_identity(reduction.name, dtype), dtype)
        is_by_lane = is_along_row and is_float32_sum and is_short
        widths = [1] if is_by_lane else self.widths if is_along_row else [emitter.lane_range.lanes]
        totals, used_widths = {lanes: k.variable(identity.splat(lanes)) for lanes in widths}, set()
        for inner, position in self._iterate_sweep(emitter.hoist_invariants(operand), term_index, cache_buffers):
            lanes, mask = inner.lane_range.lanes, inner.lane_range.mask
            if is_along_row and self.writes_rows and term_index in self.cached_terms.values():
                inner.prefetch()  # Prefetch the result while this sweep is compute-bound.
            value = inner.evaluate(operand).splat(lanes)
            if mask is not None:
                value = k.select(mask, value, k.constant(identity.literal, reduction.dtype))
            for part in value.split(1)[: estimate_size(self.reduction_size)] if is_by_lane else [value.astype(dtype)]:
                totals[part.lanes].set(combine(totals[part.lanes].get(), part))
                used_widths.add(part.lanes)
            for term in (term for term, sweep in self.cached_terms.items() if sweep == term_index):
                cached_value = inner.evaluate(term).splat(lanes)
                (cache_buffers[term].view(cached_value.dtype) + position).store(
                    cached_value, mask if is_along_row else None
                )
        if not is_along_row:
            return totals[emitter.lane_range.lanes].get().astype(reduction.dtype)
        partial = [totals[lanes].get().reduce(combine, widths[-1]) for lanes in sorted(used_widths)] or [identity]
        return (partial[0] if len(partial) == 1 else combine(*partial)).reduce(combine).astype(reduction.dtype)

    def _iterate_sweep(
        self, emitter: FormulaEmitter, sweep: int, cache_buffers: dict[int, Pointer]
    ) -> Iterator[tuple[FormulaEmitter, Int]]:
        """Yield an emitter for each point of the reduced axes, with the point's offset in a cached term's buffer."""
        for inner, position in self._iterate_reduced_axes(emitter):
            mask = inner.lane_range.mask if self.lane_axis in self.formula.reduced_axes else None
            for term in (term for term, first in self.cached_terms.items() if first < sweep):
                inner.values[term] = (cache_buffers[term].view(self.formula.terms[term].dtype) + position).load(
                    inner.lane_range.lanes, mask
                )
            yield inner, position

    def _iterate_reduced_axes(self, emitter: FormulaEmitter) -> Iterator[tuple[FormulaEmitter, Int]]:
        k, size, shape = emitter.call.k, emitter.call.size, self.formula.shape
        axes = [axis for axis in self.formula.reduced_axes if axis != self.lane_axis]
        extents = [size(shape[axis]) for axis in axes]

        count = prod(shape[axis] for axis in axes)
        is_unrolled = isinstance(count, int) and 0 < count <= MAX_UNROLLED_WINDOW and not self.is_strided
        for coordinates in itertools.product(*map(range, extents)) if is_unrolled else k.ndindex(extents):  # type: ignore[arg-type]
            inner = emitter.fix_axes(dict(zip(axes, coordinates, strict=True)))
            position = k.ravel_multi_index(coordinates, extents)
            if self.lane_axis not in self.formula.reduced_axes:
                yield inner, position * emitter.lane_range.lanes
                continue
            length = size(shape[self.lane_axis])
            for lane_range in k.iterate_lanes(0, length, self.widths):
                yield inner.vectorise(self.lane_axis, lane_range), position * length + lane_range.start
