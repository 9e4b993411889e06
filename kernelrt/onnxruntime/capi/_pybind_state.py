"""The names that ONNX Runtime defines in its extension module."""

from kernelrt.onnxruntime.devices import *  # noqa: F403
from kernelrt.onnxruntime.environment import *  # noqa: F403
from kernelrt.onnxruntime.errors import *  # noqa: F403
from kernelrt.onnxruntime.io_binding import SessionIOBinding as SessionIOBinding
from kernelrt.onnxruntime.module_alias import get_native_function
from kernelrt.onnxruntime.options import *  # noqa: F403
from kernelrt.onnxruntime.ort_value import OrtValue as OrtValue
from kernelrt.onnxruntime.ort_value import OrtValueVector as OrtValueVector
from kernelrt.onnxruntime.ort_value import copy_tensors as copy_tensors
from kernelrt.onnxruntime.session import InferenceSession as InferenceSession
from kernelrt.onnxruntime.signature import ModelMetadata as ModelMetadata
from kernelrt.onnxruntime.signature import NodeArg as NodeArg
from kernelrt.onnxruntime.unsupported import *  # noqa: F403

__getattr__ = get_native_function
