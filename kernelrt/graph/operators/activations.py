"""Activation functions."""

import math

from kernelrt.dtypes import FLOAT64, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import use_compute_dtype
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError

onnx_op("Sigmoid")(F.sigmoid)


@onnx_op()
def Relu(x: Value) -> Value:
    return F.maximum(x, 0)


@onnx_op()
@use_compute_dtype
def LeakyRelu(x: Value, *, alpha: float = 0.01) -> Value:
    # At x = 0 the gradient must be alpha, as it is in PyTorch.
    return F.where(x <= 0 if alpha > 0 else x < 0, alpha * x, x)


@onnx_op(since=7)
def PRelu(x: Value, slope: Value) -> Value:
    return F.where(x < 0, F.broadcast_to(slope, x.shape) * x, x)


@onnx_op()
def ThresholdedRelu(x: Value, *, alpha: float = 1.0) -> Value:
    return F.where(x > alpha, x, 0)


@onnx_op()
@use_compute_dtype
def Elu(x: Value, *, alpha: float = 1.0) -> Value:
    return F.where(x < 0, alpha * F.apply_elementwise("expm1", x), x)


@onnx_op()
@use_compute_dtype
def Selu(x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Value:
    return gamma * Elu(x, alpha=alpha)


@onnx_op()
@use_compute_dtype
def Celu(x: Value, *, alpha: float = 1.0) -> Value:
    return F.where(x < 0, alpha * F.apply_elementwise("expm1", x / alpha), x)


@onnx_op()
@use_compute_dtype
def HardSigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return F.minimum(F.maximum(alpha * x + beta, 0), 1)


@onnx_op()
def HardSwish(x: Value) -> Value:
    return x * HardSigmoid(x, alpha=1 / 6)


@onnx_op()
@use_compute_dtype
def Swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x / (1 + F.exp(-alpha * x))


@onnx_op()
def Softplus(x: Value) -> Value:
    # `where` replaces `abs`, whose gradient is zero at x = 0.
    return F.maximum(x, 0) + F.apply_elementwise("log1p", F.exp(F.where(x > 0, -x, x)))


@onnx_op()
def Softsign(x: Value) -> Value:
    return x / (1 + abs(x))


MISH_LIMIT = 20
"""Above this input, tanh(softplus(x)) rounds to 1 even in float64, and exp(x) squared nears float32 overflow."""


@onnx_op()
@use_compute_dtype
def Mish(x: Value) -> Value:
    # tanh(log(1 + e)) is a ratio of polynomials in e, so one exponential replaces three function evaluations.
    e = F.exp(F.minimum(x, MISH_LIMIT))
    numerator = e * (e + 2)
    return x * (numerator / (numerator + 2))


@onnx_op()
@use_compute_dtype
def Shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if is_float(x.dtype) else x.astype(FLOAT64)
    return F.where(real < -lambd, real + bias, F.where(real > lambd, real - bias, 0)).astype(x.dtype)


@onnx_op()
@use_compute_dtype
def Gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + F.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        raise ShapeError(f"requires approximate to be 'none' or 'tanh', got {approximate!r}")
    return 0.5 * x * (1 + F.apply_elementwise("erf", x * math.sqrt(0.5)))
