"""Profiles a run per task: as measured on the host, and as estimated for a simulated device."""

import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from kernelrt.debug.performance.memory_map import MemoryMap, build_memory_map, format_buffer_type
from kernelrt.debug.performance.operator_attribution import find_dominant_operator
from kernelrt.debug.performance.timestamps import MedianTimes, Recording, TimedLaunch, record_run
from kernelrt.errors import InputError
from kernelrt.formatting import format_duration
from kernelrt.locks import compile_lock
from kernelrt.runtime.compilation.variants import Variant
from kernelrt.runtime.counting import StepCounter, Workload
from kernelrt.runtime.estimate import Estimate
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.partitioning.placement import list_host_nodes
from kernelrt.runtime.session import Session

WARNING_RATIO = 1.2
"""The ratio between two nominally equal times that triggers a warning. It is well above an idle host's noise."""


@attrs.frozen
class Cost:
    """A duration, and the FLOPs and bytes processed in it. Costs can be added."""

    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0

    @property
    def gflops_per_second(self) -> float:
        """The rate of arithmetic, or 0 if it took no time."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        """The rate of reading and writing, or 0 if it took no time."""
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, self.flops + other.flops, self.bytes + other.bytes)


@attrs.frozen
class TaskProfile:
    """The profile of one task. Costs are totals over its `runs`, which exceed one in a loop body."""

    device: str
    stream: str
    operator: str
    """The most expensive operator type among the task's nodes."""
    summary: str
    result: str
    """The dtype and shape of the tensor that it writes, in its first run."""
    nodes: tuple[str, ...]
    runs: int
    measured: Cost
    """The cost measured on the host. For a simulated device, it is the cost of the simulation."""
    estimated: Cost | None
    """The estimated cost on the real device, or None without a cost model. It is zero for simulation-only tasks."""

    @property
    def host_seconds(self) -> float:
        """The time measured on the host."""
        return self.measured.seconds

    @property
    def device_seconds(self) -> float | None:
        """A simulated device's estimate for the real chip, or None."""
        return None if self.estimated is None else self.estimated.seconds


@attrs.frozen
class OperatorProfile:
    """The total cost of the tasks attributed to one operator."""

    operator: str
    tasks: int
    measured: Cost
    estimated: Cost | None


@attrs.frozen(eq=False)
class Segment:
    """A task list at one set of sizes."""

    device: str
    tasks: range
    """The indices of the segment's tasks in `Profile.tasks`."""
    host_nodes: tuple[str, ...]
    """The nodes that NumPy computes after the segment has run."""
    workloads: list[Workload]
    memory: MemoryMap
    estimate: Estimate | None


@attrs.frozen(eq=False)
class SegmentRun:
    """The start and end times of one launch of a segment, in nanoseconds since the start of the run."""

    segment: Segment
    tasks: np.ndarray
    """The start and end of each task, with shape [task, 2]."""
    workers: np.ndarray
    """The start and end per worker, with shape [worker, task, 2]. Both are zero if the worker ran no chunk."""


