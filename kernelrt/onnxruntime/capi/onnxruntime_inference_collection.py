"""The classes that ONNX Runtime defines in Python."""

from kernelrt.onnxruntime.devices import OrtDevice, OrtDeviceVendorId
from kernelrt.onnxruntime.io_binding import IOBinding
from kernelrt.onnxruntime.ort_value import OrtValue, copy_tensors
from kernelrt.onnxruntime.session import InferenceSession
from kernelrt.onnxruntime.unsupported import AdapterFormat, ModelCompiler, SparseTensor

Session = InferenceSession

__all__ = [
    "AdapterFormat",
    "IOBinding",
    "InferenceSession",
    "ModelCompiler",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtValue",
    "Session",
    "SparseTensor",
    "copy_tensors",
]
