"""The shapes of well-known networks, with weights that take no memory until something packs them."""

import itertools

import numpy as np

from kernelrt.graph import KernelGraph
from kernelrt.graph.weights import Weight


def _add_weight(graph, *shape, dtype="float32"):
    tensor = graph.constant(np.zeros((), dtype))
    graph.weights[tensor.name] = Weight.from_array(np.broadcast_to(np.array(1e-3, dtype), shape))
    return tensor


def _add_conv(graph, x, channels, filters, kernel_size, stride=1, groups=1):
    weights = _add_weight(graph, filters, channels // groups, kernel_size, kernel_size)
    bias = np.linspace(0, 1, filters, dtype="float32")
    return graph.op("Conv", x, weights, bias, strides=[stride] * 2, pads=[kernel_size // 2] * 4, group=groups)


def _add_classifier(graph, x, channels):
    pooled = graph.op("Flatten", graph.op("GlobalAveragePool", x))
    graph.output("y", graph.op("Gemm", pooled, _add_weight(graph, channels, 1000), _add_weight(graph, 1000)))
    return graph


def build_resnet(block_counts, bottleneck=False):
    graph = KernelGraph()
    x = graph.op("Relu", _add_conv(graph, graph.input("x", "float32", ("batch", 3, 224, 224)), 3, 64, 7, 2))
    x, channels = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, block_count in enumerate(block_counts):
        for block in range(block_count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if bottleneck:
                layers = [(channels, width, 1), (width, width, 3, stride), (width, 4 * width, 1)]
            else:
                layers = [(channels, width, 3, stride), (width, width, 3)]
            y, filters = _add_conv(graph, x, *layers[0]), layers[-1][1]
            for layer in layers[1:]:
                y = _add_conv(graph, graph.op("Relu", y), *layer)
            skip = x if filters == channels else _add_conv(graph, x, channels, filters, 1, stride)
            x, channels = graph.op("Relu", y + skip), filters
    return _add_classifier(graph, x, channels)


def build_mobilenet_v1():
    graph = KernelGraph()
    x = graph.op("Relu", _add_conv(graph, graph.input("x", "float32", ("batch", 3, 224, 224)), 3, 32, 3, 2))
    channels = 32
    for filters in [64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]:
        stride = 2 if filters > channels > 32 else 1
        x = graph.op("Relu", _add_conv(graph, x, channels, channels, 3, stride, groups=channels))
        x, channels = graph.op("Relu", _add_conv(graph, x, channels, filters, 1)), filters
    return _add_classifier(graph, x, channels)


def build_matmul_chain(layer_count, width, rows, dtype="float32"):
    """Build a chain of `layer_count` MatMul nodes with square weights."""
    graph = KernelGraph()
    x = graph.input("x", dtype, (rows, width))
    for _ in range(layer_count):
        x = x @ _add_weight(graph, width, width, dtype=dtype)
    graph.output("y", x)
    return graph


def build_perceptron(rng, *widths, rows="batch"):
    """Build an MLP with random weights, named w0, b0, w1 and so on."""
    graph = KernelGraph()
    x = graph.input("x", "float32", (rows, widths[0]))
    for layer, shape in enumerate(itertools.pairwise(widths)):
        w = graph.constant(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, f"w{layer}")
        x = graph.op("Tanh", x @ w + graph.constant(rng.standard_normal(shape[1], np.float32) / 4, f"b{layer}"))
    graph.output("y", x)
    return graph
