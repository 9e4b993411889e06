"""Scatter. Each result element belongs to one chunk, which applies its updates in order, so there are no races."""

from functools import cached_property

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.core.basic.scatter import Scatter
from kernelrt.graph.core.value import Value
from kernelrt.graph.sizes import Size, ceildiv, clamp, maximum, prod
from kernelrt.kernel.formula_emitter import FormulaEmitter, check_index, locate
from kernelrt.kernel.language import Int, LaneRange, Pointer
from kernelrt.kernel.layout_rules import register_layout_rule
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import CHUNK_CYCLES, KernelInvocation, kernel_for
from kernelrt.kernel.row_kernel import RowKernel, create_operand_reader
from kernelrt.kernel.target import Target

INDEX_CYCLES = 4
"""The cost of reading and checking the indices of one update."""


@register_layout_rule(Scatter)
def store_table_in_order(value: Value, target: Target) -> Value | None:
    table, *other_inputs = value.inputs
    view = P.get_view(table)
    return None if view and view.get_stride(1) in (0, 1) else value.op(P.COPY(table), *other_inputs)


@kernel_for(Scatter)
@attrs.frozen
class ScatterKernel(RowKernel):
    """If the table has too few rows for the threads, each row is split into partitions that all read every index."""

    @cached_property
    def scatter(self) -> Scatter:
        assert isinstance(self.work.anchor, Scatter)
        return self.work.anchor

    @cached_property
    def lanes(self) -> int:
        return self.target.count_lanes(self.work.formula.destination.dtype)

    @cached_property
    def moves_slices(self) -> bool:
        """Whether all the columns of an update share their indices, and so move as one slice."""
        _, updates, *indices = self.work.operands
        return updates.view.shape[2] != 1 and all(index.view.get_stride(2) == 0 for index in indices)

    @cached_property
    def divisible_cycles(self) -> Size:
        """The cost of the work on one table row that is divided among its partitions."""
        _, update_count, column_count = self.work.operands[1].view.shape
        return (self.work.formula.shape[1] + self.moves_slices * update_count * column_count) // self.lanes

    @cached_property
    def partition_count(self) -> Size:
        max_partitions = ceildiv(self.thread_count, maximum(self.work.formula.shape[0], 1))
        return maximum(clamp(self.divisible_cycles // CHUNK_CYCLES, 1, max_partitions), 1)

    @property
    def row_count(self) -> Size:
        return self.work.formula.shape[0] * self.partition_count

    @property
    def row_cycles(self) -> Size:
        _, update_count, column_count = self.work.operands[1].view.shape
        return (
            self.divisible_cycles // self.partition_count
            + update_count * (1 if self.moves_slices else column_count) * INDEX_CYCLES
        )

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        k, size, position_count = call.k, call.size, prod(self.scatter.extents)
        _, update_count, column_count = map(size, self.work.operands[1].view.shape)
        outer, partition = (
            (row, 0) if self.partition_count == 1 else k.unravel_index(row, [0, size(self.partition_count)])
        )
        partition_size = size(ceildiv(position_count, self.partition_count))
        first, stop = (k.minimum(bound * partition_size, size(position_count)) for bound in (partition, partition + 1))
        table, updates, *indices = (
            create_operand_reader(call, operand).fix_axes({0: outer}) for operand in self.work.operands
        )
        result = locate(call, self.work.formula.destination, outer)
        with k.when(table.get_address(self.work.operands[0]).to_integer().ne(result.to_integer())):
            for lane_range in k.iterate_lanes(first * column_count, (stop - first) * column_count, [self.lanes]):
                (result + lane_range.start).store(
                    table.vectorise(1, lane_range).evaluate().splat(lane_range.lanes), lane_range.mask
                )
        for update_index in k.range(update_count):
            for column in [0] if self.moves_slices else k.range(column_count):
                position = k.constant(0)
                for index, extent in zip(indices, map(size, self.scatter.extents), strict=True):
                    position = position * extent + check_index(
                        index.fix_axes({1: update_index, 2: column}).evaluate(), extent
                    )
                with k.when(self.partition_count == 1 or (position >= first) & (position < stop)):
                    for lane_range in (
                        k.iterate_lanes(0, column_count, [self.lanes]) if self.moves_slices else [LaneRange(column)]
                    ):
                        self._update(
                            result + (position * column_count + lane_range.start),
                            updates.fix_axes({1: update_index}).vectorise(2, lane_range),
                        )

    def _update(self, address: Pointer, update: FormulaEmitter) -> None:
        lanes, mask = update.lane_range.lanes, update.lane_range.mask
        value = update.evaluate().splat(lanes)
        if self.scatter.name != "none":
            value = scalar_ops.get_operation(self.scatter.name)(address.load(lanes, mask), value)
        address.store(value, mask)
