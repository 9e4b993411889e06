"""Emits the code for each elementwise primitive."""

import operator
from collections.abc import Callable

import numpy as np

from kernelrt.dtypes import BOOL, is_low_precision
from kernelrt.errors import UnsupportedError
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Primitive
from kernelrt.kernel.language import Val, is_real
from kernelrt.kernel.maths import elementary_functions, trigonometry
from kernelrt.kernel.maths.conversions import convert_dtype


def _is_safe_divisor(b: Val) -> Val:
    """Return whether `b` is neither 0 nor -1. Dividing by 0, or the minimum integer by -1, would trap."""
    return b.ne(0) & b.ne(-1) if b.dtype.kind == "i" else b.ne(0)


def _divide(a: Val, b: Val) -> Val:
    if is_real(a.dtype):
        return a / b
    is_safe = _is_safe_divisor(b)
    return a.k.select(is_safe, a // a.k.select(is_safe, b, 1), a * b)


def _remainder(a: Val, b: Val) -> Val:
    return a % (b if is_real(a.dtype) else a.k.select(_is_safe_divisor(b), b, 1))


def _power(a: Val, b: Val) -> Val:
    """Return a**b. For integers, overflow wraps and a negative exponent rounds the result toward zero."""
    if is_real(a.dtype):
        return elementary_functions.power(a, b)
    k, (a, b) = a.k, a.k.unify(a, b)
    result, square = k.variable(k.constant(1, a.dtype).splat(a.lanes)), k.variable(a)
    bits = k.variable(k.select(b < 0, b & 1, b))
    with k.loop_while(lambda: bits.get().ne(0).any()):
        result.set(result.get() * k.select((bits.get() & 1).ne(0), square.get(), 1))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return k.select((b < 0) & abs(a).ne(1), 0, result.get())


def _define_shift(shift: Callable[[Val, Val], Val]) -> Callable[[Val, Val], Val]:
    """Wrap `shift` so that a count of the bit width or more shifts out every bit, which LLVM leaves undefined."""

    def apply(a: Val, b: Val) -> Val:
        max_shift = 8 * a.dtype.itemsize - 1
        is_in_range = b.view(f"u{b.dtype.itemsize}") <= max_shift
        shifted = shift(a, a.k.select(is_in_range, b, max_shift))
        return a.k.select(is_in_range, shifted, shift(shifted, a.k.constant(1, a.dtype)))

    return apply


def _define_intrinsic(name: str) -> Callable[[Val], Val]:
    return lambda x: x.k.intrinsic(name, x)


CHEAP_OPERATIONS: dict[str, Callable[..., Val]] = {
    "copy": lambda a: a,
    "where": lambda condition, a, b: a.k.select(condition, a, b),
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "max": lambda a, b: a.k.maximum(a, b),
    "min": lambda a, b: a.k.minimum(a, b),
    "eq": Val.eq,
    "ne": Val.ne,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": _define_shift(operator.lshift),
    "shr": _define_shift(operator.rshift),
    "floor": _define_intrinsic("floor"),
    "ceil": _define_intrinsic("ceil"),
    "round": _define_intrinsic("roundeven"),
}
COSTLY_OPERATIONS: dict[str, Callable[..., Val]] = {
    "div": _divide,
    "rem": _remainder,
    "sqrt": elementary_functions.sqrt,
    "pow": _power,
    "exp": elementary_functions.exp,
    "log": elementary_functions.log,
    "tanh": elementary_functions.tanh,
    "erf": elementary_functions.erf,
    "expm1": elementary_functions.expm1,
    "log1p": elementary_functions.log1p,
    "sinh": elementary_functions.sinh,
    "cosh": elementary_functions.cosh,
    "asinh": elementary_functions.asinh,
    "acosh": elementary_functions.acosh,
    "atanh": elementary_functions.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
}
COSTLY_CYCLES = 8
"""The cost of a costly operation on one vector. A cheap operation takes one cycle."""


def estimate_cycles(op: Primitive) -> int:
    return COSTLY_CYCLES if isinstance(op, P.Elementwise) and op.name in COSTLY_OPERATIONS else 1


def get_operation(name: str) -> Callable[..., Val]:
    return CHEAP_OPERATIONS.get(name) or COSTLY_OPERATIONS[name]


def _is_native(dtype: np.dtype) -> bool:
    return is_real(dtype) or (dtype.kind in "biu" and not is_low_precision(dtype))


def emit_primitive(op: Primitive, *operands: Val) -> Val:
    if isinstance(op, P.Cast) and op.bitwise:
        return operands[0].view(op.dtype)
    if isinstance(op, P.Cast):
        for dtype in operands[0].dtype, op.dtype:
            if not (_is_native(dtype) or is_low_precision(dtype)):
                raise UnsupportedError(f"kernels cannot convert {operands[0].dtype} to {op.dtype}")
        return convert_dtype(operands[0], op.dtype)
    assert isinstance(op, P.Elementwise)
    if op.name not in ("copy", "where") and not _is_native(operands[0].dtype):
        raise UnsupportedError(f"kernels cannot compute in {operands[0].dtype}")
    return get_operation(op.name)(*operands)
