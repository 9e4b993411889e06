"""Graphs that resemble the pattern of a fusion or a simplification, but violate one of its preconditions."""

import numpy as np
import pytest

from tests.model_builders import ints, node
from tests.numpy_reference import (
    F16,
    F32,
    F64,
    I8,
    I32,
    U8,
    assert_outputs_match,
    batch_norm,
    conv,
    create_batch_norm_parameters,
    extract_windows,
    layer_norm,
    pad_image,
    quantise,
    sample_exact,
    softmax,
)

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1.5, -2, 3e38], F32)


def test_algebraic_identities_are_not_applied_to_special_values():
    nodes = [
        node("Mul", "x zero", "times"),
        node("Sub", "x x", "less"),
        node("Div", "x x", "over"),
        node("Equal", "x x", "same"),
    ]
    nodes += [node("Log", "x", "l"), node("Exp", "l", "back"), node("Sqrt", "x", "r"), node("Mul", "r r", "square")]
    x = SPECIAL
    with np.errstate(all="ignore"):
        expected = {
            "times": x * 0,
            "less": x - x,
            "over": x / x,
            "same": x == x,
            "back": np.exp(np.log(x)),
            "square": np.sqrt(x) ** 2,
        }
    assert_outputs_match(nodes, {"x": x}, {"zero": F32(0)}, expected)


def test_not_less_is_true_for_nan():
    nodes = [node("Less", "x one", "l"), node("Not", "l", "y"), node("Where", "l x one", "minimum")]
    assert_outputs_match(
        nodes, {"x": SPECIAL}, {"one": F32(1)}, {"y": ~(SPECIAL < 1), "minimum": np.where(SPECIAL < 1, SPECIAL, 1)}
    )


def test_adding_zero_clears_the_sign_of_zero():
    nodes = [
        node("Add", "x zero", "s"),
        node("Reciprocal", "s", "y"),
        node("Sub", "zero p", "n"),
        node("Reciprocal", "n", "z"),
    ]
    infinity = np.full(3, np.inf, F32)
    assert_outputs_match(
        nodes, {"x": -np.zeros(3, F32), "p": np.zeros(3, F32)}, {"zero": F32(0)}, {"y": infinity, "z": infinity}
    )


def test_neutral_operand_still_broadcasts():
    x, ones = sample_exact(3), np.ones((2, 1), F32)
    nodes = [
        node("Mul", "x ones", "a"),
        node("Pow", "x ones", "b"),
        node("Div", "x one", "c"),
        node("Where", "yes x ones", "d"),
    ]
    wide = x * ones
    assert_outputs_match(
        nodes,
        {"x": x},
        {"ones": ones, "one": np.ones((1, 1, 1), F32), "yes": True},
        {"a": wide, "b": wide, "c": x[None, None], "d": wide},
    )


@pytest.mark.parametrize(("onnx_type", "intermediate_dtype"), [(6, I32), (9, bool), (10, F16)])
def test_cast_round_trip_is_not_eliminated(onnx_type, intermediate_dtype):
    x = sample_exact(19) * F32(100.01)
    assert_outputs_match(
        [node("Cast", "x", "c", to=onnx_type), node("Cast", "c", "y", to=1)],
        {"x": x},
        {},
        {"y": x.astype(intermediate_dtype).astype(F32)},
        rtol=0,
        atol=0,
    )


def test_constants_do_not_reassociate_into_overflow():
    x = np.array([1e-30, -3e-31], F32)
    nodes = [node("Mul", "x big", "a"), node("Mul", "a big", "y"), node("Div", "x tiny", "z")]
    big, tiny = F32(1e25), F32(1e-40)
    assert_outputs_match(nodes, {"x": x}, {"big": big, "tiny": tiny}, {"y": x * big * big, "z": x / tiny})


def test_add_then_subtract_constant_keeps_rounding():
    x, magic = sample_exact(19), F32(1.5 * 2**23)
    assert_outputs_match(
        [node("Add", "x magic", "a"), node("Sub", "a magic", "y")], {"x": x}, {"magic": magic}, {"y": np.rint(x)}
    )


def test_floor_of_division_by_constant_is_exact():
    x = np.arange(1, 200, dtype=F32) * 41
    assert_outputs_match([node("Div", "x d", "q"), node("Floor", "q", "y")], {"x": x}, {"d": F32(41)}, {"y": x / 41})


