"""Convolutions by Winograd's minimal filtering, along any number of axes, in groups, and dilated or strided.

A chunk takes a block of tiles through the input transform, the products and the output transform while they are
in L2. The transforms spread rounding error over a tile, so a tile whose inputs differ too much in magnitude, or are not
finite, is computed by the direct sum instead.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8
from kernelrt.graph import primitives as P
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, is_literal, prod, round_up
from kernelrt.kernel.formula_emitter import FormulaEmitter, locate
from kernelrt.kernel.language import CACHE_LINE, Int, Pointer
from kernelrt.kernel.layout_rules import ensure_contiguous, ensure_dense
from kernelrt.kernel.library.conv.indirection_buffer import IndirectionBuffer
from kernelrt.kernel.library.conv.winograd_range import RangeCheck, compute_channel_gains
from kernelrt.kernel.library.conv.winograd_transforms import (
    AxisFiltering,
    InputTransform,
    OutputTransform,
    list_filterings,
)
from kernelrt.kernel.library.matmul.gemm import emit_epilogue
from kernelrt.kernel.library.matmul.microkernel import Rows, Tile
from kernelrt.kernel.library.matmul.panel_packing import pack_panels
from kernelrt.kernel.routine import Kernel, KernelInvocation, Routine, kernel_for
from kernelrt.kernel.summation import BLOCK_TERMS, MAX_FLOAT32_BLOCKS, carry_in_float64
from kernelrt.kernel.target import Target

MAX_NOISE = 16
"""The limit on the rounding error, relative to a direct sum's. F(4, 3) along two axes has about 9."""

MAX_PRODUCTS = 64

SLICE_TAPS, MAX_SLICES = 7, 3
"""Longer windows save little within MAX_NOISE, so they are sliced. Each slice adds a task and a kernel."""

WEIGHT_BYTES_PER_CYCLE = 6
"""A core's memory bandwidth. Transformed weights are larger, so with few tiles reading them is the bottleneck."""

WEIGHT_TRANSFORM_COST = 3
"""The cost of transforming the weights in each run, relative to reading them."""

TRANSFORM_CYCLES = 3
"""The cost of transforming one vector of one product into or out of the Winograd domain."""

TILE_OVERHEAD_ITERATIONS = 12
"""Starting and storing a register tile takes as long as this many iterations of its inner loop."""

MAX_COST_RATIO = 0.9
"""The estimate is rough, so Winograd is used only if its cost is below this fraction of the direct sum's."""

MAX_BLOCK_TILES = 8
"""The limit on a block's size, in register tiles. The transforms of a block must also fit in L2."""


@attrs.frozen
class WinogradConv(P.Composite):
    """A convolution by Winograd's algorithm.

    Its inputs are the image, the transformed weights as [panel, product, channel, width], the original weights as
    [panel, tap, channel, width], and their channel gains.
    """

    takes_epilogue = True
    conv: P.Conv
    axes: tuple[AxisFiltering, ...]
    filter_count: int

    def unpack_weights(self, panels: Value) -> Value:
        window, (panel_count, _, channel_count, width) = [axis.tap_count for axis in self.axes], panels.shape
        return panels.transpose(1, 2, 0, 3).reshape(*window, channel_count, panel_count * width)[
            ..., : self.filter_count
        ]

    def infer(self, *inputs: Value) -> Type:
        return self.conv.infer(inputs[0], self.unpack_weights(inputs[2]))

    def decompose(self, *inputs: Value) -> Value:
        """Decompose into a direct convolution, cropping the result where a window slice has negative padding."""
        before, after = (size if isinstance(size, int) and size < 0 else 0 for size in self.conv.pads[-1])
        pads = *self.conv.pads[:-1], (self.conv.pads[-1][0] - before, self.conv.pads[-1][1] - after)
        uncropped = attrs.evolve(self.conv, pads=pads).decompose(inputs[0], self.unpack_weights(inputs[2]))
        return F.narrow(uncropped, -2, -before, uncropped.shape[-2] + before + after)


