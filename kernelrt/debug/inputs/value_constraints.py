"""Infers constraints on the elements of a graph's inputs by propagating them backwards from the primitives.

The analysis runs on the lowered graph, so it covers every operator, including those of plug-ins.
"""

import collections
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from kernelrt.dtypes import BOOL, is_float, is_integer
from kernelrt.graph import primitives as P
from kernelrt.graph.core.basic.scatter import Scatter
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.primitives.recurrence import Recurrence
from kernelrt.graph.sizes import Interpreter, Size

MIN_MASK_MAGNITUDE = 1e4
"""A negative constant of at least this magnitude is assumed to mask out a score."""


class Role(enum.Flag):
    NONE = 0
    POSITIVE = enum.auto()
    """The value feeds a root, a logarithm, a divisor, or a function whose domain ends at one."""
    ABOVE_ONE = enum.auto()
    MASK = enum.auto()
    """The value may be a mask in which ones select elements."""
    INVERTED_MASK = enum.auto()
    """The value is a mask in which ones exclude elements, so zeros select everything."""
    UNTRACED = enum.auto()
    """The value becomes an index or a size through operations that are not analysed, so only small values are safe."""


@attrs.frozen
class ValueConstraint:
    role: Role = Role.NONE
    max_index: int | None = None
    """If the value is an index, its inclusive upper bound."""
    length: int | None = None
    """If the value is a sequence length, the length that covers the entire axis."""

    def __or__(self, other: ValueConstraint) -> ValueConstraint:
        def get_min_bound(*bounds: int | None) -> int | None:
            return min((bound for bound in bounds if bound is not None), default=None)

        return ValueConstraint(
            self.role | other.role,
            get_min_bound(self.max_index, other.max_index),
            get_min_bound(self.length, other.length),
        )

    def filter_roles(self, roles: Role) -> ValueConstraint:
        return ValueConstraint(self.role & roles)

    def subtract_offset(self, offset: int) -> ValueConstraint:
        return ValueConstraint(
            self.role, *(None if bound is None else bound - offset for bound in (self.max_index, self.length))
        )

    @property
    def untraced(self) -> ValueConstraint:
        return ValueConstraint(Role.UNTRACED if self.max_index is not None or Role.UNTRACED in self.role else Role.NONE)


def list_lowered_values(segment: LoweredSegment) -> list[Value]:
    """Return the values of `segment` in topological order, including those already lowered for later segments."""
    return sort_topologically(
        segment.outputs.values() if segment.continuation is None else segment.continuation.scope.values.values()
    )


def get_index_extents(value: Value) -> list[tuple[Value, Size]]:
    """Return each index operand of `value`, paired with the size of the axis that it indexes."""
    if isinstance(value.op, P.Gather):
        table, *indices = value.inputs
        return [(index, table.shape[axis]) for index, axis in zip(indices, value.op.axes, strict=True)]
    return list(zip(value.inputs[2:], value.op.extents, strict=True)) if isinstance(value.op, Scatter) else []


def infer_max_elements(values: Sequence[Value]) -> dict[Value, Size]:
    """Return the maximum element of each of `values` that is computed only from positions, sizes and literals."""
    max_elements: dict[Value, Size] = {}
    for value in values:
        op, known = value.op, [max_elements[operand] for operand in value.inputs if operand in max_elements]
        if isinstance(op, P.Iota):
            max_elements[value] = op.count - 1
        elif isinstance(op, P.Sizes) and len(op.elements) == 1:
            max_elements[value] = op.elements[0]
        elif isinstance(op, P.Literal) and op.data and is_integer(op.dtype):
            max_elements[value] = int(op.evaluate().max())
        elif known and len(known) == len(value.inputs):
            if isinstance(op, P.Remap | P.Cast) and not isinstance(op, P.Slice):
                max_elements[value] = known[0]
            elif op == P.Elementwise("add"):
                max_elements[value] = known[0] + known[1]
            elif op == P.Elementwise("mul") and any(map(_is_stride, value.inputs)):
                max_elements[value] = known[0] * known[1]
    return max_elements


def _is_stride(value: Value) -> bool:
    return _get_scalar(value, 0) > 0 or isinstance(P.get_base(value).op, P.Sizes)


def infer_input_constraints(segment: LoweredSegment) -> dict[int, ValueConstraint]:
    """Return the constraint on each input, by slot. `segment` is a first segment lowered at concrete sizes."""
    values, hints = list_lowered_values(segment), segment.scope.assumptions.hints
    evaluate_size = Interpreter(lambda symbol: hints[symbol.index])
    max_elements = {value: evaluate_size(size) for value, size in infer_max_elements(values).items()}
    constraints: dict[Value, ValueConstraint] = collections.defaultdict(ValueConstraint)
    if segment.continuation is not None:
        queried = [subject for subject, _ in segment.continuation.query_subjects if isinstance(subject, Value)]
        untraced = (value for value in (*queried, *segment.continuation.values.values()) if is_integer(value.dtype))
        constraints |= dict.fromkeys(untraced, ValueConstraint(Role.UNTRACED))
    by_slot: dict[int, ValueConstraint] = collections.defaultdict(ValueConstraint)
    for value in reversed(values):
        if isinstance(value.op, P.Input):
            by_slot[value.op.slot] |= constraints[value]
        elif value.inputs and not value.is_constant:
            for operand, constraint in _infer_operand_constraints(
                value, constraints[value], max_elements, evaluate_size
            ):
                constraints[operand] |= constraint
    return by_slot


