"""Cuts a graph into one shard for each chip. A shard reads only from the feeds and from shards before it."""

from collections.abc import Mapping, Sequence

import attrs

from kernelrt.device.ipu.auto_sharding import balance_shards
from kernelrt.device.ipu.strategy import IpuStrategy
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.lowering.shape_analysis import ShapeAnalysis
from kernelrt.graph.model.name_patterns import is_name_match
from kernelrt.runtime.partitioning.partitioner import split_graph


def shard_graph(graph: KernelGraph, strategy: IpuStrategy, copy_counts: Mapping[str, int]) -> list[KernelGraph]:
    """Split `graph` into the shards of one replica.

    `copy_counts` gives, for each trained weight, the number of tensors of that size that its chip stores.
    """
    results = {spec.name for spec in graph.outputs}
    _check_patterns(graph.nodes, strategy.sharding or {})
    graph = attrs.evolve(graph, nodes=find_needed_nodes(graph.nodes, results, graph.functions))
    if strategy.shard_count == 1:
        return [graph]
    # Arithmetic on constants and sizes is repeated on each chip that reads it, so that no chip waits for a shape.
    analysis = ShapeAnalysis.from_graph(graph)
    repeated = {node for node in graph.nodes if analysis.is_folded(node) and results.isdisjoint(node.outputs)}
    assignable = [node for node in graph.nodes if node not in repeated]
    if len(assignable) < strategy.shard_count:
        raise InputError(
            f"the model has too few nodes ({len(assignable)}) to be sharded over {strategy.shard_count} chips"
        )
    if strategy.sharding is None:
        chip_indices = balance_shards(graph, assignable, analysis, strategy, copy_counts)
    else:
        chip_indices = _apply_manual_sharding(graph.nodes, set(assignable), strategy.sharding)
    groups = [{node for node in assignable if chip_indices[node] == chip} for chip in range(strategy.shard_count)]
    if set() in groups:
        raise InputError(f"sharding leaves chip {groups.index(set())} without nodes; lower num_ipus, or assign it one")
    return _annotate_boundary_tensors(graph, split_graph(graph, groups, repeated), analysis)


def _check_patterns(nodes: Sequence[Node], sharding: Mapping[str, int]) -> None:
    for pattern in sharding:
        if not any(is_name_match(node.name, pattern) for node in nodes):
            examples = ", ".join(repr(node.name) for node in nodes[:6])
            raise InputError(
                f"sharding has {pattern!r}, but the model has no such node; its first nodes are {examples}"
            )


def _apply_manual_sharding(
    nodes: Sequence[Node], assignable: set[Node], sharding: Mapping[str, int]
) -> dict[Node, int]:
    """Return the chip index of each node in `assignable`. An exact name in `sharding` precedes its patterns.

    Patterns apply in order, and a node that matches none goes to the last chip that it depends on.
    """
    chip_indices: dict[Node, int] = {}
    # This maps each tensor to the node on the last chip that it depends on.
    latest: dict[str, Node] = {}
    for node in nodes:
        source = max(
            (latest[name] for name in node.reads if name in latest), key=chip_indices.__getitem__, default=None
        )
        if node in assignable:
            earliest = chip_indices[source] if source else 0
            matching_chips = (chip for pattern, chip in sharding.items() if is_name_match(node.name, pattern))
            chip_indices[node] = sharding.get(node.name, next(matching_chips, earliest))
            if source and chip_indices[node] < earliest:
                raise InputError(
                    f"sharding puts node {node.name!r} on chip {chip_indices[node]}, but it reads from "
                    f"node {source.name!r} on chip {earliest}; data flows only to later chips"
                )
            source = node
        latest |= dict.fromkeys(node.outputs, source) if source else {}
    return chip_indices


def _annotate_boundary_tensors(
    graph: KernelGraph, subgraphs: Sequence[KernelGraph], analysis: ShapeAnalysis
) -> list[KernelGraph]:
    """Add types to the inputs of `subgraphs`, so that each shard is compiled and checked before any run."""
    feed_names, required = {spec.name for spec in graph.inputs}, {spec.name for spec in graph.outputs}
    shards = []
    for subgraph in reversed(subgraphs):
        inputs = [spec if spec.name in feed_names else analysis.get_spec(spec.name) for spec in subgraph.inputs]
        shards.append(
            attrs.evolve(subgraph, inputs=inputs, outputs=[x for x in subgraph.outputs if x.name in required])
        )
        required.update(spec.name for spec in inputs)
    return shards[::-1]
