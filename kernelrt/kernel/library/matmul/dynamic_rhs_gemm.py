"""Small matrix products whose right operand is not constant. Each pass packs the slice that it needs into scratch."""

from collections.abc import Sequence
from functools import cached_property

import attrs
import numpy as np

from kernelrt.graph.sizes import Size, ceildiv, minimum, round_up
from kernelrt.kernel.block_transpose import Transposer
from kernelrt.kernel.formula_emitter import compute_axis_offset, locate
from kernelrt.kernel.language import Int, Pointer
from kernelrt.kernel.library.matmul.gemm import MatMulKernel, PackingMatMul
from kernelrt.kernel.library.matmul.microkernel import Tile
from kernelrt.kernel.routine import KernelInvocation, Routine, kernel_for


@kernel_for(PackingMatMul)
@attrs.frozen
class PackingKernel(MatMulKernel):
    @cached_property
    def tile(self) -> Tile:
        right = self.work.operands[1]
        return Tile.choose_for_columns(self.target, right.dtype, right.view.shape[2])

    @cached_property
    def panel_count(self) -> Size:
        return ceildiv(self.work.formula.shape[2], self.tile.width)

    @cached_property
    def streamed_operand(self) -> None:
        return None

    @cached_property
    def transposer(self) -> Transposer | None:
        right = self.work.operands[1]
        is_dense = right.view.get_stride(2) == 1 or right.view.shape[2] == 1
        return None if is_dense else Transposer(self.target, np.dtype(f"f{right.dtype.itemsize}"))

    @property
    def callees(self) -> Sequence[Routine]:
        return [*super().callees, *filter(None, [self.transposer])]

    @property
    def scratch_bytes(self) -> Size:
        reduction_size = round_up(minimum(self.reduction_size, self.max_pass_size), self.tile.lanes)
        return super().scratch_bytes + reduction_size * self.tile.row_bytes

    def locate_weights(self, call: KernelInvocation, batch: Int, panel: Int) -> Pointer:
        return locate(call, self.work.operands[1], batch, 0, panel * self.tile.width)

    def prepare_panel(
        self, call: KernelInvocation, weights: Pointer, start: Int, reduction_size: Int, column: Int
    ) -> Pointer:
        k, tile, (row_stride, column_stride) = call.k, self.tile, self._get_rhs_strides(call)
        source = weights + start * row_stride
        packed = (call.scratch + call.size(super().scratch_bytes)).view(tile.dtype)
        column_count = k.constant(k.minimum(tile.width, call.size(self.work.formula.shape[2]) - column))
        if self.transposer:
            with k.when(column_count <= tile.width - tile.lanes):
                for row in k.range(reduction_size):
                    (packed + row * tile.width).store(k.constant(0, tile.dtype).splat(tile.width))
            self.call(k, self.transposer, source, column_stride, column_count, reduction_size, packed, tile.width)
            return packed
        for condition, mask in (
            (column_count.eq(tile.width), None),
            (column_count < tile.width, k.create_lane_mask(column_count, tile.width)),
        ):
            with k.when(condition):
                for row in k.range(reduction_size):
                    (packed + row * tile.width).store((source + row * row_stride).load(tile.width, mask))
        return packed

    def _get_rhs_strides(self, call: KernelInvocation) -> list[Int]:
        return [compute_axis_offset(call, axis, 1) for axis in self.work.operands[1].view.axes[1:]]
