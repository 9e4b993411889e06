"""KERNELRT_DUMP dumps a trainer's steps without changing their results."""

import json

import numpy as np
import pytest

from kernelrt import AdamW, MeanSquaredError, Trainer
from kernelrt.runtime.dump.file_format import Dump, DumpDirectory
from tests.model_builders import model, node, normal


@pytest.fixture
def trainers_and_feeds(rng, monkeypatch, tmp_path):
    """A reference trainer, one that dumps its second step, and their feeds."""
    nodes = [node("MatMul", "x w", "h"), node("MatMul", "h v", "y")]
    weights = {"w": normal(rng, 5, 4), "v": normal(rng, 4, 3)}
    proto = model(nodes, {"x": ("f4", ["n", 5])}, "y", weights)
    reference = Trainer(proto, loss := MeanSquaredError(), AdamW())
    (tmp_path / "settings.json").write_text(json.dumps({"path": "dump", "iterations": [1]}))
    monkeypatch.setenv("KERNELRT_DUMP", str(tmp_path / "settings.json"))
    return reference, Trainer(proto, loss, AdamW()), {"x": normal(rng, 6, 5), loss.target: normal(rng, 6, 3)}


def test_dump_contains_selected_step(trainers_and_feeds, tmp_path):
    reference, dumped, feeds = trainers_and_feeds
    weights = []
    for _ in range(3):
        weights.append(reference.weights_to_host()["w"])
        assert dumped.step(feeds)["loss"] == reference.step(feeds)["loss"]
    dump = Dump.read(*(tmp_path / "dump").iterdir())
    (entry,) = (entry for entry in dump.entries if entry.tensor == "h")
    np.testing.assert_allclose(dump.load(entry), feeds["x"] @ weights[1], atol=1e-5)


def test_failed_dump_leaves_state_unchanged(trainers_and_feeds, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("no space")

    reference, dumped, feeds = trainers_and_feeds
    for trainer in reference, dumped:
        trainer.step(feeds)
    monkeypatch.setattr(DumpDirectory, "append_to_index", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        dumped.step(feeds)
    assert dumped.step(feeds)["loss"] == reference.step(feeds)["loss"]
