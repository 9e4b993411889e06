"""Views, which map each element of a tensor to an offset in a flat buffer.

An axis is a nest of (extent, stride) modes rather than one stride, so merging axes always works, even after a transpose
or a broadcast. An operation returns None when no view can express its result.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from kernelrt.graph.sizes import Shape, Size, divide_exactly, prod


class Mode(NamedTuple):
    extent: Size
    stride: Size


type Axis = tuple[Mode, ...]
"""The modes of one axis, outermost first. An axis of size one has no modes."""


def coalesce_modes(modes: Iterable[Mode]) -> Axis:
    """Return the shortest nest that visits the same offsets as `modes`, in the same order."""
    nest: list[Mode] = []
    for mode in modes:
        if nest and mode.extent != 1 and nest[-1].stride == mode.extent * mode.stride:
            nest[-1] = Mode(nest[-1].extent * mode.extent, mode.stride)
        elif mode.extent != 1:
            nest.append(mode)
    return tuple(nest)


def create_strided_axis(extent: Size, stride: Size) -> Axis:
    return coalesce_modes([Mode(extent, stride)])


@attrs.frozen
class View:
    """The addressing of a tensor in a flat buffer. Offsets and strides are in elements, not bytes."""

    axes: tuple[Axis, ...]
    offset: Size = 0

    @staticmethod
    def create_contiguous(shape: Shape, stride: Size = 1, offset: Size = 0) -> View:
        axes = []
        for extent in reversed(shape):
            axes.append(create_strided_axis(extent, stride))
            stride *= extent
        return View(tuple(reversed(axes)), offset)

    @property
    def shape(self) -> Shape:
        return tuple(prod(mode.extent for mode in axis) for axis in self.axes)

    @property
    def modes(self) -> Axis:
        return coalesce_modes(mode for axis in self.axes for mode in axis)

    def covers_buffer(self, element_count: Size) -> bool:
        """Return whether this view visits all `element_count` elements of a buffer once, in order."""
        return self.offset == 0 and self.modes == create_strided_axis(element_count, 1)

    def get_stride(self, axis: int) -> Size | None:
        """Return the stride of `axis`: zero if it is broadcast or has size one, and None if it has several modes."""
        modes = self.axes[axis]
        return None if len(modes) > 1 else modes[0].stride if modes else 0

    def transpose(self, order: Sequence[int]) -> View:
        return View(tuple(self.axes[axis] for axis in order), self.offset)

    def broadcast(self, shape: Shape) -> View:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return View(
            tuple(axis or create_strided_axis(extent, 0) for axis, extent in zip(axes, shape, strict=True)), self.offset
        )

    def reshape(self, shape: Shape) -> View | None:
        modes = list(self.modes)
        axes: list[Axis] = []
        while len(modes) > 1 and len(axes) < len(shape) - 1 and 0 not in shape:
            axis = _pop_innermost_modes(modes, shape[-1 - len(axes)])
            if axis is None:
                return None
            axes.insert(0, axis)
        outer = shape[: len(shape) - len(axes)]
        if len(modes) > 1 and 0 not in shape:
            return View((tuple(modes), *axes), self.offset) if outer else None
        return View((*View.create_contiguous(outer, modes[0].stride if modes else 1).axes, *axes), self.offset)

    def slice(self, axis: int, start: Size, step: Size, extent: Size) -> View | None:
        stride = self.get_stride(axis)
        if stride is None:
            return None
        axes = (*self.axes[:axis], create_strided_axis(extent, stride * step), *self.axes[axis + 1 :])
        return View(axes, self.offset + start * stride)

    def __str__(self) -> str:
        axes = ("·".join(f"{mode.extent}:{mode.stride}" for mode in axis) or "1" for axis in self.axes)
        return f"[{', '.join(axes)}]" + (f"+{self.offset}" if self.offset != 0 else "")


def _pop_innermost_modes(modes: list[Mode], element_count: Size) -> Axis | None:
    """Remove and return the innermost `modes` that span `element_count` elements, splitting one if necessary.

    Return None if the extents do not divide evenly.
    """
    popped: list[Mode] = []
    while element_count != 1:
        if not modes:
            return None
        extent, stride = modes.pop()
        if (remaining := divide_exactly(element_count, extent)) is not None:
            popped.insert(0, Mode(extent, stride))
            element_count = remaining
        elif (outer_extent := divide_exactly(extent, element_count)) is not None:
            modes.append(Mode(outer_extent, stride * element_count))
            return (Mode(element_count, stride), *popped)
        else:
            return None
    return tuple(popped)
