"""Operators that sample an image at positions that a tensor supplies. Each is a weighted, reduced gather."""

from collections.abc import Sequence
from typing import Any

import attrs

from kernelrt.dtypes import INT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators import interpolation
from kernelrt.graph.operators.convolution import check_weights
from kernelrt.graph.operators.interpolation import RADIUS, ceil, clamp_to_index, floor, is_inside
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.spatial import Geometry, to_channels_first, to_channels_last
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, maximum, prod

MAX_SAMPLES = 1 << 20
"""The maximum sample count along one side of a region's bin. A larger box is invalid, and would take hours."""


@attrs.frozen(eq=False)
class Taps:
    """The pixels that the sample points read along one axis of an image. Each field is [*points, tap]."""

    index: Value
    weight: Value | None = None
    is_valid: Value | None = None
    """Where this is false, the tap contributes zero regardless of the pixel's value."""

    @staticmethod
    def from_position(position: Value, size: Size, filter_name: str = "linear", padding: str = "zeros") -> Taps:
        tap_positions, weight = F.apply_elementwise("round", position)[..., None], None
        if filter_name != "nearest":
            tap_positions = interpolation.compute_tap_positions(position, RADIUS[filter_name])
            weight = interpolation.compute_filter_weight(tap_positions - position[..., None], filter_name)
        if padding in REFLECTION_MARGINS:
            tap_positions = _reflect_position(tap_positions, size, REFLECTION_MARGINS[padding])
        return Taps(
            clamp_to_index(tap_positions, size), weight, is_inside(tap_positions, size) if padding == "zeros" else None
        )


REFLECTION_MARGINS = {"mirror on the corners": 0, "mirror on the edges": 0.5}
"""Maps a reflection mode to the distance of its reflection axis outside the centre of the outermost pixel."""


def _reflect_position(position: Value, size: Size, margin: float) -> Value:
    extent = F.maximum(F.to_tensor(size - 1, position.dtype) + 2 * margin, 1)
    distance = abs(position + margin)
    return extent - abs(extent - (distance - floor(distance / (2 * extent)) * (2 * extent))) - margin


def _gather_weighted_pixels(image: Value, batch_index: Value, taps: Sequence[Taps]) -> tuple[Value, range]:
    """Return the weighted pixels [*points, *taps, channel] of the channels-last `image`, and the tap axes."""
    point_rank, rank = batch_index.ndim, batch_index.ndim + len(taps) + 1

    def align_taps(part: Value, axis: int) -> Value:
        return part.reshape(*part.shape[:-1], *[1] * axis, part.shape[-1], *[1] * (len(taps) - axis))

    indices = [batch_index.reshape(*batch_index.shape, *[1] * (rank - point_rank))]
    indices += [align_taps(axis_taps.index, axis) for axis, axis_taps in enumerate(taps)]
    table = image.reshape(*image.shape[:-1], *[1] * (rank - image.ndim), image.shape[-1])
    terms = F.gather(table, dict(enumerate(indices)))
    for axis, axis_taps in enumerate(taps):
        terms = terms if axis_taps.weight is None else terms * align_taps(axis_taps.weight.astype(image.dtype), axis)
    for axis, axis_taps in enumerate(taps):
        terms = (
            terms
            if axis_taps.is_valid is None
            else F.where(align_taps(axis_taps.is_valid, axis), terms, F.to_tensor(0, image.dtype))
        )
    return terms, range(point_rank, rank - 1)


@onnx_op()
def GridSample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    filter_name, rank = interpolation.parse_filter_name(mode), x.ndim - 2
    reflection = "mirror on the corners" if align_corners else "mirror on the edges"
    padding = {"zeros": "zeros", "border": "border", "reflection": reflection}.get(padding_mode)
    if padding is None or grid.ndim != x.ndim or rank < 1:
        raise ShapeError(
            "requires an input of rank >= 3, a grid of the same rank, and a padding_mode of zeros, border or "
            f"reflection, got ranks {x.ndim} and {grid.ndim} and padding_mode={padding_mode!r}"
        )
    grid, taps = widen_tensor(F.require_shape(grid, (x.shape[0], *grid.shape[1:-1], rank))), []
    for axis, size in enumerate(x.shape[2:]):
        shifted = grid[..., rank - 1 - axis] + 1
        position = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        if padding == "border":
            # Beyond this range every tap reads the edge pixel anyway, and an infinite position would have no valid
            # weights.
            position = F.minimum(F.maximum(position, -RADIUS[filter_name]), size - 1 + RADIUS[filter_name])
        elif padding == reflection and filter_name == "nearest":
            # Reflecting before rounding breaks ties inside the image.
            position = _reflect_position(position, size, REFLECTION_MARGINS[reflection])
        taps.append(Taps.from_position(position, size, filter_name, padding))
    image = to_channels_last(x if filter_name == "nearest" else interpolation.to_float(x))
    terms, axes = _gather_weighted_pixels(image, F.align_to_axis(F.arange(x.shape[0]), 0, rank + 1), taps)
    y = to_channels_first(terms.sum(axes))
    return y if filter_name == "nearest" else interpolation.to_pixels(y, x)


