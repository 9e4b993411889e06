"""Composite operations, which stay undecomposed so that rules can recognise them."""

from collections.abc import Callable

import attrs
import numpy as np

from kernelrt.graph import autodiff
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.leaves import Input
from kernelrt.graph.core.basic.remap import Alias
from kernelrt.graph.core.scope import Scope
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value
from kernelrt.graph.primitives import transposed_conv
from kernelrt.graph.sizes import Size, prod


@attrs.frozen
class Composite(Primitive):
    """An operation that is defined by its decomposition into other primitives.

    The decomposition provides the NumPy reference and the default gradient, and runs if no kernel accepts the
    composite.
    """

    def decompose(self, *inputs: Value) -> Value:
        raise NotImplementedError

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        with Scope().activate():
            feeds = {Input(slot, array.dtype, array.shape)(): array for slot, array in enumerate(arrays)}
            return constant_folding.evaluate([self.decompose(*feeds)], feeds)[0]

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        return _differentiate_function(self.decompose, upstream, *inputs)


def _differentiate_function(function: Callable[..., Value], upstream: Value, *inputs: Value) -> list[Value | None]:
    """Return the gradients of `inputs`, given `upstream`, the gradient of `function(*inputs)`."""
    aliases = [Alias(index)(x) for index, x in enumerate(inputs, 1)]
    result = function(*aliases)
    return autodiff.backpropagate({result: upstream}, aliases)


@attrs.frozen
class Softmax(Composite):
    axis: int

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape

    def decompose(self, *inputs: Value) -> Value:
        (x,) = inputs
        weights = F.apply_elementwise("exp", x - x.max(self.axis, keepdims=True))
        return weights * (1 / weights.sum(self.axis, keepdims=True))

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        """Return the input's gradient. A fully masked row is NaN, but if it is then zeroed, its gradient is zero."""
        weighted = F.where(F.equal(upstream, 0), 0, upstream * result)
        total = weighted.sum(self.axis, keepdims=True)
        return [weighted - F.where(F.equal(total, 0), 0, total * result)]


@attrs.frozen
class Conv(Composite):
    """A channels-last convolution of [batch, *spatial, channel] by weights [*window, channel of a group, filter]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    groups: int
    is_exact: bool = attrs.field(default=False, repr=False)
    """Whether the floats represent integers, so that no device may reduce their precision."""

    def infer(self, *inputs: Value) -> Type:
        x, weights = inputs
        padded_shape = [size + before + after for size, (before, after) in zip(x.shape[1:-1], self.pads, strict=True)]
        positions = F.count_window_positions(padded_shape, weights.shape[:-2], self.strides, self.dilations)
        return x.dtype, (x.shape[0], *positions, weights.shape[-1])

    def decompose(self, *inputs: Value) -> Value:
        return self.multiply_windows(inputs[0], inputs[1], F.matmul)

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        x, weights = inputs
        crops = tuple((before, size) for (before, _), size in zip(self.pads, x.shape[1:-1], strict=True))
        filters = weights.transpose(-1, -2, *range(x.ndim - 2))
        x_gradient = transposed_conv.convolve_transposed(
            upstream, filters, None, self.strides, self.dilations, self.groups, crops
        )
        return [x_gradient, _differentiate_function(self.decompose, upstream, x, weights)[1]]

    def multiply_windows(self, x: Value, weights: Value, multiply: Callable[[Value, Value], Value]) -> Value:
        """Compute the convolution as a matrix product of the windows of `x` and `weights`.

        `multiply` receives [group, pixel, K] and [group, K, filter].
        """
        *window, channels, filters = weights.shape
        padded = F.pad(x, [(0, 0), *self.pads, (0, 0)])
        patches = F.extract_windows(padded, window, self.strides, self.dilations)
        pixel_shape, tap_count, groups = patches.shape[: x.ndim - 1], prod(window), self.groups
        if channels == 1 and groups > 1:
            # In a depthwise convolution K is too small for a matrix product, but a sum vectorises along channels.
            terms = patches[..., None] * weights.reshape(*window, groups, filters // groups)
            return terms.sum(range(len(pixel_shape), patches.ndim - 1)).reshape(*pixel_shape, filters)
        rows = patches.reshape(prod(pixel_shape), tap_count, groups, channels).transpose(2, 0, 1, 3)
        columns = weights.reshape(tap_count * channels, groups, filters // groups).transpose(1, 0, 2)
        result = multiply(rows.reshape(groups, prod(pixel_shape), tap_count * channels), columns)
        return (F.transpose(result, (1, 0, 2)) if groups > 1 else result).reshape(*pixel_shape, filters)
