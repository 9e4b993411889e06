import numpy as np
import pytest

import kernelrt
from tests.model_builders import assert_same, model, node, normal, run_kernelrt, to_symbolic_types


def compute_expected(x, weights, indices, bias):
    return (np.einsum("mk,mskn->msn", x.astype(float), weights.astype(float)[indices]) + bias[indices]).astype(x.dtype)


@pytest.mark.parametrize("transpose", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 2e-2)])
def test_even_and_skewed_selections_match_numpy(rng, transpose, dtype, tolerance):
    weights, bias = normal(rng, 5, 19, 21, dtype=dtype), normal(rng, 5, 21, dtype=dtype)
    nodes = [node("GroupedMatMul", "x w indices bias", "y", transB=transpose)]
    inputs = {"x": (dtype, ["rows", 19]), "indices": ("i4", ["rows", "selections"])}
    session = kernelrt.load(model(nodes, inputs, "y", {"w": weights.mT if transpose else weights, "bias": bias}, 29))
    for shape in (1, 1), (1, 2), (3, 2), (64, 3), (37, 1), (0, 2), (4, 0):
        x = normal(rng, shape[0], 19, dtype=dtype)
        for indices in rng.integers(0, 5, shape), np.full(shape, 4), rng.geometric(0.7, shape) % 5:
            actual = session.run({"x": x, "indices": indices.astype("i4")})["y"]
            assert_same([actual], [compute_expected(x, weights, indices, bias)], atol=tolerance)
    assert len(session.program.list_variants()) == 2  # The second is for empty outputs.


def test_grouped_matmul_ignores_nan_in_unselected_group(rng):
    feeds = {"x": normal(rng, 9, 4), "w": normal(rng, 3, 4, 6), "indices": rng.integers(1, 3, (9, 2))}
    feeds["w"][0] = np.nan
    actual = run_kernelrt(
        model([node("GroupedMatMul", "x w indices", "y")], to_symbolic_types(feeds), "y", opset=29), feeds
    )
    assert_same(actual, [compute_expected(*feeds.values(), np.zeros((3, 6)))])


@pytest.mark.parametrize("index", [-1, 3])
def test_group_index_out_of_range_is_rejected(rng, index):
    feeds = {"x": normal(rng, 2, 4), "indices": np.array([[0], [index]])}
    proto = model([node("GroupedMatMul", "x w indices", "y")], feeds, "y", {"w": normal(rng, 3, 4, 6)}, 29)
    with pytest.raises(kernelrt.InputError, match="GroupedMatMul_y"):
        run_kernelrt(proto, feeds)


def test_memory_is_proportional_to_the_operands(rng):
    feeds, weights = {"x": normal(rng, 256, 128), "indices": rng.integers(0, 8, (256, 2))}, normal(rng, 8, 128, 128)
    session = kernelrt.load(model([node("GroupedMatMul", "x w indices", "y")], feeds, "y", {"w": weights}, 29))
    operand_bytes = feeds["x"].nbytes + weights.nbytes + session.run(feeds)["y"].nbytes
    (segment_run,) = kernelrt.debug.profile(session, feeds).segment_runs
    assert segment_run.segment.memory.arena_bytes < 4 * operand_bytes
