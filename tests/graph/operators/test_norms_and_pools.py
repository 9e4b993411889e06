import numpy as np
import pytest

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
    to_symbolic_types,
)


@pytest.mark.parametrize(
    ("op_type", "opset", "parameters", "attributes"),
    [
        ("LogSoftmax", 11, [], {}),
        ("LogSoftmax", 13, [], {"axis": 1}),
        ("Softmax", 11, [], {"axis": -2}),
        ("InstanceNormalization", 7, [(6,), (6,)], {}),
        ("GroupNormalization", 21, [(6,), (6,)], {"num_groups": 2}),
        ("BatchNormalization", 7, [(6, 4, 5)] * 4, {"spatial": 0}),
        ("BatchNormalization", 9, [(6,)] * 4, {}),
        ("RMSNormalization", 23, [(4, 5)], {"axis": 2}),
        ("LpNormalization", 7, [], {"axis": 0, "p": 1}),
        ("LRN", 7, [], {"size": 3, "alpha": 0.5}),
        ("LRN", 13, [], {"size": 5, "alpha": 0.5, "beta": 0.6}),
        ("MeanVarianceNormalization", 9, [], {"axes": [2, 3]}),
        ("GlobalLpPool", 7, [], {"p": 3}),
    ],
)
def test_norms_match_onnxruntime_and_accept_empty_batch(rng, op_type, opset, parameters, attributes):
    feeds = {"x": normal(rng, 3, 6, 4, 5)}
    constants = {f"p{i}": abs(normal(rng, *shape)) for i, shape in enumerate(parameters)}
    nodes = [node(op_type, " ".join(["x", *constants]), "y", **attributes)]
    proto = model(nodes, to_symbolic_types(feeds), "y", constants, opset)
    assert_agrees_with_onnxruntime(proto, feeds)
    assert run_kernelrt(proto, {"x": feeds["x"][:0]})[0].shape[:2] == (0, 6)


def test_group_normalization_has_per_group_scale_before_opset_21(rng):
    x, constants = normal(rng, 2, 6, 5), {"scale": normal(rng, 3), "bias": normal(rng, 3)}
    proto = model([node("GroupNormalization", "x scale bias", "y", num_groups=3)], {"x": x}, "y", constants, 18)
    groups = x.reshape(2, 3, 10)
    standardised = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + np.float32(1e-5))
    expected = standardised * constants["scale"][:, None] + constants["bias"][:, None]
    assert_same(run_kernelrt(proto, {"x": x}), [expected.reshape(x.shape)])


@pytest.mark.parametrize("groups", [1, 3, 4, 6])
def test_instance_norm_of_reshaped_image_matches_onnxruntime(rng, groups):
    """Exporters write a group norm this way. With four groups, some channels belong to two groups."""
    constants = {"w": normal(rng, 6, 2, 1, 1), "shape": np.array([0, groups, -1])}
    constants |= {"scale": normal(rng, groups), "bias": normal(rng, groups)}
    nodes = [
        node("Conv", "x w", "image"),
        node("Reshape", "image shape", "grouped"),
        node("InstanceNormalization", "grouped scale bias", "unit"),
        node("Shape", "image", "sizes"),
        node("Reshape", "unit sizes", "y"),
    ]
    feeds = {"x": normal(rng, 2, 2, 38, 30)}
    for types in feeds, {"x": ("f4", [None, 2, None, None])}:
        assert_agrees_with_onnxruntime(model(nodes, types, "unit y", constants), feeds)


def test_batch_norm_training_on_float16_computes_float32_statistics(rng):
    x, ones = (300 * normal(rng, 4, 3, 5)).astype("f2"), np.ones(3, "f4")
    norm = node("BatchNormalization", "x one one one one", "y mean var", training_mode=1, momentum=0.75)
    mean, var = x.astype("f4").mean((0, 2)), x.astype("f4").var((0, 2))
    expected = ((x - mean[:, None]) / np.sqrt(var)[:, None] + 1).astype("f2"), 0.75 + mean / 4, 0.75 + var / 4
    assert_same(run_kernelrt(model([norm], {"x": x}, "y mean var", {"one": ones}), {"x": x}), expected, rtol=2**-10)


