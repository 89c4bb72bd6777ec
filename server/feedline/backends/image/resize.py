"""Resizes with an antialiased bilinear filter: vertically first, then horizontally.

The NumPy functions here define the result. `resize_kernel` does the same arithmetic faster.
"""

import math
from collections.abc import Callable

import numpy as np

from feedline.backends.self_check import SelfCheckError, self_checked
from feedline.protocol.columns import Array

Edges = tuple[float, float, float, float]  # Left, top, right, bottom.

# The fractional bits of a weight. With no more than these, a weighted sum of bytes fits in 31 bits.
MAX_PRECISION = 21


def resize_image(pixels: Array, box: Edges, out: Array) -> None:
    """Fills `out` with a box of `pixels`. Pixels that lie wholly outside the box have no weight.

    Args:
        pixels: uint8 of shape [height, width, 3].
        box: The left, top, right and bottom edges, which may be fractional.
        out: Contiguous uint8 of shape [new height, new width, 3].

    Raises:
        ValueError: `box` is empty or not inside the image.
    """
    left, top, right, bottom = box
    if not (0 <= left < right <= pixels.shape[1] and 0 <= top < bottom <= pixels.shape[0]):
        raise ValueError(f"the box {box} is not inside an image of shape {pixels.shape}")
    (_load_kernel() or _resize_with_numpy)(pixels, box, out)


def count_taps(start: float, stop: float, size: int) -> int:
    """Returns the inputs per output when the range `start` to `stop` becomes `size` pixels."""
    return min(math.ceil(2 * max((stop - start) / size, 1)), math.ceil(stop))


def _resize_with_numpy(pixels: Array, box: Edges, out: Array) -> None:
    left, top, right, bottom = box
    x, y = int(left), int(top)
    cropped = pixels[y : math.ceil(bottom), x : math.ceil(right)]
    transposed = _resize_first_axis(cropped, top - y, bottom - y, out.shape[0]).swapaxes(0, 1)
    out[:] = _resize_first_axis(transposed, left - x, right - x, out.shape[1]).swapaxes(0, 1)


def _resize_first_axis(pixels: Array, start: float, stop: float, size: int) -> Array:
    indices, weights, precision = _compute_filter(start, stop, size)
    pixels = np.ascontiguousarray(pixels)
    sums = np.full((size, *pixels.shape[1:]), 1 << precision - 1, np.int32)
    for tap_indices, tap_weights in zip(indices.T, weights.T, strict=True):
        sums += pixels[tap_indices] * tap_weights[:, None, None]
    return np.minimum(sums >> precision, 255).astype(np.uint8)


def _compute_filter(start: float, stop: float, size: int) -> tuple[Array, Array, int]:
    """Returns input indices and weights, both of shape [size, taps], and the weights' precision."""
    tap_count, scale = count_taps(start, stop, size), (stop - start) / size
    radius = max(scale, 1.0)
    centers = start + (np.arange(size)[:, None] + 0.5) * scale - 0.5
    first_indices = (np.floor(centers - radius) + 1).clip(0, math.ceil(stop) - tap_count)
    indices = first_indices.astype(np.int64) + np.arange(tap_count)
    weights = np.maximum(1 - np.abs((indices - centers) * (1 / radius)), 0)
    weights /= weights.cumsum(axis=1)[:, -1:]  # `sum` adds pairwise, and so rounds differently.
    precision, max_weight = MAX_PRECISION, weights.max()
    while max_weight * (1 << precision) + 0.5 >= 1 << 15:
        precision -= 1
    return indices, (weights * (1 << precision) + 0.5).astype(np.int32), precision


@self_checked("image resize")
def _load_kernel() -> Callable[[Array, Edges, Array], None]:
    from feedline.backends.image.resize_kernel import resize_with_kernel

    pixels = (np.arange(50 * 60 * 3) ** 2 % 65521).astype(np.uint8).reshape(50, 60, 3)
    # Downscaling, and upscaling a box that is narrower than a vector to more than one strip.
    for box, size in [((0.25, 1.5, 59.0, 49.75), (19, 13)), ((3.5, 2.0, 11.0, 30.25), (37, 21))]:
        actual, expected = np.zeros((2, *size, 3), np.uint8)
        resize_with_kernel(pixels, box, actual)
        _resize_with_numpy(pixels, box, expected)
        if not np.array_equal(actual, expected):
            raise SelfCheckError(f"its pixels differ from NumPy's for box={box} and size={size}")
    return resize_with_kernel
