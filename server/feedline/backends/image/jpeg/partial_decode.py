"""Decodes a region of a JPEG to exactly libjpeg's pixels."""

import numpy as np

from feedline.backends.image.jpeg import color, scan
from feedline.backends.image.jpeg.header import Header
from feedline.backends.image.jpeg.parameters import get_scan_parameters
from feedline.backends.image.jpeg.tables import build_scan_tables
from feedline.protocol.columns import Array


def decode_region(
    data: bytes, header: Header, box: tuple[int, int, int, int], shrink: int, row_count: int
) -> tuple[Array, int, int] | None:
    """Decodes a box of an image that is downscaled by `shrink`.

    Args:
        data: The JPEG file.
        header: Its header.
        box: The left, top, right and bottom edges, in the downscaled image.
        shrink: 1, 2, 4 or 8.
        row_count: The full-size rows whose Huffman codes are validated. They must include the box
            and one more downscaled row.

    Returns:
        Pixels that cover the box, and the x and y of the first. Those outside the box are
        undefined. None if the file is unsupported or invalid, so that libjpeg alone decides what
        counts as corruption.

    Raises:
        ValueError: `box` is empty or not inside the image.
    """
    parameters = get_scan_parameters(header, shrink)
    if parameters is None or (tables := build_scan_tables(parameters)) is None:
        return None
    (luma_rows, luma_columns), luma_side = parameters.mcu_shape, 8 // shrink
    mcu_height, mcu_width = luma_rows * luma_side, luma_columns * luma_side
    # libjpeg downscales chroma less where that saves upsampling it.
    chroma_side = 2 * luma_side if luma_rows == 2 and shrink > 1 else luma_side
    y_step, x_step = mcu_height // chroma_side, mcu_width // chroma_side
    height, width = _divide_up(header.height, shrink), _divide_up(header.width, shrink)
    mcu_rows, mcu_columns = _divide_up(height, mcu_height), _divide_up(width, mcu_width)
    left, top, right, bottom = box
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise ValueError(f"the box {box} is not inside an image of {width} x {height} pixels")
    window = (  # In MCUs, with the neighboring chroma samples that interpolation reads.
        max(left - x_step + 1, 0) // mcu_width,
        max(top - y_step + 1, 0) // mcu_height,
        min(_divide_up(right + x_step - 1, mcu_width), mcu_columns),
        min(_divide_up(bottom + y_step - 1, mcu_height), mcu_rows),
    )
    x, y = window[0] * mcu_width, window[1] * mcu_height

    interval = parameters.restart_interval or mcu_rows * mcu_columns
    interval_ends = np.empty(_divide_up(mcu_rows * mcu_columns, interval), np.int64)
    stream = np.empty(len(data) + scan.PADDING_BYTES, np.uint8)
    encoded = np.frombuffer(data, np.uint8)
    if not scan.unstuff_scan(encoded, header.scan_offset, stream, interval_ends):
        return None

    padded_width = _divide_up(window[2] * mcu_width - x, color.LANES) * color.LANES
    pitch = padded_width + 2 * color.MARGIN
    planes = np.empty((len(tables.quantization), window[3] * mcu_height - y, pitch), np.uint8)
    block_rows = [
        (0, luma_columns, luma_side, color.MARGIN + row * luma_side * pitch, mcu_height * pitch)
        for row in range(luma_rows)
    ]
    block_rows += [
        (plane, 1, chroma_side, color.MARGIN + plane * planes.strides[0], chroma_side * pitch)
        for plane in range(1, len(planes))
    ]
    grid = min(_divide_up(row_count, 8 * luma_rows), mcu_rows), mcu_columns
    bytes_read = scan.decode_scan(
        stream, interval_ends, interval, *tables, np.array(block_rows), grid, window, planes
    )
    if bytes_read < 0 or (row_count >= header.height and bytes_read != interval_ends[-1]):
        return None

    chroma_shape = (
        _divide_up(min(window[3] * mcu_height, height) - y, y_step),
        _divide_up(min(window[2] * mcu_width, width) - x, x_step),
    )
    rgb = np.empty((bottom - top, padded_width, 3), np.uint8)
    color.convert_to_rgb(planes, (y_step, x_step), chroma_shape, top - y, rgb)
    return rgb, x, top


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
