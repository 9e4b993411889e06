"""Less common forms of the quantised operators of com.microsoft."""

import ml_dtypes
import numpy as np
import pytest

import kernelrt
from tests.graph.operators.test_attention import build_microsoft_model
from tests.kernel.library.test_int8_matmul import create_quantised_values
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
)


def assert_within_one_step(proto, feeds):
    (actual,), (expected,) = run_kernelrt(proto, feeds), run_onnxruntime(proto, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=1)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("window", [{"pads": [1, 0, 2, 1], "dilations": [2, 1]}, {"auto_pad": "SAME_LOWER"}])
def test_qlinear_conv_matches_onnxruntime(rng, channels_last, dtype, window):
    feeds = {"x": create_quantised_values(rng, dtype, *((2, 7, 8, 4) if channels_last else (2, 4, 7, 8)))}
    constants = {
        "w": create_quantised_values(rng, "i1", 6, 2, 3, 3) // 2,
        "w_scale": rng.uniform(0.01, 0.02, 6).astype("f4"),
    }
    constants |= {"scale": np.float32(0.1), "y_scale": np.float32(0.7), "zero": np.array(90, dtype)}
    constants |= {"w_zero": np.int8(0), "bias": rng.integers(-999, 999, 6, "i4")}
    inputs, attributes = "x scale zero w w_scale w_zero y_scale zero bias", {"group": 2, "strides": [1, 2], **window}
    proto = build_microsoft_model(
        "QLinearConv", inputs, "y", feeds, constants, channels_last=channels_last, **attributes
    )
    assert_within_one_step(proto, feeds)


@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_qlinear_average_pool_wider_than_input_matches_onnxruntime(rng, count_include_pad, ceil_mode):
    feeds = {"x": create_quantised_values(rng, "u1", 2, 3, 2, 6)}
    constants = {"scale": np.float32(0.1), "zero": np.uint8(90)}
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "count_include_pad": count_include_pad}
    inputs = "x scale zero scale zero"
    proto = build_microsoft_model(
        "QLinearAveragePool", inputs, "y", feeds, constants, ceil_mode=ceil_mode, **attributes
    )
    assert_within_one_step(proto, feeds)


def test_quantize_linear_divides_float16_in_float32(rng):
    feeds, constants = {"x": 300 * normal(rng, 4, 50, dtype="f2")}, {"scale": np.float16(0.03), "zero": np.int16(5)}
    assert_agrees_with_onnxruntime(
        build_microsoft_model("QuantizeLinear", "x scale zero", "y", feeds, constants), feeds
    )


@pytest.mark.parametrize(
    ("op_type", "inputs"), [("DynamicQuantizeMatMul", "a b b_scale"), ("MatMulIntegerToFloat", "a b a_scale b_scale")]
)
def test_vector_times_batch_with_column_scales_matches_onnxruntime(rng, op_type, inputs):
    feeds = {"a": normal(rng, 4) if op_type == "DynamicQuantizeMatMul" else create_quantised_values(rng, "u1", 4)}
    constants = {
        "b": create_quantised_values(rng, "i1", 2, 4, 5) // 2,
        "a_scale": np.float32(0.1),
        "b_scale": normal(rng, 2, 1, 5),
    }
    assert_agrees_with_onnxruntime(build_microsoft_model(op_type, inputs, "y", feeds, constants), feeds)


def test_qgemm_rejects_output_zero_point_without_scale(rng):
    feeds = {"a": create_quantised_values(rng, "u1", 3, 3)}
    constants = {"scale": np.float32(0.1), "zero": np.uint8(90)}
    with pytest.raises(kernelrt.ModelError, match="both y_scale and y_zero_point"):
        kernelrt.load(build_microsoft_model("QGemm", "a scale zero a scale zero _ _ zero", "y", feeds, constants))


@pytest.mark.parametrize("inputs", ["a b scales", "a b scales _ _ bias"])
def test_matmul_nbits_with_empty_weights_omits_the_projection(rng, inputs):
    types = {"a": ("f4", [2, "rows", 32]), "b": ("u1", ["n", "blocks", "bytes"]), "scales": ("f4", ["count"])}
    nodes = [node("MatMulNBits", inputs, "y", domain="com.microsoft", K=32, N=5, block_size=16)]
    proto = model(nodes, types, "y", {"bias": normal(rng, 5)}, domains={"com.microsoft": 1})
    session, a = kernelrt.load(proto), normal(rng, 2, 3, 32)
    for shape in (0, 2, 8), (5, 2, 8), (5, 0, 8), (0, 0, 0):
        feeds = {"a": a, "b": create_quantised_values(rng, "u1", *shape), "scales": normal(rng, shape[0] * shape[1])}
        assert_same([session.run(feeds)["y"]], run_onnxruntime(proto, feeds))
    with pytest.raises(kernelrt.InputError, match="empty B"):
        session.run(feeds | {"b": create_quantised_values(rng, "u1", 0, 3, 8)})


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float4_e2m1fn"])
@pytest.mark.parametrize(("block_size", "scale_shape"), [(16, (7, 3)), (16, (1, 3)), (0, (7, 1)), (0, (1, 1))])
def test_gather_block_quantized_with_float_data_matches_onnxruntime(rng, dtype, block_size, scale_shape):
    feeds = {"indices": rng.integers(-8, 8, (3, 4))}
    constants = {"data": normal(rng, 7, 40).astype(getattr(ml_dtypes, dtype)), "scales": normal(rng, *scale_shape)}
    proto = build_microsoft_model(
        "GatherBlockQuantized", "data indices scales", "y", feeds, constants, block_size=block_size
    )
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize(
    ("dtype", "inputs", "bits", "message"),
    [("float8_e5m2", "data indices scales zeros", 4, "no zero_points"), ("int4", "data indices scales", 8, "bits=4")],
)
def test_gather_block_quantized_rejects_unused_parameters(rng, dtype, inputs, bits, message):
    data = np.ones((7, 16), getattr(ml_dtypes, dtype))
    feeds, constants = {"indices": np.arange(3)}, {"data": data, "scales": normal(rng, 7, 1), "zeros": data[:, :1]}
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(build_microsoft_model("GatherBlockQuantized", inputs, "y", feeds, constants, bits=bits))
