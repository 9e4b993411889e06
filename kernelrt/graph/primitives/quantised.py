"""Composite operations on quantised tensors, which rules and kernels recognise."""

import attrs

from kernelrt.dtypes import FLOAT32, INT32, UINT8
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.remap import get_base
from kernelrt.graph.core.value import Type, Value
from kernelrt.graph.primitives.composite import Composite
from kernelrt.graph.sizes import ceildiv, round_up


def is_zero(value: Value) -> bool:
    """Return whether `value` is a constant of all zeros, as most zero points are."""
    source = get_base(value)
    return source.is_constant and not source.numpy().astype(FLOAT32).any()


@attrs.frozen
class ByteMatMul(Composite):
    """The matrix product of uint8 [*batch, M, K] and int8 [*batch, K, N], accumulated in int32."""

    def infer(self, *inputs: Value) -> Type:
        return INT32, (*inputs[0].shape[:-1], inputs[1].shape[-1])

    def decompose(self, *inputs: Value) -> Value:
        return inputs[0].astype(INT32) @ inputs[1].astype(INT32)


@attrs.frozen
class Dequantize(Composite):
    """Computes `(quantised - zero_point) * scale` in float32.

    The inputs are (quantised, scale, zero_point). The last two broadcast, and the zero point has the first's dtype.
    """

    def infer(self, *inputs: Value) -> Type:
        return FLOAT32, inputs[0].shape

    def decompose(self, *inputs: Value) -> Value:
        quantised, scale, zero_point = inputs
        centred = quantised.astype(FLOAT32)
        return (centred if is_zero(zero_point) else centred - zero_point.astype(FLOAT32)) * scale


@attrs.frozen
class BlockExtremes(Composite):
    """The minimum and maximum of each block of a vector, extended to include zero, as [block, 2].

    A kernel may assign the elements to blocks in any order, so only the extremes over all blocks are well defined.
    """

    block_size: int

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (ceildiv(inputs[0].size, self.block_size), 2)

    def decompose(self, *inputs: Value) -> Value:
        (x,) = inputs
        padded = F.pad_axis(x, 0, 0, round_up(x.size, self.block_size) - x.size)
        blocks = padded.reshape(ceildiv(x.size, self.block_size), self.block_size)
        return F.concat([F.minimum(blocks.min(1, keepdims=True), 0), F.maximum(blocks.max(1, keepdims=True), 0)], 1)


def unpack_bits(packed: Value, bits: int) -> Value:
    """Unpack each byte along the last axis of `packed` into values of `bits` bits, least significant first."""
    values_per_byte = 8 // bits
    unpacked = (packed[..., None] >> F.to_tensor(range(0, 8, bits), UINT8)) & ((1 << bits) - 1)
    return packed if values_per_byte == 1 else unpacked.reshape(*packed.shape[:-1], packed.shape[-1] * values_per_byte)


@attrs.frozen
class PackedMatMul(Composite):
    """The matrix product of float32 [M, K] and weights that are quantised in blocks along K.

    The weights are packed bytes, [column, block, byte], then scales and optional zero points, [column, block]. The
    default zero point is the middle of the quantised range.
    """

    bits: int

    def infer(self, *inputs: Value) -> Type:
        return FLOAT32, (inputs[0].shape[0], inputs[1].shape[0])

    def decompose(self, *inputs: Value) -> Value:
        a, packed, scales, *zero_points = inputs
        zero_point = zero_points[0].astype(FLOAT32)[..., None] if zero_points else 1 << (self.bits - 1)
        weights = (unpack_bits(packed, self.bits).astype(FLOAT32) - zero_point) * scales[..., None]
        return a @ weights.reshape(packed.shape[0], a.shape[1]).T
