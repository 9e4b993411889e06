"""Primitives without inputs."""

from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import INT64, OBJECT
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.basic.remap import get_base
from kernelrt.graph.core.value import Primitive, Type, Value, to_literal_shape
from kernelrt.graph.sizes import Expr, Shape, Size
from kernelrt.graph.weights import Weight


@attrs.frozen
class Input(Primitive):
    """The tensor in a numbered slot of a run: a feed, or the result of an earlier segment."""

    slot: int
    dtype: np.dtype = attrs.field(repr=False)
    shape: Shape = attrs.field(repr=False)

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, self.shape


@attrs.frozen
class Literal(Primitive):
    """A small constant. Equal literals are the same value."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, self.shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __str__(self) -> str:
        """Show the elements of a scalar only, since a larger constant may be one of the model's weights."""
        elements = self.evaluate()
        return f"Literal {elements.tolist()}" if elements.size == 1 else "Literal"


@attrs.frozen
class Stored(Primitive):
    """A large constant, which is read lazily from `weight`."""

    weight: Weight

    def infer(self, *inputs: Value) -> Type:
        return self.weight.dtype, self.weight.shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return self.weight.read()


@attrs.frozen
class Sizes(Primitive):
    """A small tensor whose elements are sizes, at least one of them symbolic."""

    elements: tuple[Size, ...]
    dtype: np.dtype = attrs.field(repr=False)
    shape: tuple[int, ...] = attrs.field(repr=False)

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, self.shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return self.to_object_array().astype(INT64).astype(self.dtype)

    def to_object_array(self) -> np.ndarray:
        return np.array(self.elements, OBJECT).reshape(self.shape)


@attrs.frozen
class Iota(Primitive):
    """The int64 vector 0, 1, ..., count - 1."""

    count: Size

    def infer(self, *inputs: Value) -> Type:
        return INT64, (self.count,)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.arange(to_literal_shape((self.count,))[0], dtype=INT64)


def create_constant(source: np.ndarray | Weight) -> Value:
    weight = source if isinstance(source, Weight) else Weight.from_array(source)
    if weight.dtype == OBJECT or np.prod(weight.shape) > constant_folding.MAX_SMALL_ELEMENTS:
        return Stored(weight)()
    return Literal(weight.dtype, weight.shape, weight.read().tobytes())()


def create_sizes_tensor(elements: np.ndarray, dtype: np.dtype) -> Value:
    """Create a tensor of `dtype` from `elements`, an object array of integers and symbolic sizes."""
    if any(isinstance(element, Expr) for element in elements.flat):
        return Sizes(tuple(e if isinstance(e, Expr) else int(e) for e in elements.flat), dtype, elements.shape)()
    return create_constant(np.array(elements.tolist()).astype(dtype))


def get_uniform_scalar(value: Value) -> Any:
    """Return the repeated NumPy scalar if `value` is a remapped literal with all elements equal, and otherwise None."""
    op = get_base(value).op
    if not isinstance(op, Literal) or not op.data:
        return None
    first = op.data[: op.dtype.itemsize]
    return op.evaluate().flat[0] if op.data == first * (len(op.data) // len(first)) else None
