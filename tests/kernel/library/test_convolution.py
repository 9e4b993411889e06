import itertools
import random

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import Scope
from kernelrt.kernel.library.conv.winograd import WinogradConv
from kernelrt.kernel.library.conv.winograd_transforms import Filtering
from tests.model_builders import assert_same, list_task_summaries, model, node, normal, to_symbolic_types


def convolve(x, w, strides, dilations, pads, group):
    """Compute the reference convolution in float64, one tap at a time."""
    rank = x.ndim - 2
    padded = np.pad(x.astype("f8"), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spatial_shape = [
        (n - (k - 1) * d - 1) // s + 1
        for n, k, d, s in zip(padded.shape[2:], w.shape[2:], dilations, strides, strict=True)
    ]
    y = np.zeros((len(x), group, len(w) // group, *spatial_shape))
    for tap in itertools.product(*map(range, w.shape[2:])):
        window = [
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, d, n, s in zip(tap, dilations, spatial_shape, strides, strict=True)
        ]
        patch = padded[(..., *window)].reshape(len(x), group, w.shape[1], *spatial_shape)
        y += np.einsum("ngc...,goc->ngo...", patch, w[(..., *tap)].reshape(group, -1, w.shape[1]))
    return y.reshape(len(x), len(w), *spatial_shape).astype(x.dtype)


@pytest.mark.parametrize("seed", range(24))
def test_conv_with_random_geometry_matches_reference_without_recompiling(rng, seed):
    choice = random.Random(seed)
    rank, group = choice.choice([1, 2, 2, 3]), choice.choice([1, 1, 2, 24])
    channels, filters = (1, choice.choice([1, 2])) if group == 24 else choice.choices([1, 3, 16, 40, 70], k=2)
    w = normal(rng, group * filters, channels, *choice.choices([1, 2, 3, 5], k=rank))
    strides, dilations = choice.choices([1, 1, 2, 3], k=rank), choice.choices([1, 1, 2], k=rank)
    geometry = {
        "strides": strides,
        "dilations": dilations,
        "pads": choice.choices([0, 1, 2], k=2 * rank),
        "group": group,
    }
    types = {"x": ("f4", [None, group * channels, *[None] * rank])}
    session = kernelrt.load(model([node("Conv", "x w", "y", **geometry)], types, "y", {"w": w}))
    compiled = kernelrt.stats().kernels_compiled
    for batch in 1, 2:
        x = normal(rng, batch, group * channels, *choice.choices(range(9, 14), k=rank))
        assert_same([session.run({"x": x})["y"]], [convolve(x, w, **geometry)], atol=2e-4)
    assert kernelrt.stats().kernels_compiled == compiled


@pytest.mark.parametrize(
    ("window", "dilations", "channels", "filters", "group"),
    [((3, 3), (1, 1), 96, 64, 1), ((3, 3), (2, 3), 96, 70, 1), ((1, 5), (1, 1), 96, 130, 1)]
    + [((3, 3, 3), (1, 1, 1), 96, 48, 1), ((3, 3), (1, 1), 53, 50, 1)]
    + [((3, 3), (1, 1), 64, 256, 2), ((3, 3), (1, 2), 35, 160, 5)]
    + [
        ((taps,), (dilation,), 96, 64, 1)
        for taps, dilation in [(2, 1), (3, 12), (4, 1), (5, 2), (7, 3), (11, 3), (16, 1)]
    ],
)
def test_winograd_matches_reference_for_finite_and_nonfinite_inputs(rng, window, dilations, channels, filters, group):
    w, rank = normal(rng, filters, channels, *window) / np.sqrt(channels * np.prod(window), dtype="f4"), len(window)
    pads = [taps // 2 * dilation for taps, dilation in zip(window, dilations, strict=True)]
    geometry = {"strides": [1] * rank, "dilations": dilations, "pads": [*pads, *(n + 1 for n in pads)], "group": group}
    types = {"x": ("f4", [None, group * channels, *[None] * rank])}
    session = kernelrt.load(model([node("Conv", "x w", "y", **geometry)], types, "y", {"w": w}), threads=3)
    assert "WinogradConv" in list_task_summaries(session)
    for batch, size in (0, 3), (1, 1), (3, 5), (1, round(600 ** (1 / rank))):
        x = normal(rng, batch, group * channels, *range(size, size + rank))
        assert_same([session.run({"x": x})["y"]], [convolve(x, w, **geometry)], atol=5e-5)
    x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_same([session.run({"x": x})["y"]], [convolve(x, w, **geometry)], atol=5e-5)


@pytest.mark.parametrize(
    ("window", "strides"), [((3, 3), (2, 2)), ((3, 4), (1, 2)), ((5,), (2,)), ((8,), (4,)), ((7,), (3,))]
)
def test_strided_winograd_matches_reference(rng, window, strides):
    w, rank = normal(rng, 130, 128, *window) / np.sqrt(128 * np.prod(window), dtype="f4"), len(window)
    geometry = {"strides": strides, "dilations": [1] * rank, "pads": [*(n // 2 for n in window)] * 2, "group": 1}
    types = {"x": ("f4", [4, 128, *[None] * rank])}
    session = kernelrt.load(model([node("Conv", "x w", "y", **geometry)], types, "y", {"w": w}))
    assert "WinogradConv" in list_task_summaries(session)
    for size in 1, 4, round(400 ** (1 / rank)):
        x = normal(rng, 4, 128, *range(size, size + rank))
        assert_same([session.run({"x": x})["y"]], [convolve(x, w, **geometry)], atol=5e-5)
    x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_same([session.run({"x": x})["y"]], [convolve(x, w, **geometry)], atol=5e-5)


@pytest.mark.parametrize("pads", [(0, 0), (20, 0), (3, 30)])
def test_winograd_splits_long_window_and_matches_reference(rng, pads):
    w, geometry = normal(rng, 64, 64, 11) / 30, {"strides": [1], "dilations": [2], "pads": pads, "group": 1}
    proto = model([node("Conv", "x w", "y", **geometry)], {"x": ("f4", [1, 64, None])}, "y", {"w": w})
    session = kernelrt.load(proto)
    assert sum("WinogradConv" in summary for summary in list_task_summaries(session)) == 2
    for length in max(21 - sum(pads), 1), 100:
        x = normal(rng, 1, 64, length)
        assert_same([session.run({"x": x})["y"]], [convolve(x, w, **geometry)], atol=5e-5)
    with Scope().activate():
        image, taps = (F.to_tensor(array) for array in (x.transpose(0, 2, 1), w.T[:5]))
        winograd = WinogradConv(P.Conv((1,), (2,), ((-4, -2),), 1), (Filtering(2, 5),), 64)
        window_slice = winograd.decompose(image, None, taps[None]).numpy()
    assert_same([window_slice.transpose(0, 2, 1)], [convolve(x[..., 4:-2], w[..., :5], [1], [2], [0, 0], 1)], atol=5e-5)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("group_size", "size", "stride"), [(1, 3, 1), (1, 7, 1), (1, 5, 2), (2, 3, 2), (4, 3, 1), (8, 3, 1)]
)
def test_small_group_conv_matches_reference_in_both_layouts(rng, channels_last, group_size, size, stride):
    w = normal(rng, 5 * group_size, group_size, size, size)
    geometry = {"strides": [stride] * 2, "dilations": [1, 2], "pads": [size // 2, size, 1, 2], "group": 5}
    order = [0, 3, 1, 2] if channels_last else [0, 1, 2, 3]
    nodes = [node("Transpose", "x", "t", perm=order), node("Conv", "t w", "y", **geometry)]
    shape = [None, None, None, len(w)] if channels_last else [None, len(w), None, None]
    session = kernelrt.load(model(nodes, {"x": ("f4", shape)}, "y", {"w": w}))
    for spatial_shape in (4, 5), (13, 37), (90, 200):
        x = normal(rng, 2, len(w), *spatial_shape)
        x[0, 0, 1, 1] = np.nan
        assert_same([session.run({"x": x.transpose(np.argsort(order))})["y"]], [convolve(x, w, **geometry)])


def test_conv_with_runtime_weights_matches_reference(rng):
    feeds = {"x": normal(rng, 2, 5, 8, 9), "w": normal(rng, 7, 5, 3, 2)}
    session = kernelrt.load(model([node("Conv", "x w", "y")], to_symbolic_types(feeds), "y"))
    assert_same([session.run(feeds)["y"]], [convolve(*feeds.values(), [1, 1], [1, 1], [0] * 4, 1)])


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_padded_pooling_matches_numpy(rng, kind):
    x = normal(rng, 2, 21, 11, 14)
    pool = node(kind, "x", "y", kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1])
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2]
    expected = (np.nanmax if kind == "MaxPool" else np.nanmean)(windows, (4, 5))
    for types in {"x": x}, to_symbolic_types({"x": x}):
        assert_same([kernelrt.load(model([pool], types, "y")).run({"x": x})["y"]], [expected])
