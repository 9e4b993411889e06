"""Fourier transforms, as products with constant matrices. A last axis of size 2 holds a complex number."""

import math

import numpy as np

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, minimum, prod

MAX_DIRECT_LENGTH = 512
"""Up to this length, one product is faster than two smaller ones with transposes, and its matrix is about 1 MB."""

MAX_TRANSFORM_LENGTH = 1 << 26
"""The tables of a longer transform would take gigabytes."""

FORWARD, INVERSE = -1, 1
"""The sign of the exponent."""


def _compute_roots_of_unity(powers: np.ndarray, order: int, sign: int) -> np.ndarray:
    """Return `exp(sign * 2πi * powers / order)`.

    `powers` is reduced modulo `order` in integers, and results on the real or imaginary axis are exact.
    """
    powers = powers % order
    roots = np.exp(sign * 2j * np.pi * powers / order)
    return np.where(4 * powers % order == 0, roots.round(), roots)


def _to_pairs(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag], -1)


def _multiply_complex(x: Value, factors: np.ndarray) -> Value:
    """Multiply the real or complex elements of `x` by the complex constants `factors`."""
    y = x[..., :1] * F.to_tensor(_to_pairs(factors), x.dtype)
    return y if x.shape[-1] == 1 else y + x[..., 1:] * F.to_tensor(_to_pairs(1j * factors), x.dtype)


def _pad_samples(x: Value, length: int) -> Value:
    return F.pad_axis(x, 1, 0, length - x.shape[1])


