"""Layout rules, by which each kernel requests a memory layout for its operands.

They run last, so that no later rewrite can undo them.
"""

import functools
from collections.abc import Callable

from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Primitive, Value
from kernelrt.graph.passes import Pass, Rule
from kernelrt.kernel.target import Target

type LayoutRule = Callable[[Value, Target], Value | None]

_RULES: list[tuple[tuple[type[Primitive], ...], LayoutRule]] = []


def register_layout_rule(*roots: type[Primitive]) -> Callable[[LayoutRule], LayoutRule]:
    """Register a rule for the primitives `roots`, to be called with the value and the target.

    The rule must return None for a value that it has already laid out.
    """

    def register(function: LayoutRule) -> LayoutRule:
        _RULES.append((roots, function))
        return function

    return register


def create_layout_pass(target: Target) -> Pass:
    def bind_target(function: LayoutRule) -> Callable[[Value], Value | None]:
        return functools.wraps(function)(lambda value: function(value, target))

    return Pass(
        "laying out operands", [Rule(roots, bind_target(function), may_repeat_work=True) for roots, function in _RULES]
    )


def is_dense(value: Value) -> bool:
    """Return whether the last axis of `value` has stride 1 in memory."""
    view = P.get_view(value)
    return view is not None and (view.get_stride(-1) == 1 or value.shape[-1] == 1)


def ensure_dense(value: Value) -> Value:
    """Return `value` if its last axis has stride 1, and otherwise a copy."""
    return value if is_dense(value) else P.COPY(value)


def ensure_contiguous(value: Value) -> Value:
    """Return `value` if it is contiguous in row-major order, and otherwise a copy."""
    view = P.get_view(value)
    return value if view is not None and view.modes in ((), ((value.size, 1),)) else P.COPY(value)