def _estimate_cycles(
    uses_transforms: bool,
    product_count: int,
    tile_count: int,
    channel_count: int,
    filter_count: int,
    lanes: int,
    has_dynamic_weights: bool,
) -> float:
    """Estimate a convolution's cycles on one core. With `has_dynamic_weights`, each run transforms the weights."""
    multiply_cycles = (
        product_count
        * tile_count
        * (channel_count + TILE_OVERHEAD_ITERATIONS * uses_transforms)
        * filter_count
        / lanes
        / 2
    )
    vector_count = math.ceil(channel_count / lanes) + math.ceil(filter_count / lanes)
    read_cycles = product_count * channel_count * filter_count * FLOAT32.itemsize / WEIGHT_BYTES_PER_CYCLE
    transform_cycles = uses_transforms * (
        product_count * tile_count * vector_count * TRANSFORM_CYCLES
        + has_dynamic_weights * WEIGHT_TRANSFORM_COST * read_cycles
    )
    return max(multiply_cycles, read_cycles) + min(multiply_cycles, read_cycles) / 8 + transform_cycles


def _choose_filterings(
    conv: P.Conv, window: Sequence[int], spatial_shape: Sequence[int], *shape: Any
) -> tuple[AxisFiltering, ...] | None:
    """Return the fastest sufficiently accurate filtering for each axis, or None to use the direct sum.

    The estimate is for one image, so that an image's results are bitwise independent of the batch size.
    """

    def estimate_cycles(axes: tuple[AxisFiltering, ...]) -> float:
        tiles = (
            math.ceil(n / (axis.output_count * d)) * d
            for n, axis, d in zip(spatial_shape, axes, conv.dilations, strict=True)
        )
        return _estimate_cycles(True, math.prod(axis.product_count for axis in axes), math.prod(tiles), *shape)

    accurate = [
        axes
        for axes in itertools.product(*map(list_filterings, window, conv.strides, strict=True))
        if math.prod(a.product_count for a in axes) <= MAX_PRODUCTS
        and math.prod(axis.noise for axis in axes) <= MAX_NOISE
    ]
    best = min(accurate, key=estimate_cycles, default=None)
    direct = _estimate_cycles(False, math.prod(window), math.prod(spatial_shape), *shape)
    return best if best and estimate_cycles(best) < MAX_COST_RATIO * direct else None


def create_winograd_pass(target: Target) -> Pass:
    @rule(P.Conv)
    def filter_minimally(value: Value) -> Value | None:
        conv, (image, weights) = value.op, value.inputs
        assert isinstance(conv, P.Conv)
        if value.dtype != FLOAT32 or not is_literal(weights.shape) or min(max(conv.strides), max(conv.dilations)) > 1:
            return None
        has_suitable_depth = (
            target.count_lanes(FLOAT32) <= estimate_size(weights.shape[-2]) <= BLOCK_TERMS * MAX_FLOAT32_BLOCKS
        )
        if not has_suitable_depth or 0 in (*weights.shape, *value.shape):
            return None
        parts = [
            _convolve_with_winograd(part, ensure_dense(image), taps, target)
            for part, taps in _split_long_window(conv, weights)
        ]
        return None if any(part is None for part in parts) else functools.reduce(operator.add, parts)

    return Pass("choosing Winograd", [filter_minimally])


