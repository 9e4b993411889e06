import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import kernelrt
from kernelrt.cli import main
from kernelrt.debug import Dump, compare, dump
from kernelrt.debug.numerics.error_metrics import compute_difference
from kernelrt.debug.numerics.reference_interpreter import ReferenceInterpreter
from kernelrt.device.ipu import IpuOptions
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph
from kernelrt.graph import primitives as P
from tests.debug.numerics import fault_injection
from tests.model_builders import assert_same, ints, model, node, normal

F32 = np.float32


def get_tensor_errors(comparison):
    return {row.tensor: row for row in comparison.tensors}


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "build_model",
    [
        fault_injection.build_dense_model,
        fault_injection.build_convolution_model,
        fault_injection.build_segmented_model,
        fault_injection.build_loop_model,
    ],
)
def test_reference_interpreter_matches_numpy(rng, build_model):
    proto, feeds, tensors = build_model(rng)
    interpreter = ReferenceInterpreter(graph := KernelGraph.from_onnx(proto))
    interpreter.run(graph, feeds)
    assert {key.tensor for key in interpreter.tensors} == tensors.keys()
    by_iteration = {name: x if isinstance(x, list) else [x] for name, x in tensors.items()}
    assert_same([*interpreter.tensors.values()], [by_iteration[key.tensor][key.turn] for key in interpreter.tensors])


@pytest.mark.parametrize("device", ["cpu", ["npu", "cpu"], ["ipu", "cpu"]])
@pytest.mark.parametrize(
    "build_model",
    [
        fault_injection.build_dense_model,
        fault_injection.build_segmented_model,
        fault_injection.build_loop_model,
        fault_injection.build_random_model,
    ],
)
def test_compare_finds_no_fault_in_correct_model(rng, build_model, device):
    proto, feeds = build_model(rng)[:2]
    comparison = compare(proto, feeds, device)
    assert (comparison.culprit, comparison.notes) == (None, ())
    assert {name for each in proto.graph.node for name in each.output} <= get_tensor_errors(comparison).keys()
    assert all(row.own <= comparison.tolerance for row in comparison.tensors)


def test_own_and_accumulated_errors_match_float16_arithmetic(rng):
    proto, feeds, tensors = fault_injection.build_dense_model(rng)
    w, b, v = (onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer)

    def multiply_in_float16(left, right):
        return (left.astype(np.float16).astype(F32) @ right.astype(np.float16).astype(F32)).astype(np.float16)

    result = get_tensor_errors(compare(proto, feeds, "npu"))
    inherited = multiply_in_float16(np.maximum(multiply_in_float16(feeds["x"], w) + b, 0), v)
    assert result["q"].own == pytest.approx(
        compute_relative_error(multiply_in_float16(tensors["h"], v), tensors["q"]), rel=0.02
    )
    assert result["q"].accumulated == pytest.approx(compute_relative_error(inherited, tensors["q"]), rel=0.02)
    assert result["n"].own == 0 < result["n"].accumulated


def test_bisect_identifies_wrong_rewrite(rng, monkeypatch):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    fault_injection.inject_wrong_rewrite(monkeypatch)
    result = compare(proto, feeds, bisect=True)
    assert result.culprit.cause == "fusion"
    assert "Exp_e" in (result.culprit.node, *result.culprit.fused_with)
    assert (result.rewrite.pass_name, result.rewrite.rule) == ("moving signs", "negate_outside")
    assert result.rewrite.nodes == ("Neg_n", "Exp_e")


def test_bisect_identifies_small_error_at_default_tolerance(rng, monkeypatch):
    proto, feeds, _ = fault_injection.build_dense_model(rng)
    fault_injection.inject_wrong_rewrite(monkeypatch, lambda x: 1.001 / P.Elementwise("exp")(x))
    assert compare(proto, feeds, bisect=True).rewrite.error == pytest.approx(1e-3, rel=0.01)


