"""Transposed convolution, as one ordinary convolution for each phase of its stride. Conv's gradient also uses it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from kernelrt.graph import sizes
from kernelrt.graph.core import basic as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.primitives import composite
from kernelrt.graph.sizes import Size, prod

if TYPE_CHECKING:
    from kernelrt.graph.core.value import Value

type Pads = tuple[tuple[Size, Size], ...]

MAX_SEPARATE_PHASES = 16
"""Up to this phase count, a task for each phase is cheaper than a copy that interleaves the phases."""


@attrs.frozen
class Phases:
    """Along one axis of a transposed convolution, the outputs `stride * q + r` for `count` consecutive phases r.

    For the i-th phase, tap `first_tap + i + j * tap_stride` multiplies input `q - delay - j * dilation`, for each j in
    `range(tap_count)`. That is an ordinary convolution, with no zeros inserted into the input or the weights.
    """

    count: int
    first_tap: int
    tap_count: int
    tap_stride: int
    delay: int
    dilation: int

    @property
    def lookback(self) -> int:
        """The distance from q back to the earliest input that these phases read."""
        return self.delay + max(self.tap_count - 1, 0) * self.dilation

    def select_weights(self, w: Value, axis: int) -> Value:
        """Return the weights `w` with `axis` replaced by two axes: the taps in reverse order, and the phases."""
        last = self.first_tap + (self.tap_count - 1) * self.tap_stride
        phase_taps = [F.narrow(w, axis, last + i, self.tap_count, -self.tap_stride) for i in range(self.count)]
        return F.concat([taps[(*[slice(None)] * (axis + 1), None)] for taps in phase_taps], axis + 1)


def _list_phases(window: int, stride: int, dilation: int, should_merge: bool) -> list[Phases]:
    """Return the phases of one axis in order. With `should_merge`, they form as few runs as possible."""
    common = math.gcd(stride, dilation)
    tap_stride = stride // common
    first_taps = {tap * dilation % stride: tap for tap in range(min(tap_stride, window))}
    runs: list[Phases] = []
    for phase in range(stride):
        first_tap = first_taps.get(phase, window)
        tap_count = len(range(first_tap, window, tap_stride))
        run = Phases(
            1, first_tap, tap_count, tap_stride, first_tap * dilation // stride if tap_count else 0, dilation // common
        )
        if runs and runs[-1].tap_count == tap_count and (not tap_count or (should_merge and dilation == 1)):
            runs[-1] = attrs.evolve(runs[-1], count=runs[-1].count + 1)
        else:
            runs.append(run)
    return runs


def _convolve_phases(x: Value, w: Value, bias: Value | None, runs: Sequence[Phases], groups: int, pads: Pads) -> Value:
    """Compute the phases in `runs` as [batch, q0, r0, q1, r1, ..., filter].

    `x` holds only the inputs that they read.
    """
    rank, counts, filters_per_group = len(runs), [run.count for run in runs], w.shape[1]
    extents = [n + sum(pad) - (run.lookback - run.delay) for n, pad, run in zip(x.shape[1:-1], pads, runs, strict=True)]
    shape = (
        x.shape[0],
        *(size for pair in zip(extents, counts, strict=True) for size in pair),
        groups * filters_per_group,
    )
    if not all(run.tap_count for run in runs):
        return F.full(shape, 0, x.dtype) if bias is None else F.broadcast_to(bias, shape)
    for axis, run in reversed(list(enumerate(runs, 2))):
        w = run.select_weights(w, axis)
    w = w.reshape(groups, w.shape[0] // groups, *w.shape[1:])
    w = w.transpose(*range(3, w.ndim, 2), 1, 0, *range(4, w.ndim, 2), 2)
    convolve = composite.Conv((1,) * rank, tuple(run.dilation for run in runs), pads, groups)
    y = convolve(x, w.reshape(*w.shape[: rank + 1], prod(w.shape[rank + 1 :])))
    if bias is not None:
        repeated = F.broadcast_to(
            bias.reshape(groups, 1, filters_per_group), (groups, math.prod(counts), filters_per_group)
        )
        # The repeated bias is stored in full, since otherwise the addition could not be an epilogue.
        y += P.COPY(repeated.reshape(y.shape[-1]))
    y = y.reshape(x.shape[0], *extents, groups, *counts, filters_per_group)
    interleaved = (axis for index in range(1, rank + 1) for axis in (index, index + rank + 1))
    return y.transpose(0, *interleaved, rank + 1, -1).reshape(*shape)


def _find_equivalent_pads(x: Value, window: Sequence[int], dilations: Sequence[int], crops: Pads) -> Pads | None:
    """Return the pads with which an ordinary convolution gives the cropped result for strides of one.

    Return None if a pad could be negative.
    """
    axes = zip(x.shape[1:-1], window, dilations, crops, strict=True)
    pads = tuple(
        ((taps - 1) * d - start, get_assumptions().resolve(start + extent - n)) for n, taps, d, (start, extent) in axes
    )
    return pads if all(sizes.is_never_negative(size) for pad in pads for size in pad) else None


def convolve_transposed(
    x: Value,
    w: Value,
    bias: Value | None,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    crops: Pads,
) -> Value:
    """Return the channels-last transposed convolution of `x` by `w`, [channel, filter of a group, *window].

    `crops` holds the (start, extent) of the result on each spatial axis.
    """
    window = [get_assumptions().specialise(size) for size in w.shape[2:]]
    if set(strides) == {1} and (pads := _find_equivalent_pads(x, window, dilations, crops)):
        single_phases = [
            _list_phases(size, 1, dilation, False)[0] for size, dilation in zip(window, dilations, strict=True)
        ]
        y = _convolve_phases(x, w, bias, single_phases, groups, pads)
        return y.reshape(x.shape[0], *(extent for _, extent in crops), y.shape[-1])
    phase_extents = [sizes.ceildiv(sum(crop), stride) for crop, stride in zip(crops, strides, strict=True)]
    rank, has_few_phases = len(phase_extents), math.prod(strides) <= MAX_SEPARATE_PHASES
    # Only the last axis's phases are adjacent in the result, where one matrix product can write them all.
    should_merge = [not has_few_phases or (axis == rank - 1 and groups == 1) for axis in range(rank)]
    runs = list(map(_list_phases, window, strides, dilations, should_merge, strict=True))
    before = [max(run.lookback for run in axis) for axis in runs]
    after = [sizes.maximum(count - size, 0) for count, size in zip(phase_extents, x.shape[1:-1], strict=True)]

    def assemble_phases(image: Value, selected: tuple[Phases, ...]) -> Value:
        axis = len(selected)
        if axis == rank:
            return _convolve_phases(image, w, bias, selected, groups, ((0, 0),) * rank)
        parts = []
        for run in runs[axis]:
            inputs = F.narrow(
                image, 1 + axis, before[axis] - run.lookback, phase_extents[axis] + run.lookback - run.delay
            )
            parts.append(assemble_phases(inputs, (*selected, run)))
        return F.concat(parts, 2 + 2 * axis)

    y = assemble_phases(F.pad(x, [(0, 0), *zip(before, after, strict=True), (0, 0)]), ())
    y = y.reshape(y.shape[0], *(n * stride for n, stride in zip(phase_extents, strides, strict=True)), y.shape[-1])
    for axis, (start, extent) in enumerate(crops, 1):
        y = F.narrow(y, axis, start, extent)
    return y
