"""Machine code as data, and its mapping into executable memory."""

import functools
import os
import struct
from collections.abc import Mapping, Sequence

import attrs

from kernelrt.errors import DeviceError
from kernelrt.native import Handle, ffi, lib

ADDRESS = struct.Struct("<Q")


@attrs.frozen(eq=False)
class CodeImage:
    """Position-independent code and constants, which run at any page boundary once the imports are filled in."""

    content: bytes
    entry_offset: int
    imports: Mapping[str, int]
    """For each external symbol, the offset at which `content` expects its address."""


@attrs.define(eq=False)
class Code:
    """A routine in executable memory. It stays mapped for the lifetime of this object.

    Raises DeviceError if the process may not make memory executable.
    """

    image: CodeImage
    callees: Sequence[Code]
    """The routines that it imports as `callee0`, `callee1` and so on."""
    callbacks: Mapping[str, Handle]
    """The Python functions that it imports. Any other import is a function of the C library."""
    address: int = attrs.field(init=False)
    _mapping: Handle = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        addresses = {f"callee{index}": callee.address for index, callee in enumerate(self.callees)}
        addresses |= {name: int(ffi.cast("uintptr_t", function)) for name, function in self.callbacks.items()}
        content, size = bytearray(self.image.content), len(self.image.content)
        for name, offset in self.image.imports.items():
            ADDRESS.pack_into(content, offset, addresses.get(name) or _find_library_function(name))
        if not (mapping := lib.krt_map_code(ffi.from_buffer(content), size)):
            raise DeviceError(
                f"this process may not make memory executable ({os.strerror(ffi.errno)}), which generated kernels "
                "require; allow it in the security policy, for example with MemoryDenyWriteExecute=no under systemd"
            )
        self._mapping = ffi.gc(mapping, lambda start: lib.krt_unmap_code(start, size))
        self.address = int(ffi.cast("uintptr_t", mapping)) + self.image.entry_offset


@functools.cache
def _find_library_function(name: str) -> int:
    if not (function := lib.krt_find_symbol(name.encode())):
        raise DeviceError(f"a kernel calls {name!r}, which no library in this process defines")
    return int(ffi.cast("uintptr_t", function))
