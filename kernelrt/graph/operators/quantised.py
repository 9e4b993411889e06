"""The quantised operators of the ONNX standard."""

from collections.abc import Sequence
from typing import Any

from kernelrt.dtypes import FLOAT32, INT32, UINT8, is_float, is_integer
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import cast_with_saturation
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.spatial import Geometry, to_channels_first, to_channels_last
from kernelrt.graph.primitives.quantised import is_zero
from kernelrt.graph.quantisation import (
    compute_integer_conv,
    compute_integer_matmul,
    dequantise,
    quantise_dynamically,
    repeat_blocks,
    round_and_saturate,
)
from kernelrt.graph.shape_constraints import ShapeError


def _make_broadcastable(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """Expand a per-tensor, per-axis or blocked scale or zero point `parameter` so that it broadcasts to `x`."""
    if parameter.ndim <= 1 and get_assumptions().decide(parameter.size, "==", 1):
        return parameter.reshape()
    axis = x.normalise_axis(axis)
    if block_size <= 0:
        return F.require_shape(parameter, [x.shape[axis]]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
    if parameter.ndim != x.ndim:
        raise ShapeError(
            f"requires blocked scales and zero points of the input's rank {x.ndim}, got rank {parameter.ndim}"
        )
    return F.require_shape(repeat_blocks(parameter, axis, block_size, x.shape[axis]), x.shape)


@onnx_op(since=10)
def QuantizeLinear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = to_numpy_dtype(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise ShapeError(f"requires a zero point of the output_dtype {dtype}, got {zero.dtype}")
    division_dtype = to_numpy_dtype(precision) if precision else scale.dtype
    if not is_float(division_dtype) or division_dtype.itemsize == 1:
        division_dtype = FLOAT32
    scaled = x.astype(division_dtype) / _make_broadcastable(scale.astype(division_dtype), x, axis, block_size)
    zero = None if zero is None or is_zero(zero) else _make_broadcastable(zero, x, axis, block_size)
    if is_integer(dtype):
        return round_and_saturate(scaled, zero, dtype)
    if zero is not None:
        scaled = F.where(F.equal(zero.astype(division_dtype), 0), scaled, scaled + zero.astype(division_dtype))
    return cast_with_saturation(scaled, dtype) if saturate else scaled.astype(dtype)


@onnx_op("QuantizeLinear", domain="com.microsoft")
def quantise_in_float32(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    """Apply QuantizeLinear, but unlike the standard operator divide in float32 even if `scale` is float16."""
    return QuantizeLinear(x, scale.astype(FLOAT32), zero, axis=axis)


@onnx_op(domain="com.microsoft")
@onnx_op(since=10)
def DequantizeLinear(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    zero = None if zero is None else _make_broadcastable(zero, x, axis, block_size)
    y = dequantise(x, _make_broadcastable(scale.astype(FLOAT32), x, axis, block_size), zero)
    return y.astype(to_numpy_dtype(output_dtype) if output_dtype else scale.dtype)


onnx_op("DynamicQuantizeLinear", since=11)(quantise_dynamically)


def _reshape_per_row(parameter: Value) -> Value:
    return parameter[:, None] if parameter.ndim == 1 and parameter.size != 1 else parameter


@onnx_op(since=10)
def MatMulInteger(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return compute_integer_matmul(a, None if a_zero is None else _reshape_per_row(a_zero), b, b_zero)


def to_float_parameter(parameter: Value) -> Value:
    """Convert a quantisation `parameter` to float32, and to a scalar if it has one element."""
    return (parameter.reshape() if parameter.size == 1 else parameter).astype(FLOAT32)


def to_column_scale(b_scale: Value, a: Value) -> Value:
    """Return `b_scale` shaped to broadcast against `a @ b`, which has no row axis if `a` is a vector."""
    scale = to_float_parameter(b_scale)
    return scale[..., 0, :] if a.ndim == 1 and scale.ndim > 1 else scale


@onnx_op(since=10)
def QLinearMatMul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    gain = (
        to_float_parameter(_reshape_per_row(a_scale))
        * to_column_scale(b_scale, a)
        / to_float_parameter(_reshape_per_row(y_scale))
    )
    sums = MatMulInteger(a, b, a_zero, b_zero)
    return round_and_saturate(sums.astype(FLOAT32) * gain, to_float_parameter(_reshape_per_row(y_zero)), y_zero.dtype)


@onnx_op(since=10)
def ConvInteger(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window: Any,
) -> Value:
    geometry = Geometry.from_attributes(x, w.shape[2:], **window)
    get_assumptions().require(group, ">=", 1, f"requires group >= 1, got group={group}")
    get_assumptions().require(
        w.shape[0] % group, "==", 0, f"requires weights whose axis 0 divides evenly into {group} groups"
    )
    w = F.require_shape(w, (*w.shape[:2], *(kernel_shape or w.shape[2:])))
    x = F.require_shape(x, (x.shape[0], w.shape[1] * group, *x.shape[2:]))
    conv = P.Conv(geometry.strides, geometry.dilations, geometry.pads, group)
    return to_channels_first(
        compute_integer_conv(conv, to_channels_last(x), x_zero, w.transpose(*range(2, w.ndim), 1, 0), w_zero)
    )


@onnx_op(since=10)
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    sums = to_channels_last(ConvInteger(x, w, x_zero, w_zero, **window))
    if bias is not None:
        sums = sums + F.require_shape(bias.astype(INT32), sums.shape[-1:])
    gain = to_float_parameter(x_scale) * to_float_parameter(w_scale) / to_float_parameter(y_scale)
    return to_channels_first(round_and_saturate(sums.astype(FLOAT32) * gain, y_zero.reshape(), y_zero.dtype))
