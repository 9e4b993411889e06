"""Index remaps: primitives that move no data, and fold into the addressing of their readers."""

from typing import ClassVar

import attrs
import numpy as np

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value, to_literal_shape
from kernelrt.graph.sizes import Shape, Size
from kernelrt.graph.views import View, create_strided_axis


@attrs.frozen
class Remap(Primitive):
    repeats: ClassVar[bool] = False
    """Whether an element of the input may appear more than once in the result."""

    def remap(self, view: View) -> View | None:
        """Return the view of the result, given the input's `view`, or None if no view can express it."""
        raise NotImplementedError

    def get_inverse(self, shape: Shape) -> Remap | None:
        return None

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        inverse = self.get_inverse(inputs[0].shape)
        return None if inverse is None else [inverse(upstream)]

    def evaluate_sizes(self, inputs: tuple[Value, ...], *arrays: np.ndarray) -> np.ndarray:
        return self.evaluate(*arrays)


@attrs.frozen
class Reshape(Remap):
    shape: Shape = attrs.field(repr=False)

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, self.shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].reshape(to_literal_shape(self.shape))

    def remap(self, view: View) -> View | None:
        return view.reshape(self.shape)

    def get_inverse(self, shape: Shape) -> Reshape:
        return Reshape(shape)


@attrs.frozen
class Transpose(Remap):
    order: tuple[int, ...]

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, tuple(inputs[0].shape[axis] for axis in self.order)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0].transpose(self.order)

    def remap(self, view: View) -> View:
        return view.transpose(self.order)

    def get_inverse(self, shape: Shape = ()) -> Transpose:
        return Transpose(tuple(map(self.order.index, range(len(self.order)))))


@attrs.frozen
class Broadcast(Remap):
    """Adds leading axes, and repeats the axes whose size is the literal 1."""

    repeats = True
    shape: Shape = attrs.field(repr=False)

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, self.shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.broadcast_to(arrays[0], to_literal_shape(self.shape))

    def remap(self, view: View) -> View:
        return view.broadcast(self.shape)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        input_shape = (1,) * (result.ndim - inputs[0].ndim) + inputs[0].shape
        return [upstream.sum([axis for axis, size in enumerate(input_shape) if size == 1]).reshape(*inputs[0].shape)]


@attrs.frozen
class Alias(Remap):
    """An identity that is a distinct value, so that operations on it are never folded or merged with the original's."""

    index: int = 0

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0]

    def remap(self, view: View) -> View:
        return view

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        return [upstream]


@attrs.frozen
class Resident(Alias):
    """A constant that is stored unchanged in a device's memory. Operations on it are computed by each run."""


@attrs.frozen
class Slice(Remap):
    """Selects `extent` elements of `axis`, from `start` and `step` apart. All of them are in bounds."""

    axis: int
    start: Size
    step: int
    extent: Size

    def infer(self, *inputs: Value) -> Type:
        shape = inputs[0].shape
        return inputs[0].dtype, (*shape[: self.axis], self.extent, *shape[self.axis + 1 :])

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        before = (slice(None),) * self.axis
        return arrays[0][(*before, slice(self.start, None, self.step))][(*before, slice(self.extent))]

    def remap(self, view: View) -> View | None:
        return view.slice(self.axis, self.start, self.step, self.extent)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        axis, step, length = self.axis, abs(self.step), inputs[0].shape[self.axis]
        if not get_assumptions().decide(self.extent, ">=", 1, default=True):
            return [None]
        start, covered_extent = self.start, (self.extent - 1) * step + 1
        if self.step < 0:
            upstream, start = F.narrow(upstream, axis, self.extent - 1, self.extent, -1), start + 1 - covered_extent
        before, after = upstream.shape[:axis], upstream.shape[axis + 1 :]
        spaced = F.pad_axis(upstream.reshape(*before, self.extent, 1, *after), axis + 1, 0, step - 1)
        spaced = F.narrow(spaced.reshape(*before, self.extent * step, *after), axis, 0, covered_extent)
        return [F.pad_axis(spaced, axis, start, length - start - covered_extent)]


@attrs.frozen
class Windows(Remap):
    """Sliding windows over [batch, *spatial, channel], as [batch, *positions, *window, channel]."""

    repeats = True
    positions: Shape = attrs.field(repr=False)
    window: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (inputs[0].shape[0], *self.positions, *self.window, inputs[0].shape[-1])

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        byte_strides = np.multiply(x.strides[1:-1], [self.strides, self.dilations]).flat
        shape = to_literal_shape((len(x), *self.positions, *self.window, x.shape[-1]))
        return (
            np.ndarray(shape, x.dtype)
            if 0 in shape
            else _as_strided(x, shape, (x.strides[0], *byte_strides, x.strides[-1]))
        )

    def remap(self, view: View) -> View | None:
        spatial_strides = [
            stride for axis in range(len(self.window)) if (stride := view.get_stride(axis + 1)) is not None
        ]
        if len(spatial_strides) < len(self.window):
            return None
        nest = zip(self.positions + self.window, self.strides + self.dilations, spatial_strides * 2, strict=True)
        axes = (create_strided_axis(extent, step * stride) for extent, step, stride in nest)
        return View((view.axes[0], *axes, view.axes[-1]), view.offset)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        rank = len(self.window)
        for axis, size in enumerate(inputs[0].shape[1:-1]):
            upstream = F.add_overlaps(upstream, 1 + axis, 1 + rank, size, self.strides[axis], self.dilations[axis])
        return [upstream]


def _as_strided(x: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Call NumPy's `as_strided` on an integer view of `x`, since it does not support the dtypes of ml_dtypes."""
    bits = x if x.dtype.hasobject else x.view(f"u{x.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=False).view(x.dtype)


def get_base(value: Value) -> Value:
    """Return the first value that is not a remap, following the inputs from `value`."""
    while isinstance(value.op, Remap):
        value = value.inputs[0]
    return value


def get_view(value: Value) -> View | None:
    """Return the view of `value` into its contiguously stored base, or None if no view can express it."""
    remaps = []
    while isinstance(value.op, Remap):
        remaps.append(value.op)
        value = value.inputs[0]
    view: View | None = View.create_contiguous(value.shape)
    for remap in reversed(remaps):
        view = view and remap.remap(view)
    return view
