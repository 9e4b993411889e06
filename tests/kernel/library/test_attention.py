import numpy as np
import pytest

import kernelrt
from tests.model_builders import assert_same, ints, list_task_summaries, model, node, normal


def load_attention(dtype="f4", clears_nan=False):
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("Mul", "q scale", "qs"),
        node("Mul", "kt scale", "ks"),
    ]
    nodes += [node("MatMul", "qs ks", "s"), node("Add", "s mask", "m"), node("Softmax", "m", "p")]
    nodes += (
        [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "w")] if clears_nan else [node("Identity", "p", "w")]
    )
    types = {"q": (dtype, "bhqd"), "k": (dtype, "bhkd"), "v": (dtype, "bhke"), "mask": (dtype, ["b", 1, "q", "k"])}
    constants = {"scale": np.array(0.5, dtype), "zero": np.array(0, dtype)}
    return kernelrt.load(model([*nodes, node("MatMul", "w v", "y")], types, "y", constants))


def compute_attention(q, k, v, mask, clears_nan=False):
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(2, 3) / 4 + mask
        weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
        weights /= weights.sum(3, keepdims=True)
    return (np.nan_to_num(weights) if clears_nan else weights) @ v


def create_feeds(rng, batch, query_count, key_count, key_size, feature_count, dtype="f4"):
    shapes = {
        "q": (2, query_count, key_size),
        "k": (2, key_count, key_size),
        "v": (2, key_count, feature_count),
        "mask": (1, query_count, key_count),
    }
    return {name: normal(rng, batch, *shape, dtype=dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_attention_runs_as_one_kernel_and_matches_numpy_at_every_size(rng, dtype):
    session = load_attention(dtype)
    assert list_task_summaries(session) == ["copy", "PanelAttention"]
    for sizes in [
        (1, 1, 1, 1, 1),
        (2, 5, 0, 4, 3),
        (0, 3, 3, 3, 3),
        (1, 1, 300, 64, 64),
        (1, 2, 99, 80, 7),
        *rng.integers(1, [3, 150, 220, 70, 70], (10, 5)),
    ]:
        feeds = create_feeds(rng, *sizes, dtype)
        assert_same([session.run(feeds)["y"]], [compute_attention(**feeds)])


@pytest.mark.parametrize("clears_nan", [False, True])
@pytest.mark.parametrize("query_count", [1, 4, 70])
def test_attention_with_masked_rows_and_nan_matches_numpy(rng, clears_nan, query_count):
    feeds = create_feeds(rng, 4, query_count, 230, 16, 16)
    feeds["mask"][0, 0, 0] = -np.inf
    feeds["mask"][1, 0, :, :200] = feeds["mask"][3, 0, :, 20:] = -np.inf
    feeds["mask"][2, 0, 0, 150] = np.nan
    assert_same(
        [load_attention(clears_nan=clears_nan).run(feeds)["y"]], [compute_attention(**feeds, clears_nan=clears_nan)]
    )


def load_cache_attention(dtype="f4", has_mask=False, **attributes):
    """Load attention over a preallocated cache whose valid lengths are the input `lengths`."""
    types = {"q": (dtype, ["b", 2, "q", 16]), "k": (dtype, ["b", 2, "k", 16]), "v": (dtype, "bhke")}
    types |= {"lengths": ("i8", "b")} | ({"mask": ("?", ["b", 1, 1, "k"])} if has_mask else {})
    layer = node("Attention", f"q k v {'mask' if has_mask else '_'} _ _ lengths", "y", **attributes)
    return kernelrt.load(model([layer], types, "y", opset=25))


def compute_cache_attention(q, k, v, lengths, mask=None, is_causal=0, left_window_size=-1, right_window_size=-1):
    """Compute each query separately in float64, from only the keys that it attends to."""
    result, key_index = np.zeros((*q.shape[:3], v.shape[3])), np.arange(k.shape[2])
    for batch, head, query in np.ndindex(q.shape[:3]):
        distance = key_index - (lengths[batch] - q.shape[2] + query)
        is_visible = (key_index < lengths[batch]) & (True if mask is None else mask[batch, 0, 0])
        for sign, limit in (-1, left_window_size), (1, 0 if is_causal else right_window_size):
            is_visible &= (limit < 0) | (sign * distance <= limit)
        if is_visible.any():
            scores = k[batch, head, is_visible].astype("f8") @ q[batch, head, query] / 4
            weights = np.exp(scores - scores.max())
            result[batch, head, query] = weights @ v[batch, head, is_visible] / weights.sum()
    return result.astype(q.dtype)


@pytest.mark.parametrize(
    ("dtype", "has_mask", "attributes"),
    [
        ("f4", False, {"left_window_size": 2**63 - 1}),
        ("f4", False, {"is_causal": 1}),
        ("f4", True, {"is_causal": 1, "left_window_size": 5}),
        ("f8", False, {"left_window_size": 1700, "right_window_size": 3}),
    ],
)
def test_key_ranges_exclude_nan_in_cache_padding(rng, dtype, has_mask, attributes):
    session = load_cache_attention(dtype, has_mask, **attributes)
    sizes = [(1, 8), (2, 300), (5, 0), (70, 3300), (130, 97), *rng.integers(1, [150, 400], (5, 2))]
    for query_count, key_count in sizes:
        feeds = create_feeds(rng, 3, query_count, key_count, 16, rng.integers(1, 40), dtype)
        feeds["lengths"] = ints(key_count, rng.integers(key_count + 1), 0)
        mask = feeds.pop("mask") > -0.5
        feeds |= {"mask": mask[:, :, :1]} if has_mask else {}
        for batch, length in enumerate(feeds["lengths"]):
            feeds["k"][batch, :, length:] = feeds["v"][batch, :, length:] = np.nan
        assert_same([session.run(feeds)["y"]], [compute_cache_attention(**feeds, **attributes)])


@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_reaches_only_queries_whose_window_contains_it(rng, name):
    attributes = {"is_causal": 1, "left_window_size": 9}
    feeds = {name: normal(rng, 1, 2, 150, 16) for name in "qkv"} | {"lengths": ints(150)}
    feeds[name][0, 0, [30, 133], 3] = np.nan
    expected = compute_cache_attention(**feeds, **attributes)
    assert np.isnan(expected).any(-1).sum() == 20
    assert_same([load_cache_attention(**attributes).run(feeds)["y"]], [expected])


def test_lengths_outside_the_cache_do_not_read_out_of_bounds(rng):
    feeds = {name: normal(rng, 2, 2, 40, 16) for name in "qkv"} | {"lengths": ints(-7, 2**40)}
    assert_same([load_cache_attention().run(feeds)["y"]], [compute_cache_attention(**feeds)])


@pytest.mark.parametrize("has_key_range", [False, True])
@pytest.mark.parametrize("query_count", [1, 3, 40])
def test_error_does_not_grow_with_key_count(rng, query_count, has_key_range):
    key_count = 90_001
    feeds = {"q": np.zeros((1, 2, query_count, 16), "f4"), "k": np.zeros((1, 2, key_count, 16), "f4")}
    feeds["q"][..., 0] = 4
    # Head 0 has two constant weights. The scores of head 1 increase, so every block rescales the running sums.
    feeds["k"][0, :, :, 0] = np.where(np.arange(key_count) == 0, 0.3, 0), np.linspace(0, 3, key_count)
    feeds["v"] = np.tile(rng.uniform(0.1, 1, 9).astype("f4"), (1, 2, key_count, 1))
    feeds["v"][..., 0] = np.arange(key_count) < 100
    expected = compute_cache_attention(**feeds, lengths=[key_count])
    if has_key_range:
        actual = load_cache_attention().run(feeds | {"lengths": ints(key_count)})["y"]
    else:
        actual = load_attention().run(feeds | {"mask": np.zeros((1, 1, query_count, key_count), "f4")})["y"]
    assert_same([actual], [expected], rtol=1e-5, atol=0)
