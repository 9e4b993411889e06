"""Transpose sinking.

A transpose costs nothing by itself, as it folds into addressing; what matters is the order in which values are stored.
Moving transposes toward the outputs stores every value in its producer's layout, and lets the transpose after a
convolution cancel the one before the next.
"""

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Primitive, Value
from kernelrt.graph.passes.engine import Pass, rule


def _undo_transpose(x: Value, transpose: P.Transpose) -> Value:
    order = transpose.get_inverse().order
    if not isinstance(x.op, P.Broadcast):
        return F.transpose(x, order)
    source = F.expand_to_rank(x.inputs[0], x.ndim)
    return F.broadcast_to(F.transpose(source, order), [x.shape[axis] for axis in order])


def _permute_op_axes(op: Primitive, order: tuple[int, ...]) -> Primitive:
    match op:
        case P.Reduce(_, axes):
            return attrs.evolve(op, axes=tuple(sorted(order[axis] for axis in axes)))
        case P.Gather(axes):
            return P.Gather(tuple(order[axis] for axis in axes))
        case P.Concat(axis) | P.Slice(axis):
            return attrs.evolve(op, axis=order[axis])
    return op


@rule(P.Elementwise, P.Cast, P.Reduce, P.Concat, P.Slice, P.Gather, P.Alias)
def sink_transpose(value: Value) -> Value | None:
    data_inputs = value.inputs[:1] if isinstance(value.op, P.Gather) else value.inputs
    transpose = next((x.op for x in data_inputs if isinstance(x.op, P.Transpose) and not x.is_constant), None)
    if transpose is None or value.op in (P.COPY, P.STORE):
        return None
    if isinstance(value.op, P.Concat) and any(isinstance(x.op, P.Input) for x in value.inputs):
        return None  # A key/value cache that is fed and then extended keeps its axis order.
    inner = _permute_op_axes(value.op, transpose.order)(*(_undo_transpose(x, transpose) for x in value.inputs))
    return F.transpose(inner, transpose.order)


@rule(P.Reshape)
def sink_transpose_through_reshape(value: Value) -> Value | None:
    """Keep an image channels-last through a reshape that flattens its pixels into a sequence, or the reverse."""
    (x,) = value.inputs
    if min(x.ndim, value.ndim) < 3 or x.op != P.Transpose((0, x.ndim - 1, *range(1, x.ndim - 1))):
        return None
    batch, channels, *spatial_shape = value.shape
    if (batch, channels) != x.shape[:2]:
        return None
    return F.move_axis(x.inputs[0].reshape(batch, *spatial_shape, channels), -1, 1)


@rule(P.Transpose)
def cancel_transposes(value: Value) -> Value:
    assert isinstance(value.op, P.Transpose)
    return F.transpose(value.inputs[0], value.op.order)


SINK_TRANSPOSES = Pass("sinking transposes", [sink_transpose, sink_transpose_through_reshape, cancel_transposes])
