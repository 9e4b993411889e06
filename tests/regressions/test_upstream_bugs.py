"""Graph patterns that have caused bugs in other runtimes and optimisers, checked against NumPy.

The URL above a test is the public thread that suggested its pattern. Where the standard is silent, on NaN in
minima and maxima and on pooling windows that ceil_mode adds, the expected result is NumPy's or the newest opset's.
"""

import numpy as np

import kernelrt
from tests.model_builders import assert_same, graph, ints, model, node
from tests.numpy_reference import (
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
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
)


def create_norm_nodes(keepdims):
    """Return the operator chain that optimisers recognise as a layer normalisation (opset 17)."""
    return [
        node("ReduceMean", "x", "mean", axes=[-1], keepdims=keepdims),
        node("Sub", "x mean", "centred"),
        node("Constant", "", "two", value_float=2.0),
        node("Pow", "centred two", "squared"),
        node("ReduceMean", "squared", "var", axes=[-1], keepdims=keepdims),
        node("Add", "var eps", "shifted"),
        node("Sqrt", "shifted", "std"),
        node("Div", "centred std", "unit"),
        node("Mul", "unit gain", "scaled"),
        node("Add", "scaled bias", "y"),
    ]


# https://github.com/microsoft/onnxscript/issues/2838
def test_negative_pad_before_conv_crops_input():
    """Negative pads crop, and cannot move into Conv's pads."""
    x, w = sample_exact(1, 2, 5, 5), sample_exact(3, 2, 2, 2, seed=1)
    nodes = [node("Pad", "x pads", "p"), node("Conv", "p w", "y")]
    y = conv(pad_image(x[:, :, 1:, :-2], 0, 1, 0, 0), w)
    assert_outputs_match(nodes, {"x": x}, {"w": w, "pads": ints(0, 0, -1, 1, 0, 0, 0, -2)}, {"y": y})


# https://github.com/onnxruntime/onnxruntime-qnn/pull/582
def test_conv_batchnorm_pairs_with_shared_constants_fold_separately():
    """Two Conv+BN pairs share weights, scale and bias but not statistics; each folds on its own."""
    a, b, w = sample_exact(1, 2, 3, 3), sample_exact(1, 2, 3, 3, seed=5), sample_exact(3, 2, 2, 2, seed=6)
    p, q = create_batch_norm_parameters(3), create_batch_norm_parameters(3, seed=7)
    nodes = [
        node("Conv", "a w", "ca"),
        node("Conv", "b w", "cb"),
        node("BatchNormalization", "ca scale bias mean var", "ya"),
        node("BatchNormalization", "cb scale bias mean2 var2", "yb"),
    ]
    yb = batch_norm(conv(b, w), p | {"mean": q["mean"], "var": q["var"]})
    constants = dict(p, w=w, mean2=q["mean"], var2=q["var"])
    assert_outputs_match(nodes, {"a": a, "b": b}, constants, {"ya": batch_norm(conv(a, w), p), "yb": yb})


# https://github.com/microsoft/onnxruntime/issues/22512
def test_batchnorm_after_rank3_matmul_normalises_rows():
    """At rank 3 the channel axis is the MatMul's rows, not its columns."""
    x, w, p = sample_exact(2, 3, 4), sample_exact(4, 3, seed=5), create_batch_norm_parameters(3)
    nodes = [node("MatMul", "x w", "m"), node("BatchNormalization", "m scale bias mean var", "y")]
    assert_outputs_match(nodes, {"x": x}, dict(p, w=w), {"y": batch_norm(x @ w, p)})


# https://github.com/openvinotoolkit/openvino/pull/25876
def test_broadcasting_mul_is_not_folded_into_conv():
    """The Mul widens one channel to three, so it cannot just fold into the weights."""
    x, k, w = sample_exact(1, 1, 4, 4), sample_exact(1, 3, 1, 1, seed=1), sample_exact(2, 3, 2, 2, seed=2)
    assert_outputs_match(
        [node("Mul", "x k", "m"), node("Conv", "m w", "y")], {"x": x}, {"k": k, "w": w}, {"y": conv(x * k, w)}
    )


# https://github.com/microsoft/onnxruntime/pull/28814
def test_preactivation_with_other_readers_stays_unclamped():
    """A value fed to Relu is also read by Sub and returned, so it must stay unclamped."""
    x, w = sample_exact(1, 2, 3, 3), sample_exact(2, 2, 2, 2, seed=1)
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Sub", "r c", "y")]
    c = conv(x, w)
    assert_outputs_match(nodes, {"x": x}, {"w": w}, {"y": np.maximum(c, 0) - c, "c": c})


