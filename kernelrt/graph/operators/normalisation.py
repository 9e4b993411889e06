"""Softmax and the normalisation operators. Their statistics are computed in at least float32."""

import math
from collections.abc import Callable, Sequence

from kernelrt.dtypes import FLOAT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import narrow_result, use_compute_dtype, widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.pooling import compute_abs_power, compute_root
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.spatial import to_channels_first, to_channels_last
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import estimate_size, is_literal, prod

MAX_UNSPLIT_PIXELS = 1024
"""Up to this pixel count, a block of channels stays in the cache for all passes of a norm, which are one task."""


@onnx_op(since=13)
def Softmax(x: Value, *, axis: int = -1) -> Value:
    return P.Softmax(x.normalise_axis(axis))(x)


@onnx_op(since=13)
@use_compute_dtype
def LogSoftmax(x: Value, *, axis: int = -1) -> Value:
    return F.log_softmax(x, axis)


def wrap_with_flattening(function: Callable[..., Value]) -> Callable[..., Value]:
    """Return `function` as defined before opset 13, with all axes from `axis` onward flattened into one."""

    def apply_flattened(x: Value, *, axis: int = 1) -> Value:
        axis = x.normalise_axis(axis)
        return function(x.reshape(*x.shape[:axis], prod(x.shape[axis:]))).reshape(*x.shape)

    return apply_flattened


onnx_op("Softmax")(wrap_with_flattening(Softmax))
onnx_op("LogSoftmax")(wrap_with_flattening(LogSoftmax))


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Return (x - mean) / deviation, the mean, and 1 / deviation, with statistics taken over `axes`."""
    mean, variance = _compute_moments(x, axes)
    scale = 1 / F.sqrt(variance + epsilon)
    return (x - mean) * scale, mean, scale


def _compute_moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return the mean and variance of `x` over `axes`, in two passes because E[x²] - E[x]² would cancel."""
    mean = x.mean(axes, keepdims=True)
    return mean, ((x - mean) * (x - mean)).mean(axes, keepdims=True)


def _to_stash_type(x: Value, stash_type: int) -> Value:
    return x.astype(FLOAT64) if to_numpy_dtype(stash_type) == FLOAT64 else widen_tensor(x)


@onnx_op()
def LayerNormalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value, Value]:
    standardised, mean, inverse_deviation = standardise(
        _to_stash_type(x, stash_type), range(x.normalise_axis(axis), x.ndim), epsilon
    )
    y, stash_dtype = narrow_result(standardised, x.dtype) * scale, to_numpy_dtype(stash_type)
    return y if bias is None else y + bias, mean.astype(stash_dtype), inverse_deviation.astype(stash_dtype)


