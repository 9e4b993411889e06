import io

import numpy as np
import pytest

import kernelrt
from tests.model_builders import assert_same, model, node, run_kernelrt

Image = pytest.importorskip("PIL.Image")


def decode_image(data, **attributes):
    feeds = {"x": np.frombuffer(data, np.uint8)}
    return run_kernelrt(model([node("ImageDecoder", "x", "y", **attributes)], feeds, "y"), feeds)


@pytest.mark.parametrize(("pixel_format", "channels"), [("RGB", [0, 1, 2]), ("BGR", [2, 1, 0])])
def test_image_decoder_drops_alpha_channel(pixel_format, channels, rng):
    pixels, file = rng.integers(0, 256, (5, 7, 4), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    assert_same(decode_image(file.getvalue(), pixel_format=pixel_format), [pixels[..., channels]])


def test_image_decoder_rejects_invalid_bytes():
    with pytest.raises(kernelrt.InputError, match="cannot decode"):
        decode_image(b"not an image")
