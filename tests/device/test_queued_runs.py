"""Failures, in-place updates and memory use of runs that are queued on a stream."""

import numpy as np
import pytest

import kernelrt
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph
from kernelrt.runtime.streams import stream
from kernelrt.testing.fixtures import load_program

X = np.arange(4, dtype="float32")
INVALID_INDICES = {"x": np.full(4, 9)}


@pytest.fixture(params=["cpu", "npu", "ipu"])
def runtime(request):
    """A runtime that no other test shares."""
    runtime = type(kernelrt.get_device(request.param))(request.param)
    runtime.init()
    yield runtime
    runtime.release()


@pytest.fixture(params=["inline", "threaded"], autouse=True)
def executing_thread(request, monkeypatch):
    if request.param == "threaded":
        monkeypatch.setattr(stream, "MAX_INLINE_CYCLES", 0)


def build_graph(build_output, shape=("n",), dtype="float32"):
    graph = KernelGraph()
    graph.output("y", build_output(graph, graph.input("x", dtype, shape)))
    return graph


@pytest.fixture
def gather(runtime):
    return load_program(runtime, build_graph(lambda graph, indices: graph.op("Gather", X, indices), dtype="int64"))


@pytest.fixture
def increment(runtime):
    return load_program(runtime, build_graph(lambda graph, x: x + 1))


def test_stream_recovers_each_time_failed_output_is_fed(runtime, gather, increment):
    failed_output = runtime.run_task(gather, INVALID_INDICES)["y"]
    for _ in range(3):
        derived = runtime.run_task(increment, {"x": failed_output})["y"]
        for wait in runtime.sync_stream, derived.to_host:
            with pytest.raises(kernelrt.InputError, match="index outside"):
                wait()
        np.testing.assert_array_equal(runtime.run_task(increment, {"x": X})["y"].to_host(), X + 1)


def test_raising_old_error_does_not_clear_newer_one(runtime, gather):
    old_output = runtime.run_task(gather, INVALID_INDICES)["y"]
    with pytest.raises(kernelrt.InputError):
        runtime.sync_stream()
    runtime.run_task(gather, INVALID_INDICES)
    for wait in old_output.to_host, runtime.sync_stream:
        with pytest.raises(kernelrt.InputError):
            wait()
    runtime.sync_stream()


def test_out_that_is_also_a_feed_is_updated_in_place(runtime, increment):
    state = runtime.to_device(X)
    for _ in range(5):
        assert runtime.run_task(increment, {"x": state}, out={"y": state})["y"] is state
    np.testing.assert_array_equal(state.to_host(), X + 5)


def test_skipped_update_raises_once_and_leaves_state_usable(runtime, gather, increment):
    state = runtime.to_device(X)
    runtime.run_task(gather, INVALID_INDICES)
    runtime.run_task(increment, {"x": state}, out={"y": state})
    with pytest.raises(kernelrt.InputError):
        state.to_host()
    np.testing.assert_array_equal(state.to_host(), X)
    np.testing.assert_array_equal(runtime.run_task(increment, {"x": state}, runtime.stream())["y"].to_host(), X + 1)
    runtime.run_task(increment, {"x": state}, out={"y": state})
    np.testing.assert_array_equal(state.to_host(), X + 1)


def test_update_of_failed_output_stays_unreadable(runtime, gather, increment):
    state = runtime.run_task(gather, INVALID_INDICES)["y"]
    runtime.run_task(increment, {"x": state}, out={"y": state})
    for wait in runtime.sync_stream, state.to_host, state.to_host:
        with pytest.raises(kernelrt.InputError):
            wait()


def test_queued_runs_of_different_sizes_share_one_arena(runtime, rng):
    first, second = np.ones((64, 1024)) / 64, np.ones((1024, 2)) / 1024
    program = load_program(runtime, build_graph(lambda graph, x: graph.op("Relu", x @ first) @ second, ("n", 64)))
    inputs = [runtime.to_device(np.full((rows, 64), rows, "float32")) for rows in (1024, 1000, 512)]
    runtime.run_task(program, {"x": inputs[0]})["y"].to_host()
    free_bytes, choices = runtime.memory_info()[0], rng.integers(0, 3, 20)
    outputs = [runtime.run_task(program, {"x": inputs[index]})["y"] for index in choices]
    assert free_bytes - runtime.memory_info()[0] < 1 << 20
    for index, y in zip(choices, outputs, strict=True):
        np.testing.assert_array_equal(y.to_host(), np.full((inputs[index].shape[0], 2), inputs[index].shape[0]))


def test_program_does_not_keep_device_feed_alive(runtime, increment, tmp_path):
    free_bytes = runtime.memory_info()[0]
    runtime.run_task(increment, {"x": runtime.to_device(np.ones(1 << 20, "float32"))})
    runtime.sync_stream()
    assert free_bytes - runtime.memory_info()[0] < 1 << 20
    with pytest.raises(kernelrt.DeviceError, match="fed 'x' has been freed"):
        runtime.dump_data(increment, tmp_path / "dump")


@pytest.mark.parametrize("device", ["npu", "ipu"])
def test_gen_task_rejects_declined_node(device):
    with pytest.raises(kernelrt.UnsupportedError, match="float64"):
        kernelrt.get_device(device).gen_task(build_graph(lambda graph, x: x / 3, dtype="float64"))


def test_gen_task_checks_options_against_graph():
    with pytest.raises(kernelrt.InputError, match="absent"):
        kernelrt.get_device("npu").gen_task(build_graph(lambda graph, x: x / 3), NpuOptions(keep_fp32=["absent"]))
