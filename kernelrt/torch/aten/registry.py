"""The table of ATen translations, and the classes and functions that translations are written with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import onnx
import torch

from kernelrt.dtypes import INT64, get_compute_dtype
from kernelrt.errors import UnsupportedError
from kernelrt.graph.model.kernel_graph import KernelGraph, Tensor
from kernelrt.torch.tensor_conversion import to_numpy_dtype

type Size = int | Tensor
"""A static size, or a symbolic one as a scalar tensor of the graph."""

type Operand = Tensor | float

MAX_INDEX = np.iinfo(np.int64).max
"""An index past the end of any axis."""

TRANSLATIONS: dict[Any, Callable[..., Any]] = {}
"""The translation of each ATen operator or overload.

A translation takes an AtenCall followed by ATen's arguments, and its results are cast to the traced dtypes. An argument
that the graph omits gets the default in ATen's schema, so a translation needs its own default only for a parameter that
one of its overloads, or another caller, lacks.
"""


def register_translation[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the translation of the ATen operators in `names`.

    Without `names`, the function's own name is used, less any trailing underscore.
    """

    def register(function: Function) -> Function:
        for name in names or [function.__name__.removesuffix("_")]:
            path = name.split(".") if name.startswith("prims.") else ["aten", *name.split(".")]
            TRANSLATIONS[functools.reduce(getattr, path, torch.ops)] = function
        return function

    return register


def find_translation(operation: Any) -> Any:
    return TRANSLATIONS.get(operation) or TRANSLATIONS.get(getattr(operation, "overloadpacket", None))


@attrs.frozen(eq=False)
class TracedTensor(Tensor):
    """A tensor of the graph. `example` is the fake tensor or symbolic scalar that PyTorch traced for it."""

    example: Any

    # Translations compare arguments with literals, as in `step != 1`, and a traced argument equals none of them.
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    @property
    def ndim(self) -> int:
        return getattr(self.example, "ndim", 0)

    def size(self, axis: int) -> Size:
        size = self.example.shape[axis]
        return size if isinstance(size, int) else self.get_symbolic_size(axis)

    def get_symbolic_size(self, axis: int) -> Tensor:
        return self.graph.op("Gather", self.graph.op("Shape", self), np.int64(axis))

    @property
    def shape(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.ndim)]

    def specialise_size(self, axis: int) -> int:
        """Return the size of `axis` as an int. Dynamo then guards it, and traces again if it changes."""
        return int(self.example.shape[axis])


@attrs.frozen
class AtenCall:
    """The context in which one node of an FX graph is translated, with helpers that add ONNX nodes to `graph`."""

    graph: KernelGraph
    result: Any
    """The example value that the node returned during tracing."""
    is_read: Sequence[bool] = ()
    """For a node with several results, whether each one is read."""
    checks: list[Tensor] = attrs.Factory(list)
    """Tensors that must be computed although nothing reads them, because they fail the run on invalid data."""
    batch_size: Tensor | None = None
    """The symbolic size of an input's axis 0, if Dynamo has specialised that size to 1.

    Substituting it for each size of 1 that looks like the batch size compiles the kernels that a larger batch will
    need. A wrong guess only costs a later compilation, since its value is 1 on every call.
    """

    @property
    def first_result(self) -> Any:
        return self.result[0] if isinstance(self.result, list | tuple) else self.result

    @property
    def dtype(self) -> np.dtype:
        return get_example_dtype(self.first_result)

    def substitute_batch(self, shape: Sequence[Size]) -> Sequence[Size]:
        is_batch_of_one = len(shape) > 1 and not isinstance(shape[0], Tensor) and shape[0] == 1
        return [self.batch_size, *shape[1:]] if self.batch_size is not None and is_batch_of_one else shape

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        return self.graph.op(op_type, *inputs, **{key: v for key, v in attributes.items() if v is not None})

    def cast(self, x: Operand, dtype: np.dtype | None = None) -> Tensor:
        """Convert the tensor or scalar `x` to `dtype`, which defaults to the dtype of the result."""
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(x, Tensor):
            with np.errstate(all="ignore"):
                return self.graph.constant(np.asarray(x).astype(dtype))
        return x if x.dtype == dtype else self.op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def widen(self, x: Operand, dtype: np.dtype | None = None) -> Tensor:
        """Cast `x` to the type in which arithmetic on `dtype` is done. `dtype` defaults to that of the result.

        Bool and integers under 32 bits become int32, since few ONNX operators accept them.
        """
        dtype = self.dtype if dtype is None else dtype
        if dtype.kind in "biu" and dtype.itemsize < 4:
            return self.cast(self.cast(x, dtype), np.dtype(np.int32))
        return self.cast(x, get_compute_dtype(dtype))

    def to_int_vector(self, sizes: Sequence[Size]) -> Tensor:
        if not any(isinstance(size, Tensor) for size in sizes):
            return self.graph.constant(np.array(sizes, INT64))
        return self.op("Concat", *(self.cast(size, INT64).reshape(1) for size in sizes), axis=0)

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return self.op("Reshape", x, self.to_int_vector(shape), allowzero=1)

    def expand(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return self.op("Expand", x, self.to_int_vector(shape))

    def unsqueeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self.op("Unsqueeze", x, self.to_int_vector(axes)) if axes else x

    def iota(self, count: Size) -> Tensor:
        return self.op("Range", np.int64(0), self.cast(count, INT64), np.int64(1))

    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Tensor)), self.dtype)
        return self.op("Where", condition, self.cast(a, dtype), self.cast(b, dtype))

    def reject_negative_index(self, index: Tensor) -> Tensor:
        """Return `index` with negative elements out of range, so the run fails where ONNX would count from the end."""
        return self.where(index < 0, np.iinfo(index.dtype).max, index)

    def require(self, condition: Tensor) -> None:
        """Add a check that fails the run, by an out-of-range Gather, if any element of `condition` is false."""
        self.checks.append(
            self.op("Gather", np.zeros(1, bool), self.cast(~self.cast(condition, np.dtype(bool)), INT64))
        )


def get_example_dtype(example: Any) -> np.dtype:
    if isinstance(example, torch.Tensor):
        return to_numpy_dtype(example.dtype)
    if isinstance(example, bool | torch.SymBool):
        return np.dtype(bool)
    return np.dtype(np.float64) if isinstance(example, float | torch.SymFloat) else INT64


def invert_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def to_literal(scalar: Any) -> Any:
    """Return `scalar`, or a list of scalars, as a Python literal for an attribute.

    Dynamo guards a traced value, and traces again if it changes.
    """
    if isinstance(scalar, list | tuple):
        return [*map(to_literal, scalar)]
    if not isinstance(scalar, TracedTensor):
        return scalar
    return float(scalar.example) if isinstance(scalar.example, float | torch.SymFloat) else int(scalar.example)


def reject_if(condition: object, feature: str) -> None:
    if condition:
        raise UnsupportedError(f"kernelrt lacks {feature}")
