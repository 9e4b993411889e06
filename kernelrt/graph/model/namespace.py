"""Keeps the names in a KernelGraph unique, within one graph and between a subgraph and the graphs around it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from kernelrt.graph.model.kernel_graph import KernelGraph, Node

SUFFIX_SEPARATOR = "\0"
"""Exporters never write this character, so a derived name does not clash with a model's names."""


@attrs.define
class NameIndex:
    """The names of a graph's inputs, nodes and node outputs, so that the builder checks a new name in O(1)."""

    tensor_names: set[str] = attrs.Factory(set)
    node_names: set[str] = attrs.Factory(set)
    input_count: int = 0
    node_count: int = 0

    def update(self, graph: KernelGraph) -> None:
        """Index what was appended to `graph` since the last call, by the builder or by any other code."""
        self.tensor_names.update(spec.name for spec in graph.inputs[self.input_count :])
        for node in graph.nodes[self.node_count :]:
            self.node_names.add(node.name)
            self.tensor_names.update(node.outputs)
        self.input_count, self.node_count = len(graph.inputs), len(graph.nodes)


def create_unique_name(stem: str, is_taken: Callable[[str], bool]) -> str:
    """Return `stem`, with a numeric suffix if it is taken."""
    candidates: Iterator[str] = itertools.chain([stem], (f"{stem}_{suffix}" for suffix in itertools.count(1)))
    return next(name for name in candidates if not is_taken(name))


def remove_shadowing(graph: KernelGraph) -> KernelGraph:
    """Return a copy in which no subgraph defines a name that a graph around it defines, as ONNX requires."""
    scopes = (graph.collect_defined_names(),)
    return attrs.evolve(graph, nodes=[rename_in_subgraphs(node, scopes, {}) for node in graph.nodes])


def rename_in_subgraphs(node: Node, scopes: tuple[Set[str], ...], renames: Mapping[str, str]) -> Node:
    """Return `node` with each tensor that its subgraphs define renamed if the name is in one of `scopes`.

    `renames` applies to the tensors that the subgraphs capture.
    """
    if not (subgraphs := node.subgraphs):
        return node
    renamed = {
        key: _rename_tensors(value, scopes, renames)
        for key, value in node.attributes.items()
        if any(value is subgraph for subgraph in subgraphs)
    }
    return attrs.evolve(node, attributes={**node.attributes, **renamed})


def _rename_tensors(graph: KernelGraph, scopes: tuple[Set[str], ...], outer_renames: Mapping[str, str]) -> KernelGraph:
    local_names = graph.collect_defined_names() - {""}
    renames = {name: outer_renames[name] for name in graph.list_free_names() if name in outer_renames}
    inner_scopes = (*scopes, local_names)
    for name in sorted(name for name in local_names if any(name in scope for scope in scopes)):
        renames[name] = create_unique_name(f"{graph.name}/{name}", lambda new: any(new in s for s in inner_scopes))
        local_names.add(renames[name])

    def rename_all(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(renames.get(name, name) for name in names)

    nodes = [
        attrs.evolve(
            rename_in_subgraphs(node, inner_scopes, renames),
            inputs=rename_all(node.inputs),
            outputs=rename_all(node.outputs),
            captures=rename_all(node.captures),
        )
        for node in graph.nodes
    ]
    inputs, outputs = (
        [attrs.evolve(spec, name=renames.get(spec.name, spec.name)) for spec in specs]
        for specs in (graph.inputs, graph.outputs)
    )
    weights = dict(zip(rename_all(graph.weights), graph.weights.values(), strict=True))
    return attrs.evolve(graph, inputs=inputs, outputs=outputs, nodes=nodes, weights=weights)


def add_internal_suffix(name: str, suffix: str) -> str:
    """Return the name of a tensor that inlining or a device derives from the tensor `name`."""
    return f"{name}{SUFFIX_SEPARATOR}{suffix}"


def split_internal_suffix(name: str) -> tuple[str, str]:
    """Return the model's name for the tensor `name`, and the suffixes that were added to it, or ""."""
    original, _, suffix = name.partition(SUFFIX_SEPARATOR)
    return original, suffix
