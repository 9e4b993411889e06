"""The register tile: the microkernel of matrix products, convolutions and attention."""

import math
from collections.abc import Iterator
from typing import ClassVar

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, INT64, UINT8
from kernelrt.graph.sizes import Size
from kernelrt.kernel.language import CACHE_LINE, Builder, Int, Pointer, Val
from kernelrt.kernel.language.values import is_real
from kernelrt.kernel.routine import Routine
from kernelrt.kernel.summation import BLOCK_TERMS, store_partial_sums
from kernelrt.kernel.target import Target

MAX_TILE_ROWS = 8
"""Each row needs a general-purpose register for its address."""

PREFETCH_DISTANCE_BYTES = 4096
"""The prefetch distance for a single stream: about the memory bandwidth times its latency."""

SLOWDOWN = {1: 1.6, 2: 1.1, 3: 1.03}
"""The cost relative to the widest panel, by vector count. A narrower panel needs more loads per multiply."""


@attrs.frozen(eq=False)
class Rows:
    """The left operand. Element d of row r in segment s is at `table[r] + offset + s*segment_stride + d*stride`."""

    table: Pointer
    """Each row's address."""
    count: Int
    segment_size: Int
    offset: Int = 0
    stride: Int = 1
    segment_count: Int = 1
    segment_stride: Int = 0


