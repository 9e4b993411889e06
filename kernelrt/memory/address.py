"""A tensor in a device's memory."""

import functools
import weakref
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.errors import DeviceError
from kernelrt.memory.external_tensors import DLPACK_HOST, DLPACK_OTHER
from kernelrt.memory.manager import MemoryManager

if TYPE_CHECKING:
    from kernelrt.graph.layouts import Layout


class Synchronizable(Protocol):
    def synchronize(self) -> None: ...


@attrs.define(eq=False, repr=False, slots=False)
class DeviceAddress:
    """A tensor in device memory. It can feed any program on its device, and outlives the program that produced it."""

    memory: MemoryManager
    _storage: np.ndarray
    ready_event: Synchronizable | None = None
    """The event recorded after the task that writes the tensor."""
    stored_layout: tuple[Layout, tuple[int, ...]] | None = attrs.field(default=None, kw_only=True)
    """The storage layout and the logical shape, or None if the tensor is row-major."""

    @functools.cached_property
    def read_events(self) -> weakref.WeakKeyDictionary[Any, Any]:
        """For each stream that has read the tensor since it was written, the event recorded after its last read."""
        return weakref.WeakKeyDictionary()

    @property
    def dtype(self) -> np.dtype:
        """The element type."""
        return self._storage.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, which is independent of the storage layout."""
        return self._storage.shape if self.stored_layout is None else self.stored_layout[1]

    @property
    def layout(self) -> str:
        """The name of the storage layout. "ND" is row-major."""
        return "ND" if self.stored_layout is None else self.stored_layout[0].name

    @property
    def storage(self) -> np.ndarray:
        """The tensor as a row-major array in device memory. This does not wait for the task that writes it."""
        stored = self._get_storage()
        return (
            stored
            if self.stored_layout is None
            else self.memory.copy_array(self.stored_layout[0].restore_array(stored, self.shape))
        )

    def to_host(self, raw: bool = False) -> np.ndarray:
        """Wait for the task that writes the tensor, and return a copy in host memory.

        With `raw`, the copy has the storage layout instead of the logical shape. Raises the error of that task if it
        failed, and DeviceError if the device has been released.
        """
        stored = self._wait_for_storage()
        return (
            stored if raw or self.stored_layout is None else self.stored_layout[0].restore_array(stored, self.shape)
        ).copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Wait as `to_host` does, and return a view on the CPU, or a copy from any other device."""
        if self._is_shareable:
            return np.array(self._wait_for_storage().view(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"a tensor on {self.memory.device} must be copied to the host, but got copy=False")
        return np.asarray(self.to_host(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """Wait as `to_host` does, and export the tensor. From a device other than the CPU, only a copy is exported."""
        if self._is_shareable:
            return self._wait_for_storage().__dlpack__(**options)
        if options.get("dl_device") != DLPACK_HOST or options.get("copy") is False:
            raise BufferError(f"a tensor on {self.memory.device} cannot be shared; call to_host for a copy")
        return self.to_host().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST if self._is_shareable else DLPACK_OTHER

    @property
    def _is_shareable(self) -> bool:
        return self.memory.on_host and self.stored_layout is None

    def _wait_for_storage(self) -> np.ndarray:
        stored = self._get_storage()
        if self.ready_event is not None:
            self.ready_event.synchronize()
        return stored

    def _get_storage(self) -> np.ndarray:
        if self.memory.released:
            raise DeviceError(f"this tensor was on {self.memory.device}, which has been released")
        return self._storage

    def __repr__(self) -> str:
        return f"<DeviceAddress {self.dtype}{list(self.shape)} on {self.memory.device}>"
