"""Pinned arrays: host arrays that are allocated in a device's pool, so that runs need not copy them."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import to_dtype
from kernelrt.errors import InputError
from kernelrt.memory import MemoryManager

_memories: dict[int, MemoryManager] = {}
"""The pool of each live pinned array, by the array's `id`."""


def allocate_pinned(memory: MemoryManager, shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    sizes, dtype = [*map(operator.index, np.atleast_1d(np.array(shape, object)))], to_dtype(dtype)
    if dtype.hasobject or dtype.kind in "US" or dtype.names or not dtype.isnative:
        raise InputError(f"dtype of a pinned array must be numeric and in native byte order, got {dtype}")
    if any(size < 0 for size in sizes):
        raise InputError(f"shape of a pinned array must have no negative size, got {sizes}")
    array = memory.empty(sizes, dtype, "a pinned array")
    _memories[id(array)] = memory
    weakref.finalize(array, _memories.pop, id(array))
    return array


def find_pinned_memory(array: Any) -> MemoryManager | None:
    """Return the pool that holds `array` if it is a pinned array or a view of one, and otherwise None."""
    if not isinstance(array, np.ndarray):
        return None
    return _memories.get(id(array)) or _memories.get(id(array.base))
