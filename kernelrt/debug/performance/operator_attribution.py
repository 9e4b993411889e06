"""Attributes the time of a fused task to one operator."""

import re
from collections.abc import Mapping

from kernelrt.graph.fusion.fused_step import FusedStep
from kernelrt.graph.passes.attention import Attention

PRODUCT_OPERATORS = re.compile("Attention|LSTM|GRU|RNN|Conv(?!ert)|MatMul|Gemm|Einsum|DFT|STFT|Tree|SVM")
NON_ELEMENTWISE_OPERATORS = re.compile(
    "Norm|Softmax|Pool|Reduce|Resize|Sample|TopK|Arg|Scatter|CumSum|NonZero|Suppression"
)
SHAPE_OPERATORS = {"Shape", "Size", "Constant"}
DATA_MOVEMENT_OPERATORS = {
    "ConstantOfShape",
    "Identity",
    "Cast",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Expand",
}

MIN_MIXED_OPERATORS = 4
"""A task with this many elementwise operator types is labelled "(elementwise)", since no one type dominates."""


def find_dominant_operator(step: FusedStep, op_types: Mapping[str, str]) -> str:
    """Return the most expensive operator type among the origins of `step`: a Conv fused with a Relu is a Conv."""
    types = [*dict.fromkeys(op_types[name] for name in step.origins if name in op_types)]
    if isinstance(step.work.anchor, Attention):
        return next((op_type for op_type in types if "Attention" in op_type), "Attention")
    products = [*filter(PRODUCT_OPERATORS.search, types)]
    non_elementwise = [*filter(NON_ELEMENTWISE_OPERATORS.search, types)]
    # A norm can absorb the final scaling of a quantised product, and thereby list that node as an origin.
    if expensive := non_elementwise + products if step.work.formula.reduced_axes else products + non_elementwise:
        return expensive[0]
    data_operators = [op_type for op_type in types if op_type not in SHAPE_OPERATORS]
    arithmetic = [op_type for op_type in data_operators if op_type not in DATA_MOVEMENT_OPERATORS]
    if len(arithmetic) >= MIN_MIXED_OPERATORS and step.work.anchor is None and not step.work.formula.reduced_axes:
        return "(elementwise)"
    return (arithmetic or data_operators or types or ["(copy)"])[0]
