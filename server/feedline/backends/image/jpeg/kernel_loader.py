"""Loads the compiled JPEG decoder, and checks it against libjpeg."""

from collections.abc import Callable

import numpy as np
import simplejpeg

from feedline.backends.image.jpeg.header import Header, read_header
from feedline.backends.self_check import SelfCheckError, self_checked
from feedline.protocol.columns import Array

# Decoded pixels, with the x and y of the first one in the image.
Region = tuple[Array, int, int]
RegionDecoder = Callable[[bytes, Header, tuple[int, int, int, int], int, int], Region | None]

_HEIGHT, _WIDTH = 40, 88
# Subsampling, quality and shrink factors that reach each inverse DCT and each color conversion.
# At the highest quality, noise has the long Huffman codes too.
_CASES = (("420", 100, (1, 4, 8)), ("422", 60, (2,)), ("Gray", 85, (1,)))


@self_checked("JPEG decoder")
def load_region_decoder() -> RegionDecoder:
    """Returns `partial_decode.decode_region`, or None if it fails its self-check."""
    from feedline.backends.image.jpeg.partial_decode import decode_region

    noise = (np.arange(_HEIGHT * _WIDTH * 3) ** 3 % 65521).astype(np.uint8)
    for subsampling, quality, shrinks in _CASES:
        data = simplejpeg.encode_jpeg(
            noise.reshape(_HEIGHT, _WIDTH, 3), quality, colorsubsampling=subsampling
        )
        for shrink in shrinks:
            if not _matches_libjpeg(decode_region, data, shrink):
                raise SelfCheckError(
                    f"its pixels differ from libjpeg's for subsampling={subsampling} and "
                    f"shrink={shrink}"
                )
    return decode_region


def _matches_libjpeg(decode_region: RegionDecoder, data: bytes, shrink: int) -> bool:
    """Compares a box that leaves blocks to skip, above it and to its left."""
    left, top, right, bottom = box = 24 // shrink, 24 // shrink, _WIDTH // shrink, _HEIGHT // shrink
    header = read_header(data)
    if header is None or (region := decode_region(data, header, box, shrink, _HEIGHT)) is None:
        return False
    pixels, x, y = region
    expected = simplejpeg.decode_jpeg(data, min_height=bottom, min_width=right)[top:, left:]
    return np.array_equal(pixels[top - y : bottom - y, left - x : right - x], expected)
