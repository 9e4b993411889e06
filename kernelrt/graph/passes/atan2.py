"""Recognises atan2, which ONNX lacks and PyTorch's exporters write with Div, Atan and Where.

Their formula gives NaN at the origin, and -π for (y=+0, x<0). The replacement gives what `torch.atan2` does.
"""

import math

import numpy as np

from kernelrt.dtypes import FLOAT16, FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes.engine import Pass, rule


def _has_same_shape(a: Value, b: Value) -> bool:
    return a.ndim == b.ndim and all(
        get_assumptions().resolve(m - n) == 0 for m, n in zip(a.shape, b.shape, strict=True)
    )


def _skip_device_rounding(value: Value) -> Value:
    """Return the tensor that a simulated device rounded to float16, with a check or with saturation, or `value`."""
    half = value.inputs[0] if isinstance(value.op, P.Cast) and value.dtype == FLOAT32 else value
    if not isinstance(half.op, P.Cast) or half.dtype != FLOAT16:
        return value
    match half.inputs[0]:
        case Value(P.Require(), (_, source)):
            pass
        case Value(
            P.Elementwise("where"),
            (_, Value(P.Elementwise("min"), (Value(P.Elementwise("max"), (source, _)), bound)), _),
        ) if P.get_uniform_scalar(bound) == np.finfo(FLOAT16).max:
            pass
        case _:
            return value
    return source.inputs[0] if isinstance(source.op, P.Cast) and value.dtype == FLOAT16 else source


def _unwrap(value: Value) -> Value:
    """Skip broadcasts, device rounding, and reshapes that only rename equal symbolic sizes."""
    while True:
        if isinstance(value.op, P.Broadcast) or (
            isinstance(value.op, P.Reshape) and _has_same_shape(value, value.inputs[0])
        ):
            value = value.inputs[0]
        elif (source := _skip_device_rounding(value)) is not value:
            value = source
        else:
            return value


def _is_same_tensor(a: Value, b: Value) -> bool:
    a, b = _unwrap(a), _unwrap(b)
    return a is b or (
        isinstance(a.op, P.Reshape) and isinstance(b.op, P.Reshape) and a.inputs == b.inputs and _has_same_shape(a, b)
    )


def _match_operands(value: Value, name: str) -> tuple[Value, ...]:
    """Return the operands of the elementwise operation `name`, or () if `value` is another operation."""
    value = _unwrap(value)
    return value.inputs if value.op == P.Elementwise(name) else ()


def _is_sign_test(condition: Value, x: Value, sign: int) -> bool:
    """Return whether `condition` is `x > 0` for a `sign` of 1, or `x < 0` for -1."""
    condition = _unwrap(condition)
    if condition.is_constant and (source := _unwrap(x)).is_constant:
        return bool((condition.numpy() == (source.numpy() * sign > 0)).all())
    operands = _match_operands(condition, "lt")[::sign]
    return bool(operands) and P.get_uniform_scalar(operands[0]) == 0 and _is_same_tensor(operands[1], x)


def _is_shifted_by_pi(value: Value, name: str, angle: Value) -> bool:
    """Return whether `value` is `angle + π` for a `name` of "add", or `angle - π` for "sub".

    A float32 π is accepted for any dtype, since one exporter always writes that.
    """
    operands = _match_operands(value, name)
    if (
        not operands
        or _unwrap(operands[0]) is not _unwrap(angle)
        or (shift := P.get_uniform_scalar(operands[1])) is None
    ):
        return False
    dtype = FLOAT16 if _skip_device_rounding(value) is not value else value.dtype
    return float(shift) in (float(dtype.type(math.pi)), float(np.float32(math.pi)))


@rule(P.Elementwise, may_repeat_work=True)
def recognise_atan2(value: Value) -> Value | None:
    """Match `where(x < 0, where(y > 0, angle + π, angle - π), angle)`, where `angle` is `atan(y / x)`."""
    if value.op != P.Elementwise("where"):
        return None
    is_left, left_angle, angle = value.inputs
    slope, branches = _match_operands(angle, "atan"), _match_operands(left_angle, "where")
    if not slope or not branches or not (point := _match_operands(slope[0], "div")):
        return None
    (y, x), (is_upper, upper_angle, lower_angle) = point, branches
    if not (_is_shifted_by_pi(upper_angle, "add", angle) and _is_shifted_by_pi(lower_angle, "sub", angle)):
        return None
    if not (_is_sign_test(is_left, x, -1) and _is_sign_test(is_upper, y, 1)):
        return None
    return F.broadcast_to(F.apply_elementwise("atan2", y, x), value.shape)


RECOGNISE_ATAN2 = Pass("recognising atan2", [recognise_atan2])
