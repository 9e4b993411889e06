"""Parameters that PyTorch's two exporters rename or deduplicate."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from kernelrt import SGD, MeanSquaredError, ModelError, Trainer
from kernelrt.graph import KernelGraph

both_exporters = pytest.mark.parametrize("dynamo", [False, True])
SHAPE = 3, 4, 6


@pytest.fixture(autouse=True)
def torch_seed():
    torch.manual_seed(0)


def export_model(network, dynamo):
    arguments, settings = (network.eval(), (torch.randn(SHAPE),)), {"input_names": ["x"], "output_names": ["y"]}
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(*arguments, dynamo=True, verbose=False, **settings).model_proto
        torch.onnx.export(*arguments, file := io.BytesIO(), dynamo=False, **settings)
    return onnx.load_from_string(file.getvalue())


def assert_training_matches_pytorch(proto, network, trainable=None, parameters=None):
    """Compare outputs after two steps, since the exporters rename and transpose the parameters."""
    x, target = torch.randn(SHAPE), torch.randn(SHAPE)
    trainer = Trainer(proto, MeanSquaredError(), SGD(0.5), trainable)
    optimizer = torch.optim.SGD(parameters or network.parameters(), 0.5)
    for _ in range(2):
        trainer.step({"x": x.numpy(), "target": target.numpy()})
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x), target).backward()
        optimizer.step()
    np.testing.assert_allclose(trainer.evaluate({"x": x.numpy()})["y"], network(x).detach(), atol=1e-5)


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(6, 6) / 3)

    def forward(self, x):
        return x @ self.matrix.T


class CopiedBlocks(nn.Module):
    """The ModuleDict is never called, so it is absent from the TorchScript exporter's node names."""

    def __init__(self):
        super().__init__()
        block = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6, bias=False), Projection())
        self.body = nn.ModuleDict({"blocks": nn.ModuleList(copy.deepcopy(block) for _ in range(2))})
        self.head = nn.Linear(6, 6)

    def forward(self, x):
        first, second = self.body["blocks"]
        return self.head(self.head(second(second(first(x)))).tanh())


@both_exporters
def test_copied_layers_train_separately_and_reused_layers_stay_tied(dynamo):
    network = CopiedBlocks()
    assert_training_matches_pytorch(export_model(network, dynamo), network)


@both_exporters
def test_patterns_select_renamed_matrices(dynamo):
    network = CopiedBlocks()
    proto, blocks = export_model(network, dynamo), network.body["blocks"]
    parameters = [*blocks[1].parameters(), blocks[0][2].weight, network.head.weight]
    saved = KernelGraph.from_onnx(proto).to_onnx()
    assert_training_matches_pytorch(saved, network, ["body.blocks.1.*", "*.0.2.weight", "head.weight"], parameters)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(6, 6, batch_first=True), nn.Linear(6, 6)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@both_exporters
def test_patterns_select_parameters_of_a_copied_recurrent_layer(dynamo):
    network = nn.Sequential(layer := Recurrence(), copy.deepcopy(layer))
    assert_training_matches_pytorch(export_model(network, dynamo), network, "1.rnn.*", [*network[1].rnn.parameters()])


@both_exporters
def test_tied_matrices_stay_tied(dynamo):
    network = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    network[2].weight = network[0].weight
    assert_training_matches_pytorch(export_model(network, dynamo), network)


@pytest.mark.parametrize("is_tied", [False, True])
def test_ambiguous_tie_is_rejected_until_trainable_resolves_it(is_tied):
    network = nn.Sequential(layer := nn.Linear(6, 6, bias=False), nn.Tanh(), copy.deepcopy(layer))
    if is_tied:
        network[2].weight = network[0].weight
    proto = export_model(network, dynamo=False)
    with pytest.raises(ModelError, match=r"'0\.weight' and '2\.weight' as one tensor"):
        Trainer(proto, MeanSquaredError())
    (identity,) = (node for node in proto.graph.node if node.op_type == "Identity")
    assert_training_matches_pytorch(proto, network, ["*", identity.input[0] if is_tied else identity.output[0]])


class Normalisation(nn.Module):
    """Its new batch norm has statistics that equal the norm's scale and bias."""

    def __init__(self):
        super().__init__()
        self.norm, self.temperature = nn.BatchNorm1d(4), nn.Parameter(torch.tensor(1.5))
        self.centres, self.widths = nn.Parameter(torch.randn(6)), nn.Parameter(torch.rand(6) + 1)
        self.register_buffer("epsilon", torch.tensor(1e-3))
        self.register_buffer("mask", torch.ones(4, 6).tril())

    def forward(self, x):
        x = self.norm((x - self.centres) / self.widths) * self.mask
        return x / (x.abs().mean(-1, keepdim=True) + self.epsilon) / self.temperature


@both_exporters
def test_parameters_are_trained_and_buffers_are_not(dynamo):
    network = Normalisation()
    assert_training_matches_pytorch(export_model(network, dynamo), network)
