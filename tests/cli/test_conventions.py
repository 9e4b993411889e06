"""Tests of the behaviour that all commands share."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import kernelrt
from kernelrt.cli import main
from kernelrt.cli.shared.device_options import parse_device_options
from kernelrt.device.npu import NpuOptions
from tests.model_builders import model, node

COMMANDS = main.list_commands(None)


def test_help_imports_no_heavy_dependency():
    script = """if True:
        import runpy, sys
        sys.argv = ["kernelrt", "--help"]
        try:
            runpy.run_module("kernelrt", run_name="__main__")
        finally:
            assert not {"numpy", "onnx", "llvmlite", "rich", "cffi"} & set(sys.modules)
    """
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(f"\n  {command} " in process.stdout for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_shows_examples_and_json_option(shell, command):
    text = shell(f"{command} --help").stdout
    assert f"Examples:\n    kernelrt {command}" in text and "--json" in text


@pytest.mark.parametrize("package", [kernelrt, kernelrt.debug])
def test_public_names_are_importable_and_not_shadowed_by_modules(package):
    modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    for name in package.__all__:
        assert (name in modules) == isinstance(getattr(package, name), type(sys)), name


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("rn model.onnx", "No such command"),
        ("run", "MODEL"),
        ("run absent.onnx", "absent.onnx does not exist"),
        ("run x.npy", "cannot be parsed as ONNX"),
        ("run hf://owner", "hf://owner/repo/file"),
        ("run model.onnx --device tpu", "unknown device 'tpu'"),
        ("inspect model.onnx --device tpu", "unknown device 'tpu'"),
        ("run model.onnx --dim seq=4", "'seq' matches no size of the model, which has 'batch'"),
        ("run model.onnx --dim batch", "expected NAME=VALUE, such as seq=128"),
        ("run model.onnx --dim batch=-1", "'-1' is not a size"),
        ("run model.onnx --dim batch=99999999999", "at most 4 GiB"),
        ("run model.onnx --dim batch=999999999999999999", "cannot be as large"),
        ("run model.onnx --shape x=2x5", "is float32[batch, 4], and cannot be [2, 5]"),
        ("run model.onnx --shape x=2x4 --dim batch=3", "batch is 2 and cannot be 3"),
        ("run model.onnx -i x.npy --shape x=3x4", "has shape [2, 4], but [3, 4] was requested"),
        ("run model.onnx -i absent.npz", "cannot read absent.npz"),
        ("run model.onnx --precision force_fp16", "cpu has no option precision"),
        ("run model.onnx -d npu --precision half", "must be one of allow_fp32_to_fp16"),
        ("run model.onnx -d npu -O task_by_task=perhaps", "not a valid boolean"),
        ("check model.onnx -d npu --keep-fp32 /no/Such", "no such node"),
        ("run model.onnx --out nowhere/y.npz", "directory nowhere does not exist"),
        ("run model.onnx --out y.csv", "should end in .npz"),
        ("run model.onnx --fetch y --fetch hidden --out y.npy", "can hold one tensor"),
        ("run model.onnx --fetch absent", "no tensor 'absent'"),
        ("bench model.onnx --vs tensorrt", "unknown engine 'tensorrt'"),
        ("inspect model.onnx --stage choosing", "is ambiguous: it matches choosing-winograd"),
        ("inspect model.onnx --stage ir", "requires a task index"),
        ("inspect model.onnx --stage ir --task 99", "got 99"),
        ("inspect model.onnx --stage memory --format dot", "cannot be shown as dot"),
    ],
)
def test_invalid_command_prints_one_line_with_cause(shell, command, cause):
    assert cause in shell.run_failing(command)


def test_internal_error_prints_one_line_unless_debug_is_set(shell, monkeypatch):
    monkeypatch.setattr(kernelrt, "devices", lambda: 1 / 0)
    assert "ZeroDivisionError" in shell("devices", status=2).stderr
    monkeypatch.setenv("KERNELRT_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        shell("devices")


@pytest.mark.parametrize("sizes", ["--shape x=3x4", "--shape x=3,4", "--shape x=3_4", "--dim batch=3", "--dim b=0_3"])
def test_shape_and_dim_options_accept_alternative_syntax(shell, sizes):
    assert shell.run_json(f"run model.onnx {sizes}")["outputs"][0]["shape"] == [3, 3]


@pytest.mark.parametrize("sizes", ["--shape x=2,4,z=2,4", "--shape x=2x4 --shape z=2x4", "--dim n=2,m=4"])
def test_shape_and_dim_options_accept_several_assignments(shell, sizes):
    shell.save_model(model([node("Add", "x z", "y")], dict.fromkeys("xz", ("float32", ["n", "m"])), "y"))
    assert shell.run_json(f"run other.onnx {sizes}")["outputs"][0]["shape"] == [2, 4]


def test_output_path_rejects_fifo(shell):
    os.mkfifo("pipe")
    assert "not a regular file" in shell.run_failing("inspect model.onnx --stage model --out pipe")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize(
    "command",
    [
        "run model.onnx -i inputs.npz --out inputs.npz",
        "run model.onnx -i x=x.npy --out link.npy",
        "run model.onnx -i inputs.npz --save-inputs ./inputs.npz",
        "inspect model.onnx --stage lowered --out model.onnx",
    ],
)
def test_output_path_rejects_model_and_input_files(shell, command):
    Path("link.npy").symlink_to("x.npy")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "this command reads" in shell.run_failing(command)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_missing_input_is_generated_only_with_make_missing(shell):
    shell.save_model(model([node("Add", "x z", "y")], dict.fromkeys("xz", ("float32", ["n", 4])), "y"))
    assert "no --inputs file provides input 'z'" in shell.run_failing("run other.onnx -i inputs.npz")
    assert shell.run_json("run other.onnx -i inputs.npz --make-missing")["outputs"][0]["shape"] == [2, 4]


def test_parse_device_options_converts_to_field_types():
    settings = ["precision=force_fp16", "keep-fp32=a,b", "keep_fp32=c", "task_by_task=yes"]
    expected = NpuOptions(precision="force_fp16", keep_fp32=("a", "b", "c"), task_by_task=True)
    assert parse_device_options(["cpu", "npu"], settings) == expected
    assert parse_device_options(["ipu"], ["enable_fp16=false"]).enable_fp16 is False


@pytest.mark.parametrize("command", ["inspect", "inspect --stage tasks", "inspect --stage model", "run", "check"])
def test_commands_escape_control_characters_in_names(shell, command):
    name = "[bold]\x1b]0;title\x07\x9b2J é"
    shell.save_model(model([helper.make_node("Neg", [name], ["y"], name)], {name: np.ones(4, np.float32)}, "y"))
    text = shell(f"{command} other.onnx").output
    assert r"[bold]\x1b]0;title\x07\x9b2J é" in text and not set(text) & set("\x1b\x07\x9b")


def test_devices_lists_memory_options_and_simulation(shell):
    entries = {entry["name"]: entry for entry in shell.run_json("devices")}
    assert list(entries) == [device.name for device in kernelrt.devices()]
    assert not entries["cpu:0"]["simulated"] and entries["npu-310:7"]["memory"] == 8 << 30
    assert "precision" in entries["npu-910:0"]["options"]
    assert any(line.startswith("npu-310:0-7") and "simulated" in line for line in shell("devices").stdout.splitlines())
