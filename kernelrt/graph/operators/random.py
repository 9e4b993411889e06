"""Random operators. Each element is a hash of the run's key and its index, so it fuses like any arithmetic."""

import math
from collections.abc import Sequence

import numpy as np

from kernelrt.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, get_compute_dtype, is_float
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import narrow_result, widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.primitives.scan_sort import scan
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, prod
from kernelrt.lazy_imports import ml_dtypes

ONNX_FLOAT, ONNX_INT32 = 1, 6

MIXING_ROUNDS = (30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB))
LAST_SHIFT = 31
"""The constants of SplitMix64, which passes BigCrush when its counter advances by F.GOLDEN_GAMMA."""


def _mix_bits(bits: Value) -> Value:
    for shift, multiplier in MIXING_ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits ^ (bits >> LAST_SHIFT)


def _generate_bits(shape: Sequence[Size], seed: float | None) -> Value:
    for size in shape:
        get_assumptions().require(size, ">=", 0, "requires a shape with no negative size")
    # The keys of successive runs also differ by GOLDEN_GAMMA, so without mixing they would yield shifted copies of one
    # sequence.
    start = _mix_bits(F.create_rng_key(seed))
    return _mix_bits(start + F.arange(prod(shape)).reshape(*shape).astype(UINT64) * F.GOLDEN_GAMMA)


def _to_unit_interval(bits: Value, dtype: np.dtype) -> Value:
    """Map the top `bits` to [0, 1) in the compute dtype, using only as many as `dtype` represents exactly."""
    if not is_float(dtype):
        raise ShapeError(f"requires a floating-point dtype, got {dtype}")
    digit_count = ml_dtypes.finfo(dtype).nmant + 1
    # Signed integers convert to float fastest.
    mantissa = (bits >> (64 - digit_count)).astype(INT32 if digit_count < 32 else INT64)
    return mantissa.astype(get_compute_dtype(dtype)) * 2.0**-digit_count


def _sample_uniform(
    shape: Sequence[Size], dtype: np.dtype, seed: float | None, low: float = 0, high: float = 1
) -> Value:
    return narrow_result(low + (high - low) * _to_unit_interval(_generate_bits(shape, seed), dtype), dtype)


def _sample_normal(
    shape: Sequence[Size], dtype: np.dtype, seed: float | None, mean: float = 0, scale: float = 1
) -> Value:
    """Sample a normal distribution with the Box-Muller transform."""
    compute_dtype, bits = get_compute_dtype(dtype), _generate_bits(shape, seed)
    other_bits = bits << 32 if compute_dtype == FLOAT32 else _mix_bits(bits)
    radius = F.sqrt(-2 * F.log(1 - _to_unit_interval(bits, compute_dtype)))
    return narrow_result(
        mean + scale * radius * F.apply_elementwise("cos", 2 * math.pi * _to_unit_interval(other_bits, compute_dtype)),
        dtype,
    )


@onnx_op()
def RandomUniform(
    *, shape: Sequence[int], dtype: int = ONNX_FLOAT, seed: float | None = None, **bounds: float
) -> Value:
    return _sample_uniform(shape, to_numpy_dtype(dtype), seed, **bounds)


@onnx_op()
def RandomUniformLike(x: Value, *, dtype: int | None = None, seed: float | None = None, **bounds: float) -> Value:
    return _sample_uniform(x.shape, x.dtype if dtype is None else to_numpy_dtype(dtype), seed, **bounds)


@onnx_op()
def RandomNormal(
    *, shape: Sequence[int], dtype: int = ONNX_FLOAT, seed: float | None = None, **moments: float
) -> Value:
    return _sample_normal(shape, to_numpy_dtype(dtype), seed, **moments)


@onnx_op()
def RandomNormalLike(x: Value, *, dtype: int | None = None, seed: float | None = None, **moments: float) -> Value:
    return _sample_normal(x.shape, x.dtype if dtype is None else to_numpy_dtype(dtype), seed, **moments)


@onnx_op()
def Bernoulli(p: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    probability = widen_tensor(p)
    outcomes = _sample_uniform(p.shape, probability.dtype, seed) < probability
    return outcomes.astype(p.dtype if dtype is None else to_numpy_dtype(dtype))


@onnx_op()
def Multinomial(logits: Value, *, dtype: int = ONNX_INT32, sample_size: int = 1, seed: float | None = None) -> Value:
    if logits.ndim != 2:
        raise ShapeError(f"requires an input of rank 2, got rank {logits.ndim}")
    get_assumptions().require(logits.shape[1], ">=", 1, "requires at least one class")
    # A float32 cumulative sum would round the probability of a rare class to zero.
    logits = logits.astype(FLOAT64)
    bounds = scan("add", F.exp(logits - logits.max(1, keepdims=True)), 1)
    points = _sample_uniform((logits.shape[0], sample_size), FLOAT64, seed) * bounds[:, -1, None]
    return (bounds[:, None] <= points[..., None]).astype(INT32).sum(2).astype(to_numpy_dtype(dtype))


@onnx_op(since=12)
def Dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    ratio = F.to_tensor(0.5, FLOAT32) if ratio is None else ratio.reshape()
    if training_mode is None or 0 in (P.get_uniform_scalar(training_mode), P.get_uniform_scalar(ratio)):
        return x, F.full(x.shape, True)
    wide = widen_tensor(x)
    # A ratio of zero preserves every element exactly, so a training_mode that is a runtime input needs no branch.
    ratio = F.where(training_mode.reshape().astype(BOOL), ratio.astype(wide.dtype), 0)
    mask = _sample_uniform(x.shape, wide.dtype, seed) >= ratio
    return narrow_result(wide * mask.astype(wide.dtype) * (1 / (1 - ratio)), x.dtype), mask


@onnx_op("Dropout", since=10)
def apply_inference_dropout(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return Dropout(x)


@onnx_op("Dropout", since=7)
def apply_dropout_with_numeric_mask(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, F.full(x.shape, 1, x.dtype)
