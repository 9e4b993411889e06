"""Operators that read or write elements at indices that a tensor supplies."""

from collections.abc import Sequence

from kernelrt.dtypes import FLOAT64, INT64, is_float
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import MAX_FLOAT32_TERMS, scatter
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, prod


@onnx_op()
def Gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return F.take(data, indices, axis)


def _crop_to_indices(data: Value, indices: Value, axis: int) -> Value:
    """Crop `data` to the shape of `indices` on every axis except `axis`."""
    if indices.ndim != data.ndim:
        raise ShapeError(f"requires indices of the data's rank {data.ndim}, got rank {indices.ndim}")
    for other_axis, size in enumerate(indices.shape):
        if other_axis != axis and not get_assumptions().decide(data.shape[other_axis], "==", size, default=True):
            get_assumptions().require(
                data.shape[other_axis], ">=", size, f"requires indices no larger than the data on axis {other_axis}"
            )
            data = F.narrow(data, other_axis, 0, size)
    return data


def _split_coordinates(indices: Value, max_axis_count: int) -> list[Value]:
    """Split `indices` along its last axis into one index tensor for each indexed axis."""
    axis_count = get_assumptions().specialise(indices.shape[indices.normalise_axis(-1)])
    if axis_count > max_axis_count:
        raise ShapeError(f"has indices for {axis_count} axes, but the data has only {max_axis_count} to index")
    if indices.op == P.Concat(indices.ndim - 1) and all(part.shape[-1] == 1 for part in indices.inputs):
        # Exporters write `x[i, j]` with a Concat of the indices, which need not be computed.
        return [part[..., 0] for part in indices.inputs]
    return [indices[..., i] for i in range(axis_count)]


@onnx_op()
def GatherElements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return F.gather(_crop_to_indices(data, indices, data.normalise_axis(axis)), {data.normalise_axis(axis): indices})


@onnx_op()
def GatherND(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    coordinates = _split_coordinates(indices, data.ndim - batch_dims)
    if not coordinates or not 0 <= batch_dims < indices.ndim:
        raise ShapeError(
            f"requires indices for at least one axis and 0 <= batch_dims < {indices.ndim}, got indices for "
            f"{len(coordinates)} axes and batch_dims={batch_dims}"
        )
    batch, points = indices.shape[:batch_dims], indices.shape[batch_dims:-1]
    shape = (*batch, prod(points), *[1] * (data.ndim - batch_dims - 1))
    gathered = F.gather(data, {batch_dims + i: index.reshape(*shape) for i, index in enumerate(coordinates)})
    return gathered.reshape(*gathered.shape[:batch_dims], *points, *data.shape[batch_dims + len(coordinates) :])


def _scatter_accurately(
    data: Value, axis: int, indices: Sequence[Value], updates: Value, reduction: str, max_update_count: Size
) -> Value:
    """Scatter, summing in float64 unless `max_update_count`, the limit for one element, is a small literal."""
    is_short_sum = isinstance(max_update_count, int) and max_update_count <= MAX_FLOAT32_TERMS
    if reduction != "add" or is_short_sum or not is_float(data.dtype) or updates.dtype != data.dtype:
        return scatter(data, axis, indices, updates, reduction)
    return scatter(data.astype(FLOAT64), axis, indices, updates.astype(FLOAT64), reduction).astype(data.dtype)


@onnx_op("ScatterElements", "Scatter")
def ScatterElements(data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    axis, updates = data.normalise_axis(axis), F.require_shape(updates, indices.shape)
    if _crop_to_indices(data, indices, axis) is data:
        return _scatter_accurately(data, axis, [indices], updates, reduction, indices.shape[axis])
    axis_indices = [
        indices if i == axis else F.align_to_axis(F.arange(size), i, data.ndim) for i, size in enumerate(indices.shape)
    ]
    return _scatter_accurately(data, 0, axis_indices, updates, reduction, indices.shape[axis])


@onnx_op()
def ScatterND(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    coordinates = _split_coordinates(indices, data.ndim)
    slice_shape = data.shape[len(coordinates) :]
    axis_indices = [index.reshape(*index.shape, *[1] * len(slice_shape)) for index in coordinates]
    updates = F.require_shape(updates, indices.shape[:-1] + slice_shape)
    return _scatter_accurately(data, 0, axis_indices, updates, reduction, prod(indices.shape[:-1]))


@onnx_op()
def TensorScatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = cache.normalise_axis(axis)
    if axis == 0 or update.ndim != cache.ndim or mode not in ("linear", "circular"):
        raise ShapeError(
            f"requires axis > 0, an update of the cache's rank {cache.ndim}, and mode 'linear' or 'circular', got "
            f"axis={axis}, rank {update.ndim} and mode={mode!r}"
        )
    length, positions = cache.shape[axis], F.align_to_axis(F.arange(update.shape[axis]), axis, cache.ndim)
    if write_indices is not None:
        positions = positions + F.align_to_axis(F.require_shape(write_indices, cache.shape[:1]), 0, cache.ndim)
    # A negative position must fail the bounds check instead of counting from the end.
    positions = (
        F.apply_elementwise("rem", positions, length)
        if mode == "circular"
        else F.where(positions < 0, length, positions)
    )
    return scatter(cache, axis, [positions], update)


@onnx_op()
def OneHot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (count,) = depth.astype(INT64).read_sizes()
    get_assumptions().require(count, ">=", 0, "requires depth >= 0")
    classes = indices.astype(INT64)[..., None]
    classes = F.move_axis(F.where(classes < 0, classes + count, classes), -1, axis)
    values = F.require_shape(values, [2])
    class_indices = F.align_to_axis(F.arange(count), classes.normalise_axis(axis), classes.ndim)
    return F.where(F.equal(classes, class_indices), values[1], values[0])


@onnx_op()
def ReverseSequence(x: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ShapeError(
            "requires batch_axis and time_axis to be 0 and 1 in either order, and an input of rank >= 2, got "
            f"batch_axis={batch_axis}, time_axis={time_axis} and rank {x.ndim}"
        )
    lengths = F.align_to_axis(F.require_shape(sequence_lens, [x.shape[batch_axis]]), batch_axis, x.ndim)
    time_steps = F.align_to_axis(F.arange(x.shape[time_axis]), time_axis, x.ndim)
    sources = F.where(time_steps < lengths, lengths - 1 - time_steps, time_steps)
    # A negative length must fail the bounds check.
    return F.gather(x, {time_axis: F.where(lengths < 0, x.shape[time_axis], sources)})
