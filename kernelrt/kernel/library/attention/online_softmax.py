"""The softmax arithmetic of the attention kernel: masking, merging partial results, and normalisation."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT64
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.passes.attention import Attention, AttentionOperands
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Builder, Int, Val
from kernelrt.kernel.maths import elementary_functions, scalar_ops
from kernelrt.kernel.routine import KernelInvocation, Routine

MAX_SCORE_ROW, TOTAL_ROW, FIRST_SUM_ROW = range(3)
"""The rows of a softmax state, which has a column for each query: the maximum score, the total of the weights
relative to that maximum, and then the weighted sum of each feature of the values.
"""


def load_key_range(
    call: KernelInvocation, operands: AttentionOperands[Access], batch: Int, query: Int
) -> tuple[Int, Int]:
    """Return the (start, stop) of the keys of `query`, clamped so that 0 <= start <= stop <= key count."""
    k, key_count = call.k, call.size(operands.keys.view.shape[1])
    if not operands.key_range:
        return 0, key_count
    start, stop = (
        k.minimum(k.maximum(locate(call, bound, batch, query).load(), 0), key_count) for bound in operands.key_range
    )
    return k.minimum(start, stop), stop


def modify_scores(attention: Attention, scores: Val, score_operands: Sequence[Val]) -> Val:
    """Apply the score modifiers of `attention` to `scores`, and then add the bias."""
    scores = attention.apply_score_modifiers(scores, score_operands, scalar_ops.emit_primitive)
    if not attention.has_bias:
        return scores
    bias = score_operands[-1].splat(scores.lanes)
    return scores.k.select(bias.eq(-math.inf), -math.inf, scores + bias)


def compute_shift(max_score: Val) -> Val:
    """Return what to subtract from scores whose maximum is `max_score`: 0 for -inf, because -inf - -inf is NaN."""
    return max_score.k.select(max_score.eq(-math.inf), 0, max_score)


def add_sink(total: Val, shift: Val, sink: Val) -> Val:
    """Add the weight of the score `sink` to `total`. A total of 0 stays 0, as it identifies a fully masked query."""
    return total.k.select(total.eq(0), 0, total + elementary_functions.exp(sink - shift))


def compute_weighted_mean(attention: Attention, sums: Val, total: Val, key_count: Int) -> Val:
    """Divide `sums` by the `total` weight. If that is 0 or NaN, return what the unfused graph would."""
    k = sums.k
    has_no_weight = total.eq(0) if attention.clears_nan else k.constant(key_count).eq(0)
    mean = sums * (1 / k.select(has_no_weight, 1, total))
    if attention.is_masked:
        mean = k.select(total.eq(0), 0, mean)
    return k.select(total.ne(total), 0, mean) if attention.clears_nan else mean


@attrs.frozen
class StateMerger(Routine):
    """Merges the softmax state of one segment of keys into a float64 accumulator with the same rows.

    The parameters are (state, accumulator, row_count, width, segment_offset). The accumulator is not read when
    `segment_offset` is 0. The merged state is also written back to `state`, rounded to `dtype`.
    """

    dtype: np.dtype

    def emit(self, k: Builder) -> None:
        state, accumulator = k.add_pointer_parameter(self.dtype), k.add_pointer_parameter(FLOAT64)
        row_count, width, segment_offset = (k.add_integer_parameter() for _ in range(3))
        lanes = self.target.count_lanes(FLOAT64)

        def load_both(offset: Int) -> tuple[Val, Val]:
            return (accumulator + offset).load(lanes), (state + offset).load(lanes).astype(FLOAT64)

        def store_both(offset: Int, merged: Val) -> None:
            (accumulator + offset).store(merged)
            (state + offset).store(merged.astype(self.dtype))

        with k.when(segment_offset.eq(0)):
            for offset in k.range(0, row_count * width, lanes):
                store_both(offset, (state + offset).load(lanes).astype(FLOAT64))
            k.emit_return()
        for column in k.range(0, width, lanes):
            max_scores = load_both(MAX_SCORE_ROW * width + column)
            store_both(MAX_SCORE_ROW * width + column, max_score := k.maximum(*max_scores))
            accumulator_scale, segment_scale = (
                elementary_functions.exp(score - compute_shift(max_score)) for score in max_scores
            )
            for row in k.range(TOTAL_ROW, row_count):
                accumulated, segment_sum = load_both(row * width + column)
                store_both(row * width + column, k.fma(accumulated, accumulator_scale, segment_sum * segment_scale))
