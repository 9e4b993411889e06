"""Tensors of sub-byte elements in ONNX Runtime's memory layout. kernelrt's own layout has one element per byte."""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import UINT8, get_bit_width
from kernelrt.lazy_imports import numpy_helper, onnx
from kernelrt.onnxruntime.signature import to_element_type


@attrs.frozen(eq=False)
class PackedTensor:
    """A view of packed bytes. Each run unpacks them again, so it sees the caller's writes."""

    buffer: np.ndarray
    dtype: np.dtype
    shape: tuple[int, ...]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"a packed tensor of {self.dtype} cannot be converted to an array without a copy")
        tensor = onnx.TensorProto(
            data_type=to_element_type(self.dtype), dims=self.shape, raw_data=self.buffer.tobytes()
        )
        return np.array(numpy_helper.to_array(tensor), dtype)

    def assign(self, array: np.ndarray) -> None:
        """Pack `array` into the buffer."""
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise RuntimeError(f"{array.dtype}{list(array.shape)} cannot overwrite {self.dtype}{list(self.shape)}")
        self.buffer[:] = np.frombuffer(numpy_helper.from_array(array).raw_data, UINT8)

    def copy(self) -> np.ndarray:
        """Return the unpacked elements."""
        return np.asarray(self)


type Tensor = np.ndarray | PackedTensor


def count_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    return -(-math.prod(shape) * get_bit_width(dtype) // 8)


def view_bytes(buffer: np.ndarray, shape: Sequence[int], dtype: np.dtype) -> Tensor:
    """Return the tensor that is stored at the start of `buffer`, a vector of bytes, without a copy."""
    if get_bit_width(dtype) < 8:
        return PackedTensor(buffer[: count_bytes(shape, dtype)], dtype, tuple(shape))
    return np.ndarray(shape, dtype, buffer)


def allocate_zeros(shape: Sequence[int], dtype: np.dtype) -> Tensor:
    if any(size < 0 for size in shape):
        raise RuntimeError(f"the shape {list(shape)} has a negative size")
    return view_bytes(np.zeros(count_bytes(shape, dtype), UINT8), shape, dtype)


def pack_result[T](result: T) -> T | Tensor:
    """Return the result of a run in ONNX Runtime's layout."""
    if not isinstance(result, np.ndarray) or get_bit_width(result.dtype) >= 8:
        return result
    packed = PackedTensor(np.empty(count_bytes(result.shape, result.dtype), UINT8), result.dtype, result.shape)
    packed.assign(result)
    return packed
