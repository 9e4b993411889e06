"""Widens arithmetic on low-precision types, which kernels only move and convert.

A float result that only such arithmetic reads is not rounded, so a float16 model fuses as a float32 one does. If
anything else reads it, every reader gets the rounded value, so that a tensor never has two values.
"""

from collections.abc import Sequence

from kernelrt.dtypes import get_compute_dtype, is_low_precision
from kernelrt.graph import primitives as P
from kernelrt.graph.core.casts import narrow_result
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.passes.engine import Pass, rule

STEP_FUNCTIONS = {"eq", "ne", "lt", "le", "floor", "ceil", "round", "rem"}
"""Discontinuous operations. One rounding can change their results completely, so they read rounded operands."""

SELECTIONS = {"max", "min", "where", "neg", "abs"}
"""Operations that return an operand or its negation, which holds after rounding only if the operand is rounded too."""


def _is_provisional_narrowing(x: Value) -> bool:
    return isinstance(x.op, P.Cast) and x.op.provisional and is_low_precision(x.dtype)


def _is_provisional_widening(x: Value) -> bool:
    return isinstance(x.op, P.Cast) and x.op.provisional and is_low_precision(x.inputs[0].dtype)


def _split_remaps(x: Value) -> tuple[Value, list[P.Remap]]:
    """Return the base of `x`, and the remaps that lead from it to `x`."""
    remaps = []
    while isinstance(x.op, P.Remap):
        remaps.append(x.op)
        x = x.inputs[0]
    return x, remaps[::-1]


def _widen(x: Value, provisional: bool = True) -> Value:
    """Return `x` in its compute dtype, converted before any remap repeats its elements."""
    if not is_low_precision(x.dtype):
        return x
    cast = P.Cast(get_compute_dtype(x.dtype), provisional=provisional)
    x, remaps = _split_remaps(x)
    position = next((index for index, remap in enumerate(remaps) if remap.repeats), len(remaps))
    for op in (*remaps[:position], cast, *remaps[position:]):
        x = op(x)
    return x


@rule(P.Elementwise, P.Reduce, P.MatMul, P.Conv, P.Softmax)
def compute_in_wide_type(value: Value) -> Value | None:
    if not is_low_precision(value.inputs[-1].dtype) or value.op == P.COPY:
        return None
    name = value.op.name if isinstance(value.op, P.Elementwise) else None
    if name == "where" and not any(_is_provisional_narrowing(P.get_base(x)) for x in value.inputs):
        return None
    tests_for_nan = name in ("eq", "ne") and value.inputs[0] is value.inputs[1]
    provisional = name not in STEP_FUNCTIONS or tests_for_nan
    return narrow_result(value.op(*(_widen(x, provisional) for x in value.inputs)), value.dtype)


@rule(P.Cast)
def widen_before_repeating(value: Value) -> Value | None:
    return _widen(value.inputs[0]) if _is_provisional_widening(value) else None


@rule(P.Cast, may_repeat_work=True)
def skip_rounding(value: Value) -> Value | None:
    base, remaps = _split_remaps(value.inputs[0])
    if not (_is_provisional_widening(value) and _is_provisional_narrowing(base)):
        return None
    result = base.inputs[0]
    for remap in remaps:
        result = remap(result)
    return result


def find_rounded_reads(roots: Sequence[Value]) -> set[Value]:
    """Return the widening casts of the tensors whose rounded value some reader or output exposes."""
    order = sort_topologically(roots, lambda value: value.is_constant)
    exposed = {*map(P.get_base, roots)}
    for value in (value for value in reversed(order) if not (isinstance(value.op, P.Remap) or value.is_constant)):
        is_cast = _is_provisional_narrowing(value) or _is_provisional_widening(value)
        is_selection = isinstance(value.op, P.Elementwise | P.Reduce) and value.op.name in SELECTIONS
        if (is_cast or is_selection) and value in exposed:
            exposed.update(map(P.get_base, value.inputs))
        elif not is_cast:
            exposed.update(P.get_base(operand) for operand in value.inputs if is_low_precision(operand.dtype))
    return {value for value in order if _is_provisional_widening(value) and P.get_base(value.inputs[0]) in exposed}


WIDEN = Pass("widening narrow arithmetic", [compute_in_wide_type, widen_before_repeating])
SKIP_ROUNDING = Pass("skipping rounding", [skip_rounding], find_rounded_reads)
