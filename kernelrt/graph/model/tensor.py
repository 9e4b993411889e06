"""Tensor: the graph builder's handle to a value, with Python's operators."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from kernelrt.dtypes import BOOL, FLOAT64, INT64, OBJECT, get_finite_range, is_float, is_integer
from kernelrt.errors import ModelError

if TYPE_CHECKING:
    from kernelrt.graph.model.kernel_graph import KernelGraph


def _convert_operand(operand: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """Return `operand` as an array of `dtype`. Rounding to a float type is the only change of value allowed."""
    array = np.asarray(operand)
    if array.dtype == dtype or array.size == 0:
        return array.astype(dtype)
    # NumPy stores Python integers beyond 64 bits as objects.
    is_integral = array.dtype == BOOL or is_integer(array.dtype) or _has_only_python_integers(array)
    if is_integral and (dtype == BOOL or is_integer(dtype)):
        low, high = get_finite_range(dtype)
        for extreme in int(array.min()), int(array.max()):
            if not low <= extreme <= high:
                raise _create_range_error(extreme, dtype)
        return array.astype(dtype)
    if is_float(dtype) and (is_integral or is_float(array.dtype)):
        return _round_to_float(array, dtype)
    if (dtype == OBJECT and array.dtype.kind == "U") or (dtype.kind == "c" and array.dtype.kind in "biufc"):
        return array.astype(dtype)
    raise ModelError(
        f"an operand of dtype {array.dtype} cannot be converted to its tensor's dtype {dtype}; "
        "convert the operand, or apply Cast to the tensor"
    )


def _has_only_python_integers(array: np.ndarray) -> bool:
    return array.dtype == OBJECT and all(isinstance(element, int) for element in array.flat)


def _round_to_float(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == OBJECT:
        if abs(extreme := max(array.flat, key=abs)) > get_finite_range(FLOAT64)[1]:
            raise _create_range_error(extreme, dtype)
        array = array.astype(FLOAT64)
    with np.errstate(over="ignore"):
        rounded = array.astype(dtype)
    if (overflowed := array[np.isfinite(array) & ~np.isfinite(rounded)]).size:
        raise _create_range_error(overflowed[0], dtype)
    return rounded


def _create_range_error(element: Any, dtype: np.dtype) -> ModelError:
    low, high = get_finite_range(dtype)
    return ModelError(f"the operand {element} is outside the range [{low}, {high}] of its tensor's dtype {dtype}")


def _to_index_array(indices: Sequence[int]) -> np.ndarray:
    """Return `indices` as an int64 array. `operator.index` rejects the floats that NumPy would truncate."""
    return np.array([*map(operator.index, indices)], INT64)


def _create_operator(op_type: str, swapped: bool = False) -> Callable[[Tensor, Tensor | ArrayLike], Tensor]:
    def apply_operator(tensor: Tensor, other: Tensor | ArrayLike) -> Tensor:
        if not isinstance(other, Tensor):
            other = _convert_operand(other, tensor.dtype)
        return tensor.graph.op(op_type, *((other, tensor) if swapped else (tensor, other)))

    return apply_operator


@attrs.frozen(eq=False)
class Tensor:
    """A value in a graph under construction. Its operators are elementwise, `==` and `!=` included.

    An array or scalar operand is converted to its dtype. One that is out of that dtype's range, or a float beside an
    integer tensor, raises ModelError.
    """

    graph: KernelGraph
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # This makes NumPy defer `array + tensor` to `__radd__`.

    __add__, __radd__ = _create_operator("Add"), _create_operator("Add", swapped=True)
    __sub__, __rsub__ = _create_operator("Sub"), _create_operator("Sub", swapped=True)
    __mul__, __rmul__ = _create_operator("Mul"), _create_operator("Mul", swapped=True)
    __truediv__, __rtruediv__ = _create_operator("Div"), _create_operator("Div", swapped=True)
    __pow__, __rpow__ = _create_operator("Pow"), _create_operator("Pow", swapped=True)
    __matmul__, __rmatmul__ = _create_operator("MatMul"), _create_operator("MatMul", swapped=True)
    __lt__, __le__ = _create_operator("Less"), _create_operator("LessOrEqual")
    __gt__, __ge__ = _create_operator("Greater"), _create_operator("GreaterOrEqual")
    __and__, __rand__ = _create_operator("And"), _create_operator("And", swapped=True)
    __or__, __ror__ = _create_operator("Or"), _create_operator("Or", swapped=True)

    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else _create_operator("Equal")(self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None else ~_create_operator("Equal")(self, other)

    def __neg__(self) -> Tensor:
        return self.graph.op("Neg", self)

    def __abs__(self) -> Tensor:
        return self.graph.op("Abs", self)

    def __invert__(self) -> Tensor:
        return self.graph.op("Not", self)

    def __bool__(self) -> bool:
        raise TypeError(f"cannot convert tensor {self.name!r} to bool: it has no elements until its graph runs")

    def reshape(self, *shape: int) -> Tensor:
        """Return the same elements in `shape`. One size may be -1, and is then inferred from the others."""
        return self.graph.op("Reshape", self, _to_index_array(shape), allowzero=1)

    def transpose(self, *order: int) -> Tensor:
        """Return the tensor with its axes permuted by `order`, or reversed if `order` is empty."""
        return self.graph.op("Transpose", self, perm=order) if order else self.graph.op("Transpose", self)

    def sum(self, *axes: int, keepdims: bool = False) -> Tensor:
        """Return the sum over `axes`, or over all axes if it is empty. `keepdims` retains them with size 1."""
        return self.graph.op("ReduceSum", self, _to_index_array(axes), keepdims=int(keepdims))

    def mean(self, *axes: int, keepdims: bool = False) -> Tensor:
        """Return the mean over `axes`, or over all axes if it is empty. `keepdims` retains them with size 1."""
        return self.graph.op("ReduceMean", self, _to_index_array(axes), keepdims=int(keepdims))
