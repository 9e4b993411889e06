"""The arithmetic of quantised tensors, where a quantised value `q` represents `(q - zero_point) * scale`."""

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, INT8, INT32, UINT8
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.primitives.quantised import BlockExtremes, ByteMatMul, Dequantize, is_zero
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, ceildiv, prod
from kernelrt.lazy_imports import ml_dtypes

BYTE_DTYPES = (UINT8, INT8)

WORD_BYTES = 4
"""How many bytes along the reduction axis a dot-product instruction consumes at once."""

MAX_FLOAT_TAPS = (1 << 24) // (255 * 255)
"""A depthwise sum of this many products is exact in float32, which multiplies faster than int32."""

EXTREMES_BLOCK_SIZE = 16384
"""How many elements one thread scans for their minimum and maximum. That is about a microsecond's work."""


def dequantise(quantised: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """Return `(quantised - zero_point) * scale` in float32. Both parameters broadcast to the shape of `quantised`."""
    zero_point = F.to_tensor(0, quantised.dtype) if zero_point is None else zero_point
    if zero_point.dtype != quantised.dtype:
        raise ShapeError(f"requires a zero point of the input's dtype {quantised.dtype}, got {zero_point.dtype}")
    return Dequantize()(
        quantised, _broadcast_parameter(scale.astype(FLOAT32), quantised), _broadcast_parameter(zero_point, quantised)
    )


def _broadcast_parameter(parameter: Value, x: Value) -> Value:
    """Return `parameter` with the rank of `x`, and along each axis either the size of `x` or one."""
    if parameter.size == 1:
        return parameter.reshape(*[1] * x.ndim)
    if parameter.ndim > x.ndim:
        raise ShapeError(f"cannot broadcast the scale or zero point {parameter!r} to {x!r}")
    shape = (1,) * (x.ndim - parameter.ndim) + parameter.shape
    return F.broadcast_to(
        parameter,
        [parameter_size if parameter_size == 1 else size for parameter_size, size in zip(shape, x.shape, strict=True)],
    )


def round_and_saturate(scaled: Value, zero_point: Value | None, dtype: np.dtype) -> Value:
    """Round `scaled` half to even, add `zero_point` and saturate to `dtype`. NaN becomes the minimum of `dtype`."""
    limits, shifted = ml_dtypes.iinfo(dtype), F.apply_elementwise("round", scaled.astype(FLOAT32))
    if zero_point is not None and not is_zero(zero_point):
        shifted = shifted + zero_point.astype(FLOAT32)
    return F.minimum(F.where(shifted > limits.min, shifted, limits.min), limits.max).astype(dtype)


def quantise_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """Quantise `x` to uint8 over its range extended to include zero. Return (quantised values, scale, zero point)."""
    if x.dtype != FLOAT32:
        raise ShapeError(f"requires a float32 input, got {x.dtype}")
    extremes = BlockExtremes(EXTREMES_BLOCK_SIZE)(x.reshape(x.size))
    # The scale and the zero point are the two elements of one tensor, so that one task computes both.
    lows, highs = (F.broadcast_to(extremes[:, side], (2, extremes.shape[0])) for side in range(2))
    low, high = lows.min(1), highs.max(1)
    scale = F.where(high <= low, 1, (high - low) / 255)
    zero_point = round_and_saturate(0 - low / scale, None, UINT8).astype(FLOAT32)
    parameters = F.where(F.to_tensor([True, False]), scale, F.where(high <= low, 0, zero_point))
    return round_and_saturate(x / parameters[0], parameters[1], UINT8), parameters[0], parameters[1].astype(UINT8)


def convert_signedness(dtype: np.dtype, quantised: Value, zero_point: Value | None) -> tuple[Value, Value]:
    """Return `quantised` and `zero_point` as the 8-bit `dtype`, representing the same real numbers.

    Flipping the top bit shifts both by 128, which leaves their difference unchanged.
    """
    zero_point = F.to_tensor(0, quantised.dtype) if zero_point is None else zero_point
    if quantised.dtype not in BYTE_DTYPES or zero_point.dtype != quantised.dtype:
        raise ShapeError(
            f"requires 8-bit integers and a zero point of the same dtype, got {quantised.dtype} and {zero_point.dtype}"
        )
    if quantised.dtype != dtype:
        quantised, zero_point = (F.bitcast(F.bitcast(x, UINT8) ^ 0x80, dtype) for x in (quantised, zero_point))
    return quantised, zero_point


def compute_integer_matmul(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    """Return `(a - a_zero) @ (b - b_zero)` in int32.

    The zero points broadcast, and must be constant along the reduction axis.
    """
    (a, a_zero), (b, b_zero) = convert_signedness(UINT8, a, a_zero), convert_signedness(INT8, b, b_zero)
    if b.ndim == 1:
        return compute_integer_matmul(a, a_zero, b[:, None], b_zero)[..., 0]
    if a.ndim == 1:
        return compute_integer_matmul(a[None], a_zero, b, b_zero)[..., 0, :]
    sums = F.matmul(a, b, ByteMatMul())
    a_zero = _broadcast_parameter(a_zero, a[..., :1]).astype(INT32)
    b_zero = _broadcast_parameter(b_zero, b[..., :1, :]).astype(INT32)
    if not is_zero(a_zero):
        sums = sums - a_zero * (b.astype(INT32).sum(-2, keepdims=True) - b_zero * b.shape[-2])
    if not is_zero(b_zero):
        sums = sums - a.astype(INT32).sum(-1, keepdims=True) * b_zero
    return sums


def compute_dynamic_matmul(a: Value, b: Value, b_scale: Value, b_zero: Value | None) -> Value:
    """Quantise the float32 matrix `a` over its own range, multiply it by the quantised `b`, and return float32."""
    quantised, scale, zero_point = quantise_dynamically(a)
    return compute_integer_matmul(quantised, zero_point, b, b_zero).astype(FLOAT32) * (scale * b_scale)


def compute_integer_conv(
    conv: P.Conv, x: Value, x_zero: Value | None, weights: Value, weights_zero: Value | None
) -> Value:
    """Return `conv(x - x_zero, weights - weights_zero)` in int32. `weights_zero` may have an element per filter."""
    (x, x_zero) = convert_signedness(UINT8, x, x_zero)
    (weights, weights_zero) = convert_signedness(INT8, weights, weights_zero)
    *_, channels, filters = weights.shape
    x_zero, weights_zero = x_zero.reshape(), F.broadcast_to(weights_zero, [filters])
    if channels == 1 and conv.groups > 1:
        tap_count = prod(weights.shape[:-2])
        compute_dtype = FLOAT32 if isinstance(tap_count, int) and tap_count <= MAX_FLOAT_TAPS else INT32
        centred = (
            x.astype(compute_dtype) - x_zero.astype(compute_dtype),
            weights.astype(compute_dtype) - weights_zero.astype(compute_dtype),
        )
        return attrs.evolve(conv, is_exact=True)(*centred).astype(INT32)
    # Padding the channels to a multiple of WORD_BYTES lets the matrix product read the windows in place.
    channel_padding = -channels % WORD_BYTES if conv.groups == 1 else 0
    padded = F.pad(x, [(0, 0), *conv.pads, (0, channel_padding)], x_zero)
    weights = F.pad_axis(weights, -2, 0, channel_padding)
    zero_points = weights_zero.reshape(conv.groups, 1, filters // conv.groups)
    unpadded = attrs.evolve(conv, pads=((0, 0),) * len(conv.pads))
    return unpadded.multiply_windows(
        padded, weights, lambda rows, columns: compute_integer_matmul(rows, x_zero, columns, zero_points)
    )


def repeat_blocks(parameter: Value, axis: int, block_size: int, extent: Size) -> Value:
    """Repeat each element of `parameter` `block_size` times along `axis`, and truncate the axis to `extent`."""
    before, block_count, after = parameter.shape[:axis], parameter.shape[axis], parameter.shape[axis + 1 :]
    get_assumptions().require(
        block_count, "==", ceildiv(extent, block_size), f"needs a scale and a zero point for each block of {block_size}"
    )
    repeated = F.broadcast_to(
        parameter.reshape(*before, block_count, 1, *after), (*before, block_count, block_size, *after)
    )
    return F.narrow(repeated.reshape(*before, block_count * block_size, *after), axis, 0, extent)
