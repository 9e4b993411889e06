"""The registry of devices."""

import functools
import threading
from collections.abc import Callable
from importlib import metadata

from kernelrt.errors import DeviceError
from kernelrt.runtime.device_api.device_names import ALIASES
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime

ENTRY_POINTS = "kernelrt.devices"


class KernelRuntimeManager:
    """Registers each kind of device by name, and holds one initialised runtime for each device in use."""

    def __init__(self) -> None:
        self._loaders: dict[str, Callable[[], type[KernelRuntime]]] = {
            entry.name.lower(): entry.load for entry in metadata.entry_points(group=ENTRY_POINTS)
        }
        self._runtimes: dict[tuple[str, int], KernelRuntime] = {}
        self._lock = threading.RLock()

    @staticmethod
    @functools.cache
    def instance() -> KernelRuntimeManager:
        """Return the process-wide manager."""
        return KernelRuntimeManager()

    def register(self, kind: str, runtime: type[KernelRuntime]) -> None:
        """Register the class `runtime` under the name `kind`."""
        self._loaders[kind.lower()] = lambda: runtime

    def list_kinds(self) -> list[str]:
        """Return the sorted names of all registered kinds of device."""
        return sorted(self._loaders)

    def get_runtime_type(self, kind: str) -> type[KernelRuntime]:
        """Return the runtime class of `kind`, which is imported on first use."""
        return self._loaders[kind]()

    def get(self, device: str, device_id: int | None = None) -> KernelRuntime:
        """Return the initialised runtime of `device`, a name such as "cpu" or "CPU:0".

        Case is ignored, and a unique prefix is enough. `device_id` is an alternative to the index after the colon.
        Raises DeviceError if the name is unknown or ambiguous, or the index is invalid.
        """
        name, _, index_text = str(device).strip().lower().partition(":")
        kind = self._resolve_kind(name)
        if index_text and (not index_text.isdecimal() or device_id not in (None, int(index_text))):
            raise DeviceError(
                f"{device!r} does not name one device number: the index after ':' must be a non-negative integer, "
                f"equal to device_id if that is set (got device_id={device_id})"
            )
        key = kind, int(index_text or device_id or 0)
        if (runtime := self._runtimes.get(key)) is not None and runtime.is_initialised:
            return runtime
        with self._lock:
            runtime_type = self.get_runtime_type(kind)
            if not 0 <= key[1] < runtime_type.count:
                raise DeviceError(f"{kind}:{key[1]} is absent: this machine has {runtime_type.count} of that kind")
            runtime = self._runtimes.get(key) or self._runtimes.setdefault(key, runtime_type(*key))
            runtime.init()
            return runtime

    def _resolve_kind(self, name: str) -> str:
        name = ALIASES.get(name, name)
        matches = (
            [name] if name in self._loaders else [kind for kind in self.list_kinds() if name and kind.startswith(name)]
        )
        if not matches:
            raise DeviceError(f"unknown device {name!r}; the devices are {', '.join(self.list_kinds())}")
        if len(matches) > 1:
            raise DeviceError(f"the device name {name!r} is ambiguous: it is a prefix of {' and '.join(matches)}")
        return matches[0]


def register_runtime[RuntimeType: type[KernelRuntime]](kind: str) -> Callable[[RuntimeType], RuntimeType]:
    """Return a class decorator that registers a KernelRuntime subclass under the name `kind`.

    A package can use the `kernelrt.devices` entry point instead.
    """

    def register(runtime: RuntimeType) -> RuntimeType:
        KernelRuntimeManager.instance().register(kind, runtime)
        return runtime

    return register
