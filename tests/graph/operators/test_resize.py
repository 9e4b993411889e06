import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
    to_symbolic_types,
)

IMAGE = {"x": ("f4", ["n", 3, "h", "w"])}
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def create_floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("seed", range(15))
def test_random_resize_of_symbolic_image_matches_onnxruntime(seed):
    rng, mode = np.random.default_rng(seed), ["nearest", "linear", "cubic"][seed % 3]
    attributes = {"mode": mode, "coordinate_transformation_mode": COORDINATES[seed % 5]}
    if mode == "nearest":
        attributes["nearest_mode"] = str(rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]))
    else:
        antialias, exclude = rng.integers(2, size=2).tolist()
        attributes |= {"antialias": antialias, "exclude_outside": exclude if antialias or mode == "cubic" else 0}
    if rng.integers(2):
        inputs, scales_or_sizes = "x _ amounts", create_floats(*rng.choice([0.25, 0.5, 1, 1.5, 2, 4], 2))
    else:
        inputs, scales_or_sizes = "x _ _ amounts", 2 ** rng.integers(0, 5, 2)
    proto = model([node("Resize", inputs, "y", axes=[2, -1], **attributes)], IMAGE, "y", {"amounts": scales_or_sizes})
    session = kernelrt.load(proto)
    for height, width in rng.integers(4, 20, (3, 2)):
        feeds = {"x": normal(rng, 2, 3, height, width)}
        assert_same([session.run(feeds)["y"]], run_onnxruntime(proto, feeds))
    assert len(list(session.program.list_variants())) == 1


@pytest.mark.parametrize("scale", [0.7, 0.6, 1 / 3, 1 / 30, 13 / 41, 1.1, 2.7182817, 30])
@pytest.mark.parametrize("is_runtime_scale", [False, True])
def test_resize_with_inexact_scales_matches_onnxruntime(rng, scale, is_runtime_scale):
    resize = node("Resize", "x _ s", "y", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    scales, types = {"s": create_floats(1, 1, scale)}, {"x": ("f4", [1, 2, "n"])}
    proto = model([resize], types | scales, "y") if is_runtime_scale else model([resize], types, "y", scales)
    session = kernelrt.load(proto)
    for length in 30, 41, 82, 90, 123:
        feeds = {"x": normal(rng, 1, 2, length)} | (scales if is_runtime_scale else {})
        assert_same([session.run(feeds)["y"]], run_onnxruntime(proto, feeds))


def test_nearest_resize_by_integer_factor_is_one_copy(rng):
    proto = model([node("Resize", "x _ s", "y")], IMAGE, "y", {"s": create_floats(1, 1, 2, 3)})
    x, session = normal(rng, 2, 3, 4, 5), kernelrt.load(proto)
    assert_same([session.run({"x": x})["y"]], [x.repeat(2, 2).repeat(3, 3)])
    assert list_task_summaries(session) == ["copy"]


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_and_resize_before_opset_11_match_onnxruntime(rng, op_type, opset, mode):
    feeds, scales = {"x": normal(rng, 1, 3, 5, 7)}, [1.0, 1.0, 2.5, 0.6 if op_type == "Resize" else 2.0]
    if opset == 7:
        proto = model([node(op_type, "x", "y", mode=mode, scales=scales)], IMAGE, "y", opset=opset)
    else:
        proto = model([node(op_type, "x s", "y", mode=mode)], IMAGE, "y", {"s": create_floats(*scales)}, opset)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keep_aspect_ratio_policy_matches_reference(rng, policy):
    resize = node("Resize", "x _ _ s", "y", mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy, antialias=1)
    proto = model([resize], IMAGE, "y", {"s": ints(6, 6)})
    session = kernelrt.load(proto)
    for shape in (20, 9), (7, 16):
        feeds = {"x": normal(rng, 1, 3, *shape)}
        assert_same([session.run(feeds)["y"]], ReferenceEvaluator(proto).run(None, feeds))


def test_integer_pixels_round_and_saturate(rng):
    feeds = {"x": rng.choice([0, 255], (1, 1, 6, 6)).astype(np.uint8)}
    proto = model([node("Resize", "x _ s", "y", mode="cubic")], feeds, "y", {"s": create_floats(1, 1, 2, 2)})
    assert_same(run_kernelrt(proto, feeds), ReferenceEvaluator(proto).run(None, feeds))


def test_resize_supports_empty_inputs_and_outputs(rng):
    proto = model([node("Resize", "x _ s", "y", mode="linear")], IMAGE, "y", {"s": create_floats(1, 1, 0.25, 2)})
    for shape, expected in ((0, 3, 8, 2), (0, 3, 2, 4)), ((1, 3, 3, 2), (1, 3, 0, 4)), ((1, 3, 8, 0), (1, 3, 2, 0)):
        assert run_kernelrt(proto, {"x": normal(rng, *shape)})[0].shape == expected


@pytest.mark.parametrize(
    ("inputs", "scales_or_sizes", "length"),
    [
        ("x _ s", create_floats(-1), 3),
        ("x _ s", create_floats(np.nan), 3),
        ("x _ _ s", ints(-2), 3),
        ("x _ _ s", ints(2), 0),
    ],
)
def test_resize_rejects_invalid_scales_and_sizes(rng, inputs, scales_or_sizes, length):
    feeds = {"x": normal(rng, length), "s": scales_or_sizes}
    with pytest.raises(kernelrt.InputError, match="Resize_y"):
        run_kernelrt(model([node("Resize", inputs, "y", mode="linear")], to_symbolic_types(feeds, s=[]), "y"), feeds)
