import json
import os

import numpy as np
import pytest
from onnx import TensorProto, helper

import kernelrt
from kernelrt.debug import Dump, dump
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph
from kernelrt.runtime import get_device
from kernelrt.runtime.dump.settings import DumpSettings
from tests.debug.numerics import fault_injection
from tests.model_builders import assert_same, model, node, normal


def load_results(written, iteration=0):
    entries = [entry for entry in written.entries if entry.kind == "result" and entry.iteration == iteration]
    return {entry.tensor: np.load(written.folder / entry.file) for entry in entries}


def assert_tensors_match(dumped, tensors, tolerance=1e-4):
    assert_same(list(dumped.values()), [tensors[name] for name in dumped], tolerance, tolerance)


@pytest.mark.parametrize("device", ["cpu", ["npu", "cpu"], ["ipu", "cpu"]])
@pytest.mark.parametrize(
    ("build_case", "stored"),
    [
        (fault_injection.build_dense_model, "h y"),
        (fault_injection.build_convolution_model, "h y"),
        (fault_injection.build_segmented_model, "p c y"),
    ],
)
def test_dump_contains_stored_tensors_and_leaves_results_bit_identical(rng, tmp_path, device, build_case, stored):
    proto, feeds, tensors = build_case(rng)
    session, tolerance = kernelrt.load(proto, device), 1e-2 if "npu" in device else 1e-4
    expected = session.run(feeds)["y"]
    fused = dump(session, feeds, tmp_path / "fused")
    assert set(stored.split()) <= load_results(fused).keys() == tensors.keys() - set(fused.fused_away)
    assert load_results(fused)["y"].tobytes() == expected.tobytes() == session.run(feeds)["y"].tobytes()
    assert_tensors_match(load_results(fused), tensors, tolerance)
    assert Dump.read(tmp_path / "fused").entries == fused.entries

    everything = load_results(dump(session, feeds, tmp_path / "all", all=True))
    assert everything.keys() == tensors.keys()
    assert_tensors_match(everything, tensors, tolerance)


def test_dumped_run_has_same_tasks_and_memory_plan(rng, tmp_path):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    session = kernelrt.load(proto)
    assert dump(session, feeds, tmp_path).fused_away == ("p", "s", "q", "n", "e")
    normal_run, dumped_run = session.program.list_variants()
    assert str(dumped_run.tasks) == str(normal_run.tasks)
    assert normal_run.segment.scope.rewrite_log is None


def test_dump_copies_tensor_before_its_buffer_is_reused(rng, tmp_path):
    x, w = normal(rng, 16, 16), normal(rng, 16, 16) / 4
    nodes = [node("MatMul", f"t{n} w", f"t{n + 1}") for n in range(8)]
    session = kernelrt.load(model(nodes, {"t0": x}, "t8", {"w": w}))
    dumped = load_results(dump(session, {"t0": x}, tmp_path))
    assert len(set(session.program.list_variants()[-1].tasks.arena.plan.compute_offsets([1024] * 7, max, 0)[0])) == 2
    assert len(dumped) == 8
    assert_tensors_match(dumped, {f"t{n}": x @ np.linalg.matrix_power(w, n) for n in range(1, 9)})


def test_dump_writes_files_for_each_loop_iteration(rng, tmp_path):
    proto, feeds, tensors = fault_injection.build_loop_model(rng)
    written = dump(kernelrt.load(proto), feeds, tmp_path, all=True)
    dumped = {(x.tensor, x.turn): written.load(x) for x in written.entries if x.kind == "result"}
    expected = {(name, iteration): x for name, values in tensors.items() for iteration, x in enumerate(values)}
    assert dumped.keys() == expected.keys()
    assert_tensors_match(dumped, expected)


def test_dump_includes_host_tensors(tmp_path):
    feeds = {"a": np.array(["x y", "z"], object), "b": np.array(["!", " é"], object)}
    nodes = [node("StringConcat", "a b", "joined"), node("StringSplit", "joined", "words count")]
    dumped = load_results(dump(kernelrt.load(model(nodes, feeds, "count")), feeds, tmp_path))
    assert (dumped["joined"].tolist(), dumped["count"].tolist()) == (["x y!", "z é"], [2, 2])


@pytest.mark.parametrize("on_overflow", ["raise", "saturate"])
def test_raw_dump_uses_device_layout_and_dtype(rng, tmp_path, on_overflow):
    proto, feeds, tensors = fault_injection.build_convolution_model(rng)
    session = kernelrt.load(proto, "npu", options=NpuOptions(on_overflow=on_overflow))
    written = dump(session, feeds, tmp_path, nodes="Sigmoid", format="raw")
    entry = written.entries[-1]
    assert (entry.layout, entry.stored_dtype, entry.shape) == ("NC1HWC0", "float16", (2, 20, 6, 5))
    padded = np.pad(tensors["h"], [(0, 0), (0, 12), (0, 0), (0, 0)])
    expected = padded.reshape(2, 2, 16, 6, 5).transpose(0, 1, 3, 4, 2).astype(np.float16)
    assert_same([written.load(entry)], [expected], 1e-2, 1e-3)


