"""Finds the buffer that holds each of the user's tensors in a traced task list, and the task that completes it."""

from collections.abc import Collection, Iterator, Mapping

import attrs
import numpy as np

from kernelrt.compiler.task_list import TaskList
from kernelrt.dtypes import get_finite_range
from kernelrt.graph import primitives as P
from kernelrt.graph.core.rewrite_log import NodeOutput, find_through_remaps, is_float_cast
from kernelrt.graph.core.value import Primitive, Value
from kernelrt.graph.fusion.fused_step import Buffer
from kernelrt.graph.primitives.containers import is_container
from kernelrt.graph.sizes import Size

BEFORE_TASKS = -1


@attrs.frozen(eq=False)
class TensorLocation:
    """Where a tensor is stored. After `task` ends, `value` derives it from `buffer` by remaps and casts only."""

    result: NodeOutput
    value: Value
    buffer: Buffer | None = None
    """None for a constant or a list of sizes, which no task computes."""
    task: int = BEFORE_TASKS


def locate_tensors(tasks: TaskList, tensors: Mapping[NodeOutput, Value]) -> list[TensorLocation]:
    """Return the buffer location of each of `tensors`, in order. Tensors that fusion never stores are omitted."""
    tensors = {result: value for result, value in tensors.items() if not is_container(value)}
    named = dict.fromkeys(map(P.get_base, tensors.values()))
    last_writers = {Buffer(value, value.op.slot): BEFORE_TASKS for value in named if isinstance(value.op, P.Input)}
    last_writers |= {task.step.addresses[0][0]: index for index, task in enumerate(tasks.tasks)}
    stored = {buffer.value for buffer in last_writers}
    expressions: dict[Value, Value] = {}
    for buffer in last_writers:
        for value, expression in _find_recoverable_values(buffer.value, stored, named):
            expressions.setdefault(value, expression)

    buffers = {buffer.value: buffer for buffer in last_writers}
    locations = []
    for result, value in tensors.items():
        if (base := P.get_base(value)).is_constant or isinstance(base.op, P.Sizes | P.Iota):
            locations.append(TensorLocation(result, value))
        elif (recovered := find_through_remaps(expressions.get, value)) is not None:
            source = recovered
            while source not in buffers:
                source = source.inputs[0]
            locations.append(TensorLocation(result, recovered, buffers[source], last_writers[buffers[source]]))
    return locations


def _find_recoverable_values(
    root: Value, stored: Collection[Value], named: Collection[Value]
) -> Iterator[tuple[Value, Value]]:
    """Yield each value that `root` stores through data movement or storage rounding, with its recovery expression."""
    stack = [(root, root, False)]
    while stack:
        value, expression, is_user_tensor = stack.pop()
        if value.is_constant or (value in stored and value is not root):
            continue
        yield value, expression
        # A cast that the model requests is part of the computation, and not storage rounding.
        is_user_tensor = is_user_tensor or value in named
        for source, inverse in _list_recoverable_inputs(value, may_round=not is_user_tensor):
            source_expression = (
                expression if inverse is None else Value(inverse, (expression,), source.dtype, source.shape)
            )
            stack.append((source, source_expression, is_user_tensor))


def _list_recoverable_inputs(value: Value, may_round: bool) -> Iterator[tuple[Value, Primitive | None]]:
    """Yield each input that `value` contains, with the primitive that extracts it, or None if it is unchanged."""
    if value.op in (P.COPY, P.STORE) or isinstance(value.op, P.Require):
        yield value.inputs[-1], None
    elif isinstance(value.op, P.Remap) and (inverse := value.op.get_inverse(value.inputs[0].shape)):
        yield value.inputs[0], inverse
    elif isinstance(value.op, P.Concat):
        start: Size = 0
        for part in value.inputs:
            yield part, P.Slice(value.op.axis, start, 1, extent := part.shape[value.op.axis])
            start += extent
    elif isinstance(value.op, P.ClearPadding):
        yield value.inputs[1], None
    elif may_round and is_float_cast(value):
        yield _strip_saturation(value.inputs[0], value.dtype), P.Cast(value.inputs[0].dtype)


def _strip_saturation(value: Value, dtype: np.dtype) -> Value:
    """Return the value before it was clamped to the range of `dtype` and cleared of NaN, or else `value`."""
    match value:
        case Value(P.Elementwise("where"), (_, Value(P.Elementwise("min"), (floored, highest)), _)):
            if floored.op == P.Elementwise("max") and P.get_uniform_scalar(highest) == get_finite_range(dtype)[1]:
                return floored.inputs[0]
    return value
