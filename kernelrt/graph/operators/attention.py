"""Attention and rotary embedding.

They are written out rather than expanded from ONNX's bodies, so that a causal mask, a window or a sequence length
becomes a key range of the attention composite and is never stored as a [query, key] tensor.
"""

import functools
import math
import operator
from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, FLOAT64, INT64, is_float
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Operand, Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.passes import attention as composite
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size


def split_heads(x: Value, head_count: Size) -> Value:
    """Convert `x` from [batch, position, head × feature] to [batch, head, position, feature]. Rank 4 is unchanged."""
    if x.ndim == 4:
        return x
    if x.ndim != 3:
        raise ShapeError(f"requires inputs of rank 3 or 4, got rank {x.ndim}")
    get_assumptions().require(
        head_count, ">=", 1, f"requires a head count >= 1 for an input of rank 3, got {head_count}"
    )
    head_size = get_assumptions().resolve(x.shape[2] // head_count)
    get_assumptions().require(
        x.shape[2], "==", head_count * head_size, f"cannot divide the last axis among {head_count} heads"
    )
    return x.reshape(*x.shape[:2], head_count, head_size).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    batch, heads, positions, features = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, positions, heads * features)


def extend_cache(keys: Value, values: Value, past_keys: Value | None, past_values: Value | None) -> tuple[Value, Value]:
    if past_keys is None and past_values is None:
        return keys, values
    if past_keys is None or past_values is None:
        raise ShapeError(
            f"requires past_key and past_value together, got only {'past_value' if past_keys is None else 'past_key'}"
        )
    get_assumptions().require(
        past_values.shape[2], "==", past_keys.shape[2], "requires past_key and past_value of equal sequence length"
    )
    return F.concat([past_keys, keys], 2), F.concat([past_values, values], 2)


@attrs.frozen
class KeyRange:
    """Each query attends to the keys in [start, stop). Both bounds broadcast to [batch, head, query, 1]."""

    start: Operand
    stop: Operand


def compute_key_range(
    query_count: Size, key_count: Operand, offset: Operand, before: int | None = None, after: int | None = None
) -> KeyRange:
    """Limit query i to keys from `offset + i - before` to `offset + i + after` inclusive, and below `key_count`.

    None leaves that side unbounded. `key_count` and `offset` may be tensors of shape [batch, 1, 1, 1].
    """
    position = F.arange(query_count)[:, None] + offset
    # Window sizes are capped so that the int64 bounds cannot overflow.
    start = 0 if before is None else position - min(before, F.UNBOUNDED_INDEX)
    stop = key_count if after is None else F.minimum(position + (min(after, F.UNBOUNDED_INDEX) + 1), key_count)
    return KeyRange(start, stop)


@attrs.frozen
class AttentionOutput:
    """The attention result and its intermediate scores. Using a score tensor computes and stores it separately."""

    result: Value
    scores: tuple[Value, Value, Value, Value]
    """The scores after scaling, after soft-capping, after masking, and after the softmax."""


def _repeat_kv_heads(x: Value, head_count: Size) -> Value:
    batch, kv_head_count, *trailing_shape = x.shape
    if get_assumptions().decide(head_count, "==", kv_head_count):
        return F.require_shape(x, (batch, head_count, *trailing_shape))
    group_size = get_assumptions().specialise(head_count) // max(get_assumptions().specialise(kv_head_count), 1)
    get_assumptions().require(
        head_count,
        "==",
        kv_head_count * group_size,
        "requires a number of query heads that is a multiple of the number of key/value heads",
    )
    return F.broadcast_to(x[:, :, None], (batch, kv_head_count, group_size, *trailing_shape)).reshape(
        batch, head_count, *trailing_shape
    )


def _combine_masks(masks: Sequence[Value], dtype: np.dtype) -> Value:
    """Return the sum of `masks` as one bias, in which False is -inf."""
    biases = [mask.astype(dtype) for mask in masks if mask.dtype != BOOL]
    if conditions := [mask for mask in masks if mask.dtype == BOOL]:
        biases.append(F.where(functools.reduce(operator.and_, conditions), F.to_tensor(0, dtype), -math.inf))
    return functools.reduce(operator.add, biases)


def attend(
    queries: Value,
    keys: Value,
    values: Value,
    masks: Sequence[Value] = (),
    key_range: KeyRange | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0,
    sink: Value | None = None,
    in_float64: bool = False,
) -> AttentionOutput:
    """Compute attention over `queries`, `keys` and `values`, each of shape [batch, head, position, feature].

    Each of `masks` is added to the scores or, if it is boolean, selects the keys to attend to. A query whose keys are
    all masked has a result of zero. `sink` broadcasts to [batch, head, query, 1], and is an extra score in the
    denominator of the softmax.
    """
    result_dtype, (batch, head_count, query_count, head_size) = queries.dtype, queries.shape
    if not is_float(result_dtype):
        raise ShapeError(f"requires floating-point queries, got {result_dtype}")
    keys = F.require_shape(keys, (batch, *keys.shape[1:3], head_size))
    values = F.require_shape(values, (*keys.shape[:3], values.shape[3]))
    queries = queries.astype(FLOAT64) if in_float64 else widen_tensor(queries)
    dtype, score_shape = queries.dtype, (batch, head_count, query_count, keys.shape[2])
    keys, values = (_repeat_kv_heads(widen_tensor(x).astype(dtype), head_count) for x in (keys, values))
    if scale is None:
        scale = 1 / math.sqrt(max(get_assumptions().specialise(head_size), 1))

    multiply = composite.ScoreModifier(P.Elementwise("mul"), 0, 2)
    tanh = composite.ScoreModifier(P.Elementwise("tanh"), 0, 1)
    modifiers = (multiply, tanh, multiply) if softcap > 0 else (multiply,)
    factors = (scale / softcap, softcap) if softcap > 0 else (scale,)
    inputs = [queries, keys, values, *(F.full(score_shape, factor, dtype) for factor in factors)]
    if masks:
        inputs.append(F.broadcast_to(_combine_masks(masks, dtype), score_shape))
    per_query = [] if key_range is None else [F.to_tensor(key_range.start, INT64), F.to_tensor(key_range.stop, INT64)]
    if sink is not None:
        per_query.append(sink.astype(dtype))
    inputs += [F.broadcast_to(x, (*score_shape[:3], 1)) for x in per_query]
    op = composite.Attention(
        modifiers, has_bias=bool(masks), has_key_range=key_range is not None, has_sink=sink is not None
    )
    is_empty = 0 in (*score_shape, head_size, values.shape[3])
    result = op.decompose(*inputs) if is_empty else op(*inputs)

    operands = op.split_operands(inputs)
    scaled, masked = queries @ keys.T * scale, op.compute_scores(operands)
    capped = F.tanh(scaled / softcap) * softcap if softcap > 0 else scaled
    return AttentionOutput(
        result.astype(result_dtype), (scaled, capped, masked, op.compute_weights(masked, operands.sink))
    )


