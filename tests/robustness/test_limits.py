"""A model that exceeds a documented limit is rejected, instead of exhausting time or memory."""

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

import kernelrt
from kernelrt import limits
from kernelrt.thread_pool import get_usable_memory_bytes
from tests.model_builders import assert_same, graph, ints, model, node, run_kernelrt, to_symbolic_types

X = {"x": np.array([1, -2], "f4")}
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]


def test_run_accepts_max_axes():
    feeds = {"x": np.arange(6, dtype="f4").reshape([1] * (limits.MAX_AXES - 2) + [2, 3])}
    assert_same(run_kernelrt(model([node("Transpose", "x", "y")], feeds, "y"), feeds), [feeds["x"].T])


@pytest.mark.parametrize("rank", [limits.MAX_AXES + 1, 5000])
def test_load_rejects_weight_input_or_result_with_too_many_axes(rank):
    weighted = model([node("Add", "x w", "y")], X, "y", {"w": np.float32(1)})
    weighted.graph.initializer[0].dims.extend([1] * rank)
    declared = model([node("Neg", "x", "y")], {"x": ("f4", [None] * rank)}, "y")
    reshaped = model([node("Reshape", "x s", "y")], X, "y", {"s": ints(2, *[1] * (rank - 1))})
    for proto, expected_name in (weighted, "'w'"), (declared, "'x'"), (reshaped, "'Reshape_y'"):
        with pytest.raises(kernelrt.UnsupportedError, match=f"{expected_name} has {rank} axes"):
            kernelrt.load(proto)


def test_run_names_feed_with_too_many_axes():
    with pytest.raises(kernelrt.UnsupportedError, match="input 'x' has 40 axes"):
        run_kernelrt(model([node("Neg", "x", "y")], {"x": ("f4", None)}, "y"), {"x": np.ones([1] * 40, "f4")})


def build_nested_model(depth):
    branches = dict.fromkeys(["then_branch", "else_branch"], graph([node("Neg", "x", "y")], {}, "y"))
    proto = model([node("Neg", "x", "y")], X, "y", {"yes": True})
    innermost = proto.graph
    for _ in range(depth):
        innermost.node[0].CopyFrom(node("If", "yes", "y", **branches))
        innermost = next(each.g for each in innermost.node[0].attribute if each.name == "then_branch")
    return proto


def test_load_enforces_max_subgraph_depth():
    assert_same(run_kernelrt(build_nested_model(limits.MAX_SUBGRAPH_DEPTH).SerializeToString(), X), [-X["x"]])
    for source in (
        build_nested_model(limits.MAX_SUBGRAPH_DEPTH + 1),
        build_nested_model(500),
        build_nested_model(40).SerializeToString(),
    ):
        with pytest.raises(kernelrt.UnsupportedError, match="over 30 deep"):
            kernelrt.load(source)


def build_call_chain_model(depth, call_count):
    """Build `depth` + 1 functions, each of which calls the previous one `call_count` times."""
    proto = model([node(f"F{depth}", "x", "y", domain="local")], X, "y", domains={"local": 1})
    for level in range(depth + 1):
        callee, domain = (f"F{level - 1}", "local") if level else ("Neg", "")
        body = [node(callee, f"v{i}", f"v{i + 1}", domain=domain) for i in range(call_count)]
        proto.functions.append(helper.make_function("local", f"F{level}", ["v0"], [f"v{call_count}"], body, OPSETS))
    return proto


def test_load_enforces_function_expansion_limits():
    assert_same(run_kernelrt(build_call_chain_model(4, 3), X), [-X["x"]])
    assert_same(run_kernelrt(build_call_chain_model(limits.MAX_INLINE_DEPTH - 1, 1), X), [-X["x"]])
    with pytest.raises(kernelrt.UnsupportedError, match="expand to over 1,000,000 nodes"):
        kernelrt.load(build_call_chain_model(60, 2))
    with pytest.raises(kernelrt.UnsupportedError, match="over 100 deep"):
        kernelrt.load(build_call_chain_model(limits.MAX_INLINE_DEPTH, 1))


