"""Elementwise operators at the limits of their dtypes, which the ONNX suite barely covers."""

import numpy as np
import pytest
from onnx import TensorProto

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    model,
    node,
    run_numpy_reference,
    to_symbolic_types,
)

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]
SPECIAL = np.array([0.0, -0.0, 1e-40, 0.75, -0.75, 2, -2, 7.5, -7.5, 1e30, -1e30, np.inf, -np.inf, np.nan])


def apply_operator(op_type, *arrays, constants=(), **attributes):
    """Run one `op_type` node, check it against the NumPy reference implementation, and return its output."""
    feeds, constants = dict(zip("abc", arrays, strict=False)), dict(zip("uv", constants, strict=False))
    nodes = [node(op_type, " ".join([*feeds, *constants]), "y", **attributes)]
    proto = model(nodes, to_symbolic_types(feeds), "y", constants, opset=29)
    y = kernelrt.load(proto, host_fallback=False).run(feeds)["y"]
    assert_same([y], run_numpy_reference(proto, feeds), rtol=1e-3 if y.itemsize == 2 else 1e-5)
    return y


def assert_close_with_signs(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-44)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (actual, expected)))


def create_edge_integers(dtype):
    info = np.iinfo(dtype)
    return np.array([n for n in (info.min, -7, -2, -1, 0, 1, 2, 3, 7, 40, info.max) if n >= info.min], dtype)


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("dtype", [*INTEGERS, np.float16, np.float32, np.float64])
def test_mod_matches_numpy_including_sign_of_zero(dtype, fmod):
    with np.errstate(all="ignore"):
        x = create_edge_integers(dtype) if dtype in INTEGERS else SPECIAL.astype(dtype)
        expected = (np.fmod if fmod else np.mod)(x[:, None], x)
    actual = apply_operator("Mod", x[:, None], x, fmod=fmod)
    np.testing.assert_array_equal(actual, expected)
    assert_close_with_signs(actual, expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_pow_is_exact_and_wraps(dtype):
    x, modulus = create_edge_integers(dtype), 2 ** np.iinfo(dtype).bits
    expected = [[pow(a, abs(b), modulus) if b >= 0 or abs(a) == 1 else 0 for b in x.tolist()] for a in x.tolist()]
    np.testing.assert_array_equal(apply_operator("Pow", x[:, None], x), np.array(expected, np.uint64).astype(dtype))


def test_pow_of_mixed_dtypes_is_exact():
    assert apply_operator("Pow", np.int64([3, 10, 49]), np.float32([33, 15, 0.5])).tolist() == [3**33, 10**15, 7]
    assert apply_operator("Pow", np.float32([-1, -1]), np.int64([2**24 + 1, 2**24 + 2])).tolist() == [-1, 1]
    assert apply_operator("Pow", np.int32([3]), np.uint8([19])).tolist() == [3**19]


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 8, 9, -1, -2, -3, 0.5, -0.5, 1.5])
def test_pow_with_constant_exponent_matches_numpy(exponent):
    x = SPECIAL.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = np.array([np.longdouble(base) ** np.longdouble(exponent) for base in x]).astype(np.float32)
    assert_close_with_signs(apply_operator("Pow", x, constants=[np.float32(exponent)]), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float32])
def test_sign_matches_numpy(dtype):
    x = create_edge_integers(dtype) if dtype in INTEGERS else SPECIAL.astype(dtype)
    assert_close_with_signs(apply_operator("Sign", x), np.sign(x))


def test_erf_and_clip_are_exact_on_integers():
    assert apply_operator("Erf", np.int32([-9, -1, 0, 1, 9])).tolist() == [-1, 0, 0, 0, 1]
    bounds = np.int64(2**62 + 1), np.int64(2**62 + 3)
    assert apply_operator("Clip", 2**62 + np.arange(5), constants=bounds).tolist() == [
        2**62 + n for n in (1, 1, 2, 3, 3)
    ]


ACTIVATIONS = {
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Swish": lambda x: x / (1 + np.exp(-x)),
    "Softsign": lambda x: x / (1 + abs(x)),
}


@pytest.mark.parametrize("op_type", ACTIVATIONS)
def test_activation_is_accurate_for_tiny_and_large_inputs(op_type):
    x = np.r_[SPECIAL, -80, -30, -1e-6, 1e-6, 19, 21, 50, 100].astype(np.float32)
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[op_type](x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(apply_operator(op_type, x), expected, rtol=1e-6, atol=1e-44)


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("Clip", 7, {"min": -0.5}),
        ("Clip", 10, {"min": -0.5, "max": 0.25}),
        ("Selu", 7, {}),
        ("Selu", 7, {"alpha": 2.0, "gamma": -0.5}),
        ("Elu", 7, {"alpha": -1.5}),
        ("Celu", 12, {"alpha": 0.3}),
        ("HardSigmoid", 7, {"alpha": 0.7, "beta": 0.1}),
        ("ThresholdedRelu", 10, {"alpha": -0.2}),
        ("Shrink", 9, {"bias": 1.5, "lambd": 0.3}),
        ("IsInf", 10, {"detect_negative": 0, "detect_positive": 0}),
    ],
)
@pytest.mark.parametrize("shape", [(3, 37), (0, 2), ()])
def test_elementwise_attributes_in_old_opsets_match_onnxruntime(rng, op_type, opset, attributes, shape):
    feeds = {"x": np.asarray(rng.standard_normal(shape), np.float32)}
    proto = model([node(op_type, "x", "y", **attributes)], to_symbolic_types(feeds), "y", opset=opset)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize(
    ("op_type", "count", "attributes", "message"),
    [
        ("BitShift", 2, {"direction": "UP"}, "neither LEFT nor RIGHT"),
        ("BitCast", 1, {"to": TensorProto.INT4}, "cannot read the bits of uint8 as int4"),
        ("Cast", 1, {"to": TensorProto.FLOAT8E8M0, "round_mode": "sideways"}, "round_mode 'sideways'"),
        ("Sin", 1, {}, "cannot apply sin to uint8"),
    ],
)
def test_invalid_elementwise_node_raises_model_error(op_type, count, attributes, message):
    with pytest.raises(kernelrt.ModelError, match=message):
        apply_operator(op_type, *[np.ones(3, np.uint8)] * count, **attributes)
