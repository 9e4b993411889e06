"""Reductions, cumulative operators, TopK, Einsum and determinants."""

import numpy as np
import pytest

import kernelrt
from tests.graph.operators.single_node import build_node_model
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
)


def test_reduce_log_sum_exp_matches_numpy_for_large_and_infinite_inputs():
    x = np.float32([[1000, 1000], [-1000, -1001], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(x, 1)
    assert_same(
        run_kernelrt(build_node_model("ReduceLogSumExp", {"x": x}, opset=11, axes=[1], keepdims=0), {"x": x}),
        [expected],
    )


@pytest.mark.parametrize(
    ("op_type", "x", "expected"),
    [
        ("ReduceMean", np.int32([2**31 - 1, 2**31 - 3]), 2**31 - 2),
        ("ReduceMean", np.int64([-3, -4]), -3),
        ("ReduceMean", np.full(70000, 3, np.float16), 3),
        ("ReduceL2", np.float16([3000, 4000]), 5000),
        ("ReduceL2", np.int32([300000, 400000]), 500000),
    ],
)
def test_reduction_intermediates_do_not_overflow_input_dtype(op_type, x, expected):
    assert_same(run_kernelrt(build_node_model(op_type, {"x": x}, keepdims=0), {"x": x}), [x.dtype.type(expected)])


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("op_type", "find"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_arg_extremes_break_ties_and_find_nan(rng, op_type, find, last):
    x = rng.choice(np.float32([0, 1, 2, np.nan]), (70, 83), p=[0.33, 0.33, 0.33, 0.01])
    for axis in 0, 1:
        session = kernelrt.load(build_node_model(op_type, {"x": x}, axis=axis, keepdims=0, select_last_index=last))
        expected = x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
        assert_same([session.run({"x": x})["y"]], [expected])
    with pytest.raises(kernelrt.InputError, match="not empty"):
        session.run({"x": x[:, :0]})


def test_hardmax_flattens_before_opset_13(rng):
    feeds = {"x": normal(rng, 2, 3, 4)}
    assert_agrees_with_onnxruntime(build_node_model("Hardmax", feeds, opset=11), feeds)


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (2, 0, 1), (-2, 1, 1)])
def test_cumsum_matches_numpy_at_any_size(rng, axis, exclusive, reverse):
    proto = build_node_model(
        "CumSum", {"x": normal(rng, 1, 1, 1)}, {"axis": ints(axis)}, exclusive=exclusive, reverse=reverse
    )
    session = kernelrt.load(proto)
    for shape in (1, 1, 1), (3, 0, 2), (2, 5, 0), (4, 7, 37), (40, 30, 70):
        x = rng.integers(-9, 9, shape).astype(np.float32)
        totals = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
        assert_same([session.run({"x": x})["y"]], [totals - exclusive * x])


@pytest.mark.parametrize("columns", [1, 3, 16, 100])
def test_cumsum_matches_numpy_bitwise_and_fuses_epilogue(rng, columns):
    x = normal(rng, 50, columns)
    x[0] = -0.0
    nodes = [node("CumSum", "x axis", "totals"), node("Mul", "totals x", "y")]
    session = kernelrt.load(model(nodes, {"x": x}, "y", {"axis": ints(0)}))
    assert session.run({"x": x})["y"].tobytes() == (x.cumsum(0, "f8").astype(x.dtype) * x).tobytes()
    assert list_task_summaries(session) == ["Scan mul"]


def compute_top_k_order(x, largest):
    """Return the indices that stably sort each row of `x`, descending if `largest`. NaN is the largest value."""

    def sort_row(row):
        keys = [(True, 0) if value != value else (False, value) for value in row]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=largest)

    return np.array([sort_row(row) for row in x.tolist()], np.int64).reshape(x.shape)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, np.int64, np.uint64])
