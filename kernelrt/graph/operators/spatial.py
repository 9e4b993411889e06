"""Window geometry and layout conversions for image operators.

These operators compute in channels-last layout, between two transposes that cancel those of adjacent operators.
"""

from collections.abc import Sequence

import attrs

from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Operand, Value
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

MIN_WIDE_WINDOW = 16
"""From this window size, computing the overhang past the input can cost more than a variant without it."""


def to_channels_last(x: Value) -> Value:
    return F.move_axis(x, 1, -1)


def to_channels_first(x: Value) -> Value:
    return F.move_axis(x, -1, 1)


@attrs.frozen
class Geometry:
    """The parameters of a window that slides over the spatial axes."""

    window: tuple[Size, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    overhang: tuple[Size, ...]
    """How far a pool's last window reaches past the padding, with `ceil_mode` or an input shorter than the window."""

    @staticmethod
    def from_attributes(
        x: Value,
        kernel_shape: Sequence[Size],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> Geometry:
        rank = x.ndim - 2
        strides, dilations, pads = tuple(strides or [1] * rank), tuple(dilations or [1] * rank), pads or [0] * 2 * rank
        if rank < 1 or {len(kernel_shape), len(strides), len(dilations), len(pads) / 2} != {rank}:
            raise ShapeError(
                "requires at least one spatial axis, and for each a kernel size, a stride, a dilation and two pads, "
                f"got {rank} spatial axes, {len(kernel_shape)} kernel sizes, {len(strides)} strides, {len(dilations)} "
                f"dilations and {len(pads)} pads"
            )
        if min(strides + dilations) < 1 or min(pads) < 0:
            raise ShapeError(
                f"requires positive strides and dilations and no negative pads, got strides={list(strides)}, "
                f"dilations={list(dilations)} and pads={list(pads)}"
            )
        for extent in kernel_shape:
            get_assumptions().require(extent, ">=", 1, "requires kernel_shape >= 1 on every axis")
        if auto_pad not in AUTO_PADS:
            raise ShapeError(f"requires auto_pad to be one of {', '.join(AUTO_PADS)}, got {auto_pad!r}")
        window = list(kernel_shape)
        padding: list[tuple[Size, Size]] = []
        overhang: list[Size] = []
        for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
            dilated_size = (kernel_shape[axis] - 1) * dilations[axis] + 1
            before: Size = 0 if auto_pad == "VALID" else pads[axis]
            after: Size = 0 if auto_pad == "VALID" else pads[rank + axis]
            if auto_pad.startswith("SAME"):
                total = sizes.maximum((sizes.ceildiv(size, stride) - 1) * stride + dilated_size - size, 0)
                before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
                after = total - before
            if ceil_mode and dilations[axis] == 1 and _is_global_window(dilated_size, stride, size + before + after):
                window[axis] = dilated_size = size + before + after
            # A window that would start in the padding after the input is not added.
            step_count = sizes.minimum(
                sizes.ceildiv(size + before + after - dilated_size, stride), (size + before - 1) // stride
            )
            excess = sizes.maximum(step_count * stride + dilated_size - (size + before + after), 0)
            padding.append((before, after))
            overhang.append(excess if ceil_mode and auto_pad == "NOTSET" else 0)
        return Geometry(tuple(window), strides, dilations, tuple(padding), tuple(overhang))

    def extract_patches(self, x: Value, pad: Operand, overhang: Operand) -> Value:
        """Return the windows of the channels-last `x` as [batch, *positions, *window, channel].

        `pad` is the value of the padding, and `overhang` the value past the padding.
        """
        x = F.pad(x, [(0, 0), *self.pads, (0, 0)], pad)
        x = F.pad(x, [(0, 0), *((0, extra) for extra in self.overhang), (0, 0)], overhang)
        return F.extract_windows(x, self.window, self.strides, self.dilations)

    @property
    def window_axes(self) -> range:
        """The window axes in the result of `extract_patches`."""
        return range(1 + len(self.window), 1 + 2 * len(self.window))

    def reduce_windows(self, reduction: str, x: Value, pad: Operand, overhang: Operand) -> Value:
        return F.reduce(reduction, self.extract_patches(x, pad, overhang), self.window_axes)


def _is_global_window(window_size: Size, stride: int, length: Size) -> bool:
    """Return whether one wide window covers an entire axis of `length`, as in some models' global pooling."""
    if not isinstance(window_size, int) or min(window_size, stride) < MIN_WIDE_WINDOW:
        return False
    # An axis shorter than this yields no window.
    min_length = max(window_size - stride, 0) + 1
    assumptions = get_assumptions()
    return assumptions.decide(window_size, ">=", length, True) and assumptions.decide(length, ">=", min_length, True)
