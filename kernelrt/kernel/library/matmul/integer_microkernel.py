"""The integer dot product: each 32-bit lane sums the products of the 8- or 16-bit integers in two words."""

import enum
from collections.abc import Callable

import attrs
import numpy as np

from kernelrt.dtypes import INT8, INT16, INT32, UINT8
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.sizes import ceildiv
from kernelrt.kernel.language import Val
from kernelrt.kernel.library.matmul.microkernel import Tile
from kernelrt.kernel.library.matmul.panel_packing import pack_panels
from kernelrt.kernel.target import Target

MAX_PAIR_SUM = 128
"""Two same-sign weights whose sum is at most this, times quantised inputs up to 255, stay within int16."""


class DotForm(enum.Enum):
    """The instruction sequences for a dot product, fastest first. Each is exact where `choose` selects it."""

    QUADS = "four uint8 by four int8 in one instruction"
    SMALL_QUADS = "the same through pairs that saturate in int16"
    PAIRS = "two int16 by two int16"

    @staticmethod
    def choose(target: Target, read_weights: Callable[[], np.ndarray] | None) -> DotForm:
        """Return the fastest exact form. `read_weights` returns the [..., K, columns] weights if they are constant."""
        if target.has_feature("avx512vnni") or (target.has_feature("avxvnni") and target.vector_bytes == 32):
            return DotForm.QUADS
        return (
            DotForm.SMALL_QUADS
            if _is_x86(target) and read_weights and _has_small_pair_sums(read_weights())
            else DotForm.PAIRS
        )


def count_elements_per_word(dtype: np.dtype) -> int:
    """Return how many `dtype` elements fit in a 32-bit word, or 1 if an element is larger."""
    return max(INT32.itemsize // dtype.itemsize, 1)


def pack_word_panels(matrices: Value, width: int) -> Value:
    """Pack `matrices` [batch, K, columns] as [batch, panel, word of K, width × elements per word]."""
    (batch, reduction_size, column_count), elements_per_word = matrices.shape, count_elements_per_word(matrices.dtype)
    word_count = ceildiv(reduction_size, elements_per_word)
    by_word = F.pad_axis(matrices, 1, 0, word_count * elements_per_word - reduction_size).reshape(
        batch, word_count, elements_per_word, column_count
    )
    return pack_panels(
        by_word.T.reshape(batch, word_count, column_count * elements_per_word), width * elements_per_word
    )


def unpack_word_panels(panels: np.ndarray) -> np.ndarray:
    """Invert `pack_word_panels`, without removing its padding."""
    (batch, panel_count, word_count, length), elements_per_word = panels.shape, count_elements_per_word(panels.dtype)
    by_word = panels.reshape(batch, panel_count, word_count, length // elements_per_word, elements_per_word).transpose(
        0, 2, 4, 1, 3
    )
    return by_word.reshape(batch, word_count * elements_per_word, panel_count * length // elements_per_word)


def _is_x86(target: Target) -> bool:
    return target.triple.startswith("x86_64")


def _has_small_pair_sums(weights: np.ndarray) -> bool:
    odd = weights[..., 1::2, :]
    pairs = weights[..., : 2 * odd.shape[-2] : 2, :].astype(INT16) + odd  # Opposite signs cannot overflow.
    return bool(np.abs(pairs).max(initial=0) <= MAX_PAIR_SUM)


def _call_x86_intrinsic(name: str, result: np.dtype, a: Val, b: Val) -> Val:
    byte_count = a.lanes * a.dtype.itemsize
    family = {16: "sse2" if name == "pmadd.wd" else "ssse3", 32: "avx2", 64: "avx512"}[byte_count]
    if byte_count == 64:
        name = {"pmadd.wd": "pmaddw.d.512", "pmadd.ub.sw": "pmaddubs.w.512"}[name]
    elif family == "ssse3":
        name += ".128"
    product: Val = a.k.call(f"llvm.x86.{family}.{name}", (result, byte_count // result.itemsize), a, b)
    return product


def _sum_pairs(a: Val, b: Val) -> Val:
    if _is_x86(a.k.target):
        return _call_x86_intrinsic("pmadd.wd", INT32, a, b)
    products = a.astype(INT32) * b.astype(INT32)
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


@attrs.frozen
class DotTile(Tile):
    """A tile whose elements are 32-bit words of consecutive values along K."""

    form: DotForm

    @property
    def row_count(self) -> int:
        """The tile's height. A form of several instructions needs extra registers for its intermediate values."""
        temporary_count = (
            3 if self.form is DotForm.SMALL_QUADS else 2 if _is_x86(self.target) else self.vector_count + 3
        )
        return min(
            super().row_count, (self.target.register_count - self.vector_count - temporary_count) // self.vector_count
        )

    def multiply_add(self, element: Val, weights: Val, sums: Val) -> Val:
        k = sums.k
        if self.form is DotForm.PAIRS:
            return sums + _sum_pairs(element.view(INT16), weights.view(INT16))
        quantised_values, weights = element.view(UINT8), weights.view(INT8)
        if self.form is DotForm.SMALL_QUADS:
            pairs = _call_x86_intrinsic("pmadd.ub.sw", INT16, quantised_values, weights)
            return sums + _sum_pairs(pairs, k.constant(1, INT16).splat(pairs.lanes))
        total: Val = k.call(
            f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}", (INT32, sums.lanes), sums, quantised_values, weights
        )
        return total
