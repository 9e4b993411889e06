"""Translations of ATen operators to ONNX nodes. PyTorch's decompositions reduce the other operators to these."""

from kernelrt.torch.aten import arithmetic, indexing, layers, reductions, shapes  # noqa: F401
from kernelrt.torch.aten.decompositions import build_decomposition_table
from kernelrt.torch.aten.registry import find_translation

__all__ = ["build_decomposition_table", "find_translation"]
