"""The evaluation of an ensemble of decision trees."""

import attrs
import numpy as np

from kernelrt.graph.core.basic.elementwise import SCALAR_OPS
from kernelrt.graph.core.basic.reduction import get_reduction_identity
from kernelrt.graph.core.value import Primitive, Type, Value

LEAF_MASK = (1 << 22) - 1
"""With all higher bits set, these low bits of a positive key leave it above the key of infinity."""


@attrs.frozen
class Forest(Primitive):
    """Reduces, in tree order, the leaves that each row of features reaches. The result is [row, target].

    The features are integer keys, as `float_keys` defines them. The other inputs are three tables, which are not
    validated, so only `build_tree_ensemble` should create them:

    - `nodes`, as bytes: records of a threshold, a feature and a jump. A row advances by `jump` nodes, and by one more
      if its feature is above the threshold. A leaf has a jump of 0 and a threshold above every key, so a row stays
      there without a branch. That threshold's low bits are the leaf's index within its tree.
    - `trees`: the first node, the first leaf and the first target of each tree.
    - `leaves`: [leaf, consecutive target].
    """

    reduction: str
    target_count: int
    dtype: np.dtype
    """The dtype of the accumulators and the result. It may be wider than the leaves' dtype."""
    index_bytes: int
    """The byte width of a node's `feature` and `jump` fields."""
    depth: int
    """The average depth of a leaf, which is used only to estimate the cost."""

    def infer(self, *inputs: Value) -> Type:
        return self.dtype, (inputs[0].shape[0], self.target_count)

    def get_node_dtype(self, dtype: np.dtype) -> np.dtype:
        index = f"u{self.index_bytes}"
        return np.dtype([("threshold", dtype), ("feature", index), ("jump", index)])

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        x, table, trees, leaves = arrays
        nodes, rows = np.frombuffer(table.tobytes(), self.get_node_dtype(x.dtype)), np.arange(len(x))
        result = np.full((len(x), self.target_count), get_reduction_identity(self.reduction, self.dtype), self.dtype)
        for root, first_leaf, first_target in trees:
            node_indices = np.full(len(x), root)
            while (node := nodes[node_indices])["jump"].any():
                is_above = x[rows, node["feature"]] > node["threshold"]
                node_indices += node["jump"]
                node_indices += is_above
            leaf = (node["threshold"] & LEAF_MASK) + first_leaf
            part = result[:, first_target : first_target + leaves.shape[1]]
            part[...] = SCALAR_OPS[self.reduction].numpy(part, leaves[leaf])
        return result
