"""Tracks the user's tensors through lowering and the passes, for dumps and comparisons. Normal runs skip this."""

import enum
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import attrs

from kernelrt.dtypes import is_float
from kernelrt.graph.core import basic as P
from kernelrt.graph.core.value import Value


class Tracing(enum.Enum):
    FUSED = enum.auto()
    """The run has the same tasks as a normal run."""
    UNFUSED = enum.auto()
    """Every node's results are stored, so no rule and no step spans two nodes."""


TRACING: ContextVar[Tracing | None] = ContextVar("tracing", default=None)
"""The tracing mode of this thread's runs. A program has separate variants for each mode, over the same weights."""


class NodeOutput(NamedTuple):
    """Identifies a node's output. The tensor name is not enough, since two subgraphs may use the same name."""

    node: str
    tensor: str


@attrs.frozen(eq=False)
class Rewrite:
    """One application of a rule, which replaced the value `old` with `new`."""

    pass_name: str
    rule: str
    old: Value
    new: Value
    origins: tuple[str, ...]


@attrs.define(eq=False)
class RewriteLog:
    """The rewrites applied to one segment, and the current value of each node output in it."""

    tensors: dict[NodeOutput, Value] = attrs.Factory(dict)
    rewrites: list[Rewrite] = attrs.Factory(list)

    def update_tensors(self, rebuilt: Mapping[Value, Value]) -> None:
        """Update `tensors` after a pass. `rebuilt` maps each value before the pass to its replacement."""
        for output, value in self.tensors.items():
            if (new := find_through_remaps(rebuilt.get, value)) is not None:
                self.tensors[output] = new

    def claim_tensors(self, pending: dict[NodeOutput, Value | None], extracted: Mapping[Value, Value]) -> None:
        """Move from `pending` to `tensors` the outputs that this segment computes or that need no computation.

        `extracted` maps each lowered value to its copy in this segment.
        """
        for output, value in list(pending.items()):
            if value is None:
                continue
            is_known = (base := P.get_base(value)).is_constant or isinstance(base.op, P.Sizes | P.Iota | P.Input)
            if (
                new := value if is_known else find_through_remaps(extracted.get, value, through_casts=False)
            ) is not None:
                self.tensors[output] = new
                del pending[output]


def is_float_cast(value: Value) -> bool:
    """Return whether `value` is a cast between float types, which preserves the elements up to rounding."""
    is_cast = isinstance(value.op, P.Cast) and not value.op.bitwise
    return is_cast and is_float(value.dtype) and is_float(value.inputs[0].dtype)


def find_through_remaps(
    find: Callable[[Value], Value | None], value: Value, through_casts: bool = True
) -> Value | None:
    """Return `find(value)`, looking through remaps, and through float casts if `through_casts`, until it is not None.

    The skipped operations are reapplied to the result. For example, a transpose that cancelled against another is no
    longer in any graph, but its source tensor still is.
    """
    skipped = []
    while (found := find(value)) is None:
        if not isinstance(value.op, P.Remap) and not (through_casts and is_float_cast(value)):
            return None
        skipped.append(value)
        value = value.inputs[0]
    for wrapper in reversed(skipped):
        found = Value(wrapper.op, (found,), wrapper.dtype, wrapper.shape)
    return found
