"""Build the models that targets.json names. Weights are the published ones where a hub name is given, else random."""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from model_directory import Builder, Cases, Feeds, build_from_command_line, sample_normal
from numpy.random import Generator
from torch import Tensor, nn
from torch_export import (
    CacheShape,
    DecoderStep,
    FirstOutput,
    calibrate_batch_norms,
    export_module,
    sample_sentences,
    seed_torch,
)

IMAGE_SHAPE = (3, 224, 224)
BUILDERS: dict[str, Builder] = {}


def register_model(build: Builder) -> Builder:
    def build_seeded(path: Path, rng: Generator) -> Cases:
        seed_torch(rng)
        return build(path, rng)

    BUILDERS[build.__name__] = build_seeded
    return build


def export_classifier(path: Path, rng: Generator, net: nn.Module, *batches: int, torchscript: bool = False) -> Cases:
    name = "pixel_values"
    export_module(
        path,
        FirstOutput(net, name),
        {name: sample_normal(rng, 2, *IMAGE_SHAPE)},
        {name: {0: "batch"}},
        torchscript=torchscript,
    )
    return {f"b{batch}": {name: sample_normal(rng, batch, *IMAGE_SHAPE)} for batch in batches}


def download_minilm(path: Path, rng: Generator, file: str, *sizes: tuple[int, int]) -> Cases:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)
    return {f"b{n}s{s}": sample_sentences(rng, n, s) | {"token_type_ids": np.zeros((n, s), np.int64)} for n, s in sizes}


@register_model
def resnet50(path: Path, rng: Generator) -> Cases:
    return export_classifier(path, rng, tf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), 1, 8)


def create_resnet18() -> nn.Module:
    config = tf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    return calibrate_batch_norms(tf.ResNetForImageClassification(config), 4, *IMAGE_SHAPE)


@register_model
def resnet18(path: Path, rng: Generator) -> Cases:
    return export_classifier(path, rng, create_resnet18(), 1, torchscript=True)


@register_model
def mobilenet_v2(path: Path, rng: Generator) -> Cases:
    net = tf.MobileNetV2ForImageClassification(tf.MobileNetV2Config(num_labels=1000))
    return export_classifier(path, rng, calibrate_batch_norms(net, 4, *IMAGE_SHAPE), 1)


@register_model
def vit_base(path: Path, rng: Generator) -> Cases:
    return export_classifier(path, rng, tf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"), 1)


@register_model
def minilm(path: Path, rng: Generator) -> Cases:
    return download_minilm(path, rng, "onnx/model.onnx", (1, 12), (1, 128), (16, 64))


@register_model
def minilm_int8(path: Path, rng: Generator) -> Cases:
    return download_minilm(path, rng, "onnx/model_quantized.onnx", (1, 12), (1, 128))


@register_model
def bert_base(path: Path, rng: Generator) -> Cases:
    net, example = tf.BertModel.from_pretrained("google-bert/bert-base-uncased"), sample_sentences(rng, 2, 12)
    export_module(path, FirstOutput(net, *example), example, {name: {0: "batch", 1: "seq"} for name in example})
    return {"b1s128": sample_sentences(rng, 1, 128)}


@register_model
def distilgpt2(path: Path, rng: Generator) -> Cases:
    net = tf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    cache = CacheShape(layer_count=6, head_count=12, head_size=64)
    export_module(
        path, DecoderStep(net), cache.create_feeds(rng, 2, 3, 5), cache.get_dynamic_axes(), cache.list_output_names()
    )
    return {"prefill64": cache.create_feeds(rng, 1, 64, 0), "decode512": cache.create_feeds(rng, 1, 1, 512)}


@register_model
def whisper_encoder(path: Path, rng: Generator) -> Cases:
    feeds = {"input_features": sample_normal(rng, 1, 80, 3000)}
    export_module(path, FirstOutput(tf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, *feeds), feeds)
    return {"30s": feeds}


@register_model
def piper(path: Path, rng: Generator) -> Cases:
    """Download a text-to-speech model. Its output length depends on the data, and zero noise makes it repeatable."""
    shutil.copyfile(
        hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), path
    )
    scales = np.array([0, 1, 0], np.float32)
    return {"p80": {"input": rng.integers(3, 120, (1, 80)), "input_lengths": np.array([80]), "scales": scales}}


def create_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8), nn.Softmax(-1))


@register_model
def mlp(path: Path, rng: Generator) -> Cases:
    export_module(path, create_mlp(), {"x": sample_normal(rng, 2, 32)}, {"x": {0: "batch"}}, torchscript=True)
    return {f"b{batch}": {"x": sample_normal(rng, batch, 32)} for batch in (1, 4096)}


@register_model
def lstm(path: Path, rng: Generator) -> Cases:
    feeds = {"input": sample_normal(rng, 100, 1, 40)}
    export_module(path, FirstOutput(nn.LSTM(40, 128, 2), *feeds), feeds, {"input": {0: "time"}}, torchscript=True)
    return {"t100": feeds}


class CallPrice(nn.Module):
    """The Black-Scholes formula: a numeric graph that is not a neural net."""

    def forward(self, spot: Tensor, strike: Tensor, years: Tensor) -> Tensor:
        rate, sigma = 0.03, 0.25
        spread = sigma * years.sqrt()
        d = ((spot / strike).log() + (rate + sigma**2 / 2) * years) / spread
        cdf = [0.5 * (1 + torch.erf(x / 2**0.5)) for x in (d, d - spread)]
        return spot * cdf[0] - strike * torch.exp(-rate * years) * cdf[1]


@register_model
def option_pricing(path: Path, rng: Generator) -> Cases:
    names = ("spot", "strike", "years")

    def sample_quotes(count: int) -> Feeds:
        return {name: rng.uniform(0.5, 2, count).astype(np.float32) for name in names}

    export_module(path, CallPrice(), sample_quotes(4), {name: {0: "n"} for name in names}, torchscript=True)
    return {f"n{count}": sample_quotes(count) for count in (64, 1_000_000)}


if __name__ == "__main__":
    build_from_command_line(BUILDERS, __doc__)
