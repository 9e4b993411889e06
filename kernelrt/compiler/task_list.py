"""Compiles a segment to a task list: its kernels, its bind table and its memory plan."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from kernelrt.compiler.arena_planning import Arena, plan_arena
from kernelrt.compiler.bind_table import BindOperand, BindTable
from kernelrt.compiler.constant_packing import ConstantStore
from kernelrt.compiler.schedule_verifier import check_schedule
from kernelrt.compiler.stream_assignment import (
    Schedule,
    Scheduling,
    is_collective,
    schedule_on_streams,
    schedule_sequentially,
)
from kernelrt.graph.core.value import Value
from kernelrt.graph.fusion.fused_step import Apply, Buffer, FusedStep, Lookup, Reduction
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.shape_constraints import Guard
from kernelrt.graph.sizes import Interpreter, Size, create_size_evaluator, maximum, round_up
from kernelrt.kernel import Target, choose_kernel
from kernelrt.kernel.jit import compiler
from kernelrt.memory import MemoryManager
from kernelrt.plan.task_table import ALIGNMENT, KernelTask, Output, TaskTable
from kernelrt.thread_pool import ThreadPool

if TYPE_CHECKING:
    from kernelrt.runtime.estimate import CostModel, Footprint


@attrs.frozen
class DeviceContext:
    """The target, resources and options for which a program's task lists are compiled and with which they run."""

    target: Target
    thread_pool: ThreadPool
    memory: MemoryManager
    cache_directory: Path
    scheduling: Scheduling = Scheduling.SEQUENCE
    checks_races: bool = False
    cost_model: CostModel | None = None
    compute_footprint: Callable[[LoweredSegment], Footprint] | None = None


@attrs.frozen(eq=False, kw_only=True)
class Task(KernelTask):
    """A kernel launch, with the fused step that it computes."""

    code: compiler.LoadedRoutine
    step: FusedStep

    @property
    def summary(self) -> str:
        return _summarise_step(self.step)


def _summarise_step(step: FusedStep) -> str:
    """Return the operations that `step` computes, such as "PanelMatMul add max"."""
    work = step.work
    names = [] if work.anchor is None else [type(work.anchor).__name__]
    for term in work.formula.terms:
        if isinstance(term, Apply):
            names.append(getattr(term.op, "name", "cast"))
        elif isinstance(term, Reduction | Lookup):
            names.append(f"reduce-{term.name}" if isinstance(term, Reduction) else "gather")
    return " ".join(names) or "copy"


@attrs.define(eq=False, kw_only=True)
class TaskList(TaskTable):
    """A segment's task table, with what the compiler knows about it."""

    tasks: Sequence[Task]
    device_context: DeviceContext
    schedule: Schedule
    """The ordering that the device enforces. The runner uses list order, which is consistent with it."""
    arena: Arena
    constants: dict[Buffer, int]
    """The register index of each constant's address."""
    footprint: Footprint | None = None

    def load(self, store: ConstantStore) -> None:
        if self.constant_arrays is None:
            if self.footprint:
                self.footprint.load()
            self.constant_arrays = store.load([buffer.value for buffer in self.constants])

    def check_capacity(self, symbols: Sequence[int]) -> None:
        if self.footprint:
            self.footprint.check_capacity(symbols)

    def list_temporaries(self, symbols: Sequence[int]) -> Iterator[tuple[int, str]]:
        """Yield the byte count and a description of each arena buffer, for the symbol values `symbols`."""
        evaluate_size = create_size_evaluator(symbols)
        for buffer in self.arena.blocks:
            value = buffer.value
            node_names = ", ".join(map(repr, value.origins))
            yield (
                evaluate_size(buffer.nbytes),
                f"{value.dtype}{list(map(evaluate_size, value.shape))} of node {node_names}",
            )

    def __str__(self) -> str:
        return self.format_listing()

    def format_listing(self, first_index: int = 0) -> str:
        """Return one line for each task, numbered from `first_index`."""

        def format_buffer(buffer: Buffer) -> str:
            if buffer in self.arena.blocks:
                return f"t{self.arena.blocks[buffer]}"
            return "weight" if buffer.slot is None else f"slot{buffer.slot}"

        lines = []
        for index, task in enumerate(self.tasks, first_index):
            (result, _), *operands = task.step.addresses
            call = f"{task.summary}({', '.join(format_buffer(buffer) for buffer, _ in operands)})"
            lines.append(
                f"{index:4}  {format_buffer(result)}: {result.value!r} = {call}  # {', '.join(task.step.origins)}"
            )
        return "\n".join([*self.schedule.annotate_lines(lines), *([str(self.footprint)] if self.footprint else [])])


