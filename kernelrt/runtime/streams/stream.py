"""Streams and events, which run work in order and asynchronously to Python."""

import collections
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable

import attrs

from kernelrt.errors import DeviceError, Error
from kernelrt.native import Handle, attach_destructor, ffi, lib
from kernelrt.plan.task_table import TaskTable
from kernelrt.runtime.execution.execution_frame import Frame
from kernelrt.runtime.streams.vector_clocks import VectorClock, record_host_sync, require_order

WAIT_SLICE_NS = 50_000_000
"""A wait returns to Python this often, so that Ctrl-C is handled."""

MAX_INLINE_CYCLES = 200_000
"""On an idle stream, the caller executes a run below this estimate, since waking the stream's thread costs as much."""


@attrs.define(eq=False)
class _QueuedRun:
    """What the error of a queued run needs. The C core identifies the run by `token`."""

    token: int
    tasks: TaskTable
    recovery_ticks: dict[VectorClock, int] = attrs.Factory(dict)
    """For each stream that has raised this run's error, the number of events that it had recorded by then."""


_tokens = itertools.count(1)
_queued_runs: weakref.WeakValueDictionary[int, _QueuedRun] = weakref.WeakValueDictionary()
_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


def _renew_locks() -> None:
    """Replace the streams' locks in a forked child, where the threads that held them do not exist."""
    for stream in _streams:
        stream._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)


class Event:
    """A point in a stream, which completes when all work queued before it has finished or failed."""

    _handle: Handle = None
    """The C event, or None if the stream was idle, so that the event was complete from the start."""
    _pid = 0
    _failed_run: _QueuedRun | None = None

    def __init__(self, stream: Stream) -> None:
        self._stream, self._vector_clock = stream._weak_self, stream._vector_clock
        self._snapshot = self._vector_clock.record_event()
        self._tick = self._vector_clock.event_count

    def _poll(self, timeout_ns: int = 0) -> bool:
        """Wait up to `timeout_ns`, and return whether the event has completed. If so, `_failed_run` is valid."""
        if self._handle is None:
            return True
        if not lib.krt_event_wait(self._handle, 1, timeout_ns, failure := ffi.new("krt_failure *")):
            return False
        if failure.token:
            self._failure, self._failed_run = failure, _queued_runs[failure.token]
        return True

    @property
    def done(self) -> bool:
        """Whether the event has completed. A true result orders later work after the event, as waiting does."""
        if not self._poll():
            return False
        record_host_sync(self._snapshot)
        return True

    @property
    def has_succeeded(self) -> bool:
        """Whether the event has completed without an error. Unlike `done`, this orders nothing."""
        return self._poll() and self._failed_run is None

    @property
    def has_pending_error(self) -> bool:
        """Whether the event may carry an error that its stream has not raised yet. This orders nothing."""
        if not self._poll():
            return True
        return self._failed_run is not None and self._failed_run.recovery_ticks.get(self._vector_clock, 0) < self._tick

    def synchronize(self) -> None:
        """Wait for the event, and raise the error of earlier work. A stream skips work until its error is raised."""
        self.wait_for_completion()
        if (failed_run := self._failed_run) is not None:
            if stream := self._stream():
                stream._recover(failed_run)
            raise failed_run.tasks.tasks[self._failure.task].create_error(self._failure.status)

    def wait_for_completion(self) -> None:
        """Wait for the event, and ignore its error."""
        if self._handle is not None:
            while not self._poll(WAIT_SLICE_NS):
                if os.getpid() != self._pid:
                    raise DeviceError(
                        f"this work was queued in the parent process {self._pid}, and a forked child cannot wait for it"
                    )
            if stream := self._stream():
                stream._release_completed()
        record_host_sync(self._snapshot)


