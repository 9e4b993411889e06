"""Forks, interrupts, closing and exit, while work is in flight."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kernelrt
from kernelrt.kernel.jit import compiler
from kernelrt.runtime import KernelRuntimeManager
from tests.model_builders import assert_same, ints, model, node, normal, run_kernelrt, to_symbolic_types
from tests.robustness.processes import TIMEOUT_SECONDS, run_in_fork
from tests.runtime.test_session import DenseModel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def check_scale_kernel(factor):
    """Compile and check a multiplication by `factor`. Each factor gives a new kernel."""
    x = {"x": np.ones(5, "f4")}
    assert_same(run_kernelrt(model([node("Mul", "x k", "y")], x, "y", {"k": np.float32(factor)}), x), [x["x"] * factor])


def test_child_forked_during_compilation_can_compile_and_run(rng):
    dense, done = DenseModel(rng, 128, 2, threads=2), threading.Event()
    feeds, runtime = dense.create_feeds(200), KernelRuntimeManager.instance().get("cpu")
    # Compute this first, since OpenBLAS hangs if another thread forks during a matrix product.
    expected = dense.compute_expected(**feeds)

    def compile_and_run(index):
        check_scale_kernel(index + 0.125)
        assert_same(list(dense.session.run(feeds).values()), [expected])
        runtime.sync_stream()

    def run_until_done():
        for index in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1000)):
            compile_and_run(index)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_until_done)
        exit_codes = [
            run_in_fork(lambda index: (compile_and_run(index), dense.session.close()), index) for index in range(5)
        ]
        done.set()
        future.result()
    assert exit_codes == [0] * 5


@pytest.fixture
def long_run():
    """A one-task session, and feeds that make it run for many minutes. Teardown checks that it still works."""
    nodes = [node("Add", "column row", "sums"), node("Sin", "sums", "sines"), node("ReduceMax", "sines one", "y")]
    short = {"column": np.ones((2, 1), "f4"), "row": np.zeros(2**20, "f4")}
    session = kernelrt.load(model(nodes, to_symbolic_types(short, column=[0]), "y", {"one": ints(1)}), threads=2)
    yield session, short | {"column": np.ones((2**21, 1), "f4")}
    assert_same([session.run(short)["y"]], [np.full((2, 1), np.sin(1), "f4")])


def test_timeout_interrupts_long_task(long_run):
    with pytest.raises(TimeoutError):
        long_run[0].run(long_run[1], timeout=0.5)


def test_sigint_interrupts_long_task(long_run):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        long_run[0].run(long_run[1])
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("delay", [0, 0.003, 0.02])
def test_close_during_runs_returns_correct_results_then_raises(rng, delay):
    dense = DenseModel(rng, 128, 4, threads=2)
    dense.check_run(feeds := dense.create_feeds(512))
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(lambda: [dense.check_run(feeds) for _ in itertools.count()]) for _ in range(2)]
        time.sleep(delay)
        dense.session.close()
        for future in running:
            with pytest.raises(kernelrt.DeviceError, match="closed"):
                future.result()


def test_future_callback_can_close_session(rng):
    dense, closed = DenseModel(rng, 256, 8), threading.Event()
    dense.session.submit(dense.create_feeds(999)).add_done_callback(lambda _: (dense.session.close(), closed.set()))
    assert closed.wait(TIMEOUT_SECONDS)
    with pytest.raises(kernelrt.DeviceError, match="closed"):
        dense.session.submit(dense.create_feeds())


def test_close_releases_threads_memory_and_code(rng, monkeypatch):
    gc.collect()
    monkeypatch.setattr(compiler, "_recently_loaded", type(compiler._recently_loaded)(maxlen=0))
    runtime, process = KernelRuntimeManager.instance().get("cpu"), psutil.Process()
    before, free_bytes = {thread.id for thread in process.threads()}, runtime.memory_info()[0]
    dense = DenseModel(rng, 173, threads=5)
    dense.session.submit(dense.create_feeds(999)).result()
    code = weakref.ref(dense.session.program.list_variants()[0].tasks.tasks[0].code)
    assert len({thread.id for thread in process.threads()} - before) == 5
    dense.session.close()
    gc.collect()
    assert code() is None and runtime.memory_info()[0] >= free_bytes
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while {thread.id for thread in process.threads()} - before:  # A joined thread stays listed briefly.
        assert time.monotonic() < deadline


def test_idle_workers_use_no_cpu_time(rng):
    dense = DenseModel(rng, 256, 2, threads=2)
    dense.session.run(dense.create_feeds(256))
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.02


def test_results_are_bit_identical_for_any_thread_count(rng):
    x, w = normal(rng, 67, 4099), normal(rng, 4099, 61) / 64
    nodes = [node("MatMul", "x w", "product"), node("Mul", "x x", "squares"), node("ReduceSum", "squares", "total")]
    first, *others = (
        run_kernelrt(model(nodes, {"x": x}, "product total", {"w": w}), {"x": x}, threads=n) for n in (1, 3, 16)
    )
    assert_same(first, [x @ w, (x * x).sum(keepdims=True)], atol=1e-4)
    for results in others:
        assert_same(results, first, rtol=0, atol=0)


def test_long_node_chain_does_not_exceed_recursion_limit():
    nodes = [node("Abs" if i % 2 else "Neg", f"v{i}", f"v{i + 1}") for i in range(3000)]
    feeds = {"v0": np.arange(-4, 4, dtype="f4")}
    assert_same(run_kernelrt(model(nodes, feeds, "v3000"), feeds), [abs(feeds["v0"])])


IN_FLIGHT = """
import threading, numpy, kernelrt
from kernelrt.runtime import KernelRuntimeManager
graph, feeds = kernelrt.graph.KernelGraph(), {"x": numpy.ones((400, 400), "f4")}
graph.output("y", graph.input("x", "f4", ("n", 400)) @ feeds["x"])
session, started = kernelrt.load(graph, threads=2), threading.Event()
def serve_requests():
    while True:
        session.run(feeds)
        started.set()
threading.Thread(target=serve_requests, daemon=True).start()
started.wait()
runtime = KernelRuntimeManager.instance().get("cpu")
runtime.load_task(runtime.gen_task(graph))
for _ in range(10):
    session.submit(feeds)
    runtime.run_task(graph, feeds)
"""


def test_exit_with_work_in_flight_is_clean():
    result = subprocess.run([sys.executable, "-c", IN_FLIGHT], capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stderr) == (0, b"")
