from pathlib import Path

import numpy as np
import torch

from tests.runtime.test_collectives import launch_job
from tests.training.networks import (
    assert_same_weights,
    build_mlp,
    build_network,
    create_batch,
    export_network,
    get_exported_model,
    train_with_pytorch,
)


def test_two_ranks_match_pytorch_on_unsplit_batch(tmp_path):
    net, batches = build_network("mlp"), [create_batch("mlp", index, 16) for index in range(5)]
    for feeds in batches:
        feeds["labels"][[1, 3, 5, 8, 9]] = -100  # so that ranks and steps have different label counts
    (tmp_path / "0.onnx").write_bytes(get_exported_model("mlp"))
    (tmp_path / "1.onnx").write_bytes(export_network(build_mlp(), batches[0]["x"]))
    halves = {name: [half for feeds in batches for half in np.split(feeds[name], 2)] for name in batches[0]}
    np.savez(tmp_path / "data.npz", **halves)
    result = launch_job(2, Path(__file__).with_name("parallel_job.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    train_with_pytorch(net, torch.optim.AdamW(net.parameters(), 0.01), batches)
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    np.testing.assert_equal(first, second)
    assert_same_weights(first, net, 1e-5)
