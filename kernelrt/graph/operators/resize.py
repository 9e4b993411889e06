"""Resize and Upsample. Each axis is resized separately, with a table of indices and a table of weights."""

import functools
import operator
from collections.abc import Sequence
from fractions import Fraction

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT64
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Operand, Value
from kernelrt.graph.operators import interpolation
from kernelrt.graph.operators.interpolation import CUBIC_SLOPE, RADIUS, ceil, floor
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.operators.spatial import to_channels_first, to_channels_last
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, ceildiv, divide_exactly, estimate_size, floordiv, maximum

MAX_DENOMINATOR = 4096
"""The largest denominator of the fraction that approximates a float32 scale."""

FLOAT32_ROUNDING_TOLERANCE = Fraction(1, 1 << 25)
"""A float32 product that is below an integer by at most this relative error still rounds to that integer."""

MAX_SEPARATE_TAPS = 4
"""Up to this count, each tap is a separate gather, which preserves the tensor's rank and so its memory layout."""

ROUNDINGS = {
    "round_prefer_floor": lambda position: ceil(position - 0.5),
    "round_prefer_ceil": lambda position: floor(position + 0.5),
    "floor": floor,
    "ceil": ceil,
}
CENTRED_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


@attrs.frozen(eq=False)
class AxisResize:
    """The parameters for resizing one axis."""

    axis: int
    input_size: Size
    output_size: Size
    ratio: tuple[Size, Size]
    """The scale as (numerator, denominator). It is exact if `scale` is None, and otherwise at most `scale`."""
    scale: Value | None = None
    """The model's scale for this axis, or None if the model specifies sizes."""
    factor: int | None = None
    """The scale, if it is known to be an integer."""
    region: tuple[Operand, Operand] = (0, 1)

    def to_input_length(self, length: Value) -> Value:
        """Convert `length` from output to input pixels, with a single rounding so that ties stay exact."""
        if self.scale is None:
            return length * self.ratio[1] / self.ratio[0]
        return (length.astype(self.scale.dtype) / self.scale).astype(FLOAT64)


def _plan_from_sizes(x: Value, axes: Sequence[int], requested_sizes: Sequence[Size], policy: str) -> list[AxisResize]:
    if policy not in ("stretch", "not_larger", "not_smaller"):
        raise ShapeError(f"requires keep_aspect_ratio_policy to be stretch, not_larger or not_smaller, got {policy!r}")
    ratios = [(extent, x.shape[axis]) for axis, extent in zip(axes, requested_sizes, strict=True)]
    if policy != "stretch":
        best = ratios[0]
        for ratio in ratios[1:]:
            if get_assumptions().decide(ratio[0] * best[1], ">=", best[0] * ratio[1]) == (policy == "not_smaller"):
                best = ratio
        ratios = [best] * len(axes)
        requested_sizes = [floordiv(2 * x.shape[a] * best[0] + best[1], 2 * best[1]) for a in axes]
    resizes = []
    for axis, extent, ratio in zip(axes, requested_sizes, ratios, strict=True):
        # The requested batch and channel sizes nearly always equal the input's, so a guard assumes that they do.
        factor = 1 if axis < 2 and get_assumptions().decide(ratio[0], "==", ratio[1]) else divide_exactly(*ratio)
        resizes.append(
            AxisResize(axis, x.shape[axis], extent, ratio, None, factor if isinstance(factor, int) else None)
        )
    return resizes


def _scale_size(size: Size, scale: np.float32) -> Size | None:
    """Return the float32 product `size * scale` rounded down, or None if a Size cannot express it."""
    if not 0 < scale < np.inf:
        raise ShapeError(f"requires finite scales > 0, got {scale}")
    exact = Fraction(float(scale))
    simple = exact.limit_denominator(MAX_DENOMINATOR)
    if simple.denominator > 1 and isinstance(size, int):
        return int(np.float32(size) * scale)
    if np.float32(simple) == scale and exact >= simple * (1 - FLOAT32_ROUNDING_TOLERANCE):
        return size * simple.numerator // simple.denominator
    return None


def _plan_from_scales(x: Value, axes: Sequence[int], scales: Value) -> list[AxisResize]:
    scales, input_sizes = F.require_shape(scales.astype(FLOAT32), [len(axes)]), [x.shape[axis] for axis in axes]
    extents: Sequence[Size | None] = [None]
    if scales.is_constant:
        extents = list(map(_scale_size, input_sizes, scales.numpy(), strict=True))
        factors = [int(scale) if scale % 1 == 0 else None for scale in scales.numpy()]
    if None in extents:
        # The sizes are read at run time. Runs with different scales share a variant if the same scales equal 1.
        products = F.where(scales > 0, floor(F.to_tensor(input_sizes, FLOAT32) * scales), -1)
        runtime_values = F.concat([products.astype(INT64), F.equal(scales, 1).astype(INT64)], 0).read_sizes()
        factors = [1 if get_assumptions().decide(is_one, "==", 1) else None for is_one in runtime_values[len(axes) :]]
        extents = runtime_values[: len(axes)]
    resizes = []
    for i, (axis, size, extent, factor) in enumerate(zip(axes, input_sizes, extents, factors, strict=True)):
        assert extent is not None
        extent = size if factor == 1 else extent
        resizes.append(AxisResize(axis, size, extent, (extent, size), scales[i], factor))
    return resizes


