"""Guard mode detects a kernel's out-of-bounds accesses, and accepts a correct kernel."""

import signal

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.kernel.language import Pointer
from tests.model_builders import assert_same, model, node, normal, run_kernelrt
from tests.robustness.processes import run_in_fork

pytestmark = pytest.mark.usefixtures("guarded")


def negate_with_fault(monkeypatch, cache_directory, length, method, offset, run=run_kernelrt):
    """Run Neg with `offset` added to each pointer of `method`. A unique `length` keeps the kernel from other tests."""
    original, x = getattr(Pointer, method), np.ones(length, "f4")

    def access_with_offset(self, *arguments):
        return original(self + offset if self.dtype == x.dtype else self, *arguments)

    monkeypatch.setattr(Pointer, method, access_with_offset)
    return run(model([node("Neg", "x", "y")], {"x": x}, "y"), {"x": x}, cache_dir=cache_directory)[0]


@pytest.mark.parametrize(("length", "method"), [(1201, "load"), (1202, "store")])
def test_guard_mode_faults_on_access_past_buffer_end(monkeypatch, tmp_path, length, method):
    assert run_in_fork(negate_with_fault, monkeypatch, tmp_path, length, method, 1) in (-signal.SIGSEGV, -signal.SIGBUS)


def test_guard_mode_names_node_that_writes_before_buffer_start(monkeypatch, tmp_path):
    with pytest.raises(kernelrt.DeviceError, match=r"'Neg_y'\) wrote before the start"):
        negate_with_fault(monkeypatch, tmp_path, 1203, "store", -1)


def test_guard_mode_applies_to_run_task(monkeypatch, tmp_path):
    def run_on_stream(proto, feeds, cache_dir):
        device = kernelrt.get_device("cpu")
        device.load_task(program := device.gen_task(KernelGraph.from_onnx(proto), cache_dir=cache_dir))
        return [device.run_task(program, feeds)["y"]]

    with pytest.raises(kernelrt.DeviceError, match="wrote before the start"):
        negate_with_fault(monkeypatch, tmp_path, 1205, "store", -1, run_on_stream)


def test_guard_mode_read_before_buffer_start_returns_nan(monkeypatch, tmp_path):
    assert np.isnan(negate_with_fault(monkeypatch, tmp_path, 1204, "load", -1)).tolist() == [True] + [False] * 1203


def test_guard_mode_results_are_bit_identical(rng, monkeypatch):
    nodes = [node("MatMul", "x w", "m"), node("Softmax", "m", "s"), node("MatMul", "s w", "y")]
    session = kernelrt.load(model(nodes, {"x": ("f4", ["n", 90])}, "y", {"w": normal(rng, 90, 90)}), threads=2)
    feeds = {"x": normal(rng, 301, 90)}
    guarded = session.run(feeds)["y"]
    monkeypatch.delenv("KERNELRT_GUARD")
    np.testing.assert_array_equal(guarded, session.run(feeds)["y"])


@pytest.mark.parametrize(("wide", "narrow"), [("f4", "u1"), ("i4", "i2"), ("i8", "i4")])
def test_narrowing_store_of_last_element_stays_in_bounds(wide, narrow):
    x = np.arange(65).astype(wide)
    graph = kernelrt.graph.KernelGraph()
    graph.output("y", graph.op("CastLike", graph.input("x", wide, x.shape) * 3, np.zeros(1, narrow)))
    assert_same(run_kernelrt(graph, {"x": x}), [(x * 3).astype(narrow)])
