"""Sequences and optionals. If lowering knows a sequence's items, operators on it have no run-time cost."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernelrt.dtypes import INT64
from kernelrt.errors import InputError
from kernelrt.graph import sizes
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import KernelGraph, Node
from kernelrt.graph.operators.control_flow import create_body
from kernelrt.graph.operators.registry import HostCall, onnx_op
from kernelrt.graph.operators.shapes import split_checked
from kernelrt.graph.primitives import containers
from kernelrt.graph.primitives.containers import EmptyOptional, Items, SplitSequence, is_container
from kernelrt.graph.shape_constraints import ShapeError

MAX_LISTED_SLICES = 256
"""Each slice that lowering lists may become a task, and beyond a few hundred the host concatenates them faster."""


def _count_slices(split: SplitSequence, x: Value) -> sizes.Size:
    return get_assumptions().resolve(sizes.ceildiv(x.shape[split.axis], split.length))


def _get_slice(x: Value, axis: int, length: sizes.Size, position: sizes.Size, keeps_axis: bool = True) -> Value:
    start = position * length
    part = F.narrow(x, axis, start, 1 if length == 1 else sizes.minimum(length, x.shape[axis] - start))
    return part if keeps_axis else part.reshape(*x.shape[:axis], *x.shape[axis + 1 :])


def _to_items(sequence: Value) -> Value | None:
    """Return the sequence as an Items, or None if lowering does not know its items."""
    match sequence:
        case Value(Items()):
            return sequence
        case Value(SplitSequence() as op, (x,)) if (
            isinstance(count := _count_slices(op, x), int) and count <= MAX_LISTED_SLICES
        ):
            return containers.create_sequence(
                [_get_slice(x, op.axis, op.length, i, op.keeps_axis) for i in range(count)]
            )
    if not is_container(sequence) or isinstance(sequence.op, EmptyOptional):
        raise ShapeError(f"requires a sequence, got {'an empty optional' if is_container(sequence) else 'a tensor'}")
    return None


def _normalise_index(position: Any, count: int, may_be_end: bool = False) -> int:
    """Return `position` as a non-negative index into `count` items.

    None selects the last item or, if `may_be_end` is true, the index after it.
    """
    index = count - (not may_be_end) if position is None else int(position.item())
    if not -count <= index < count + may_be_end:
        raise ShapeError(f"has position {index} outside a sequence of {count} items")
    return index + count if index < 0 else index


def _apply_at_position(
    on_values: Callable[..., Value],
    on_arrays: Callable[..., Any],
    sequence: Value,
    position: Value | None,
    *others: Value,
    may_be_end: bool = False,
) -> Value | HostCall:
    """Call `on_values(items, index, *others)` if the items and `position` are known, else `on_arrays` on the host."""

    def run_on_host(
        arrays: list[np.ndarray], position_array: np.ndarray | None, *other_arrays: np.ndarray
    ) -> list[Any]:
        return [on_arrays(arrays, _normalise_index(position_array, len(arrays), may_be_end), *other_arrays)]

    items = _to_items(sequence)
    if items is None or (position is not None and constant_folding.get_known_elements(position) is None):
        return HostCall(run_on_host, [sequence, position, *others])
    index = _normalise_index(None if position is None else position.numpy(), containers.count_items(items), may_be_end)
    return on_values(items, index, *others)


@onnx_op(since=11)
def SequenceEmpty(*, dtype: int = 1) -> Value:
    return containers.create_sequence([])


@onnx_op(since=11)
def SequenceConstruct(*items: Value) -> Value:
    return containers.create_sequence(items)


def _split_unevenly(x: Value, split: Value, axis: int) -> Value | HostCall:
    def split_array(array: np.ndarray, lengths: np.ndarray) -> list[list[np.ndarray]]:
        if (lengths < 0).any() or lengths.sum() != array.shape[axis]:
            raise ShapeError(
                f"requires split sizes >= 0 that add up to {array.shape[axis]}, got "
                f"split={np.array2string(lengths, separator=', ', threshold=16)}"
            )
        return [np.split(array, lengths.cumsum(), axis)[:-1]]

    if not isinstance(split.size, int) or split.size > MAX_LISTED_SLICES:
        return HostCall(split_array, [x, split])
    return containers.create_sequence(split_checked(x, axis, split.read_sizes()))


@onnx_op(since=11)
def SplitToSequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value | HostCall:
    axis = x.normalise_axis(axis)
    if split is not None and split.ndim:
        return _split_unevenly(x, split, axis)
    (length,) = [1] if split is None else split.read_sizes()
    get_assumptions().require(length, ">=", 1, "requires split >= 1")
    if isinstance(length, int):
        # ONNX ignores keepdims if split is provided, but PyTorch exports `unbind` as split=1 with keepdims=0.
        return SplitSequence(axis, length, length > 1 or bool(keepdims))(x)
    # A symbolic length was computed from the axis size to yield a fixed number of slices.
    count = get_assumptions().specialise(sizes.ceildiv(x.shape[axis], length))
    return containers.create_sequence([_get_slice(x, axis, length, position) for position in range(count)])


@onnx_op(since=11)
def SequenceLength(sequence: Value) -> Value | HostCall:
    if isinstance(sequence.op, SplitSequence):
        return F.to_tensor(_count_slices(sequence.op, sequence.inputs[0]), INT64)
    if (items := _to_items(sequence)) is not None:
        return F.to_tensor(containers.count_items(items), INT64)
    return HostCall(lambda arrays: [np.array(len(arrays), INT64)], [sequence])


@onnx_op(since=11)
def SequenceAt(sequence: Value, position: Value) -> Value | HostCall:
    if isinstance(op := sequence.op, SplitSequence):
        (x,), (index,) = sequence.inputs, position.read_sizes()
        index = index if get_assumptions().decide(index, ">=", 0) else index + _count_slices(op, x)
        get_assumptions().require(index, ">=", 0, "has a position outside its sequence")
        get_assumptions().require(_count_slices(op, x), ">=", index + 1, "has a position outside its sequence")
        return _get_slice(x, op.axis, op.length, index, op.keeps_axis)
    return _apply_at_position(containers.get_item, operator.getitem, sequence, position)


@onnx_op(since=11)
def SequenceInsert(sequence: Value, item: Value, position: Value | None = None) -> Value | HostCall:
    def insert_array(arrays: list[np.ndarray], index: int, array: np.ndarray) -> list[np.ndarray]:
        return [*arrays[:index], array, *arrays[index:]]

    return _apply_at_position(containers.insert_item, insert_array, sequence, position, item, may_be_end=True)


@onnx_op(since=11)
def SequenceErase(sequence: Value, position: Value | None = None) -> Value | HostCall:
    def erase_array(arrays: list[np.ndarray], index: int) -> list[np.ndarray]:
        return arrays[:index] + arrays[index + 1 :]

    return _apply_at_position(containers.erase_item, erase_array, sequence, position)


@onnx_op(since=11)
def ConcatFromSequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value | HostCall:
    if (known := _to_items(sequence)) is None:
        return HostCall(
            lambda arrays: [np.stack(arrays, axis) if new_axis else np.concatenate(arrays, axis)], [sequence]
        )
    if not (items := containers.list_parts(known)):
        raise ShapeError("cannot concatenate an empty sequence")
    return F.concat([F.move_axis(item[None], 0, axis) for item in items] if new_axis else items, axis)


@onnx_op(since=17)
def SequenceMap(*inputs: Value, body: KernelGraph, captured: Mapping[str, Value]) -> HostCall:
    is_mapped = [*map(is_container, inputs)]
    subgraph, captured_inputs = create_body(body, [None] * len(inputs), captured)

    def map_sequence(run_body: Callable[..., list[Any]], *contents: Any) -> list[list[Any]]:
        count, captured_arrays = len(contents[0]), contents[len(is_mapped) :]
        columns = (x if is_sequence else [x] * count for x, is_sequence in zip(contents, is_mapped, strict=False))
        rows = [run_body(*row, *captured_arrays) for row in zip(*columns, strict=True)]
        return [[row[index] for row in rows] for index in range(len(body.outputs))]

    return HostCall(map_sequence, [*inputs, *captured_inputs], [subgraph])


@onnx_op(since=15)
def Optional(content: Value | None = None, *, type: Any = None) -> Value:
    return EmptyOptional()() if content is None else content


@onnx_op(since=15)
def OptionalHasElement(optional: Value | None = None) -> Value:
    return F.to_tensor(np.array(optional is not None and not isinstance(optional.op, EmptyOptional)))


@onnx_op(since=15)
def OptionalGetElement(optional: Value, *, node: Node) -> Value:
    if isinstance(optional.op, EmptyOptional):
        raise InputError(f"node {node.name!r} requires the content of an optional that is empty")
    return optional
