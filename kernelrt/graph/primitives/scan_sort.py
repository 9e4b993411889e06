"""Primitives whose result depends on the order along an axis: running totals, sorting and searching."""

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, get_compute_dtype, is_float
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.elementwise import SCALAR_OPS
from kernelrt.graph.core.basic.leaves import get_uniform_scalar
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value
from kernelrt.graph.sizes import Size, prod


@attrs.frozen
class Scan(Primitive):
    """The inclusive cumulative "add" or "mul" along the middle axis of [row, position, column]."""

    takes_epilogue = True
    name: str

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        ufunc = SCALAR_OPS[self.name].numpy
        assert isinstance(ufunc, np.ufunc)
        return ufunc.accumulate(arrays[0], 1, self.get_total_dtype(arrays[0].dtype)).astype(arrays[0].dtype, copy=False)

    def get_total_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the dtype of the running total. A float32 sum would drift, so it is carried in float64."""
        return FLOAT64 if (self.name, dtype) == ("add", FLOAT32) else dtype

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        (x,) = inputs

        def compute_suffix_sums(terms: Value) -> Value:
            return Scan("add")(terms[:, ::-1])[:, ::-1]

        if self.name == "add":
            return [compute_suffix_sums(upstream)]
        is_zero = F.equal(x, 0)
        is_first_zero = is_zero & F.equal(Scan("add")(is_zero.astype(INT32)), 1)
        first_zero_gradient = compute_suffix_sums(upstream * self(F.where(is_first_zero, 1, x)))
        return [
            F.where(is_first_zero, first_zero_gradient, compute_suffix_sums(upstream * result) / F.where(is_zero, 1, x))
        ]

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        return self.evaluate(*arrays) if inputs[0].dtype in (INT32, INT64) else None


def scan(name: str, x: Value, axis: int) -> Value:
    """Return the cumulative sum of `x` along `axis` if `name` is "add", or the cumulative product for "mul"."""
    axis = x.normalise_axis(axis)
    lines = widen_tensor(x).reshape(prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))
    return Scan(name)(lines).astype(x.dtype).reshape(*x.shape)


@attrs.frozen
class Sort(Primitive):
    """For each row of a matrix, the indices of the first `count` elements in sorted order.

    The sort is stable, and NaN is larger than any number.
    """

    count: Size
    descending: bool

    def infer(self, *inputs: Value) -> Type:
        return INT64, (inputs[0].shape[0], self.count)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        if self.descending:
            return (x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable"))[:, ::-1][:, : self.count]
        return np.argsort(x, kind="stable")[:, : self.count]


def argsort(x: Value, axis: int = -1, count: Size | None = None, descending: bool = False) -> Value:
    """Return the indices that stably sort `x` along `axis`, or only the first `count` of them."""
    rows = F.move_axis(x.astype(get_compute_dtype(x.dtype)), axis, -1)
    *other_sizes, length = rows.shape
    count = length if count is None else count
    get_assumptions().require(count, ">=", 0, "cannot pick k elements for k < 0")
    get_assumptions().require(length, ">=", count, f"cannot pick k elements for k greater than the size of axis {axis}")
    order = Sort(count, descending)(rows.reshape(prod(other_sizes), length))
    return F.move_axis(order.reshape(*other_sizes, count), -1, axis)


@attrs.frozen
class Count(Primitive):
    """The count of true elements in a vector. A sum would first widen each element to 64 bits."""

    def infer(self, *inputs: Value) -> Type:
        return INT64, ()

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.asarray(np.count_nonzero(arrays[0]))


@attrs.frozen
class Find(Primitive):
    """The indices of the first `count` true elements of a vector, padded with zeros if it has fewer."""

    count: Size

    def infer(self, *inputs: Value) -> Type:
        return INT64, (self.count,)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        assert isinstance(self.count, int)
        return np.pad(np.flatnonzero(arrays[0]), (0, self.count))[: self.count]


def flatnonzero(x: Value) -> Value:
    """Return the flat indices of the non-zero elements of `x`.

    Their count depends on data, so this ends the segment.
    """
    if (uniform := get_uniform_scalar(x)) is not None:
        return F.arange(x.size if uniform else 0)
    mask = x.astype(BOOL).reshape(x.size)
    (count,) = Count()(mask).read_sizes()
    return Find(sizes.maximum(count, 0))(mask)


def find_extreme_index(name: str, x: Value, axis: int, last: bool = False) -> Value:
    """Return the index of the first, or the `last`, "max" or "min" along `axis`, which remains with size one.

    NaN counts as more extreme than any number.
    """
    axis, x = x.normalise_axis(axis), x.astype(get_compute_dtype(x.dtype))
    length = x.shape[axis]
    get_assumptions().require(length, ">=", 1, f"requires that axis {axis} is not empty")
    # With int32 indices, a vector holds as many indices as elements.
    dtype = INT32 if get_assumptions().decide(np.iinfo(INT32).max, ">=", length, default=True) else INT64
    positions = F.align_to_axis(F.arange(length).astype(dtype), axis, x.ndim)
    is_extreme = F.equal(x, F.reduce(name, x, axis, keepdims=True))
    if is_float(x.dtype):
        is_extreme = is_extreme | F.apply_elementwise("ne", x, x)
    candidates = F.where(is_extreme, positions, 0 if last else length - 1)
    return F.reduce("max" if last else "min", candidates, axis, keepdims=True).astype(INT64)