@onnx_op(since=23)
def Attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    node: Node,
) -> tuple[Value, Value, Value, Value]:
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise ShapeError(
            "requires left_window_size and right_window_size >= -1 and qk_matmul_output_mode from 0 to 3, got "
            f"{left_window_size}, {right_window_size} and {qk_matmul_output_mode}"
        )
    if lengths is not None and past_key is not None:
        raise ShapeError("requires at most one of the inputs nonpad_kv_seqlen and past_key, got both")
    queries = split_heads(q, q_num_heads)
    keys, values = extend_cache(split_heads(k, kv_num_heads), split_heads(v, kv_num_heads), past_key, past_value)
    query_count, total_length = queries.shape[2], keys.shape[2]
    # Opset 23 only broadcasts the mask. Later opsets pad its last axis, even if that has size 1.
    masks = [] if mask is None else [_pad_mask(mask, total_length) if node.version >= 24 else mask]
    key_count: Operand = total_length
    offset: Operand = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        key_count = lengths.astype(INT64).reshape(queries.shape[0], 1, 1, 1)
        offset = key_count - query_count
    before, after = (None if size < 0 else size for size in (left_window_size, 0 if is_causal else right_window_size))
    is_bounded = lengths is not None or before is not None or after is not None
    key_range = compute_key_range(query_count, key_count, offset, before, after) if is_bounded else None
    in_float64 = bool(softmax_precision) and to_numpy_dtype(softmax_precision) == FLOAT64
    attended = attend(queries, keys, values, masks, key_range, scale=scale, softcap=softcap, in_float64=in_float64)
    y = attended.result if q.ndim == 4 else merge_heads(attended.result)
    return y, keys, values, attended.scores[qk_matmul_output_mode].astype(q.dtype)


def _pad_mask(mask: Value, key_count: Size) -> Value:
    """Pad the last axis of `mask` to `key_count`, so that keys past its end are masked out."""
    if not mask.ndim or get_assumptions().decide(mask.shape[-1], "==", key_count, default=True):
        return mask
    get_assumptions().require(
        key_count, ">=", mask.shape[-1], "requires an attn_mask whose last axis is no longer than the number of keys"
    )
    return F.pad_axis(widen_tensor(mask), -1, 0, key_count - mask.shape[-1], False if mask.dtype == BOOL else -math.inf)


def rotate_features(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotate the leading features of `x` in pairs, by the angles that `cos` and `sin` describe.

    `x` is [batch, head, position, feature], and `cos` and `sin` are [batch, position, pair].
    """
    *leading, head_size = x.shape
    pair_count = cos.shape[-1]
    get_assumptions().require(
        head_size, ">=", 2 * pair_count, "requires a head size of at least twice the columns of cos_cache"
    )
    axis = 4 if interleaved else 3
    pairs = widen_tensor(F.narrow(x, 3, 0, 2 * pair_count)).reshape(
        *leading, *((pair_count, 2) if interleaved else (2, pair_count))
    )
    cos, sin = (
        F.move_axis(F.require_shape(part, cos.shape).astype(pairs.dtype)[..., None, :, None, :], -2, axis - 5)
        for part in (cos, sin)
    )
    # A reversed view supplies the other element of each pair, so one formula computes both halves.
    signs = F.to_tensor([[-1, 1]] if interleaved else [[-1], [1]], pairs.dtype)
    y = pairs * F.broadcast_to(cos, pairs.shape) + F.narrow(pairs, axis, 1, 2, -1) * (sin * signs)
    unrotated = F.narrow(x, 3, 2 * pair_count, get_assumptions().resolve(head_size - 2 * pair_count))
    return F.concat([y.reshape(*leading, 2 * pair_count).astype(x.dtype), unrotated], 3)


@onnx_op(since=23)
def RotaryEmbedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: Size = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    rotary_dim = rotary_embedding_dim or heads.shape[3]
    pair_count = get_assumptions().resolve(rotary_dim // 2)
    get_assumptions().require(rotary_dim, "==", 2 * pair_count, "requires an even rotary_embedding_dim or head size")
    get_assumptions().require(pair_count, ">=", 0, "requires rotary_embedding_dim >= 0")
    get_assumptions().require(cos.shape[-1], ">=", pair_count, "requires a column of cos_cache for each rotated pair")
    cos, sin = (F.narrow(F.require_shape(cache, cos.shape), -1, 0, pair_count) for cache in (cos, sin))
    if positions is not None:
        cos, sin = F.take(cos, positions, 0), F.take(sin, positions, 0)
    y = rotate_features(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(y)
