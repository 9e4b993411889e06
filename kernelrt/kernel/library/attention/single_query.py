"""Attention for a single query, as in decoding. It is vectorised along features and keys instead of queries."""

import math
from collections.abc import Sequence

from kernelrt.dtypes import FLOAT64
from kernelrt.graph.fusion.fused_step import Access, Work
from kernelrt.graph.passes.attention import Attention, AttentionOperands
from kernelrt.kernel.formula_emitter import FormulaEmitter, load_along_axis, locate
from kernelrt.kernel.language import Int, LaneRange, Pointer, Val
from kernelrt.kernel.library.attention.online_softmax import (
    add_sink,
    compute_shift,
    compute_weighted_mean,
    load_key_range,
    modify_scores,
)
from kernelrt.kernel.maths import elementary_functions
from kernelrt.kernel.routine import KernelInvocation
from kernelrt.kernel.summation import BLOCK_TERMS


def emit_single_query(call: KernelInvocation, work: Work, scores: Pointer, batch: Int, query: Int) -> None:
    """Emit attention for the query at (`batch`, `query`).

    Keys and values must have dense features, and `scores` needs capacity for the key count rounded up to a vector.
    """
    assert isinstance(work.anchor, Attention)
    k, attention, lanes = call.k, work.anchor, call.k.target.count_lanes(scores.dtype)
    operands = attention.split_operands(work.operands)
    first_key, key_stop = load_key_range(call, operands, batch, query)
    key_count = key_stop - first_key
    for index in k.range(key_count):
        vectors = locate(call, operands.queries, batch, query), locate(call, operands.keys, batch, first_key + index)
        (scores + index).store(_emit_dot_product(vectors, call.size(operands.keys.view.shape[2])))
    shift = compute_shift(
        _emit_modified_scores(call, attention, operands, scores, (batch, query, first_key), key_count)
    )
    lane_totals = k.variable(k.constant(0, FLOAT64).splat(lanes))
    for start in k.range(0, key_count, lanes):
        (scores + start).store(weight := elementary_functions.exp_nonpositive((scores + start).load(lanes) - shift))
        lane_totals.set(lane_totals.get() + weight.astype(FLOAT64))
    total = lane_totals.get().reduce(Val.__add__).astype(scores.dtype)
    if operands.sink is not None:
        total = add_sink(total, shift, locate(call, operands.sink, batch, query).load())
    emitter = FormulaEmitter.from_formula(call, work.formula).fix_axes({0: batch, 1: query}).hoist_invariants()
    for lane_range in k.iterate_lanes(0, call.size(operands.values.view.shape[2]), [4 * lanes, lanes]):
        sums = _emit_weighted_sum(call, operands.values, scores, (batch, first_key), key_count, lane_range)
        emitter.vectorise(2, lane_range).store(compute_weighted_mean(attention, sums, total, key_count))


def _emit_dot_product(vectors: Sequence[Pointer], length: Int) -> Val:
    k, dtype = vectors[0].k, vectors[0].dtype
    lanes = k.target.count_lanes(dtype)
    zeros, block_length = k.constant(0, dtype).splat(lanes), BLOCK_TERMS * lanes
    total = k.variable(zeros)
    for start in k.range(0, length, block_length):
        partial_sum = k.variable(zeros)
        for lane_range in k.iterate_lanes(start, k.minimum(length - start, block_length), [lanes]):
            a, b = ((vector + lane_range.start).load(lanes, lane_range.mask) for vector in vectors)
            partial_sum.set(k.fma(a, b, partial_sum.get()))
        total.set(total.get() + partial_sum.get())
    return total.get().reduce(Val.__add__)


def _emit_modified_scores(
    call: KernelInvocation,
    attention: Attention,
    operands: AttentionOperands[Access],
    scores: Pointer,
    origin: tuple[Int, Int, Int],
    key_count: Int,
) -> Val:
    """Apply the score modifiers and the bias to `scores` in place, and return their maximum.

    `origin` is the (batch, query, key) of score 0.
    """
    k, lanes, (batch, query, first_key) = call.k, call.k.target.count_lanes(scores.dtype), origin
    max_score = k.variable(k.constant(-math.inf, scores.dtype).splat(lanes))
    for start in k.range(0, key_count, lanes):
        mask = k.create_lane_mask(k.minimum(key_count - start, lanes), lanes)
        score_operands = [
            load_along_axis(call, locate(call, x, batch, query, first_key + start), x.view.axes[2], lanes, mask)
            for x in operands.score_operands
        ]
        score = k.select(mask, modify_scores(attention, (scores + start).load(lanes), score_operands), -math.inf)
        (scores + start).store(score)
        max_score.set(k.select(score > max_score.get(), score, max_score.get()))
    return max_score.get().reduce(k.maximum)


def _emit_weighted_sum(
    call: KernelInvocation,
    values: Access,
    weights: Pointer,
    origin: tuple[Int, Int],
    key_count: Int,
    lane_range: LaneRange,
) -> Val:
    """Sum the weighted values' features in `lane_range`. `origin` is the (batch, key) of weight 0."""
    k, (batch, first_key) = call.k, origin
    sums = k.variable(k.constant(0, FLOAT64).splat(lane_range.lanes))
    for start in k.range(0, key_count, BLOCK_TERMS):
        partial_sums = k.variable(k.constant(0, weights.dtype).splat(lane_range.lanes))
        for index in k.range(start, k.minimum(start + BLOCK_TERMS, key_count)):
            value = locate(call, values, batch, first_key + index, lane_range.start).load(
                lane_range.lanes, lane_range.mask
            )
            partial_sums.set(k.fma((weights + index).load(), value, partial_sums.get()))
        sums.set(sums.get() + partial_sums.get().astype(FLOAT64))
    return sums.get().astype(weights.dtype)
