"""Infers the dtypes and shapes of a graph's tensors before the graph is partitioned or compiled."""

import attrs

from kernelrt.errors import InputError
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.lowering.driver import Lowering
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.model.kernel_graph import KernelGraph, Node, TensorSpec


@attrs.frozen
class ShapeAnalysis:
    """The lowered values of a graph's tensors, by name.

    Tensors are missing if they depend on a data-dependent branch or size, or on an input with no declared type.
    """

    segment: LoweredSegment | None
    """The first segment, lowered with every tensor as an output."""
    values: dict[str, Value]

    @staticmethod
    def from_graph(graph: KernelGraph) -> ShapeAnalysis:
        typed_inputs = [spec for spec in graph.inputs if spec.dtype is not None and spec.shape is not None]
        defined_names, nodes = {*graph.weights, *(spec.name for spec in typed_inputs)}, []
        for node in graph.nodes:
            if defined_names.issuperset(node.reads):
                nodes.append(node)
                defined_names.update(node.outputs)
        names = (*(spec.name for spec in typed_inputs), *(name for node in nodes for name in node.outputs if name))
        try:
            segment = Lowering.from_graph(attrs.evolve(graph, nodes=nodes), typed_inputs, names).lower_next_segment(
                None
            )
        except InputError:
            # The guessed sizes were inconsistent, so the first run's actual sizes decide.
            return ShapeAnalysis(None, {})
        if segment.continuation is not None:
            return ShapeAnalysis(segment, dict(segment.continuation.values))
        return ShapeAnalysis(
            segment, {name: segment.outputs[slot] for name, slot in segment.results.items() if slot in segment.outputs}
        )

    def get_spec(self, name: str) -> TensorSpec:
        if (value := self.values.get(name)) is None:
            return TensorSpec(name)
        return TensorSpec(name, value.dtype, tuple(size if isinstance(size, int) else None for size in value.shape))

    def is_folded(self, node: Node) -> bool:
        """Return whether all results of `node` are constants or sizes, which need no task."""
        values = [self.values.get(name) for name in node.outputs if name]
        return all(x is not None and (x.is_constant or isinstance(P.get_base(x).op, P.Sizes)) for x in values)
