import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    to_symbolic_types,
)


def generate_boxes(rng, count):
    corners = rng.uniform(-3, 14, (count, 2))
    return np.hstack([corners, corners + rng.uniform(0.1, 12, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_outside_image_matches_onnxruntime(rng, mode, padding):
    for corners in 0, 1:
        feeds = {"x": normal(rng, 2, 3, 4, 5), "grid": 2 * normal(rng, 2, 6, 7, 2)}
        sample = node("GridSample", "x grid", "y", mode=mode, padding_mode=padding, align_corners=corners)
        assert_agrees_with_onnxruntime(model([sample], to_symbolic_types(feeds, grid=[0, 1, 2]), "y", opset=16), feeds)


@pytest.mark.parametrize("rank", [1, 3])
def test_grid_sample_in_1d_and_3d_matches_reference(rng, rank):
    feeds = {"x": normal(rng, 2, 2, *[4, 1, 3][:rank]), "grid": normal(rng, 2, *[3] * rank, rank)}
    proto = model([node("GridSample", "x grid", "y")], feeds, "y")
    assert_same(run_kernelrt(proto, feeds), ReferenceEvaluator(proto).run(None, feeds))


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0]), ("border", [3, 1, 3])])
def test_grid_sample_pads_infinite_and_huge_coordinates(padding, expected):
    feeds = {"x": np.array([[[1, 2, 3]]], "f4"), "grid": np.array([np.inf, -np.inf, 1e30, np.nan], "f4")[None, :, None]}
    (y,) = run_kernelrt(model([node("GridSample", "x grid", "y", padding_mode=padding)], feeds, "y"), feeds)
    assert y[0, 0, :3].tolist() == expected


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 0)])
def test_roi_align_matches_reference_for_any_region_count(rng, mode, ratio):
    align = node("RoiAlign", "x r i", "y", mode=mode, sampling_ratio=ratio, output_height=2, output_width=3)
    types = {"x": ("f4", ["n", 3, "h", "w"]), "r": ("f4", ["k", 4]), "i": ("i8", ["k"])}
    proto = model([align], types, "y")
    session = kernelrt.load(proto)
    for count in 7, 1, 0:
        feeds = {"x": normal(rng, 2, 3, 12, 15), "r": generate_boxes(rng, count), "i": rng.integers(0, 2, count)}
        assert_same([session.run(feeds)["y"]], ReferenceEvaluator(proto).run(None, feeds))


def test_roi_align_before_opset_16_has_no_half_pixel_offset(rng):
    feeds = {"x": normal(rng, 2, 3, 8, 9), "r": generate_boxes(rng, 5), "i": ints(0, 1, 1, 0, 1)}
    align = node("RoiAlign", "x r i", "y", output_height=3, output_width=2, spatial_scale=0.5)
    assert_agrees_with_onnxruntime(model([align], feeds, "y", opset=10), feeds)


@pytest.mark.parametrize(("box", "image"), [([0, 0, 2, 2], 1), ([0, 0, np.inf, 2], 0)])
def test_roi_align_rejects_invalid_batch_index_or_box(rng, box, image):
    feeds = {"x": normal(rng, 1, 1, 4, 4), "r": np.array([box], "f4"), "i": ints(image)}
    with pytest.raises(kernelrt.InputError, match="RoiAlign_y"):
        run_kernelrt(model([node("RoiAlign", "x r i", "y")], feeds, "y"), feeds)


def test_max_roi_pool_matches_onnxruntime(rng):
    feeds = {
        "x": normal(rng, 2, 3, 7, 8),
        "r": np.hstack([rng.integers(0, 2, (9, 1)), generate_boxes(rng, 9)]).astype("f4"),
    }
    pool = node("MaxRoiPool", "x r", "y", pooled_shape=[2, 3], spatial_scale=0.75)
    assert_agrees_with_onnxruntime(model([pool], to_symbolic_types(feeds, r=[0]), "y"), feeds)


def test_grouped_deform_conv_matches_onnxruntime(rng):
    weights = {"w": normal(rng, 4, 3, 2, 3), "b": normal(rng, 4)}
    feeds = {"x": normal(rng, 2, 6, 5, 6), "o": normal(rng, 2, 36, 3, 3), "m": normal(rng, 2, 18, 3, 3)}
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    deform = node("DeformConv", "x w o b m", "y", group=2, offset_group=3, **window)
    assert_agrees_with_onnxruntime(model([deform], to_symbolic_types(feeds), "y", weights), feeds)


@pytest.mark.parametrize("seed", range(6))
def test_random_col2im_matches_reference(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    block, strides, dilations = rng.integers(1, 4, (3, rank))
    space, pads = rng.integers(7, 10, rank), rng.integers(0, 3, (2, rank))
    positions = (space + pads.sum(0) - (block - 1) * dilations - 1) // strides + 1
    feeds = {"x": normal(rng, 2, 2 * block.prod(), positions.prod()), "space": space}
    window = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.ravel().tolist()}
    proto = model([node("Col2Im", "x space block", "y", **window)], feeds, "y", {"block": block})
    assert_same(run_kernelrt(proto, feeds), ReferenceEvaluator(proto).run(None, feeds))
