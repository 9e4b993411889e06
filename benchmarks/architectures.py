"""Build architectures that the zoo lacks, with random weights and at odd sizes, to check that speed-ups generalise.

Each is exported with dynamic axes twice: NAME_dynamo by torch.export, and NAME_script by TorchScript.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs
import torch
import transformers as tf
from model_directory import Cases, Feeds, build_from_command_line, sample_normal
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional
from torch_export import (
    VOCABULARY_SIZE,
    Axes,
    CacheShape,
    DecoderStep,
    FirstOutput,
    calibrate_batch_norms,
    export_module,
    sample_sentences,
    sample_token_ids,
    seed_torch,
)

# For the models whose fused attention torch.export cannot convert.
EAGER_ATTENTION = {"attn_implementation": "eager"}


@attrs.frozen
class Architecture:
    module: nn.Module
    example: Feeds  # No dynamic size is 0 or 1 here, since the exporters would treat it as a constant.
    axes: Axes
    cases: Cases
    outputs: list[str] | None = None


def create_conv_block(
    in_channels: int, out_channels: int, kernel: int, activation: type[nn.Module], stride: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), activation())


class UNet(nn.Module):
    """Upsamples by a transposed convolution, and then by bilinear resizing to the size of the skip connection."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), class_count: int = 5) -> None:
        super().__init__()

        def create_double_block(in_channels: int, out_channels: int) -> nn.Module:
            return nn.Sequential(
                create_conv_block(in_channels, out_channels, 3, nn.ReLU),
                create_conv_block(out_channels, out_channels, 3, nn.ReLU),
            )

        self.stem = create_double_block(3, widths[0])
        self.down = nn.ModuleList(create_double_block(width, 2 * width) for width in widths[:-1])
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(create_double_block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], class_count, 1)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x, skips = self.stem(pixel_values), []
        for down in self.down:
            skips.append(x)
            x = down(functional.max_pool2d(x, 2))
        for up, merge, skip in zip(self.up, self.merge, reversed(skips), strict=True):
            x = functional.interpolate(up(x), skip.shape[2:], mode="bilinear")
            x = merge(torch.cat([skip, x], 1))
        return self.head(x).softmax(1)


