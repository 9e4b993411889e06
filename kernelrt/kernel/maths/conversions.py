"""Conversions between any two element types. A low-precision type is stored as its bits, as ml_dtypes defines."""

import math

import numpy as np

from kernelrt.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    get_bit_width,
    get_finite_range,
    has_infinity,
    is_float,
    is_low_precision,
    is_power_of_two_type,
)
from kernelrt.kernel.language import Val, get_llvm_type
from kernelrt.lazy_imports import ml_dtypes

FLOAT32_INFO = np.finfo(FLOAT32)


def convert_dtype(x: Val, dtype: np.dtype) -> Val:
    """Convert `x` to `dtype` like NumPy's `astype`. Floats are rounded once, to nearest with ties to even."""
    if is_low_precision(x.dtype):
        x = _decode_float(x) if is_float(x.dtype) else _decode_integer(x)
    if not is_low_precision(dtype):
        return x.astype(dtype)
    if not is_float(dtype):
        # ONNX leaves a float out of range undefined. Constants are folded by ml_dtypes, which gives 0 for it.
        low, high = get_finite_range(dtype)
        if is_float(x.dtype):
            x = x.k.select((x > low - 1) & (x < high + 1), x, 0)
        return _from_bits(x.astype(INT32) & ((1 << get_bit_width(dtype)) - 1), dtype)
    fits_float32 = x.dtype in (BOOL, FLOAT32) or x.dtype.itemsize < 4
    return _encode_float(x.astype(FLOAT32) if fits_float32 else _round_to_odd(x.astype(FLOAT64)), dtype)


def _to_bits(x: Val) -> Val:
    return x.view(f"u{x.dtype.itemsize}").astype(INT32)


def _from_bits(bits: Val, dtype: np.dtype) -> Val:
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def _encode_scalar(scalar: float, dtype: np.dtype) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(scalar, FLOAT32).astype(dtype).view(f"u{dtype.itemsize}"))


def _decode_integer(x: Val) -> Val:
    unused_bits = 32 - get_bit_width(x.dtype)
    is_signed = get_finite_range(x.dtype)[0] < 0
    return (_to_bits(x) << unused_bits) >> unused_bits if is_signed else _to_bits(x) & get_finite_range(x.dtype)[1]


def _round_to_odd(x: Val) -> Val:
    """Round `x` to float32, setting the last bit if that is inexact, so that rounding again has no double rounding."""
    nearest = x.astype(FLOAT32)
    widened = nearest.astype(FLOAT64)
    truncated = nearest.view(INT32) - (abs(widened) > abs(x)).astype(INT32)
    return (truncated | widened.ne(x).astype(INT32)).view(FLOAT32)


def _get_native_half_type(x: Val, dtype: np.dtype) -> str | None:
    """Return LLVM's half type with the lanes of `x`, or None unless `dtype` is float16 and the target converts it."""
    if dtype != FLOAT16 or not (x.k.target.has_feature("f16c") or x.k.target.has_feature("neon")):
        return None
    return "half" if x.lanes == 1 else f"<{x.lanes} x half>"


def _get_float32_differences(dtype: np.dtype) -> tuple[int, int]:
    """Return how many fewer mantissa bits `dtype` has than float32, and the difference of their exponent biases.

    The difference is shifted to the position of float32's exponent field.
    """
    info = ml_dtypes.finfo(dtype)
    return FLOAT32_INFO.nmant - info.nmant, (info.minexp - FLOAT32_INFO.minexp) << FLOAT32_INFO.nmant


def _decode_float(x: Val) -> Val:
    k, dtype, info = x.k, x.dtype, ml_dtypes.finfo(x.dtype)
    if half := _get_native_half_type(x, dtype):
        halves = k.assign(f"bitcast {x} to {half}")
        return k.emit_value(FLOAT32, x.lanes, f"fpext {half} {halves} to {get_llvm_type(FLOAT32, x.lanes)}")
    bits, (dropped_bits, rebias), sign_bit = _to_bits(x), _get_float32_differences(dtype), 1 << (info.bits - 1)
    if is_power_of_two_type(dtype):
        power = k.maximum((bits << dropped_bits).view(FLOAT32), float(info.min))
        return k.select(bits.eq(_encode_scalar(math.nan, dtype)), math.nan, power)
    if rebias == 0:
        return (bits << dropped_bits).view(FLOAT32)
    magnitude = bits & (sign_bit - 1)
    subnormal = magnitude.astype(FLOAT32) * float(info.smallest_subnormal)
    result = k.select(magnitude < (1 << info.nmant), subnormal, ((magnitude << dropped_bits) + rebias).view(FLOAT32))
    if (largest := _encode_scalar(float(info.max), dtype)) < sign_bit - 1:
        result = k.select(magnitude > largest, math.nan, result)
    if has_infinity(dtype):
        result = k.select(magnitude.eq(largest + 1), math.inf, result)
    if _encode_scalar(-0.0, dtype) == 0:  # This type uses the bit pattern of -0.0 for NaN.
        result = k.select(bits.eq(sign_bit), math.nan, result)
    return (result.view(INT32) | ((bits & sign_bit) << (32 - info.bits))).view(FLOAT32)


def _encode_float(x: Val, dtype: np.dtype) -> Val:
    k, info = x.k, ml_dtypes.finfo(dtype)
    if half := _get_native_half_type(x, dtype):
        halves = k.assign(f"fptrunc {x} to {half}")
        return k.emit_value(dtype, x.lanes, f"bitcast {half} {halves} to {get_llvm_type(dtype, x.lanes)}")
    magnitude = abs(x).view(INT32)
    (dropped_bits, rebias) = _get_float32_differences(dtype)
    nan = _encode_scalar(math.nan, dtype)
    if is_power_of_two_type(dtype):
        bits = k.select(x < 1.5 * float(info.min), 0, (magnitude + (1 << (dropped_bits - 1))) >> dropped_bits)
        return _from_bits(k.select(x > 0, bits, nan), dtype)
    just_under_half = (1 << (dropped_bits - 1)) - 1
    bits = (magnitude + (just_under_half - rebias) + ((magnitude >> dropped_bits) & 1)) >> dropped_bits
    if rebias:
        # Adding a constant whose ULP is the smallest subnormal makes the hardware round to a multiple of it.
        rounder = float(info.smallest_subnormal) * 2.0**FLOAT32_INFO.nmant
        subnormal = (abs(x) + rounder).view(INT32) - _encode_scalar(rounder, FLOAT32)
        bits = k.select(
            abs(x) < float(info.smallest_normal), subnormal, k.minimum(bits, _encode_scalar(math.inf, dtype))
        )
    bits = k.select(x.ne(x), nan, bits)
    signed = bits | ((x.view(INT32) >> 31) & (1 << (info.bits - 1)))
    return _from_bits(signed if _encode_scalar(-0.0, dtype) else k.select(bits.eq(0), 0, signed), dtype)
