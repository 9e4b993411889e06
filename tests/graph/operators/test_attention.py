import numpy as np
import psutil
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import kernelrt
from tests.kernel.library.test_int8_matmul import create_quantised_values
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
    to_symbolic_types,
)


def build_microsoft_model(op_type, inputs, outputs, feeds, constants=(), symbolic_axes=(0, 1), **attributes):
    """Return a model of one com.microsoft node, in which the batch and position axes of `feeds` are symbolic."""
    axes = {name: (0, 2) if x.ndim == 4 else (1, 3) if x.ndim == 5 else symbolic_axes for name, x in feeds.items()}
    layer = node(op_type, inputs, outputs, domain="com.microsoft", **attributes)
    return model([layer], to_symbolic_types(feeds, **axes), outputs, constants, domains={"com.microsoft": 1})


def test_grouped_causal_attention_is_one_task_at_every_size(rng):
    types = {"q": ("f4", ["b", "s", 32]), "k": ("f4", ["b", "s", 16]), "v": ("f4", ["b", "s", 12])}
    types |= {"pk": ("f4", ["b", 2, "p", 8]), "pv": ("f4", ["b", 2, "p", 6]), "mask": ("?", ["b", 1, 1, "t"])}
    layer = node("Attention", "q k v mask pk pv", "y ok ov", q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=3.0)
    proto = model([layer], types, "y ok ov", opset=23)
    session, compiled = kernelrt.load(proto), kernelrt.stats().kernels_compiled
    for b, s, p in [(2, 5, 3), (1, 1, 120), (3, 70, 0)]:
        feeds = {"q": normal(rng, b, s, 32), "k": normal(rng, b, s, 16), "v": normal(rng, b, s, 12)}
        feeds |= {"pk": normal(rng, b, 2, p, 8), "pv": normal(rng, b, 2, p, 6)}
        feeds["mask"] = (rng.random((b, 1, 1, p + s)) < 0.7) | (np.arange(p + s) == 0)
        expected = run_onnxruntime(
            model([layer], types | {"mask": ("?", ["b", 1, "s", "t"])}, "y ok ov", opset=23),
            feeds | {"mask": feeds["mask"].repeat(s, 2)},
        )
        assert_same(list(session.run(feeds).values()), expected)
    assert kernelrt.stats().kernels_compiled == compiled
    assert not any("MatMul" in summary for summary in list_task_summaries(session))


def test_attention_returns_zeros_for_fully_masked_query_and_propagates_nan(rng):
    feeds = {name: normal(rng, 1, 1, 3, 4) for name in "qkv"} | {"mask": np.array([[0] * 3, [1] * 3, [1, 0, 0]], "?")}
    feeds["q"][0, 0, 1, 2] = np.nan
    (y,) = run_kernelrt(model([node("Attention", "q k v mask", "y")], feeds, "y", opset=23), feeds)
    assert_same([y[0, 0]], [np.stack([np.zeros(4, "f4"), np.full(4, np.nan, "f4"), feeds["v"][0, 0, 0]])])


@pytest.mark.parametrize("has_mask", [False, True])
def test_causal_attention_memory_is_linear_in_sequence_length(has_mask):
    types = {"q": ("f4", [2, 1, "s", 4])} | ({"mask": ("?", [2, 1, 1, "s"])} if has_mask else {})
    layer = node("Attention", "q q q mask" if has_mask else "q q q", "y", is_causal=1)
    session, process = kernelrt.load(model([layer], types, "y", opset=23)), psutil.Process()
    length = 8192
    feeds = {"q": np.ones((2, 1, length, 4), "f4"), "mask": np.ones((2, 1, 1, length), "?")}
    initial_rss = process.memory_info().rss
    assert_same([session.run({name: feeds[name] for name in types})["y"]], [feeds["q"]])
    assert process.memory_info().rss - initial_rss < length**2 // 2


