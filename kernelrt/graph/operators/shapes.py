"""Operators that create or rearrange tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelrt.dtypes import FLOAT32, INT64, OBJECT, is_float
from kernelrt.graph import primitives as P
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value, read_sizes_together
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import Ints, onnx_op, read_literals, read_sizes
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import prod
from kernelrt.graph.weights import Weight


@onnx_op()
def Identity(x: Value) -> Value:
    return x


@onnx_op()
def Constant(**attributes: Any) -> Value:
    ((key, value),) = attributes.items()
    if isinstance(value, Weight):
        return P.create_constant(value)
    return P.create_constant(np.array(value, FLOAT32 if "float" in key else INT64 if "int" in key else OBJECT))


@onnx_op()
def ConstantOfShape(shape: Value, *, value: Weight | None = None) -> Value:
    return F.full(shape.read_sizes(), np.float32(0) if value is None else value.read())


@onnx_op()
def Range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    start, limit, delta = (widen_tensor(x.reshape()) for x in (start, limit, delta))
    if all(map(_is_integral, (start, limit, delta))):
        distance, step = limit.astype(INT64) - start.astype(INT64), delta.astype(INT64)
        read_sizes_together(distance, step)
        (length,), (stride,) = distance.read_sizes(), step.read_sizes()
        get_assumptions().require(stride, "!=", 0, "requires delta != 0")
        count = -sizes.floordiv(-length, stride) if stride != 1 else length
    else:
        (count,) = F.apply_elementwise("ceil", (limit - start) / delta).astype(INT64).read_sizes()
        get_assumptions().require(
            count, ">=", -F.UNBOUNDED_INDEX, "requires start, limit and delta that yield a finite element count"
        )
    return (start + F.arange(sizes.maximum(count, 0)).astype(start.dtype) * delta).astype(dtype)


def _is_integral(x: Value) -> bool:
    """Return whether the scalar `x` is known to have an integer value, as a size cast to float does."""
    scalar = P.get_uniform_scalar(x)
    return not is_float(x.dtype) or isinstance(x.op, P.Sizes) or (scalar is not None and scalar % 1 == 0)


@onnx_op()
def Shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return F.to_tensor(x.shape[start:end], INT64)


@onnx_op()
def Size(x: Value) -> Value:
    return F.to_tensor(x.size, INT64)


@onnx_op()
def Reshape(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    def resolve_size(axis: int, size: sizes.Size) -> sizes.Size:
        if get_assumptions().decide(size, "==", -1):
            return -1
        is_copied = (
            not allowzero and axis < x.ndim and size != x.shape[axis] and get_assumptions().decide(size, "==", 0)
        )
        return x.shape[axis] if is_copied else size

    return x.reshape(*itertools.starmap(resolve_size, enumerate(read_sizes(shape))))


@onnx_op()
def Flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else x.normalise_axis(axis)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@onnx_op()
def Squeeze(x: Value, axes: Ints | None = None) -> Value:
    # An empty attribute counts as absent, but an empty input does not.
    if not isinstance(axes, Value) and not axes:
        return x.reshape(*(size for size in x.shape if not get_assumptions().decide(size, "==", 1)))
    dropped = F.normalise_axes(x, read_literals(axes))
    x = F.require_shape(x, [1 if axis in dropped else size for axis, size in enumerate(x.shape)])
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@onnx_op()
def Unsqueeze(x: Value, axes: Ints) -> Value:
    added = read_literals(axes)
    rank, input_sizes = x.ndim + len(added), iter(x.shape)
    positions = {axis % rank for axis in added if -rank <= axis < rank}
    if len(positions) != len(added):
        raise ShapeError(f"requires distinct axes from {-rank} to {rank - 1}, got axes={added}")
    return x.reshape(*[1 if axis in positions else next(input_sizes) for axis in range(rank)])


@onnx_op()
def Transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return F.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@onnx_op()
def Expand(x: Value, shape: Value) -> Value:
    for size in shape.read_sizes():
        get_assumptions().require(size, ">=", 0, "requires a shape with no negative size")
    return F.broadcast_to(x, F.broadcast_shapes(x.shape, shape.read_sizes()))


@onnx_op()
def Concat(*parts: Value, axis: int = 1) -> Value:
    """Concatenate `parts`. As in ONNX Runtime, a part of length 0 on `axis` may have any sizes on the other axes."""
    axis, assumptions = parts[0].normalise_axis(axis), get_assumptions()
    if any(part.dtype != parts[0].dtype or part.ndim != parts[0].ndim for part in parts):
        # `F.concat` raises the error for mismatched types.
        return F.concat(parts, axis)
    reference = next((part for part in parts if assumptions.get_hint(part.shape[axis]) != 0), parts[0])

    def is_ignored(part: Value) -> bool:
        length = part.shape[axis]
        if part is reference or assumptions.get_hint(length) != 0:
            return False
        # Only a mismatch adds a guard, so an empty cache of the right batch shares the variant of a filled one.
        pairs = zip(part.shape, reference.shape, strict=True)
        has_mismatch = any(assumptions.get_hint(a - b) for index, (a, b) in enumerate(pairs) if index != axis)
        return length == 0 or (has_mismatch and assumptions.decide(length, "==", 0))

    return F.concat([part for part in parts if not is_ignored(part)], axis)


@onnx_op()
def Split(x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node) -> list[Value]:
    length, count = x.shape[x.normalise_axis(axis)], len(node.outputs)
    if num_outputs not in (0, count):
        raise ShapeError(f"has {count} outputs, but num_outputs is {num_outputs}")
    if split is None and not num_outputs:
        get_assumptions().require(length % count, "==", 0, f"requires an axis that divides into {count} equal parts")
        extents = [length // count] * count
    elif split is None:
        part_size = sizes.ceildiv(length, count)
        extents = [sizes.clamp(length - i * part_size, 0, part_size) for i in range(count)]
    else:
        extents = read_sizes(split)
        if len(extents) != count:
            raise ShapeError(f"has {count} outputs, but split has {len(extents)} sizes")
        return split_checked(x, axis, extents)
    return F.split(x, axis, extents)


def split_checked(x: Value, axis: int, extents: Sequence[sizes.Size]) -> list[Value]:
    """Split `x` along `axis` into `extents`, after checking that they are non-negative and cover the axis."""
    total = sizes.compute_prefix_sums(extents)[-1]
    get_assumptions().require(
        total, "==", x.shape[x.normalise_axis(axis)], f"requires split sizes that add up to the size of axis {axis}"
    )
    for extent in extents:
        get_assumptions().require(extent, ">=", 0, "requires split sizes >= 0")
    return F.split(x, axis, extents)


@onnx_op()
def Slice(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    read_sizes_together(starts, ends, axes, steps)
    bounds = list(zip(read_sizes(starts), read_sizes(ends), strict=True))
    sliced_axes = range(len(bounds)) if axes is None else read_literals(axes)
    if len(F.normalise_axes(x, sliced_axes)) != len(sliced_axes):
        raise ShapeError(f"cannot slice an axis twice, got axes={list(sliced_axes)}")
    strides = (
        [1] * len(bounds)
        if steps is None
        else [get_assumptions().specialise(_clamp_far_index(step)) for step in read_sizes(steps)]
    )
    for axis, (start, stop), step in zip(sliced_axes, bounds, strides, strict=True):
        # With a negative step and a start before the first element, ONNX selects that element and Python selects none.
        first = (
            _clamp_far_index(start)
            if step > 0
            else sizes.maximum(_clamp_far_index(start), -x.shape[x.normalise_axis(axis)])
        )
        x = F.slice_axis(x, axis, first, _clamp_far_index(stop), step)
    return x


def _clamp_far_index(index: sizes.Size) -> sizes.Size:
    """Clamp an `index` read from a tensor if it is near the limits of int64, where arithmetic would overflow."""
    is_read = any(symbol.signed for symbol in sizes.get_symbols(index))
    if is_read and abs(get_assumptions().get_hint(index) or 0) >= F.UNBOUNDED_INDEX:
        return get_assumptions().specialise(sizes.clamp(index, -F.UNBOUNDED_INDEX, F.UNBOUNDED_INDEX))
    return index


@onnx_op(since=6)
def Tile(x: Value, repeats: Value) -> Value:
    counts = F.require_shape(repeats, [x.ndim]).read_sizes()
    for count in counts:
        get_assumptions().require(count, ">=", 0, "requires repeats >= 0")
    pairs = list(zip(counts, x.shape, strict=True))
    expanded = x.reshape(*itertools.chain(*((1, size) for size in x.shape)))
    return F.broadcast_to(expanded, [*itertools.chain(*pairs)]).reshape(*map(prod, pairs))


def _compute_diagonal_offsets(x: Value) -> Value:
    """Return the column index minus the row index for each position in the last two axes of `x`."""
    rows, columns = x.shape[x.normalise_axis(-2) :]
    return F.arange(columns) - F.arange(rows)[:, None]


@onnx_op()
def Trilu(x: Value, k: Value | int = 0, *, upper: int = 1) -> Value:
    diagonals, offset = _compute_diagonal_offsets(x), F.to_tensor(k).astype(INT64).reshape()
    return F.where(diagonals >= offset if upper else diagonals <= offset, x, 0)


@onnx_op()
def EyeLike(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    is_diagonal = F.require_shape(F.equal(_compute_diagonal_offsets(x), k), x.shape)
    return is_diagonal.astype(x.dtype if dtype is None else to_numpy_dtype(dtype))


def _get_block_permutation(mode: str, blocksize: int) -> tuple[int, ...]:
    """Return the permutation of [batch, channel, row, row in block, column, column in block] for SpaceToDepth."""
    if mode not in ("DCR", "CRD") or blocksize < 1:
        raise ShapeError(f"requires mode DCR or CRD and blocksize >= 1, got mode={mode!r} and blocksize={blocksize}")
    return (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)


@onnx_op()
def SpaceToDepth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    order, (batch, channels, height, width) = _get_block_permutation(mode, blocksize), x.shape
    for size in height, width:
        get_assumptions().require(
            size % blocksize, "==", 0, f"requires a height and width that are multiples of blocksize={blocksize}"
        )
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return F.transpose(blocks, order).reshape(batch, channels * blocksize**2, height // blocksize, width // blocksize)


@onnx_op()
def DepthToSpace(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    order, (batch, channels, height, width) = _get_block_permutation(mode, blocksize), x.shape
    shape = (batch, channels // blocksize**2, height, blocksize, width, blocksize)
    get_assumptions().require(
        channels % blocksize**2,
        "==",
        0,
        f"requires a channel count that is a multiple of the square of blocksize={blocksize}",
    )
    blocks = F.transpose(x.reshape(*(shape[axis] for axis in order)), P.Transpose(order).get_inverse().order)
    return blocks.reshape(*shape[:2], height * blocksize, width * blocksize)
