"""Measures the difference between a tensor and its reference."""

import math

import attrs
import ml_dtypes
import numpy as np

from kernelrt.dtypes import FLOAT64, OBJECT, get_finite_range, is_float

MIN_REFERENCE_MASK_MAGNITUDE = 1e30
MIN_ACTUAL_MASK_MAGNITUDE = 6e4
"""A mask value of -inf or -3.4e38 stands for the dtype's minimum, so the minimum of float16 is treated as equal."""


@attrs.frozen
class Difference:
    error: float
    """The L2 norm of the difference divided by that of the reference, or infinity if the tensors are not comparable."""
    max_absolute: float = 0.0
    """The largest absolute difference."""
    mismatch: str = ""
    """The reason why `error` is infinite, or ""."""
    is_finite: bool = True
    """False if the tensor has a NaN or an infinity that the reference does not."""


def compute_difference(actual: np.ndarray, expected: np.ndarray) -> Difference:
    """Compare `actual` with `expected`, ignoring elements that are the same NaN, infinity or mask value in both."""
    if actual.shape != expected.shape:
        return Difference(math.inf, math.inf, f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
    if OBJECT in (actual.dtype, expected.dtype):
        return (
            Difference(0.0) if np.array_equal(actual, expected) else Difference(math.inf, 0.0, "has different strings")
        )
    wide_dtype = np.complex128 if expected.dtype.kind == "c" else FLOAT64
    with np.errstate(all="ignore"):
        actual_values, expected_values = actual.astype(wide_dtype).ravel(), expected.astype(wide_dtype).ravel()
        if not (is_unmasked := abs(expected_values) < MIN_REFERENCE_MASK_MAGNITUDE).all():
            is_masked = (
                (abs(actual_values) >= MIN_ACTUAL_MASK_MAGNITUDE)
                & (np.sign(actual_values) == np.sign(expected_values))
                & (expected_values.real < 0)
            )
            is_compared = is_unmasked | ~(
                is_masked | (actual_values == expected_values) | (np.isnan(actual_values) & np.isnan(expected_values))
            )
            actual_values, expected_values = actual_values[is_compared], expected_values[is_compared]
        if count := np.count_nonzero(~np.isfinite(actual_values)):
            return Difference(math.inf, math.inf, f"is NaN or infinite in {count} of {actual.size} elements", False)
        if count := np.count_nonzero(~np.isfinite(expected_values)):
            return Difference(math.inf, math.inf, f"is finite in {count} elements where the reference is not")
        if not (max_absolute := float(abs(actual_values - expected_values).max(initial=0))):
            return Difference(0.0)
        scale = max(max_absolute, float(abs(expected_values).max()))  # unscaled squares could overflow float64
        norm = float(np.linalg.norm(expected_values / scale)) or float(np.linalg.norm(actual_values / scale))
        return Difference(float(np.linalg.norm((actual_values - expected_values) / scale)) / norm, max_absolute)


def find_max_unmasked_magnitude(array: np.ndarray) -> float:
    """Return the maximum magnitude in `array`, ignoring mask values, or 0 if it is not a float array."""
    magnitudes = abs(array.astype(FLOAT64)) if is_float(array.dtype) else np.zeros(0)
    return float(np.max(magnitudes, initial=0, where=magnitudes < MIN_REFERENCE_MASK_MAGNITUDE))


def get_epsilon(dtype: np.dtype) -> float:
    """Return the machine epsilon of `dtype`, or 0 for integers and one-byte floats, in which no arithmetic rounds."""
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) and dtype.itemsize > 1 else 0.0


def clip_to_range(dtype: np.dtype, array: np.ndarray) -> np.ndarray:
    """Clip `array` to the finite range of `dtype`, if that is a narrower float type."""
    is_narrower = is_float(dtype) and dtype.itemsize < array.itemsize
    return np.clip(array, *get_finite_range(dtype)).astype(array.dtype) if is_narrower else array
