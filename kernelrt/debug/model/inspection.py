"""Summarises a model, and shows it at each stage of compilation."""

import collections
import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from kernelrt.debug.inputs.input_generator import format_types, make_inputs
from kernelrt.debug.model import graph_export
from kernelrt.debug.performance.memory_map import build_memory_map, format_buffer_type
from kernelrt.debug.performance.workload import run_with_observer
from kernelrt.errors import Error, InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.core.value import Value, format_graph
from kernelrt.graph.model.kernel_graph import ModelSource
from kernelrt.graph.passes import Pass, run_passes
from kernelrt.graph.weights import Weight
from kernelrt.kernel.jit.compiler import generate_llvm_ir
from kernelrt.locks import compile_lock
from kernelrt.runtime.compilation.variants import Variant
from kernelrt.runtime.counting import StepCounter, Workload
from kernelrt.runtime.device_api.device_selection import Devices, resolve_devices
from kernelrt.runtime.execution.launch import Launch
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.feed_validation import get_required_inputs
from kernelrt.runtime.session import Session, assign_options, load


@attrs.frozen
class RunCost:
    """The work and memory of one run."""

    inputs: Mapping[str, str]
    flops: int
    bytes_moved: int
    segments: int
    tasks: int
    kernels: int
    arena_bytes: int
    """The size of the largest arena of intermediate tensors among the segments."""


@attrs.frozen
class Summary:
    """The overview of a model that `inspect` returns."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opsets: Mapping[str, int]
    operators: Mapping[str, int]
    """The node count of each operator, including nodes in subgraphs, most frequent first."""
    parameters: int
    weight_bytes: int
    cost: RunCost | None
    problem: str | None
    """The reason why `cost` is None, or None if the model ran."""


@attrs.frozen
class TensorAllocation:
    """A tensor's byte range in its segment's arena, and its lifetime from the first task to the last that uses it."""

    segment: int
    offset: int
    nbytes: int
    first_task: int
    last_task: int
    type: str
    nodes: tuple[str, ...]


@attrs.frozen(eq=False)
class _Segment:
    index: int
    first_task: int
    variant: Variant
    symbols: tuple[int, ...]
    """The values of the size symbols at the segment's first launch."""
    passes: Sequence[Pass]
    slot_names: Mapping[int, str]

    @property
    def heading(self) -> list[str]:
        lowered, device = self.variant.segment, self.variant.tasks.device_context.memory.device
        return [f"segment {self.index} on {device}", *(f"  guard {guard}" for guard in lowered.guards)]

    def format_legend(self, text: str) -> list[str]:
        """Return lines that explain each slot, and each symbol that occurs in `text`."""
        sources = self.variant.segment.scope.assumptions.sources
        mentioned = {int(index): f"{kind}{index}" for kind, index in re.findall(r"\b([sv])(\d+)\b", text)}
        lines = [f"  slot {slot} is {name!r}" for slot, name in self.slot_names.items()]
        for index, source in enumerate(sources):
            if index in mentioned:
                lines.append(f"  {mentioned[index]} is {source.tensor} {source.location}, here {self.symbols[index]}")
        return lines

    def compute_values_after(self, name: str) -> dict[int, Value]:
        """Rerun the passes up to `name` and return the outputs. If the device has no such pass, run them all."""
        names = ["lowered", *_get_pass_names(self.passes)]
        lowered, count = self.variant.segment, names.index(name) if name in names else len(names)
        with compile_lock, lowered.scope.activate():
            return dict(
                zip(lowered.outputs, run_passes(list(lowered.outputs.values()), self.passes[:count]), strict=True)
            )


def _get_pass_names(passes: Sequence[Pass]) -> list[str]:
    """Return shell-friendly names for `passes`: "sinking-transposes", then "sinking-transposes-2" if it repeats."""
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for each in passes:
        seen[name := _normalise_name(each.name)] += 1
        names.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return names


def _normalise_name(name: str) -> str:
    return "-".join(re.findall(r"\w+", name.lower()))


