"""Cumulative sums and products. Elements are combined strictly in order."""

from functools import cached_property

import attrs

from kernelrt.graph.primitives.scan_sort import Scan
from kernelrt.graph.sizes import Size, ceildiv
from kernelrt.kernel.formula_emitter import FormulaEmitter
from kernelrt.kernel.language import Int, LaneRange
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import KernelInvocation, kernel_for
from kernelrt.kernel.row_kernel import RowKernel, create_operand_reader

STEP_CYCLES = 4
"""The latency of one element, each of which depends on the previous one."""


@kernel_for(Scan)
@attrs.frozen
class ScanKernel(RowKernel):
    """Each row of this kernel is a strip of columns, whose running totals stay in registers along the scan axis."""

    @cached_property
    def lanes(self) -> int:
        """The width of a strip: enough vectors to hide the adder's latency, unless there are fewer columns."""
        column_count = self.work.formula.shape[2]
        max_lanes = STEP_CYCLES * self.target.vector_bytes // max(self.work.operands[0].dtype.itemsize, 4)
        return (
            min(max_lanes, 1 << (column_count - 1).bit_length())
            if isinstance(column_count, int)
            else max_lanes // STEP_CYCLES
        )

    @cached_property
    def strip_count(self) -> Size:
        return ceildiv(self.work.formula.shape[2], self.lanes)

    @property
    def row_count(self) -> Size:
        return self.work.formula.shape[0] * self.strip_count

    @property
    def row_cycles(self) -> Size:
        return self.work.formula.shape[1] * STEP_CYCLES

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        k, (_, length, column_count), (x,), scan = call.k, self.work.formula.shape, self.work.operands, self.work.anchor
        assert isinstance(scan, Scan)
        outer, strip = k.unravel_index(row, [0, call.size(self.strip_count)])
        start = strip * self.lanes
        mask = None
        if column_count % self.lanes != 0:
            mask = k.create_lane_mask(k.minimum(call.size(column_count) - start, self.lanes), self.lanes)
        source, result = (
            emitter.fix_axes({0: outer}).vectorise(2, LaneRange(start, self.lanes, mask))
            for emitter in (create_operand_reader(call, x), FormulaEmitter.from_formula(call, self.work.formula))
        )
        # Adding to -0.0 changes nothing, not even a zero's sign.
        total = k.variable(
            k.constant(-0.0 if scan.name == "add" else 1, scan.get_total_dtype(x.dtype)).splat(self.lanes)
        )
        for index in k.range(call.size(length)):
            total.set(
                scalar_ops.get_operation(scan.name)(
                    total.get(), source.fix_axes({1: index}).evaluate().astype(total.dtype)
                )
            )
            result.fix_axes({1: index}).store(total.get().astype(x.dtype))
