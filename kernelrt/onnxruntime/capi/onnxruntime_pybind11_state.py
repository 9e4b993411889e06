"""Another name for `_pybind_state`."""

from kernelrt.onnxruntime.capi._pybind_state import *  # noqa: F403
from kernelrt.onnxruntime.module_alias import get_native_function

__getattr__ = get_native_function