@pytest.mark.parametrize("mode", [2, 3])
def test_decomposition_and_score_outputs_ignore_nan_in_cache_padding(rng, mode):
    feeds = {"q": normal(rng, 2, 2, 4, 8), "k": normal(rng, 2, 1, 9, 8), "v": normal(rng, 2, 1, 9, 8)}
    feeds["lengths"] = ints(6, 3)
    layer = node("Attention", "q k v _ _ _ lengths", "y pk pv scores", is_causal=1, qk_matmul_output_mode=mode)
    proto = model([layer], feeds, "y scores", opset=24)
    expected = ReferenceEvaluator(proto).run(None, feeds)
    for batch, length in enumerate(feeds["lengths"]):
        feeds["k"][batch, :, length:] = feeds["v"][batch, :, length:] = np.nan
    assert_same(run_kernelrt(proto, feeds), expected)
    assert_same(run_numpy_reference(proto, feeds), expected)
    assert_same(run_kernelrt(model([layer], feeds, "y", opset=24), feeds, device="ipu"), expected[:1], 5e-3, 5e-3)


@pytest.mark.parametrize("dtype", ["?", "f4"])
def test_mask_of_width_one_is_broadcast_in_opset_23_and_padded_in_opset_24(rng, dtype):
    feeds = {name: normal(rng, 1, 2, 4, 8) for name in "qkv"}
    (unmasked,) = run_onnxruntime(model([node("Attention", "q k v", "y")], feeds, "y", opset=23), feeds)
    feeds["mask"] = np.ones((4, 1), dtype)
    for opset, expected in (23, unmasked), (24, feeds["v"][:, :, :1].repeat(4, 2)):
        proto = model([node("Attention", "q k v mask", "y")], to_symbolic_types(feeds, q=[2]), "y", opset=opset)
        assert_same(run_kernelrt(proto, feeds), [expected])


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("shape", [(2, 5, 24), (2, 3, 5, 8)])
def test_rotary_embedding_reads_leading_columns_of_wider_cache(rng, domain, shape):
    feeds = {"x": normal(rng, *shape), "positions": rng.integers(0, 20, (2, 5))}
    caches = {"cos": normal(rng, 20, 4), "sin": normal(rng, 20, 4)}
    inputs = "x positions cos sin" if domain else "x cos sin positions"
    layer = node("RotaryEmbedding", inputs, "y", domain=domain, num_heads=3, rotary_embedding_dim=4)
    wide, exact = (
        model([layer], feeds, "y", {name: x[:, :width] for name, x in caches.items()}, 23, {"com.microsoft": 1})
        for width in (4, 2)
    )
    assert_same(run_kernelrt(wide, feeds), run_onnxruntime(exact, feeds))


def test_microsoft_rotary_embedding_rejects_negative_position_and_inconsistent_num_heads(rng):
    feeds = {"x": normal(rng, 1, 2, 16), "positions": np.array([[0, -1]])}
    caches = {"cos": normal(rng, 9, 2), "sin": normal(rng, 9, 2)}
    with pytest.raises(kernelrt.InputError):
        run_kernelrt(build_microsoft_model("RotaryEmbedding", "x positions cos sin", "y", feeds, caches), feeds)
    with pytest.raises(kernelrt.ModelError, match="cos_cache"):
        run_kernelrt(
            build_microsoft_model("RotaryEmbedding", "x positions cos sin", "y", feeds, caches, num_heads=2), feeds
        )


