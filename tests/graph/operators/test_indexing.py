"""Gathers, scatters, padding and the other operators that move elements."""

import numpy as np
import pytest

import kernelrt
from tests.graph.operators.single_node import build_node_model
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
    to_symbolic_types,
)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_with_runtime_pads_crops_and_matches_numpy(rng, mode):
    session = kernelrt.load(build_node_model("Pad", {"x": normal(rng, 1, 1), "pads": ints(0, 0, 0, 0)}, mode=mode))
    for shape, pads in [
        ((3, 5), (1, 2, 2, 1)),
        ((2, 3), (5, 7, 1, 9)),
        ((1, 1), (2, 1, 1, 2)),
        ((4, 6), (-1, 3, 2, -2)),
    ]:
        x, (top, left, bottom, right) = normal(rng, *shape), pads
        cropped = x[max(-top, 0) :, : shape[1] + min(right, 0)]
        expected = np.pad(cropped, np.maximum([(top, bottom), (left, right)], 0), mode)
        assert_same([session.run({"x": x, "pads": ints(*pads)})["y"]], [expected])


def test_pad_takes_attributes_before_opset_11(rng):
    feeds = {"x": normal(rng, 2, 3)}
    assert_agrees_with_onnxruntime(build_node_model("Pad", feeds, opset=7, pads=[0, -1, 2, 1], value=1.5), feeds)


def test_reflect_pad_rejects_empty_axis():
    feeds = {"x": np.zeros((2, 0), np.float32)}
    with pytest.raises(kernelrt.InputError, match="empty axis"):
        run_kernelrt(build_node_model("Pad", feeds, {"pads": ints(0, 1, 0, 1)}, mode="reflect"), feeds)


def test_sizes_stay_symbolic_through_tile_scatter_scan_and_pad(rng):
    nodes = [
        node("Shape", "x", "shape"),
        node("Tile", "shape two", "twice"),
        node("ScatterND", "twice index two", "edited"),
        node("CumSum", "edited axis", "totals"),
        node("Pad", "totals trim", "trimmed"),
        node("Pad", "x trimmed", "y"),
    ]
    constants = {"two": ints(2), "index": ints(1)[None], "axis": np.int64(0), "trim": ints(1, -1)}
    proto = model(nodes, {"x": (np.float32, ["a", "b"])}, "y", constants)
    session = kernelrt.load(proto)
    for shape in (2, 3), (5, 1):
        feeds = {"x": normal(rng, *shape)}
        assert_same([session.run(feeds)["y"]], run_onnxruntime(proto, feeds))
    assert len(session.program.list_variants()) == 1


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_elements_with_repeated_indices_matches_onnxruntime(rng, reduction):
    for axis, shape in enumerate([(7, 3, 4), (2, 9, 3), (2, 3, 0)]):
        data = normal(rng, 2, 3, 4)
        feeds = {"data": data, "i": rng.integers(-2, 2, shape), "updates": normal(rng, *shape)}
        proto = build_node_model("ScatterElements", feeds, axis=axis, reduction=reduction)
        expected = run_onnxruntime(proto, feeds)
        assert_same(run_kernelrt(proto, feeds), expected)
        assert_same(run_numpy_reference(proto, feeds), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_scatter_nd_applies_slices_in_order(rng, threads):
    feeds = {"data": normal(rng, 5001, 67), "i": rng.integers(-5001, 5001, (9000, 1)), "updates": normal(rng, 9000, 67)}
    expected = feeds["data"].astype(float)
    np.add.at(expected, feeds["i"][:, 0], feeds["updates"])
    (actual,) = run_kernelrt(build_node_model("ScatterND", feeds, reduction="add"), feeds, threads=threads)
    np.testing.assert_array_equal(actual, expected.astype("f4"))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.float64])
def test_scatter_nd_into_transpose_with_concatenated_indices_matches_numpy(rng, dtype):
    nodes = [
        node("Transpose", "x", "t"),
        node("Concat", "i j", "indices", axis=-1),
        node("ScatterND", "t indices updates", "y"),
    ]
    x, updates = (rng.integers(0, 2, shape).astype(dtype) for shape in [(5, 4, 3), (2, 5)])
    feeds = {"x": x, "i": ints(2, 0)[:, None], "j": ints(-1, 1)[:, None], "updates": updates}
    expected = x.T.copy()
    expected[[2, 0], [-1, 1]] = updates
    assert_same(run_kernelrt(model(nodes, feeds, "y"), feeds), [expected])


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_gather_and_scatter_reject_index_out_of_range(rng, op_type, index):
    feeds = {"data": normal(rng, 3, 1), "i": ints(0, index)[:, None]}
    feeds |= {"updates": normal(rng, 2, 1)} if "Scatter" in op_type else {}
    with pytest.raises(kernelrt.InputError, match=f"{op_type}_y.*outside"):
        run_kernelrt(build_node_model(op_type, feeds), feeds)


@pytest.mark.parametrize("start", [-1, 4])
def test_linear_tensor_scatter_rejects_write_out_of_range(rng, start):
    feeds = {"cache": normal(rng, 1, 5, 3), "update": normal(rng, 1, 2, 3), "write_indices": ints(start)}
    with pytest.raises(kernelrt.InputError, match="outside"):
        run_kernelrt(build_node_model("TensorScatter", feeds, opset=24), feeds)