@pytest.mark.parametrize("seed", range(12))
def test_random_pools_match_onnxruntime(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed // 4
    kernel = rng.integers(1, 4, rank)
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "pads": rng.integers(0, [*kernel, *kernel]).tolist(),
        "ceil_mode": int(rng.integers(2)),
    }
    op_type, outputs, operator_attributes = [
        ("MaxPool", "y indices", {"dilations": rng.integers(1, 3, rank).tolist()}),
        ("MaxPool", "y indices", {"storage_order": 1}),
        ("AveragePool", "y", {"count_include_pad": int(rng.integers(2))}),
        ("LpPool", "y", {"p": int(rng.integers(1, 4))}),
    ][seed % 4]
    feeds = {"x": normal(rng, 2, 3, *rng.integers(5, 9, rank)).round()}  # Rounding creates many ties.
    proto = model([node(op_type, "x", outputs, **attributes, **operator_attributes)], to_symbolic_types(feeds), outputs)
    assert_agrees_with_onnxruntime(proto, feeds)


def test_max_unpool_restores_each_maximum(rng):
    x, window = normal(rng, 2, 3, 6), {"kernel_shape": [2], "strides": [2]}
    nodes = [node("MaxPool", "x", "top indices", **window), node("MaxUnpool", "top indices", "y", **window)]
    expected = np.where(x == x.reshape(2, 3, 3, 2).max(3).repeat(2, 2), x, 0)
    assert_same(run_kernelrt(model(nodes, to_symbolic_types({"x": x}), "y"), {"x": x}), [expected])


def test_max_unpool_rejects_index_out_of_range(rng):
    feeds = {"x": normal(rng, 1, 1, 2), "indices": ints(0, 3)[None, None]}
    with pytest.raises(kernelrt.InputError, match="MaxUnpool_y"):
        run_kernelrt(model([node("MaxUnpool", "x indices", "y", kernel_shape=[2])], feeds, "y"), feeds)


def test_instance_norm_is_accurate_for_large_image_with_nonzero_mean(rng):
    feeds, constants = {"image": normal(rng, 1, 512, 512, 16) + 10}, {"one": np.ones(16, "f4")}
    nodes = [node("Transpose", "image", "x", perm=[0, 3, 1, 2]), node("InstanceNormalization", "x one one", "y")]
    x = feeds["image"].transpose(0, 3, 1, 2).astype(float)
    expected = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5) + 1
    assert_same(
        run_kernelrt(model(nodes, to_symbolic_types(feeds, image=[0, 1, 2]), "y", constants), feeds),
        [expected.astype("f4")],
    )


@pytest.mark.parametrize(
    ("op_type", "outputs", "opset", "attributes"),
    [
        ("MaxPool", "y indices", 21, {}),
        ("MaxPool", "y", 21, {"dilations": [2, 1]}),
        ("MaxPool", "y", 21, {"ceil_mode": 1}),
        ("AveragePool", "y", 21, {"auto_pad": "VALID"}),
        ("AveragePool", "y", 21, {"count_include_pad": 1, "pads": [1, 0, 0, 0]}),
        ("AveragePool", "y", 18, {"count_include_pad": 1}),
        ("LpPool", "y", 21, {"p": 3}),
    ],
)
def test_window_wider_than_input_matches_onnxruntime(rng, op_type, outputs, opset, attributes):
    nodes = [node(op_type, "x", outputs, kernel_shape=[4, 5], strides=[4, 3], **attributes)]
    proto = model(nodes, {"x": ("f4", [2, 3, "height", "width"])}, outputs, opset=opset)
    session = kernelrt.load(proto)
    for height, width in (9, 9), (2, 9), (4, 4), (1, 3), (9, 2), (9, 1), (8, 8):
        feeds = {"x": normal(rng, 2, 3, height, width)}
        expected = run_onnxruntime(proto, feeds)
        assert_same(list(session.run(feeds).values()), expected)
        assert_same(run_kernelrt(model(nodes, feeds, outputs, opset=opset), feeds), expected)


def test_window_two_strides_wider_than_input_is_rejected(rng):
    feeds = {"x": normal(rng, 1, 1, 2)}
    with pytest.raises(kernelrt.InputError, match="at least as large as its window"):
        run_kernelrt(
            model([node("MaxPool", "x", "y", kernel_shape=[6], strides=[2])], to_symbolic_types(feeds), "y"), feeds
        )
