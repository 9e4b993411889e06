"""Computes the lifetimes of a task list's temporary buffers, and which of them can share arena memory."""

from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.compiler.stream_assignment import Schedule, is_collective
from kernelrt.graph.fusion.fused_step import Buffer, FusedStep
from kernelrt.graph.sizes import Size, estimate_size, round_up
from kernelrt.memory import Lifetime, MemoryPlan, plan_memory
from kernelrt.memory.planner import plan_multi_stream_memory
from kernelrt.plan.task_table import ALIGNMENT


@attrs.frozen
class Arena:
    blocks: dict[Buffer, int]
    """The block index of each buffer. A buffer that overwrites another in place has the same block."""
    sizes: list[Size]
    lifetimes: list[Lifetime]
    plan: MemoryPlan


def is_temporary(buffer: Buffer) -> bool:
    return buffer.slot is None and not buffer.value.is_constant


def plan_arena(steps: Sequence[FusedStep], schedule: Schedule) -> Arena:
    """Assign the temporary buffers of `steps` to arena blocks, and plan the blocks' offsets.

    Two buffers share bytes only if `schedule` orders every use of one before every use of the other.
    """
    uses: dict[Buffer, list[int]] = {}
    for task, step in enumerate(steps):
        for buffer, _ in step.addresses:
            uses.setdefault(buffer, []).append(task)
    is_sequential = len(set(schedule.streams)) <= 1
    collective_buffers = (
        set() if is_sequential else {x for step in steps if is_collective(step) for x, _ in step.addresses}
    )

    def is_last_use(buffer: Buffer, task: int) -> bool:
        if uses[buffer][-1] != task or buffer in collective_buffers:
            return False
        return is_sequential or all(use == task or schedule.is_ordered_before(use, task) for use in uses[buffer])

    blocks: dict[Buffer, int] = {}
    sizes: list[Size] = []
    lifetimes: list[Lifetime] = []
    for task, step in enumerate(steps):
        reusable_blocks = [
            blocks[buffer] for buffer in step.overwritable if buffer in blocks and is_last_use(buffer, task)
        ]
        for position, (buffer, _) in enumerate(step.addresses):
            if buffer in blocks or not is_temporary(buffer):
                continue
            if position == 0 and reusable_blocks and buffer not in collective_buffers:
                blocks[buffer] = reusable_blocks[0]
                lifetimes[reusable_blocks[0]] = lifetimes[reusable_blocks[0]]._replace(last=uses[buffer][-1])
            else:
                blocks[buffer] = len(sizes)
                sizes.append(round_up(buffer.nbytes, ALIGNMENT))
                lifetimes.append(Lifetime(task, uses[buffer][-1], estimate_size(sizes[-1])))
    if is_sequential:
        return Arena(blocks, sizes, lifetimes, plan_memory(lifetimes))

    rows = {stream: row for row, stream in enumerate(dict.fromkeys(schedule.streams))}
    first_unfinished = np.array([[clock.get(stream, -1) + 1 for clock in schedule.clocks] for stream in rows])
    first_tasks, last_tasks = np.full((len(rows), len(sizes)), len(steps)), np.full((len(rows), len(sizes)), -1)
    for buffer, block in blocks.items():
        first_tasks[:, block] = np.minimum(first_tasks[:, block], first_unfinished[:, uses[buffer]].min(axis=1))
        for task in uses[buffer]:
            last_tasks[rows[schedule.streams[task]], block] = task
        # Other ranks access a collective's buffer asynchronously, so it is live for the entire task list.
        if buffer in collective_buffers:
            first_tasks[:, block], last_tasks[:, block] = -1, len(steps)
    return Arena(
        blocks,
        sizes,
        lifetimes,
        plan_multi_stream_memory(first_tasks, last_tasks, [lifetime.nbytes for lifetime in lifetimes]),
    )