def test_integer_division_does_not_cancel():
    x = np.arange(-9, 10, dtype=I32)
    nodes = [node("Div", "x four", "q"), node("Mul", "q four", "y")]
    assert_outputs_match(nodes, {"x": x}, {"four": I32(4)}, {"y": x - np.fmod(x, 4)})


def test_clips_with_disjoint_ranges_give_upper_bound():
    x = sample_exact(19)
    nodes = [node("Relu", "x", "r"), node("Clip", "r low high", "y"), node("Clip", "x high low", "crossed")]
    assert_outputs_match(nodes, {"x": x}, {"low": F32(-2), "high": F32(-1)}, {"y": x * 0 - 1, "crossed": x * 0 - 2})


@pytest.mark.parametrize(("mode", "value"), [("constant", 1.5), ("reflect", 0), ("edge", 0), ("wrap", 0)])
def test_nonzero_padding_is_not_folded_into_conv(mode, value):
    x, w = sample_exact(1, 2, 5, 5), sample_exact(3, 2, 3, 3, seed=1)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (2, 1)], mode, **({"constant_values": value} if value else {}))
    nodes = [node("Pad", "x pads value", "p", mode=mode), node("Conv", "p w", "y", pads=[1] * 4)]
    assert_outputs_match(
        nodes,
        {"x": x},
        {"w": w, "pads": ints(0, 0, 1, 2, 0, 0, 2, 1), "value": F32(value)},
        {"y": conv(padded, w, pad=1)},
    )


def test_zero_padding_is_not_folded_into_pooling():
    x = -np.abs(sample_exact(1, 2, 4, 4)) - 1
    nodes = [
        node("Pad", "x pads", "p"),
        node("MaxPool", "p", "maximum", kernel_shape=[2, 2]),
        node("AveragePool", "p", "mean", kernel_shape=[2, 2]),
    ]
    pooling_windows = extract_windows(pad_image(x, 1, 1, 1, 1), (2, 2))
    assert_outputs_match(
        nodes,
        {"x": x},
        {"pads": ints(0, 0, 1, 1, 0, 0, 1, 1)},
        {"maximum": pooling_windows.max((4, 5)), "mean": pooling_windows.mean((4, 5))},
    )


def test_pad_and_crop_do_not_cancel():
    x = sample_exact(5)
    nodes = [node("Pad", "x crop", "c"), node("Pad", "c grow", "y")]
    assert_outputs_match(nodes, {"x": x}, {"crop": ints(-1, -1), "grow": ints(1, 1)}, {"y": np.pad(x[1:-1], 1)})


def test_batch_norm_before_padded_conv_leaves_padding_zero():
    x, w, p = sample_exact(1, 2, 4, 4), sample_exact(3, 2, 3, 3, seed=9), create_batch_norm_parameters(2)
    nodes = [node("BatchNormalization", "x scale bias mean var", "n"), node("Conv", "n w", "y", pads=[1] * 4)]
    assert_outputs_match(nodes, {"x": x}, dict(p, w=w), {"y": conv(batch_norm(x, p), w, pad=1)})


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1), (3, 1, 1, 1), (1, 1, 3, 1, 1)])
def test_scale_and_shift_after_conv_match_numpy_on_each_axis(shape):
    x = sample_exact(1, 2, 4, 4)
    w = sample_exact(3, 2, 2, 2, seed=1)
    b = sample_exact(3, seed=2)
    k = sample_exact(*shape, seed=3)
    nodes = [node("Conv", "x w b", "c"), node("Mul", "c k", "m"), node("Sub", "k m", "y")]
    assert_outputs_match(nodes, {"x": x}, {"w": w, "b": b, "k": k}, {"y": k - (conv(x, w) + b[:, None, None]) * k})


def test_grouped_transposed_conv_then_batch_norm_matches_numpy():
    x, w, p = sample_exact(1, 4, 3, 3), sample_exact(4, 2, 2, 2, seed=9), create_batch_norm_parameters(4)
    y = np.einsum("gchw,gcoij->gohiwj", x.reshape(2, 2, 3, 3), w.reshape(2, 2, 2, 2, 2)).reshape(1, 4, 6, 6)
    nodes = [
        node("ConvTranspose", "x w", "c", group=2, strides=[2, 2]),
        node("BatchNormalization", "c scale bias mean var", "y"),
    ]
    assert_outputs_match(nodes, {"x": x}, dict(p, w=w), {"y": batch_norm(y, p)})