def test_slice_with_runtime_bounds_adds_one_segment_and_accepts_any_int64():
    x, limits = np.arange(6, dtype=np.float32), np.iinfo(np.int64)
    names = ["starts", "ends", "axes", "steps"]
    nodes = [node("Slice", "x starts ends axes steps", "y")]
    proto = model(nodes, {"x": (x.dtype, ["n"])} | dict.fromkeys(names, ints(0)), "y")
    session = kernelrt.load(proto)
    bounds = [
        (1, 4, 1),
        (2, limits.max, 1),
        (-2, -6, -2),
        (-1, limits.min, -1),
        (limits.min, 3, 1),
        (-9, -9, -1),
        (limits.max, 0, -3),
    ]
    for index, (start, stop, step) in enumerate(bounds):
        feeds = {"x": x} | dict(zip(names, map(ints, (start, stop, 0, step)), strict=True))
        assert_same([session.run(feeds)["y"]], run_onnxruntime(proto, feeds))
        assert index > 0 or len(session.program.list_variants()) == 2


def test_split_requires_equal_parts_without_num_outputs(rng):
    feeds = {"x": normal(rng, 7)}
    assert_agrees_with_onnxruntime(build_node_model("Split", feeds, outputs="a b", num_outputs=2), feeds)
    with pytest.raises(kernelrt.InputError, match="2 equal parts"):
        run_kernelrt(build_node_model("Split", feeds, opset=11, outputs="a b"), feeds)


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes"),
    [
        ("Tile", {"repeats": ints(2, 1, 0, 3)}, {}),
        ("Tile", {"repeats": ints(1, 2, 3, 2)}, {}),
        ("Trilu", {"k": np.int64(-1)}, {"upper": 0}),
        ("DepthToSpace", {}, {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", {}, {"blocksize": 2}),
        ("Flatten", {}, {"axis": -1}),
        ("Slice", {}, {"starts": [1, -3], "ends": [9, -1], "axes": [1, 3], "opset": 9}),
        ("Unsqueeze", {}, {"axes": [4, 0], "opset": 9}),
        ("Squeeze", {}, {"opset": 11}),
    ],
)
def test_shape_operators_at_symbolic_sizes_match_onnxruntime(rng, op_type, constants, attributes):
    for shape in (1, 4, 2, 6), (3, 8, 4, 2):
        feeds = {"x": normal(rng, *shape)}
        assert_agrees_with_onnxruntime(build_node_model(op_type, feeds, constants, **attributes), feeds)


def test_one_hot_and_reverse_sequence_at_symbolic_sizes_match_onnxruntime(rng):
    feeds = {"i": rng.integers(-7, 7, (3, 4)), "depth": ints(5)}
    assert_agrees_with_onnxruntime(build_node_model("OneHot", feeds, {"values": np.float32([-1, 2])}, axis=1), feeds)
    feeds = {"x": normal(rng, 4, 3, 2), "lengths": ints(4, 1, 2)}
    assert_agrees_with_onnxruntime(build_node_model("ReverseSequence", feeds), feeds)


def test_squeeze_with_empty_axes_is_identity(rng):
    feeds = {"x": normal(rng, 1, 3, 1)}
    assert_same(run_kernelrt(build_node_model("Squeeze", feeds, {"axes": ints()}), feeds), [feeds["x"]])


@pytest.mark.parametrize("length", [-1, 4])
def test_reverse_sequence_rejects_length_out_of_range(rng, length):
    feeds = {"x": normal(rng, 3, 2), "lengths": ints(1, length)}
    with pytest.raises(kernelrt.InputError, match="outside"):
        run_kernelrt(build_node_model("ReverseSequence", feeds), feeds)


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4"])
def test_scatter_mean_of_large_integers_is_exact(rng, dtype):
    limits = np.iinfo(dtype)
    data, updates = (rng.integers(limits.min, limits.max, (count, 6), dtype, endpoint=True) for count in (5, 40))
    data[:, :2] = updates[:, :2] = limits.min, limits.max
    indices = rng.integers(0, 4, (40, 1))
    terms = [np.vstack([row, updates[indices[:, 0] == index]]).astype(object) for index, row in enumerate(data)]
    expected = np.array([rows.sum(0) // len(rows) for rows in terms], dtype)
    feeds = {"data": data, "indices": indices, "updates": updates}
    assert_same(run_kernelrt(build_node_model("ScatterND", feeds, opset=29, reduction="mean"), feeds), [expected])


def test_scatter_mean_of_large_float64_is_finite():
    data, updates = np.array([1.5e308, 1.5e308, 5e-324]), np.array([[1.5e308, 1.5e308, 5e-324], [0, -np.inf, 5e-324]])
    feeds = {"data": data[None], "indices": ints(0, 0)[:, None], "updates": updates}
    actual = run_kernelrt(build_node_model("ScatterND", feeds, opset=29, reduction="mean"), feeds)
    assert_same(actual, [np.array([[1e308, -np.inf, 5e-324]])], rtol=1e-15, atol=0)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("op_type", "index_shape"), [("ScatterElements", (-1,)), ("ScatterND", (-1, 1))])
def test_scatter_add_of_many_updates_does_not_drift(op_type, index_shape, is_symbolic):
    updates = np.full(300_000, 0.1, "f4")
    feeds = {"data": np.ones(2, "f4"), "indices": np.ones(len(updates), "i8").reshape(index_shape), "updates": updates}
    nodes = [node(op_type, "data indices updates", "y", reduction="add")]
    actual = run_kernelrt(model(nodes, to_symbolic_types(feeds) if is_symbolic else feeds, "y"), feeds)
    assert_same(actual, [np.array([1, 1 + updates.sum(dtype="f8")], "f4")], rtol=2e-7, atol=0)
