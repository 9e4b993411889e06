"""Detects races between streams with vector clocks, which track the order that waits and syncs guarantee."""

import itertools

import attrs

from kernelrt.errors import RaceError

_stream_indices = itertools.count()

type ClockSnapshot = dict[VectorClock, int]
"""For each stream's clock, the number of its events that are known to have completed."""


@attrs.define(eq=False)
class VectorClock:
    """The vector clock of one stream, which must serialise calls of `record_event` and `merge_snapshot`."""

    name: str = attrs.Factory(lambda: f"stream {next(_stream_indices)}")
    event_count: int = 0
    synced_count: int = 0
    """The number of events that the host has waited for. Work queued later on any stream is ordered after them."""
    awaited: ClockSnapshot = attrs.Factory(dict)

    def record_event(self) -> ClockSnapshot:
        """Count a new event, and return the snapshot of everything that is ordered before it."""
        self.event_count += 1
        return self.awaited | {self: self.event_count}

    def merge_snapshot(self, snapshot: ClockSnapshot) -> None:
        merged = self.awaited | {other: max(tick, self.awaited.get(other, 0)) for other, tick in snapshot.items()}
        self.awaited = {
            other: tick for other, tick in merged.items() if other is not self and tick > other.synced_count
        }

    def is_ordered_after(self, other: VectorClock, tick: int) -> bool:
        return other is self or tick <= max(other.synced_count, self.awaited.get(other, 0))


def record_host_sync(snapshot: ClockSnapshot) -> None:
    for clock, tick in snapshot.items():
        clock.synced_count = max(clock.synced_count, tick)


def require_order(clock: VectorClock, use: str, other: VectorClock, tick: int, other_use: str) -> None:
    if not clock.is_ordered_after(other, tick):
        raise RaceError(
            f"a run on {clock.name} {use}, which a run on {other.name} {other_use}, and nothing orders the two; "
            f"call wait on {clock.name} with an event recorded on {other.name}, or synchronize {other.name} first"
        )
