"""A recurrent layer with 8-bit weights. Each time step quantises the hidden state to 8 bits before its products."""

from functools import cached_property
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, INT16, INT32, UINT8
from kernelrt.graph.primitives.recurrence import RowQuantisation
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import CACHE_LINE, Int, LaneRange, Pointer, Val
from kernelrt.kernel.library.matmul.integer_microkernel import DotForm, DotTile
from kernelrt.kernel.library.matmul.microkernel import Tile
from kernelrt.kernel.library.recurrent.float_rnn import Partition, RecurrenceKernel, SequenceBlock, apply_to_vectors
from kernelrt.kernel.library.recurrent.weight_packing import PanelRecurrence
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import KernelInvocation, kernel_for

HEADER_ELEMENTS = CACHE_LINE // FLOAT32.itemsize
"""The size of the header before a quantised row, which holds its scale, its zero point and its sum."""


@kernel_for(PanelRecurrence)
@attrs.frozen
class ByteRecurrenceKernel(RecurrenceKernel):
    """Each partition quantises the entire row into a private buffer after the state, to avoid an extra phase."""

    @property
    def is_applicable(self) -> bool:
        return self.recurrence.is_quantised

    @cached_property
    def tile(self) -> Tile:
        assert self.recurrence.form is not None
        return DotTile(self.target, INT32, Tile.create_widest(self.target, INT32).vector_count, self.recurrence.form)

    @property
    def quantised_dtype(self) -> np.dtype:
        return INT16 if self.recurrence.form is DotForm.PAIRS else UINT8

    @cached_property
    def state_elements(self) -> int:
        return self._compute_header_offset(self.partition_count)

    def _compute_header_offset(self, partition_index: Any) -> Any:
        return (self.recurrence.cells[0].row_count + 1) * self.pitch + partition_index * (HEADER_ELEMENTS + self.pitch)

    def _locate_header(self, block: SequenceBlock, partition: Partition, sequence: Int) -> Pointer:
        return self.locate_state_row(block, sequence, 0) + self._compute_header_offset(partition.partition_index)

    def prepare_left_operand(
        self, call: KernelInvocation, block: SequenceBlock, partition: Partition, row: int, time_step: Int
    ) -> Int:
        k, lanes = call.k, self.tile.lanes
        for sequence in k.range(block.sequence_count):
            source = self.locate_state_row(block, sequence, row, time_step)
            header = self._locate_header(block, partition, sequence)
            extremes = {name: k.variable(k.constant(0, FLOAT32).splat(lanes)) for name in ("min", "max")}
            for lane_range in k.iterate_lanes(0, self.unit_count, [lanes]):
                elements = self._zero_masked_lanes((source + lane_range.start).load(lanes), lane_range)
                for name, extreme in extremes.items():
                    extreme.set(scalar_ops.get_operation(name)(extreme.get(), elements))
            rounding = RowQuantisation.from_range(
                apply_to_vectors, *(v.get().reduce(scalar_ops.get_operation(n)) for n, v in extremes.items())
            )
            total = k.variable(k.constant(0, INT32).splat(lanes))
            for lane_range in k.iterate_lanes(0, self.unit_count, [lanes]):
                quantised_values = rounding.quantise(apply_to_vectors, (source + lane_range.start).load(lanes))
                ((header + HEADER_ELEMENTS).view(self.quantised_dtype) + lane_range.start).store(
                    quantised_values.astype(self.quantised_dtype)
                )
                total.set(total.get() + self._zero_masked_lanes(quantised_values, lane_range))
            header.store(rounding.scale)
            (header + 1).store(rounding.zero_point)
            (header + 2).view(INT32).store(total.get().reduce(scalar_ops.get_operation("add")))
        return self._compute_header_offset(partition.partition_index) + HEADER_ELEMENTS

    @staticmethod
    def _zero_masked_lanes(vector: Val, lane_range: LaneRange) -> Val:
        return vector if lane_range.mask is None else vector.k.select(lane_range.mask, vector, 0)

    def rescale_sums(
        self,
        call: KernelInvocation,
        block: SequenceBlock,
        partition: Partition,
        sequence: Int,
        gate: int,
        lane_range: LaneRange,
        sums: Val,
    ) -> Val:
        header, column = self._locate_header(block, partition, sequence), gate * self.unit_count + lane_range.start
        factors = (
            locate(call, factor, block.direction, column).load(lane_range.lanes, lane_range.mask)
            for factor in self.operands.factors
        )
        return RowQuantisation(header.load(), (header + 1).load()).rescale_product(
            sums, (header + 2).view(INT32).load(), *factors
        )
