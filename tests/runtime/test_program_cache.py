"""`cache_dir=` caches the loaded program."""

import functools
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import kernelrt
from kernelrt.runtime import model_loader
from tests.model_builders import assert_same, graph, model, node, normal


class SavedModel:
    """A model with external weights and two segments."""

    def __init__(self, rng, directory):
        self.path, self.cache, self.x = directory / "m.onnx", directory / "cache", normal(rng, 6, 50)
        self.w = normal(rng, 50, 70)
        nodes = [node("Compress", "x keep", "kept", axis=0), node("MatMul", "kept w", "y"), node("Neg", "w", "negated")]
        proto = model(nodes, {"x": ("f4", ["n", 50]), "keep": (bool, ["n"])}, "y", {"w": self.w})
        onnx.save(proto, self.path, save_as_external_data=True, location="weights.bin")

    def check_run(self):
        session, keep = kernelrt.load(self.path, cache_dir=self.cache), self.x[:, 0] > 0
        assert_same([session.run({"x": self.x, "keep": keep})["y"]], [self.x[keep] @ self.w])
        return session


@pytest.fixture
def saved(rng, tmp_path):
    saved_model = SavedModel(rng, tmp_path)
    saved_model.check_run()
    return saved_model


@pytest.fixture
def forbid_compiler(monkeypatch):
    return lambda: monkeypatch.delattr(model_loader, "load_model")


def test_cached_plan_runs_without_loading_model(saved, forbid_compiler):
    forbid_compiler()
    session = saved.check_run()
    assert session.submit({"x": saved.x, "keep": np.ones(6, bool)}).result()["y"].shape == (6, 70)
    with pytest.raises(kernelrt.InputError, match=r"input 'x' should be float32\[n, 50\]"):
        session.run({"x": saved.x.T, "keep": np.ones(6, bool)})


def test_cached_plan_compiles_missing_variant_without_model_files(saved):
    session = saved.check_run()
    for path in saved.path, saved.path.with_name("weights.bin"):
        path.unlink()
    assert_same([session.run({"x": saved.x, "keep": np.ones(6, bool)}, fetch=["negated"])["negated"]], [-saved.w])


def test_changed_weights_invalidate_entry(saved):
    data, before = saved.path.with_name("weights.bin"), saved.path.with_name("weights.bin").stat()
    saved.w = -saved.w
    data.write_bytes(saved.w.tobytes())
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    saved.check_run()
    assert len(list((saved.cache / "programs").iterdir())) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-64], lambda data: data[:99] + b"??" + data[101:]]
)
def test_load_ignores_corrupt_entry(saved, damage):
    (entry,) = (saved.cache / "programs").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    saved.check_run()


def test_weights_edited_through_a_mapping_invalidate_the_entry(saved):
    mapping = np.memmap(saved.path.with_name("weights.bin"), "f4", "r+", shape=saved.w.shape)
    for factor in 2, 3:
        mapping[...] = saved.w = saved.w * factor
        saved.check_run()


@pytest.mark.parametrize("is_bytes", [False, True])
def test_weights_are_cached_only_for_a_path_with_cache_dir(rng, tmp_path, monkeypatch, is_bytes):
    monkeypatch.setenv("KERNELRT_CACHE_DIR", str(cache_dir := tmp_path / "cache"))
    w = normal(rng, 40_000)
    onnx.save(model([node("Mul", "x w", "y")], {"x": w}, "y", {"w": w}), path := tmp_path / "m.onnx")
    session = kernelrt.load(path.read_bytes(), cache_dir=cache_dir) if is_bytes else kernelrt.load(path)
    assert_same([session.run({"x": w})["y"]], [w * w])
    assert not any(w[:8].tobytes() in file.read_bytes() for file in cache_dir.rglob("*") if file.is_file())


def test_variant_compiled_by_later_run_is_cached(tmp_path, forbid_compiler):
    onnx.save(model([node("Add", "a b", "y")], {"a": ("f4", ["n"]), "b": ("f4", ["m"])}, "y"), tmp_path / "m.onnx")
    session = kernelrt.load(tmp_path / "m.onnx", cache_dir=tmp_path)
    for size in 3, 1:
        session.run({"a": np.ones(3, "f4"), "b": np.ones(size, "f4")})
    forbid_compiler()
    session = kernelrt.load(tmp_path / "m.onnx", cache_dir=tmp_path)
    for size in 1, 3:
        assert_same([session.run({"a": np.ones(3, "f4"), "b": np.ones(size, "f4")})["y"]], [np.full(3, 2, "f4")])


