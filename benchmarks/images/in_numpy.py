"""Cropping, for the peers that run Python."""

import io
import math

import numpy as np

from benchmarks.images import RATIO, SCALE, SIZE
from benchmarks.images.photos import HEIGHT, WIDTH

Box = tuple[int, int, int, int]  # Left, top, right and bottom.


def sample_box(rng: np.random.Generator) -> Box:
    """Returns a random crop box, drawn from `rng` within SCALE and RATIO."""
    for _ in range(10):
        area = HEIGHT * WIDTH * rng.uniform(*SCALE)
        ratio = math.exp(rng.uniform(*map(math.log, RATIO)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= WIDTH and height <= HEIGHT:
            left, top = int(rng.integers(WIDTH - width + 1)), int(rng.integers(HEIGHT - height + 1))
            return left, top, left + width, top + height
    return 0, 0, WIDTH, HEIGHT


def crop_image(jpeg: bytes, box: Box) -> np.ndarray:
    """Returns the region `box` of `jpeg`, resized to SIZE x SIZE by OpenCV."""
    import cv2

    cv2.setNumThreads(0)
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    left, top, right, bottom = box
    return cv2.resize(image[top:bottom, left:right], (SIZE, SIZE), interpolation=cv2.INTER_AREA)


def crop_with_pillow(jpeg: bytes, box: Box) -> np.ndarray:
    """Returns the reference image: the region `box` of `jpeg`, resized by Pillow."""
    from PIL import Image

    region = Image.open(io.BytesIO(jpeg)).crop(box)
    return np.asarray(region.resize((SIZE, SIZE), Image.Resampling.BILINEAR))
