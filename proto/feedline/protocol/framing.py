"""Arrays in one buffer, each at an aligned offset: the layout of packets, caches and spill files.

The buffer holds only the arrays' bytes. Each format records their dtypes and shapes itself.
"""

import math
from collections.abc import Buffer, Iterable
from typing import Any

import numpy as np

from feedline.protocol.columns import Array, view_as_bytes


def frame_arrays(
    arrays: Iterable[Array], alignment: int, header: bytes = b""
) -> list[bytes | memoryview]:
    """Returns the parts of a buffer that holds `header` and then `arrays`.

    Each is padded with zeros to a multiple of `alignment` bytes. The parts are views of the arrays,
    so that the data is copied only when they are joined or written.
    """
    parts: list[bytes | memoryview] = [header, bytes(-len(header) % alignment)]
    for array in arrays:
        parts += (view_as_bytes(array), bytes(-array.nbytes % alignment))
    return parts


class ArrayReader:
    """Reads the arrays that `frame_arrays` laid out, in order and without copying them.

    Args:
        buffer: The joined parts, after a prefix whose size is a multiple of `alignment`.
        alignment: The value that was passed to `frame_arrays`.
        offset: The end of the header in `buffer`.
    """

    __slots__ = ("_alignment", "_buffer", "_offset")

    def __init__(self, buffer: Buffer, alignment: int, offset: int = 0) -> None:
        self._buffer, self._alignment, self._offset = buffer, alignment, offset

    def read_array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """Returns a view of the next array, which has `dtype` and `shape`.

        Raises:
            ValueError: The array extends past the end of the buffer.
        """
        start = self._offset + -self._offset % self._alignment
        array = np.frombuffer(self._buffer, dtype, math.prod(shape), start)
        self._offset = start + array.nbytes
        return array.reshape(shape)
