"""Translations against eager PyTorch. Each test covers many operators, since tracing costs more than running."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


def assert_matches_eager(strict_compiler, function, *arguments):
    assert_close(strict_compiler(function, dynamic=False)(*arguments), function(*arguments), equal_nan=True)


def test_arithmetic_at_special_values_matches_eager(strict_compiler):
    def function(a, b):
        unary = a.expm1(), a.log1p(), a.trunc(), a**0.5, F.elu(a), F.softplus(a), F.hardsigmoid(a), a.clamp(-1, 2)
        return torch.stack(unary), a.sign(), a.sgn(), torch.stack([a // b, a % b, a.fmod(b), a.maximum(b)])

    special = torch.tensor([0, 1e-9, -0.75, 1, -1, 2.5, -7, 30, math.inf, -math.inf, math.nan])
    assert_matches_eager(strict_compiler, function, special[:, None], special)


def test_type_promotion_matches_eager(strict_compiler):
    def function(integers, uint8s, mask):
        return (
            integers // -3,
            integers % -3,
            integers / 2,
            integers < 1.5,
            uint8s + 200,
            mask + mask,
            mask.sum(),
            uint8s * integers,
        )

    integers = torch.randint(-9, 9, (16,))
    assert_matches_eager(
        strict_compiler, function, integers, torch.randint(256, (16,), dtype=torch.uint8), integers > 0
    )


def test_integer_linspace_truncates_its_endpoints(strict_compiler):
    def function(end):
        bounds = (4.3, end), (4.9, 50.5), (-2.5, 2**26 + 3)
        return [torch.linspace(start, stop, 50, dtype=torch.int32) for start, stop in bounds]

    assert_matches_eager(strict_compiler, function, torch.tensor(-3.7))


def test_indexing_matches_eager(strict_compiler):
    def function(x, i, j):
        written = x.clone()
        written[:, i, j] = x[:, 0, :2]
        written[::2, 1] = 3
        written[x > 1] = 0
        gathered = x[i, :, j], x[:, i[:, None], j], x.unfold(2, 3, 2) + 1, x.diagonal(1, 1, 2) + 1
        return written, gathered, x.masked_scatter(x > 0, x.flip(0)), x.topk(2), x.max(1)

    assert_matches_eager(strict_compiler, function, torch.randn(3, 4, 5), torch.tensor([2, -1]), torch.tensor([0, 3]))


def test_image_layers_match_eager(strict_compiler):
    def function(x, w):
        pooled = F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, 4), F.avg_pool2d(x, 2, ceil_mode=True)
        return pooled, F.conv_transpose2d(x, w, stride=2), F.group_norm(x, 2), F.pad(x, (1, 2, 0, 1), "reflect")

    assert_matches_eager(strict_compiler, function, torch.randn(2, 4, 7, 5), torch.randn(4, 3, 2, 2))


def test_grouped_query_attention_with_fully_masked_row_matches_eager(strict_compiler):
    mask = torch.rand(5, 6) > 0.3
    mask[2] = False

    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    assert_matches_eager(
        strict_compiler, function, torch.randn(2, 4, 5, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8), mask
    )


@pytest.mark.parametrize("dynamic", [False, None])
def test_attention_broadcasts_mask_axes_of_size_one(strict_compiler, dynamic):
    def function(q, k, v, masks):
        return [F.scaled_dot_product_attention(q, k, v, mask) for mask in masks]

    masks = [torch.tensor([[True], [False], [True]]), torch.randn(2, 1, 3, 1), torch.randn(1, 1), torch.randn(1, 6)]
    arguments = torch.randn(2, 4, 3, 8), torch.randn(2, 4, 6, 8), torch.randn(2, 4, 6, 8), masks
    assert_close(strict_compiler(function, dynamic=dynamic)(*arguments), function(*arguments))


@torch._dynamo.config.patch(allow_rnn=True)
def test_bidirectional_lstm_matches_eager(strict_compiler):
    assert_matches_eager(
        strict_compiler, nn.Sequential(nn.LSTM(3, 4, batch_first=True, bidirectional=True)), torch.randn(2, 3, 3)
    )


def test_fused_transformer_layers_match_eager(strict_compiler):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True).eval()

    def function(x, padding):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x)

    assert_matches_eager(
        strict_compiler, function, torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    )