@onnx_op()
def DeformConv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **window: Any,
) -> Value:
    geometry, rank = Geometry.from_attributes(x, w.shape[2:], **window), x.ndim - 2
    check_weights(x, w, group, kernel_shape)
    batch, channels, spatial_shape, tap_count = x.shape[0], w.shape[1] * group, x.shape[2:], prod(geometry.window)
    get_assumptions().require(
        channels % offset_group, "==", 0, f"requires a channel count that is a multiple of offset_group={offset_group}"
    )
    padded = [size + sum(pads) for size, pads in zip(spatial_shape, geometry.pads, strict=True)]
    output_shape = F.count_window_positions(padded, geometry.window, geometry.strides, geometry.dilations)

    def arrange_by_point(field: Value, component_count: int) -> Value:
        """Rearrange `field` as [batch, *output_shape, *window, offset group, component]."""
        field = to_channels_last(
            widen_tensor(F.require_shape(field, (batch, offset_group * tap_count * component_count, *output_shape)))
        )
        return F.move_axis(
            field.reshape(batch, *output_shape, offset_group, *geometry.window, component_count), rank + 1, -2
        )

    offsets, point_rank, taps = arrange_by_point(offset, rank), 2 * rank + 2, []
    for axis, size in enumerate(spatial_shape):
        starts = F.align_to_axis(
            F.arange(output_shape[axis]) * geometry.strides[axis] - geometry.pads[axis][0], 1 + axis, point_rank
        )
        tap_offsets = F.align_to_axis(
            F.arange(geometry.window[axis]) * geometry.dilations[axis], 1 + rank + axis, point_rank
        )
        taps.append(Taps.from_position((starts + tap_offsets).astype(offsets.dtype) + offsets[..., axis], size))
    taps.append(Taps(F.align_to_axis(F.arange(offset_group), point_rank - 1, point_rank + 1)))
    image = to_channels_last(widen_tensor(F.require_shape(x, (batch, channels, *spatial_shape))))
    image = image.reshape(batch, *spatial_shape, offset_group, channels // offset_group)
    terms, axes = _gather_weighted_pixels(image, F.align_to_axis(F.arange(batch), 0, point_rank), taps)
    patches = terms.sum(axes) if mask is None else terms.sum(axes) * arrange_by_point(mask, 1)
    weights = widen_tensor(w).reshape(*w.shape[:2], tap_count).transpose(2, 1, 0)
    y = P.Conv((1,), (1,), ((0, 0),), group)(patches.reshape(batch * prod(output_shape), tap_count, channels), weights)
    y = y if bias is None else y + F.require_shape(widen_tensor(bias), w.shape[:1])
    return to_channels_first(y.reshape(batch, *output_shape, w.shape[0])).astype(x.dtype)


def _read_max_counts(counts: Sequence[Value]) -> list[Size]:
    """Return the largest element of each of `counts`, which is read at run time."""
    bounded = (F.minimum(F.where(count > 0, count, 0), MAX_SAMPLES + 1).astype(INT64) for count in counts)
    largest = F.concat([count.max().reshape(1) for count in bounded], 0)
    max_counts = F.maximum(largest, 1).read_sizes()
    for size in max_counts:
        get_assumptions().require(
            MAX_SAMPLES,
            ">=",
            size,
            f"has a region that is too large: a bin requires over {MAX_SAMPLES} samples per side",
        )
    return [maximum(size, 1) for size in max_counts]


def _conform_boxes(x: Value, rois: Value, column_count: int, bins: Sequence[int]) -> Value:
    if x.ndim != 4 or len(bins) != 2 or min(bins) < 1:
        raise ShapeError(
            f"requires an input of rank 4 and two output sizes >= 1, got rank {x.ndim} and output sizes {list(bins)}"
        )
    return widen_tensor(F.require_shape(rois, (rois.shape[0], column_count)))


@onnx_op(since=16)
def RoiAlign(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    """Pool interpolated samples of each of `rois`. The points are [region, row, column, sample row, sample column]."""
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise ShapeError(
            "requires mode avg or max and coordinate_transformation_mode half_pixel or output_half_pixel, got "
            f"{mode!r} and {coordinate_transformation_mode!r}"
        )
    is_half_pixel, bins = coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    boxes = _conform_boxes(x, rois, 4, bins) * spatial_scale - 0.5 * is_half_pixel
    starts = [F.align_to_axis(boxes[:, 1 - axis], 0, 5) for axis in range(2)]
    sides = [F.align_to_axis(boxes[:, 3 - axis], 0, 5) - starts[axis] for axis in range(2)]
    pitches = [(side if is_half_pixel else F.maximum(side, 1)) / count for side, count in zip(sides, bins, strict=True)]
    samples = [F.to_tensor(sampling_ratio, boxes.dtype) if sampling_ratio > 0 else ceil(pitch) for pitch in pitches]
    max_counts, taps = [sampling_ratio] * 2 if sampling_ratio > 0 else _read_max_counts(samples), []
    for axis, (size, pitch, count) in enumerate(zip(x.shape[2:], pitches, samples, strict=True)):
        # A region with fewer samples than the largest repeats its last sample, which a sum must exclude.
        sample_indices = F.align_to_axis(F.arange(max_counts[axis]).astype(boxes.dtype), 3 + axis, 5)
        corner = starts[axis] + F.align_to_axis(F.arange(bins[axis]).astype(boxes.dtype), 1 + axis, 5) * pitch
        position = corner + (F.minimum(sample_indices, count - 1) + 0.5) * pitch / count
        is_valid = (position >= -1) & (position <= size) & (count > (sample_indices if mode == "avg" else 0))
        axis_taps = Taps.from_position(F.minimum(F.maximum(position, 0), size - 1), size, padding="border")
        taps.append(attrs.evolve(axis_taps, is_valid=is_valid[..., None]))
    terms, _ = _gather_weighted_pixels(
        to_channels_last(widen_tensor(x)), F.align_to_axis(F.require_shape(batch_indices, boxes.shape[:1]), 0, 5), taps
    )
    y = F.reduce("add" if mode == "avg" else "max", terms, range(3, 7))
    if mode == "avg":
        total = F.maximum(samples[0] * samples[1], 1)
        y = y / F.align_to_axis(total, 0, 4).astype(y.dtype)
    return to_channels_first(y).astype(x.dtype)


@onnx_op("RoiAlign")
def align_without_half_pixel(x: Value, rois: Value, batch_indices: Value, **attributes: Any) -> Value:
    return RoiAlign(x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)


@onnx_op()
def MaxRoiPool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1) -> Value:
    """Take the maximum of each bin of `rois`. The points are [region, row, column].

    A bin with fewer pixels than the largest bin repeats its last pixel.
    """
    boxes = _conform_boxes(x, rois, 5, pooled_shape)
    scaled = boxes[:, 1:] * spatial_scale
    corners = F.where(scaled < 0, ceil(scaled - 0.5), floor(scaled + 0.5))
    edges = []
    for axis, (size, bin_count) in enumerate(zip(x.shape[2:], pooled_shape, strict=True)):
        start, end = F.align_to_axis(corners[:, 1 - axis], 0, 3), F.align_to_axis(corners[:, 3 - axis], 0, 3)
        pitch = F.maximum(end - start + 1, 1) / bin_count
        bin_index = F.align_to_axis(F.arange(bin_count).astype(boxes.dtype), 1 + axis, 3)
        sides = floor(bin_index * pitch), ceil((bin_index + 1) * pitch)
        edges.append([clamp_to_index(start + side, size + 1) for side in sides])
    taps = []
    for (first, stop), max_count in zip(edges, _read_max_counts([stop - first for first, stop in edges]), strict=True):
        index = F.minimum(first[..., None] + F.arange(max_count), F.maximum(stop - 1, 0)[..., None])
        taps.append(Taps(index, is_valid=(stop > first)[..., None]))
    terms, axes = _gather_weighted_pixels(to_channels_last(x), F.align_to_axis(boxes[:, 0].astype(INT64), 0, 3), taps)
    return to_channels_first(terms.max(axes))
