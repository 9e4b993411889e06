"""Classify photographs with ResNet-50: `python examples/classify_image.py PHOTO...`.

The network is built straight from its published weights, so nothing has to be exported.
"""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import kernelrt
from kernelrt.graph import KernelGraph, Tensor

REPOSITORY = "microsoft/resnet-50"
SIDE, MARGIN = 224, 16
MEAN, DEVIATION = 255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])


def build_resnet(weights: dict[str, np.ndarray], depths: list[int]) -> KernelGraph:
    """Return a graph from a batch of RGB images, as bytes, to the probability of each class."""
    graph = KernelGraph()
    op = graph.op

    def convolve(x: Tensor, name: str, stride: int = 1) -> Tensor:
        filters = weights[f"resnet.{name}.convolution.weight"]
        x = op("Conv", x, filters, strides=[stride] * 2, pads=[filters.shape[-1] // 2] * 4)
        parts = "weight", "bias", "running_mean", "running_var"
        return op("BatchNormalization", x, *(weights[f"resnet.{name}.normalization.{part}"] for part in parts))

    pixels = op("CastLike", graph.input("pixels", "uint8", ("batch", SIDE, SIDE, 3)), np.float32(0))
    x = op("Relu", convolve(((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2), "embedder.embedder", 2))
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = op("Relu", convolve(x, f"{name}.layer.0"))
            y = op("Relu", convolve(y, f"{name}.layer.1", stride))
            x = op("Relu", convolve(y, f"{name}.layer.2") + (x if block else convolve(x, f"{name}.shortcut", stride)))
    logits = x.mean(2, 3) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]
    graph.output("probabilities", op("Softmax", logits))
    return graph


def load_centre_crop(photo: str) -> np.ndarray:
    with Image.open(photo) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), [SIDE + 2 * MARGIN] * 2)
    return np.asarray(ImageOps.crop(square, MARGIN))


def main(photos: list[str]) -> None:
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    session = kernelrt.load(build_resnet(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), config["depths"]))
    outputs = session.run({"pixels": np.stack([*map(load_centre_crop, photos)])})
    for photo, probabilities in zip(photos, outputs["probabilities"], strict=True):
        print(photo)
        for label in np.argsort(-probabilities)[:3]:
            print(f"{probabilities[label]:7.1%}  {config['id2label'][str(label)]}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
