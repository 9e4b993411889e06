"""Libraries that are imported at their first use, since loading a cached program needs none of them.

Importing them would take a quarter of that start-up time. Python's LazyLoader is not thread-safe.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["helper", "ml_dtypes", "numpy_helper", "onnx", "protobuf"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import ml_dtypes
    import onnx
    from google.protobuf import message as protobuf
    from onnx import helper, numpy_helper
else:
    ml_dtypes, onnx, protobuf = map(_LazyModule, ["ml_dtypes", "onnx", "google.protobuf.message"])
    helper, numpy_helper = map(_LazyModule, ["onnx.helper", "onnx.numpy_helper"])
