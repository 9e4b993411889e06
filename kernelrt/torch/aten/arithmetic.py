"""Translations of elementwise operators, on tensors and on symbolic scalars."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from kernelrt.dtypes import BOOL, FLOAT64, INT64, is_float
from kernelrt.graph.model.kernel_graph import Tensor
from kernelrt.torch.aten.registry import (
    TRANSLATIONS,
    AtenCall,
    Operand,
    TracedTensor,
    get_example_dtype,
    register_translation,
    reject_if,
    to_literal,
)
from kernelrt.torch.tensor_conversion import to_numpy_dtype


def _translate_direct(op_type: str, **attributes: Any) -> Callable[..., Tensor]:
    return lambda call, *operands: call.op(op_type, *map(call.widen, operands), **attributes)


def _translate_rounding(op_type: str) -> Callable[..., Tensor]:
    return lambda call, x: call.op(op_type, call.widen(x, x.dtype)) if is_float(x.dtype) else x


def _translate_bitwise(op_type: str) -> Callable[..., Tensor]:
    return lambda call, *xs: call.op(op_type if call.dtype == BOOL else f"Bitwise{op_type}", *map(call.cast, xs))


def _translate_logical(op_type: str) -> Callable[..., Tensor]:
    return lambda call, *operands: call.op(op_type, *map(call.cast, operands))


def _translate_comparison(op_type: str) -> Callable[..., Tensor]:
    def compare(call: AtenCall, a: Operand, b: Operand) -> Tensor:
        examples = [x.example if isinstance(x, TracedTensor) else x for x in (a, b)]
        if any(isinstance(x, torch.Tensor) for x in examples):
            concrete_examples = [
                x if isinstance(x, torch.Tensor) else get_example_dtype(x).type(1).item() for x in examples
            ]
            dtype = to_numpy_dtype(torch.result_type(*concrete_examples))
        else:
            dtype = np.result_type(*map(get_example_dtype, examples))
        return call.op(op_type, *(call.widen(call.cast(x, dtype), dtype) for x in (a, b)))

    return compare


for _name in "Abs Neg Sqrt Exp Log Erf Sigmoid Reciprocal Relu Mul Mish Sin Cos Tan Sinh Cosh Tanh".split():  # noqa: SIM905
    register_translation(_name.lower())(_translate_direct(_name))
for _name in "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh":
    register_translation(_name.lower())(_translate_direct(_name))
for _name in "Floor", "Ceil":
    register_translation(_name.lower())(_translate_rounding(_name))
for _name in "And", "Or", "Xor", "Not":
    register_translation(f"bitwise_{_name.lower()}")(_translate_bitwise(_name))
    register_translation(f"logical_{_name.lower()}")(_translate_logical(_name))
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
for _name, _op_type in _COMPARISONS.items():
    TRANSLATIONS[getattr(operator, _name)] = register_translation(_name)(_translate_comparison(_op_type))
register_translation("round.default")(_translate_rounding("Round"))
register_translation("maximum")(_translate_direct("Max"))
register_translation("minimum")(_translate_direct("Min"))
register_translation("hardswish")(_translate_direct("HardSwish"))
register_translation("hardsigmoid")(_translate_direct("HardSigmoid", alpha=1 / 6))


@register_translation()
def sign(call: AtenCall, x: Tensor) -> Tensor:
    """Return the sign of `x`. PyTorch returns 0 for NaN, whereas ONNX's Sign propagates it."""
    x = call.widen(x)
    return call.widen(x > 0) - call.widen(x < 0)


