"""A published model, end to end. It is fetched from Hugging Face once."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import kernelrt


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def create_feeds(rng, batch, length):
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    ids = rng.integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def test_minilm_matches_onnxruntime_at_any_size_without_recompiling(rng, path):
    session, reference = kernelrt.load(path), onnxruntime.InferenceSession(path)
    compiled = kernelrt.stats().kernels_compiled
    for batch, length in [(1, 1), (5, 1), (1, 2), (2, 17), (3, 64), (4, 33), (5, 97), (1, 512)]:
        feeds = create_feeds(rng, batch, length)
        np.testing.assert_allclose(*session.run(feeds).values(), *reference.run(None, feeds), atol=1e-4)
    assert kernelrt.stats().kernels_compiled == compiled

    with pytest.raises(kernelrt.InputError, match="'input_ids' has 513"):
        session.run(create_feeds(rng, 1, 513))
    with pytest.raises(kernelrt.InputError, match=r"'input_ids' has 16 on axis 1, but input 'attention_mask' has 12"):
        session.run(create_feeds(rng, 1, 16) | {"attention_mask": np.ones((1, 12), np.int64)})
