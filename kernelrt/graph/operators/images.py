"""ImageDecoder, which runs on the host."""

import io

import numpy as np

from kernelrt.errors import UnsupportedError
from kernelrt.graph.operators.registry import HostFunction, get_choice, host_op
from kernelrt.graph.shape_constraints import ShapeError


@host_op(since=20)
def ImageDecoder(*, pixel_format: str = "RGB") -> HostFunction:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("ImageDecoder needs Pillow: pip install 'kernelrt[images]'") from None
    formats = {"RGB": ("RGB", 1), "BGR": ("RGB", -1), "Grayscale": ("L", 1)}
    mode, channel_step = get_choice("pixel_format", pixel_format, formats)

    def decode_image(encoded: np.ndarray) -> list[np.ndarray]:
        # The formats are restricted because Pillow decodes some others by starting external programs.
        formats = ["BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"]
        try:
            with Image.open(io.BytesIO(encoded.tobytes()), formats=formats) as image:
                return [np.atleast_3d(np.array(image.convert(mode)))[..., ::channel_step]]
        except (OSError, Image.DecompressionBombError) as error:
            raise ShapeError(f"cannot decode its image: {error}") from None

    return decode_image
