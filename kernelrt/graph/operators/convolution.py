"""Convolution, transposed convolution and Col2Im."""

from collections.abc import Sequence
from typing import Any

from kernelrt.graph import primitives as P
from kernelrt.graph import sizes
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.spatial import Geometry, to_channels_first, to_channels_last
from kernelrt.graph.primitives.transposed_conv import convolve_transposed
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, prod
from kernelrt.limits import MAX_UPSAMPLING


def check_weights(x: Value, w: Value, group: int, kernel_shape: Sequence[int]) -> None:
    if x.dtype != w.dtype or group < 1:
        raise ShapeError(
            f"requires weights of the input's dtype {x.dtype} and group >= 1, got {w.dtype} and group={group}"
        )
    get_assumptions().require(
        w.shape[0] % group, "==", 0, f"requires weights whose axis 0 divides evenly into {group} groups"
    )
    if kernel_shape:
        F.require_shape(w, (*w.shape[:2], *kernel_shape))


@onnx_op()
def Conv(
    x: Value, w: Value, bias: Value | None = None, *, group: int = 1, kernel_shape: Sequence[int] = (), **window: Any
) -> Value:
    geometry = Geometry.from_attributes(x, w.shape[2:], **window)
    check_weights(x, w, group, kernel_shape)
    x = F.require_shape(x, (x.shape[0], w.shape[1] * group, *x.shape[2:]))
    convolve = P.Conv(geometry.strides, geometry.dilations, geometry.pads, group)
    y = convolve(to_channels_last(x), w.transpose(*range(2, w.ndim), 1, 0))
    return to_channels_first(y if bias is None else y + F.require_shape(bias, y.shape[-1:]))


@onnx_op()
def ConvTranspose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Value:
    geometry, rank = Geometry.from_attributes(x, w.shape[2:], auto_pad=auto_pad, **window), x.ndim - 2
    check_weights(x, w, group, kernel_shape)
    x = F.require_shape(x, (x.shape[0], w.shape[0], *x.shape[2:]))
    bias = None if bias is None else F.require_shape(bias, (w.shape[1] * group,))
    if sizes.estimate_size(prod(geometry.strides)) > MAX_UPSAMPLING:
        raise ShapeError(
            f"requires strides whose product is at most {MAX_UPSAMPLING:,}, got strides={list(geometry.strides)}"
        )
    if min(output_padding, default=0) < 0:
        raise ShapeError(f"requires output_padding >= 0, got output_padding={list(output_padding)}")
    crops: list[tuple[Size, Size]] = []
    for axis, (size, stride, extra_padding) in enumerate(
        zip(x.shape[2:], geometry.strides, output_padding or [0] * rank, strict=True)
    ):
        full_size = stride * (size - 1) + (geometry.window[axis] - 1) * geometry.dilations[axis] + 1 + extra_padding
        start, extent = geometry.pads[axis][0], full_size - sum(geometry.pads[axis])
        if output_shape or auto_pad.startswith("SAME"):
            extent = output_shape[axis - rank] if output_shape else size * stride
            excess = sizes.maximum(full_size - extent, 0)
            start = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        get_assumptions().require(extent, ">=", 0, "requires pads no larger than the uncropped output")
        crops.append((start, extent))
    y = convolve_transposed(to_channels_last(x), w, bias, geometry.strides, geometry.dilations, group, tuple(crops))
    return to_channels_first(y)


@onnx_op()
def Col2Im(x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    spatial_shape, block = image_shape.read_sizes(), block_shape.read_sizes()
    geometry = Geometry.from_attributes(F.full((1, 1, *spatial_shape), 0), block, **window)
    padded = [size + sum(pads) for size, pads in zip(spatial_shape, geometry.pads, strict=True)]
    positions = F.count_window_positions(padded, block, geometry.strides, geometry.dilations)
    batch, channels = x.shape[0], x.shape[1] // prod(block)
    y = widen_tensor(F.require_shape(x, (batch, channels * prod(block), prod(positions))))
    order = (first + axis for axis in range(len(spatial_shape)) for first in (2 + len(spatial_shape), 2))
    y = y.reshape(batch, channels, *block, *positions).transpose(0, 1, *order)
    for axis, (stride, dilation) in enumerate(zip(geometry.strides, geometry.dilations, strict=True)):
        get_assumptions().require(
            positions[axis], ">=", 1, "requires a padded image_shape at least as large as block_shape"
        )
        y = F.add_overlaps(y, 2 + axis, 3 + axis, spatial_shape[axis], stride, dilation, geometry.pads[axis][0])
    return y.astype(x.dtype)
