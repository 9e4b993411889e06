"""Elementwise arithmetic, logic and casts."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelrt.dtypes import (
    FLOAT64,
    INT64,
    OBJECT,
    get_bit_width,
    get_compute_dtype,
    is_float,
    is_power_of_two_type,
)
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.elementwise import SCALAR_OPS
from kernelrt.graph.core.casts import cast_with_saturation, to_power_of_two, use_compute_dtype
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError

MAX_MULTIPLIED_EXPONENT = 8
"""Up to this exponent, repeated multiplication is about as accurate as pow, and much faster."""

SCALAR_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "floor": "Floor",
    "ceil": "Ceil",
    "round": "Round",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "expm1": "Expm1",
    "log1p": "Log1p",
    "sin": "Sin",
    "cos": "Cos",
    "tan": "Tan",
    "asin": "Asin",
    "acos": "Acos",
    "atan": "Atan",
    "sinh": "Sinh",
    "cosh": "Cosh",
    "asinh": "Asinh",
    "acosh": "Acosh",
    "atanh": "Atanh",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "where": "Where",
    "and": "And BitwiseAnd",
    "or": "Or BitwiseOr",
    "xor": "Xor BitwiseXor",
    "not": "Not BitwiseNot",
}


def _apply_scalar_operator(name: str, *operands: Value) -> Value:
    arity = {"div": 2, "where": 3}.get(name) or getattr(SCALAR_OPS[name].numpy, "nin", None)
    if len(operands) != arity:
        raise ShapeError(f"takes {arity} inputs, not {len(operands)}")
    return F.apply_elementwise(name, *operands)


for _scalar, _names in SCALAR_OPERATORS.items():
    onnx_op(*_names.split())(functools.partial(_apply_scalar_operator, _scalar))


def _make_variadic(combine: Callable[[Any, Any], Value]) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(combine, operands)


onnx_op("Sum")(_make_variadic(operator.add))
onnx_op("Max")(_make_variadic(F.maximum))
onnx_op("Min")(_make_variadic(F.minimum))
onnx_op("Greater")(operator.gt)
onnx_op("GreaterOrEqual")(operator.ge)


@onnx_op()
def Reciprocal(x: Value) -> Value:
    return 1 / x


@onnx_op()
@use_compute_dtype
def Mean(*operands: Value) -> Value:
    return functools.reduce(operator.add, operands) / len(operands)


def _simplify_power(x: Value, exponent: float) -> Value | None:
    """Return `x ** exponent` as multiplications, a reciprocal or a square root, or None if it needs `pow`."""
    if exponent in range(1, MAX_MULTIPLIED_EXPONENT + 1):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if not is_float(x.dtype):
        return None
    if exponent in (-1, -2):
        return _simplify_power(1 / x, -exponent)
    if exponent in (0.5, -0.5):
        # `pow` and `sqrt` give different results for -inf and -0.0.
        root = F.where(F.equal(x, -math.inf), math.inf, abs(F.sqrt(x)))
        return root if exponent > 0 else 1 / root
    return None


@onnx_op()
def Pow(x: Value, y: Value) -> Value:
    exponent = P.get_uniform_scalar(y)
    if exponent is not None and (power := _simplify_power(F.broadcast_together(x, y)[0], float(exponent))) is not None:
        return power
    if not is_float(x.dtype):
        common_dtype = FLOAT64 if is_float(y.dtype) else x.dtype if x.dtype == y.dtype else INT64
    else:
        common_dtype = x.dtype if np.can_cast(y.dtype, x.dtype) else FLOAT64
    return (x.astype(common_dtype) ** y.astype(common_dtype)).astype(x.dtype)


@onnx_op()
def Mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    remainder = F.apply_elementwise("rem", a, b)
    if fmod or a.dtype.kind == "u":
        return remainder
    zero = F.where(b < 0, F.to_tensor(-0.0, a.dtype), 0) if is_float(a.dtype) else 0
    return F.where(F.equal(remainder, 0), zero, F.where((remainder < 0) ^ (b < 0), remainder + b, remainder))


@onnx_op()
def BitShift(x: Value, y: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise ShapeError(f"has direction={direction!r}, which is neither LEFT nor RIGHT")
    return x << y if direction == "LEFT" else x >> y


@onnx_op()
def Sign(x: Value) -> Value:
    return F.where(x > 0, 1, F.where(x < 0, -1, abs(x)))


@onnx_op()
def Erf(x: Value) -> Value:
    return F.apply_elementwise("erf", x if is_float(x.dtype) else x.astype(FLOAT64)).astype(x.dtype)


@onnx_op()
def Clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else F.maximum(x, min)
    return x if max is None else F.minimum(x, max)


@onnx_op()
def IsNaN(x: Value) -> Value:
    return F.apply_elementwise("ne", x, x)


@onnx_op()
def IsInf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    # Some low-precision dtypes have no infinity to compare with.
    x = x.astype(get_compute_dtype(x.dtype))
    if detect_negative and detect_positive:
        return F.equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return F.equal(x, math.inf if detect_positive else -math.inf)
    return F.full(x.shape, False)


def _convert(x: Value, dtype: np.dtype, saturate: int, round_mode: str) -> Value:
    if is_power_of_two_type(dtype):
        return to_power_of_two(x, round_mode, bool(saturate))
    if saturate and is_float(dtype) and get_bit_width(dtype) == 8:
        return cast_with_saturation(x, dtype)
    return x.astype(dtype)


@onnx_op(since=6)
def Cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, to_numpy_dtype(to), saturate, round_mode)


@onnx_op()
def CastLike(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _convert(x, like.dtype, saturate, round_mode)


@onnx_op()
def BitCast(x: Value, *, to: int) -> Value:
    if get_bit_width(dtype := to_numpy_dtype(to)) != get_bit_width(x.dtype) or OBJECT in (dtype, x.dtype):
        raise ShapeError(
            f"cannot read the bits of {x.dtype} as {dtype}: both must be numeric dtypes of equal bit width"
        )
    return F.bitcast(x, dtype)