def test_compare_blames_wrong_kernel_but_not_its_readers(rng, monkeypatch, tmp_path):
    proto, feeds, _ = fault_injection.build_loop_model(rng)
    fault_injection.inject_wrong_kernel(monkeypatch, tmp_path)
    result = compare(proto, feeds, bisect=True)
    assert (result.culprit.node, result.culprit.turn, result.culprit.cause) == ("Tanh_t", 0, "node")
    assert (result.culprit.task, result.rewrite, result.remedy) == ("tanh", None, None)
    assert get_tensor_errors(result)["t"].own == pytest.approx(0.002, rel=0.01)
    assert get_tensor_errors(result)["p"].own < 1e-6 < 1e-3 < get_tensor_errors(result)["p"].accumulated
    assert [row.tensor for row in result.tensors if row.problem] == ["t"]
    assert compare(proto, feeds, tolerance=0.01).culprit is None


def test_compare_finds_no_remedy_for_wrong_kernel_on_npu(rng, monkeypatch, tmp_path):
    fault_injection.inject_wrong_kernel(monkeypatch, tmp_path)
    result = compare(*fault_injection.build_norm_model(rng, scale=1), "npu", tolerance=1e-3)
    assert (result.culprit.node, result.remedy) == ("Tanh_y", None)


@pytest.mark.parametrize("on_overflow", ["raise", "saturate"])
def test_compare_identifies_overflow_and_its_remedy(rng, on_overflow):
    proto, feeds = fault_injection.build_norm_model(rng)
    settings = {"precision": "force_fp16", "on_overflow": on_overflow}
    result = compare(proto, feeds, "npu", options=NpuOptions(**settings))
    assert result.culprit.node == "Mul_square"
    assert "overflows float16" in result.culprit.problem
    assert (result.remedy.option, result.remedy.nodes) == (
        "keep_fp32",
        ("Mul_square", "ReduceMean_power", "Sqrt_scale"),
    )
    fixed_output = kernelrt.load(proto, "npu", options=NpuOptions(**settings, keep_fp32=result.remedy.nodes)).run(
        feeds
    )["y"]
    assert (
        compute_relative_error(fixed_output, np.tanh(feeds["x"] / np.sqrt((feeds["x"] ** 2).mean(1, keepdims=True))))
        < 1e-3
    )


@pytest.mark.parametrize("large", ["x", "w"])
@pytest.mark.parametrize(("device", "options"), [("npu", None), ("ipu", IpuOptions(enable_fp16=True))])
def test_compare_blames_matmul_for_overflowing_inputs(rng, device, options, large):
    arrays = {"x": normal(rng, 4, 16), "w": normal(rng, 16, 16), "v": normal(rng, 16, 16)}
    arrays[large] *= F32(1e5)
    nodes = [node("MatMul", "ones v", "p"), node("Mul", "p x", "h"), node("MatMul", "h w", "y")]
    feeds = {"x": arrays.pop("x"), "ones": np.ones((4, 16), F32)}
    result = compare(model(nodes, feeds, "y", arrays), feeds, device, options=options)
    assert result.culprit.node == "MatMul_y"
    assert (result.remedy and result.remedy.nodes) == (("MatMul_y",) if device == "npu" else None)


def test_remedy_covers_device_errors_in_every_layer(rng):
    """A mask added to a negative score overflows, which changes no result but ends each run at its first layer."""
    feeds = {"t0": normal(rng, 4, 8), "keep": np.arange(8) < 5}
    nodes = [node("Where", "keep zero lowest", "mask")]
    for n in range(6):
        nodes += [node("Sub", f"t{n} bias", f"s{n}"), node("Add", f"s{n} mask", f"m{n}")]
        nodes += [node("Softmax", f"m{n}", f"t{n + 1}")]
    proto = model(nodes, feeds, "t6", {"zero": F32(0), "lowest": np.finfo(F32).min, "bias": F32(20)})
    result = compare(proto, feeds, "npu", options=NpuOptions(precision="force_fp16"), tolerance=0.02)
    assert (result.culprit.node, result.culprit.cause) == ("Add_m0", "alarm")
    assert set(result.remedy.nodes) == {each.name for each in nodes if each.op_type in ("Add", "Softmax")}


