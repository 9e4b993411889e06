"""Counts the work that a simulated chip would do for a lowered segment.

The host's tasks cannot be counted, since they are optimised for a CPU. The segment is therefore fused a second time,
without decomposing its matrix products and convolutions. Nothing here is compiled.
"""

import math
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from kernelrt.graph import primitives as P
from kernelrt.graph.core.scope import Scope
from kernelrt.graph.core.value import Primitive, Type, Value
from kernelrt.graph.fusion.fused_step import AnchorResult, Apply, FusedStep, Reduction, Term
from kernelrt.graph.fusion.in_place import fuse_in_place
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.passes import Pass, run_passes
from kernelrt.graph.shape_constraints import Guard
from kernelrt.graph.sizes import Shape
from kernelrt.runtime.counting import StepCounter


@attrs.frozen
class Product(Primitive):
    """Wraps a matrix product or convolution, so that passes do not decompose it and it can take an epilogue."""

    takes_epilogue = True

    primitive: Primitive
    is_accelerated: bool
    """Whether it runs on the chip's matrix unit."""
    dtype: np.dtype
    shape: Shape

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, self.shape


def fuse_for_chip(
    segment: LoweredSegment, hints: Sequence[int | None], passes: Sequence[Pass]
) -> tuple[list[FusedStep], list[Guard]]:
    """Fuse `segment` after running `passes`, and return its steps and the new guards that they require.

    The guards are not added to the host's program.
    """
    assumptions = segment.scope.assumptions
    with Scope(extended := assumptions.copy([*hints])).activate():
        outputs = dict(zip(segment.outputs, run_passes(list(segment.outputs.values()), passes), strict=True))
        steps = fuse_in_place(outputs, segment.replaced_slots)
    return steps, [guard for guard in extended.guards if guard not in assumptions.guards]


class WorkloadCounter(StepCounter):
    """Counts the elements, instructions and flops of a chip's fused steps."""

    def count_elements(self, shape: Shape) -> int:
        """Return the element count of `shape`. Sizes that placeholder symbol values make negative count as 0."""
        return math.prod(max(self.evaluate_size(size), 0) for size in shape)

    def get_gemm_sizes(self, step: FusedStep) -> tuple[int, int, int, int]:
        """Return the matrix count, row count, reduction size and column count of the product in `step`."""
        product = step.work.anchor
        assert isinstance(product, Product)
        result, (left, right) = step.work.formula.shape, (operand.view.shape for operand in step.work.operands[:2])
        if not isinstance(product.primitive, P.Conv):
            count, rows, reduction_size, columns = map(
                self.count_elements, (result[:-2], result[-2:-1], left[-1:], result[-1:])
            )
            return count, rows, reduction_size, columns
        groups = product.primitive.groups
        return (
            groups,
            self.count_elements(result[:-1]),
            self.count_elements(right[:-1]),
            self.count_elements(right[-1:]) // groups,
        )

    def count_instructions(self, step: FusedStep) -> int:
        """Return the instruction count of `step` over all elements, excluding a product's multiplications."""
        count = sum(
            evaluation_count
            for term, evaluation_count in self.count_evaluations(step.work.formula)
            if _is_instruction(term)
        )
        if step.work.anchor is None or isinstance(step.work.anchor, Product):
            return count
        # Other anchors, such as a conversion or a sort, make at least one pass over each operand.
        return count + sum(self.count_view_elements(operand.view) for operand in step.work.operands)

    def count_flops(self, step: FusedStep) -> int:
        multiplications = math.prod(self.get_gemm_sizes(step)) if isinstance(step.work.anchor, Product) else 0
        return 2 * multiplications + self.workload(step).flops


def _is_instruction(term: Term) -> bool:
    """Whether `term` costs a vector instruction.

    A product's result does, since the vector unit stores it. A cast does not, since most only simulate rounding.
    """
    return isinstance(term, AnchorResult | Reduction) or (isinstance(term, Apply) and not isinstance(term.op, P.Cast))


def assign_kernels_to_tasks(
    kernels: Iterable[tuple[tuple[str, ...], bool]], steps: Sequence[FusedStep]
) -> list[list[int]]:
    """Return, for each of the host's `steps`, the indices of the chip's `kernels` that match it best.

    Each kernel is a pair of its node names and whether it is a product. A step that only copies operands gets none.
    """
    tasks_by_node: dict[str, list[int]] = {}
    for task, step in enumerate(steps):
        for name in step.origins:
            tasks_by_node.setdefault(name, []).append(task)
    assignments: list[list[int]] = [[] for _ in steps]

    def score_match(origins: tuple[str, ...], is_product: bool, task: int) -> tuple[int, ...]:
        step = steps[task]
        same_unit = (step.work.anchor is not None) == is_product
        reads_data = any(not buffer.value.is_constant for buffer, _ in step.addresses[1:])
        return same_unit, reads_data, not assignments[task], len({*step.origins} & {*origins}), -task

    best_task = 0
    for index, (origins, is_product) in enumerate(kernels if steps else ()):
        ranked = [
            (score_match(origins, is_product, task), task) for name in origins for task in tasks_by_node.get(name, ())
        ]
        best_task = max(ranked)[1] if ranked else best_task
        assignments[best_task].append(index)
    return assignments
