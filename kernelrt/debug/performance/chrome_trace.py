"""Writes Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterable
from typing import Any, BinaryIO

type Event = dict[str, Any]


def create_slice_event(start_ns: int, duration_ns: int, **fields: Any) -> Event:
    """Return a complete event with these `fields`. The format counts time in microseconds."""
    return {"ph": "X", "ts": start_ns / 1e3, "dur": duration_ns / 1e3, **fields}


def write_events(file: BinaryIO, events: Iterable[Event]) -> None:
    """Write `events` as a JSON array, one to a line, without holding them all in memory."""
    file.write(b"[")
    for index, event in enumerate(events):
        file.write(f"{',' * bool(index)}\n{json.dumps(event)}".encode())
    file.write(b"\n]\n")
