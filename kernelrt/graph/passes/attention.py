"""The attention composite, and the rule that recognises it however its scores are scaled, masked or capped."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from kernelrt.dtypes import FLOAT32, FLOAT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.passes.engine import Pass, rule

MAX_SCORE_MODIFIERS = 8
"""The limit on operations between the product and the softmax. A scale, a cap, a bias and a mask total six."""


@attrs.frozen
class ScoreModifier:
    """An elementwise operation with `arity` operands, of which the one at index `position` is the scores."""

    op: P.Elementwise
    position: int
    arity: int


@attrs.frozen
class AttentionOperands[T]:
    """The inputs of an Attention, by role."""

    queries: T
    """[*batch, position, feature], as are `keys` and `values`."""
    keys: T
    values: T
    score_operands: Sequence[T]
    """The operands of the score modifiers, followed by the bias if there is one. Each is [*batch, query, key]."""
    key_range: Sequence[T]
    """Empty, or the int64 tensors (start, stop) of shape [*batch, query, 1]. They may exceed the key axis."""
    sink: T | None
    """An extra score of shape [*batch, query, 1] that contributes only to the denominator of the softmax."""


@attrs.frozen
class Attention(P.Composite):
    """Computes softmax(score_modifiers(Q Kᵀ) + bias) V. The inputs are in the field order of AttentionOperands."""

    score_modifiers: tuple[ScoreModifier, ...]
    clears_nan: bool = False
    """Whether a query whose softmax is NaN, as when every key is masked, gets weights of zero."""
    has_bias: bool = False
    """Whether a bias is added to the scores. A bias of -inf masks the key even if its score is NaN."""
    has_key_range: bool = False
    """Whether each query attends only to keys in [start, stop). Keys and values outside all ranges may be NaN."""
    has_sink: bool = False

    @property
    def is_masked(self) -> bool:
        """Whether keys can be masked. If so, a query whose scores are all -inf has a result of zero."""
        return self.has_bias or self.has_key_range

    def split_operands[T](self, inputs: Sequence[T]) -> AttentionOperands[T]:
        queries, keys, values, *others = inputs
        sink = others.pop() if self.has_sink else None
        score_operand_count = len(others) - 2 * self.has_key_range
        return AttentionOperands(
            queries, keys, values, others[:score_operand_count], others[score_operand_count:], sink
        )

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (*inputs[0].shape[:-1], inputs[2].shape[-1])

    def apply_score_modifiers(self, scores: Any, score_operands: Sequence[Any], apply: Callable[..., Any]) -> Any:
        """Return `scores` after the score modifiers, in any arithmetic for which `apply(op, *operands)` works."""
        remaining = list(score_operands)
        for modifier in self.score_modifiers:
            operands = [remaining.pop(0) for _ in range(modifier.arity - 1)]
            scores = apply(modifier.op, *operands[: modifier.position], scores, *operands[modifier.position :])
        return scores

    def compute_scores(self, operands: AttentionOperands[Value]) -> Value:
        """Return the input of the softmax, which is -inf for masked keys."""
        products = operands.queries @ operands.keys.T
        scores = self.apply_score_modifiers(products, operands.score_operands, lambda op, *arguments: op(*arguments))
        if self.has_bias:
            bias = operands.score_operands[-1]
            scores = F.where(F.equal(bias, -math.inf), -math.inf, scores + bias)
        if self.has_key_range:
            (start, stop), key_index = operands.key_range, F.arange(scores.shape[-1])
            scores = F.where((key_index >= start) & (key_index < stop), scores, -math.inf)
        return scores

    def compute_weights(self, scores: Value, sink: Value | None) -> Value:
        """Return the softmax of `scores` along the key axis."""
        axis = scores.ndim - 1
        weights = P.Softmax(axis)(scores if sink is None else F.concat([scores, sink], axis))
        weights = F.narrow(weights, axis, 0, scores.shape[axis])
        if self.clears_nan:
            weights = F.where(F.equal(weights, weights), weights, 0)
        return F.where(_is_fully_masked(scores), 0, weights) if self.is_masked else weights

    def decompose(self, *inputs: Value) -> Value:
        operands = self.split_operands(inputs)
        if self.has_key_range:
            operands = _clear_padding(operands)
        scores = self.compute_scores(operands)
        result = self.compute_weights(scores, operands.sink) @ operands.values
        return F.where(_is_fully_masked(scores), 0, result) if self.is_masked else result


def _is_fully_masked(scores: Value) -> Value:
    return F.equal(scores.max(-1, keepdims=True), -math.inf)


def _clear_padding(operands: AttentionOperands[Value]) -> AttentionOperands[Value]:
    """Zero the keys and values outside all key ranges, because a zero weight or gradient times NaN is NaN."""
    (start, stop), key_index = operands.key_range, F.arange(operands.keys.shape[-2])[:, None]
    is_used = (key_index >= start.min(-2, keepdims=True)) & (key_index < stop.max(-2, keepdims=True))
    return attrs.evolve(operands, keys=F.where(is_used, operands.keys, 0), values=F.where(is_used, operands.values, 0))


def _skip_batch_reshape(x: Value) -> Value:
    """Return the input of `x` if `x` is a reshape of only the batch axes, and otherwise `x`."""
    return x.inputs[0] if isinstance(x.op, P.Reshape) and x.inputs[0].shape[-2:] == x.shape[-2:] else x


def _trace_scores(x: Value, max_depth: int = MAX_SCORE_MODIFIERS) -> tuple[Value, list[tuple[Value, int]]] | None:
    """Return the matrix product from which the scores `x` derive and the operations applied since, or None.

    Each operation is paired with the position of its score operand.
    """
    x = _skip_batch_reshape(x)
    if isinstance(x.op, P.MatMul):
        return x, []
    if isinstance(x.op, P.Elementwise) and max_depth:
        for position, operand in enumerate(x.inputs):
            if operand.dtype == x.dtype and (found := _trace_scores(operand, max_depth - 1)):
                return found[0], [*found[1], (x, position)]
    return None


def _split_scale(x: Value) -> tuple[Value, float]:
    """Return `(a, scale)` if `x` is `a` times a scalar literal, and otherwise `(x, 1.0)`."""
    match x:
        case Value(P.Elementwise("mul"), (a, b)) if (scale := P.get_uniform_scalar(b)) is not None:
            return a, float(scale)
    return x, 1.0


@rule(P.MatMul)
def recognise_attention(value: Value) -> Value | None:
    weights, values = _skip_batch_reshape(value.inputs[0]), value.inputs[1]
    clears_nan = False
    match weights:
        case Value(P.Elementwise("where"), (Value(P.Elementwise("ne"), (a, b)), zero, c)):
            if a is b is c and P.get_uniform_scalar(zero) == 0:
                weights, clears_nan = _skip_batch_reshape(c), True
    if (
        weights.op != P.Softmax(weights.ndim - 1)
        or value.ndim < 3
        or value.dtype not in (FLOAT32, FLOAT64)
        or 0 in weights.shape
    ):
        return None
    if not (found := _trace_scores(weights.inputs[0])) or 0 in found[0].inputs[0].shape:
        return None
    (queries, query_scale), (keys, key_scale) = map(_split_scale, found[0].inputs)
    scale = F.full(found[0].shape, query_scale * key_scale, value.dtype)
    modifiers, operands = (
        ([], []) if query_scale * key_scale == 1 else ([ScoreModifier(P.Elementwise("mul"), 0, 2)], [scale])
    )
    for operation, position in found[1]:
        op, others = operation.op, [*operation.inputs[:position], *operation.inputs[position + 1 :]]
        assert isinstance(op, P.Elementwise)
        if (
            (op.name, position) == ("div", 0)
            and (divisor := P.get_uniform_scalar(others[0]))
            and 1e-9 < abs(divisor) < 1e9
        ):
            op, others = P.Elementwise("mul"), [F.full(operation.shape, 1 / divisor)]
        modifiers.append(ScoreModifier(op, position, len(operation.inputs)))
        operands += others
    tensors = [x.reshape(*value.shape[:-2], *x.shape[-2:]) for x in (queries, keys.T, values, *operands)]
    return Attention(tuple(modifiers), clears_nan)(*tensors)


RECOGNISE_ATTENTION = Pass("recognising attention", [recognise_attention])
