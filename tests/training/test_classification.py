"""Which initialisers are trained in a model without exporter metadata."""

import numpy as np
import pytest
import torch

from kernelrt import SGD, MeanSquaredError, Trainer
from tests.model_builders import model, node, normal

OPERATIONS = {
    "Sub": ("x p", torch.sub),
    "Div": ("x p", torch.div),
    "Pow": ("x p", torch.pow),
    "Max": ("x p", torch.maximum),
    "Min": ("x p", torch.minimum),
    "Sqrt": ("p", lambda _, p: p.sqrt()),
    "Trilu": ("p", lambda _, p: p.triu()),
    "Where": ("condition p x", lambda x, p: torch.where(torch.eye(4, dtype=torch.bool), p, x)),
}


@pytest.mark.parametrize("op_type", OPERATIONS)
def test_operand_of_differentiable_operator_is_trained(op_type, rng):
    (inputs, function), (x, initial, target) = OPERATIONS[op_type], rng.uniform(1, 2, (3, 4, 4)).astype(np.float32)
    proto = model([node(op_type, inputs, "y")], {"x": x}, "y", {"p": initial, "condition": np.eye(4, dtype=bool)})
    trainer, parameter = Trainer(proto, MeanSquaredError(), SGD(0.5)), torch.tensor(initial, requires_grad=True)
    trainer.step({"x": x, "target": target})
    torch.nn.functional.mse_loss(function(torch.tensor(x), parameter), torch.tensor(target)).backward()
    np.testing.assert_allclose(trainer.weights_to_host()["p"], initial - 0.5 * parameter.grad.numpy(), atol=1e-6)


def test_constants_are_not_trained(rng):
    steps = {
        "mean": ("Sub", normal(rng, 3, 1, 1)),
        "deviation": ("Div", normal(rng, 3, 1, 1)),
        "w": ("MatMul", normal(rng, 3, 1)),
        "b": ("Add", normal(rng, 1)),
        "half": ("Mul", np.float32(0.5)),
        "shift": ("Add", normal(rng, 1)),
        "additive_mask": ("Add", np.float32([0, -1e9])),
        "binary_mask": ("Mul", np.float32([1, 0])),
        "epsilon": ("Add", np.float32([1e-5, 1e-5])),
        "layer_scale": ("Mul", np.float32([1e-5, 1e-5])),
        "exponents": ("Pow", np.float32([2, 3])),
    }
    nodes = [node(op, f"x{index} {name}", f"x{index + 1}") for index, (name, (op, _)) in enumerate(steps.items())]
    nodes += [node("Sub", "x4 threshold", "margin"), node("Greater", "margin half", "condition")]
    nodes += [node("Where", f"condition x{len(steps)} x4", "y")]
    weights = {name: array for name, (_, array) in steps.items()} | {
        "threshold": normal(rng, 2),
        "unused": normal(rng, 4),
    }
    proto = model(nodes, {"x0": normal(rng, 2, 3, 2, 3)}, "y", weights)
    assert Trainer(proto, MeanSquaredError()).trainable == ("w", "b", "layer_scale")