def test_top_k_is_stable_for_any_length_and_runtime_k(rng, dtype, largest):
    if np.dtype(dtype).kind == "f":
        pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *normal(rng, 200)], dtype)
    else:
        pool = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 200, dtype, endpoint=True)
    nodes = [node("TopK", "x k", "values order", largest=largest)]
    session = kernelrt.load(model(nodes, {"x": (dtype, ["rows", "length"]), "k": ints(0)}, "values order"))
    for length in 0, 1, 9, 40, 41, 1000:
        x = rng.choice(pool, (4, length))
        x[0], x[1] = np.sort(x[0]), np.sort(x[1])[::-1]
        order = compute_top_k_order(x, largest)
        for k in {min(k, length) for k in (0, 1, 3, 17, 499, 1000)}:
            results = session.run({"x": x, "k": ints(k)})
            assert_same(list(results.values()), [np.take_along_axis(x, order[:, :k], 1), order[:, :k]])
    assert len(session.program.list_variants()) == 2
    for k in -1, 1001:
        with pytest.raises(kernelrt.InputError, match="cannot pick"):
            session.run({"x": x, "k": ints(k)})


def test_top_k_opset_9_on_inner_axis_matches_onnxruntime(rng):
    feeds = {"x": rng.integers(0, 9, (2, 90, 3)).astype(np.float32)}
    proto = build_node_model("TopK", feeds, opset=9, outputs="values order", k=20, axis=1)
    assert_agrees_with_onnxruntime(proto, feeds)
    assert_same(run_numpy_reference(proto, feeds), run_kernelrt(proto, feeds))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl,l", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("...ij, ...jk -> ...ki", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iji,jk->ki", [(3, 2, 3), (2, 4)]),
        ("bA,ba", [(2, 3), (2, 4)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bi,bi,->b", [(2, 3), (2, 3), ()]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ij,jk->k", [(2, 0), (0, 4)]),
        ("i,j->ji", [(1,), (3,)]),
        ("a...a", [(3, 2, 3)]),
    ],
)
def test_einsum_matches_numpy(rng, equation, shapes):
    feeds = {name: normal(rng, *shape) for name, shape in zip("pqrs", shapes, strict=False)}
    expected = [np.einsum(equation, *feeds.values())]
    proto = build_node_model("Einsum", feeds, equation=equation)
    assert_same(run_kernelrt(proto, feeds), expected)
    constants = {"p": feeds.pop("p")}
    assert_same(run_kernelrt(model(proto.graph.node, feeds, "y", constants), feeds), expected)


@pytest.mark.parametrize("equation", ["ij,jk", "i", "ijk", "ij->ii", "ij->k", "i.j", "...ijk"])
def test_einsum_rejects_invalid_equation(rng, equation):
    with pytest.raises(kernelrt.ModelError, match="Einsum"):
        kernelrt.load(build_node_model("Einsum", {"x": normal(rng, 2, 2)}, equation=equation))


@pytest.mark.parametrize(("alpha", "beta"), [(2.0, -1.0), (0.5, 1.25)])
def test_integer_gemm_matches_numpy(rng, alpha, beta):
    feeds = {name: rng.integers(-9, 9, shape, np.int32) for name, shape in [("a", (4, 3)), ("b", (4, 5)), ("c", 5)]}
    expected = (alpha * (feeds["a"].T @ feeds["b"]) + beta * feeds["c"]).astype(np.int32)
    assert_same(run_kernelrt(build_node_model("Gemm", feeds, alpha=alpha, beta=beta, transA=1), feeds), [expected])


def test_det_matches_numpy_for_zero_pivots_and_singular_matrices(rng):
    session = kernelrt.load(build_node_model("Det", {"x": normal(rng, 1, 1, 1)}))
    for side in 0, 1, 2, 19:
        x = normal(rng, 3, side, side)
        x[0, :1, :1] = x[1, :, :1] = 0
        assert_same([session.run({"x": x})["y"]], [np.linalg.det(x)])
