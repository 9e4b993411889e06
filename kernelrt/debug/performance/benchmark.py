"""Times complete runs of a model, in kernelrt and in other engines."""

import array
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.debug.inputs.input_generator import format_types, make_inputs
from kernelrt.debug.numerics.error_metrics import compute_difference
from kernelrt.debug.performance.baseline_engines import BASELINE_ENGINES
from kernelrt.debug.performance.profiler import profile
from kernelrt.diagnostics import stats
from kernelrt.errors import InputError
from kernelrt.runtime.device_api.device_selection import Devices, resolve_devices
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.session import load

MIN_RUNS = 5
"""The minimum run count of a time-limited benchmark, because a median of fewer runs is unreliable."""

WARM_UP_FRACTION = 0.1
"""The fraction of the time or run count that is spent beforehand to fill caches and raise the CPU frequency."""

PROGRESS_INTERVAL_SECONDS = 0.25


@attrs.frozen
class Timing:
    """The timings of one engine, in seconds."""

    engine: str
    first_answer: float
    """The time to load the model from its path and compute its first outputs."""
    runs: int
    min: float
    p50: float
    p90: float
    p99: float
    max: float
    mean: float
    difference: float | None = None
    """The largest relative L2 distance of an output from kernelrt's. It is infinite if their shapes differ."""


@attrs.frozen
class Benchmark:
    """The result of `bench`."""

    timings: tuple[Timing, ...]
    """The timings of each engine, starting with kernelrt."""
    failures: Mapping[str, str]
    """The error message of each engine that could not be timed."""
    inputs: Mapping[str, str]
    devices: tuple[str, ...]
    simulated: bool
    """Whether a device is simulated, in which case kernelrt's times are those of the simulation."""
    device_seconds: float | None
    """The cost model's estimate of a run on the real device."""
    threads: int
    kernels_generated: int
    """The number of kernels compiled for the first run, excluding those found in the cache."""


def bench(
    model: str | os.PathLike[str],
    feeds: Feeds | None = None,
    device: Devices = None,
    threads: int | None = None,
    options: Any = None,
    seed: int | None = None,
    *,
    seconds: float = 2.0,
    runs: int | None = None,
    vs: Sequence[str] = (),
    on_progress: Callable[[float, float], None] = lambda done, total: None,
) -> Benchmark:
    """Time `model` on `feeds`, or on generated inputs, in kernelrt and in each engine named in `vs`.

    Each engine is timed for about `seconds`, or for exactly `runs` runs, one after another with the same thread count.
    `device`, `threads`, `options` and `seed` are as for `kernelrt.load`. `on_progress` is called with (done, total).
    Raises InputError if an engine is unknown, or if `seconds` or `runs` is out of range.
    """
    if unknown := [name for name in vs if name not in BASELINE_ENGINES]:
        raise InputError(f"unknown engine {unknown[0]!r} in vs; expected {' or '.join(BASELINE_ENGINES)}")
    if not 0 <= seconds < float("inf") or (runs is not None and runs < 1):
        raise InputError(f"requires finite seconds >= 0 and runs >= 1, got seconds={seconds}, runs={runs}")
    feeds = dict(make_inputs(model, seed=seed or 0) if feeds is None else feeds)
    devices, engines = resolve_devices(device), ["kernelrt", *dict.fromkeys(vs)]

    def time_engine(engine: str, first_output_seconds: float, run: Callable[[], object]) -> Timing:
        def report_progress(fraction: float) -> None:
            on_progress(engines.index(engine) + fraction, len(engines))

        _time_runs(run, WARM_UP_FRACTION * seconds, runs and int(WARM_UP_FRACTION * runs), 1, lambda _: None)
        times = _time_runs(run, seconds, runs, MIN_RUNS, report_progress)
        fastest, p50, p90, p99, slowest = np.percentile(times, [0, 50, 90, 99, 100]).tolist()
        return Timing(engine, first_output_seconds, len(times), fastest, p50, p90, p99, slowest, float(times.mean()))

    before, start = stats(), time.perf_counter()
    with load(model, devices, threads, options=options, seed=seed) as session:
        kernelrt_outputs = list(session.run(feeds).values())
        first_output_seconds, after = time.perf_counter() - start, stats()
        timings, failures = [time_engine("kernelrt", first_output_seconds, functools.partial(session.run, feeds))], {}
        simulated = any(each.simulated for each in devices)
        threads = session.programs[0].device_context.thread_pool.thread_count
        estimate = profile(session, feeds).device_seconds if simulated else None
    for engine in engines[1:]:
        try:
            loader, start = BASELINE_ENGINES[engine](), time.perf_counter()
            run = functools.partial(loader(os.fspath(model), threads), feeds)
            engine_outputs, first_output_seconds = run(), time.perf_counter() - start
            max_error = _compute_max_error(engine_outputs, kernelrt_outputs)  # before later runs overwrite the outputs
            timings.append(attrs.evolve(time_engine(engine, first_output_seconds, run), difference=max_error))
            del run  # releases the engine's threads, which may spin
        except ImportError:
            failures[engine] = "not installed"
        except Exception as error:  # each engine has its own exception classes
            failures[engine] = " ".join(str(error).split())
    generated = (after.kernels_compiled - after.cache_hits) - (before.kernels_compiled - before.cache_hits)
    names = tuple(each.name for each in devices)
    return Benchmark(tuple(timings), failures, format_types(feeds), names, simulated, estimate, threads, generated)


def _time_runs(
    run: Callable[[], object], seconds: float, runs: int | None, min_runs: int, report_progress: Callable[[float], None]
) -> np.ndarray:
    times, clock = array.array("d"), time.perf_counter
    first_start = last_report = end = clock()
    while len(times) < runs if runs is not None else len(times) < min_runs or end - first_start < seconds:
        start = clock()
        run()
        end = clock()
        times.append(end - start)
        if end - last_report > PROGRESS_INTERVAL_SECONDS:
            report_progress(
                len(times) / runs
                if runs
                else min(len(times) / min_runs, (end - first_start) / max(seconds, end - first_start))
            )
            last_report = end
    return np.array(times)


def _compute_max_error(engine_outputs: Sequence[Any], kernelrt_outputs: Sequence[Any]) -> float | None:
    pairs = (
        pair
        for pair in zip(engine_outputs, kernelrt_outputs, strict=False)
        if all(isinstance(x, np.ndarray) for x in pair)
    )
    return max(
        (compute_difference(actual, expected).error for actual, expected in pairs if expected.dtype.kind in "biuf"),
        default=None,
    )