def test_attention_rejects_query_heads_not_multiple_of_kv_heads(rng):
    feeds = {"q": normal(rng, 1, 3, 2, 4), "k": normal(rng, 1, 2, 2, 4)}
    with pytest.raises(kernelrt.ModelError, match="query heads"):
        run_kernelrt(model([node("Attention", "q k k", "y")], feeds, "y", opset=23), feeds)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "offset", "attributes"),
    [
        ((2, 5, 24), False, {}),
        ((2, 3, 5, 8), True, {}),
        ((2, 5, 24), True, {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_microsoft_rotary_embedding_matches_onnxruntime(rng, interleaved, shape, offset, attributes):
    feeds = {"x": normal(rng, *shape), "positions": ints(7) if offset else rng.integers(0, 20, (2, 5))}
    tables = {"cos": normal(rng, 20, 4), "sin": normal(rng, 20, 4)}
    proto = build_microsoft_model(
        "RotaryEmbedding", "x positions cos sin", "y", feeds, tables, interleaved=interleaved, **attributes
    )
    assert_agrees_with_onnxruntime(proto, feeds)
    with pytest.raises(kernelrt.InputError):
        run_kernelrt(proto, feeds | {"positions": feeds["positions"] + 20})


PADDINGS = {
    "ends": lambda rng, total: np.array([total, 2]),
    "ends and starts": lambda rng, total: np.array([total, 4, 1, 0]),
    "ends and offsets": lambda rng, total: np.array([total - 1, 3, 0, 5, 10, 0, total, 2 * total]),
    "keys": lambda rng, total: rng.integers(0, 2, (2, total)) | (np.arange(total) == 0),
    "pairs": lambda rng, total: rng.integers(0, 2, (2, 5, total)) | (np.arange(total) == 0),
}


@pytest.mark.parametrize(
    ("padding", "causal"), [("ends", 1), ("ends and starts", 0), ("ends and offsets", 0), ("keys", 1), ("pairs", 0)]
)
def test_microsoft_attention_with_past_matches_onnxruntime(rng, padding, causal):
    feeds = {"x": normal(rng, 2, 5, 10), "mask": PADDINGS[padding](rng, 8).astype("i4")}
    feeds["past"] = normal(rng, 2, 2, 3, 3, 4)
    weights = {"w": normal(rng, 10, 36) / 3, "b": normal(rng, 36)}
    proto = build_microsoft_model(
        "Attention", "x w b mask past", "y present", feeds, weights, num_heads=3, unidirectional=causal
    )
    assert_agrees_with_onnxruntime(proto, feeds)


def test_microsoft_attention_with_wider_values_and_bias_matches_onnxruntime(rng):
    feeds = {"x": normal(rng, 2, 5, 10), "bias": normal(rng, 1, 2, 5, 5)}
    weights = {"w": normal(rng, 10, 28) / 3, "b": normal(rng, 28)}
    attributes = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 12], "scale": 0.3}
    assert_agrees_with_onnxruntime(
        build_microsoft_model("Attention", "x w b _ _ bias", "y", feeds, weights, **attributes), feeds
    )


def test_qattention_matches_onnxruntime(rng):
    feeds = {"x": create_quantised_values(rng, "u1", 2, 5, 12), "mask": np.array([5, 3], "i4")}
    weights = {
        "w": create_quantised_values(rng, "i1", 12, 36) // 2,
        "b": normal(rng, 36),
        "ws": abs(normal(rng, 36)) / 99,
    }
    weights |= {"xs": np.float32(0.01), "xz": np.uint8(120), "wz": np.zeros(36, "i1")}
    proto = build_microsoft_model("QAttention", "x w b xs ws mask xz wz", "y", feeds, weights, num_heads=3)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize(("padding", "causal"), [("ends", 0), ("ends and offsets", 1), ("keys", 1), ("pairs", 0)])
def test_multi_head_attention_with_past_matches_onnxruntime(rng, padding, causal):
    feeds = {name: normal(rng, 2, 5, 12) for name in "qkv"} | {name: normal(rng, 2, 3, 3, 4) for name in ("pk", "pv")}
    feeds |= {"mask": PADDINGS[padding](rng, 8).astype("i4"), "bias": normal(rng, 2, 1, 5, 8)}
    inputs, attributes = "q k v b mask bias pk pv", {"num_heads": 3, "unidirectional": causal}
    proto = build_microsoft_model("MultiHeadAttention", inputs, "y ok ov", feeds, {"b": normal(rng, 36)}, **attributes)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("shape", [(2, 7, 12), (2, 3, 7, 4)])
def test_multi_head_cross_attention_matches_onnxruntime(rng, shape, causal, queries):
    feeds = {"q": normal(rng, 2, queries, 12), "k": normal(rng, *shape), "v": normal(rng, *shape)}
    bias = {"b": normal(rng, 36)}
    proto = build_microsoft_model("MultiHeadAttention", "q k v b", "y", feeds, bias, num_heads=3, unidirectional=causal)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize("causal", [0, 1])
def test_multi_head_attention_qk_output_matches_onnxruntime(rng, causal):
    feeds = {name: normal(rng, 2, 5, 12) for name in "qkv"}
    feeds |= {"mask": np.array([5, 3], "i4"), "bias": normal(rng, 1, 3, 5, 5)}
    proto = build_microsoft_model(
        "MultiHeadAttention", "q k v _ mask bias", "y ok ov qk", feeds, num_heads=3, unidirectional=causal
    )
    proto.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT  # ONNX Runtime cannot infer this type.
    assert_agrees_with_onnxruntime(proto, feeds)


def test_multi_head_attention_with_stacked_inputs_matches_separate_inputs(rng):
    stacked = normal(rng, 2, 5, 3, 3, 4)
    separate = {name: stacked[:, :, :, part].reshape(2, 5, 12) for part, name in enumerate("qkv")}
    expected = run_onnxruntime(
        build_microsoft_model("MultiHeadAttention", "q k v", "y", separate, num_heads=3), separate
    )
    for feeds in {"q": stacked}, {"q": separate["q"], "k": stacked[:, :, :, 1:]}:
        assert_same(
            run_kernelrt(build_microsoft_model("MultiHeadAttention", " ".join(feeds), "y", feeds, num_heads=3), feeds),
            expected,
        )


def create_grouped_feeds(rng, count, past_capacity, lengths):
    batch, widths = len(lengths), {"q": 64, "k": 32, "v": 32, "qkv": 128}
    feeds = {name: normal(rng, batch, count, width) for name, width in widths.items()}
    feeds |= {name: normal(rng, batch, 2, past_capacity, 16) for name in ("pk", "pv")}
    feeds |= {"last": np.array(lengths, "i4") - 1, "total": np.array(max(lengths), "i4")}
    return feeds | {"positions": rng.integers(0, 9, (batch, count)), "bias": normal(rng, batch, 1, count, max(lengths))}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("q k v pk pv last total", {}),
        ("qkv _ _ pk pv last total cos sin", {"do_rotary": 1, "local_window_size": 3}),
        (
            "q k v pk pv last total cos sin positions",
            {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0, "scale": 0.4},
        ),
        ("q k v pk pv last total _ _ _ bias sink", {}),
        ("q k v pk pv last total", {"smooth_softmax": 1}),
        ("q k v pk pv last total", {"local_window_size": 0}),
        ("q k v pk pv last total", {"causal": 0}),
    ],
)
def test_group_query_attention_matches_onnxruntime_in_prefill_and_decoding(rng, inputs, attributes):
    constants = {"cos": normal(rng, 32, 8), "sin": normal(rng, 32, 8), "sink": normal(rng, 4)}
    steps = [(6, 0, [6, 6]), (1, 6, [7, 4]), (3, 7, [10]), (1, 20, [9, 12]), (4, 20, [4])]
    runs = [
        {name: x for name, x in create_grouped_feeds(rng, *step).items() if name in inputs.split()} for step in steps
    ]
    attributes = {"num_heads": 4, "kv_num_heads": 2, **attributes}
    proto = build_microsoft_model("GroupQueryAttention", inputs, "y ok ov", runs[0], constants, **attributes)
    for spec in proto.graph.input:
        if spec.name == "bias":
            spec.type.tensor_type.shape.dim[3].dim_param = "total"
    session = kernelrt.load(proto, host_fallback=False)
    for feeds in runs:
        assert_same(list(session.run(feeds).values()), run_onnxruntime(proto, feeds))
    assert not any("MatMul" in summary for summary in list_task_summaries(session))
    for invalid_index in [-5, 30]:
        with pytest.raises(kernelrt.InputError):
            session.run(runs[1] | {"last": np.array([6, invalid_index], "i4")})


