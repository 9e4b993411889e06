"""Pauses a run after each task that completes one of the user's tensors, and passes that tensor to a callback."""

import contextlib
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from kernelrt.compiler.task_list import Task
from kernelrt.compiler.tensor_locations import BEFORE_TASKS, TensorLocation, locate_tensors
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.rewrite_log import TRACING, NodeOutput, Tracing
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.namespace import split_internal_suffix
from kernelrt.graph.sizes import Size, create_size_evaluator, map_sizes
from kernelrt.native import ffi
from kernelrt.runtime.compilation.variants import Variant
from kernelrt.runtime.execution.launch import OBSERVER, Launch

_TENSOR_LOCATIONS: weakref.WeakKeyDictionary[Variant, list[TensorLocation]] = weakref.WeakKeyDictionary()


class TensorKey(NamedTuple):
    """Identifies one evaluation of a node's output. `turn` is the zero-based loop iteration, or 0 outside a loop."""

    node: str
    tensor: str
    turn: int = 0

    @property
    def result(self) -> NodeOutput:
        return NodeOutput(self.node, self.tensor)


def map_results_to_nodes(graph: KernelGraph) -> dict[NodeOutput, Node]:
    """Return the node that produces each node output of `graph`, including those in subgraphs."""
    nodes = (node for subgraph in graph.walk() for node in subgraph.nodes)
    return {NodeOutput(node.name, name): node for node in nodes for name in node.outputs if name}


@attrs.frozen(eq=False)
class ObservedTensor:
    """A tensor that a task has just written. It is valid only until the observer's callback returns."""

    key: TensorKey
    device: str
    task: Task | None
    """The task that completed the tensor. None for a constant, a list of sizes, or a view of a segment's input."""
    raw: np.ndarray | None
    """A view of the entire buffer that stores the tensor, in the device's layout and dtype."""
    _location: TensorLocation
    _evaluate_size: Callable[[Size], int]

    @property
    def is_computed(self) -> bool:
        """Whether a buffer stores the tensor, which is false for a constant or a list of sizes."""
        return self.raw is not None

    def read(self) -> np.ndarray:
        """Return a copy of the tensor, with the shape and dtype that it has in the model."""
        buffer = self._location.buffer
        buffer_contents = {} if buffer is None or self.raw is None else {buffer.value: self.raw}
        return np.array(
            constant_folding.evaluate([self._location.value], buffer_contents, self._evaluate_size)[0], order="C"
        )

    def overwrite(self, array: np.ndarray) -> None:
        """Replace the tensor's elements with `array`, so that later tasks read those. A constant is left unchanged."""
        if self.raw is None or self._location.buffer is None or not self.raw.flags.writeable:
            return
        remaps, value = [], self._location.value
        while value is not self._location.buffer.value:
            remaps.append(value)
            value = value.inputs[0]
        indices = functools.reduce(
            self._remap_indices, reversed(remaps), np.arange(self.raw.size).reshape(self.raw.shape)
        )
        with np.errstate(all="ignore"):
            self.raw.reshape(-1)[indices] = array.astype(self.raw.dtype)

    def _remap_indices(self, indices: np.ndarray, remap: Value) -> np.ndarray:
        is_cast = remap.dtype != remap.inputs[0].dtype
        return indices if is_cast else map_sizes(remap.op, self._evaluate_size).evaluate(indices)


@attrs.define(eq=False)
class TensorObserver:
    """Calls `receive` with the tensors of one run of `graph`, across all of its devices and segments."""

    graph: KernelGraph
    receive: Callable[[ObservedTensor], None]
    unfused: bool = False
    """Whether to compile so that every tensor is stored. Otherwise the tasks are those of a normal run."""
    before_launch: Callable[[Launch], None] | None = None
    """A callback that runs before each segment starts."""
    evaluation_counts: Counter[NodeOutput] = attrs.Factory(Counter)
    """How often each tensor was computed, whether or not it was stored in a buffer."""

    @functools.cached_property
    def _names(self) -> tuple[dict[NodeOutput, Node], set[str]]:
        return map_results_to_nodes(self.graph), {name for node in self.graph.nodes for name in node.outputs}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Observe this thread's runs within the block."""
        with TRACING.set(Tracing.UNFUSED if self.unfused else Tracing.FUSED), OBSERVER.set(self._observe_launch):
            yield

    def _find_user_result(self, result: NodeOutput) -> NodeOutput | None:
        """Return `result` as the user's graph names it, or None if it is inside a function or added by a device.

        Inlining a branch adds a numeric suffix to its tensor names, which this removes.
        """
        (nodes, top_level_names), (name, suffix) = self._names, split_internal_suffix(result.tensor)
        is_user_tensor = not suffix or (suffix.isdecimal() and name not in top_level_names)
        return user_result if is_user_tensor and (user_result := NodeOutput(result.node, name)) in nodes else None

    @contextlib.contextmanager
    def _observe_launch(self, launch: Launch) -> Iterator[None]:
        variant, rewrite_log = launch.variant, launch.variant.segment.scope.rewrite_log
        assert rewrite_log is not None
        if self.before_launch:
            self.before_launch(launch)
        if variant not in _TENSOR_LOCATIONS:
            user_tensors = {
                user_result: x
                for result, x in rewrite_log.tensors.items()
                if (user_result := self._find_user_result(result))
            }
            _TENSOR_LOCATIONS[variant] = locate_tensors(variant.tasks, user_tensors)
        self.evaluation_counts.update(filter(None, map(self._find_user_result, rewrite_log.tensors)))
        locations_by_task: dict[int, list[TensorLocation]] = {}
        for location in _TENSOR_LOCATIONS[variant]:
            locations_by_task.setdefault(location.task, []).append(location)
        evaluate_size, device = create_size_evaluator(launch.frame.symbols), variant.tasks.device_context.memory.device

        def emit_tensors(task_index: int) -> None:
            task = None if task_index == BEFORE_TASKS else variant.tasks.tasks[task_index]
            for location in locations_by_task.get(task_index, ()):
                key = TensorKey(*location.result, self.evaluation_counts[location.result] - 1)
                self.receive(
                    ObservedTensor(
                        key, device, task, _get_buffer_array(location, launch, evaluate_size), location, evaluate_size
                    )
                )

        emit_tensors(BEFORE_TASKS)
        with launch.frame.pause_after_tasks(emit_tensors):
            yield


def _get_buffer_array(
    location: TensorLocation, launch: Launch, evaluate_size: Callable[[Size], int]
) -> np.ndarray | None:
    if (buffer := location.buffer) is None:
        return None
    dtype, shape = buffer.value.dtype, tuple(map(evaluate_size, buffer.value.shape))
    if buffer.slot is not None:
        return launch.slots[buffer.slot].reshape(shape)
    task = launch.variant.tasks.tasks[location.task]
    base, offset = (launch.frame.registers[register] for register in task.arguments[-len(task.step.addresses)])
    start = base + offset - evaluate_size(task.step.addresses[0][1]) * dtype.itemsize
    return np.frombuffer(ffi.buffer(ffi.cast("char *", start), math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
