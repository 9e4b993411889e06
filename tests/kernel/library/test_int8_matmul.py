import numpy as np
import pytest

import kernelrt
from kernelrt.errors import DeviceError
from kernelrt.kernel.target import get_host_target
from tests.model_builders import assert_agrees_with_onnxruntime, assert_same, list_task_summaries, model, node, normal


@pytest.fixture(params=["native", "avx512", "avx2", "sse"])
def every_target(request, monkeypatch):
    monkeypatch.setenv("KERNELRT_TARGET", request.param)
    try:
        get_host_target()
    except DeviceError:
        pytest.skip(f"this machine cannot run {request.param}")


def create_quantised_values(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


@pytest.mark.parametrize("max_weight", [64, 65, 127])
def test_matmul_integer_is_exact_for_largest_products(rng, every_target, max_weight):
    w = rng.choice([-max_weight, max_weight], (150, 70)).astype("i1")
    w[:, 0], w[:, 1] = max_weight, -max_weight - (max_weight == 127)
    session = kernelrt.load(model([node("MatMulInteger", "a w", "y")], {"a": ("u1", ["n", 150])}, "y", {"w": w}))
    for row_count in [0, 1, 2, 5, 6, 7, 13, 160]:
        a = create_quantised_values(rng, "u1", row_count, 150)
        a[:1] = 255
        assert_same([session.run({"a": a})["y"]], [a.astype("i4") @ w.astype("i4")])


@pytest.mark.parametrize(("left", "right"), [("u1", "u1"), ("i1", "i1")])
def test_matmul_integer_with_symbolic_runtime_operands_matches_numpy(rng, left, right):
    types = {"a": (left, [*"bmk"]), "b": (right, [*"bkn"]), "az": (left, [*"bm", 1]), "bz": (right, ["b", 1, "n"])}
    session = kernelrt.load(model([node("MatMulInteger", "a b az bz", "y")], types, "y"))
    for batch, m, k, n in [(1, 1, 1, 1), (2, 3, 0, 4), (0, 3, 4, 5), (1, 9, 5001, 70), *rng.integers(1, 80, (6, 4))]:
        a, az = create_quantised_values(rng, left, batch, m, k), create_quantised_values(rng, left, batch, m, 1)
        b, bz = create_quantised_values(rng, right, batch, k, n), create_quantised_values(rng, right, batch, 1, n)
        (y,) = session.run({"a": a, "b": b, "az": az, "bz": bz}).values()
        assert_same([y], [(a.astype("i4") - az) @ (b.astype("i4") - bz)])


@pytest.mark.parametrize(
    ("left", "right"), [((8,), (8,)), ((5,), (2, 5, 3)), ((2, 4, 4), (4,)), ((3, 1, 4, 5), (2, 5, 6))]
)
def test_matmul_integer_broadcasts_like_numpy(rng, left, right):
    a, b = create_quantised_values(rng, "u1", *left), create_quantised_values(rng, "i1", *right)
    constants = {"b": b, "az": np.uint8(9), "bz": np.int8(-3)}
    session = kernelrt.load(model([node("MatMulInteger", "a b az bz", "y")], {"a": a}, "y", constants))
    assert_same([session.run({"a": a})["y"]], [(a.astype("i4") - 9) @ (b.astype("i4") + 3)])


def test_conv_integer_matches_onnxruntime(rng, every_target):
    feeds = {"x": create_quantised_values(rng, "u1", 2, 3, 9, 11)}
    constants = {"w": create_quantised_values(rng, "u1", 20, 3, 3, 3), "xz": np.uint8(100), "wz": np.uint8(128)}
    conv = node("ConvInteger", "x w xz wz", "y", pads=[1, 2, 1, 0], strides=[2, 1])
    assert_agrees_with_onnxruntime(model([conv], {"x": ("u1", ["n", 3, "h", "w"])}, "y", constants), feeds)


def test_dynamically_quantised_layer_compiles_to_four_tasks(rng):
    nodes = [
        node("DynamicQuantizeLinear", "x", "q s z"),
        node("MatMulInteger", "q w z", "m"),
        node("Cast", "m", "f", to=1),
        node("Mul", "s ws", "gain"),
        node("Mul", "f gain", "p"),
        node("Relu", "p", "y"),
    ]
    constants = {"w": create_quantised_values(rng, "i1", 96, 80) // 2, "ws": abs(normal(rng, 80))}
    proto = model(nodes, {"x": ("f4", ["n", 96])}, "y", constants)
    assert len(list_task_summaries(kernelrt.load(proto))) == 4
    assert_agrees_with_onnxruntime(proto, {"x": normal(rng, 400, 96)})
