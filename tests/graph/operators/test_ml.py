from statistics import NormalDist

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
    to_symbolic_types,
)

F32, ML = np.float32, "ai.onnx.ml"
FLOATS = np.array([[1, -2, 0.5], [0, 0, 0], [3, 7, -9]], F32)
NON_FINITE = np.array([[1, np.nan, -0.0], [np.nan, 2.5, np.inf]], F32)
INTS, STRINGS = ints(4, -7, 0, 9, 2**40, 5).reshape(2, 3), np.array([["b", "?"], ["a", "b"]], object)


def build_ml_model(op_type, feeds, outputs="y", version=3, **attributes):
    nodes = [node(op_type, " ".join(feeds), outputs, domain=ML, **attributes)]
    return model(nodes, to_symbolic_types(feeds), outputs, domains={ML: version})


def generate_floats(rng, count):
    return normal(rng, count).tolist()


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Scaler", [FLOATS], {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0]}),
        ("Scaler", [INTS], {"offset": [0.5], "scale": [3.0]}),
        *(("Normalizer", [x], {"norm": norm}) for norm in ("MAX", "L1", "L2") for x in (FLOATS, FLOATS[2])),
        ("Imputer", [NON_FINITE], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [INTS], {"imputed_value_int64s": [1], "replaced_value_int64": 9}),
        ("Binarizer", [FLOATS], {"threshold": 0.5}),
        ("OneHotEncoder", [INTS], {"cats_int64s": [9, 4, 2**40, -7, 1]}),
        ("OneHotEncoder", [FLOATS], {"cats_int64s": [0, 7]}),
        ("OneHotEncoder", [STRINGS], {"cats_strings": ["b", "a"]}),
        ("ArrayFeatureExtractor", [FLOATS, ints(2, 0)], {}),
        ("ArrayFeatureExtractor", [STRINGS[0], ints(1, 1, 0)[:, None]], {}),
        ("FeatureVectorizer", [FLOATS, FLOATS], {"inputdimensions": [2, 5]}),
        ("CategoryMapper", [STRINGS], {"cats_strings": ["a", "b"], "cats_int64s": [9, 4]}),
        ("CategoryMapper", [INTS], {"cats_strings": ["a", "b"], "cats_int64s": [9, 4], "default_string": "none"}),
        ("LabelEncoder", [NON_FINITE], {"keys_floats": [2.5, np.nan, 0.0], "values_int64s": [1, 2, 3], "version": 4}),
        ("LabelEncoder", [INTS], {"keys_int64s": [5, 4, 0], "values_floats": [0.5, 1.5, 2.5], "default_float": 9.0}),
        ("LabelEncoder", [STRINGS], {"keys_strings": ["b"], "values_strings": ["c"]}),
        ("LabelEncoder", [STRINGS], {"classes_strings": ["a", "b"], "version": 1}),
        ("LinearRegressor", [FLOATS], {"coefficients": [1.0, 2, 3, 4, 5, 6], "intercepts": [1.0, -1], "targets": 2}),
    ],
)
def test_feature_operators_match_onnxruntime(op_type, inputs, attributes):
    feeds = dict(zip("ab", inputs, strict=False))
    assert_agrees_with_onnxruntime(build_ml_model(op_type, feeds, **attributes), feeds)


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_label_encoder_looks_up_numeric_keys_without_host(count, rng):
    keys, feeds = (2 * rng.permutation(count)).tolist(), {"x": np.arange(-2, 2 * count + 2)}
    proto = build_ml_model("LabelEncoder", feeds, keys_int64s=keys, values_int64s=range(count))
    assert_same(run_kernelrt(proto, feeds, host_fallback=False), run_onnxruntime(proto, feeds))


@pytest.mark.parametrize(("x", "categories"), [(INTS, {"cats_int64s": [4]}), (STRINGS, {"cats_strings": ["a"]})])
def test_one_hot_encoder_without_zeros_rejects_unknown_category(x, categories):
    with pytest.raises(kernelrt.InputError, match="OneHotEncoder_y"):
        run_kernelrt(build_ml_model("OneHotEncoder", {"x": x}, zeros=0, **categories), {"x": x})


@pytest.mark.parametrize("labels", [{"classlabels_strings": [*"abc"]}, {"classlabels_int64s": [7, 8, 9]}])
def test_zipmap_returns_list_of_dicts(labels):
    proto = build_ml_model("ZipMap", {"x": FLOATS}, **labels)
    assert run_kernelrt(proto, {"x": FLOATS}) == run_onnxruntime(proto, {"x": FLOATS})


