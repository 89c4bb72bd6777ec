"""Reads the byte ranges and decoded sizes of the record groups in an ArrayRecord file.

The ArrayRecord library exposes neither. They are in the footer, a chunk of Riegeli's container
format, which the file's last block points to. The library verifies the checksums of these chunks.
"""

import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.common.hashing import Indices
from feedline.storage import limits
from feedline.storage.file_views import FileView

# Each block starts with a header, which interrupts the chunk that crosses the boundary.
BLOCK_BYTES, _BLOCK_HEADER_BYTES = 1 << 16, 24
# A hash, the stored size, another hash, the chunk type, the record count and the decoded size.
_CHUNK_HEADER = struct.Struct("<8xQ8xB7sQ")
_SIMPLE_CHUNK = ord("r")
_CODECS = {b"b": "brotli", b"s": "snappy", b"z": "zstd"}


class Groups(NamedTuple):
    """The record groups of a file."""

    byte_offsets: Indices  # The start of each group, and then that of the footer.
    decoded_sizes: Indices
    record_counts: Indices


def fetch_footer(view: FileView) -> int:
    """Fetches all bytes of `view` that the library reads on opening. Returns the footer's offset.

    Raises:
        ValueError: The file has no valid footer.
        PipelineError: The footer exceeds the limit on decoded bytes.
    """
    from feedline.sources.encodings.varint import read_varint

    last_block = view.file.size - BLOCK_BYTES
    view.fetch_ranges([0, last_block], [_BLOCK_HEADER_BYTES + _CHUNK_HEADER.size, view.file.size])
    _, postscript = _read_chunk(view, last_block)
    footer_start, _ = read_varint(postscript, 1)
    if postscript[:1] != b"\x08" or footer_start >= last_block:
        raise ValueError("its last block does not point to a footer")
    view.fetch_ranges(footer_start, view.file.size)
    _read_chunk_header(view, footer_start)
    return footer_start


def read_groups(view: FileView) -> Groups:
    """Returns the groups that the footer of `view` lists.

    Raises:
        ValueError, PipelineError: As for `fetch_footer`.
        OSError: Arrow cannot decompress the footer.
    """
    from feedline.sources.encodings import varint

    sizes, records = _read_chunk(view, footer_start := fetch_footer(view))
    # The first record describes the file. Each later one is a group: three tagged varints.
    byte_range = np.array([[varint.read_varint(sizes, 0)[0]], [len(records)]])
    _, values, is_valid = varint.decode_ranges(np.frombuffer(records, np.uint8), *byte_range)
    if not is_valid or len(values) % 6 or (values.reshape(-1, 6)[:, ::2] != (8, 16, 24)).any():
        raise ValueError("its footer does not list groups")
    return Groups(np.append(values[1::6], footer_start), values[3::6], values[5::6])


def _read_chunk_header(view: FileView, start: int) -> tuple[int, int]:
    """Returns a chunk's stored size, and an upper bound on each of its two decoded sections."""
    header = _read_chunk_bytes(view, start, _CHUNK_HEADER.size).ljust(_CHUNK_HEADER.size, b"\0")
    stored_bytes, chunk_type, record_count, decoded_bytes = _CHUNK_HEADER.unpack(header)
    if chunk_type != _SIMPLE_CHUNK or stored_bytes > view.file.size:
        raise ValueError(f"there is no chunk at byte {start}")
    max_decoded_bytes = max(decoded_bytes, 10 * int.from_bytes(record_count, "little"))
    limits.check_decoded(view.file, max_decoded_bytes, "its index")
    return stored_bytes, max_decoded_bytes


def _read_chunk(view: FileView, start: int) -> tuple[bytes, bytes]:
    """Returns a chunk's two sections: the record sizes as varints, and the concatenated records."""
    from feedline.sources.encodings.varint import read_varint

    stored_bytes, max_decoded_bytes = _read_chunk_header(view, start)
    data = _read_chunk_bytes(view, start, _CHUNK_HEADER.size + stored_bytes)[_CHUNK_HEADER.size :]
    sizes_length, sizes_start = read_varint(data, 1)
    records_start, codec = sizes_start + sizes_length, _CODECS.get(data[:1])

    def decompress_section(section: bytes) -> bytes:
        if codec is None:
            return section
        size, offset = read_varint(section, 0)
        return pa.decompress(section[offset:], min(size, max_decoded_bytes), codec, asbytes=True)

    sizes = decompress_section(data[sizes_start:records_start])
    return sizes, decompress_section(data[records_start:])


def _read_chunk_bytes(view: FileView, offset: int, size: int) -> bytes:
    """Reads up to `size` bytes from `offset`, and skips the block headers among them."""
    parts = []
    while size and 0 <= offset < view.file.size:
        if offset % BLOCK_BYTES == 0:
            offset += _BLOCK_HEADER_BYTES
        part_size = min(size, BLOCK_BYTES - offset % BLOCK_BYTES)
        parts.append(view.read(offset, part_size))
        offset, size = offset + part_size, size - part_size
    return b"".join(parts)
