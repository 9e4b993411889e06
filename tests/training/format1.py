"""The training run whose checkpoints are in data/. Running this file with kernelrt at commit 8795fe6 wrote them."""

from pathlib import Path

import numpy as np
from onnx import helper

from kernelrt import SGD, CrossEntropy, Trainer
from tests.model_builders import model, node, normal

DATA_DIRECTORY = Path(__file__).with_name("data")
STEP_COUNT = 3


def create_weights():
    rng = np.random.default_rng(0)
    return {"centres": normal(rng, 4), "first.weight": normal(rng, 4, 4), "mask": np.float32([1, 0, 1, 1])}


def create_model():
    """That commit left "centres" untrained, trained "mask", and tied the second layer to the first."""
    nodes = [helper.make_node("Identity", ["first.weight"], ["second.weight"], "Identity_0")]
    nodes += [node("Sub", "x centres", "centred"), node("MatMul", "centred first.weight", "hidden")]
    nodes += [node("Mul", "hidden mask", "masked"), node("MatMul", "masked second.weight", "y")]
    proto = model(nodes, {"x": ("f4", ["rows", 4])}, "y", create_weights())
    proto.producer_name = "pytorch"
    return proto


def create_trainer():
    return Trainer(create_model(), CrossEntropy(), SGD(0.1, momentum=0.9), accumulate=2, loss_scale=8, seed=0)


def create_batch(index):
    rng = np.random.default_rng(index + 1)
    return {"x": normal(rng, 6, 4), "labels": np.where(np.arange(6) < index % 3, -100, rng.integers(0, 4, 6))}


if __name__ == "__main__":
    trainer = create_trainer()
    for index in range(STEP_COUNT):
        trainer.step(create_batch(index))
    for suffix in "npz", "onnx":
        trainer.save_checkpoint(DATA_DIRECTORY / f"format1.{suffix}")