@register_translation()
def ne(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    return ~_translate_comparison("Equal")(call, a, b)


def apply_scale(call: AtenCall, x: Operand, factor: Operand) -> Tensor:
    return call.widen(x) if factor == 1 else call.widen(x) * call.widen(factor)


@register_translation()
def add(call: AtenCall, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return call.widen(a) + apply_scale(call, b, alpha)


@register_translation()
def sub(call: AtenCall, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return call.widen(a) - apply_scale(call, b, alpha)


def _check_divisor(call: AtenCall, b: Operand) -> Tensor:
    """Return `b` widened, and add a check that fails the run on an integer division by zero, as PyTorch does."""
    divisor = call.widen(b)
    if not is_float(call.dtype) and (b == 0 or (isinstance(b, TracedTensor) and isinstance(b.example, torch.Tensor))):
        call.require(~call.op("Equal", divisor, call.widen(0)))
    return divisor


@register_translation()
def fmod(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    """Return the truncated remainder. Unlike division, this first rounds a scalar to a float16 or bfloat16 dtype."""
    a, b = (call.cast(x) if is_float(call.dtype) else x for x in (a, b))
    return call.op("Mod", call.widen(a), _check_divisor(call, b), fmod=1)


@register_translation()
def remainder(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    a, b = (call.cast(x) if is_float(call.dtype) else x for x in (a, b))
    return _compute_floor_remainder(call, a, b)


def _compute_floor_remainder(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    divisor = _check_divisor(call, b)
    if not is_float(call.dtype):
        return call.op("Mod", call.widen(a), divisor)
    truncated = call.op("Mod", call.widen(a), divisor, fmod=1)
    return call.where(
        ((truncated < 0) & (divisor > 0)) | ((truncated > 0) & (divisor < 0)), truncated + divisor, truncated
    )


@register_translation()
def floor_divide(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    quotient = (call.widen(a) - _compute_floor_remainder(call, a, b)) / call.widen(b)
    if not is_float(call.dtype):
        return quotient
    true_quotient = call.widen(a) / call.widen(b)
    return call.where(
        abs(quotient) < math.inf, call.op("Round", quotient), _floor_nonfinite_quotient(call, a, b, true_quotient)
    )


def _floor_nonfinite_quotient(call: AtenCall, a: Operand, b: Operand, true_quotient: Tensor) -> Tensor:
    """Return the floor of `true_quotient`, which is `a / b`, where `b` is zero or an operand is infinite."""
    is_undefined = call.op("IsInf", call.widen(a)) & (abs(call.widen(b)) > 0)
    is_below_zero = call.op("IsInf", call.widen(b)) & (call.widen(a) * call.widen(b) < 0)
    return call.where(is_undefined, math.nan, call.where(is_below_zero, -1, true_quotient))


@register_translation("div", "true_divide")
def div(call: AtenCall, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    quotient = call.widen(a) / _check_divisor(call, b)
    return trunc(call, call.cast(quotient)) if rounding_mode else quotient


@register_translation()
def trunc(call: AtenCall, x: Tensor) -> Tensor:
    if not is_float(x.dtype):
        return x
    x = call.widen(x, x.dtype)
    return call.where(x < 0, call.op("Ceil", x), call.op("Floor", x))


@register_translation()
def pow_(call: AtenCall, x: Operand, exponent: Operand) -> Tensor:
    if is_float(call.dtype) and exponent in (0.5, -0.5):  # PyTorch uses sqrt here, which differs from pow at -inf.
        return call.op("Sqrt", call.widen(x)) if exponent == 0.5 else rsqrt(call, x)
    if not is_float(call.dtype) and isinstance(scalar := getattr(exponent, "example", exponent), int | torch.SymInt):
        # PyTorch raises an error for a negative exponent.
        reject_if(guard_or_false(scalar < 0), "negative scalar powers of integers")
    return call.widen(x) ** call.widen(exponent)


@register_translation()
def rsqrt(call: AtenCall, x: Operand) -> Tensor:
    return 1 / call.op("Sqrt", call.widen(x))


@register_translation()
def expm1(call: AtenCall, x: Tensor) -> Tensor:
    """Return exp(x) - 1, which ONNX lacks. Near zero the subtraction cancels, so use 2 exp(x / 2) sinh(x / 2)."""
    x = call.widen(x)
    return call.where(abs(x) < 1, 2 * call.op("Exp", x / 2) * call.op("Sinh", x / 2), call.op("Exp", x) - 1)


@register_translation()
def log1p(call: AtenCall, x: Tensor) -> Tensor:
    x = call.widen(x)
    return call.where(abs(x) < 0.5, 2 * call.op("Atanh", x / (2 + x)), call.op("Log", 1 + x))


@register_translation()
def log2(call: AtenCall, x: Tensor) -> Tensor:
    """Compute log2(x) in float64, so that a power of two gives an exact integer, which models often round down."""
    return call.op("Log", call.cast(x, FLOAT64)) / math.log(2)


@register_translation()
def log10(call: AtenCall, x: Tensor) -> Tensor:
    return call.op("Log", call.cast(x, FLOAT64)) / math.log(10)


@register_translation("round.decimals")
def round_to_decimals(call: AtenCall, x: Tensor, decimals: int) -> Tensor:
    x, unit = call.widen(x), 10.0 ** abs(decimals)
    return call.op("Round", x * unit) / unit if decimals >= 0 else call.op("Round", x / unit) * unit


@register_translation()
def exp2(call: AtenCall, x: Tensor) -> Tensor:
    return call.widen(2) ** call.widen(x)


@register_translation()
def isnan(call: AtenCall, x: Tensor) -> Tensor:
    return call.op("IsNaN", x if is_float(x.dtype) else call.cast(x, FLOAT64))


@register_translation()
def isinf(call: AtenCall, x: Tensor) -> Tensor:
    return call.op("IsInf", x if is_float(x.dtype) else call.cast(x, FLOAT64))


@register_translation("where.self")
def where(call: AtenCall, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return call.where(call.cast(condition, BOOL), call.cast(a), call.cast(b))


def _saturate_bound(call: AtenCall, bound: Operand) -> Tensor:
    """Return `bound` widened. A scalar outside an integer dtype's range saturates, since a cast would wrap it."""
    if call.dtype.kind not in "iu" or isinstance(getattr(bound, "example", None), torch.Tensor):
        return call.widen(bound)
    limits = np.iinfo(call.dtype)
    if not isinstance(bound, Tensor):
        return call.widen(min(max(bound, limits.min), limits.max))
    return call.widen(call.op("Clip", *(call.cast(x, INT64) for x in (bound, limits.min, limits.max))))


@register_translation("clamp", "hardtanh")
def clamp(call: AtenCall, x: Tensor, lower: Operand | None, upper: Operand | None) -> Tensor:
    x = call.widen(x) if lower is None else call.op("Max", call.widen(x), _saturate_bound(call, lower))
    return x if upper is None else call.op("Min", x, _saturate_bound(call, upper))


@register_translation()
def gelu(call: AtenCall, x: Tensor, approximate: str) -> Tensor:
    return call.op("Gelu", call.widen(x), approximate=approximate)


@register_translation()
def elu(call: AtenCall, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    reject_if(to_literal(input_scale) <= 0, "an ELU whose input scale is not positive")
    x = call.widen(x)
    curve = call.op("Elu", apply_scale(call, x, input_scale), alpha=1.0) * call.widen(alpha)
    return apply_scale(call, call.where(x > 0, x, curve), scale)


@register_translation()
def softplus(call: AtenCall, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = apply_scale(call, x, beta)
    return call.where(scaled > call.widen(threshold), call.widen(x), call.op("Softplus", scaled) / call.widen(beta))


@register_translation("_assert_async", "_assert_scalar")
def assert_scalar(call: AtenCall, condition: Operand, message: str = "") -> None:
    call.require(call.cast(condition, BOOL))


@register_translation("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def skip_assertion(call: AtenCall, *arguments: Any, **keywords: Any) -> None:
    """Emit nothing, since tracing has already checked these assertions."""


def _divide_sizes(call: AtenCall, a: Operand, b: Operand) -> Tensor:
    """Return `a // b`. If both are known to be non-negative, lowering can compare the result with other sizes."""
    if not is_float(call.dtype) and all(statically_known_true(getattr(x, "example", x) >= 0) for x in (a, b)):
        return call.widen(a) / call.widen(b)
    return floor_divide(call, a, b)


TRANSLATIONS |= {
    operator.add: add,
    operator.sub: sub,
    operator.mul: _translate_direct("Mul"),
    operator.truediv: div,
    operator.floordiv: _divide_sizes,
    operator.mod: remainder,
    operator.pow: pow_,
    operator.neg: _translate_direct("Neg"),
    operator.abs: _translate_direct("Abs"),
    operator.ne: ne,
    operator.and_: _translate_bitwise("And"),
    operator.or_: _translate_bitwise("Or"),
    math.floor: _translate_rounding("Floor"),
    math.ceil: _translate_rounding("Ceil"),
    math.trunc: trunc,
    round: _translate_rounding("Round"),
    torch.sym_int: trunc,
    torch.sym_float: AtenCall.cast,
    torch.sym_not: _translate_logical("Not"),
    torch.sym_max: _translate_direct("Max"),
    torch.sym_min: _translate_direct("Min"),
    torch.sym_ite: where,
    torch.sym_sum: lambda call, terms: functools.reduce(operator.add, map(call.widen, terms)),
    torch._sym_sqrt: _translate_direct("Sqrt"),
}
