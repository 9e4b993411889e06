import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import kernelrt
from tests.kernel.library.test_int8_matmul import create_quantised_values
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
    to_symbolic_types,
)

MICROSOFT = {"com.microsoft": 1}


def assert_quantised_outputs_close(proto, feeds, max_mean_error=0.02):
    """Compare with onnxruntime within 1, because requantising in another order changes results near a tie."""
    (actual,), (expected,) = run_kernelrt(proto, feeds), run_onnxruntime(proto, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    distance = abs(actual.astype(int) - expected)
    assert distance.max() <= 1
    assert distance.mean() <= max_mean_error
    assert len(np.unique(expected)) > 2


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize(
    ("shape", "axis", "block"), [((), 1, 0), ((7,), -2, 0), ((3, 2, 20), 1, 4), ((3, 7, 2), 2, 10)]
)
def test_quantize_dequantize_round_trip_matches_onnxruntime(rng, dtype, shape, axis, block):
    feeds = {"x": 100 * normal(rng, 3, 7, 20)}
    constants = {"s": rng.uniform(0.1, 1, shape).astype("f4"), "z": create_quantised_values(rng, dtype, *shape)}
    nodes = [
        node("QuantizeLinear", "x s z", "q", axis=axis, block_size=block),
        node("DequantizeLinear", "q s z", "y", axis=axis, block_size=block),
    ]
    assert_agrees_with_onnxruntime(model(nodes, to_symbolic_types(feeds), "q y", constants), feeds, rtol=0, atol=0)


def test_quantize_linear_rounds_ties_to_even_and_saturates():
    x = np.array([0.5, 1.5, 2.5, -0.5, 1e30, -1e30, np.inf, -np.inf, np.nan], "f4")
    proto = model([node("QuantizeLinear", "x s z", "y")], {"x": x}, "y", {"s": np.float32(1), "z": np.uint8(1)}, 10)
    assert run_kernelrt(proto, {"x": x})[0].tolist() == [1, 3, 3, 1, 255, 0, 255, 0, 0]


def test_matmul_with_blocked_int4_weights_matches_numpy(rng):
    w, s = rng.integers(-8, 8, (40, 6)), normal(rng, 3, 6)
    nodes = [node("DequantizeLinear", "w s", "d", axis=0, block_size=16), node("MatMul", "x d", "y")]
    feeds = {"x": normal(rng, 5, 40)}
    proto = model(nodes, feeds, "y", {"w": w.astype(ml_dtypes.int4), "s": s})
    assert_same(run_kernelrt(proto, feeds), [feeds["x"] @ (w.astype("f4") * s.repeat(16, 0)[:40])])


@pytest.mark.parametrize(
    ("scale", "zero", "attributes", "message"),
    [
        ((4,), "u1", {}, "equal"),
        ((2, 2), "u1", {"block_size": 2}, "each block"),
        ((3,), "u1", {"axis": 2}, "no axis"),
        ((), "i1", {}, "zero point"),
    ],
)
def test_dequantize_linear_rejects_mismatched_parameters(scale, zero, attributes, message):
    feeds, constants = {"x": np.zeros((2, 5 if "block_size" in attributes else 3), "u1")}, {"s": np.ones(scale, "f4")}
    constants["z"] = np.zeros(scale, zero)
    with pytest.raises(kernelrt.ModelError, match=message):
        run_kernelrt(model([node("DequantizeLinear", "x s z", "y", **attributes)], feeds, "y", constants), feeds)


def test_dynamic_quantize_linear_matches_onnxruntime_at_any_size(rng):
    proto = model([node("DynamicQuantizeLinear", "x", "q s z")], {"x": ("f4", ["n"])}, "q s z")
    session = kernelrt.load(proto)
    for size in [1, 2, 17, 100, 16384, 16385, 50001]:
        for x in normal(rng, size), abs(normal(rng, size)), -abs(normal(rng, size)), np.zeros(size, "f4"):
            x[-1] *= 9
            expected = run_onnxruntime(proto, {"x": x})
            assert_same(list(session.run({"x": x}).values()), expected, rtol=0, atol=0)
            assert_same(run_numpy_reference(proto, {"x": x}), expected, rtol=0, atol=0)
    assert [y.tolist() for y in session.run({"x": np.zeros(0, "f4")}).values()] == [[], 1, 0]
    assert np.isnan(session.run({"x": np.array([1, np.nan, *range(99)], "f4")})["s"])


@pytest.mark.parametrize("seed", range(12))
def test_conv_integer_matches_float_conv(seed):
    rng = np.random.default_rng(seed)
    rank, groups, channels = rng.integers(1, 4), int(rng.choice([1, 1, 2, 3])), rng.choice([1, 3, 4, 8])
    filters, (left, right) = groups * rng.integers(1, 9), rng.choice(["u1", "i1"], 2)
    x = create_quantised_values(rng, left, 2, groups * channels, *rng.integers(5, 9, rank))
    xz = create_quantised_values(rng, left)
    w = create_quantised_values(rng, right, filters, channels, *rng.integers(1, 4, rank))
    wz = create_quantised_values(rng, right, filters)
    window = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    window |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "group": groups}
    centred = {"x": x.astype("f4") - xz, "w": w.astype("f4") - wz.reshape(-1, *[1] * (rank + 1))}
    (expected,) = run_onnxruntime(model([node("Conv", "x w", "y", **window)], centred, "y"), centred)
    feeds = {"x": x, "xz": xz}
    proto = model([node("ConvInteger", "x w xz wz", "y", **window)], to_symbolic_types(feeds), "y", {"w": w, "wz": wz})
    assert_same(run_kernelrt(proto, feeds), [expected.astype("i4")])


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearAdd", "x s z b t z t z", {}),
        ("QLinearMul", "x s z b t z t z", {}),
        ("QLinearSigmoid", "x s z fine z", {}),
        ("QLinearLeakyRelu", "x s z t z", {"alpha": 0.2}),
        ("QLinearSoftmax", "x s z fine low", {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", "x s z fine low", {"opset": 11, "axis": 2}),
        ("QLinearGlobalAveragePool", "x s z t z", {"channels_last": 1}),
        ("QLinearAveragePool", "x s z t z", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearConcat", "t z x s z x t z", {"axis": 2}),
        ("QLinearWhere", "c x s z b t z t z", {}),
    ],
)
def test_microsoft_qlinear_operators_match_onnxruntime(rng, dtype, op_type, inputs, attributes):
    low = np.array(np.iinfo(dtype).min, dtype)
    constants = {"s": np.float32(0.0213), "t": np.float32(0.0371), "fine": np.float32(1 / 256), "low": low}
    constants |= {
        "z": np.array(low + 120, dtype),
        "b": create_quantised_values(rng, dtype, 7),
        "c": rng.random((6, 1)) < 0.5,
    }
    feeds = {"x": create_quantised_values(rng, dtype, 2, 5, 6, 7)}
    layer = node(op_type, inputs, "y", domain="com.microsoft", **attributes)
    assert_quantised_outputs_close(model([layer], to_symbolic_types(feeds), "y", constants, domains=MICROSOFT), feeds)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QGemm", "a s z wt ws wz c", {"transB": 1, "alpha": 0.5}),
        ("MatMulIntegerToFloat", "a w s ws z wz bias", {}),
        ("DynamicQuantizeMatMul", "x w ws wz bias", {}),
        ("DynamicQuantizeMatMul", "x w s", {}),
    ],
)
def test_microsoft_quantised_matmuls_match_onnxruntime(rng, op_type, inputs, attributes):
    w = create_quantised_values(rng, "u1", 30, 21)
    constants = {
        "w": w,
        "wt": w.T,
        "ws": normal(rng, 21) / 99,
        "wz": create_quantised_values(rng, "u1", 21),
        "bias": normal(rng, 21),
    }
    constants |= {"s": np.float32(0.02), "z": np.uint8(77), "c": create_quantised_values(rng, "i2", 21).astype("i4")}
    feeds = {"a": create_quantised_values(rng, "u1", 9, 30), "x": normal(rng, 2, 4, 30)}
    layer = node(op_type, inputs, "y", domain="com.microsoft", **attributes)
    assert_agrees_with_onnxruntime(model([layer], to_symbolic_types(feeds), "y", constants, domains=MICROSOFT), feeds)


