import itertools
import re
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import onnx
import pytest
from onnx import helper

from kernelrt import debug
from tests.model_builders import graph, model, node, normal, run_onnxruntime


def build_segmented_model(rng):
    """Build a model with three segments and a loop body."""
    carried = {"iteration": np.int64(0), "go": np.bool_(True), "state": ("float32", ["m"])}
    body = graph([node("Identity", "go", "again"), node("Neg", "state", "next")], carried, "again next")
    nodes = [
        node("NonZero", "x", "where"),
        node("Cast", "where", "floats", to=onnx.TensorProto.FLOAT),
        node("Reshape", "floats flat", "row"),
        node("Loop", "trip_count _ row", "last", body=body),
        node("Exp", "last", "y"),
    ]
    return model(nodes, {"x": normal(rng, 6)}, "y", {"flat": [-1], "trip_count": 1000})


def test_inspect_summary_counts_operators_parameters_and_flops(shell, rng):
    shell.save_model(
        model([node("MatMul", "x w", "y")], {"x": ("float32", ["n", 24])}, "y", {"w": normal(rng, 24, 32)})
    )
    summary = shell.run_json("inspect other.onnx --dim n=5")
    assert summary["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["n", 32]}]
    assert (summary["operators"], summary["parameters"], summary["weight_bytes"]) == ({"MatMul": 1}, 768, 3072)
    assert summary["cost"]["flops"] == 2 * 5 * 24 * 32
    assert "7.68 kFLOP" in shell("inspect other.onnx --dim n=5").stdout


def test_inspect_describes_model_that_cannot_run(shell):
    shell.save_model(
        model([node("Mystery", "x", "y", domain="acme")], {"x": ("float32", [2])}, "y", domains={"acme": 1})
    )
    summary = shell.run_json("inspect other.onnx")
    assert summary["operators"] == {"acme.Mystery": 1} and "lacks" in summary["problem"]
    assert "y = Mystery(x)" in shell("inspect other.onnx --stage model").stdout
    assert "lacks" in shell.run_failing("inspect other.onnx --stage tasks")


def test_inspect_stage_shows_result_of_pass(shell, rng):
    shell.save_model(model([node("Softmax", "x", "y")], {"x": normal(rng, 2, 8)}, "y"))
    stages = shell.run_json("inspect other.onnx --stage list")
    before, after = (
        {display_node["op"] for display_node in shell.run_json(f"inspect other.onnx --stage {stage}")["nodes"]}
        for stage in (stages.index("decomposing-softmax") - 1, "softmax")
    )
    assert before == {"Input", "Softmax", "Output"} and "exp" in after and "Softmax" not in after


@pytest.mark.parametrize("device", ["cpu", "npu,cpu", "ipu,cpu"])
@pytest.mark.parametrize("is_segmented", [False, True])
def test_show_renders_every_stage_in_every_format(shell, rng, device, is_segmented):
    inspection = debug.inspect(build_segmented_model(rng) if is_segmented else "model.onnx", device=device.split(","))
    node_name = "Exp_y" if is_segmented else "/second/Gemm"
    assert inspection.summary.problem is None and inspection.summary.cost.segments > 2 * is_segmented
    for stage in inspection.stages[1:-2]:
        assert node_name in inspection.show(stage)
        exported = onnx.ModelProto.FromString(inspection.show(stage, "onnx"))
        onnx.checker.check_model(exported)
        assert any(node_name.encode() in attribute.strings for n in exported.graph.node for attribute in n.attribute)
        dot = inspection.show(stage, "dot")
        assert {*re.findall(r"\bn\d+\b", dot)} == {*re.findall(r"(?m)^  (n\d+) \[", dot)}
    task_indices = re.findall(r"(\d+)  \w+: \w+\[", inspection.show("tasks"))
    assert [*map(int, task_indices)] == [*range(inspection.summary.cost.tasks)]


def test_inspect_infers_format_from_output_suffix(shell):
    shell("inspect model.onnx --stage tasks --out tasks.onnx")
    shell("inspect model.onnx --stage model --out same.onnx")
    assert onnx.load("tasks.onnx").graph.node[-1].op_type == "Output"
    same, original = (run_onnxruntime(onnx.load(x), {"x": np.load("x.npy")}) for x in ("same.onnx", "model.onnx"))
    np.testing.assert_array_equal(same, original)


def test_memory_stage_has_no_overlapping_live_tensors(shell):
    allocations = shell.run_json("inspect model.onnx --stage memory --dim batch=7 --device npu")["tensors"]
    assert any(allocation["type"] == "float32[7, 16]" and allocation["nbytes"] == 448 for allocation in allocations)
    for a, b in itertools.combinations(allocations, 2):
        if a["first_task"] < b["last_task"] and b["first_task"] < a["last_task"]:
            assert a["offset"] + a["nbytes"] <= b["offset"] or b["offset"] + b["nbytes"] <= a["offset"]


def test_ir_stage_of_kernel_and_callees_is_valid_llvm(shell):
    heading, *modules = re.split(r"(?m)^; \w+$", shell("inspect model.onnx --stage ir --task 0").stdout)
    assert "/first/Gemm" in heading and len(modules) > 1
    for text in modules:
        llvm.parse_assembly(text).verify()


def test_dot_output_escapes_node_names():
    name = 'a"]; evil [x="\\N&lt;\n'
    proto = model([helper.make_node("Neg", ["x"], ["y"], name)], {"x": np.ones(2, np.float32)}, "y")
    dot = debug.inspect(proto, compile=False).show("model", "dot")
    assert "evil" in dot and "evil" not in re.sub(r'"(?:[^"\\]|\\.)*"', "", dot) and r"\\N&amp;lt;\\n" in dot


@pytest.mark.parametrize("suffix", [".onnx", ".dot", ".txt"])
def test_written_stages_omit_small_weights(shell, suffix):
    weights = {"w": np.arange(8, dtype="f4").reshape(4, 2) + 700.125, "b": np.float32([800.125, 801.125])}
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "sum"), node("Mul", "sum gain", "y")]
    shell.save_model(model(nodes, {"x": ("f4", [3, 4])}, "y", weights | {"gain": np.float32(900.375)}))
    for stage in "lowered", "simplifying", "tasks":
        shell(f"inspect other.onnx --stage {stage} --out stage{suffix}")
        content = Path(f"stage{suffix}").read_bytes()
        assert b".125" not in content and not any(weight.tobytes() in content for weight in weights.values())
        assert suffix == ".txt" or b"900.375" not in content


@pytest.mark.parametrize("stage", ["model", "lowered", "tasks", "memory", "ir --task 0"])
def test_written_text_escapes_control_characters(shell, stage):
    nodes = [helper.make_node("MatMul", ["x", "x"], ["t"], "\x1b[31m\x9b\u202e"), node("MatMul", "t t", "y")]
    shell.save_model(model(nodes, {"x": ("f4", [4, 4])}, "y"))
    shell(f"inspect other.onnx --stage {stage} --out stage.txt")
    text = Path("stage.txt").read_text()
    assert text.replace("\n", "").isprintable() and r"\x1b[31m" in text
