"""MurmurHash3 of com.microsoft, which is the x86 32-bit variant of that hash."""

from collections.abc import Iterable

import numpy as np

from kernelrt.dtypes import INT32, OBJECT, UINT64
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.microsoft_quantised import MICROSOFT
from kernelrt.graph.operators.registry import HostCall, onnx_op
from kernelrt.graph.shape_constraints import ShapeError

UINT32 = np.dtype(np.uint32)


def _rotate_left[Words: (Value, np.ndarray)](x: Words, bit_count: int) -> Words:
    return (x << bit_count) | (x >> (32 - bit_count))


def _hash_words[Words: (Value, np.ndarray)](state: Words, words: Iterable[Words], byte_count: int) -> Words:
    """Hash keys of `byte_count` bytes, given as little-endian uint32 `words`. `state` holds the seed of each key."""
    for index, word in enumerate(words):
        state = state ^ (_rotate_left(word * 0xCC9E2D51, 15) * 0x1B873593)
        if index < byte_count // 4:
            state = _rotate_left(state, 13) * 5 + 0xE6546B64
    state = state ^ byte_count
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    return state ^ (state >> 16)


def _hash_strings(strings: np.ndarray, seed: int) -> np.ndarray:
    """Hash the UTF-8 encoding of each string. Strings of equal length are hashed together."""
    indices_by_length: dict[int, list[int]] = {}
    keys = [text.encode() for text in strings.flat]
    for index, key in enumerate(keys):
        indices_by_length.setdefault(len(key), []).append(index)
    hashes = np.full(len(keys), seed, UINT32)
    for byte_count, indices in indices_by_length.items():
        padded = b"".join(keys[index] + bytes(-byte_count % 4) for index in indices)
        words = np.frombuffer(padded, "<u4").reshape(len(indices), -1)
        hashes[indices] = _hash_words(hashes[indices], words.T, byte_count)
    return hashes.reshape(strings.shape)


@onnx_op(domain=MICROSOFT)
def MurmurHash3(x: Value, *, seed: int = 0, positive: int = 1) -> Value | HostCall:
    output_dtype, seed = UINT32 if positive == 1 else INT32, seed % 2**32
    if x.dtype == OBJECT:
        return HostCall(lambda strings: [_hash_strings(strings, seed).view(output_dtype)], [x])
    if x.dtype.kind not in "iuf" or x.dtype.itemsize not in (4, 8):
        raise ShapeError(f"requires strings, or integers or floats of 32 or 64 bits, got {x.dtype}")
    bits = F.bitcast(x, UINT32 if x.dtype.itemsize == 4 else UINT64)
    words = [bits] if bits.dtype == UINT32 else [bits.astype(UINT32), (bits >> 32).astype(UINT32)]
    return F.bitcast(_hash_words(F.full(x.shape, seed, UINT32), words, x.dtype.itemsize), output_dtype)