class SplitStage(nn.Module):
    """Halves the image, then sends half of the channels through a residual block."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(
            create_conv_block(in_channels, width, 3, nn.SiLU, 2), create_conv_block(width, width, 1, nn.SiLU)
        )
        self.block = nn.Sequential(*(create_conv_block(width // 2, width // 2, 3, nn.SiLU) for _ in range(2)))
        self.leave = create_conv_block(width // 2 * 3, width, 1, nn.SiLU)

    def forward(self, x: Tensor) -> Tensor:
        bypass, branch = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([bypass, branch, branch + self.block(branch)], 1))


class Detector(nn.Module):
    """A YOLO-style detector: split stages, pyramid pooling, a top-down neck, and boxes decoded on a grid."""

    BINS, CLASSES = 16, 80

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(create_conv_block(3, 16, 3, nn.SiLU, 2), SplitStage(16, 32), SplitStage(32, 64))
        self.coarse = SplitStage(64, 128)
        self.pyramid = create_conv_block(4 * 128, 128, 1, nn.SiLU)
        self.neck = create_conv_block(128 + 64, 64, 3, nn.SiLU)
        self.heads = nn.ModuleList(nn.Conv2d(width, 4 * self.BINS + self.CLASSES, 1) for width in (64, 128))

    def decode(self, x: Tensor, stride: int) -> Tensor:
        batch, _, height, width = x.shape
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = torch.stack([columns, rows]).flatten(1) + 0.5
        bins, scores = x.flatten(2).split([4 * self.BINS, self.CLASSES], 1)
        sides = (bins.reshape(batch, 4, self.BINS, -1).softmax(2) * torch.arange(self.BINS)[:, None]).sum(2)
        boxes = torch.cat([centres - sides[:, :2], centres + sides[:, 2:]], 1)
        return torch.cat([boxes * stride, scores.sigmoid()], 1)

    def forward(self, pixel_values: Tensor) -> Tensor:
        fine = self.fine(pixel_values)
        pooled = [self.coarse(fine)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        return torch.cat([self.decode(self.heads[0](fine), 8), self.decode(self.heads[1](coarse), 16)], 2)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, 100)
        self.gru = nn.GRU(100, 150, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(300, 17)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(input_ids))[0]).log_softmax(-1)


def describe_vision_model(
    rng: Generator, net: nn.Module, *sizes: tuple[int, int, int], has_dynamic_image_size: bool = True
) -> Architecture:
    """Describe the image model `net`, with a case for each (batch, height, width) in `sizes`."""
    name = "pixel_values"
    axes = {0: "batch", 2: "height", 3: "width"} if has_dynamic_image_size else {0: "batch"}
    cases = {f"b{batch}h{h}w{w}": {name: sample_normal(rng, batch, 3, h, w)} for batch, h, w in sizes}
    example = (2, 3, *sizes[0][1:])
    module = FirstOutput(calibrate_batch_norms(net, *example), name)
    return Architecture(module, {name: sample_normal(rng, *example)}, {name: axes}, cases)


def describe_text_model(rng: Generator, net: nn.Module) -> Architecture:
    example = sample_sentences(rng, 2, 11)
    cases = {f"b{batch}s{length}": sample_sentences(rng, batch, length) for batch, length in [(1, 77), (3, 45)]}
    axes = {name: {0: "batch", 1: "seq"} for name in example}
    return Architecture(FirstOutput(net, *example), example, axes, cases)


def convnext(rng: Generator) -> Architecture:
    config = tf.ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], layer_scale_init_value=0.5)
    return describe_vision_model(rng, tf.ConvNextForImageClassification(config), (1, 203, 251), (3, 131, 99))


def swin(rng: Generator) -> Architecture:
    """Describe Swin. Its padding and window masks are computed in Python, so an export supports one image size."""
    config = tf.SwinConfig(embed_dim=48, depths=[2, 2, 2], num_heads=[2, 4, 8], num_labels=100, **EAGER_ATTENTION)
    return describe_vision_model(
        rng, tf.SwinForImageClassification(config), (1, 150, 202), (3, 150, 202), has_dynamic_image_size=False
    )


def efficientnet(rng: Generator) -> Architecture:
    config = tf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000)
    return describe_vision_model(rng, tf.EfficientNetForImageClassification(config), (1, 211, 237), (3, 129, 161))


def segformer(rng: Generator) -> Architecture:
    net = tf.SegformerForSemanticSegmentation(tf.SegformerConfig(num_labels=19))
    return describe_vision_model(rng, net, (1, 197, 263), (3, 101, 135))


def unet(rng: Generator) -> Architecture:
    return describe_vision_model(rng, UNet(), (1, 181, 237), (3, 75, 99))


def detector(rng: Generator) -> Architecture:
    return describe_vision_model(rng, Detector(), (1, 368, 496), (3, 176, 208))


def llama(rng: Generator) -> Architecture:
    cache = CacheShape(layer_count=4, head_count=2, head_size=48)
    config = tf.LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=8 * cache.head_size,
        intermediate_size=1000,
        num_hidden_layers=cache.layer_count,
        num_attention_heads=8,
        num_key_value_heads=cache.head_count,
    )
    cases = {"prefill53": cache.create_feeds(rng, 1, 53, 0), "decode301": cache.create_feeds(rng, 1, 1, 301)}
    module = DecoderStep(tf.LlamaForCausalLM(config))
    return Architecture(
        module, cache.create_feeds(rng, 2, 3, 5), cache.get_dynamic_axes(), cases, cache.list_output_names()
    )


def t5_encoder(rng: Generator) -> Architecture:
    config = tf.T5Config(
        vocab_size=VOCABULARY_SIZE,
        d_ff=1024,
        num_layers=4,
        num_heads=6,
        feed_forward_proj="gated-gelu",
        **EAGER_ATTENTION,
    )
    return describe_text_model(rng, tf.T5EncoderModel(config))


def deberta(rng: Generator) -> Architecture:
    config = tf.DebertaV2Config(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=3,
        num_attention_heads=6,
        relative_attention=True,
        position_buckets=64,
        pos_att_type=["p2c", "c2p"],
    )
    return describe_text_model(rng, tf.DebertaV2Model(config))


def wav2vec2(rng: Generator) -> Architecture:
    config = tf.Wav2Vec2Config(
        hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4, conv_dim=[192] * 7
    )
    name = "input_values"
    cases = {f"b{batch}t{n}": {name: sample_normal(rng, batch, n)} for batch, n in [(1, 37123), (3, 9001)]}
    module = FirstOutput(tf.Wav2Vec2ForCTC(config), name)
    return Architecture(module, {name: sample_normal(rng, 2, 8000)}, {name: {0: "batch", 1: "samples"}}, cases)


def gru_tagger(rng: Generator) -> Architecture:
    name = "input_ids"
    cases = {f"b{batch}s{n}": {name: sample_token_ids(rng, batch, n)} for batch, n in [(1, 57), (13, 31)]}
    return Architecture(
        FirstOutput(Tagger(), name), {name: sample_token_ids(rng, 2, 9)}, {name: {0: "batch", 1: "seq"}}, cases
    )


def perturb_vector_parameters(module: nn.Module) -> None:
    """Add noise to the biases and gains of `module`, since an engine could skip their initial values of 0 and 1."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)


def export_architecture(
    describe: Callable[[Generator], Architecture], torchscript: bool, path: Path, rng: Generator
) -> Cases:
    seed_torch(rng)
    net = describe(rng)
    perturb_vector_parameters(net.module)
    export_module(path, net.module, net.example, net.axes, net.outputs, torchscript)
    return net.cases


VISION_MODELS = [convnext, swin, efficientnet, segformer, unet, detector]
SEQUENCE_MODELS = [llama, t5_encoder, deberta, wav2vec2, gru_tagger]
BUILDERS = {
    f"{describe.__name__}_{exporter}": partial(export_architecture, describe, exporter == "script")
    for describe in VISION_MODELS + SEQUENCE_MODELS
    for exporter in ("dynamo", "script")
}

if __name__ == "__main__":
    build_from_command_line(BUILDERS, __doc__)
