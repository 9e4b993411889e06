"""Determinants, by Gaussian elimination with partial pivoting."""

import attrs

from kernelrt.dtypes import FLOAT64
from kernelrt.graph.primitives.determinant import Determinant
from kernelrt.graph.sizes import Size
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Int, Pointer, Val
from kernelrt.kernel.routine import KernelInvocation, kernel_for
from kernelrt.kernel.row_kernel import RowKernel


@kernel_for(Determinant)
@attrs.frozen
class DeterminantKernel(RowKernel):
    """Computes in float64, in which a partial product of float32 pivots rarely overflows."""

    @property
    def matrix_size(self) -> Size:
        return self.work.operands[0].view.shape[1]

    @property
    def row_cycles(self) -> Size:
        return self.matrix_size * self.matrix_size * (self.matrix_size // self.target.count_lanes(FLOAT64) + 8)

    @property
    def scratch_bytes(self) -> Size:
        return self.matrix_size * self.matrix_size * FLOAT64.itemsize

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        k, size, matrix, (x,) = call.k, call.size(self.matrix_size), call.scratch.view(FLOAT64), self.work.operands
        for i in k.range(size):
            for j in k.range(size):
                (matrix + (i * size + j)).store(locate(call, x, row, i, j).load().astype(FLOAT64))
        result = k.variable(k.constant(1, FLOAT64))
        for pivot_index in k.range(size):
            corner, remaining = matrix + pivot_index * (size + 1), size - pivot_index
            sign = _swap_pivot_row(corner, remaining, size)
            pivot = corner.load()
            result.set(result.get() * pivot * sign)
            for row_offset in k.range(1, remaining):
                line = corner + row_offset * size
                factor = k.select(pivot.eq(0), 0, line.load() / pivot)
                for lane_range in k.iterate_lanes(1, remaining - 1, [self.target.count_lanes(FLOAT64)]):
                    elements, pivot_elements = (
                        (start + lane_range.start).load(lane_range.lanes, lane_range.mask) for start in (line, corner)
                    )
                    (line + lane_range.start).store(elements - factor * pivot_elements, lane_range.mask)
        locate(call, self.work.formula.destination, row).store(result.get().astype(x.dtype))


def _swap_pivot_row(corner: Pointer, size: Int, stride: Int) -> Val:
    """Swap the row whose first element has the largest magnitude to the top of the submatrix at `corner`.

    Return -1 if rows were swapped, and otherwise 1.
    """
    k = corner.k
    pivot_row = k.variable(0)
    for row in k.range(1, size):
        is_larger = abs((corner + row * stride).load()) > abs((corner + pivot_row.get() * stride).load())
        pivot_row.set(k.select(is_larger, row, pivot_row.get()))
    for column in k.range(size):
        top, other = corner + column, corner + (pivot_row.get() * stride + column)
        top_element = top.load()
        top.store(other.load())
        other.store(top_element)
    return k.select(pivot_row.get().eq(0), k.constant(1, FLOAT64), -1)
