"""The compiled horizontal flip. NumPy would copy one byte at a time."""

import numpy as np

from feedline.backends.image.simd import Pointer, Vector, vectorized
from feedline.core.jit import linked_kernel
from feedline.protocol.columns import Array

_VECTOR_PIXELS = 16


def flip_with_kernel(pixels: Array, out: Array) -> None:
    """Implements `flip.flip_image`."""
    if pixels.shape[1] < _VECTOR_PIXELS:
        out[:] = pixels[:, ::-1]
    else:
        _flip_rows(np.require(pixels, requirements=["C", "W"]), out)


@linked_kernel
def _flip_rows(pixels: Array, out: Array) -> None:
    height, width, _ = pixels.shape
    for row_start in range(0, height * width, width):
        for column in range(0, width, _VECTOR_PIXELS):
            x = min(column, width - _VECTOR_PIXELS)
            _flip_vector(pixels, row_start + x, out, row_start + width - _VECTOR_PIXELS - x)


@vectorized
def _flip_vector(pixels: Pointer, pixel_index: Vector, out: Pointer, out_index: Vector) -> None:
    lanes = (3 * x + channel for x in reversed(range(_VECTOR_PIXELS)) for channel in range(3))
    out.store(3 * out_index, pixels.load(3 * pixel_index, 3 * _VECTOR_PIXELS).shuffle(lanes))
