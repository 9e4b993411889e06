"""NumPy-like functions over values. They check shapes, broadcast their operands, and omit no-op primitives."""

import functools
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import INT64, OBJECT, UINT64, is_integer
from kernelrt.graph import sizes
from kernelrt.graph.core import basic as P
from kernelrt.graph.core import value as values
from kernelrt.graph.core.basic import text
from kernelrt.graph.core.scope import get_assumptions, get_current_scope
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Expr, Shape, Size, prod
from kernelrt.plan.task_table import RNG_STATE_SLOT

if TYPE_CHECKING:
    from kernelrt.graph.core.value import Axes, Operand, Value

UNBOUNDED_INDEX = 1 << 48
"""No axis is this long, so a slice bound of at least this magnitude means the end of the axis."""


GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
"""2**64 divided by the golden ratio. Its multiples modulo 2**64 are evenly distributed."""


# ---- Tensor creation


def to_tensor(source: Operand | Sequence[Any], dtype: DTypeLike | None = None) -> Value:
    """Convert `source`, which is an array, a scalar, a size, or a list of scalars and sizes, to a value."""
    if isinstance(source, values.Value):
        return source
    array = np.asarray(source)
    if array.dtype == OBJECT and any(isinstance(element, Expr) for element in array.flat):
        exact = P.create_sizes_tensor(array, INT64)
        return exact if dtype is None else cast(exact, np.dtype(dtype))
    with np.errstate(all="ignore"):
        return P.create_constant(array if dtype is None else array.astype(dtype))


def full(shape: Sequence[Size], fill: Operand, dtype: DTypeLike | None = None) -> Value:
    for size in shape:
        if not get_assumptions().decide(size, ">=", 0, default=True):
            raise ShapeError(f"cannot create a tensor of negative size, got shape {list(shape)}", size, 0)
    return broadcast_to(to_tensor(fill, dtype).reshape(), shape)


def arange(count: Size) -> Value:
    return P.Iota(count)()


def create_rng_key(seed: float | None) -> Value:
    """Return a uint64 that differs on each run. With a `seed`, it depends only on that and the index of the run."""
    state = P.Input(RNG_STATE_SLOT, UINT64, (2,))()
    if seed is not None:
        return state[1] * GOLDEN_GAMMA + np.float64(seed).view(UINT64)
    get_current_scope().rng_key_count += 1
    digest = hashlib.sha256(repr((get_current_scope().origins, get_current_scope().rng_key_count)).encode()).digest()
    return state[1] * GOLDEN_GAMMA + (state[0] ^ np.frombuffer(digest, UINT64)[0])


# ---- Elementwise


