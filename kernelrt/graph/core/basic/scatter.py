"""Scatter: writing elements at the positions that index tensors specify."""

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT64, INT64, OBJECT, is_float, is_integer
from kernelrt.graph.core import casts
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.elementwise import SCALAR_OPS
from kernelrt.graph.core.basic.reduction import multiply_other_factors
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value, to_literal_shape
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Shape, prod

REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")

MAX_FLOAT32_TERMS = 128
"""A sequential float32 sum of this many terms errs by at most 128 * 2**-24, under 1e-5, of their total magnitude."""

OVERFLOW_SCALE = 2.0**64
"""A sum of float64 terms that were divided by this is finite for any term count."""


@attrs.frozen
class Scatter(Primitive):
    """Assigns or reduces `updates[row, point, column]` into `table[row, *indices[row, point, column], column]`.

    In the table and the result, all axes after the row axis are merged. Points are applied in order, so the last of
    several writes to a position remains. Negative and out-of-range indices are handled as in Gather.
    """

    updates_first_input = True
    name: str
    extents: Shape

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        table, updates, *indices = arrays
        extents, offsets = to_literal_shape(self.extents), np.zeros(updates.shape, INT64)
        for extent, index in zip(extents, indices, strict=True):
            if index.size and not -extent <= index.min() <= index.max() < extent:
                raise ShapeError(f"has an index outside an axis of size {extent}: got {index.min()} to {index.max()}")
            offsets = offsets * extent + index.astype(INT64) % extent
        rows, columns = np.arange(len(table))[:, None, None], np.arange(updates.shape[2])
        result = table.reshape(len(table), math.prod(extents), updates.shape[2]).copy()
        if self.name == "none":
            result[rows, offsets, columns] = np.ascontiguousarray(updates)
        else:
            ufunc = SCALAR_OPS[self.name].numpy
            assert isinstance(ufunc, np.ufunc)
            ufunc.at(result, (rows, offsets, columns), updates)
        return result.reshape(table.shape)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        table, updates, *indices = inputs
        row_count, point_count, column_count = updates.shape

        def gather_points(x: Value) -> Value:
            if not indices:
                return F.broadcast_to(x[:, None], updates.shape)
            reshaped = [
                index.reshape(row_count, point_count, *[1] * (len(indices) - 1), column_count) for index in indices
            ]
            return F.gather(x.reshape(row_count, *self.extents, column_count), dict(enumerate(reshaped, 1))).reshape(
                *updates.shape
            )

        if self.name == "add":
            return [upstream, gather_points(upstream)]
        if self.name == "mul":
            zero_counts = Scatter("add", self.extents)(
                *(F.equal(x, 0).astype(INT64) for x in (table, updates)), *indices
            )
            nonzero_products = self(*(F.where(F.equal(x, 0), 1, x) for x in (table, updates)), *indices)
            others = multiply_other_factors(updates, gather_points(nonzero_products), gather_points(zero_counts))
            return [
                upstream * multiply_other_factors(table, nonzero_products, zero_counts),
                gather_points(upstream) * others,
            ]
        # Each result element comes from one term: the last update that equals it, or else the table's element.
        point_indices = F.broadcast_to(F.arange(point_count)[:, None], updates.shape)
        candidates = (
            point_indices
            if self.name == "none"
            else F.where(F.equal(updates, gather_points(result)), point_indices, -1)
        )
        selected_points = Scatter("max", self.extents)(F.full(table.shape, -1, INT64), candidates, *indices)
        is_selected = F.equal(gather_points(selected_points), point_indices)
        return [F.where(selected_points < 0, upstream, 0), F.where(is_selected, gather_points(upstream), 0)]

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        table, updates, *indices = arrays
        if self.name in ("max", "min") or inputs[0].dtype != INT64 or any(x.dtype == OBJECT for x in indices):
            return None
        return self.evaluate(table.astype(OBJECT), updates.astype(OBJECT), *indices)


def scatter(table: Value, axis: int, indices: Sequence[Value], updates: Value, name: str = "none") -> Value:
    """Return `table` with `updates` scattered along consecutive axes from `axis`, one for each tensor of `indices`.

    `updates` may have any axes instead of those, and `indices` broadcast to it. `name` is one of REDUCTIONS.
    """
    if name not in REDUCTIONS:
        raise ShapeError(f"has no reduction {name!r}; expected one of {', '.join(REDUCTIONS)}")
    if updates.dtype != table.dtype or not all(is_integer(index.dtype) for index in indices):
        raise ShapeError(
            f"requires integer indices and updates of dtype {table.dtype}, "
            f"got indices {list(indices)} and updates {updates!r}"
        )
    if name == "mean":
        return _scatter_mean(table, axis, indices, updates)
    stop = axis + len(indices)
    before, extents, after = table.shape[:axis], table.shape[axis:stop], table.shape[stop:]
    points = updates.shape[axis : updates.ndim - len(after)]
    updates = F.require_shape(updates, (*before, *points, *after))
    flat_shape = prod(before), prod(points), prod(after)
    rows, written = (table, updates) if name == "none" else (casts.widen_tensor(table), casts.widen_tensor(updates))
    result = Scatter(name, extents)(
        rows.reshape(flat_shape[0], prod(table.shape[axis:])),
        written.reshape(*flat_shape),
        *(F.broadcast_to(index, updates.shape).reshape(*flat_shape) for index in indices),
    )
    return result.astype(table.dtype).reshape(*table.shape)


def _scatter_mean(table: Value, axis: int, indices: Sequence[Value], updates: Value) -> Value:
    """Scatter with the reduction "mean", in which the element of `table` counts as one term.

    No sum overflows, and integers round toward negative infinity.
    """
    sum_dtype = FLOAT64 if is_float(table.dtype) else table.dtype if table.dtype.itemsize == 8 else INT64

    def sum_terms(transform: Callable[[Value], Value]) -> Value:
        return scatter(transform(table.astype(sum_dtype)), axis, indices, transform(updates.astype(sum_dtype)), "add")

    counts = sum_terms(lambda x: F.full(x.shape, 1, sum_dtype))
    if table.dtype.itemsize == 8 and is_integer(sum_dtype):
        # Long division in base 2**32: the sums of each half fit in 64 bits for fewer than 2**30 terms.
        high, low = sum_terms(lambda x: x >> 32), sum_terms(lambda x: x & 0xFFFFFFFF)
        high_quotient = _floor_divide(high, counts)
        return high_quotient * 2**32 + ((high - high_quotient * counts) * 2**32 + low) / counts
    totals = sum_terms(lambda x: x)
    if table.dtype == FLOAT64:
        rescaled = sum_terms(lambda x: x / OVERFLOW_SCALE) / counts * OVERFLOW_SCALE
        return F.where(abs(totals) < math.inf, totals / counts, rescaled)
    return (totals / counts if is_float(sum_dtype) else _floor_divide(totals, counts)).astype(table.dtype)


def _floor_divide(totals: Value, counts: Value) -> Value:
    """Divide integers by positive `counts`, rounding toward negative infinity."""
    quotients = totals / counts
    return quotients - (quotients * counts > totals).astype(totals.dtype)
