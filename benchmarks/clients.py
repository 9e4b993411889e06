"""Times unmodified packages on kernelrt and on ONNX Runtime, and what kernelrt.onnxruntime adds to a run.

    python benchmarks/clients.py [--rounds N] [JOB ...]

A job's time is that of its whole process: starting Python, importing, loading and running. An untimed round comes
first, which fills kernelrt's cache and Python's byte code, and the engines then alternate.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import client_jobs
import numpy as np

import kernelrt.onnxruntime as ort
from kernelrt.graph import KernelGraph

ENGINES = {"kernelrt": ["-m", "kernelrt.onnxruntime"], "onnxruntime": []}

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

CALL_COUNT, REPEAT_COUNT = 20_000, 25


def get_job_arguments(job: str) -> list[str]:
    if job != "piper":
        return [job]
    from huggingface_hub import hf_hub_download

    repository, name = VOICE
    hf_hub_download(repository, f"{name}.json")
    return [job, hf_hub_download(repository, name)]


def time_job(engine: str, arguments: list[str]) -> tuple[float, str]:
    """Run the job in `arguments` on `engine` in a new process, and return the elapsed seconds and its output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *ENGINES[engine], str(Path(client_jobs.__file__)), *arguments]
    start = time.perf_counter()
    process = subprocess.run(command, env=environment | {"ORT_DISABLE_TELEMETRY": "1"}, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{arguments[0]} failed on {engine}:\n{process.stderr}")
    return time.perf_counter() - start, process.stdout


def benchmark_job(job: str, round_count: int) -> None:
    arguments = get_job_arguments(job)
    warmup = {engine: time_job(engine, arguments) for engine in ENGINES}
    if len({output for _, output in warmup.values()}) > 1:
        sys.exit(f"the engines' outputs for job {job} differ: {warmup}")
    round_seconds = [[time_job(engine, arguments)[0] for engine in ENGINES] for _ in range(round_count)]
    kernelrt_seconds, ort_seconds = map(statistics.median, zip(*round_seconds, strict=True))
    print(
        f"| {job} | {kernelrt_seconds:.2f} s | {ort_seconds:.2f} s | {ort_seconds / kernelrt_seconds:.2f}× |",
        flush=True,
    )


def measure_wrapper_overhead() -> dict[str, float]:
    """Return the microseconds that each form of `InferenceSession.run` call adds to `Session.run`."""
    graph = KernelGraph()
    graph.output("y", -graph.input("x", "float32", (4,)))
    session = ort.InferenceSession(graph.to_onnx().SerializeToString())
    namespace = {"session": session, "inner": session.kernelrt_session, "options": ort.RunOptions()}
    namespace |= {"feeds": {"x": np.ones(4, np.float32)}, "y": ["y"]}
    calls = ["inner.run(feeds)", "session.run(None, feeds)", "session.run(y, feeds)", "session.run(y, feeds, options)"]
    repeat_seconds = [
        [timeit.timeit(call, number=CALL_COUNT, globals=namespace) for call in calls] for _ in range(REPEAT_COUNT)
    ]
    baseline, *wrapped = np.min(repeat_seconds, axis=0) / CALL_COUNT * 1e6
    return {call: cost - baseline for call, cost in zip(calls[1:], wrapped, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(client_jobs.JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(client_jobs.JOBS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    print("| Job | kernelrt | ONNX Runtime | Speed-up |\n|---|--:|--:|--:|")
    for job in options.jobs or client_jobs.JOBS:
        benchmark_job(job, options.rounds)
    print("\n| Call | Added |\n|---|--:|")
    for call, cost in measure_wrapper_overhead().items():
        print(f"| `{call}` | {cost:.2f} µs |")


if __name__ == "__main__":
    main()
