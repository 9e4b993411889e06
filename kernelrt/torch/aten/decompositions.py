"""Decompositions that reduce the ATen operators without a translation to operators that have one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kernelrt.torch.aten.registry import find_translation
from kernelrt.torch.aten.schemas import check_scalar_ranges

KEY_PADDING_MASK_TYPE = 1
"""The `mask_type` of a mask of shape [batch, key]. Other masks already broadcast against the scores."""


def build_decomposition_table() -> dict[Any, Any]:
    """Return PyTorch's decompositions, plus those that it lacks for the fused transformer layers of torch.nn."""
    table = {**torch._decomp.decomposition_table, **torch._decomp.core_aten_decompositions()}
    table[torch.ops.aten._native_multi_head_attention.default] = _decompose_multi_head_attention
    table[torch.ops.aten._transformer_encoder_layer_fwd.default] = _decompose_encoder_layer
    linspace = torch.ops.aten.linspace
    table |= dict.fromkeys([getattr(linspace, name) for name in linspace.overloads()], _decompose_linspace)
    functional = (
        operation for operation in table if hasattr(operation, "_schema") and not operation._schema.is_mutable
    )
    untranslated = (operation for operation in functional if not find_translation(operation))
    return {operation: functools.partial(_decompose_call, operation, table[operation]) for operation in untranslated}


def _decompose_call(operation: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Check the scalar arguments, since `decomposition` may accept one that `operation` rejects, and then call it."""
    check_scalar_ranges(operation, args, kwargs)
    return decomposition(*args, **kwargs)


def _decompose_linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """Decompose linspace to match eager PyTorch.

    For an integer `dtype`, eager truncates `start` and `end` and steps in float64, but PyTorch's own decomposition does
    not.
    """
    if dtype is None or not torch._prims_common.is_integer_dtype(dtype):
        return torch._refs.linspace(start, end, steps, dtype=dtype, **placement)
    start, end = (x.to(torch.int64) if isinstance(x, Tensor) else torch.sym_int(x) for x in (start, end))
    return torch._refs.linspace(start, end, steps, dtype=torch.float64, **placement).to(dtype)


def _decompose_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    head_count: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    projections = map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    queries, keys, values = (x.unflatten(2, (head_count, width // head_count)).transpose(1, 2) for x in projections)
    scores = queries @ keys.transpose(2, 3) * (width // head_count) ** -0.5
    if mask is not None:
        is_masked = mask[:, None, None] != 0 if mask_type == KEY_PADDING_MASK_TYPE else mask != 0
        scores = torch.where(is_masked, -torch.inf, scores)
    weights = scores.softmax(-1)
    result = F.linear((weights @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_weights else weights


def _decompose_encoder_layer(x: Tensor, width: int, head_count: int, *args: Any) -> Tensor:
    projections, (use_gelu, norm_first, epsilon), norms, layers = args[:4], args[4:7], args[7:11], args[11:15]
    mask, mask_type = (*args[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        weight, bias, out_weight, out_bias = projections
        return _decompose_multi_head_attention(
            x,
            x,
            x,
            width,
            head_count,
            weight,
            bias,
            out_weight,
            out_bias,
            mask,
            need_weights=False,
            mask_type=mask_type,
        )[0]

    def apply_feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *layers[:2])), *layers[2:])

    for block, (scale, shift) in (attend, norms[:2]), (apply_feed_forward, norms[2:]):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x
