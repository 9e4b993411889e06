"""Pooling and depthwise convolution of a channels-first image, such as a model's input.

Transposing the image to channels-last and back would cost more than the operation itself. So the kernel is vectorised
along rows, and pads each band of rows as it copies it into scratch.
"""

import functools
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.passes import rule
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, is_literal, prod, round_up
from kernelrt.kernel.formula_emitter import FormulaEmitter, locate
from kernelrt.kernel.language import Int, LaneRange, Pointer, Val
from kernelrt.kernel.layout_rules import is_dense, register_layout_rule
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import CHUNK_CYCLES, Kernel, KernelInvocation, kernel_for
from kernelrt.kernel.row_kernel import store_rows_densely

CHANNELS_LAST, CHANNELS_FIRST = P.Transpose((0, 2, 3, 1)), (0, 3, 1, 2)

MIN_STRIP_ROWS, MAX_STRIP_ROWS = 4, 8
"""The output rows in a strip, which share their loads. A wide window needs more sums to hide their latency."""

MAX_TAPS, MAX_STRIDE = 7, 2
"""The limits on the window size and the stride along each axis."""

MAX_UNROLLED_TAPS = 3
"""The widest window whose loop over columns is unrolled."""

BAND_ELEMENTS = 6000
"""The number of padded input elements in a band, chosen so that a band fits in L1."""


@attrs.frozen
class PlaneWindows(P.Composite):
    """Reduces each window of an image [batch, channel, row, column] that is padded with a scalar.

    If weights [channel, *window] are provided, the result is the weighted sum of each window.
    """

    takes_epilogue = True
    name: str
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]

    def infer(self, *inputs: Value) -> Type:
        spatial_shape = [size + sum(pads) for size, pads in zip(inputs[0].shape[2:], self.pads, strict=True)]
        return FLOAT32, (
            *inputs[0].shape[:2],
            *F.count_window_positions(spatial_shape, self.window, self.strides, self.dilations),
        )

    def decompose(self, *inputs: Value) -> Value:
        image, fill, *weights = inputs
        padded = F.pad(CHANNELS_LAST(image), [(0, 0), *self.pads, (0, 0)], fill)
        terms = F.extract_windows(padded, self.window, self.strides, self.dilations)
        return F.reduce(self.name, terms * weights[0].transpose(1, 2, 0) if weights else terms, (3, 4)).transpose(
            *CHANNELS_FIRST
        )


def _is_supported(x: Value, window: Sequence[Size], strides: Sequence[int]) -> bool:
    if x.op != CHANNELS_LAST or x.dtype != FLOAT32 or not is_dense(x.inputs[0]) or 0 in x.shape:
        return False
    return is_literal(window) and max(map(estimate_size, window)) <= MAX_TAPS and max(strides) <= MAX_STRIDE


def _extract_padding(x: Value) -> tuple[Value, tuple[tuple[Size, Size], ...], Value] | None:
    """Match `x` as a padded image, and return the image, its row and column pads, and the fill value.

    Return None unless all the padding has the same value.
    """
    pads: list[list[Size]] = [[0, 0], [0, 0]]
    fills = set()
    while isinstance(x.op, P.Concat) and (axis := x.op.axis) >= 2:
        inner = [position for position, part in enumerate(x.inputs) if P.get_uniform_scalar(part) is None]
        if len(inner) != 1:
            return None
        for position, part in enumerate(x.inputs):
            if position != inner[0]:
                pads[axis - 2][position > inner[0]] += part.shape[axis]
                fills.add(P.get_uniform_scalar(part).tobytes())
        x = x.inputs[inner[0]]
    fill = np.frombuffer(min(fills, default=bytes(4)), FLOAT32).reshape(())
    return (x, tuple((before, after) for before, after in pads), F.to_tensor(fill)) if len(fills) <= 1 else None


@rule(P.Reduce)
def pool_planes(value: Value) -> Value | None:
    match value:
        case Value(P.Reduce("add" | "max" as name, (3, 4)), (Value(P.Windows(_, window, strides, dilations), (x,)),)):
            if _is_supported(x, window, strides) and (match := _extract_padding(x.inputs[0])):
                image, pads, fill = match
                pool = PlaneWindows(name, tuple(map(estimate_size, window)), strides, dilations, pads)
                return CHANNELS_LAST(pool(image, fill)).reshape(*value.shape)
    return None


