import pytest

import kernelrt
from tests.graph.operators.test_attention import build_microsoft_model
from tests.model_builders import assert_agrees_with_onnxruntime, model, node, normal, run_kernelrt, to_symbolic_types


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {"alpha": 0.5, "beta": 2.0}),
        ("Scale", {"scale": 3.0}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, 2.0, 3.0]}),
        ("ScaledTanh", {"alpha": 1.5, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 1.5, "beta": 0.5}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 4]}),
    ],
)
def test_legacy_operators_match_onnxruntime(rng, op_type, attributes):
    feeds = {"x": normal(rng, 2, 3, 6, 7)}
    assert_agrees_with_onnxruntime(
        model([node(op_type, "x", "y", **attributes)], to_symbolic_types(feeds), "y", opset=8), feeds
    )


def test_crop_rejects_window_outside_image(rng):
    feeds = {"x": normal(rng, 1, 1, 4, 4)}
    with pytest.raises(kernelrt.InputError, match="inside the image"):
        run_kernelrt(
            model([node("Crop", "x", "y", border=[1, 1, 0, 0], scale=[4, 2])], to_symbolic_types(feeds), "y", opset=8),
            feeds,
        )


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("CDist", [(5, 9), (70, 9)], {"metric": "euclidean"}),
        ("CDist", [(5, 9), (3, 9)], {"metric": "sqeuclidean"}),
        ("GridSample", [(2, 3, 5, 6), (2, 4, 3, 2)], {"mode": "bilinear"}),
        ("Trilu", [(2, 4, 5)], {"upper": 0}),
    ],
)
def test_contrib_operators_match_onnxruntime(rng, op_type, shapes, attributes):
    feeds = {name: normal(rng, *shape) for name, shape in zip("ab", shapes, strict=False)}
    assert_agrees_with_onnxruntime(build_microsoft_model(op_type, " ".join(feeds), "y", feeds, **attributes), feeds)
