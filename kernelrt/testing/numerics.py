"""Compares operators and small models with NumPy, within the device's stated `tolerance`."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from kernelrt.graph import KernelGraph
from kernelrt.runtime import KernelRuntime
from kernelrt.testing.fixtures import DeviceTestBase, load_program


@attrs.frozen
class Case:
    shape: tuple[int, ...]
    """The input shape. Most sizes are deliberately not multiples of a block or vector width."""
    build: Callable[..., Any]
    """Builds the output from the graph's `op` method and the input tensor."""
    compute_expected: Callable[[np.ndarray], np.ndarray]


def _generate_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _extract_windows(x: np.ndarray, window_size: int, stride: int, pad: int) -> np.ndarray:
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    return sliding_window_view(padded, (window_size, window_size), (2, 3))[:, :, ::stride, ::stride]


def _compute_conv(x: np.ndarray, filters: np.ndarray, stride: int = 1) -> np.ndarray:
    return np.einsum("nchwij,fcij->nfhw", _extract_windows(x, 3, stride, 1), filters)


def _compute_softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _compute_layer_norm(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


UP_WEIGHTS, DOWN_WEIGHTS, BIAS = _generate_normal(37, 50) / 6, _generate_normal(50, 37) / 7, _generate_normal(37)
STEM = _generate_normal(20, 3, 3, 3) / 5
BODY = _generate_normal(20, 20, 3, 3) / 13
DEPTHWISE = _generate_normal(20, 1, 3, 3)
PADS, ROWS = [1, 1, 1, 1], np.array([4, 0, -1])


def _build_residual_network(op: Any, x: Any) -> Any:
    stem = op("Relu", op("Conv", x, STEM, pads=PADS, strides=[2, 2]))
    return op("GlobalAveragePool", op("Relu", op("Conv", stem, BODY, pads=PADS) + stem))


def _compute_residual_network(x: np.ndarray) -> np.ndarray:
    stem = _compute_conv(x, STEM, 2).clip(0)
    return (_compute_conv(stem, BODY) + stem).clip(0).mean((2, 3), keepdims=True)


def _build_transformer_layer(op: Any, x: Any) -> Any:
    mixed = op("Softmax", x @ op("Transpose", x, perm=[0, 2, 1]) / 6) @ x
    normed = op("LayerNormalization", mixed + x, BIAS)
    return op("Relu", normed @ UP_WEIGHTS) @ DOWN_WEIGHTS + normed


def _compute_transformer_layer(x: np.ndarray) -> np.ndarray:
    normed = _compute_layer_norm(_compute_softmax(x @ x.mT / 6) @ x + x) * BIAS
    return (normed @ UP_WEIGHTS).clip(0) @ DOWN_WEIGHTS + normed


CASES = {
    "broadcast": Case((5, 37), lambda op, x: x * BIAS - 1, lambda x: x * BIAS - 1),
    "exp": Case((5, 37), lambda op, x: op("Exp", x), np.exp),
    "where": Case((5, 37), lambda op, x: op("Where", op("Less", x, BIAS), x, BIAS), lambda x: np.minimum(x, BIAS)),
    "mean": Case((3, 19, 5), lambda op, x: x.mean(1), lambda x: x.mean(1)),
    "softmax": Case((5, 37), lambda op, x: op("Softmax", x), _compute_softmax),
    "layer_norm": Case(
        (5, 37), lambda op, x: op("LayerNormalization", x, BIAS), lambda x: _compute_layer_norm(x) * BIAS
    ),
    "transpose": Case((3, 19, 37), lambda op, x: op("Transpose", x), np.transpose),
    "concat": Case(
        (5, 37), lambda op, x: op("Concat", x, DOWN_WEIGHTS, axis=0), lambda x: np.vstack([x, DOWN_WEIGHTS])
    ),
    "gather": Case((5, 37), lambda op, x: op("Gather", x, ROWS, axis=1), lambda x: x[:, ROWS]),
    "matmul": Case((3, 19, 37), lambda op, x: x @ UP_WEIGHTS, lambda x: x @ UP_WEIGHTS),
    "conv": Case((2, 20, 9, 11), lambda op, x: op("Conv", x, BODY, pads=PADS), lambda x: _compute_conv(x, BODY)),
    "depthwise_conv": Case(
        (2, 20, 9, 11),
        lambda op, x: op("Conv", x, DEPTHWISE, pads=PADS, group=20),
        lambda x: np.einsum("nchwij,cij->nchw", _extract_windows(x, 3, 1, 1), DEPTHWISE[:, 0]),
    ),
    "max_pool": Case(
        (2, 20, 9, 11),
        lambda op, x: op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2]),
        lambda x: _extract_windows(x, 3, 2, 0).max((4, 5)),
    ),
    "perceptron": Case(
        (5, 37),
        lambda op, x: op("Tanh", x @ UP_WEIGHTS) @ DOWN_WEIGHTS + BIAS,
        lambda x: np.tanh(x @ UP_WEIGHTS) @ DOWN_WEIGHTS + BIAS,
    ),
    "residual_network": Case((2, 3, 17, 19), _build_residual_network, _compute_residual_network),
    "transformer_layer": Case((2, 11, 37), _build_transformer_layer, _compute_transformer_layer),
}


class NumericTests(DeviceTestBase):
    @pytest.mark.parametrize("name", CASES)
    def test_run_task_matches_numpy(self, runtime: KernelRuntime, name: str) -> None:
        case, graph = CASES[name], KernelGraph()
        graph.output("y", case.build(graph.op, graph.input("x", "float32", case.shape)))
        x = _generate_normal(*case.shape)
        actual = runtime.run_task(load_program(runtime, graph), {"x": x})["y"].to_host()
        expected = case.compute_expected(x.astype(np.float64))
        assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
        assert np.linalg.norm(actual - expected) <= runtime.tolerance * np.linalg.norm(expected)
