"""Algebraic simplification. Results change only by rounding: NaN, infinities and signed zeros are preserved."""

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, is_float
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes.engine import Pass, rule

MAX_CHAIN_LENGTH = 6
"""How many values a rule searches back through, so that a long chain takes linear time."""


@rule(P.Remap)
def merge_remaps(value: Value) -> Value | None:
    (x,) = value.inputs
    match value.op:
        case P.Reshape(shape):
            return F.reshape(x, shape)
        case P.Transpose(order):
            return F.transpose(x, order)
        case P.Broadcast(shape):
            return F.broadcast_to(x, shape)
        case P.Slice(axis, start, step, extent):
            return F.narrow(x, axis, start, extent, step)
    return None


@rule(P.Reshape, P.Transpose)
def shorten_remap_chain(value: Value) -> Value | None:
    """Replace a chain of reshapes and transposes that only permutes the axes of its source with one transpose."""
    chain = [value]
    while isinstance(chain[-1].op, P.Reshape | P.Transpose) and len(chain) <= MAX_CHAIN_LENGTH:
        chain.append(chain[-1].inputs[0])
    view = P.get_view(value) if len(chain) > 2 else None
    for source in reversed(chain[2:]):
        source_view = P.get_view(source)
        if view and source_view and source.ndim == value.ndim:
            unused = dict(enumerate(source_view.axes))
            order = [next((i for i in unused if unused[i] == axis and unused.pop(i) == axis), -1) for axis in view.axes]
            # A guard can make two sizes equal without making them the same expression.
            if not unused and tuple(source.shape[axis] for axis in order) == value.shape:
                return F.transpose(source, order)
    return None


@rule(P.Concat)
def drop_empty_parts(value: Value) -> Value:
    assert isinstance(value.op, P.Concat)
    return F.concat(value.inputs, value.op.axis, value.op.extent)


@rule(P.Elementwise)
def drop_identity(value: Value) -> Value | None:
    match value:
        case Value(P.Elementwise("mul"), (a, b)) if P.get_uniform_scalar(a) == 1:
            return b
        case Value(P.Elementwise("mul" | "div"), (a, b)) if P.get_uniform_scalar(b) == 1:
            return a
        case Value(P.Elementwise("add"), (a, b)) if not is_float(a.dtype) and 0 in (
            P.get_uniform_scalar(a),
            P.get_uniform_scalar(b),
        ):
            return b if P.get_uniform_scalar(a) == 0 else a  # For floats, adding zero would clear the sign of -0.0.
    return None


@rule(P.Elementwise)
def divide_by_reciprocal(value: Value) -> Value | None:
    """Replace division by a power of two with multiplication by its reciprocal, which is exact."""
    match value:
        case Value(P.Elementwise("div"), (a, b)) if a.dtype in (FLOAT32, FLOAT64):
            divisor = P.get_uniform_scalar(b)
            if divisor is not None and np.frexp(divisor)[0] in (0.5, -0.5) and 2**-100 < abs(divisor) < 2**100:
                return a * (1 / divisor)
    return None


@rule(P.Elementwise)
def scale_before_saturating(value: Value) -> Value | None:
    """Replace division by a constant with multiplication by its reciprocal, in the argument of erf or tanh.

    Neither function magnifies a relative error, so the reciprocal need not be exact. Gelu has this form.
    """
    match value:
        case Value(P.Elementwise("erf" | "tanh"), (Value(P.Elementwise("div"), (x, divisor)),)):
            if (scalar := P.get_uniform_scalar(divisor)) is not None and 2**-100 < abs(float(scalar)) < 2**100:
                return value.op(x * (1 / scalar))
    return None


@rule(P.Elementwise, P.Cast)
def compute_before_broadcast(value: Value) -> Value | None:
    """Move an operation before the broadcast of its operands, so that it runs at the smaller size."""
    sources = [x.inputs[0] if isinstance(x.op, P.Broadcast) else x for x in value.inputs]
    shape = F.broadcast_shapes(*(source.shape for source in sources))
    if shape == value.shape:
        return None
    return F.broadcast_to(value.op(*(F.broadcast_to(source, shape) for source in sources)), value.shape)


SIMPLIFY = Pass(
    "simplifying",
    [
        merge_remaps,
        shorten_remap_chain,
        drop_empty_parts,
        drop_identity,
        divide_by_reciprocal,
        scale_before_saturating,
        compute_before_broadcast,
    ],
)


def _match_column_vector(value: Value) -> Value | None:
    """Return `value` as a vector if it is a constant that varies only along the last axis, and otherwise None."""
    source = P.get_base(value)
    view = P.get_view(value) if source.is_constant and value.ndim else None
    if view is None or any(view.get_stride(axis) != 0 for axis in range(value.ndim - 1)):
        return None
    return source.reshape(source.size) if view.offset == 0 and view.axes[-1] == ((source.size, 1),) else None


def _match_shifted_convolution(x: Value) -> tuple[Value, Value] | None:
    """Match `x` as a convolution with constant weights plus per-channel constants.

    Return the convolution and the sum of the constants, or None.
    """
    terms = []
    while (
        x.op in (P.Elementwise("add"), P.Elementwise("sub")) and (term := _match_column_vector(x.inputs[1])) is not None
    ):
        terms.append(term if x.op == P.Elementwise("add") else -term)
        x = x.inputs[0]
        if len(terms) > MAX_CHAIN_LENGTH:
            return None
    if isinstance(x.op, P.Conv) and x.inputs[1].is_constant and x.dtype in (FLOAT32, FLOAT64):
        return x, sum(terms[1:], terms[0]) if terms else F.to_tensor(-0.0, x.dtype)
    return None


@rule(P.Elementwise)
def fold_into_convolution(value: Value) -> Value | None:
    """Rewrite a batch norm, `(conv(x, w) + b - m) * s + t`, as `conv(x, w * s) + ((b - m) * s + t)`."""
    match value:
        case Value(P.Elementwise("add" | "sub"), (Value(P.Elementwise()), _)):
            if found := _match_shifted_convolution(value):
                return found[0] + found[1]
        case Value(P.Elementwise("mul"), (x, factor)):
            if (scale := _match_column_vector(factor)) is not None and (found := _match_shifted_convolution(x)):
                (conv, shift), gains = found, scale.numpy()
                if np.isfinite(gains).all() and gains.all():
                    return conv.op(conv.inputs[0], conv.inputs[1] * scale) + shift * scale
    return None


FOLD_INTO_WEIGHTS = Pass("folding batch norms", [fold_into_convolution])