@attrs.frozen(repr=False, eq=False)
class Profile:
    """A typical run, in which each task takes its median time. Prints as a table."""

    tasks: tuple[TaskProfile, ...]
    outside_seconds: float
    """The time measured outside tasks: checks, binding, copies between devices, and nodes that run in NumPy."""
    repeat_seconds: tuple[float, ...]
    """The wall-clock time of each timed run."""
    unprofiled_seconds: float | None
    """The median time of an equal number of unprofiled runs, or None if only one run was timed."""
    segment_runs: tuple[SegmentRun, ...]
    """The launches of the run that timelines show, which is the timed run closest to the medians."""
    end: int
    """The duration of the run that timelines show, in nanoseconds."""

    @property
    def host_seconds(self) -> float:
        """The time measured inside tasks."""
        return self.measured.seconds

    @property
    def run_seconds(self) -> float:
        """The median wall-clock time of the timed runs."""
        return statistics.median(self.repeat_seconds)

    @property
    def accounted_seconds(self) -> float:
        """`host_seconds` plus `outside_seconds`. It is below `run_seconds` if interruptions hit different tasks."""
        return self.host_seconds + self.outside_seconds

    def list_warnings(self) -> list[str]:
        """Return a message for each reason why the measured times may be misleading."""
        warnings = []
        if self.run_seconds > WARNING_RATIO * self.accounted_seconds:
            warnings.append("Most runs were interrupted, as on a busy machine, so long tasks may look too slow.")
        if self.unprofiled_seconds and self.run_seconds > WARNING_RATIO * self.unprofiled_seconds:
            fraction = f"{self.unprofiled_seconds / self.run_seconds:.0%}"
            warnings.append(f"Without profiling, a run took only {fraction} of this time.")
        return warnings

    @property
    def device_seconds(self) -> float | None:
        """An estimate of the run on the real device, over its streams' timeline, or None without a cost model.

        It leaves out copies to and from the host, and the tasks of any device that has no cost model.
        """
        seconds = [run.segment.estimate.seconds for run in self.segment_runs if run.segment.estimate]
        return sum(seconds) if seconds else None

    @functools.cached_property
    def measured(self) -> Cost:
        """The total measured cost of all tasks."""
        return sum((task.measured for task in self.tasks), Cost())

    @functools.cached_property
    def estimated(self) -> Cost | None:
        """The sum of the tasks' work, with `device_seconds` as its time."""
        work, seconds = _sum_costs(task.estimated for task in self.tasks) or Cost(), self.device_seconds
        return None if seconds is None else attrs.evolve(work, seconds=seconds)

    @functools.cached_property
    def operators(self) -> tuple[OperatorProfile, ...]:
        """The cost per operator, slowest first, ordered by the estimate if there is one."""
        groups: dict[str, list[TaskProfile]] = {}
        for task in self.tasks:
            groups.setdefault(task.operator, []).append(task)
        operators = (
            OperatorProfile(
                name,
                len(tasks),
                sum((task.measured for task in tasks), Cost()),
                _sum_costs(task.estimated for task in tasks),
            )
            for name, tasks in groups.items()
        )
        return tuple(sorted(operators, key=get_sort_key, reverse=True))

    def __repr__(self) -> str:
        return f"<Profile of {len(self.tasks)} tasks: {'; '.join(self.format_totals())}>"

    def __str__(self) -> str:
        estimated = self.device_seconds is not None
        lines = [f"task {'host µs':>11}{' estimate µs' * estimated} GFLOP/s    GB/s  {'stream':20} work  # nodes"]
        for index, task in enumerate(self.tasks):
            estimate = "" if task.device_seconds is None else f"{task.device_seconds * 1e6:.1f}"
            times = f"{task.host_seconds * 1e6:11.1f}" + f"{estimate:>12}" * estimated
            cost = task.estimated or task.measured
            rates = f"{cost.gflops_per_second:7.1f} {cost.gigabytes_per_second:7.1f}"
            work = task.summary + f" ×{task.runs}" * (task.runs > 1)
            nodes = ", ".join(name if name.isprintable() else ascii(name) for name in task.nodes)
            lines.append(f"{index:4} {times} {rates}  {f'{task.device} {task.stream}':20} {work}  # {nodes}")
        return "\n".join([*lines, *self.format_totals(), *self.list_warnings()])

    def format_totals(self) -> list[str]:
        """Return a line with the measured time, followed by a line with the device estimate if there is one."""
        run, inside, outside = map(format_duration, (self.run_seconds, self.host_seconds, self.outside_seconds))
        totals = [f"{run} measured on the host: {inside} in kernels and {outside} outside"]
        if (repeats := len(self.repeat_seconds)) > 1:
            fraction = self.accounted_seconds / self.run_seconds
            totals[0] += f" (medians of {repeats} runs; the parts add up to {fraction:.1%})"
        if self.device_seconds is not None:
            excluded_devices = ", ".join(dict.fromkeys(task.device for task in self.tasks if task.estimated is None))
            caveat = f", without the tasks on {excluded_devices}" if excluded_devices else ""
            totals.append(
                f"{format_duration(self.device_seconds)} on the device (an estimate from a cost model{caveat})"
            )
        return totals


def get_sort_key(row: TaskProfile | OperatorProfile) -> tuple[float, float]:
    """Return the estimated time and the measured time of `row`, for sorting."""
    return row.estimated.seconds if row.estimated else 0.0, row.measured.seconds


