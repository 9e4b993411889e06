"""`kernelrt profile` and `kernelrt report`."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper

from kernelrt.cli import main
from kernelrt.debug.performance import roofline
from tests.model_builders import model, node, normal


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "[red]\x1b[2Jproduct"), node("Softmax", "h", "y")]
    weights = {"w": normal(np.random.default_rng(0), 32, 16)}
    onnx.save(model(nodes, {"x": ("float32", ["rows", 32])}, "y", weights), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def invoke_command(line, status=0):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize("device", ["cpu", "npu", "ipu-gc200"])
def test_profile_prints_escaped_names_and_estimates_for_simulated_devices(device):
    text = invoke_command(f"profile model.onnx --all --device {device}").stdout
    assert r"[red]\x1b[2Jproduct" in text
    assert "outside kernels" in text
    assert ("estimate" in text) == (device != "cpu")


def test_profile_prints_json_and_writes_trace(working_directory):
    result = json.loads(invoke_command("profile model.onnx --dim rows=7 --repeats 3 --json --trace trace.json").stdout)
    product = next(task for task in result["tasks"] if task["operator"] == "MatMul")["measured"]
    assert product["flops"] == 2 * 7 * 32 * 16
    assert product["gflops_per_second"] == pytest.approx(product["flops"] / product["seconds"] / 1e9)
    task_seconds = sum(task["measured"]["seconds"] for task in result["tasks"])
    assert task_seconds + result["outside_seconds"] == pytest.approx(result["accounted_seconds"])
    assert result["run_seconds"] == sorted(result["repeat_seconds"])[1]
    assert len(result["repeat_seconds"]) == 3
    assert json.loads((working_directory / "trace.json").read_text(encoding="utf-8"))["traceEvents"]


def test_report_measures_host_peak_rates(working_directory, monkeypatch):
    monkeypatch.setattr(roofline, "BANDWIDTH_MEBIBYTES", 2)
    roofline.measure_host_peak_rates.cache_clear()
    assert json.loads(invoke_command("report model.onnx --threads 1 --out r.html --json").stdout)["report"] == "r.html"
    assert "measured on this host with 1 thread," in (working_directory / "r.html").read_text(encoding="utf-8")
    roofline.measure_host_peak_rates.cache_clear()


@pytest.mark.parametrize("command", ["profile model.onnx --trace", "report model.onnx --out"])
def test_profile_and_report_do_not_overwrite_model(command, working_directory):
    before = (working_directory / "model.onnx").read_bytes()
    assert "is a file that this command reads" in invoke_command(f"{command} model.onnx", status=2).stderr
    assert (working_directory / "model.onnx").read_bytes() == before