def test_group_query_attention_pads_shorter_prompts_on_the_right(rng):
    feeds = create_grouped_feeds(rng, 6, 0, [6, 3])
    proto = build_microsoft_model(
        "GroupQueryAttention", "q k v _ _ last total", "y ok ov", feeds, num_heads=4, kv_num_heads=2
    )
    assert_agrees_with_onnxruntime(proto, feeds)


def test_group_query_attention_rejects_quantised_cache(rng):
    feeds = create_grouped_feeds(rng, 1, 3, [4])
    attributes = {"num_heads": 4, "kv_num_heads": 2, "k_quant_type": "PER_TENSOR"}
    with pytest.raises(kernelrt.UnsupportedError, match="k_quant_type"):
        run_kernelrt(
            build_microsoft_model("GroupQueryAttention", "q k v pk pv last total", "y", feeds, **attributes), feeds
        )


def build_grouped_model(inputs, feeds, constants=(), outputs="y ok ov", **attributes):
    return build_microsoft_model(
        "GroupQueryAttention", inputs, outputs, feeds, constants, num_heads=4, kv_num_heads=2, **attributes
    )


@pytest.mark.parametrize("attributes", [{}, {"do_rotary": 1, "local_window_size": 3}])
def test_group_query_attention_reads_shared_cache_without_new_keys(rng, attributes):
    constants = {"cos": normal(rng, 32, 8), "sin": normal(rng, 32, 8)}
    for step in (1, 9, [7, 4]), (3, 7, [7]), (6, 6, [6, 6]):
        feeds = create_grouped_feeds(rng, *step)
        feeds |= {name: feeds[name][:, :0] for name in "kv"}
        proto = build_grouped_model("q k v pk pv last total cos sin", feeds, constants, **attributes)
        assert_agrees_with_onnxruntime(proto, feeds)
    with pytest.raises(kernelrt.InputError):
        run_kernelrt(proto, feeds | {"last": np.array([5, 6], "i4")})


