"""Decides where Winograd's algorithm is accurate enough: for which weights, and for which tiles of an image.

Its rounding error in an output is proportional to the Euclidean norm of the whole tile of inputs, whereas the error
allowed is proportional to the magnitudes of that output's own terms. For unstructured weights, the latter are
proportional to the magnitudes of the inputs in the output's window, so comparing two norms of the inputs is enough.
"""

import functools
import math
import operator
from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, INT64
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.kernel.language import Builder, Pointer, Val
from kernelrt.kernel.library.conv.winograd_transforms import AxisFiltering, transform_grid
from kernelrt.kernel.routine import Routine
from kernelrt.kernel.summation import BLOCK_TERMS

MAX_NOISE_RATIO = 36.0
"""The limit on noise × tile norm / window magnitude. At 40, one dominant channel can reach an error of 1e-5."""

MAX_INTEGER_FRACTION = 1 / 16
"""The limit on the fraction of a filter's weights that are integers, zeros included.

Integer weights must give exact sums, and zero weights must cancel their inputs.
"""

MAX_SIGN_BIAS = 0.95
"""The limit on |Σw| / Σ|w| in a filter. Rounding errors of terms of one sign add up instead of cancelling."""

MIN_CHANNEL_FRACTION, MIN_TAP_FRACTION = 2.0**-10, 2.0**-4
"""The minimum magnitude of a filter's weights for one channel and for one tap, relative to the mean.

Trained networks have 0.007 and 0.2.
"""

MAX_MAGNITUDE = 2.0**40
"""Weights below this cannot overflow with inputs whose squares are finite, nor can larger inputs' squares underflow."""


def compute_channel_gains(weights: Value, group_count: int) -> Value:
    """Return each input channel's influence on the filters as [group, channel], or NaN if `weights` have structure.

    `weights` are [*window, channel, filter]. Filters and channels that are entirely zero are not structure.
    """
    *window, channel_count, _ = weights.shape
    taps = weights.reshape(math.prod(window), channel_count, group_count, -1)
    by_channel, by_tap = abs(taps).sum(0, keepdims=True), abs(taps).sum(1, keepdims=True)
    totals = by_tap.sum(0, keepdims=True)
    is_used = totals > 0
    fractions = by_channel * (channel_count / F.where(is_used, totals, 1))
    gains = fractions.mean(3, keepdims=True)
    integer_fraction = F.equal(F.apply_elementwise("round", taps), taps).astype(FLOAT32).mean((0, 1), keepdims=True)
    is_structured = (
        (integer_fraction > MAX_INTEGER_FRACTION)
        | (abs(taps.sum((0, 1), keepdims=True)) > MAX_SIGN_BIAS * totals)
        | (by_tap.min(0, keepdims=True) * taps.shape[0] < MIN_TAP_FRACTION * totals)
        | ((fractions - MIN_CHANNEL_FRACTION * gains).min(1, keepdims=True) < 0)
    )
    is_unsuitable = ((is_used & is_structured) | ~(totals < MAX_MAGNITUDE)).max()
    return F.where(is_unsuitable, np.nan, gains).reshape(channel_count, group_count).T


@attrs.frozen
class RangeCheck(Routine):
    """Returns 1 if a tile needs the direct sum, as it does if any input or gain is not finite.

    Its parameters are a table of each input pixel's address, the first channel, the gains of `channel_count` channels
    from there, and for each axis how many of the tile's outputs lie inside the image.
    """

    axes: tuple[AxisFiltering, ...]
    channel_count: int

    def emit(self, k: Builder) -> None:
        table, first_channel = k.add_pointer_parameter(INT64), k.add_integer_parameter()
        gains, output_counts = k.add_pointer_parameter(FLOAT32), [k.add_integer_parameter() for _ in self.axes]
        magnitudes: list[Val] = []
        squares: list[Val] = []
        line_length = self.axes[-1].product_count
        for start in range(0, math.prod(axis.product_count for axis in self.axes), line_length):
            addresses = ((table + index).load() for index in range(start, start + line_length))
            line, square = self._measure_pixels([k.to_pointer(x, FLOAT32) + first_channel for x in addresses], gains)
            magnitudes += line
            squares.append(square)
        min_magnitude = k.variable(k.constant(math.inf, FLOAT32))

        def include_window(output: int, magnitude: Val) -> None:
            coordinates = np.unravel_index(output, [axis.output_count for axis in self.axes])
            are_inside = (count > int(index) for index, count in zip(coordinates, output_counts, strict=True))
            total = k.select(functools.reduce(operator.and_, are_inside), magnitude.reduce(operator.add), math.inf)
            min_magnitude.set(k.select(total < min_magnitude.get(), total, min_magnitude.get()))

        sum_windows = [(axis.product_count, functools.partial(_sum_windows, axis)) for axis in self.axes]
        transform_grid(magnitudes.__getitem__, include_window, sum_windows)
        square = functools.reduce(operator.add, squares).reduce(operator.add)
        noise = math.prod(axis.noise for axis in self.axes) * math.sqrt(min(self.channel_count, BLOCK_TERMS))
        limit = min_magnitude.get() * (MAX_NOISE_RATIO / noise)
        with k.when((square <= limit * limit) & (square < math.inf) & (limit > 1 / MAX_MAGNITUDE)):
            k.emit_return()
        # The transforms of a tile of zeros are exact.
        is_zero = functools.reduce(operator.add, magnitudes).reduce(operator.add).eq(0) & square.eq(0)
        k.emit_return((~is_zero).astype(np.int32))

    def _measure_pixels(self, pixels: Sequence[Pointer], gains: Pointer) -> tuple[list[Val], Val]:
        """Return each pixel's sum of |gain × input|, and the sum of all their squares, not yet added across lanes."""
        k, lanes = gains.k, self.target.count_lanes(FLOAT32)
        zeros = k.constant(0, FLOAT32).splat(lanes)
        magnitudes, total = [k.variable(zeros) for _ in pixels], k.variable(zeros)
        for lane_range in k.iterate_lanes(0, self.channel_count, [lanes]):
            gain, square = (gains + lane_range.start).load(lanes, lane_range.mask), None
            for pixel, magnitude in zip(pixels, magnitudes, strict=True):
                x = abs((pixel + lane_range.start).load(lanes, lane_range.mask))
                magnitude.set(k.fma(x, gain, magnitude.get()))
                square = x * x if square is None else k.fma(x, x, square)
            assert square is not None
            total.set(k.fma(square, gain * gain, total.get()))
        return [magnitude.get() for magnitude in magnitudes], total.get()


def _sum_windows(axis: AxisFiltering, inputs: Sequence[Val]) -> list[Val]:
    starts = range(0, axis.output_count * axis.stride, axis.stride)
    return [functools.reduce(operator.add, inputs[start : start + axis.tap_count]) for start in starts]
