"""Distributes a graph's nodes among devices, as a sequence of partitions that each read only from earlier ones."""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs

from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.operators.registry import has_effect
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime
from kernelrt.runtime.device_api.node_assignment import assign_all_nodes


@attrs.frozen(eq=False)
class Partition:
    """A subset of the user's nodes as a separate graph, whose inputs include the results of earlier partitions."""

    device: KernelRuntime
    graph: KernelGraph
    nodes: tuple[str, ...]
    """The names of the nodes assigned to it. A constant is repeated wherever it is read, but listed only once."""
    declined: Mapping[str, str]
    """By node name, why the devices listed before this one declined the node."""


def partition_graph(graph: KernelGraph, devices: Mapping[KernelRuntime, Any]) -> list[Partition]:
    """Split `graph` into partitions by device. Raises UnsupportedError if all `devices` decline some node."""
    assigned, reasons, constants = assign_all_nodes(graph, devices)
    effect_nodes = find_effect_nodes(graph)
    orders = (_group_nodes(assigned, effect_nodes, list(devices), last_device) for last_device in devices)
    groups = min(orders, key=len) or [(next(iter(devices)), set())]
    graphs = split_graph(graph, [nodes for _, nodes in groups], constants)
    partitions: list[Partition] = []
    listed: set[Node] = set()
    for (device, _), subgraph in zip(groups, graphs, strict=True):
        new_nodes = [node for node in subgraph.nodes if node not in listed]
        listed.update(new_nodes)
        declined = {node.name: reasons[node] for node in new_nodes if node in reasons}
        partitions.append(Partition(device, subgraph, tuple(node.name for node in new_nodes), declined))
    return partitions


def find_effect_nodes(graph: KernelGraph) -> list[Node]:
    """Return the nodes with side effects, which every run executes in this order, whatever it fetches."""
    return [node for node in graph.nodes if has_effect(node, graph.functions)]


def _group_nodes(
    assigned: Mapping[Node, KernelRuntime],
    effect_nodes: Sequence[Node],
    devices: Sequence[KernelRuntime],
    last_device: KernelRuntime,
) -> list[tuple[KernelRuntime, set[Node]]]:
    """Group the nodes by device, and return the groups in execution order.

    Working back from the outputs, the devices alternate, and each takes all of its nodes whose readers are grouped.
    That cannot create a cycle, and for two devices no order that ends on `last_device` has fewer groups. Working
    backwards keeps a chain of shape arithmetic with the node that reads it, where it costs nothing.
    """
    writers = {name: node for node in assigned for name in node.outputs}
    sources = {node: {writers[name] for name in node.reads if name in writers} for node in assigned}
    for earlier, later in itertools.pairwise(effect_nodes):
        sources[later].add(earlier)
    readers = collections.Counter(source for node in assigned for source in sources[node])
    ready = {
        device: [node for node in assigned if assigned[node] is device and not readers[node]] for device in devices
    }
    groups, device_index = [], devices.index(last_device)
    while any(ready.values()):
        device, group = devices[device_index % len(devices)], set()
        while ready[device]:
            group.add(node := ready[device].pop())
            for source in sources[node]:
                readers[source] -= 1
                if not readers[source]:
                    ready[assigned[source]].append(source)
        groups += [(device, group)] if group else []
        device_index += 1
    return groups[::-1]


def split_graph(graph: KernelGraph, groups: Sequence[set[Node]], constants: Collection[Node]) -> list[KernelGraph]:
    """Return a graph for each of `groups`. The last also gets the unread tensors, so that all can be fetched."""
    if len(groups) == 1:
        return [attrs.evolve(graph)]
    ordered = [node for node in graph.nodes if node in constants]
    read_anywhere = {name for node in graph.nodes for name in node.reads}
    grouped_outputs = {name for group in groups for node in group for name in node.outputs}
    results = {spec.name: spec for spec in graph.outputs}
    live = set(find_needed_nodes(graph.nodes, results, graph.functions))
    graphs = []
    for group in groups:
        read = {name for node in group for name in node.reads}
        if group is groups[-1]:
            read |= ((graph.collect_defined_names() - read_anywhere) | results.keys()) - grouped_outputs - {""}
        repeated = find_needed_nodes(ordered, read, graph.functions)
        read.update(name for node in repeated for name in node.reads)
        members = {*group, *repeated}
        written = {name for node in group for name in node.outputs}
        read_later = {name for node in live - group for name in node.reads}
        # A boundary tensor declares no type. The first run supplies it, as for an input of unknown rank.
        boundary_inputs = [TensorSpec(name) for name in sorted((read & grouped_outputs) - written)]
        output_names = written & (read_later | results.keys())
        if group is groups[-1]:
            output_names |= results.keys() - grouped_outputs
        subgraph = attrs.evolve(
            graph,
            inputs=[spec for spec in graph.inputs if spec.name in read] + boundary_inputs,
            outputs=[results.get(name, TensorSpec(name)) for name in sorted(output_names)],
            nodes=[node for node in graph.nodes if node in members],
            weights={name: weight for name, weight in graph.weights.items() if name in read},
        )
        graphs.append(subgraph)
    return graphs
