"""Generates images for tests, and encodes them with Pillow."""

import io

import numpy as np
from PIL import Image


def make_image(height=120, width=160, seed=0):
    """Returns a `height` x `width` image of smooth gradients plus noise, both drawn from `seed`."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (height // 20 + 2, width // 20 + 2, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + rng.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8))


def encode_image(image, image_format="JPEG", **options):
    """Returns the bytes of `image` as saved in `image_format` with Pillow's `options`."""
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()
