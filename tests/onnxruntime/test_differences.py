"""Tests of where kernelrt.onnxruntime extends ONNX Runtime's behaviour, or rejects an unsupported feature."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import kernelrt
import kernelrt.onnxruntime as ort
from kernelrt.onnxruntime.capi import onnxruntime_pybind11_state as state
from tests.model_builders import assert_same, model, node

X = np.arange(6, dtype=np.float32).reshape(3, 2)
MODEL = model([node("Add", "x w", "y")], {"x": ("f4", ["n", 2])}, "y", {"w": X[1]}).SerializeToString()


def test_pickled_session_keeps_options_and_runs_without_model_file(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    session = ort.InferenceSession(tmp_path / "m.onnx", ort.SessionOptions(intra_op_num_threads=3))
    session.run(None, {"x": X})
    data = pickle.dumps((session, ort.RunOptions()))
    (tmp_path / "m.onnx").unlink()
    restored, options = pickle.loads(data)
    assert_same(restored.run(["y"], {"x": X}, options), [X + X[1]])
    assert (
        restored.get_session_options().intra_op_num_threads
        == restored.kernelrt_session.program.device_context.thread_pool.thread_count
        == 3
    )


def test_inference_session_runs_on_current_device():
    with kernelrt.use_device("npu"):
        session = ort.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    assert session.kernelrt_session.program.device_context.memory.device.startswith("npu")
    assert_same(session.run(None, {"x": X}, ort.RunOptions()), [X + X[1]])


def test_set_seed_makes_random_operators_repeatable(monkeypatch):
    monkeypatch.setattr("kernelrt.onnxruntime.environment.settings.seed", None)
    data = model([node("RandomUniformLike", "x", "y")], {"x": X}, "y").SerializeToString()

    def sample_uniform():
        return ort.InferenceSession(data).run(None, {"x": X})[0].tolist()

    assert sample_uniform() != sample_uniform()
    ort.set_seed(1)
    assert sample_uniform() == sample_uniform()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda options: setattr(options, "optimized_model_filepath", "m.ort"), "ORT format"),
        (lambda options: options.add_session_config_entry("ep.context_enable", "1"), "EP context"),
        (lambda options: options.register_custom_ops_library("ops.so"), "custom operators"),
    ],
)
def test_unsupported_session_option_raises_not_implemented(change, message):
    with pytest.raises(state.NotImplemented, match=message):
        change(options := ort.SessionOptions())
        ort.InferenceSession(MODEL, options)


def test_end_profiling_events_match_onnxruntime(tmp_path):
    def summarise_profile(engine):
        options = engine.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = engine.InferenceSession(MODEL, options)
        for feed in X, X.tolist(), engine.OrtValue.ortvalue_from_numpy(X):
            assert_same(session.run(None, {"x": feed}), [X + X[1]])
        assert session.get_profiling_start_time_ns() > 0
        events = json.loads(Path(session.end_profiling()).read_text())
        assert_same(session.run(None, {"x": X}), [X + X[1]])
        assert all(event["dur"] >= 0 for event in events)
        kernels = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
        runs = sum((event["cat"], event["name"]) == ("Session", "model_run") for event in events)
        return runs, {(kernel["op_name"], kernel["provider"]) for kernel in kernels}

    assert summarise_profile(onnxruntime) == summarise_profile(ort) == summarise_profile(ort)
    assert len([*tmp_path.iterdir()]) == 3


def test_optimized_model_filepath_cannot_overwrite_model(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(MODEL)
    with pytest.raises(state.InvalidArgument, match="overwrite"):
        ort.InferenceSession(path, ort.SessionOptions(optimized_model_filepath=str(path)))
    assert path.read_bytes() == MODEL


def test_inference_session_rejects_real_onnxruntime_options():
    with pytest.raises(TypeError, match="must come from kernelrt"):
        ort.InferenceSession(MODEL, onnxruntime.SessionOptions())


@pytest.mark.parametrize("providers", [[3], [("CPUExecutionProvider", 3)], {"CPUExecutionProvider"}])
def test_inference_session_rejects_malformed_providers(providers):
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(MODEL, providers=providers)


def test_onnxruntime_errors_subclass_kernelrt_errors():
    with pytest.raises(kernelrt.UnsupportedError, match="Unheard"):
        ort.InferenceSession(model([node("Unheard", "x", "y")], {"x": X}, "y").SerializeToString())
    with pytest.raises(kernelrt.InputError, match=r"'x' should be float32\[n, 2\]"):
        ort.InferenceSession(MODEL).run(None, {"x": [[1, 2], [3]]})


@pytest.mark.parametrize("output_name", ["w.data", "link.bin", "w"])
@pytest.mark.parametrize("replaces_weight", [False, True])
def test_external_data_is_never_overwritten(tmp_path, output_name, replaces_weight):
    proto = onnx.load_from_string(MODEL)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    (tmp_path / "link.bin").symlink_to("w.data")
    options = ort.SessionOptions(optimized_model_filepath=str(tmp_path / output_name))
    if replaces_weight:
        options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(X[0])])
    with pytest.raises(state.InvalidArgument, match="overwrite"):
        ort.InferenceSession(tmp_path / "m.onnx", options)
    assert (tmp_path / "w.data").read_bytes() == X[1].tobytes()


def test_default_cache_holds_no_weights(rng, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRT_CACHE_DIR", str(tmp_path / "cache"))
    table = rng.random((1000, 64), np.float32)
    onnx.save(model([node("Gather", "w i", "y")], {"i": ("i8", ["n"])}, "y", {"w": table}), tmp_path / "m.onnx")
    assert_same(ort.InferenceSession(tmp_path / "m.onnx").run(None, {"i": [1]}), [table[1:2]])
    contents = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert not any(table[1].tobytes() in content for content in contents)
    assert sum(map(len, contents)) < table.nbytes


@pytest.mark.parametrize(
    "use_feature",
    [
        ort.LoraAdapter,
        lambda: ort.AdapterFormat.read_adapter("adapter.onnx_adapter"),
        lambda: ort.ModelCompiler(ort.SessionOptions(), MODEL),
        lambda: ort.SparseTensor.sparse_coo_from_numpy([3], X[0], np.arange(2), ort.OrtDevice.make("cpu", 0)),
        lambda: ort.register_execution_provider_library("provider", "provider.so"),
    ],
)
def test_unsupported_feature_raises_not_implemented(use_feature):
    with pytest.raises(state.NotImplemented, match="kernelrt"):
        use_feature()


def test_read_only_capsule_stays_read_only():
    (array := X.copy()).setflags(write=False)
    assert not ort.OrtValue.from_dlpack(array.__dlpack__(max_version=(1, 0))).numpy().flags.writeable
