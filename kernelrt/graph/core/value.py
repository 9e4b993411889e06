"""The lowered graph: immutable values, each one primitive applied to other values."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import OBJECT
from kernelrt.graph.core.scope import get_assumptions, get_current_scope
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Expr, Shape, Size, is_literal, prod
from kernelrt.limits import MAX_OBSERVED_ELEMENTS

type Type = tuple[np.dtype, Shape]
type Gradients = Sequence[Value | None] | None
type Axes = int | Sequence[int] | None


@attrs.frozen
class Primitive:
    """An operation with its parameters. A subclass defines its shape rule, NumPy reference and gradient together."""

    takes_epilogue: ClassVar[bool] = False
    """Whether the kernel can run elementwise work on its result before storing it."""

    updates_first_input: ClassVar[bool] = False
    """Whether the result is the first input with some elements changed, so that it can be computed in place."""

    has_effect: ClassVar[bool] = False
    """Whether it has a side effect, and so must run even if its inputs are constant or its result is unused."""

    def infer(self, *inputs: Value) -> Type:
        """Return the dtype and shape of the result for `inputs`."""
        raise NotImplementedError

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        """Compute the result from `arrays` in NumPy. The parameters contain no symbolic sizes by then."""
        raise NotImplementedError

    def evaluate_into(self, result: np.ndarray, *arrays: np.ndarray) -> None:
        """Evaluate the primitive on `arrays`, and store the elements in `result`."""
        result[...] = self.evaluate(*arrays)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        """Return the gradients of the leading `inputs`, given `upstream`, the gradient of `result`.

        An entry of None means zeros. Returning None instead of a sequence means that there is no gradient rule.
        """
        return None

    def get_inverse(self, shape: Shape) -> Primitive | None:
        """Return the primitive that exactly recovers a single input of `shape` from the result, or None."""
        return None

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray | None:
        """Evaluate on `arrays` of which some hold symbolic sizes. Return None if the result cannot be held as sizes."""
        return None

    def __call__(self, *inputs: Value) -> Value:
        """Apply the primitive to `inputs` in the current scope, and fold the result if it is small and known."""
        scope = get_current_scope()
        scope.operands.update(inputs)
        value = scope.values.get((self, inputs))
        if value is None:
            dtype, shape = self.infer(*inputs)
            value = constant_folding.fold_value(Value(self, inputs, dtype, shape, scope.origins))
            scope.values[self, inputs] = value
        elif inputs and not set(scope.origins) <= set(value.origins) and len(value.origins) < MAX_SHARED_ORIGINS:
            value.origins = tuple(dict.fromkeys(value.origins + scope.origins))
        return value

    def __str__(self) -> str:
        parameters = (getattr(self, field.name) for field in attrs.fields(type(self)) if field.repr)
        return type(self).__name__ + "".join(f" {parameter}" for parameter in parameters)


MAX_SHARED_ORIGINS = 16
"""The limit on the nodes listed for a common subexpression, such as a mask that every layer recomputes."""


class NotYetKnown(Exception):
    """Lowering a node needs the elements of `values`, which only a run can compute.

    They are needed as numbers if `exact` is true, and otherwise as symbols.
    """

    def __init__(self, *values: Value, exact: bool) -> None:
        self.values, self.exact = values, exact


def _create_binary_operators(name: str) -> tuple[Callable[[Value, Operand], Value], Callable[[Value, Operand], Value]]:
    return lambda a, b: F.apply_elementwise(name, a, b), lambda a, b: F.apply_elementwise(name, b, a)


class Value:
    """A tensor in the lowered graph. It has NumPy's operators, except that `==` is identity."""

    __slots__ = ("dtype", "inputs", "is_constant", "op", "origins", "shape")
    __match_args__ = ("op", "inputs")
    __array_ufunc__ = None  # This makes `array + value` call `Value.__radd__`.

    def __init__(
        self, op: Primitive, inputs: tuple[Value, ...], dtype: np.dtype, shape: Shape, origins: tuple[str, ...] = ()
    ) -> None:
        self.op, self.inputs, self.dtype, self.shape, self.origins = op, inputs, dtype, shape, origins
        self.is_constant = False

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return prod(self.shape)

    def normalise_axis(self, axis: int) -> int:
        """Return `axis` as a non-negative index. Raise ShapeError if it is out of range."""
        if not -self.ndim <= axis < self.ndim:
            raise ShapeError(f"has no axis {axis} in a tensor of rank {self.ndim}")
        return axis % self.ndim

    def read_sizes(self) -> list[Size]:
        """Return the elements of this integer tensor as a flat list. If they depend on data, this ends the segment."""
        elements = constant_folding.get_known_elements(self)
        if elements is None:
            if get_assumptions().specialise(self.size) > MAX_OBSERVED_ELEMENTS:
                raise ShapeError(
                    f"reads sizes from {self!r}, which has over {MAX_OBSERVED_ELEMENTS} elements", self.size
                )
            raise NotYetKnown(self, exact=False)
        return [get_assumptions().resolve(size) if isinstance(size, Expr) else int(size) for size in elements.flat]

    def numpy(self) -> np.ndarray:
        """Return the elements as an array. If they are not constant, each distinct array compiles a variant."""
        elements = constant_folding.get_known_elements(self)
        if elements is None:
            raise NotYetKnown(self, exact=True)
        if elements.dtype == OBJECT and self.dtype != OBJECT:
            return np.array([get_assumptions().specialise(size) for size in elements.flat], self.dtype).reshape(
                elements.shape
            )
        return elements

    __add__, __radd__ = _create_binary_operators("add")
    __sub__, __rsub__ = _create_binary_operators("sub")
    __mul__, __rmul__ = _create_binary_operators("mul")
    __truediv__, __rtruediv__ = _create_binary_operators("div")
    __pow__, __rpow__ = _create_binary_operators("pow")
    __and__, __rand__ = _create_binary_operators("and")
    __or__, __ror__ = _create_binary_operators("or")
    __xor__, __rxor__ = _create_binary_operators("xor")
    __lshift__, __rlshift__ = _create_binary_operators("shl")
    __rshift__, __rrshift__ = _create_binary_operators("shr")
    __lt__, __gt__ = _create_binary_operators("lt")
    __le__, __ge__ = _create_binary_operators("le")

    def __neg__(self) -> Value:
        return F.apply_elementwise("neg", self)

    def __invert__(self) -> Value:
        return F.apply_elementwise("not", self)

    def __abs__(self) -> Value:
        return F.apply_elementwise("abs", self)

    def __matmul__(self, other: Value) -> Value:
        return F.matmul(self, other)

    def __getitem__(self, index: Any) -> Value:
        return F.apply_subscript(self, index if isinstance(index, tuple) else (index,))

    def __bool__(self) -> bool:
        raise TypeError(f"cannot convert the value {self!r} to bool during lowering; use `is None` or read_sizes()")

    __iter__ = None  # Otherwise Python would iterate through __getitem__.

    def astype(self, dtype: DTypeLike) -> Value:
        return F.cast(self, np.dtype(dtype))

    def reshape(self, *shape: Size) -> Value:
        return F.reshape(self, shape)

    def transpose(self, *order: int) -> Value:
        return F.transpose(self, order)

    @property
    def T(self) -> Value:
        """This tensor with its last two axes swapped."""
        return F.move_axis(self, -1, -2)

    def sum(self, axes: Axes = None, keepdims: bool = False) -> Value:
        return F.reduce("add", self, axes, keepdims)

    def max(self, axes: Axes = None, keepdims: bool = False) -> Value:
        return F.reduce("max", self, axes, keepdims)

    def min(self, axes: Axes = None, keepdims: bool = False) -> Value:
        return F.reduce("min", self, axes, keepdims)

    def mean(self, axes: Axes = None, keepdims: bool = False) -> Value:
        count = prod(self.shape[axis] for axis in F.normalise_axes(self, axes))
        # The sum is widened, since float16 overflows above 65504.
        return casts.narrow_result(casts.widen_tensor(self).sum(axes, keepdims) / count, self.dtype)