class Stream:
    """An ordered queue of runs, which a dedicated thread executes."""

    def __init__(self) -> None:
        self._handle = attach_destructor(lib.krt_stream_create(), lambda _: None, "a stream")
        self._lock, self._weak_self = threading.RLock(), weakref.ref(self)
        self._in_flight: collections.deque[tuple[Event, object]] = collections.deque()
        """The objects that the C queue points to, each with the event after which it can be released."""
        self._failed_run: _QueuedRun | None = None
        """The failure that the stream held at the latest event that left `_in_flight`."""
        self._vector_clock = VectorClock()
        _streams.add(self)
        weakref.finalize(self, _destroy_stream, self._handle, self._in_flight)

    @property
    def name(self) -> str:
        """The stream's name in error messages."""
        return self._vector_clock.name

    def require_after(self, use: str, event: Event, other_use: str) -> None:
        """Raise RaceError unless a wait or sync orders later work after `event`, whether or not it has completed.

        `use` and `other_use` describe the two conflicting accesses in the message.
        """
        require_order(self._vector_clock, use, event._vector_clock, event._tick, other_use)

    def record(self) -> Event:
        """Return an event that completes when all work queued so far has finished."""
        with self._lock:
            return Event(self) if self._is_idle() else self._signal(None)

    def wait(self, event: Event) -> None:
        """Delay later work on this stream until `event` completes. If `event` carries an error, that work fails too."""
        has_succeeded = event.has_succeeded
        if not has_succeeded and event._pid != os.getpid():
            return event.synchronize()
        with self._lock:
            if event._vector_clock is not self._vector_clock:
                self._vector_clock.merge_snapshot(event._snapshot)
            if not has_succeeded:
                _check_errno(lib.krt_stream_wait(self._handle, event._handle, 1))
                self._signal(event)
        return None

    def wait_for_end(self, event: Event) -> None:
        """Order later work after `event` without inheriting its error. This blocks the caller if necessary."""
        if not self._vector_clock.is_ordered_after(event._vector_clock, event._tick):
            event.wait_for_completion()

    def has_recorded(self, event: Event) -> bool:
        """Return whether `event` is a point in this stream."""
        return event._vector_clock is self._vector_clock

    def synchronize(self) -> None:
        """Wait for all queued work, and raise its first error."""
        self.record().synchronize()

    def drain(self) -> None:
        """Wait for all queued work, and ignore its errors."""
        with contextlib.suppress(Error):
            self.synchronize()

    def submit(self, frame: Frame, arrays: object) -> Event:
        """Queue the task list of `frame` with its current sizes and addresses, and return an event that follows it.

        `arrays` stays alive until then. The frame may be bound and submitted again at once, but only to this stream.
        """
        with self._lock:
            is_short = not frame.tasks.has_collectives and lib.krt_run_is_shorter(frame.run, MAX_INLINE_CYCLES)
            # A run that fails changes none of its inputs, so it is queued to fail again and leave its error there.
            if is_short and self._is_idle() and frame.resume(lib.krt_run_start(frame.run)) == 0:
                return Event(self)
            queued = _QueuedRun(next(_tokens), frame.tasks)
            _queued_runs[queued.token] = queued
            _check_errno(lib.krt_stream_run(self._handle, frame.run, queued.token))
            return self._signal((queued, frame, frame.arena, arrays))

    def run_on_caller(self, run: Callable[[], None]) -> Event:
        """Wait for all queued work, call `run` on this thread, and return an event that follows it."""
        with self._lock:
            self.synchronize()
            run()
            return self.record()

    def _is_idle(self) -> bool:
        """Return whether the stream has no unfinished work and no error. The caller holds the lock."""
        if self._in_flight:
            self._release_completed()
        return not self._in_flight and self._failed_run is None

    def _signal(self, retained: object) -> Event:
        event = Event(self)
        event._handle = attach_destructor(lib.krt_event_create(), lib.krt_event_destroy, "an event")
        event._pid = os.getpid()
        _check_errno(lib.krt_stream_signal(self._handle, event._handle, 1))
        self._in_flight.append((event, retained))
        self._release_completed()
        return event

    def _release_completed(self) -> None:
        with self._lock:
            while self._in_flight:
                event = self._in_flight[0][0]
                is_inherited = event._pid != os.getpid()  # A forked child starts with an empty queue.
                if not event._poll() and not is_inherited:
                    break
                self._failed_run = None if is_inherited else event._failed_run
                self._in_flight.popleft()

    def _recover(self, failed_run: _QueuedRun) -> None:
        with self._lock:
            failed_run.recovery_ticks[self._vector_clock] = self._vector_clock.event_count
            _check_errno(lib.krt_stream_recover(self._handle, failed_run.token))
            self._signal(failed_run)


def _check_errno(error: int) -> None:
    if error:
        raise DeviceError(f"cannot queue work on the stream: {os.strerror(error)}")


def _destroy_stream(handle: Handle, in_flight: collections.deque[tuple[Event, object]]) -> None:
    lib.krt_stream_destroy(handle)
    for event, _ in in_flight:
        event._poll()  # An event that outlives the stream must reference its failed run before that is released.
    in_flight.clear()
