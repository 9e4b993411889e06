from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import kernelrt
from kernelrt.debug import read_inputs, write_tensors
from kernelrt.graph import KernelGraph, TensorSpec

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_graph(*names, dtype="float32"):
    return KernelGraph(inputs=[TensorSpec(name, np.dtype(dtype), ("n", 3)) for name in names])


def save_pb(path, array, name=""):
    onnx.save_tensor(numpy_helper.from_array(array, name), path)


@pytest.mark.parametrize(
    ("source", "save"),
    [
        ("a.npz", lambda: np.savez("a.npz", x=X)),
        ("a.npz", lambda: np.savez("a.npz", X)),
        ("a.npz", lambda: np.savez_compressed("a.npz", x=X, labels=[1, 2])),
        ("x=a.npz", lambda: np.savez("a.npz", image=X)),
        ("a.npy", lambda: np.save("a.npy", X)),
        ("x=a.npy", lambda: np.save("a.npy", X.astype(float))),
        ("x=a.npy", lambda: np.save("a.npy", X.astype(int))),
        ("x=a.npy", lambda: np.save("a.npy", np.asfortranarray(X.astype(">f4")))),
        ("x=lr=1 é.npy", lambda: np.save("lr=1 é.npy", X)),
        ("lr=1.npy", lambda: np.save("lr=1.npy", X)),
        ("a.pb", lambda: save_pb("a.pb", X, "other")),
        (".", lambda: save_pb("input_0.pb", X)),
        ("x=a.bin", lambda: X.tofile("a.bin")),
    ],
)
def test_read_inputs_returns_same_array_for_every_format(source, save):
    save()
    (array,) = read_inputs(build_graph("x"), [source], dims={"n": 2}).values()
    assert array.dtype == X.dtype and np.array_equal(array, X)


def test_read_inputs_matches_files_to_inputs():
    save_pb("input_0.pb", X, "c")
    save_pb("input_1.pb", X + 1)
    np.save("a.npy", X + 2)
    feeds = read_inputs(build_graph("a", "b", "c"), [".", "a.npy"])
    assert {name: array[0, 0] for name, array in feeds.items()} == {"c": 0, "b": 1, "a": 2}


@pytest.mark.parametrize(
    ("sources", "save", "cause"),
    [
        ("a.npz", lambda: np.savez("a.npz", x=X, ys=X), "no input 'ys'"),
        ("z=a.npy", lambda: np.save("a.npy", X), "no input 'z'"),
        ("a.npy", lambda: np.save("a.npy", X), "cannot infer the input"),
        ("x=a.npy x=a.npy", lambda: np.save("a.npy", X), "given twice"),
        ("x=a.npy", lambda: np.save("a.npy", X + 0.5), "cannot hold the 0.5"),
        ("x=a.npy", lambda: np.save("a.npy", [[2**40] * 3]), "cannot hold the 1099511627776"),
        ("x=a.npy", lambda: np.save("a.npy", {"x": X}), "pickled"),
        ("x=a.npy", lambda: Path("a.npy").touch(), "is empty"),
        ("x=a.csv", lambda: Path("a.csv").write_text("1,2,3\n4,5,6\n"), "not .npz, .npy or .pb"),
        ("x=a.bin", lambda: X.tofile("a.bin"), "needs --shape or --dim"),
        ("y=a.bin", lambda: X.astype(float).tofile("a.bin"), r"has 48 bytes, but input 'y' as int32\[2, 3\] takes 24"),
    ],
)
def test_read_inputs_rejects_ambiguous_or_lossy_file(sources, save, cause):
    save()
    with pytest.raises(kernelrt.InputError, match=cause):
        read_inputs(
            build_graph("x", "y", dtype="int32"), sources.split(), shapes={"y": (2, 3)} if "y=" in sources else {}
        )


def test_read_inputs_rejects_tensor_with_external_data():
    X.tofile("other.bin")
    tensor = onnx.TensorProto(dims=X.shape, data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="other.bin")
    Path("a.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(kernelrt.InputError, match="another file"):
        read_inputs(build_graph("x"), ["a.pb"])


@pytest.mark.parametrize("path", ["a.npz", "a.npy", "a.pb"])
def test_read_inputs_raises_only_input_error_for_corrupt_file(path, rng):
    write_tensors(path, {"x": X})
    original, rejected_count = Path(path).read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(original[: rng.integers(1, len(original))] if rng.random() < 0.3 else original)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        Path(path).write_bytes(damaged)
        try:
            read_inputs(build_graph("x"), [path])
        except kernelrt.InputError:
            rejected_count += 1
    assert rejected_count > 20


def test_write_tensors_round_trips_through_read_inputs():
    bfloat16_array = X.astype(ml_dtypes.bfloat16)
    tensors = {"file": X, "a/b:0": bfloat16_array, "words": np.array(["é", ""], object), "list": [X, X[0]]}
    write_tensors("a.npz", tensors | {"maps": [{7: 0.5, 8: 0.25}]})
    assert np.load("a.npz")["maps.keys"].tolist() == [7, 8] and np.load("a.npz")["maps.values"].tolist() == [
        [0.5, 0.25]
    ]
    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    specs = [TensorSpec(name, x.dtype) for name, x in tensors.items() if name != "list"]
    feeds = read_inputs(KernelGraph(inputs=[*specs, TensorSpec("list", container=sequence)]), ["a.npz"])
    np.testing.assert_equal(feeds, tensors)
    np.save("a.npy", bfloat16_array)
    np.testing.assert_array_equal(
        read_inputs(build_graph("x", dtype=bfloat16_array.dtype), ["a.npy"])["x"], bfloat16_array, strict=True
    )


@pytest.mark.parametrize(
    "text", ["1.0 2.0 3.0\n", "1,2,3e0,nan\n", "\ufeff1;2;3.0\r\n", "a,b,c\n1,2,3\n", "[[1, 2, 3]]\n", "0.1234567890"]
)
def test_numeric_text_is_not_read_as_raw_elements(text):
    assert Path("x.dat").write_bytes(text.encode()) == 12
    with pytest.raises(kernelrt.InputError, match="numbers as text"):
        read_inputs(build_graph("x"), ["x.dat"], dims={"n": 1})


@pytest.mark.parametrize("array", [np.full((1, 3), 0.7, "f4"), np.full((1, 3), 48, "u1"), np.uint8([[*b"a b"]])])
def test_raw_elements_with_printable_bytes_are_read(array):
    array.tofile("x.dat")
    np.testing.assert_array_equal(
        read_inputs(build_graph("x", dtype=array.dtype), ["x.dat"], dims={"n": 1})["x"], array
    )


def test_run_and_report_do_not_overwrite_the_model():
    graph = KernelGraph()
    graph.output("y", -graph.input("x", "float32", X.shape))
    graph.save("model.pb")
    expected, session = Path("model.pb").read_bytes(), kernelrt.load("model.pb")
    for write_file in kernelrt.debug.run, kernelrt.debug.report:
        with pytest.raises(kernelrt.InputError, match="overwrite"):
            write_file(session, {"x": X}, "model.pb")
    assert Path("model.pb").read_bytes() == expected
