"""The segments before a JPEG's first scan: ITU-T T.81, annex B."""

import struct
from typing import NamedTuple

# Markers.
BASELINE, EXTENDED, PROGRESSIVE, HUFFMAN = 0xC0, 0xC1, 0xC2, 0xC4
SCAN, QUANTIZATION, RESTART_INTERVAL, ADOBE = 0xDA, 0xDB, 0xDD, 0xEE
_COMMENT, _APPLICATIONS = 0xFE, range(0xE0, 0xF0)
_FRAMES = (BASELINE, EXTENDED, PROGRESSIVE)

Segments = tuple[tuple[int, bytes], ...]


class Header(NamedTuple):
    """A JPEG's size in pixels, and the segments that decoding needs."""

    height: int
    width: int
    height_offset: int | None  # Of the height in the file, or None if decoding cannot stop early.
    scan_offset: int  # Of the entropy-coded data in the file.
    # Each marker and its content, without metadata and the size, so that many files share them.
    segments: Segments


def read_header(data: bytes) -> Header | None:
    """Returns the header if `data` is an 8-bit JPEG of 1 or 3 components, and otherwise None."""
    if not data.startswith(b"\xff\xd8"):
        return None
    offset, frame_offset, marker, segments = 2, 0, 0, []
    while marker != SCAN:
        if len(data) <= offset + 10 or data[offset] != 0xFF:
            return None
        marker, start = data[offset + 1], offset + 4
        offset += 2 + (data[offset + 2] << 8 | data[offset + 3])
        if marker in _FRAMES:
            frame_offset, start = start, start + 5
        if marker == ADOBE or (marker != _COMMENT and marker not in _APPLICATIONS):
            segments.append((marker, data[start:offset]))
    if not frame_offset:
        return None
    bit_depth, height, width, component_count = struct.unpack_from(">BHHB", data, frame_offset)
    if bit_depth != 8 or component_count not in (1, 3):
        return None
    can_stop_early = segments[-1][1][:1] == bytes([component_count]) and not any(
        marker in (PROGRESSIVE, RESTART_INTERVAL) for marker, _ in segments
    )
    height_offset = frame_offset + 1 if can_stop_early else None
    return Header(height, width, height_offset, offset, tuple(segments))


def serialize_header(header: Header) -> bytes:
    """Returns the start of a file with `header` and no metadata, up to its entropy-coded data."""
    parts = [b"\xff\xd8"]
    for marker, content in header.segments:
        if marker in _FRAMES:
            content = struct.pack(">BHH", 8, header.height, header.width) + content
        parts += [struct.pack(">BBH", 0xFF, marker, 2 + len(content)), content]
    return b"".join(parts)
