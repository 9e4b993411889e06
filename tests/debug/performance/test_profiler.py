"""kernelrt.debug.profile."""

import functools
import itertools
import time

import attrs
import numpy as np
import pytest
from onnx import helper

import kernelrt
from kernelrt.debug.performance import profiler, timestamps
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph
from tests import model_builders
from tests.model_builders import model, node

WEIGHTS = np.random.default_rng(0).normal(size=(64, 48)).astype("float32")


def build_one_layer_graph():
    graph = KernelGraph()
    graph.output("y", graph.op("Relu", graph.input("x", "float32", ("rows", 64)) @ WEIGHTS))
    return graph


def create_feeds(rows):
    return {"x": np.ones((rows, 64), "float32")}


def test_cpu_profile_is_measured_and_has_no_estimate(capsys):
    session = kernelrt.load(build_one_layer_graph())
    session.run(create_feeds(100))
    start = time.perf_counter()
    profile = kernelrt.debug.profile(session, create_feeds(100))
    assert 0 < profile.host_seconds < time.perf_counter() - start
    assert {name for task in profile.tasks for name in task.nodes} >= {"MatMul_0", "Relu_1"}
    assert profile.device_seconds is None
    assert "estimate" not in str(profile)
    np.testing.assert_allclose(session.run(create_feeds(1))["y"][0], np.maximum(WEIGHTS.sum(0), 0), atol=1e-4)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("task_by_task", [False, True])
def test_npu_estimate_is_labelled_and_deterministic(task_by_task):
    session = kernelrt.load(build_one_layer_graph(), "npu-310", options=NpuOptions(task_by_task=task_by_task))
    listing = str(session.program)
    first, second = (kernelrt.debug.profile(session, create_feeds(100)) for _ in range(2))
    assert first.device_seconds == second.device_seconds > 0
    assert "estimate" in str(first).splitlines()[-1]
    assert "estimate" in repr(first)
    assert "MatMul_0" in max(first.tasks, key=lambda task: task.device_seconds).nodes
    assert str(session.program) == listing


def test_estimate_grows_with_rows_and_on_smaller_chip():
    def estimate_seconds(device):
        session = kernelrt.load(build_one_layer_graph(), device)
        return np.array(
            [kernelrt.debug.profile(session, create_feeds(rows)).device_seconds for rows in (0, 1, 100, 10000)]
        )

    small, large = estimate_seconds("npu-310"), estimate_seconds("npu-910")
    assert (np.diff(small) > 0).all()
    assert (small > large)[1:].all()


def test_profile_times_every_segment():
    graph = KernelGraph()
    indices = graph.op("NonZero", graph.input("x", "float32", ("rows", 64)))
    graph.output("y", graph.op("Neg", indices))
    profile = kernelrt.debug.profile(kernelrt.load(graph), create_feeds(3))
    assert {name for task in profile.tasks for name in task.nodes} >= {"NonZero_0", "Neg_1"}


def test_profile_counts_every_loop_iteration():
    body, graph = KernelGraph(), KernelGraph()
    body.input("iteration", "int64", ())
    body.output("again", body.input("going", "bool", ()))
    body.output("next", body.op("Sin", body.input("state", "float32", (None, 64))))
    graph.output("y", graph.op("Loop", np.int64(7), None, graph.input("x", "float32", ("rows", 64)), body=body))
    profile = kernelrt.debug.profile(kernelrt.load(graph), create_feeds(3))
    assert [task.runs for task in profile.tasks if "sin" in task.summary] == [7]


def test_profile_rejects_missing_feed():
    with pytest.raises(kernelrt.InputError, match="'x'"):
        kernelrt.debug.profile(kernelrt.load(build_one_layer_graph()), {})


