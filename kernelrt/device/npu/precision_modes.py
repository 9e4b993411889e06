"""Simulates the chip's float16, which has no infinity or NaN. An overflow saturates and sets a status flag."""

import attrs

from kernelrt.device.float16_rounding import to_checked_float16, to_saturated_float16
from kernelrt.device.npu.options import NpuOptions
from kernelrt.dtypes import FLOAT16, FLOAT32
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import TRAINING_DOMAIN
from kernelrt.graph.model.namespace import add_internal_suffix
from kernelrt.graph.operators import onnx_op

DOMAIN = "kernelrt.npu"

CUBE_OPS = {
    "Conv",
    "ConvTranspose",
    "MatMul",
    "Gemm",
    "Einsum",
    "Attention",
    "MultiHeadAttention",
    "GroupQueryAttention",
}
CUBE_OPS |= {"FusedMatMul", "FusedGemm", "FusedConv", "MatMulNBits"}

MIXED_PRECISION_OPS = {
    "Add",
    "Sub",
    "Mul",
    "Relu",
    "LeakyRelu",
    "PRelu",
    "Clip",
    "Sigmoid",
    "Tanh",
    "Gelu",
    "Erf",
    "HardSigmoid",
}
MIXED_PRECISION_OPS |= {
    "HardSwish",
    "MaxPool",
    "AveragePool",
    "Concat",
    "Split",
    "Slice",
    "Reshape",
    "Transpose",
    "Pad",
    "Resize",
}
"""Under allow_mix_precision, these run in float16 if an input is. CUBE_OPS always do, and other operators never."""


def to_float16(x: Value, subject: str, is_checked: bool) -> Value:
    """Round the float32 tensor `x` to float16.

    An overflow is an error about `subject` if `is_checked`, or saturates.
    """
    advice = "list the node in NpuOptions.keep_fp32, or set on_overflow='saturate' to saturate as the chip does"
    return to_checked_float16(x, subject, advice) if is_checked else to_saturated_float16(x)


@onnx_op(domain=DOMAIN)
def Half(x: Value, *, subject: str, checked: int, narrows: int) -> Value:
    """Round a float16 `x` as the chip would, and a float32 `x` too if `narrows` is set. Sizes stay exact."""
    if x.dtype not in ((FLOAT16, FLOAT32) if narrows else (FLOAT16,)) or isinstance(x.op, P.Sizes):
        return x
    if isinstance(x.op, P.Remap) and not x.is_constant:
        return x.op(Half(x.inputs[0], subject=subject, checked=checked, narrows=narrows))
    if isinstance(x.op, P.Cast) and x.inputs[0].dtype == FLOAT16:
        return x
    return to_float16(x.astype(FLOAT32), subject, bool(checked)).astype(x.dtype)


def apply_precision_mode(graph: KernelGraph, options: NpuOptions) -> KernelGraph:
    """Return `graph` with the inputs and results of the user's nodes rounded as `options.precision` requires.

    Inside a node, as inside one of the chip's own operators, the arithmetic stays float32.
    """
    nodes: list[Node] = []
    fp16_names: set[str] = set()

    def create_rounding_node(node: Node, source: str, result: str, role: str, narrows: bool) -> Node:
        subject = f"{role} of node {node.name!r}"
        attributes = {"subject": subject, "checked": options.on_overflow == "raise", "narrows": narrows}
        return Node("Half", (source,), (result,), attributes, node.name, DOMAIN, 1)

    for index, node in enumerate(graph.nodes):
        if node.domain == TRAINING_DOMAIN:
            nodes.append(node)
            continue
        is_mixed_fp16 = node.op_type in CUBE_OPS or (
            node.op_type in MIXED_PRECISION_OPS and not fp16_names.isdisjoint(node.inputs)
        )
        narrows = options.precision == "force_fp16" or (options.precision == "allow_mix_precision" and is_mixed_fp16)
        narrows = narrows and node.name not in options.keep_fp32 and node.op_type != "Constant"
        # Inputs that determine a shape or a stride, such as Resize's scales, are used by the compiler, not the chip.
        rounded = node.inputs[: 1 if node.op_type in ("Resize", "Upsample") else None] if narrows else ()
        inputs = {
            name: add_internal_suffix(name, f"half{index}") for name in rounded if name and name not in fp16_names
        }
        outputs = {name: add_internal_suffix(name, "wide") for name in node.outputs if name}
        nodes += [
            create_rounding_node(node, name, rounded_name, "an input", True) for name, rounded_name in inputs.items()
        ]
        renamed = [
            tuple(renames.get(name, name) for name in names)
            for renames, names in [(inputs, node.inputs), (outputs, node.outputs)]
        ]
        nodes.append(attrs.evolve(node, inputs=renamed[0], outputs=renamed[1]))
        nodes += [
            create_rounding_node(node, unrounded_name, name, "the result", narrows)
            for name, unrounded_name in outputs.items()
        ]
        fp16_names.update(outputs if narrows else ())
    return attrs.evolve(graph, nodes=nodes, opsets={**graph.opsets, DOMAIN: 1})
