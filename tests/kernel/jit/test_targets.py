"""Every kernel compiles for every target, whatever the host is."""

import numpy as np
import pytest
from onnx import TensorProto

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.graph.fusion.grouping import fuse
from kernelrt.graph.lowering.driver import Lowering
from kernelrt.graph.passes import run_passes
from kernelrt.kernel import choose_kernel, create_kernel_passes
from kernelrt.kernel.jit import compiler
from kernelrt.kernel.routine import KERNELS
from kernelrt.kernel.target import TARGETS
from tests.graph.operators.test_ml_trees import STUMP
from tests.model_builders import ints, model, node, normal

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def build_static_kernels_graph():
    rng, graph = np.random.default_rng(0), KernelGraph()
    image, ids = graph.input("image", "f4", ("n", 64, "h", "w")), graph.input("ids", "i8", ("n", "s"))
    features = graph.op("Relu", graph.op("Conv", image, normal(rng, 64, 64, 3, 3), pads=[1] * 4))
    features = graph.op("Conv", features, normal(rng, 64, 1, 3, 3), group=64, strides=[2, 2])
    graph.output("pooled", graph.op("MaxPool", features, kernel_shape=[2, 2]).mean(2, 3))
    graph.output("planes", graph.op("MaxPool", image, kernel_shape=[3, 3]))
    tokens = graph.op("LayerNormalization", graph.op("Gather", normal(rng, 50, 24), ids), normal(rng, 24))
    attended = graph.op("Softmax", tokens @ tokens.transpose(0, 2, 1)) @ tokens
    hidden = graph.op("Gelu", attended @ normal(rng, 24, 40))
    graph.output("maths", graph.op("Log", graph.op("Tanh", hidden) ** 1.5))
    graph.output("dense", graph.input("wide", "f4", ("n", 128)) @ normal(rng, 128, 128))
    graph.output("small_n", tokens @ normal(rng, 24, 4))
    graph.output("batched", tokens.reshape(-1, 4, 6) @ tokens.reshape(-1, 6, 4))
    graph.output("interleaved", graph.input("rgb", "f4", ("n", 3, "w")).transpose(0, 2, 1))
    graph.output("shared", graph.op("AllReduce", hidden))
    graph.output("indices", ids / ints(3))
    graph.output("half", graph.op("Cast", graph.op("Sin", hidden), to=TensorProto.FLOAT16))
    graph.output("recurrent", graph.op("GRU", tokens, normal(rng, 1, 24, 24), normal(rng, 1, 24, 8), hidden_size=8))
    graph.output("top", graph.op("TopK", graph.op("CumSum", tokens, np.int64(1)), ints(3), outputs=2)[1])
    graph.output("written", graph.op("ScatterElements", ids, ids, ids))
    graph.output("determinant", graph.op("Det", tokens.reshape(-1, 2, 2)))
    quantised, _, zero = graph.op("DynamicQuantizeLinear", tokens, outputs=3)
    graph.output("integer", graph.op("MatMulInteger", quantised, rng.integers(-128, 128, (24, 40), "i1"), zero))
    return graph


def build_data_dependent_graph():
    graph = KernelGraph()
    boxes, scores = graph.input("boxes", "f4", (1, "n", 4)), graph.input("scores", "f4", (1, 1, "n"))
    graph.output("chosen", graph.op("NonMaxSuppression", boxes, scores, ints(5)))
    graph.output("positions", graph.op("NonZero", scores))
    return graph


def build_other_domains_graph():
    svm = {"classlabels_ints": [0, 1, 2], "vectors_per_class": [1, 1, 1], "support_vectors": [1.0] * 96}
    svm |= {"coefficients": [1.0] * 6, "rho": [0.0] * 3, "prob_a": [1.0] * 3, "prob_b": [0.0] * 3}
    nodes = [node("TreeEnsembleRegressor", "x", "a", domain="ai.onnx.ml", **STUMP)]
    nodes += [node("SVMClassifier", "x", "label b", domain="ai.onnx.ml", **svm)]
    nodes += [node("MatMulNBits", "x packed scales", "c", domain="com.microsoft", K=32, N=16, block_size=32)]
    lstm = "steps w w _ _ _ _ _ scales zeros scales zeros"
    nodes += [node("DynamicQuantizeLSTM", lstm, "d", domain="com.microsoft", hidden_size=4)]
    nodes += [node("Attention", "steps steps steps", "e", q_num_heads=2, kv_num_heads=2, is_causal=1)]
    constants = {"packed": np.ones((16, 1, 16), "u1"), "scales": np.ones(16, "f4")}
    constants |= {"w": np.ones((1, 4, 16), "i1"), "zeros": np.zeros(16, "i1")}
    types = {"x": ("f4", ["n", 32]), "steps": ("f4", ["t", "n", 4])}
    domains = {"ai.onnx.ml": 3, "com.microsoft": 1}
    return KernelGraph.from_onnx(model(nodes, types, "a b c d e", constants, opset=23, domains=domains))


def iterate_kernels(graph, target):
    """Yield the kernels of every segment of `graph`, assuming 1 for each data-dependent size."""
    lowering = Lowering.from_graph(graph, graph.inputs, tuple(spec.name for spec in graph.outputs))
    contents, symbols = None, []
    while lowering:
        segment = lowering.lower_next_segment(contents, symbols)
        with segment.scope.activate():
            outputs = run_passes(list(segment.outputs.values()), create_kernel_passes(target))
            steps = fuse(dict(zip(segment.outputs, outputs, strict=True)))
        yield from (choose_kernel(step.work, target, 2)[0] for step in steps)
        queried = {query.slot: segment.outputs[query.slot] for query in segment.queries}
        contents = {slot: np.ones(value.shape, value.dtype) for slot, value in queried.items()}
        lowering, symbols = segment.continuation, segment.scope.assumptions.hints


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_to_elf_for_each_target(name):
    target = TARGETS[name]
    graphs = build_static_kernels_graph(), build_data_dependent_graph(), build_other_domains_graph()
    kernels = {kernel for graph in graphs for kernel in iterate_kernels(graph, target)}
    expected = {kernel_type for kernel_types in KERNELS.values() for kernel_type in kernel_types}
    assert {type(kernel) for kernel in kernels} == expected
    for routine in kernels | {callee for kernel in kernels for callee in kernel.callees}:
        image = compiler.compile_object(routine)
        assert image[:4] == b"\x7fELF" and image[18] == ELF_MACHINES[target.triple.split("-")[0]]


def test_load_rejects_target_that_host_cannot_run(monkeypatch):
    monkeypatch.setenv("KERNELRT_TARGET", "z80")
    with pytest.raises(kernelrt.DeviceError, match="this machine runs only native"):
        kernelrt.load(build_static_kernels_graph())
