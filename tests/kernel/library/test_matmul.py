import numpy as np
import pytest

import kernelrt
from tests.model_builders import assert_same, list_task_summaries, model, node, normal, run_kernelrt, to_symbolic_types


@pytest.mark.parametrize("column_count", [1, 7, 16, 40, 64, 200])
def test_matmul_with_constant_weights_matches_numpy_at_every_row_count(rng, column_count):
    w, bias = normal(rng, 37, column_count), normal(rng, column_count)
    nodes = [node("MatMul", "x w", "m"), node("Add", "m bias", "a"), node("Relu", "a", "y")]
    session = kernelrt.load(model(nodes, {"x": ("f4", ["n", 37])}, "y", {"w": w, "bias": bias}))
    assert list_task_summaries(session) in (["PanelMatMul add max"], ["mul reduce-add add max"])
    for row_count in [*range(18), 145, 400]:
        x = normal(rng, row_count, 37)
        assert_same([session.run({"x": x})["y"]], [np.maximum(x @ w + bias, 0)])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
def test_matmul_with_symbolic_runtime_operands_matches_numpy(rng, dtype):
    types = {"a": (dtype, ["b", "m", "k"]), "b": (dtype, ["b", "k", "n"])}
    session = kernelrt.load(model([node("MatMul", "a b", "y")], types, "y"))
    for batch, m, k, n in [(1, 1, 1, 1), (2, 3, 0, 4), (0, 3, 4, 5), (2, 13, 1300, 70), *rng.integers(1, 90, (8, 4))]:
        a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in [(batch, m, k), (batch, k, n)])
        np.testing.assert_array_equal(session.run({"a": a, "b": b})["y"], a @ b)


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((3, 1, 4, 5), (2, 5, 6)), ((4, 5), (3, 5, 2))],
)
def test_matmul_broadcasts_like_numpy(rng, left, right):
    feeds = {"a": normal(rng, *left), "b": normal(rng, *right)}
    for types in feeds, to_symbolic_types(feeds):
        assert_same(run_kernelrt(model([node("MatMul", "a b", "y")], types, "y"), feeds), [feeds["a"] @ feeds["b"]])


@pytest.mark.parametrize(("left", "right"), [(0, 1), (1, 0), (1, 1)])
def test_gemm_with_transposed_operands_matches_numpy(rng, left, right):
    a, b, c = normal(rng, 9, 20), normal(rng, 20, 33), normal(rng, 9, 1)
    feeds = {"a": a.T if left else a, "c": c}
    gemm = node("Gemm", "a b c", "y", transA=left, transB=right, alpha=0.5, beta=2.0)
    assert_same(run_kernelrt(model([gemm], feeds, "y", {"b": b.T if right else b}), feeds), [0.5 * (a @ b) + 2 * c])


def test_matmul_propagates_nan_only_to_its_row_and_column(rng):
    a, b = normal(rng, 20, 30), normal(rng, 30, 70)
    a[7, 3], b[4, 69] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_same(run_kernelrt(model([node("MatMul", "a b", "y")], {"a": a}, "y", {"b": b}), {"a": a}), [a @ b])


@pytest.mark.parametrize("column_count", [4, 5, 8, 12, 16, 20, 24])
@pytest.mark.parametrize("reduction_size", [2, 64, 5002])
def test_small_n_matmul_matches_numpy(rng, column_count, reduction_size):
    w = rng.integers(-4, 5, (reduction_size, column_count)).astype("f4")
    nodes = [node("MatMul", "x w", "m"), node("Mul", "m small", "s"), node("Sigmoid", "s", "y")]
    session = kernelrt.load(
        model(nodes, {"x": ("f4", ["n", reduction_size])}, "y", {"w": w, "small": np.float32(0.01)})
    )
    for row_count in 0, 1, 7, 19, 200:
        x = rng.integers(-4, 5, (row_count, reduction_size)).astype("f4")
        x[row_count // 2 :: 50, -1] = np.nan
        assert_same([session.run({"x": x})["y"]], [1 / (1 + np.exp(-(x @ w) * np.float32(0.01)))])
    if 2 * column_count == session.program.device_context.target.count_lanes(x.dtype) and reduction_size == 64:
        assert list_task_summaries(session)[0].startswith("SmallNMatMul")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("column_count", [1, 17, 64, 70])
def test_matmul_packs_runtime_operand_inside_kernel(rng, dtype, column_count):
    """Check the operand both untransposed and transposed, with a reduction long enough for several passes."""
    for reduction_size, order in (33, [0, 1, 2]), (33, [0, 2, 1]), (1100, [0, 1, 2]), (1100, [0, 2, 1]):
        a, b = (
            rng.integers(-4, 5, shape).astype(dtype)
            for shape in [(3, 13, reduction_size), (3, reduction_size, column_count)]
        )
        feeds = {"a": a, "b": b.transpose(order)}
        session = kernelrt.load(
            model([node("Transpose", "b", "t", perm=order), node("MatMul", "a t", "y")], feeds, "y")
        )
        np.testing.assert_array_equal(session.run(feeds)["y"], a @ b)
        assert column_count == 1 or list_task_summaries(session) == ["PackingMatMul"]
