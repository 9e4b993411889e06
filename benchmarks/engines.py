"""The engines that race.py times, each in a process of its own."""

import importlib.util
import multiprocessing
import re
import resource
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import attrs
import numpy as np
from model_directory import Feeds

Run = Callable[[Feeds], list[np.ndarray]]
Load = Callable[[str, int], Run]

# The module is run by path, since importing the package would add kernelrt's memory to a baseline engine's peak.
PACKAGE_DIRECTORY = Path(importlib.util.find_spec("kernelrt").origin).parent
BASELINE_ENGINES = runpy.run_path(str(PACKAGE_DIRECTORY / "debug/performance/baseline_engines.py"))["BASELINE_ENGINES"]

# This is long enough for a stable median, and short enough that the host's speed does not drift within a round.
ROUND_SECONDS = 0.2


def import_kernelrt() -> Load:
    import kernelrt

    def load(path: str, threads: int) -> Run:
        session = kernelrt.load(path, device="cpu", threads=threads)
        return lambda feeds: list(session.run(feeds).values())

    return load


def import_baseline(name: str) -> Load:
    return BASELINE_ENGINES[name]()


ENGINES = {"kernelrt": import_kernelrt} | {name: partial(import_baseline, name) for name in BASELINE_ENGINES}


class EngineError(Exception):
    """An engine could not run a case."""


@attrs.frozen
class FirstRun:
    seconds: float
    peak_megabytes: int
    outputs: list[np.ndarray]


class EngineProcess:
    """A process that has loaded one case into one engine, and sleeps between its measurements."""

    def __init__(self, engine: Callable[[], Load], case: Path, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=_serve_measurements, args=(engine, case, threads, child_pipe), daemon=True
        )
        self._process.start()
        child_pipe.close()
        self.first_run: FirstRun = self._receive()

    def measure_round(self) -> float:
        """Return the median seconds per call over one round."""
        self._pipe.send(True)
        return self._receive()

    def close(self) -> None:
        self._pipe.send(False)
        self._process.join()

    def _receive(self) -> FirstRun | float:
        try:
            reply = self._pipe.recv()
        except EOFError:
            raise EngineError(f"the engine's process (pid {self._process.pid}) exited without a reply") from None
        if isinstance(reply, EngineError):
            raise reply
        return reply


def _get_peak_megabytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20
    # On Linux, getrusage would include the peak of the parent.
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def measure_latency(run: Run, feeds: Feeds) -> float:
    run(feeds)  # This warm-up call wakes the threads and refills the caches.
    durations, deadline = [], time.perf_counter() + ROUND_SECONDS
    while len(durations) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(feeds)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def _serve_measurements(engine: Callable[[], Load], case: Path, threads: int, pipe: Connection) -> None:
    try:
        feeds, load = dict(np.load(case)), engine()
        start = time.perf_counter()
        run = load(str(case.with_name("model.onnx")), threads)
        outputs = run(feeds)
        pipe.send(FirstRun(time.perf_counter() - start, _get_peak_megabytes(), outputs))
        while pipe.recv():
            pipe.send(measure_latency(run, feeds))
    except Exception as error:
        pipe.send(EngineError(" ".join(f"{type(error).__name__}: {error}".split())[:160]))
