"""ai.onnx.ml: ensembles of decision trees."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, FLOAT32, INT64
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.ml_features import ML, read_table, to_rows
from kernelrt.graph.operators.ml_models import apply_post_transform, expand_binary_scores, select_label
from kernelrt.graph.operators.ml_tree_tables import LeafWeights, Mode, Splits, build_tree_ensemble
from kernelrt.graph.operators.registry import get_choice, onnx_op
from kernelrt.graph.primitives import get_reduction_identity
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.weights import Weight

REDUCTIONS = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
AGGREGATES = {0: "AVERAGE", 1: "SUM", 2: "MIN", 3: "MAX"}
TRANSFORMS = {0: "NONE", 1: "SOFTMAX", 2: "LOGISTIC", 3: "SOFTMAX_ZERO", 4: "PROBIT"}
"""TreeEnsemble's aggregate_function and post_transform attributes are indices into AGGREGATES and TRANSFORMS."""

LEAF = -1


def _aggregate_trees(
    x: Value, roots: np.ndarray, splits: Splits, leaf_weights: LeafWeights, target_count: int, aggregate_function: str
) -> Value:
    """Combine the trees' outputs for `x` by `aggregate_function`. A target that no leaf contributes to is zero."""
    reduction = get_choice("aggregate_function", aggregate_function, REDUCTIONS)
    y = build_tree_ensemble(to_rows(x), roots, splits, leaf_weights, target_count, reduction)
    if reduction != "add":
        return F.where(F.equal(y, get_reduction_identity(reduction, y.dtype)), 0, y)
    return y / len(roots) if aggregate_function == "AVERAGE" else y


