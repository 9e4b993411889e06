"""Scalars and vectors, with ordinary operators."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import BOOL, FLOAT32, FLOAT64, INT32

if TYPE_CHECKING:
    from kernelrt.kernel.language.builder import Builder


def get_scalar_type(dtype: np.dtype) -> str:
    """Return the LLVM scalar type of `dtype`. A type without portable arithmetic, such as float16, is an integer."""
    return {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"


def get_llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    return get_scalar_type(dtype) if lanes == 1 else f"<{lanes} x {get_scalar_type(dtype)}>"


def is_real(dtype: np.dtype) -> bool:
    """Return whether the language does floating-point arithmetic in `dtype`."""
    return dtype in (FLOAT32, FLOAT64)


def _define_arithmetic(
    real: str, signed: str, unsigned: str = "", neutral: int | None = None
) -> tuple[Callable[..., Val], ...]:
    def apply(a: Val, b: Number, swapped: bool = False) -> Val:
        if isinstance(b, int) and b == neutral and not is_real(a.dtype) and (not swapped or signed in ("add", "mul")):
            return a
        x, y = a.k.unify(*((b, a) if swapped else (a, b)))
        opcode = real if is_real(x.dtype) else signed if x.dtype.kind == "i" else unsigned or signed
        return a.k.emit_value(x.dtype, x.lanes, f"{opcode} {x}, {y.ref}")

    return apply, lambda a, b: apply(a, b, swapped=True)


def _define_comparison(real: str, relation: str) -> Callable[[Val, Number], Val]:
    def compare(a: Val, b: Number) -> Val:
        x, y = a.k.unify(a, b)
        sign = "" if relation in ("eq", "ne") else "s" if x.dtype.kind == "i" else "u"
        opcode = f"fcmp {real}" if is_real(x.dtype) else f"icmp {sign}{relation}"
        return a.k.emit_value(BOOL, x.lanes, f"{opcode} {x}, {y.ref}")

    return compare


@attrs.frozen(eq=False)
class Val:
    """A scalar or a vector in the emitted code.

    `//` and `%` round toward zero, as the hardware does. The methods `eq` and `ne` replace `==` and `!=`.
    """

    k: Builder
    dtype: np.dtype
    lanes: int
    ref: str
    literal: Any = None
    """The value of every lane, if this is a constant."""

    __array_ufunc__ = None

    def __str__(self) -> str:
        return f"{get_llvm_type(self.dtype, self.lanes)} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a Val has no truth value while the kernel is being emitted; use `with k.when(...)`")

    __add__, __radd__ = _define_arithmetic("fadd", "add", neutral=0)
    __sub__, __rsub__ = _define_arithmetic("fsub", "sub", neutral=0)
    __mul__, __rmul__ = _define_arithmetic("fmul", "mul", neutral=1)
    __truediv__, __rtruediv__ = _define_arithmetic("fdiv", "sdiv", "udiv", neutral=1)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __mod__, __rmod__ = _define_arithmetic("frem", "srem", "urem")
    __and__, __rand__ = _define_arithmetic("", "and")
    __or__, __ror__ = _define_arithmetic("", "or")
    __xor__, __rxor__ = _define_arithmetic("", "xor")
    __lshift__, __rlshift__ = _define_arithmetic("", "shl", neutral=0)
    __rshift__, __rrshift__ = _define_arithmetic("", "ashr", "lshr", neutral=0)
    __lt__, __le__ = _define_comparison("olt", "lt"), _define_comparison("ole", "le")
    __gt__, __ge__ = _define_comparison("ogt", "gt"), _define_comparison("oge", "ge")
    eq, ne = _define_comparison("oeq", "eq"), _define_comparison("une", "ne")

    def __neg__(self) -> Val:
        return self.k.emit_value(self.dtype, self.lanes, f"fneg {self}") if is_real(self.dtype) else 0 - self

    def __invert__(self) -> Val:
        return self ^ self.k.constant(np.invert(np.zeros((), self.dtype)), self.dtype)

    def __abs__(self) -> Val:
        return self.k.intrinsic("fabs", self) if is_real(self.dtype) else self.k.select(self < 0, -self, self)

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"splat to {lanes} lanes requires a scalar, got {self}"
        if self.literal is not None:
            return Val(self.k, self.dtype, lanes, f"splat ({self})", self.literal)
        first = self.k.emit_value(
            self.dtype, lanes, f"insertelement {get_llvm_type(self.dtype, lanes)} poison, {self}, i32 0"
        )
        return self.k.emit_value(self.dtype, lanes, f"shufflevector {first}, {first}, <{lanes} x i32> zeroinitializer")

    def __getitem__(self, lane: int) -> Val:
        return self if self.lanes == 1 else self.k.emit_value(self.dtype, 1, f"extractelement {self}, i32 {lane}")

    def shuffle(self, indices: Sequence[int], other: Val | None = None) -> Val:
        """Return the lanes at `indices` of the concatenation of this vector and `other`."""
        if len(indices) == 1 and other is None:
            return self[indices[0]]
        second = self if other is None else other
        return self.k.emit_value(
            self.dtype, len(indices), f"shufflevector {self}, {second}, {self.k.vector(indices, INT32)}"
        )

    def split(self, lanes: int) -> list[Val]:
        return (
            [self] if lanes == self.lanes else [self.shuffle(range(i, i + lanes)) for i in range(0, self.lanes, lanes)]
        )

    def reduce(self, combine: Callable[[Val, Val], Val], lanes: int = 1) -> Val:
        """Combine the two halves of the vector with `combine` repeatedly, until `lanes` lanes remain."""
        result = self
        while result.lanes > lanes:
            result = combine(*result.split(result.lanes // 2))
        return result

    def any(self) -> Val:
        return self if self.lanes == 1 else self.k.call("llvm.vector.reduce.or", (BOOL, 1), self, overloads=[self])

    def view(self, dtype: DTypeLike) -> Val:
        """Reinterpret the bits as `dtype`."""
        dtype = np.dtype(dtype)
        source = self.astype(np.uint8) if self.dtype == BOOL else self
        if dtype == BOOL:
            return source.view(np.uint8).ne(0)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.emit_value(dtype, lanes, f"bitcast {source} to {get_llvm_type(dtype, lanes)}")

    def astype(self, dtype: DTypeLike) -> Val:
        """Convert to `dtype` as C does. A float outside an integer's range gives an unspecified value, as in NumPy."""
        source, dtype = self.dtype, np.dtype(dtype)
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.ne(0)
        widens = dtype.itemsize > source.itemsize or source == BOOL
        if is_real(source) and not is_real(dtype):
            if dtype.itemsize < 4:
                return self.astype(INT32).astype(dtype)
            converted = self._convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
            return self.k.emit_value(dtype, self.lanes, f"freeze {converted}")
        if is_real(source):
            return self._convert("fpext" if widens else "fptrunc", dtype)
        if is_real(dtype):
            return self._convert("sitofp" if source.kind == "i" else "uitofp", dtype)
        if widens:
            return self._convert("sext" if source.kind == "i" else "zext", dtype)
        return self._convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def _convert(self, opcode: str, dtype: np.dtype) -> Val:
        return self.k.emit_value(dtype, self.lanes, f"{opcode} {self} to {get_llvm_type(dtype, self.lanes)}")


type Int = Val | int
type Number = Val | float
