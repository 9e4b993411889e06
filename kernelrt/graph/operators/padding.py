"""Pad. In every mode the input is one part of a concatenation, so its producer can write it in place."""

import functools

from kernelrt.dtypes import OBJECT
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Operand, Value, read_sizes_together
from kernelrt.graph.operators.registry import Ints, onnx_op, read_literals, read_sizes
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size


@onnx_op(since=11)
def Pad(
    x: Value, pads: Ints, fill: Operand | None = None, axes: Ints | None = None, *, mode: str = "constant"
) -> Value:
    read_sizes_together(pads, axes)
    amounts = read_sizes(pads)
    padded_axes = range(x.ndim) if axes is None else [*map(x.normalise_axis, read_literals(axes))]
    if len(amounts) != 2 * len(set(padded_axes)) or len(amounts) != 2 * len(padded_axes):
        raise ShapeError(
            f"requires distinct axes and two pads for each, got {len(amounts)} pads for axes {list(padded_axes)}"
        )
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(padded_axes, amounts, amounts[len(padded_axes) :], strict=False):
        x, widths[axis] = _crop_axis(x, axis, before, after)
    if mode != "constant":
        return pad_from_input(x, widths, mode)
    if fill is None or (isinstance(fill, Value) and fill.size == 0):
        return F.pad(x, widths, F.to_tensor("", OBJECT) if x.dtype == OBJECT else 0)
    return F.pad(x, widths, fill)


@onnx_op("Pad", since=2)
def pad_by_attributes(x: Value, *, pads: Ints, value: float = 0, mode: str = "constant") -> Value:
    return Pad(x, pads, value, mode=mode)


def _crop_axis(x: Value, axis: int, before: Size, after: Size) -> tuple[Value, tuple[Size, Size]]:
    """Crop `axis` of `x` where `before` or `after` is negative, and return the result and the remaining pads."""
    head, tail = (0 if get_assumptions().decide(pad, ">=", 0, default=True) else -pad for pad in (before, after))
    length = x.shape[axis]
    if get_assumptions().decide(length, ">=", head + tail, default=True):
        return F.narrow(x, axis, head, length - head - tail), (before + head, after + tail)
    get_assumptions().require(
        length + before + after, ">=", 0, f"has negative pads that remove more elements than padded axis {axis} has"
    )
    return F.narrow(x, axis, 0, 0), (length + before + after, 0)


def pad_from_input(x: Value, widths: list[tuple[Size, Size]], mode: str) -> Value:
    """Pad `x` by `widths` as `np.pad` does in the modes "edge", "reflect" and "wrap"."""
    padded_axes = [
        axis for axis, pads in enumerate(widths) if not get_assumptions().decide(sum(pads), "==", 0, default=False)
    ]
    for axis in padded_axes:
        get_assumptions().require(x.shape[axis], ">=", 1, f"cannot pad the empty axis {axis} with mode={mode!r}")

    def gather_sides(part: Value, axis: int) -> list[Value]:
        before, after = widths[axis]
        return [
            _gather_padding(part, axis, -before, before, mode),
            _gather_padding(part, axis, x.shape[axis], after, mode),
        ]

    def pad_part(part: Value, axis: int) -> Value:
        head, tail = gather_sides(part, axis)
        return F.concat([head, part, tail], axis)

    # The padding is gathered from `x` and padded separately, so that the interior has one reader and is copied once.
    result = x
    for index, axis in reversed(list(enumerate(padded_axes))):
        head, tail = (functools.reduce(pad_part, padded_axes[index + 1 :], side) for side in gather_sides(x, axis))
        result = F.concat([head, result, tail], axis)
    return result


def _gather_padding(x: Value, axis: int, start: Size, count: Size, mode: str) -> Value:
    """Return the padding for `count` positions from `start`, which are outside `axis` of `x`."""
    length, positions = x.shape[axis], F.arange(count) + start
    if mode == "edge":
        sources = F.minimum(F.maximum(positions, 0), length - 1)
    elif mode == "wrap":
        # A negative remainder indexes from the end.
        sources = F.apply_elementwise("rem", positions, length)
    elif mode == "reflect":
        period = sizes.maximum(2 * (length - 1), 1)
        phase = F.apply_elementwise("rem", abs(positions), period)
        sources = F.minimum(phase, period - phase)
    else:
        raise ShapeError(f"requires mode to be constant, edge, reflect or wrap, got {mode!r}")
    return F.take(x, sources, axis)
