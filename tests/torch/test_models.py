import pytest
import torch
import transformers
from torch.testing import assert_close

import kernelrt


def assert_matches_eager_without_recompiling(model, compiled, first, *others):
    assert_close(compiled(**first).to_tuple(), model(**first).to_tuple(), atol=1e-4, rtol=0)
    before = kernelrt.stats().kernels_compiled
    for feeds in others:
        assert_close(compiled(**feeds).to_tuple(), model(**feeds).to_tuple(), atol=1e-4, rtol=0)
    assert kernelrt.stats().kernels_compiled == before


@pytest.mark.parametrize("freeze", [False, True])
def test_bert_matches_eager_at_every_size_without_recompiling(strict_compiler, graphs, freeze):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()

    def sample_sentences(batch, length):
        mask = torch.arange(length) < torch.randint(1, length, (batch, 1))
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}

    compiled = strict_compiler(model, freeze=freeze)
    assert_matches_eager_without_recompiling(
        model, compiled, sample_sentences(1, 16), sample_sentences(1, 9), sample_sentences(3, 21)
    )
    assert len(graphs) == 2  # Dynamo captures one graph for a batch of 1, and one for larger batches.
    (session,) = graphs[0].sessions
    listing = str(session.program)
    assert listing.count("PanelAttention") == 1
    assert all("PanelMatMul" in line for line in listing.splitlines() if " erf " in line)


@pytest.mark.parametrize("freeze", [False, True])
def test_resnet_accepts_every_size_and_folds_frozen_batch_norms(strict_compiler, graphs, freeze):
    model = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])).eval()
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    images = [{"pixel_values": torch.randn(shape)} for shape in [(1, 3, 32, 32), (1, 3, 40, 56)]]
    assert_matches_eager_without_recompiling(model, strict_compiler(model, freeze=freeze), *images)
    assert ("sqrt" not in str(graphs[0].sessions[0].program)) == freeze
