import operator
from collections import defaultdict

import numpy as np
import pytest
from onnx import numpy_helper

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
)

F32, ML, FEATURES = np.float32, "ai.onnx.ml", 5
COMPARISONS = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
}
EDGE_VALUES = np.array([-np.inf, -1, -0.0, 0, 1e-45, 1, np.nextafter(F32(1), F32(2)), np.inf, np.nan], F32)


def generate_forest(rng, trees, get_targets, weight_prefix="target", modes=("LEQ",), thresholds=None, min_weight=-1.0):
    """Return the attributes of a random forest. `get_targets(tree)` lists the targets of that tree's leaves."""
    tables = defaultdict(list)

    def append_entry(prefix, **entry):
        for name, value in entry.items():
            tables[f"{prefix}_{name}"].append(value)

    for tree in range(trees):
        depths = [0]
        for index, depth in enumerate(depths):
            is_leaf = depth == 6 or rng.random() < 0.25
            true, false = (0, 0) if is_leaf else (len(depths), len(depths) + 1)
            depths += [] if is_leaf else [depth + 1] * 2
            value = rng.standard_normal() if thresholds is None else rng.choice(thresholds)
            append_entry(
                "nodes", treeids=tree, nodeids=index, truenodeids=true, falsenodeids=false, values=float(value)
            )
            append_entry(
                "nodes",
                modes="LEAF" if is_leaf else f"BRANCH_{rng.choice(modes)}",
                featureids=int(rng.integers(FEATURES)),
            )
            append_entry("nodes", missing_value_tracks_true=int(rng.integers(2)))
            for target in get_targets(tree) if is_leaf else ():
                append_entry(
                    weight_prefix, treeids=tree, nodeids=index, ids=target, weights=rng.uniform(min_weight, 1) / trees
                )
    return dict(tables)


def build_forest_model(op_type, outputs="y", dtype=F32, version=3, **attributes):
    nodes = [node(op_type, "x", outputs, domain=ML, **attributes)]
    return model(nodes, {"x": (dtype, ["rows", "features"])}, outputs, domains={ML: version})


def evaluate_forest(tables, row):
    """Return the sum of the leaf weights that `row` reaches, by walking each tree in `tables`."""
    indices = {
        name: index for index, name in enumerate(zip(tables["nodes_treeids"], tables["nodes_nodeids"], strict=True))
    }
    leaves = zip(tables["target_treeids"], tables["target_nodeids"], strict=True)
    weights, total = dict(zip(leaves, tables["target_weights"], strict=True)), 0
    for tree in set(tables["nodes_treeids"]):
        index = indices[tree, 0]
        while (mode := tables["nodes_modes"][index]) != "LEAF":
            x, compare = row[tables["nodes_featureids"][index]], COMPARISONS[mode.removeprefix("BRANCH_")]
            is_true = (
                tables["nodes_missing_value_tracks_true"][index]
                if np.isnan(x)
                else compare(x, tables["nodes_values"][index])
            )
            index = indices[tree, tables["nodes_truenodeids" if is_true else "nodes_falsenodeids"][index]]
        total += weights[tree, tables["nodes_nodeids"][index]]
    return total


@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_all_branch_modes_match_reference_at_edge_values(dtype, rng):
    tables = generate_forest(rng, 30, lambda tree: [0], modes=list(COMPARISONS), thresholds=EDGE_VALUES)
    proto = build_forest_model("TreeEnsembleRegressor", dtype=dtype, **tables)
    x = rng.choice(EDGE_VALUES, (99, FEATURES)).astype(dtype)
    expected = [np.array([[evaluate_forest(tables, row)] for row in x], F32)]
    assert_same(run_kernelrt(proto, {"x": x}, host_fallback=False), expected)
    assert_same(run_numpy_reference(proto, {"x": x}), expected)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_multi_target_regressor_matches_onnxruntime(aggregate, rng):
    tables = generate_forest(rng, 11, lambda tree: [tree % 3, tree % 3 + 1])
    settings = {"n_targets": 4, "aggregate_function": aggregate, "base_values": normal(rng, 4).tolist()}
    assert_agrees_with_onnxruntime(
        build_forest_model("TreeEnsembleRegressor", **settings, **tables), {"x": normal(rng, 21, 5)}
    )


