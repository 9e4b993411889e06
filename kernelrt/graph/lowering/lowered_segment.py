"""The output of lowering, which the runtime receives one segment at a time."""

from typing import TYPE_CHECKING

import attrs

from kernelrt.graph.core.scope import Scope
from kernelrt.graph.core.value import Primitive, Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.operators import HostCall
from kernelrt.graph.shape_constraints import Guard
from kernelrt.plan.segments import ValueQuery

if TYPE_CHECKING:
    from kernelrt.graph.lowering.driver import Lowering


@attrs.frozen(eq=False)
class HostInvocation:
    """A call of Python code on the host, which runs after the segment's tasks."""

    node: Node
    host: HostCall
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]

    @property
    def is_loop(self) -> bool:
        """Whether Python only drives the iterations of a loop, whose body runs as kernels."""
        return bool(self.host.bodies)


@attrs.define(eq=False)
class LoweredSegment:
    """One lowered segment, with either the host calls and queries that follow it or the graph's results."""

    scope: Scope
    outputs: dict[int, Value]
    """The values that the segment computes, by slot."""
    literals: dict[int, Value]
    """Constant string tensors by slot, which kernels cannot process."""
    containers: dict[int, tuple[Primitive, tuple[int, ...]]]
    """For each slot of a sequence or an optional to assemble, its primitive and the slots of its parts."""
    calls: list[HostInvocation]
    queries: list[ValueQuery]
    live_slots: set[int]
    """The slots that later segments may read."""
    results: dict[str, int]
    borrowed_results: list[str]
    """The names of the results that this segment does not compute, and that may therefore alias a feed."""
    replaced_slots: dict[int, int]
    """For each output slot that may overwrite an input, the slot of that input."""
    inherited_guard_count: int
    is_first: bool
    continuation: Lowering | None

    @property
    def guards(self) -> list[Guard]:
        """The guards that this segment added, including those of its passes."""
        return list(self.scope.assumptions.guards)[self.inherited_guard_count :]
