"""Writes the report: one HTML page that embeds its data, and the style and scripts from `report_assets/`."""

import base64
import hashlib
import json
import os
import string
from collections.abc import Iterator
from importlib import resources
from typing import Any

import attrs
import numpy as np

from kernelrt.atomic_write import open_atomic_writer
from kernelrt.debug.inputs.model_files import check_not_overwritten
from kernelrt.debug.performance import profiler
from kernelrt.debug.performance.profiler import Cost, Profile
from kernelrt.debug.performance.roofline import measure_host_peak_rates
from kernelrt.debug.performance.timeline import ProfileTimeline, build_estimated_timeline, build_measured_timeline
from kernelrt.runtime.estimate import PeakRates
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.session import Session

SCRIPTS = "common.js", "chart.js", "time.js", "roofline.js", "tiles.js", "tables.js", "main.js"
"""The script files, in concatenation order."""

MAX_SPANS = 100_000
"""The limit on timeline spans, without which a long loop makes the page too large. The tables cover the full run."""


def report(
    session: Session,
    feeds: Feeds,
    path: str | os.PathLike[str],
    *,
    title: str = "model",
    profile: Profile | None = None,
    peak_rates: PeakRates | None = None,
) -> None:
    """Write a self-contained HTML page to `path`, headed `title`, that describes a run of `session` on `feeds`.

    By default, `profile` is recorded after a warm-up run, and the host's `peak_rates` are measured. Raises InputError
    if `path` is one of the model's files.
    """
    check_not_overwritten(session.graph.files, path)
    profile = profile or profiler.profile(session, feeds, warmup=1, repeats=5)
    threads = session.programs[0].device_context.thread_pool.thread_count
    data = {
        "title": title,
        "threads": threads,
        "inputs": [f"{name}: {_format_type(feed)}" for name, feed in feeds.items()],
        "nodeCount": sum(len(graph.nodes) for graph in session.graph.walk()),
        "operators": [row.operator for row in profile.operators],
        "tasks": [attrs.asdict(task, filter=lambda _, value: not isinstance(value, Cost)) for task in profile.tasks],
        "clocks": [*_serialise_clocks(profile, peak_rates or measure_host_peak_rates(threads))],
        "placement": [*_serialise_placement(session)],
        "tiles": [*_serialise_tiles(profile)],
        **_serialise_totals(profile),
    }
    with open_atomic_writer(path) as file:
        file.write(_render_page(data).encode())


def _render_page(data: dict[str, Any]) -> str:
    def read_asset(name: str) -> str:
        return resources.files(__package__).joinpath("report_assets", name).read_text(encoding="utf-8")

    def compute_digest(text: str) -> str:
        return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

    style, script = read_asset("report.css"), "\n".join(map(read_asset, SCRIPTS))
    # Escaping "<" prevents a name in the data from closing the script element.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    parts = {
        "style": style,
        "script": script,
        "style_digest": compute_digest(style),
        "script_digest": compute_digest(script),
    }
    return string.Template(read_asset("report.html")).substitute(parts, data=text)


def _format_type(feed: Any) -> str:
    return f"{feed.dtype}{list(feed.shape)}" if hasattr(feed, "dtype") else type(feed).__name__


def _serialise_totals(profile: Profile) -> dict[str, Any]:
    maps = [segment.memory for segment in {run.segment for run in profile.segment_runs}]
    weights = {address: nbytes for memory in maps for address, nbytes in memory.weights.items()}
    return {
        "outsideSeconds": profile.outside_seconds,
        "repeats": len(profile.repeat_seconds),
        "warnings": profile.list_warnings(),
        "weightBytes": sum(weights.values()),
        "arenaBytes": max((memory.arena_bytes for memory in maps), default=0),
    }


