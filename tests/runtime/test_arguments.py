"""Argument types and environments that occur in real applications."""

import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

import kernelrt
from kernelrt import thread_pool
from tests.model_builders import model, node

X = {"x": np.ones(3, "f4")}
NOISE = model([node("RandomUniformLike", "x", "y")], X, "y")


def test_load_accepts_numpy_integers_for_seed_and_threads():
    with_int, with_numpy = (
        kernelrt.load(NOISE, seed=kind(-3), threads=kind(2)).run(X)["y"] for kind in (int, np.int64)
    )
    np.testing.assert_array_equal(with_numpy, with_int)


def test_wrong_argument_types_raise_input_error():
    session, device = kernelrt.load(NOISE), kernelrt.get_device()
    for call, message in [
        (lambda: kernelrt.load(NOISE, seed="1"), "seed must"),
        (lambda: session.run(X, out=X["x"]), "out must map"),
        (lambda: device.run_task(session.program, X, out=X["x"]), "out must map"),
        (lambda: device.run_task(session.program, [X["x"]]), "feeds must map"),
        (lambda: device.gen_task("model.onnx"), "takes a KernelGraph"),
    ]:
        with pytest.raises(kernelrt.InputError, match=message):
            call()


def test_submit_copies_sequence_items_and_fetch_names(monkeypatch):
    proto = model([node("ConcatFromSequence", "items", "y", axis=0)], {}, "y")
    proto.graph.input.append(helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, None))
    session, reused = kernelrt.load(proto), threading.Event()
    monkeypatch.setattr(session, "run", lambda *arguments, run=session.run: reused.wait() and run(*arguments))
    future = session.submit({"items": (items := [np.ones(2, "f4")])}, fetch := ["y"])
    items[0][...], fetch[0] = 0, "other"
    reused.set()
    assert future.result()["y"].tolist() == [1, 1]


def test_cgroup_v2_limits_of_service_and_parent_slice_are_applied(tmp_path, monkeypatch):
    (service := tmp_path / "system.slice/api.service").mkdir(parents=True)
    (service / "cpu.max").write_text("50000 100000\n")
    (service.parent / "memory.max").write_text(f"{1 << 28}\n")
    (tmp_path / "membership").write_text("0::/system.slice/api.service\n")
    monkeypatch.setattr(thread_pool, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert (thread_pool.count_usable_cores(tmp_path), thread_pool.get_usable_memory_bytes(tmp_path)) == (1, 1 << 28)


def test_nested_cgroup_v1_limits_are_applied(tmp_path, monkeypatch):
    for name, content in {
        "cpu/slurm/job/cpu.cfs_quota_us": "50000",
        "cpu/slurm/job/cpu.cfs_period_us": "100000",
        "memory/slurm/memory.limit_in_bytes": str(1 << 28),
        "membership": "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job\n1:name=systemd:/other",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(thread_pool, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert (thread_pool.count_usable_cores(tmp_path), thread_pool.get_usable_memory_bytes(tmp_path)) == (1, 1 << 28)


def test_non_strings_in_object_array_are_converted_on_every_run():
    encoder = node(
        "LabelEncoder",
        "x",
        "y",
        domain="ai.onnx.ml",
        keys_strings=["a", "nan", "None", "3", "é"],
        values_int64s=[0, 1, 2, 3, 4],
    )
    session = kernelrt.load(model([encoder], {"x": (object, ["n"])}, "y", domains={"ai.onnx.ml": 2}))
    mixed = np.array(["a", np.nan, None, 3, "é".encode()], object)
    for feed, expected in [(np.full(5, "a", object), [0] * 5), (mixed, [0, 1, 2, 3, 4])] * 2:
        assert session.run({"x": feed})["y"].tolist() == expected
    assert mixed[2] is None


def test_scalar_input_rejects_several_elements_after_accepting_one():
    session = kernelrt.load(model([node("Neg", "x", "y")], {"x": np.float32(0)}, "y"))
    assert session.run({"x": np.ones(1, "f4")})["y"].tolist() == [-1]
    with pytest.raises(kernelrt.InputError, match=r"should be float32\[\], but is float32\[2\]"):
        session.run({"x": np.ones(2, "f4")})


def test_empty_cache_needs_a_variant_only_if_its_batch_differs():
    inputs = {name: ("f4", ["batch", None]) for name in ("past", "x")}
    session, x = kernelrt.load(model([node("Concat", "past x", "y", axis=1)], inputs, "y")), np.ones((3, 2), "f4")
    for past_shape, variant_count in ((3, 0), 1), ((3, 5), 1), ((1, 0), 2), ((2, 0), 2):
        assert session.run({"past": np.ones(past_shape, "f4"), "x": x})["y"].shape == (3, past_shape[1] + 2)
        assert session.program.variants_compiled == variant_count
    with pytest.raises(kernelrt.InputError, match="needs them equal"):
        session.run({"past": np.ones((1, 1), "f4"), "x": x})