@attrs.frozen(eq=False, repr=False)
class Inspection:
    """The result of `inspect`: `summary` holds the statistics, and `show` renders any of `stages`.

    If the model failed, the stages cover only the segments that were launched.
    """

    summary: Summary
    _graph: KernelGraph
    _segments: Sequence[_Segment]
    _session: Session | None
    """The session, retained because the passes read its weights."""

    @property
    def stages(self) -> list[str]:
        """The stage names that `show` accepts, in compilation order."""
        passes = dict.fromkeys(name for segment in self._segments for name in _get_pass_names(segment.passes))
        return ["model", *(["lowered", *passes, "tasks", "memory", "ir"] if self._segments else [])]

    def resolve_stage(self, query: str) -> str:
        """Return the stage that `query` identifies: by name, by index in `stages`, or by a unique substring.

        Raises InputError if `query` matches no stage or several.
        """
        stages, name = self.stages, _normalise_name(query)
        if name.isdecimal() and int(name) < len(stages):
            return stages[int(name)]
        matches = [name] if name in stages else [stage for stage in stages if name in stage]
        if len(matches) == 1 and (self._segments or name == "model"):
            return matches[0]
        if not self._segments:
            raise InputError(f"only stage 'model' is available, not {query!r}, since {self.summary.problem}")
        problem = "is ambiguous: it matches" if matches else "is not one of"
        raise InputError(f"stage {query!r} {problem} {', '.join(matches or stages)}")

    def show(self, stage: str, format: str = "text", task: int | None = None) -> str | bytes:
        """Render `stage` in `format`: "text", "dot", or "onnx" for the bytes of a model that Netron can open.

        The stage "ir" shows the kernel of the task with index `task`. Raises InputError if `stage`, `format` or `task`
        is invalid, or if they do not fit together.
        """
        stage = self.resolve_stage(stage)
        if format not in ("text", "dot", "onnx") or (format != "text" and stage in ("memory", "ir")):
            raise InputError(f"the stage {stage!r} cannot be shown as {format}")
        if (stage == "ir") != (task is not None):
            raise InputError(
                f"stage 'ir' requires a task index and no other stage accepts one, got stage={stage!r}, task={task}"
            )
        if task is not None:
            return self._format_ir(task)
        if format == "text":
            return (
                str(self._graph)
                if stage == "model"
                else "\n\n".join(self._format_segment(x, stage) for x in self._segments)
            )
        if format == "dot":
            return graph_export.to_dot(self.list_nodes(stage))
        model = self._graph.to_onnx() if stage == "model" else graph_export.to_onnx(self.list_nodes(stage))
        return model.SerializeToString()

    def list_nodes(self, stage: str) -> list[graph_export.DisplayNode]:
        """Return the nodes of `stage`, which may be any stage except "memory" and "ir"."""
        if (stage := self.resolve_stage(stage)) == "model":
            return [*graph_export.convert_model(self._graph)]
        display_nodes: list[graph_export.DisplayNode] = []
        for segment in self._segments:
            prefix, names = f"segment{segment.index}/" * (len(self._segments) > 1), segment.slot_names
            if stage == "tasks":
                display_nodes += graph_export.convert_tasks(segment.variant.tasks, names, prefix, segment.first_task)
            else:
                display_nodes += graph_export.convert_values(segment.compute_values_after(stage), names, prefix)
        return display_nodes

    def list_allocations(self) -> list[TensorAllocation]:
        """Return the memory plan at the sizes of the inspected run."""
        return [allocation for segment in self._segments for allocation in _list_allocations(segment)]

    def _format_segment(self, segment: _Segment, stage: str) -> str:
        if stage == "memory":
            return "\n".join([segment.heading[0], *_format_memory_plan(_list_allocations(segment))])
        if stage == "tasks":
            body = segment.variant.tasks.format_listing(segment.first_task)
        else:
            body = format_graph(list(segment.compute_values_after(stage).values()))
        calls = segment.variant.segment.calls
        after = [f"  {'loop' if call.is_loop else 'host'} {call.node.op_type}  # {call.node.name}" for call in calls]
        heading = segment.heading
        return "\n".join([*heading, *segment.format_legend("\n".join([*heading, body])), body, *after])

    def _format_ir(self, index: int) -> str:
        tasks = [task for segment in self._segments for task in segment.variant.tasks.tasks]
        if not 0 <= index < len(tasks):
            raise InputError(f"task must be at least 0 and below the task count {len(tasks)}, got {index}")
        task, routines = tasks[index], [tasks[index].code.routine]
        for routine in routines:
            routines += [callee for callee in routine.callees if callee not in routines]
        heading = f"; task {index}: {task.summary}, of {', '.join(map(repr, task.step.origins))}"
        return "\n".join(
            [heading, *(f"\n; {type(routine).__name__}\n{generate_llvm_ir(routine)}" for routine in routines)]
        )


def _list_allocations(segment: _Segment) -> list[TensorAllocation]:
    tasks, counter, first = segment.variant.tasks, StepCounter(segment.symbols), segment.first_task
    allocations = []
    for block in build_memory_map(tasks, counter).allocations:
        step = tasks.tasks[block.writer].step
        lifetime = (first + block.users[0], first + block.users[-1])
        kind = format_buffer_type(step.addresses[0][0], counter)
        allocations.append(TensorAllocation(segment.index, block.offset, block.nbytes, *lifetime, kind, step.origins))
    return allocations


def _format_memory_plan(allocations: Sequence[TensorAllocation]) -> Iterator[str]:
    yield f"{'offset':>12} {'bytes':>12}  {'tasks':11} tensor  # nodes"
    for x in allocations:
        yield f"{x.offset:12} {x.nbytes:12}  {f'{x.first_task}-{x.last_task}':11} {x.type}  # {', '.join(x.nodes)}"
    end = max((allocation.offset + allocation.nbytes for allocation in allocations), default=0)
    total_bytes = sum(allocation.nbytes for allocation in allocations)
    yield f"{len(allocations)} tensors of {total_bytes} bytes in all share {end}"


