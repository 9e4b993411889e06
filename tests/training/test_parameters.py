"""Which initialisers are trained, in a new model from PyTorch's default exporter."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

from kernelrt import SGD, MeanSquaredError, Trainer


class UntrainedNetwork(nn.Module):
    """Its norms are equal, one of them is used twice, and the exporter adds constants to the others' layers."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.twice = (nn.LayerNorm(6) for _ in range(3))
        self.groups, self.more_groups = nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)
        self.gru = nn.GRU(6, 6, batch_first=True)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("positions", torch.randn(4, 6))

    def forward(self, x):
        x = self.twice(self.groups(self.first(x + self.positions)).sin())
        return self.twice(self.more_groups(self.second(self.gru(x)[0]).sin())) / self.temperature


@pytest.fixture(scope="module")
def exported_network(tmp_path_factory):
    torch.manual_seed(0)
    net, x, path = UntrainedNetwork().eval(), torch.randn(3, 4, 6), tmp_path_factory.mktemp("fresh") / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x,), path, input_names=["x"], opset_version=18, dynamo=True, verbose=False)
    return net, path, {"x": x.numpy(), "target": torch.randn(3, 4, 6).numpy()}


def test_step_updates_only_parameters_and_matches_pytorch(exported_network):
    net, path, feeds = exported_network
    trainer = Trainer(path, MeanSquaredError(), SGD(0.5))
    trainer.step(feeds)
    nn.functional.mse_loss(net(torch.tensor(feeds["x"])), torch.tensor(feeds["target"])).backward()
    expected = {name: (x - 0.5 * x.grad).detach().numpy() for name, x in net.named_parameters()}
    actual = trainer.weights_to_host()
    np.testing.assert_allclose(actual["second.bias"], expected["second.bias"], atol=1e-5)
    # The exporter renames and rearranges some.
    np.testing.assert_allclose(
        *(np.sort(np.concatenate([x.ravel() for x in each.values()])) for each in (actual, expected)), atol=1e-5
    )


def test_onnx_checkpoint_preserves_trainable(exported_network, tmp_path):
    trainer = Trainer(exported_network[1], MeanSquaredError())
    trainer.save_checkpoint(path := tmp_path / "state.onnx")
    resumed = Trainer(path, MeanSquaredError())
    resumed.load_checkpoint(path)
    assert resumed.trainable == trainer.trainable


def test_trainable_selects_buffer_by_name(exported_network):
    assert Trainer(exported_network[1], MeanSquaredError(), trainable="positions").trainable == ("positions",)


def test_conv_with_folded_batch_norm_is_trained_under_its_name(tmp_path):
    net, path = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), tmp_path / "model.onnx"
    nn.init.normal_(net[1].weight), nn.init.normal_(net[1].bias)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.randn(2, 3, 5, 5),), path, dynamo=True, verbose=False)
    assert set(Trainer(path, MeanSquaredError()).trainable) == {"0.weight", "0.bias"}
