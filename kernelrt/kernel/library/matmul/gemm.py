"""Matrix products, including direct convolutions, whose left operand is a view of sliding windows."""

from collections.abc import Sequence
from functools import cached_property

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT64, UINT8
from kernelrt.graph import primitives as P
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Primitive, Type, Value
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, prod, round_up
from kernelrt.graph.views import Axis, Mode
from kernelrt.kernel.formula_emitter import FormulaEmitter, compute_axis_offset, estimate_term_cycles, locate
from kernelrt.kernel.language import Int, LaneRange, Pointer, Val
from kernelrt.kernel.layout_rules import ensure_contiguous, is_dense, register_layout_rule
from kernelrt.kernel.library.matmul.microkernel import SLOWDOWN, EdgeTile, Rows, Tile
from kernelrt.kernel.library.matmul.panel_packing import pack_panels
from kernelrt.kernel.loop_nest import HORIZONTAL_CYCLES
from kernelrt.kernel.routine import CHUNK_CYCLES, Kernel, KernelInvocation, Routine, kernel_for
from kernelrt.kernel.row_kernel import store_rows_densely
from kernelrt.kernel.summation import BLOCK_TERMS, MAX_FLOAT32_BLOCKS, carry_in_float64
from kernelrt.kernel.target import Target

MAX_CHUNK_TILES = 24
"""The limit on the tiles in a chunk. Their rows stay in L2 between panels, and amortise loading each panel."""

MIN_STREAMED_BYTES = 1 << 17
"""Smaller weights are read too quickly to be worth prefetching from the previous task."""

PREFETCH_DISTANCE_TILES = 4
"""A tile with a short reduction takes about a quarter of the memory latency."""

MIN_ROWS_PER_THREAD = 48
"""With at least this many rows per thread, computing one panel hides the prefetch of the next."""

PANEL_L2_DIVISOR = 8
"""A pass's slice of the panel takes 1 / this of L2, which leaves capacity for the next slice and for the rows."""


@attrs.frozen
class PanelMatMul(Primitive):
    """Multiplies [batch, rows, K] by a matrix that is packed into panels, [batch, panel, K, width]."""

    takes_epilogue = True
    columns: Size

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (*inputs[0].shape[:2], self.columns)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        rows, panels = arrays
        return np.concatenate([rows @ panel for panel in panels.swapaxes(0, 1)], -1)[..., : self.columns]


@attrs.frozen
class PackingMatMul(PanelMatMul):
    """Multiplies by an unpacked [batch, K, columns] operand, whose rows or columns are dense."""

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return P.MatMul().evaluate(*arrays)


# Windows read each element many times, so it pays to make an image's channels dense first.
register_layout_rule(P.Windows)(store_rows_densely)


def ensure_dense_rows(a: Value) -> Value:
    """Return `a` with a dense last axis, unless it is a view of windows. A copy usually fuses into its producer."""
    source = a
    while isinstance(source.op, P.Remap) and not source.op.repeats:
        source = source.inputs[0]
    return a if is_dense(a) or isinstance(source.op, P.Remap) else P.COPY(a)


def is_faster_as_reduction(a: Value, column_count: Size, lanes: int) -> bool:
    """Return whether the product is faster vectorised along K, as it is when a panel would be mostly padding."""
    view = P.get_view(a)
    if not isinstance(column_count, int) or view is None or not view.axes[-1] or view.axes[-1][-1].stride != 1:
        return False
    dense_length = estimate_size(view.axes[-1][-1].extent)
    return (
        column_count * (max(dense_length / lanes, 1) * 2 + HORIZONTAL_CYCLES) < dense_length * SLOWDOWN[1] / 2
        and 4 * column_count <= lanes
    )


def _is_faster_packed_in_kernel(b: Value, row_count: Size) -> bool:
    """Return whether the kernel should pack `b` itself.

    Each block of rows packs it again, so that pays only for a batch of small products or for few rows.
    """
    if P.get_base(b).is_constant or b.dtype.itemsize < 4:
        return False
    is_small = estimate_size(prod(b.shape[-2:])) * b.dtype.itemsize < MIN_STREAMED_BYTES
    return (is_small and prod(b.shape[:-2]) != 1) or (isinstance(row_count, int) and row_count <= MIN_ROWS_PER_THREAD)


