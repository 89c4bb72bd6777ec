"""Kernels that read mapped files by address, so that one call serves a block of many files.

No address is checked. The caller keeps the maps alive, and has verified their sizes.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numba.np.numpy_support import carray

from feedline.common.hashing import Indices
from feedline.core.jit import kernel
from feedline.protocol.columns import Array


def _define_pointer_cast(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate_code


_to_pointer: Any = intrinsic(_define_pointer_cast)


@kernel
def copy_ranges(addresses: Indices, sizes: Indices, output: Array) -> None:
    """Concatenates `sizes[i]` bytes from each `addresses[i]` in the uint8 array `output`."""
    offset = 0
    for row, size in enumerate(sizes):
        source = carray(_to_pointer(addresses[row]), size, np.uint8)
        target = output[offset : offset + size]
        for index in range(size):  # A slice assignment would first check for an overlap.
            target[index] = source[index]
        offset += size


@kernel
def locate_documents(metadata: Indices, indices: Indices, starts: Indices, sizes: Indices) -> int:
    """Finds the byte ranges of Megatron documents in their .bin files.

    Args:
        metadata: A row for each document, which describes its .idx file. Columns 0 to 2 are the
            addresses of the sequence lengths, sequence offsets and document boundaries. Columns 3
            to 5 are the sequence count, the bytes of a token and the bytes of all tokens. Column 6
            is 0 if there are no boundaries, and each sequence is then a document.
        indices: Each document's index in its file, which must be in range.
        starts: Receives each document's byte offset.
        sizes: Receives each document's size in bytes.

    Returns:
        The first row whose index entries are inconsistent, or -1.
    """
    for row, index in enumerate(indices):
        sequence_count, itemsize, total_bytes = metadata[row, 3], metadata[row, 4], metadata[row, 5]
        lengths = carray(_to_pointer(metadata[row, 0]), sequence_count, np.int32)
        offsets = carray(_to_pointer(metadata[row, 1]), sequence_count, np.int64)
        first, end = index, index + 1
        if metadata[row, 6]:
            first, end = carray(_to_pointer(metadata[row, 2] + 8 * index), 2, np.int64)
        if not 0 <= first <= end <= sequence_count:
            return row
        start = stop = 0
        if first < end:
            start = stop = offsets[first]
            for sequence in range(first, end):
                stop += itemsize * lengths[sequence]
            # Sequences are contiguous, so the next one's offset must equal the sum of the lengths.
            next_start = offsets[end] if end < sequence_count else total_bytes
            if not 0 <= start <= stop == next_start <= total_bytes or start % itemsize:
                return row
        starts[row], sizes[row] = start, stop - start
    return -1
