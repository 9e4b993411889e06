"""Conversions other than `astype`: saturating casts, and the casts around arithmetic on low-precision types."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, UINT8, get_compute_dtype, get_finite_range, is_float
from kernelrt.graph.core import basic as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.lazy_imports import ml_dtypes


def widen_tensor(x: Value) -> Value:
    """Cast `x` to its compute dtype. If `x` comes from `narrow_result`, a pass may remove both casts."""
    compute_dtype = get_compute_dtype(x.dtype)
    return x if compute_dtype == x.dtype else P.Cast(compute_dtype, provisional=True)(x)


def narrow_result(x: Value, dtype: np.dtype) -> Value:
    """Cast `x`, which was computed from `widen_tensor` operands, back to their `dtype`. Integers always wrap."""
    provisional = is_float(dtype) and x.dtype == get_compute_dtype(dtype)
    return x if x.dtype == dtype else P.Cast(dtype, provisional=provisional)(x)


def use_compute_dtype(function: Callable[..., Value]) -> Callable[..., Value]:
    """Decorate an operator to take widened inputs, so that its constants are not rounded to low precision either."""

    @functools.wraps(function)
    def call_widened(x: Value, *others: Value, **attributes: Any) -> Value:
        return narrow_result(function(widen_tensor(x), *map(widen_tensor, others), **attributes), x.dtype)

    return call_widened


def cast_with_saturation(x: Value, dtype: np.dtype) -> Value:
    """Cast `x` to the nearest finite value of `dtype`, with ties to even. NaN stays NaN, or becomes the integer 0."""
    (low, high), x = get_finite_range(dtype), x.astype(get_compute_dtype(x.dtype))
    if not is_float(x.dtype) and not is_float(dtype):
        source_low, source_high = get_finite_range(x.dtype)
        return F.minimum(F.maximum(x, max(low, source_low)), min(high, source_high)).astype(dtype)
    if is_float(dtype):
        x = x if x.dtype == FLOAT32 and dtype != FLOAT64 else x.astype(FLOAT64)
        return F.minimum(F.maximum(x, low), high).astype(dtype)
    rounded = F.where(F.equal(x, x), F.maximum(F.apply_elementwise("round", x), low), 0)
    if int(x.dtype.type(high)) == high:
        return F.minimum(rounded, high).astype(dtype)
    return F.where(rounded >= high, high, rounded.astype(dtype))


def to_power_of_two(x: Value, round_mode: str, saturate: bool) -> Value:
    """Convert the magnitude of `x` to float8e8m0, which has only an exponent, and no zero or infinity."""
    # In float64 the smallest power, 2**-127, is a normal number like the others.
    dtype = np.dtype(ml_dtypes.float8_e8m0fnu)
    x, info, (low, high) = abs(x.astype(FLOAT64)), np.finfo(FLOAT64), get_finite_range(dtype)
    carries = {"up": (1 << info.nmant) - 1, "nearest": 1 << (info.nmant - 1), "down": 0}
    if round_mode not in carries:
        raise ShapeError(f"has unknown round_mode {round_mode!r}; expected one of {', '.join(carries)}")
    x = F.minimum(F.maximum(x, low), high) if saturate else x
    exponent = (F.bitcast(x, np.int64) + carries[round_mode]) >> info.nmant
    bits = (exponent - (int(np.array(low).view(np.int64)) >> info.nmant)).astype(UINT8)
    return F.where((x >= low) & (x <= high), F.bitcast(bits, dtype), np.nan)
