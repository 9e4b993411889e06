"""Determines how the gradients of several batches combine into the gradient of one batch of all their rows.

An update is the weighted mean of its batches' gradients. If the loss is a mean, a batch's weight is its number of
terms. If the loss is a sum, the weights are equal, and the sum is multiplied by the number of batches.
"""

import math
from collections.abc import Collection, Iterable
from enum import Enum, auto

import attrs

from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.lowering.shape_analysis import ShapeAnalysis
from kernelrt.graph.model.kernel_graph import TRAINING_DOMAIN
from kernelrt.graph.sizes import Size, get_symbols
from kernelrt.training.step_builder import make_key

LINEAR_UNARY_OPS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Neg"}
"""Operators that are linear in their first input, and whose other inputs are settings."""

ADDITIVE_OPS = {"Add", "Sub", "Sum"}
SUM_OPS = {"ReduceSum", "ReduceSumSquare", "ReduceL1"}
LABEL_LOSS_OPS = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"}


@attrs.frozen
class Objective:
    graph: KernelGraph
    name: str
    """The tensor to differentiate. It differs from the loss by the factor on summed terms."""
    term_count: str = ""
    """The float32 scalar that is a batch's weight, or "" if all batches have the same weight."""


def build_objective(
    graph: KernelGraph, loss: str, batch_count: int, trainable: Collection[str], unweighted: str = ""
) -> Objective:
    """Return the objective for `loss` when `batch_count` batches make one update of the weights `trainable`.

    While the input that `unweighted` names is nonzero, summed losses are not multiplied by `batch_count`.
    """
    if batch_count == 1:
        return Objective(graph, loss)
    term_count = make_key("term count", loss)
    if graph.nodes[-1].domain == TRAINING_DOMAIN:
        nodes = [*graph.nodes[:-1], attrs.evolve(graph.nodes[-1], outputs=(loss, term_count))]
        return Objective(attrs.evolve(graph, nodes=nodes), loss, term_count)
    analysis = _LossAnalysis(graph, loss, trainable)
    terms = analysis.get_terms(loss)
    if any(term.kind == _Kind.SUM for term in terms):
        return _scale_sums(graph, loss, analysis, batch_count, unweighted)
    # The element counts of tensors with a batch axis are proportional to each other.
    counters = {term.counter and term.counter.signature for term in terms}
    if len(counters) != 1 or None in counters:
        return Objective(graph, loss)
    term = min(terms, key=lambda term: term.tensor)
    assert term.counter is not None
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if term.tensor in node.outputs:
            nodes.append(term.counter.to_node(term_count, node.name))
    return Objective(attrs.evolve(graph, nodes=nodes), loss, term_count)


def _scale_sums(graph: KernelGraph, loss: str, analysis: _LossAnalysis, batch_count: int, unweighted: str) -> Objective:
    """Repeat the nodes between the sums and the loss. A mean or a regulariser that is added is not scaled."""
    sums = {term.tensor for term in analysis.get_terms(loss) if term.kind == _Kind.SUM}
    scaled: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        name = next(iter(node.outputs), "")
        if any(term.tensor in sums for term in analysis.get_terms(name)):
            scaled[name] = make_key("objective", name)
            if name in sums:
                attributes = {"batch_count": batch_count}
                nodes.append(
                    Node("ScaleSum", (name, unweighted), (scaled[name],), attributes, node.name, TRAINING_DOMAIN, 1)
                )
            else:
                inputs = tuple(scaled.get(operand, operand) for operand in node.inputs)
                nodes.append(attrs.evolve(node, inputs=inputs, outputs=(scaled[name],)))
    return Objective(attrs.evolve(graph, nodes=nodes), scaled[loss])


class _Kind(Enum):
    SUM = auto()
    MEAN = auto()
    OTHER = auto()


@attrs.frozen
class _Counter:
    """The operator that computes the divisor of a mean."""

    op_type: str
    inputs: tuple[str, ...]
    ignore_index: int | None = None

    @property
    def signature(self) -> _Counter:
        return attrs.evolve(self, inputs=()) if self.op_type == "ElementCount" else self

    def to_node(self, output: str, name: str) -> Node:
        attributes = {} if self.ignore_index is None else {"ignore_index": self.ignore_index}
        return Node(self.op_type, self.inputs, (output,), attributes, name, TRAINING_DOMAIN, 1)


@attrs.frozen
class _Term:
    """A tensor that aggregates the rows of a batch."""

    tensor: str
    kind: _Kind
    counter: _Counter | None = None


