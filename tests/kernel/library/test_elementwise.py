import itertools

import numpy as np
import pytest

import kernelrt
from tests.model_builders import assert_same, ints, model, node, normal, run_kernelrt, to_symbolic_types

LENGTHS = [0, 1, 2, 15, 16, 17, 63, 64, 65, 200, 70_001]


def load_nodes(nodes, types, constants=(), outputs="y", **settings):
    return kernelrt.load(model(nodes, types, outputs, constants), **settings)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i2", "u4", "i8"])
def test_elementwise_ops_match_numpy_at_every_tail_length(rng, dtype):
    nodes = [
        node("Mul", "a b", "m"),
        node("Sub", "m a", "s"),
        node("Less", "a b", "less"),
        node("Where", "less s b", "y"),
    ]
    session = load_nodes(nodes, {"a": (dtype, ["n"]), "b": (dtype, ["n"])}, outputs="y less")
    for length in LENGTHS:
        a, b = (rng.integers(-100, 100, length).astype(dtype) for _ in range(2))
        assert_same(list(session.run({"a": a, "b": b}).values()), [np.where(a < b, a * b - a, b), a < b], 0, 0)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
def test_reductions_match_numpy_over_each_axis(rng, axes):
    nodes = [node("ReduceSum", "x axes", "sum"), node("ReduceMax", "x axes", "max", keepdims=0)]
    session = load_nodes(nodes, {"x": ("f4", "abc")}, {"axes": ints(*axes)}, "sum max")
    for shape in [(1, 1, 1), (3, 0, 5), (0, 2, 2), (5, 70, 131), (300, 3, 2), (2, 3, 40_001)]:
        x = rng.integers(-9, 10, shape).astype("f4")
        expected = [x.sum(axes, keepdims=True), x.max(axes, initial=-np.inf)]
        assert_same(list(session.run({"x": x}).values()), expected, 0, 0)


def test_long_reduce_sum_matches_float64_sum(rng):
    session = load_nodes([node("ReduceSum", "x", "y")], {"x": ("f4", ["n"])})
    for length in 0, 5, 4096, 3_000_001:
        x = rng.random(length, np.float32)
        assert_same([session.run({"x": x})["y"]], [x.sum(keepdims=True, dtype="f8").astype("f4")], 1e-6)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_matches_numpy_along_each_axis(rng, axis):
    session = load_nodes([node("Softmax", "x", "y", axis=axis)], {"x": ("f4", "abc")})
    for shape in [(1, 1, 1), (2, 0, 3), (4, 9, 130), (70, 3, 5)]:
        x = 30 * normal(rng, *shape)
        weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
        assert_same([session.run({"x": x})["y"]], [weights / weights.sum(axis, keepdims=True)])


def test_layer_norm_is_accurate_with_large_mean(rng):
    x, gain = rng.integers(-5, 6, (7, 96)).astype("f4") + 16384, normal(rng, 96)
    centred = x - x.mean(1, keepdims=True, dtype="f8")
    expected = (centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * gain).astype("f4")
    actual = run_kernelrt(model([node("LayerNormalization", "x gain", "y")], {"x": x}, "y", {"gain": gain}), {"x": x})
    assert_same(actual, [expected], atol=2e-3)  # At this magnitude, the mean itself rounds by 1e-3.


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[1:])
@pytest.mark.parametrize("dtype", ["f4", "u1", "i8"])
def test_transpose_matches_numpy_for_each_permutation(rng, order, dtype):
    session = load_nodes([node("Transpose", "x", "y", perm=order)], {"x": (dtype, "abc")})
    for shape in [(1, 1, 1), (3, 0, 2), (33, 70, 19), (16, 32, 64)]:
        x = rng.integers(0, 250, shape).astype(dtype)
        np.testing.assert_array_equal(session.run({"x": x})["y"], x.transpose(order))


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_rejects_out_of_range_index_and_session_stays_usable(rng, axis):
    x = normal(rng, 40, 40)
    session = load_nodes([node("Gather", "x i", "y", axis=axis)], {"x": x, "i": ("i8", ["n"])})
    valid_indices = rng.integers(-40, 40, 21)
    for invalid_index, position in itertools.product([40, -41, 2**32, -(2**63)], [0, 20]):
        with pytest.raises(kernelrt.InputError, match="node 'Gather_y' was given an index outside"):
            session.run({"x": x, "i": np.where(np.arange(21) == position, invalid_index, valid_indices)})
        np.testing.assert_array_equal(session.run({"x": x, "i": valid_indices})["y"], x.take(valid_indices, axis))


