"""Tracks a chip's memory: the weights of its loaded programs, and the tensors that remain on it between runs."""

import collections
import gc
import weakref
from collections.abc import Iterable

import attrs
import numpy as np

from kernelrt.device.ipu import chips
from kernelrt.memory import MemoryManager

HOST_POOL_FACTOR = 16
"""The size of the host's pool relative to the chip's memory.

The host stores weights as float32, transformed for its kernels. The pool is only address space until it is used.
"""


@attrs.frozen(eq=False)
class WeightAllocation:
    """The chip memory of one weight. It is counted for as long as any segment references this object."""

    nbytes: int


class TileMemory(MemoryManager):
    """Counts the chip's memory separately from the pool, which stores the host's larger representation."""

    def __init__(self, device: str, alignment: int) -> None:
        super().__init__(device, HOST_POOL_FACTOR * chips.CHIP_BYTES, alignment, on_host=False)
        self._weights: weakref.WeakValueDictionary[int, WeightAllocation] = weakref.WeakValueDictionary()
        self._allocated_bytes: dict[int, int] = {}
        """The byte count of each weight and tensor, keyed by its `id`."""

    def allocate_weight(self, weight_key: int, nbytes: int) -> WeightAllocation:
        self.track_allocation(allocation := self._weights.setdefault(weight_key, WeightAllocation(nbytes)))
        return allocation

    def track_allocation(self, content: np.ndarray | WeightAllocation) -> None:
        """Count the bytes of `content` until it is garbage-collected."""
        if id(content) not in self._allocated_bytes:
            self._allocated_bytes[id(content)] = content.nbytes
            weakref.finalize(content, self._allocated_bytes.pop, id(content))

    def copy_array(self, array: np.ndarray, purpose: str = "a tensor", is_long_lived: bool = False) -> np.ndarray:
        """Copy `array` to the chip without checking capacity. The next run checks it, with a more detailed error."""
        self.track_allocation(copy := super().copy_array(array, purpose, is_long_lived))
        return copy

    def require_free_bytes(self, array: np.ndarray) -> None:
        if (nbytes := array.nbytes) > self.get_memory_info()[0]:
            # An unreachable session may still own memory through a reference cycle.
            gc.collect()
            if nbytes > self.get_memory_info()[0]:
                raise self._create_out_of_memory_error(nbytes, "a tensor", ())

    def count_other_bytes(self, weight_keys: Iterable[int], sizes: Iterable[int]) -> int:
        """Return the allocated bytes, excluding those that a segment counts itself.

        Those are the weights in `weight_keys`, and one tensor for each byte count in `sizes`.
        """
        allocated, weights = self._allocated_bytes.copy(), self._weights.copy()
        excluded_ids = {id(weights[weight_key]) for weight_key in weight_keys if weight_key in weights}
        weight_ids = {*map(id, weights.values())}
        tensors = collections.Counter(nbytes for key, nbytes in allocated.items() if key not in weight_ids)
        return sum(allocated.get(key, 0) for key in weight_ids - excluded_ids) + sum(
            (tensors - collections.Counter(sizes)).elements()
        )

    def get_memory_info(self) -> tuple[int, int]:
        return max(chips.CHIP_BYTES - sum(self._allocated_bytes.values()), 0), chips.CHIP_BYTES
