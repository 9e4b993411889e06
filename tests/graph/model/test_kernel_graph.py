import operator

import numpy as np
import onnx
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from tests.model_builders import assert_same, model, node, normal, run_kernelrt, run_onnxruntime
from tests.model_builders import graph as build_onnx_graph


def build_example_graph(rng):
    graph, w = KernelGraph(), normal(rng, 4, 6)
    x = graph.input("x", "float32", ("batch", 4))
    hidden = graph.op("Relu", 1 - x @ w / 2)
    left, right = graph.op("Split", hidden, outputs=2, axis=1, num_outputs=2)
    graph.output("y", graph.op("Softmax", left * right**2).transpose().sum(1))
    graph.output("positive", (-x).reshape(-1) < 0)

    def compute_expected(x):
        left, right = np.split(np.maximum(1 - x @ w / 2, 0), 2, 1)
        weights = np.exp(left * right**2 - (left * right**2).max(1, keepdims=True))
        return [(weights / weights.sum(1, keepdims=True)).sum(0), x.ravel() > 0]

    return graph, compute_expected


def test_graph_built_with_python_operators_matches_numpy(rng):
    (graph, compute_expected), x = build_example_graph(rng), normal(rng, 5, 4)
    assert_same(run_kernelrt(graph, {"x": x}), compute_expected(x))


