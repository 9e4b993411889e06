"""Non-maximum suppression. Only candidates are sorted, and each is compared with a vector of selected boxes at once."""

from collections.abc import Sequence

import attrs

from kernelrt.dtypes import BOOL, INT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.primitives.nms import Suppress, is_overlapping
from kernelrt.graph.sizes import Size, prod
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Int, Pointer, Val
from kernelrt.kernel.layout_rules import is_dense, register_layout_rule
from kernelrt.kernel.library.nonzero import iterate_true_positions
from kernelrt.kernel.library.sort import MergeSorter, compute_sort_scratch_bytes, load_entry_position, write_entry
from kernelrt.kernel.routine import KernelInvocation, Routine, kernel_for
from kernelrt.kernel.row_kernel import RowKernel
from kernelrt.kernel.target import Target

BOX_CYCLES = 20
"""The estimated cost per box, between that of a skipped box and that of one that is sorted and compared."""


@register_layout_rule(Suppress)
def store_candidates_densely(value: Value, target: Target) -> Value | None:
    boxes, scores, candidates, threshold = value.inputs
    if is_dense(candidates) or 0 in candidates.shape:
        return None
    return value.op(boxes, scores, P.COPY(candidates), threshold)


@kernel_for(Suppress)
@attrs.frozen
class SuppressKernel(RowKernel):
    """A row is one class of one image."""

    @property
    def callees(self) -> Sequence[Routine]:
        return [MergeSorter(self.target)]

    @property
    def box_count(self) -> Size:
        return self.work.operands[0].view.shape[1]

    @property
    def row_count(self) -> Size:
        return prod(self.work.formula.shape[:2])

    @property
    def row_cycles(self) -> Size:
        return self.box_count * BOX_CYCLES

    @property
    def scratch_bytes(self) -> Size:
        return (
            compute_sort_scratch_bytes(self.box_count + 1)
            + 4 * self.work.formula.shape[2] * self.work.operands[0].dtype.itemsize
        )

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        k, (boxes, scores, candidates, threshold) = call.k, self.work.operands
        image_count, class_count, count = map(call.size, self.work.formula.shape)
        image, label = k.unravel_index(row, [image_count, class_count])
        entries, candidate_count = call.scratch.view(INT64), k.variable(0)
        for box_index in iterate_true_positions(locate(call, candidates, image, label), call.size(self.box_count)):
            write_entry(
                entries,
                candidate_count.get(),
                locate(call, scores, image, label, box_index).load(),
                box_index,
                descending=True,
            )
            candidate_count.set(candidate_count.get() + 1)
        self.call(
            k, self.callees[0], entries, call.size(self.box_count + 1), 0, candidate_count.get(), candidate_count.get()
        )

        selected_bounds = (call.scratch + call.size(compute_sort_scratch_bytes(self.box_count + 1))).view(boxes.dtype)
        planes = [selected_bounds + bound * count for bound in range(4)]
        result, max_overlap = locate(call, self.work.formula.destination, image, label), locate(call, threshold).load()
        tested_count, selected_count = k.variable(0), k.variable(0)
        with k.loop_while(lambda: (tested_count.get() < candidate_count.get()) & (selected_count.get() < count)):
            box_index, output_index = load_entry_position(entries, tested_count.get()), selected_count.get()
            box = [locate(call, boxes, image, box_index, bound).load() for bound in range(4)]
            with k.when(~self._has_overlap(box, planes, output_index, max_overlap)):
                for pointer, element in zip([result, *planes], [box_index, *box], strict=True):
                    (pointer + output_index).store(element)
                selected_count.set(output_index + 1)
            tested_count.set(tested_count.get() + 1)
        for unused in k.range(selected_count.get(), count):
            (result + unused).store(-1)

    def _has_overlap(self, box: list[Val], planes: list[Pointer], count: Val, threshold: Val) -> Val:
        k, lanes = count.k, self.target.count_lanes(threshold.dtype)
        start, has_overlap = k.variable(0), k.variable(k.constant(False, BOOL))
        with k.loop_while(lambda: (start.get() < count) & ~has_overlap.get()):
            # Lanes past the end read as a box without area, which overlaps nothing.
            mask = k.create_lane_mask(k.minimum(count - start.get(), lanes), lanes)
            has_overlap.set(
                is_overlapping([(plane + start.get()).load(lanes, mask) for plane in planes], box, threshold, k).any()
            )
            start.set(start.get() + lanes)
        return has_overlap.get()
