"""Pointers, variables, and the ranges of positions that vectors cover."""

from typing import TYPE_CHECKING

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import BOOL, INT32, INT64
from kernelrt.kernel.language.values import Int, Number, Val, get_llvm_type, is_real

if TYPE_CHECKING:
    from kernelrt.kernel.language.builder import Builder

CACHE_LINE = 64

MAX_SHUFFLED_STRIDE = 4
"""Up to this stride, loading full vectors and shuffling them is faster than loading each element."""


@attrs.frozen(eq=False)
class LaneRange:
    """Consecutive positions along an axis, one per lane. `mask` disables the lanes past the end of the axis."""

    start: Int
    lanes: int = 1
    mask: Val | None = None


@attrs.frozen(eq=False)
class Pointer:
    """A typed address. Offsets that are added to it count elements, and no alignment is required."""

    k: Builder
    dtype: np.dtype
    ref: str

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _storage_dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(self.k, self.dtype, self._emit_element_address(self.k.constant(offset)))

    def _emit_element_address(self, offset: Val) -> str:
        return self.k.assign(f"getelementptr {get_llvm_type(self._storage_dtype)}, {self}, {offset}")

    def view(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.k, np.dtype(dtype), self.ref)

    def replace_if(self, condition: Val, other: Pointer) -> Pointer:
        """Return `other` if `condition` is true at run time, and otherwise this pointer."""
        return Pointer(self.k, self.dtype, self.k.assign(f"select {condition}, {other}, {self}"))

    def to_integer(self) -> Val:
        return self.k.emit_value(INT64, 1, f"ptrtoint {self} to i64")

    def load(self, lanes: int = 1, mask: Val | None = None) -> Val:
        """Load `lanes` consecutive elements. Lanes that `mask` disables are zero, and their memory is not accessed."""
        if mask is not None:
            return self._emit_masked_load("load", "p0", str(self), lanes, mask)
        loaded = self.k.emit_value(
            self._storage_dtype, lanes, f"load {get_llvm_type(self._storage_dtype, lanes)}, {self}, align 1"
        )
        return loaded.astype(self.dtype)

    def gather(self, offsets: Val, mask: Val | None = None) -> Val:
        lanes = offsets.lanes
        if lanes == 1:
            return (self + offsets).load()
        mask = self.k.constant(True, BOOL).splat(lanes) if mask is None else mask
        return self._emit_masked_load(
            "gather", f"v{lanes}p0", f"<{lanes} x ptr> {self._emit_element_address(offsets)}", lanes, mask
        )

    def _emit_masked_load(self, kind: str, suffix: str, address: str, lanes: int, mask: Val) -> Val:
        zeros = self.k.constant(0, self._storage_dtype).splat(lanes)
        loaded = self.k.call(
            f"llvm.masked.{kind}", (self._storage_dtype, lanes), address, mask, zeros, overloads=[zeros, suffix]
        )
        return loaded.astype(self.dtype)

    def store(self, value: Number, mask: Val | None = None) -> None:
        stored = self.k.constant(value, self.dtype).astype(self._storage_dtype)
        if mask is None:
            self.k.emit(f"store {stored}, {self}, align 1")
            return
        if self.k.target.has_feature("avx512f") and not is_real(self.dtype):
            # If LLVM can prove that only one lane is enabled, it drops the store's truncation and writes past
            # the element. This always-true run-time condition hides the mask from it.
            mask &= self.to_integer().ne(0)
        self.k.call("llvm.masked.store", None, stored, self, mask, overloads=[stored, "p0"])

    def scatter(self, offsets: Val, value: Val, mask: Val | None = None) -> None:
        lanes, stored = offsets.lanes, value.astype(self._storage_dtype).splat(offsets.lanes)
        mask = self.k.constant(True, BOOL).splat(lanes) if mask is None else mask
        addresses = f"<{lanes} x ptr> {self._emit_element_address(offsets)}"
        self.k.call("llvm.masked.scatter", None, stored, addresses, mask, overloads=[stored, f"v{lanes}p0"])

    def load_strided(self, stride: Int, lanes: int, mask: Val | None = None) -> Val:
        if lanes == 1 or (isinstance(stride, int) and stride == 1):
            return self.load(lanes, mask)
        if mask is not None:
            return self.gather(self.k.vector(range(lanes)) * stride, mask)
        if isinstance(stride, int) and 0 < abs(stride) <= MAX_SHUFFLED_STRIDE <= lanes:
            return self._load_and_shuffle([lane * stride for lane in range(lanes)])
        return self.k.pack([(self + lane * stride).load() for lane in range(lanes)])  # This is faster than a gather.

    def _load_and_shuffle(self, offsets: list[int]) -> Val:
        """Load the elements at `offsets` with full vectors that cover exactly their range, followed by a shuffle."""
        lanes, low, end = len(offsets), min(offsets), max(offsets) + 1
        starts = [min(start, end - lanes) for start in range(low, end, lanes)]
        lane_by_offset = {start + lane: i * lanes + lane for i, start in enumerate(starts) for lane in range(lanes)}
        return self.k.join([(self + start).load(lanes) for start in starts]).shuffle(
            [lane_by_offset[offset] for offset in offsets]
        )

    def store_strided(self, stride: Int, value: Val, mask: Val | None = None) -> None:
        if value.lanes == 1 or (isinstance(stride, int) and stride == 1):
            self.store(value, mask)
        elif mask is not None:
            self.scatter(self.k.vector(range(value.lanes)) * stride, value, mask)
        else:
            for lane in range(value.lanes):
                (self + lane * stride).store(value[lane])

    def prefetch(self, level: int = 1) -> None:
        """Prefetch this address's cache line into the cache of `level`. The address need not be valid."""
        hints = (self.k.constant(hint, INT32) for hint in (0, 4 - level, 1))
        self.k.call("llvm.prefetch", None, self, *hints, overloads=["p0"])


@attrs.frozen(eq=False)
class Variable:
    """A mutable value that loops and branches can assign. LLVM promotes it to a register."""

    k: Builder
    dtype: np.dtype
    lanes: int
    ref: str

    def get(self) -> Val:
        return self.k.emit_value(
            self.dtype, self.lanes, f"load {get_llvm_type(self.dtype, self.lanes)}, ptr {self.ref}"
        )

    def set(self, value: Number) -> None:
        self.k.emit(f"store {self.k.constant(value, self.dtype).splat(self.lanes)}, ptr {self.ref}")
