"""Shared code for kernels that process their operands one row at a time."""

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.fusion.fused_step import Access, Formula
from kernelrt.graph.sizes import Size, ceildiv, greater_equal, maximum, prod
from kernelrt.kernel.formula_emitter import FormulaEmitter
from kernelrt.kernel.language import Int
from kernelrt.kernel.layout_rules import is_dense
from kernelrt.kernel.routine import CHUNK_CYCLES, Kernel, KernelInvocation
from kernelrt.kernel.target import Target


@attrs.frozen
class RowKernel(Kernel):
    """A kernel whose chunks are ranges of independent rows."""

    @property
    def row_count(self) -> Size:
        return self.work.formula.shape[0]

    @property
    def row_cycles(self) -> Size:
        raise NotImplementedError

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        raise NotImplementedError

    @property
    def block_rows(self) -> Size:
        return maximum(CHUNK_CYCLES // maximum(self.row_cycles, 1), 1)

    @property
    def chunk_count(self) -> Size:
        return ceildiv(self.row_count, self.block_rows) * greater_equal(prod(self.work.formula.shape), 1)

    @property
    def cycles(self) -> Size:
        return self.row_count * self.row_cycles

    def emit_chunk(self, call: KernelInvocation) -> None:
        block_rows = call.size(self.block_rows)
        first_row = call.chunk * block_rows
        for row in call.k.range(first_row, call.k.minimum(first_row + block_rows, call.size(self.row_count))):
            self.emit_row(call, row)


def create_operand_reader(call: KernelInvocation, operand: Access) -> FormulaEmitter:
    """Return an emitter that evaluates to the element of `operand`, whatever its view."""
    return FormulaEmitter.from_formula(call, Formula(operand.view.shape, (operand,), operand))


def store_rows_densely(value: Value, target: Target) -> Value | None:
    """Lay out the first operand of `value` with a dense last axis, for a kernel that reads it with vector loads."""
    x, *others = value.inputs
    return None if is_dense(x) or 0 in x.shape else value.op(P.COPY(x), *others)
