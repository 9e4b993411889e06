"""Batch norm and dropout inside functions and branches."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

from kernelrt import SGD, MeanSquaredError, Trainer
from kernelrt.device.ipu import IpuBackend, IpuStrategy
from tests.model_builders import graph, model, node, normal, run_onnxruntime
from tests.training.networks import export_network

OPERANDS = "x scale bias mean variance"


def wrap_in_functions(nodes):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    call = node("Inner", OPERANDS, "y", domain="local")
    bodies = {"Inner": nodes, "Outer": [call]}
    functions = [helper.make_function("local", name, OPERANDS.split(), ["y"], x, opsets) for name, x in bodies.items()]
    return [node("Outer", OPERANDS, "result", domain="local")], functions


def wrap_in_branch(nodes):
    branches = {"then_branch": graph(nodes, {}, "y"), "else_branch": graph([node("Mul", "x scale", "z")], {}, "z")}
    condition = [node("ReduceMax", "x", "largest", keepdims=0), node("Cast", "largest", "condition", to=9)]
    return [*condition, node("If", "condition", "result", **branches)], []


def create_model(wrap, is_training, rng):
    statistics = " next_mean next_variance" * is_training
    nodes = [node("BatchNormalization", OPERANDS, f"normalised{statistics}", training_mode=int(is_training))]
    nodes += [node("Constant", "", "mode", value=onnx.numpy_helper.from_array(np.array(is_training)))]
    nodes += [node("Dropout", "normalised _ mode", "y")]
    nodes, functions = wrap(nodes)
    weights = {name: rng.uniform(1, 2, 4).astype(np.float32) for name in OPERANDS.split()[1:]}
    proto = model(nodes, {"x": ("f4", ["rows", 4])}, "result", weights, domains={"local": 1})
    proto.functions.extend(functions)
    return proto, weights


@pytest.mark.parametrize("wrap", [wrap_in_functions, wrap_in_branch])
def test_inference_mode_statistics_are_not_trained(wrap, rng):
    assert Trainer(create_model(wrap, False, rng)[0], MeanSquaredError()).trainable == ("scale", "bias")


@pytest.mark.parametrize("wrap", [wrap_in_functions, wrap_in_branch])
def test_training_mode_updates_statistics_and_is_off_in_evaluate_and_save(wrap, rng, tmp_path):
    (proto, initial), x = create_model(wrap, True, rng), normal(rng, 16, 4)
    trainer = Trainer(proto, MeanSquaredError(), SGD(0.1))
    assert (trainer.step({"x": x, "target": x})["result"] == 0).any()
    weights = trainer.weights_to_host()
    np.testing.assert_allclose(weights["mean"], 0.9 * initial["mean"] + 0.1 * x.mean(0), atol=1e-6)
    np.testing.assert_allclose(weights["variance"], 0.9 * initial["variance"] + 0.1 * x.var(0), atol=1e-6)
    expected = (x - weights["mean"]) / np.sqrt(weights["variance"] + 1e-5) * weights["scale"] + weights["bias"]
    np.testing.assert_allclose(trainer.evaluate({"x": x})["result"], expected, atol=1e-5)
    trainer.save(tmp_path / "tuned.onnx")
    np.testing.assert_allclose(run_onnxruntime(onnx.load(tmp_path / "tuned.onnx"), {"x": x})[0], expected, atol=1e-5)


def test_ipu_backend_updates_statistics_in_functions(rng):
    (proto, initial), x = create_model(wrap_in_functions, True, rng), normal(rng, 16, 4)
    backend = IpuBackend(IpuStrategy(optimizer=SGD(0.1), loss=MeanSquaredError()))
    backend.compile(proto)
    backend.run({"x": x, "target": x})
    np.testing.assert_allclose(backend.weights_to_host()["mean"], 0.9 * initial["mean"] + 0.1 * x.mean(0), atol=1e-6)


def test_modules_exported_as_functions_match_pytorch(rng, tmp_path):
    torch.manual_seed(0)
    block, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), normal(rng, 16, 4)
    block(torch.tensor(x))
    network = nn.Sequential(block, copy.deepcopy(block)).eval()
    trainer = Trainer(export_network(network, x, export_modules_as_functions=True), MeanSquaredError(), SGD(0.5))
    trainer.step({"x": x, "target": x})
    nn.functional.mse_loss(network(torch.tensor(x)), torch.tensor(x)).backward()
    torch.optim.SGD(network.parameters(), 0.5).step()
    trainer.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(saved := onnx.load(tmp_path / "tuned.onnx"), full_check=True)
    np.testing.assert_allclose(run_onnxruntime(saved, {"x": x})[0], network(torch.tensor(x)).detach(), atol=1e-5)