RUN_WITHOUT_COMPILER = """
import sys
sys.modules.update(dict.fromkeys(["kernelrt.graph", "kernelrt.kernel", "kernelrt.compiler", "llvmlite", "onnx"]))
import numpy as np
import kernelrt

session = kernelrt.load("m.onnx", cache_dir=".")
np.save("y.npy", session.run(dict(np.load("feeds.npz")))["y"])
try:
    session.run(dict(np.load("feeds.npz")) | {"order": np.array([99])})
except kernelrt.InputError as error:
    print(error)
"""


def test_plan_with_loop_and_segments_runs_while_compiler_cannot_be_imported(rng, tmp_path):
    w = normal(rng, 40, 40) / 7
    body_nodes = [node("MatMul", "state w", "product"), node("Tanh", "product", "next"), node("Identity", "go", "on")]
    body = graph(body_nodes, {"i": ("i8", []), "go": (bool, []), "state": ("f4", ["m", 40])}, "on next")
    nodes = [
        node("Compress", "x keep", "kept", axis=0),
        node("Loop", "count _ kept", "final", body=body),
        node("Gather", "final order", "y"),
    ]
    inputs = {"x": ("f4", ["n", 40]), "keep": (bool, ["n"]), "count": ("i8", []), "order": ("i8", ["k"])}
    onnx.save(model(nodes, inputs, "y", {"w": w}), tmp_path / "m.onnx")

    def create_feeds(rows, count):
        keep = np.arange(rows) % 3 > 0
        return {"x": normal(rng, rows, 40), "keep": keep, "count": np.array(count), "order": np.array([1, 0, 2])}

    kernelrt.load(tmp_path / "m.onnx", cache_dir=tmp_path).run(create_feeds(6, 2))
    np.savez(tmp_path / "feeds.npz", **(feeds := create_feeds(11, 30)))
    result = subprocess.run([sys.executable, "-c", RUN_WITHOUT_COMPILER], cwd=tmp_path, capture_output=True, text=True)
    assert "node 'Gather_y' was given an index outside" in result.stdout, result.stderr
    expected = functools.reduce(lambda state, _: np.tanh(state @ w), range(30), feeds["x"][feeds["keep"]])
    assert_same([np.load(tmp_path / "y.npy")], [expected[feeds["order"]]])


def test_seeded_random_sequence_continues_when_compiler_takes_over(tmp_path):
    feeds = {"x": np.ones(4, "f4")}
    onnx.save(model([node("RandomUniformLike", "x", "y")], feeds, "y"), path := tmp_path / "m.onnx")
    compiled, cached = (kernelrt.load(path, cache_dir=tmp_path, seed=5) for _ in range(2))
    for _ in range(3):
        assert_same([cached.run(feeds)["y"]], [compiled.run(feeds)["y"]])
        assert "segment" in str(cached.program)


def test_run_that_is_repeated_for_missing_variant_keeps_its_random_numbers(tmp_path, monkeypatch):
    nodes = [
        node("RandomUniformLike", "x", "noise"),
        node("Greater", "noise x", "keep"),
        node("Compress", "noise keep", "kept"),
        node("Unsqueeze", "kept axes", "y"),
    ]
    onnx.save(model(nodes, {"x": ("f4", [8]), "axes": ("i8", [1])}, "y"), path := tmp_path / "m.onnx")
    runs = [{"x": np.zeros(8, "f4"), "axes": np.array([axis])} for axis in (0, 1, 0)]
    kernelrt.load(path, cache_dir=tmp_path).run(runs[0])
    with monkeypatch.context() as patch:
        patch.delattr(model_loader, "load_model")
        cached = kernelrt.load(path, cache_dir=tmp_path, seed=5)
    compiled = kernelrt.load(path, seed=5)
    for feeds in runs:
        assert_same([cached.run(feeds)["y"]], [compiled.run(feeds)["y"]])


def test_tools_and_pickle_work_on_cached_plan(saved, tmp_path):
    feeds = {"x": saved.x, "keep": np.ones(6, bool)}
    assert kernelrt.debug.model_workload(saved.check_run(), feeds).flops >= 2 * 6 * 50 * 70
    assert "MatMul" in [row.operator for row in kernelrt.debug.profile(saved.check_run(), feeds).operators]
    assert kernelrt.debug.dump(saved.check_run(), feeds, tmp_path / "dump").entries
    assert_same([pickle.loads(pickle.dumps(saved.check_run())).run(feeds)["y"]], [saved.x @ saved.w])


def test_closed_cached_session_rejects_runs(saved):
    (session := saved.check_run()).close()
    for call in lambda: session.run({}), lambda: session.submit({}), lambda: session.program:
        with pytest.raises(kernelrt.DeviceError, match="closed"):
            call()
