"""Flips an image horizontally."""

from collections.abc import Callable

import numpy as np

from feedline.backends.self_check import SelfCheckError, self_checked
from feedline.protocol.columns import Array


def flip_image(pixels: Array, out: Array) -> None:
    """Fills `out`, another contiguous uint8 array of the same shape, with `pixels` flipped."""
    (_load_kernel() or _flip_with_numpy)(pixels, out)


def _flip_with_numpy(pixels: Array, out: Array) -> None:
    out[:] = pixels[:, ::-1]


@self_checked("image flip")
def _load_kernel() -> Callable[[Array, Array], None]:
    from feedline.backends.image.flip_kernel import flip_with_kernel

    pixels = (np.arange(2 * 41 * 3) % 251).astype(np.uint8).reshape(2, 41, 3)
    actual, expected = np.zeros((2, *pixels.shape), np.uint8)
    flip_with_kernel(pixels, actual)
    _flip_with_numpy(pixels, expected)
    if not np.array_equal(actual, expected):
        raise SelfCheckError("its pixels differ from NumPy's")
    return flip_with_kernel
