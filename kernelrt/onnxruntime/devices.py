"""ONNX Runtime's descriptions of devices and allocators. Any can be constructed, but values live only on the CPU."""

import enum
from collections.abc import Mapping
from typing import NoReturn

import attrs

from kernelrt.onnxruntime.environment import PROVIDER, VERSION


class OrtAllocatorType(enum.IntEnum):
    """Whether an allocator pools its memory."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    """Whether memory is a provider's default, or host memory for its inputs or outputs."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(enum.IntEnum):
    """Whether the host can access a device's memory."""

    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(enum.IntEnum):
    """The device type of an OrtMemoryInfo or an OrtDevice."""

    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtHardwareDeviceType(enum.IntEnum):
    """The device type of an OrtHardwareDevice."""

    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceVendorId(enum.IntEnum):
    """PCI vendor identifiers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_DEVICES_BY_NAME = {
    "cpu": (OrtMemoryInfoDeviceType.CPU, OrtDeviceVendorId.NONE),
    "cuda": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.NVIDIA),
    "dml": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.MICROSOFT),
    "webgpu": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.NONE),
    "gpu": (OrtMemoryInfoDeviceType.GPU, OrtDeviceVendorId.NONE),
    "cann": (OrtMemoryInfoDeviceType.NPU, OrtDeviceVendorId.HUAWEI),
    "npu": (OrtMemoryInfoDeviceType.NPU, OrtDeviceVendorId.NONE),
}


@attrs.frozen
class OrtDevice:
    """A device's type, index and vendor. `make` creates one."""

    _type: int
    _id: int = 0
    _vendor_id: int = 0
    _memory_type: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """Create device `device_id` of the type `ort_device_name`, such as "cpu" or "cuda".

        A negative `vendor_id` selects that type's default vendor. An unknown name raises RuntimeError.
        """
        if ort_device_name not in _DEVICES_BY_NAME:
            raise RuntimeError(f"unknown device type {ort_device_name!r}; expected one of {list(_DEVICES_BY_NAME)}")
        device_type, default_vendor_id = _DEVICES_BY_NAME[ort_device_name]
        return OrtDevice(int(device_type), device_id, int(default_vendor_id if vendor_id < 0 else vendor_id))

    def _get_c_device(self) -> OrtDevice:
        """Return `self`. This method is private in ONNX Runtime, but callers of `run_with_ortvaluevector` need it."""
        return self

    def device_id(self) -> int:
        """Return the device's index among the devices of its type."""
        return self._id

    def device_type(self) -> int:
        """Return the device's type, as a value of OrtMemoryInfoDeviceType."""
        return self._type

    def device_vendor_id(self) -> int:
        """Return the device's vendor, as a value of OrtDeviceVendorId."""
        return self._vendor_id

    def device_mem_type(self) -> int:
        """Return the device's memory type, as a value of OrtDeviceMemoryType."""
        return self._memory_type


@attrs.define
class OrtMemoryInfo:
    """Describes an allocator, by a name such as "Cpu" or "Cuda"."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device: OrtDevice = attrs.field(kw_only=True)

    @device.default
    def _make_device(self) -> OrtDevice:
        name = self.name.lower()
        if name.endswith("pinned"):
            device = OrtDevice.make(name.removesuffix("pinned"), self.device_id)
            return attrs.evolve(device, memory_type=OrtDeviceMemoryType.HOST_ACCESSIBLE)
        return OrtDevice.make(name, self.device_id)

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
        /,
    ) -> OrtMemoryInfo:
        """Describe an allocator with any `name`, on the device of the other arguments. `alignment` is ignored."""
        device = OrtDevice(device_type, device_id, vendor_id, device_mem_type)
        mem_type = OrtMemType.DEFAULT if device_mem_type == OrtDeviceMemoryType.DEFAULT else OrtMemType.CPU
        return OrtMemoryInfo(name, allocator_type, device_id, mem_type, device=device)

    @property
    def device_vendor_id(self) -> int:
        """The device's vendor, as a value of OrtDeviceVendorId."""
        return self.device.device_vendor_id()

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        """Whether the host can access the memory."""
        return OrtDeviceMemoryType(self.device.device_mem_type())


def create_cpu_memory_info() -> OrtMemoryInfo:
    return OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


@attrs.define(init=False)
class OrtArenaCfg:
    """The settings of ONNX Runtime's memory arena, as a dict or as positional arguments. They have no effect."""

    max_mem: int = 0
    arena_extend_strategy: int = -1
    initial_chunk_size_bytes: int = -1
    max_dead_bytes_per_chunk: int = -1
    initial_growth_chunk_size_bytes: int = -1
    max_power_of_two_extend_bytes: int = -1

    def __init__(self, first: Mapping[str, int] | int, /, *others: int) -> None:
        if not isinstance(first, Mapping):
            self.__attrs_init__(first, *others)
        elif unknown := first.keys() - attrs.fields_dict(OrtArenaCfg):
            raise RuntimeError(
                f"OrtArenaCfg has no settings {sorted(unknown)}; expected any of {list(attrs.fields_dict(OrtArenaCfg))}"
            )
        else:
            self.__attrs_init__(**first)


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena_config: OrtArenaCfg | None, /) -> None:
    """Do nothing, since the sessions of a device already share one memory pool."""


def create_and_register_allocator_v2(
    provider: str, memory_info: OrtMemoryInfo, options: Mapping[str, str], arena_config: OrtArenaCfg | None, /
) -> None:
    """Do nothing, since the sessions of a device already share one memory pool."""


@attrs.frozen
class OrtHardwareDevice:
    """The host's processor, whose vendor is not reported."""

    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    device_id: int = 0
    vendor: str = ""
    vendor_id: int = 0
    metadata: dict[str, str] = attrs.field(factory=dict, hash=False)


@attrs.frozen
class OrtEpDevice:
    """The only execution provider, with the device that it runs on."""

    ep_name: str = PROVIDER
    ep_vendor: str = "kernelrt"
    ep_metadata: dict[str, str] = attrs.field(factory=lambda: {"version": VERSION}, hash=False)
    ep_options: dict[str, str] = attrs.field(factory=dict, hash=False)
    device: OrtHardwareDevice = attrs.Factory(OrtHardwareDevice)

    def memory_info(self, memory_type: OrtDeviceMemoryType, /) -> None:
        """Return None for every `memory_type`, since the CPU provider has no device allocator."""

    def create_sync_stream(self) -> NoReturn:
        """Raise RuntimeError, as ONNX Runtime does for the CPU provider, which has no streams."""
        raise RuntimeError(f"{self.ep_name} has no streams")


def get_ep_devices() -> list[OrtEpDevice]:
    """Return the CPU's provider, which is the only one."""
    return [OrtEpDevice()]


@attrs.frozen
class OrtEpAssignedNode:
    """A node of an OrtEpAssignedSubgraph."""

    name: str
    domain: str
    op_type: str


@attrs.frozen
class OrtEpAssignedSubgraph:
    """The nodes that a provider runs."""

    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        """Return the nodes, in execution order."""
        return list(self._nodes)
