"""Assigns tasks to streams, and finds the minimal set of events that enforces their dependencies."""

import enum
import functools
from collections.abc import Sequence

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.fusion.fused_step import Access, Apply, FusedStep, ScalarConstant, compute_dependencies

COMPUTE, COPY, COLLECTIVE = "compute", "copy", "collective"
BRANCH_STREAMS = (COMPUTE, "branch1", "branch2", "branch3")
"""An Inception block has four branches. Each additional stream keeps more buffers live at once."""


class Scheduling(enum.Enum):
    SEQUENCE = enum.auto()
    STREAMS = enum.auto()
    TASK_BY_TASK = enum.auto()
    """The tasks run sequentially, and the host launches each one and waits for it."""


@attrs.frozen
class Schedule:
    """The streams and events of a task list.

    Each stream runs its tasks in list order. A run begins and ends on all streams together.
    """

    streams: tuple[str, ...]
    """The stream of each task."""
    events: tuple[tuple[int, int], ...] = ()
    """For each event, the index of the task after which it is recorded and of the task that waits for it."""

    @property
    def awaited_tasks(self) -> list[list[int]]:
        """For each task, the indices of the tasks whose events it waits for."""
        awaited: list[list[int]] = [[] for _ in self.streams]
        for recorder, waiter in self.events:
            awaited[waiter].append(recorder)
        return awaited

    @functools.cached_property
    def clocks(self) -> list[dict[str, int]]:
        """For each task, the last task on each stream that is guaranteed to have finished before it starts."""
        return _compute_vector_clocks(self.streams, self.awaited_tasks)[0]

    def is_ordered_before(self, earlier: int, later: int) -> bool:
        return self.clocks[later].get(self.streams[earlier], -1) >= earlier

    def annotate_lines(self, lines: Sequence[str]) -> list[str]:
        """Return `lines`, one per task, with the stream as a prefix and extra lines for waits and records."""
        if set(self.streams) <= {COMPUTE}:
            return list(lines)
        groups = [[line] for line in lines]
        for event_index, (recorder, waiter) in enumerate(self.events):
            groups[recorder].append(f"      record e{event_index}")
            groups[waiter].insert(0, f"      wait e{event_index}")
        width = max(map(len, self.streams))
        return [f"{stream:{width}}{line}" for stream, group in zip(self.streams, groups, strict=True) for line in group]


def schedule_sequentially(steps: Sequence[FusedStep]) -> Schedule:
    return Schedule((COMPUTE,) * len(steps))


def schedule_on_streams(steps: Sequence[FusedStep]) -> Schedule:
    dependencies = compute_dependencies(steps)
    streams = _assign_streams(steps, dependencies)
    return Schedule(streams, _compute_vector_clocks(streams, dependencies)[1])


def is_collective(step: FusedStep) -> bool:
    return getattr(step.work.anchor, "stream", None) == COLLECTIVE


def _compute_vector_clocks(
    streams: Sequence[str], dependencies: Sequence[list[int]]
) -> tuple[list[dict[str, int]], tuple[tuple[int, int], ...]]:
    """Return each task's vector clock, and an event for each of `dependencies` that the others do not imply."""
    clocks: list[dict[str, int]] = []
    events = []
    stream_clocks: dict[str, dict[str, int]] = {}
    for task, stream in enumerate(streams):
        clock = stream_clocks.get(stream, {})
        # The order is descending, since only a dependency on a later task can imply one on an earlier task.
        for dependency in sorted(dependencies[task], reverse=True):
            if clock.get(streams[dependency], -1) < dependency:
                events.append((dependency, task))
                implied_clock = clocks[dependency] | {streams[dependency]: dependency}
                clock = clock | {name: last for name, last in implied_clock.items() if last > clock.get(name, -1)}
        clocks.append(clock)
        stream_clocks[stream] = clock | {stream: task}
    return clocks, tuple(events)


def _is_copy_step(step: FusedStep) -> bool:
    return all(
        isinstance(term, Access | ScalarConstant) or (isinstance(term, Apply) and isinstance(term.op, P.Cast))
        for term in step.work.formula.terms
    )


def _assign_streams(steps: Sequence[FusedStep], dependencies: Sequence[list[int]]) -> tuple[str, ...]:
    """Return the stream of each step.

    The tasks that write one buffer form a group, which gets one stream and is identified by its last task's index.
    """
    last_writer = {step.addresses[0][0]: task for task, step in enumerate(steps)}
    task_groups = [last_writer[step.addresses[0][0]] for step in steps]
    members: dict[int, list[FusedStep]] = {group: [] for group in sorted(last_writer.values())}
    sources: dict[int, set[int]] = {group: set() for group in members}
    for task, group in enumerate(task_groups):
        members[group].append(steps[task])
        sources[group] |= {task_groups[dependency] for dependency in dependencies[task]} - {group}

    streams: dict[int, str] = {}
    # This is the dependency graph of the groups that read more than weights.
    variable_sources: dict[int, set[int]] = {}
    for group, tasks in members.items():
        has_slot_access = any(buffer.slot is not None for step in tasks for buffer, _ in step.addresses)
        if any(map(is_collective, tasks)):
            streams[group] = COLLECTIVE
        elif has_slot_access and all(map(_is_copy_step, tasks)):
            streams[group] = COPY
        if (
            (predecessors := {source for source in sources[group] if source in variable_sources})
            or has_slot_access
            or group in streams
        ):
            variable_sources[group] = predecessors
    streams |= _assign_branch_streams(variable_sources, set(streams))

    # Groups that read only weights join their first reader. On a separate stream, all their results would be live.
    for group in reversed(members):
        stream = streams.setdefault(group, COMPUTE)
        streams |= {source: stream for source in sources[group] if source not in variable_sources}
    return tuple(streams[group] for group in task_groups)


def _assign_branch_streams(sources: dict[int, set[int]], assigned: set[int]) -> dict[int, str]:
    """Return a stream for each node of the graph `sources` that is not in `assigned`.

    `sources` maps each node to its predecessors. The longest path gets the compute stream.
    """
    depths: dict[int, int] = {}
    for node, predecessors in sources.items():
        depths[node] = 1 + max((depths[source] for source in predecessors), default=0)
    critical_path, candidates = set(), set(sources)
    while candidates:
        critical_path.add(deepest := max(candidates, key=lambda node: (depths[node], node)))
        candidates = sources[deepest]

    streams = dict.fromkeys(critical_path - assigned, COMPUTE)
    last_nodes: dict[str, int] = {}
    ancestors: dict[int, int] = {}  # Each value is a bitset of nodes.
    for node, predecessors in sources.items():
        ancestors[node] = functools.reduce(int.__or__, (ancestors[source] | 1 << source for source in predecessors), 0)
        if node in assigned or node in critical_path:
            continue
        continued = [name for name, last_node in last_nodes.items() if last_node in predecessors]
        idle = [
            name for name in BRANCH_STREAMS[1:] if name not in last_nodes or ancestors[node] >> last_nodes[name] & 1
        ]
        streams[node] = next(iter(continued or idle or sorted(last_nodes, key=last_nodes.__getitem__)))
        last_nodes[streams[node]] = node
    return streams
