"""The interpolation filters that Resize and the sampling operators share."""

from kernelrt.dtypes import FLOAT32, INT64, is_float
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import cast_with_saturation, narrow_result, widen_tensor
from kernelrt.graph.core.value import Value
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size

RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}
"""Maps a filter to the number of pixels on each side of a position that have a nonzero weight."""

CUBIC_SLOPE = -0.75
"""The default slope of the cubic filter at a distance of one pixel."""


def parse_filter_name(mode: str) -> str:
    """Return the key of RADIUS for `mode`, without the rank prefix of older opsets, as in "bilinear"."""
    name = mode.removeprefix("bi").removeprefix("tri")
    if name not in RADIUS:
        raise ShapeError(f"requires mode to be one of {', '.join(RADIUS)}, got {mode!r}")
    return name


def floor(x: Value) -> Value:
    return F.apply_elementwise("floor", x)


def ceil(x: Value) -> Value:
    return F.apply_elementwise("ceil", x)


def compute_tap_positions(position: Value, radius: Size) -> Value:
    """Return the `radius` integer positions on each side of `position`, along a new last axis."""
    return floor(position)[..., None] + (F.arange(2 * radius) + (1 - radius)).astype(position.dtype)


def compute_filter_weight(distance: Value, filter_name: str, slope: float = CUBIC_SLOPE) -> Value:
    d = abs(distance)
    if filter_name == "linear":
        return F.maximum(1 - d, 0)
    near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (d - 1) * (d - 2) * (d - 2)
    return F.where(d <= 1, near, F.where(d >= 2, 0, far))


def is_inside(position: Value, size: Size) -> Value:
    return (position >= 0) & (position <= size - 1)


def clamp_to_index(position: Value, size: Size) -> Value:
    """Clamp the integer-valued `position` to [0, `size` - 1], as int64. NaN maps to 0."""
    return F.minimum(F.where(position > 0, position, 0), size - 1).astype(INT64)


def to_float(x: Value) -> Value:
    """Convert the pixels `x` to a floating-point dtype for interpolation."""
    if is_float(x.dtype):
        return widen_tensor(x)
    return x.astype(FLOAT32 if x.dtype.itemsize < 4 else float)


def to_pixels(y: Value, like: Value) -> Value:
    """Convert the interpolated values `y` to the dtype of `like`. Integers are rounded and saturated."""
    return narrow_result(y, like.dtype) if is_float(like.dtype) else cast_with_saturation(y, like.dtype)
