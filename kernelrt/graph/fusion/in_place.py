"""Orders a segment's steps so that results can be written over its inputs, as a training step's weights are."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from kernelrt.dtypes import BOOL
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import Scatter
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.fusion.fused_step import FusedStep, Lookup, compute_dependencies
from kernelrt.graph.fusion.grouping import fuse
from kernelrt.graph.primitives.recurrence import Recurrence
from kernelrt.graph.sizes import minimum


def fuse_in_place(outputs: Mapping[int, Value], replaced_slots: Mapping[int, int]) -> list[FusedStep]:
    """Fuse `outputs` as `fuse` does, but let each output slot in `replaced_slots` alias the input slot it maps to.

    Nothing is overwritten until the other outputs are complete and every requirement and index has been checked. So a
    run that fails on its feeds leaves its inputs unchanged.
    """
    if not replaced_slots:
        return fuse(outputs)
    checks: list[Value] = []
    while True:
        steps = fuse(outputs, checks)
        is_late = _find_late_steps(steps, replaced_slots)
        if not checks and any(map(_can_fail, itertools.compress(steps, is_late))):
            checks = [*_create_checks(outputs.values())]
            if checks:
                continue
        ordered, blocked_slots = _order_steps(steps, replaced_slots, is_late)
        if not blocked_slots:
            return ordered
        outputs = {
            slot: _stage_in_temporary(value) if slot in blocked_slots else value for slot, value in outputs.items()
        }


def _find_late_steps(steps: Sequence[FusedStep], replaced_slots: Mapping[int, int]) -> list[bool]:
    """Return for each step whether it overwrites an input, or depends on a step that does."""
    is_late: list[bool] = []
    for step, earlier in zip(steps, compute_dependencies(steps), strict=True):
        is_late.append(step.addresses[0][0].slot in replaced_slots or any(is_late[index] for index in earlier))
    return is_late


def _can_fail(step: FusedStep) -> bool:
    has_lookup = any(isinstance(term, Lookup) for term in step.work.formula.terms)
    return has_lookup or bool(step.error_messages) or isinstance(step.work.anchor, Scatter | Recurrence)


def _create_checks(roots: Iterable[Value]) -> Iterator[Value]:
    """Yield small values that fail wherever a gather, a scatter or a requirement behind `roots` would."""
    for value in sort_topologically(roots, lambda value: value.is_constant):
        match value.op:
            case P.Gather(axes) if not value.is_constant:
                indices = zip(value.inputs[1:], (value.inputs[0].shape[axis] for axis in axes), strict=True)
            case Scatter(_, extents) if not value.is_constant:
                indices = zip(value.inputs[2:], extents, strict=True)
            case P.Require() if not value.is_constant:
                condition = _flatten_distinct(value.inputs[0])
                yield Value(value.op, (condition, condition), BOOL, condition.shape, value.origins)
                continue
            case _:
                continue
        for index, extent in indices:
            distinct = _flatten_distinct(index)
            table = F.broadcast_to(F.to_tensor([True]), [extent])
            yield Value(P.Gather((0,)), (table, distinct), BOOL, distinct.shape, value.origins)


def _flatten_distinct(x: Value) -> Value:
    """Return the elements of `x` as a vector, without the repeats that broadcasting adds."""
    is_not_empty = minimum(x.size, 1)
    while isinstance(x.op, P.Broadcast | P.Reshape | P.Transpose):
        x = x.inputs[0]
    return F.narrow(x.reshape(x.size), 0, 0, x.size * is_not_empty)


def _stage_in_temporary(value: Value) -> Value:
    """Return `value` stored in a temporary and then copied. The copy can be ordered after any other step."""
    for op in P.STORE, P.COPY:
        value = Value(op, (value,), value.dtype, value.shape, value.origins)
    return value


def _order_steps(
    steps: Sequence[FusedStep], replaced_slots: Mapping[int, int], is_late: Sequence[bool]
) -> tuple[list[FusedStep], set[int]]:
    """Return `steps` in an order that makes overwriting safe, each as early as possible, and an empty set.

    If no such order exists, return no steps and the output slots that cannot be written directly.
    """
    dependencies = [set(earlier) for earlier in compute_dependencies(steps)]
    slots = [step.addresses[0][0].slot for step in steps]
    writes = {index: slot for index, slot in enumerate(slots) if slot is not None and slot in replaced_slots}
    readers: dict[int | None, set[int]] = defaultdict(set)
    for index, step in enumerate(steps):
        for buffer, _ in step.addresses[1:]:
            readers[buffer.slot].add(index)
    barrier = len(steps)
    dependencies.append(
        {
            index
            for index, step in enumerate(steps)
            if not is_late[index] and (_can_fail(step) or slots[index] is not None)
        }
    )
    awaited: dict[int, set[int]] = {}
    for index, slot in writes.items():
        is_aligned = any(buffer.slot == replaced_slots[slot] for buffer in steps[index].overwritable)
        awaited[index] = readers[replaced_slots[slot]] - ({index} if is_aligned else set())
        dependencies[index] |= {barrier, *awaited[index]}
    order = _sort_topologically(dependencies, barrier)
    if len(order) < len(dependencies):
        self_dependent_slots = {slot for index, slot in writes.items() if index in awaited[index]}
        return [], self_dependent_slots or {writes[index] for index in writes.keys() - order}
    positions = {index: position for position, index in enumerate(index for index in order if index != barrier)}
    waiting = {
        index: attrs.evolve(steps[index], awaited_readers=tuple(map(positions.__getitem__, reader_indices)))
        for index, reader_indices in awaited.items()
    }
    return [waiting.get(index, steps[index]) for index in positions], set()


def _sort_topologically(dependencies: Sequence[set[int]], priority_index: int) -> list[int]:
    """Return a topological order that takes `priority_index` as soon as it is ready, and otherwise the lowest index.

    Indices that are on a cycle, or depend on one, are omitted.
    """
    successors: dict[int, list[int]] = defaultdict(list)
    for index, earlier in enumerate(dependencies):
        for predecessor in earlier:
            successors[predecessor].append(index)
    pending_counts = Counter({index: len(earlier) for index, earlier in enumerate(dependencies)})
    ready = sorted((index != priority_index, index) for index, count in pending_counts.items() if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for index in successors[order[-1]]:
            pending_counts[index] -= 1
            if not pending_counts[index]:
                heapq.heappush(ready, (index != priority_index, index))
    return order
