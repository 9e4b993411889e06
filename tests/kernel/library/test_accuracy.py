"""The guarantees of docs/semantics.md, checked element by element for each product, convolution and sum kernel."""

import numpy as np
import pytest

import kernelrt
from tests.kernel.library.test_convolution import convolve
from tests.model_builders import ints, list_task_summaries, model, node, normal

RELATIVE_ERROR = 1e-5


def create_outliers(rng, shape):
    return normal(rng, *shape) * np.where(rng.random(shape) < 0.002, np.float32(1e9), 1)


def create_blocky_mask(rng, shape):
    """Return ones with runs of zeros along the last axis."""
    return np.broadcast_to(np.repeat(rng.random(shape[-1]) < 0.5, 7)[: shape[-1]], shape)


def create_absorbed_terms(rng, shape):
    """Return a leading 1 and then terms that a float32 running sum would drop entirely."""
    x = np.full(shape, 5e-8)
    x[..., 0] = 1
    return x


INPUTS = {
    "normal": lambda rng, shape: normal(rng, *shape),
    "constant": lambda rng, shape: np.full(shape, 0.1),
    "mask": create_blocky_mask,
    "masked": lambda rng, shape: normal(rng, *shape) * create_blocky_mask(rng, shape),
    "sparse": lambda rng, shape: (rng.random(shape) < 0.01) * rng.integers(1, 100, shape),
    "outliers": create_outliers,
    "absorbed": create_absorbed_terms,
    "ramp": lambda rng, shape: normal(rng, *shape) * 2.0 ** (np.arange(shape[-1]) % 29),
    "tiny": lambda rng, shape: create_outliers(rng, shape) * 1e-32,
}
WEIGHTS = {
    "normal": lambda rng, shape: normal(rng, *shape),
    "constant": lambda rng, shape: np.full(shape, 0.7),
    "integers": lambda rng, shape: rng.integers(-3, 4, shape),
    "pruned": lambda rng, shape: normal(rng, *shape) * (rng.random(shape) < 0.2),
    "cross": lambda rng, shape: normal(rng, *shape) * (np.arange(shape[-1]) != 0),
}


def create_array(kinds, kind, rng, shape):
    return np.array(kinds[kind](rng, shape), np.float32)


def assert_rounding_guarantees(load_session, evaluate, shape, rng, weights=()):
    """Check a session's rounding guarantees for every kind of input, and return the session.

    `evaluate(x, *weights)` computes the float64 result, which for nonnegative operands is the sum of magnitudes.
    """
    session, other_threads = load_session(threads=1), load_session(threads=3)
    for kind in INPUTS:
        x = create_array(INPUTS, kind, rng, shape)
        actual, operands = session.run({"x": x})["y"], [array.astype("f8") for array in (x, *weights)]
        expected, magnitudes = evaluate(*operands), evaluate(*map(abs, operands))
        assert (abs(actual - expected) <= RELATIVE_ERROR * magnitudes).all(), kind
        if all((array % 1 == 0).all() for array in operands):
            assert (actual == expected)[magnitudes < 2**24].all(), kind
        assert other_threads.run({"x": x})["y"].tobytes() == actual.tobytes(), kind
        for rows in slice(-1, None), slice(1, 4):
            assert session.run({"x": x[rows]})["y"].tobytes() == actual[rows].tobytes(), kind
    return session


def create_loader(nodes, shape, constants, **model_options):
    proto = model(nodes, {"x": ("f4", shape)}, "y", constants, **model_options)
    return lambda threads: kernelrt.load(proto, threads=threads)


@pytest.mark.parametrize("weights_kind", ["normal", "constant", "integers"])
@pytest.mark.parametrize(
    ("reduction_size", "column_count"), [(256, 128), (4096, 20), (70_001, 17), (30_000, 4), (50_000, 1)]
)
def test_matmul_meets_rounding_guarantees(rng, weights_kind, reduction_size, column_count):
    w = create_array(WEIGHTS, weights_kind, rng, (reduction_size, column_count))
    load_session = create_loader([node("MatMul", "x w", "y")], ["n", reduction_size], {"w": w})
    assert_rounding_guarantees(load_session, np.matmul, (21, reduction_size), rng, [w])


@pytest.mark.parametrize("reduction_size", [5, 300, 100_000])
def test_batched_matmul_with_symbolic_k_meets_error_bound(rng, reduction_size):
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("MatMul", "x t", "y")]
    load_session = create_loader(nodes, ["n", 5, "k"], {})
    for kind in "constant", "mask", "outliers", "absorbed":
        x = create_array(INPUTS, kind, rng, (2, 5, reduction_size)).astype("f8")
        actual = load_session(2).run({"x": x.astype("f4")})["y"]
        assert (abs(actual - x @ x.mT) <= RELATIVE_ERROR * (abs(x) @ abs(x).mT)).all(), kind


