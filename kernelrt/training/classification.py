"""Classifies a model's initialisers as parameters or constants, which ONNX does not distinguish."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from kernelrt.dtypes import is_float
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.training.modes import STATISTICS_INDEX
from kernelrt.training.torchscript import find_scalar_parameters
from kernelrt.training.untying import is_uniform

PASS_THROUGH_OPS = {
    "Identity",
    "Cast",
    "CastLike",
    "Transpose",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Slice",
}
"""Operators that only convert or rearrange their first input. A weight's uses are traced through them."""

FIRST_SETTING_INDEX = dict.fromkeys(
    ["Pad", "Resize", "Upsample", "QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"], 1
)
FIRST_SETTING_INDEX |= dict.fromkeys(
    ["OneHot", "Dropout", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", *PASS_THROUGH_OPS], 1
)
FIRST_SETTING_INDEX |= dict.fromkeys(["Shape", "Size", "Range", "Scaler", "Equal", "Less", "Greater"], 0)
FIRST_SETTING_INDEX |= {"LessOrEqual": 0, "GreaterOrEqual": 0, "BatchNormalization": STATISTICS_INDEX}
"""For each operator, the index of the first input that is a setting or a statistic, and not a parameter."""

LAYER_OPS = {"Gemm", "MatMul", "Conv", "ConvTranspose", "PRelu", "BatchNormalization", "InstanceNormalization"}
"""Operators whose operands are parameters regardless of their size and elements."""

FORMULA_OPS = {"Sub", "Div", "Pow", "Sqrt", "Max", "Min", "Clip", "Where", "Trilu", "GridSample"}
"""Operators that also compute thresholds and indices, so their operands are parameters only if they get a gradient."""

NOT_DIFFERENTIABLE = {"Round", "Floor", "Ceil", "Sign", "ArgMax", "ArgMin", "NonZero", "QuantizeLinear", "Loop", "Scan"}

MASK_THRESHOLD = 1e4
"""Attention masks hold -10000, or numbers larger still; no trained weight does."""

MAX_EPSILON = 1.001e-3
"""The largest epsilon in common use, the 0.001 of Keras's batch norm, with a margin for its rounding to float16."""

type Use = tuple[Node, int]
"""A node, and the index of one of its inputs."""


class InitialiserClassifier:
    """Classifies by exporter metadata if the model has any, and otherwise by each initialiser's uses and values."""

    def __init__(self, model: KernelGraph, loss: str) -> None:
        self._model = model
        nodes = [*_flatten_subgraphs(find_needed_nodes(model.nodes, [loss], model.functions))]
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._uses: dict[str, list[Use]] = defaultdict(list)
        for node in nodes:
            for index, name in enumerate(node.inputs):
                self._uses[name].append((node, index))
        self.used_initialisers = [name for name in self._uses if name in model.weights]
        """The initialisers that the loss depends on, in the order of their first use."""
        self._named_scalars = find_scalar_parameters(model)
        self._differentiable = _find_differentiable_tensors(nodes, loss)
        self._images = {spec.name for spec in model.inputs if len(spec.shape or ()) == 4} - model.weights.keys()
        for node in nodes:
            if node.op_type in {*PASS_THROUGH_OPS, "Sub", "Div", "Mul", "Resize"} and not self._images.isdisjoint(
                node.inputs
            ):
                self._images.update(node.outputs)

    def is_parameter(self, name: str) -> bool:
        weight, provenance = self._model.weights[name], self._model.header.provenance
        if not is_float(weight.dtype) or 0 in weight.shape or name in provenance.constants:
            return False
        uses = [*self._find_final_uses(name)]
        if any(node.op_type == "BatchNormalization" and index >= STATISTICS_INDEX for node, index in uses):
            return False
        if not (uses := [(node, index) for node, index in uses if self._can_take_parameter(node, index)]):
            return False
        is_scalar = math.prod(weight.shape) == 1
        if name in (provenance.scalars if is_scalar else provenance.parameters):
            return True
        if weight.shape and any(node.op_type in LAYER_OPS for node, _ in uses):
            return True
        if is_scalar and weight.shape and any(self._is_single_output_bias(node) for node, _ in uses):
            return True
        return (not is_scalar or name in self._named_scalars) and not self._is_constant(weight.read(), uses)

    def _find_final_uses(self, name: str) -> Iterator[Use]:
        stack, visited = [name], {name}
        while stack:
            for node, index in self._uses.get(stack.pop(), ()):
                if node.op_type in PASS_THROUGH_OPS and index == 0:
                    stack += (output for output in node.outputs if output not in visited)
                    visited.update(node.outputs)
                else:
                    yield node, index

    def _can_take_parameter(self, node: Node, index: int) -> bool:
        if node.op_type in FORMULA_OPS:
            return not self._differentiable.isdisjoint(node.outputs) and (node.op_type, index) != ("Where", 0)
        return index < FIRST_SETTING_INDEX.get(node.op_type, math.inf)

    def _is_single_output_bias(self, node: Node) -> bool:
        """Whether `node` adds the bias of a linear layer with one output."""
        products = [self._producers[x] for x in node.inputs if node.op_type == "Add" and x in self._producers]
        matrices = [self._model.weights.get(product.inputs[-1]) for product in products if product.op_type == "MatMul"]
        return any(matrix and matrix.shape[-1:] == (1,) for matrix in matrices)

    def _is_constant(self, elements: np.ndarray, uses: list[Use]) -> bool:
        """Whether the tensor is a mask, an epsilon, an integer exponent, or an image's mean or deviation."""
        op_types = {node.op_type for node, _ in uses}
        min_value = float(elements.min())
        max_value = float(elements.max())
        if not -MASK_THRESHOLD < min_value <= max_value < MASK_THRESHOLD:
            return True
        if op_types <= {"Mul", "Sub", "Trilu"} and max_value == 1 and ((elements == 0) | (elements == 1)).all():
            return min_value == 0 or op_types == {"Trilu"}
        if op_types <= {"Add", "Max", "Clip"} and is_uniform(elements):
            return 0 < max_value <= MAX_EPSILON
        if all((node.op_type, index) == ("Pow", 1) for node, index in uses):
            return bool((elements == np.round(elements)).all())
        is_image_operand = all(index == 1 and node.inputs[0] in self._images for node, index in uses)
        return op_types <= {"Sub", "Div"} and elements.size in (1, 3) and is_image_operand


def _flatten_subgraphs(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yield the nodes with those of their subgraphs. An If becomes Identity nodes from its branches' results."""
    for node in nodes:
        for graph in node.subgraphs:
            yield from _flatten_subgraphs(graph.nodes)
            if node.op_type == "If":
                for spec, output in zip(graph.outputs, node.outputs, strict=False):
                    yield Node("Identity", (spec.name,), (output,), {}, node.name)
        if node.op_type != "If":
            yield node


def _find_differentiable_tensors(nodes: list[Node], loss: str) -> set[str]:
    """Return the tensors that the gradient of `loss` reaches."""
    reached = {loss}
    for node in reversed(nodes):
        if node.op_type in NOT_DIFFERENTIABLE or node.domain == "ai.onnx.ml" or reached.isdisjoint(node.outputs):
            continue
        if node.op_type != "Cast" or is_float(to_numpy_dtype(node.attributes.get("to", 1))):
            reached.update(filter(None, node.inputs[: FIRST_SETTING_INDEX.get(node.op_type)]))
    return reached
