"""The compiled variants of a program's segments, and the compilation of new ones."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.compiler.constant_packing import ConstantStore
from kernelrt.compiler.task_list import DeviceContext, TaskList, compile_steps
from kernelrt.diagnostics import is_guard_mode_enabled
from kernelrt.errors import DeviceError, InputError, OutOfMemoryError
from kernelrt.graph import KernelGraph
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.rewrite_log import TRACING
from kernelrt.graph.fusion.in_place import fuse_in_place
from kernelrt.graph.lowering.driver import Lowering
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.operators.registry import reject_host_nodes
from kernelrt.graph.passes import Pass, run_passes
from kernelrt.limits import MAX_VARIANTS
from kernelrt.locks import compile_lock
from kernelrt.plan.segments import BranchPlan, HostTask, RootKey, SegmentPlan
from kernelrt.plan.task_table import RNG_STATE_SLOT
from kernelrt.runtime.bounded_cache import copy_with_entry
from kernelrt.runtime.compilation.guard_pages import GuardedLaunch
from kernelrt.runtime.execution.context import RunContext
from kernelrt.runtime.execution.launch import Launch
from kernelrt.runtime.feed_validation import format_names


@attrs.define(eq=False, kw_only=True)
class Variant(SegmentPlan):
    """A segment's plan, with the lowered segment that it was compiled from."""

    tasks: TaskList
    next_branch: Branch | None
    segment: LoweredSegment
    bodies: list[Branch]
    """The first branch of each subgraph that the segment's host tasks run."""


@attrs.define(eq=False, kw_only=True)
class Branch(BranchPlan):
    """A point between segments, with the state from which lowering continues."""

    lowering: Lowering
    variants: Sequence[Variant] = ()

    @staticmethod
    def from_lowering(lowering: Lowering) -> Branch:
        graph = lowering.graph
        return Branch(inputs=graph.inputs, outputs=graph.outputs, queries=lowering.queries, lowering=lowering)

    def walk(self) -> Iterator[Variant]:
        """Yield every variant reachable from this branch, each followed by the variants of its loop bodies."""
        branches = [self]
        while branches:
            for variant in branches.pop(0).variants:
                yield variant
                for body in variant.bodies:
                    yield from body.walk()
                branches += [variant.next_branch] if variant.next_branch else []


@attrs.define(eq=False, kw_only=True)
class ProgramContext(RunContext):
    """A program's run context, which compiles each variant when a run first needs it."""

    roots: dict[RootKey, Branch] = attrs.Factory(dict)
    graph: KernelGraph
    device_context: DeviceContext
    passes: Sequence[Pass]
    host_fallback: bool
    store: ConstantStore | None = None

    def select_root_branch(
        self, feeds: Mapping[str, Any], fetch: tuple[str, ...], out: Mapping[str, np.ndarray]
    ) -> BranchPlan:
        if self.store is None:
            raise DeviceError("the program is not loaded; call load_task first")
        return super().select_root_branch(feeds, fetch, out)

    def get_root_branch(
        self, feed_names: tuple[str, ...], fetch: tuple[str, ...], updates: tuple[tuple[str, str], ...] = ()
    ) -> Branch:
        if (branch := self.roots.get(key := (feed_names, fetch, updates, TRACING.get()))) is None:
            specs = {spec.name: spec for spec in self.graph.inputs}
            graph = attrs.evolve(self.graph, updates=self.graph.updates | dict(updates))
            feed_specs = [specs[name] for name in feed_names]
            branch = Branch.from_lowering(Lowering.from_graph(graph, feed_specs, validate_fetch(self.graph, fetch)))
            with compile_lock:
                self.roots = copy_with_entry(self.roots, key, branch)
        return branch

    def get_launch_type(self) -> type[Launch]:
        return GuardedLaunch if is_guard_mode_enabled() else Launch

    def compile_variant(self, branch: Branch, key: list[Any], slots: Mapping[int, Any], symbols: Sequence[int]) -> None:
        self.add_variant(branch, key, branch.lowering.lower_next_segment(slots, symbols))

    def add_variant(self, branch: Branch, key: list[Any], segment: LoweredSegment) -> None:
        """Compile `segment`, and make it the newest variant of `branch`."""
        if not self.host_fallback:
            reject_host_nodes([call.node for call in segment.calls if not call.is_loop])
        tasks, host_tasks, all_bodies = self._compile_tasks(segment), [], []
        for call in segment.calls:
            node, host = call.node, call.host
            all_bodies += (bodies := [Branch.from_lowering(branch.lowering.start_subgraph(x)) for x in host.bodies])
            host_tasks.append(
                HostTask(node.name, node.op_type, node.outputs, host.function, call.inputs, call.outputs, bodies)
            )
        has_host_values = segment.literals or segment.containers
        variant = Variant(
            key=key,
            tasks=tasks,
            host_tasks=host_tasks,
            retained_slots=segment.live_slots | {RNG_STATE_SLOT},  # All segments use the same random state.
            results=segment.results,
            borrowed_results=segment.borrowed_results,
            replaced_slots=segment.replaced_slots,
            next_branch=None if segment.continuation is None else Branch.from_lowering(segment.continuation),
            create_host_values=functools.partial(_create_host_values, segment) if has_host_values else None,
            segment=segment,
            bodies=all_bodies,
        )
        branch.variants = [variant, *branch.variants[: MAX_VARIANTS - 1]]
        self.variants_compiled += 1

    def _compile_tasks(self, segment: LoweredSegment) -> TaskList:
        context = self.device_context
        footprint = context.compute_footprint(segment) if context.compute_footprint else None
        with segment.scope.activate():
            outputs = dict(zip(segment.outputs, run_passes(list(segment.outputs.values()), self.passes), strict=True))
            steps = fuse_in_place(outputs, segment.replaced_slots)
        tasks = compile_steps(steps, outputs, segment.guards, len(segment.scope.assumptions.sources), context)
        tasks.footprint = footprint
        if self.store is not None:
            tasks.load(self.store)
        return tasks


def validate_fetch(graph: KernelGraph, fetch: Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(fetch))
    defined = graph.collect_defined_names()
    if unknown := [name for name in names if name not in defined]:
        outputs = format_names(spec.name for spec in graph.outputs)
        raise InputError(f"the model has no tensor {format_names(unknown)} to fetch; its outputs are {outputs}")
    return names


def _create_host_values(segment: LoweredSegment, slots: dict[int, Any]) -> None:
    """Add the constant strings of `segment` to `slots`, and assemble its sequences and optionals."""
    for slot, literal in segment.literals.items():
        try:
            slots[slot] = np.array(constant_folding.evaluate([literal])[0], order="C")
        except MemoryError as error:
            raise OutOfMemoryError(f"the host has no memory for the strings of {literal.origins}: {error}") from None
    for slot, (container, parts) in segment.containers.items():
        slots[slot] = container.evaluate(*[slots[part] for part in parts])
