"""Converts a model's decision trees to the tables of the Forest primitive.

Even for a malformed model, the resulting tables contain only forward jumps that stay inside their tree.
"""

import enum
from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import MAX_FLOAT32_TERMS
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.float_keys import encode_constants, encode_tensor
from kernelrt.graph.primitives import get_reduction_identity
from kernelrt.graph.primitives.tree_ensemble import LEAF_MASK, Forest
from kernelrt.graph.shape_constraints import ShapeError

MAX_EXPANSION_FACTOR = 64
"""A subtree with several parents is copied for each. The total is limited to this multiple of the node count."""

Mode = enum.IntEnum("Mode", "BRANCH_LEQ BRANCH_LT BRANCH_GTE BRANCH_GT BRANCH_EQ BRANCH_NEQ BRANCH_MEMBER", start=0)


@attrs.frozen(eq=False)
class Splits:
    """The inner nodes of an ensemble. Each array has one entry for each inner node."""

    features: np.ndarray
    modes: np.ndarray
    thresholds: np.ndarray
    missing_is_true: np.ndarray
    children: np.ndarray
    """Shape [split, 2]: the false and the true child. Splits are indexed first, and leaves continue after them."""
    members: Sequence[np.ndarray] = ()
    """The value set of each BRANCH_MEMBER split, in order."""


@attrs.frozen(eq=False)
class LeafWeights:
    """Parallel arrays of (leaf, target, weight) entries. A leaf may have any number of entries."""

    leaf_count: int
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def _check_range(indices: np.ndarray, count: int, kind: str) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < count:
        raise ShapeError(
            f"refers to a {kind} that does not exist: expected indices from 0 to {count - 1}, got {indices.min()} to "
            f"{indices.max()}"
        )