def test_estimate_of_partitioned_model_sums_npu_partitions():
    def profile_graph(has_cpu_partition):
        graph = KernelGraph()
        x = graph.op("Relu", graph.input("x", "float32", ("rows", 64)) @ WEIGHTS)
        if has_cpu_partition:
            x = graph.op("Cast", graph.op("Sqrt", graph.op("Cast", x, to=11)), to=1) @ WEIGHTS.T  # by way of float64
        graph.output("y", x)
        return kernelrt.debug.profile(kernelrt.load(graph, ["npu", "cpu"]), create_feeds(100))

    first_part, partitioned = profile_graph(False), profile_graph(True)
    assert partitioned.device_seconds == pytest.approx(2 * first_part.device_seconds, rel=0.1)
    assert {task.device for task in partitioned.tasks if task.device_seconds is None} == {"cpu:0"}
    assert "without the tasks on cpu:0" in str(partitioned)


def build_two_layer_graph():
    graph, rng = KernelGraph(), np.random.default_rng(1)
    first, second = (rng.normal(size=shape).astype("float32") for shape in ((64, 512), (512, 512)))
    hidden = graph.op("Relu", graph.input("x", "float32", ("rows", 64)) @ first)
    graph.output("y", graph.op("Softmax", hidden @ second))
    return graph


def test_task_and_outside_times_sum_to_run_time():
    """No time is counted twice or lost: the tasks' timestamps are ordered within the run, and the gaps are outside."""
    session = kernelrt.load(build_two_layer_graph())
    session.run(create_feeds(2000))
    start = time.perf_counter()
    profile = kernelrt.debug.profile(session, create_feeds(2000))
    assert profile.run_seconds < time.perf_counter() - start
    assert profile.repeat_seconds == pytest.approx([profile.accounted_seconds])
    timestamps = profile.segment_runs[0].tasks
    intervals = np.diff([0, *timestamps.ravel(), profile.end]) * 1e-9
    assert (intervals >= 0).all()
    assert [task.host_seconds for task in profile.tasks] == pytest.approx(intervals[1::2])
    assert profile.outside_seconds == pytest.approx(intervals[::2].sum())


def test_operator_costs_are_sums_of_task_costs():
    profile = kernelrt.debug.profile(kernelrt.load(build_two_layer_graph()), create_feeds(10))
    operators = {row.operator: row for row in profile.operators}
    assert set(operators) == {"MatMul", "Softmax"}
    assert sum(row.tasks for row in operators.values()) == len(profile.tasks)
    assert sum(row.measured.seconds for row in operators.values()) == pytest.approx(profile.host_seconds)
    products = operators["MatMul"].measured
    assert products.flops == pytest.approx(2 * 10 * (64 * 512 + 512 * 512), rel=0.005)  # and the Relu
    assert products.gflops_per_second == pytest.approx(products.flops / products.seconds / 1e9)


def test_profile_counts_and_validates_warmup_and_repeats():
    progress_calls = []
    session = kernelrt.load(build_one_layer_graph())
    profile = kernelrt.debug.profile(
        session, create_feeds(9), warmup=2, repeats=3, progress=lambda *step: progress_calls.append(step)
    )
    assert progress_calls == [(done, 8) for done in range(1, 9)]
    assert len(profile.repeat_seconds) == 3
    assert profile.unprofiled_seconds > 0
    assert {task.runs for task in profile.tasks} == {1}
    for invalid_arguments in {"warmup": -1}, {"repeats": 0}:
        with pytest.raises(kernelrt.InputError, match="warmup must be"):
            kernelrt.debug.profile(session, create_feeds(9), **invalid_arguments)


def test_median_task_times_exclude_interruptions(monkeypatch):
    """Each run is delayed by a minute, in a different task each time."""
    record_run, task_indices = profiler.record_run, itertools.count()

    def record_interrupted_run(session, feeds):
        run = record_run(session, feeds)
        run.launches[0].tasks.reshape(-1)[2 * next(task_indices) + 1 :] += 60 * 10**9
        return attrs.evolve(run, nanoseconds=run.nanoseconds + 60 * 10**9)

    monkeypatch.setattr(profiler, "record_run", record_interrupted_run)
    profile = kernelrt.debug.profile(kernelrt.load(build_two_layer_graph()), create_feeds(3), repeats=3)
    assert profile.accounted_seconds < 60 < min(profile.repeat_seconds)
    assert "interrupted" in profile.list_warnings()[0]
    assert profile.run_seconds == sorted(profile.repeat_seconds)[1]
    assert f"{profile.run_seconds:.2f} s measured on the host" in str(profile)
    assert "interrupted" in str(profile)


