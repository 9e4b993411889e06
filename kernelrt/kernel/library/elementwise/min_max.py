"""The minimum and the maximum of a tensor in one sweep, for dynamic quantisation."""

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.primitives.quantised import BlockExtremes
from kernelrt.graph.sizes import Size
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Val
from kernelrt.kernel.layout_rules import ensure_contiguous, register_layout_rule
from kernelrt.kernel.routine import Kernel, KernelInvocation, kernel_for
from kernelrt.kernel.target import Target

UNROLL = 4
"""The number of independent vectors needed to hide the latency of a comparison."""


@register_layout_rule(BlockExtremes)
def read_in_storage_order(value: Value, target: Target) -> Value:
    (x,) = value.inputs
    while isinstance(x.op, P.Reshape | P.Transpose):
        x = x.inputs[0]
    return value.op(ensure_contiguous(x).reshape(value.inputs[0].size))


def _select_minimum(a: Val, b: Val) -> Val:
    """Return the minimum in one instruction. It need not propagate NaN, because the maximum does."""
    return a.k.select(a < b, a, b)


@kernel_for(BlockExtremes)
@attrs.frozen
class ExtremesKernel(Kernel):
    """A chunk computes the minimum and the maximum of one block of elements."""

    @property
    def chunk_count(self) -> Size:
        return self.work.formula.shape[0]

    @property
    def cycles(self) -> Size:
        (x,) = self.work.operands
        return 2 * x.view.shape[0] // self.target.count_lanes(x.dtype)

    def emit_chunk(self, call: KernelInvocation) -> None:
        assert isinstance(self.work.anchor, BlockExtremes)
        k, (x,), block = call.k, self.work.operands, self.work.anchor.block_size
        lanes, first = self.target.count_lanes(x.dtype), call.chunk * block
        source, count = locate(call, x) + first, k.minimum(block, call.size(x.view.shape[0]) - first)
        zeros = k.constant(0, x.dtype)
        lows, highs = ({n: k.variable(zeros.splat(n)) for n in (UNROLL * lanes, lanes)} for _ in range(2))
        for lane_range in k.iterate_lanes(0, count, list(lows)):
            elements = (source + lane_range.start).load(lane_range.lanes, lane_range.mask)
            lows[lane_range.lanes].set(_select_minimum(lows[lane_range.lanes].get(), elements))
            highs[lane_range.lanes].set(k.maximum(highs[lane_range.lanes].get(), elements))
        low = _select_minimum(*(total.get().reduce(_select_minimum, lanes) for total in lows.values())).reduce(
            _select_minimum
        )
        high = k.maximum(*(total.get().reduce(k.maximum, lanes) for total in highs.values())).reduce(k.maximum)
        locate(call, self.work.formula.destination, call.chunk).store(
            k.pack([k.select(high.ne(high), high, low), high])
        )