def inspect(
    model: ModelSource | KernelGraph,
    feeds: Feeds | None = None,
    device: Devices = None,
    threads: int | None = None,
    options: Any = None,
    seed: int | None = None,
    *,
    compile: bool = True,
) -> Inspection:
    """Compile `model` and run it once on `feeds`, or on generated inputs, because data can determine its segments.

    `device`, `threads`, `options` and `seed` are as for `kernelrt.load`. With `compile=False`, only the model file is
    read, which is fast. A model that fails to compile or run is still described, and `summary.problem` holds the error.
    Only an unreadable model, an unknown device or invalid options raise `kernelrt.Error`.
    """
    graph = model if isinstance(model, KernelGraph) else KernelGraph.from_onnx(model)
    launches: dict[Variant, collections.Counter[tuple[int, ...]]] = collections.defaultdict(collections.Counter)

    @contextlib.contextmanager
    def observe_launch(launch: Launch) -> Iterator[None]:
        launches[launch.variant][launch.frame.symbols] += 1
        yield

    devices = assign_options(resolve_devices(device), options)  # an unknown device raises
    for item, device_options in devices.items():
        item.check_options(graph, device_options)
    session, problem = None, None if compile else "it was not compiled"
    try:
        if compile:
            session = load(graph, list(devices), threads, options=options, seed=seed)
            run_with_observer(
                session, feeds := make_inputs(graph, seed=seed or 0) if feeds is None else feeds, observe_launch
            )
    except Error as error:
        problem = str(error)
    segments = [] if session is None else [*_collect_segments(session, feeds or {}, launches)]
    cost = None if problem is not None else _compute_run_cost(format_types(feeds), launches)
    inner = [*graph.walk(), *(item for body in graph.functions.values() for item in body.walk())]
    operators = collections.Counter(".".join(filter(None, (n.domain, n.op_type))) for x in inner for n in x.nodes)
    stored: list[object] = [weight for x in inner for weight in x.weights.values()]
    stored += [n.attributes.get("value") for x in inner for n in x.nodes if n.op_type == "Constant"]
    weights = [(math.prod(x.shape), x.dtype.itemsize) for x in stored if isinstance(x, Weight)]
    summary = Summary(
        tuple(get_required_inputs(graph)),
        tuple(graph.outputs if session is None else map(_merge_specs, session.outputs, graph.outputs, strict=True)),
        {domain or "ai.onnx": version for domain, version in graph.opsets.items()},
        dict(operators.most_common()),
        sum(count for count, _ in weights),
        sum(count * itemsize for count, itemsize in weights),
        cost,
        problem,
    )
    return Inspection(summary, graph, segments, session)


def _merge_specs(inferred: TensorSpec, declared: TensorSpec) -> TensorSpec:
    """Return `inferred`, with the symbolic names from `declared` for the dimensions that inference left unnamed."""
    if inferred.shape is None or declared.shape is None or len(inferred.shape) != len(declared.shape):
        return inferred
    pairs = zip(inferred.shape, declared.shape, strict=True)
    return attrs.evolve(inferred, shape=tuple(name if n is None and isinstance(name, str) else n for n, name in pairs))


def _collect_segments(
    session: Session, feeds: Feeds, launches: Mapping[Variant, Mapping[tuple[int, ...], int]]
) -> Iterator[_Segment]:
    programs = {variant: program for program in session.programs for variant in program.list_variants()}
    bodies = {inner for variant in programs for body in variant.bodies for inner in body.walk()}
    first_task = 0
    for index, variant in enumerate(variant for variant in launches if variant in programs):
        graph, names = programs[variant].graph, {}
        if variant not in bodies:
            input_names = (spec.name for spec in graph.inputs if spec.name in feeds or spec.name not in graph.weights)
            names = {slot: name for slot, name in enumerate(input_names) if slot in variant.tasks.input_slots}
            names |= {slot: name for name, slot in variant.segment.results.items()}
        yield _Segment(index, first_task, variant, next(iter(launches[variant])), programs[variant].passes, names)
        first_task += len(variant.tasks.tasks)


def _compute_run_cost(inputs: Mapping[str, str], launches: Mapping[Variant, Mapping[tuple[int, ...], int]]) -> RunCost:
    total, arena_bytes = Workload(), 0
    for variant, sizes in launches.items():
        for symbols, runs in sizes.items():
            counter = StepCounter(symbols)
            total += sum((counter.workload(task.step) for task in variant.tasks.tasks), Workload()) * runs
            arena_bytes = max(arena_bytes, build_memory_map(variant.tasks, counter).arena_bytes)
    tasks = [task for variant in launches for task in variant.tasks.tasks]
    return RunCost(
        inputs, total.flops, total.bytes, len(launches), len(tasks), len({x.code for x in tasks}), arena_bytes
    )
