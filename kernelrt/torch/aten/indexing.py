"""Translations of the operators that read or write elements by index."""

import functools
import operator
from collections.abc import Sequence

import torch

from kernelrt.dtypes import INT64
from kernelrt.graph.model.kernel_graph import Tensor
from kernelrt.torch.aten.registry import (
    AtenCall,
    Operand,
    Size,
    TracedTensor,
    invert_permutation,
    register_translation,
    reject_if,
)
from kernelrt.torch.aten.shapes import slice_

SCATTER_REDUCTIONS = {None: "none", "add": "add", "sum": "add", "multiply": "mul", "prod": "mul"}
SCATTER_REDUCTIONS |= {"amax": "max", "amin": "min"}


@register_translation()
def embedding(call: AtenCall, table: Tensor, index: Tensor, *gradient_options: object) -> Tensor:
    return call.op("Gather", table, call.reject_negative_index(index))


def _promote_scalar(x: TracedTensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


@register_translation()
def index_select(call: AtenCall, x: TracedTensor, axis: int, index: TracedTensor) -> Tensor:
    gathered = call.op("Gather", _promote_scalar(x), call.reject_negative_index(_promote_scalar(index)), axis=axis)
    return gathered if x.ndim else gathered.reshape()


@register_translation()
def gather(call: AtenCall, x: TracedTensor, axis: int, index: TracedTensor, sparse_grad: bool) -> Tensor:
    table = _promote_scalar(x)
    if call.batch_size is not None and index.ndim > 1 and axis % index.ndim:
        table = slice_(
            call, table, 0, 0, index.get_symbolic_size(0)
        )  # Without this slice, lowering would assume that the table's batch size equals the index's size of 1.
    gathered = call.op("GatherElements", table, call.reject_negative_index(_promote_scalar(index)), axis=axis)
    return gathered if index.ndim else gathered.reshape()


@register_translation()
def scatter(
    call: AtenCall, x: TracedTensor, axis: int, index: TracedTensor, source: Operand, reduce: str | None = None
) -> Tensor:
    reject_if(
        not x.ndim or index.ndim != x.ndim or reduce not in SCATTER_REDUCTIONS,
        f"scatter with reduce={reduce!r}, an input of rank {x.ndim} and an index of rank {index.ndim}",
    )
    if isinstance(source, TracedTensor) and source.ndim:
        updates = call.op("Slice", source, call.to_int_vector([0] * x.ndim), call.to_int_vector(index.shape))
    else:
        updates = call.expand(call.cast(source), index.shape)
    x_wide, updates = call.widen(x), call.widen(updates)
    reduction = SCATTER_REDUCTIONS[reduce]
    return call.op(
        "ScatterElements", x_wide, call.reject_negative_index(index), updates, axis=axis, reduction=reduction
    )


register_translation("scatter_add")(functools.partial(scatter, reduce="add"))


@register_translation()
def scatter_reduce(
    call: AtenCall,
    x: TracedTensor,
    axis: int,
    index: TracedTensor,
    source: TracedTensor,
    reduce: str,
    include_self: bool,
) -> Tensor:
    if not include_self:
        # For amax and amin, any of the scattered values is a valid initial value.
        initial: Operand = {"sum": 0, "prod": 1}.get(reduce, source)
        x = TracedTensor(x.graph, call.cast(scatter(call, x, axis, index, initial)).name, x.dtype, x.example)
    return scatter(call, x, axis, index, source, reduce)


def _compute_coordinates(
    call: AtenCall, x: TracedTensor, indices: Sequence[TracedTensor | None]
) -> tuple[Tensor, list[int], int, int]:
    """Convert the NumPy-style advanced `indices` into `x` to coordinates.

    Return the coordinates (stacked along a last axis), the axes of `x` that they index, the rank that `indices`
    broadcast to, and the position of those broadcast axes in the result.
    """
    parts, axes, rank, axis = list[Tensor](), list[int](), 0, 0
    for index in indices:
        if index is None:
            axis += 1
        elif index.example.dtype in (torch.bool, torch.uint8):
            reject_if(not index.ndim, "a scalar mask")
            nonzero_indices = call.op("NonZero", index)
            parts += [call.op("Gather", nonzero_indices, call.cast(row, INT64)) for row in range(index.ndim)]
            axes, rank, axis = [*axes, *range(axis, axis + index.ndim)], max(rank, 1), axis + index.ndim
        else:
            parts.append(call.cast(index, INT64))
            axes, rank, axis = [*axes, axis], max(rank, index.ndim), axis + 1
    if len(parts) > 1:
        shape = call.op("Shape", functools.reduce(operator.add, parts))
        parts = [call.op("Expand", part, shape) for part in parts]
    coordinates = call.op("Concat", *(call.unsqueeze(part, [-1]) for part in parts), axis=-1)
    return coordinates, axes, rank, axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0


def _permute_axes(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.transpose(*order)


@register_translation("index.Tensor", "_unsafe_index.Tensor")
def index(call: AtenCall, x: TracedTensor, indices: Sequence[TracedTensor | None]) -> Tensor:
    coordinates, axes, rank, position = _compute_coordinates(call, x, indices)
    if len(axes) == 1:
        return call.op("Gather", x, call.op("Squeeze", coordinates, call.to_int_vector([-1])), axis=axes[0])
    gathered = call.op("GatherND", _permute_axes(x, [*axes, *(i for i in range(x.ndim) if i not in axes)]), coordinates)
    return _permute_axes(
        gathered, [*range(rank, rank + position), *range(rank), *range(rank + position, call.result.ndim)]
    )


@register_translation("index_put", "_unsafe_index_put")
def index_put(
    call: AtenCall, x: TracedTensor, indices: Sequence[TracedTensor | None], source: TracedTensor, accumulate: bool
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.example.dtype == torch.bool and not source.ndim:
        value = call.widen(x) + call.widen(source) if accumulate else call.widen(source)
        return call.where(call.unsqueeze(mask, range(mask.ndim, x.ndim)), value, call.widen(x))
    coordinates, axes, rank, position = _compute_coordinates(call, x, indices)
    other_axes = [axis for axis in range(x.ndim) if axis not in axes]
    updates_rank = rank + len(other_axes)
    updates = call.unsqueeze(call.widen(source), range(updates_rank - source.ndim))
    if source.ndim > updates_rank:
        updates = call.reshape(updates, source.shape[source.ndim - updates_rank :])
    updates = _permute_axes(
        updates, [*range(position, position + rank), *range(position), *range(position + rank, updates_rank)]
    )
    shape = call.op(
        "Concat", call.op("Shape", coordinates, end=-1), call.to_int_vector([*map(x.size, other_axes)]), axis=0
    )
    table, updates = _permute_axes(call.widen(x), axes + other_axes), call.op("Expand", updates, shape)
    scattered = call.op("ScatterND", table, coordinates, updates, reduction="add" if accumulate else "none")
    return _permute_axes(scattered, invert_permutation(axes + other_axes))


@register_translation()
def slice_scatter(
    call: AtenCall, x: TracedTensor, source: TracedTensor, axis: int, start: Size | None, stop: Size | None, step: Size
) -> Tensor:
    if step != 1:
        indices = call.unsqueeze(slice_(call, call.iota(x.size(axis)), 0, start, stop, step), [1])
        order = [axis % x.ndim, *(i for i in range(x.ndim) if i != axis % x.ndim)]
        scattered = call.op("ScatterND", _permute_axes(x, order), indices, _permute_axes(call.cast(source), order))
        return _permute_axes(scattered, invert_permutation(order))
    before = slice_(call, x, axis, 0, 0 if start is None else start)
    end = call.op("Gather", call.op("Shape", before), call.cast(axis, INT64)) + source.size(axis)
    return call.op("Concat", before, call.cast(source), slice_(call, x, axis, end), axis=axis)


@register_translation()
def masked_scatter(call: AtenCall, x: TracedTensor, mask: Tensor, source: Tensor) -> Tensor:
    """Copy consecutive elements of `source` to the positions of `x` where `mask` is true.

    `source` is prefixed with a dummy element, which the positions before the first true one gather and then discard.
    """
    mask = call.expand(mask, x.shape)
    flat_mask = mask.reshape(-1)
    padded_source = call.op("Concat", call.cast(0).reshape(1), source.reshape(-1), axis=0)
    gathered = call.op("Gather", padded_source, call.op("CumSum", call.cast(flat_mask, INT64), call.cast(0, INT64)))
    return call.where(mask, call.op("Reshape", gathered, call.op("Shape", mask), allowzero=1), x)


@register_translation()
def nonzero(call: AtenCall, x: TracedTensor) -> Tensor:
    reject_if(not x.ndim, "nonzero of a scalar")
    return call.op("NonZero", x).transpose()