def test_save_writes_onnx_that_checker_and_onnxruntime_accept(rng, tmp_path):
    (graph, compute_expected), x = build_example_graph(rng), normal(rng, 5, 4)
    graph.save(tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert_same(run_onnxruntime(saved, {"x": x}), compute_expected(x))
    assert_same(run_kernelrt(tmp_path / "model.onnx", {"x": x}), compute_expected(x))
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_str_lists_signature_and_nodes(rng):
    text = str(build_example_graph(rng)[0])
    assert text.startswith("graph main(x: float32[batch, 4]):")
    assert "= MatMul(x, constant:0)" in text


def test_builder_rejects_dtype_mismatch_unknown_operator_and_duplicate_name():
    graph = KernelGraph()
    x, count = graph.input("x", "float32", (2,)), graph.input("count", "int64", (2,))
    with pytest.raises(kernelrt.ModelError, match="Add of float32, int64"):
        x + count
    with pytest.raises(kernelrt.UnsupportedError, match="Frobnicate"):
        graph.op("Frobnicate", x)
    with pytest.raises(kernelrt.ModelError, match="already has a tensor named 'x'"):
        graph.output("x", x)


def build_graph(build_output, dtype):
    graph = KernelGraph()
    graph.output("y", build_output(graph.input("x", dtype, ("n",))))
    return graph


def assert_saved_graph_matches(graph, feeds, expected):
    saved = graph.to_onnx()
    onnx.checker.check_model(saved, full_check=True)
    for outputs in run_kernelrt(graph, feeds), run_kernelrt(saved, feeds), run_onnxruntime(saved, feeds):
        assert_same(outputs, expected)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
@pytest.mark.parametrize(
    "build_operands",
    [lambda x: (x, 0), lambda x: (2, x), lambda x: (np.arange(4.0), x), lambda x: (x, x), lambda x: (x > 1, True)],
)
def test_equality_is_elementwise(compare, build_operands):
    x = np.array([0, 2, np.nan, 3], "f4")
    graph = build_graph(lambda tensor: compare(*build_operands(tensor)), "float32")
    assert_saved_graph_matches(graph, {"x": x}, [compare(*build_operands(x))])


def test_tensor_is_hashable_and_differs_from_none():
    x = KernelGraph().input("x", "float32", (2,))
    assert {x: "input", -x: "negated"}[x] == "input"
    assert x not in (None,)
    with pytest.raises(TypeError, match="no elements"):
        bool(x == 0)


@pytest.mark.parametrize(
    ("dtype", "operand"),
    [
        ("uint8", 255),
        ("uint8", np.array([1, 200])),
        ("int8", -128),
        ("int32", True),
        ("uint64", 2**64 - 1),
        ("float16", 65504),
        ("float16", -np.inf),
        ("float32", 0.1),
        ("float32", 10**30),
        ("bfloat16", 0.5),
    ],
)
def test_operand_in_range_takes_tensor_dtype(dtype, operand):
    graph = build_graph(lambda x: x + operand, dtype)
    x = np.zeros(2, graph.inputs[0].dtype)
    assert_same(run_kernelrt(graph, {"x": x}), [np.full(2, operand).astype(x.dtype)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "operand"),
    [
        ("int8", 128),
        ("uint8", -1),
        ("uint8", 256),
        ("int32", np.array([0, 2**31])),
        ("int32", np.int64(-(2**40))),
        ("int64", 2**63),
        ("int64", np.array([2**63], "u8")),
        ("uint64", 2**64),
        ("float16", 70000),
        ("float32", np.array([np.inf, 1e39])),
        ("float64", 2**1024),
        ("bfloat16", -1e39),
    ],
)
def test_operand_out_of_range_is_rejected(dtype, operand):
    for build_output in lambda x: x + operand, lambda x: operand * x, lambda x: x == operand:
        with pytest.raises(kernelrt.ModelError, match=f"outside the range .* dtype {dtype}"):
            build_graph(build_output, dtype)


@pytest.mark.parametrize(("dtype", "operand"), [("int32", 0.5), ("uint8", np.ones(2)), ("float32", 1j), ("int8", "1")])
def test_operand_of_another_kind_is_rejected(dtype, operand):
    with pytest.raises(kernelrt.ModelError, match=f"cannot be converted to its tensor's dtype {dtype}"):
        build_graph(lambda x: x * operand, dtype)


def test_fractional_size_is_rejected():
    with pytest.raises(TypeError, match="integer"):
        build_graph(lambda x: x.reshape(2.5, -1), "float32")


def test_output_rejects_foreign_tensor_and_array():
    graph, foreign = KernelGraph(), KernelGraph().input("x", "float32", (2,))
    graph.input("x", "float32", (2,))
    with pytest.raises(kernelrt.ModelError, match="output 'y' was given a tensor of another graph"):
        graph.output("y", foreign)
    with pytest.raises(kernelrt.ModelError, match="must be a Tensor, got ndarray"):
        graph.output("y", np.ones(2))


def test_generated_names_avoid_user_names():
    graph = KernelGraph()
    first, second = (graph.input(name, "float32", (2,)) for name in ("constant:1", "Add_1:0"))
    graph.output("Mul_2", graph.constant(np.full(2, 7, "f4"), "Mul_3:0") * first)
    graph.output("Sub_4", (first + 1) * second - 2)
    graph.output("Mul_0", second)
    a, b = np.array([1, 2], "f4"), np.array([10, 20], "f4")
    assert_saved_graph_matches(graph, {"constant:1": a, "Add_1:0": b}, [7 * a, (a + 1) * b - 2, b])
    assert len({node.name for node in graph.nodes}) == len(graph.nodes)


def test_loaded_graph_can_be_extended():
    graph = KernelGraph.from_onnx(model([node("Neg", "x", "Abs_1:0")], {"x": ("f4", [2])}, "Abs_1:0"))
    graph.output("y", abs(graph.input("z", "float32", (2,))))
    x = np.array([1, -2], "f4")
    assert_same(run_kernelrt(graph, {"x": x, "z": 3 * x}), [-x, abs(3 * x)])


@pytest.mark.parametrize("name", ["x", "constant:0", "Add_0:0", "y", ""])
def test_duplicate_or_empty_name_is_rejected(name):
    graph = build_graph(lambda x: x + 1, "float32")
    with pytest.raises(kernelrt.ModelError, match=f"'{name}'"):
        graph.input(name, "float32", ())
    with pytest.raises(kernelrt.ModelError, match=f"'{name}'"):
        graph.output(name, graph.constant(1))


def build_branch(offset, depth):
    """Return a graph that computes `offset + depth + 1`, with the same names at every depth."""
    graph = KernelGraph()
    total = graph.constant(np.float32(offset)) + 1
    if depth:
        inner = build_branch(offset, depth - 1)
        total = graph.op("If", total > 0, then_branch=inner, else_branch=inner) + 1
    graph.output("y", total)
    return graph


@pytest.mark.parametrize("condition", [True, False])
def test_nested_branches_with_clashing_names_save_as_valid_onnx(condition):
    graph = KernelGraph()
    shifted = graph.input("x", "float32", ()) + 10
    selected = graph.op("If", shifted > 0, then_branch=build_branch(100, 2), else_branch=build_branch(200, 1))
    graph.output("y", shifted + selected)
    x = np.array(0 if condition else -20, "f4")
    assert_saved_graph_matches(graph, {"x": x}, [np.float32(113 if condition else 192)])


def test_loop_body_with_clashing_names_saves_as_valid_onnx(tmp_path):
    body, graph = KernelGraph(), KernelGraph()
    body.input("iteration", "int64", ())
    body.output("keep_going", body.input("condition", "bool", ()))
    body.output("y", body.input("x", "float32", (2,)) * 2)
    result = graph.op("Loop", np.int64(3), np.True_, graph.input("x", "float32", (2,)) * 3, body=body)
    graph.output("y", result.reshape(2))
    x = np.array([1, -2], "f4")
    assert_saved_graph_matches(graph, {"x": x}, [24 * x])
    graph.save(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == graph.to_onnx()


def test_renaming_keeps_captures_of_a_loaded_graph():
    innermost = build_onnx_graph([node("Add", "x shared", "z")], {}, "z")
    nodes = [node("Neg", "x", "shared"), node("If", "c", "y", then_branch=innermost, else_branch=innermost)]
    branch = build_onnx_graph(nodes, {}, "y")
    nodes = [node("If", "c", "y", then_branch=branch, else_branch=branch), node("Abs", "x", "shared")]
    feeds = {"x": np.array([1, -2], "f4"), "c": np.array(True)}
    loaded = KernelGraph.from_onnx(model(nodes, feeds, "y shared"))
    assert_same(run_onnxruntime(loaded.to_onnx(), feeds), [np.zeros(2, "f4"), abs(feeds["x"])])


def test_subgraph_opsets_are_merged_and_checked():
    graph, branch, older = KernelGraph(), KernelGraph(), KernelGraph(opsets={"": 18})
    branch.output("y", branch.op("AllReduce", np.ones(2, "f4")))
    condition = graph.input("c", "bool", ())
    with pytest.raises(kernelrt.ModelError, match="has opset 18 for domain '', but the graph has 21"):
        graph.op("If", condition, then_branch=branch, else_branch=older)
    with pytest.raises(kernelrt.ModelError, match="contains the graph that the node is added to"):
        graph.op("If", condition, then_branch=branch, else_branch=graph)
    graph.output("y", graph.op("If", condition, then_branch=branch, else_branch=branch))
    assert {opset.domain for opset in graph.to_onnx().opset_import} == {"", "kernelrt"}
