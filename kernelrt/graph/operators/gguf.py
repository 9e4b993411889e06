"""DequantizePacked: the block formats of GGUF files. Each function decodes [block, byte] to [block, ...] of float32."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kernelrt.dtypes import FLOAT32, UINT8
from kernelrt.errors import UnsupportedError
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError

NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
DOUBLED_FLOAT4 = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]


def _read_float(x: Value, start: int, byte_count: int = 2) -> Value:
    """Return the little-endian float at byte offset `start` of each block of `x`, as [block, 1]."""
    shifted = [x[:, start + byte, None].astype(f"u{byte_count}") << 8 * byte for byte in range(byte_count)]
    return F.bitcast(sum(shifted[1:], shifted[0]), f"f{byte_count}").astype(FLOAT32)


def _unpack_bit_planes(x: Value, bits: int, run_length: int) -> Value:
    """Unpack the fields of `bits` bits from the bytes `x`, in runs of `run_length` bytes.

    Each run yields the lowest field of all its bytes first, then the next field, and so on.
    """
    block_count, byte_count = x.shape
    runs = x.reshape(block_count, byte_count // run_length, 1, run_length)
    quantised = (runs >> F.to_tensor(range(0, 8, bits), UINT8)[:, None]) & ((1 << bits) - 1)
    return quantised.reshape(block_count, byte_count * 8 // bits)


def _to_float(quantised: Value, zero_point: int = 0) -> Value:
    return quantised.astype(FLOAT32) - zero_point


def _to_signed_float(x: Value) -> Value:
    return F.bitcast(x, np.int8).astype(FLOAT32)


def _look_up_levels(levels: Sequence[float], quantised: Value) -> Value:
    return F.take(F.to_tensor(levels, FLOAT32), quantised, 0)


def _scale_groups(scales: Value, quantised: Value, minima: Value | None = None) -> Value:
    """Multiply `quantised` by its group's entry in `scales`, and subtract the group's entry in `minima`."""
    block_count, group_count = scales.shape
    y = scales[..., None] * quantised.reshape(block_count, group_count, quantised.shape[1] // group_count)
    return y if minima is None else y - minima[..., None]


def _unpack_five_bits(x: Value) -> Value:
    return _unpack_bit_planes(x[:, 4:], 4, 16) | _unpack_bit_planes(x[:, :4], 1, 1) << 4


def _decode_q2_k(x: Value) -> Value:
    scales, minima = _read_float(x, 80) * _to_float(x[:, :16] & 15), _read_float(x, 82) * _to_float(x[:, :16] >> 4)
    return _scale_groups(scales, _to_float(_unpack_bit_planes(x[:, 16:80], 2, 32)), minima)


def _decode_q3_k(x: Value) -> Value:
    scales = _unpack_bit_planes(x[:, 96:104], 4, 8) | _unpack_bit_planes(x[:, 104:108], 2, 4) << 4
    quantised = _unpack_bit_planes(x[:, 32:96], 2, 32) | _unpack_bit_planes(x[:, :32], 1, 32) << 2
    return _scale_groups(_read_float(x, 108) * _to_float(scales, 32), _to_float(quantised, 4))


def _apply_six_bit_scales(x: Value, quantised: Value) -> Value:
    """Dequantise `quantised` with the eight 6-bit scales and eight 6-bit minima in bytes 4 to 15 of `x`.

    Four of each are the low bits of one byte. The other four combine a nibble with the top two bits of those bytes.
    """
    scales, minima = (
        _to_float(F.concat([packed & 63, nibbles | (packed >> 6) << 4], 1))
        for packed, nibbles in [(x[:, 4:8], x[:, 12:16] & 15), (x[:, 8:12], x[:, 12:16] >> 4)]
    )
    return _scale_groups(_read_float(x, 0) * scales, _to_float(quantised), _read_float(x, 2) * minima)


def _decode_q6_k(x: Value) -> Value:
    quantised = _unpack_bit_planes(x[:, :128], 4, 64) | _unpack_bit_planes(x[:, 128:192], 2, 32) << 4
    return _scale_groups(_read_float(x, 208) * _to_signed_float(x[:, 192:208]), _to_float(quantised, 32))


def _decode_iq4_xs(x: Value) -> Value:
    scales = _unpack_bit_planes(x[:, 4:8], 4, 1) | _unpack_bit_planes(x[:, 2:4], 2, 1) << 4
    return _scale_groups(
        _read_float(x, 0) * _to_float(scales, 32),
        _look_up_levels(NONLINEAR_LEVELS, _unpack_bit_planes(x[:, 8:], 4, 16)),
    )


def _decode_tq1_0(x: Value) -> Value:
    """Decode TQ1_0. Each byte is a base-3 fraction, and a wrapping multiplication makes a digit the leading one."""
    parts = []
    for start, run_length, digit_count in (0, 32, 5), (32, 16, 5), (48, 4, 4):
        fractions = x[:, None, start : start + run_length] * F.to_tensor(
            [[3**digit] for digit in range(digit_count)], UINT8
        )
        parts.append(_to_float(fractions.astype(np.int32) * 3 >> 8, 1).reshape(x.shape[0], digit_count * run_length))
    return _read_float(x, 52) * F.concat(parts, 1)


def _decode_mxfp4(x: Value) -> Value:
    halved_powers = [2.0 ** (exponent - 128) for exponent in range(256)]
    scales = _look_up_levels(halved_powers, x[:, :1])
    return scales * _look_up_levels(DOUBLED_FLOAT4, _unpack_bit_planes(x[:, 1:], 4, 16))


def _decode_nvfp4(x: Value) -> Value:
    """Decode NVFP4. Its scales are float8e4m3 with the sign ignored, and a positive NaN counts as zero."""
    halved = [(byte % 8 + 8 * (byte >= 8)) * 2.0 ** (max(byte // 8, 1) - 11) for byte in range(128)]
    return _scale_groups(
        _look_up_levels([*halved[:-1], 0, *halved], x[:, :4]),
        _look_up_levels(DOUBLED_FLOAT4, _unpack_bit_planes(x[:, 4:], 4, 8)),
    )


FORMATS: dict[str, tuple[int, int, Callable[[Value], Value]]] = {
    "q1_0": (128, 18, lambda x: _read_float(x, 0) * _to_float(_unpack_bit_planes(x[:, 2:], 1, 1) * 2, 1)),
    "q2_0": (64, 18, lambda x: _read_float(x, 0) * _to_float(_unpack_bit_planes(x[:, 2:], 2, 1), 1)),
    "q4_0": (32, 18, lambda x: _read_float(x, 0) * _to_float(_unpack_bit_planes(x[:, 2:], 4, 16), 8)),
    "q4_1": (32, 20, lambda x: _read_float(x, 0) * _to_float(_unpack_bit_planes(x[:, 4:], 4, 16)) + _read_float(x, 2)),
    "q5_0": (32, 22, lambda x: _read_float(x, 0) * _to_float(_unpack_five_bits(x[:, 2:]), 16)),
    "q5_1": (32, 24, lambda x: _read_float(x, 0) * _to_float(_unpack_five_bits(x[:, 4:])) + _read_float(x, 2)),
    "q8_0": (32, 34, lambda x: _read_float(x, 0) * _to_signed_float(x[:, 2:])),
    "q8_1": (32, 36, lambda x: _read_float(x, 0) * _to_signed_float(x[:, 4:])),
    "q2_k": (256, 84, _decode_q2_k),
    "q3_k": (256, 110, _decode_q3_k),
    "q4_k": (256, 144, lambda x: _apply_six_bit_scales(x, _unpack_bit_planes(x[:, 16:], 4, 32))),
    "q5_k": (
        256,
        176,
        lambda x: _apply_six_bit_scales(
            x, _unpack_bit_planes(x[:, 48:], 4, 32) | _unpack_bit_planes(x[:, 16:48], 1, 32) << 4
        ),
    ),
    "q6_k": (256, 210, _decode_q6_k),
    "q8_k": (256, 292, lambda x: _read_float(x, 0, 4) * _to_signed_float(x[:, 4:260])),
    "iq4_nl": (
        32,
        18,
        lambda x: _read_float(x, 0) * _look_up_levels(NONLINEAR_LEVELS, _unpack_bit_planes(x[:, 2:], 4, 16)),
    ),
    "iq4_xs": (256, 136, _decode_iq4_xs),
    "tq1_0": (256, 54, _decode_tq1_0),
    "tq2_0": (256, 66, lambda x: _read_float(x, 64) * _to_float(_unpack_bit_planes(x[:, :64], 2, 32), 1)),
    "mxfp4": (32, 17, _decode_mxfp4),
    "nvfp4": (64, 36, _decode_nvfp4),
}
"""Maps a format to (elements per block, bytes per block, decoder). Formats with large codebooks are unsupported."""


@onnx_op(since=29)
def DequantizePacked(x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1, node: Node) -> Value:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        raise UnsupportedError(f"kernelrt does not support the packed format {format!r} (node {node.name!r})")
    block_elements, block_bytes, decode = FORMATS[name]
    if x.dtype != UINT8 or not shape or min(shape) < 0 or shape[-1] % block_elements:
        raise ShapeError(
            f"requires uint8 data and a non-negative shape whose last axis is a multiple of {block_elements}, "
            f"got {x.dtype} and shape={list(shape)}"
        )
    block_count = math.prod(shape) // block_elements
    y = decode(F.require_shape(x, [block_count * block_bytes]).reshape(block_count, block_bytes))
    return y.reshape(*shape).astype(to_numpy_dtype(output_dtype))
