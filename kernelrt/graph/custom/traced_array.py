"""NumPy's interface over values, so that a function written for arrays builds primitives instead.

Each supported operation has NumPy's semantics and dtypes. Any other raises TypeError.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from kernelrt.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.custom.symbolic_size import INTEGER_TYPES, SymbolicSize, unwrap_size, wrap_size
from kernelrt.graph.custom.ufuncs import BOOL_UFUNCS, UFUNCS, apply_onnx, raise_unsupported
from kernelrt.graph.sizes import Size


def _to_method(function: Any) -> Any:
    return lambda *arguments, **keywords: function(*arguments, **keywords)


class Array(NDArrayOperatorsMixin):
    """An immutable tensor in a traced custom operator. It has a dtype and a shape, but no elements."""

    def __init__(self, value: Value) -> None:
        self.value, self.dtype, self.ndim = value, value.dtype, value.ndim

    shape = property(lambda self: tuple(map(wrap_size, self.value.shape)))
    size = property(lambda self: wrap_size(self.value.size))
    T = property(np.transpose)
    mT = property(lambda self: Array(self.value.T))

    sum, prod, mean, var, std, max, min = map(_to_method, (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min))
    any, all, argmax, argmin, cumsum = map(_to_method, (np.any, np.all, np.argmax, np.argmin, np.cumsum))
    clip, squeeze, swapaxes, take, ravel = map(_to_method, (np.clip, np.squeeze, np.swapaxes, np.take, np.ravel))

    dot, round, copy, flatten = map(_to_method, (np.dot, np.round, np.copy, np.ravel))

    def astype(self, dtype: DTypeLike) -> Array:
        return Array(self.value.astype(dtype))

    def reshape(self, *shape: Any) -> Array:
        return Array(F.reshape(self.value, _unwrap_shape(shape[0] if len(shape) == 1 else shape)))

    def transpose(self, *axes: Any) -> Array:
        return _transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, index: Any) -> Array:
        return _apply_subscript(self, index if isinstance(index, tuple) else (index,))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __setitem__(self, *_: Any) -> NoReturn:
        raise_unsupported("assigning to elements", "choose them with np.where")

    def _reject_element_access(self, *_: Any, **__: Any) -> NoReturn:
        suggested_fix = 'use np.where for `if`, np.stack for np.array, and call_onnx("Gather", table, x) for `table[x]`'
        raise_unsupported("reading a tensor's elements in Python", suggested_fix)

    __bool__ = __float__ = __index__ = __array__ = item = tolist = _reject_element_access

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            raise_unsupported("changing an array in place", "write `x = x + y` for `x += y`")
        if method != "__call__" or keywords or ufunc.__name__ not in UFUNCS:
            called = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            raise_unsupported(" with ".join([called, *(f"{keyword}=" for keyword in keywords)]))
        *dtypes, result = ufunc.resolve_dtypes((*map(_get_promotion_type, operands), None))
        apply = BOOL_UFUNCS.get(ufunc.__name__) if result == BOOL == dtypes[0] else None
        return Array((apply or UFUNCS[ufunc.__name__])(*map(to_value, operands, dtypes, strict=True)).astype(result))

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function not in FUNCTIONS:
            raise_unsupported(f"{function.__module__}.{function.__name__}")
        return FUNCTIONS[function](*arguments, **keywords)

    def __repr__(self) -> str:
        return repr(self.value)


def to_value(operand: Any, dtype: DTypeLike | None = None) -> Value:
    if isinstance(operand, Array):
        return operand.value if dtype is None else operand.value.astype(dtype)
    return (
        F.to_tensor(operand.size, dtype) if isinstance(operand, SymbolicSize) else F.to_tensor(np.array(operand, dtype))
    )


def call_onnx(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    """Apply the ONNX operator `op_type` at opset 21 in a traced custom operator, and return its first output.

    `inputs` are traced tensors, arrays or scalars, or None for an omitted input. `attributes` are the node's. Raises
    TypeError if `op_type` is not a native operator.

    >>> call_onnx("Softmax", x, axis=-1)
    """
    float_dtype = next((x.dtype for x in inputs if isinstance(x, Array) and is_float(x.dtype)), FLOAT32)
    values = [None if x is None else to_value(x, float_dtype if type(x) is float else None) for x in inputs]
    return Array(apply_onnx(op_type, values, attributes))


# ---- Elementwise


def _get_promotion_type(operand: Any) -> Any:
    """Return the type of `operand` for promotion. A Python scalar is weakly typed, and adopts a tensor's dtype."""
    if isinstance(operand, SymbolicSize):
        return int
    if type(operand) in (int, float):
        return type(operand)
    return operand.dtype if isinstance(operand, Array) else np.asarray(operand).dtype


