"""The few operations that every ONNX operator lowers to."""

from kernelrt.graph.core.basic.elementwise import COPY, SCALAR_OPS, STORE, Cast, ClearPadding, Elementwise, Require
from kernelrt.graph.core.basic.indexing import Concat, Gather
from kernelrt.graph.core.basic.leaves import (
    Input,
    Iota,
    Literal,
    Sizes,
    Stored,
    create_constant,
    create_sizes_tensor,
    get_uniform_scalar,
)
from kernelrt.graph.core.basic.reduction import MatMul, Reduce, get_reduction_identity
from kernelrt.graph.core.basic.remap import (
    Alias,
    Broadcast,
    Remap,
    Reshape,
    Resident,
    Slice,
    Transpose,
    Windows,
    get_base,
    get_view,
)
from kernelrt.graph.primitives.composite import Composite, Conv, Softmax

__all__ = [
    "COPY",
    "SCALAR_OPS",
    "STORE",
    "Alias",
    "Broadcast",
    "Cast",
    "ClearPadding",
    "Composite",
    "Concat",
    "Conv",
    "Elementwise",
    "Gather",
    "Input",
    "Iota",
    "Literal",
    "MatMul",
    "Reduce",
    "Remap",
    "Require",
    "Reshape",
    "Resident",
    "Sizes",
    "Slice",
    "Softmax",
    "Stored",
    "Transpose",
    "Windows",
    "create_constant",
    "create_sizes_tensor",
    "get_base",
    "get_reduction_identity",
    "get_uniform_scalar",
    "get_view",
]
