"""Operators whose result's size depends on the data."""

import numpy as np
import pytest
from onnx import TensorProto

import kernelrt
from kernelrt.graph.primitives.nms import Suppress
from tests.graph.operators.single_node import build_node_model
from tests.model_builders import (
    assert_same,
    ints,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
)


def test_nonzero_needs_no_new_variant_for_any_size_or_count(rng):
    session = kernelrt.load(build_node_model("NonZero", {"x": normal(rng, 1, 1, 1)}), host_fallback=False)
    for shape in (1, 1, 1), (2, 0, 3), (2, 4, 4), (5, 7, 31):
        for values in [0, -0.0], [1, np.nan], [0, 0, -2]:
            x = rng.choice(np.float32(values), shape)
            assert_same([session.run({"x": x})["y"]], [np.array(np.nonzero(x))])
    assert len(session.program.list_variants()) == 2


@pytest.mark.parametrize("value", [0, 3])
def test_nonzero_of_scalar_has_no_coordinates(value):
    feeds = {"x": np.array(value)}
    assert run_kernelrt(build_node_model("NonZero", feeds), feeds)[0].shape == (0, bool(value))


def test_range_and_nonzero_derived_from_shapes_use_one_segment(rng):
    nodes = [
        node("Size", "x", "n"),
        node("Cast", "n", "limit", to=TensorProto.FLOAT),
        node("Range", "limit zero step", "down"),
        node("Shape", "x", "shape"),
        node("Expand", "step shape", "filled"),
        node("NonZero", "filled", "up"),
    ]
    constants = {"zero": np.float32(0), "step": np.float32(-2)}
    session = kernelrt.load(model(nodes, {"x": (np.float32, ["n"])}, "down up", constants))
    for n in 0, 1, 6, 7:
        results = session.run({"x": normal(rng, n)})
        assert_same(list(results.values()), [np.arange(n, 0, -2, np.float32), np.arange(n)[None]])
    assert len(session.program.list_variants()) == 1


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float64])
def test_range_with_runtime_bounds_matches_numpy(dtype):
    scalars = {name: np.array(1, dtype) for name in ("start", "limit", "delta")}
    session = kernelrt.load(build_node_model("Range", scalars))
    for bounds in np.array([(0, 7, 2), (5, -4, -3), (3, 1, 1), (-30000, 30000, 20000)], dtype):
        feeds = dict(zip(scalars, map(np.array, bounds), strict=True))
        assert_same([session.run(feeds)["y"]], [np.arange(*bounds.tolist()).astype(dtype)])
    assert len(session.program.list_variants()) == 2


def test_compress_accepts_short_condition_and_rejects_true_past_end(rng):
    feeds = {"x": normal(rng, 2, 4), "keep": np.array([True, False, True])}
    session = kernelrt.load(build_node_model("Compress", feeds, axis=-1))
    assert_same([session.run(feeds)["y"]], [feeds["x"][:, [0, 2]]])
    with pytest.raises(kernelrt.InputError, match="outside"):
        session.run(feeds | {"keep": np.ones(5, bool)})


@pytest.mark.parametrize("is_sorted", [0, 1])
@pytest.mark.parametrize("axis", [None, 1])
def test_unique_matches_numpy(rng, axis, is_sorted):
    attributes = {"sorted": is_sorted} | ({} if axis is None else {"axis": axis})
    session = kernelrt.load(build_node_model("Unique", {"x": normal(rng, 1, 1)}, outputs="y a b c", **attributes))
    for length in 0, 1, 200:
        x = rng.choice(np.float32([-1, 0, -0.0, 2, np.nan if axis is None else 3]), (3, length))
        y, first_indices, groups, counts = np.unique(x, True, True, True, axis)
        order = np.arange(len(first_indices)) if is_sorted else np.argsort(first_indices)
        expected = [y[..., order], first_indices[order], np.argsort(order)[groups.ravel()], counts[order]]
        assert_same(list(session.run({"x": x}).values()), expected)


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": -1, "sorted": 0}])
def test_unique_of_strings_matches_onnxruntime(attributes):
    feeds = {"x": np.array([["b", "a", "b"], ["", "c", ""]], object)}
    proto = build_node_model("Unique", feeds, outputs="y a b c", **attributes)
    assert_same(run_kernelrt(proto, feeds), run_onnxruntime(proto, feeds))


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("options", [(), (5,), (2**63 - 1, 0.3), (40, 0.1, 0.5), (9, 0.5, 99.0)])
def test_non_max_suppression_matches_onnxruntime(rng, centred, options):
    constants = {f"o{i}": np.array([x], np.float32 if i else np.int64) for i, x in enumerate(options)}
    types = {"boxes": normal(rng, 1, 1, 4), "scores": normal(rng, 1, 1, 1)}
    proto = build_node_model("NonMaxSuppression", types, constants, center_point_box=centred)
    session = kernelrt.load(proto, host_fallback=False)
    for images, classes, length in (1, 1, 1), (1, 2, 0), (2, 3, 300):
        feeds = {"boxes": 3 * normal(rng, images, length, 4), "scores": normal(rng, images, classes, length).round(1)}
        assert_same([session.run(feeds)["y"]], run_onnxruntime(proto, feeds))


def test_suppress_evaluate_selects_expected_boxes():
    boxes = np.float32([[[0, 0, 2, 2], [0, 1, 2, 3], [0, 2, 2, 4], [5, 5, 6, 6]]])
    scores = np.float32([[[3, 3, 1, 9], [1, 2, 1, 1]]])
    selected = Suppress(3).evaluate(boxes, scores, scores < 9, np.float32(0.3))
    assert selected.tolist() == [[[0, 2, -1], [1, 3, -1]]]


def test_non_max_suppression_runs_once_across_segments(rng):
    feeds = {"boxes": normal(rng, 1, 9, 4), "scores": normal(rng, 1, 2, 9)}
    session = kernelrt.load(build_node_model("NonMaxSuppression", feeds, {"max_count": ints(3)}))
    session.run(feeds)
    assert len(session.program.list_variants()) == 2
    assert list_task_summaries(session).count("Suppress") == 1
