"""ONNX operators, each a short function over primitives. The registry imports these modules on first use."""

from kernelrt.graph.operators.registry import HostCall, Inline, apply_operator, check_supported, onnx_op

__all__ = ["HostCall", "Inline", "apply_operator", "check_supported", "onnx_op"]