def test_remedy_for_cancellation_includes_upstream_nodes(rng):
    """A variance as E[x²] - E[x]² is lost in float16, though no node is wrong by itself."""
    x = normal(rng, 8, 64) / 4 + F32(20)
    nodes = [node("Mul", "x x", "square"), node("ReduceMean", "square axes", "power"), node("Exp", "other", "z")]
    nodes += [node("ReduceMean", "x axes", "mean"), node("Mul", "mean mean", "bias"), node("Sub", "power bias", "v")]
    feeds, options = {"x": x, "other": normal(rng, 8, 1)}, NpuOptions(precision="force_fp16")
    proto = model([*nodes, node("Mul", "v z", "y")], feeds, "y", {"axes": ints(1)})
    result = compare(proto, feeds, "npu", options=options)
    assert result.culprit.node == "Sub_v"
    assert (
        {"Sub_v", "Mul_bias", "ReduceMean_mean"}
        <= set(result.remedy.nodes)
        <= {each.name for each in nodes} - {"Exp_z"}
    )
    fixed_session = kernelrt.load(
        proto, "npu", options=NpuOptions(precision="force_fp16", keep_fp32=result.remedy.nodes)
    )
    assert (
        compute_relative_error(fixed_session.run(feeds)["y"], x.var(1, keepdims=True) * np.exp(feeds["other"])) < 0.05
    )


def test_compare_traces_model_nan_to_source_and_ignores_mask(rng):
    feeds = {"x": normal(rng, 4, 8), "keep": np.arange(8) < 5}
    nodes = [node("Where", "keep x lowest", "masked"), node("Softmax", "masked", "p")]
    constants = {"lowest": F32(-np.inf)}
    for device, options in ("cpu", None), ("npu", NpuOptions(precision="force_fp16")):
        assert compare(model(nodes, feeds, "p", constants), feeds, device, options=options).culprit is None
    nodes += [node("Sqrt", "x", "root"), node("Mul", "p root", "y")]
    culprit = compare(model(nodes, feeds, "y", constants), feeds).culprit
    assert (culprit.node, culprit.cause) == ("Sqrt_root", "model")


def test_compare_accepts_error_explained_by_rounding(rng):
    x = normal(rng, 4, 1000)
    nodes = [node("ReduceMean", "x axes", "m"), node("Sub", "x m", "centred"), node("MatMul", "centred w", "y")]
    result = compare(model(nodes, {"x": x}, "y", {"axes": ints(1), "w": np.full((1000, 8), 1e-3, "f4")}), {"x": x})
    assert get_tensor_errors(result)["y"].own > result.tolerance
    assert result.culprit is None


def test_compare_reports_changed_floor_as_note(rng):
    x, w = normal(rng, 64, 32) * 20, normal(rng, 32, 16)
    nodes = [node("MatMul", "x w", "p"), node("Floor", "p", "whole"), node("Sin", "whole", "y")]
    result = compare(model(nodes, {"x": x}, "y", {"w": w}), {"x": x}, "npu")
    assert result.culprit is None
    assert "small errors change the values of 'Floor_whole'" in result.notes[0]


def test_compare_against_another_device(rng):
    proto, feeds = fault_injection.build_norm_model(rng)
    options = NpuOptions(precision="force_fp16")
    assert compare(proto, feeds, "npu", against="cpu", options=options, remedy=False).culprit.node == "Mul_square"
    assert compare(*fault_injection.build_dense_model(rng)[:2], "cpu", against="npu").culprit is None


def test_compare_against_dump_uses_its_inputs_and_rng_state(rng, tmp_path, monkeypatch):
    proto, feeds = fault_injection.build_random_model(rng)
    dump(kernelrt.load(proto), feeds, tmp_path / "noisy", iterations="2-3")
    result = compare(proto, against=tmp_path / "noisy", iteration=3)
    assert (result.culprit, result.output_error) == (None, 0)

    proto, feeds, _ = fault_injection.build_dense_model(rng)
    before = dump(kernelrt.load(proto), feeds, tmp_path / "layers", all=True)
    with pytest.raises(kernelrt.InputError, match="different input 'x'"):
        compare(proto, {"x": -feeds["x"]}, against=before)
    with pytest.raises(kernelrt.InputError, match="no iteration 1"):
        compare(proto, against=before, iteration=1)
    fault_injection.inject_wrong_kernel(monkeypatch, tmp_path)
    assert compare(proto, against=before).culprit.node == "Tanh_y"


def test_compare_against_dump_without_rng_state_finds_no_fault(rng, tmp_path):
    proto, feeds = fault_injection.build_random_model(rng)
    written = dump(kernelrt.load(proto), feeds, tmp_path)
    result = compare(proto, against=Dump(tmp_path, tuple(x for x in written.entries if x.kind != "draws")))
    assert result.culprit is None
    assert "different random numbers" in result.notes[0]


