"""Checks conversions of low-precision types against an enumeration of each type's values."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import kernelrt
from tests.model_builders import model, node

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = ["float16", "bfloat16", *FLOAT8, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


def run_cast(x, dtype, **attributes):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    proto = model([node("Cast", "x", "y", to=to, **attributes)], {"x": (x.dtype, ["n"])}, "y", opset=29)
    y = kernelrt.load(proto, host_fallback=False).run({"x": x})["y"]
    assert y.dtype == dtype
    return y


def enumerate_values(dtype):
    bits = (ml_dtypes.finfo if "float" in dtype else ml_dtypes.iinfo)(np.dtype(dtype)).bits
    return np.arange(2**bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def assert_identical(actual, expected):
    actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (actual, expected)))


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e8m0fnu", *INTEGERS])
def test_cast_to_float32_is_exact_for_every_value(dtype):
    x = enumerate_values(dtype)
    assert_identical(run_cast(x, np.float32), x.astype(np.float32))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", FLOATS)
def test_cast_rounds_to_nearest_with_ties_to_even(dtype, source):
    values = enumerate_values(dtype).astype(float)
    values = values[np.isfinite(values) & ~np.signbit(values)]
    below, above = values[:-1], values[1:]
    tie = ((below + above) / 2).astype(source)
    x = np.concatenate([values.astype(source), np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)])
    expected = np.concatenate([values, below, np.where(np.arange(len(tie)) % 2, above, below), above])
    assert_identical(run_cast(np.r_[x, -x], dtype, saturate=0), np.r_[expected, -expected].astype(dtype))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", FLOATS)
def test_cast_of_overflow_and_nan_matches_ml_dtypes(dtype, source):
    info = ml_dtypes.finfo(np.dtype(dtype))
    x = np.r_[float(info.max) * (1 + float(info.eps) * np.arange(17) / 16), 1e38, 1e300, 1e-300, np.inf].astype(source)
    x = np.r_[x, -x, source(np.nan)]
    assert_identical(run_cast(x, dtype, saturate=0), x.astype(dtype))
    if dtype in FLOAT8:
        assert_identical(run_cast(x, dtype), np.clip(x, float(info.min), float(info.max)).astype(dtype))


def test_cast_of_int32_to_bfloat16_rounds_once():
    just_past_tie = 2**30 + 2**22 + 1
    assert run_cast(np.array([just_past_tie], np.int32), "bfloat16").astype(float) == 2**30 + 2**23


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("x", [np.arange(-40, 40), np.arange(-20, 20, 0.25, np.float32), enumerate_values("int4")])
def test_cast_to_sub_byte_integers_matches_ml_dtypes(x, dtype):
    np.testing.assert_array_equal(run_cast(x, dtype).view(np.uint8), x.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_cast_to_float8_e8m0_matches_onnx_in_each_round_mode(round_mode):
    x = np.ldexp(np.float32([[1], [1.01], [1.49], [1.5], [1.99]]), np.arange(-127, 127, dtype=np.int32)).ravel()
    expected = numpy_helper.to_float8e8m0(x, True, round_mode)
    assert_identical(run_cast(x, "float8_e8m0fnu", round_mode=round_mode), expected)


def test_cast_to_float8_e8m0_saturates_or_gives_nan_out_of_range():
    x = np.array([0, 1e-50, 1e50, np.inf, np.nan])
    assert_identical(run_cast(x, "float8_e8m0fnu"), 2.0 ** np.array([-127, -127, 127, 127, np.nan]))
    assert np.isnan(run_cast(x, "float8_e8m0fnu", saturate=0).astype(float)).all()
