"""The Chrome trace."""

import itertools
import json

import numpy as np
import pytest
from onnx import helper

import kernelrt
from kernelrt.debug import profile, write_trace
from tests.model_builders import model, node, normal

RNG = np.random.default_rng(0)
FEEDS = {"x": normal(RNG, 600, 256)}
NAME = 'left "\\\n\x1b é 🙂'
TOLERANCE = 1e-6
"""The allowed rounding error, in microseconds, when a start time and a duration are added."""


def build_two_branch_model():
    nodes = [helper.make_node("MatMul", ["x", "a"], ["l"], NAME), node("MatMul", "x b", "r")]
    nodes += [node("Softmax", "l", "p"), node("Softmax", "r", "q"), node("Add", "p q", "y")]
    return model(nodes, FEEDS, "y", {"a": normal(RNG, 256, 256), "b": normal(RNG, 256, 256)})


def read_trace_lanes(result, tmp_path):
    """Write the trace of `result` and return its slices by (process, thread). Perfetto requires that none overlap."""
    write_trace(result, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text(encoding="ascii"))["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    lanes = {(names[pid, None], name): [] for (pid, tid), name in names.items() if tid}
    for event in (event for event in events if event["ph"] == "X"):
        lanes[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    for slices in lanes.values():
        assert all(each["ts"] >= 0 and each["dur"] >= 0 for each in slices)
        assert all(a["ts"] + a["dur"] <= b["ts"] + TOLERANCE for a, b in itertools.pairwise(slices))
    return lanes


@pytest.mark.parametrize("threads", [1, 3])
def test_trace_has_worker_lanes_with_slices_inside_tasks(threads, tmp_path):
    result = profile(kernelrt.load(build_two_branch_model(), threads=threads), FEEDS)
    lanes = read_trace_lanes(result, tmp_path)
    tasks = lanes.pop(("cpu:0 (measured on the host)", "compute stream"))
    assert [each["dur"] for each in tasks] == pytest.approx([task.host_seconds * 1e6 for task in result.tasks])
    assert any(NAME in each["args"]["nodes"] for each in tasks)
    assert [name for _, name in lanes] == [*(f"worker {index}" for index in range(threads)), "outside kernels"]
    parts = [each for (_, name), slices in lanes.items() if name.startswith("worker") for each in slices]
    assert {part["args"]["task"] for part in parts} == set(range(len(tasks)))
    for part in parts:
        task_slice = tasks[part["args"]["task"]]
        assert (
            task_slice["ts"]
            <= part["ts"]
            <= part["ts"] + part["dur"]
            <= task_slice["ts"] + task_slice["dur"] + TOLERANCE
        )


def test_profile_records_activity_of_second_worker():
    """The operating system decides when the worker is scheduled, so the test retries until it is."""
    session = kernelrt.load(build_two_branch_model(), threads=2)
    assert any(profile(session, FEEDS).segment_runs[0].workers[1].any() for _ in range(2000))


def test_trace_has_separate_lanes_for_estimate(tmp_path):
    result = profile(kernelrt.load(build_two_branch_model(), "npu-310"), FEEDS)
    lanes = {
        name: slices for (process, name), slices in read_trace_lanes(result, tmp_path).items() if "estimate" in process
    }
    assert {"compute stream", "branch1 stream", "outside kernels"} <= set(lanes)
    slices = [each for lane in lanes.values() for each in lane]
    assert max(each["ts"] + each["dur"] for each in slices) == pytest.approx(result.device_seconds * 1e6, abs=0.01)
    assert result.estimated.flops == pytest.approx(2 * 2 * 600 * 256**2, rel=0.02)


def test_trace_lists_host_nodes_outside_kernels(tmp_path):
    feeds = {"x": np.array(["a", "b"], object)}
    proto = model([node("StringConcat", "x x", "y")], feeds, "y")
    (outside,) = [
        s for (_, name), s in read_trace_lanes(profile(kernelrt.load(proto), feeds), tmp_path).items() if s and name
    ]
    assert [each["args"]["nodes"] for each in outside] == [["StringConcat_y"]]
