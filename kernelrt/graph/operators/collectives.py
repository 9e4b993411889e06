"""Collective operators. Every rank of a job runs the same collectives, in the order of the graph's nodes."""

from typing import Any

import numpy as np

from kernelrt.distributed import world_size
from kernelrt.dtypes import BOOL, OBJECT
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions, get_current_scope
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import KERNELRT_DOMAIN
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.primitives import collectives as C
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import prod

REDUCTIONS = "sum", "prod", "max", "min"


def _apply_collective(collective_type: type[C.Collective], x: Value, rows: Value, **parameters: Any) -> Value:
    """Apply `collective_type` to `rows`, which is the node's input `x` reshaped as a matrix."""
    if x.dtype == OBJECT:
        raise ShapeError("requires a numeric tensor, got strings")
    scope, is_empty = get_current_scope(), rows.shape[1] == 0
    # An empty result would get no task, and the other ranks would wait for this one.
    if is_empty:
        rows = P.create_constant(np.zeros((get_assumptions().specialise(rows.shape[0]), 1), rows.dtype))
    dependencies = [] if scope.last_effect is None else [scope.last_effect]
    result = collective_type(world_size(), scope.effect_count, x.dtype, x.shape, **parameters)(rows, *dependencies)
    scope.last_effect, scope.effect_count = result, scope.effect_count + 1
    return result[:, :0] if is_empty else result


def _reduce_across_ranks(
    collective_type: type[C.Collective], x: Value, rows: Value, reduction: str, axis: int | None = None
) -> Value:
    if reduction not in REDUCTIONS:
        raise ShapeError(f"has reduction={reduction!r}, which is none of {', '.join(REDUCTIONS)}")
    if x.dtype in (BOOL, OBJECT) or x.dtype.kind == "c":
        raise ShapeError(f"reduces only integers and real numbers, got {x.dtype}")
    rows = widen_tensor(rows)
    if reduction in ("sum", "prod") or rows.dtype.kind != "f":
        return _apply_collective(collective_type, x, rows, reduction=reduction, axis=axis).astype(x.dtype)
    # MPI's min and max may drop a NaN, so a NaN flag is reduced with each element. Its sign makes it propagate.
    nan_flags = (~F.equal(rows, rows)).astype(rows.dtype) * (1 if reduction == "max" else -1)
    flagged = F.concat([rows, nan_flags], 1)
    reduced = _apply_collective(collective_type, x, flagged, reduction=reduction, axis=axis).reshape(2, rows.shape[1])
    return F.where(F.equal(reduced[1], 0), reduced[0], np.nan).astype(x.dtype)


@onnx_op(domain=KERNELRT_DOMAIN, has_effect=True)
def AllReduce(x: Value, *, reduction: str = "sum") -> Value:
    return _reduce_across_ranks(C.AllReduce, x, x.reshape(1, x.size), reduction).reshape(*x.shape)


@onnx_op(domain=KERNELRT_DOMAIN, has_effect=True)
def ReduceScatter(x: Value, *, reduction: str = "sum", axis: int = 0) -> Value:
    """Reduce `x` across ranks, split the result equally along `axis`, and return part i on rank i."""
    axis, rank_count = x.normalise_axis(axis), world_size()
    shard_size = x.shape[axis] // rank_count
    if not get_assumptions().decide(shard_size * rank_count, "==", x.shape[axis], default=True):
        raise ShapeError(f"needs a size on axis {axis} that divides among {rank_count} ranks", x.shape[axis])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, shard_size, *after)
    rows = F.move_axis(x.reshape(*before, rank_count, shard_size, *after), axis, 0).reshape(rank_count, prod(shape))
    return _reduce_across_ranks(C.ReduceScatter, x, rows, reduction, axis).reshape(*shape)


@onnx_op(domain=KERNELRT_DOMAIN, has_effect=True)
def AllGather(x: Value, *, axis: int = 0) -> Value:
    """Concatenate every rank's `x` along `axis`. Scalars are gathered into a vector."""
    shape, rank_count = x.shape or (1,), world_size()
    axis = x.reshape(*shape).normalise_axis(axis)
    stacked = _apply_collective(C.AllGather, x, x.reshape(1, x.size), axis=axis).reshape(rank_count, *shape)
    return F.move_axis(stacked, 0, axis).reshape(*shape[:axis], rank_count * shape[axis], *shape[axis + 1 :])


@onnx_op(domain=KERNELRT_DOMAIN, has_effect=True)
def Broadcast(x: Value, *, root: int = 0) -> Value:
    """Return the `x` of rank `root`. On the other ranks, `x` supplies only the shape and dtype."""
    if root not in range(world_size()):
        raise ShapeError(f"has root={root}, but the job's ranks are 0 to {world_size() - 1}")
    return _apply_collective(C.Broadcast, x, x.reshape(1, x.size), axis=None, root=root).reshape(*x.shape)


@onnx_op("AllReduce", domain="com.microsoft", has_effect=True)
def all_reduce_tensors(*tensors: Value) -> list[Value]:
    return [AllReduce(x) for x in tensors]


@onnx_op("AllGather", domain="com.microsoft", has_effect=True)
def gather_from_group(x: Value, *, axis: int = 1, group_size: int = 1) -> Value:
    if group_size != world_size():
        raise ShapeError(f"has group_size={group_size}, but the job has {world_size()} ranks")
    return AllGather(x, axis=axis)
