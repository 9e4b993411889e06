"""Exports PyTorch modules to ONNX files, and creates feeds for them."""

from pathlib import Path

import attrs
import numpy as np
import torch
import transformers
from model_directory import Feeds, sample_normal
from numpy.random import Generator
from torch import nn

# Maps each input that has dynamic axes to the names of those axes.
Axes = dict[str, dict[int, str]]


class FirstOutput(nn.Module):
    """Takes a module's keyword inputs by position, and keeps its first output."""

    def __init__(self, inner: nn.Module, *names: str) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        out = self.inner(**dict(zip(self.names, args, strict=True)))
        return out if isinstance(out, torch.Tensor) else out[0]


class DecoderStep(nn.Module):
    """One step of a causal language model, with its key/value cache as inputs and outputs."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = args
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        out = self.inner(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return out.logits, *(t for layer in out.past_key_values.layers for t in (layer.keys, layer.values))


@attrs.frozen
class CacheShape:
    """The inputs and outputs of a `DecoderStep`."""

    layer_count: int
    head_count: int
    head_size: int

    def list_cache_names(self, prefix: str) -> list[str]:
        return [f"{prefix}.{layer}.{kind}" for layer in range(self.layer_count) for kind in ("key", "value")]

    def create_feeds(self, rng: Generator, batch: int, new_length: int, past_length: int) -> Feeds:
        return {
            "input_ids": sample_token_ids(rng, batch, new_length),
            "attention_mask": np.ones((batch, past_length + new_length), np.int64),
            "position_ids": np.tile(np.arange(past_length, past_length + new_length), (batch, 1)),
        } | {
            name: sample_normal(rng, batch, self.head_count, past_length, self.head_size)
            for name in self.list_cache_names("past_key_values")
        }

    def get_dynamic_axes(self) -> Axes:
        return {
            "input_ids": {0: "batch", 1: "seq"},
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": {0: "batch", 1: "seq"},
        } | {name: {0: "batch", 2: "past"} for name in self.list_cache_names("past_key_values")}

    def list_output_names(self) -> list[str]:
        return ["logits", *self.list_cache_names("present")]


VOCABULARY_SIZE = 20000  # Every language model here has at least this many tokens.


def sample_token_ids(rng: Generator, batch: int, length: int) -> np.ndarray:
    return rng.integers(1000, VOCABULARY_SIZE, (batch, length))


def sample_sentences(rng: Generator, batch: int, length: int) -> Feeds:
    """Return token ids and an attention mask. Every row after the first is padded, as in a real batch."""
    lengths = [length, *rng.integers(length // 2 + 1, length + 1, batch - 1)]
    mask = np.arange(length) < np.c_[lengths]
    return {"input_ids": sample_token_ids(rng, batch, length), "attention_mask": mask.astype(np.int64)}


def seed_torch(rng: Generator) -> None:
    torch.manual_seed(int(rng.integers(2**31)))


def calibrate_batch_norms(module: nn.Module, *shape: int) -> nn.Module:
    """Set the batch-norm statistics of `module` from a random batch of `shape`, so that activations stay in range."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.ones_(layer.weight)
    with torch.no_grad():
        module.train()(torch.randn(*shape))
    return module


def export_module(
    path: Path,
    module: nn.Module,
    example: Feeds,
    axes: Axes | None = None,
    outputs: list[str] | None = None,
    torchscript: bool = False,
    folded: bool = True,
) -> None:
    """Export `module` to `path`, with torch.export or with TorchScript. With `axes`, `forward` takes `*args`."""
    args = tuple(map(torch.from_numpy, example.values()))
    if torchscript:
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17, "do_constant_folding": folded}
    else:
        shapes = (tuple(axes.get(name) for name in example),) if axes else None
        options = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
    torch.onnx.export(module.eval(), args, str(path), input_names=list(example), output_names=outputs, **options)
