"""Implements NumPy's ufuncs with primitives."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from kernelrt.dtypes import BOOL, INT64, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import BUILDER_OPSET, Node
from kernelrt.graph.operators.registry import find_operator
from kernelrt.graph.primitives import SCALAR_OPS


def raise_unsupported(operation: str, suggested_fix: str = "write it another way") -> NoReturn:
    raise TypeError(f"{operation} cannot be compiled; {suggested_fix}, or pass on_host=True to run it in NumPy")


def apply_onnx(op_type: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> Value:
    """Apply the ONNX operator `op_type` to `inputs`, and return its first output."""
    node = Node(op_type, ("input",) * len(inputs), ("output",), attributes, op_type, version=BUILDER_OPSET)
    operator = find_operator(node)
    results = operator and operator.apply(node, inputs, {})
    if not isinstance(results, Sequence):
        raise_unsupported(f"{op_type!r}, which is not a native operator,")
    return results[0]


def _wrap_scalar_op(name: str) -> Callable[..., Value]:
    return functools.partial(F.apply_elementwise, name)


def _wrap_onnx_op(op_type: str) -> Callable[..., Value]:
    return lambda *values: apply_onnx(op_type, values, {})


def _wrap_logical_op(name: str) -> Callable[..., Value]:
    return lambda *values: F.apply_elementwise(name, *(value.astype(BOOL) for value in values))


def _wrap_rounding_op(name: str) -> Callable[[Value], Value]:
    return lambda x: F.apply_elementwise(name, x) if is_float(x.dtype) else x


def _remainder(a: Value, b: Value) -> Value:
    remainder = F.apply_elementwise("rem", a, b)
    return F.where(F.apply_elementwise("ne", remainder, 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)


def _floor_divide(a: Value, b: Value) -> Value:
    remainder = F.apply_elementwise("rem", a, b)
    quotient = _wrap_rounding_op("round")((a - remainder) / b)
    floored = F.where(F.apply_elementwise("ne", remainder, 0) & ((remainder < 0) ^ (b < 0)), quotient - 1, quotient)
    return F.where(F.equal(b, 0), a / b, floored)


def _is_infinite(x: Value) -> Value:
    return F.equal(abs(x), math.inf) if is_float(x.dtype) else F.full(x.shape, False)


def _log_add_exp(a: Value, b: Value) -> Value:
    # Equal operands are a special case, since the difference of two infinities is NaN.
    difference = F.where(F.equal(a, b), 0, abs(a - b))
    return F.maximum(a, b) + F.apply_elementwise("log1p", F.exp(-difference))


# fmt: off
UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: _wrap_scalar_op(name) for name in SCALAR_OPS},
    **{f"arc{name}": _wrap_scalar_op(f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"bitwise_{name}": _wrap_scalar_op(name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _wrap_logical_op(name) for name in ("and", "or", "xor", "not")},
    "subtract": _wrap_scalar_op("sub"), "multiply": _wrap_scalar_op("mul"),
    "divide": _wrap_scalar_op("div"), "fmod": _wrap_scalar_op("rem"),
    "negative": _wrap_scalar_op("neg"), "absolute": abs, "fabs": abs,
    "power": _wrap_onnx_op("Pow"), "invert": _wrap_scalar_op("not"),
    "maximum": F.maximum, "minimum": F.minimum,
    "left_shift": _wrap_scalar_op("shl"), "right_shift": _wrap_scalar_op("shr"),
    "equal": F.equal, "not_equal": _wrap_scalar_op("ne"),
    "less": _wrap_scalar_op("lt"), "less_equal": _wrap_scalar_op("le"),
    "greater": lambda a, b: b < a, "greater_equal": lambda a, b: b <= a,
    "floor": _wrap_rounding_op("floor"), "ceil": _wrap_rounding_op("ceil"), "rint": _wrap_rounding_op("round"),
    "remainder": _remainder, "floor_divide": _floor_divide, "logaddexp": _log_add_exp, "matmul": F.matmul,
    "positive": lambda x: x, "square": lambda x: x * x, "reciprocal": lambda x: 1 / x, "sign": _wrap_onnx_op("Sign"),
    "exp2": lambda x: 2**x, "log2": lambda x: F.log(x) / math.log(2), "log10": lambda x: F.log(x) / math.log(10),
    "isnan": lambda x: ~F.equal(x, x), "isinf": _is_infinite, "isfinite": lambda x: F.equal(x, x) & ~_is_infinite(x),
    "expit": F.sigmoid,
}
"""Keyed by name, so SciPy's `erf` and `expit` match too. The operands already have the dtypes of NumPy's loop."""
# fmt: on

BOOL_UFUNCS: dict[str, Callable[..., Value]] = {
    "add": _wrap_scalar_op("or"),
    "multiply": _wrap_scalar_op("and"),
    "maximum": _wrap_scalar_op("or"),
    "minimum": _wrap_scalar_op("and"),
}
BOOL_UFUNCS["matmul"] = lambda a, b: a.astype(INT64) @ b.astype(INT64)
