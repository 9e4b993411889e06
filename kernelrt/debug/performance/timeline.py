"""Converts a profile to spans on lanes, and writes those as a Chrome trace."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.debug.performance.chrome_trace import create_slice_event, write_events
from kernelrt.debug.performance.profiler import Profile, SegmentRun
from kernelrt.runtime.partitioning.placement import HOST

OUTSIDE_KERNELS = "outside kernels"


class Span(NamedTuple):
    start: int
    end: int
    """Nanoseconds since the start of the run."""
    task: int | None
    """The index in `Profile.tasks`, or None for time outside kernels."""
    nodes: tuple[str, ...] = ()
    """The nodes that NumPy computes during a span outside kernels."""


@attrs.frozen
class ProfileTimeline:
    """The spans of a run on one clock: measured on the host, or estimated for the real device."""

    runs: list[tuple[SegmentRun, np.ndarray]]
    """Each segment run, with the start and end times of its tasks."""
    lanes: dict[tuple[str, str], list[Span]]
    """The spans of each lane, keyed by (device, lane name). The spans of a lane never overlap."""
    end: int


def build_measured_timeline(profile: Profile) -> ProfileTimeline:
    """Build a timeline with a lane per stream, a lane per worker, and a lane for the time between task lists."""
    runs = [(run, run.tasks) for run in profile.segment_runs]
    lanes, end = _build_stream_lanes(profile, runs), profile.end
    outside, gap_start, nodes = [], 0, tuple[str, ...]()
    for run in profile.segment_runs:
        for worker, timestamps in enumerate(run.workers.tolist()):
            parts = zip(run.segment.tasks, timestamps, strict=True)
            spans = (Span(start, stop, task) for task, (start, stop) in parts if stop)
            lanes.setdefault((HOST, f"worker {worker}"), []).extend(spans)
        if run.segment.tasks:
            outside.append(Span(gap_start, int(run.tasks[0, 0]), None, nodes))
            gap_start, nodes = int(run.tasks[-1, 1]), ()
        nodes = tuple(dict.fromkeys(nodes + run.segment.host_nodes))
    return ProfileTimeline(runs, lanes | {(HOST, OUTSIDE_KERNELS): [*outside, Span(gap_start, end, None, nodes)]}, end)


def build_estimated_timeline(profile: Profile) -> ProfileTimeline | None:
    """Build a timeline with a lane per stream and one for launch overhead, or return None without a cost model."""
    runs, outside, now = [], [], 0
    for run in profile.segment_runs:
        if estimate := run.segment.estimate:
            ends = np.cumsum(estimate.task_seconds) if estimate.task_ends is None else np.array(estimate.task_ends)
            timestamps = now + np.rint(np.stack([ends - estimate.task_seconds, ends], axis=1) * 1e9).astype(np.int64)
            end = int(timestamps.max(initial=now + round(estimate.seconds * 1e9)))
            runs.append((run, timestamps))
            outside.append(Span(now, int(timestamps.min(initial=end)), None))
            now = end
    lanes = _build_stream_lanes(profile, runs) | {(HOST, OUTSIDE_KERNELS): outside}
    lanes = {key: [span for span in spans if span.end > span.start] for key, spans in lanes.items()}
    return ProfileTimeline(runs, {key: spans for key, spans in lanes.items() if spans}, now) if runs else None


def _build_stream_lanes(
    profile: Profile, runs: Sequence[tuple[SegmentRun, np.ndarray]]
) -> dict[tuple[str, str], list[Span]]:
    lanes: dict[tuple[str, str], list[Span]] = {}
    for run, timestamps in runs:
        for index, (start, end) in zip(run.segment.tasks, timestamps.tolist(), strict=True):
            task = profile.tasks[index]
            lane = lanes.setdefault((task.device, f"{task.stream} stream"), [])
            earliest = lane[-1].end if lane else 0  # rounding can start an estimated span a nanosecond early
            lane.append(Span(max(start, earliest), max(end, earliest), index))
    return lanes


def write_trace(profile: Profile, path: str | os.PathLike[str]) -> None:
    """Write `profile` to `path` as Chrome trace JSON for Perfetto. An estimate is a separate, labelled process."""
    with open_atomic_writer(path) as file:
        file.write(b'{"displayTimeUnit": "ns", "traceEvents": ')
        write_events(file, _generate_events(profile))
        file.write(b"}\n")


def _generate_events(profile: Profile) -> Iterator[dict[str, Any]]:
    processes: dict[str, int] = {}
    thread = 0
    for is_estimate, timeline in (False, build_measured_timeline(profile)), (True, build_estimated_timeline(profile)):
        details = [_describe_task(profile, index, is_estimate) for index in range(len(profile.tasks))]
        for (device, name), spans in timeline.lanes.items() if timeline else ():
            process, thread = f"{device} ({'estimate' if is_estimate else 'measured on the host'})", thread + 1
            if process not in processes:  # the pid is the tid of its first thread, as on Linux
                yield {"ph": "M", "name": "process_name", "pid": thread, "args": {"name": process}}
            lane = {"pid": processes.setdefault(process, thread), "tid": thread}
            yield {"ph": "M", "name": "thread_name", **lane, "args": {"name": name}}
            for span in spans:
                fields = (
                    {"name": OUTSIDE_KERNELS, "args": {"nodes": span.nodes}}
                    if span.task is None
                    else details[span.task]
                )
                yield create_slice_event(span.start, span.end - span.start, **lane, **fields)


def _describe_task(profile: Profile, index: int, is_estimate: bool) -> dict[str, Any]:
    """Return the trace fields of task `index`. The name is the operator, since Perfetto groups slices by name."""
    task = profile.tasks[index]
    cost = task.estimated if is_estimate and task.estimated else task.measured
    arguments = {"task": index, "nodes": task.nodes, "work": task.summary, "result": task.result}
    rates = {"GFLOP/s": round(cost.gflops_per_second, 2), "GB/s": round(cost.gigabytes_per_second, 2)}
    return {"name": task.operator, "cat": "task", "args": arguments | rates}
