"""The bound on images: libjpeg-turbo's entropy decoding of whole JPEGs, and little else."""

import itertools

import numpy as np
import simplejpeg

from benchmarks import bound
from benchmarks.images import photos


def measure_bound(warmup: float, seconds: float) -> dict[str, float]:
    """Returns the metrics of decoding on all cores for `seconds`, after `warmup` seconds."""
    return bound.measure_on_all_cores(_make_step, warmup, seconds)


def _make_step(core_index: int):
    """Returns a step that decodes one image in grayscale, at an eighth of its size.

    Every Huffman code of every component is still read, but a block's inverse DCT is one
    multiplication, and nothing is upsampled or converted.
    """
    jpegs, buffer = itertools.cycle(photos.load_jpegs()), np.empty(1 << 20, np.uint8)

    def decode_next() -> int:
        simplejpeg.decode_jpeg(next(jpegs), "GRAY", min_height=1, min_width=1, buffer=buffer)
        return 1

    return decode_next