@rule(P.Conv)
def convolve_planes(value: Value) -> Value | None:
    conv, (x, weights) = value.op, value.inputs
    assert isinstance(conv, P.Conv)
    if weights.shape[-2:] != (1, conv.groups) or not _is_supported(x, weights.shape[:-2], conv.strides):
        return None
    convolve = PlaneWindows(
        "add", tuple(map(estimate_size, weights.shape[:2])), conv.strides, conv.dilations, conv.pads
    )
    return CHANNELS_LAST(convolve(x.inputs[0], F.to_tensor(0, FLOAT32), weights[:, :, 0].transpose(2, 0, 1)))


register_layout_rule(PlaneWindows)(store_rows_densely)


@kernel_for(PlaneWindows)
@attrs.frozen
class PlaneKernel(Kernel):
    @cached_property
    def op(self) -> PlaneWindows:
        assert isinstance(self.work.anchor, PlaneWindows)
        return self.work.anchor

    @cached_property
    def lanes(self) -> int:
        return self.target.count_lanes(FLOAT32)

    @cached_property
    def strip_rows(self) -> int:
        return MIN_STRIP_ROWS if self.op.window[1] <= MAX_UNROLLED_TAPS else MAX_STRIP_ROWS

    def _count_inputs(self, output_count: Any, axis: int) -> Any:
        """Return how many inputs along `axis` cover `output_count` outputs, which may be a Size or a kernel integer."""
        return output_count * self.op.strides[axis] + (self.op.window[axis] - 1) * self.op.dilations[axis]

    @cached_property
    def pitch(self) -> Size:
        """The length of a padded row in scratch, with capacity for full-vector loads and stores."""
        read_length = self._count_inputs(round_up(self.work.formula.shape[3], self.lanes), 1)
        return round_up(
            sizes.maximum(read_length, self.op.pads[1][0] + self.work.operands[0].view.shape[3]), self.lanes
        )

    @cached_property
    def band_rows(self) -> Size:
        max_rows = BAND_ELEMENTS // self.op.strides[0] // sizes.maximum(self.pitch, 1)
        return round_up(sizes.clamp(max_rows, 1, sizes.maximum(self.work.formula.shape[2], 1)), self.strip_rows)

    @cached_property
    def grid(self) -> tuple[Size, ...]:
        return *self.work.formula.shape[:2], ceildiv(self.work.formula.shape[2], self.band_rows)

    @cached_property
    def band_cycles(self) -> Size:
        return self.band_rows * (self.pitch // self.lanes) * (4 + prod(self.op.window))

    @cached_property
    def chunk_bands(self) -> Size:
        return sizes.maximum(CHUNK_CYCLES // 2 // sizes.maximum(self.band_cycles, 1), 1)

    @property
    def bind_time_sizes(self) -> Sequence[Size]:
        return self.pitch, self.band_rows, self.grid[2], self.chunk_bands

    @property
    def chunk_count(self) -> Size:
        return ceildiv(prod(self.grid), self.chunk_bands)

    @property
    def cycles(self) -> Size:
        return prod(self.grid) * self.band_cycles

    @property
    def scratch_bytes(self) -> Size:
        return self._count_inputs(self.band_rows, 0) * self.pitch * FLOAT32.itemsize

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, size, band = call.k, call.size, call.scratch.view(FLOAT32)
        first, emitter = call.chunk * size(self.chunk_bands), FormulaEmitter.from_formula(call, self.work.formula)
        fill = locate(call, self.work.operands[1]).load().splat(self.lanes)
        for element in k.range(0, size(self.scratch_bytes // FLOAT32.itemsize), self.lanes):
            (band + element).store(fill)
        stop = k.minimum(first + size(self.chunk_bands), size(prod(self.grid)))
        for batch, channel, band_index in k.iterate_coordinates(first, stop, [*map(size, self.grid)]):
            top, plane = band_index * size(self.band_rows), emitter.fix_axes({0: batch, 1: channel}).hoist_invariants()
            row_count = k.minimum(size(self.band_rows), size(self.work.formula.shape[2]) - top)
            self._emit_band(call, band, (batch, channel), top, row_count, fill)
            # A tall strip would be mostly wasted on the last few rows.
            tall_strip_end = (
                k.minimum((row_count + (MIN_STRIP_ROWS - 1)) // self.strip_rows * self.strip_rows, row_count)
                if self.strip_rows > MIN_STRIP_ROWS
                else 0
            )
            for strip_rows, start, end in [
                (self.strip_rows, 0, tall_strip_end),
                (MIN_STRIP_ROWS, tall_strip_end, row_count),
            ]:
                for row in k.range(start, end, strip_rows):
                    self._emit_strip(call, plane, band, channel, (top, row, row_count), strip_rows)

    def _emit_strip(
        self,
        call: KernelInvocation,
        plane: FormulaEmitter,
        band: Pointer,
        channel: Int,
        position: tuple[Int, ...],
        strip_rows: int,
    ) -> None:
        k, (top, row, row_count), width = call.k, position, call.size(self.work.formula.shape[3])
        for column in k.range(0, width, self.lanes):
            corner = band + (row * self.op.strides[0] * call.size(self.pitch) + column * self.op.strides[1])
            lane_range = LaneRange(
                column, self.lanes, k.create_lane_mask(k.minimum(width - column, self.lanes), self.lanes)
            )
            for row_offset, total in enumerate(self._reduce_windows(call, corner, channel, strip_rows)):
                with k.when(k.constant(row + row_offset) < row_count):
                    plane.fix_axes({2: top + row + row_offset}).vectorise(3, lane_range).store(total)

    def _load_pixels(self, line: Pointer, offset: Int) -> Val:
        """Load a vector of pixels at `offset` in `line`.

        For a constant `offset`, it shuffles full aligned vectors, which neighbouring taps then share.
        """
        lanes, stride = self.lanes, self.op.strides[1]
        if not isinstance(offset, int):
            return (line + offset).load_strided(stride, lanes)
        indices = [offset % lanes + lane * stride for lane in range(lanes)]
        starts = range(offset - indices[0], offset - indices[0] + indices[-1] + 1, lanes)
        return line.k.join([(line + start).load(lanes) for start in starts]).shuffle(indices)

    def _emit_band(
        self, call: KernelInvocation, band: Pointer, plane: tuple[Int, Int], top: Int, row_count: Int, fill: Val
    ) -> None:
        """Copy the input rows that a band reads into `band`. The left and right padding is already filled."""
        k, image = call.k, self.work.operands[0]
        height, width = map(call.size, image.view.shape[2:])
        for row in k.range(self._count_inputs(row_count, 0)):
            line = band + (row * call.size(self.pitch) + call.size(self.op.pads[1][0]))
            source = k.constant(top * self.op.strides[0] + row - call.size(self.op.pads[0][0]))
            with k.when(is_inside := (source >= 0) & (source < height)):
                pixels = locate(call, image, *plane, source)
                for lane_range in k.iterate_lanes(0, width, [self.lanes]):
                    (line + lane_range.start).store(
                        (pixels + lane_range.start).load(self.lanes, lane_range.mask), lane_range.mask
                    )
            with k.when(~is_inside):
                for lane_range in k.iterate_lanes(0, width, [self.lanes]):
                    (line + lane_range.start).store(fill, lane_range.mask)

    def _reduce_windows(self, call: KernelInvocation, corner: Pointer, channel: Int, strip_rows: int) -> list[Val]:
        """Return one vector of outputs for each of `strip_rows` rows, loading each vector of inputs once."""
        k, op, weights = call.k, self.op, self.work.operands[2:]
        identity = k.constant(P.get_reduction_identity(op.name, FLOAT32), FLOAT32)
        combine = scalar_ops.get_operation(op.name)
        totals = [k.variable(identity.splat(self.lanes)) for _ in range(strip_rows)]
        uses = sorted(
            (i * op.strides[0] + tap * op.dilations[0], i, tap)
            for i in range(strip_rows)
            for tap in range(op.window[0])
        )
        # Without weights, one row of a window is reduced once for all the outputs that share it.
        shared_taps = 1 if weights else op.window[1]
        is_unrolled = op.window[1] <= shared_taps * MAX_UNROLLED_TAPS
        for tap_column in range(0, op.window[1], shared_taps) if is_unrolled else k.range(op.window[1]):
            taps = [
                locate(call, weight, channel, tap, tap_column).load()
                for weight in weights
                for tap in range(op.window[0])
            ]
            for row, group in itertools.groupby(uses, lambda use: use[0]):
                line = corner + row * call.size(self.pitch)
                offsets = ((tap_column + i) * op.dilations[1] for i in range(shared_taps))
                pixels = functools.reduce(combine, (self._load_pixels(line, offset) for offset in offsets))
                for _, output, tap in group:
                    total = totals[output].get()
                    totals[output].set(k.fma(pixels, taps[tap], total) if taps else combine(pixels, total))
        return [total.get() for total in totals]
