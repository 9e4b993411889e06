"""Records when each task, and each worker's part of it, starts and ends."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from kernelrt.debug.performance.workload import run_with_observer
from kernelrt.native import Handle, ffi, lib
from kernelrt.runtime.compilation.variants import Variant
from kernelrt.runtime.execution.execution_frame import Frame
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.session import Session

type LaunchGroup = tuple[Variant, int]
"""A variant, and the number of times that one run launched it."""


@attrs.frozen(eq=False)
class TimedLaunch:
    """One launch, with the raw timestamps that the C core wrote."""

    variant: Variant
    symbols: tuple[int, ...]
    task_timestamps: Handle
    worker_timestamps: Handle

    @property
    def tasks(self) -> np.ndarray:
        """The start and end of each task, with shape [task, 2]."""
        return np.frombuffer(ffi.buffer(self.task_timestamps), np.int64).reshape(-1, 2)

    def get_relative_times(self, origin: int) -> tuple[np.ndarray, np.ndarray]:
        """Return start and end times relative to `origin`, with shapes [task, 2] and [worker, task, 2].

        Both times are zero for a worker that ran no chunk of a task.
        """
        task_list, tasks = self.variant.tasks, self.tasks - origin
        shape = task_list.device_context.thread_pool.thread_count, len(task_list.tasks), 2
        workers = np.frombuffer(ffi.buffer(self.worker_timestamps), np.int64).reshape(shape)
        is_serial = ~workers.any(axis=(0, 2))
        workers = np.where(workers == 0, 0, workers - origin)
        workers[0, is_serial] = tasks[is_serial]
        return tasks, workers


@attrs.frozen(eq=False)
class Recording:
    """The launches of one run. Times are in nanoseconds, on the C core's clock."""

    launches: list[TimedLaunch]
    start: int
    nanoseconds: int

    @functools.cached_property
    def by_variant(self) -> dict[Variant, list[TimedLaunch]]:
        launches: dict[Variant, list[TimedLaunch]] = {}
        for launch in self.launches:
            launches.setdefault(launch.variant, []).append(launch)
        return launches

    @functools.cached_property
    def totals(self) -> dict[LaunchGroup, np.ndarray]:
        """The total time of each task, by launch group."""
        return {
            (variant, len(launches)): np.diff([launch.tasks for launch in launches]).sum(axis=(0, 2))
            for variant, launches in self.by_variant.items()
        }


@attrs.frozen(eq=False)
class MedianTimes:
    """Median times in nanoseconds.

    Runs can differ in their branches and iteration counts, so each median covers only runs with the same launch group.
    """

    tasks: dict[LaunchGroup, np.ndarray]
    outside: float

    @staticmethod
    def from_recordings(recordings: Sequence[Recording]) -> MedianTimes:
        samples: dict[LaunchGroup, list[np.ndarray]] = {}
        for recording in recordings:
            for group, totals in recording.totals.items():
                samples.setdefault(group, []).append(totals)
        outside = [each.nanoseconds - sum(map(np.sum, each.totals.values())) for each in recordings]
        return MedianTimes(
            {group: np.median(each, axis=0) for group, each in samples.items()}, float(np.median(outside))
        )

    def predict_run_time(self, recording: Recording) -> float:
        """Return the duration that `recording` would have if every task took its median time."""
        return self.outside + sum(self.tasks[group].sum() for group in recording.totals)


def record_run(session: Session, feeds: Feeds) -> Recording:
    """Run `session` on `feeds` and record timestamps. Analysis is deferred, so that it does not affect the timing."""
    if recording := _record_cached_launch(session, feeds):
        return recording
    launches: list[TimedLaunch] = []
    start = lib.krt_get_time_ns()
    run_with_observer(session, feeds, lambda launch: _capture_timestamps(launch.variant, launch.frame, launches))
    return Recording(launches, start, lib.krt_get_time_ns() - start)


def _record_cached_launch(session: Session, feeds: Feeds) -> Recording | None:
    """Record a run through a cached launch, as repeated runs use, or return None if none accepts `feeds`."""
    if (runner := session.get_loaded_model().runner) is None:
        return None
    with runner.borrow_launch() as cached:
        if cached is None or not cached.is_one_call or not isinstance(cached.variant, Variant):
            return None
        launches: list[TimedLaunch] = []
        with _capture_timestamps(cached.variant, cached.frame, launches):
            start, results, end = lib.krt_get_time_ns(), cached.run(feeds, None, None, None), lib.krt_get_time_ns()
    return None if results is None else Recording(launches, start, end - start)


@contextlib.contextmanager
def _capture_timestamps(variant: Variant, frame: Frame, launches: list[TimedLaunch]) -> Iterator[None]:
    run, count = frame.run, len(variant.tasks.tasks)
    timestamps = ffi.new("int64_t[]", 2 * count)
    worker_timestamps = ffi.new("int64_t[]", 2 * count * variant.tasks.device_context.thread_pool.thread_count)
    run.timestamps, run.worker_timestamps, run.worker_pitch = frame.timestamps or timestamps, worker_timestamps, count
    try:
        yield
    finally:
        run.timestamps, run.worker_timestamps = frame.timestamps, ffi.NULL
    if frame.timestamps:  # KERNELRT_DEBUG prints the timings from the frame's buffer
        timestamps[0 : 2 * count] = frame.timestamps
    launches.append(TimedLaunch(variant, frame.symbols, timestamps, worker_timestamps))
