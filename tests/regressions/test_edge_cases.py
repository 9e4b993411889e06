"""Edge cases of operators: empty tensors, integer widths, extreme values, old opsets and omitted inputs."""

import numpy as np
import pytest

import kernelrt
from tests.model_builders import graph, ints, model, node
from tests.numpy_reference import (
    F16,
    F32,
    F64,
    I32,
    I64,
    U8,
    assert_outputs_match,
    conv,
    extract_windows,
    pad_image,
    sample_exact,
    softmax,
)

MIN_INT64, MAX_INT64 = np.iinfo(I64).min, np.iinfo(I64).max


def test_conv_network_accepts_empty_batch():
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("MaxPool", "c", "p", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "p", "g"),
        node("Flatten", "g", "f"),
        node("Gemm", "f v", "m"),
        node("Softmax", "m", "y"),
    ]
    assert_outputs_match(
        nodes,
        {"x": sample_exact(0, 2, 4, 4)},
        {"w": sample_exact(3, 2, 3, 3), "v": sample_exact(3, 5)},
        {"y": sample_exact(0, 5)},
    )


def test_operators_accept_mixed_empty_and_nonempty_operands():
    x, none, b = sample_exact(2, 3), sample_exact(2, 0), sample_exact(3, seed=1)
    nodes = [
        node("Concat", "none x none", "joined", axis=1),
        node("Gather", "x i", "gathered", axis=1),
        node("Gemm", "none w b", "bias"),
        node("Pad", "none pads", "padded"),
        node("ScatterElements", "x j none", "scattered", axis=1),
        node("Tile", "x repeats", "tiled"),
        node("Split", "x parts", "nothing all", axis=1),
    ]
    constants = {"w": sample_exact(0, 3), "b": b, "pads": ints(0, 1, 0, 2), "repeats": ints(1, 0), "parts": ints(0, 3)}
    expected = {
        "joined": x,
        "gathered": none,
        "bias": x * 0 + b,
        "padded": x * 0,
        "scattered": x,
        "tiled": none,
        "nothing": none,
        "all": x,
    }
    assert_outputs_match(nodes, {"x": x, "none": none, "i": ints(), "j": none.astype(I64)}, constants, expected)


def test_size_one_broadcasts_to_size_zero():
    nodes = [node("Add", "x none", "a"), node("Expand", "x shape", "b"), node("ReduceSum", "a", "total", keepdims=0)]
    assert_outputs_match(
        nodes,
        {"x": sample_exact(3, 1), "none": sample_exact(0)},
        {"shape": ints(1, 0)},
        {"a": sample_exact(3, 0), "b": sample_exact(3, 0), "total": F32(0)},
    )


def test_operators_accept_rank_zero_tensors():
    nodes = [
        node("ReduceSum", "x", "sum"),
        node("Shape", "x", "shape"),
        node("Size", "x", "size"),
        node("Transpose", "x", "t"),
        node("Flatten", "x", "flat", axis=0),
        node("Reshape", "flat shape", "back"),
        node("MatMul", "v v", "dot"),
    ]
    x, v = F32(1.5), sample_exact(5)
    assert_outputs_match(
        nodes,
        {"x": x, "v": v},
        {},
        {"sum": x, "shape": ints(), "size": I64(1), "t": x, "flat": F32([[x]]), "back": x, "dot": v @ v},
    )


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [
        (-1, MIN_INT64, -1),
        (MAX_INT64, MIN_INT64, -2),
        (MIN_INT64, MAX_INT64, MAX_INT64),
        (4, 1, 1),
        (3, -100, MIN_INT64),
        (100, 200, 1),
        (5, -1, -1),
    ],
)
def test_slice_with_extreme_bounds_matches_numpy(start, end, step):
    x = sample_exact(2, 7)
    constants = {"start": ints(start), "end": ints(end), "axis": ints(-1), "step": ints(step)}
    assert_outputs_match(
        [node("Slice", "x start end axis step", "y")], {"x": x}, constants, {"y": x[:, start:end:step]}
    )