def test_expansion_limit_counts_each_use_of_graph_attribute():
    uses = [node("If", "c", f"v{i}") for i in range(3)]
    for use in uses:
        for side in "then_branch", "else_branch":
            use.attribute.append(AttributeProto(name=side, ref_attr_name="work", type=AttributeProto.GRAPH))
    call = node("Neg", "x", "y")
    for _ in range(20):
        call = node("Thrice", "yes", "y", domain="local", work=graph([call], {}, "y"))
    proto = model([call], X, "y", {"yes": True}, domains={"local": 1})
    body = [*uses, node("Sum", "v0 v1 v2", "sum")]
    proto.functions.append(helper.make_function("local", "Thrice", ["c"], ["sum"], body, OPSETS, ["work"]))
    with pytest.raises(kernelrt.UnsupportedError, match="expand to over"):
        kernelrt.load(proto)


ONE = numpy_helper.from_array(ints(1))
DOUBLINGS = [node("Concat", f"v{i} v{i}", f"v{i + 1}", axis=0) for i in range(41)]


@pytest.mark.parametrize(
    ("nodes", "constants", "message"),
    [
        ([node("ConstantOfShape", "d", "c"), node("Add", "c x", "y")], {"d": ints(2**42, 1)}, "no memory for"),
        ([node("ConstantOfShape", "d", "c"), node("ReduceSum", "c", "y")], {"d": ints(2**60)}, "too large"),
        ([node("ConstantOfShape", "d", "y")], {"d": ints(0, 2**62, 2**62)}, "too large"),
        ([node("ConstantOfShape", "d", "s", value=ONE), node("Reshape", "x s", "y")], {"d": ints(2**40)}, "at load"),
        ([*DOUBLINGS, node("ReduceSum", "v41", "y")], {"v0": np.arange(100, dtype="f4")}, "no memory for"),
        ([node("Expand", "text d", "y")], {"text": np.array(["a"], object), "d": ints(2**45)}, "memory|too large"),
    ],
)
def test_huge_constant_raises_error(nodes, constants, message):
    with pytest.raises(kernelrt.Error, match=message):
        run_kernelrt(model(nodes, X, "y", constants), X)


@pytest.mark.parametrize("sizes", [(2**20, 2**20, 2**4), (2**62, 4, 1), (2**32, 2**32, 2**32), (0, 2**62, 2**62)])
def test_run_rejects_huge_runtime_sizes_and_session_stays_usable(sizes):
    session = kernelrt.load(model([node("ConstantOfShape", "d", "y")], {"d": ints(1, 1, 1)}, "y"))
    for _ in range(2):
        with pytest.raises(kernelrt.OutOfMemoryError):
            session.run({"d": ints(*sizes)})
        assert_same([session.run({"d": ints(2, 0, 3)})["y"]], [np.zeros((2, 0, 3), "f4")])


def test_repeatedly_squared_size_is_computed_correctly():
    nodes = [node("Shape", "x", "n"), node("Sub", "n three", "v0")]
    nodes += [node("Mul", f"v{i} v{i}", f"v{i + 1}") for i in range(40)]
    assert_same(run_kernelrt(model(nodes, to_symbolic_types(X), "v40", {"three": ints(3)}), X), [ints(1)])


def test_repeatedly_sliced_size_is_correct_for_each_input_length():
    nodes = [node("Slice", f"v{i} first last", f"v{i + 1}") for i in range(300)]
    session = kernelrt.load(model(nodes, {"v0": ("f4", ["n"])}, "v300", {"first": ints(1), "last": ints(-1)}))
    for x in np.arange(700, dtype="f4"), np.arange(20, dtype="f4"):
        assert_same([session.run({"v0": x})["v300"]], [x[300:-300]])


def test_variant_count_is_capped_at_max_variants():
    x = np.ones([1] * 6, "f4")
    session = kernelrt.load(model([node("Unsqueeze", "x axes", "y")], {"x": x, "axes": ints(0, 0)}, "y"))
    for axes in [(a, b) for a in range(8) for b in range(8) if a != b][: limits.MAX_VARIANTS + 4]:
        assert session.run({"x": x, "axes": ints(*axes)})["y"].ndim == 8
    assert len(session.program.list_variants()) == 1 + limits.MAX_VARIANTS


def test_get_usable_memory_bytes_applies_cgroup_limit(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    assert get_usable_memory_bytes(tmp_path) == get_usable_memory_bytes(tmp_path / "absent") > 1 << 28
    (tmp_path / "memory.max").write_text(f"{1 << 28}\n")
    assert get_usable_memory_bytes(tmp_path) == 1 << 28