def test_dump_selects_nodes_inputs_and_iterations(rng, tmp_path):
    proto, feeds, tensors = fault_injection.build_dense_model(rng)
    session = kernelrt.load(proto)
    written = dump(session, feeds, tmp_path, nodes=["MatMul_[q]"], tensors="inputs", iterations="0|3-4")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "3", "4", "index.json"]
    read = [(x.kind, x.tensor) for x in written.entries if x.iteration == 3 and x.input_of == ("MatMul_q",)]
    assert read == [("weight", "v"), ("result", "h")]
    assert_tensors_match(load_results(written, 4), tensors)
    with pytest.raises(kernelrt.InputError, match="matches 'Sofmax'"):
        dump(session, feeds, tmp_path / "other", nodes="Sofmax")
    with pytest.raises(kernelrt.InputError, match=r"already has an index\.json"):
        dump(session, feeds, tmp_path)
    assert Dump.read(tmp_path).entries == written.entries


def test_dump_sanitises_node_names_in_file_names(tmp_path):
    names = ["../../up", "/etc/x", "a/b", "a_b", "A_B", "CON", "é" * 5000, "é" * 5001, "nul\0", ".", "$(x) *\n"]
    nodes = [helper.make_node("Add", [f"{n}", "one"], [f"{n + 1}"], name) for n, name in enumerate(names)]
    proto = model(nodes, {"0": np.zeros(3, np.float32)}, str(len(names)), {"one": np.float32(1)})
    written = dump(kernelrt.load(proto), {"0": np.zeros(3, np.float32)}, tmp_path / "a" / "b", all=True)
    files = [path for path in tmp_path.rglob("*.npy") if path.parent == tmp_path / "a" / "b" / "0"]
    assert len({path.name.casefold() for path in files}) == len(names) + 1 == len([*tmp_path.rglob("*.npy")])
    assert max(len(path.name.encode()) for path in files) < 128
    assert {x.node: written.load(x)[0] for x in Dump.read(written.folder).entries[1:]} == {
        name: n + 1 for n, name in enumerate(names)
    }


def test_dump_widens_dtype_that_npy_cannot_store(rng, tmp_path):
    x = normal(rng, 7)
    session = kernelrt.load(model([node("Cast", "x", "y", to=TensorProto.BFLOAT16)], {"x": x}, "y"))
    written = dump(session, {"x": x}, tmp_path)
    assert_same([load_results(written)["y"]], [x], 2**-8, 0)
    assert written.load(written.entries[-1]).tobytes() == session.run({"x": x})["y"].tobytes()


def test_dump_of_failed_run_contains_earlier_tensors(rng, tmp_path):
    proto, feeds = fault_injection.build_norm_model(rng)
    with pytest.raises(kernelrt.DeviceError, match="Mul_square"):
        dump(kernelrt.load(proto, "npu", options=NpuOptions(precision="force_fp16")), feeds, tmp_path, all=True)
    assert [entry.tensor for entry in Dump.read(tmp_path).entries] == ["x", "a"]


# ---- KERNELRT_DUMP


def enable_dump(monkeypatch, directory, encoding="utf-8", newline="\n", **settings):
    file = directory / "réglages 设置.json"
    file.write_text(json.dumps(settings, indent=1, ensure_ascii=False), encoding, newline=newline)
    monkeypatch.setenv("KERNELRT_DUMP", str(file))


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n")]
)
def test_settings_file_is_read_in_any_supported_encoding(rng, tmp_path, monkeypatch, encoding, newline):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    runs = [{"x": feeds["x"][:n]} for n in range(1, 6)]
    expected = [kernelrt.load(proto).run(each)["y"].tobytes() for each in runs]
    enable_dump(monkeypatch, tmp_path, encoding, newline, path="données/转储", iterations="0|2-3", nodes=["Tanh"])
    session = kernelrt.load(proto)
    assert [session.run(each)["y"].tobytes() for each in runs[:3]] == expected[:3]
    assert [session.submit(each).result()["y"].tobytes() for each in runs[3:]] == expected[3:]
    written = Dump.read(tmp_path / "données" / "转储" / "main.0")
    dumped = {x.iteration: written.load(x).tobytes() for x in written.entries if x.tensor == "y"}
    assert dumped == {n: expected[n] for n in (0, 2, 3)}


