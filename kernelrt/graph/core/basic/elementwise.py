"""Scalar operations applied to tensors of one shape."""

import math
import operator
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from kernelrt.dtypes import (
    BOOL,
    FLOAT64,
    INT32,
    INT64,
    OBJECT,
    get_compute_dtype,
    is_float,
    is_integer,
    is_low_precision,
)
from kernelrt.errors import DeviceError
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.remap import get_base
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Expr, Size, greater_equal

type GradientRule = Callable[..., Sequence[Value | None]]
"""A function from the result's gradient, the result and the operands to the operands' gradients."""


@attrs.frozen
class ScalarOp:
    numpy: Callable[..., np.ndarray]
    on_sizes: Callable[..., Size] | None = None
    """The same operation on symbolic integers. A boolean is represented as 0 or 1."""
    accepts: Callable[[np.dtype], bool] = lambda _: True
    compares: bool = False
    gradient_rule: GradientRule = lambda *_: ()


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a / b`. Integer division rounds toward zero, and gives 0 for a divisor of 0."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Size, b: Size) -> Size:
    """Return `a / b`, rounded toward zero.

    The signs are guarded, so that a length which an exporter computes equals the one that a convolution gives.
    """
    a_sign, b_sign = (1 if get_assumptions().decide(size, ">=", 0, default=True) else -1 for size in (a, b))
    return sizes.floordiv(a * a_sign, b * b_sign) * a_sign * b_sign


def _compare_sizes_equal(a: Size, b: Size) -> Size:
    return greater_equal(a, b) * greater_equal(b, a)


def _compute_power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a ** b`. Integer results wrap, and those with a negative exponent round toward zero."""
    if is_float(a.dtype):
        return np.power(a, b)
    is_fraction, exponent = (b < 0) & (np.abs(a) != 1), np.where(b < 0, b & 1, b)
    powers = np.power(a, exponent)
    return np.where(is_fraction, 0, powers)


def _compute_erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[float])(x.astype(float))


def _is_bool_or_integer(dtype: np.dtype) -> bool:
    return dtype == BOOL or is_integer(dtype)


def _apply_chain_rule(upstream: Value, derivative: Value) -> Value:
    """Return `upstream * derivative`, but zero wherever `upstream` is zero.

    An infinite derivative, as on the unselected branch of a Where, would otherwise give NaN.
    """
    return F.where(F.equal(upstream, 0), 0, upstream * derivative)


def _create_differentiable_op(
    numpy: Callable[..., np.ndarray], derivative: Callable[[Value, Value], Value]
) -> ScalarOp:
    """Create a unary float operation. `derivative` takes the argument and the result."""
    return ScalarOp(numpy, accepts=is_float, gradient_rule=lambda g, y, x: [_apply_chain_rule(g, derivative(x, y))])


def _compute_min_max_gradients(g: Value, y: Value, a: Value, b: Value) -> list[Value | None]:
    """Route the gradient `g` to the operand that equals the result `y`.

    A tie with a constant gives zero, as for ReLU at zero, which needs only `y`. Two tied variables get half each.
    """
    if get_base(b).is_constant:
        return [F.where(F.equal(y, b), 0, g), None]
    if get_base(a).is_constant:
        return [None, F.where(F.equal(y, a), 0, g)]
    return [F.where(F.equal(a, b), 0.5 * g, F.where(F.equal(y, x), g, 0)) for x in (a, b)]


def _compute_power_gradients(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [
        _apply_chain_rule(g, F.where(F.equal(b, 0), 0, b * a ** (b - 1))),
        _apply_chain_rule(g, F.where(F.equal(a, 0), 0, y * F.log(a))),
    ]


def _compute_atan2_gradients(upstream: Value, angle: Value, y: Value, x: Value) -> list[Value]:
    squared_radius = x * x + y * y
    return [_apply_chain_rule(upstream, x / squared_radius), _apply_chain_rule(upstream, -y / squared_radius)]


SCALAR_OPS = {
    "copy": ScalarOp(np.ascontiguousarray, lambda a: a, gradient_rule=lambda g, *_: [g]),
    "store": ScalarOp(np.ascontiguousarray, lambda a: a, gradient_rule=lambda g, *_: [g]),
    "where": ScalarOp(
        np.where,
        lambda condition, a, b: b + condition * (a - b),
        gradient_rule=lambda g, y, condition, a, b: [None, F.where(condition, g, 0), F.where(condition, 0, g)],
    ),
    "require": ScalarOp(lambda _, x: x, gradient_rule=lambda g, *_: [None, g]),
    "add": ScalarOp(np.add, operator.add, gradient_rule=lambda g, *_: [g, g]),
    "sub": ScalarOp(np.subtract, operator.sub, gradient_rule=lambda g, *_: [g, -g]),
    "mul": ScalarOp(np.multiply, operator.mul, gradient_rule=lambda g, y, a, b: [g * b, g * a]),
    "div": ScalarOp(
        _divide,
        _divide_sizes,
        gradient_rule=lambda g, y, a, b: [_apply_chain_rule(g, 1 / b), _apply_chain_rule(g, -y / b)],
    ),
    "rem": ScalarOp(
        np.fmod,
        lambda a, b: a - _divide_sizes(a, b) * b,
        gradient_rule=lambda g, y, a, b: [g, g * F.apply_elementwise("round", (y - a) / b)],
    ),
    "neg": ScalarOp(np.negative, operator.neg, gradient_rule=lambda g, *_: [-g]),
    "abs": ScalarOp(
        np.abs, lambda a: sizes.maximum(a, -a), gradient_rule=lambda g, y, x: [F.where(x > 0, g, F.where(x < 0, -g, 0))]
    ),
    "max": ScalarOp(np.maximum, sizes.maximum, gradient_rule=_compute_min_max_gradients),
    "min": ScalarOp(np.minimum, sizes.minimum, gradient_rule=_compute_min_max_gradients),
    "eq": ScalarOp(np.equal, _compare_sizes_equal, compares=True),
    "ne": ScalarOp(np.not_equal, lambda a, b: 1 - _compare_sizes_equal(a, b), compares=True),
    "lt": ScalarOp(np.less, lambda a, b: greater_equal(b, a + 1), compares=True),
    "le": ScalarOp(np.less_equal, lambda a, b: greater_equal(b, a), compares=True),
    "and": ScalarOp(np.bitwise_and, sizes.minimum, _is_bool_or_integer),
    "or": ScalarOp(np.bitwise_or, sizes.maximum, _is_bool_or_integer),
    "xor": ScalarOp(np.bitwise_xor, lambda a, b: a + b - 2 * a * b, _is_bool_or_integer),
    "not": ScalarOp(np.invert, lambda a: 1 - a, _is_bool_or_integer),
    "shl": ScalarOp(np.left_shift, accepts=is_integer),
    "shr": ScalarOp(np.right_shift, accepts=is_integer),
    "pow": ScalarOp(
        _compute_power,
        accepts=lambda dtype: is_float(dtype) or is_integer(dtype),
        gradient_rule=_compute_power_gradients,
    ),
    "sqrt": _create_differentiable_op(
        np.sqrt, lambda x, y: F.where(F.equal(y, 0), 0, 0.5 / y)
    ),  # A zero vector's norm needs 0.
    "floor": ScalarOp(np.floor, accepts=is_float),
    "ceil": ScalarOp(np.ceil, accepts=is_float),
    "round": ScalarOp(np.rint, accepts=is_float),
    "exp": _create_differentiable_op(np.exp, lambda x, y: y),
    "log": _create_differentiable_op(np.log, lambda x, y: 1 / x),
    "tanh": _create_differentiable_op(np.tanh, lambda x, y: 1 - y * y),
    "erf": _create_differentiable_op(_compute_erf, lambda x, y: 2 / math.sqrt(math.pi) * F.exp(-(x * x))),
    "expm1": _create_differentiable_op(np.expm1, lambda x, y: y + 1),
    "log1p": _create_differentiable_op(np.log1p, lambda x, y: 1 / (1 + x)),
    "sin": _create_differentiable_op(np.sin, lambda x, y: F.apply_elementwise("cos", x)),
    "cos": _create_differentiable_op(np.cos, lambda x, y: -F.apply_elementwise("sin", x)),
    "tan": _create_differentiable_op(np.tan, lambda x, y: 1 + y * y),
    "asin": _create_differentiable_op(np.arcsin, lambda x, y: 1 / F.sqrt(1 - x * x)),
    "acos": _create_differentiable_op(np.arccos, lambda x, y: -1 / F.sqrt(1 - x * x)),
    "atan": _create_differentiable_op(np.arctan, lambda x, y: 1 / (1 + x * x)),
    "atan2": ScalarOp(np.arctan2, accepts=is_float, gradient_rule=_compute_atan2_gradients),
    "sinh": _create_differentiable_op(np.sinh, lambda x, y: F.apply_elementwise("cosh", x)),
    "cosh": _create_differentiable_op(np.cosh, lambda x, y: F.apply_elementwise("sinh", x)),
    "asinh": _create_differentiable_op(np.arcsinh, lambda x, y: 1 / F.sqrt(x * x + 1)),
    "acosh": _create_differentiable_op(np.arccosh, lambda x, y: 1 / F.sqrt(x * x - 1)),
    "atanh": _create_differentiable_op(np.arctanh, lambda x, y: 1 / (1 - x * x)),
}


@attrs.frozen
class Elementwise(Primitive):
    """Applies `SCALAR_OPS[name]`. The operands have one shape and, except for a leading condition, one dtype."""

    name: str

    def infer(self, *inputs: Value) -> Type:
        scalar_op, last = SCALAR_OPS[self.name], inputs[-1]
        expected = [BOOL if self.name in ("where", "require") else last.dtype, *[last.dtype] * (len(inputs) - 1)]
        if [operand.dtype for operand in inputs] != expected or not scalar_op.accepts(last.dtype):
            raise ShapeError(f"cannot apply {self.name} to {' and '.join(str(operand.dtype) for operand in inputs)}")
        return BOOL if scalar_op.compares else last.dtype, last.shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return SCALAR_OPS[self.name].numpy(*arrays).reshape(arrays[0].shape)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        return SCALAR_OPS[self.name].gradient_rule(upstream, result, *inputs)

    def get_size_function(self, dtype: np.dtype) -> Callable[..., Size] | None:
        """Return this operation on symbolic sizes, or None if sizes cannot model it for `dtype`.

        Sizes are exact and unbounded, unlike floats and small integer types, and have no bitwise operations.
        """
        scalar_op = SCALAR_OPS[self.name]
        is_exact = dtype == BOOL if scalar_op.accepts is _is_bool_or_integer else dtype in (BOOL, INT32, INT64)
        return scalar_op.on_sizes if is_exact else None

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        function = self.get_size_function(inputs[-1].dtype)
        if function is None:
            return None
        operands = [array if array.dtype == OBJECT else array.astype(INT64).astype(OBJECT) for array in arrays]
        return np.frompyfunc(function, len(operands), 1)(*operands)


@attrs.frozen
class Require(Elementwise):
    """Takes (condition, x) and gives x. The run fails with a DeviceError if any element of the condition is false."""

    error_message: str = attrs.field(repr=False)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        if not arrays[0].all():
            raise DeviceError(self.error_message)
        return arrays[1]


@attrs.frozen
class ClearPadding(Elementwise):
    """A `where` that changes only the padding of a layout, so it represents the same tensor as its second input."""

    name: str = "where"


COPY = Elementwise("copy")
"""Requests that its operand be stored contiguously. Rules do not remove or move it."""

STORE = Elementwise("store")
"""A COPY that fusion may not skip either, so its readers always load from memory."""


@attrs.frozen
class Cast(Primitive):
    """Converts each element, or with `bitwise` reads its bits as another type of the same width."""

    dtype: np.dtype = attrs.field(repr=False)
    bitwise: bool = False
    provisional: bool = attrs.field(default=False, repr=False)
    """Whether the cast exists only to do low-precision arithmetic in float32. A round trip of these may be skipped."""

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, inputs[0].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        if self.bitwise:
            return x.view(self.dtype)
        if is_low_precision(self.dtype):
            x = x.astype(get_compute_dtype(x.dtype), copy=False)
            if is_float(self.dtype) and is_integer(x.dtype):
                x = x.astype(FLOAT64)  # Otherwise the conversion would first round to float32.
        return x.astype(self.dtype)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        return None if self.bitwise else [Cast(inputs[0].dtype, provisional=self.provisional)(upstream)]

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        if self.bitwise or not (self.dtype == BOOL or (self.dtype.kind in "if" and self.dtype.itemsize >= 4)):
            return None
        return np.frompyfunc(_to_truth_value, 1, 1)(arrays[0]) if self.dtype == BOOL else arrays[0]


def _to_truth_value(size: int | Expr) -> Size:
    return 1 - _compare_sizes_equal(size, 0)
