import itertools

import numpy as np
import pytest

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    to_symbolic_types,
)


def compute_reference_conv_transpose(x, w, strides, dilations, pads, output_padding, group):
    rank, channels_per_group = x.ndim - 2, w.shape[1]
    extents = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
    full_shape = np.add(extents, np.subtract(w.shape[2:], 1) * dilations) + output_padding
    y = np.zeros((len(x), channels_per_group * group, *full_shape), x.dtype)
    for tap, channel in itertools.product(np.ndindex(w.shape[2:]), range(len(w))):
        first = channel // (len(w) // group) * channels_per_group
        slices = [slice(t * d, t * d + n, s) for t, d, n, s in zip(tap, dilations, extents, strides, strict=True)]
        y[:, first : first + channels_per_group, *slices] += x[:, channel, None] * w[channel, :, *tap].reshape(
            -1, *[1] * rank
        )
    return y[..., *(slice(pads[axis], n - pads[rank + axis]) for axis, n in enumerate(full_shape))]


@pytest.mark.parametrize("seed", range(12))
def test_random_conv_transpose_matches_reference_in_one_variant(seed):
    rng, rank = np.random.default_rng(seed), [1, 1, 2, 1, 2, 3][seed % 6]
    group, channels, channels_per_group = rng.integers(1, 4, 3).tolist()
    attributes = {
        "strides": rng.integers(1, 6 - rank, rank).tolist(),
        "dilations": rng.choice([1, 1, 2, 3], rank).tolist(),
        "pads": rng.integers(0, 2, 2 * rank).tolist(),
        "group": group,
    }
    attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    w = normal(rng, group * channels, channels_per_group, *rng.integers(1, 8 - rank, rank))
    bias = normal(rng, group * channels_per_group)
    types = {"x": ("f4", ["n", len(w), *"abc"[:rank]])}
    session = kernelrt.load(model([node("ConvTranspose", "x w b", "y", **attributes)], types, "y", {"w": w, "b": bias}))
    for batch in 2, 1, 0:
        x = normal(rng, batch, len(w), *rng.integers(3, 7, rank))
        expected = compute_reference_conv_transpose(x, w, **attributes) + bias.reshape(-1, *[1] * rank)
        assert_same([session.run({"x": x})["y"]], [expected])
    assert len(list(session.program.list_variants())) == 1


def test_grouped_conv_transpose_with_large_strides_matches_onnxruntime(rng):
    x, w = normal(rng, 1, 4, 3, 2), normal(rng, 4, 3, 10, 8)
    transposed = node("ConvTranspose", "x w", "y", strides=[5, 4], group=2, pads=[2, 2, 3, 2])
    assert_agrees_with_onnxruntime(model([transposed], {"x": x, "w": w}, "y"), {"x": x, "w": w})


@pytest.mark.parametrize(
    "attributes", [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}, {"output_shape": [8]}]
)
def test_conv_transpose_auto_pad_and_output_shape_match_onnxruntime(rng, attributes):
    feeds, w = {"x": normal(rng, 2, 3, 4)}, normal(rng, 3, 2, 5)
    nodes = [node("ConvTranspose", "x w", "y", strides=[2], **attributes)]
    assert_agrees_with_onnxruntime(model(nodes, to_symbolic_types(feeds, x=[0, 2]), "y", {"w": w}), feeds)


def test_conv_transpose_confines_infinity_to_its_window(rng):
    x, w = normal(rng, 1, 2, 6), normal(rng, 2, 3, 3)
    x[0, 1, 2] = np.inf
    actual = run_kernelrt(model([node("ConvTranspose", "x w", "y", strides=[2])], {"x": x}, "y", {"w": w}), {"x": x})
    assert_same(actual, [compute_reference_conv_transpose(x, w, [2], [1], [0, 0], [0], 1)])


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"strides": [0]}, "positive strides"), ({"auto_pad": "FULL"}, "auto_pad"), ({"group": 3}, "groups")],
)
def test_convolution_rejects_invalid_attributes(rng, op_type, attributes, message):
    feeds = {"x": normal(rng, 1, 2, 6), "w": normal(rng, 2, 2, 3)}
    with pytest.raises(kernelrt.ModelError, match=message):
        run_kernelrt(model([node(op_type, "x w", "y", **attributes)], feeds, "y"), feeds)


def test_conv_transpose_phases_and_bias_fuse_into_one_task(rng):
    weights = {"w": normal(rng, 32, 16, 16), "b": normal(rng, 16)}
    transposed = node("ConvTranspose", "x w b", "y", strides=[8], pads=[4, 4])
    session = kernelrt.load(model([transposed], {"x": ("f4", [1, 32, "t"])}, "y", weights))
    (summary,) = [summary for summary in list_task_summaries(session) if summary != "copy"]
    assert summary.endswith(" add")
