"""NumPy reference implementations of layers, and an assertion that checks a graph against them."""

import numpy as np

import kernelrt
from tests.model_builders import assert_same, model, to_symbolic_types

F16, F32, F64 = np.float16, np.float32, np.float64
I8, U8, I32, I64 = np.int8, np.uint8, np.int32, np.int64


def assert_outputs_match(nodes, feeds, constants, expected, opset=21, **tolerances):
    """Assert that `nodes` compute `expected`, with static sizes, symbolic sizes, only constants, and only feeds."""
    feeds, constants = ({name: np.asarray(x) for name, x in arrays.items()} for arrays in (feeds, constants))
    operands = constants | feeds
    for inputs, weights in [
        (feeds, constants),
        (to_symbolic_types(feeds), constants),
        ({}, operands),
        (operands, {}),
    ]:
        session = kernelrt.load(model(nodes, inputs, " ".join(expected), weights, opset), host_fallback=False)
        arrays = {name: operands[name].copy() for name in inputs}
        for _ in range(2):
            # Each output is overwritten after its check, which exposes any memory that it shares.
            for actual, expected_output in zip(session.run(arrays).values(), expected.values(), strict=True):
                assert_same([actual], [expected_output], **tolerances)
                actual[...] = 99


def sample_exact(*shape, seed=0):
    """Return repeatable random multiples of 1/64 in [-2, 2), whose products are exact."""
    return (np.random.default_rng(seed).integers(-128, 128, shape) / 64).astype(F32)


def pad_image(x, top, left, bottom, right, value=0):
    return np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=value)


def extract_windows(x, kernel, stride=1):
    """Return the complete windows of `x`, from (N, C, H, W) to (N, C, rows, columns, *kernel)."""
    return np.lib.stride_tricks.sliding_window_view(x, kernel, axis=(2, 3))[:, :, ::stride, ::stride]


def conv(x, w, group=1, pad=0):
    parts = zip(np.split(pad_image(x, *[pad] * 4), group, axis=1), np.split(w, group), strict=True)
    return np.concatenate(
        [np.einsum("nchwij,ocij->nohw", extract_windows(a, b.shape[2:]), b) for a, b in parts], axis=1
    )


def create_batch_norm_parameters(channels, seed=0):
    scale, bias, mean, var = (sample_exact(channels, seed=seed + i) for i in range(1, 5))
    return {"scale": scale, "bias": bias, "mean": mean, "var": np.abs(var) + F32(0.5)}


def batch_norm(x, parameters):
    p = {name: value.reshape((-1,) + (1,) * (x.ndim - 2)) for name, value in parameters.items()}
    return (x - p["mean"]) / np.sqrt(p["var"] + F32(1e-5)) * p["scale"] + p["bias"]


def layer_norm(x, gain, bias=0, eps=1e-5, keepdims=True):
    centred = x - x.mean(-1, keepdims=keepdims)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=keepdims) + eps) * gain + bias


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def quantise(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero.astype(F32), limits.min, limits.max).astype(zero.dtype)
