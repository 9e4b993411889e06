import numpy as np
import onnx
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from tests.model_builders import assert_same, model, node, normal, run_kernelrt


@pytest.fixture
def saved_model(rng, tmp_path):
    """The path and weight of a model whose weight one variant packs and another needs unpacked."""
    w = normal(rng, 50, 70)
    nodes = [node("MatMul", "x w", "y"), node("Neg", "w", "negated")]
    (tmp_path / "m.onnx").write_bytes(model(nodes, {"x": ("f4", ["n", 50])}, "y", {"w": w}).SerializeToString())
    return tmp_path / "m.onnx", w


def test_load_accepts_path_string_bytes_and_proto(rng, saved_model):
    (path, w), x = saved_model, normal(rng, 3, 50)
    for source in path, str(path), path.read_bytes(), KernelGraph.from_onnx(path).to_onnx():
        assert_same(run_kernelrt(source, {"x": x}), [x @ w])


def test_load_rejects_file_changed_after_from_onnx(saved_model):
    graph = KernelGraph.from_onnx(saved_model[0])
    assert graph.weights["w"].in_file
    saved_model[0].write_bytes(b"something else")
    with pytest.raises(kernelrt.ModelError, match="has changed"):
        kernelrt.load(graph)


def test_run_does_not_read_model_file_after_load(rng, saved_model):
    (path, w), x = saved_model, normal(rng, 3, 50)
    session = kernelrt.load(path)
    path.write_bytes(b"")
    assert_same(list(session.run({"x": x}, fetch=["y", "negated"]).values()), [x @ w, -w])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:9000], "truncated or corrupt"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\x08\x0a", "no graph"),
    ],
)
def test_load_rejects_corrupt_file_with_its_cause(saved_model, corrupt, message):
    saved_model[0].write_bytes(corrupt(saved_model[0].read_bytes()))
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(saved_model[0])


def test_load_error_names_missing_file(tmp_path):
    with pytest.raises(kernelrt.ModelError, match=r"absent\.onnx does not exist"):
        kernelrt.load(tmp_path / "absent.onnx")


def test_load_sorts_nodes_and_rejects_cycle():
    x = {"x": np.ones(2, np.float32)}
    assert_same(run_kernelrt(model([node("Neg", "a", "y"), node("Add", "x x", "a")], x, "y"), x), [-2 * x["x"]])
    with pytest.raises(kernelrt.ModelError, match="cycle"):
        kernelrt.load(model([node("Neg", "a", "y"), node("Add", "x y", "a")], x, "y"))


def test_corrupt_bytes_raise_or_run_but_never_crash(rng):
    nodes = [node("Conv", "x w", "a"), node("Reshape", "a shape", "b"), node("Gather", "b rows", "y")]
    feeds = {"x": normal(rng, 1, 2, 3, 3)}
    constants = {"w": normal(rng, 2, 2, 2, 2), "shape": np.array([4, 2]), "rows": np.array([3, 0])}
    original, rejected_count = model(nodes, feeds, "y", constants).SerializeToString(), 0
    for offset, bit_mask in zip(rng.integers(len(original), size=150), rng.integers(1, 256, 150), strict=True):
        try:
            run_kernelrt(original[:offset] + bytes([original[offset] ^ bit_mask]) + original[offset + 1 :], feeds)
        except kernelrt.Error:
            rejected_count += 1
    assert 0 < rejected_count < 150


def test_weight_that_was_read_survives_truncation_of_the_file(saved_model):
    path, w = saved_model
    array = KernelGraph.from_onnx(path).weights["w"].read()
    path.write_bytes(b"")
    assert (array == w).all()


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".textproto", ".onnxtxt", ".json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_load_reads_text_formats(tmp_path, suffix, encoding):
    feeds, path = {"x": np.float32([1, 2])}, tmp_path / f"model{suffix}"
    proto = model([node("Mul", "x w", "y")], feeds, "y", {"w": np.float32([3, 4])})
    onnx.save(onnx.shape_inference.infer_shapes(proto), path)
    path.write_text(text := path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert run_kernelrt(path, feeds)[0].tolist() == [3, 8]
    path.write_text(text[:-40], encoding=encoding)
    with pytest.raises(kernelrt.ModelError, match="cannot be parsed as an ONNX model in the format"):
        kernelrt.load(path)
