"""Counts the arithmetic operations of a fused step and the bytes that it accesses.

A multiply-add counts as two operations, and any other scalar operation as one, whatever its dtype. A matrix product or
convolution is counted by its definition, even if a kernel such as Winograd's uses fewer multiplications.
"""

import math
from collections.abc import Iterator, Sequence

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.fusion.fused_step import (
    REQUIRE,
    Access,
    AnchorResult,
    Apply,
    Buffer,
    Formula,
    FusedStep,
    Lookup,
    Position,
    Reduction,
    Term,
)
from kernelrt.graph.passes.attention import Attention
from kernelrt.graph.primitives.recurrence import Recurrence
from kernelrt.graph.sizes import Shape, create_size_evaluator
from kernelrt.graph.views import View
from kernelrt.kernel.library.conv.channels_first import PlaneWindows
from kernelrt.kernel.library.conv.depthwise import DepthwiseConv
from kernelrt.kernel.library.conv.winograd import WinogradConv
from kernelrt.kernel.library.matmul.gemm import PanelMatMul
from kernelrt.kernel.library.matmul.int8_gemm import PanelDot
from kernelrt.kernel.library.matmul.low_bit_gemm import PanelPackedMatMul

SOFTMAX_OPERATIONS = 5
"""The operations per attention score: the maximum, a subtraction, the exponential, the sum and the scaling."""


@attrs.frozen
class Workload:
    """Operation and byte counts. Workloads can be added, and multiplied by a run count."""

    flops: int = 0
    bytes: int = 0
    """The bytes read and written, weights included. An element counts once, however often a kernel accesses it."""

    def __add__(self, other: Workload) -> Workload:
        return Workload(self.flops + other.flops, self.bytes + other.bytes)

    def __mul__(self, run_count: int) -> Workload:
        return Workload(self.flops * run_count, self.bytes * run_count)


class StepCounter:
    """Counts the work of fused steps, with `symbols` as the values of the symbolic sizes."""

    def __init__(self, symbols: Sequence[int]) -> None:
        self.evaluate_size = create_size_evaluator(symbols)

    def count_elements(self, shape: Shape) -> int:
        return math.prod(map(self.evaluate_size, shape))

    def count_view_elements(self, view: View) -> int:
        """Return the number of elements that `view` accesses, without the repeats of a broadcast."""
        return self.count_elements(tuple(mode.extent for mode in view.modes if mode.stride != 0))

    def workload(self, step: FusedStep) -> Workload:
        """Return the operation count of `step`, and the bytes that it accesses."""
        if not self.count_elements(step.work.formula.shape):
            return Workload()
        formula_flops = sum(count for term, count in self.count_evaluations(step.work.formula) if _is_arithmetic(term))
        nbytes = sum(
            count * buffer.value.dtype.itemsize for buffer, count in self.count_accessed_elements(step).items()
        )
        return Workload(self._count_anchor_flops(step) + formula_flops, nbytes)

    def count_evaluations(self, formula: Formula) -> Iterator[tuple[Term, int]]:
        """Yield each term of `formula` with its evaluation count, which covers only the axes that it varies along."""
        varying: list[set[int]] = []
        for term in formula.terms:
            axes = set(range(len(formula.shape))) if isinstance(term, AnchorResult) else set()
            if isinstance(term, Access | Lookup | Position):
                axes |= {axis for axis in range(len(formula.shape)) if term.view.get_stride(axis) != 0}
            if isinstance(term, Apply | Reduction | Lookup):
                axes = axes.union(*(varying[operand] for operand in term.operands))
            yield term, self.count_elements(tuple(formula.shape[axis] for axis in axes))
            varying.append(axes - set(formula.reduced_axes) if isinstance(term, Reduction) else axes)

    def count_accessed_elements(self, step: FusedStep) -> dict[Buffer, int]:
        """Return how many elements of each buffer `step` reads or writes."""
        work, counts = step.work, dict[Buffer, int]()
        # Only Winograd's fallback, the direct sum, reads the original weights.
        skipped_index = 2 if isinstance(work.anchor, WinogradConv) else None
        operands = [operand for index, operand in enumerate(work.operands) if index != skipped_index]
        for access in (work.formula.destination, *operands, *work.formula.terms):
            if isinstance(access, Access | Lookup):
                buffer = step.addresses[access.address][0]
                count = (
                    self.count_elements(work.formula.shape)
                    if isinstance(access, Lookup)
                    else self.count_view_elements(access.view)
                )
                counts[buffer] = min(counts.get(buffer, 0) + count, self.count_elements(buffer.value.shape))
        return counts

    def _count_anchor_flops(self, step: FusedStep) -> int:
        """Return the operation count of the anchor of `step`. Anchors such as sorting and searching count as 0."""
        result_count = self.count_elements(step.work.formula.shape)
        shapes = [operand.view.shape for operand in step.work.operands]
        match anchor := step.work.anchor:
            case P.MatMul() | PanelMatMul() | PanelDot() | PanelPackedMatMul():
                return 2 * result_count * self.evaluate_size(shapes[0][-1])
            case WinogradConv():
                return 2 * result_count * self.count_elements(shapes[2][1:3])
            case P.Conv() | DepthwiseConv():
                return 2 * result_count * self.count_elements(shapes[-1][:-1])
            case PlaneWindows():
                is_weighted = len(shapes) > 2
                return (1 + is_weighted) * result_count * math.prod(anchor.window)
            case Attention():
                # Key ranges are run-time data, so masked keys are counted although the kernel skips them.
                queries, keys, values = shapes[:3]
                flops_per_score = (
                    2 * self.evaluate_size(keys[-1] + values[-1])
                    + len(anchor.score_modifiers)
                    + anchor.has_bias
                    + SOFTMAX_OPERATIONS
                )
                return self.count_elements((*queries[:-1], keys[-2])) * flops_per_score
            case Recurrence():
                operand_shapes = anchor.split_operands(shapes)
                return (
                    2 * self.count_elements(operand_shapes.inputs) * self.evaluate_size(operand_shapes.initial[0][-1])
                )
        return 0


def _is_arithmetic(term: Term) -> bool:
    if isinstance(term, Apply):
        return not isinstance(term.op, P.Cast) and term.op not in (P.COPY, P.STORE, REQUIRE)
    return isinstance(term, Reduction)
