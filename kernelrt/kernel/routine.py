"""The units of compilation: routines, and the subclass of them, kernels, that tasks run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from kernelrt.dtypes import INT32, INT64, UINT8
from kernelrt.errors import UnsupportedError
from kernelrt.graph.core.value import Primitive
from kernelrt.graph.fusion.fused_step import Access, Work
from kernelrt.graph.sizes import Atom, Expr, Interpreter, Size, Symbol, map_sizes
from kernelrt.kernel.language import Builder, Int, Pointer, Val
from kernelrt.kernel.target import Target

BAD_INDEX = 1
"""The status code of a kernel that received an index outside its tensor."""


CHUNK_CYCLES = 10_000
"""The target duration of a chunk: long enough to amortise claiming it, short enough to balance the workers."""


@attrs.frozen
class Routine:
    """A function that is described entirely by its fields. Equal routines are compiled once."""

    target: Target

    @property
    def callees(self) -> Sequence[Routine]:
        """The routines that `emit` calls."""
        return ()

    @property
    def imports(self) -> Mapping[str, Any]:
        """The cffi functions that `emit` calls by name. They are linked at load, so cached code has no address."""
        return {}

    def emit(self, k: Builder) -> None:
        """Declare the parameters and emit the body."""
        raise NotImplementedError

    def call(self, k: Builder, callee: Routine, *arguments: Any) -> Val:
        return k.call(f"callee{self.callees.index(callee)}", (INT32, 1), *arguments)


@attrs.frozen(eq=False)
class KernelInvocation:
    """The builder and the run-time arguments that a kernel uses to emit one chunk."""

    k: Builder
    chunk: Val
    scratch: Pointer
    arguments: Pointer
    size: Callable[[Size], Int]
    """Emits the value of a size. Each call emits the arithmetic again, so call it where it dominates every use."""
    first_address_index: int

    def get_next_streamed_operand(self) -> tuple[Pointer, Val]:
        """Return the address and the byte count of the next task's streamed operand."""
        return self.get_address(-2, UINT8), (self.arguments + (self.first_address_index - 1)).load()

    def get_address(self, index: int, dtype: np.dtype) -> Pointer:
        return self.k.to_pointer((self.arguments + (self.first_address_index + index)).load(), dtype)


@attrs.frozen
class Kernel(Routine):
    """The code of one fused step.

    Its argument array holds its symbols, its `bind_time_sizes`, the address and byte count of the next task's streamed
    operand if it has a `streamed_operand`, and then its tensors' addresses.
    """

    priority: ClassVar[int] = 0
    """Among the kernels that apply to a fused step, one with the highest priority is chosen."""

    work: Work
    symbol_count: int
    thread_count: int
    """It may affect how the outputs are divided into chunks, but never the order in which a sum is added."""

    @property
    def is_applicable(self) -> bool:
        """Whether this kernel should run the fused step, instead of a more general kernel."""
        return True

    @property
    def chunk_count(self) -> Size:
        raise NotImplementedError

    @property
    def cycles(self) -> Size:
        """The estimated cycle count on one core."""
        raise NotImplementedError

    @property
    def chunks_per_phase(self) -> Size:
        """If nonzero, the chunks run in phases of this many.

        Each phase waits for the previous one, and all chunks share one scratch buffer.
        """
        return 0

    @property
    def scratch_bytes(self) -> Size:
        """The size of each worker's scratch buffer, which is aligned to a cache line."""
        return 0

    @property
    def bind_time_sizes(self) -> Sequence[Size]:
        """Sizes that require divisions, and are therefore computed once at bind instead of by every chunk."""
        return ()

    @property
    def streamed_operand(self) -> Access | None:
        """A large operand that the threads read sequentially, each either a part of it or all of it.

        A kernel that has one receives the address of the next task's, so that it can prefetch that as it ends.
        """
        return None

    def emit_chunk(self, call: KernelInvocation) -> None:
        raise NotImplementedError

    def emit(self, k: Builder) -> None:
        arguments = k.add_pointer_parameter(INT64)
        chunk = k.add_integer_parameter()
        scratch = k.add_pointer_parameter(UINT8)
        symbols = [(arguments + index).load() for index in range(self.symbol_count)]

        argument_indices = {
            emit_size: self.symbol_count + index for index, emit_size in enumerate(self.bind_time_sizes)
        }

        def emit_size(size: Size) -> Int:
            if size in argument_indices and not isinstance(size, int):
                return (arguments + argument_indices[size]).load()
            return Interpreter(lambda symbol: symbols[symbol.index], (k.floordiv, k.minimum, k.maximum))(size)

        self.emit_chunk(
            KernelInvocation(
                k,
                chunk,
                scratch,
                arguments,
                emit_size,
                self.symbol_count + len(self.bind_time_sizes) + 2 * bool(self.streamed_operand),
            )
        )


KERNELS: dict[type[Primitive] | None, list[type[Kernel]]] = {}


def kernel_for[KernelType: type[Kernel]](anchor: type[Primitive] | None) -> Callable[[KernelType], KernelType]:
    """Register a kernel for steps whose anchor has type `anchor`. One that does not always apply is tried first."""

    def register(kernel: KernelType) -> KernelType:
        kernel_types = KERNELS.setdefault(anchor, [])
        kernel_types.insert(len(kernel_types) if kernel.is_applicable is Kernel.is_applicable else 0, kernel)
        kernel_types.sort(key=lambda kernel_type: -kernel_type.priority)
        return kernel

    return register


class _SymbolRenamer(Interpreter):
    """Numbers atoms in order of appearance, so that steps which differ only in their symbols share a kernel."""

    def __init__(self) -> None:
        super().__init__(Expr.from_atom)
        self.atoms: dict[Atom, Expr] = {}

    def evaluate_atom(self, atom: Atom) -> Expr:
        return self.atoms.setdefault(atom, Expr.from_atom(Symbol(len(self.atoms), signed=atom.bounds[0] < 0)))


def choose_kernel(work: Work, target: Target, thread_count: int) -> tuple[Kernel, list[Expr]]:
    """Return the kernel for `work`, and the expression to pass for each of its symbols."""
    renamer = _SymbolRenamer()
    canonical_work = map_sizes(work, renamer)
    kernel = _find_applicable_kernel(target, canonical_work, len(renamer.atoms), thread_count)
    return kernel, [*map(Expr.from_atom, renamer.atoms)]


@functools.lru_cache(maxsize=256)
def _find_applicable_kernel(target: Target, work: Work, symbol_count: int, thread_count: int) -> Kernel:
    """Return the first applicable kernel. It is cached, so that equal fused steps compute their blocking once."""
    for kernel_type in KERNELS.get(None if work.anchor is None else type(work.anchor), ()):
        if (kernel := kernel_type(target, work, symbol_count, thread_count)).is_applicable:
            return kernel
    raise UnsupportedError(f"there is no kernel for {work.anchor}")
