"""The com.microsoft operators that ONNX Runtime's quantiser and optimiser emit."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from kernelrt.dtypes import FLOAT32
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators import quantised, recurrent, spatial
from kernelrt.graph.operators.activations import LeakyRelu
from kernelrt.graph.operators.normalisation import Softmax, wrap_with_flattening
from kernelrt.graph.operators.pooling import GlobalAveragePool, average_windows
from kernelrt.graph.operators.quantised import to_column_scale, to_float_parameter
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.quantisation import compute_dynamic_matmul, compute_integer_matmul, dequantise, round_and_saturate
from kernelrt.graph.shape_constraints import ShapeError

MICROSOFT = "com.microsoft"


def _quantise_like(x: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    return round_and_saturate(y / scale.reshape(), None if zero is None else zero.reshape(), x.dtype)


def _wrap_unary(function: Callable[..., Value]) -> Callable[..., Value]:
    def apply_unary(
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        dequantised = dequantise(spatial.to_channels_first(x) if channels_last else x, x_scale, x_zero)
        y = _quantise_like(x, function(dequantised, **attributes), y_scale, y_zero)
        return spatial.to_channels_last(y) if channels_last else y

    return apply_unary


def _wrap_binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def apply_binary(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = function(dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero))
        return _quantise_like(a, y, y_scale, y_zero)

    return apply_binary


def _apply_softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    return (Softmax if opset >= 13 else wrap_with_flattening(Softmax))(x, axis=axis)


for _name, _function in {
    "QLinearAdd": _wrap_binary(operator.add),
    "QLinearMul": _wrap_binary(operator.mul),
    "QLinearSigmoid": _wrap_unary(F.sigmoid),
    "QLinearLeakyRelu": _wrap_unary(LeakyRelu),
    "QLinearSoftmax": _wrap_unary(_apply_softmax),
    "QLinearAveragePool": _wrap_unary(functools.partial(average_windows, is_overhang_padding=True)),
    "QLinearGlobalAveragePool": _wrap_unary(GlobalAveragePool),
}.items():
    onnx_op(_name, domain=MICROSOFT)(_function)


@onnx_op(domain=MICROSOFT)
def QLinearWhere(condition: Value, *inputs: Value) -> Value:
    return _wrap_binary(lambda a, b: F.where(condition, a, b))(*inputs)


@onnx_op(domain=MICROSOFT)
def QLinearConcat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ShapeError(
            f"requires a tensor, a scale and a zero point for each part, got {len(triples)} inputs after Y_zero_point"
        )
    parts = (dequantise(*triples[index : index + 3]) for index in range(0, len(triples), 3))
    return F.concat([_quantise_like(y_zero, part, y_scale, y_zero) for part in parts], axis)


@onnx_op(domain=MICROSOFT)
def QLinearConv(x: Value, *inputs: Value, channels_last: int = 0, **window: Any) -> Value:
    y = quantised.QLinearConv(spatial.to_channels_first(x) if channels_last else x, *inputs, **window)
    return spatial.to_channels_last(y) if channels_last else y


@onnx_op(domain=MICROSOFT)
def QGemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    sums = compute_integer_matmul(a.T if transA else a, a_zero, b.T if transB else b, b_zero)
    real = (sums if bias is None else sums + F.broadcast_to(bias, sums.shape)).astype(FLOAT32)
    gain = alpha * to_float_parameter(a_scale) * to_float_parameter(b_scale)
    if y_scale is None and y_zero is None:
        return real * gain
    if y_scale is None or y_zero is None:
        raise ShapeError(
            "requires both y_scale and y_zero_point or neither, got only "
            f"{'y_zero_point' if y_scale is None else 'y_scale'}"
        )
    return round_and_saturate(real * (gain / to_float_parameter(y_scale)), y_zero.reshape(), y_zero.dtype)


@onnx_op(domain=MICROSOFT)
def MatMulIntegerToFloat(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = compute_integer_matmul(a, a_zero, b, b_zero).astype(FLOAT32)
    y = sums * (to_float_parameter(a_scale) * to_column_scale(b_scale, a))
    return (y if bias is None else y + bias.astype(FLOAT32)).astype(a_scale.dtype)


@onnx_op(domain=MICROSOFT)
def DynamicQuantizeMatMul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    y = compute_dynamic_matmul(a, b, to_column_scale(b_scale, a), b_zero)
    return y if bias is None else y + bias.astype(FLOAT32)


@onnx_op(domain=MICROSOFT)
def DynamicQuantizeLSTM(x: Value, w: Value, r: Value, *inputs: Any, **attributes: Any) -> list[Value]:
    """Apply LSTM with quantised, transposed `w` and `r`. `inputs` ends with the scale and zero point of each."""
    if len(inputs) != 9 or any(operand is None for operand in inputs[5:]):
        raise ShapeError(
            "requires a scale and a zero point for W and for R as the last 4 of 12 inputs, got "
            f"{sum(x is not None for x in inputs[5:])} of them and {len(inputs) + 3} inputs"
        )
    return recurrent.LSTM(x, w.T, r.T, *inputs, **attributes)
