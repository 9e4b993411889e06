"""Counts the nodes that inlining a model's functions would create. A few lines of a file can expand to 2**100."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kernelrt.errors import ModelError, UnsupportedError
from kernelrt.graph.model.kernel_graph import KernelGraph, Node, Reference
from kernelrt.limits import MAX_EXPANDED_NODES, MAX_INLINE_DEPTH


class _Count(NamedTuple):
    nodes: int = 0
    references: int = 0
    """The number of references to the caller's attributes. An attribute that is a graph is inlined at each one."""


def _sum_counts(counts: Iterable[_Count]) -> _Count:
    return _Count(*map(sum, zip(*counts, strict=True)))


def check_expansion(graph: KernelGraph) -> None:
    """Reject `graph` if its functions are recursive, nest too deeply, or expand to too many nodes."""
    if not graph.functions:
        return
    try:
        added_count = _NodeCounter(graph.functions).count_graph(graph).nodes - sum(
            len(inner.nodes) for inner in graph.walk()
        )
    except RecursionError:
        raise UnsupportedError(f"the model nests functions and branches over {MAX_INLINE_DEPTH} deep") from None
    if added_count > MAX_EXPANDED_NODES:
        raise UnsupportedError(f"the model's functions expand to over {MAX_EXPANDED_NODES:,} nodes")


class _NodeCounter:
    def __init__(self, functions: Mapping[tuple[str, str], KernelGraph]) -> None:
        self._functions = functions
        self._bodies: dict[tuple[str, str], _Count] = {}
        self._callers: list[tuple[str, str]] = []

    def count_graph(self, graph: KernelGraph) -> _Count:
        return _sum_counts([*map(self._count_node, graph.nodes)])

    def _count_attribute(self, value: Any) -> _Count:
        return (
            self.count_graph(value) if isinstance(value, KernelGraph) else _Count(0, int(isinstance(value, Reference)))
        )

    def _count_node(self, node: Node) -> _Count:
        arguments = _sum_counts([*map(self._count_attribute, node.attributes.values())])
        callee = (node.domain, node.op_type)
        if callee not in self._functions:
            return _Count(1 + arguments.nodes, arguments.references)
        if callee not in self._bodies:
            self._bodies[callee] = self._count_body(callee, node)
        body = self._bodies[callee]
        # A graph passed as an attribute counts once for each reference to it, and not at all if there is none.
        return _Count(1 + body.nodes + body.references * arguments.nodes, body.references * arguments.references)

    def _count_body(self, callee: tuple[str, str], call: Node) -> _Count:
        if callee in self._callers:
            raise ModelError(f"the function {call.op_type!r} calls itself, at node {call.name!r}")
        if len(self._callers) >= MAX_INLINE_DEPTH:
            raise UnsupportedError(f"node {call.name!r} nests functions over {MAX_INLINE_DEPTH} deep")
        self._callers.append(callee)
        function = self._functions[callee]
        body = self.count_graph(function)
        defaults = _sum_counts([*map(self._count_attribute, function.defaults.values())])
        self._callers.pop()
        return _Count(body.nodes + body.references * defaults.nodes, body.references)
