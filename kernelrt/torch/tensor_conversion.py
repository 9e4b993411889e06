"""Zero-copy conversions between PyTorch tensors and NumPy arrays."""

from collections.abc import Iterable

import attrs
import ml_dtypes
import numpy as np
import torch

from kernelrt.errors import UnsupportedError
from kernelrt.native import ffi

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_COMMON_DTYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
DTYPES = {getattr(torch, name): np.dtype(name) for name in _COMMON_DTYPE_NAMES} | {torch.bfloat16: BFLOAT16}


def to_numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in DTYPES:
        raise UnsupportedError(f"kernelrt lacks {dtype}")
    return DTYPES[dtype]


@attrs.frozen
class StorageLayout:
    """Where a tensor's elements are in its storage. `offset` and `strides` are in bytes."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def from_tensor(tensor: torch.Tensor) -> StorageLayout:
        dtype = to_numpy_dtype(tensor.dtype)
        offset = int(tensor.storage_offset()) * dtype.itemsize if tensor.numel() else 0
        strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
        return StorageLayout(dtype, tuple(tensor.shape), offset, strides)

    def create_view(self, storage: torch.UntypedStorage) -> np.ndarray:
        """Return an array over `storage` with this layout. `storage` must outlive the array."""
        memory = ffi.buffer(ffi.cast("char *", storage.data_ptr()), storage.nbytes())
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


def get_addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [*map(torch.Tensor.const_data_ptr, tensors)]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return an array over `tensor`, which must outlive it. `Tensor.numpy` would permanently forbid resizing."""
    if not tensor.is_contiguous():
        return StorageLayout.from_tensor(tensor).create_view(tensor.untyped_storage())
    memory = ffi.buffer(ffi.cast("char *", tensor.const_data_ptr()), tensor.nbytes)
    return np.ndarray(tensor.shape, DTYPES[tensor.dtype], memory)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