@onnx_op()
def RMSNormalization(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    wide = _to_stash_type(x, stash_type)
    mean_square = (wide * wide).mean(range(x.normalise_axis(axis), x.ndim), keepdims=True)
    return narrow_result(wide * (1 / F.sqrt(mean_square + epsilon)), scale.dtype) * scale


def _reshape_per_channel(parameter: Value, x: Value) -> Value:
    """Reshape `parameter` to broadcast over `x`. It has one value for each channel or each element of an example."""
    shape = x.shape[1 : 1 + parameter.ndim] or (1,)
    return F.require_shape(parameter, shape).astype(x.dtype).reshape(*shape, *[1] * (x.ndim - 1 - len(shape)))


def _average_pixels(x: Value, spatial_axes: range) -> Value:
    """Return the mean of `x` over `spatial_axes`.

    A large image is averaged row by row first, which distributes the rows among threads and limits rounding error. An
    image of symbolic size is left to the pass that splits reductions, which knows its layout, if that pass applies.
    """
    pixel_count = prod(x.shape[axis] for axis in spatial_axes)
    channels = [size for axis, size in enumerate(x.shape) if axis and axis not in spatial_axes]
    if estimate_size(pixel_count) > MAX_UNSPLIT_PIXELS and (isinstance(pixel_count, int) or not is_literal(channels)):
        x, spatial_axes = x.mean(spatial_axes[1:], keepdims=True), spatial_axes[:1]
    return x.mean(spatial_axes, keepdims=True)


def _compute_squared_deviation(x: Value, mean: Value) -> Value:
    """Return (x - mean)². It is written as `mean - x` because a shared `x - mean` would be stored in memory."""
    return (mean - x) * (mean - x)


def _find_unreshaped_image(x: Value) -> Value | None:
    """Return the image of which `x` is a reshape into channel groups, or None.

    Exporters write a group norm as an instance norm of a reshaped image, which has lost the image's layout.
    """
    if not isinstance(x.op, P.Reshape) or min(x.ndim, (image := x.inputs[0]).ndim) < 3:
        return None
    groups, channels = x.shape[1], image.shape[1]
    is_divisible = (
        isinstance(groups, int) and isinstance(channels, int) and 0 < groups <= channels and channels % groups == 0
    )
    return image if is_divisible and image.shape[0] == x.shape[0] else None


def _normalise_groups(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    """Apply group normalisation to `x`. `scale` and `bias` are [group, channel in group] or [group, 1]."""
    image, group_count = to_channels_last(x), scale.shape[0]
    batch, *spatial_shape, channels = image.shape
    group_size = channels // group_count

    def compute_group_means(y: Value) -> Value:
        """Return each channel's group mean. Channels are averaged first: a group is often narrower than a vector."""
        means = _average_pixels(y, range(1, x.ndim - 1)).reshape(batch, group_count, group_size).mean(2, keepdims=True)
        return P.COPY(
            F.broadcast_to(means, (batch, group_count, group_size)).reshape(batch, *[1] * len(spatial_shape), channels)
        )

    def expand_to_channels(parameter: Value) -> Value:
        return F.broadcast_to(parameter.astype(image.dtype), (group_count, group_size)).reshape(channels)

    mean = compute_group_means(image)
    gain = expand_to_channels(scale) / F.sqrt(compute_group_means(_compute_squared_deviation(image, mean)) + epsilon)
    return to_channels_first((image - mean) * gain + expand_to_channels(bias))


@onnx_op()
@use_compute_dtype
def InstanceNormalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    if (image := _find_unreshaped_image(x)) is not None:
        scale, bias = (F.require_shape(parameter, x.shape[1:2]).reshape(-1, 1) for parameter in (scale, bias))
        return _normalise_groups(image, scale, bias, epsilon).reshape(*x.shape)
    spatial_axes = range(2, x.ndim)
    mean = _average_pixels(x, spatial_axes)
    variance = _average_pixels(_compute_squared_deviation(x, mean), spatial_axes)
    gain = _reshape_per_channel(scale, x) / F.sqrt(variance + epsilon)
    return (x - mean) * gain + _reshape_per_channel(bias, x)


@onnx_op()
def GroupNormalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, node: Node
) -> Value:
    """Normalise each group of channels. Before opset 21, `scale` and `bias` have one value for each group."""
    if num_groups < 1:
        raise ShapeError(f"requires num_groups >= 1, got num_groups={num_groups}")
    get_assumptions().require(
        x.shape[1] % num_groups, "==", 0, f"requires a channel count that is a multiple of num_groups={num_groups}"
    )
    shape = num_groups, x.shape[1] // num_groups if node.version >= 21 else 1
    return narrow_result(
        _normalise_groups(_to_stash_type(x, stash_type), scale.reshape(*shape), bias.reshape(*shape), epsilon), x.dtype
    )


@onnx_op(since=7)
def BatchNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> list[Value]:
    """Normalise each channel. Before opset 14, requesting the statistics outputs selects training mode."""
    wide, statistics = widen_tensor(x), []
    centre, variance = _reshape_per_channel(mean, wide), _reshape_per_channel(var, wide)
    if training_mode or (node.version < 14 and any(node.outputs[1:])):
        centre, variance = _compute_moments(wide, [0, *range(2, x.ndim)] if spatial else [0])
        current = [moment.reshape(*mean.shape) for moment in (centre, variance)]
        running = [
            old.astype(wide.dtype) * momentum + new * (1 - momentum)
            for old, new in zip((mean, var), current, strict=True)
        ]
        statistics = [value.astype(mean.dtype) for value in (*running, *current)]
    gain = _reshape_per_channel(scale, wide) / F.sqrt(variance + epsilon)
    return [narrow_result((wide - centre) * gain + _reshape_per_channel(bias, wide), x.dtype), *statistics]


@onnx_op()
@use_compute_dtype
def MeanVarianceNormalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, variance = _compute_moments(x, axes or range(x.ndim))
    return (x - mean) / (F.sqrt(variance) + epsilon)


@onnx_op()
@use_compute_dtype
def LpNormalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """Divide `x` by its `p`-norm. Scaling by the largest magnitude first prevents overflow and underflow."""
    largest = abs(x).max(axis, keepdims=True)
    scaled = x / F.where((largest > 0) & (largest < math.inf), largest, 1)
    norm = compute_root(p, compute_abs_power(p, scaled).sum(axis, keepdims=True))
    return scaled / F.where(F.equal(norm, 0), 1, norm)


@onnx_op()
@use_compute_dtype
def LRN(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    if size < 1:
        raise ShapeError(f"requires attribute size >= 1, got size={size}")
    image = to_channels_last(x)
    rows = image.reshape(prod(image.shape[:-1]), image.shape[-1], 1)
    squares = F.pad_axis(rows * rows, 1, (size - 1) // 2, size // 2)
    energy = bias + alpha / size * F.extract_windows(squares, [size], [1], [1]).sum(2)
    # Nearly every model has beta=0.75, for which two square roots are much faster than `pow`.
    divisor = F.sqrt(energy) * F.sqrt(F.sqrt(energy)) if beta == 0.75 else energy**beta
    return to_channels_first((rows / divisor).reshape(*image.shape))