@pytest.mark.parametrize(
    ("bits", "block", "reduction_size"), [(4, 32, 608), (4, 256, 20_480), (8, 16, 1200), (2, 64, 192)]
)
def test_matmul_nbits_meets_rounding_guarantees(rng, bits, block, reduction_size):
    quantised = rng.integers(0, 1 << bits, (40, reduction_size), "u1")
    scales = 2 ** normal(rng, 40, reduction_size // block)
    fields = quantised.reshape(40, reduction_size // block, -1, 8 // bits) << np.arange(0, 8, bits, dtype="u1")
    w = ((quantised - np.float32(1 << (bits - 1))) * scales.repeat(block, 1)).T
    product = node(
        "MatMulNBits", "x w scales", "y", domain="com.microsoft", K=reduction_size, N=40, bits=bits, block_size=block
    )
    constants = {"w": fields.sum(-1, dtype="u1"), "scales": scales}
    load_session = create_loader([product], ["n", reduction_size], constants, domains={"com.microsoft": 1})
    session = assert_rounding_guarantees(load_session, np.matmul, (9, reduction_size), rng, [w])
    assert list_task_summaries(session) == ["PanelPackedMatMul"]


CONVOLUTIONS = {
    "3x3": ((32, 32, 3, 3), {}, (18, 23), "WinogradConv"),
    "grouped": ((128, 32, 3, 3), {"group": 2}, (9, 23), "WinogradConv"),
    "dilated": ((64, 64, 5), {"dilations": [2]}, (90,), "WinogradConv"),
    "strided": ((128, 128, 5), {"strides": [2]}, (70,), "WinogradConv"),
    "stem": ((16, 3, 7, 7), {"strides": [2, 2]}, (18, 23), "PanelMatMul"),
    "deep": ((16, 600, 3, 3), {"strides": [3, 3]}, (7, 9), "PanelMatMul"),
    "planes": ((8, 1, 7, 7), {"group": 8}, (18, 23), "PlaneWindows"),
    "depthwise": ((8, 1, 31, 31), {"group": 8}, (18, 23), "DepthwiseConv"),
    "multiplier": ((8, 1, 999), {"group": 4}, (600,), "reduce-add"),
}


@pytest.mark.parametrize("weights_kind", WEIGHTS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_conv_meets_rounding_guarantees(rng, name, weights_kind):
    weights_shape, attributes, spatial_shape, expected_kernel = CONVOLUTIONS[name]
    w, ones = create_array(WEIGHTS, weights_kind, rng, weights_shape), [1] * len(spatial_shape)
    geometry = {"strides": ones, "dilations": ones, "pads": [n // 2 for n in w.shape[2:]] * 2, "group": 1} | attributes
    channel_count = w.shape[1] * geometry["group"]
    declared = ["n", channel_count, *[None] * len(spatial_shape)]
    load_session = create_loader([node("Conv", "x w", "y", **geometry)], declared, {"w": w})
    shape = (3, channel_count, *spatial_shape)
    session = assert_rounding_guarantees(load_session, lambda x, w: convolve(x, w, **geometry), shape, rng, [w])
    if weights_kind == "normal":
        assert any(expected_kernel in summary for summary in list_task_summaries(session))


@pytest.mark.parametrize("weights_kind", WEIGHTS)
def test_winograd_with_runtime_weights_meets_error_bound(rng, weights_kind):
    geometry = {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4, "group": 1}
    w = create_array(WEIGHTS, weights_kind, rng, (32, 32, 3, 3))
    session = kernelrt.load(
        model([node("Conv", "x w", "y", **geometry)], {"x": ("f4", [1, 32, "h", "w"]), "w": w}, "y")
    )
    assert "WinogradConv" in list_task_summaries(session)
    for kind in "normal", "constant", "mask", "sparse":
        x = create_array(INPUTS, kind, rng, (1, 32, 18, 23))
        error = abs(session.run({"x": x, "w": w})["y"] - convolve(x.astype("f8"), w, **geometry))
        is_exact = weights_kind == "integers" and kind in ("mask", "sparse")
        assert (error <= (0 if is_exact else RELATIVE_ERROR) * convolve(abs(x), abs(w), **geometry)).all(), kind


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 7), (1,)), ((4, 300_000), (1,)), ((4, 20_000, 19), (1,)), ((4, 300, 300, 3), (1, 2))]
)
def test_reduction_meets_rounding_guarantees(rng, op_type, shape, axes):
    nodes, reduce = [node(op_type, "x axes", "y", keepdims=0)], np.sum if op_type == "ReduceSum" else np.mean
    x = normal(rng, *shape)
    results = []
    for declared in ["n", *shape[1:]], [None] * len(shape):
        load_session = create_loader(nodes, declared, {"axes": ints(*axes)})
        if op_type == "ReduceSum":
            assert_rounding_guarantees(load_session, lambda x: x.sum(axes), shape, rng)
        np.testing.assert_allclose(load_session(2).run({"x": abs(x)})["y"], reduce(abs(x), axes, "f8"), RELATIVE_ERROR)
    for batch in 1, len(x):
        session = create_loader(nodes, [batch, *shape[1:]], {"axes": ints(*axes)})(2)
        results.append(session.run({"x": x[:batch]})["y"][0].tobytes())
    assert results[0] == results[1]


@pytest.mark.parametrize("shape", [(4, 200_000), (4, 5000, 19)])
def test_cumsum_meets_rounding_guarantees(rng, shape):
    load_session = create_loader([node("CumSum", "x axis", "y")], [None] * len(shape), {"axis": ints(1)})
    assert_rounding_guarantees(load_session, lambda x: x.cumsum(1), shape, rng)


def test_lstm_result_is_bitwise_independent_of_batch_size(rng):
    weights = {"w": normal(rng, 1, 1200, 8) / 3, "r": normal(rng, 1, 1200, 300) / 17}
    session = create_loader([node("LSTM", "x w r", "y", hidden_size=300)], [4, "n", 8], weights)(2)
    x = normal(rng, 4, 7, 8)
    assert session.run({"x": x[:, :1]})["y"].tobytes() == session.run({"x": x})["y"][:, :, :1].tobytes()
