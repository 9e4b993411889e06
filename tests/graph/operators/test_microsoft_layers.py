import numpy as np
import pytest

import kernelrt
from tests.graph.operators.test_attention import build_microsoft_model
from tests.kernel.library.test_int8_matmul import create_quantised_values
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    to_symbolic_types,
)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [("Gelu", "x", {}), ("BiasGelu", "x b", {}), ("FastGelu", "x b", {}), ("QuickGelu", "x", {"alpha": 1.3})],
)
def test_gelu_variants_match_onnxruntime(rng, op_type, inputs, attributes):
    feeds = {"x": 4 * normal(rng, 2, 3, 20)}
    assert_agrees_with_onnxruntime(
        build_microsoft_model(op_type, inputs, "y", feeds, {"b": normal(rng, 20)}, **attributes), feeds
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 8e-3)])
@pytest.mark.parametrize("skip", [(2, 3, 20), (3, 20)])
@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [("SkipLayerNormalization", "x skip gain shift bias"), ("SkipSimplifiedLayerNormalization", "x skip gain bias")],
)
def test_skip_layer_norms_match_onnxruntime_in_one_reduction_task(rng, op_type, inputs, skip, dtype, tolerance):
    feeds = {"x": normal(rng, 2, 3, 20, dtype=dtype), "skip": normal(rng, *skip, dtype=dtype)}
    constants = {name: normal(rng, 20, dtype=dtype) for name in ("gain", "shift", "bias")}
    proto = build_microsoft_model(op_type, inputs, "y sum", feeds, constants, symbolic_axes=[0], epsilon=0.01)
    proto.graph.node[0].output[:] = ["y", "", "", "sum"]
    assert_agrees_with_onnxruntime(proto, feeds, atol=tolerance)
    assert sum("reduce" in task for task in list_task_summaries(kernelrt.load(proto))) == 1


def test_simplified_layer_normalization_matches_onnxruntime(rng):
    feeds, layer = {"x": normal(rng, 2, 3, 20)}, node("SimplifiedLayerNormalization", "x gain", "y inverse", axis=1)
    assert_agrees_with_onnxruntime(
        model([layer], to_symbolic_types(feeds), "y inverse", {"gain": normal(rng, 3, 20)}), feeds
    )


def create_token_feeds(rng):
    feeds = {
        "ids": rng.integers(0, 9, (2, 5)),
        "kinds": rng.integers(0, 2, (2, 5)),
        "positions": rng.integers(0, 9, (1, 5)),
    }
    return {name: x.astype("i4") for name, x in (feeds | {"mask": np.arange(5) < [[5], [3]]}).items()}


@pytest.mark.parametrize("inputs", ["ids kinds w p k gain shift mask", "ids _ w p _ gain shift _ positions"])
def test_embed_layer_normalization_matches_onnxruntime(rng, inputs):
    tables = {name: normal(rng, 9, 12) for name in "wpk"} | {name: normal(rng, 12) for name in ("gain", "shift")}
    feeds = create_token_feeds(rng)
    assert_agrees_with_onnxruntime(
        build_microsoft_model("EmbedLayerNormalization", inputs, "y n sum", feeds, tables), feeds
    )


def test_qembed_layer_normalization_matches_onnxruntime(rng):
    tables = {name: create_quantised_values(rng, "u1", 9, 12) for name in "wpk"} | {
        name: create_quantised_values(rng, "u1", 12) for name in "gb"
    }
    tables |= {"s": np.float32(0.01), "t": np.float32(0.03), "z": np.uint8(100), "o": np.uint8(140)}
    feeds, inputs = create_token_feeds(rng), "ids kinds w p k g b mask s t s t s z z o o z"
    assert_agrees_with_onnxruntime(
        build_microsoft_model("QEmbedLayerNormalization", inputs, "y n", feeds, tables), feeds
    )


@pytest.mark.parametrize("flags", ["transA", "transB transBatchA", "transA transBatchA transBatchB"])
def test_fused_matmul_matches_onnxruntime(rng, flags):
    feeds, attributes = {name: normal(rng, 3, 3, 3, 3) for name in "ab"}, dict.fromkeys(flags.split(), 1)
    assert_agrees_with_onnxruntime(
        build_microsoft_model("FusedMatMul", "a b", "y", feeds, alpha=0.5, **attributes), feeds
    )


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Tanh", {}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.2, "gamma": 0.7}),
        ("ScaledTanh", {"alpha": 1.2, "beta": 0.7}),
        ("ParametricSoftplus", {"alpha": 1.2, "beta": 0.7}),
    ],
)
def test_fused_gemm_matches_onnxruntime(rng, activation, parameters):
    feeds, weights = {"a": normal(rng, 5, 7)}, {"b": normal(rng, 9, 7), "c": normal(rng, 9)}
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    proto = build_microsoft_model(
        "FusedGemm", "a b c", "y", feeds, weights, activation=activation, transB=1, **attributes
    )
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize(("activation", "parameters"), [("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0])])
def test_fused_conv_with_residual_matches_onnxruntime(rng, activation, parameters):
    feeds = {"x": normal(rng, 2, 3, 6, 6), "z": normal(rng, 2, 5, 4, 4)}
    weights, attributes = {"w": normal(rng, 5, 3, 3, 3), "b": normal(rng, 5)}, {"activation_params": parameters}
    proto = build_microsoft_model("FusedConv", "x w b z", "y", feeds, weights, activation=activation, **attributes)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("FusedGemm", {"activation": "Relu", "activation_alpha": 0.5}),
        ("FusedGemm", {"activation": "Selu", "activation_beta": 0.5}),
        ("FusedConv", {"activation": "LeakyRelu", "activation_params": [0.5, 0.5]}),
    ],
)
def test_unused_activation_parameter_is_rejected(rng, op_type, attributes):
    feeds = {name: normal(rng, *[3] * (2 if op_type == "FusedGemm" else 4)) for name in "ab"}
    with pytest.raises(kernelrt.Error, match="does not take"):
        run_kernelrt(build_microsoft_model(op_type, "a b", "y", feeds, **attributes), feeds)


def test_segment_embedding_without_segment_ids_is_rejected(rng):
    tables = {name: normal(rng, 9, 12) for name in "wpk"} | {name: normal(rng, 12) for name in ("gain", "shift")}
    with pytest.raises(kernelrt.ModelError, match="both segment_ids and segment_embedding"):
        kernelrt.load(
            build_microsoft_model(
                "EmbedLayerNormalization", "ids _ w p k gain shift", "y", create_token_feeds(rng), tables
            )
        )
