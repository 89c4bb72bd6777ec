"""Decodes the blocks of a JPEG scan that lie inside a window, to planes of samples.

A scan is a grid of MCUs (minimum coded units), each with a few blocks of every component.
"""

import numpy as np

from feedline.backends.image.jpeg import huffman, idct
from feedline.backends.image.simd import Pointer, Vector, vectorized
from feedline.core.jit import linked_kernel
from feedline.protocol.columns import Array

_LANES = 32
# Follows the stream, so that its end needs to be checked only once per block.
PADDING_BYTES = huffman.MAX_BLOCK_BYTES + _LANES


@linked_kernel
def unstuff_scan(data: Array, offset: int, stream: Array, interval_ends: Array) -> bool:
    """Copies a scan without its markers, and without the 0 that follows each 0xFF.

    Args:
        data: The file.
        offset: The start of the scan in `data`.
        stream: Receives the copy. It must hold the scan and `PADDING_BYTES`.
        interval_ends: Receives the end of each restart interval in `stream`.

    Returns:
        Whether the image ends after exactly `len(interval_ends)` intervals.
    """
    size = interval_index = 0
    while offset + 1 < len(data):
        if offset + _LANES <= len(data):
            copied = _copy_vector(data, offset, stream, size)
        else:
            stream[size], copied = data[offset], int(data[offset] != 0xFF)
        offset, size = offset + copied, size + copied
        if copied == _LANES or offset + 1 >= len(data) or data[offset] != 0xFF:
            continue
        marker, offset = data[offset + 1], offset + 2
        if marker == 0:
            stream[size] = 0xFF
            size += 1
            continue
        interval_ends[interval_index] = size
        if interval_index + 1 == len(interval_ends):
            return marker == 0xD9
        if marker != 0xD0 + interval_index % 8:
            break
        interval_index += 1
    return False


@vectorized
def _copy_vector(data: Pointer, offset: Vector, out: Pointer, out_offset: Vector) -> Vector:
    """Returns the number of bytes before the first 0xFF."""
    out.store(out_offset, vector := data.load(offset, _LANES))
    return vector.find_lane(-1)


@linked_kernel
def decode_scan(
    stream: Array,
    interval_ends: Array,
    interval: int,
    quantization: Array,
    tables: Array,
    block_rows: Array,
    grid: tuple[int, int],
    window: tuple[int, int, int, int],
    planes: Array,
) -> int:
    """Reads a grid of MCUs, and writes the samples of those inside `window` to `planes`.

    Args:
        stream: From `unstuff_scan`.
        interval_ends: From `unstuff_scan`.
        interval: The MCUs in a restart interval.
        quantization: `ScanTables.quantization`.
        tables: `ScanTables.huffman`.
        block_rows: For each row of blocks in an MCU: its component, its block count, the side of a
            decoded block, its offset in `planes` for the window's first MCU, and the distance from
            there to the next row of MCUs.
        grid: The rows and columns of MCUs to read.
        window: The left, top, right and bottom of the MCUs to keep.
        planes: uint8 of shape [components, height, pitch].

    Returns:
        The number of bytes read, or -1 if they are invalid.
    """
    left, top, right, bottom = window
    row_size = 64 * (2 * (right - left) + idct.GROUP_BLOCKS)
    blocks, dc_values = np.zeros(len(block_rows) * row_size, np.int16), np.zeros(3, np.int64)
    position, word, interval_index, remaining = 0, huffman.peek_bits(stream, 0), 0, interval
    for row in range(grid[0]):
        for column in range(grid[1]):
            if not remaining:
                if position + 7 >> 3 != interval_ends[interval_index]:
                    return -1
                position, remaining = 8 * interval_ends[interval_index], interval
                interval_index += 1
                word = huffman.peek_bits(stream, position)
                dc_values[0], dc_values[1], dc_values[2] = 0, 0, 0
            remaining -= 1
            is_inside = top <= row < bottom and left <= column < right
            end = 8 * interval_ends[interval_index]
            for block_row in range(len(block_rows)):
                component, count = block_rows[block_row, 0] & 3, block_rows[block_row, 1]
                for block_index in range((column - left) * count, (column - left + 1) * count):
                    if is_inside:
                        offset = block_row * row_size + idct.get_block_offset(block_index)
                        result = huffman.read_block(
                            stream, position, word, tables, component, blocks, offset
                        )
                        blocks[offset] = dc_values[component] + result[2]
                    else:
                        result = huffman.read_block(
                            stream, position, word, tables, component, None, 0
                        )
                    position, word, dc_difference = result
                    if not 0 <= position <= end:
                        return -1
                    dc_values[component] += dc_difference
        for block_row in range(len(block_rows) if top <= row < bottom else 0):
            is_in_range = idct.transform_blocks(
                blocks,
                block_row * row_size,
                block_rows[block_row, 1] * (right - left),
                quantization,
                64 * block_rows[block_row, 0],
                block_rows[block_row, 2],
                planes,
                block_rows[block_row, 3] + (row - top) * block_rows[block_row, 4],
            )
            if not is_in_range:
                return -1
    return position + 7 >> 3
