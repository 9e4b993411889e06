"""Element types as NumPy dtypes, with queries that also work for the types of ml_dtypes."""

import numpy as np
from numpy.typing import DTypeLike

from kernelrt.lazy_imports import ml_dtypes

BOOL, UINT8, UINT64 = map(np.dtype, ("bool", "uint8", "uint64"))
INT8, INT16, INT32, INT64 = map(np.dtype, ("int8", "int16", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64, OBJECT = map(np.dtype, ("float16", "float32", "float64", "object"))


def to_dtype(dtype: DTypeLike) -> np.dtype:
    """Convert like `np.dtype`, but import ml_dtypes first if `dtype` is a name such as "bfloat16"."""
    is_unknown = isinstance(dtype, str) and dtype not in np.sctypeDict
    return np.dtype(getattr(ml_dtypes, str(dtype), dtype) if is_unknown else dtype)


def is_power_of_two_type(dtype: np.dtype) -> bool:
    """Return whether `dtype` is float8e8m0, which has an exponent but no sign or mantissa."""
    return dtype.name == "float8_e8m0fnu"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or (dtype.isbuiltin == 2 and "float" in dtype.name)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" or (dtype.isbuiltin == 2 and "int" in dtype.name)


def get_bit_width(dtype: np.dtype) -> int:
    """Return the bit count of one element of `dtype`. An element of under eight bits still occupies a byte."""
    if not is_low_precision(dtype):
        return 8 * dtype.itemsize
    return ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits


def is_low_precision(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a float under 32 bits or an integer under 8, which kernels only move and convert."""
    return dtype.itemsize < 4 if is_float(dtype) else is_integer(dtype) and dtype.isbuiltin == 2


def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which arithmetic on `dtype` is done. It represents every value of `dtype` exactly."""
    return dtype if not is_low_precision(dtype) else FLOAT32 if is_float(dtype) else INT32


def get_finite_range(dtype: np.dtype) -> tuple[float, float]:
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return (0, 1) if dtype == BOOL else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))


def has_infinity(dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        return is_float(dtype) and float(np.array(np.inf).astype(dtype)) == np.inf


def get_lowest_value(dtype: np.dtype) -> float:
    """Return the lowest value of `dtype`, -inf if it has one. This is the identity of a max reduction."""
    return -np.inf if has_infinity(dtype) else get_finite_range(dtype)[0]


def get_highest_value(dtype: np.dtype) -> float:
    return np.inf if has_infinity(dtype) else get_finite_range(dtype)[1]
