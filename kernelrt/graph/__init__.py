"""The graph representations: the user's graph, its lowering to primitives, the rewrite passes, and fusion."""

from kernelrt.graph.core import value as value  # Must be first: the core modules import each other.
from kernelrt.graph.model.kernel_graph import KernelGraph, Node, TensorSpec
from kernelrt.graph.model.tensor import Tensor

__all__ = ["KernelGraph", "Node", "Tensor", "TensorSpec"]
