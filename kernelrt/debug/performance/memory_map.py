"""Computes the arena offset and the lifetime of each temporary tensor of a task list."""

from typing import NamedTuple

import attrs

from kernelrt.compiler.task_list import TaskList
from kernelrt.graph.fusion.fused_step import Buffer
from kernelrt.runtime.counting import StepCounter


class ArenaAllocation(NamedTuple):
    """A tensor in the arena."""

    writer: int
    """The index of the task that writes the most elements. Other tasks may write its padding or other slices."""
    users: list[int]
    """The indices of the tasks that read or write the tensor. The last may overwrite it with its result."""
    offset: int
    nbytes: int


@attrs.frozen
class MemoryMap:
    allocations: list[ArenaAllocation]
    arena_bytes: int
    weights: dict[int, int]
    """The byte count of each constant, keyed by its address, which is the same in every task list that shares it."""


def build_memory_map(tasks: TaskList, counter: StepCounter) -> MemoryMap:
    arena, evaluate_size = tasks.arena, counter.evaluate_size
    offsets, arena_bytes = arena.plan.compute_offsets([*map(evaluate_size, arena.sizes)], max, 0)
    uses: dict[Buffer, list[int]] = {}
    writes: dict[Buffer, list[tuple[int, int]]] = {}
    for index, task in enumerate(tasks.tasks):
        writes.setdefault(task.step.addresses[0][0], []).append(
            (counter.count_elements(task.step.work.formula.shape), index)
        )
        for buffer, _ in task.step.addresses:
            uses.setdefault(buffer, []).append(index)
    allocations = [
        ArenaAllocation(max(writes[x])[1], uses[x], offsets[block], evaluate_size(x.nbytes))
        for x, block in arena.blocks.items()
    ]
    weights = {tasks.native.registers[register]: evaluate_size(x.nbytes) for x, register in tasks.constants.items()}
    return MemoryMap([allocation for allocation in allocations if allocation.nbytes], arena_bytes, weights)


def format_buffer_type(buffer: Buffer, counter: StepCounter) -> str:
    """Format the dtype and concrete shape of `buffer`, such as "float32[1, 128]"."""
    return f"{buffer.value.dtype}{[*map(counter.evaluate_size, buffer.value.shape)]}"