def test_conv_propagates_infinity_only_to_windows_containing_it():
    x, w = sample_exact(1, 64, 14, 14), np.abs(sample_exact(64, 64, 3, 3, seed=1)) + F32(0.5)
    x[0, 3, 5, 6] = np.inf
    assert_outputs_match(
        [node("Conv", "x w", "y", pads=[1] * 4)], {"x": x}, {"w": w}, {"y": conv(x, w, pad=1)}, atol=1e-2
    )


def test_negative_scale_is_not_moved_past_maximum():
    x = sample_exact(1, 2, 4, 4)
    nodes = [
        node("Mul", "x k", "m"),
        node("MaxPool", "m", "y", kernel_shape=[2, 2]),
        node("ArgMax", "m", "indices", axis=3, keepdims=0),
    ]
    assert_outputs_match(
        nodes,
        {"x": x},
        {"k": F32(-2)},
        {"y": extract_windows(x * -2, (2, 2)).max((4, 5)), "indices": (x * -2).argmax(3)},
    )


def test_weight_read_in_several_layouts_matches_numpy():
    x, w = sample_exact(20, 20), sample_exact(20, 20, seed=1)
    nodes = [
        node("MatMul", "x w", "a"),
        node("Gemm", "x w", "b", transB=1),
        node("MatMul", "w x", "c"),
        node("Gather", "w i", "d"),
    ]
    assert_outputs_match(
        nodes, {"x": x, "i": ints(3, -1)}, {"w": w}, {"a": x @ w, "b": x @ w.T, "c": w @ x, "d": w[[3, -1]], "w": w}
    )


def test_gemms_sharing_input_keep_separate_biases():
    x = sample_exact(4, 4)
    u = sample_exact(4, 4, seed=1)
    v = sample_exact(4, 4, seed=2)
    b = sample_exact(4, seed=3)
    c = sample_exact(4, 1, seed=4)
    nodes = [node("Gemm", "x u b", "p", beta=0.5), node("Gemm", "x v c", "q"), node("Gemm", "x v", "r", transA=1)]
    assert_outputs_match(
        nodes, {"x": x}, {"u": u, "v": v, "b": b, "c": c}, {"p": x @ u + b / 2, "q": x @ v + c, "r": x.T @ v}
    )


def test_matmul_with_transposed_batch_axes_matches_numpy():
    a, b, v = sample_exact(3, 3, 3), sample_exact(3, 3, 3, seed=1), sample_exact(3, seed=2)
    nodes = [
        node("Transpose", "a", "t", perm=[2, 0, 1]),
        node("MatMul", "t b", "y"),
        node("Transpose", "v", "u"),
        node("MatMul", "u t", "z"),
    ]
    t = a.transpose(2, 0, 1)
    assert_outputs_match(nodes, {"a": a, "b": b, "v": v}, {}, {"y": t @ b, "z": v @ t})


def test_result_cannot_overwrite_an_operand_read_elsewhere():
    x, w = sample_exact(37, 37), sample_exact(37, 37, seed=1)
    nodes = [
        node("MatMul", "x w", "m"),
        node("Transpose", "m", "t"),
        node("Sub", "m t", "s"),
        node("MatMul", "s w", "p"),
        node("Add", "p s", "q"),
        node("MatMul", "q w", "y"),
    ]
    s = x @ w - (x @ w).T
    assert_outputs_match(nodes, {"x": x}, {"w": w}, {"y": (s @ w + s) @ w}, atol=1e-2)


def test_scatter_preserves_source_with_other_readers():
    x, i, u = sample_exact(4, 3), ints(2, 2, 0)[:, None], sample_exact(3, 3, seed=1)
    nodes = [node("Neg", "x", "n"), node("ScatterND", "n i u", "s", reduction="add"), node("Sub", "s n", "y")]
    y = np.zeros_like(x)
    np.add.at(y, i[:, 0], u)
    assert_outputs_match(nodes, {"x": x, "i": i, "u": u}, {}, {"y": y})


