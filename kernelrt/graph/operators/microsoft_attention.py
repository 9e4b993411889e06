"""The attention operators of com.microsoft."""

from collections.abc import Sequence
from typing import Any

import attrs

from kernelrt.dtypes import FLOAT32, INT64, get_finite_range
from kernelrt.errors import UnsupportedError
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.operators import attention
from kernelrt.graph.operators.attention import (
    KeyRange,
    attend,
    compute_key_range,
    extend_cache,
    merge_heads,
    rotate_features,
    split_heads,
)
from kernelrt.graph.operators.microsoft_quantised import MICROSOFT, MatMulIntegerToFloat
from kernelrt.graph.operators.normalisation import RMSNormalization
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size

DEFAULT_MASK_FILTER_VALUE = -10000.0
"""The bias of padded keys, as the schemas define it."""


def _reject_unsupported(node: Node, **features: Any) -> None:
    """Raise UnsupportedError if any of `features` is a provided input or a true attribute value."""
    if used := [name for name, setting in features.items() if isinstance(setting, Value) or setting]:
        raise UnsupportedError(
            f"kernelrt does not support {node.op_type} with {' and '.join(used)} (node {node.name!r})"
        )


def _split_qkv(x: Value, widths: Sequence[Size]) -> list[Value]:
    """Split the last axis of `x` into queries, keys and values of `widths`."""
    get_assumptions().require(
        x.shape[-1], "==", sum(widths), "requires a packed axis equal to the sum of the query, key and value widths"
    )
    return F.split(x, -1, widths)


def _split_exact_heads(x: Value, head_count: int) -> Value:
    """Apply `split_heads`, and also check `head_count` against a tensor of rank 4."""
    heads = split_heads(x, head_count)
    get_assumptions().require(heads.shape[1], "==", head_count, f"requires {head_count} heads on axis 1")
    return heads


def _reject_negative_positions(positions: Value, cache: Value) -> Value:
    """Map negative `positions` past the end of `cache`, so that a lookup fails instead of wrapping around."""
    positions = positions.astype(INT64)
    return F.where(positions < 0, cache.shape[0], positions)


def _compute_valid_keys(mask: Value, batch: Size, key_count: Size) -> Value:
    """Return which keys are not padding.

    A `mask` of rank 2 or 3 is positive for those keys. One of rank 1 starts with the end of each sequence. With
    2 × batch elements the start of each sequence follows. With 3 × batch + 2 elements the cumulative query and key
    offsets follow, which are implied by the shapes because the inputs are padded and not packed.
    """
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim != 1:
        raise ShapeError(f"requires a padding mask of rank 1 to 3, got rank {mask.ndim}")
    key_index, limits = F.arange(key_count), mask.astype(INT64)
    if any(get_assumptions().decide(mask.size, "==", size, default=True) for size in (batch, 3 * batch + 2)):
        return key_index < F.narrow(limits, 0, 0, batch).reshape(batch, 1, 1, 1)
    get_assumptions().require(
        mask.size, "==", 2 * batch, "requires a 1-D mask of size batch, 2 * batch or 3 * batch + 2"
    )
    limits = limits.reshape(2, batch, 1, 1, 1)
    return (key_index < limits[0]) & (key_index >= limits[1])


@attrs.frozen
class _ScoreOptions:
    """The inputs and attributes that modify the scores of Attention, QAttention and MultiHeadAttention."""

    padding: Value | None
    bias: Value | None
    scale: float
    unidirectional: int
    mask_filter_value: float


def _attend_padded(heads: Sequence[Value], past_length: Size, options: _ScoreOptions) -> attention.AttentionOutput:
    queries, keys, values = heads
    query_count, key_count = queries.shape[2], keys.shape[2]
    masks = [] if options.bias is None else [options.bias]
    if options.padding is not None:
        is_valid = _compute_valid_keys(options.padding, queries.shape[0], key_count)
        masks.append(F.where(is_valid, F.to_tensor(0, FLOAT32), options.mask_filter_value))
    key_range = None
    if options.unidirectional:
        # The last query attends to every key, even if there are more new keys than queries.
        index = F.arange(query_count)[:, None]
        key_range = KeyRange(0, F.where(index < query_count - 1, index + (past_length + 1), key_count))
    return attend(queries, keys, values, masks, key_range, scale=options.scale or None)


