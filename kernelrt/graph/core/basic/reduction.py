"""Primitives that combine many elements into one."""

import functools

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32, get_highest_value, get_lowest_value, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.elementwise import SCALAR_OPS, Elementwise
from kernelrt.graph.core.basic.remap import Transpose
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value
from kernelrt.graph.sizes import prod


def get_reduction_identity(name: str, dtype: np.dtype) -> float:
    """Return the result of the reduction `name` over zero elements of `dtype`."""
    return (
        get_lowest_value(dtype)
        if name == "max"
        else get_highest_value(dtype)
        if name == "min"
        else {"add": 0, "mul": 1}[name]
    )


def _widen_floats(x: np.ndarray) -> np.ndarray:
    """Convert low-precision floats to float32, in which their sums are accumulated."""
    return x.astype(FLOAT32) if is_float(x.dtype) and x.itemsize < 4 else x


def multiply_other_factors(x: Value, nonzero_product: Value, zero_count: Value) -> Value:
    """Return, for each factor in `x`, the product of all the other factors.

    `nonzero_product` is the product of the non-zero factors, and `zero_count` is the count of the zero ones.
    """
    is_zero = F.equal(x, 0)
    return F.where(F.equal(zero_count, is_zero.astype(zero_count.dtype)), nonzero_product / F.where(is_zero, 1, x), 0)


@attrs.frozen
class Reduce(Primitive):
    """Reduces `axes` with "add", "mul", "max" or "min". The reduced axes remain, with size one."""

    name: str
    axes: tuple[int, ...]

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, tuple(1 if axis in self.axes else size for axis, size in enumerate(inputs[0].shape))

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        x, ufunc = _widen_floats(arrays[0]), SCALAR_OPS[self.name].numpy
        assert isinstance(ufunc, np.ufunc)
        # Along a strided axis NumPy adds one by one, which in float32 loses four digits over an image.
        accumulator_dtype = FLOAT64 if self.name == "add" and x.dtype == FLOAT32 else x.dtype
        total = ufunc.reduce(
            x, self.axes, accumulator_dtype, keepdims=True, initial=get_reduction_identity(self.name, x.dtype)
        )
        return total.astype(x.dtype, copy=False)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        """Return the input's gradient. Among tied extremes the first receives all of it, as in PyTorch's pooling."""
        (x,) = inputs
        if self.name == "add":
            return [F.broadcast_to(upstream, x.shape)]
        if self.name == "mul":
            zero_count = F.equal(x, 0).astype(INT32).sum(self.axes, keepdims=True)
            return [upstream * multiply_other_factors(x, self(F.where(F.equal(x, 0), 1, x)), zero_count)]
        reduced_shape = [size if axis in self.axes else 1 for axis, size in enumerate(x.shape)]
        indices = F.arange(prod(reduced_shape)).astype(INT32).reshape(*reduced_shape)
        first_index = F.where(F.equal(x, result), indices, get_highest_value(INT32)).min(self.axes, keepdims=True)
        return [F.where(F.equal(indices, first_index), upstream, 0)]

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        function = Elementwise(self.name).get_size_function(inputs[0].dtype)
        if function is None:
            return None
        ufunc = np.frompyfunc(function, 2, 1)
        return functools.reduce(lambda x, axis: ufunc.reduce(x, axis, keepdims=True), self.axes, arrays[0])


@attrs.frozen
class MatMul(Primitive):
    """The matrix product of [*batch, M, K] and [*batch, K, N]."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (*inputs[0].shape[:-1], inputs[1].shape[-1])

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.matmul(*map(_widen_floats, arrays))

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        """Return both operands' gradients, each computed in the storage order of its operand."""
        a, b = inputs
        swap = Transpose((*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))
        a_gradient = self(b, upstream.T).T if a.op == swap else self(upstream, b.T)
        return [a_gradient, self(upstream.T, a).T if b.op == swap else self(a.T, upstream)]