def test_value_in_several_concatenations_is_written_to_each():
    x = sample_exact(2, 3)
    nodes = [
        node("Relu", "x", "r"),
        node("Concat", "r x r", "a", axis=1),
        node("Concat", "r r", "b", axis=0),
        node("Concat", "a r", "c", axis=-1),
    ]
    r = np.maximum(x, 0)
    assert_outputs_match(
        nodes, {"x": x}, {}, {"b": np.vstack([r, r]), "c": np.hstack([r, x, r, r]), "a": np.hstack([r, x, r]), "r": r}
    )


def test_split_and_concat_do_not_cancel():
    x = sample_exact(4, 4)
    nodes = [
        node("Split", "x", "a b", axis=1, num_outputs=2),
        node("Concat", "b a", "swapped", axis=1),
        node("Concat", "a b", "stacked", axis=0),
    ]
    assert_outputs_match(nodes, {"x": x}, {}, {"swapped": np.roll(x, 2, 1), "stacked": np.vstack(np.hsplit(x, 2))})


def test_nodes_differing_in_attribute_or_zero_sign_are_not_merged():
    x = sample_exact(3, 3)
    nodes = [
        node("Softmax", "x", "a", axis=0),
        node("Softmax", "x", "b", axis=1),
        node("Div", "one plus", "p"),
        node("Div", "one minus", "m"),
    ]
    expected = {"a": softmax(x, 0), "b": softmax(x, 1), "p": F32([np.inf]), "m": F32([-np.inf])}
    assert_outputs_match(nodes, {"x": x, "one": F32([1])}, {"plus": F32(0), "minus": F32(-0.0)}, expected)


@pytest.mark.parametrize(("axis", "mask_shape"), [(-1, (5, 1)), (-2, (5,)), (1, (5, 5)), (-1, (3, 1, 1, 5, 5))])
def test_attention_with_unusual_axis_or_mask_matches_numpy(axis, mask_shape):
    q = sample_exact(1, 2, 5, 5)
    k = sample_exact(1, 2, 5, 5, seed=1)
    v = sample_exact(1, 2, 5, 5, seed=2)
    mask = sample_exact(*mask_shape, seed=3)
    nodes = [
        node("MatMul", "q k", "s"),
        node("Add", "s mask", "m"),
        node("Mul", "m scale", "e"),
        node("Softmax", "e", "p", axis=axis),
        node("MatMul", "p v", "y"),
    ]
    assert_outputs_match(
        nodes,
        {"q": q, "k": k, "v": v, "mask": mask},
        {"scale": F32(-0.5)},
        {"y": softmax((q @ k + mask) * F32(-0.5), axis) @ v},
    )


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(F32).min, -1e4])
def test_attention_with_fully_masked_row_matches_numpy(fill):
    q = sample_exact(2, 70, 8)
    k = sample_exact(2, 8, 70, seed=1)
    v = sample_exact(2, 70, 8, seed=2)
    mask = ~np.tri(70, dtype=bool)
    nodes = [
        node("MatMul", "q k", "s"),
        node("Where", "mask s fill", "m"),
        node("Softmax", "m", "p"),
        node("MatMul", "p v", "y"),
    ]
    with np.errstate(all="ignore"):
        y = softmax(np.where(mask, q @ k, F32(fill))) @ v
    assert_outputs_match(nodes, {"q": q, "k": k, "v": v}, {"mask": mask, "fill": F32(fill)}, {"y": y})


def test_attention_weights_as_right_operand_and_output_match_numpy():
    q, k, v = sample_exact(2, 4, 4), sample_exact(2, 4, 4, seed=1), sample_exact(3, 1, 4, 4, seed=2)
    nodes = [
        node("MatMul", "q k", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "v p", "y"),
        node("MatMul", "p v", "z"),
    ]
    p = softmax(q @ k)
    assert_outputs_match(nodes, {"q": q, "k": k, "v": v}, {}, {"y": v @ p, "z": p @ v, "p": p})
    assert_outputs_match(nodes, {"q": q, "k": k, "v": v}, {}, {"z": p @ v})


def test_reductions_over_different_axes_of_square_matrix_match_numpy():
    x = sample_exact(5, 5)
    nodes = [
        node("ReduceMax", "x", "m", axes=[0]),
        node("Sub", "x m", "c"),
        node("ReduceMean", "c", "s", axes=[1]),
        node("Transpose", "s", "t"),
        node("Mul", "c t", "y"),
    ]
    c = x - x.max(0)
    assert_outputs_match(nodes, {"x": x}, {}, {"y": c * c.mean(1)}, opset=17)


