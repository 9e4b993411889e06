"""Measures what profiling adds to a run, and how much of a run its tasks account for.

python benchmarks/profiling_cost.py MODEL.onnx INPUTS.npz
"""

import argparse
import statistics
import sys
import time

import numpy as np

import kernelrt
from kernelrt.debug.performance.timestamps import record_run

MAX_OVERHEAD = 0.03
WARMUP_ROUNDS = 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    session, feeds = kernelrt.load(arguments.model, threads=arguments.threads), dict(np.load(arguments.inputs))

    def time_run(run) -> float:
        start = time.perf_counter()
        run(session, feeds)
        return time.perf_counter() - start

    # Runs are timed in pairs, so that drift in the host's speed affects both equally.
    pairs = [(time_run(kernelrt.Session.run), time_run(record_run)) for _ in range(WARMUP_ROUNDS + arguments.rounds)]
    unprofiled, profiled = np.array(pairs[WARMUP_ROUNDS:]).T
    overhead = np.median(profiled / unprofiled) - 1
    print(f"plain {np.median(unprofiled) * 1e3:.3f} ms, profiled {np.median(profiled) * 1e3:.3f} ms: {overhead:+.2%}")

    profile = kernelrt.debug.profile(session, feeds, warmup=WARMUP_ROUNDS, repeats=arguments.rounds)
    total_seconds = statistics.median(profile.repeat_seconds)
    inside, outside = profile.host_seconds / total_seconds, profile.outside_seconds / total_seconds
    print(f"of a profiled run, {inside:.1%} is in tasks and {outside:.1%} outside: {inside + outside:.1%} together")
    return int(overhead >= MAX_OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
