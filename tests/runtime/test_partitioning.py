"""Models that are partitioned among several devices."""

import pickle

import numpy as np
import pytest
from onnx import helper

import kernelrt
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph
from kernelrt.runtime import KernelRuntime
from kernelrt.runtime.partitioning.partitioner import partition_graph
from tests.model_builders import graph, ints, model, node, normal, run_onnxruntime

BOTH = ["npu", "cpu"]
NPU, CPU = "npu-910:0", "cpu:0"


def get_placement(session):
    return [(each.device, each.nodes) for each in session.placement]


def assert_matches_onnxruntime(proto, feeds, session):
    for actual, expected in zip(session.run(feeds).values(), run_onnxruntime(proto, feeds), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def nonzero_model():
    """A model whose weight and tensor `a` are both read before and after a node that the NPU declines."""
    nodes = [
        node("Mul", "x w", "a"),
        node("Relu", "a", "r"),
        node("NonZero", "r", "at"),
        node("Transpose", "at", "rows"),
        node("GatherND", "a rows", "picked"),
        node("Add", "picked w", "y"),
    ]
    return model(nodes, {"x": ("f4", ["n", 3])}, "y r", {"w": np.float32(1.1)})


def test_declined_node_is_assigned_to_next_device(rng, nonzero_model):
    session = kernelrt.load(nonzero_model, BOTH)
    assert get_placement(session) == [
        (NPU, ("Mul_a", "Relu_r")),
        (CPU, ("NonZero_at",)),
        (NPU, ("Transpose_rows", "GatherND_picked", "Add_y")),
    ]
    assert [each.declined for each in session.placement] == [
        {},
        {"NonZero_at": f"{NPU}: the size of its result depends on the data"},
        {},
    ]
    for rows in (4, 1, 0, 9):
        assert_matches_onnxruntime(nonzero_model, {"x": normal(rng, rows, 3)}, session)
    assert len(session.programs) == 3
    assert {each.device for each in kernelrt.load(nonzero_model, ["cpu", "npu"], options=NpuOptions()).placement} <= {
        CPU
    }


def test_load_rejects_node_that_only_device_declines(nonzero_model):
    with pytest.raises(kernelrt.UnsupportedError, match=r"(?s)'NonZero_at'.*depends on the data.*\[\"npu\", \"cpu\"\]"):
        kernelrt.load(nonzero_model, "npu")


def test_options_are_checked_against_unpartitioned_model(nonzero_model):
    kernelrt.load(nonzero_model, BOTH, options=NpuOptions(keep_fp32=["Mul_a", "Add_y"]))
    for device in ("npu", BOTH):
        with pytest.raises(kernelrt.InputError, match="'nowhere'"):
            kernelrt.load(nonzero_model, device, options=NpuOptions(keep_fp32=["nowhere"]))
    with pytest.raises(kernelrt.InputError, match="NpuOptions"):
        kernelrt.load(nonzero_model, BOTH, options={"precision": "force_fp16"})


def test_partitioned_run_supports_fetch_and_out(nonzero_model):
    session, x = kernelrt.load(nonzero_model, BOTH), np.array([[1, -2, 3]], "f4")
    actual = session.run({"x": x}, ["w", "at", "x", "a"])
    assert list(actual) == ["w", "at", "x", "a"]
    for name, expected in {"w": np.float32(1.1), "at": [[0, 0], [0, 2]], "x": x, "a": x * np.float32(1.1)}.items():
        np.testing.assert_array_equal(actual[name], expected)
    assert not np.shares_memory(actual["x"], x)
    out = {"r": np.empty_like(x), "at": np.empty((2, 2), "i8")}
    assert session.run({"x": x}, ["r", "at"], out)["r"] is out["r"]
    np.testing.assert_array_equal(out["r"], np.maximum(actual["a"], 0))
    np.testing.assert_array_equal(out["at"], actual["at"])
    with pytest.raises(kernelrt.InputError, match="no tensor 'z'"):
        session.run({"x": x}, ["z"])


@pytest.mark.parametrize("device", ["npu", BOTH])
def test_pickled_session_contains_original_graph(rng, device, tmp_path):
    w, feeds = normal(rng, 20, 20), {"x": normal(rng, 3, 20)}
    middle = [node("Cast", "a", "b", to=11 if device == BOTH else 1), node("Cast", "b", "c", to=1)]
    proto = model([node("MatMul", "x w", "a"), *middle, node("MatMul", "c w", "y")], feeds, "y", {"w": w})
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    session = kernelrt.load(path, device, options=NpuOptions(precision="force_fp16"))
    path.write_bytes(b"")
    restored = pickle.loads(pickle.dumps(session))
    assert get_placement(restored) == get_placement(session)
    np.testing.assert_array_equal(restored.run(feeds)["y"], session.run(feeds)["y"])
    np.testing.assert_array_equal(restored.run(feeds, ["w"])["w"], w)


def test_close_frees_every_partition(rng, nonzero_model):
    npu = kernelrt.get_device("npu:3")
    free_bytes = npu.memory_info()[0]
    with kernelrt.load(nonzero_model, [npu, "cpu"]) as session:
        session.run({"x": normal(rng, 5000, 3)})
    with pytest.raises(kernelrt.DeviceError, match="closed"):
        session.run({"x": normal(rng, 5, 3)})
    assert npu.memory_info()[0] == free_bytes


def test_branch_captures_tensors_from_another_partition(rng):
    branches = {
        "then_branch": graph([node("Add", "a w", "t")], {}, "t"),
        "else_branch": graph([node("Neg", "a", "e")], {}, "e"),
    }
    nodes = [node("Relu", "x", "a"), node("If", "c", "b", **branches), node("Mul", "b w", "y")]
    proto = model(nodes, {"x": ("f4", ["n"]), "c": ("?", [])}, "y", {"w": np.float32(3)})
    session = kernelrt.load(proto, BOTH)
    assert get_placement(session) == [(NPU, ("Relu_a",)), (CPU, ("If_b",)), (NPU, ("Mul_y",))]
    for condition in (True, False):
        assert_matches_onnxruntime(proto, {"x": normal(rng, 5), "c": np.array(condition)}, session)


def test_shape_tensor_crosses_partition_boundary(rng):
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "wide", to=11),
        node("Cast", "wide", "again", to=7),
        node("Gather", "again order", "swapped"),
        node("Reshape", "x swapped", "y"),
    ]
    proto = model(nodes, {"x": ("f4", ["n", "m"])}, "y", {"order": ints(1, 0)})
    session = kernelrt.load(proto, BOTH)
    assert [each.device for each in session.placement] == [NPU, CPU, NPU]
    for shape in [(2, 3), (5, 4), (1, 7)]:
        assert_matches_onnxruntime(proto, {"x": normal(rng, *shape)}, session)