def test_arithmetic_on_sizes_truncates_as_on_tensors():
    nodes = [
        node("Shape", "x", "s"),
        node("Sub", "s ten", "d"),
        node("Div", "d four", "q"),
        node("Mod", "d four", "m"),
        node("Mod", "d four", "r", fmod=1),
        node("Cast", "d", "byte", to=2),
        node("Cast", "d", "flag", to=9),
        node("Abs", "d", "a"),
    ]
    d = ints(-7, 0, 3)
    expected = {"q": ints(-1, 0, 0), "m": d % 4, "r": np.fmod(d, 4), "byte": d.astype(U8), "flag": d != 0, "a": abs(d)}
    assert_outputs_match(nodes, {"x": sample_exact(3, 10, 13)}, {"ten": I64(10), "four": I64(4)}, expected)


def test_shape_and_range_accept_reversed_bounds():
    nodes = [
        node("Shape", "x", "none", start=2, end=1),
        node("Shape", "x", "all", start=-9, end=9),
        node("Size", "x", "n"),
        node("Range", "n two back", "down"),
        node("Range", "n two two", "empty"),
    ]
    assert_outputs_match(
        nodes,
        {"x": sample_exact(2, 3, 2)},
        {"two": I64(2), "back": I64(-3)},
        {"none": ints(), "all": ints(2, 3, 2), "down": ints(12, 9, 6, 3), "empty": ints()},
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_integers_wrap_and_compare_at_their_own_width(dtype):
    limits = np.iinfo(dtype)
    a = np.array([limits.max, limits.max - 1, limits.min, 3, limits.max // 2 + 1] * 4, dtype)
    b = np.roll(a, 1)
    nodes = [
        node("Add", "a b", "s"),
        node("Div", "s two", "half"),
        node("Mul", "a b", "p"),
        node("Less", "a b", "l"),
        node("Max", "a b", "m"),
        node("Cast", "s", "f", to=11),
        node("ArgMin", "b", "indices", keepdims=0),
        node("TopK", "b k", "top where"),
        node("Abs", "a", "abs"),
        node("Sign", "a", "sign"),
    ]
    s, two = a + b, dtype(2)
    expected = {
        "half": (s - np.fmod(s, two)) // two,
        "p": a * b,
        "l": a < b,
        "m": np.maximum(a, b),
        "f": s.astype(F64),
        "indices": b.argmin(),
        "top": a[[0, 0]],
        "where": ints(1, 6),
        "abs": abs(a),
        "sign": np.sign(a),
    }
    assert_outputs_match(nodes, {"a": a, "b": b}, {"two": two, "k": ints(2)}, expected)


def test_int64_reductions_and_products_are_exact():
    x = ints(2**53 + 1, 2**53 + 3, -5, 2**40 + 1).reshape(2, 2)
    nodes = [
        node("ReduceSum", "x", "sum", keepdims=0),
        node("ReduceMax", "x", "max", keepdims=0),
        node("MatMul", "x w", "dot"),
        node("CumSum", "x one", "running"),
        node("Pow", "three n", "power"),
        node("Clip", "x _ cap", "clipped"),
        node("ReduceMean", "odd", "mean", keepdims=0),
    ]
    w, cap = ints(1, 2, 3, -1).reshape(2, 2), I64(2**53 + 2)
    expected = {
        "sum": x.sum(),
        "max": x.max(),
        "dot": x @ w,
        "running": x.cumsum(1),
        "power": ints(3**39),
        "clipped": x.clip(None, cap),
        "mean": I64(-3),
    }
    assert_outputs_match(
        nodes,
        {"x": x, "n": ints(39), "odd": ints(-3, -4)},
        {"w": w, "one": I64(1), "three": I64(3), "cap": cap},
        expected,
    )


def test_float64_operators_preserve_precision():
    x = 1 + sample_exact(3, 5).astype(F64) * 1e-9
    nodes = [
        node("Log", "x", "log"),
        node("Softmax", "x", "soft"),
        node("Gemm", "x x", "dot", transB=1),
        node("Tanh", "x", "tanh"),
        node("Sigmoid", "x", "sig"),
        node("ReduceMean", "x", "mean", keepdims=0),
        node("Pow", "x x", "pow"),
    ]
    expected = {
        "log": np.log(x),
        "soft": softmax(x),
        "dot": x @ x.T,
        "tanh": np.tanh(x),
        "sig": 1 / (1 + np.exp(-x)),
        "mean": x.mean(),
        "pow": x**x,
    }
    assert_outputs_match(nodes, {"x": x}, {}, expected, rtol=1e-13, atol=0)


def test_float16_sums_do_not_stall_or_overflow():
    x = np.full((1, 5000), 30, F16)
    nodes = [node("ReduceMean", "x", "mean"), node("ReduceL2", "x", "norm"), node("Softmax", "x", "soft")]
    assert_outputs_match(
        nodes,
        {"x": x},
        {},
        {"mean": x[:, :1], "norm": F16([[30 * 5000**0.5]]), "soft": np.full_like(x, 1 / 5000)},
        rtol=2e-3,
    )


def test_activations_match_numpy_for_large_magnitudes():
    x = F32([-1e30, -200, -90, -20, 0, 20, 90, 200, 1e30])
    nodes = [node(name, "x", name) for name in ("Softplus", "Sigmoid", "Tanh", "Mish", "Elu", "LogSoftmax")] + [
        node("ReduceLogSumExp", "x", "lse"),
        node("Gelu", "x", "Gelu", approximate="tanh"),
    ]
    soft = np.logaddexp(x, 0)
    expected = {
        "Softplus": soft,
        "Sigmoid": np.exp(-np.logaddexp(-x, 0)),
        "Tanh": np.tanh(x),
        "Mish": x * np.tanh(soft),
        "Elu": np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
        "LogSoftmax": x - x.max(),
        "lse": x[-1:],
        "Gelu": np.maximum(x, 0),
    }
    assert_outputs_match(nodes, {"x": x}, {}, expected)


@pytest.mark.parametrize("exponent", [0, 0.5, -0.5, -1, 3, 1 / 3])
def test_pow_of_special_values_matches_numpy(exponent):
    x = F32([-8, -1, 0, 2, np.inf, np.nan])
    with np.errstate(all="ignore"):
        y = np.power(x, np.full_like(x, exponent))
    assert_outputs_match([node("Pow", "x e", "y")], {"x": x}, {"e": F32(exponent)}, {"y": y})


def test_selection_ignores_nan_and_infinity_in_unselected_operand():
    x = F32([np.inf, -np.inf, -1, 4, 0])
    nodes = [
        node("Sqrt", "x", "r"),
        node("Greater", "x zero", "g"),
        node("Where", "g r zero", "y"),
        node("PRelu", "x half", "p"),
        node("Trilu", "square", "upper"),
    ]
    square = np.tile(x, (5, 1))
    assert_outputs_match(
        nodes,
        {"x": x, "square": square},
        {"zero": F32(0), "half": F32(0.5)},
        {"y": np.sqrt(np.maximum(x, 0)), "p": np.maximum(x, x / 2), "upper": np.triu(square)},
    )


def test_argmax_hardmax_and_round_break_ties_as_specified():
    x = F32([[1, 3, 3, 0, 3] * 7])
    nodes = [
        node("ArgMax", "x", "first", axis=1),
        node("ArgMax", "x", "last", axis=1, select_last_index=1),
        node("Hardmax", "x", "hot"),
        node("Round", "halves", "even"),
    ]
    halves = F32([-2.5, -0.5, 0.49999997, 1.5, 2.5, 8388609])
    assert_outputs_match(
        nodes,
        {"x": x, "halves": halves},
        {},
        {"first": [[1]], "last": [[34]], "hot": np.eye(1, 35, 1, F32), "even": np.rint(halves)},
        rtol=0,
    )


def test_softmax_before_opset_13_flattens():
    x = sample_exact(2, 3, 4)
    nodes = [node("Softmax", "x", "y"), node("LogSoftmax", "x", "z", axis=0)]
    assert_outputs_match(nodes, {"x": x}, {}, {"y": softmax(x, (1, 2)), "z": np.log(softmax(x, None))}, opset=11)


def test_opset_7_operators_accept_attributes_that_later_became_inputs():
    x = sample_exact(1, 1, 2, 4)
    nodes = [
        node("Clip", "x", "clip", min=0.0),
        node("Pad", "x", "pad", pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0),
        node("Slice", "x", "slice", starts=[1], ends=[99], axes=[3]),
        node("Squeeze", "x", "squeeze"),
        node("Unsqueeze", "x", "unsqueeze", axes=[5, 0]),
        node("Split", "x", "left right", axis=3, split=[1, 3]),
        node("TopK", "x", "top indices", k=1),
        node("Upsample", "x", "up", scales=[1.0, 1.0, 2.0, 1.5]),
        node("Dropout", "x", "drop"),
        node("ReduceSum", "x", "sum", axes=[2]),
    ]
    expected = {
        "clip": x.clip(0),
        "pad": pad_image(x, 1, 0, 0, 2, 3),
        "slice": x[..., 1:],
        "squeeze": x[0, 0],
        "unsqueeze": x[None, ..., None],
        "right": x[..., 1:],
        "top": x.max(3, keepdims=True),
        "up": x.repeat(2, 2)[..., [0, 0, 1, 2, 2, 3]],
        "drop": x,
        "sum": x.sum(2, keepdims=True),
    }
    assert_outputs_match(nodes, {"x": x}, {}, expected, opset=7)


def test_omitted_and_empty_optional_inputs_use_defaults():
    x, w = sample_exact(1, 1, 2, 4), sample_exact(1, 1, 1, 1, seed=1)
    nodes = [
        node("Clip", "x _ _", "clip"),
        node("Conv", "x w _", "conv"),
        node("Slice", "x zero one _ one", "slice"),
        node("Pad", "x pads _ last", "pad"),
        node("ReduceSum", "x none", "sum"),
        node("ReduceSumSquare", "x none", "squares", noop_with_empty_axes=1),
        node("Resize", "x nothing nothing sizes", "resize"),
        node("Dropout", "x _ _", "drop mask"),
    ]
    constants = {
        "w": w,
        "zero": ints(0),
        "one": ints(1),
        "pads": ints(1, 0),
        "last": ints(-1),
        "none": ints(),
        "nothing": F32([]),
        "sizes": ints(1, 1, 4, 4),
    }
    expected = {
        "clip": x,
        "conv": x * w,
        "slice": x,
        "pad": pad_image(x, 0, 1, 0, 0),
        "sum": x.sum(keepdims=True),
        "squares": x * x,
        "resize": x.repeat(2, 2),
        "mask": np.ones(x.shape, bool),
    }
    assert_outputs_match(nodes, {"x": x}, constants, expected)


@pytest.mark.parametrize(("auto_pad", "pads"), [("SAME_UPPER", (0, 0, 1, 1)), ("SAME_LOWER", (1, 1, 0, 0))])
def test_auto_pad_puts_odd_padding_on_specified_side(auto_pad, pads):
    x, w = sample_exact(1, 2, 6, 6), sample_exact(4, 1, 3, 3, seed=1)
    nodes = [
        node("Conv", "x w", "y", auto_pad=auto_pad, strides=[2, 2], group=2),
        node("AveragePool", "x", "mean", auto_pad=auto_pad, kernel_shape=[2, 2]),
        node("MaxPool", "x", "sparse", auto_pad=auto_pad, kernel_shape=[1, 1], strides=[2, 2]),
    ]
    mean = np.nanmean(extract_windows(pad_image(x, *pads, np.nan), (2, 2)), (4, 5))
    assert_outputs_match(
        nodes,
        {"x": x},
        {"w": w},
        {"y": conv(pad_image(x, *pads), w, 2)[..., ::2, ::2], "mean": mean, "sparse": x[..., ::2, ::2]},
    )


def test_pad_wider_than_tensor_matches_numpy():
    x = sample_exact(3)
    nodes = [node("Pad", "x pads", mode, mode=mode) for mode in ("reflect", "wrap", "edge")]
    assert_outputs_match(
        nodes, {"x": x}, {"pads": ints(7, 5)}, {mode: np.pad(x, (7, 5), mode) for mode in ("reflect", "wrap", "edge")}
    )


def test_max_pool_indices_count_batches_and_channels():
    x = np.random.default_rng(0).permutation(2 * 3 * 16).astype(F32).reshape(2, 3, 4, 4) - 100
    y = extract_windows(pad_image(x, 1, 1, 1, 1, -np.inf), (2, 2), 2).max((4, 5))
    pool = node("MaxPool", "x", "y indices", kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4)
    assert_outputs_match([pool], {"x": x}, {}, {"y": y, "indices": x.ravel().argsort()[(y + 100).astype(int)]})


def test_gather_and_one_hot_accept_indices_smaller_than_data():
    x, i = sample_exact(3, 4), I32([[3, -4], [0, 1]])
    nodes = [
        node("GatherElements", "x i", "y", axis=1),
        node("OneHot", "i depth values", "hot", axis=0),
        node("Gather", "x last", "column", axis=-1),
    ]
    hot = np.where(np.arange(3)[:, None, None] == i, F32(5), F32(-1))
    assert_outputs_match(
        nodes,
        {"x": x, "i": i},
        {"depth": I64(3), "values": F32([-1, 5]), "last": I32(-1)},
        {"y": np.take_along_axis(x[:2], i, 1), "hot": hot, "column": x[:, -1]},
    )


def test_einsum_with_diagonals_and_implicit_output_matches_numpy():
    a, b = sample_exact(3, 3), sample_exact(3, 3, seed=1)
    nodes = [
        node("Einsum", "a", "trace", equation="ii"),
        node("Einsum", "a b", "y", equation="kj, jB"),
        node("Einsum", "a b", "z", equation="ii,...j->...i"),
    ]
    assert_outputs_match(
        nodes, {"a": a, "b": b}, {}, {"trace": np.trace(a), "y": (a @ b).T, "z": np.einsum("ii,kj->ki", a, b)}
    )


def test_nonzero_without_matches_gives_empty_gather():
    nodes = [
        node("Greater", "x nine", "g"),
        node("NonZero", "g", "indices"),
        node("Transpose", "indices", "t"),
        node("GatherND", "x t", "found"),
        node("ReduceSum", "found", "sum"),
    ]
    assert_outputs_match(
        nodes, {"x": sample_exact(2, 3)}, {"nine": F32(9)}, {"indices": np.zeros((2, 0), I64), "sum": F32([0])}
    )


@pytest.mark.parametrize("condition", [True, False])
def test_if_ignores_shape_error_in_untaken_branch(condition):
    x = sample_exact(2, 3)
    valid = graph([node("Identity", "x", "same")], {}, "same")
    invalid = graph([node("Reshape", "x shape", "bad")], {}, "bad", {"shape": ints(7)})
    then, otherwise = (valid, invalid) if condition else (invalid, valid)
    assert_outputs_match(
        [node("If", "c", "y", then_branch=then, else_branch=otherwise)], {"x": x, "c": condition}, {}, {"y": x}
    )


@pytest.mark.parametrize("count", [0, 1, 3])
def test_loop_swaps_its_states(count):
    a, b = sample_exact(3), sample_exact(3, seed=1)
    steps = [node("Identity", "go", "more"), node("Identity", "q", "p2"), node("Identity", "p", "q2")]
    body = graph(steps, {"i": I64(0), "go": np.array(True), "p": a, "q": b}, "more p2 q2")
    expected = {"y": b, "z": a} if count % 2 else {"y": a, "z": b}
    assert_outputs_match(
        [node("Loop", "count _ a b", "y z", body=body)], {"a": a, "b": b}, {"count": I64(count)}, expected
    )


@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_pooling_accepts_window_far_larger_than_image(count_include_pad):
    x = sample_exact(2, 3, 5, 7)
    window = {"kernel_shape": [100_000] * 2, "strides": [100_000] * 2, "pads": [1, 0, 0, 0], "ceil_mode": 1}
    nodes = [
        node("AveragePool", "x", "mean", count_include_pad=count_include_pad, **window),
        node("MaxPool", "x", "maximum", **window),
    ]
    mean = pad_image(x, count_include_pad, 0, 0, 0).mean((2, 3), keepdims=True)
    assert_outputs_match(nodes, {"x": x}, {}, {"mean": mean, "maximum": x.max((2, 3), keepdims=True)})


def test_one_session_divides_sizes_of_either_sign():
    nodes = [node("Shape", "x", "s"), node("Sub", "s five", "d"), node("Div", "d two", "y"), node("Div", "five d", "z")]
    session = kernelrt.load(model(nodes, {"x": (F32, ["n"])}, "y z", {"five": I64(5), "two": I64(2)}))
    for size in (8, 2, 0, 6, 4):
        outputs = session.run({"x": sample_exact(size)})
        assert (outputs["y"], outputs["z"]) == (int((size - 5) / 2), int(5 / (size - 5)))
