"""Decodes Parquet's hybrid of run-length encoding and bit packing."""

import numpy as np

from feedline.core.jit import kernel, linked_kernel
from feedline.protocol.columns import Array
from feedline.sources.encodings.varint import decode_value

MAX_BIT_WIDTH = 24
_MAX_HEADER_BYTES = 5


@linked_kernel
def decode_hybrid(data: Array, bit_width: int, table: Array, output: Array) -> bool:
    """Decodes indices into `table`, and writes the values at those indices.

    Args:
        data: The encoded indices, as uint8.
        bit_width: The bits of an index, at most MAX_BIT_WIDTH.
        table: The value of each index.
        output: Receives the values. Its length is the number of indices to decode.

    Returns:
        False if `data` is truncated or malformed, or an index is out of range.
    """
    padded = np.zeros(len(data) + 8, np.uint8)  # Any index can then be read with a 4-byte load.
    for position in range(len(data)):
        padded[position] = data[position]
    offset, decoded_count, mask = 0, 0, np.uint64((1 << bit_width) - 1)
    while decoded_count < len(output):
        # Reading from `data` here makes the compiled loop below a fifth slower.
        header, offset = decode_value(padded, offset, _MAX_HEADER_BYTES)
        is_packed, count = header & 1, header >> 1  # A packed run counts groups of 8 values.
        run_bytes = count * bit_width if is_packed else (bit_width + 7) // 8
        if count <= 0 or offset + run_bytes > len(data):
            return False
        run = output[decoded_count : decoded_count + (8 * count if is_packed else count)]
        if is_packed:
            bit_offset, table_size = np.uint64(8 * offset), np.uint64(len(table))
            for position in range(len(run)):
                index = _load_bits(padded, bit_offset) & mask
                if index >= table_size:
                    return False
                run[position] = table[index]
                bit_offset += np.uint64(bit_width)
        else:
            index = _load_bits(padded, np.uint64(8 * offset)) & np.uint64((1 << 8 * run_bytes) - 1)
            if index >= len(table):
                return False
            run[:] = table[index]
        offset, decoded_count = offset + run_bytes, decoded_count + len(run)
    return True


@kernel
def _load_bits(data: Array, bit_offset: np.uint64) -> np.uint64:
    """Returns at least 25 bits from `bit_offset` on. Unsigned indices make this a single load."""
    offset, word = bit_offset >> np.uint64(3), np.uint64(0)
    for index in range(4):
        word |= np.uint64(data[offset + np.uint64(index)]) << np.uint64(8 * index)
    return word >> (bit_offset & np.uint64(7))