# https://github.com/microsoft/onnxruntime/issues/3764
def test_matmul_add_widens_result():
    """Add broadcasts both ways; Gemm's C only one way."""
    x, w, b = sample_exact(2, 5), sample_exact(5, 1, seed=1), sample_exact(1, 3, seed=2)
    assert_outputs_match(
        [node("MatMul", "x w", "m"), node("Add", "m b", "y")], {"x": x}, {"w": w, "b": b}, {"y": x @ w + b}
    )


# https://github.com/microsoft/onnxruntime/pull/31144
def test_layernorm_pattern_without_keepdims_broadcasts_along_columns():
    """With keepdims=0 the row statistics broadcast along columns: not a layer norm."""
    x = sample_exact(4, 4)
    constants = {"eps": F32(1e-3), "gain": sample_exact(4, seed=1), "bias": sample_exact(4, seed=2)}
    assert_outputs_match(
        create_norm_nodes(0), {"x": x}, constants, {"y": layer_norm(x, **constants, keepdims=False)}, opset=17
    )


# https://github.com/microsoft/onnxruntime/issues/31980
def test_layernorm_pattern_with_wider_gain_broadcasts_result():
    """The gain widens the result, which LayerNormalization's Scale may not do."""
    x = sample_exact(3, 1)
    constants = {"eps": F32(1e-3), "gain": sample_exact(5, seed=1), "bias": sample_exact(5, seed=2)}
    assert_outputs_match(create_norm_nodes(1), {"x": x}, constants, {"y": layer_norm(x, **constants)}, opset=17)


# https://github.com/onnx/tensorflow-onnx/issues/226
def test_transposes_around_reshape_do_not_cancel():
    """A Transpose and its inverse do not cancel across a Reshape that regroups axes."""
    x = sample_exact(1, 2, 3, 4)
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Reshape", "t shape", "r"),
        node("Transpose", "r", "y", perm=[0, 2, 3, 1]),
    ]
    y = x.transpose(0, 3, 1, 2).reshape(1, 2, 3, 4).transpose(0, 2, 3, 1)
    assert_outputs_match(nodes, {"x": x}, {"shape": ints(1, 2, 3, 4)}, {"y": y})


# https://github.com/microsoft/onnxruntime/issues/28348
def test_merged_reshapes_preserve_allowzero():
    """With allowzero=1 a 0 is a size, also after two Reshapes are merged."""
    nodes = [node("Reshape", "x first", "r"), node("Reshape", "r second", "y", allowzero=1)]
    constants = {"first": ints(5, -1), "second": ints(7, 0)}
    assert_outputs_match(nodes, {"x": sample_exact(0, 5)}, constants, {"y": sample_exact(7, 0)})


# https://github.com/microsoft/onnxruntime/pull/28131
def test_qdq_gemm_alpha_does_not_scale_bias():
    """alpha scales the product only, not a bias added to the integer accumulator."""
    a, b = (sample_exact(2, 4) * 8 + 16).astype(U8), (sample_exact(4, 3, seed=1) * 8).astype(I8)
    c = np.array([400, -240, 96], I32)
    nodes = [
        node("DequantizeLinear", "a half za", "af"),
        node("DequantizeLinear", "b half zb", "bf"),
        node("DequantizeLinear", "c quarter", "cf"),
        node("Gemm", "af bf cf", "y", alpha=3.0),
    ]
    constants = {"b": b, "c": c, "half": F32(0.5), "quarter": F32(0.25), "za": U8(16), "zb": I8(0)}
    y = 3 * ((a.astype(F32) - 16) / 2) @ (b.astype(F32) / 2) + c.astype(F32) / 4
    assert_outputs_match(nodes, {"a": a}, constants, {"y": y})


# https://github.com/microsoft/onnxscript/pull/1944
def test_fed_input_overrides_initializer():
    """An initializer that is also an input is a default, not a constant to fold."""
    x, k = sample_exact(2, 3), sample_exact(3, seed=1)
    nodes = [node("Neg", "k", "n"), node("Mul", "x n", "y")]
    session = kernelrt.load(model(nodes, {"x": x, "k": k}, "y", {"k": np.ones(3, F32)}))
    assert_same([session.run(feeds)["y"] for feeds in ({"x": x}, {"x": x, "k": k}, {"x": x})], [-x, x * -k, -x])


