"""The case in Feedline. The benchmark's workers serve this file."""

import numpy as np

from benchmarks.images import SIZE
from feedline import pipeline as fp
from feedline.backends.image import decode


def images(pattern: str, once: bool) -> fp.Pipeline:
    """Randomly cropped images from the TFRecords of `pattern`: one epoch if `once`."""
    records = fp.read_tfrecord(pattern, features={"image": bytes}).shuffle()
    records = records.repeat(1 if once else None)
    return records.decode_image("image").random_resized_crop("image", SIZE)


def crop_image(jpeg: bytes, box) -> np.ndarray:
    """Returns the region `box` of `jpeg`, resized to SIZE x SIZE."""
    decode.crop_image(jpeg, lambda *_: box, output := np.empty((SIZE, SIZE, 3), np.uint8))
    return output