@pytest.mark.parametrize(
    ("get_targets", "min_weight", "settings"),
    [
        (lambda tree: range(19), 0, {"classlabels_int64s": range(19)}),
        (lambda tree: [tree % 3], -1, {"classlabels_strings": [*"abc"], "post_transform": "SOFTMAX"}),
        (lambda tree: [0], 0, {"classlabels_int64s": [4, 9]}),
        (lambda tree: [0], -1, {"classlabels_int64s": [0, 1], "post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
    ids=["forest", "boosted", "binary forest", "binary boosted"],
)
def test_tree_classifier_matches_onnxruntime(get_targets, min_weight, settings, rng):
    tables = generate_forest(rng, 9, get_targets, "class", min_weight=min_weight)
    proto = build_forest_model("TreeEnsembleClassifier", "label scores", **settings, **tables)
    assert_agrees_with_onnxruntime(proto, {"x": normal(rng, 43, FEATURES)})


def test_tree_results_are_bitwise_equal_for_any_batch_and_thread_count(rng):
    proto = build_forest_model("TreeEnsembleRegressor", n_targets=3, **generate_forest(rng, 21, lambda tree: range(3)))
    x, session = normal(rng, 3001, FEATURES), kernelrt.load(proto, threads=2)
    (expected,) = run_kernelrt(proto, {"x": x}, threads=1)
    for rows in 0, 1, 7, 8, 29, 3001:
        np.testing.assert_array_equal(session.run({"x": x[:rows]})["y"], expected[:rows])
    assert len(session.program.list_variants()) == 1


def test_tree_exceeding_16_bit_jumps_selects_correct_leaf(rng):
    splits = 2**17 - 1
    depths = np.log2(np.arange(splits) + 1).astype(int)
    first_children = 2 * np.arange(splits) + 1
    tables = {"nodes_featureids": depths.tolist(), "nodes_splits": numpy_helper.from_array(np.zeros(splits, F32))}
    for side, children in ("true", first_children), ("false", first_children + 1):
        tables[f"nodes_{side}leafs"] = (children >= splits).astype(int).tolist()
        tables[f"nodes_{side}nodeids"] = np.where(children < splits, children, children - splits).tolist()
    tables |= {"nodes_modes": numpy_helper.from_array(np.zeros(splits, np.uint8)), "leaf_targetids": [0] * (splits + 1)}
    tables |= {"leaf_weights": numpy_helper.from_array(np.arange(splits + 1, dtype=F32)), "tree_roots": [0]}
    x = normal(rng, 50, 17)
    expected = ((x > 0) @ 2 ** np.arange(17)[::-1]).astype(F32)[:, None]
    assert_same(
        run_kernelrt(build_forest_model("TreeEnsemble", version=5, n_targets=1, **tables), {"x": x}), [expected], rtol=0
    )


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [1, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0]}, "node that does not exist"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature that does not exist"),
        ({"target_ids": [0, 1]}, "target that does not exist"),
        ({"target_nodeids": [1, 5]}, "node that does not exist"),
        ({"nodes_values": [0.0]}, "malformed"),
    ],
)
def test_load_rejects_invalid_tree_tables(change, message):
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(build_forest_model("TreeEnsembleRegressor", **STUMP | change))


def test_tree_ensemble_rejects_too_few_features(rng):
    with pytest.raises(kernelrt.InputError, match="at least 2 features"):
        run_kernelrt(build_forest_model("TreeEnsembleRegressor", **STUMP), {"x": normal(rng, 3, 1)})


def test_single_leaf_tree_returns_its_weight(rng):
    proto = build_forest_model("TreeEnsembleRegressor", **{name: entries[-1:] for name, entries in STUMP.items()})
    assert_same(run_kernelrt(proto, {"x": normal(rng, 9, 2)}), [np.full((9, 1), 2, F32)])


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize("flush_at_load", [False, True])
def test_flushing_denormals_changes_no_branch(rng, dtype, flush_at_load):
    torch = pytest.importorskip("torch")
    edges = np.append(EDGE_VALUES, [F32(-1e-45), F32(3e-39)])
    tables = generate_forest(rng, 30, lambda tree: [0], modes=list(COMPARISONS), thresholds=edges)
    proto = build_forest_model("TreeEnsembleRegressor", dtype=dtype, **tables)
    x = rng.choice(edges, (99, FEATURES)).astype(dtype)
    expected = np.array([[evaluate_forest(tables, row)] for row in x], F32)
    try:
        torch.set_flush_denormal(flush_at_load)
        session = kernelrt.load(proto, threads=1)
        torch.set_flush_denormal(True)
        actual = session.run({"x": x})["y"]
    finally:
        torch.set_flush_denormal(False)
    assert_same([actual, session.run({"x": x})["y"]], [expected, expected])


def test_float32_features_are_compared_exactly_with_float64_thresholds():
    torch = pytest.importorskip("torch")
    tables = {name: entries for name, entries in STUMP.items() if name != "nodes_values"}
    thresholds = numpy_helper.from_array(np.array([2e-45, 0, 0]))
    proto = build_forest_model("TreeEnsembleRegressor", nodes_values_as_tensor=thresholds, **tables)
    x = np.array([[0, 1e-45], [0, 3e-45], [0, -3e-45], [0, 1]], F32)
    try:
        torch.set_flush_denormal(True)
        actual = run_kernelrt(proto, {"x": x}, threads=1)
    finally:
        torch.set_flush_denormal(False)
    assert_same(actual, [np.array([[1], [2], [1], [2]], F32)])


@pytest.mark.parametrize("target_count", [1, 19])
def test_sum_over_thousands_of_trees_does_not_drift(rng, target_count):
    tree_count = 5000
    tables = {name: entries * tree_count for name, entries in STUMP.items() if name.startswith("nodes")}
    trees, leaves, targets = np.indices((tree_count, 2, target_count)).reshape(3, -1)
    tables |= {"nodes_treeids": np.arange(tree_count).repeat(3).tolist(), "target_treeids": trees.tolist()}
    tables |= {"target_nodeids": (leaves + 1).tolist(), "target_ids": targets.tolist()}
    tables |= {"target_weights": np.where(leaves, 0.3, 0.1).tolist()}
    proto, x = build_forest_model("TreeEnsembleRegressor", n_targets=target_count, **tables), normal(rng, 11, 2)
    expected = np.where(x[:, 1:] > 0, 0.3, 0.1).repeat(target_count, 1) * tree_count
    assert_same(run_kernelrt(proto, {"x": x}), [expected.astype(F32)], rtol=2e-7, atol=0)