# https://github.com/microsoft/onnxruntime/pull/3912
def test_outputs_may_name_input_or_initializer():
    """Outputs may name an input or a constant. Each is still an array of its own."""
    x, k = sample_exact(2, 3), sample_exact(2, 3, seed=1)
    nodes = [node("Add", "x k", "y"), node("Identity", "y", "twin")]
    assert_outputs_match(nodes, {"x": x}, {"k": k}, {"y": x + k, "twin": x + k, "x": x, "k": k})


# https://github.com/microsoft/onnxruntime/pull/4210
def test_loop_scan_outputs_copy_counter_and_previous_state():
    """Scan outputs are copies of each iteration's values, although their buffers are reused."""
    x, step, go = sample_exact(2), np.array(0, I64), np.array(True)
    nodes = [node("Identity", "go", "more"), node("Add", "s s", "new")]
    nodes += [node("Identity", "i", "n"), node("Identity", "s", "old")]
    body = graph(nodes, {"i": step, "go": go, "s": x}, "more new n old", name="body")
    expected = {"last": 8 * x, "steps": ints(0, 1, 2), "history": np.stack([x, 2 * x, 4 * x])}
    loop = node("Loop", "count start x", "last steps history", body=body)
    assert_outputs_match([loop], {"x": x}, {"count": I64(3), "start": go}, expected)


# https://github.com/microsoft/onnxruntime/issues/15446
def test_maxpool_ceil_mode_omits_window_starting_in_padding():
    """ceil_mode does not add a window that would hold nothing but padding."""
    x = sample_exact(1, 1, 5, 5)
    single_node = node("MaxPool", "x", "y", kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1)
    y = extract_windows(pad_image(x, 1, 1, 1, 1, -np.inf), (2, 2), 2).max((4, 5))
    assert_outputs_match([single_node], {"x": x}, {}, {"y": y})


# https://github.com/sonos/tract/pull/2851
def test_avgpool_ceil_overhang_not_counted():
    """count_include_pad counts declared padding, not the extra padding that ceil_mode adds."""
    x = sample_exact(1, 1, 4, 4)
    attributes = {
        "kernel_shape": [3, 3],
        "strides": [2, 2],
        "pads": [1, 1, 1, 1],
        "ceil_mode": 1,
        "count_include_pad": 1,
    }
    y = np.nanmean(extract_windows(pad_image(pad_image(x, 1, 1, 1, 1), 0, 0, 1, 1, np.nan), (3, 3), 2), (4, 5))
    assert_outputs_match([node("AveragePool", "x", "y", **attributes)], {"x": x}, {}, {"y": y})


# https://github.com/microsoft/onnxruntime/issues/24681
def test_avgpool_counts_uneven_padding():
    """pads lists all the starts and then all the ends."""
    x = sample_exact(1, 1, 3, 4)
    single_node = node("AveragePool", "x", "y", kernel_shape=[3, 2], pads=[0, 0, 2, 1], count_include_pad=1)
    assert_outputs_match(
        [single_node], {"x": x}, {}, {"y": extract_windows(pad_image(x, 0, 0, 2, 1), (3, 2)).mean((4, 5))}
    )


# https://github.com/iree-org/iree/issues/24264
def test_resize_nearest_half_pixel_floor_clamps_source_index():
    """The first source index floors to -1 and must be clamped to 0."""
    x = sample_exact(1, 1, 3, 3)
    single_node = node("Resize", "x _ scales", "y", coordinate_transformation_mode="half_pixel", nearest_mode="floor")
    source_indices = np.floor((np.arange(6) + 0.5) / 2 - 0.5).clip(0, 2).astype(int)
    assert_outputs_match(
        [single_node],
        {"x": x},
        {"scales": np.array([1, 1, 2, 2], F32)},
        {"y": x[:, :, source_indices][..., source_indices]},
    )


# https://github.com/apache/tvm/issues/20217
def test_gather_and_scatter_wrap_negative_runtime_indices():
    """Every gather and scatter counts negative indices from the end."""
    x, i, u = sample_exact(4, 2), np.array([[-1, -2], [1, -1]], I64), sample_exact(2, seed=1)
    nodes = [
        node("Gather", "x i", "rows"),
        node("GatherElements", "x i", "elements"),
        node("GatherND", "x i", "points"),
        node("ScatterND", "x i u", "written"),
    ]
    written = x.copy()
    written[i[:, 0], i[:, 1]] = u
    expected = {"rows": x[i], "elements": x[i, [0, 1]], "points": x[i[:, 0], i[:, 1]], "written": written}
    assert_outputs_match(nodes, {"x": x, "i": i, "u": u}, {}, expected)


