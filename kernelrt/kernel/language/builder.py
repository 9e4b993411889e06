"""Builds one LLVM function: its constants, calls, loops and branches."""

import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import BOOL, INT32, INT64
from kernelrt.errors import ModelError
from kernelrt.kernel.language.memory import LaneRange, Pointer, Variable
from kernelrt.kernel.language.values import Int, Number, Val, get_llvm_type, get_scalar_type, is_real
from kernelrt.kernel.target import Target


class Builder:
    """Emits one function, which returns an int32 status."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._parameters: list[str] = []
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._name_count = 0

    # ---- Text

    def _create_name(self, prefix: str = "%v") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        self.emit(f"{(name := self._create_name())} = {instruction}")
        return name

    def emit_value(self, dtype: np.dtype, lanes: int, instruction: str) -> Val:
        return Val(self, dtype, lanes, self.assign(instruction))

    def finish(self, name: str) -> str:
        """Return the IR text of a module that defines the function as `name`."""
        head = f"define i32 @{name}({', '.join(self._parameters)}) nounwind {{"
        return "\n".join([*self._declarations.values(), head, *self._allocas, *self._lines, "  ret i32 0", "}"])

    # ---- Values

    def add_integer_parameter(self) -> Val:
        self._parameters.append(f"i64 {(name := self._create_name())}")
        return Val(self, INT64, 1, name)

    def add_pointer_parameter(self, dtype: DTypeLike) -> Pointer:
        self._parameters.append(f"ptr {(name := self._create_name())}")
        return Pointer(self, np.dtype(dtype), name)

    def to_pointer(self, address: Val, dtype: DTypeLike) -> Pointer:
        return Pointer(self, np.dtype(dtype), self.assign(f"inttoptr {address} to ptr"))

    def constant(self, scalar: Any, dtype: DTypeLike = INT64) -> Val:
        """Return `scalar` as a constant of `dtype`. A Val is returned unchanged."""
        if isinstance(scalar, Val):
            return scalar
        try:
            array = np.asarray(scalar).astype(dtype)
        except OverflowError:
            raise ModelError(f"the model needs a size of {scalar}, which is too large for {np.dtype(dtype)}") from None
        if is_real(array.dtype):
            text = "0x" + struct.pack(">d", float(array)).hex()
        else:
            text = str(int.from_bytes(array.tobytes(), sys.byteorder, signed=True))
        return Val(self, array.dtype, 1, text, array[()])

    def vector(self, scalars: Sequence[Any], dtype: DTypeLike = INT64) -> Val:
        elements = [self.constant(scalar, dtype) for scalar in scalars]
        text = f"<{', '.join(map(str, elements))}>" if len(elements) > 1 else elements[0].ref
        return Val(self, np.dtype(dtype), len(elements), text)

    def pack(self, scalars: Sequence[Val]) -> Val:
        result = Val(self, scalars[0].dtype, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.emit_value(result.dtype, result.lanes, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def join(self, vectors: Sequence[Val]) -> Val:
        """Concatenate `vectors`, which must have equal lane counts."""
        count, parts = len(vectors) * vectors[0].lanes, list(vectors)
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [a.shuffle(range(min(2 * a.lanes, count)), b) for a, b in pairs]
        return parts[0]

    def unify(self, *operands: Number) -> list[Val]:
        """Convert `operands` to Vals with a common dtype and lane count."""
        typed = [operand for operand in operands if isinstance(operand, Val)]
        dtype, lanes = typed[0].dtype if typed else INT64, max((operand.lanes for operand in typed), default=1)
        assert all(operand.dtype == dtype for operand in typed), [*map(str, typed)]
        return [self.constant(operand, dtype).splat(lanes) for operand in operands]

    def variable(self, initial: Number) -> Variable:
        first = self.constant(initial)
        self._allocas.append(f"  {(name := self._create_name())} = alloca {get_llvm_type(first.dtype, first.lanes)}")
        variable = Variable(self, first.dtype, first.lanes, name)
        variable.set(first)
        return variable

    def call(
        self, name: str, result: tuple[np.dtype, int] | None, *arguments: Any, overloads: Sequence[Any] = ()
    ) -> Any:
        """Call the intrinsic or routine `name`, whose `result` is (dtype, lanes) or None for void.

        The types of `overloads` are appended to `name`, as LLVM requires for an overloaded intrinsic.
        """

        def mangle_type(item: Val | str) -> str:
            if isinstance(item, str):
                return item
            scalar = f"f{8 * item.dtype.itemsize}" if is_real(item.dtype) else get_scalar_type(item.dtype)
            return scalar if item.lanes == 1 else f"v{item.lanes}{scalar}"

        name = ".".join([name, *map(mangle_type, overloads)])
        texts = [str(self.constant(argument) if isinstance(argument, int) else argument) for argument in arguments]
        types = [text[: text.index(">") + 1] if text.startswith("<") else text.split()[0] for text in texts]
        return_type = "void" if result is None else get_llvm_type(*result)
        self._declarations[name] = f"declare {return_type} @{name}({', '.join(types)})"
        text = f"call {return_type} @{name}({', '.join(texts)})"
        return self.emit(text) if result is None else self.emit_value(*result, text)

    def intrinsic(self, name: str, *operands: Number) -> Val:
        """Call the intrinsic `llvm.<name>`, whose `operands` and result all have the same type."""
        unified = self.unify(*operands)
        return self.call(f"llvm.{name}", (unified[0].dtype, unified[0].lanes), *unified, overloads=unified[:1])

    def fma(self, a: Number, b: Number, c: Number) -> Val:
        """Return a * b + c, rounded once if the target has a fused multiply-add."""
        x, y, z = self.unify(a, b, c)
        return self.intrinsic("fmuladd", x, y, z) if is_real(x.dtype) else x * y + z

    def select(self, condition: Val | bool, a: Number, b: Number) -> Val:
        condition, (x, y) = self.constant(condition, BOOL), self.unify(a, b)
        lanes = max(condition.lanes, x.lanes)
        return self.emit_value(x.dtype, lanes, f"select {condition}, {x.splat(lanes)}, {y.splat(lanes)}")

    def maximum(self, a: Any, b: Any) -> Any:
        """Return the elementwise maximum; NaN in either operand propagates."""
        return self._select_extremum(a, b, max, Val.__gt__)

    def minimum(self, a: Any, b: Any) -> Any:
        return self._select_extremum(a, b, min, Val.__lt__)

    def _select_extremum(
        self, a: Number, b: Number, python_function: Callable[..., Any], compare: Callable[[Val, Val], Val]
    ) -> Number:
        if not isinstance(a, Val) and not isinstance(b, Val):
            return python_function(a, b)
        x, y = self.unify(a, b)
        if y.literal is not None:
            x, y = y, x
        result = self.select(compare(x, y), x, y)  # This is one instruction, and propagates a NaN in y.
        may_be_nan = is_real(x.dtype) and (x.literal is None or np.isnan(x.literal))
        return self.select(x.ne(x), x, result) if may_be_nan else result

    def floordiv(self, a: Int, b: Int) -> Int:
        """Return a // b with the semantics of sizes: rounded down, and 0 if `b` is 0."""
        if isinstance(b, int) and b > 0:
            return a // b if isinstance(a, int) else self.select(a < 0, a - (b - 1), a) // b
        x, y = self.unify(a, b)
        divisor = self.select(y.eq(0), 1, y)
        inexact = (x % divisor).ne(0) & ((x ^ divisor) < 0)
        return self.select(y.eq(0), 0, x // divisor - inexact.astype(INT64))

    # ---- Control

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")

    @contextmanager
    def when(self, condition: Val | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        then, after = self._create_name("then"), self._create_name("after")
        self.emit(f"br {self.constant(condition, BOOL)}, label %{then}, label %{after}")
        self._start_block(then)
        yield
        self.emit(f"br label %{after}")
        self._start_block(after)

    def emit_return(self, status: int | Val = 0) -> None:
        """Emit a return from the function, with `status` as its result."""
        self.emit(f"ret {self.constant(status, INT32)}")
        self._start_block(self._create_name("unreachable"))

    @contextmanager
    def loop_while(self, condition: Callable[[], Val]) -> Iterator[None]:
        """Emit the body of the `with` block in a loop that runs while `condition()` is true."""
        body, after = self._create_name("loop"), self._create_name("after")
        self.emit(f"br {condition()}, label %{body}, label %{after}")
        self._start_block(body)
        yield
        self.emit(f"br {condition()}, label %{body}, label %{after}")
        self._start_block(after)

    def range(self, start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Int]:
        """Emit a counted loop: the body of `for i in k.range(n)` is emitted once. Never `break` out of it."""
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop <= start + step:
            yield from range(start, stop, step)
            return
        index = self.variable(start)
        with self.loop_while(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def ndindex(self, extents: Sequence[Int]) -> Iterator[tuple[Int, ...]]:
        """Emit nested loops over `extents`, the first outermost, and yield their indices."""
        if not extents:
            yield ()
            return
        for index in self.range(extents[0]):
            yield from ((index, *inner_indices) for inner_indices in self.ndindex(extents[1:]))

    def iterate_lanes(self, start: Int, count: Int, widths: Sequence[int]) -> Iterator[LaneRange]:
        """Emit loops over `count` positions from `start`, and yield the LaneRange of each vector.

        `widths` are the lane counts to use, widest first. The remainder uses masked vectors of the last width.
        """
        *wider_widths, min_width = widths
        for lanes in [*wider_widths, min_width] if isinstance(count, int) or not wider_widths else wider_widths:
            full_count = count // lanes * lanes
            for offset in self.range(0, full_count, lanes):
                yield LaneRange(start + offset, lanes)
            start, count = start + full_count, count - full_count
        for offset in self.range(0, count, min_width) if min_width > 1 or wider_widths else ():
            yield LaneRange(
                start + offset, min_width, self.create_lane_mask(count - offset, min_width) if min_width > 1 else None
            )

    def create_lane_mask(self, count: Int, lanes: int) -> Val:
        """Return a mask of `lanes` lanes whose first `count` are true. A run-time `count` must fit in int32."""
        if isinstance(count, int):
            return self.vector([lane < count for lane in range(lanes)], BOOL)
        return self.vector(range(lanes), INT32) < count.astype(INT32)

    def unravel_index(self, index: Int, extents: Sequence[Int]) -> list[Int]:
        """Convert the flat `index` to one coordinate for each of `extents`, in row-major order."""
        if len(extents) > 1 and isinstance(extents[0], int) and extents[0] == 1:
            return [0, *self.unravel_index(index, extents[1:])]
        result = []
        for extent in extents[:0:-1]:
            quotient = index // extent
            result.append(index - quotient * extent)
            index = quotient
        return [index, *reversed(result)][: len(extents)]

    def ravel_multi_index(self, coordinates: Sequence[Int], extents: Sequence[Int]) -> Int:
        index: Int = 0
        for coordinate, extent in zip(coordinates, extents, strict=True):
            index = index * extent + coordinate
        return index

    def iterate_coordinates(self, start: Int, stop: Int, extents: Sequence[Int]) -> Iterator[list[Int]]:
        """Emit a loop over the flat indices in [`start`, `stop`), and yield their coordinates within `extents`.

        It divides only when the last coordinate wraps.
        """
        if len(extents) <= 1:
            yield from ([index][: len(extents)] for index in self.range(start, stop if extents else start + 1))
            return
        position = self.variable(start)
        with self.loop_while(lambda: position.get() < stop):
            *outer, first = self.unravel_index(position.get(), extents)
            end = self.minimum(extents[-1], first + (stop - position.get()))
            position.set(position.get() + (end - first))
            for index in self.range(first, end):
                yield [*outer, index]
