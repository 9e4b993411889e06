"""Finds the tensors that a tensor depends on, and estimates its sensitivity to rounding errors in them."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.debug.numerics.error_metrics import compute_difference, get_epsilon
from kernelrt.debug.numerics.reference_interpreter import ReferenceInterpreter
from kernelrt.dtypes import FLOAT64, is_float
from kernelrt.errors import Error
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.weights import Weight
from kernelrt.runtime.dump.tensor_observer import TensorKey

TRIAL_COUNT = 3
"""The number of noise samples per estimate. One sample may have almost no effect on a scalar by chance."""


@attrs.frozen(eq=False, slots=False)
class DependencyAnalysis:
    """The data dependencies of the top-level graph. A node with subgraphs counts as one node."""

    graph: KernelGraph
    feeds: Mapping[str, Any]
    reference_tensors: Mapping[TensorKey, np.ndarray]

    @functools.cached_property
    def nodes(self) -> dict[TensorKey, Node]:
        return {TensorKey(node.name, name): node for node in self.graph.nodes for name in node.outputs if name}

    @functools.cached_property
    def keys(self) -> dict[str, TensorKey]:
        return {key.tensor: key for key in self.nodes}

    @functools.cached_property
    def _positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.graph.nodes)}

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        reference_values = {key.tensor: array for key, array in self.reference_tensors.items() if key in self.nodes}
        return {**self.graph.weights, **self.feeds, **reference_values}

    def get_sources(self, key: TensorKey) -> list[TensorKey]:
        """Return the tensors that the producer of `key` reads, except graph inputs and weights."""
        return [self.keys[name] for name in self.nodes[key].reads if name in self.keys] if key in self.nodes else []

    def read_operands(self, key: TensorKey) -> list[np.ndarray]:
        """Return the operands of the producer of `key`, omitting those that the reference lacks."""
        values = map(self._values.get, self.nodes[key].reads if key in self.nodes else ())
        return [x.read() if isinstance(x, Weight) else x for x in values if isinstance(x, Weight | np.ndarray)]

    def find_ancestors(
        self, key: TensorKey, predicate: Callable[[TensorKey], bool] = lambda _: True
    ) -> list[TensorKey]:
        """Return `key` and its ancestors in breadth-first order, following only tensors that `predicate` accepts."""
        ancestors, seen = [key], {key}
        for each in ancestors:
            new = [source for source in dict.fromkeys(self.get_sources(each)) if source not in seen]
            seen.update(new)
            ancestors += filter(predicate, new)
        return ancestors

    def sort_topologically(self, keys: Sequence[TensorKey]) -> list[TensorKey]:
        return sorted(keys, key=lambda key: self._positions[self.nodes[key]])

    def estimate_sensitivity(self, key: TensorKey, computed: Sequence[TensorKey], noise: float) -> float:
        """Return the error of `key` when the producers of `computed` read their inputs with relative `noise`.

        No implementation can guarantee a smaller error: the mean of centred values, for example, is pure rounding
        error. Return 0 if the error cannot be estimated.
        """
        if key not in self.nodes:
            return 0.0
        nodes = list(dict.fromkeys(map(self.nodes.get, self.sort_topologically(computed))))
        rng = np.random.default_rng(0)

        def add_noise(array: np.ndarray) -> np.ndarray:
            if not is_float(array.dtype) or is_discrete(array):  # an exponent or a scale is exact
                return array
            deviation = max(noise, get_epsilon(array.dtype))
            with np.errstate(all="ignore"):
                return np.asarray(array.astype(FLOAT64) * rng.normal(1, deviation, array.shape)).astype(array.dtype)

        errors = []
        for _ in range(TRIAL_COUNT):
            values = collections.ChainMap({}, self._values)
            try:
                ReferenceInterpreter(self.graph, add_noise).run_nodes([*filter(None, nodes)], values)
            except Error, KeyError:
                return 0.0
            errors.append(compute_difference(values[key.tensor], self.reference_tensors[key]).error)
        return max(filter(math.isfinite, errors), default=0.0)


def is_discrete(array: np.ndarray) -> bool:
    """Return whether `array` holds only integer values, or has a one-byte float type, which is as coarse."""
    return not is_float(array.dtype) or array.itemsize == 1 or np.array_equal(array, np.round(array))