@attrs.frozen
class Tile(Routine):
    """Multiplies a few rows by one contiguous [K, width] panel into a contiguous [rows, width] block."""

    reduction_unit: ClassVar[int] = 1
    """The number of positions along K that one iteration consumes. If it exceeds 1, the rows must be dense."""

    dtype: np.dtype
    vector_count: int

    @staticmethod
    def choose_for_columns(target: Target, dtype: np.dtype, column_count: Size) -> Tile:
        """Return the tile that computes `column_count` columns fastest."""
        tiles = [
            Tile(target, dtype, vector_count)
            for vector_count in range(Tile.create_widest(target, dtype).vector_count, 0, -1)
        ]
        if not isinstance(column_count, int):
            return tiles[0]
        slowdown = SLOWDOWN | {tiles[0].vector_count: 1}
        return min(
            tiles, key=lambda tile: math.ceil(column_count / tile.width) * tile.width * slowdown[tile.vector_count]
        )

    @staticmethod
    def create_widest(target: Target, dtype: np.dtype) -> Tile:
        """Return the tile whose panel row takes an eighth of the registers, leaving enough for several rows of sums."""
        return Tile(target, dtype, target.register_count // 8)

    @property
    def lanes(self) -> int:
        return self.target.count_lanes(self.dtype)

    @property
    def width(self) -> int:
        return self.vector_count * self.lanes

    @property
    def computed_width(self) -> int:
        return self.width

    @property
    def row_count(self) -> int:
        """The most rows whose sums leave registers for one row of the panel and for a broadcast element."""
        return min((self.target.register_count - self.vector_count - 2) // self.vector_count, MAX_TILE_ROWS)

    @property
    def row_bytes(self) -> int:
        return self.vector_count * self.target.vector_bytes

    def count_prefetches(self, height: int) -> int:
        """Return the cache lines to prefetch per iteration: half of those it reads, or all if `height` is small."""
        return max(self.reduction_unit * self.row_bytes // (CACHE_LINE * (1 if 2 * height <= self.row_count else 2)), 1)

    def build_arguments(
        self,
        rows: Rows,
        panel: Pointer,
        block: Pointer,
        accumulate: Int = 0,
        prefetch: tuple[Pointer, Int] | None = None,
    ) -> list[Pointer | Int]:
        """Return the arguments for a call of this tile.

        If `accumulate` is nonzero, the sums are added to `block`. `prefetch` is the (address, byte stride) to prefetch.
        """
        return [*attrs.astuple(rows, recurse=False), panel, block, accumulate, *(prefetch or (panel, 0))]

    def iterate_tiles(
        self, rows: Rows, panel: Pointer, next_panel: Pointer | None = None
    ) -> Iterator[tuple[Rows, tuple[Pointer, Int], Int]]:
        """Emit a loop over `rows` one tile at a time, and yield each tile's rows, prefetch stream and first row.

        The tiles divide the prefetching of `next_panel`, which defaults to the next panel in memory. A single tile
        prefetches ahead in `panel` instead. The last two tiles balance their heights, because a short tile is limited
        by the latency of its sums.
        """
        k, reduction_size = panel.k, rows.segment_size * rows.segment_count
        tile_count = k.constant((rows.count + (self.row_count - 1)) // self.row_count)
        stride, row = (self.row_bytes + tile_count - 1) // tile_count, k.variable(0)
        next_panel = panel + reduction_size * self.width if next_panel is None else next_panel
        prefetch_address = (panel.view(UINT8) + PREFETCH_DISTANCE_BYTES).replace_if(tile_count > 1, next_panel)
        for index in k.range(tile_count):
            first = row.get()
            remaining = rows.count - first
            count = k.select(
                (remaining > self.row_count) & (remaining < 2 * self.row_count),
                (remaining + 1) >> 1,
                k.minimum(remaining, self.row_count),
            )
            row.set(first + count)
            yield (
                attrs.evolve(rows, table=rows.table + first, count=count),
                (prefetch_address + index * reduction_size * stride, stride),
                first,
            )

    def load_element(self, address: Pointer) -> Val:
        """Load the row element at `address`, and broadcast it to every lane."""
        return address.load().splat(self.lanes)

    def reduce_row(self, sums: list[Val]) -> list[Val]:
        """Return the consecutive vectors of one row of the result, given that row's accumulators."""
        return sums

    def multiply_add(self, element: Val, weights: Val, sums: Val) -> Val:
        return element.k.fma(element, weights, sums)

    def emit(self, k: Builder) -> None:
        rows = Rows(k.add_pointer_parameter(INT64), *(k.add_integer_parameter() for _ in attrs.fields(Rows)[1:]))
        panel, block = k.add_pointer_parameter(self.dtype), k.add_pointer_parameter(self.dtype)
        accumulate = k.add_integer_parameter()
        prefetch_address = k.add_pointer_parameter(UINT8)
        prefetch_stride = k.add_integer_parameter()
        for height in range(self.row_count, 0, -1):
            with k.when(k.constant(rows.count) >= height):
                self._emit_product(k, height, rows, panel, block, accumulate.ne(0), prefetch_address, prefetch_stride)
                k.emit_return()

    def _emit_product(
        self,
        k: Builder,
        height: int,
        rows: Rows,
        panel: Pointer,
        block: Pointer,
        accumulate: Val,
        prefetch_address: Pointer,
        prefetch_stride: Int,
    ) -> None:
        """Sum the products in blocks of BLOCK_TERMS iterations, which may begin and end inside a segment."""
        starts = [k.to_pointer((rows.table + row).load(), self.dtype) for row in range(height)]
        segment_length = rows.segment_size * self.width
        panel_end = segment_length * rows.segment_count
        block_length = BLOCK_TERMS * self.reduction_unit * self.width if is_real(self.dtype) else panel_end
        row_stride = rows.stride if self.reduction_unit == 1 else 1
        panel_offset, row_offset, prefetch_offset = k.variable(0), k.variable(rows.offset), k.variable(0)
        segment_end, is_first = k.variable(segment_length), k.variable(k.constant(True, BOOL))
        zeros, columns = k.constant(0, self.dtype).splat(self.lanes), range(0, self.computed_width, self.lanes)
        with k.loop_while(lambda: is_first.get() | (panel_offset.get() < panel_end)):
            sums = [[k.variable(zeros) for _ in columns] for _ in starts]
            block_end = k.minimum(panel_offset.get() + block_length, panel_end)
            with k.loop_while(lambda: panel_offset.get() < block_end):
                stop = k.minimum(block_end, segment_end.get())
                with k.loop_while(lambda: panel_offset.get() < stop):
                    for line in range(self.count_prefetches(height)):
                        (prefetch_address + prefetch_offset.get() + line * CACHE_LINE).prefetch(level=2)
                    weights = [(panel + panel_offset.get() + column).load(self.lanes) for column in columns]
                    for start, totals in zip(starts, sums, strict=True):
                        element = self.load_element(start + row_offset.get())
                        for total, vector in zip(totals, weights, strict=True):
                            total.set(self.multiply_add(element, vector, total.get()))
                    for cursor, stride in (
                        (panel_offset, self.width),
                        (row_offset, row_stride),
                        (prefetch_offset, prefetch_stride),
                    ):
                        cursor.set(cursor.get() + stride * self.reduction_unit)
                with k.when(stop.eq(segment_end.get())):
                    segment_end.set(stop + segment_length)
                    row_offset.set(row_offset.get() + (rows.segment_stride - rows.segment_size * row_stride))
            partial_sums = [
                (block + (row * self.width + index * self.lanes), vector)
                for row, totals in enumerate(sums)
                for index, vector in enumerate(self.reduce_row([total.get() for total in totals]))
            ]
            store_partial_sums(partial_sums, accumulate | ~is_first.get())
            is_first.set(False)


@attrs.frozen
class EdgeTile(Tile):
    """Multiplies by only the first `used_vector_count` vectors of a panel, because the others are padding."""

    used_vector_count: int

    @property
    def computed_width(self) -> int:
        return self.used_vector_count * self.lanes
