"""An update over several batches equals PyTorch's update on one batch of all their rows."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from kernelrt import SGD, CrossEntropy, MeanSquaredError, Trainer
from kernelrt.device.ipu import IpuBackend, IpuStrategy
from tests.model_builders import model, node, normal
from tests.training.networks import export_loss_network

CLASS_WEIGHTS = torch.tensor([0.5, 1, 2, 4])

LOSSES = {
    "sum": lambda y, labels, w: y.square().sum(),
    "mean": lambda y, labels, w: y.square().mean(),
    "mean of sums": lambda y, labels, w: y.square().sum(-1).mean(),
    "sum of means": lambda y, labels, w: y.square().mean(-1).sum(-1) / 2,
    "mean of transposed sums": lambda y, labels, w: y.T.square().sum(0).mean(),
    "sum over row count": lambda y, labels, w: y.square().sum() / y.shape[0],
    "sum over column count": lambda y, labels, w: y.square().sum() / y.shape[1],
    "regularised sum": lambda y, labels, w: y.square().sum() + 0.3 * w.square().sum(),
    "masked mean": lambda y, labels, w: (y[:, 0].square() * (labels >= 0)).sum() / (labels >= 0).sum(),
    "cross-entropy": lambda y, labels, w: functional.cross_entropy(y, labels),
    "class weights": lambda y, labels, w: functional.cross_entropy(y, labels, CLASS_WEIGHTS),
    "summed cross-entropy": lambda y, labels, w: functional.cross_entropy(y, labels, reduction="sum"),
}
EQUAL_BATCH_LOSSES = {
    "sum and mean": lambda y, labels, w: y.square().sum() + 5 * y.sin().mean(),
    "sum of normalised rows": lambda y, labels, w: (y.square() / y.shape[0]).sum(),
}


class Network(nn.Module):
    def __init__(self, loss_function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.loss_function = nn.Linear(3, 4), loss_function

    def forward(self, x, labels):
        return self.loss_function(self.layer(x), labels, self.layer.weight)


@pytest.fixture
def feeds(rng):
    """Rows 4 to 7 have only ignored labels."""
    return {"x": normal(rng, 12, 3), "labels": np.array([0, 1, 2, 3, *[-100] * 5, 1, -100, 3])}


def export_with_loss(name, feeds, is_dynamic=True):
    """Return the model, the names of its inputs, and the weights after PyTorch's update on all of `feeds`."""
    network = Network((LOSSES | EQUAL_BATCH_LOSSES)[name])
    tensors = [torch.tensor(array) for array in feeds.values()]
    axes = {name: {0: "rows"} for name in feeds} if is_dynamic else None
    proto = export_loss_network(network, tuple(x[:4] for x in tensors), input_names=[*feeds], dynamic_axes=axes)
    network(*tensors).backward()
    expected = {name: (x - 0.1 * x.grad).detach().numpy() for name, x in network.named_parameters()}
    return proto, [spec.name for spec in proto.graph.input], expected


def assert_weights_equal(actual, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("name", "is_dynamic"),
    [*((name, True) for name in LOSSES | EQUAL_BATCH_LOSSES), ("sum over row count", False), ("sum of means", False)],
)
def test_trainer_accumulates_loss_in_model(name, is_dynamic, feeds):
    proto, input_names, expected = export_with_loss(name, feeds, is_dynamic)
    trainer = Trainer(proto, "loss", SGD(0.1), ["layer.*"], accumulate=3)
    boundaries = [4, 7] if is_dynamic and name in LOSSES else [4, 8]
    for rows in np.split(np.arange(12), boundaries):
        trainer.step({name: feeds[name][rows] for name in input_names})
    assert_weights_equal(trainer.weights_to_host(), expected)


@pytest.mark.parametrize("name", ["regularised sum", "sum over row count", "masked mean", "class weights"])
@pytest.mark.parametrize("settings", [{"replicas": 3}, {"num_ipus": 2, "pipelining": True, "gradient_accumulation": 3}])
def test_ipu_backend_accumulates_loss_in_model(name, settings, feeds):
    proto, input_names, expected = export_with_loss(name, feeds)
    backend = IpuBackend(IpuStrategy(optimizer=SGD(0.1), trainable="layer.*", micro_batch_size=4, **settings))
    backend.compile(proto)
    assert backend.run({name: feeds[name] for name in input_names}).keys() == {"loss"}
    assert_weights_equal(backend.weights_to_host(), expected)


@pytest.mark.parametrize("kind", ["labels", "probabilities", "squares"])
def test_trainer_weights_batches_of_added_loss_by_term_count(kind, feeds, rng):
    target = feeds["labels"] if kind == "labels" else rng.dirichlet([1] * 4, 12).astype(np.float32)
    loss, function = (
        (MeanSquaredError(), nn.MSELoss()) if kind == "squares" else (CrossEntropy(), nn.CrossEntropyLoss())
    )
    initial = normal(rng, 3, 4)
    proto = model([node("MatMul", "x w", "y")], {"x": ("f4", ["rows", 3])}, "y", {"w": initial})
    trainer, weight = Trainer(proto, loss, SGD(0.1), accumulate=3), torch.tensor(initial, requires_grad=True)
    for rows in np.split(np.arange(12), [5, 7]):
        trainer.step({"x": feeds["x"][rows], loss.target: target[rows]})
    function(torch.tensor(feeds["x"]) @ weight, torch.tensor(target)).backward()
    assert_weights_equal(trainer.weights_to_host(), {"w": initial - 0.1 * weight.grad.numpy()})