def test_residual_sum_read_after_layer_norm_is_preserved():
    x, skip, gain = sample_exact(2, 3, 8), sample_exact(3, 1, seed=1), sample_exact(8, seed=2)
    nodes = [node("Add", "x skip", "s"), node("LayerNormalization", "s gain", "n mean"), node("Add", "n s", "y")]
    s = x + skip
    assert_outputs_match(
        nodes, {"x": x, "skip": skip}, {"gain": gain}, {"y": layer_norm(s, gain) + s, "mean": s.mean(-1, keepdims=True)}
    )


def test_instance_norm_with_large_mean_is_accurate():
    x = sample_exact(1, 2, 64) + 4096
    y = layer_norm(x.astype(F64), 1).astype(F32)
    assert_outputs_match(
        [node("InstanceNormalization", "x g b", "y")],
        {"x": x},
        {"g": np.ones(2, F32), "b": np.zeros(2, F32)},
        {"y": y},
        atol=2e-3,
    )


def test_quantise_dequantise_round_trip_rounds_and_saturates():
    x, scale, zero = sample_exact(37) * 20, F32(0.125), U8(100)
    nodes = [
        node("Relu", "x", "r"),
        node("QuantizeLinear", "r scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "y"),
    ]
    y = (quantise(np.maximum(x, 0), scale, zero).astype(F32) - 100) * scale
    assert_outputs_match(nodes, {"x": x}, {"scale": scale, "zero": zero}, {"y": y})


@pytest.mark.parametrize("axis", [0, 1])
def test_matmul_with_weights_dequantised_along_either_axis_matches_numpy(axis):
    a, b = (sample_exact(3, 4) * 60 + 128).astype(U8), (sample_exact(4, 4, seed=1) * 60).astype(I8)
    scales, zeros = F32([0.5, -0.25, 2, 1]), I8([3, -128, 0, 127])
    nodes = [
        node("DequantizeLinear", "a half za", "af"),
        node("DequantizeLinear", "b scales zeros", "bf", axis=axis),
        node("MatMul", "af bf", "y"),
    ]
    weights = (b.astype(F32) - np.expand_dims(zeros, 1 - axis)) * np.expand_dims(scales, 1 - axis)
    assert_outputs_match(
        nodes,
        {"a": a},
        {"b": b, "half": F32(0.5), "za": U8(7), "scales": scales, "zeros": zeros},
        {"y": (a - F32(7)) / 2 @ weights},
    )


def test_integer_conv_pads_with_the_zero_point():
    x, w = (sample_exact(1, 2, 4, 4) * 60 + 128).astype(U8), (sample_exact(3, 2, 3, 3, seed=1) * 60 + 128).astype(U8)
    y = conv(x.astype(I32) - 200, w.astype(I32) - 9, pad=1)
    assert_outputs_match(
        [node("ConvInteger", "x w zx zw", "y", pads=[1] * 4)], {"x": x}, {"w": w, "zx": U8(200), "zw": U8(9)}, {"y": y}
    )


@pytest.mark.parametrize("shape", [(4, 4, 16), (4, 4, 2, 8), (4, 16, 4), (16, 4, 4)])
def test_conv_output_reshaped_to_sequence_matches_numpy(shape):
    x, w = sample_exact(4, 2, 5, 5), sample_exact(4, 2, 2, 2, seed=1)
    nodes = [node("Conv", "x w", "c"), node("Reshape", "c shape", "r"), node("Softmax", "r", "y", axis=1)]
    assert_outputs_match(nodes, {"x": x}, {"w": w, "shape": ints(*shape)}, {"y": softmax(conv(x, w).reshape(shape), 1)})


def test_where_with_sizes_equal_only_by_guard_matches_numpy():
    x, mask = sample_exact(1, 3, 2, 3), sample_exact(6, 3, 6, seed=1) > 0
    nodes = [node("Reshape", "x shape", "r"), node("Transpose", "r", "t"), node("Where", "mask t r", "y")]
    r = x.reshape(1, 3, 6)
    assert_outputs_match(nodes, {"x": x}, {"shape": ints(0, 0, -1), "mask": mask}, {"y": np.where(mask, r.T, r)})