def _to_comparisons(x: Value, splits: Splits) -> tuple[Value, np.ndarray, np.ndarray, np.ndarray]:
    """Encode `x` as columns of integer keys, so that each of `splits` tests `column > threshold`.

    That test is false for NaN. Return the columns and, for each split, its column index, its threshold, and whether
    exceeding the threshold selects the true branch.
    """
    dtype = FLOAT64 if FLOAT64 in (x.dtype, splits.thresholds.dtype) else FLOAT32
    limits, modes, missing = np.iinfo(f"i{dtype.itemsize}"), splits.modes, splits.missing_is_true
    # Negating a feature and swapping the branches sends NaN to the other branch.
    negated = np.isin(modes, (Mode.BRANCH_LEQ, Mode.BRANCH_LT)) ^ missing
    strict = np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GT)) ^ missing
    keys = encode_constants(splits.thresholds, dtype)
    thresholds = np.where(negated, -keys, keys) - ~strict
    is_set_test = (modes >= Mode.BRANCH_EQ) | (keys == limits.min)
    columns, above_is_true = np.zeros(len(modes), INT64), ~missing
    used, columns[~is_set_test] = np.unique((2 * splits.features + negated)[~is_set_test], return_inverse=True)
    signs = (1 - used % 2 * 2).astype(keys.dtype)
    parts = [encode_tensor(F.take(x, F.to_tensor(used // 2), 1), dtype) * signs] if used.size else []

    # Each other test gets a column that is 1 where the feature is in a set, which may include NaN.
    tests: dict[tuple[int, tuple[int, ...]], int] = {}
    members = iter(splits.members)
    for index in np.flatnonzero(is_set_test):
        mode = modes[index]
        member_keys = encode_constants(next(members), dtype) if mode == Mode.BRANCH_MEMBER else [keys[index]]
        above_is_true[index] = mode != Mode.BRANCH_NEQ
        key_set = [key for key in member_keys if key != limits.min]
        if missing[index] == above_is_true[index]:
            key_set.append(limits.min)
        columns[index] = len(used) + tests.setdefault((splits.features[index], tuple(key_set)), len(tests))
        thresholds[index] = 0
    if tests:
        features, sets = zip(*tests, strict=True)
        width, feature_keys = max(1, *map(len, sets)), encode_tensor(F.take(x, F.to_tensor(features, INT64), 1), dtype)
        table = np.array([[*key_set, *[limits.max] * (width - len(key_set))] for key_set in sets], keys.dtype)
        parts.append(F.equal(feature_keys[:, None, :], F.to_tensor(table.T)).astype(keys.dtype).max(1))
    return F.concat(parts, 1) if parts else F.full((x.shape[0], 1), 0, keys.dtype), columns, thresholds, above_is_true


def _flatten_trees(roots: np.ndarray, children: np.ndarray, node_count: int) -> tuple[np.ndarray, ...]:
    """Lay out each tree breadth first, so that the two children of a split are adjacent.

    Return, for each position, the model's node index, its tree, its depth and the offset to its first child.
    """
    levels, total_count = [(roots, np.arange(len(roots)))], len(roots)
    while (is_split := levels[-1][0] < len(children)).any():
        nodes, trees = levels[-1]
        levels.append((children[nodes[is_split]].ravel(), trees[is_split].repeat(2)))
        total_count += len(levels[-1][0])
        if len(levels) > len(children) + 1 or total_count > MAX_EXPANSION_FACTOR * node_count:
            raise ShapeError(
                f"has a tree with a cycle, or with shared subtrees that expand to over {MAX_EXPANSION_FACTOR} times "
                f"its {node_count} nodes"
            )
    nodes, trees = map(np.concatenate, zip(*levels, strict=True))
    depths = np.repeat(range(len(levels)), [len(level) for level, _ in levels])
    order, is_split = np.argsort(trees, kind="stable"), nodes < len(children)
    positions, jumps = np.argsort(order), np.zeros(total_count, INT64)
    jumps[is_split] = positions[len(roots) :: 2] - positions[is_split]
    return nodes[order], trees[order], depths[order], jumps[order]


def _build_leaf_table(
    leaves: np.ndarray, trees: np.ndarray, leaf_weights: LeafWeights, target_count: int, reduction: str, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return a row of weights for each of `leaves`, and the first target of each tree.

    A row covers only the targets that a tree contributes to, which for a boosted tree is one.
    """
    low, high = np.full(leaf_weights.leaf_count, target_count - 1), np.zeros(leaf_weights.leaf_count, INT64)
    np.minimum.at(low, leaf_weights.leaves, leaf_weights.targets)
    np.maximum.at(high, leaf_weights.leaves, leaf_weights.targets)
    first_targets = np.full(trees[-1] + 1, target_count - 1)
    np.minimum.at(first_targets, trees, low[leaves])
    width = max(int((high[leaves] - first_targets[trees]).max()) + 1, 1)
    first_targets = np.minimum(first_targets, target_count - width)
    # Indexing by the target modulo the width lets trees that begin at different targets share a leaf.
    table = np.full((leaf_weights.leaf_count, width), get_reduction_identity(reduction, FLOAT64), FLOAT64)
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[reduction]
    combine.at(table, (leaf_weights.leaves, leaf_weights.targets % width), leaf_weights.weights.astype(FLOAT64))
    return table.astype(dtype)[leaves[:, None], (first_targets[trees, None] + np.arange(width)) % width], first_targets


def build_tree_ensemble(
    x: Value, roots: np.ndarray, splits: Splits, leaf_weights: LeafWeights, target_count: int, reduction: str
) -> Value:
    """Apply `reduction` over all trees to the weights of the leaf that each row of `x` reaches.

    `roots` uses the same node indices as `splits.children`.
    """
    split_count, node_count = len(splits.modes), len(splits.modes) + leaf_weights.leaf_count
    if len({*map(len, attrs.astuple(splits, recurse=False)[:5])}) > 1 or not len(roots) or target_count < 1:
        raise ShapeError(
            f"requires at least one tree, at least one target, and node attributes of equal length, got {len(roots)} "
            f"trees, {target_count} targets and lengths {[*map(len, attrs.astuple(splits, recurse=False)[:5])]}"
        )
    if not len(leaf_weights.leaves) == len(leaf_weights.targets) == len(leaf_weights.weights):
        raise ShapeError(
            f"requires leaf attributes of equal length, got {len(leaf_weights.leaves)} leaves, "
            f"{len(leaf_weights.targets)} targets and {len(leaf_weights.weights)} weights"
        )
    if np.count_nonzero(splits.modes == Mode.BRANCH_MEMBER) != len(splits.members):
        raise ShapeError(
            f"requires a set in membership_values for each BRANCH_MEMBER, got {len(splits.members)} sets for "
            f"{np.count_nonzero(splits.modes == Mode.BRANCH_MEMBER)} nodes"
        )
    _check_range(np.append(roots, splits.children), node_count, "node")
    _check_range(splits.modes, len(Mode), "mode")
    _check_range(splits.features, np.iinfo(INT32).max, "feature")
    _check_range(leaf_weights.leaves, leaf_weights.leaf_count, "leaf")
    _check_range(leaf_weights.targets, target_count, "target")
    feature_count = int(splits.features.max(initial=-1)) + 1
    get_assumptions().require(x.shape[1], ">=", feature_count, f"requires at least {feature_count} features")

    x, columns, thresholds, above_is_true = _to_comparisons(x, splits)
    children = np.where(above_is_true[:, None], splits.children, splits.children[:, ::-1])
    nodes, trees, depths, jumps = _flatten_trees(roots, children, node_count)
    is_split, leaf_trees = jumps > 0, trees[jumps == 0]
    dtype = np.dtype(f"f{x.dtype.itemsize}")
    leaves, first_targets = _build_leaf_table(
        nodes[~is_split] - split_count, leaf_trees, leaf_weights, target_count, reduction, dtype
    )
    first_nodes, first_leaves = (
        np.searchsorted(tree_indices, range(len(roots))) for tree_indices in (trees, leaf_trees)
    )
    leaf_indices = np.arange(len(leaves)) - first_leaves[leaf_trees]
    if leaf_indices.max() > LEAF_MASK:
        raise ShapeError(f"has a tree of {leaf_indices.max() + 1} leaves, but the maximum is {LEAF_MASK + 1}")

    is_compact = x.dtype.itemsize == 4 and max(jumps.max(), columns.max(initial=0)) < 1 << 16
    term_counts = np.bincount((first_targets[:, None] + np.arange(leaves.shape[1])).ravel())
    sum_dtype = FLOAT64 if reduction == "add" and term_counts.max() > MAX_FLOAT32_TERMS else dtype
    forest = Forest(reduction, target_count, sum_dtype, 2 if is_compact else 4, int(depths[~is_split].mean()) + 1)
    table = np.zeros(len(nodes), forest.get_node_dtype(x.dtype))
    split_indices = nodes[is_split]
    split_columns, split_thresholds = columns[split_indices], thresholds[split_indices]
    table["jump"], table["feature"][is_split], table["threshold"][is_split] = jumps, split_columns, split_thresholds
    table["threshold"][~is_split] = (np.iinfo(x.dtype).max & ~LEAF_MASK) | leaf_indices
    starts = np.stack([first_nodes, first_leaves, first_targets], 1)
    return forest(x, F.to_tensor(table.view(UINT8)), F.to_tensor(starts), F.to_tensor(leaves)).astype(dtype)
