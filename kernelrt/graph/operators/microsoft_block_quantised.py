"""The com.microsoft operators on block-quantised weights of 2 to 8 bits."""

from kernelrt.dtypes import FLOAT32, INT64, UINT8, is_float
from kernelrt.errors import UnsupportedError
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import narrow_result, widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.operators.microsoft_quantised import MICROSOFT
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.primitives.quantised import PackedMatMul, unpack_bits
from kernelrt.graph.quantisation import dequantise, repeat_blocks
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, ceildiv, prod

MIN_BLOCK_SIZE = 16

FP4_LEVELS = [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
NF4_LEVELS = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0]
NF4_LEVELS += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
"""FP4_LEVELS and NF4_LEVELS map each 4-bit value of bitsandbytes' formats to the real number that it encodes."""


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8) or block_size < MIN_BLOCK_SIZE or block_size.bit_count() != 1:
        raise ShapeError(
            f"requires bits of 2, 4 or 8 and a block_size that is a power of two >= {MIN_BLOCK_SIZE}, got bits={bits} "
            f"and block_size={block_size}"
        )


def _unpack_zero_points(packed: Value, bits: int, count: Size) -> Value:
    """Unpack `count` zero points from the last axis of `packed`, whose last byte may have unused bits."""
    get_assumptions().require(
        packed.shape[-1], "==", ceildiv(count * bits, 8), "requires a packed zero point for each block"
    )
    return F.narrow(unpack_bits(packed, bits), -1, 0, count)


@onnx_op(domain=MICROSOFT)
def MatMulNBits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    node: Node,
) -> Value:
    """Multiply `a` by packed weights in float32. `accuracy_level` only permits lower precision, and is ignored."""
    _check_blocks(bits, block_size)
    if weight_prepacked:
        raise UnsupportedError(
            f"node {node.name!r} has weight_prepacked={weight_prepacked}, but kernelrt does not support weights packed "
            "for a GPU"
        )
    if packed.dtype != UINT8 or widen_tensor(a).dtype != FLOAT32:
        raise ShapeError(
            f"requires weights of uint8 and an input of float32 or narrower, got {packed.dtype} and {a.dtype}"
        )
    block_count = ceildiv(K, block_size)
    rows = widen_tensor(F.require_shape(a, (*a.shape[:-1], K))).reshape(prod(a.shape[:-1]), K)
    packed_shape = N, block_count, block_size * bits // 8
    if not get_assumptions().decide(packed.size, ">=", 1, default=True):
        # An empty B marks an omitted projection, whose other quantisation inputs may be empty too.
        _check_omitted_shape(packed, packed_shape)
        y = F.full([N], 0, a.dtype) if bias is None else F.require_shape(bias, [N]).astype(a.dtype)
        return F.broadcast_to(y, (*a.shape[:-1], N))
    packed, scales = packed.reshape(*packed_shape), scales.astype(FLOAT32).reshape(N, block_count)
    if zeros is not None and zeros.dtype == UINT8:
        zeros = _unpack_zero_points(zeros.reshape(N, ceildiv(block_count * bits, 8)), bits, block_count)
    elif zeros is not None:
        zeros = zeros.astype(FLOAT32).reshape(N, block_count)
    if groups is None or _has_sequential_groups(groups, block_size):
        padded = F.pad_axis(rows, 1, 0, block_count * block_size - K)
        y = PackedMatMul(bits)(padded, packed, scales, *([] if zeros is None else [zeros]))
    else:
        quantised, groups = unpack_bits(packed, bits).reshape(N, block_count * block_size)[:, :K], groups[:K]
        zero = 1 << (bits - 1) if zeros is None else F.take(zeros.astype(FLOAT32), groups, 1)
        y = rows @ ((quantised.astype(FLOAT32) - zero) * F.take(scales, groups, 1)).T
    y = y if bias is None else y + widen_tensor(F.require_shape(bias, [N]))
    return narrow_result(y.reshape(*a.shape[:-1], N), a.dtype)


