"""One run's private state for a task list: registers, an arena and the C runner's cursor."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kernelrt.diagnostics import DebugLevel, is_debug_enabled, print_debug_section
from kernelrt.dtypes import UINT8
from kernelrt.errors import Error, OutOfMemoryError
from kernelrt.memory import MemoryManager
from kernelrt.native import Handle, ffi, get_array_address, lib
from kernelrt.plan.task_table import RNG_STATE_SLOT, TaskTable
from kernelrt.thread_pool import ThreadPool

MIN_POOLED_BYTES = 1 << 15
"""An output of this size or more comes from the pool, whose pages are already mapped. malloc is faster below it."""

type Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class Frame:
    """The mutable state of one run. It stays bound to its latest symbols, and only one thread may use it at a time."""

    def __init__(self, tasks: TaskTable, memory: MemoryManager, thread_pool: ThreadPool, task_by_task: bool) -> None:
        self.tasks, self._memory, self._thread_pool = tasks, memory, thread_pool
        self.task_by_task = self._quotes_failed_task = task_by_task
        self._after_task: Callable[[int], None] | None = None
        self.registers = ffi.new("int64_t[]", tasks.native.registers)
        self._argument_block = ffi.new("int64_t[]", max((len(task.arguments) for task in tasks.tasks), default=0))
        self.timestamps = (
            ffi.new("int64_t[]", 2 * len(tasks.tasks)) if is_debug_enabled(DebugLevel.TIMINGS) else ffi.NULL
        )
        self._instructions, self._first_symbol = tasks.native.instructions, tasks.external_count
        self.arena: np.ndarray | None = None
        self._buffer_bytes = self._scratch_bytes = -1
        self._symbols: Sequence[int] | None = None
        self.outputs: list[tuple[int, Allocator, tuple[int, ...], np.dtype]] = []
        """Each output's slot, allocator, shape and dtype under the current symbols."""
        self.external_slots = list(enumerate([*tasks.input_slots, *(output.slot for output in tasks.outputs)]))
        self.addresses = ffi.new("void *[]", tasks.external_count + 1)
        """The address of each of `external_slots`. The extra entry takes the addresses of feeds that no task reads."""
        self.uses_rng = RNG_STATE_SLOT in tasks.input_slots
        self._allocate_pooled = functools.partial(memory.empty, purpose="an output")
        fields = {"tasks": tasks.native.tasks, "task_count": len(tasks.tasks), "arguments": tasks.native.arguments}
        fields |= {"registers": self.registers, "external_count": tasks.external_count, "block": self._argument_block}
        fields |= {"register_count": len(self.registers), "block_size": len(self._argument_block)}
        fields |= {"externals": self.addresses, "input_count": len(tasks.input_slots)}
        fields["never_pauses"] = tasks.overwrites_inputs
        self.run: Handle = ffi.new(
            "krt_run *",
            fields | {"thread_pool": thread_pool.handle, "timestamps": self.timestamps},
        )

    def bind(self, symbols: list[int]) -> bool:
        """Compute the offsets and shapes for these values of `symbols`. Return False if they violate a guard."""
        if symbols == self._symbols:
            return True
        tasks, registers, self._symbols = self.tasks, self.registers, None
        registers[self._first_symbol : self._first_symbol + len(symbols)] = symbols
        executed_count = lib.krt_bind(self._instructions, len(tasks.instructions), registers)
        if executed_count < tasks.guard_instruction_count:
            return False
        if executed_count < len(tasks.instructions):
            raise OutOfMemoryError(f"the input sizes {symbols} need tensors too large to address")
        tasks.check_capacity(symbols)
        if registers[tasks.arena_bytes] > self._buffer_bytes or registers[tasks.scratch_bytes] > self._scratch_bytes:
            self._grow_arena(symbols)
        self.outputs = []
        for output in tasks.outputs:
            shape = tuple(map(registers.__getitem__, output.shape))
            is_small = math.prod(shape) * output.dtype.itemsize < MIN_POOLED_BYTES
            self.outputs.append((output.slot, np.empty if is_small else self._allocate_pooled, shape, output.dtype))
        self._symbols = symbols.copy()
        return True

    @property
    def symbols(self) -> tuple[int, ...]:
        """The values of the symbols that the frame is bound to."""
        return tuple(self._symbols or ())

    def _grow_arena(self, symbols: Sequence[int]) -> None:
        """Reallocate the arena, which holds each worker's scratch memory followed by the buffers."""
        tasks = self.tasks
        buffer_bytes = max(self._buffer_bytes, self.registers[tasks.arena_bytes])
        scratch_bytes = max(self._scratch_bytes, self.registers[tasks.scratch_bytes])
        # Free the old arena first, so that its block can be reused.
        self.arena, self._buffer_bytes, self._scratch_bytes = None, -1, -1
        scratch_total = scratch_bytes * self._thread_pool.thread_count
        list_temporaries = functools.partial(tasks.list_temporaries, symbols)
        self.arena = self._memory.empty(
            [scratch_total + buffer_bytes], UINT8, "the intermediate tensors", list_temporaries, is_long_lived=True
        )
        self.run.scratch, self.run.scratch_stride = ffi.cast("char *", get_array_address(self.arena)), scratch_bytes
        self.registers[tasks.arena_base] = get_array_address(self.arena) + scratch_total
        self._buffer_bytes, self._scratch_bytes = buffer_bytes, scratch_bytes

    def execute(self, deadline: float | None = None) -> None:
        """Run the task list on this thread, with the current `addresses`."""
        if (status := lib.krt_run_start(self.run)) or self.timestamps:
            self.finish(status, deadline)

    def resume(self, status: int, deadline: float | None = None) -> int:
        """Resume the run while `status` is KRT_PAUSED, and return its final status.

        Each pause returns to Python, which lets it handle Ctrl-C and check `deadline`.
        """
        while status == lib.KRT_PAUSED:
            check_deadline(deadline)
            status = lib.krt_run_resume(self.run)
        return status

    def finish(self, status: int, deadline: float | None = None) -> None:
        """Resume the run that returned `status` until it ends, and raise its error, if any."""
        if status := self.resume(status, deadline):
            raise self.create_task_error(status)
        if self.timestamps and self.tasks.tasks:
            print_debug_section("timings", self._format_timings())

    @contextlib.contextmanager
    def pause_after_tasks(self, after_task: Callable[[int], None]) -> Iterator[None]:
        """Make runs within the block pause after each task, and call `after_task` with the task's index."""
        was_task_by_task, self.task_by_task, self._after_task = self.task_by_task, True, after_task
        try:
            yield
        finally:
            self.task_by_task, self._after_task, self.run.task_count = was_task_by_task, None, len(self.tasks.tasks)

    def run_task_by_task(self, deadline: float | None) -> None:
        """Launch each task separately and wait for it.

        Under TASK_BY_TASK scheduling, an error quotes the failed task.
        """
        lib.krt_run_reset(self.run)
        for index in range(len(self.tasks.tasks)):
            check_deadline(deadline)
            self.run.task_count = index + 1
            status = self.resume(lib.krt_run_resume(self.run))
            if status and self._quotes_failed_task:
                error = self.create_task_error(status)
                raise type(error)(f"{error}\nin task {str(self.tasks).splitlines()[index].lstrip()}")
            if status:
                raise self.create_task_error(status)
            if self._after_task:
                self._after_task(index)
        self.finish(0)

    def create_task_error(self, status: int) -> Error:
        return self.tasks.tasks[self.run.next_task].create_error(status)

    def _format_timings(self) -> str:
        timestamps = np.array(list(self.timestamps)).reshape(-1, 2)
        lines = []
        for index, (task, (start, end)) in enumerate(zip(self.tasks.tasks, timestamps, strict=True)):
            lines.append(
                f"{index:4} {(end - start) / 1e3:10.1f} µs {self.registers[task.extents[0]]:5} chunks  {task.label}"
            )
        return "\n".join([*lines, f"     {np.diff(timestamps).sum() / 1e3:10.1f} µs in all"])


def check_deadline(deadline: float | None) -> None:
    if deadline is not None and time.monotonic() > deadline:
        raise TimeoutError("the run took longer than its timeout")
