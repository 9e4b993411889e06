"""Blocked layouts: the pad, reshape and transpose that convert a tensor to a device's storage format."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from kernelrt.graph import primitives as P
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import Scope
from kernelrt.graph.core.value import Value
from kernelrt.graph.sizes import Shape, Size, ceildiv, round_up


@attrs.frozen
class Layout:
    """A storage format that zero-pads each of `blocked_axes`, splits it into (block, element), and then transposes."""

    name: str
    block_size: int
    blocked_axes: tuple[int, ...]
    order: tuple[int, ...]
    """The permutation of the axes after splitting."""
    merged_axis_count: int = 1
    """How many leading axes of the stored tensor the device presents as a single axis."""

    @property
    def rank(self) -> int:
        return len(self.order) - len(self.blocked_axes)

    def get_transposed_layout(self, order: Sequence[int]) -> Layout:
        """Return the layout that stores `x.transpose(*order)` in the same bytes as this layout stores `x`."""
        parts = [(axis, part) for axis in range(self.rank) for part in range(1 + (axis in self.blocked_axes))]
        permuted = sorted(parts, key=lambda part: order.index(part[0]))
        blocked_axes = tuple(sorted(map(order.index, self.blocked_axes)))
        return attrs.evolve(
            self, blocked_axes=blocked_axes, order=tuple(permuted.index(parts[axis]) for axis in self.order)
        )

    def _split_shape(self, shape: Shape, broadcast_axes: Sequence[int] = ()) -> list[Size]:
        def split_axis(axis: int, size: Size) -> Shape:
            return (
                (size,)
                if axis not in self.blocked_axes
                else (1, 1)
                if axis in broadcast_axes
                else (ceildiv(size, self.block_size), self.block_size)
            )

        return [part for axis, size in enumerate(shape) for part in split_axis(axis, size)]

    def get_stored_shape(self, shape: Shape) -> Shape:
        return tuple(map(self._split_shape(shape).__getitem__, self.order))

    def arrange(self, x: Value, broadcast_axes: Sequence[int] = ()) -> Value:
        """Convert `x` to this layout.

        The `broadcast_axes` have size one and are not padded, so they still broadcast.
        """
        padded = set(self.blocked_axes).difference(broadcast_axes)
        widths = [(0, round_up(size, self.block_size) - size if a in padded else 0) for a, size in enumerate(x.shape)]
        return F.pad(x, widths).reshape(*self._split_shape(x.shape, broadcast_axes)).transpose(*self.order)

    def restore(self, stored: Value, shape: Shape) -> Value:
        """Convert `stored` from this layout back to a tensor of `shape`."""
        padded_shape = [
            round_up(size, self.block_size) if axis in self.blocked_axes else size for axis, size in enumerate(shape)
        ]
        x = stored.transpose(*P.Transpose(self.order).get_inverse().order).reshape(*padded_shape)
        return functools.reduce(lambda x, axis: F.narrow(x, axis, 0, shape[axis]), self.blocked_axes, x)

    def arrange_array(self, array: np.ndarray) -> np.ndarray:
        stored = evaluate_on_array(self.arrange, array.astype(array.dtype.newbyteorder("="), copy=False))
        return stored.reshape(
            math.prod(stored.shape[: self.merged_axis_count]), *stored.shape[self.merged_axis_count :]
        )

    def restore_array(self, stored: np.ndarray, shape: Shape) -> np.ndarray:
        return evaluate_on_array(lambda x: self.restore(x.reshape(*self.get_stored_shape(shape)), shape), stored)

    def create_element_mask(self, shape: Shape) -> Value | None:
        """Return a mask that is false in the padding of a stored tensor of logical `shape`, or None if it has none.

        The mask broadcasts against the stored tensor.
        """
        masks = []
        for axis in (axis for axis in self.blocked_axes if shape[axis] % self.block_size != 0):
            index_shape = [round_up(size, self.block_size) if other == axis else 1 for other, size in enumerate(shape)]
            indices = F.arange(index_shape[axis]).reshape(
                *self._split_shape(tuple(index_shape), [a for a in self.blocked_axes if a != axis])
            )
            masks.append(indices.transpose(*self.order) < shape[axis])
        return functools.reduce(operator.and_, masks) if masks else None


def evaluate_on_array(function: Callable[[Value], Value], array: np.ndarray) -> np.ndarray:
    """Apply `function`, which maps a value to a value, to `array` with the NumPy reference implementations."""
    with Scope().activate():
        feeds = {P.Input(0, array.dtype, array.shape)(): array}
        return constant_folding.evaluate([function(*feeds)], feeds)[0]