@onnx_op(domain=ML, since=5)
def TreeEnsemble(
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Weight,
    nodes_splits: Weight,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Weight,
    n_targets: int = 1,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Weight | None = None,
    membership_values: Weight | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Value:
    split_count, roots = len(nodes_featureids), np.array(tree_roots, INT64)
    child_indices, is_leaf = np.array(
        [[nodes_falsenodeids, nodes_truenodeids], [nodes_falseleafs, nodes_trueleafs]], INT64
    )
    if (child_indices < 0).any() or (np.append(child_indices[is_leaf == 0], roots) >= split_count).any():
        raise ShapeError(
            "refers to a node that does not exist: tree_roots, nodes_truenodeids and nodes_falsenodeids require "
            f"indices >= 0, and below {split_count} for splits"
        )
    members = np.empty(0) if membership_values is None else membership_values.read().ravel()
    ends = np.flatnonzero(np.isnan(members))
    splits = Splits(
        np.array(nodes_featureids, INT64),
        nodes_modes.read().astype(INT64),
        nodes_splits.read(),
        np.array(nodes_missing_value_tracks_true or [0] * split_count, BOOL),
        np.where(is_leaf, split_count + child_indices, child_indices).T,
        [members[start + 1 : end] for start, end in itertools.pairwise([-1, *ends])],
    )
    leaf_entries = LeafWeights(
        len(leaf_targetids), np.arange(len(leaf_targetids)), np.array(leaf_targetids), leaf_weights.read()
    )
    aggregate = get_choice("aggregate_function", aggregate_function, AGGREGATES)
    y = _aggregate_trees(x, roots, splits, leaf_entries, n_targets, aggregate)
    return apply_post_transform(y, get_choice("post_transform", post_transform, TRANSFORMS)).astype(x.dtype)


def _read_floats(tables: Mapping[str, Any], name: str) -> np.ndarray:
    return read_table(floats=tables.get(name, ()), tensor=tables.get(f"{name}_as_tensor"))


def _read_tables(tables: Mapping[str, Any], prefix: str) -> tuple[np.ndarray, Splits, LeafWeights]:
    """Return the roots, splits and leaf weights in `tables`, the attributes of an older tree operator.

    These list splits and leaves together, and identify each by its tree id and node id. `prefix` is "target" or
    "class", and begins the names of the leaf attributes.
    """

    def read_ints(name: str) -> np.ndarray:
        return np.array(tables.get(name, ()), INT64)

    mode_values = {"LEAF": LEAF} | {mode.name: mode.value for mode in Mode}
    modes, trees = np.array([mode_values[name] for name in tables["nodes_modes"]], INT64), read_ints("nodes_treeids")
    is_split = modes != LEAF
    split_count = int(is_split.sum())
    node_indices = np.where(is_split, is_split.cumsum() - 1, split_count + (~is_split).cumsum() - 1)
    node_keys = (trees << 32) + read_ints("nodes_nodeids")
    order = np.argsort(node_keys)

    def find_nodes(tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        requested_keys = (tree_ids << 32) + node_ids
        found = order[np.minimum(np.searchsorted(node_keys[order], requested_keys), len(order) - 1)]
        if (missing_keys := requested_keys[node_keys[found] != requested_keys]).size:
            tree_id, node_id = divmod(int(missing_keys[0]), 1 << 32)
            raise ShapeError(f"refers to a node that does not exist: node {node_id} of tree {tree_id}")
        return node_indices[found]

    children = np.stack(
        [find_nodes(trees[is_split], read_ints(f"nodes_{side}nodeids")[is_split]) for side in ("false", "true")], 1
    )
    missing = np.array(tables.get("nodes_missing_value_tracks_true") or [0] * len(modes), BOOL)
    features, thresholds = read_ints("nodes_featureids"), _read_floats(tables, "nodes_values")
    splits = Splits(features[is_split], modes[is_split], thresholds[is_split], missing[is_split], children)
    # A tree's root is its first split that is not a child. If there is none, `build_tree_ensemble` reports the cycle.
    by_rank = np.lexsort((np.isin(node_indices, children), ~is_split))
    roots = node_indices[by_rank[np.unique(trees[by_rank], return_index=True)[1]]]
    leaves = find_nodes(read_ints(f"{prefix}_treeids"), read_ints(f"{prefix}_nodeids")) - split_count
    # Some exporters also assign weights to splits.
    is_leaf = leaves >= 0
    leaf_weights = LeafWeights(
        len(modes) - split_count,
        leaves[is_leaf],
        read_ints(f"{prefix}_ids")[is_leaf],
        _read_floats(tables, f"{prefix}_weights")[is_leaf],
    )
    return roots, splits, leaf_weights


def _add_base_values(y: Value, base: np.ndarray) -> Value:
    return y + F.to_tensor(base, y.dtype) if base.size else y


@onnx_op(domain=ML)
def TreeEnsembleRegressor(
    x: Value, *, n_targets: int = 1, aggregate_function: str = "SUM", post_transform: str = "NONE", **tables: Any
) -> Value:
    y = _aggregate_trees(x, *_read_tables(tables, "target"), n_targets, aggregate_function)
    y = _add_base_values(y, _read_floats(tables, "base_values"))
    return apply_post_transform(y, post_transform).astype(FLOAT32)


@onnx_op(domain=ML)
def TreeEnsembleClassifier(
    x: Value,
    *,
    classlabels_strings: Sequence[str] = (),
    classlabels_int64s: Sequence[int] = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Value]:
    labels, base = read_table(classlabels_strings, classlabels_int64s), _read_floats(tables, "base_values")
    roots, splits, leaf_weights = _read_tables(tables, "class")
    if len(labels) == 2 and len(np.unique(leaf_weights.targets)) == 1:
        # Exporters store only the second class's score, under either class id. In a random forest it is a probability.
        leaf_weights = attrs.evolve(leaf_weights, targets=np.zeros_like(leaf_weights.targets))
        score = _add_base_values(_aggregate_trees(x, roots, splits, leaf_weights, 1, "SUM"), base[-1:])
        scores = expand_binary_scores(
            score, is_probability=post_transform == "NONE" and leaf_weights.weights.min() >= 0
        )
    else:
        scores = _add_base_values(_aggregate_trees(x, roots, splits, leaf_weights, len(labels), "SUM"), base)
    return [select_label(scores, labels), apply_post_transform(scores, post_transform).astype(FLOAT32)]