def profile(
    session: Session,
    feeds: Feeds,
    *,
    warmup: int = 0,
    repeats: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Profile:
    """Run `session` on `feeds`, and time each task.

    `warmup` untimed runs come first, because the first run at a size also pays for touching new memory. Then `repeats`
    runs are timed, and each task gets its median, which discards interruptions. If `repeats` > 1, as many unprofiled
    runs precede them, for comparison. `progress` is called with (done, total) after each run. Raises InputError if
    `warmup` < 0 or `repeats` < 1.
    """
    if warmup < 0 or repeats < 1:
        raise InputError(f"warmup must be >= 0 and repeats >= 1, got warmup={warmup}, repeats={repeats}")
    recordings, unprofiled = [], []
    total = warmup + repeats + repeats * (repeats > 1)
    for done in range(total):
        if done < total - repeats:
            start = time.perf_counter()
            session.run(feeds)
            unprofiled.append(time.perf_counter() - start)
        else:
            recordings.append(record_run(session, feeds))
        progress(done + 1, total)
    medians = MedianTimes.from_recordings(recordings)
    representative = min(recordings, key=lambda each: abs(each.nanoseconds - medians.predict_run_time(each)))
    op_types = {node.name: node.op_type for graph in session.graph.walk() for node in graph.nodes}
    tasks, runs = _analyse_recording(representative, medians, op_types)
    seconds = tuple(each.nanoseconds * 1e-9 for each in recordings)
    unprofiled_seconds = statistics.median(unprofiled[warmup:]) if repeats > 1 else None
    return Profile(tasks, medians.outside * 1e-9, seconds, unprofiled_seconds, runs, representative.nanoseconds)


def _analyse_recording(
    recording: Recording, medians: MedianTimes, op_types: Mapping[str, str]
) -> tuple[tuple[TaskProfile, ...], tuple[SegmentRun, ...]]:
    tasks: list[TaskProfile] = []
    runs: dict[TimedLaunch, SegmentRun] = {}
    for variant, launches in recording.by_variant.items():
        task_indices = range(len(tasks), len(tasks) + len(variant.tasks.tasks))
        segments = {
            sizes: _analyse_segment(variant, sizes, task_indices) for sizes in {launch.symbols for launch in launches}
        }
        runs |= {
            launch: SegmentRun(segments[launch.symbols], *launch.get_relative_times(recording.start))
            for launch in launches
        }
        repeats = Counter(segments[launch.symbols] for launch in launches)
        tasks += _create_task_profiles(launches[0], repeats, medians.tasks[variant, len(launches)], op_types)
    return tuple(tasks), tuple(runs[launch] for launch in recording.launches)


def _analyse_segment(variant: Variant, symbols: Sequence[int], task_indices: range) -> Segment:
    task_list, counter, estimate = variant.tasks, StepCounter(symbols), None
    steps = [task.step for task in task_list.tasks]
    if model := task_list.device_context.cost_model:
        with compile_lock:  # a cost model may rewrite the stage's values
            estimate = model(variant.segment, steps, task_list.schedule, symbols)
    workloads, memory = [*map(counter.workload, steps)], build_memory_map(task_list, counter)
    return Segment(
        task_list.device_context.memory.device,
        task_indices,
        tuple(list_host_nodes(variant)),
        workloads,
        memory,
        estimate,
    )


def _create_task_profiles(
    first: TimedLaunch, repeats: Counter[Segment], nanoseconds: np.ndarray, op_types: Mapping[str, str]
) -> Iterator[TaskProfile]:
    task_list, counter = first.variant.tasks, StepCounter(first.symbols)
    for index, task in enumerate(task_list.tasks):
        work = sum((segment.workloads[index] * count for segment, count in repeats.items()), Workload())
        yield TaskProfile(
            task_list.device_context.memory.device,
            task_list.schedule.streams[index],
            find_dominant_operator(task.step, op_types),
            task.summary,
            format_buffer_type(task.step.addresses[0][0], counter),
            task.step.origins,
            repeats.total(),
            Cost(float(nanoseconds[index]) * 1e-9, work.flops, work.bytes),
            _sum_costs(_get_estimated_cost(segment, index, count) for segment, count in repeats.items()),
        )


def _get_estimated_cost(segment: Segment, task: int, runs: int) -> Cost | None:
    if segment.estimate is None:
        return None
    work = (segment.estimate.workloads or segment.workloads)[task] * runs
    return Cost(float(segment.estimate.task_seconds[task]) * runs, work.flops, work.bytes)


def _sum_costs(costs: Iterable[Cost | None]) -> Cost | None:
    known = [cost for cost in costs if cost is not None]
    return sum(known, Cost()) if known else None
