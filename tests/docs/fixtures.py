"""The files that the code blocks in the docs may assume to exist."""

import numpy as np
import onnx
from onnx import helper

from tests.model_builders import model, normal


def build_small_network(rng):
    """Return a model from `x`, float32[batch, 4], through `hidden` and a norm, to `y`, float32[batch, 3]."""
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["linear"], "/first/Gemm"),
        helper.make_node("Relu", ["linear"], ["hidden"], "/first/Relu"),
        helper.make_node("Pow", ["hidden", "two"], ["squares"], "/norm/Pow"),
        helper.make_node("ReduceMean", ["squares", "axes"], ["power"], "/norm/ReduceMean"),
        helper.make_node("Add", ["power", "epsilon"], ["padded"], "/norm/Add"),
        helper.make_node("Sqrt", ["padded"], ["scale"], "/norm/Sqrt"),
        helper.make_node("Div", ["hidden", "scale"], ["normed"], "/norm/Div"),
        helper.make_node("Gemm", ["normed", "w2", "b2"], ["y"], "/second/Gemm"),
    ]
    weights = {"w1": normal(rng, 4, 16), "b1": normal(rng, 16), "w2": normal(rng, 16, 3), "b2": normal(rng, 3)}
    weights |= {"two": np.float32(2), "axes": np.array([1]), "epsilon": np.float32(1e-3)}
    network = model(nodes, {"x": ("float32", ["batch", 4])}, "y", weights)
    network.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 3]))
    return network


def write_files(directory):
    rng = np.random.default_rng(0)
    onnx.save(build_small_network(rng), directory / "model.onnx")
    np.save(directory / "x.npy", x := normal(rng, 2, 4))
    np.savez(directory / "inputs.npz", x=x)
