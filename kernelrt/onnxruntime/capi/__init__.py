"""The internal modules from which programs import ONNX Runtime's classes, especially its exceptions.

They define nothing, so importing them again under `onnxruntime.capi` gives the same classes.
"""

from kernelrt.onnxruntime.capi import _pybind_state, onnxruntime_inference_collection
from kernelrt.onnxruntime.capi import _pybind_state as onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
