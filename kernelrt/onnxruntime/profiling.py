"""Writes the profile for `enable_profiling`: a Chrome trace with the same fields as ONNX Runtime's."""

import copy
import itertools
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelrt import debug
from kernelrt.atomic_write import open_atomic_writer
from kernelrt.debug.performance.chrome_trace import create_slice_event, write_events
from kernelrt.onnxruntime.environment import PROVIDER
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.feed_validation import validate_host_feeds
from kernelrt.runtime.session import Session

MAX_RUN_EVENTS = 100_000
"""Later runs are not recorded, so that a server which never ends its profile does not run out of memory."""


class Profiler:
    """Times a session's runs until `write_profile`, which repeats the latest run to time its tasks."""

    def __init__(self, session: Session, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._session, self._prefix = session, prefix
        self._events: list[dict[str, Any]] = []
        self._latest_feeds: Feeds | None = None
        self._original_run, session.run_function = session.run_function, self._run_with_timing

    def __reduce__(self) -> tuple[type[Profiler], tuple[Session, str]]:
        return Profiler, (self._session, self._prefix)

    def _run_with_timing(self, feeds: Feeds, *arguments: Any) -> dict[str, Any]:
        feeds_copy = copy.deepcopy(validate_host_feeds(self._session.graph, feeds))
        start = time.time_ns()
        results = self._original_run(feeds, *arguments)
        if len(self._events) < MAX_RUN_EVENTS:
            self._events.append(self._create_event("Session", "model_run", start, time.time_ns() - start, {}))
        self._latest_feeds = feeds_copy
        return results

    def write_profile(self) -> str:
        """Stop profiling, write the trace file, and return its path."""
        self._session.run_function = self._original_run
        events = [*self._events, *self._generate_task_events()]
        stem = f"{self._prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(self.start_time_ns / 1e9))}"
        paths = (f"{stem}_{index}.json" if index else f"{stem}.json" for index in itertools.count())
        with open_atomic_writer(path := next(path for path in paths if not Path(path).exists())) as file:
            write_events(file, events)
        return path

    def _generate_task_events(self) -> Iterator[dict[str, Any]]:
        if self._latest_feeds is None:
            return
        start = time.time_ns()
        for task in debug.profile(self._session, self._latest_feeds, warmup=1).tasks:
            name, nanoseconds = f"{'+'.join(task.nodes) or task.operator}_kernel_time", round(task.host_seconds * 1e9)
            details = {"op_name": task.operator, "provider": PROVIDER, "work": task.summary, "result": task.result}
            yield self._create_event("Node", name, start, nanoseconds, details)
            start += nanoseconds

    def _create_event(
        self, category: str, name: str, start: int, nanoseconds: int, details: dict[str, str]
    ) -> dict[str, Any]:
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        return create_slice_event(
            start - self.start_time_ns, nanoseconds, cat=category, name=name, args=details, **thread
        )