def test_gather_of_nearby_columns_matches_numpy(rng):
    session = load_nodes([node("Gather", "x i", "y", axis=1)], {"x": ("i4", "ab"), "i": ("i8", ["n"])})
    for length, count in (1, 20), (7, 100), (50, 131), (300, 150), (300, 100):
        x, indices = rng.integers(-(2**31), 2**31, (3, length), "i4"), np.arange(count) * length // count
        for order in indices, indices[::-1]:
            np.testing.assert_array_equal(session.run({"x": x, "i": order})["y"], x[:, order])


def test_integer_division_truncates_and_never_traps():
    lowest = np.iinfo(np.int64).min
    feeds = {"a": ints(7, -7, 2**60 + 1, 5, lowest), "b": ints(2, 2, -7, 0, -1)}
    expected = ints(3, -3, -((2**60 + 1) // 7), 0, lowest)
    assert_same(run_kernelrt(model([node("Div", "a b", "y")], to_symbolic_types(feeds), "y"), feeds), [expected])


def test_results_are_bitwise_independent_of_thread_count(rng):
    feeds, w = {"x": normal(rng, 67, 4099)}, normal(rng, 4099, 61)
    nodes = [node("MatMul", "x w", "product"), node("ReduceSum", "x", "total"), node("Softmax", "x", "weights")]
    proto = model(nodes, to_symbolic_types(feeds), "product total weights", {"w": w})
    single_threaded, *others = (
        [y.tobytes() for y in run_kernelrt(proto, feeds, threads=threads)] for threads in (1, 2, 5)
    )
    assert others == [single_threaded, single_threaded]


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i2"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_transpose_add_with_short_last_axis_matches_numpy(rng, dtype, channels):
    offsets = np.arange(channels, dtype=dtype)
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("Add", "t offsets", "y")]
    session = kernelrt.load(model(nodes, {"x": (dtype, ["n", channels, "w"])}, "y", {"offsets": offsets}))
    for batch, width in (1, 0), (2, 1), (3, 67), (1, 40001):
        x = rng.integers(0, 99, (batch, channels, width)).astype(dtype)
        np.testing.assert_array_equal(session.run({"x": x})["y"], x.transpose(0, 2, 1) + offsets)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_interleaved_store_preserves_gaps_between_pixels(rng, dtype):
    nodes = [node("Transpose", "x", "t", perm=[1, 0]), node("Concat", "z t", "y", axis=1)]
    session = kernelrt.load(model(nodes, {"x": (dtype, [3, "w"]), "z": (dtype, ["w", 1])}, "y"))
    for width in 1, 64, 40001:
        x, z = (rng.integers(0, 99, shape).astype(dtype) for shape in [(3, width), (width, 1)])
        np.testing.assert_array_equal(session.run({"x": x, "z": z})["y"], np.hstack([z, x.T]))


def test_concat_matches_numpy_around_memmove_threshold(rng):
    types = {name: ("f4", ["rows", name]) for name in "ab"}
    session = kernelrt.load(model([node("Concat", "a b", "y", axis=1)], types, "y"))
    for widths in (2047, 2048), (5, 200001), (0, 2049):
        a, b = (normal(rng, 3, width) for width in widths)
        np.testing.assert_array_equal(session.run({"a": a, "b": b})["y"], np.hstack([a, b]))


@pytest.mark.parametrize("channels", [48, 160])
def test_reduce_mean_over_image_does_not_accumulate_rounding_error(channels):
    x = np.full((1, 300, 300, channels), 0.1, "f4")
    for types in {"x": x}, to_symbolic_types({"x": x}, x=[0, 1, 2]):
        (y,) = run_kernelrt(model([node("ReduceMean", "x axes", "y")], types, "y", {"axes": ints(1, 2)}), {"x": x})
        np.testing.assert_allclose(y, x[:, :1, :1], rtol=1e-5)
