"""Time one call of a tiny model through each way to run it, so that the time is all overhead.

python benchmarks/call_overhead.py
"""

import timeit
from collections.abc import Callable

import numpy as np

import kernelrt
from kernelrt.graph import KernelGraph

CALLS, ROUNDS = 2000, 15


def build_graph(build_output: Callable[..., object]) -> KernelGraph:
    graph = KernelGraph()
    graph.output("y", build_output(graph, graph.input("x", "float32", ("rows", 8))))
    return graph


def create_calls() -> dict[str, Callable[[], object]]:
    feeds, out = {"x": np.ones((2, 8), np.float32)}, {"y": np.empty((2, 8), np.float32)}
    graph = build_graph(lambda graph, x: x * 2 + 1)
    session, on_npu, runtime = kernelrt.load(graph), kernelrt.load(graph, "npu"), kernelrt.get_device("cpu")
    random = kernelrt.load(build_graph(lambda graph, x: x + graph.op("RandomUniformLike", x)), seed=0)
    segmented = kernelrt.load(build_graph(lambda graph, x: graph.op("NonZero", x)))
    runtime.load_task(program := runtime.gen_task(graph))
    return {
        "Session.run": lambda: session.run(feeds),
        "with out=": lambda: session.run(feeds, out=out),
        "with random numbers": lambda: random.run(feeds),
        "with two segments": lambda: segmented.run(feeds),
        "run_task and to_host": lambda: runtime.run_task(program, feeds)["y"].to_host(),
        "on the simulated NPU": lambda: on_npu.run(feeds),
        "submit and result": lambda: session.submit(feeds).result(),
    }


def main() -> None:
    calls = create_calls()
    rounds = [{name: timeit.timeit(call, number=CALLS) for name, call in calls.items()} for _ in range(ROUNDS)]
    for name in calls:
        print(f"{name:22} {min(times[name] for times in rounds) / CALLS * 1e6:6.2f} µs")


if __name__ == "__main__":
    main()
