"""Small PyTorch networks, each with its ONNX export and its batches."""

import functools
import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(11, 16), nn.Parameter(torch.randn(6, 16))
        self.qkv, self.out = nn.Linear(16, 48, bias=False), nn.Linear(16, 16)
        self.norms = nn.ModuleList([nn.LayerNorm(16), nn.LayerNorm(16)])
        self.feed_forward, self.head = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), nn.Linear(16, 4)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        q, k, v = self.qkv(self.norms[0](x)).reshape(-1, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return self.head((x + self.feed_forward(self.norms[1](x))).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 5, batch_first=True), nn.Linear(5, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def build_mlp():
    return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def build_cnn():
    norm = nn.BatchNorm2d(16)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), norm, nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.SiLU()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 4)),
    )


NETWORKS = {
    "mlp": (build_mlp, (7,)),
    "cnn": (build_cnn, (3, 11, 10)),
    "transformer": (Transformer, (6,)),
    "lstm": (Recurrent, (4, 3)),
}


def build_network(name):
    torch.manual_seed(0)
    return NETWORKS[name][0]().eval()


def create_batch(name, index, rows=8):
    rng, shape = np.random.default_rng(index), (rows, *NETWORKS[name][1])
    x = rng.integers(0, 11, shape) if name == "transformer" else rng.standard_normal(shape, np.float32)
    return {"x": x, "labels": rng.integers(0, 4, rows)}


def export_network(net, x, **settings):
    """Return the serialised ONNX model of `net`, with the parameters under their PyTorch names."""
    settings |= {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "rows"}}, "opset_version": 20}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, torch.tensor(x), file := io.BytesIO(), dynamo=False, do_constant_folding=False, **settings
        )
    return file.getvalue()


def export_loss_network(network, inputs, **settings):
    """Export a network whose output is its loss, with the parameters under their own names."""
    settings |= {"output_names": ["loss"], "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, inputs, file := io.BytesIO(), dynamo=False, **settings)
    return onnx.load_from_string(file.getvalue())


@functools.cache
def get_exported_model(name):
    return export_network(build_network(name), create_batch(name, 0)["x"])


def train_with_pytorch(net, optimizer, batches, loss=nn.functional.cross_entropy):
    """Train `net` on `batches`, and return the loss of each step."""
    losses = []
    for feeds in batches:
        x, target = map(torch.tensor, feeds.values())
        optimizer.zero_grad()
        losses.append(loss(net(x), target))
        losses[-1].backward()
        optimizer.step()
    return [each.item() for each in losses]


def assert_same_weights(weights, net, tolerance=1e-4):
    expected = dict(net.named_parameters())
    assert weights.keys() == expected.keys()
    for name, array in weights.items():
        np.testing.assert_allclose(array, expected[name].detach(), 0, tolerance, err_msg=name)
