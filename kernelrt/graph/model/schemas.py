"""Looks up operator schemas in the installed onnx package."""

import functools
from typing import Any

from kernelrt.lazy_imports import onnx


@functools.cache
def find_schema(domain: str, op_type: str, version: int) -> Any:
    """Return ONNX's definition of the operator at opset `version`, or None."""
    return onnx.defs.get_schema(op_type, version, domain) if onnx.defs.has(op_type, version, domain) else None
