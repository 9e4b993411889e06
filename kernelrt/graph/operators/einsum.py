"""Einsum, as matrix products of two operands at a time."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import narrow_result, widen_tensor
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, estimate_size, prod

TERM_PATTERN = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class LabelledTensor(NamedTuple):
    """A tensor with a label for each axis: a letter or, for an axis of an ellipsis, its distance from the last one."""

    value: Value
    labels: list[str]

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def arrange_axes(self, labels: Sequence[str]) -> Value:
        """Return the tensor with its axes ordered as `labels`, and an axis of size 1 for each label that it lacks."""
        ordered = F.transpose(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        return ordered.reshape(*(self.sizes.get(label, 1) for label in labels))

    def sum_except(self, retained_labels: Collection[str]) -> LabelledTensor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in retained_labels]
        return LabelledTensor(self.value.sum(axes), [label for label in self.labels if label in retained_labels])


@onnx_op()
def Einsum(*inputs: Value, equation: str) -> Value:
    terms, result = _parse_equation(equation, [x.ndim for x in inputs])
    operands = [_take_diagonal(widen_tensor(x), labels) for x, labels in zip(inputs, terms, strict=True)]
    sizes = {
        label: F.broadcast_shapes(*([x.sizes[label]] for x in operands if label in x.labels))[0]
        for label in dict.fromkeys(itertools.chain(*terms))
    }
    operands = [_drop_broadcast_axes(x, sizes) for x in operands]

    def get_live_labels(pair: Collection[int]) -> set[str]:
        return set(result).union(*(x.labels for index, x in enumerate(operands) if index not in pair))

    def estimate_result_size(pair: Collection[int]) -> int:
        labels = get_live_labels(pair) & {label for index in pair for label in operands[index].labels}
        return estimate_size(prod(sizes[label] for label in labels))

    while len(operands) > 1:
        first, second = pair = min(itertools.combinations(range(len(operands)), 2), key=estimate_result_size)
        operands[first] = _contract_operands(operands[first], operands[second], get_live_labels(pair))
        del operands[second]
    return narrow_result(operands[0].sum_except(result).arrange_axes(result), inputs[0].dtype)


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return the axis labels of each operand and of the result. `ranks` holds the operands' ranks."""
    text = equation.replace(" ", "")
    left, arrow, right = text.partition("->")
    pattern = f"{TERM_PATTERN}(,{TERM_PATTERN})*(->{TERM_PATTERN})?"
    if not re.fullmatch(pattern, text) or left.count(",") + 1 != len(ranks):
        raise ShapeError(f"cannot parse {equation!r} as an equation of {len(ranks)} operands")

    def expand_labels(term: str, ellipsis_rank: int) -> list[str]:
        head, dots, tail = term.partition("...")
        return [*head, *map(str, range(ellipsis_rank if dots else 0, 0, -1)), *tail]

    terms = [expand_labels(term, rank - len(term) + 3) for term, rank in zip(left.split(","), ranks, strict=True)]
    if [*map(len, terms)] != list(ranks):
        raise ShapeError(
            f"requires a label for each axis of operands of ranks {list(ranks)}, got equation={equation!r}"
        )
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    input_labels = set(itertools.chain(*terms))
    result = expand_labels(right, sum(map(str.isdigit, input_labels)))
    if len(input_labels.intersection(result)) != len(result):
        raise ShapeError(f"requires distinct output labels that each occur in an operand, got equation={equation!r}")
    return terms, result


def _take_diagonal(x: Value, labels: list[str]) -> LabelledTensor:
    """Return the diagonal of `x` over each set of axes that have the same label in `labels`."""
    first_axes = [labels.index(label) for label in labels]
    x = F.require_shape(x, [x.shape[first] for first in first_axes])
    repeats = {axis: F.align_to_axis(F.arange(x.shape[i]), i, x.ndim) for axis, i in enumerate(first_axes) if axis != i}
    if repeats:
        x = F.gather(x, repeats).reshape(*(x.shape[first] for first in dict.fromkeys(first_axes)))
    return LabelledTensor(x, list(dict.fromkeys(labels)))


def _drop_broadcast_axes(x: LabelledTensor, sizes: dict[str, Size]) -> LabelledTensor:
    broadcast = F.broadcast_to(
        x.value, [1 if operand_size == 1 else sizes[label] for label, operand_size in x.sizes.items()]
    )
    retained = {label: size for label, size in zip(x.labels, broadcast.shape, strict=True) if size != 1}
    return LabelledTensor(broadcast.reshape(*retained.values()), list(retained))


def _contract_operands(a: LabelledTensor, b: LabelledTensor, live_labels: set[str]) -> LabelledTensor:
    a, b = a.sum_except({*live_labels, *b.labels}), b.sum_except({*live_labels, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in live_labels]
    reduced = [label for label in a.labels if label not in live_labels]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels, sizes = batch + rows + columns, a.sizes | b.sizes
    if not reduced or not (rows or columns):
        all_labels = labels + reduced
        return LabelledTensor(a.arrange_axes(all_labels) * b.arrange_axes(all_labels), all_labels).sum_except(labels)
    if a.value.is_constant and not b.value.is_constant:
        # The right operand is packed, which for a constant happens only once.
        return _contract_operands(b, a, live_labels)

    def to_matrices(x: LabelledTensor, *groups: list[str]) -> Value:
        shape = [*(sizes[label] for label in batch), *(prod(sizes[label] for label in group) for group in groups)]
        return x.arrange_axes([*batch, *itertools.chain(*groups)]).reshape(*shape)

    result = to_matrices(a, rows, reduced) @ to_matrices(b, reduced, columns)
    return LabelledTensor(result.reshape(*(sizes[label] for label in labels)), labels)
