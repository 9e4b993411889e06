"""Calls a session in place of a graph of ATen operators."""

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from kernelrt.errors import Error, InputError, ModelError, UnsupportedError
from kernelrt.graph import KernelGraph
from kernelrt.torch.aten.registry import invert_permutation
from kernelrt.torch.session_cache import SessionCache
from kernelrt.torch.tensor_conversion import get_addresses, to_array, to_tensor
from kernelrt.torch.translation import get_storage_order, translate_graph

type Feed = tuple[str, int, list[int] | None]
"""An input's name, its index among the arguments, and the storage order of its axes if they are permuted."""


class GraphRunner:
    """A callable that takes an FX graph's arguments as one list, and returns its results.

    A result that shares memory with an input or another result must be a true view. kernelrt computes the base tensor,
    and PyTorch creates the view in an epilogue, which also computes the results that are Python scalars.
    """

    _boxed_call = True

    def __init__(
        self,
        module: fx.GraphModule,
        labels: Sequence[str],
        is_weight: Sequence[bool],
        freeze: bool,
        get_session_cache: Callable[[KernelGraph, Mapping[str, tuple[int, ...]]], SessionCache],
        report_fallback: Callable[[Error], None],
    ) -> None:
        """Translate `module`. `labels` name the arguments, and `is_weight` marks those that `freeze` packs."""
        inputs = module.graph.find_nodes(op="placeholder")
        results, self._epilogue = _split_epilogue(module)
        weights = {node for node, flag in zip(inputs, is_weight, strict=True) if flag}
        frozen = weights if freeze else set()
        orders = _find_permuted_orders([node for node in inputs if node not in frozen] + results)
        graph = translate_graph(module, results, dict(zip(inputs, labels, strict=True)), orders, weights)
        used_labels = {spec.name for spec in graph.inputs}
        used = {node: index for index, node in enumerate(inputs) if labels[index] in used_labels}
        feeds = {node: (labels[index], index, orders.get(node)) for node, index in used.items() if node not in frozen}
        frozen_indices = [index for node, index in used.items() if node in frozen]
        self._input_feeds = [feed for node, feed in feeds.items() if node not in weights]
        self._weight_feeds = [feed for node, feed in feeds.items() if node in weights]
        self._get_unfrozen_weights = _create_item_getter([index for _, index, _ in self._weight_feeds])
        self._get_frozen_weights = _create_item_getter(frozen_indices)
        self._cached_views: tuple[list[int], dict[str, np.ndarray]] = [], {}
        """The addresses of the previous call's weights, and arrays over them, which own no memory."""
        self._output_permutations = [invert_permutation(orders[node]) if node in orders else None for node in results]
        self._module, self._report_fallback = module, report_fallback
        strides = {labels[index]: tuple(map(int, inputs[index].meta["val"].stride())) for index in frozen_indices}
        # A graph that only creates views needs no session.
        self.session_cache = get_session_cache(graph, strides) if graph.outputs else None

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        if (session_cache := self.session_cache) is None:
            return self._module(*arguments)
        session = None
        try:
            session = session_cache.get_session(self._get_frozen_weights(arguments))
            arrays = session.run(self._get_weight_views(arguments) | _create_views(self._input_feeds, arguments))
        except InputError as error:
            if session is None:
                raise  # Loading failed, so the options are invalid.
            results = self._module(*arguments)  # This raises the error that eager PyTorch would.
            self._report_fallback(error)
            return results
        except (ModelError, UnsupportedError) as error:
            self._report_fallback(error)
            self.session_cache = None
            return self._module(*arguments)
        pairs = zip(arrays.values(), self._output_permutations, strict=False)
        results = [to_tensor(array if order is None else array.transpose(order)) for array, order in pairs]
        return results if self._epilogue is None else self._epilogue(*arguments, *results)

    def _get_weight_views(self, arguments: list[Any]) -> dict[str, np.ndarray]:
        """Return arrays over the unfrozen weights in `arguments`, cached while their addresses are unchanged.

        Dynamo guards each weight's dtype, shape and strides, so only the address can invalidate a view.
        """
        addresses = get_addresses(self._get_unfrozen_weights(arguments))
        cached_addresses, views = self._cached_views
        if addresses != cached_addresses:
            views = _create_views(self._weight_feeds, arguments)
            self._cached_views = addresses, views
        return views


def _create_views(feeds: Sequence[Feed], arguments: list[Any]) -> dict[str, np.ndarray]:
    views = {}
    for name, index, order in feeds:
        array = to_array(x) if isinstance(x := arguments[index], torch.Tensor) else np.array(x)
        views[name] = array if order is None else array.transpose(order)
    return views


def _create_item_getter(indices: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*indices) if len(indices) > 1 else lambda items: [items[index] for index in indices]


def _find_permuted_orders(nodes: Sequence[fx.Node]) -> Mapping[fx.Node, list[int]]:
    """Return the storage order of each of `nodes` whose axes are permuted in memory, such as a channels-last image."""
    orders = {node: get_storage_order(node.meta["val"]) for node in nodes if _is_tensor(node)}
    return {node: order for node, order in orders.items() if order != sorted(order)}


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _find_view_base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _split_epilogue(module: fx.GraphModule) -> tuple[list[fx.Node], Callable[..., Any] | None]:
    """Return the nodes of `module` that kernelrt computes, and the epilogue that PyTorch runs, if one is needed.

    The epilogue takes the graph's arguments followed by those nodes' tensors, and returns the graph's results.
    """
    (returned,) = module.graph.output_node().args
    assert isinstance(returned, Sequence)
    tensors = [node for node in returned if isinstance(node, fx.Node) and _is_tensor(node)]
    alias_counts = collections.Counter(map(_find_view_base, tensors))
    unaliased = {
        node
        for node in tensors
        if alias_counts[_find_view_base(node)] == 1 and _find_view_base(node).op == "call_function"
    }
    results, required = [], set(module.graph.output_node().all_input_nodes)
    for node in reversed(module.graph.nodes):
        if node in required and node.op == "call_function":
            if node in unaliased or (_is_tensor(node) and not _is_view(node)):
                results.append(node)
            else:
                required.update(node.all_input_nodes)
    if len(results) == len(returned) and unaliased >= {*results} == {*returned}:
        return tensors, None
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in [*module.graph.find_nodes(op="placeholder"), *results]}
    for node in module.graph.nodes:
        if (node in required and node not in copies) or node.op == "output":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return results, fx.GraphModule(module, graph).forward
