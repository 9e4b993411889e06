"""Copies a run's tensors between host memory and device memories."""

from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.memory import DeviceAddress, MemoryManager
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime
from kernelrt.runtime.device_api.pinned_memory import find_pinned_memory


def get_separate_memory(device: KernelRuntime) -> MemoryManager | None:
    """Return the pool of `device` if the host accesses it only through copies, and otherwise None."""
    return device.memory if device.has_separate_memory and not device.streams_feeds else None


@attrs.define(eq=False)
class TensorCopies:
    """The copies of one tensor in each memory that has needed it. The key None stands for host memory."""

    name: str
    by_memory: dict[MemoryManager | None, Any]

    @staticmethod
    def from_feed(name: str, feed: Any, validated: Any, memories: list[MemoryManager]) -> TensorCopies:
        """Wrap `feed`, whose array is `validated`. `memories` are the pools that the host accesses only by copies."""
        if isinstance(feed, DeviceAddress):
            return TensorCopies(name, {feed.memory if feed.memory in memories else None: validated})
        return TensorCopies(name, {None: validated, find_pinned_memory(validated): validated})

    def get_copy(self, memory: MemoryManager | None) -> Any:
        """Return the tensor in `memory`, copying it there on first use."""
        if memory not in self.by_memory:
            content = next(iter(self.by_memory.values()))
            if isinstance(content, np.ndarray) and content.dtype != OBJECT:
                content = content.copy() if memory is None else memory.copy_array(content, f"tensor {self.name!r}")
            self.by_memory[memory] = content
        return self.by_memory[memory]
