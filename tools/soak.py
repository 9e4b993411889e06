"""Serves three models from several threads, with changing shapes and some bad feeds, and checks every output.

    python tools/soak.py [--minutes 10] [--threads 4]

It fails on a wrong output, on a bad feed that is accepted, or if memory grows after the first minute.
"""

import argparse
import gc
import sys
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
import psutil
from numpy.lib.stride_tricks import sliding_window_view

import kernelrt
from kernelrt.graph import KernelGraph

INVALID_FRACTION = 0.01
RELOAD_FRACTION = 0.002
"""The fraction of requests that load and close their own session."""
WARMUP_SECONDS = 60
MAX_GROWTH_MB = 8
"""This allows for the allocator's drift. A leak of 100 bytes per run would exceed it by far."""
VOCABULARY_SIZE, WIDTH = 500, 64


def sample_normal(rng, *shape):
    return rng.standard_normal(shape, "f4")


def build_encoder(rng):
    """Return a graph, and a function that samples feeds with NumPy's expected output, as do the next two builders."""
    graph = KernelGraph()
    table = sample_normal(rng, VOCABULARY_SIZE, WIDTH) / 4
    w = sample_normal(rng, WIDTH, WIDTH) / 8
    tokens = graph.op("Gather", table, graph.input("ids", "i8", ("batch", "length")))
    tokens += graph.input("x", "f4", ("batch", "length", WIDTH))
    graph.output("y", graph.op("Tanh", graph.op("Softmax", tokens @ tokens.transpose(0, 2, 1)) @ tokens @ w))

    def sample_case(rng):
        ids = rng.integers(VOCABULARY_SIZE, size=(rng.integers(1, 5), rng.integers(1, 130)))
        x = sample_normal(rng, rng.choice([1, len(ids)]), ids.shape[1], WIDTH) / 4  # A batch of 1 uses another variant.
        tokens = table[ids] + x
        scores = np.exp(tokens @ tokens.transpose(0, 2, 1))
        return {"ids": ids, "x": x}, np.tanh(scores / scores.sum(2, keepdims=True) @ tokens @ w)

    return graph, sample_case


def build_convolution(rng):
    graph, w = KernelGraph(), sample_normal(rng, 32, 16, 3, 3) / 12
    graph.output("y", graph.op("Relu", graph.op("Conv", graph.input("x", "f4", ("n", 16, "h", "w")), w)))

    def sample_case(rng):
        x = sample_normal(rng, rng.integers(1, 3), 16, *rng.integers(3, 40, 2))
        products = np.tensordot(sliding_window_view(x, (3, 3), (2, 3)), w, ([1, 4, 5], [1, 2, 3]))
        return {"x": x}, np.maximum(products.transpose(0, 3, 1, 2), 0)

    return graph, sample_case


def build_selection(rng):
    """Build a model whose output size depends on the data, so that it has two segments."""
    graph, w = KernelGraph(), sample_normal(rng, WIDTH, WIDTH) / 8
    x = graph.input("x", "f4", ("n", WIDTH))
    graph.output("y", graph.op("Compress", x, graph.input("scores", "f4", ("n",)) > 0, axis=0) @ w)

    def sample_case(rng):
        x = sample_normal(rng, rng.integers(400), WIDTH)
        return {"x": x, "scores": x[:, 0]}, x[x[:, 0] > 0] @ w

    return graph, sample_case


def corrupt_feeds(rng, feeds):
    x = feeds["x"]
    changes = [
        {"x": x.astype("f8")},
        {"x": x[None]},
        {"x": None},
        {"x": np.repeat(x, 2, 1 - 2 * (x.ndim < 4))},
        {"z": x},
    ]
    if "ids" in feeds:
        changes += [
            {"ids": feeds["ids"] + VOCABULARY_SIZE},
            {"ids": np.tile(feeds["ids"], 2), "x": np.tile(x, (1, 3, 1))},
        ]
    return feeds | changes[rng.integers(len(changes))]


def run_request(rng, graph, sample_case, session):
    """Run one random request on `session`, and return its outcome: "correct", "rejected" or "wrong"."""
    (feeds, expected), sample = sample_case(rng), rng.random()
    if sample < INVALID_FRACTION:
        try:
            session.run(corrupt_feeds(rng, feeds))
        except kernelrt.InputError:
            return "rejected"
        return "wrong"
    if sample < INVALID_FRACTION + RELOAD_FRACTION:
        with kernelrt.load(graph) as temporary_session:
            y = temporary_session.run(feeds)["y"]
    else:
        y = (session.submit(feeds).result() if sample > 0.9 else session.run(feeds))["y"]
    return "correct" if y.shape == expected.shape and np.allclose(y, expected, 1e-3, 1e-4) else "wrong"


def serve_requests(seed, models, outcomes, stop_event):
    rng = np.random.default_rng(seed)
    while not stop_event.is_set():
        outcomes[run_request(rng, *models[rng.integers(len(models))])] += 1


def get_resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=4)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    models = [
        (graph, sample_case, kernelrt.load(graph))
        for graph, sample_case in (f(rng) for f in (build_encoder, build_convolution, build_selection))
    ]
    counters = [Counter(correct=0, rejected=0, wrong=0) for _ in range(options.threads)]
    stop_event = threading.Event()
    memory_samples = []
    with ThreadPoolExecutor(options.threads) as pool:
        servers = [
            pool.submit(serve_requests, seed, models, counter, stop_event) for seed, counter in enumerate(counters)
        ]
        start = time.monotonic()
        try:
            while (seconds := time.monotonic() - start) < 60 * options.minutes:
                for failed in wait(servers, 10, FIRST_EXCEPTION).done:
                    failed.result()
                total, megabytes = sum(counters, Counter()), get_resident_megabytes()
                memory_samples += [megabytes] if seconds >= WARMUP_SECONDS else []
                print(f"{time.monotonic() - start:4.0f} s  {megabytes:6.1f} MB  {dict(total)}", flush=True)
        finally:
            stop_event.set()
    half, wrong_count = len(memory_samples) // 2, sum(counters, Counter())["wrong"]
    growth = np.median(memory_samples[-min(half, 6) :]) - np.median(memory_samples[: min(half, 6)]) if half else 0
    print(
        f"{wrong_count} wrong; memory "
        + (f"grew {growth:.1f} MB after the first minute" if half else "was not checked")
    )
    return bool(wrong_count or growth > MAX_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
