"""Small models for the dump and compare tests, their expected tensors in NumPy, and faults to inject into them."""

import weakref

import numpy as np

from kernelrt.device.cpu import CpuRuntime
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes import Pass, rule
from kernelrt.kernel.jit import compiler
from kernelrt.kernel.maths import elementary_functions, scalar_ops
from tests import numpy_reference
from tests.model_builders import graph, ints, model, node, normal

F32 = np.float32


def build_dense_model(rng):
    """Return a two-layer model, its feeds, and its expected tensors by name."""
    x, w, b, v = normal(rng, 5, 24), normal(rng, 24, 32) / 4, normal(rng, 32), normal(rng, 32, 8) / 4
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("Relu", "s", "h"), node("MatMul", "h v", "q")]
    nodes += [node("Neg", "q", "n"), node("Exp", "n", "e"), node("Tanh", "e", "y")]
    q = (h := np.maximum(x @ w + b, 0)) @ v
    tensors = {"p": x @ w, "s": x @ w + b, "h": h, "q": q, "n": -q, "e": np.exp(-q), "y": np.tanh(np.exp(-q))}
    return model(nodes, {"x": (F32, ["n", 24])}, "y", {"w": w, "b": b, "v": v}), {"x": x}, tensors


def build_convolution_model(rng):
    """Return a model of two convolutions, its feeds, and its expected tensors by name.

    The first result is written inside a padded channels-last image, and its 20 channels leave a block partly filled.
    """
    x, w, v = normal(rng, 2, 3, 6, 5), normal(rng, 20, 3, 1, 1), normal(rng, 4, 20, 3, 3) / 8
    nodes = [
        node("Conv", "x w", "c"),
        node("Sigmoid", "c", "h"),
        node("Conv", "h v", "y", pads=[1] * 4, strides=[2, 2]),
    ]
    h = 1 / (1 + np.exp(-(c := numpy_reference.conv(x, w))))
    tensors = {"c": c, "h": h, "y": numpy_reference.conv(h, v, pad=1)[:, :, ::2, ::2]}
    return model(nodes, {"x": x}, "y", {"w": w, "v": v}), {"x": x}, tensors


def build_segmented_model(rng):
    """Return a model, its feeds, and its expected tensors. A data-dependent size makes an NPU fall back to the CPU."""
    x, w, v = normal(rng, 9, 16), normal(rng, 16, 16) / 4, normal(rng, 16, 4)
    nodes = [node("MatMul", "x w", "p"), node("Compress", "p keep", "c", axis=0), node("MatMul", "c v", "y")]
    feeds = {"x": x, "keep": np.arange(9) % 3 > 0}
    tensors = {"p": x @ w, "c": (x @ w)[feeds["keep"]], "y": (x @ w)[feeds["keep"]] @ v}
    return model(nodes, feeds, "y", {"w": w, "v": v}), feeds, tensors


def build_loop_model(rng, iteration_count=3):
    """Return a loop of h = tanh(h w) with a branch in its body, its feeds, and each tensor's values by iteration."""
    x, w = normal(rng, 2, 16), normal(rng, 16, 16) / 4
    then, other = graph([node("Tanh", "p", "t")], {}, "t"), graph([node("Neg", "p", "u")], {}, "u")
    steps = [node("MatMul", "h w", "p"), node("If", "go", "new", then_branch=then, else_branch=other)]
    body = graph(steps, {"i": np.array(0), "go": np.array(True), "h": (F32, None)}, "go new")
    nodes = [node("Loop", "n _ x", "last", body=body), node("Abs", "last", "y")]
    states = [x]
    for _ in range(iteration_count):
        states.append(np.tanh(states[-1] @ w))
    tensors = {"p": [h @ w for h in states[:-1]], "t": states[1:], "new": states[1:], "last": states[-1:]}
    feeds = {"n": np.array(iteration_count), "x": x}
    return model(nodes, feeds, "y", {"w": w}), feeds, tensors | {"y": [abs(states[-1])]}


def build_random_model(rng):
    """Return a model and its feeds. Like a speech model, it samples durations and then noise of that length."""
    x = normal(rng, 4, 16)
    nodes = [node("RandomUniformLike", "x", "u", low=0.5, high=3.0), node("Ceil", "u", "d")]
    nodes += [node("ReduceSum", "d", "total", keepdims=0), node("Range", "zero total one", "steps")]
    nodes += [node("RandomNormalLike", "steps", "noise"), node("Add", "steps noise", "y")]
    return model(nodes, {"x": x}, "y", {"zero": F32(0), "one": F32(1)}), {"x": x}


def build_norm_model(rng, scale=300):
    """Return an RMS norm and its feeds. At the default `scale`, the squares exceed float16's maximum of 65504."""
    x = normal(rng, 4, 64) * F32(scale)
    nodes = [node("Abs", "x", "a"), node("Mul", "a a", "square"), node("ReduceMean", "square axes", "power")]
    nodes += [node("Sqrt", "power", "scale"), node("Div", "x scale", "unit"), node("Tanh", "unit", "y")]
    return model(nodes, {"x": x}, "y", {"axes": ints(1)}), {"x": x}


def inject_wrong_rewrite(monkeypatch, replacement=lambda x: -P.Elementwise("exp")(x)):
    """Add a CPU pass that rewrites exp(-x) to `replacement(x)`."""

    @rule(P.Elementwise)
    def negate_outside(value):
        match value:
            case Value(P.Elementwise("exp"), (Value(P.Elementwise("neg"), (x,)),)):
                return replacement(x)
        return None

    passes = CpuRuntime.passes
    monkeypatch.setattr(
        CpuRuntime, "passes", lambda *arguments: [Pass("moving signs", [negate_outside]), *passes(*arguments)]
    )


def inject_wrong_kernel(monkeypatch, directory):
    """Make tanh 0.2% too large, with a kernel cache under `directory` so that no other test reads that code."""
    monkeypatch.setenv("KERNELRT_CACHE_DIR", str(directory / "wrong kernels"))
    monkeypatch.setattr(compiler, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setitem(scalar_ops.COSTLY_OPERATIONS, "tanh", lambda x: elementary_functions.tanh(x) * 1.002)
