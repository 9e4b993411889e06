"""Allocates a device's arrays from the C core's memory pool."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from kernelrt.errors import DeviceError, OutOfMemoryError
from kernelrt.formatting import format_byte_count
from kernelrt.native import Handle, attach_destructor, ffi, lib

MAX_LISTED_TENSORS = 5

type TensorSizes = Iterable[tuple[int, str]]
"""The byte count and a description of each tensor."""


class MemoryManager:
    """A device's memory pool. An array keeps its block and the pool alive until its last view is freed."""

    def __init__(self, device: str, capacity: int, alignment: int, overhead: int = 0, on_host: bool = True) -> None:
        """Create a pool of `capacity` bytes for the device named `device`.

        Each block occupies `overhead` bytes more than it holds, rounded up to `alignment`. Raises OutOfMemoryError if
        the pool cannot be created.
        """
        self.device = device
        self.on_host = on_host
        """Whether the host may access the blocks directly, instead of only through copies."""
        self.released = False
        self._overhead = overhead
        self._pool = attach_destructor(
            lib.krt_pool_create(capacity, alignment), lib.krt_pool_destroy, f"the pool of {device}"
        )
        self._blocks: dict[Handle, tuple[int, str]] = {}

    def empty(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        purpose: str = "a tensor",
        list_tensors: Callable[[], TensorSizes] = tuple,
        is_long_lived: bool = False,
    ) -> np.ndarray:
        """Allocate an uninitialised array of `shape` and `dtype`.

        Raises OutOfMemoryError if it does not fit. That error describes the array as `purpose`, and lists the tensors
        that it was to hold, which `list_tensors` returns.

        With `is_long_lived`, the pages are returned to the system when the block is freed. Otherwise they stay mapped
        for reuse.
        """
        pool, blocks, nbytes = self._pool, self._blocks, math.prod(shape) * np.dtype(dtype).itemsize
        block_bytes = nbytes + self._overhead
        block = lib.krt_pool_allocate(pool, min(block_bytes, 1 << 62))
        if not block:
            raise self._create_out_of_memory_error(nbytes, purpose, list_tensors())
        blocks[block] = nbytes, purpose

        def free_block(block: Handle) -> None:
            del blocks[block]
            if is_long_lived:
                lib.krt_discard_pages(block, nbytes)
            lib.krt_pool_free(pool, block, block_bytes)

        return np.ndarray(shape, dtype, ffi.buffer(ffi.gc(block, free_block), nbytes))

    def _create_out_of_memory_error(
        self, nbytes: int, purpose: str, contained_tensors: TensorSizes
    ) -> OutOfMemoryError:
        free_bytes, capacity = self.get_memory_info()
        lines = [
            f"{self.device} has no memory for {purpose} of {format_byte_count(nbytes)}: "
            f"{format_byte_count(free_bytes)} of {format_byte_count(capacity)} are free"
        ]
        for heading, tensors in (
            ("The largest in it", contained_tensors),
            ("The largest on the device", self._blocks.copy().values()),
        ):
            if largest := heapq.nlargest(MAX_LISTED_TENSORS, tensors):
                lines += [
                    f"{heading}:",
                    *(f"  {format_byte_count(byte_count):>10}  {description}" for byte_count, description in largest),
                ]
        return OutOfMemoryError("\n".join(lines))

    def copy_array(self, array: np.ndarray, purpose: str = "a tensor", is_long_lived: bool = False) -> np.ndarray:
        """Return a contiguous copy of `array` in the pool, in native byte order. The other parameters are `empty`'s."""
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        copy = self.empty(array.shape, dtype, purpose, is_long_lived=is_long_lived)
        np.copyto(copy, array)
        return copy

    def get_memory_info(self) -> tuple[int, int]:
        """Return the free bytes and the capacity in bytes."""
        stats = lib.krt_pool_get_stats(self._pool)
        return stats.capacity - stats.in_use, stats.capacity

    def check_not_released(self) -> None:
        """Raise DeviceError if the pool's device has been released."""
        if self.released:
            raise DeviceError(f"the session's device, {self.device}, has been released")

    def trim(self) -> None:
        """Return the pages of free blocks to the system."""
        lib.krt_pool_trim(self._pool)

    def release(self) -> None:
        """Mark the pool as released, and return its free pages to the system."""
        self.released = True
        self.trim()
