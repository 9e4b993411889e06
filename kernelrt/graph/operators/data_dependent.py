"""Operators whose result size depends on the data. Each ends one segment, to read its element count."""

import functools

import numpy as np

from kernelrt.dtypes import INT64, OBJECT, is_float
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import scatter
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import HostCall, onnx_op
from kernelrt.graph.primitives.nms import Suppress
from kernelrt.graph.primitives.scan_sort import argsort, flatnonzero, scan
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Shape, prod


def _unravel_indices(positions: Value, shape: Shape) -> Value:
    """Return the coordinates in `shape` of the flat `positions`, as [axis, position]."""
    if len(shape) == 1:
        return positions[None]
    strides = F.to_tensor([prod(shape[axis + 1 :]) for axis in range(len(shape))], INT64)
    return F.apply_elementwise("rem", positions / strides[:, None], F.to_tensor(shape, INT64)[:, None])


@onnx_op()
def NonZero(x: Value) -> Value:
    return _unravel_indices(flatnonzero(x), x.shape)


@onnx_op()
def Compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise ShapeError(f"requires a condition of rank 1, got rank {condition.ndim}")
    return F.take(x.reshape(x.size) if axis is None else x, flatnonzero(condition), axis or 0)


def _compute_dense_ranks(keys: Value) -> Value:
    """Return, for each element of the matrix `keys`, the count of distinct smaller values in its row.

    All NaNs count as one value.
    """
    order, indices = argsort(keys), F.arange(keys.shape[1])
    ordered = F.gather(keys, {1: order})
    previous = F.take(ordered, F.maximum(indices - 1, 0), 1)
    is_new_value = F.apply_elementwise("ne", previous, ordered) & F.equal(previous, previous)
    return scatter(F.full(keys.shape, 0, INT64), 1, [order], scan("add", is_new_value.astype(INT64), 1))


def _compute_slice_ranks(x: Value, axis: int) -> Value:
    """Return the lexicographic rank of each slice of `x` along `axis`. Each iteration halves the key count."""
    length, key_count = x.shape[axis], get_assumptions().specialise(prod(x.shape[:axis] + x.shape[axis + 1 :]))
    if key_count == 0:
        return F.full([length], 0, INT64)
    ranks = _compute_dense_ranks(F.move_axis(x, axis, -1).reshape(key_count, length))
    while ranks.shape[0] != 1:
        ranks = F.pad_axis(ranks, 0, 0, ranks.shape[0] % 2)
        ranks = _compute_dense_ranks(ranks[::2] * length + ranks[1::2])
    return ranks[0]


def _find_unique_strings(axis: int, is_sorted: bool, x: np.ndarray) -> list[np.ndarray]:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first_indices, groups, counts = np.unique(ranks, True, True, True, axis)
    order = np.arange(len(first_indices)) if is_sorted else np.argsort(first_indices)
    return [x.take(first_indices[order], axis), first_indices[order], np.argsort(order)[groups.ravel()], counts[order]]


@onnx_op()
def Unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...] | HostCall:
    if x.dtype == OBJECT:
        find_unique = functools.partial(_find_unique_strings, axis or 0, bool(sorted))
        return HostCall(lambda strings: find_unique(strings.ravel() if axis is None else strings), [x])
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, x.normalise_axis(axis))
    length, groups = x.shape[axis], _compute_slice_ranks(x, axis)
    count = sizes.maximum((F.maximum(groups.max(), -1) + 1).read_sizes()[0], 0)
    first_indices = scatter(F.full([count], length, INT64), 0, [groups], F.arange(length), "min")
    if not sorted:
        order = argsort(first_indices)
        first_indices, groups = F.take(first_indices, order, 0), F.take(argsort(order), groups, 0)
    counts = scatter(F.full([count], 0, INT64), 0, [groups], F.full([length], 1, INT64), "add")
    return F.take(x, first_indices, axis), first_indices, groups, counts


@onnx_op()
def NonMaxSuppression(boxes: Value, scores: Value, *options: Value | None, center_point_box: int = 0) -> Value:
    provided = [x.reshape() if x is not None and x.size != 0 else None for x in options]
    max_count, iou_threshold, score_threshold = provided + [None] * (3 - len(provided))
    if not (is_float(boxes.dtype) and scores.ndim == 3):
        raise ShapeError(
            f"requires floating-point boxes and scores of rank 3, got boxes of {boxes.dtype} and scores of rank "
            f"{scores.ndim}"
        )
    image_count, _, box_count = scores.shape
    boxes = F.require_shape(widen_tensor(boxes), (image_count, box_count, 4))
    a, b = boxes[..., :2], boxes[..., 2:]
    bounds = [a - b / 2, a + b / 2] if center_point_box else [F.minimum(a, b), F.maximum(a, b)]
    candidates = F.full(scores.shape, True) if score_threshold is None else scores > score_threshold
    count = 0 if max_count is None else sizes.clamp(max_count.read_sizes()[0], 0, box_count)
    threshold = F.to_tensor(0 if iou_threshold is None else iou_threshold).astype(boxes.dtype)
    selected = Suppress(count)(F.concat(bounds, 2), widen_tensor(scores), candidates, threshold)
    positions = flatnonzero(selected >= 0)
    rows = _unravel_indices(positions / count, scores.shape[:2])
    return F.concat([rows, F.take(selected.reshape(selected.size), positions, 0)[None]], 0).T
