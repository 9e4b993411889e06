"""Guard mode: runs a task list so that a kernel's out-of-bounds access is detected immediately.

Every buffer has a private mapping, which is never reused. The buffer ends at an inaccessible page, follows poison bytes
that are checked after each task, and holds NaN until it is written. Inputs and weights are read-only.
"""

import mmap
import os
from collections.abc import Mapping, Sequence

import numpy as np

from kernelrt.compiler.task_list import Task
from kernelrt.errors import DeviceError, OutOfMemoryError
from kernelrt.graph.fusion.fused_step import Buffer
from kernelrt.graph.sizes import create_size_evaluator, round_up
from kernelrt.kernel.routine import Kernel
from kernelrt.native import ffi, get_array_address, lib
from kernelrt.plan.task_table import ALIGNMENT
from kernelrt.runtime.execution.execution_frame import check_deadline
from kernelrt.runtime.execution.launch import OBSERVER, Launch

POISON = 0xFF
"""The fill byte. Repeated, it is NaN in every IEEE float, and -1 in a signed integer."""


class GuardedBuffer:
    """`count` blocks of `nbytes`, `stride` bytes apart. Each block and its leading poison lie between guard pages."""

    def __init__(self, nbytes: int, count: int = 1) -> None:
        page = mmap.PAGESIZE
        self.stride = ((nbytes + ALIGNMENT) // page + 2) * page
        try:
            self._bytes = np.frombuffer(mmap.mmap(-1, count * self.stride + page, mmap.MAP_PRIVATE), np.uint8)
        except OSError, OverflowError:
            raise OutOfMemoryError(f"the system has no memory for a guarded buffer of {nbytes} bytes") from None
        self._accessible = self._bytes[:-page].reshape(count, -1)[:, page:]
        self._accessible[...] = POISON
        self._margins, self.blocks = np.split(self._accessible, [self._accessible.shape[1] - nbytes], axis=1)
        self.address = get_array_address(self._bytes) + self.stride - nbytes
        for start in range(0, len(self._bytes), self.stride):
            _protect_pages(self._bytes[start : start + page], readable=False)

    @staticmethod
    def from_address(address: int, nbytes: int) -> GuardedBuffer:
        """Return a read-only guarded copy of the `nbytes` bytes at `address`."""
        copy = GuardedBuffer(nbytes)
        ffi.memmove(copy.blocks[0], ffi.cast("char *", address), nbytes)
        _protect_pages(copy._accessible[0], readable=True)
        return copy

    @property
    def is_intact(self) -> bool:
        return bool((self._margins == POISON).all())


def _protect_pages(pages: np.ndarray, readable: bool) -> None:
    if error := lib.krt_protect_pages(ffi.from_buffer(pages), pages.nbytes, readable):
        raise OutOfMemoryError(f"cannot protect {pages.nbytes} bytes of a guarded buffer: {os.strerror(error)}")


class GuardedLaunch(Launch):
    """A launch on guarded buffers. An observed launch runs unguarded, since the observer reads the arena and clock."""

    def run(self, deadline: float | None = None) -> None:
        if self.frame.task_by_task or OBSERVER.get():
            return super().run(deadline)
        tasks, registers = self.variant.tasks, self.frame.registers
        evaluate_size = create_size_evaluator(self.frame.symbols)
        arrays = self.slots
        slots = {
            slot: GuardedBuffer.from_address(get_array_address(arrays[slot]), arrays[slot].nbytes)
            for slot in tasks.input_slots
        }
        slots |= {output.slot: GuardedBuffer(arrays[output.slot].nbytes) for output in tasks.outputs}

        def get_guarded_buffer(buffer: Buffer) -> GuardedBuffer:
            if buffer.slot is not None:
                return slots[buffer.slot]
            if buffer in tasks.constants:
                return GuardedBuffer.from_address(registers[tasks.constants[buffer]], evaluate_size(buffer.nbytes))
            return GuardedBuffer(evaluate_size(buffer.nbytes))

        last_uses = {buffer: task for task in tasks.tasks for buffer, _ in task.step.addresses}
        live: dict[Buffer, GuardedBuffer] = {}
        for task in tasks.tasks:
            check_deadline(deadline)
            used = {x: live.pop(x) if x in live else get_guarded_buffer(x) for x in dict(task.step.addresses)}
            addresses = [
                used[x].address + evaluate_size(offset) * x.value.dtype.itemsize for x, offset in task.step.addresses
            ]
            if status := _run_task(self, task, addresses, used, deadline):
                raise task.create_error(status)
            live |= {buffer: guarded for buffer, guarded in used.items() if last_uses[buffer] is not task}
        for output in tasks.outputs:
            ffi.memmove(ffi.from_buffer(arrays[output.slot]), slots[output.slot].blocks[0], arrays[output.slot].nbytes)
        return None


def _run_task(
    launch: Launch, task: Task, addresses: Sequence[int], used: Mapping[Buffer, GuardedBuffer], deadline: float | None
) -> int:
    """Run `task` as a one-task list, with `addresses` as its last arguments. Return the kernel's status."""
    frame_registers, kernel = launch.frame.registers, task.code.routine
    pool = launch.variant.tasks.device_context.thread_pool
    assert isinstance(kernel, Kernel)
    arguments = [
        *(frame_registers[base] + frame_registers[offset] for base, offset in task.arguments[: -len(addresses)]),
        *addresses,
    ]
    scratch_bytes = create_size_evaluator(arguments)(round_up(kernel.scratch_bytes, ALIGNMENT))
    scratch, count = GuardedBuffer(scratch_bytes, pool.thread_count), len(arguments)
    registers = [*arguments, 0, *(frame_registers[index] for index in task.extents)]
    record = ffi.cast("krt_kernel", task.code.address), 0, count, *range(count + 1, len(registers))
    tables = {
        "registers": ffi.new("int64_t[]", registers),
        "arguments": ffi.new("krt_argument[]", [(index, count) for index in range(count)]),
        "tasks": ffi.new("krt_task[]", [record]),
        "block": ffi.new("int64_t[]", count),
        "scratch": ffi.cast("char *", scratch.address),
    }
    run = ffi.new("krt_run *", tables | {"task_count": 1, "thread_pool": pool.handle, "scratch_stride": scratch.stride})
    while (status := lib.krt_run_resume(run)) == lib.KRT_PAUSED:
        check_deadline(deadline)
    if not all(guarded.is_intact for guarded in (scratch, *used.values())):
        nodes = ", ".join(map(repr, task.step.origins))
        raise DeviceError(f"the kernel for {task.summary} (node {nodes}) wrote before the start of a buffer")
    return int(status)
