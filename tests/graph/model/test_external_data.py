import numpy as np
import onnx
import pytest
from onnx import TensorProto

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.graph.model import onnx_export
from tests.model_builders import assert_same, ints, model, node, normal, run_kernelrt, run_numpy_reference

ROWS = {"i": ints(-1, 0)}


def write_lookup_model(path, shape, **external_data):
    """Write to `path` a model that gathers rows of a table, which has the entries `external_data`."""
    proto = model([node("Gather", "table i", "y")], ROWS, "y")
    table = proto.graph.initializer.add(name="table", dims=shape, data_type=TensorProto.FLOAT)
    table.data_location = TensorProto.EXTERNAL
    for key, value in external_data.items():
        table.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def write_at_offset(path, offset, data):
    """Write `data` at `offset`. The preceding bytes are a sparse hole, which uses no disk space."""
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(data)


def test_load_reads_external_data_written_by_onnx(rng, tmp_path):
    w, b, feeds = normal(rng, 40, 30), normal(rng, 30), {"x": normal(rng, 2, 40)}
    for one_file in True, False:
        proto = model([node("Gemm", "x w b", "y")], feeds, "y", {"w": w, "b": b})
        path = tmp_path / f"{one_file}.onnx"
        onnx.save(proto, path, save_as_external_data=True, all_tensors_to_one_file=one_file, size_threshold=0)
        assert_same(run_kernelrt(path, feeds), [feeds["x"] @ w + b])
    with pytest.raises(kernelrt.ModelError, match="by its path"):
        kernelrt.load(path.read_bytes())


def test_load_reads_unaligned_weight_beyond_four_gigabytes(rng, tmp_path):
    table, offset = normal(rng, 50, 3), 2**32 + 1
    write_at_offset(tmp_path / "data", offset, table.tobytes())
    assert_same(
        run_kernelrt(write_lookup_model(tmp_path / "m.onnx", table.shape, location="data", offset=offset), ROWS),
        [table[[-1, 0]]],
    )


def encode_field_header(message, name, length):
    """Return the tag and length prefix of the field `name`. The protobuf library cannot encode over 2 GiB."""
    tag = message.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    return bytes([tag, *(length >> shift & 127 | 128 for shift in range(0, 28, 7)), length >> 28])


def test_import_reads_file_over_two_gigabytes(rng, tmp_path):
    last_row, row_count, path = normal(rng, 1024), 2**19 + 1, tmp_path / "m.onnx"
    length = row_count * last_row.nbytes
    header = TensorProto(name="table", dims=(row_count, 1024), data_type=TensorProto.FLOAT).SerializeToString()
    header += encode_field_header(TensorProto, "raw_data", length)
    for message, name in (onnx.GraphProto, "initializer"), (onnx.ModelProto, "graph"):
        header = encode_field_header(message, name, len(header) + length) + header
    path.write_bytes(model([node("Gather", "table i", "y")], ROWS, "y").SerializeToString() + header)
    write_at_offset(path, path.stat().st_size + length - last_row.nbytes, last_row.tobytes())
    assert_same(run_numpy_reference(path, ROWS), [np.stack([last_row, 0 * last_row])])


def test_load_follows_snapshot_links_to_hub_cache_blobs(rng, tmp_path):
    table, snapshot = normal(rng, 50, 3), tmp_path / "snapshots" / "main"
    write_lookup_model(tmp_path / "blobs" / "1", table.shape, location="model.onnx_data")
    table.tofile(tmp_path / "blobs" / "2")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2")
    assert_same(run_kernelrt(snapshot / "model.onnx", ROWS), [table[[-1, 0]]])


@pytest.mark.parametrize("shared_files", [["model.onnx"], ["data"], ["model.onnx", "data"]])
def test_load_follows_links_to_the_shared_blobs_of_a_hub_cache(rng, tmp_path, shared_files):
    table, repository = normal(rng, 50, 3), tmp_path / "models--owner--name"
    (snapshot := repository / "snapshots/main/onnx").mkdir(parents=True)
    write_lookup_model(repository / "blobs/model.onnx", table.shape, location="data")
    table.tofile(repository / "blobs/data")
    for name in "model.onnx", "data":
        (snapshot / name).symlink_to(blob := repository / "blobs" / name)
        if name in shared_files:
            (shared := tmp_path / "blobs" / name[:2]).mkdir(parents=True)
            blob.symlink_to(blob.rename(shared / name))
    assert_same(run_kernelrt(snapshot / "model.onnx", ROWS), [table[[-1, 0]]])


@pytest.mark.parametrize(
    "location", ["../data", "inner/../../data", "{root}/data", "../model-twin/data", "link", "linked/data"]
)
def test_load_rejects_location_outside_model_directory(location, rng, tmp_path):
    (tmp_path / "model-twin").mkdir()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link").symlink_to("../data")
    (tmp_path / "model/linked").symlink_to("../model-twin")
    for path in tmp_path / "data", tmp_path / "model-twin" / "data":
        normal(rng, 5, 3).tofile(path)
    with pytest.raises(kernelrt.ModelError, match="outside the model's directory"):
        kernelrt.load(
            write_lookup_model(tmp_path / "model" / "m.onnx", (5, 3), location=location.format(root=tmp_path))
        )


@pytest.mark.parametrize(
    ("external_data", "message"),
    [
        ({"location": "absent"}, "does not exist"),
        ({"offset": 8, "length": 60}, "truncated"),
        ({"offset": -4}, "truncated"),
        ({"length": 8}, "holds 8 bytes"),
        ({"offset": "x"}, "corrupt"),
    ],
)
def test_load_rejects_invalid_external_data_entry(external_data, message, rng, tmp_path):
    normal(rng, 5, 3).tofile(tmp_path / "data")
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(write_lookup_model(tmp_path / "m.onnx", (5, 3), **{"location": "data"} | external_data))


def test_save_writes_external_data_for_model_over_inline_limit(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "MAX_INLINE_BYTES", 5000)
    w, v, x = normal(rng, 41, 31), normal(rng, 31, 37), normal(rng, 2, 41)
    graph = KernelGraph()
    graph.output("y", (graph.input("x", "float32", x.shape) @ w @ v).reshape(-1))
    graph.save(path := tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path)
    assert_same(run_kernelrt(path, {"x": x}), [(x @ w @ v).ravel()], atol=1e-4)
    with pytest.raises(kernelrt.UnsupportedError, match="save"):
        graph.to_onnx()
