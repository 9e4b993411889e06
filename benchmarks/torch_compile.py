"""Times Hugging Face models in eager PyTorch, under Inductor, and under kernelrt with and without `freeze`.

Each engine runs in a process of its own.

python benchmarks/torch_compile.py [--threads N] [--rounds N] [CASE...]
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np
from engines import measure_latency

ENGINES = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "kernelrt": {"backend": "kernelrt", "options": {"fallback": False}},
    "frozen": {"backend": "kernelrt", "options": {"fallback": False, "freeze": True}},
}
"""The arguments of torch.compile for each engine."""
MODELS = {"bert": "google-bert/bert-base-uncased", "resnet": "microsoft/resnet-50"}
CASES = {
    "bert-1x128": ("bert", (1, 128)),
    "bert-8x128": ("bert", (8, 128)),
    "resnet-1x224": ("resnet", (1, 3, 224, 224)),
    "resnet-8x224": ("resnet", (8, 3, 224, 224)),
}


def load_case(case: str) -> tuple[Callable, dict]:
    """Return the pretrained BERT-base or ResNet-50 of `case`, and its inputs."""
    import torch
    import transformers
    from torch_export import sample_sentences

    kind, shape = CASES[case]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(MODELS[kind])
    if kind == "resnet":
        return model.eval(), {"pixel_values": torch.randn(shape)}
    return model.eval(), {
        name: torch.from_numpy(x) for name, x in sample_sentences(np.random.default_rng(0), *shape).items()
    }


def serve_measurements(engine: str, case: str, threads: int, pipe: Connection) -> None:
    import torch

    torch.set_num_threads(threads)
    model, feeds = load_case(case)
    if arguments := ENGINES[engine]:
        model = torch.compile(model, **arguments)
    with torch.no_grad():
        start = time.perf_counter()
        result = model(**feeds).last_hidden_state.numpy()
        pipe.send((time.perf_counter() - start, result))
        while pipe.recv():
            pipe.send(measure_latency(lambda feeds: model(**feeds), feeds))


def benchmark_case(case: str, threads: int, round_count: int) -> str:
    """Return the table row of `case`. The engines run alternately, so that drift in the host's speed affects all."""
    context, pipes, first_runs = multiprocessing.get_context("spawn"), {}, {}
    for engine in ENGINES:
        pipes[engine], child_pipe = context.Pipe()
        context.Process(target=serve_measurements, args=(engine, case, threads, child_pipe), daemon=True).start()
        child_pipe.close()
        first_runs[engine] = pipes[engine].recv()
    round_seconds = {engine: [] for engine in ENGINES}
    for _ in range(round_count):
        for engine, pipe in pipes.items():
            pipe.send(True)
            round_seconds[engine].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    milliseconds = {engine: 1e3 * statistics.median(round_seconds[engine]) for engine in ENGINES}
    baseline = min(milliseconds["eager"], milliseconds["inductor"])
    error = max(np.abs(first_runs[engine][1] - first_runs["eager"][1]).max() for engine in ("kernelrt", "frozen"))
    cells = [
        case,
        *(f"{duration:.1f}" for duration in milliseconds.values()),
        *(f"{baseline / milliseconds[engine]:.2f}×" for engine in ("kernelrt", "frozen")),
        f"{error:.0e}",
        " / ".join(f"{first_runs[engine][0]:.0f}" for engine in ("inductor", "kernelrt", "frozen")),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=os.process_cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    times = "Eager, ms | Inductor, ms | kernelrt, ms | Frozen, ms"
    print(f"| Case | {times} | Speed-up | Frozen speed-up | Error | First call, s: Inductor / kernelrt / frozen |")
    print("|---" * 9 + "|")
    for case in arguments.cases or CASES:
        print(benchmark_case(case, arguments.threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