# https://github.com/apache/tvm/issues/19578
def test_matmul_and_reductions_over_empty_axis_give_identity():
    """Reducing over an empty axis writes the identity element: 0, 1 or -inf."""
    nodes = [node("MatMul", "a b", "dot")] + [
        node(f"Reduce{y}", "a axes", y, keepdims=0) for y in ("Sum", "Prod", "Max")
    ]
    zeros = np.zeros(3, F32)
    expected = {"dot": np.zeros((3, 2), F32), "Sum": zeros, "Prod": zeros + 1, "Max": zeros - np.inf}
    assert_outputs_match(nodes, {"a": sample_exact(3, 0), "b": sample_exact(0, 2)}, {"axes": ints(1)}, expected)


# https://github.com/openvinotoolkit/openvino/issues/37766
def test_int64_div_and_mod_are_exact():
    """int64 arithmetic may pass through neither int32 nor floating point."""
    a, b = ints(2**60 + 1, -(2**55) - 3, 2**35 + 6), ints(7, 10, -4)
    nodes = [node("Div", "a b", "div"), node("Mod", "a b", "mod"), node("Mod", "a b", "rem", fmod=1)]
    assert_outputs_match(
        nodes, {"a": a, "b": b}, {}, {"div": (a - np.fmod(a, b)) // b, "mod": a % b, "rem": np.fmod(a, b)}
    )


# https://github.com/apache/tvm/issues/19579
def test_elementwise_min_max_propagate_nan():
    """NaN in either operand propagates, in both the vector body and the scalar tail."""
    a, b = sample_exact(19), sample_exact(19, seed=1)
    a[[0, 17]] = b[[5, 18]] = np.nan
    nodes = [
        node("Max", "a b", "hi"),
        node("Min", "a b", "lo"),
        node("Relu", "a", "relu"),
        node("Clip", "a _ one", "clip"),
    ]
    expected = {"hi": np.maximum(a, b), "lo": np.minimum(a, b), "relu": np.maximum(a, 0), "clip": np.minimum(a, 1)}
    assert_outputs_match(nodes, {"a": a, "b": b}, {"one": F32(1)}, expected)


# https://github.com/microsoft/onnxruntime/issues/10514
def test_reduce_max_propagates_nan():
    """Row i has its NaN at position i; the position must not matter."""
    x = np.where(np.eye(10, 9, dtype=bool), F32("nan"), sample_exact(10, 9))
    assert_outputs_match([node("ReduceMax", "x axes", "y", keepdims=0)], {"x": x}, {"axes": ints(1)}, {"y": x.max(1)})


# https://github.com/microsoft/onnxruntime/issues/18576
def test_quantize_float16_rounds():
    """A float16 input is rounded like a float32 one, not truncated."""
    x, scale, zero = np.array([0.875, -0.875, 3.375, -6.4375, 1.125], F16), F16(0.5), I8(0)
    single_node = node("QuantizeLinear", "x scale zero", "y")
    assert_outputs_match([single_node], {"x": x}, {"scale": scale, "zero": zero}, {"y": quantise(x, scale, zero)})


# https://github.com/microsoft/onnxruntime/issues/19109
def test_uint8_int8_matmul_does_not_saturate():
    """Pairs of products exceed 16 bits, which the AVX2 byte multiply-add clamps."""
    a, b = np.full((2, 8), 250, U8), np.tile(np.array([120, -125, 3], I8), (8, 1))
    assert_outputs_match([node("MatMulInteger", "a b", "y")], {"a": a}, {"b": b}, {"y": a.astype(I32) @ b.astype(I32)})


# https://github.com/microsoft/onnxruntime/issues/28463
def test_layernorm_with_large_mean_is_accurate():
    """The variance is the mean of squared deviations; E[x*x] - E[x]**2 cancels to noise."""
    x, gain = np.array([[-3, 1, 0, 2, -1, 5, -4, 0]], F32) + 16384, sample_exact(8, seed=1)
    y = layer_norm(x.astype(F64), gain).astype(F32)
    assert_outputs_match([node("LayerNormalization", "x gain", "y")], {"x": x}, {"gain": gain}, {"y": y})
