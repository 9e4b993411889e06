"""Simulates the cube unit by a rewrite: float16 operands and results in the chip's layouts, with float32 sums.

The host's kernels need float32 operands in the host's layout. Each product therefore reads a temporary that represents
the chip's on-core buffers, and a preceding task fills it from the stored tensor.
"""

from kernelrt.device.float16_rounding import is_float_product
from kernelrt.device.npu.layouts import (
    FromFormat,
    compute_in_format,
    create_fractal_nz_layout,
    create_fractal_z_layout,
    create_nc1hwc0_layout,
    to_format,
)
from kernelrt.device.npu.options import NpuOptions
from kernelrt.device.npu.precision_modes import to_float16
from kernelrt.dtypes import FLOAT16, FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.layouts import Layout
from kernelrt.graph.passes import Pass, rule


def _get_cube_layouts(value: Value) -> list[Layout]:
    """Return the layouts of the two operands and the result of `value`. The Conv primitive is channels-last."""
    rank = value.ndim
    if isinstance(value.op, P.MatMul):
        return [create_fractal_nz_layout(rank)] * 3
    image = create_nc1hwc0_layout(rank).get_transposed_layout((0, *range(2, rank), 1))
    return [image, create_fractal_z_layout(rank).get_transposed_layout((*range(2, rank), 1, 0)), image]


def _is_widened_float16(x: Value) -> bool:
    """Whether `x` is a float16 tensor that was cast to float32 for the host's kernels."""
    base = P.get_base(x)
    return isinstance(base.op, P.Cast) and base.inputs[0].dtype == FLOAT16


def is_cube_product(product: Value, options: NpuOptions) -> bool:
    """Whether the MatMul or Conv `product` runs in float16 on the cube. Otherwise it runs on the vector unit."""
    if not is_float_product(product) or not set(options.keep_fp32).isdisjoint(product.origins):
        return False
    return options.precision != "must_keep_origin_dtype" or all(map(_is_widened_float16, product.inputs))


def create_cube_pass(options: NpuOptions) -> Pass:
    is_checked = options.on_overflow == "raise"

    def load_operand(x: Value, layout: Layout, subject: str) -> Value:
        if isinstance(x.op, P.Broadcast) and x.inputs[0].shape[-2:] == x.shape[-2:] and layout.name == "FRACTAL_NZ":
            return F.broadcast_to(
                load_operand(x.inputs[0], create_fractal_nz_layout(x.inputs[0].ndim), subject), x.shape
            )
        rounded = to_float16(to_format(x, layout), subject, is_checked)
        stored = P.Resident()(P.COPY(rounded)) if rounded.is_constant else P.STORE(rounded)
        return P.COPY(layout.restore(stored.astype(FLOAT32), x.shape))

    @rule(P.Conv, P.MatMul, may_repeat_work=True)
    def multiply_in_float16(value: Value) -> Value | None:
        if not is_cube_product(value, options):
            return None
        nodes, (*operand_layouts, result_layout) = " or ".join(map(repr, value.origins)), _get_cube_layouts(value)
        pairs = zip(value.inputs, operand_layouts, strict=True)
        sums = value.op(*(load_operand(x, layout, f"an input of node {nodes}") for x, layout in pairs))
        result = to_float16(to_format(sums, result_layout), f"the result of node {nodes}", is_checked)
        return FromFormat(result_layout, value.shape)(result.astype(FLOAT32))

    return Pass("running products on the cube", [multiply_in_float16, compute_in_format])
