"""Queues a program's run on a stream, after the runs on other streams that use the same device tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from kernelrt.errors import DeviceError, InputError
from kernelrt.memory import DeviceAddress
from kernelrt.runtime.execution.execution_frame import MIN_POOLED_BYTES, Frame
from kernelrt.runtime.feed_validation import check_mapping, copy_content, validate_feeds
from kernelrt.runtime.streams.stream import Event, Stream

if TYPE_CHECKING:
    from kernelrt.runtime.compilation.program import Program
    from kernelrt.runtime.streams.run_history import RunHistory

type Addresses = Mapping[str, DeviceAddress]


def is_numeric(content: Any) -> bool:
    return isinstance(content, np.ndarray) and content.dtype.kind not in "OSTU"


@attrs.frozen(eq=False)
class InPlaceUpdate:
    """The pending write of a tensor that a run updates in place.

    A run that fails or is skipped leaves the tensor unchanged, so it is readable again once that error has been raised.
    """

    event: Event
    origin: Event | None
    """The event of the run that first wrote the tensor, unless that run is known to have succeeded."""

    def synchronize(self) -> None:
        if self.origin:
            self.origin.synchronize()
        self.event.wait_for_completion()
        if self.event.has_pending_error:
            self.event.synchronize()


@attrs.define(eq=False)
class Submission:
    """One run's use of `stream`. It is the Queue that receives the run's last segment."""

    stream: Stream
    feeds: Addresses
    out: Addresses
    done_event: Event | None = None

    def wait_for_feeds(self) -> None:
        for address in self.feeds.values():
            if address.ready_event is not None:
                address.ready_event.synchronize()

    def submit(self, frame: Frame, arrays: object) -> None:
        self._queue_waits()
        self.done_event = self.stream.submit(frame, arrays)

    def run_on_caller(self, run: Callable[[], None]) -> None:
        self._queue_waits()
        self.done_event = self.stream.run_on_caller(run)

    def _queue_waits(self) -> None:
        stream = self.stream
        for address in self.feeds.values():
            match address.ready_event:
                case Event() as event:
                    stream.wait(event)  # Even a wait that adds no ordering propagates the writer's error.
                case InPlaceUpdate(event, origin):
                    if origin:
                        stream.wait(origin)
                    if not stream.has_recorded(event) and (event.has_succeeded or event.has_pending_error):
                        stream.wait(event)
        if self.out:
            for _, event, _ in _find_conflicts({}, self.out):
                stream.wait_for_end(event)

    def record_accesses(self) -> None:
        """Note in each address that the submitted run reads or writes it."""
        done_event, feeds = self.done_event, self.feeds.values()
        assert done_event is not None
        for address in feeds:
            address.read_events[self.stream] = done_event
        for address in self.out.values():
            if address in feeds:
                origin = previous.origin if isinstance(previous := address.ready_event, InPlaceUpdate) else previous
                uncertain_origin = origin if isinstance(origin, Event) and not origin.has_succeeded else None
                address.ready_event = InPlaceUpdate(done_event, uncertain_origin)
            else:
                address.ready_event = done_event
            address.read_events.clear()


def queue_run(
    program: Program, feeds: Mapping[str, Any], stream: Stream, out: Addresses, history: RunHistory
) -> dict[str, Any]:
    """Queue a run as `KernelRuntime.run_task` specifies."""
    if type(feeds) is not dict or type(out) is not dict:
        check_mapping("feeds", feeds)
        check_mapping("out", out)
    context, address_feeds, arrays, needs_conversion = program.device_context, {}, {}, False
    for name, feed in feeds.items():
        if isinstance(feed, DeviceAddress):
            address_feeds[name], feed = feed, feed.storage
        elif type(feed) is not np.ndarray:
            needs_conversion = True
        arrays[name] = feed
    if address_feeds or out:
        _check_addresses(program, address_feeds, out)
        for conflict in _find_conflicts(address_feeds, out) if context.checks_races else ():
            stream.require_after(*conflict)
    if needs_conversion:
        arrays = validate_feeds(program.graph, arrays)
    memory, snapshots = context.memory, {}
    for name, array in arrays.items():
        if name in address_feeds:
            continue
        if not is_numeric(array):
            arrays[name] = snapshots[name] = copy_content(array)
        elif memory.on_host:
            arrays[name] = snapshots[name] = (
                array.copy() if array.nbytes < MIN_POOLED_BYTES else memory.copy_array(array)
            )
        else:
            arrays[name], snapshots[name] = memory.copy_array(array), array.copy()
    submission, destinations = Submission(stream, address_feeds, out), {name: x.storage for name, x in out.items()}
    results = history.run(stream, submission, arrays, destinations or None, snapshots, address_feeds)
    if address_feeds or out:
        submission.record_accesses()
    for name, result in results.items():
        if is_numeric(result):
            results[name] = out.get(name) or DeviceAddress(memory, result, submission.done_event)
    return results


def _check_addresses(program: Program, address_feeds: Addresses, out: Addresses) -> None:
    for name, address in out.items():
        if name not in program.output_names:
            raise InputError(f"out has {name!r}, which this run does not return")
        if not isinstance(address, DeviceAddress) or address.stored_layout is not None:
            raise InputError(f"out has {name!r}, which must be a row-major DeviceAddress")
        if [*out.values()].count(address) > 1 or [*address_feeds.values()].count(address) > 1:
            raise InputError(f"out has {name!r}, whose address is also another output, or two inputs, of this run")
    memory = program.device_context.memory
    for role, addresses in ("input", address_feeds), ("output", out):
        for name, address in addresses.items():
            if address.memory is not memory and not address.memory.released:
                raise DeviceError(f"{role} {name!r} is on {address.memory.device}, not on {memory.device}")


def _get_write_event(address: DeviceAddress) -> Event | None:
    write = address.ready_event
    return write.event if isinstance(write, InPlaceUpdate) else write if isinstance(write, Event) else None


def _find_conflicts(address_feeds: Addresses, out: Addresses) -> Iterator[tuple[str, Event, str]]:
    """Yield each dependency on an earlier run: this run's access, the earlier run's event, and its access."""
    for name, address in address_feeds.items():
        if event := _get_write_event(address):
            yield f"reads input {name!r}", event, "writes"
    for name, address in out.items():
        for event in list(address.read_events.values()):
            yield f"writes output {name!r}", event, "reads"
        if event := _get_write_event(address):
            yield f"writes output {name!r}", event, "writes"
