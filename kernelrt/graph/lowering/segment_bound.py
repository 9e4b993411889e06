"""A lower bound on a graph's segment count, from its nodes alone."""

from collections.abc import Sequence

from kernelrt.graph.model.kernel_graph import KernelGraph, Node
from kernelrt.graph.operators.registry import find_operator

SIZE_DETERMINING_INPUTS = {"Compress": 1, "NonMaxSuppression": 1, "NonZero": 0, "Unique": 0}
"""For each standard operator whose output size depends on data, the index of an input that holds that data."""

SHAPE_READERS = {"EyeLike", "RandomNormalLike", "RandomUniformLike", "SequenceLength", "Shape", "Size"}
"""The standard operators that read no elements of their input."""


def find_boundary(graph: KernelGraph, nodes: Sequence[Node], segment_count: int) -> Node | None:
    """Return the first of `nodes` that ends a segment and has `segment_count - 1` such nodes in a chain before it.

    The chain starts at the elements of a required input. It never passes through a function call or a subgraph,
    whose results need not depend on all of their operands.
    """
    if len(nodes) < segment_count:
        return None
    chain_lengths = {spec.name: 0 for spec in graph.inputs if spec.name not in graph.weights}
    for node in nodes:
        standard_type = None if node.domain else node.op_type
        if node.subgraphs or (node.domain, node.op_type) in graph.functions or standard_type in SHAPE_READERS:
            continue
        if (index := SIZE_DETERMINING_INPUTS.get(standard_type or "")) is not None:
            inputs, is_boundary = node.inputs[index : index + 1], True
        else:
            inputs, is_boundary = node.inputs, (operator := find_operator(node)) is not None and operator.on_host
        if lengths := [chain_lengths[name] for name in inputs if name in chain_lengths]:
            if (length := max(lengths) + is_boundary) >= segment_count:
                return node
            chain_lengths |= {name: length for name in node.outputs if name}
    return None
