"""Each rank trains on its shard of every batch, from different initial weights, and saves its final weights."""

import sys
from pathlib import Path

import numpy as np

import kernelrt
from kernelrt.distributed import rank, world_size

directory = Path(sys.argv[1])
trainer = kernelrt.Trainer(directory / f"{rank()}.onnx", kernelrt.CrossEntropy(), kernelrt.AdamW(0.01), accumulate=2)
data = np.load(directory / "data.npz")
for x, labels in zip(data["x"], data["labels"], strict=True):
    feeds = {"x": x[rank() :: world_size()], "labels": labels[rank() :: world_size()]}
    # A step that is invalid on rank 1 alone must fail on every rank, and leave no trace in the weights.
    for name, value in ("x", np.inf), ("labels", 99):
        try:
            trainer.step(feeds | {name: np.full_like(feeds[name], value)} if rank() == 1 else feeds)
        except kernelrt.Error:
            continue
        sys.exit(f"rank {rank()} accepted a step in which {name} is {value}")
    trainer.step(feeds)
if rank() == 0:
    trainer.evaluate({"x": x})  # This must not wait for the other ranks.
np.savez(directory / f"{rank()}.npz", **trainer.weights_to_host())
