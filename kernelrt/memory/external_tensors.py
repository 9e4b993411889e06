"""Converts other libraries' tensors to NumPy arrays, without a copy if they are in host memory."""

from typing import Any

import numpy as np

DLPACK_HOST, DLPACK_OTHER = (1, 0), (12, 0)
"""DLPack's (device type, device id) for host memory, and for an extension device."""


def to_numpy_array(tensor: Any) -> np.ndarray:
    """Convert `tensor`, which has the array interface, the buffer protocol or DLPack, or holds Python scalars."""
    if not hasattr(tensor, "__dlpack__"):
        return np.asarray(tensor)
    # The array interface is tried first, since DLPack silently drops PyTorch's lazy negation.
    if hasattr(tensor, "__array__"):
        try:
            return np.asarray(tensor)
        except TypeError:
            pass  # Libraries raise this for a tensor on a device, or of a dtype that NumPy lacks.
    return np.from_dlpack(tensor, device="cpu")