def _get_scalar(value: Value, default: float) -> float:
    scalar = P.get_uniform_scalar(value) if is_float(value.dtype) or is_integer(value.dtype) else None
    return default if scalar is None else float(scalar)


def _infer_operand_constraints(
    value: Value, constraint: ValueConstraint, max_elements: Mapping[Value, int], evaluate_size: Callable[[Size], Any]
) -> Iterator[tuple[Value, ValueConstraint]]:
    op, first = value.op, value.inputs[0]
    for index, extent in get_index_extents(value):
        yield index, ValueConstraint(max_index=evaluate_size(extent) - 1)
    if isinstance(op, P.Remap | P.Concat):
        yield from ((operand, constraint) for operand in value.inputs)
    elif isinstance(op, P.Gather):
        yield first, constraint
    elif isinstance(op, P.Cast):
        is_mask = value.dtype == BOOL or (is_integer(first.dtype) and is_float(value.dtype))
        yield (
            first,
            (ValueConstraint() if value.dtype == BOOL else constraint)
            | ValueConstraint(Role.MASK if is_mask else Role.NONE),
        )
    elif isinstance(op, P.Elementwise):
        yield from _infer_elementwise_constraints(op.name, value.inputs, constraint, max_elements)
    elif isinstance(op, Recurrence):
        yield from (
            (lengths, ValueConstraint(length=evaluate_size(first.shape[0])))
            for lengths in op.split_operands(value.inputs).lengths
        )
    else:
        yield from ((operand, constraint.untraced) for operand in value.inputs if not is_float(operand.dtype))


def _infer_elementwise_constraints(
    name: str, operands: Sequence[Value], constraint: ValueConstraint, max_elements: Mapping[Value, int]
) -> Iterator[tuple[Value, ValueConstraint]]:
    first, last = operands[0], operands[-1]
    operand_pairs = (first, last), (last, first)
    if name in ("copy", "store", "require", "floor", "ceil", "round", "abs"):
        yield last, constraint
    elif name == "where":
        yield (
            first,
            ValueConstraint(Role.INVERTED_MASK if _get_scalar(operands[1], 0) <= -MIN_MASK_MAGNITUDE else Role.NONE),
        )
        yield from ((branch, constraint) for branch in operands[1:])
    elif name in ("min", "max", "or"):
        yield from ((operand, constraint) for operand in operands)
    elif name in ("lt", "le"):
        # `position < length` and `length <= position` both take a count; the other two forms take the last index.
        for operand, other in operand_pairs:
            if max_elements.get(other, 0) > 0 and P.get_uniform_scalar(other) is None:
                yield operand, ValueConstraint(length=max_elements[other] + ((name == "lt") == (operand is last)))
            elif is_integer(operand.dtype) and _get_scalar(other, -1) == 0:
                yield operand, ValueConstraint(Role.MASK)
    elif name in ("eq", "ne"):
        yield from (
            (operand, ValueConstraint(Role.MASK))
            for operand, other in operand_pairs
            if _get_scalar(other, -1) in (0, 1)
        )
    elif name in ("log", "log1p", "sqrt", "asin", "acos", "atanh", "acosh"):
        yield first, ValueConstraint(Role.ABOVE_ONE if name == "acosh" else Role.POSITIVE)
    elif name == "add":
        for operand, other in operand_pairs:
            yield (
                operand,
                constraint.subtract_offset(max_elements[other])
                if other in max_elements
                else constraint.untraced | constraint.filter_roles(_SIGN_ROLES),
            )
    elif name == "sub":
        subtracted = int(_get_scalar(last, 0)) if is_integer(last.dtype) else 0
        yield first, constraint.subtract_offset(-subtracted) if subtracted > 0 else constraint.untraced
        yield (
            last,
            constraint.untraced
            | ValueConstraint(
                Role.MASK if Role.INVERTED_MASK in constraint.role and _get_scalar(first, 0) == 1 else Role.NONE
            ),
        )
    elif name == "mul":
        for operand, other in operand_pairs:
            factor = _get_scalar(other, 0)
            sign = ValueConstraint() if first is last else constraint.filter_roles(_SIGN_ROLES)
            yield (
                operand,
                constraint
                if factor == 1
                else ValueConstraint(Role.INVERTED_MASK)
                if factor <= -MIN_MASK_MAGNITUDE
                else constraint.untraced | sign,
            )
    elif name in ("div", "rem"):
        yield first, constraint.untraced | constraint.filter_roles(_SIGN_ROLES)
        yield last, ValueConstraint(Role.POSITIVE)
    elif name == "pow":
        yield first, constraint.untraced | ValueConstraint(Role.POSITIVE if _get_scalar(last, 0.5) % 1 else Role.NONE)
    else:
        yield from ((operand, constraint.untraced) for operand in operands if is_integer(operand.dtype))


_SIGN_ROLES = Role.POSITIVE | Role.ABOVE_ONE
"""The roles that a sum, a product or a quotient propagates to its operands."""