def _serialise_clocks(profile: Profile, host_rates: PeakRates) -> Iterator[dict[str, Any]]:
    """Yield the page data for the estimated run, if there is an estimate, and then for the measured run."""
    truncated = _truncate_profile(profile)
    if (timeline := build_estimated_timeline(truncated)) and profile.estimated:
        estimates = {run.segment.device: run.segment.estimate for run in profile.segment_runs}
        device_rates = {device: each.peak_rates for device, each in estimates.items() if each and each.peak_rates}
        costs = [task.estimated for task in profile.tasks]
        yield {
            "isEstimate": True,
            "isTruncated": truncated is not profile,
            **_serialise_clock(profile.estimated, costs, timeline, device_rates),
        }
    total = attrs.evolve(profile.measured, seconds=profile.run_seconds)
    costs = [task.measured for task in profile.tasks]
    measured = _serialise_clock(total, costs, build_measured_timeline(truncated), {"host": host_rates})
    yield {"isEstimate": False, "isTruncated": truncated is not profile, **measured}


def _truncate_profile(profile: Profile) -> Profile:
    """Return `profile` with only its first segment runs, up to about MAX_SPANS spans."""
    spans = np.cumsum([len(run.tasks) + np.count_nonzero(run.workers[..., 1]) + 1 for run in profile.segment_runs])
    segment_runs = profile.segment_runs[: np.searchsorted(spans, MAX_SPANS) + 1]
    if len(segment_runs) == len(profile.segment_runs):
        return profile
    return attrs.evolve(
        profile, segment_runs=segment_runs, end=int(max(run.tasks.max(initial=0) for run in segment_runs))
    )


def _serialise_clock(
    total: Cost, costs: list[Cost | None], timeline: ProfileTimeline, peak_rates: dict[str, PeakRates]
) -> dict[str, Any]:
    return {
        "total": attrs.asdict(total),
        "costs": [cost and attrs.asdict(cost) for cost in costs],
        "end": timeline.end,
        "lanes": [{"device": device, "name": name, "spans": spans} for (device, name), spans in timeline.lanes.items()],
        "tensors": [*_serialise_tensors(timeline)],
        "peakRates": [{"device": device, **attrs.asdict(each)} for device, each in peak_rates.items()],
    }


def _serialise_tensors(timeline: ProfileTimeline) -> Iterator[tuple[int, ...]]:
    """Yield (start, end, writer task, offset, byte count) for each tensor in the arena."""
    for run, timestamps in timeline.runs:
        starts, ends = timestamps.T.tolist()
        for writer, users, offset, nbytes in run.segment.memory.allocations:
            start, end = min(starts[task] for task in users), max(ends[task] for task in users)
            if end > start:
                yield start, end, run.segment.tasks[writer], offset, nbytes


def _serialise_placement(session: Session) -> Iterator[dict[str, Any]]:
    """Yield the nodes of each partition, grouped by the reason that an earlier device declined them."""
    for partition in session.placement:
        reasons: dict[str, list[str]] = {}
        for node in partition.nodes:
            reasons.setdefault(partition.declined.get(node, ""), []).append(node)
        yield {"device": partition.device, "groups": [*reasons.items()]}


def _serialise_tiles(profile: Profile) -> Iterator[dict[str, Any]]:
    """Yield the per-tile memory of each tiled device, for the segment with the highest peak on any tile."""
    peak_by_device: dict[str, tuple[int, dict[str, Any]]] = {}
    for segment in dict.fromkeys(run.segment for run in profile.segment_runs):
        if segment.estimate and (kinds := segment.estimate.tile_bytes):
            peak = int(np.sum([*kinds.values()], axis=0).max())
            if peak >= peak_by_device.get(segment.device, (0,))[0]:
                bytes_by_kind = [(kind, np.asarray(each, np.int64).tolist()) for kind, each in kinds.items()]
                peak_by_device[segment.device] = (
                    peak,
                    {"kinds": bytes_by_kind, "capacity": segment.estimate.tile_capacity},
                )
    return ({"device": device, **tiles} for device, (_, tiles) in peak_by_device.items())
