"""A step whose gradient or statistics are not finite fails, and changes nothing."""

import numpy as np
import pytest
import torch
from torch import nn

from kernelrt import AdamW, DeviceError, MeanSquaredError, Trainer
from kernelrt.device.ipu import IpuBackend, IpuStrategy
from tests.model_builders import model, node, normal
from tests.training.networks import export_network


def read_state(trainer, directory):
    trainer.save_checkpoint(directory / "state.npz")
    with np.load(directory / "state.npz") as file:
        return dict(file)


@pytest.fixture
def feeds(rng):
    return {"x": normal(rng, 12, 4), "target": normal(rng, 12, 4)}


def corrupt_last_row(feeds, name, value):
    array = feeds[name].copy()
    array[-1, 0] = value
    return feeds | {name: array}


def export_with_batch_norm(feeds):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    return export_network(network, feeds["x"], training=torch.onnx.TrainingMode.TRAINING)


@pytest.mark.parametrize(("device", "accumulate"), [("cpu", 1), ("cpu", 2), ("ipu", 2)])
def test_non_finite_feed_leaves_trainer_state_unchanged(device, accumulate, feeds, tmp_path):
    trainer = Trainer(export_with_batch_norm(feeds), MeanSquaredError(), AdamW(), device=device, accumulate=accumulate)
    for _ in range(3):
        trainer.step(feeds)
        expected = read_state(trainer, tmp_path)
        # The square of the gradient for 1e30 overflows, and would make AdamW's second moment infinite.
        for name, value in ("x", np.inf), ("target", np.nan), ("target", 1e30):
            with pytest.raises(DeviceError, match="infinite, NaN or too large"):
                trainer.step(corrupt_last_row(feeds, name, value))
            np.testing.assert_equal(read_state(trainer, tmp_path), expected)


def test_infinite_gradient_of_finite_loss_is_rejected(feeds, rng, tmp_path):
    nodes = [node("MatMul", "x first", "hidden"), node("Tanh", "hidden", "bounded"), node("Mul", "bounded last", "y")]
    weights = {"first": normal(rng, 4, 4), "last": normal(rng, 4)}
    trainer = Trainer(model(nodes, {"x": feeds["x"]}, "y", weights), MeanSquaredError(), AdamW())
    expected, corrupted = read_state(trainer, tmp_path), corrupt_last_row(feeds, "x", np.inf)
    assert np.isfinite(trainer.evaluate(corrupted)["loss"])
    with pytest.raises(DeviceError, match="gradient of 'first'"):
        trainer.step(corrupted)
    np.testing.assert_equal(read_state(trainer, tmp_path), expected)


def test_infinite_statistic_with_finite_gradients_is_rejected(feeds, rng, tmp_path):
    nodes = [node("BatchNormalization", "x scale bias mean variance", "y next_mean next_variance", training_mode=1)]
    weights = {name: normal(rng, 4) for name in ("scale", "bias", "mean", "variance")}
    trainer = Trainer(model(nodes, {"x": feeds["x"]}, "y", weights), MeanSquaredError(), AdamW(), ["bias"])
    expected = read_state(trainer, tmp_path)
    with pytest.raises(DeviceError, match="statistic 'variance'"):
        trainer.step(corrupt_last_row(feeds, "x", 1e25))
    np.testing.assert_equal(read_state(trainer, tmp_path), expected)


@pytest.mark.parametrize("settings", [{"batches_per_step": 3}, {"num_ipus": 2, "gradient_accumulation": 3}])
def test_non_finite_feed_leaves_ipu_backend_state_unchanged(settings, feeds):
    backend = IpuBackend(IpuStrategy(optimizer=AdamW(), loss=MeanSquaredError(), **settings), scope := {})
    backend.compile(export_with_batch_norm(feeds))
    backend.run(feeds)
    backend.weights_to_host()
    expected = dict(scope)
    with pytest.raises(DeviceError, match="infinite, NaN or too large"):
        backend.run(corrupt_last_row(feeds, "target", np.inf))
    backend.weights_to_host()
    np.testing.assert_equal(scope, expected)
    assert np.isfinite(backend.run(feeds)["loss"]).all()