@pytest.mark.parametrize(
    ("op_type", "types", "entries", "attributes"),
    [
        ("DictVectorizer", ("STRING", "FLOAT"), {"b": 2.0, "z": 1.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", ("INT64", "FLOAT"), {3: 2.0}, {"int64_vocabulary": [3, 1]}),
        ("CastMap", ("INT64", "FLOAT"), {3: 2.5, 1: 4.0}, {"cast_to": "TO_INT64"}),
        ("CastMap", ("INT64", "FLOAT"), {3: 2.5, 1: 4.0}, {"map_form": "SPARSE", "max_map": 5}),
    ],
)
def test_operators_on_map_inputs_match_onnxruntime(op_type, types, entries, attributes):
    key, value = (getattr(TensorProto, name) for name in types)
    proto = model([node(op_type, "x", "y", domain=ML, **attributes)], {}, "y", domains={ML: 1})
    declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    proto.graph.input.append(helper.make_value_info("x", declared))
    assert_agrees_with_onnxruntime(proto, {"x": entries})


@pytest.mark.parametrize("post_transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("labels", [{"classlabels_ints": [5, 3, 8]}, {"classlabels_strings": ["no", "yes"]}])
def test_linear_classifier_matches_onnxruntime(post_transform, labels, rng):
    classes, feeds = len(*labels.values()), {"x": normal(rng, 9, 4)}
    weights = {"coefficients": generate_floats(rng, 4 * classes), "intercepts": generate_floats(rng, classes)}
    proto = build_ml_model(
        "LinearClassifier", feeds, "label scores", post_transform=post_transform, **labels, **weights
    )
    assert_agrees_with_onnxruntime(proto, feeds)


def test_binary_linear_classifier_with_one_score_matches_onnxruntime(rng):
    feeds, weights = {"x": normal(rng, 9, 4)}, {"coefficients": generate_floats(rng, 4), "intercepts": [0.1]}
    proto = build_ml_model("LinearClassifier", feeds, "label scores", classlabels_ints=[3, 4], **weights)
    assert_agrees_with_onnxruntime(proto, feeds)


def test_probit_inverts_the_normal_distribution():
    p = np.array([[0], [1e-6], [0.2], [0.5], [0.99], [1]], F32)
    expected = np.array([-np.inf, *map(NormalDist().inv_cdf, p[1:-1, 0].tolist()), np.inf], F32)
    proto = build_ml_model("LinearRegressor", {"x": p}, coefficients=[1.0], post_transform="PROBIT")
    assert_same(run_kernelrt(proto, {"x": p}), [expected[:, None]])


@pytest.mark.parametrize("kernel_type", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor_matches_onnxruntime(kernel_type, one_class, rng):
    feeds, kernel = {"x": normal(rng, 9, 4)}, {"kernel_type": kernel_type, "kernel_params": [0.3, 0.5, 3.0]}
    weights = {"support_vectors": generate_floats(rng, 24), "coefficients": generate_floats(rng, 6), "rho": [0.2]}
    proto = build_ml_model("SVMRegressor", feeds, n_supports=6, one_class=one_class, **kernel, **weights)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.parametrize("counts", [[3, 2], [2, 3, 1], [2, 2, 1, 3, 2]])
@pytest.mark.parametrize("with_probabilities", [False, True])
def test_svm_classifier_matches_onnxruntime(counts, with_probabilities, rng):
    classes, vectors, feeds = len(counts), sum(counts), {"x": normal(rng, 70, 4)}
    pairs = classes * (classes - 1) // 2
    settings = {"kernel_type": "RBF", "kernel_params": [0.3, 0.0, 0.0], "classlabels_ints": range(3, 3 + classes)}
    settings |= {
        "support_vectors": generate_floats(rng, 4 * vectors),
        "coefficients": generate_floats(rng, (classes - 1) * vectors),
    }
    if with_probabilities:
        settings |= {"prob_a": generate_floats(rng, pairs), "prob_b": generate_floats(rng, pairs)}
    proto = build_ml_model(
        "SVMClassifier", feeds, "label scores", vectors_per_class=counts, rho=[0.1] * pairs, **settings
    )
    expected = run_onnxruntime(proto, feeds)
    assert_same(run_kernelrt(proto, feeds, host_fallback=False), expected)
    assert_same(run_numpy_reference(proto, feeds), expected)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Normalizer", {"norm": "L3"}, "norm to be one of MAX, L1, L2, got 'L3'"),
        ("TreeEnsemble", {"aggregate_function": -1}, "aggregate_function to be one of 0, 1, 2, 3, got -1"),
        ("TreeEnsemble", {"post_transform": -2}, "post_transform to be one of 0, 1, 2, 3, 4, got -2"),
    ],
)
def test_invalid_enum_attribute_is_rejected_with_valid_choices(op_type, attributes, message):
    if op_type == "TreeEnsemble":
        attributes = attributes | {
            "n_targets": 1,
            "tree_roots": [0],
            "nodes_featureids": [0],
            "nodes_modes": numpy_helper.from_array(np.zeros(1, np.uint8)),
            "nodes_splits": numpy_helper.from_array(np.zeros(1, np.float32)),
            "nodes_truenodeids": [0],
            "nodes_trueleafs": [1],
            "nodes_falsenodeids": [1],
            "nodes_falseleafs": [1],
            "leaf_targetids": [0, 0],
            "leaf_weights": numpy_helper.from_array(np.ones(2, np.float32)),
        }
    feeds = {"x": np.ones((2, 1), np.float32)}
    nodes = [node(op_type, "x", "y", domain="ai.onnx.ml", **attributes)]
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(model(nodes, feeds, "y", domains={"ai.onnx.ml": 5}))
