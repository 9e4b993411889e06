"""Rewrites the operators whose behaviour differs between training and inference: batch norm and dropout."""

from collections.abc import Collection

import attrs

from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.graph.model.function_bodies import rewrite_nodes
from kernelrt.training.inlining import make_node_names_unique, reserve_name
from kernelrt.training.step_builder import make_key

STATISTICS_INDEX = 3
"""The index of a batch norm's running mean among its inputs. The running variance follows it."""


def expose_running_statistics(model: KernelGraph) -> tuple[KernelGraph, dict[str, str]]:
    """Make the main graph compute the next value of each statistic that a batch norm in training mode updates.

    Return that graph, and the tensor with the next value for each such initialiser.
    """
    used_names = {name for graph in model.walk() for name in graph.collect_defined_names()}
    return _expose_statistics(model, model.weights, {}, used_names)


def _expose_statistics(
    graph: KernelGraph, weights: Collection[str], inherited: dict[str, str], used_names: set[str]
) -> tuple[KernelGraph, dict[str, str]]:
    latest, nodes = dict(inherited), []
    for node in graph.nodes:
        if node.op_type == "BatchNormalization" and (node.attributes.get("training_mode") or any(node.outputs[1:3])):
            inputs, outputs = list(node.inputs), [*node.outputs, *[""] * (3 - len(node.outputs))]
            for offset, name in enumerate(node.inputs[STATISTICS_INDEX : STATISTICS_INDEX + 2]):
                if name in weights:
                    # A module that is called twice updates its statistics twice.
                    inputs[STATISTICS_INDEX + offset] = latest.get(name, name)
                    latest[name] = outputs[1 + offset] or reserve_name(make_key("updated", name), used_names)
                    outputs[1 + offset] = latest[name]
            node = attrs.evolve(node, inputs=tuple(inputs), outputs=tuple(outputs))
        elif node.op_type == "If":
            node = _expose_branch_statistics(node, weights, latest, used_names)
        nodes.append(node)
    return attrs.evolve(graph, nodes=nodes), latest


def _expose_branch_statistics(
    node: Node, weights: Collection[str], latest: dict[str, str], used_names: set[str]
) -> Node:
    """Add an output to the If for each statistic that either branch updates, and record it in `latest`."""
    branches = {
        attribute: _expose_statistics(branch, weights, latest, used_names)
        for attribute, branch in node.attributes.items()
        if isinstance(branch, KernelGraph)
    }
    names = sorted({name for _, updated in branches.values() for name in updated if updated[name] != latest.get(name)})
    if not names:
        return node
    attributes = {
        attribute: attrs.evolve(branch, outputs=[*branch.outputs, *(TensorSpec(updated.get(x, x)) for x in names)])
        for attribute, (branch, updated) in branches.items()
    }
    latest |= {name: reserve_name(make_key("updated", name), used_names) for name in names}
    node = attrs.evolve(node, attributes=attributes, outputs=(*node.outputs, *(latest[name] for name in names)))
    return attrs.evolve(node, captures=node.captured_names)


def switch_to_inference(model: KernelGraph) -> KernelGraph:
    """Turn dropout off, unless an input selects its mode, and make batch norms use their stored statistics."""
    read_names = {name for graph in model.walk() for node in graph.nodes for name in node.reads}
    read_names.update(spec.name for graph in model.walk() for spec in graph.outputs)
    input_names = {spec.name for spec in model.inputs}

    def switch_node(node: Node) -> Node:
        if node.op_type == "Dropout" and input_names.isdisjoint(node.inputs[2:]):
            return attrs.evolve(node, inputs=node.inputs[:1])
        if node.op_type != "BatchNormalization":
            return node
        attributes = {name: value for name, value in node.attributes.items() if name != "training_mode"}
        if read_names.isdisjoint(node.outputs[1:]):
            return attrs.evolve(node, outputs=node.outputs[:1], attributes=attributes)
        return node

    return make_node_names_unique(rewrite_nodes(model, switch_node))