class _LossAnalysis:
    """Classifies each tensor as independent of the batch, as having rows, or as a linear combination of terms."""

    def __init__(self, graph: KernelGraph, loss: str, trainable: Collection[str]) -> None:
        nodes = find_needed_nodes(graph.nodes, [loss], graph.functions)
        self._values = ShapeAnalysis.from_graph(attrs.evolve(graph, nodes=nodes)).values
        batched = [spec for spec in graph.inputs if spec.shape != () and spec.name not in graph.weights]
        row_counts = [self._values[spec.name].shape[0] for spec in batched if spec.name in self._values]
        self._batch_symbols = {symbol for size in row_counts for symbol in get_symbols(size)}
        self._fixed_row_count = row_counts[0] if row_counts and isinstance(row_counts[0], int) else None
        self._rows = {spec.name for spec in batched}
        self._normalised: set[str] = set()
        """Tensors with rows that were already divided by a count, so that their sum is a mean."""
        self._terms: dict[str, frozenset[_Term]] = {}
        self._trained = set(trainable)
        for node in nodes:
            if node.op_type not in ("Shape", "Size") and not self._trained.isdisjoint(node.reads):
                self._trained.update(node.outputs)
            if node.outputs and any(map(self._is_batch_dependent, node.reads)):
                self._classify_node(node)

    def get_terms(self, name: str) -> frozenset[_Term]:
        return self._terms.get(name, frozenset())

    def _is_batch_dependent(self, name: str) -> bool:
        return name in self._rows or name in self._terms

    def _define_term(self, node: Node, kind: _Kind, counter: _Counter | None = None) -> None:
        self._terms[node.outputs[0]] = frozenset([_Term(node.outputs[0], kind, counter)])

    def _classify_node(self, node: Node) -> None:
        result = self._values.get(node.outputs[0])
        if result is not None and result.is_constant and self._fixed_row_count is None and len(node.outputs) == 1:
            return
        if node.op_type in ("Shape", "Size"):
            self._define_term(node, _Kind.OTHER)
        elif self._rows.isdisjoint(node.reads):
            self._combine_terms(node)
        elif node.op_type in LABEL_LOSS_OPS and (reduction := node.attributes.get("reduction", "mean")) != "none":
            self._rows.update(filter(None, node.outputs[1:]))
            counter = _Counter("LabelCount", node.inputs[1:], node.attributes.get("ignore_index"))
            self._define_term(node, *([_Kind.MEAN, counter] if reduction == "mean" else [_Kind.SUM]))
        elif node.op_type.startswith("Reduce") and self._is_row_reduction(node):
            if node.op_type == "ReduceMean":
                self._define_term(node, _Kind.MEAN, _Counter("ElementCount", node.inputs[:1]))
            else:
                is_sum = node.op_type in SUM_OPS and node.inputs[0] not in self._normalised
                self._define_term(node, _Kind.SUM if is_sum else _Kind.OTHER)
        else:
            self._rows.update(filter(None, node.outputs))
            is_linear = node.op_type in {
                *LINEAR_UNARY_OPS,
                *ADDITIVE_OPS,
                "Mul",
                "Div",
                "Where",
                "ReduceSum",
                "ReduceMean",
            }
            if self._is_division_by_count(node) or (is_linear and not self._normalised.isdisjoint(node.inputs)):
                self._normalised.update(node.outputs)

    def _is_row_reduction(self, node: Node) -> bool:
        operand, result = self._values.get(node.inputs[0]), self._values.get(node.outputs[0])
        if operand is not None and result is not None and self._has_batch_symbol(operand.shape):
            return not self._has_batch_symbol(result.shape)
        axes = node.attributes.get("axes", ())
        if any(node.inputs[1:]):
            if (value := self._values.get(node.inputs[1])) is None or not value.is_constant:
                return False
            axes = value.numpy().ravel().tolist()
        if not axes:
            return not node.attributes.get("noop_with_empty_axes")
        return 0 in axes or (operand is not None and -operand.ndim in axes)

    def _has_batch_symbol(self, shape: Iterable[Size]) -> bool:
        return any(not self._batch_symbols.isdisjoint(get_symbols(size)) for size in shape)

    def _is_division_by_count(self, node: Node) -> bool:
        """Whether a Mul or Div scales by an aggregate, or by a literal that an exporter folded from the batch size."""
        factors = {"Mul": node.inputs, "Div": node.inputs[1:]}.get(node.op_type, ())
        if not self._rows.isdisjoint(node.inputs) and any(name in self._terms for name in factors):
            return True
        for name in factors if (self._fixed_row_count or 0) > 1 else ():
            value = self._values.get(name)
            if value is not None and value.is_constant and value.size == 1 and (factor := float(value.numpy().item())):
                ratio = abs(factor if node.op_type == "Div" else 1 / factor) / (self._fixed_row_count or 1)
                if 0.5 < ratio < math.inf and math.isclose(ratio, round(ratio), rel_tol=1e-6):
                    return True
        return False

    def _combine_terms(self, node: Node) -> None:
        """Classify a node that reads aggregates, and no rows."""
        operands = [self.get_terms(name) for name in node.inputs]
        terms = frozenset[_Term]().union(*operands)
        first, *others = operands or [terms]
        is_sum = bool(first) and all(term.kind == _Kind.SUM for term in first)
        is_scaling = (node.op_type == "Mul" and not all(operands)) or (node.op_type == "Div" and not any(others))
        if is_scaling and any(term.kind == _Kind.SUM for term in terms) and self._is_division_by_count(node):
            self._define_term(node, _Kind.OTHER)
        elif is_scaling or node.op_type in ADDITIVE_OPS:
            self._terms[node.outputs[0]] = terms
        elif node.op_type in {*LINEAR_UNARY_OPS, "ReduceSum", "ReduceMean"} and first:
            self._terms[node.outputs[0]] = first
        elif node.op_type == "Div" and is_sum and node.inputs[1] not in self._trained:
            self._define_term(node, _Kind.MEAN, _Counter("DivisorCount", node.inputs[1:]))
        else:
            self._terms |= {name: frozenset([_Term(name, _Kind.OTHER)]) for name in node.outputs if name}
