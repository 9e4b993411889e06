"""Low-precision arithmetic fuses as float32 does, and rounds wherever the rounding is observable."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import kernelrt
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import cast_with_saturation
from kernelrt.graph.core.scope import Scope
from tests.model_builders import (
    assert_same,
    ints,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
    to_symbolic_types,
)

HALF_DTYPES = [np.float16, ml_dtypes.bfloat16]


def check_model_and_list_tasks(nodes, feeds, constants, dtype):
    """Check the model in `dtype` against onnxruntime in float32 on the same rounded inputs, and list its tasks."""

    def convert_arrays(arrays, *dtypes):
        for target_dtype in dtypes:
            arrays = {name: x if x.dtype == bool else x.astype(target_dtype) for name, x in arrays.items()}
        return arrays

    def build_model(*dtypes):
        typed_feeds = convert_arrays(feeds, *dtypes)
        types = to_symbolic_types(typed_feeds, **dict.fromkeys(feeds, (0,)))
        return model(nodes, types, "y", convert_arrays(constants, *dtypes), opset=22), typed_feeds

    (expected,), (proto, typed_feeds) = run_onnxruntime(*build_model(dtype, np.float32)), build_model(dtype)
    session, step = kernelrt.load(proto, host_fallback=False), float(ml_dtypes.finfo(dtype).eps)
    assert_same([session.run(typed_feeds)["y"]], [expected.astype(dtype)], 2 * step, 2 * step)
    return list_task_summaries(session)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_dense_layer_fuses_into_one_matmul(rng, dtype):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Gelu", "q", "y")]
    tasks = check_model_and_list_tasks(
        nodes, {"x": normal(rng, 5, 40)}, {"w": normal(rng, 40, 70), "b": normal(rng, 70)}, dtype
    )
    assert len(tasks) == 2 and tasks[1].startswith("PanelMatMul")  # The first task widens the input.


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_attention_is_recognised(rng, dtype):
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "raw"),
        node("Div", "raw root", "scaled"),
        node("Where", "mask scaled low", "scores"),
        node("Softmax", "scores", "weights"),
        node("IsNaN", "weights", "bad"),
        node("Where", "bad zero weights", "clean"),
        node("MatMul", "clean v", "y"),
    ]
    feeds = {name: normal(rng, 2, 3, 20, 16) for name in "qkv"} | {"mask": rng.random((2, 1, 20, 20)) < 0.7}
    constants = {"root": np.float32(4), "low": np.float32(-np.inf), "zero": np.float32(0)}
    assert sum("Attention" in task for task in check_model_and_list_tasks(nodes, feeds, constants, dtype)) == 1


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_residual_block_uses_two_matmul_tasks(rng, dtype):
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("Conv", "b w", "c", pads=[1] * 4),
        node("Add", "b c", "d"),
        node("MaxPool", "d", "y", kernel_shape=[3, 3], pads=[1] * 4),
    ]
    tasks = check_model_and_list_tasks(nodes, {"x": normal(rng, 2, 8, 9, 9)}, {"w": normal(rng, 8, 8, 3, 3) / 8}, dtype)
    assert sum("MatMul" in task for task in tasks) == 2


RANDOM_OPERATIONS = [
    *((op_type, 1, "", {}) for op_type in ("Tanh", "Neg", "Softmax", "Elu", "Transpose", "Softsign")),
    *((op_type, 2, "", {}) for op_type in ("Add", "Max", "Mean")),
    ("MatMul", 1, "weights", {}),
    ("Mul", 1, "row", {}),
    ("Gather", 1, "order", {"axis": 1}),
    ("Slice", 1, "last beyond last last", {}),
    ("Where", 2, "", {}),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_float16_graphs_match_reference(seed):
    rng, names, nodes = np.random.default_rng(seed), ["x"], []
    for step in range(12):
        op_type, arity, others, attributes = RANDOM_OPERATIONS[rng.integers(len(RANDOM_OPERATIONS))]
        inputs = ["mask"] * (op_type == "Where") + [*rng.choice(names[-4:], arity), others]
        nodes.append(node(op_type, " ".join(inputs), f"v{step}", **attributes))
        names.append(f"v{step}")
    x = normal(rng, 12, 12, dtype=np.float16)
    constants = {"weights": x / 6, "row": np.tanh(x[0]), "mask": x > 0, "order": rng.permutation(12)}
    constants |= {"last": ints(-1), "beyond": ints(-13)}
    proto = model(nodes, {"x": x}, " ".join(names[3::3]), constants)
    assert_same(run_kernelrt(proto, {"x": x}), run_numpy_reference(proto, {"x": x}), rtol=2**-8, atol=2**-7)


def test_long_float16_sum_and_mean_accumulate_in_wider_dtype():
    feeds = {"x": np.full((2, 70_000), 0.5, np.float16)}
    nodes = [node("ReduceSum", "x axes", "total"), node("ReduceMean", "x axes", "mean")]
    for inputs in feeds, to_symbolic_types(feeds):
        results = run_kernelrt(model(nodes, inputs, "total mean", {"axes": ints(1)}), feeds)
        assert_same(results, [np.full((2, 1), n, np.float16) for n in (35_000, 0.5)], rtol=0)


def test_explicit_cast_to_float16_rounds(rng):
    nodes = [
        node("Cast", "x", "half", to=TensorProto.FLOAT16),
        node("Cast", "half", "back", to=TensorProto.FLOAT),
        node("Sub", "half one", "less"),
    ]
    x = 1 + normal(rng, 100) / 1000
    results = run_kernelrt(model(nodes, {"x": x}, "back less", {"one": np.float16(1)}), {"x": x})
    assert_same(results, [x.astype(np.float16).astype(np.float32), x.astype(np.float16) - 1], rtol=0, atol=0)


def test_equal_and_floor_read_rounded_values(rng):
    feeds = {name: 30 * normal(rng, 500, dtype=np.float16) for name in "ab"}
    feeds["c"] = feeds["a"] * feeds["b"]
    nodes = [node("Mul", "a b", "p"), node("Equal", "p c", "same"), node("Floor", "p", "floored")]
    same, floored = run_kernelrt(model(nodes, feeds, "same floored"), feeds)
    assert same.all() and (floored == np.floor(feeds["c"])).all()


def test_int4_wraps_after_each_operation():
    x = np.arange(-8, 8).astype(ml_dtypes.int4)
    (y,) = run_kernelrt(model([node("Add", "x x", "twice"), node("Max", "twice x", "y")], {"x": x}, "y"), {"x": x})
    np.testing.assert_array_equal(y, np.maximum(x + x, x))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "uint64", "int4", "uint2"])
@pytest.mark.parametrize("source", [np.float32, np.float64, np.int32, np.uint64])
def test_cast_with_saturation_rounds_and_clamps_to_integers(source, dtype):
    info, values = ml_dtypes.iinfo(np.dtype(dtype)), [0, 2, 300, 2**31 - 128]
    if np.dtype(source).kind == "f":
        values += [0.5, 1.5, 2.5, -2.5, 2.0**31, 2.0**63, 2.0**70, -(2.0**70)]
    with Scope().activate():
        (y,) = constant_folding.evaluate([cast_with_saturation(F.to_tensor(np.array(values, source)), np.dtype(dtype))])
    assert y.tolist() == [min(max(round(n), int(info.min)), int(info.max)) for n in values]


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(
    ("largest", "outputs"),
    [
        (node("TopK", "a one", "largest index"), "y"),
        (node("Gather", "a zero", "largest"), "y"),
        (node("ReduceMax", "a", "largest"), "y"),
        (node("ReduceMax", "a", "largest"), "y largest"),
        (node("ReduceMax", "a", "largest"), "y a"),
    ],
)
def test_all_consumers_of_half_precision_tensor_read_same_value(dtype, largest, outputs):
    nodes = [node("Mul", "x factor", "a"), largest, node("Sub", "largest a", "y")]
    constants = {"factor": np.array(0.37, dtype), "one": np.array([1]), "zero": np.array([0])}
    session = kernelrt.load(model(nodes, {"x": (dtype, [4])}, outputs, constants, opset=22))
    for first in 101, 203, 231:
        assert session.run({"x": np.array([first, 1, 2, 3], dtype)})["y"][0] == 0
