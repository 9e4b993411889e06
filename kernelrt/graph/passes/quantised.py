"""Recognises the integer products in a QDQ model, which writes each as a float product of dequantised operands."""

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes.engine import Pass, rule
from kernelrt.graph.primitives.quantised import Dequantize
from kernelrt.graph.quantisation import BYTE_DTYPES, compute_integer_conv, compute_integer_matmul
from kernelrt.graph.sizes import estimate_size

MAX_REDUCTION_SIZE = (1 << 31) // (255 * 255)
"""A longer sum of products of centred 8-bit values could overflow int32, where the float product would not."""


@attrs.frozen
class _QuantisedTensor:
    """8-bit quantised values, with a scale and a zero point that are scalars or vectors along the last axis."""

    quantised_values: Value
    scale: Value
    zero_point: Value

    @staticmethod
    def from_dequantised(x: Value) -> _QuantisedTensor | None:
        """Return the quantised form of `x` if it is a remap of a suitable Dequantize, and otherwise None."""
        remaps = []
        while isinstance(x.op, P.Remap):
            remaps.append(x.op)
            x = x.inputs[0]
        if not isinstance(x.op, Dequantize) or x.inputs[0].dtype not in BYTE_DTYPES or 0 in x.shape:
            return None
        if not x.inputs[1].is_constant or not np.isfinite(x.inputs[1].numpy()).all():
            return None
        parts = [F.broadcast_to(part, x.shape) for part in x.inputs]
        for remap in reversed(remaps):
            parts = [remap(part) for part in parts]
        scale, zero_point = map(_collapse_parameter, x.inputs[1:], parts[1:], strict=True)
        return None if scale is None or zero_point is None else _QuantisedTensor(parts[0], scale, zero_point)


def _collapse_parameter(parameter: Value, broadcast: Value) -> Value | None:
    """Return `parameter` as a scalar or a vector along the last axis, or None if it varies along another axis.

    `broadcast` is `parameter` after broadcasting and the remaps of its tensor.
    """
    if parameter.size == 1:
        return parameter.reshape()
    view = P.get_view(broadcast)
    if (
        view is None
        or not broadcast.is_constant
        or any(view.get_stride(axis) != 0 for axis in range(broadcast.ndim - 1))
    ):
        return None
    return F.to_tensor(np.array(broadcast.numpy()[(0,) * (broadcast.ndim - 1)]))


@rule(P.MatMul, P.Conv, may_repeat_work=True)
def multiply_quantised_operands(value: Value) -> Value | None:
    """Replace a float product of dequantised operands with an integer product.

    This is faster even if the dequantised input has other readers, such as a residual connection.
    """
    x, weights = value.inputs
    if (
        not weights.is_constant
        or 0 in weights.shape
        or estimate_size(weights.size // weights.shape[-1]) > MAX_REDUCTION_SIZE
    ):
        return None
    a, b = _QuantisedTensor.from_dequantised(x), _QuantisedTensor.from_dequantised(weights)
    if a is None or b is None or a.scale.ndim or a.zero_point.ndim:
        return None
    if isinstance(value.op, P.Conv):
        if weights.shape[-2] == 1 and value.op.groups > 1:
            return None  # A depthwise sum cannot use the dot-product instructions.
        sums = compute_integer_conv(value.op, a.quantised_values, a.zero_point, b.quantised_values, b.zero_point)
    else:
        sums = compute_integer_matmul(a.quantised_values, a.zero_point, b.quantised_values, b.zero_point)
    return sums.astype(FLOAT32) * (a.scale * b.scale)


RECOGNISE_QUANTISED = Pass("recognising integer products", [multiply_quantised_operands])