@pytest.mark.parametrize(("query_count", "past_capacity", "new_count"), [(6, 0, 6), (1, 9, 1), (1, 9, 0)])
def test_group_query_attention_ignores_nan_past_seqlens(rng, query_count, past_capacity, new_count):
    feeds = create_grouped_feeds(rng, query_count, past_capacity, [6, 3])
    feeds |= {name: feeds[name][:, :new_count] for name in "kv"}
    proto = build_grouped_model("q k v pk pv last total", feeds, outputs="y")
    expected = run_onnxruntime(build_grouped_model("q k v pk pv last total", feeds), feeds)[:1]
    feeds["k"][1, 3:] = feeds["v"][1, 3:] = feeds["pk"][1, :, 3:] = feeds["pv"][1, :, 3:] = np.nan
    assert_same(run_kernelrt(proto, feeds), expected)


def test_group_query_attention_normalises_queries_and_keys_before_rotation(rng):
    feeds = create_grouped_feeds(rng, 3, 4, [7])
    constants = {"cos": normal(rng, 32, 8), "sin": normal(rng, 32, 8), "qw": normal(rng, 16), "kw": normal(rng, 16)}
    normalised = {}
    for name, epsilon in ("q", 0.5), ("k", 0.25):
        heads = feeds[name].reshape(1, 3, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * constants[f"{name}w"]
        normalised[name] = heads.reshape(1, 3, -1)
    inputs = "q k v pk pv last total cos sin"
    expected = run_onnxruntime(build_grouped_model(inputs, feeds, constants, do_rotary=1), feeds | normalised)
    attributes = {"do_rotary": 1, "qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    proto = build_grouped_model(f"{inputs} _ _ _ _ _ qw kw", feeds, constants, **attributes)
    assert_same(run_kernelrt(proto, feeds), expected)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ("qkv k _ pk pv last total", {}, "key and value"),
        ("q k v pk _ last total", {}, "past_key and past_value"),
        ("q k v pk pv last total _ _ _ _ _ _ _ gain", {}, "q_norm_weight and k_norm_weight"),
        ("q k v pk pv last total", {"causal": 2}, "causal=2"),
        ("q k v pk pv last total", {"causal": 0, "local_window_size": 2}, "local_window_size=2"),
    ],
)
def test_group_query_attention_rejects_inconsistent_node(rng, inputs, attributes, message):
    feeds = create_grouped_feeds(rng, 1, 3, [4])
    with pytest.raises(kernelrt.ModelError, match=message):
        run_kernelrt(build_grouped_model(inputs, feeds, {"gain": normal(rng, 16)}, **attributes), feeds)
