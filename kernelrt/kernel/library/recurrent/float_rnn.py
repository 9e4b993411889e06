"""The entire time loop of a recurrent layer, as one task."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import attrs

from kernelrt.dtypes import INT64
from kernelrt.graph import sizes
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.primitives.recurrence import RecurrenceOperands
from kernelrt.graph.primitives.recurrent_cells import Cell, CellPhase, PhaseOperands
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, round_up
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import CACHE_LINE, Int, LaneRange, Pointer, Val
from kernelrt.kernel.library.matmul.microkernel import Rows, Tile
from kernelrt.kernel.library.recurrent.weight_packing import PanelRecurrence, count_panels_per_group
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.routine import BAD_INDEX, Kernel, KernelInvocation, Routine, kernel_for
from kernelrt.kernel.summation import BLOCK_TERMS, store_partial_sums

MAX_CHUNK_TILES = 4
"""The limit on tiles of sequences in a chunk. They amortise loading each panel, and their sums stay in cache."""

MIN_PARTITION_BYTES = 96 << 10
"""The minimum weight bytes per core and time step. Fewer take less time than passing the state between cores."""

GATE_CYCLES = 24
"""The cost of one gate for one vector of units."""


def apply_to_vectors(name: str, *operands: Val) -> Val:
    condition_count = name == "where"
    return scalar_ops.get_operation(name)(
        *operands[:condition_count], *operands[0].k.unify(*operands[condition_count:])
    )


@attrs.frozen(eq=False)
class SequenceBlock:
    """The sequences that a chunk processes, and the scratch buffers for their state."""

    direction: Int
    first_sequence: Int
    sequence_count: Int
    table: Pointer
    """The address of each sequence's state."""
    state: Pointer
    """The state as [sequence, row, pitch]. The hidden state alternates between the first row and an extra last row."""
    sums: Pointer
    """The results of the products, as [panel, sequence, width]."""


class Partition(NamedTuple):
    """The iterations and the units that a chunk computes. An iteration is one cell phase of one time step."""

    partition_index: Int
    first_iteration: Int
    end_iteration: Int
    first_unit: Int
    end_unit: Int
    is_initialiser: Val | bool
    is_finaliser: Val | bool


