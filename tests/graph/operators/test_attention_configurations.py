"""Compares the attention operators of com.microsoft with ONNX Runtime on seeded random configurations."""

import numpy as np
import pytest

from tests.kernel.library.test_int8_matmul import create_quantised_values
from tests.model_builders import assert_agrees_with_onnxruntime, model, node, normal

SEEDS = range(6)


def choose(rng, *options):
    return options[rng.integers(len(options))]


def assert_node_matches_onnxruntime(op_type, inputs, outputs, **attributes):
    """`inputs` maps each input's name, in order, to its array or to None if it is omitted."""
    feeds = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
    names = " ".join(name if name in feeds else "_" for name in inputs)
    layer = node(op_type, names, outputs, domain="com.microsoft", **attributes)
    assert_agrees_with_onnxruntime(model([layer], feeds, outputs, domains={"com.microsoft": 1}), feeds)


def generate_padding_mask(rng, batch, query_count, key_count):
    """Key 0 is never padding, because float32 scores lose their precision beside `mask_filter_value`."""
    ends, offsets = rng.integers(1, key_count + 1, batch), np.arange(batch + 1)
    masks = [ends, np.concatenate([ends, offsets * query_count, offsets * key_count])]
    masks += [
        rng.integers(0, 2, (*shape, key_count)) | (np.arange(key_count) == 0)
        for shape in [[batch], [batch, query_count]]
    ]
    return choose(rng, None, *(mask.astype("i4") for mask in masks))


def generate_score_attributes(rng):
    return {
        "unidirectional": choose(rng, 0, 1),
        "scale": choose(rng, None, 0.3),
        "mask_filter_value": choose(rng, None, -2.0, -1e9),
    }


def generate_bias(rng, batch, head_count, query_count, key_count):
    return choose(rng, None, normal(rng, choose(rng, 1, batch), choose(rng, 1, head_count), query_count, key_count))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op_type", ["Attention", "QAttention"])
def test_projected_attention_matches_onnxruntime(op_type, seed):
    rng = np.random.default_rng(seed)
    batch, head_count, length, past_length = rng.integers([1, 1, 1, 0], [4, 4, 20, 3]).tolist()
    width, total = 3 * 4 * head_count, past_length + length
    mask, bias = generate_padding_mask(rng, batch, length, total), normal(rng, width)
    past = normal(rng, 2, batch, head_count, past_length, 4) if past_length else None
    if op_type == "Attention":
        inputs = {"x": normal(rng, batch, length, 10), "w": normal(rng, 10, width) / 3, "b": bias, "mask": mask}
        # ONNX Runtime rejects an attention bias together with a past.
        inputs |= {"past": past, "bias": None if past_length else generate_bias(rng, batch, head_count, length, total)}
    else:
        weight_scale = choose(rng, np.float32(0.01), abs(normal(rng, width)) / 99)
        inputs = {
            "x": create_quantised_values(rng, "u1", batch, length, 10),
            "w": create_quantised_values(rng, "i1", 10, width) // 2,
            "b": bias,
        }
        inputs |= {"xs": np.float32(0.01), "ws": weight_scale, "mask": mask, "xz": np.uint8(120)}
        inputs |= {"wz": choose(rng, None, np.full(weight_scale.shape, 3, "i1")), "past": past}
    attributes = generate_score_attributes(rng)
    assert_node_matches_onnxruntime(op_type, inputs, "y present", num_heads=head_count, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    batch, head_count, query_count, past_length = rng.integers([1, 1, 1, 0], [4, 4, 20, 3]).tolist()
    key_count, value_size = choose(rng, query_count, 7), 4 if past_length else choose(rng, 4, 6)
    total = past_length + key_count
    inputs = {"q": normal(rng, batch, query_count, 4 * head_count), "k": normal(rng, batch, key_count, 4 * head_count)}
    inputs["v"] = normal(rng, batch, key_count, value_size * head_count)
    inputs["b"] = choose(rng, None, normal(rng, (8 + value_size) * head_count))
    inputs["mask"] = generate_padding_mask(rng, batch, query_count, total)
    inputs["bias"] = generate_bias(rng, batch, head_count, query_count, total)
    inputs |= {name: normal(rng, batch, head_count, past_length, 4) if past_length else None for name in ("pk", "pv")}
    outputs, attributes = "y ok ov" if value_size == 4 else "y", generate_score_attributes(rng)
    assert_node_matches_onnxruntime("MultiHeadAttention", inputs, outputs, num_heads=head_count, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_rotary_embedding_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    batch, head_count, length = rng.integers(1, 5, 3).tolist()
    rotary_dim = choose(rng, 0, 4, 8)
    inputs = {"x": normal(rng, *choose(rng, (batch, length, 8 * head_count), (batch, head_count, length, 8)))}
    inputs["positions"] = rng.integers(0, 9, choose(rng, 1, (batch, length)))
    inputs |= {name: normal(rng, 16, (rotary_dim or 8) // 2) for name in ("cos", "sin")}
    attributes = {name: choose(rng, 0, 1) for name in ("interleaved", "is_packed_batching")}
    attributes["num_heads"] = head_count if rotary_dim else choose(rng, 0, head_count)
    assert_node_matches_onnxruntime("RotaryEmbedding", inputs, "y", rotary_embedding_dim=rotary_dim, **attributes)


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_group_query_attention_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    kv_head_count, group_size, length = rng.integers(1, [3, 3, 40]).tolist()
    head_count, head_size = kv_head_count * group_size, 32
    query_count, lengths = choose(
        rng, (length, [length, length]), (1, [length + 1, 2, length]), (length, [length + choose(rng, 1, 120)])
    )
    batch, total = len(lengths), max(lengths)
    new_count = choose(rng, query_count, query_count, 0)
    capacity = choose(rng, total - new_count, total + 3)
    inputs = {"q": normal(rng, batch, query_count, head_count * head_size)}
    inputs |= {name: normal(rng, batch, new_count, kv_head_count * head_size) for name in "kv"}
    if new_count and choose(rng, False, True):
        inputs = {"q": np.concatenate(list(inputs.values()), 2), "k": None, "v": None}
    inputs |= {name: normal(rng, batch, kv_head_count, capacity, head_size) for name in ("pk", "pv")}
    inputs |= {"last": np.array(lengths, "i4") - 1, "total": np.int32(total)}
    do_rotary, pair_count, causal = choose(rng, 0, 1), choose(rng, 8, 16), choose(rng, 0, 1, 1)
    inputs |= {name: normal(rng, 200, pair_count) / 2 if do_rotary else None for name in ("cos", "sin")}
    inputs["positions"] = choose(rng, None, rng.integers(0, 9, (batch, query_count))) if do_rotary else None
    inputs["bias"] = generate_bias(rng, batch, head_count, query_count, total)
    inputs["sink"] = choose(rng, None, normal(rng, head_count))
    attributes = {name: choose(rng, 0, 1) for name in ("rotary_interleaved", "smooth_softmax")}
    attributes |= {"scale": choose(rng, None, 0.1), "softcap": choose(rng, None, 2.0), "do_rotary": do_rotary}
    attributes |= {"causal": causal, "local_window_size": choose(rng, -1, 0, 1, 5, 100) if causal else -1}
    attributes |= {"num_heads": head_count, "kv_num_heads": kv_head_count}
    assert_node_matches_onnxruntime("GroupQueryAttention", inputs, "y ok ov", **attributes)
