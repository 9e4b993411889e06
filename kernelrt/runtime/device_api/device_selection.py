"""Lists the available devices, and tracks the current one."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs

from kernelrt.errors import DeviceError
from kernelrt.runtime.device_api.device_names import DEFAULT_DEVICE
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime
from kernelrt.runtime.device_api.registry import KernelRuntimeManager

_current_devices: ContextVar[tuple[Device, ...]] = ContextVar("devices", default=(DEFAULT_DEVICE,))


@attrs.frozen
class DeviceInfo:
    """An entry of `kernelrt.devices()`. It is accepted wherever a device name is."""

    kind: str
    number: int
    memory: int
    """The total capacity in bytes."""
    simulated: bool

    @property
    def name(self) -> str:
        """The device name that `load` accepts, such as "npu-310:2"."""
        return f"{self.kind}:{self.number}"


type Device = str | tuple[str, int] | DeviceInfo | KernelRuntime
type Devices = Device | Sequence[Device] | None
"""One device, several in order of preference, or None for the current ones."""


def devices() -> list[DeviceInfo]:
    """Return every available device, with real ones before simulated ones. No device is initialised by this."""
    manager, infos = KernelRuntimeManager.instance(), []
    for kind in manager.list_kinds():
        runtime = manager.get_runtime_type(kind)
        infos += [DeviceInfo(kind, n, runtime(kind, n).capacity(), runtime.simulated) for n in range(runtime.count)]
    return sorted(infos, key=lambda info: info.simulated)


def get_device(device: Device | None = None) -> KernelRuntime:
    """Return the initialised runtime of `device`, which defaults to the current device.

    `device` is a name such as "npu:1", a (kind, number) pair, a DeviceInfo or a runtime. Raises DeviceError if no such
    device exists.
    """
    manager, device = KernelRuntimeManager.instance(), _current_devices.get()[0] if device is None else device
    if isinstance(device, KernelRuntime):
        device.init()
        return device
    if isinstance(device, tuple) and _is_pair(device):
        return manager.get(*device)
    return manager.get(device.name if isinstance(device, DeviceInfo) else str(device))


def resolve_devices(requested: Devices) -> list[KernelRuntime]:
    requested = _current_devices.get() if requested is None else requested
    listed: Any = requested if isinstance(requested, list | tuple) and not _is_pair(requested) else [requested]
    if not listed:
        raise DeviceError(f"device must not be an empty list, got {requested!r}")
    return list(dict.fromkeys(map(get_device, listed)))


@contextlib.contextmanager
def use_device(device: Devices) -> Iterator[KernelRuntime]:
    """Make `device`, or a list of devices, the default of `load` in this thread or asyncio task.

    Yields the runtime of the first device. Raises DeviceError if a device does not exist or the list is empty.
    """
    runtimes = resolve_devices(device)
    with _current_devices.set(tuple(runtimes)):
        yield runtimes[0]


def _is_pair(device: Sequence[Any]) -> bool:
    return isinstance(device, tuple) and len(device) == 2 and isinstance(device[1], int)
