"""Checks a task list's schedule against its planned addresses, from the order of events and never from timing."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import attrs

from kernelrt.compiler.arena_planning import Arena
from kernelrt.compiler.stream_assignment import Schedule
from kernelrt.errors import RaceError
from kernelrt.graph.fusion.fused_step import Buffer, FusedStep


@attrs.define(eq=False)
class _AccessHistory:
    """The buffer that a byte range holds, the task that wrote it, and each stream's last task to read it."""

    buffer: Buffer
    writer: int
    readers: dict[str, int] = attrs.Factory(dict)


class _WrittenRange(NamedTuple):
    start: int
    end: int
    history: _AccessHistory


def check_schedule(steps: Sequence[FusedStep], schedule: Schedule, arena: Arena) -> None:
    """Raise RaceError if two tasks access the same bytes, one of them writes, and `schedule` does not order them.

    The check uses the offsets at typical sizes; the plan keeps the buffers in the same relative order at all sizes.
    """
    sizes = [max(lifetime.nbytes, 1) for lifetime in arena.lifetimes]
    offsets, arena_end = arena.plan.compute_offsets(sizes, max, 0)
    ranges: list[_WrittenRange] = []  # The ranges are sorted and disjoint.

    def get_byte_range(buffer: Buffer) -> tuple[int, int]:
        # A slot has separate memory, which one byte past the end of the arena represents.
        if buffer.slot is not None:
            return arena_end + buffer.slot - lowest_slot, arena_end + buffer.slot - lowest_slot + 1
        return offsets[block := arena.blocks[buffer]], offsets[block] + sizes[block]

    def find_overlapping(start: int, end: int) -> slice:
        first = bisect.bisect_right(ranges, start, key=lambda byte_range: byte_range.end)
        return slice(first, bisect.bisect_left(ranges, end, key=lambda byte_range: byte_range.start))

    def raise_race(task: int, verb: str, other: int, other_verb: str) -> NoReturn:
        def describe_task(task: int) -> str:
            node_names = ", ".join(map(repr, steps[task].origins)) or "a copy"
            return f"task {task} ({node_names}) on stream {schedule.streams[task]!r}"

        raise RaceError(
            f"{describe_task(task)} {verb} bytes that {describe_task(other)} {other_verb}, and no event orders the two"
        )

    lowest_slot = min((x.slot for step in steps for x, _ in step.addresses if x.slot is not None), default=0)
    for task, step in enumerate(steps):
        (written, _), *operands = step.addresses
        for buffer, _ in operands:
            if buffer.slot is None and buffer not in arena.blocks:
                continue  # The buffer is a weight, which no task writes.
            for _, _, history in ranges[find_overlapping(*get_byte_range(buffer))]:
                if history.buffer is not buffer:
                    raise_race(task, "still needs", history.writer, "overwrites")
                if not schedule.is_ordered_before(history.writer, task):
                    raise_race(task, "reads", history.writer, "writes")
                history.readers[schedule.streams[task]] = task
        start, end = get_byte_range(written)
        covered = ranges[overlap := find_overlapping(start, end)]
        for _, _, history in covered:
            for other, verb in [
                *((reader, "reads") for reader in history.readers.values()),
                (history.writer, "writes"),
            ]:
                if other != task and not schedule.is_ordered_before(other, task):
                    raise_race(task, "writes", other, verb)
        left = [byte_range._replace(end=start) for byte_range in covered[:1] if byte_range.start < start]
        right = [byte_range._replace(start=end) for byte_range in covered[-1:] if byte_range.end > end]
        ranges[overlap] = [*left, _WrittenRange(start, end, _AccessHistory(written, task)), *right]
