"""Sequences, maps and optionals. A container's value has the dtype OBJECT and no axes, and never reaches a kernel.

A container that lowering builds refers to its inputs, and is eliminated if only its items are read. Otherwise
`evaluate` builds it from the arrays of `list_parts`, without reading their elements. A non-empty optional is
represented by its content.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.graph.core.basic.leaves import Input
from kernelrt.graph.core.scope import get_current_scope
from kernelrt.graph.core.value import Primitive, Value
from kernelrt.graph.shape_constraints import ShapeError

MAX_CHILD_COUNT = 32
"""The fan-out of a sequence's B-tree. An insertion or erasure copies this many references for each level."""


class Map(dict[Any, Any]):
    """A map input, with the dtype that the model declares for its values."""

    def __init__(self, entries: Mapping[Any, Any], dtype: np.dtype | None) -> None:
        super().__init__(entries)
        self.dtype = dtype


@attrs.frozen
class ContainerInput(Input):
    """A sequence or a map in an input slot, whose contents are unknown to lowering."""


@attrs.frozen
class Container(Primitive):
    def __call__(self, *inputs: Value) -> Value:
        """Create the value without constant folding, since only an array can be a constant."""
        return Value(self, inputs, OBJECT, (), get_current_scope().origins)


@attrs.frozen
class EmptyOptional(Container):
    """An empty optional."""

    def evaluate(self, *arrays: np.ndarray) -> Any:
        return None


@attrs.frozen
class Items(Container):
    """A sequence as a persistent B-tree, so that a modified copy shares all but O(log n) nodes with the original.

    The inputs of a leaf are tensors, and those of any other node are Items.
    """

    item_count: int

    def evaluate(self, *arrays: np.ndarray) -> Any:
        return list(arrays)


@attrs.frozen
class SplitSequence(Container):
    """The sequence of a tensor's slices of `length` along `axis`, whose count may vary. The last may be shorter."""

    axis: int
    length: int
    keeps_axis: bool

    def __call__(self, *inputs: Value) -> Value:
        _check_tensors(inputs)
        return super().__call__(*inputs)

    def evaluate(self, *arrays: np.ndarray) -> Any:
        (x,), before = arrays, (slice(None),) * self.axis
        starts = range(0, x.shape[self.axis], self.length)
        return [x[(*before, slice(start, start + self.length) if self.keeps_axis else start, ...)] for start in starts]


def is_container(value: Value) -> bool:
    return isinstance(value.op, Container | ContainerInput)


def list_parts(container: Value) -> list[Value]:
    """Return the tensors that the container's `evaluate` takes, in order."""
    if _is_leaf(container):
        return list(container.inputs)
    return [part for child in container.inputs for part in list_parts(child)]


def create_sequence(items: Sequence[Value]) -> Value:
    _check_tensors(items)
    return _create_root(_create_nodes(items))


def count_items(node: Value) -> int:
    """Return the length of `node` if it is an Items, or 1 if it is a tensor."""
    return node.op.item_count if isinstance(node.op, Items) else 1


def get_item(sequence: Value, index: int) -> Value:
    """Return the item of an Items at a non-negative `index`."""
    while not _is_leaf(sequence):
        child_index, index = _find_child(sequence, index)
        sequence = sequence.inputs[child_index]
    return sequence.inputs[index]


def insert_item(sequence: Value, index: int, item: Value) -> Value:
    _check_tensors([item])
    return _create_root(_splice_items(sequence, index, 0, [item]))


def erase_item(sequence: Value, index: int) -> Value:
    return _create_root(_splice_items(sequence, index, 1, []))


def _check_tensors(items: Sequence[Value]) -> None:
    if any(map(is_container, items)):
        raise ShapeError("can only make a sequence of tensors, got a sequence, map or empty optional as an item")


def _is_leaf(node: Value) -> bool:
    return not node.inputs or not isinstance(node.inputs[0].op, Items)


def _find_child(node: Value, index: int) -> tuple[int, int]:
    """Return the index of the child that holds item `index`, and the item's index within that child."""
    child_index = 0
    while child_index + 1 < len(node.inputs) and index >= (item_count := count_items(node.inputs[child_index])):
        child_index, index = child_index + 1, index - item_count
    return child_index, index


def _splice_items(node: Value, index: int, erase_count: int, new_items: Sequence[Value]) -> list[Value]:
    """Return the nodes that replace `node` after the splice: none if it became empty, and two if it overflowed."""
    children = list(node.inputs)
    if _is_leaf(node):
        children[index : index + erase_count] = new_items
    else:
        child_index, index = _find_child(node, index)
        children[child_index : child_index + 1] = _splice_items(children[child_index], index, erase_count, new_items)
    return _create_nodes(children)


def _create_nodes(children: Sequence[Value]) -> list[Value]:
    """Distribute `children` evenly over as few nodes as possible."""
    node_count = math.ceil(len(children) / MAX_CHILD_COUNT)
    batches = itertools.batched(children, math.ceil(len(children) / node_count), strict=False) if children else ()
    return [Items(sum(map(count_items, batch)))(*batch) for batch in batches]


def _create_root(nodes: list[Value]) -> Value:
    while len(nodes) > 1:
        nodes = _create_nodes(nodes)
    return nodes[0] if nodes else Items(0)()