def _check_omitted_shape(packed: Value, expected_shape: tuple[Size, ...]) -> None:
    message = f"requires an empty B of shape {list(expected_shape)} with some of those sizes replaced by 0"
    if packed.ndim != len(expected_shape):
        raise ShapeError(message)
    for size, expected in zip(packed.shape, expected_shape, strict=True):
        get_assumptions().require(size * (size - expected), "==", 0, message)


def _has_sequential_groups(groups: Value, block_size: int) -> bool:
    return groups.is_constant and all(group == index // block_size for index, group in enumerate(groups.numpy().flat))


@onnx_op(domain=MICROSOFT)
def GatherBlockQuantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Gather rows of `table`, and dequantise only those. An index outside the table yields zeros."""
    row_axis, blocked_axis = table.normalise_axis(gather_axis), table.normalise_axis(quantize_axis)
    is_packed = table.dtype == UINT8
    if is_float(table.dtype):
        if zeros is not None:
            raise ShapeError(f"takes no zero_points for data of {table.dtype}")
        block_size = block_size or get_assumptions().specialise(table.shape[blocked_axis])
    else:
        _check_blocks(bits, block_size)
        if not is_packed and bits != 4:
            raise ShapeError(f"requires bits=4 for data of {table.dtype}, got bits={bits}")
    if scales.ndim != table.ndim or (is_packed and bits < 8 and row_axis == table.ndim - 1):
        raise ShapeError(
            f"requires scales of the data's rank {table.ndim} and a gather_axis that is not bit-packed, got rank "
            f"{scales.ndim} and gather_axis={gather_axis}"
        )
    extent, indices = table.shape[row_axis], indices.astype(INT64)
    is_in_range = (indices >= -extent) & (indices < extent)
    rows = F.where(is_in_range, F.where(indices < 0, indices + extent, indices), 0)
    quantised = F.take(table, rows, row_axis)
    quantised = unpack_bits(quantised, bits) if is_packed else quantised

    def gather_parameter(parameter: Value, packed: bool = False) -> Value:
        parameter_rows = rows / block_size if blocked_axis == row_axis else rows
        gathered = F.take(
            parameter, F.minimum(parameter_rows, 0) if parameter.shape[row_axis] == 1 else parameter_rows, row_axis
        )
        gathered = _unpack_zero_points(gathered, bits, scales.shape[-1]) if packed and bits < 8 else gathered
        axis = blocked_axis + (rows.ndim - 1) * (blocked_axis > row_axis)
        return (
            gathered if blocked_axis == row_axis else repeat_blocks(gathered, axis, block_size, quantised.shape[axis])
        )

    default_zero = F.to_tensor(1 << (bits - 1), UINT8) if is_packed else None
    y = dequantise(
        quantised, gather_parameter(scales), default_zero if zeros is None else gather_parameter(zeros, is_packed)
    )
    return F.where(is_in_range.reshape(*is_in_range.shape, *[1] * (table.ndim - row_axis - 1)), y, 0).astype(
        scales.dtype
    )


@onnx_op(domain=MICROSOFT)
def MatMulBnb4(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Multiply `a` by 4-bit weights, which are dequantised at load.

    Blocks continue across rows, and each 4-bit value is an index into FP4_LEVELS or NF4_LEVELS.
    """
    _check_blocks(4, block_size)
    if packed.dtype != UINT8 or quant_type not in (0, 1):
        raise ShapeError(
            f"requires weights of uint8 and a quant_type of 0 (FP4) or 1 (NF4), got {packed.dtype} and "
            f"quant_type={quant_type}"
        )
    # The high nibble of each byte comes first.
    quantised = unpack_bits(packed.reshape(ceildiv(N * K, 2), 1), 4)[:, ::-1].reshape(-1)[: N * K]
    levels = F.take(F.to_tensor(NF4_LEVELS if quant_type else FP4_LEVELS, FLOAT32), quantised, 0)
    weights = (levels * repeat_blocks(scales.astype(FLOAT32).reshape(-1), 0, block_size, N * K)).reshape(N, K)
    return narrow_result(widen_tensor(a) @ (weights.T if transB else weights), a.dtype)
