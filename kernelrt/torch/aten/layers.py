"""Translations of matrix products, convolutions, normalisation, pooling, resizing and attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from kernelrt.dtypes import INT64, is_float
from kernelrt.graph.model.kernel_graph import Tensor
from kernelrt.torch.aten.arithmetic import apply_scale
from kernelrt.torch.aten.registry import (
    AtenCall,
    Operand,
    Size,
    TracedTensor,
    register_translation,
    reject_if,
    to_literal,
)

LSTM_MODE = 2
"""The `mode` of `mkldnn_rnn_layer` that selects an LSTM."""


@register_translation("mm", "bmm", "mv", "dot")
def matmul(call: AtenCall, a: Tensor, b: Tensor) -> Tensor:
    return a @ b if is_float(a.dtype) else call.widen(a) @ call.widen(b)


@register_translation("addmm", "baddbmm")
def addmm(call: AtenCall, bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    if beta == alpha == 1 and is_float(a.dtype):
        return a @ b + bias
    y = apply_scale(call, matmul(call, a, b), alpha)
    return y if beta == 0 else y + apply_scale(call, bias, beta)


def _broadcast_to_rank(values: Any, rank: int) -> list[int]:
    values = to_literal(values if isinstance(values, list | tuple) else [values])
    return values * rank if len(values) == 1 else values


@register_translation()
def convolution(
    call: AtenCall,
    x: TracedTensor,
    weight: TracedTensor,
    bias: Tensor | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Tensor:
    strides, pads, dilations, output_pads = (
        _broadcast_to_rank(v, x.ndim - 2) for v in (stride, padding, dilation, output_padding)
    )
    window = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": to_literal(groups)}
    for axis in range(weight.ndim):
        weight.specialise_size(axis)
    if transposed:
        return call.op("ConvTranspose", x, weight, bias, output_padding=output_pads, **window)
    return call.op("Conv", x, weight, bias, **window)


def _apply_affine(
    call: AtenCall, x: Tensor, scale: Tensor | None, bias: Tensor | None, trailing_axes: int = 0
) -> Tensor:
    axes = range(1, 1 + trailing_axes)
    x = x if scale is None else x * call.unsqueeze(call.widen(scale), axes)
    return x if bias is None else x + call.unsqueeze(call.widen(bias), axes)


@register_translation("_native_batch_norm_legit_no_training")
def batch_norm(
    call: AtenCall,
    x: TracedTensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    reject_if(any(call.is_read[1:]), "batch norm's saved statistics")
    scale = call.expand(call.widen(1), [x.size(1)]) if scale is None else scale
    bias = call.expand(call.widen(0), [x.size(1)]) if bias is None else bias
    return [
        call.op("BatchNormalization", *map(call.widen, (x, scale, bias, mean, variance)), epsilon=to_literal(epsilon))
    ]


@register_translation()
def native_layer_norm(
    call: AtenCall, x: TracedTensor, shape: Sequence[Size], scale: Tensor | None, bias: Tensor | None, epsilon: Operand
) -> list[Tensor]:
    axes, widened = range(-len(shape), 0), call.widen(x)
    mean = widened.mean(*axes, keepdims=True)
    centred = widened - mean
    inverse_deviation = 1 / call.op("Sqrt", (centred * centred).mean(*axes, keepdims=True) + call.widen(epsilon))
    return [_apply_affine(call, centred * inverse_deviation, scale, bias), mean, inverse_deviation]


@register_translation()
def native_group_norm(
    call: AtenCall,
    x: TracedTensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch_size: Size,
    channel_count: Size,
    pixel_count: Size,
    group_count: int,
    epsilon: float,
) -> list[Tensor]:
    reject_if(any(call.is_read[1:]), "group norm's saved statistics")
    scale = call.expand(call.widen(1), [channel_count]) if scale is None else scale
    bias = call.expand(call.widen(0), [channel_count]) if bias is None else bias
    operands = map(call.widen, (x, scale, bias))
    return [call.op("GroupNormalization", *operands, num_groups=to_literal(group_count), epsilon=to_literal(epsilon))]


def _emit_pool(
    call: AtenCall, op_type: str, x: TracedTensor, rank: int, window: Any, stride: Any, padding: Any, **attributes: Any
) -> Any:
    kernel, strides, pads = (_broadcast_to_rank(v, rank) for v in (window, stride or window, padding))
    image = call.unsqueeze(call.widen(x), range(rank + 2 - x.ndim))
    pooled = call.op(op_type, image, kernel_shape=kernel, strides=strides, pads=pads * 2, **attributes)
    return pooled if x.ndim == rank + 2 else call.op("Squeeze", pooled, call.to_int_vector([0]))


def _translate_max_pool(
    rank: int,
    call: AtenCall,
    x: TracedTensor,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> list[Tensor]:
    reject_if(any(call.is_read[1:]), "max pooling's indices")
    dilations = _broadcast_to_rank(dilation, rank)
    return [
        _emit_pool(call, "MaxPool", x, rank, window, stride, padding, dilations=dilations, ceil_mode=int(ceil_mode))
    ]


def _translate_average_pool(
    rank: int,
    call: AtenCall,
    x: TracedTensor,
    window: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    reject_if(divisor is not None or not is_float(x.dtype), "average pooling of integers or with a divisor")
    attributes = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return _emit_pool(call, "AveragePool", x, rank, window, stride, padding, **attributes)


def _translate_adaptive_pool(
    is_mean: bool, call: AtenCall, x: TracedTensor, sizes: Sequence[Size]
) -> Tensor | list[Tensor]:
    """Pool `x` to the output `sizes`, one axis at a time.

    Each output element gathers as many indices as the widest window can have, and ignores those beyond its own window.
    """
    reject_if(any(call.is_read[1:]), "max pooling's indices")
    y = call.widen(x)
    for axis, size in zip(range(x.ndim - len(sizes), x.ndim), sizes, strict=True):
        length, window = call.cast(x.size(axis), INT64), call.unsqueeze(call.iota(size), [1])
        start, stop = window * length / size, ((window + 1) * length + size - 1) / size
        indices, trailing = start + call.iota((length + size - 1) / size + 1), range(2, 1 + x.ndim - axis)
        y = call.op("Gather", y, call.op("Min", indices, stop - 1), axis=axis)
        if is_mean:
            y = call.where(
                call.unsqueeze(indices < stop, trailing), y / call.unsqueeze(call.widen(stop - start), trailing), 0
            )
        y = call.op("ReduceSum" if is_mean else "ReduceMax", y, call.to_int_vector([axis + 1]), keepdims=0)
    return y if is_mean else [y]


for _rank in 2, 3:
    register_translation(f"max_pool{_rank}d_with_indices")(functools.partial(_translate_max_pool, _rank))
    register_translation(f"avg_pool{_rank}d")(functools.partial(_translate_average_pool, _rank))
    register_translation(f"_adaptive_avg_pool{_rank}d")(functools.partial(_translate_adaptive_pool, True))
    register_translation(f"adaptive_max_pool{_rank}d")(functools.partial(_translate_adaptive_pool, False))


@register_translation()
def mkldnn_rnn_layer(
    call: AtenCall,
    x: TracedTensor,
    weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor,
    recurrent_bias: Tensor,
    hidden: Tensor,
    cell_state: Tensor,
    reverse: bool,
    batch_sizes: Sequence[int],
    mode: int,
    hidden_size: int,
    layer_count: int,
    has_biases: bool,
    *flags: bool,
) -> list[Tensor]:
    """Translate one direction of one LSTM layer. `x` has the shape [time, batch, feature]."""
    reject_if(batch_sizes or mode != LSTM_MODE, f"recurrent layers with mode={mode} and batch_sizes={batch_sizes}")

    def to_onnx_order(gates: Tensor) -> Tensor:
        return call.op("Gather", call.widen(gates).reshape(1, 4, -1), call.to_int_vector([0, 3, 1, 2]), axis=1)

    weights = [to_onnx_order(w).reshape(1, 4 * hidden_size, -1) for w in (weight, recurrent_weight)]
    biases = call.op("Concat", to_onnx_order(bias), to_onnx_order(recurrent_bias), axis=1) if has_biases else None
    states = [call.reshape(call.widen(state), [1, x.size(1), hidden_size]) for state in (hidden, cell_state)]
    operands = call.widen(x), *weights, None if biases is None else biases.reshape(1, -1), None, *states
    y, *final_states = call.op(
        "LSTM", *operands, hidden_size=hidden_size, direction="reverse" if reverse else "forward", outputs=3
    )
    return [
        call.op("Squeeze", y, call.to_int_vector([1])),
        *(call.op("Reshape", s, call.op("Shape", hidden)) for s in final_states),
    ]


@register_translation()
def grid_sampler_2d(call: AtenCall, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    reject_if(mode == 2 and padding, "bicubic sampling without zero padding")
    modes = {"mode": ("linear", "nearest", "cubic")[mode], "padding_mode": ("zeros", "border", "reflection")[padding]}
    return call.op("GridSample", call.widen(x), call.widen(grid), align_corners=int(align_corners), **modes)


@register_translation("_scaled_dot_product_flash_attention_for_cpu")
def scaled_dot_product_attention(
    call: AtenCall,
    queries: TracedTensor,
    keys: TracedTensor,
    values: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: TracedTensor | None,
    scale: Operand | None,
) -> list[Tensor]:
    reject_if(dropout or any(call.is_read[1:]), "attention with dropout or a logsumexp result")
    scale = 1 / math.sqrt(queries.specialise_size(-1)) if scale is None else float(to_literal(scale))
    # PyTorch broadcasts the mask's last axis, which ONNX pads if it is shorter than the keys.
    mask: Tensor | None = attn_mask
    if attn_mask is not None and statically_known_true(attn_mask.example.shape[-1] == 1):
        mask = call.expand(attn_mask, [keys.size(-2)])
    return [call.op("Attention", queries, keys, values, mask, is_causal=int(is_causal), scale=scale)]