def _compute_common_dtype(*operands: Any) -> np.dtype:
    return np.result_type(*(kind() if isinstance(kind := _get_promotion_type(x), type) else kind for x in operands))


def _where(condition: Any, a: Any, b: Any) -> Array:
    dtype = _compute_common_dtype(a, b)
    return Array(F.where(to_value(condition, BOOL), to_value(a, dtype), to_value(b, dtype)))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    for bound, limit in (a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum):
        x = x if bound is None else limit(x, bound)
    return x


def _round(x: Array, decimals: int = 0) -> Any:
    if not is_float(x.dtype):
        return x if decimals >= 0 else raise_unsupported(f"rounding integers with decimals={decimals}")
    return np.rint(x * 10**decimals) / 10**decimals if decimals >= 0 else np.rint(x / 10**-decimals) * 10**-decimals


def _full_like(x: Array, fill_value: Any, dtype: DTypeLike | None = None) -> Array:
    return Array(F.broadcast_to(to_value(fill_value, x.dtype if dtype is None else dtype), x.value.shape))


# ---- Shapes


def _unwrap_shape(shape: Any) -> list[Size]:
    return [unwrap_size(shape)] if isinstance(shape, INTEGER_TYPES) else [*map(unwrap_size, shape)]


def _transpose(x: Array, axes: Any = None) -> Array:
    return Array(F.transpose(x.value, range(x.ndim)[::-1] if axes is None else np.atleast_1d(axes).tolist()))


def _swap_axes(x: Array, axis1: int, axis2: int) -> Array:
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(x, order)


def _squeeze(x: Array, axis: Any = None) -> Array:
    if axis is None:
        return x.reshape([size for size in x.shape if size != 1])
    return call_onnx("Squeeze", x, np.array(axis, INT64, ndmin=1))


def _flip(x: Array, axis: Any = None) -> Array:
    return x[tuple(slice(None, None, -1 if each in _normalise_axes(x, axis) else 1) for each in range(x.ndim))]


