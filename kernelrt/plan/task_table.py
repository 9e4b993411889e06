"""The tables that the C core executes for one segment."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kernelrt.errors import DeviceError, Error, InputError
from kernelrt.native import Handle, ffi, get_array_address
from kernelrt.plan.code import Code
from kernelrt.plan.status import CALLBACK_ERROR_BASE, FAILED_REQUIREMENT_BASE, create_callback_error

ALIGNMENT = 64
"""The alignment of buffers in bytes: the size of a cache line and of the widest vector."""

RNG_STATE_SLOT = -1
"""The input slot of the random operators' state: two uint64, the program's seed and the index of the run."""


@attrs.frozen(eq=False, kw_only=True)
class KernelTask:
    """One kernel launch."""

    code: Code
    arguments: Sequence[tuple[int, int]]
    """For each argument, the indices of the two registers whose sum it is."""
    extents: tuple[int, int, int]
    """The indices of the registers that hold the chunk count, the cycles and the chunks per phase."""
    label: str
    checked_nodes: Sequence[str]
    """The names of the nodes whose indices or callbacks can fail the task."""
    error_messages: Mapping[int, str]
    """The message of each requirement, by its status less FAILED_REQUIREMENT_BASE."""

    def create_error(self, status: int) -> Error:
        """Return the error for the kernel's nonzero `status`."""
        nodes = f"node {' or '.join(map(repr, self.checked_nodes))}"
        if status >= CALLBACK_ERROR_BASE:
            return create_callback_error(status, nodes)
        if status >= FAILED_REQUIREMENT_BASE:
            return DeviceError(self.error_messages[status - FAILED_REQUIREMENT_BASE])
        return InputError(f"{nodes} was given an index outside its tensor")


@attrs.frozen
class Output:
    slot: int
    dtype: np.dtype
    shape: tuple[int, ...]
    """The index of the register that holds each size."""


class NativeTables(NamedTuple):
    """A loaded task table as the C core reads it."""

    instructions: Handle
    tasks: Handle
    arguments: Handle
    registers: list[int]


@attrs.define(eq=False, kw_only=True)
class TaskTable:
    """A segment's tasks and bind table. A run supplies the addresses of `input_slots`, then those of `outputs`."""

    tasks: Sequence[KernelTask]
    input_slots: Sequence[int]
    outputs: Sequence[Output]
    instructions: Sequence[tuple[int, int, int, int]]
    guard_instruction_count: int
    """The number of leading instructions that check guards."""
    registers: Sequence[int]
    constant_registers: Sequence[int]
    """The register index of each constant's address. The next three fields are register indices too."""
    arena_base: int
    arena_bytes: int
    scratch_bytes: int
    overwrites_inputs: bool
    has_collectives: bool
    constant_arrays: Sequence[np.ndarray] | None = None
    """The constants in their final layouts, once they are loaded."""

    @property
    def external_count(self) -> int:
        return len(self.input_slots) + len(self.outputs)

    @functools.cached_property
    def native(self) -> NativeTables:
        assert self.constant_arrays is not None
        registers = list(self.registers)
        for register, array in zip(self.constant_registers, self.constant_arrays, strict=True):
            registers[register] = get_array_address(array)
        argument_offsets = itertools.accumulate((len(task.arguments) for task in self.tasks), initial=0)
        records = [
            (ffi.cast("krt_kernel", task.code.address), argument_offset, len(task.arguments), *task.extents)
            for task, argument_offset in zip(self.tasks, argument_offsets, strict=False)
        ]
        arguments = ffi.new("krt_argument[]", [argument for task in self.tasks for argument in task.arguments])
        instructions = ffi.new("krt_instruction[]", self.instructions)
        return NativeTables(instructions, ffi.new("krt_task[]", records), arguments, registers)

    def check_capacity(self, symbols: Sequence[int]) -> None:
        """Raise OutOfMemoryError if a run with `symbols` exceeds a limit of the device other than its pool's size."""

    def list_temporaries(self, symbols: Sequence[int]) -> Iterable[tuple[int, str]]:
        """Return the byte count and a description of each arena buffer, for an error message, if they are known."""
        return ()