def _split_long_window(conv: P.Conv, weights: Value) -> Iterator[tuple[P.Conv, Value]]:
    """Yield (convolution, weights) pairs that sum to `conv`, slicing a last axis that is too long to transform."""
    axis = weights.ndim - 3
    tap_count, (before, after), dilation = estimate_size(weights.shape[axis]), conv.pads[-1], conv.dilations[-1]
    slice_count = math.ceil(tap_count / SLICE_TAPS)
    if tap_count <= SLICE_TAPS + 1 or slice_count > MAX_SLICES or conv.strides[-1] > 1 or not is_literal(conv.pads[-1]):
        yield conv, weights
        return
    for start, stop in itertools.pairwise(tap_count * index // slice_count for index in range(slice_count + 1)):
        pads = *conv.pads[:-1], (before - start * dilation, after - (tap_count - stop) * dilation)
        yield attrs.evolve(conv, pads=pads), F.narrow(weights, axis, start, stop - start)


def _convolve_with_winograd(conv: P.Conv, image: Value, weights: Value, target: Target) -> Value | None:
    *window, channel_count, filter_count = map(estimate_size, weights.shape)
    width = Tile.choose_for_columns(target, FLOAT32, group_filter_count := filter_count // conv.groups).width
    if conv.groups > 1 and group_filter_count % width:
        return None
    _, *spatial_shape, _ = conv.infer(image, weights)[1]
    has_dynamic_weights = not weights.is_constant
    typical_shape = [max(estimate_size(size), 1) for size in spatial_shape]
    if not (
        axes := _choose_filterings(
            conv,
            window,
            typical_shape,
            channel_count,
            group_filter_count,
            target.count_lanes(FLOAT32),
            has_dynamic_weights,
        )
    ):
        return None
    gains = compute_channel_gains(weights, conv.groups)
    if gains.is_constant:
        if np.isnan(elements := gains.numpy()).any():
            return None
        gains = F.to_tensor(elements)
    filter_matrix = F.to_tensor(functools.reduce(np.kron, [axis.filter_matrix for axis in axes]), FLOAT32)
    taps = pack_panels(weights.reshape(1, -1, filter_count), width)
    panels = filter_matrix @ taps.reshape(taps.shape[1], math.prod(window), channel_count * width)
    if not has_dynamic_weights and not panels.is_constant:
        return None  # The transformed weights are too large to store.
    panels = P.COPY(panels.reshape(*panels.shape[:2], channel_count, width))
    originals = taps.reshape(taps.shape[1], math.prod(window), channel_count, width)
    return WinogradConv(conv, axes, filter_count)(image, panels, originals, ensure_contiguous(gains))


@attrs.frozen(eq=False)
class _Workspace:
    """A worker's scratch buffers."""

    indirection_buffer: Pointer
    row_table: Pointer
    window_table: Pointer
    """For the direct sum, the address of each output's input at one tap."""
    needs_direct_sum: Pointer
    """The RangeCheck's status for each tile."""
    totals: Pointer
    """The float64 totals of the direct sum, as [output, width]."""
    outputs: Pointer
    products: Pointer
    """The products in the Winograd domain, as [product, tile, width]."""
    inputs: Pointer
    """The transformed inputs, as [product, tile, channel]."""


@kernel_for(WinogradConv)
@attrs.frozen
class WinogradKernel(Kernel):
    """Along an axis with dilation d, a tile's outputs are d apart, and d tiles are interleaved."""

    @cached_property
    def op(self) -> WinogradConv:
        assert isinstance(self.work.anchor, WinogradConv)
        return self.work.anchor

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The panel count, product count, channel count and panel width of one group."""
        panel_count, *other_extents = map(estimate_size, self.work.operands[1].view.shape)
        return panel_count // self.op.conv.groups, *other_extents

    @property
    def pitch(self) -> int:
        """The stride between the transformed channels of consecutive tiles."""
        return estimate_size(round_up(self.extents[2], self.tile.lanes))

    @property
    def min_chunks_per_group(self) -> int:
        """The number of equal chunks that each group needs for the work to divide evenly among the threads."""
        return self.thread_count // math.gcd(self.thread_count, self.op.conv.groups)

    @cached_property
    def tile(self) -> Tile:
        return Tile(self.target, FLOAT32, self.extents[3] // self.target.count_lanes(FLOAT32))

    @cached_property
    def indirection_buffer(self) -> IndirectionBuffer:
        axes = zip(self.op.axes, self.op.conv.dilations, strict=True)
        return IndirectionBuffer(
            self.work.operands[0], tuple(tuple(range(0, axis.product_count * d, d)) for axis, d in axes)
        )

    @cached_property
    def max_block_tiles(self) -> int:
        _, product_count, channel_count, width = self.extents
        max_register_tiles = (
            self.target.l2_bytes
            * 3
            // 4
            // (product_count * (channel_count + width) * FLOAT32.itemsize * self.tile.row_count)
        )
        return min(max(max_register_tiles, 4), MAX_BLOCK_TILES) * self.tile.row_count

    def _compute_product_stride(self, row_length: int) -> int:
        """Return the stride between products. The extra cache line maps them to different cache sets."""
        return self.max_block_tiles * row_length + CACHE_LINE // FLOAT32.itemsize

    @property
    def callees(self) -> Sequence[Routine]:
        outputs = OutputTransform(
            self.target, self.op.axes, self._compute_product_stride(self.tile.width), self.tile.width
        )
        check = RangeCheck(self.target, self.op.axes, self.extents[2])
        return [self.tile, InputTransform(self.target, self.op.axes), outputs, check]

    @cached_property
    def tile_grid(self) -> list[Size]:
        """The batch size, and then for each axis the number of sets of interleaved tiles and the tiles in a set."""
        batch, *spatial_shape, _ = self.work.formula.shape
        axes = zip(spatial_shape, self.op.axes, self.op.conv.dilations, strict=True)
        return [batch, *(count for size, axis, d in axes for count in (ceildiv(size, axis.output_count * d), d))]

    @cached_property
    def block_tiles(self) -> Size:
        """The number of tiles in a block, chosen so that multiple blocks divide evenly among the threads."""
        tile_count = prod(self.tile_grid)
        block_count = sizes.maximum(ceildiv(tile_count, self.max_block_tiles), 1)
        # A single block is split if it has only one panel to distribute among the threads.
        is_distributed = (
            sizes.greater_equal(block_count, 2)
            if self.extents[0] > 1
            else sizes.greater_equal(tile_count, 2 * self.tile.row_count)
        )
        block_count += is_distributed * (round_up(block_count, self.min_chunks_per_group) - block_count)
        even_tiles = sizes.maximum(ceildiv(tile_count, block_count), 1)
        return even_tiles + sizes.greater_equal(block_count, 8 * self.min_chunks_per_group) * (
            round_up(even_tiles, self.tile.row_count) - even_tiles
        )

    @cached_property
    def chunk_panels(self) -> Size:
        """The panels in a chunk: all, unless there are too few blocks for the threads.

        Each chunk transforms its inputs again.
        """
        block_count = sizes.maximum(ceildiv(prod(self.tile_grid), self.block_tiles), 1)
        return ceildiv(self.extents[0], ceildiv(self.min_chunks_per_group, block_count))

    @property
    def bind_time_sizes(self) -> Sequence[Size]:
        return self.block_tiles, self.chunk_panels, *self.tile_grid

    @property
    def chunk_count(self) -> Size:
        block_count = ceildiv(prod(self.tile_grid), self.block_tiles)
        return block_count * self.op.conv.groups * ceildiv(self.extents[0], self.chunk_panels)

    @property
    def cycles(self) -> Size:
        return prod(self.tile_grid) * self.op.conv.groups * (math.prod(self.extents) // self.tile.lanes)

    @cached_property
    def workspace_bytes(self) -> list[int]:
        _, product_count, _, width = self.extents
        tables = [
            self.indirection_buffer.scratch_bytes,
            self.max_block_tiles * INT64.itemsize,
            product_count * INT64.itemsize,
        ]
        tables += [self.max_block_tiles * INT32.itemsize, product_count * width * FLOAT64.itemsize]
        blocks = [
            product_count * width,
            product_count * self._compute_product_stride(width),
            product_count * self._compute_product_stride(self.pitch),
        ]
        return [
            estimate_size(round_up(size, CACHE_LINE)) for size in (*tables, *(n * FLOAT32.itemsize for n in blocks))
        ]

    @property
    def scratch_bytes(self) -> Size:
        return sum(self.workspace_bytes)

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, size, (panel_count, _, channel_count, width) = call.k, call.size, self.extents
        starts = [call.scratch + start for start in itertools.accumulate(self.workspace_bytes[:-1], initial=0)]
        dtypes = UINT8, INT64, INT64, INT32, FLOAT64, FLOAT32, FLOAT32, FLOAT32
        workspace = _Workspace(*map(Pointer.view, starts, dtypes, strict=True))
        block, group, panel_range = k.unravel_index(
            call.chunk, [0, self.op.conv.groups, size(ceildiv(panel_count, self.chunk_panels))]
        )
        first_tile = block * size(self.block_tiles)
        tile_count = k.minimum(size(self.block_tiles), size(prod(self.tile_grid)) - first_tile)
        self.indirection_buffer.clear_padding_pixel(workspace.indirection_buffer)
        for row in k.range(tile_count):
            (workspace.row_table + row).store((workspace.inputs + row * self.pitch).to_integer())
        for row in k.range(tile_count):
            batch, corner = self._locate_tile(call, first_tile + row)
            self._emit_pixel_table(call, workspace, batch, corner)
            gains, counts = locate(call, self.work.operands[3], group), self._count_outputs(call, corner)
            status = self.call(k, self.callees[3], workspace.indirection_buffer, group * channel_count, gains, *counts)
            (workspace.needs_direct_sum + row).store(status)
            inputs = workspace.inputs + row * self.pitch
            self.call(
                k,
                self.callees[1],
                workspace.indirection_buffer,
                group * channel_count,
                channel_count,
                inputs,
                self._compute_product_stride(self.pitch),
            )
        emitter = FormulaEmitter.from_formula(call, self.work.formula)
        first_panel = panel_range * size(self.chunk_panels)
        for group_panel in k.range(first_panel, k.minimum(first_panel + size(self.chunk_panels), panel_count)):
            panel = group * panel_count + group_panel
            self._emit_products(call, workspace, locate(call, self.work.operands[1], panel), tile_count)
            for row in k.range(tile_count):
                batch, corner = self._locate_tile(call, first_tile + row)
                with k.when(is_direct := (workspace.needs_direct_sum + row).load().ne(0)):
                    self._emit_pixel_table(call, workspace, batch, corner)
                    self._emit_direct_sums(call, workspace, group, panel)
                with k.when(~is_direct):
                    self.call(k, self.callees[2], workspace.products + row * width, workspace.outputs)
                self._emit_outputs(call, emitter.fix_axes({0: batch}), workspace, corner, panel * width)

    def _locate_tile(self, call: KernelInvocation, tile_index: Int) -> tuple[Int, list[Int]]:
        """Return the batch index and the coordinates of the first output of tile `tile_index`."""
        batch, *coordinates = call.k.unravel_index(tile_index, [*map(call.size, self.tile_grid)])
        axes = zip(coordinates[::2], coordinates[1::2], self.op.axes, self.op.conv.dilations, strict=True)
        return batch, [tile_set * (axis.output_count * dilation) + phase for tile_set, phase, axis, dilation in axes]

    def _emit_pixel_table(self, call: KernelInvocation, workspace: _Workspace, batch: Int, corner: list[Int]) -> None:
        axes = zip(corner, self.op.axes, self.op.conv.pads, strict=True)
        starts = [index * axis.stride - call.size(before) for index, axis, (before, _) in axes]
        self.indirection_buffer.fill_table(call, workspace.indirection_buffer, batch, starts)

    def _emit_products(self, call: KernelInvocation, workspace: _Workspace, weights: Pointer, tile_count: Int) -> None:
        k, tile, (_, product_count, channel_count, width) = call.k, self.tile, self.extents
        for product_index in k.range(product_count):
            rows = Rows(
                workspace.row_table, tile_count, channel_count, product_index * self._compute_product_stride(self.pitch)
            )
            panel = weights + product_index * (channel_count * width)
            block = workspace.products + product_index * self._compute_product_stride(width)
            for part, prefetch, row in tile.iterate_tiles(rows, panel):
                self.call(k, tile, *tile.build_arguments(part, panel, block + row * width, 0, prefetch))

    def _emit_direct_sums(self, call: KernelInvocation, workspace: _Workspace, group: Int, panel: Int) -> None:
        """Compute the outputs of the tile in `workspace.indirection_buffer` from the original weights."""
        k, tile, axes, channel_count = call.k, self.tile, self.op.axes, self.extents[2]
        outputs, window = [axis.output_count for axis in axes], [axis.tap_count for axis in axes]
        for taps in k.ndindex(window):
            for output in k.ndindex(outputs):
                position = [index * axis.stride + tap for index, tap, axis in zip(output, taps, axes, strict=True)]
                pixel = self.indirection_buffer.load_pixel_address(workspace.indirection_buffer, position)
                (workspace.window_table + k.ravel_multi_index(output, outputs)).store(pixel.to_integer())
            tap_index = k.constant(k.ravel_multi_index(taps, window))
            weights = locate(call, self.work.operands[2], panel, tap_index)
            rows = Rows(workspace.window_table, math.prod(outputs), channel_count, group * channel_count)
            for part, prefetch, row in tile.iterate_tiles(rows, weights):
                self.call(
                    k, tile, *tile.build_arguments(part, weights, workspace.outputs + row * tile.width, 0, prefetch)
                )
            for offset in k.range(0, math.prod(outputs) * tile.width, tile.width):
                carry_in_float64(workspace.outputs + offset, workspace.totals + offset, tile.width, tap_index > 0)

    def _count_outputs(self, call: KernelInvocation, corner: list[Int]) -> list[Int]:
        """Return, for each axis, how many outputs of the tile at `corner` lie inside the image."""
        axes = zip(self.work.formula.shape[1:-1], corner, self.op.axes, self.op.conv.dilations, strict=True)
        return [call.k.minimum(x.output_count, (call.size(size) - start + (d - 1)) // d) for size, start, x, d in axes]

    def _emit_outputs(
        self, call: KernelInvocation, emitter: FormulaEmitter, workspace: _Workspace, corner: list[Int], column: Int
    ) -> None:
        k, axes, dilations = call.k, self.op.axes, self.op.conv.dilations
        for output in k.ndindex(self._count_outputs(call, corner)):
            coordinates = {
                i + 1: start + index * d
                for i, (start, index, d) in enumerate(zip(corner, output, dilations, strict=True))
            }
            sums = (
                workspace.outputs + k.ravel_multi_index(output, [axis.output_count for axis in axes]) * self.tile.width
            )
            emit_epilogue(emitter.fix_axes(coordinates), self.tile, sums, column)