def test_profile_does_not_mix_runs_with_different_branches():
    sine, cosine = (model_builders.graph([node(op_type, "x", op_type)], {}, op_type) for op_type in ("Sin", "Cos"))
    nodes = [node("RandomUniform", "", "sample", shape=[1]), node("Less", "sample half", "coin")]
    nodes.append(node("If", "coin", "y", then_branch=sine, else_branch=cosine))
    session = kernelrt.load(model(nodes, create_feeds(3), "y", {"half": np.float32(0.5)}), seed=0)
    profile = kernelrt.debug.profile(session, create_feeds(3), repeats=12)
    assert sum(task.summary in ("sin", "cos") for task in profile.tasks) == 1


def test_profile_leaves_no_timestamp_buffers_in_frames():
    session = kernelrt.load(build_two_layer_graph(), threads=3)
    x = {"x": np.random.default_rng(2).normal(size=(300, 64)).astype("f")}
    before = session.run(x)["y"]
    kernelrt.debug.profile(session, x, repeats=2)
    with pytest.raises(kernelrt.InputError):
        kernelrt.debug.profile(session, {"x": np.ones((3, 5), "float32")})
    with session.get_loaded_model().runner.borrow_launch() as cached:
        assert not cached.frame.run.timestamps
        assert not cached.frame.run.worker_timestamps
    np.testing.assert_array_equal(session.run(x)["y"], before)


def test_profile_preserves_kernelrt_debug_timings(monkeypatch, capsys):
    monkeypatch.setenv("KERNELRT_DEBUG", "1")
    profile = kernelrt.debug.profile(kernelrt.load(build_one_layer_graph()), create_feeds(100))
    assert f"{profile.host_seconds * 1e6:.1f} µs in all" in capsys.readouterr().err


def test_printed_profile_escapes_control_characters():
    proto = model([helper.make_node("Neg", ["x"], ["y"], "a\x1b[2J\nb")], create_feeds(1), "y")
    text = str(kernelrt.debug.profile(kernelrt.load(proto), create_feeds(1)))
    assert r"'a\x1b[2J\nb'" in text


@pytest.mark.parametrize("device", ["cpu", "npu", "ipu-gc200"])
def test_memory_map_has_no_overlapping_live_tensors(device):
    (run,) = kernelrt.debug.profile(kernelrt.load(build_two_layer_graph(), device), create_feeds(33)).segment_runs
    memory = run.segment.memory
    assert 33 * 512 * 4 in [allocation.nbytes for allocation in memory.allocations]
    assert all(allocation.offset + allocation.nbytes <= memory.arena_bytes for allocation in memory.allocations)
    for a, b in itertools.combinations(memory.allocations, 2):
        is_disjoint = a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
        assert is_disjoint or a.users[-1] <= b.users[0] or b.users[-1] <= a.users[0]


@pytest.mark.parametrize(
    ("op_types", "operator"),
    [("Flatten Relu", "Relu"), ("Relu Softmax Neg", "Softmax"), ("Exp Neg Sin Relu", "(elementwise)")],
)
def test_fused_task_is_attributed_to_dominant_operator(op_types, operator):
    graph = KernelGraph()
    graph.output("y", functools.reduce(lambda x, op: graph.op(op, x), op_types.split(), graph.input("x", "f", (3, 64))))
    assert [row.operator for row in kernelrt.debug.profile(kernelrt.load(graph), create_feeds(3)).operators] == [
        operator
    ]


def test_profile_of_repeated_run_uses_cached_launch(monkeypatch):
    session = kernelrt.load(build_one_layer_graph())
    session.run(create_feeds(5))
    monkeypatch.setattr(timestamps, "run_with_observer", None)
    for rows in 5, 70:
        assert kernelrt.debug.profile(session, create_feeds(rows)).measured.flops == rows * 48 * (2 * 64 + 1)
    monkeypatch.undo()
    strided = {"x": np.ones((9, 128), "float32")[:, ::2]}
    assert kernelrt.debug.profile(session, strided).measured.flops == 9 * 48 * (2 * 64 + 1)
