"""OrtValue: a handle on a NumPy array, or on a sequence or map that a run returned."""

import math
import types
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import UINT8, to_dtype
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.memory.external_tensors import DLPACK_HOST, to_numpy_array
from kernelrt.onnxruntime import errors
from kernelrt.onnxruntime.devices import OrtMemoryInfo, OrtMemoryInfoDeviceType
from kernelrt.onnxruntime.packed import PackedTensor, Tensor, allocate_zeros, view_bytes
from kernelrt.onnxruntime.signature import format_tensor_type, to_element_type


class OrtValue:
    """A tensor, sequence or map in host memory. Create one with a class method, such as `ortvalue_from_numpy`."""

    def __init__(self, content: Any, type_string: str | None = None) -> None:
        self.content = content
        """The value in the form that a session takes and returns, or None if there is no value."""
        self._type_string = type_string

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Wrap `numpy_obj`, copying it only if not contiguous. Raise RuntimeError unless `device_type` is "cpu"."""
        check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """Reinterpret the bits of `data` as `onnx_element_type`, such as bfloat16.

        For a sub-byte type such as int4, `data` has the tensor's shape, and its first bytes hold the packed elements.
        Raise RuntimeError if the two types differ in item size.
        """
        dtype = to_numeric_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise RuntimeError(f"data must have {dtype.itemsize}-byte elements to be read as {dtype}, got {data.dtype}")
        array = np.asarray(data, order="C")
        if array.dtype == dtype:
            return cls(array)
        return cls(view_bytes(array.reshape(-1).view(UINT8), array.shape, dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Return a tensor of zeros of `shape`. `element_type` is a NumPy dtype or an ONNX element type.

        `memory_info` overrides `device_type`. Raise RuntimeError unless the device is the CPU.
        """
        check_device(OrtMemoryInfoDeviceType(memory_info.device.device_type()).name if memory_info else device_type)
        return cls(allocate_zeros(shape, to_numeric_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Wrap `data`, a DLPack capsule or another library's tensor, sharing its memory if it is contiguous.

        Raise TypeError for any other object.
        """
        if isinstance(data, types.CapsuleType):
            return cls(_import_capsule(data))
        if not hasattr(data, "__dlpack__"):
            raise TypeError(f"expected a DLPack capsule or an object with __dlpack__, got {type(data).__name__}")
        # Unlike `as_array`, NumPy's default import also accepts a producer that predates DLPack 1.0.
        return cls(np.asarray(to_numpy_array(data) if hasattr(data, "__array__") else np.from_dlpack(data), order="C"))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: object) -> NoReturn:
        """Raise NotImplemented, since kernelrt has no sparse tensors."""
        raise errors.NotImplemented("kernelrt does not support sparse inputs or outputs")

    def as_sparse_tensor(self) -> NoReturn:
        """Raise RuntimeError, since no value is sparse."""
        raise RuntimeError("this OrtValue holds no sparse tensor")

    def get_tensor(self) -> Tensor:
        """Return the tensor as it is stored, which may be packed. Raise RuntimeError if the value is not a tensor."""
        if not self.is_tensor():
            raise RuntimeError(f"expected an OrtValue that holds a tensor, but it holds {type(self.content).__name__}")
        return self.content

    def _get_c_value(self) -> OrtValue:
        """Return `self`. This method is private in ONNX Runtime, but torch.onnx exports its result through DLPack."""
        return self

    def _get_storage(self) -> np.ndarray:
        tensor = self.get_tensor()
        return tensor.buffer if isinstance(tensor, PackedTensor) else tensor

    def numpy(self) -> np.ndarray:
        """Return the tensor as an array, which shares its memory unless it has to be unpacked."""
        return np.asarray(self.get_tensor())

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Overwrite the elements with those of `data`. A packed tensor also accepts packed bytes.

        Raise RuntimeError if `data` has another dtype or element count.
        """
        old, new = self.get_tensor(), np.asarray(data)
        if isinstance(old, PackedTensor) and new.dtype.kind in "iu":
            new = OrtValue.ortvalue_from_numpy_with_onnx_type(new, self.element_type()).numpy()
        if (new.dtype, new.size) != (old.dtype, math.prod(old.shape)):
            raise RuntimeError(f"{new.dtype}{list(new.shape)} cannot overwrite {old.dtype}{list(old.shape)}")
        if isinstance(old, PackedTensor):
            old.assign(new.reshape(old.shape))
        else:
            old[...] = new.reshape(old.shape)

    def shape(self) -> list[int]:
        """Return the tensor's shape."""
        return list(self.get_tensor().shape)

    def data_type(self) -> str:
        """Return the value's type as a string, such as "tensor(float)"."""
        if self._type_string and not self.is_tensor():
            return self._type_string
        return format_tensor_type(self.get_tensor().dtype)

    def element_type(self) -> int:
        """Return the ONNX element type (a TensorProto.DataType value) of the tensor."""
        return to_element_type(self.get_tensor().dtype)

    def data_ptr(self) -> int:
        """Return the address of the first element."""
        return self._get_storage().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """Return the number of bytes that the elements occupy."""
        return self._get_storage().nbytes

    def device_name(self) -> str:
        """Return "cpu", since every value is in host memory."""
        return "cpu"

    def has_value(self) -> bool:
        """Return False for an empty optional or for a bound output before its first run, and True otherwise."""
        return self.content is not None

    def is_tensor(self) -> bool:
        """Return whether the value is a tensor, which `numpy` and `shape` require."""
        return isinstance(self.content, np.ndarray | PackedTensor)

    def is_tensor_sequence(self) -> bool:
        """Return whether the value is a sequence of tensors."""
        return isinstance(self.content, list) and self.data_type().startswith(("seq(tensor", "optional(seq(tensor"))

    def is_sparse_tensor(self) -> bool:
        """Return False, since kernelrt has no sparse tensors."""
        return False

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.get_tensor(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


class OrtValueVector(list[OrtValue]):
    """The list of values that `run_with_ortvaluevector` takes and fills."""

    def push_back(self, value: Any) -> None:
        """Append `value`, which is an OrtValue or a DLPack capsule."""
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def reserve(self, count: int) -> None:
        """Do nothing, since a list grows as needed."""

    def element_type_at(self, index: int) -> int:
        """Return ONNX's element type of the value at `index`."""
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        """Return a DLPack capsule of the value at `index`."""
        return self[index].__dlpack__()


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copy each value of `src` into the corresponding value of `dst`."""
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


@attrs.frozen
class _CapsuleProducer:
    """Wraps a capsule in the DLPack protocol, which NumPy requires. NumPy checks the capsule's real device."""

    capsule: types.CapsuleType

    def __dlpack__(self, **options: Any) -> types.CapsuleType:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST


def _import_capsule(capsule: types.CapsuleType) -> np.ndarray:
    array = np.from_dlpack(_CapsuleProducer(capsule))
    if "dltensor_versioned" not in repr(capsule):  # Python exposes a capsule's name only in its repr.
        # NumPy marks an unversioned capsule read-only, but producers export only writable memory in that format.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False), "typestr": f"|V{array.itemsize}"}
        del interface["descr"]
        array = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)
    return np.asarray(array, order="C")


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"kernelrt requires device_type='cpu' for a value, got {device_type!r}")


def to_numeric_dtype(element_type: DTypeLike | int) -> np.dtype:
    """Return the dtype of `element_type`, which must be numeric to describe memory in ONNX Runtime's layout."""
    dtype = to_numpy_dtype(element_type) if isinstance(element_type, int) else to_dtype(element_type)
    if dtype.hasobject or dtype.kind in "US":
        raise RuntimeError(f"element_type must be numeric, since strings have no raw memory layout; got {dtype}")
    return dtype