@register_layout_rule(P.MatMul)
def multiply_by_panels(value: Value, target: Target) -> Value:
    a, b = value.inputs
    *batch, reduction_size, column_count = b.shape
    if reduction_size == 0 or 0 in value.shape:
        return F.full(value.shape, 0, value.dtype)
    if is_faster_as_reduction(a, column_count, target.count_lanes(a.dtype)):
        return (a[..., None, :] * ensure_contiguous(b.T)[..., None, :, :]).sum(-1)
    rows = ensure_dense_rows(a).reshape(prod(batch), *a.shape[-2:])
    if _is_faster_packed_in_kernel(b, rows.shape[1]):
        view = P.get_view(matrices := b.reshape(prod(batch), reduction_size, column_count))
        strides = [view.get_stride(axis) for axis in (1, 2)] if view else [None]
        right = matrices if 1 in strides and None not in strides else P.COPY(matrices)
        return PackingMatMul(column_count)(rows, right).reshape(*value.shape)
    distinct = (
        b.inputs[0] if isinstance(b.op, P.Broadcast) and b.inputs[0].shape[-2:] == (reduction_size, column_count) else b
    )
    distinct_batch, width = distinct.shape[:-2], Tile.choose_for_columns(target, b.dtype, column_count).width
    panels = pack_panels(distinct.reshape(prod(distinct_batch), reduction_size, column_count), width)
    panel_shape = panels.shape[1:]
    panels = F.broadcast_to(panels.reshape(*distinct_batch, *panel_shape), (*batch, *panel_shape)).reshape(
        prod(batch), *panel_shape
    )
    return PanelMatMul(column_count)(rows, panels).reshape(*value.shape)


