"""Elementwise operations whose result has a very short last axis, as when an RGB image is made channels-last.

The second-to-last axis is vectorised. Each index of the last axis gives one vector, and a shuffle interleaves them. The
result may have a gap after each pixel, as when three one-byte channels are padded to a word.
"""

import itertools
from functools import cached_property

import attrs

from kernelrt.dtypes import BOOL
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.sizes import Size, estimate_size
from kernelrt.kernel.formula_emitter import FormulaEmitter, collect_views
from kernelrt.kernel.library.elementwise.generic import Loops
from kernelrt.kernel.routine import kernel_for

MAX_INTERLEAVED_SIZE = 4


@kernel_for(None)
@attrs.frozen
class InterleavingLoops(Loops):
    priority = 1  # TransposingLoops applies to some of the same steps, and is slower on them.

    @property
    def is_applicable(self) -> bool:
        formula = self.formula
        if (
            formula.reduced_axes
            or len(formula.shape) < 2
            or formula.shape[-1] not in range(2, MAX_INTERLEAVED_SIZE + 1)
        ):
            return False
        result, *others = collect_views(formula)
        is_interleaved = result.get_stride(-1) == 1 and result.get_stride(-2) in range(
            estimate_size(formula.shape[-1]), MAX_INTERLEAVED_SIZE + 1
        )
        reads_result = any(isinstance(term, Access) and term.view == result for term in formula.terms)
        return is_interleaved and not reads_result and all(view.get_stride(-2) in (0, 1) for view in others)

    @cached_property
    def lane_axis(self) -> int:
        return len(self.formula.shape) - 2

    @cached_property
    def is_strided(self) -> bool:
        return False

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return (self.lanes,)

    @cached_property
    def row_axes(self) -> list[int]:
        return list(range(self.lane_axis))

    @cached_property
    def reduction_size(self) -> Size:
        return self.formula.shape[-1]

    def _emit_sweeps(self, emitter: FormulaEmitter, cache_buffers: object) -> None:
        k, lane_range, count = emitter.call.k, emitter.lane_range, estimate_size(self.reduction_size)
        parts = [
            emitter.fix_axes({self.lane_axis + 1: index}).evaluate().splat(lane_range.lanes) for index in range(count)
        ]
        pitch = estimate_size(self.formula.destination.view.get_stride(-2) or count)
        positions = list(itertools.product(range(lane_range.lanes), range(pitch)))
        mask = None if lane_range.mask is None else lane_range.mask.shuffle([lane for lane, _ in positions])
        if pitch > count:
            is_filled = k.vector([index < count for _, index in positions], BOOL)
            mask = is_filled if mask is None else mask & is_filled
        interleaved = k.join(parts).shuffle([index % count * lane_range.lanes + lane for lane, index in positions])
        (emitter.get_address(self.formula.destination) + lane_range.start * pitch).store(interleaved, mask)
