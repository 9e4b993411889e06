import numpy as np
from onnx import TensorProto, helper

from tests.model_builders import ints, model, node, normal


def list_blockers(result):
    return sorted((blocker["kind"], *blocker["nodes"]) for blocker in result["obstacles"])


def build_model_with_blockers(rng):
    """Build a model in which each branch has a different blocker on an accelerator. The last needs 64 GiB."""
    nodes = [
        node("Mystery", "x", "a", domain="acme"),
        node("Relu", "a", "behind"),
        node("Riddle", "behind", "b", domain="acme"),
        node("Cast", "x", "c", to=TensorProto.DOUBLE),
        node("NonZero", "x", "d"),
        node("MatMul", "x wrong", "e"),
        node("Transpose", "x", "f", perm=[0, 0]),
        node("Expand", "x huge", "g"),
    ]
    constants = {"wrong": normal(rng, 5, 2), "huge": ints(2**32, 1, 4)}
    return model(nodes, {"x": ("float32", [1, 4])}, "b c d e f g", constants, domains={"acme": 1})


def test_check_reports_all_blockers_together(shell, rng):
    shell.save_model(build_model_with_blockers(rng))
    result = shell.run_json("check other.onnx --device npu-310 --keep-fp32 Relu_behind", status=1)
    assert list_blockers(result) == [
        ("dtype", "Cast_c"),
        ("memory",),
        ("node", "MatMul_e"),
        ("node", "Transpose_f"),
        ("operator", "Mystery_a"),
        ("operator", "Riddle_b"),
        ("placement", "NonZero_d"),
    ]
    assert not result["ok"] and "(1)" in result["unchecked"][0]
    text = shell("check other.onnx --device npu-310", status=1).stdout
    assert all(part in text for part in ("acme.Mystery", "float64", "'NonZero_d'", "no memory", "7 obstacles"))


def test_check_accepts_fallback_to_later_device(shell):
    shell.save_model(model([node("Relu", "x", "r"), node("NonZero", "r", "y")], {"x": ("float32", ["n"])}, "y"))
    result = shell.run_json("check other.onnx --device npu,cpu")
    assert result["ok"] and list(result["fallbacks"].values()) == [["NonZero_y"]]
    assert [(usage["device"], usage["nodes"]) for usage in result["shares"]] == [("npu-910:0", 1), ("cpu:0", 1)]


def test_check_reports_memory_blocker_only_at_large_size(shell):
    nodes = [node("Transpose", "x", "t"), node("MatMul", "x t", "y")]
    shell.save_model(model(nodes, {"x": ("float32", ["n", 4])}, "y"))
    assert shell.run_json("check other.onnx --device ipu --dim n=8")["ok"]
    assert list_blockers(shell.run_json("check other.onnx --device ipu --dim n=40000", status=1)) == [("memory",)]


def test_check_reports_overflow_unless_node_is_kept_fp32(shell):
    shell.save_model(model([node("Mul", "x x", "y")], {"x": ("float32", [4])}, "y"))
    np.save("x.npy", np.full(4, 300.0))
    command = "check other.onnx -i x.npy --device npu --precision force_fp16"
    (blocker,) = shell.run_json(command, status=1)["obstacles"]
    assert blocker["kind"] == "run" and "Mul_y" in blocker["message"]
    assert "No obstacles" in shell(f"{command} --keep-fp32 Mul_y").stdout


def test_check_reports_missing_operator_despite_unknown_input_rank(shell):
    proto = model([node("Mystery", "x", "y", domain="acme")], {}, "y", domains={"acme": 1})
    proto.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, None))
    shell.save_model(proto)
    result = shell.run_json("check other.onnx", status=1)
    assert list_blockers(result) == [("operator", "Mystery_y")] and "--shape" in result["unchecked"][0]


def test_check_reports_unsupported_dtype(shell):
    inputs = {"x": ("complex64", [3]), "z": ("float32", [3])}
    shell.save_model(model([node("Add", "x x", "y"), node("Neg", "z", "w")], inputs, "y w"))
    assert list_blockers(shell.run_json("check other.onnx", status=1)) == [("dtype", "Add_y")]


def test_check_reports_run_failure_only_for_provided_inputs(shell):
    shell.save_model(model([node("Split", "x sizes", "a b")], {"x": ("float32", [7]), "sizes": ("int64", [2])}, "a b"))
    assert "needs real inputs" in shell.run_json("check other.onnx")["unchecked"][0]
    np.savez("wrong.npz", x=np.ones(7), sizes=[3, 3])
    assert list_blockers(shell.run_json("check other.onnx -i wrong.npz", status=1)) == [("run",)]