type Operand = Value | np.ndarray | np.generic | float | Size


def read_sizes_together(*operands: object) -> None:
    """Request `read_sizes()` of every Value among `operands` at once, so that they cost one segment in total."""
    unknown: list[Value] = []
    for operand in operands:
        try:
            if isinstance(operand, Value):
                operand.read_sizes()
        except NotYetKnown as error:
            unknown += error.values
    if unknown:
        raise NotYetKnown(*unknown, exact=False)


def sort_topologically(
    roots: Iterable[Value],
    is_leaf: Callable[[Value], bool] = lambda _: False,
    get_sources: Callable[[Value], Sequence[Value]] = operator.attrgetter("inputs"),
) -> list[Value]:
    """Return `roots` and all their dependencies, inputs first. The inputs of a value that `is_leaf` are skipped."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if not is_leaf(value):
                stack.extend((operand, False) for operand in reversed(get_sources(value)))
    return order


def to_literal_shape(shape: Shape) -> tuple[int, ...]:
    """Return `shape` as integers, for a reference implementation, which never receives symbolic sizes."""
    assert is_literal(shape), shape
    return shape  # type: ignore[return-value]


def format_graph(roots: Sequence[Value]) -> str:
    """Format the graph of `roots` with one value per line. The derivation of a constant is omitted."""
    order = sort_topologically(roots, lambda value: value.is_constant)
    names = {value: f"%{index}" for index, value in enumerate(order)}
    lines = []
    for value in order:
        operation = "Constant" if value.is_constant and value.inputs else str(value.op)
        operands = "" if value.is_constant else "".join(f" {names[operand]}" for operand in value.inputs)
        origins = f"  # {', '.join(value.origins)}" if value.origins else ""
        lines.append(f"{names[value]}: {value!r} = {operation}{operands}{origins}")
    return "\n".join([*lines, "return " + " ".join(names[root] for root in roots)])


# These modules import this one. The cycle is safe because this module uses them only inside functions.
from kernelrt.graph.core import casts, constant_folding  # noqa: E402
from kernelrt.graph.core import functions as F  # noqa: E402
