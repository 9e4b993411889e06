"""Depthwise and small-group convolution. A strip of adjacent outputs shares its loads of inputs and weights."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import attrs

from kernelrt.dtypes import FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, is_literal, prod
from kernelrt.kernel.formula_emitter import FormulaEmitter, estimate_term_cycles, locate
from kernelrt.kernel.language import Int, LaneRange, Variable
from kernelrt.kernel.layout_rules import ensure_dense
from kernelrt.kernel.library.conv.indirection_buffer import IndirectionBuffer
from kernelrt.kernel.routine import CHUNK_CYCLES, Kernel, KernelInvocation, kernel_for
from kernelrt.kernel.summation import BLOCK_TERMS
from kernelrt.kernel.target import Target

STRIP_WIDTHS = (8, 7, 6)
"""The candidate output counts of a strip. About eight independent sums saturate two multipliers of latency 4."""

MAX_TAPS = 32
"""The limit on the taps along the last axis times the group size, because both loops are unrolled."""

MAX_UNROLLED_TAPS = 9
"""A window with up to this many terms, such as 3×3, is fully unrolled."""


@attrs.frozen
class DepthwiseConv(P.Composite):
    """A convolution with as many filters as channels, in which one vector holds several groups."""

    takes_epilogue = True
    conv: P.Conv

    def infer(self, *inputs: Value) -> Type:
        return self.conv.infer(*inputs)

    def decompose(self, *inputs: Value) -> Value:
        return self.conv.decompose(*inputs)


def create_depthwise_pass(target: Target) -> Pass:
    @rule(P.Conv)
    def convolve_within_lanes(value: Value) -> Value | None:
        conv, (image, weights), lanes = value.op, value.inputs, target.count_lanes(FLOAT32)
        if not isinstance(conv, P.Conv) or value.dtype != FLOAT32 or not is_literal(weights.shape) or 0 in value.shape:
            return None
        *outer_window, tap_count, group_size, filter_count = map(estimate_size, weights.shape)
        if (
            conv.groups < 4
            or filter_count != conv.groups * group_size
            or group_size == 0
            or lanes // 2 % group_size
            or tap_count * group_size > MAX_TAPS
            or math.prod(outer_window) > BLOCK_TERMS
        ):
            return None
        return DepthwiseConv(conv)(ensure_dense(image), P.COPY(weights))

    return Pass("choosing depthwise kernels", [convolve_within_lanes])


@kernel_for(DepthwiseConv)
@attrs.frozen
class DepthwiseKernel(Kernel):
    @cached_property
    def conv(self) -> P.Conv:
        assert isinstance(self.work.anchor, DepthwiseConv)
        return self.work.anchor.conv

    @cached_property
    def window(self) -> list[int]:
        return [*map(estimate_size, self.work.operands[1].view.shape[:-2])]

    @cached_property
    def group_size(self) -> int:
        """The number of channels in one group."""
        return estimate_size(self.work.operands[1].view.shape[-2])

    @property
    def channel_count(self) -> int:
        return self.conv.groups * self.group_size

    @cached_property
    def strip_width(self) -> int:
        width = self.work.formula.shape[-2]
        return (
            min(STRIP_WIDTHS, key=lambda strip_width: width % strip_width)
            if isinstance(width, int)
            else STRIP_WIDTHS[0]
        )

    @cached_property
    def grid(self) -> list[Size]:
        *outer_shape, width, _ = self.work.formula.shape
        return [*outer_shape, ceildiv(width, self.strip_width)]

    @cached_property
    def strip_cycles(self) -> int:
        vector_cycles = estimate_size(prod(self.window)) * self.group_size // 2 + sum(
            map(estimate_term_cycles, self.work.formula.terms)
        )
        return (
            self.strip_width
            * estimate_size(ceildiv(self.channel_count, self.target.count_lanes(FLOAT32)))
            * vector_cycles
        )

    @cached_property
    def chunk_strips(self) -> int:
        return max(CHUNK_CYCLES // 2 // self.strip_cycles, 1)

    @property
    def chunk_count(self) -> Size:
        return ceildiv(prod(self.grid), self.chunk_strips)

    @property
    def cycles(self) -> Size:
        return prod(self.grid) * self.strip_cycles

    @cached_property
    def input_uses(self) -> dict[int, list[tuple[int, int]]]:
        """Maps each input's offset along the last axis to the (output, tap) pairs of a strip that read it."""
        uses = defaultdict(list)
        for output, tap in itertools.product(range(self.strip_width), range(self.window[-1])):
            uses[output * self.conv.strides[-1] + tap * self.conv.dilations[-1]].append((output, tap))
        return dict(sorted(uses.items()))

    @cached_property
    def indirection_buffer(self) -> IndirectionBuffer:
        rows = (
            tuple(range(0, n * dilation, dilation))
            for n, dilation in zip(self.window[:-1], self.conv.dilations, strict=False)
        )
        return IndirectionBuffer(self.work.operands[0], (*rows, tuple(self.input_uses)))

    @property
    def scratch_bytes(self) -> Size:
        return self.indirection_buffer.scratch_bytes

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, first, emitter = call.k, call.chunk * self.chunk_strips, FormulaEmitter.from_formula(call, self.work.formula)
        stop = k.minimum(first + self.chunk_strips, call.size(prod(self.grid)))
        self.indirection_buffer.clear_padding_pixel(call.scratch)
        for batch, *line, strip_index in k.iterate_coordinates(first, stop, [*map(call.size, self.grid)]):
            axes = zip([*line, strip_index * self.strip_width], self.conv.strides, self.conv.pads, strict=True)
            self.indirection_buffer.fill_table(
                call, call.scratch, batch, [position * stride - call.size(pads[0]) for position, stride, pads in axes]
            )
            self._emit_strip(call, emitter.fix_axes(dict(enumerate([batch, *line]))), strip_index * self.strip_width)

    def _emit_strip(self, call: KernelInvocation, emitter: FormulaEmitter, start: Int) -> None:
        k, axis, width = call.k, len(self.window), self.work.formula.shape[-2]
        outputs = [emitter.fix_axes({axis: start + i}) for i in range(self.strip_width)]
        term_count = math.prod(self.window) * self.group_size
        is_unrolled, zeros = term_count <= MAX_UNROLLED_TAPS, k.constant(0, FLOAT32)
        for lane_range in k.iterate_lanes(0, self.channel_count, [self.target.count_lanes(FLOAT32)]):
            sums = [k.variable(zeros.splat(lane_range.lanes)) for _ in outputs]
            outer_window = self.window[:-1]
            for taps in itertools.product(*map(range, outer_window)) if is_unrolled else k.ndindex(outer_window):
                # A large window has a partial sum for each of its rows.
                row_sums = (
                    [k.variable(zeros.splat(lane_range.lanes)) for _ in outputs] if term_count > BLOCK_TERMS else sums
                )
                for group_channel in range(self.group_size):
                    self._filter_row(call, taps, group_channel, lane_range, row_sums)
                for total, row_sum in zip(sums, row_sums, strict=True) if row_sums is not sums else ():
                    total.set(total.get() + row_sum.get())
            for output_index, (output, total) in enumerate(zip(outputs, sums, strict=True)):
                is_inside = width % self.strip_width == 0 or k.constant(start + output_index) < call.size(width)
                with k.when(is_inside):
                    output.vectorise(axis + 1, lane_range).store(total.get())

    def _filter_row(
        self,
        call: KernelInvocation,
        taps: Sequence[Int],
        group_channel: int,
        lane_range: LaneRange,
        sums: list[Variable],
    ) -> None:
        """Add one row of the window, for `group_channel` of each group, to `sums`, loading each input once."""
        row = [
            locate(call, self.work.operands[1], *taps, tap, group_channel, lane_range.start)
            for tap in range(self.window[-1])
        ]
        weights = [tap.load(lane_range.lanes, lane_range.mask) for tap in row]
        for position, uses in enumerate(self.input_uses.values()):
            address = self.indirection_buffer.load_pixel_address(call.scratch, [*taps, position])
            pixel = (address + lane_range.start).load(lane_range.lanes, lane_range.mask)
            if self.group_size > 1:
                pixel = pixel.shuffle(
                    [lane - lane % self.group_size + group_channel for lane in range(lane_range.lanes)]
                )
            for output, tap in uses:
                sums[output].set(call.k.fma(pixel, weights[tap], sums[output].get()))
