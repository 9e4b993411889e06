"""Builds the table of integer operations that the C core interprets at bind."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from kernelrt.errors import ModelError
from kernelrt.graph import sizes
from kernelrt.graph.shape_constraints import Guard
from kernelrt.graph.sizes import Interpreter, Symbol
from kernelrt.native import lib

GUARD_OPCODES = {"==": lib.KRT_REQUIRE_EQUAL, "!=": lib.KRT_REQUIRE_UNEQUAL, ">=": lib.KRT_REQUIRE_AT_LEAST}

CONSTANT_FOLDERS: dict[int, Callable[[int, int], Any]] = {
    lib.KRT_FLOOR_DIVIDE: sizes.floordiv,
    lib.KRT_MINIMUM: min,
    lib.KRT_MAXIMUM: max,
}


@attrs.frozen(eq=False)
class Register:
    table: BindTable
    index: int

    def __add__(self, other: BindOperand) -> BindOperand:
        return self if other == 0 else self.table.emit_operation(lib.KRT_ADD, self, other)

    def __mul__(self, other: BindOperand) -> BindOperand:
        return self if other == 1 else self.table.emit_operation(lib.KRT_MULTIPLY, self, other)

    __radd__, __rmul__ = __add__, __mul__


type BindOperand = Register | int


class BindTable:
    """The instructions and initial register values that the C core interprets at bind.

    The first registers hold the addresses that each run supplies, and the symbols follow them.
    """

    def __init__(self, external_count: int, symbol_count: int) -> None:
        self.external_count = external_count
        self.initial_values = [0] * (external_count + symbol_count)
        self.instructions: list[tuple[int, int, int, int]] = []
        self._constants: dict[int, int] = {}
        self._results: dict[tuple[int, int, int], Register] = {}
        self.operations = tuple(functools.partial(self.emit_operation, opcode) for opcode in CONSTANT_FOLDERS)
        self.emit_size = Interpreter(self._get_symbol_register, self.operations)

    def _get_symbol_register(self, symbol: Symbol) -> Register:
        return Register(self, self.external_count + symbol.index)

    def reserve_register(self, initial_value: int = 0) -> int:
        """Add a register that holds `initial_value`, and return its index."""
        self.initial_values.append(initial_value)
        return len(self.initial_values) - 1

    def get_register_index(self, operand: BindOperand) -> int:
        """Return the index of the register that holds `operand`, adding one for a new constant."""
        if isinstance(operand, Register):
            return operand.index
        if operand not in self._constants:
            if abs(operand) >= 1 << 63:
                raise ModelError(f"the model needs a size of {operand}, which is too large for int64")
            self._constants[operand] = self.reserve_register(operand)
        return self._constants[operand]

    def emit_operation(self, opcode: int, left: BindOperand, right: BindOperand) -> BindOperand:
        if isinstance(left, int) and isinstance(right, int):
            return CONSTANT_FOLDERS[opcode](left, right)
        key = opcode, self.get_register_index(left), self.get_register_index(right)
        if key not in self._results:
            self._results[key] = Register(self, self.reserve_register())
            self.instructions.append((opcode, self._results[key].index, *key[1:]))
        return self._results[key]

    def emit_maximum(self, left: BindOperand, right: BindOperand) -> BindOperand:
        """Return the maximum of `left` and `right`, which must not be negative."""
        return right if left == 0 or left is right else self.emit_operation(lib.KRT_MAXIMUM, left, right)

    def emit_guard(self, guard: Guard) -> None:
        self.instructions.append(
            (
                GUARD_OPCODES[guard.relation],
                0,
                self.get_register_index(self.emit_size(guard.size)),
                self.get_register_index(0),
            )
        )