@kernel_for(PanelRecurrence)
@attrs.frozen
class RecurrenceKernel(Kernel):
    """A chunk runs one direction of a block of sequences through all the time steps.

    A small batch with large weights is partitioned by units instead, so that each core keeps its part of the weights in
    its cache. The chunks then run in phases: one to initialise, one for each iteration, and one to finalise.

    Each cell phase computes all its products before any of its gates, so that the activations' long dependency chains
    overlap.
    """

    @cached_property
    def recurrence(self) -> PanelRecurrence:
        assert isinstance(self.work.anchor, PanelRecurrence)
        return self.work.anchor

    @cached_property
    def operands(self) -> RecurrenceOperands[Access]:
        return self.recurrence.split_operands(self.work.operands)

    @cached_property
    def tile(self) -> Tile:
        return Tile.create_widest(self.target, self.operands.inputs.dtype)

    @property
    def callees(self) -> Sequence[Routine]:
        return [self.tile]

    @property
    def time_step_count(self) -> Size:
        return self.operands.inputs.view.shape[0]

    @property
    def batch_size(self) -> Size:
        return self.work.formula.shape[1]

    @property
    def unit_count(self) -> int:
        return estimate_size(self.work.formula.shape[3])

    @property
    def pitch(self) -> int:
        return estimate_size(round_up(self.unit_count, self.tile.lanes))

    @property
    def reduction_size(self) -> int:
        """The extent of a product's reduction axis, in words."""
        return estimate_size(self.operands.weights[0].view.shape[2])

    @property
    def direction_count(self) -> int:
        return len(self.recurrence.cells)

    @property
    def cell_phases(self) -> Sequence[CellPhase]:
        return self.recurrence.cells[0].phases

    @property
    def weight_bytes(self) -> int:
        """The size of the recurrent weights of one direction."""
        return self.reduction_size * self.cell_phases[-1].gates.stop * self.pitch * self.tile.dtype.itemsize

    @property
    def group_columns(self) -> int:
        return count_panels_per_group(self.tile) * self.tile.width

    @property
    def unit_alignment(self) -> int:
        """The smallest unit count whose columns fill complete groups of panels in every cell phase."""
        gates = (len(cell_phase.gates) for cell_phase in self.cell_phases)
        return self.group_columns // math.gcd(self.group_columns // self.tile.lanes, *gates)

    @cached_property
    def partition_count(self) -> int:
        """The number of partitions of one direction's units, if `is_partitioned`."""
        max_useful_count = self.weight_bytes // (MIN_PARTITION_BYTES * len(self.cell_phases))
        return max(
            min(self.thread_count // self.direction_count, max_useful_count, self.unit_count // self.unit_alignment), 1
        )

    @cached_property
    def is_partitioned(self) -> Size:
        """1 if the units are partitioned among the threads, and otherwise 0.

        A block per thread is faster once it has enough rows to hide the cost of loading all the weights.
        """
        tile_count = MAX_CHUNK_TILES if self.weight_bytes > self.target.l2_bytes // 2 else 1
        return sizes.greater_equal(tile_count * self.tile.row_count, self.batch_size) if self.partition_count > 1 else 0

    @cached_property
    def block_rows(self) -> Size:
        """The most sequences per block that leave a chunk for each thread.

        Blocks are large because each reads all the weights at every time step.
        """
        rows_per_thread = ceildiv(self.batch_size, max(self.thread_count // self.direction_count, 1))
        return sizes.clamp(
            sizes.maximum(rows_per_thread, self.is_partitioned * self.batch_size),
            1,
            MAX_CHUNK_TILES * self.tile.row_count,
        )

    @property
    def chunks_per_phase(self) -> Size:
        return self.is_partitioned * self.direction_count * self.partition_count

    @property
    def chunk_count(self) -> Size:
        chunks_per_block = 1 + self.is_partitioned * (
            self.partition_count * (self.time_step_count * len(self.cell_phases) + 2) - 1
        )
        return self.direction_count * ceildiv(self.batch_size, self.block_rows) * chunks_per_block

    @property
    def cycles(self) -> Size:
        vectors = self.direction_count * self.cell_phases[-1].gates.stop * self.pitch // self.tile.lanes
        return self.time_step_count * self.batch_size * vectors * (self.reduction_size + GATE_CYCLES)

    @cached_property
    def state_elements(self) -> int:
        return (self.recurrence.cells[0].row_count + 1) * self.pitch

    @cached_property
    def scratch_offsets(self) -> list[Size]:
        """The offsets of a block's table, state and sums in scratch, followed by their total size."""
        column_count = max(estimate_size(weights.view.shape[1]) for weights in self.operands.weights) * self.tile.width
        row_bytes = (
            INT64.itemsize,
            self.state_elements * self.tile.dtype.itemsize,
            column_count * self.tile.dtype.itemsize,
        )
        return list(
            itertools.accumulate((round_up(self.block_rows * size, CACHE_LINE) for size in row_bytes), initial=0)
        )

    @property
    def scratch_bytes(self) -> Size:
        return self.scratch_offsets[-1] * (1 + self.is_partitioned * (self.direction_count - 1))

    @property
    def bind_time_sizes(self) -> Sequence[Size]:
        return [self.is_partitioned, self.block_rows, *self.scratch_offsets]

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, recurrence, dtype = call.k, self.recurrence, self.operands.inputs.dtype
        chunk_index, direction = k.unravel_index(call.chunk, [0, self.direction_count])
        is_partitioned, block_rows = call.size(self.is_partitioned), call.size(self.block_rows)
        first = 0 if self.is_partitioned == 1 else chunk_index * (1 - is_partitioned) * block_rows
        count = 1 if self.block_rows == 1 else k.minimum(block_rows, call.size(self.batch_size) - first)
        scratch = call.scratch + is_partitioned * direction * call.size(self.scratch_offsets[-1])
        table, state, sums = (scratch + call.size(start) for start in self.scratch_offsets[:3])
        block = SequenceBlock(direction, first, count, table.view(INT64), state.view(dtype), sums.view(self.tile.dtype))
        partition = self._compute_partition(call, chunk_index)
        with k.when(partition.is_initialiser):
            self._emit_start(call, block)
        for cell in dict.fromkeys(recurrence.cells):
            with k.when(self._is_direction(call, block, [cell == other_cell for other_cell in recurrence.cells])):
                self._emit_iterations(call, block, partition, cell)
        with k.when(partition.is_finaliser):
            self._emit_end(call, block)

    def _compute_partition(self, call: KernelInvocation, chunk_index: Int) -> Partition:
        k, iteration_count = call.k, call.size(self.time_step_count * len(self.cell_phases))
        unpartitioned = Partition(0, 0, iteration_count, 0, self.unit_count, is_initialiser=True, is_finaliser=True)
        if self.is_partitioned == 0:
            return unpartitioned
        phase, partition_index = map(k.constant, k.unravel_index(chunk_index, [0, self.partition_count]))

        def compute_first_unit(index: Val) -> Val:
            return k.minimum(
                (index * ceildiv(self.unit_count, self.unit_alignment) // self.partition_count) * self.unit_alignment,
                self.unit_count,
            )

        is_initialiser = phase.eq(0) & partition_index.eq(0)
        is_finaliser = (phase > iteration_count) & partition_index.eq(0)
        partitioned = Partition(
            partition_index,
            k.maximum(phase - 1, 0),
            k.minimum(phase, iteration_count),
            compute_first_unit(partition_index),
            compute_first_unit(partition_index + 1),
            is_initialiser,
            is_finaliser,
        )
        is_partitioned = k.constant(call.size(self.is_partitioned)).ne(0)
        return Partition(
            *(k.select(is_partitioned, *choice) for choice in zip(partitioned, unpartitioned, strict=True))
        )

    def _is_direction(
        self, call: KernelInvocation, block: SequenceBlock, direction_flags: Sequence[bool]
    ) -> Val | bool:
        return (
            direction_flags[0]
            if len(set(direction_flags)) == 1
            else call.k.constant(block.direction).eq(direction_flags.index(True))
        )

    def _compute_row_offset(self, row: int, time_step: Int) -> Int:
        """Return the offset of state row `row` before `time_step`.

        The hidden state is double-buffered, because other cores may still be reading the previous one.
        """
        return (row or (time_step & 1) * self.recurrence.cells[0].row_count) * self.pitch

    def locate_state_row(self, block: SequenceBlock, sequence: Int, row: int, time_step: Int = 0) -> Pointer:
        return block.state + (sequence * self.state_elements + self._compute_row_offset(row, time_step))

    def _locate_output(self, call: KernelInvocation, block: SequenceBlock, time_index: Int, sequence: Int) -> Pointer:
        return locate(call, self.work.formula.destination, time_index, block.first_sequence + sequence, block.direction)

    def _load_sequence_length(self, call: KernelInvocation, block: SequenceBlock, sequence: Int) -> Val:
        return locate(call, self.operands.lengths[0], block.first_sequence + sequence).load().astype(INT64)

    def _emit_start(self, call: KernelInvocation, block: SequenceBlock) -> None:
        k = call.k
        for sequence in k.range(block.sequence_count):
            if self.operands.lengths:
                length = self._load_sequence_length(call, block, sequence)
                with k.when((length < 0) | (length > call.size(self.time_step_count))):
                    k.emit_return(BAD_INDEX)
            (block.table + sequence).store(self.locate_state_row(block, sequence, 0).to_integer())
            for element in k.range(0, self.state_elements, self.tile.lanes):
                (self.locate_state_row(block, sequence, 0) + element).store(self._create_zeros(block.state))
            for row, initial in enumerate(self.operands.initial):
                for unit in k.range(self.unit_count):
                    value = locate(call, initial, block.first_sequence + sequence, block.direction, unit).load()
                    (self.locate_state_row(block, sequence, row) + unit).store(value)

    def _create_zeros(self, pointer: Pointer) -> Val:
        return pointer.k.constant(0, pointer.dtype).splat(self.tile.lanes)

    def _emit_end(self, call: KernelInvocation, block: SequenceBlock) -> None:
        k, time_step_count = call.k, call.size(self.time_step_count)
        for sequence in k.range(block.sequence_count):
            for row in range(self.recurrence.cells[0].carried_row_count):
                output = self._locate_output(call, block, time_step_count + row, sequence)
                last = self.locate_state_row(block, sequence, row, time_step_count)
                for lane_range in k.iterate_lanes(0, self.unit_count, [self.tile.lanes]):
                    (output + lane_range.start).store(
                        (last + lane_range.start).load(lane_range.lanes, lane_range.mask), lane_range.mask
                    )

    def _emit_iterations(self, call: KernelInvocation, block: SequenceBlock, partition: Partition, cell: Cell) -> None:
        k, time_step_count = call.k, call.size(self.time_step_count)
        for iteration in k.range(partition.first_iteration, partition.end_iteration):
            time_step, current_phase = k.unravel_index(iteration, [0, len(cell.phases)])
            time_index = k.select(
                self._is_direction(call, block, self.recurrence.is_reversed), time_step_count - 1 - time_step, time_step
            )
            for phase_index, (cell_phase, weights) in enumerate(zip(cell.phases, self.operands.weights, strict=True)):
                with k.when(k.constant(current_phase).eq(phase_index)):
                    self._emit_products(call, block, partition, cell_phase, weights, time_step)
                    for sequence in k.range(block.sequence_count):
                        self._emit_gates(call, block, partition, cell_phase, time_step, time_index, sequence)

    def _emit_products(
        self,
        call: KernelInvocation,
        block: SequenceBlock,
        partition: Partition,
        cell_phase: CellPhase,
        weights: Access,
        time_step: Int,
    ) -> None:
        k, tile, group_panels = call.k, self.tile, count_panels_per_group(self.tile)
        panel_size, block_size = self.reduction_size * tile.width, call.size(self.block_rows) * tile.width
        first_group, end_group = (
            ((unit + tile.lanes - 1) // tile.lanes * tile.lanes * len(cell_phase.gates) + self.group_columns - 1)
            // self.group_columns
            for unit in (partition.first_unit, partition.end_unit)
        )
        source = self.locate_state_row(block, 0, cell_phase.source_row, time_step)
        prefetch_count = self.unit_count if self.partition_count > 1 else 0
        for element in k.range(0, prefetch_count, CACHE_LINE // tile.dtype.itemsize):
            (source + element).prefetch()  # Request all the lines that other cores wrote together.
        offset = self.prepare_left_operand(call, block, partition, cell_phase.source_row, time_step)
        first_panel = locate(call, weights, block.direction).view(tile.dtype)
        for group_index in k.range(end_group - first_group):
            # Odd time steps traverse the panels in reverse, to start with those that are still in the cache.
            first = (
                k.select(k.constant(time_step & 1).eq(0), first_group + group_index, end_group - 1 - group_index)
                * group_panels
            )
            panels, sums = first_panel + first * panel_size, block.sums + first * block_size
            with k.when(k.constant(block.sequence_count).eq(1)):
                self._emit_single_row_products(call, block.state.view(tile.dtype) + offset, panels, sums, block_size)
            if self.block_rows == 1:
                continue
            with k.when(k.constant(block.sequence_count) > 1):
                for panel in k.range(group_panels):
                    for row in k.range(0, block.sequence_count, tile.row_count):
                        height = k.minimum(tile.row_count, block.sequence_count - row)
                        rows = Rows(block.table + row, height, self.reduction_size, offset)
                        target = sums + (panel * block_size + row * tile.width)
                        self.call(k, tile, *tile.build_arguments(rows, panels + panel * panel_size, target))

    def prepare_left_operand(
        self, call: KernelInvocation, block: SequenceBlock, partition: Partition, row: int, time_step: Int
    ) -> Int:
        """Prepare state row `row` of each sequence as the tile's left operand, and return its offset."""
        return self._compute_row_offset(row, time_step)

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
        """Convert the tile's `sums` to the value of the product. Float sums need no conversion."""
        return sums

    def _emit_single_row_products(
        self, call: KernelInvocation, row: Pointer, panels: Pointer, sums: Pointer, block_size: Int
    ) -> None:
        """Multiply one `row` by several `panels`. The sums are added in the tile's order, so the bits match."""
        k, tile = call.k, self.tile
        positions = list(itertools.product(range(count_panels_per_group(tile)), range(0, tile.width, tile.lanes)))
        for start in k.range(0, self.reduction_size, BLOCK_TERMS):
            totals = {position: k.variable(self._create_zeros(sums)) for position in positions}
            for depth in k.range(start, k.minimum(start + BLOCK_TERMS, self.reduction_size)):
                element, line = tile.load_element(row + depth), panels + depth * tile.width
                for (panel, column), total in totals.items():
                    weight = (line + (panel * self.reduction_size * tile.width + column)).load(tile.lanes)
                    total.set(tile.multiply_add(element, weight, total.get()))
            stored = [(sums + (panel * block_size + column), total.get()) for (panel, column), total in totals.items()]
            store_partial_sums(stored, k.constant(start) > 0)

    def _emit_gates(
        self,
        call: KernelInvocation,
        block: SequenceBlock,
        partition: Partition,
        cell_phase: CellPhase,
        time_step: Int,
        time_index: Int,
        sequence: Int,
    ) -> None:
        k, width, gate_count = call.k, self.tile.width, len(cell_phase.gates)
        inputs = locate(call, self.operands.inputs, time_index, block.first_sequence + sequence, block.direction)
        output, block_size = self._locate_output(call, block, time_index, sequence), call.size(self.block_rows) * width
        state = [
            self.locate_state_row(block, sequence, row, time_step) for row in range(self.recurrence.cells[0].row_count)
        ]
        vectors = [locate(call, vector, block.direction) for vector in self.operands.vectors]
        is_active = self._load_sequence_length(call, block, sequence) > time_index if self.operands.lengths else None
        partition_size = partition.end_unit - partition.first_unit
        for lane_range in k.iterate_lanes(partition.first_unit, partition_size, [self.tile.lanes]):
            unit, lanes, mask = lane_range.start, lane_range.lanes, lane_range.mask
            positions = (k.unravel_index(unit * gate_count + gate * lanes, [0, width]) for gate in range(gate_count))
            sums = ((block.sums + (panel * block_size + sequence * width + i)).load(lanes) for panel, i in positions)
            units = PhaseOperands(
                [(inputs + (gate * self.unit_count + unit)).load(lanes, mask) for gate in cell_phase.gates],
                [
                    self.rescale_sums(call, block, partition, sequence, gate, lane_range, gate_sums)
                    for gate, gate_sums in enumerate(sums)
                ],
                [(row + unit).load(lanes) for row in state],
                [(vector + unit).load(lanes, mask) for vector in vectors],
            )
            for row, value in cell_phase.update(apply_to_vectors, units).items():
                next_state = self.locate_state_row(block, sequence, row, time_step + 1) + unit
                next_state.store(value if is_active is None else k.select(is_active, value, units.state[row]))
                if row == 0:
                    (output + unit).store(value if is_active is None else k.select(is_active, value, 0), mask)
