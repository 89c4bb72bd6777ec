"""Decides from its header whether the kernels support a JPEG, and validates what they rely on."""

from functools import lru_cache
from typing import NamedTuple

from feedline.backends.image.jpeg import header

# By the sampling factors of Y, Cb and Cr: the rows and columns of luma blocks in an MCU.
_MCU_SHAPES = {b"\x11\x11\x11": (1, 1), b"\x21\x11\x11": (1, 2), b"\x22\x11\x11": (2, 2)}
# The sampling factors of a single component have no effect.
_MCU_SHAPES |= {factors[:1]: (1, 1) for factors in _MCU_SHAPES}
_AC = 0x10  # Set in the id of a Huffman table for AC coefficients.


class ScanParameters(NamedTuple):
    """How a sequential scan is coded. Its unit is the MCU: a few blocks of each component."""

    mcu_shape: tuple[int, int]  # The rows and columns of luma blocks.
    restart_interval: int  # In MCUs, or 0 for none.
    quantization_tables: tuple[bytes, ...]  # One per component, in zigzag order.
    huffman_tables: tuple[bytes, ...]  # DC and AC for each component: 16 counts, then the symbols.


def get_scan_parameters(jpeg: header.Header, shrink: int) -> ScanParameters | None:
    """Returns the parameters of `jpeg`, or None if the kernels cannot decode it at 1 / `shrink`.

    They support one sequential scan of grayscale, or of YCbCr as 4:4:4, 4:2:2 or 4:2:0.
    """
    if (parameters := _parse_segments(jpeg.segments)) is None:
        return None
    # The kernels always interpolate chroma. libjpeg does not at 1/8, nor for only two samples.
    upsamples = parameters.mcu_shape == (1, 2) or (parameters.mcu_shape == (2, 2) and shrink == 1)
    return None if upsamples and (shrink == 8 or jpeg.width <= 4 * shrink) else parameters


@lru_cache(maxsize=8)
def _parse_segments(segments: header.Segments) -> ScanParameters | None:
    quantization_tables: dict[int, bytes] = {}
    huffman_tables: dict[int, bytes] = {}
    frame, restart_interval = b"", 0
    for marker, content in segments[:-1]:
        if marker == header.QUANTIZATION and len(content) % 65 == 0:
            for start in range(0, len(content), 65):
                quantization_tables[content[start]] = content[start + 1 : start + 65]
        elif marker == header.HUFFMAN:
            start = 0
            while start < len(content):
                stop = start + 17 + sum(content[start + 1 : start + 17])
                if stop > min(len(content), start + 17 + 256):
                    return None
                huffman_tables[content[start]], start = content[start + 1 : stop], stop
        elif marker == header.RESTART_INTERVAL and len(content) == 2:
            restart_interval = int.from_bytes(content)
        elif marker in (header.BASELINE, header.EXTENDED) and content and not frame:
            frame = content
        elif marker != header.ADOBE or (content[:5] == b"Adobe" and content[11:12] != b"\1"):
            return None  # In Adobe's segment, any color transform but 1 means RGB.
    if not frame or max(quantization_tables, default=0) > 3:
        return None
    if any(table_id & ~_AC > 3 for table_id in huffman_tables):
        return None
    count, component_ids, quantization_ids = frame[0], frame[1::3], frame[3::3]
    mcu_shape, scan = _MCU_SHAPES.get(frame[2::3]), segments[-1][1]
    if not mcu_shape or component_ids == b"RGB":
        return None
    if len(frame) != 1 + 3 * count or len({*component_ids}) != count:
        return None
    if scan[:1] != frame[:1] or scan[1:-3:2] != component_ids:
        return None
    if scan[1 + 2 * count :] != b"\0\x3f\0":  # All 64 coefficients, at full precision.
        return None
    huffman_ids = [table_id for pair in scan[2:-3:2] for table_id in (pair >> 4, _AC | pair & 15)]
    if {*huffman_ids} - huffman_tables.keys() or {*quantization_ids} - quantization_tables.keys():
        return None
    if any(max(huffman_tables[dc_id][16:], default=0) > 15 for dc_id in huffman_ids[::2]):
        return None
    return ScanParameters(
        mcu_shape,
        restart_interval,
        tuple(quantization_tables[table_id] for table_id in quantization_ids),
        tuple(huffman_tables[table_id] for table_id in huffman_ids),
    )
