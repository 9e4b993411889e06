"""Train a small convolutional net on scikit-learn's handwritten digits, and save it as plain ONNX.

python examples/train_digits.py [DEVICE] [digits.onnx]

Under `mpiexec -n 2`, the same script trains data-parallel.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import kernelrt
from kernelrt.distributed import rank, world_size
from kernelrt.graph import KernelGraph

EPOCHS, BATCH, HELD_OUT, PEAK_LR = 12, 64, 360, 1e-2


def build_network(rng: np.random.Generator) -> KernelGraph:
    """Return a randomly initialised network. Any ONNX file could be trained instead."""
    graph = KernelGraph()

    def create_parameters(name: str, *shape: int) -> list:
        weights = rng.standard_normal(shape, np.float32) * (2 / np.prod(shape[1:])).item() ** 0.5
        return [graph.constant(weights, f"{name}.weight"), graph.constant(np.zeros(shape[0], "f4"), f"{name}.bias")]

    x = graph.input("images", "float32", ("batch", 1, 8, 8))
    x = graph.op("Relu", graph.op("Conv", x, *create_parameters("first", 16, 1, 3, 3), pads=[1] * 4))
    x = graph.op("Relu", graph.op("Conv", x, *create_parameters("second", 32, 16, 3, 3), pads=[1] * 4))
    x = graph.op("Flatten", graph.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    graph.output("logits", graph.op("Gemm", x, *create_parameters("head", 10, 512), transB=1))
    return graph


def main(device: str = "cpu", path: str = "digits.onnx") -> None:
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])

    trainer = kernelrt.Trainer(build_network(rng), kernelrt.CrossEntropy("logits"), kernelrt.AdamW(), device=device)
    for epoch in range(EPOCHS):
        trainer.lr = PEAK_LR * (1 - epoch / EPOCHS)
        for batch in np.array_split(rng.permutation(training), len(training) // BATCH):
            shard = batch[rank() :: world_size()]
            loss = trainer.step({"images": images[shard], "labels": labels[shard]})["loss"]
        print(f"epoch {epoch + 1:2}: loss {loss:.4f}")

    if rank() == 0:
        predictions = trainer.evaluate({"images": images[held_out]})["logits"].argmax(1)
        print(f"held-out accuracy: {np.mean(predictions == labels[held_out]):.1%}")
        print("predictions:", "".join(map(str, predictions)))
        trainer.save(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