def _transform_rows(x: Value, length: int, bin_count: int, sign: int) -> Value:
    """Return the first `bin_count` bins of the DFT of each row of `x`, zero-padded to `length`.

    `x` is [row, sample, 1 or 2], and the result is [row, bin, 2].
    """
    row_count, (sample_count, part_count) = x.shape[0], map(get_assumptions().specialise, x.shape[1:])
    if length <= MAX_DIRECT_LENGTH:
        roots = _compute_roots_of_unity(np.outer(np.arange(sample_count), np.arange(bin_count)), length, sign)
        matrix = _to_pairs(np.stack([roots, 1j * roots][:part_count], 1)).reshape(
            sample_count * part_count, 2 * bin_count
        )
        return (x.reshape(row_count, sample_count * part_count) @ F.to_tensor(matrix, x.dtype)).reshape(
            row_count, bin_count, 2
        )
    height = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    if height == 1:
        return _transform_by_convolution(_pad_samples(x, length), length, bin_count, sign)
    # Cooley-Tukey: view the samples as a matrix, transform its columns, multiply by twiddle factors, and transform its
    # rows.
    width = length // height
    columns = _pad_samples(x, length).reshape(row_count, height, width, part_count).transpose(0, 2, 1, 3)
    y = _transform_rows(columns.reshape(row_count * width, height, part_count), height, height, sign).reshape(
        row_count, width, height, 2
    )
    twiddles = _compute_roots_of_unity(np.outer(np.arange(width), np.arange(height)), length, sign)
    y = _multiply_complex(y, twiddles).transpose(0, 2, 1, 3)
    row_bin_count = -(-bin_count // height)
    y = _transform_rows(y.reshape(row_count * height, width, 2), width, row_bin_count, sign).reshape(
        row_count, height, row_bin_count, 2
    )
    return y.transpose(0, 2, 1, 3).reshape(row_count, row_bin_count * height, 2)[:, :bin_count]


def _transform_by_convolution(x: Value, length: int, bin_count: int, sign: int) -> Value:
    """Transform rows of prime `length` with Bluestein's algorithm.

    Because 2jk = j² + k² - (k - j)², the DFT is a convolution with a chirp.
    """
    padded_length = 1 << (2 * length).bit_length()
    chirp = _compute_roots_of_unity(np.arange(length) ** 2, 2 * length, sign)
    response = np.concatenate([chirp, np.zeros(padded_length - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _multiply_complex(
        _transform_rows(_multiply_complex(x, chirp), padded_length, padded_length, FORWARD),
        np.fft.fft(response) / padded_length,
    )
    return _multiply_complex(_transform_rows(spectrum, padded_length, bin_count, INVERSE), chirp[:bin_count])


def _transform_signal(x: Value, length: int, bin_count: int, sign: int) -> Value:
    """Apply `_transform_rows`, with exact zeros where the spectrum of a real signal has no imaginary part.

    A factored transform leaves rounding noise in the first and the middle bin, whose sign would flip their phase.
    """
    y = _transform_rows(x, length, bin_count, sign)
    if x.shape[-1] != 1 or length <= MAX_DIRECT_LENGTH:
        return y
    return F.where(F.to_tensor((2 * np.arange(bin_count) % length == 0)[:, None] & [False, True]), 0, y)


def _read_scalar(scalar: Value) -> Size:
    return scalar.reshape(1).read_sizes()[0]


def _specialise_length(length: Size) -> int:
    """Check `length` and return it as a literal. It decides the factorisation, so each length needs a variant."""
    get_assumptions().require(length, ">=", 1, "requires a transform length >= 1")
    get_assumptions().require(
        MAX_TRANSFORM_LENGTH, ">=", length, f"requires a transform length <= {MAX_TRANSFORM_LENGTH}"
    )
    return get_assumptions().specialise(length)


def _to_signal(x: Value) -> Value:
    parts = get_assumptions().specialise(x.shape[-1])
    if parts not in (1, 2):
        raise ShapeError(f"requires a last axis of size 1 (real) or 2 (complex), got {parts}", x.shape[-1])
    return widen_tensor(F.require_shape(x, (*x.shape[:-1], parts)))


@onnx_op(since=20)
def DFT(
    x: Value, dft_length: Value | None = None, axis: Value | int = -2, *, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = x.normalise_axis(axis if isinstance(axis, int) else get_assumptions().specialise(_read_scalar(axis)))
    if axis == x.ndim - 1:
        raise ShapeError(f"cannot transform axis {axis}, which holds the real and imaginary parts")
    signal, to_real = F.move_axis(_to_signal(x), axis, -2), inverse and onesided
    *batch, input_length, parts = signal.shape
    length = _specialise_length(
        _read_scalar(dft_length) if dft_length is not None else 2 * (input_length - 1) if to_real else input_length
    )
    half = length // 2 + 1
    padded_length = half if to_real else length
    rows = _pad_samples(
        F.narrow(signal.reshape(prod(batch), input_length, parts), 1, 0, minimum(input_length, padded_length)),
        padded_length,
    )
    if to_real:
        # Each bin except the first and the middle one also represents its complex conjugate.
        rows = rows * F.to_tensor(np.where(2 * np.arange(half) % length, 2, 1)[:, None], rows.dtype)
    y = _transform_signal(rows, length, half if onesided and not inverse else length, INVERSE if inverse else FORWARD)
    y = y[..., :1] if to_real else y
    y = y / length if inverse else y
    return F.move_axis(y.reshape(*batch, *y.shape[1:]), -2, axis).astype(x.dtype)


@onnx_op("DFT")
def transform_along_attribute(x: Value, dft_length: Value | None = None, *, axis: int = 1, **attributes: int) -> Value:
    return DFT(x, dft_length, axis, **attributes)


@onnx_op()
def STFT(
    x: Value, frame_step: Value, window: Value | None = None, frame_length: Value | None = None, *, onesided: int = 1
) -> Value:
    # PyTorch exports real signals without their last axis.
    signal = _to_signal(x[..., None] if x.ndim == 2 else x)
    batch, sample_count, parts = signal.shape
    length = _specialise_length(
        _read_scalar(frame_length) if frame_length is not None else sample_count if window is None else window.shape[0]
    )
    frames = F.extract_windows(signal, [length], [get_assumptions().specialise(_read_scalar(frame_step))], [1])
    if window is not None:
        frames = frames * F.require_shape(widen_tensor(window), [length])[:, None]
    frame_count, bin_count = frames.shape[1], length // 2 + 1 if onesided else length
    y = _transform_signal(frames.reshape(batch * frame_count, length, parts), length, bin_count, FORWARD)
    return y.reshape(batch, frame_count, bin_count, 2).astype(x.dtype)


@onnx_op()
def MelWeightMatrix(*scalars: Value, output_datatype: int = 1) -> Value:
    """Return triangular filters whose corners are evenly spaced in mels, and then rounded down to integer bins."""
    band_count, length, sample_rate, *edges = (scalar.numpy().item() for scalar in scalars)
    if min(band_count, length, *edges) < 0 or sample_rate <= 0:
        raise ShapeError(
            f"requires sample_rate > 0 and no negative size or frequency, got num_mel_bins={band_count}, "
            f"dft_length={length}, sample_rate={sample_rate} and edge frequencies {edges}"
        )
    low, high = np.log1p(np.divide(edges, 700))
    hertz = 700 * np.expm1(low + (high - low) * np.arange(band_count + 2) / (band_count + 2))
    corners, bins = (length + 1) * hertz // sample_rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return F.to_tensor(weights, to_numpy_dtype(output_datatype))