def save_small_network(rng, directory):
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1] * 4),
        node("Relu", "c1", "r1"),
        node("Conv", "r1 w2", "c2", pads=[1] * 4, group=16),
        node("Conv", "r1 w3 b1", "c3"),
        node("Add", "c2 c3", "sum"),
        node("MaxPool", "sum", "small", kernel_shape=[2, 2], strides=[2, 2]),
        node("GlobalAveragePool", "small", "mean"),
        node("Flatten", "mean", "flat"),
        node("Gemm", "flat w4 b4", "hidden", transB=1),
        node("MatMul", "hidden w5", "y"),
    ]
    shapes = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1)}
    shapes |= {"w4": (24, 16), "b4": (24,), "w5": (24, 10)}
    weights = {name: normal(rng, *shape) / 4 for name, shape in shapes.items()}
    proto = model(nodes, {"x": ("f4", ["n", 3, 10, 10])}, "y", weights, opset=17)
    onnx.save(onnx.shape_inference.infer_shapes(proto), directory / "float.onnx")
    return directory / "float.onnx", directory / "quantised.onnx"


@pytest.mark.parametrize(("form", "activations"), [("QDQ", "QInt8"), ("QOperator", "QUInt8"), ("dynamic", "QUInt8")])
def test_models_from_onnxruntime_quantiser_use_integer_kernels(rng, tmp_path, form, activations):
    source, target = save_small_network(rng, tmp_path)
    feeds, dtype = {"x": normal(rng, 6, 3, 10, 10)}, quantization.QuantType[activations]
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=dtype)
    else:
        reader = type("Reader", (), {"get_next": lambda _, batches=iter([feeds]): next(batches, None)})()  # noqa: B008
        settings = {"per_channel": True, "reduce_range": True, "activation_type": dtype}
        quantization.quantize_static(source, target, reader, quantization.QuantFormat[form], **settings)
    session = kernelrt.load(target, host_fallback=False)
    (expected,) = run_onnxruntime(onnx.load(target), feeds)
    assert_same([session.run(feeds)["y"]], [expected], atol=1.01 * np.ptp(expected) / 255)
    assert sum(summary.startswith("PanelDot") for summary in list_task_summaries(session)) == 4


@pytest.mark.parametrize("window", [3, 16, 17])
def test_depthwise_conv_integer_is_exact_for_maximum_sums(window):
    x, w = np.full((1, 8, 17, 20), 255, "u1"), np.full((8, 1, window, window), 255, "u1")
    (y,) = run_kernelrt(model([node("ConvInteger", "x w", "y", group=8)], {"x": x}, "y", {"w": w}), {"x": x})
    assert_same([y], [np.full((1, 8, 18 - window, 21 - window), 255 * 255 * window**2, "i4")])