def test_host_operator_is_not_placed_on_npu():
    counting = {"mode": "TF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    counting |= {"ngram_counts": [0], "ngram_indexes": [0, 1], "pool_int64s": [2, 3]}
    feeds = {"x": ints(2, -2, 3, 5)}
    proto = model([node("Abs", "x", "a"), node("TfIdfVectorizer", "a", "y", **counting)], feeds, "y")
    session = kernelrt.load(proto, BOTH)
    assert get_placement(session) == [(NPU, ("Abs_a",)), ("host", ("TfIdfVectorizer_y",))]
    assert_matches_onnxruntime(proto, feeds, session)
    with pytest.raises(kernelrt.UnsupportedError, match="only the host"):
        kernelrt.load(proto, "npu")


def test_function_is_declined_for_node_in_its_body():
    feeds = {"x": np.array([0, 1, 2], "f4")}
    proto = model([node("Find", "x", "at", domain="own"), node("Neg", "at", "y")], feeds, "y", domains={"own": 1})
    body = [node("NonZero", "p", "q")]
    proto.functions.append(helper.make_function("own", "Find", ["p"], ["q"], body, proto.opset_import[:1]))
    session = kernelrt.load(proto, BOTH)
    assert "holds a NonZero" in session.placement[0].declined["Find_at"]
    assert_matches_onnxruntime(proto, feeds, session)


def test_partitioned_run_handles_constants_defaults_and_unread_tensors():
    nodes = [node("Cast", "wide", "k", to=1), node("Add", "x k", "a"), node("Mul", "a scale", "y")]
    constants = {"wide": np.float64(2), "scale": np.float32(3), "spare": ints(7)}
    x = np.array([1, -2], "f4")
    inputs = {"x": x, "scale": constants["scale"], "unread": x}
    assert len(kernelrt.load(model(nodes, inputs, "y", constants), "npu").placement) == 1
    session = kernelrt.load(model([*nodes, node("NonZero", "a", "dead")], inputs, "y spare x", constants), BOTH)
    feeds = {"x": x, "unread": x}
    assert [each.tolist() for each in session.run(feeds).values()] == [[9, 0], [7], [1, -2]]
    actual = session.run(feeds | {"scale": np.float32(5)}, ["y", "dead", "k", "unread"])
    assert [each.tolist() for each in actual.values()] == [[15, 0], [[0]], 2, [1, -2]]


class DecliningRuntime(KernelRuntime):
    """A runtime that declines the operator whose type equals its `kind`."""

    def capacity(self):
        return 1 << 24

    def declines(self, node, dtypes, options):
        return "not this one" if node.op_type == self.kind else None


@pytest.mark.parametrize("seed", range(8))
def test_random_graph_has_minimal_partitions_and_correct_results(seed):
    rng, built = np.random.default_rng(seed), KernelGraph()
    x = rng.integers(-9, 9, 6)
    # With each tensor goes the maximum number of device switches on a path to it, for each starting device.
    tensors = [(built.input("x", "int64", ["n"]), x, np.array([0, 0]))]
    for _ in range(12):
        (a, left, switch_counts), (b, right, other_counts) = (
            tensors[index] for index in rng.integers(len(tensors), size=2)
        )
        subtracts, switch_counts = int(rng.integers(2)), np.maximum(switch_counts, other_counts)
        switch_counts = switch_counts + (switch_counts + np.array([0, 1]) + subtracts) % 2
        tensors.append((a - b, left - right, switch_counts) if subtracts else (a + b, left + right, switch_counts))
    built.outputs = [kernelrt.graph.TensorSpec(tensor.name) for tensor, _, _ in tensors[1:]]
    devices = [DecliningRuntime("Sub"), kernelrt.get_device("cpu")]
    min_partition_count = 1 + np.max([switch_counts for _, _, switch_counts in tensors], axis=0).min()
    assert len(partition_graph(built, dict.fromkeys(devices))) == min_partition_count
    actual = kernelrt.load(built, devices).run({"x": x})
    for tensor, expected, _ in tensors[1:]:
        np.testing.assert_array_equal(actual[tensor.name], expected)