def test_compute_difference_handles_non_finite_empty_and_mismatched_tensors():
    assert compute_difference(F32([np.nan, -np.inf, 3]), F32([np.nan, -np.inf, 4])).error == 0.25
    assert compute_difference(F32([-65504, 3]), F32([-3e38, 4])).error == 0.25
    assert compute_difference(np.array([3e200]), np.array([4e200])).error == pytest.approx(0.25)
    assert compute_difference(np.zeros((0, 2)), np.zeros((0, 2))).error == 0
    assert "NaN or infinite in 1 of 2" in compute_difference(F32([np.inf, 1]), F32([1, 1])).mismatch
    assert "shape [1], not [2]" in compute_difference(F32([1]), F32([1, 1])).mismatch


def test_reference_interpreter_is_accurate_over_long_sum(rng):
    graph, row = KernelGraph(), normal(rng, 8)
    graph.output("y", graph.input("x", "float32", ("rows", 8)).mean(0))
    feeds = {"x": np.tile(row, (50_000, 1))}
    np.testing.assert_allclose(ReferenceInterpreter(graph).run(graph, feeds)[0], row, rtol=1e-6)
    assert compare(graph, feeds).culprit is None


@pytest.mark.parametrize("batch", [1, "batch"])
def test_pooling_over_a_large_image_after_a_stride_is_within_tolerance(batch, rng):
    graph = KernelGraph()
    x = graph.op("Conv", graph.input("x", "float32", (batch, 3, "h", "w")), normal(rng, 16, 3, 1, 1), strides=[2, 2])
    graph.output("y", graph.op("GlobalAveragePool", x))
    assert compare(graph, {"x": np.ones((1, 3, 600, 600), F32)}).culprit is None


def test_compare_and_dump_commands_return_expected_output_and_status(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto, feeds = fault_injection.build_norm_model(rng)
    onnx.save(proto, "m.onnx")
    np.savez("x.npz", **feeds)

    def run_command(line):
        result = CliRunner().invoke(main, line.split())
        return result.exit_code, result.stdout, result.stderr

    status, text, _ = run_command("compare m.onnx -i x.npz -d npu --precision force_fp16")
    assert (status, text.splitlines()[-1][:36]) == (1, "First fault: node 'Mul_square' (Mul)")
    remedy = next(line for line in text.splitlines() if line.startswith("Remedy: ")).removeprefix("Remedy: ")
    assert run_command(f"compare m.onnx -i x.npz -d npu --precision force_fp16 {remedy}")[0] == 0

    status, text, _ = run_command("dump m.onnx -i x.npz --out d --all --json")
    assert (status, len(json.loads(text)["entries"])) == (0, 7)
    status, text, _ = run_command("dump m.onnx -i x.npz --out two --all --nodes Mul,Sqrt --json")
    assert {"Mul", "Sqrt"} == {entry["op_type"] for entry in json.loads(text)["entries"] if entry["kind"] == "result"}
    status, text, _ = run_command("compare m.onnx --against d --json")
    assert (status, json.loads(text)["culprit"], len(json.loads(text)["tensors"])) == (0, None, 6)
    for line in "dump m.onnx --out d", "dump m.onnx --out e --iterations x", "compare m.onnx --against no/such":
        status, text, error_output = run_command(line)
        assert (status, text, error_output.splitlines()[-1][:6]) == (2, "", "error:")
        assert "a bug" not in error_output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"turn": "0"}, "'turn' should be of type int"),
        ({"shape": ["3"]}, "'shape' should be of type"),
        ({"kind": "Result"}, "'kind' should be one of"),
        ({"turn": 1}, "nothing was compared"),
    ],
)
def test_dump_that_matches_no_tensor_is_an_error(tmp_path, change, message):
    feeds = {"x": np.ones(3, F32)}
    dump(kernelrt.load(proto := model([node("Neg", "x", "y")], feeds, "y")), feeds, tmp_path)
    entries = json.loads((index_path := tmp_path / "index.json").read_text())
    index_path.write_text(json.dumps([entry | change if entry["kind"] == "result" else entry for entry in entries]))
    with pytest.raises(kernelrt.InputError, match=message):
        compare(proto, against=tmp_path)
