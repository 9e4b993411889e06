"""Primitives that gather or concatenate elements."""

import attrs
import numpy as np

from kernelrt.dtypes import INT64, OBJECT, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import scatter
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size


@attrs.frozen
class Concat(Primitive):
    axis: int
    extent: Size | None = attrs.field(default=None, repr=False)
    """The result's size on `axis` if that is a wide sum, whose groups the inputs' sizes alone do not determine."""

    def infer(self, *inputs: Value) -> Type:
        first = inputs[0]
        extent = sum(operand.shape[self.axis] for operand in inputs) if self.extent is None else self.extent
        return first.dtype, (*first.shape[: self.axis], extent, *first.shape[self.axis + 1 :])

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        return F.split(upstream, self.axis, [part.shape[self.axis] for part in inputs])

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        numeric = [array for array in arrays if array.dtype != OBJECT]
        if is_float(inputs[0].dtype) and not all(np.array_equal(a, a.astype(INT64, casting="unsafe")) for a in numeric):
            return None
        return self.evaluate(*arrays)


@attrs.frozen
class Gather(Primitive):
    """`result[p] = table[p, but with each of `axes` replaced by its index tensor's element at p]`.

    The index tensors have the result's shape, and so has the table along its other axes. A negative index
    counts from the end, and one that is still outside the table fails the run.
    """

    axes: tuple[int, ...]

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[1].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        table, *indices = arrays
        subscript: list[np.ndarray] = list(np.indices(indices[0].shape, sparse=True))
        for axis, index in zip(self.axes, indices, strict=True):
            if index.size and not -table.shape[axis] <= index.min() <= index.max() < table.shape[axis]:
                raise ShapeError(
                    f"has an index outside an axis of size {table.shape[axis]}: got {index.min()} to {index.max()}"
                )
            subscript[axis] = index
        return table[tuple(subscript)]

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        (table, *indices), first = inputs, min(self.axes)
        order = (*range(first), *self.axes, *(axis for axis in range(first, table.ndim) if axis not in self.axes))
        zeros = F.full([table.shape[axis] for axis in order], 0, table.dtype)
        sums = scatter(zeros, first, [F.transpose(x, order) for x in indices], F.transpose(upstream, order), "add")
        return [F.transpose(sums, [*map(order.index, range(table.ndim))])]

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        return None if any(index.dtype == OBJECT for index in arrays[1:]) else self.evaluate(*arrays)