def _compute_source_positions(resize: AxisResize, mode: str) -> Value:
    """Return the input coordinate of each output pixel, under the coordinate transformation `mode`."""
    size, extent = resize.input_size, resize.output_size
    index, has_multiple_outputs = F.arange(extent).astype(FLOAT64), F.to_tensor(extent, INT64) > 1
    match mode:
        case "asymmetric":
            return resize.to_input_length(index)
        case "tf_half_pixel_for_nn":
            return resize.to_input_length(index + 0.5)
        case "half_pixel":
            return resize.to_input_length(index + 0.5) - 0.5
        case "pytorch_half_pixel":
            return F.where(has_multiple_outputs, resize.to_input_length(index + 0.5) - 0.5, 0)
        case "half_pixel_symmetric":
            offset = (size - resize.to_input_length(F.to_tensor(extent, FLOAT64))) / 2
            return offset + resize.to_input_length(index + 0.5) - 0.5
        case "align_corners":
            return index * (size - 1) / maximum(extent - 1, 1)
        case "tf_crop_and_resize":
            start, end = (F.to_tensor(bound, FLOAT64) * (size - 1) for bound in resize.region)
            return start + F.where(has_multiple_outputs, index * (end - start) / (extent - 1), (end - start) / 2)
    raise ShapeError(f"has an unsupported coordinate_transformation_mode={mode!r}")


@attrs.frozen
class ResizeMethod:
    filter: str
    coordinates: str
    rounding: str
    slope: float = CUBIC_SLOPE
    antialias: bool = False
    exclude_outside: bool = False

    def is_identity(self, resize: AxisResize) -> bool:
        return resize.factor == 1 and self.coordinates != "tf_crop_and_resize"

    def is_repetition(self, resize: AxisResize) -> bool:
        """Return whether `resize` only repeats each pixel `resize.factor` times."""
        if self.filter != "nearest" or resize.factor is None:
            return False
        if self.coordinates == "asymmetric":
            return self.rounding == "floor" or (self.rounding, resize.factor) == ("round_prefer_floor", 2)
        return self.coordinates in CENTRED_MODES and self.rounding.startswith("round")

    def resize_axis(self, x: Value, resize: AxisResize) -> Value:
        position, axis = _compute_source_positions(resize, self.coordinates), resize.axis
        if self.filter == "nearest":
            index = interpolation.clamp_to_index(ROUNDINGS[self.rounding](position), resize.input_size)
            return F.gather(x, {axis: F.align_to_axis(index, axis, x.ndim)})
        index, weight = self._compute_taps(position, resize)
        weight, tap_count = weight.astype(x.dtype), index.shape[1]
        if isinstance(tap_count, int) and tap_count <= MAX_SEPARATE_TAPS:
            index, weight = index.T, weight.T
            gathered = (F.gather(x, {axis: F.align_to_axis(index[tap], axis, x.ndim)}) for tap in range(tap_count))
            return functools.reduce(
                operator.add, (p * F.align_to_axis(weight[i], axis, x.ndim) for i, p in enumerate(gathered))
            )
        weight = weight.reshape(*weight.shape, *[1] * (x.ndim - 1 - axis))
        return (F.take(x, index, axis) * weight).sum(axis + 1)

    def _compute_taps(self, position: Value, resize: AxisResize) -> tuple[Value, Value]:
        """Return the input indices and the weights for `position`, both as [output, tap]."""
        radius: Size = RADIUS[self.filter]
        width: Operand = 1
        if self.antialias:
            radius = maximum(ceildiv(radius * resize.ratio[1], resize.ratio[0]), radius)
            width = F.maximum(resize.to_input_length(F.to_tensor(1, FLOAT64)), 1)
        tap_positions = interpolation.compute_tap_positions(position, radius)
        weight = interpolation.compute_filter_weight(
            (tap_positions - position[:, None]) / width, self.filter, self.slope
        )
        if self.exclude_outside:
            weight = F.where(interpolation.is_inside(tap_positions, resize.input_size), weight, 0)
        if self.exclude_outside or self.antialias:
            weight = weight / weight.sum(1, keepdims=True)
        return interpolation.clamp_to_index(tap_positions, resize.input_size), weight


