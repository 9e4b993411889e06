import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.model_builders import model, node, run_onnxruntime


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-5), ("npu", 2e-2), ("ipu", 1e-5)])
def test_run_output_matches_onnxruntime(shell, device, tolerance):
    (summary,) = shell.run_json(f"run model.onnx --inputs inputs.npz --out y.npz --device {device}")["outputs"]
    (expected,) = run_onnxruntime(onnx.load("model.onnx"), {"x": np.load("x.npy")})
    np.testing.assert_allclose(np.load("y.npz")["y"], expected, atol=tolerance)
    statistics = [summary[key] for key in ("min", "mean", "max")]
    np.testing.assert_allclose(statistics, [expected.min(), expected.mean(), expected.max()], atol=tolerance)


def test_saved_inputs_reproduce_the_run(shell):
    shell("run model.onnx --dim batch=5 --seed 3 --save-inputs made.npz --out first.npy")
    shell("run model.onnx --inputs made.npz --out second.pb")
    np.testing.assert_array_equal(np.load("first.npy"), numpy_helper.to_array(onnx.load_tensor("second.pb")))


def test_run_counts_nans_and_infinities(shell):
    shell.save_model(model([node("Log", "x", "y")], {"x": ("float32", [4])}, "y"))
    np.save("x.npy", [-1.0, 0.0, 0.0, 1.0])
    (summary,) = shell.run_json("run other.onnx -i x.npy")["outputs"]
    assert (summary["nans"], summary["infinities"], summary["max"]) == (1, 2, 0)


def test_failed_run_preserves_existing_output_file(shell):
    shell.save_model(model([node("Gather", "table i", "y")], {"i": ("int64", [1])}, "y", {"table": np.arange(99.0)}))
    np.save("i.npy", [99])
    np.save("y.npy", [7])
    assert "index outside" in shell.run_failing("run other.onnx -i i.npy -o y.npy")
    assert np.load("y.npy") == [7]


def test_bench_times_installed_engines_and_reports_missing_ones(shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    result = shell.run_json("bench model.onnx --runs 7 --threads 1 --vs onnxruntime,openvino")
    kernelrt_timing, baseline_timing = result["timings"]
    assert (kernelrt_timing["engine"], baseline_timing["engine"]) == ("kernelrt", "onnxruntime")
    for timing in kernelrt_timing, baseline_timing:
        statistics = [timing[key] for key in ("min", "p50", "p90", "p99", "max")]
        assert timing["runs"] == 7 and statistics == sorted(statistics) and statistics[0] > 0 < timing["first_answer"]
    assert baseline_timing["difference"] < 1e-5 and result["failures"] == {"openvino": "not installed"}
    assert (result["threads"], result["simulated"], result["device_seconds"]) == (1, False, None)


@pytest.mark.parametrize("device", ["npu", "ipu"])
def test_bench_labels_simulated_device(shell, device):
    text = shell(f"bench model.onnx --seconds 0 --device {device}").stdout
    assert "is simulated" in text and "cost model estimates" in text


@pytest.mark.parametrize("suffix", [".textproto", ".onnxtxt", ".json"])
def test_model_in_text_format_runs(shell, suffix):
    shell.save_model(model([node("Neg", "x", "y")], {"x": ("float32", [2])}, "y"), f"text{suffix}")
    np.save("pair.npy", np.float32([1, 2]))
    (output,) = shell.run_json(f"run text{suffix} -i pair.npy")["outputs"]
    assert (output["min"], output["max"]) == (-2, -1)
