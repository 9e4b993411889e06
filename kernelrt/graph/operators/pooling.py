"""Windowed and global pooling."""

import functools
import operator
from typing import Any

import attrs

from kernelrt.dtypes import FLOAT32, INT64, get_highest_value, get_lowest_value
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import scatter
from kernelrt.graph.core.casts import use_compute_dtype
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Operand, Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.spatial import Geometry, to_channels_first, to_channels_last
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, prod


def _create_pool_geometry(x: Value, **window: Any) -> Geometry:
    """Return the geometry of a pool, whose window may be wider than the padded input.

    ONNX Runtime rounds `(length - dilated_size) / stride` toward zero. A window that exceeds the input by less than one
    stride therefore gives one output, and by less than two strides an empty axis. Such sizes get a separate variant.
    """
    geometry = Geometry.from_attributes(x, **window)
    overhang = list(geometry.overhang)
    for axis, (size, stride) in enumerate(zip(x.shape[2:], geometry.strides, strict=True)):
        dilated_size = (geometry.window[axis] - 1) * geometry.dilations[axis] + 1
        excess = dilated_size - (size + sum(geometry.pads[axis]) + overhang[axis])
        if get_assumptions().decide(0, ">=", excess, default=True):
            continue
        get_assumptions().require(2 * stride - 1, ">=", excess, "requires an input at least as large as its window")
        if get_assumptions().decide(excess, ">=", stride, default=True):
            overhang[axis] += excess - stride
        elif get_assumptions().decide(size, ">=", 1, default=True):
            overhang[axis] += excess
    return attrs.evolve(geometry, overhang=tuple(overhang))


@onnx_op()
def MaxPool(x: Value, *, storage_order: int = 0, node: Node, **window: Any) -> list[Value]:
    geometry = _create_pool_geometry(x, **window)
    patches = geometry.extract_patches(to_channels_last(x), get_lowest_value(x.dtype), get_lowest_value(x.dtype))
    y = to_channels_first(patches.max(geometry.window_axes))
    return [y, _compute_max_indices(x, patches, geometry, storage_order)] if any(node.outputs[1:]) else [y]


def _compute_max_indices(x: Value, patches: Value, geometry: Geometry, column_major: int) -> Value:
    """Return the index in the flattened `x` of the first maximum of each window in `patches`."""
    spatial_shape, sentinel = x.shape[2:], get_highest_value(INT64)
    pixels = geometry.extract_patches(F.arange(prod(spatial_shape)).reshape(1, *spatial_shape, 1), sentinel, sentinel)
    is_maximum = F.equal(patches, patches.max(geometry.window_axes, keepdims=True)) | ~F.equal(patches, patches)
    pixel = to_channels_first(F.where(is_maximum, pixels, sentinel).min(geometry.window_axes))
    index = pixel
    if column_major:
        index, quotient = F.to_tensor(0, INT64), pixel
        for size in reversed(spatial_shape):
            index, quotient = index * size + F.apply_elementwise("rem", quotient, size), quotient / size
    planes = F.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(spatial_shape))
    return F.where(F.equal(pixel, sentinel), -1, planes * prod(spatial_shape) + index)


@onnx_op()
def AveragePool(x: Value, *, node: Node, **window: Any) -> Value:
    """Average each window of `x`.

    The standard does not say whether the overhang that `ceil_mode` adds past the padding counts as padding. It does not
    in PyTorch, whose exports rely on that. It does in the standard's test of dilated windows, which PyTorch lacks. Each
    is followed where it applies. Without `ceil_mode`, only a window wider than the input has an overhang, which ONNX
    Runtime counts before opset 19.
    """
    is_overhang_padding = max(window.get("dilations") or [1]) > 1 if window.get("ceil_mode") else node.version < 19
    return average_windows(x, is_overhang_padding=is_overhang_padding, **window)


@use_compute_dtype
def average_windows(x: Value, *, is_overhang_padding: bool, count_include_pad: int = 0, **window: Any) -> Value:
    """Average each window. With `is_overhang_padding`, `count_include_pad` also counts what lies past the padding."""
    geometry = _create_pool_geometry(x, **window)
    count_overhang = int(count_include_pad and is_overhang_padding)
    counts: Operand = prod(geometry.window)
    if any(extra != 0 for extra in geometry.overhang) or (not count_include_pad and set(geometry.pads) != {(0, 0)}):
        axis_counts = [
            _count_window_elements(geometry, axis, x.shape[2 + axis], count_include_pad, count_overhang)
            for axis in range(x.ndim - 2)
        ]
        counts = functools.reduce(operator.mul, (count.astype(x.dtype) for count in axis_counts))
    return to_channels_first(geometry.reduce_windows("add", to_channels_last(x), 0, 0) / counts)


def _count_window_elements(
    geometry: Geometry, axis: int, size: Size, include_pads: int, include_overhang: int
) -> Value:
    """Return each window's divisor along `axis`, shaped to broadcast against a channels-last result."""
    (before, after), extra = geometry.pads[axis], geometry.overhang[axis]
    indices, axis_slice = F.arange(before + size + after + extra)[None, :, None], slice(axis, axis + 1)
    positions = F.extract_windows(
        indices, geometry.window[axis_slice], geometry.strides[axis_slice], geometry.dilations[axis_slice]
    )[0, :, :, 0]
    low, high = (0, before + size + after + include_overhang * extra) if include_pads else (before, before + size)
    counts = ((positions >= low) & (positions < high)).astype(FLOAT32).sum(1)
    return counts.reshape(counts.size, *[1] * (len(geometry.window) - axis))


def compute_abs_power(p: float, x: Value) -> Value:
    if p <= 0:
        raise ShapeError(f"requires attribute p > 0, got p={p}")
    return abs(x) if p == 1 else x * x if p == 2 else abs(x) ** p


def compute_root(p: float, x: Value) -> Value:
    return x if p == 1 else F.sqrt(x) if p == 2 else x ** (1 / p)


@onnx_op()
@use_compute_dtype
def LpPool(x: Value, *, p: float = 2, **window: Any) -> Value:
    sums = _create_pool_geometry(x, **window).reduce_windows("add", compute_abs_power(p, to_channels_last(x)), 0, 0)
    return to_channels_first(compute_root(p, sums))


@onnx_op()
def GlobalAveragePool(x: Value) -> Value:
    return x.mean(range(2, x.ndim), keepdims=True)


@onnx_op()
def GlobalMaxPool(x: Value) -> Value:
    return x.max(range(2, x.ndim), keepdims=True)


@onnx_op()
@use_compute_dtype
def GlobalLpPool(x: Value, *, p: float = 2) -> Value:
    return compute_root(p, compute_abs_power(p, x).sum(range(2, x.ndim), keepdims=True))


@onnx_op()
def MaxUnpool(x: Value, indices: Value, output_shape: Value | None = None, **window: Any) -> Value:
    geometry = Geometry.from_attributes(x, **window)
    axis_parameters = zip(x.shape[2:], geometry.strides, geometry.window, geometry.pads, strict=True)
    spatial_shape = [(size - 1) * stride + extent - sum(pads) for size, stride, extent, pads in axis_parameters]
    zeros = F.full([*x.shape[:2], *spatial_shape] if output_shape is None else output_shape.read_sizes(), 0, x.dtype)
    flat_indices = F.require_shape(indices, x.shape).reshape(x.size)
    return scatter(zeros.reshape(zeros.size), 0, [flat_indices], x.reshape(x.size)).reshape(*zeros.shape)