def _attend_projected(
    parts: Sequence[Value], past: Value | None, num_heads: int, options: _ScoreOptions
) -> Sequence[Value]:
    queries, keys, values = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        past = F.require_shape(past, (2, *past.shape[1:]))
        keys, values = extend_cache(keys, values, past[0], past[1])
    attended = _attend_padded((queries, keys, values), 0 if past is None else past.shape[3], options)
    if values.shape[3] != keys.shape[3]:
        return (merge_heads(attended.result),)
    return merge_heads(attended.result), F.concat([keys[None], values[None]], 0)


@onnx_op(domain=MICROSOFT)
def Attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = DEFAULT_MASK_FILTER_VALUE,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    node: Node,
) -> Sequence[Value]:
    """Project `x` and apply attention. `rotary_embedding_dim` has no effect without `do_rotary`."""
    _reject_unsupported(node, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    _reject_unsupported(
        node, past_sequence_length=past_length, **{"a mask of rank 4": padding is not None and padding.ndim == 4}
    )
    if len(qkv_hidden_sizes) not in (0, 3):
        raise ShapeError(f"requires 3 qkv_hidden_sizes, got {list(qkv_hidden_sizes)}")
    projected = x @ weights if bias is None else x @ weights + bias
    parts = _split_qkv(projected, qkv_hidden_sizes or [weights.shape[-1] // 3] * 3)
    options = _ScoreOptions(padding, attention_bias, scale, unidirectional, mask_filter_value)
    return _attend_projected(parts, past, num_heads, options)


@onnx_op(domain=MICROSOFT)
def QAttention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    padding: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = DEFAULT_MASK_FILTER_VALUE,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    node: Node,
) -> Sequence[Value]:
    _reject_unsupported(node, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = MatMulIntegerToFloat(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    options = _ScoreOptions(padding, None, scale, unidirectional, mask_filter_value)
    return _attend_projected(_split_qkv(projected, [weights.shape[-1] // 3] * 3), past, num_heads, options)


@onnx_op(domain=MICROSOFT)
def MultiHeadAttention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = DEFAULT_MASK_FILTER_VALUE,
    node: Node,
) -> Sequence[Value]:
    _reject_unsupported(node, past_sequence_length=past_length, cache_indirection=cache_indirection)
    if k is None and v is not None:
        raise ShapeError("requires input key when input value is provided")
    parts = _unstack_parts(q, 3) if k is None else [q, *_unstack_parts(k, 2)] if v is None else [q, k, v]
    if bias is not None:
        widths = [part.shape[2] if part.ndim == 3 else part.shape[1] * part.shape[3] for part in parts]
        # Keys and values that are already split into heads come from a cache, which includes the bias.
        parts = [x + b if x.ndim == 3 else x for x, b in zip(parts, _split_qkv(bias, widths), strict=True)]
    queries, keys, values = (_split_exact_heads(part, num_heads) for part in parts)
    keys, values = extend_cache(keys, values, past_key, past_value)
    options = _ScoreOptions(padding, attention_bias, scale, unidirectional, mask_filter_value)
    attended = _attend_padded((queries, keys, values), 0 if past_key is None else past_key.shape[2], options)
    scores = attended.scores[2]
    if unidirectional:
        # ONNX Runtime reports the score of a later key as the lowest finite value, and not as -inf.
        scores = F.maximum(scores, get_finite_range(q.dtype)[0])
    return merge_heads(attended.result), keys, values, scores.astype(q.dtype)


def _unstack_parts(x: Value, count: int) -> list[Value]:
    """Split `x`, [batch, position, head, part, feature], into `count` tensors of [batch, position, head × feature]."""
    if x.ndim != 5:
        raise ShapeError(
            f"requires separate query, key and value inputs, or a stacked input of rank 5, got rank {x.ndim}"
        )
    batch, positions, heads, _, features = x.shape
    x = F.require_shape(x, (batch, positions, heads, count, features))
    return [x[:, :, :, part].reshape(batch, positions, heads * features) for part in range(count)]


@onnx_op(domain=MICROSOFT)
def RotaryEmbedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
    node: Node,
) -> Value:
    """Apply the standard RotaryEmbedding, with the inputs in com.microsoft's order.

    `is_packed_batching` only permits more tokens than `cos` has rows, and every position is checked regardless.
    """
    _reject_unsupported(node, scale=scale != 1)
    if positions.ndim < 2:
        positions = positions.reshape() + F.arange(x.shape[-2])
    heads = num_heads if num_heads or rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[-1])
    positions = _reject_negative_positions(positions, cos)
    return attention.RotaryEmbedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


@attrs.frozen
class _CacheLayout:
    """The position of one GroupQueryAttention step in the key/value cache. The tensors are [batch, 1, 1, 1]."""

    total_length: Size
    """The maximum of `lengths`."""
    lengths: Value
    """The number of valid keys of each sequence after this step."""
    query_offsets: Value
    """The position of each sequence's first query."""
    is_first_prompt: Value


def _compute_cache_layout(last_keys: Value, total_length: Size, queries: Value, past_key: Value | None) -> _CacheLayout:
    """Locate this step's `queries` in the cache, given the index of each sequence's last key in `last_keys`.

    A first prompt is padded on the right. Later queries end at the last key of their sequence.
    """
    batch, _, query_count, _ = queries.shape
    get_assumptions().require(
        total_length, ">=", query_count, "requires total_sequence_length >= the number of queries"
    )
    lengths = last_keys.astype(INT64).reshape(batch, 1, 1, 1) + 1
    is_first_prompt = F.to_tensor(total_length - query_count) < 1
    offsets = F.where(is_first_prompt, 0, lengths - query_count)
    is_valid = (lengths >= 0) & (offsets >= 0) & (offsets <= (0 if past_key is None else past_key.shape[2]))
    # The lookup is the identity for a valid length, and fails the run with an InputError for any other.
    lengths = F.take(F.arange(total_length + 1), F.where(is_valid, lengths, total_length + 1), 0)
    return _CacheLayout(total_length, lengths, F.where(is_first_prompt, 0, lengths - query_count), is_first_prompt)


def _split_grouped_heads(
    q: Value, k: Value | None, v: Value | None, num_heads: int, kv_num_heads: int
) -> tuple[Value, Value, Value]:
    """Return the queries, keys and values as [batch, head, position, feature]. Without `k` and `v`, `q` packs all."""
    if min(num_heads, kv_num_heads) < 1:
        raise ShapeError(f"requires num_heads and kv_num_heads >= 1, got {num_heads} and {kv_num_heads}")
    if k is None or v is None:
        features = q.shape[-1] // (num_heads + 2 * kv_num_heads)
        q, k, v = _split_qkv(q, [heads * features for heads in (num_heads, kv_num_heads, kv_num_heads)])
    queries = _split_exact_heads(q, num_heads)
    keys, values = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    batch, _, count, _ = queries.shape
    if not get_assumptions().decide(keys.shape[2], "==", count, default=True):
        get_assumptions().require(
            keys.shape[2], "==", 0, "requires as many new keys as queries, or 0 for a shared cache"
        )
        count = 0
    keys, values = (F.require_shape(x, (batch, kv_num_heads, count, x.shape[3])) for x in (keys, values))
    return queries, keys, values


def _look_up_rotation(
    cos: Value | None, sin: Value | None, position_ids: Value | None, layout: _CacheLayout, query_count: Size
) -> tuple[Value, Value]:
    """Return the cosines and sines of the new tokens, as [batch, position, pair]."""
    if cos is None or sin is None:
        raise ShapeError("requires inputs cos_cache and sin_cache when do_rotary is 1")
    positions = layout.query_offsets[:, 0, 0] + F.arange(query_count)
    if position_ids is not None:
        positions = F.where(layout.is_first_prompt, position_ids[:1, :1] + positions, position_ids[:, :query_count])
        positions = _reject_negative_positions(positions, cos)
    return F.take(cos, positions, 0), F.take(sin, positions, 0)


def _append_to_cache(past: Value | None, new: Value, layout: _CacheLayout) -> Value:
    """Return a cache that holds each sequence's past, then the rows of `new`, then zeros, in one copy."""
    past_capacity, starts = 0 if past is None else past.shape[2], layout.query_offsets
    is_preallocated = get_assumptions().decide(past_capacity, ">=", layout.total_length, default=False)
    capacity = past_capacity if is_preallocated else layout.total_length
    index = F.align_to_axis(F.arange(capacity), 2, 4)
    cache = F.full((*new.shape[:2], capacity, new.shape[3]), 0, new.dtype)
    is_past = index < starts
    if get_assumptions().decide(new.shape[2], ">=", 1, default=True):
        is_new = ~is_past & (index < starts + new.shape[2])
        # `new` is first copied into the cache's layout. Otherwise the entire cache would take the layout of `new`, and
        # be copied back.
        cache = F.where(is_new, F.gather(P.COPY(new), {2: F.where(is_new, index - starts, 0)}), cache)
    if past is not None and get_assumptions().decide(past_capacity, ">=", 1, default=True):
        # A cache of fixed capacity is read only at the index being written, so it can be updated in place.
        retained = past if past_capacity == capacity else F.gather(past, {2: F.where(is_past, index, 0)})
        cache = F.where(is_past, retained, cache)
    return cache


def _update_cache(past: Value | None, new: Value, layout: _CacheLayout, is_shared: bool) -> tuple[Value, Value]:
    """Return the present cache, and the `layout.total_length` rows that the queries attend to.

    A shared cache belongs to another layer, which has already appended the rows of this step.
    """
    if past is not None:
        past = F.require_shape(past, (*new.shape[:2], past.shape[2], new.shape[3]))
    if not is_shared:
        present = _append_to_cache(past, new, layout)
        return present, F.narrow(present, 2, 0, layout.total_length)
    if past is None:
        raise ShapeError("requires inputs past_key and past_value when key and value have length 0")
    get_assumptions().require(
        past.shape[2], ">=", layout.total_length, "requires total_sequence_length rows in a shared cache"
    )
    present = F.where(F.align_to_axis(F.arange(past.shape[2]), 2, 4) < layout.lengths, past, 0)
    return present, F.narrow(past, 2, 0, layout.total_length)


def _compute_window(query_count: Size, layout: _CacheLayout, causal: int, local_window_size: int) -> KeyRange:
    """Return each query's key range. `local_window_size` includes the query's position, so 0 masks every key."""
    if causal not in (0, 1):
        raise ShapeError(f"requires attribute causal to be 0 or 1, got causal={causal}")
    if not causal and local_window_size != -1:
        raise ShapeError(f"requires local_window_size=-1 when causal=0, got local_window_size={local_window_size}")
    before = local_window_size - 1 if local_window_size >= 0 else None
    return compute_key_range(query_count, layout.lengths, layout.query_offsets, before, 0 if causal else None)


def _require_together(**inputs: Value | None) -> None:
    if len({x is None for x in inputs.values()}) > 1:
        raise ShapeError(f"requires inputs {' and '.join(inputs)} to be provided together")


@onnx_op(domain=MICROSOFT)
def GroupQueryAttention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_keys: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    node: Node,
) -> tuple[Value, Value, Value]:
    _reject_unsupported(node, k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    _reject_unsupported(node, k_scale=k_scale, v_scale=v_scale, kv_cache_bit_width=kv_cache_bit_width)
    _reject_unsupported(
        node, query_seqlens=query_seqlens, sliding_window_cache=sliding_window_cache, qk_output=qk_output
    )
    _require_together(key=k, value=v)
    _require_together(past_key=past_key, past_value=past_value)
    _require_together(q_norm_weight=q_gain, k_norm_weight=k_gain)
    if past_key is not None and past_value is not None:
        past_value = F.require_shape(past_value, (*past_key.shape[:3], past_value.shape[-1]))

    queries, keys, values = _split_grouped_heads(q, k, v, num_heads, kv_num_heads)
    query_count, (total,) = queries.shape[2], total_length.read_sizes()
    is_shared = keys.shape[2] != query_count
    layout = _compute_cache_layout(last_keys, total, queries, past_key)
    if q_gain is not None and k_gain is not None:
        queries = RMSNormalization(queries, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        keys = RMSNormalization(keys, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        rotation = _look_up_rotation(cos, sin, positions, layout, query_count)
        queries = rotate_features(queries, *rotation, rotary_interleaved)
        keys = keys if is_shared else rotate_features(keys, *rotation, rotary_interleaved)
    present_key, keys = _update_cache(past_key, keys, layout, is_shared)
    present_value, values = _update_cache(past_value, values, layout, is_shared)

    key_range = _compute_window(query_count, layout, causal, local_window_size)
    masks = [] if bias is None else [F.require_shape(bias[..., :total], (*bias.shape[:-1], total))]
    if sink is not None:
        sink = sink.reshape(num_heads, 1, 1)
    elif smooth_softmax == 1:
        sink = F.to_tensor(0, FLOAT32)
    attended = attend(queries, keys, values, masks, key_range, scale=scale or None, softcap=softcap, sink=sink)
    return merge_heads(attended.result), present_key, present_value