def _repeat_pixels(x: Value, factors: dict[int, int]) -> Value:
    is_image = min(factors) >= 2
    counts = [factors.get(axis, 1) for axis in range(x.ndim)]
    if is_image:
        x, counts = to_channels_last(x), [counts[0], *counts[2:], counts[1]]
    pairs = list(zip(x.shape, counts, strict=True))
    expanded = x.reshape(*(n for size, _ in pairs for n in (size, 1)))
    y = F.broadcast_to(expanded, [n for pair in pairs for n in pair]).reshape(*(size * count for size, count in pairs))
    return to_channels_first(y) if is_image else y


def _resize_axes(x: Value, resizes: Sequence[AxisResize], method: ResizeMethod) -> Value:
    resizes = [resize for resize in resizes if not method.is_identity(resize)]
    for resize in resizes:
        get_assumptions().require(resize.output_size, ">=", 0, "requires scales > 0 and sizes >= 0")
    if not resizes:
        return x
    if all(map(method.is_repetition, resizes)):
        return _repeat_pixels(x, {resize.axis: resize.factor or 0 for resize in resizes})

    def get_sort_key(resize: AxisResize) -> tuple[bool, int]:
        """Order the axes so that inner ones, which are slowest to gather, are resized while the tensor is smallest."""
        is_symbolic_to_literal = isinstance(resize.output_size, int) and not isinstance(resize.input_size, int)
        is_upsampling = (
            estimate_size(resize.output_size) > estimate_size(resize.input_size) and not is_symbolic_to_literal
        )
        return is_upsampling, -resize.axis if is_upsampling else resize.axis

    y = x if method.filter == "nearest" else interpolation.to_float(x)
    y = functools.reduce(method.resize_axis, sorted(resizes, key=get_sort_key), y)
    return y if method.filter == "nearest" else interpolation.to_pixels(y, x)


@onnx_op(since=11)
def Resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = CUBIC_SLOPE,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    resized_axes = [*map(x.normalise_axis, axes or range(x.ndim))]
    if nearest_mode not in ROUNDINGS or len(set(resized_axes)) < len(resized_axes):
        raise ShapeError(
            f"requires distinct axes and a nearest_mode among {', '.join(ROUNDINGS)}, got axes={list(axes)} and "
            f"nearest_mode={nearest_mode!r}"
        )
    roi, scales, sizes = (
        None if v is None or get_assumptions().decide(v.size, "==", 0) else v for v in (roi, scales, sizes)
    )
    if scales is not None and sizes is None:
        resizes = _plan_from_scales(x, resized_axes, scales)
    elif sizes is not None and scales is None:
        resizes = _plan_from_sizes(
            x, resized_axes, F.require_shape(sizes, [len(resized_axes)]).read_sizes(), keep_aspect_ratio_policy
        )
    else:
        raise ShapeError(f"requires either scales or sizes, got {'neither' if scales is None else 'both'}")
    filter_name, coordinates = interpolation.parse_filter_name(mode), coordinate_transformation_mode
    method = ResizeMethod(filter_name, coordinates, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    if coordinates != "tf_crop_and_resize":
        return _resize_axes(x, resizes, method)
    resizes = _assign_regions(resizes, roi)
    y = _resize_axes(x, resizes, method)
    for resize in resizes:
        is_inside = interpolation.is_inside(_compute_source_positions(resize, coordinates), resize.input_size)
        y = F.where(F.align_to_axis(is_inside, resize.axis, x.ndim), y, extrapolation_value)
    return y


def _assign_regions(resizes: Sequence[AxisResize], roi: Value | None) -> list[AxisResize]:
    """Return `resizes` with their regions set from `roi`, omitting those that are known to be the identity."""
    if roi is None:
        raise ShapeError("requires input roi when coordinate_transformation_mode is tf_crop_and_resize")
    bounds = F.require_shape(roi, [2 * len(resizes)]).astype(FLOAT64).reshape(2, len(resizes))
    return [
        attrs.evolve(resize, region=(bounds[0, i], bounds[1, i]))
        for i, resize in enumerate(resizes)
        if not (resize.factor == 1 and roi.is_constant and bounds.numpy()[:, i].tolist() == [0, 1])
    ]


@onnx_op("Upsample", "Resize", since=7)
def resize_asymmetric(x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    """Apply Upsample, or Resize before opset 11.

    Those opsets do not specify the rounding. ONNX Runtime rounds down when upsampling, and up when downsampling.
    """
    scales, filter_name = F.to_tensor(scales, FLOAT32), interpolation.parse_filter_name(mode)
    resizes = _plan_from_scales(x, range(x.ndim), scales)
    downsampling_flags = [
        s.factor is None and not get_assumptions().decide(s.output_size, ">=", s.input_size) for s in resizes
    ]
    for is_downsampling, rounding in (True, "ceil"), (False, "floor"):
        selected = [resize for resize, flag in zip(resizes, downsampling_flags, strict=True) if flag == is_downsampling]
        x = _resize_axes(x, selected, ResizeMethod(filter_name, "asymmetric", rounding))
    return x