def compile_steps(
    steps: Sequence[FusedStep],
    results: dict[int, Value],
    guards: Sequence[Guard],
    symbol_count: int,
    context: DeviceContext,
) -> TaskList:
    buffers = dict.fromkeys(buffer for step in steps for buffer, _ in step.addresses)
    input_slots = sorted({buffer.slot for buffer in buffers if buffer.slot is not None} - set(results))
    external_registers = {slot: index for index, slot in enumerate([*input_slots, *results])}
    table = BindTable(len(external_registers), symbol_count)
    for guard in guards:
        table.emit_guard(guard)
    guard_instruction_count = len(table.instructions)
    outputs = [_bind_output(table, slot, value) for slot, value in results.items()]
    constants = {
        buffer: table.reserve_register() for buffer in buffers if buffer.value.is_constant and buffer.slot is None
    }
    schedule = schedule_on_streams(steps) if context.scheduling is Scheduling.STREAMS else schedule_sequentially(steps)
    arena, arena_base = plan_arena(steps, schedule), table.reserve_register()
    if context.checks_races:
        check_schedule(steps, schedule, arena)
    offsets, arena_bytes = arena.plan.compute_offsets(
        [table.emit_size(size) for size in arena.sizes], table.emit_maximum, 0
    )

    def bind_address(buffer: Buffer, element_offset: Size) -> tuple[int, int]:
        offset: BindOperand = table.emit_size(element_offset * buffer.value.dtype.itemsize)
        if buffer in arena.blocks:
            return arena_base, table.get_register_index(offsets[arena.blocks[buffer]] + offset)
        base = constants[buffer] if buffer.slot is None else external_registers[buffer.slot]
        return base, table.get_register_index(offset)

    tasks, scratch_bytes = _compile_tasks(steps, table, bind_address, context)
    return TaskList(
        tasks=tasks,
        input_slots=input_slots,
        outputs=outputs,
        instructions=table.instructions,
        guard_instruction_count=guard_instruction_count,
        registers=table.initial_values,
        constant_registers=list(constants.values()),
        arena_base=arena_base,
        arena_bytes=table.get_register_index(arena_bytes),
        scratch_bytes=table.get_register_index(scratch_bytes),
        overwrites_inputs=any(step.awaited_readers is not None for step in steps),
        has_collectives=any(map(is_collective, steps)),
        device_context=context,
        schedule=schedule,
        arena=arena,
        constants=constants,
    )


def _bind_output(table: BindTable, slot: int, value: Value) -> Output:
    # NumPy rejects even an empty array if the product of its other sizes overflows, so bind computes that product.
    functools.reduce(operator.mul, (table.emit_size(maximum(n, 1)) for n in value.shape), value.dtype.itemsize)
    return Output(slot, value.dtype, tuple(table.get_register_index(table.emit_size(n)) for n in value.shape))


def _compile_tasks(
    steps: Sequence[FusedStep],
    table: BindTable,
    bind_address: Callable[[Buffer, Size], tuple[int, int]],
    context: DeviceContext,
) -> tuple[list[Task], BindOperand]:
    """Return a task with a compiled kernel for each of `steps`, and the scratch bytes that a worker needs."""
    tasks = []
    scratch_bytes: BindOperand = 0
    kernels = [choose_kernel(step.work, context.target, context.thread_pool.thread_count) for step in steps]
    streamed_addresses = [
        step.addresses[k.streamed_operand.address]
        for step, (k, _) in zip(steps, kernels, strict=True)
        if k.streamed_operand
    ]
    next_addresses = iter(streamed_addresses[1:] + streamed_addresses[:1])
    for step, (kernel, size_arguments) in zip(steps, kernels, strict=True):
        operands = [table.emit_size(size) for size in size_arguments]
        emit_kernel_size = Interpreter(
            functools.partial(lambda operands, symbol: operands[symbol.index], operands), table.operations
        )
        arguments = [
            (table.get_register_index(0), table.get_register_index(operand))
            for operand in (*operands, *map(emit_kernel_size, kernel.bind_time_sizes))
        ]
        if kernel.streamed_operand:
            buffer, start = next(next_addresses)
            arguments += [
                bind_address(buffer, start),
                (table.get_register_index(0), table.get_register_index(table.emit_size(buffer.nbytes))),
            ]
        arguments += [bind_address(*each) for each in step.addresses]
        chunk_count, cycles, chunks_per_phase = (
            table.get_register_index(emit_kernel_size(size))
            for size in (kernel.chunk_count, kernel.cycles, kernel.chunks_per_phase)
        )
        task = Task(
            code=compiler.load_routine(kernel, context.cache_directory),
            arguments=arguments,
            extents=(chunk_count, cycles, chunks_per_phase),
            label=f"{_summarise_step(step)}  {step.addresses[0][0].value.dtype}  {next(iter(step.origins), '')}",
            checked_nodes=step.index_check_origins,
            error_messages=step.error_messages,
            step=step,
        )
        tasks.append(task)
        scratch_bytes = table.emit_maximum(scratch_bytes, emit_kernel_size(round_up(kernel.scratch_bytes, ALIGNMENT)))
    return tasks, scratch_bytes