def apply_elementwise(name: str, *operands: Operand) -> Value:
    """Apply `SCALAR_OPS[name]` with broadcasting. A Python scalar or a size takes the other operands' dtype."""
    data_operands = operands[1:] if name == "where" else operands
    dtype = next((x.dtype for x in data_operands if isinstance(x, values.Value | np.ndarray | np.generic)), None)
    tensors = [to_tensor(x, None if isinstance(x, np.ndarray | np.generic) else dtype) for x in operands]
    return P.Elementwise(name)(*broadcast_together(*tensors))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply_elementwise("where", condition, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return apply_elementwise("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return apply_elementwise("min", a, b)


def equal(a: Operand, b: Operand) -> Value:
    return apply_elementwise("eq", a, b)


def exp(x: Value) -> Value:
    return apply_elementwise("exp", x)


def log(x: Value) -> Value:
    return apply_elementwise("log", x)


def sqrt(x: Value) -> Value:
    return apply_elementwise("sqrt", x)


def tanh(x: Value) -> Value:
    return apply_elementwise("tanh", x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log_softmax(x: Value, axis: int) -> Value:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def cast(x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else (text.CastText if OBJECT in (x.dtype, dtype) else P.Cast)(dtype)(x)


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    if np.dtype(dtype).itemsize != x.dtype.itemsize:
        raise ShapeError(f"cannot read the bits of {x.dtype} as {np.dtype(dtype)}, whose width differs")
    return x if x.dtype == dtype else P.Cast(np.dtype(dtype), bitwise=True)(x)


# ---- Broadcasting


def _broadcast_size(a: Size, b: Size) -> Size:
    if a == 1 or b == 1:
        return b if a == 1 else a
    if get_assumptions().decide(a, "==", b, default=True):
        return a if isinstance(a, int) else b if isinstance(b, int) else get_assumptions().resolve(a)
    for candidate, other in (a, b), (b, a):
        if get_assumptions().decide(candidate, "==", 1, default=True):
            return other
    raise ShapeError("needs them equal", a, b)


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(functools.reduce(_broadcast_size, column) for column in columns)


def broadcast_together(*tensors: Value) -> list[Value]:
    if all(x.shape == tensors[0].shape for x in tensors):
        return list(tensors)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return [broadcast_to(x, shape) for x in tensors]


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(shape)
    if x.ndim > len(shape):
        raise ShapeError(f"cannot broadcast rank {x.ndim} to rank {len(shape)}")
    source_shape: list[Size] = []
    for size, target_size in zip(x.shape, shape[len(shape) - x.ndim :], strict=True):
        is_broadcast = size != target_size and (
            size == 1 or not get_assumptions().decide(size, "==", target_size, default=True)
        )
        if is_broadcast and not get_assumptions().decide(size, "==", 1, default=True):
            raise ShapeError(
                f"cannot broadcast {x!r}: the size must be 1 or {get_assumptions().get_hint(target_size)}", size, 1
            )
        source_shape.append(1 if is_broadcast else target_size)
    x = _reshape_unchecked(x, tuple(source_shape))
    if x.shape == shape:
        return x
    return P.Broadcast(shape)(x.inputs[0] if isinstance(x.op, P.Broadcast) else x)


def require_shape(x: Value, shape: Sequence[Size]) -> Value:
    """Return `x` with its sizes expressed as `shape`. Raise ShapeError if the two shapes differ."""
    if x.ndim != len(shape):
        raise ShapeError(f"requires a tensor of rank {len(shape)}, got {x!r}")
    for size, expected in zip(x.shape, shape, strict=True):
        get_assumptions().require(size, "==", expected, "needs them equal")
    return _reshape_unchecked(x, tuple(shape))


# ---- Remaps


def _reshape_unchecked(x: Value, shape: Shape) -> Value:
    """Reshape `x` to `shape`, which the caller has checked to have the same element count."""
    if isinstance(x.op, P.Reshape):
        x = x.inputs[0]
    return x if x.shape == shape else P.Reshape(shape)(x)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """Reshape `x` to `shape`, in which one size may be the literal -1 and is then inferred."""
    shape, element_count = tuple(shape), get_assumptions().resolve(x.size)
    if shape.count(-1) == 1:
        known_count = get_assumptions().resolve(prod(size for size in shape if size != -1))
        if known_count == 0:
            raise ShapeError(f"cannot infer the -1 in shape {list(shape)}, since another size is zero")
        shape = tuple(sizes.floordiv(element_count, known_count) if size == -1 else size for size in shape)
    for size in shape:
        if not get_assumptions().decide(size, ">=", 0, default=True):
            raise ShapeError(f"cannot reshape to a negative size, got shape {list(shape)}", size, 0)
    if not get_assumptions().decide(x.size, "==", prod(shape), default=True):
        raise ShapeError(f"cannot reshape {x!r} to {list(shape)}: the element counts differ", x.size, prod(shape))
    return _reshape_unchecked(x, shape)


def align_to_axis(vector: Value, axis: int, rank: int) -> Value:
    """Reshape `vector` to `rank` axes, with its elements along `axis` and size one along the others."""
    return vector.reshape(*[1] * axis, vector.size, *[1] * (rank - axis - 1))


def expand_to_rank(x: Value, rank: int) -> Value:
    """Prepend axes of size one to `x` until it has `rank` axes, as broadcasting would."""
    return x.reshape(*[1] * (rank - x.ndim), *x.shape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = tuple(map(x.normalise_axis, order))
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"cannot transpose by {list(order)}; expected a permutation of {x.ndim} axes")
    if isinstance(x.op, P.Transpose):
        inner_order = x.op.order
        x, order = x.inputs[0], tuple(inner_order[axis] for axis in order)
    return x if order == tuple(range(x.ndim)) else P.Transpose(order)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != x.normalise_axis(source)]
    order.insert(x.normalise_axis(destination), x.normalise_axis(source))
    return transpose(x, order)


def narrow(x: Value, axis: int, start: Size, extent: Size, step: int = 1) -> Value:
    """Return `extent` elements of `axis`, from `start` and `step` apart. The caller ensures that they are in bounds."""
    axis = x.normalise_axis(axis)
    if (start, step, extent) == (0, 1, x.shape[axis]):
        return x
    return P.Slice(axis, start, step, extent)(x)


def split(x: Value, axis: int, extents: Sequence[Size]) -> list[Value]:
    """Split `axis` of `x` into consecutive slices of `extents`. The caller ensures that they are in bounds."""
    starts = sizes.compute_prefix_sums(extents)
    return [narrow(x, axis, start, extent) for start, extent in zip(starts, extents, strict=False)]


def _normalise_index(index: Size, length: Size) -> Size:
    return index if get_assumptions().decide(index, ">=", 0) else index + length


def slice_axis(x: Value, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Value:
    """Slice `axis` of `x` as Python's `start:stop:step` does."""
    if step == 0:
        raise ShapeError(f"cannot slice axis {axis} with a step of zero")
    if (start, stop, step) == (None, None, 1):
        return x
    length = x.shape[x.normalise_axis(axis)]
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamp_bound(index: Size | None, default: Size) -> Size:
        if isinstance(index, int) and abs(index) >= UNBOUNDED_INDEX:
            return high if index > 0 else low
        return default if index is None else sizes.clamp(_normalise_index(index, length), low, high)

    first, last = (
        (clamp_bound(start, low), clamp_bound(stop, high))
        if step > 0
        else (clamp_bound(start, high), clamp_bound(stop, low))
    )
    distance = sizes.maximum(last - first if step > 0 else first - last, 0)
    if abs(step) >= UNBOUNDED_INDEX:
        return narrow(x, axis, first, sizes.minimum(distance, 1))
    return narrow(x, axis, first, get_assumptions().resolve(sizes.ceildiv(distance, abs(step))), step)


def apply_subscript(x: Value, index: tuple[Any, ...]) -> Value:
    """Return `x[index]` by NumPy's basic indexing. `index` may hold sizes, slices, None and an ellipsis."""
    items: list[Any] = list(index if ... in index else (*index, ...))
    ellipsis_index = items.index(...)
    items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (x.ndim - sum(item is not None for item in items) + 1)
    shape: list[Size] = []
    axis = 0
    for item in items:
        if isinstance(item, slice):
            x = slice_axis(x, axis, item.start, item.stop, item.step or 1)
        elif item is not None:
            position = _normalise_index(item, x.shape[axis])
            get_assumptions().require(position, ">=", 0, f"has index {item} outside axis {axis}")
            get_assumptions().require(x.shape[axis], ">=", position + 1, f"has index {item} outside axis {axis}")
            x = narrow(x, axis, position, 1)
        if item is None or isinstance(item, slice):
            shape.append(1 if item is None else x.shape[axis])
        axis += item is not None
    return _reshape_unchecked(x, tuple(shape))


def count_window_positions(
    spatial_shape: Sequence[Size], window: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> Shape:
    """Return how many complete windows fit along each axis of `spatial_shape`."""
    if not all(step > 0 for step in (*strides, *dilations)):
        raise ShapeError(f"requires positive strides and dilations, got {list(strides)} and {list(dilations)}")
    positions = []
    for size, extent, stride, dilation in zip(spatial_shape, window, strides, dilations, strict=True):
        get_assumptions().require(extent, ">=", 1, "requires a window that is not empty: every size must be at least 1")
        positions.append((size - (extent - 1) * dilation - 1) // stride + 1)
        if not get_assumptions().decide(positions[-1], ">=", 0, default=True):
            message = f"needs an input at least as large as its window {list(window)}, got {list(spatial_shape)}"
            raise ShapeError(message, positions[-1], 0)
    return tuple(positions)


def extract_windows(x: Value, window: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """Return the sliding windows of `x`, [batch, *spatial, channel], as [batch, *positions, *window, channel]."""
    positions = count_window_positions(x.shape[1:-1], window, strides, dilations)
    return P.Windows(positions, tuple(window), tuple(strides), tuple(dilations))(x)


def add_overlaps(
    x: Value, axis: int, window_axis: int, size: Size, stride: int, dilation: int, start: Size = 0
) -> Value:
    """Overlap-add the windows in `x` along one spatial axis, and return `size` pixels from index `start`.

    The pixels replace the window positions on `axis`. `window_axis`, a later axis that indexes within a window, is
    removed. Each pixel gathers from the few windows that can cover it.
    """
    position_count, window_size = x.shape[axis], x.shape[window_axis]
    if not get_assumptions().decide(position_count, ">=", 1, default=True):
        return full((*x.shape[:axis], size, *x.shape[axis + 1 : window_axis], *x.shape[window_axis + 1 :]), 0, x.dtype)
    pixel = (arange(size) + start)[:, None]
    position = pixel / stride - arange((window_size - 1) * dilation // stride + 1)
    offset = pixel - position * stride
    tap = offset / dilation
    is_covered = (position >= 0) & (position < position_count) & (tap < window_size) & equal(tap * dilation, offset)
    shape = [size if other == axis else is_covered.shape[1] if other == window_axis else 1 for other in range(x.ndim)]
    tap, position = (where(is_covered, index, 0).reshape(*shape) for index in (tap, position))
    return where(is_covered.reshape(*shape), gather(x, {axis: position, window_axis: tap}), 0).sum(window_axis)


# ---- Concatenation and indexing


def concat(parts: Sequence[Value], axis: int, extent: Size | None = None) -> Value:
    """Concatenate `parts` along `axis`.

    To rebuild an existing P.Concat, pass its `extent`, so that the result keeps the same symbolic shape.
    """
    first = parts[0]
    axis = first.normalise_axis(axis)
    if any(part.dtype != first.dtype or part.ndim != first.ndim for part in parts):
        raise ShapeError(f"cannot concatenate {', '.join(map(repr, parts))}; expected one dtype and rank")
    parts = [require_shape(part, (*first.shape[:axis], part.shape[axis], *first.shape[axis + 1 :])) for part in parts]
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    extents = [part.shape[axis] for part in parts]
    if len(parts) == 1 and extent in (None, extents[0]):
        return parts[0]
    if extent is None and sizes.is_wide_sum(extents):
        extent = sizes.compute_prefix_sums(extents)[-1]
    return P.Concat(axis, extent)(*parts)


def pad(x: Value, widths: Sequence[tuple[Size, Size]], fill: Operand = 0) -> Value:
    """Add (before, after) elements of `fill` to each axis."""
    for axis, (before, after) in reversed(list(enumerate(widths))):
        x = pad_axis(x, axis, before, after, fill)
    return x


def pad_axis(x: Value, axis: int, before: Size, after: Size, fill: Operand = 0) -> Value:
    """Add elements of `fill` at the two ends of one axis."""
    if (before, after) == (0, 0):
        return x
    axis = x.normalise_axis(axis)
    head, tail = (full((*x.shape[:axis], n, *x.shape[axis + 1 :]), fill, x.dtype) for n in (before, after))
    return concat([head, x, tail], axis)


def gather(table: Value, indices: dict[int, Value]) -> Value:
    """Index `table` by `indices`, which maps axes to index tensors. All have the rank of `table`, and broadcast."""
    if not all(is_integer(index.dtype) and index.ndim == table.ndim for index in indices.values()):
        raise ShapeError(f"requires integer indices of rank {table.ndim}, got {', '.join(map(repr, indices.values()))}")
    other_sizes = [1 if axis in indices else size for axis, size in enumerate(table.shape)]
    shape = broadcast_shapes(other_sizes, *(index.shape for index in indices.values()))
    table = broadcast_to(table, [table.shape[axis] if axis in indices else size for axis, size in enumerate(shape)])
    return P.Gather(tuple(indices))(table, *(broadcast_to(index, shape) for index in indices.values()))


def take(table: Value, index: Value, axis: int) -> Value:
    """Select the elements at `index` along `axis` of `table`, as `np.take` does."""
    axis = table.normalise_axis(axis)
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    if index.size == 1 and index.is_constant:
        selected = table[(*[slice(None)] * axis, *index.read_sizes())]
    else:
        selected = gather(table, {axis: align_to_axis(index, axis, table.ndim)})
    return selected.reshape(*before, *index.shape, *after)


# ---- Reductions


def normalise_axes(x: Value, axes: Axes) -> tuple[int, ...]:
    return tuple(
        sorted({*map(x.normalise_axis, range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes)})
    )


def reduce(name: str, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    axes = normalise_axes(x, axes)
    if non_unit_axes := tuple(axis for axis in axes if x.shape[axis] != 1):
        x = P.Reduce(name, non_unit_axes)(x)
    return (
        x if keepdims else _reshape_unchecked(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))
    )


def matmul(a: Value, b: Value, multiply: values.Primitive | None = None) -> Value:
    """Multiply as `np.matmul` does. `multiply` replaces P.MatMul with another primitive of the same shapes."""
    if (multiply is None and a.dtype != b.dtype) or not a.ndim or not b.ndim:
        raise ShapeError(f"cannot multiply {a!r} by {b!r}; expected the same dtype and ranks of at least 1")
    multiply = multiply or P.MatMul()
    if b.ndim == 1:
        return matmul(a, b[:, None], multiply)[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b, multiply)[..., 0, :]
    *_, reduction_size, column_count = b.shape
    a = require_shape(a, (*a.shape[:-1], reduction_size))
    if b.ndim == 2:
        return multiply(a.reshape(prod(a.shape[:-1]), reduction_size), b).reshape(*a.shape[:-1], column_count)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return multiply(broadcast_to(a, batch + a.shape[-2:]), broadcast_to(b, batch + b.shape[-2:]))