def test_dump_does_not_change_random_sequence(rng, tmp_path, monkeypatch):
    proto, feeds = fault_injection.build_random_model(rng)
    session = kernelrt.load(proto, seed=3)
    expected = [session.run(feeds)["y"].tobytes() for _ in range(3)]
    enable_dump(monkeypatch, tmp_path, path="dump", iterations=1)
    session = kernelrt.load(proto, seed=3)
    assert [session.run(feeds)["y"].tobytes() for _ in range(3)] == expected
    assert load_results(Dump.read(tmp_path / "dump" / "main.0"), 1)["y"].tobytes() == expected[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dump_creates_directory_per_session_and_process(rng, tmp_path, monkeypatch):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    enable_dump(monkeypatch, tmp_path, path="dump", net_name="../net")
    for session in kernelrt.load(proto), kernelrt.load(proto):
        session.run(feeds)
    if not (child := os.fork()):
        try:
            session.run(feeds)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert {path.name: len(Dump.read(path).entries) for path in (tmp_path / "dump").iterdir()} == {
        f"net.{n}": 3 for n in range(3)
    }


@pytest.mark.parametrize("name", ["yolo-v8.1", "检测", "сеть", "हिंदी"])
def test_dump_preserves_non_ascii_net_name(name, rng, tmp_path, monkeypatch):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    enable_dump(monkeypatch, tmp_path, path="dump", net_name=name)
    kernelrt.load(proto).run(feeds)
    assert [os.fsencode(path.name) for path in (tmp_path / "dump").iterdir()] == [f"{name}.0".encode()]


def test_dump_warns_about_unmatched_and_fused_nodes(rng, tmp_path, monkeypatch):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    enable_dump(monkeypatch, tmp_path, path="dump", nodes=["Neg", "Conv"])
    with pytest.warns(match="matches nothing with 'Conv'"):
        session = kernelrt.load(proto)
    with pytest.warns(match="""like 'n'; set "all": true"""):
        session.run(feeds)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"path": "d", "iteration": "0"}', "no dump setting 'iteration' .did you mean 'iterations'"),
        ('{"path": "d", "iterations": "8-5"}', "'iterations' is '8-5'"),
        ('{"path": "d", "iterations": true}', "'iterations' is True"),
        ('{"path": "d", "iterations": -1}', "'iterations' is -1"),
        ('{"path": "d", "nodes": [1]}', "'nodes' is"),
        ('{"path": "d", "tensors": 2}', "'tensors' is 2"),
        ('{"path": "d", "format": ["raw"]}', "'format' is"),
        ('{"path": "d", "all": "false"}', "'all' is 'false'"),
        ('{"path": "d", "net_name": null}', "'net_name' is None"),
        ('{"path": "d", "path": "e"}', "'path' is given twice"),
        ('{"path": 3}', "'path' is 3"),
        ("{}", "'path' is missing"),
        ("[]", "must be an object"),
        ('{"path": "C:\\dump"}', "not JSON.*line 1"),
        ('{"path": "é"}', "UTF-8 or UTF-16"),
    ],
)
def test_load_names_invalid_dump_setting(rng, tmp_path, monkeypatch, text, message):
    (tmp_path / "s.json").write_text(text, "cp1252")
    monkeypatch.setenv("KERNELRT_DUMP", str(tmp_path / "s.json"))
    with pytest.raises(kernelrt.InputError, match=message):
        kernelrt.load(fault_injection.build_dense_model(rng)[0])


def test_has_iteration_matches_union_of_ranges(rng):
    for _ in range(50):
        ranges = np.sort(rng.integers(0, 30, (3, 2)))
        settings = DumpSettings("d", iterations="|".join(str(a) if a == b else f"{a}-{b}" for a, b in ranges))
        assert set(filter(settings.has_iteration, range(40))) == {n for a, b in ranges for n in range(a, b + 1)}


# ---- The runtime layer


@pytest.mark.parametrize("device", ["cpu", "npu", "ipu"])
def test_dump_data_writes_same_files_as_session_dump(rng, tmp_path, monkeypatch, device):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    dump(kernelrt.load(proto, device), feeds, tmp_path / "session")
    enable_dump(monkeypatch, tmp_path, path="environment")
    graph, runtime = KernelGraph.from_onnx(proto), get_device(device)
    runtime.load_task(runtime.gen_task(graph))
    with pytest.raises(kernelrt.DeviceError, match="call run_task first"):
        runtime.dump_data(graph, tmp_path / "runtime")
    x = runtime.to_device(feeds["x"])
    y = runtime.run_task(graph, {"x": x})["y"]
    assert load_results(runtime.dump_data(graph, tmp_path / "runtime"))["y"].tobytes() == y.to_host().tobytes()
    runtime.unload_task(graph)

    def read_files(directory):
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}

    assert (
        read_files(tmp_path / "runtime")
        == read_files(tmp_path / "session")
        == read_files(tmp_path / "environment" / "main.0")
    )


def test_dump_data_replays_random_numbers_of_latest_run(rng, tmp_path):
    proto, feeds = fault_injection.build_random_model(rng)
    graph, runtime = KernelGraph.from_onnx(proto), get_device("cpu")
    runtime.load_task(runtime.gen_task(graph))
    expected = []
    for _ in range(2):
        expected.append(runtime.run_task(graph, feeds)["y"].to_host().tobytes())
        runtime.dump_data(graph, tmp_path)
    assert [load_results(Dump.read(tmp_path), n)["y"].tobytes() for n in range(2)] == expected
    assert expected[0] != expected[1]