def _roll(x: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return _roll(x.ravel(), shift, 0).reshape(x.shape)
    if not isinstance(axis, INTEGER_TYPES):
        for axis_shift, each in zip(
            [shift] * len(axis) if isinstance(shift, INTEGER_TYPES) else shift, axis, strict=True
        ):
            x = _roll(x, axis_shift, each)
        return x
    return _concatenate(_split(x, [-shift % max(x.shape[axis], 1)], int(axis))[::-1], int(axis))


def _pad(x: Array, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Array:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).T.ravel()
    if (widths < 0).any():
        raise ValueError(f"np.pad requires pad_width >= 0, got pad_width={pad_width}")
    if np.ndim(constant_values):
        raise_unsupported("np.pad with an array as constant_values")
    return call_onnx("Pad", x, widths, np.array(constant_values, x.dtype), mode=mode)


def _concatenate(parts: Sequence[Any], axis: int = 0) -> Array:
    dtype = _compute_common_dtype(*parts)
    return Array(F.concat([to_value(part, dtype) for part in parts], axis))


def _split(x: Array, parts: Any, axis: int = 0) -> list[Array]:
    length = x.shape[axis]
    if isinstance(parts, INTEGER_TYPES):
        if length % parts:
            raise ValueError(
                f"np.split requires axis {axis} to be divisible into {parts} sections, got size {int(length)}"
            )
        parts = [length // parts * index for index in range(1, parts)]
    before = (slice(None),) * x.value.normalise_axis(axis)
    return [x[(*before, slice(*bounds))] for bounds in itertools.pairwise([None, *parts, None])]


def _take(x: Any, indices: Any, axis: int | None = None) -> Array:
    if to_value(indices).dtype.kind not in "iu":
        raise_unsupported(f"indexing by {to_value(indices).dtype}")
    return call_onnx("Gather", np.ravel(x) if axis is None else x, Array(to_value(indices, INT64)), axis=axis or 0)


def _apply_subscript(x: Array, index: tuple[Any, ...]) -> Array:
    array_positions = [
        position for position, item in enumerate(index) if isinstance(item, Array | np.ndarray | list | bool)
    ]
    if not array_positions:
        return Array(F.apply_subscript(x.value, tuple(map(_unwrap_basic_index, index))))
    others = [item for position, item in enumerate(index) if position != array_positions[0]]
    if len(array_positions) > 1 or not all(item is ... or item == slice(None) for item in others):
        raise_unsupported("indexing by an array together with anything but `:` and `...`")
    is_after_ellipsis = any(item is ... for item in index[: array_positions[0]])
    return _take(x, index[array_positions[0]], array_positions[0] - len(index) * is_after_ellipsis)


def _unwrap_basic_index(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(_unwrap_basic_index(item.start), _unwrap_basic_index(item.stop), item.step and int(item.step))
    return item if item is None or item is ... else unwrap_size(item)


# ---- Reductions


def _get_sum_dtype(x: Array) -> np.dtype:
    return np.zeros(0, x.dtype).sum(keepdims=True).dtype


def _normalise_axes(x: Array, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _create_reduction(name: str, get_dtype: Callable[[Array], np.dtype]) -> Callable[..., Array]:
    def reduce(x: Array, axis: Any = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
        return Array(
            F.reduce(name, to_value(x, get_dtype(x) if dtype is None else dtype), _normalise_axes(x, axis), keepdims)
        )

    return reduce


def _mean(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return Array(to_value(x, x.dtype if is_float(x.dtype) else FLOAT64).mean(_normalise_axes(x, axis), keepdims))


def _var(x: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    count = math.prod(x.shape[each] for each in _normalise_axes(x, axis))
    squares = _mean(np.square(x - _mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return squares * count / max(count - ddof, 0) if ddof else squares


def _norm(x: Array, *, axis: Any = None, keepdims: bool = False) -> Any:
    return np.sqrt(np.square(x if is_float(x.dtype) else x.astype(FLOAT64)).sum(axis, keepdims=keepdims))


def _dot(a: Any, b: Any) -> Array:
    return (
        a @ b
        if 1 <= np.ndim(b) <= 2 and np.ndim(a)
        else raise_unsupported(f"np.dot of ranks {np.ndim(a)} and {np.ndim(b)}", "use `@` or `*`")
    )


def _create_arg_reduction(op_type: str) -> Callable[..., Array]:
    def find_index(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
        if axis is None:
            return find_index(x.reshape(x.size), 0).reshape([1] * x.ndim * keepdims)
        return call_onnx(op_type, x, axis=axis, keepdims=int(keepdims))

    return find_index


def _cumsum(x: Array, axis: int | None = None) -> Array:
    return call_onnx("CumSum", (x.reshape(x.size) if axis is None else x).astype(_get_sum_dtype(x)), axis or 0)


def _einsum(equation: str, *operands: Any) -> Array:
    dtype = _compute_common_dtype(*operands)
    factors = (Array(to_value(x, INT64 if dtype == BOOL else dtype)) for x in operands)
    return call_onnx("Einsum", *factors, equation=equation).astype(dtype)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.copy: lambda x: x,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.full_like: _full_like,
    np.zeros_like: lambda x, dtype=None: _full_like(x, 0, dtype),
    np.ones_like: lambda x, dtype=None: _full_like(x, 1, dtype),
    np.reshape: lambda x, shape: x.reshape(shape),
    np.ravel: lambda x: x.reshape(x.size),
    np.transpose: _transpose,
    np.swapaxes: _swap_axes,
    np.moveaxis: lambda x, source, destination: Array(F.move_axis(x.value, source, destination)),
    np.expand_dims: lambda x, axis: call_onnx("Unsqueeze", x, np.array(axis, INT64, ndmin=1)),
    np.squeeze: _squeeze,
    np.broadcast_to: lambda x, shape: Array(F.broadcast_to(x.value, _unwrap_shape(shape))),
    np.flip: _flip,
    np.roll: _roll,
    np.pad: _pad,
    np.tril: lambda x, k=0: call_onnx("Trilu", x, k, upper=0),
    np.triu: lambda x, k=0: call_onnx("Trilu", x, k, upper=1),
    np.concatenate: _concatenate,
    np.stack: lambda parts, axis=0: _concatenate([np.expand_dims(part, axis) for part in parts], axis),
    np.split: _split,
    np.take: _take,
    np.sum: _create_reduction("add", _get_sum_dtype),
    np.prod: _create_reduction("mul", _get_sum_dtype),
    np.max: _create_reduction("max", lambda x: x.dtype),
    np.amax: lambda *arguments, **keywords: np.max(*arguments, **keywords),
    np.amin: lambda *arguments, **keywords: np.min(*arguments, **keywords),
    np.min: _create_reduction("min", lambda x: x.dtype),
    np.any: _create_reduction("max", lambda _: BOOL),
    np.all: _create_reduction("min", lambda _: BOOL),
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *arguments, **keywords: np.sqrt(_var(*arguments, **keywords)),
    np.argmax: _create_arg_reduction("ArgMax"),
    np.argmin: _create_arg_reduction("ArgMin"),
    np.cumsum: _cumsum,
    np.einsum: _einsum,
    np.dot: _dot,
    np.linalg.norm: _norm,
}
