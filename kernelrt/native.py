"""The binding of the C core. csrc/kernelrt.h states the contracts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelrt._core import ffi, lib
from kernelrt.errors import OutOfMemoryError

__all__ = ["Handle", "attach_destructor", "ffi", "get_array_address", "lib"]

Handle = Any
"""A cffi pointer."""


def attach_destructor(handle: Handle, destroy: Callable[[Handle], None], description: str) -> Handle:
    """Return a pointer that calls `destroy` on the new C object `handle` when it is garbage collected.

    Raises OutOfMemoryError, which names the object by `description`, if `handle` is NULL.
    """
    if not handle:
        raise OutOfMemoryError(f"the system has no memory for {description}")
    return ffi.gc(handle, destroy)


def get_array_address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