@kernel_for(PanelMatMul)
@attrs.frozen
class MatMulKernel(Kernel):
    """A chunk is a block of rows times a range of panels. A long reduction takes several passes over the block."""

    @cached_property
    def tile(self) -> Tile:
        panels = self.work.operands[1]
        return Tile(
            self.target, panels.dtype, estimate_size(panels.view.shape[-1]) // self.target.count_lanes(panels.dtype)
        )

    @property
    def callees(self) -> Sequence[Routine]:
        return [self.tile, *self.edge_tiles]

    @cached_property
    def edge_tiles(self) -> list[EdgeTile]:
        """Narrower tiles for the last panel, if the column count is symbolic and so cannot set the panel width."""
        tile = self.tile
        if isinstance(self.work.formula.shape[2], int) or type(tile) is not Tile:
            return []
        return [
            EdgeTile(self.target, tile.dtype, tile.vector_count, used_count)
            for used_count in range(1, tile.vector_count)
        ]

    @cached_property
    def reduction_size(self) -> Size:
        return self.work.operands[0].view.shape[2]

    @cached_property
    def panel_count(self) -> Size:
        return self.work.operands[1].view.shape[1]

    @cached_property
    def max_pass_size(self) -> int:
        max_size = self.target.l2_bytes // PANEL_L2_DIVISOR // (self.tile.width * self.tile.dtype.itemsize)
        return min(max_size, BLOCK_TERMS * MAX_FLOAT32_BLOCKS)

    @cached_property
    def reduction_modes(self) -> tuple[Axis, Mode, Mode]:
        """The modes of K: those that passes iterate, the one that a tile's segments iterate, and the innermost."""
        *outer, inner = self.work.operands[0].view.axes[2] or [Mode(1, 0)]
        if (
            outer
            and isinstance(reduction_size := outer[-1].extent * inner.extent, int)
            and reduction_size <= self.max_pass_size
        ):
            return tuple(outer[:-1]), outer[-1], inner
        return tuple(outer), Mode(1, 0), inner

    @cached_property
    def slice_count(self) -> Size:
        """The number of slices, one per pass, that the innermost mode is split into."""
        _, segments, inner = self.reduction_modes
        return sizes.maximum(ceildiv(inner.extent, self.max_pass_size), 1) if segments.extent == 1 else 1

    @cached_property
    def pass_count(self) -> Size:
        return sizes.maximum(prod(mode.extent for mode in self.reduction_modes[0]) * self.slice_count, 1)

    @cached_property
    def slice_size(self) -> Size:
        """The extent of the innermost mode in one pass."""
        return round_up(ceildiv(self.reduction_modes[2].extent, self.slice_count), self.tile.reduction_unit)

    @cached_property
    def carries_float64(self) -> bool:
        """Whether the passes may have too many partial sums to add in float32."""
        block_count = self.pass_count * ceildiv(self.reduction_modes[1].extent * self.slice_size, BLOCK_TERMS)
        return self.tile.dtype == FLOAT32 and not (isinstance(block_count, int) and block_count <= MAX_FLOAT32_BLOCKS)

    @cached_property
    def tile_cycles(self) -> Size:
        """The estimated cycles to multiply one tile of rows by one panel."""
        epilogue = sum(map(estimate_term_cycles, self.work.formula.terms))
        return (self.reduction_size + 2 * epilogue) * (self.tile.row_count * self.tile.vector_count // 2)

    @cached_property
    def block_rows(self) -> Size:
        """The rows in a block: as many as possible, such that the blocks divide evenly among the threads.

        With enough rows, each thread keeps the same rows, which stay in its cache from task to task. With few rows, the
        panels are distributed instead, and each thread reads only its part of the weights.
        """
        batch, row_count, _ = self.work.formula.shape
        tile_count, panel_total = ceildiv(row_count, self.tile.row_count), sizes.maximum(batch * self.panel_count, 1)
        block_count = ceildiv(tile_count, MAX_CHUNK_TILES)
        are_uneven = (1 - sizes.greater_equal(block_count * panel_total, 8 * self.thread_count)) * sizes.minimum(
            block_count * panel_total % self.thread_count, 1
        )
        by_rows = sizes.greater_equal(row_count, MIN_ROWS_PER_THREAD * self.thread_count) * (
            1 - sizes.greater_equal(batch, 2)
        )
        block_count += sizes.maximum(are_uneven, by_rows) * (round_up(block_count, self.thread_count) - block_count)
        return sizes.maximum(ceildiv(tile_count, sizes.maximum(block_count, 1)), 1) * self.tile.row_count

    @cached_property
    def chunk_panels(self) -> Size:
        """The panels in a chunk. It is more than one only if one panel is too little work for a chunk."""
        cycles = self.tile_cycles * (self.block_rows // self.tile.row_count)
        return 1 if self.panel_count == 1 else sizes.maximum(CHUNK_CYCLES // 2 // sizes.maximum(cycles, 1), 1)

    @cached_property
    def grid(self) -> tuple[Size, Size, Size]:
        batch, row_count, _ = self.work.formula.shape
        return batch, ceildiv(row_count, self.block_rows), ceildiv(self.panel_count, self.chunk_panels)

    @cached_property
    def streamed_operand(self) -> Access | None:
        panels = self.work.operands[1]
        count = prod(panels.view.shape)
        is_large = isinstance(count, int) and count * panels.dtype.itemsize >= MIN_STREAMED_BYTES
        return panels if is_large and self.grid[0] == 1 else None

    @property
    def bind_time_sizes(self) -> Sequence[Size]:
        return *self.grid[1:], self.chunk_count, self.block_rows, self.chunk_panels

    @property
    def chunk_count(self) -> Size:
        return prod(self.grid)

    @property
    def cycles(self) -> Size:
        batch, row_count, _ = self.work.formula.shape
        return batch * ceildiv(row_count, self.tile.row_count) * self.panel_count * self.tile_cycles

    @property
    def table_bytes(self) -> int:
        return MAX_CHUNK_TILES * self.tile.row_count * INT64.itemsize

    @property
    def sum_count(self) -> int:
        """The maximum number of sums that a chunk stores between passes."""
        return MAX_CHUNK_TILES * self.tile.row_count * self.tile.width

    @property
    def scratch_bytes(self) -> Size:
        return self.table_bytes + self.sum_count * (self.tile.dtype.itemsize + self.carries_float64 * FLOAT64.itemsize)

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, size, tile = call.k, call.size, self.tile
        batch, block, panel_range = k.unravel_index(call.chunk, [*map(size, self.grid)])
        block_rows, chunk_panels = size(self.block_rows), size(self.chunk_panels)
        first_row = block * block_rows
        row_count = k.minimum(block_rows, size(self.work.formula.shape[1]) - first_row)
        table = call.scratch.view(INT64)
        self.fill_row_table(call, self.work.operands[0], batch, first_row, row_count)
        emitter = FormulaEmitter.from_formula(call, self.work.formula).fix_axes({0: batch}).hoist_invariants()
        first_panel = panel_range * chunk_panels
        has_single_panel = self.chunk_panels == 1
        for panel in (
            [panel_range]
            if has_single_panel
            else k.range(first_panel, k.minimum(first_panel + chunk_panels, size(self.panel_count)))
        ):
            weights = self.locate_weights(call, batch, panel)
            self._emit_panel(call, emitter, table, first_row, row_count, weights, panel * tile.width)

    def fill_row_table(self, call: KernelInvocation, left: Access, batch: Int, first_row: Int, row_count: Int) -> None:
        k, table, base = call.k, call.scratch.view(INT64), locate(call, left, batch)
        modes, filled_count = left.view.axes[1], k.variable(0)
        strides = [call.size(mode.stride) for mode in modes]
        row_stop, extents = first_row + row_count, [call.size(mode.extent) for mode in modes]
        for coordinates in k.iterate_coordinates(first_row, row_stop, extents):
            row = base + sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))
            (table + filled_count.get()).store(row.to_integer())
            filled_count.set(filled_count.get() + 1)

    def _emit_panel(
        self,
        call: KernelInvocation,
        emitter: FormulaEmitter,
        table: Pointer,
        first_row: Int,
        row_count: Int,
        weights: Pointer,
        column: Int,
    ) -> None:
        k, size, tile = call.k, call.size, self.tile
        outer, segments, inner = self.reduction_modes
        pass_count, slice_count, extent = size(self.pass_count), size(self.slice_count), size(inner.extent)
        slice_size = size(self.slice_size)
        sums = (call.scratch + self.table_bytes).view(tile.dtype)
        vector_count = k.constant((size(self.work.formula.shape[2]) - column + (tile.lanes - 1)) // tile.lanes)
        for pass_index in k.range(pass_count):
            outer_index, slice_index = (0, pass_index) if not outer else k.unravel_index(pass_index, [0, slice_count])
            start, is_last = slice_index * slice_size, k.constant(pass_index).eq(pass_count - 1)
            offset = compute_axis_offset(call, outer, outer_index) + start * size(inner.stride)
            reduction_size = k.minimum(slice_size, extent - start)
            left = Rows(table, row_count, reduction_size, offset, *map(size, (inner.stride, *segments)))
            panel_row = outer_index * size(segments.extent * inner.extent) + start
            pass_size = reduction_size * size(segments.extent)
            panel = self.prepare_panel(call, weights, panel_row, pass_size, column)
            accumulate = self.get_accumulate_flag(pass_index)
            next_panel = panel + pass_size * tile.width
            if self.streamed_operand:
                next_panel = self._predict_next_panel(call, next_panel, is_last, column)
            for part, prefetch, row in tile.iterate_tiles(left, panel, next_panel):
                prefetch = self.choose_row_prefetch(call, part, weights, panel_row + pass_size, row) or prefetch
                block = sums if self.pass_count == 1 else sums + row * tile.width
                with k.when(is_last):
                    for index in k.range(part.count):
                        row_emitter = emitter.fix_axes({1: first_row + row + index})
                        row_emitter.vectorise(2, LaneRange(column, tile.width)).prefetch()
                for edge in self.edge_tiles:
                    with k.when(vector_count.eq(edge.used_vector_count)):
                        self.call(k, edge, *edge.build_arguments(part, panel, block, accumulate, prefetch))
                with k.when(vector_count > len(self.edge_tiles) if self.edge_tiles else True):
                    self.call(k, tile, *tile.build_arguments(part, panel, block, accumulate, prefetch))
                self.carry_sums(call, row, part.count, pass_index)
                with k.when(is_last):
                    for index in k.range(part.count):
                        row_emitter = emitter.fix_axes({1: first_row + row + index})
                        emit_epilogue(row_emitter, tile, block + index * tile.width, column)

    def get_accumulate_flag(self, pass_index: Int) -> Int:
        """Return nonzero if the tile itself adds this pass's sums to those of the earlier passes."""
        return 0 if self.carries_float64 else pass_index

    def carry_sums(self, call: KernelInvocation, first_row: Int, row_count: Int, pass_index: Int) -> None:
        """If `carries_float64`, add one pass's sums to the float64 totals, and replace them with the rounded totals."""
        if not self.carries_float64:
            return
        k, width, sums = call.k, self.tile.width, (call.scratch + self.table_bytes).view(FLOAT32)
        totals = (sums + self.sum_count).view(FLOAT64)
        with k.when(k.constant(call.size(self.pass_count)) > 1):
            for offset in k.range(first_row * width, (first_row + row_count) * width, width):
                carry_in_float64(sums + offset, totals + offset, width, k.constant(pass_index) > 0)

    def locate_weights(self, call: KernelInvocation, batch: Int, panel: Int) -> Pointer:
        return locate(call, self.work.operands[1], batch, panel)

    def prepare_panel(
        self, call: KernelInvocation, weights: Pointer, start: Int, reduction_size: Int, column: Int
    ) -> Pointer:
        """Return `reduction_size` rows of the panel `weights` from row `start`, in the layout that a tile reads."""
        return weights + start * self.tile.width

    def choose_row_prefetch(
        self, call: KernelInvocation, rows: Rows, weights: Pointer, end: Int, row: Int
    ) -> tuple[Pointer, Int] | None:
        """Return the (address, stride) of a later tile's rows to prefetch, if the weights stay in the cache.

        Otherwise return None, and the tile prefetches the next panel.
        """
        modes, panels = self.work.operands[0].view.axes[1], self.work.operands[1]
        if not modes or estimate_size(prod(panels.view.shape)) * panels.dtype.itemsize >= MIN_STREAMED_BYTES:
            return None
        k, tile_elements = call.k, call.size(modes[-1].stride * self.tile.row_count)
        last_segment = k.to_pointer(rows.table.load(), self.tile.dtype) + (
            rows.offset + (rows.segment_count - 1) * rows.segment_stride
        )
        last_byte = tile_elements * self.tile.dtype.itemsize - 1
        prefetch_stride = last_byte // k.maximum(rows.segment_size * rows.segment_count, 1) + 1
        return (last_segment + tile_elements * PREFETCH_DISTANCE_TILES).view(UINT8), prefetch_stride

    def _predict_next_panel(self, call: KernelInvocation, adjacent: Pointer, is_last_pass: Val, column: Int) -> Pointer:
        """Return the address that this thread will probably read next, assuming that no chunks are stolen.

        After the thread's last chunk, that is the next task's weights.
        """
        k, chunk_count, (stream, stream_bytes) = call.k, call.size(self.chunk_count), call.get_next_streamed_operand()
        ends_block = is_last_pass & (k.constant(column) >= call.size((self.panel_count - 1) * self.tile.width))
        worker = call.chunk * self.thread_count // chunk_count
        ends_partition = is_last_pass & ((call.chunk + 1) * self.thread_count >= (worker + 1) * chunk_count)
        worker_offset = k.select(
            k.constant(call.size(self.grid[1])).eq(1), worker * stream_bytes // self.thread_count, 0
        )
        return adjacent.replace_if(ends_block, locate(call, self.work.operands[1])).replace_if(
            ends_partition, stream + worker_offset
        )


def emit_epilogue(emitter: FormulaEmitter, tile: Tile, sums: Pointer, column: Int) -> None:
    """Apply the epilogue to one row of a panel's `sums` and store it. `emitter` has all but the last axis fixed."""
    k, column_count = emitter.call.k, emitter.formula.shape[-1]
    count = (
        tile.width
        if column_count % tile.width == 0
        else k.minimum(tile.width, emitter.call.size(column_count) - column)
    )
    if isinstance(column_count, int) and column_count < tile.width:
        count = column_count
    emitter.hoist_invariants()
    for lane_range in k.iterate_lanes(0, count, sorted({tile.width, tile.lanes}, reverse=True)):
        output_range = attrs.evolve(lane_range, start=column + lane_range.start)
        emitter.vectorise(len(emitter.formula.shape) - 1, output_range).store(
            (sums + lane_range.start).load(lane_range.lanes)
        )
