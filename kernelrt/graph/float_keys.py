"""Integer keys that compare as floats do, whether or not the thread flushes denormals.

A key is the bit pattern of a float's magnitude, negated for a negative float. Both zeros have the key 0, and adjacent
floats have consecutive keys. The key of NaN is the minimum integer, which negation leaves unchanged.
"""

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value

MIN_NORMAL_BITS = 1 << 23
"""The bit pattern of the smallest normal float32."""

DENORMAL_SPACING = 2.0**-149
"""The distance between adjacent float32 denormals. As a float64, it is a normal number."""


def encode_tensor(x: Value, dtype: np.dtype) -> Value:
    """Return the keys of `x` converted to `dtype`, which is float32 or float64."""
    if x.dtype == FLOAT32 and dtype == FLOAT64:
        single_keys = encode_tensor(x, FLOAT32)
        is_denormal = (single_keys > -MIN_NORMAL_BITS) & (single_keys < MIN_NORMAL_BITS)
        x = F.where(is_denormal, single_keys.astype(FLOAT64) * DENORMAL_SPACING, x.astype(FLOAT64))
    x, limits = x.astype(dtype), np.iinfo(f"i{dtype.itemsize}")
    bits = F.bitcast(x, limits.dtype)
    return F.where(F.equal(x, x), F.where(bits < 0, -(bits & limits.max), bits), limits.min)


def encode_constants(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the keys that `encode_tensor` gives for the elements of `array`."""
    if array.dtype == FLOAT32 and dtype == FLOAT64:
        array = widen_float32(array)
    array, limits = array.astype(dtype), np.iinfo(f"i{dtype.itemsize}")
    bits = array.view(limits.dtype)
    return np.where(np.isnan(array), limits.min, np.where(bits < 0, -(bits & limits.max), bits))


def widen_float32(array: np.ndarray) -> np.ndarray:
    """Convert float32 to float64 without flushing denormals."""
    bits = array.view(INT32)
    magnitudes = bits & np.iinfo(INT32).max
    return np.where(magnitudes < MIN_NORMAL_BITS, np.copysign(magnitudes * DENORMAL_SPACING, bits), array)


def narrow_float64(array: np.ndarray) -> np.ndarray:
    """Convert float64 to float32 without flushing denormals."""
    result, is_denormal = array.astype(FLOAT32), abs(array) < MIN_NORMAL_BITS * DENORMAL_SPACING
    result.view(INT32)[is_denormal] |= np.rint(abs(array[is_denormal]) / DENORMAL_SPACING).astype(INT32)
    return result
