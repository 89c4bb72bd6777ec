"""Compiled loops that find the record headers in TFRecord data.

Importing Numba takes half a second, so this module is imported where it is first needed.
"""

import google_crc32c
import numpy as np

from feedline.common.hashing import Indices
from feedline.core.jit import kernel
from feedline.protocol.columns import Array

_UINT32_MAX = 0xFFFFFFFF
_CRC_MASK_DELTA = 0xA282EAD8  # TFRecord adds this to each checksum, after rotating it.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
# A search tests a header at every byte offset, which is too often to call the library. Kernels
# cannot call it either, so they use its lookup table.
_CRC_TABLE = np.array(
    [google_crc32c.extend(_UINT32_MAX, bytes([byte])) ^ _UINT32_MAX for byte in range(256)]
)


@kernel
def _read_uint32(data: Array, offset: int) -> int:
    word = 0
    for index in range(4):
        word |= int(np.int64(data[offset + index])) << 8 * index
    return word


@kernel
def _read_checksum(data: Array, offset: int) -> int:
    """Returns the CRC32C that is stored, masked, at `offset`."""
    rotated = (_read_uint32(data, offset) - _CRC_MASK_DELTA) & _UINT32_MAX
    return (rotated >> 17 | rotated << 15) & _UINT32_MAX


@kernel
def _is_header(data: Array, offset: int) -> bool:
    if _read_uint32(data, offset + 4):  # A length of 4 GiB or more.
        return False
    crc = _UINT32_MAX
    for index in range(offset, offset + 8):
        crc = _CRC_TABLE[(crc ^ data[index]) & 0xFF] ^ (crc >> 8)
    return crc ^ _UINT32_MAX == _read_checksum(data, offset + 8)


@kernel
def find_first_header(data: Array) -> int:
    """Returns the first offset in `data` at which a length is followed by its checksum, or -1."""
    for offset in range(len(data) - _HEADER_BYTES + 1):
        # The first two tests quickly exclude most text, and long runs of zeros.
        if data[offset + 7] == 0 and _read_uint32(data, offset + 8) and _is_header(data, offset):
            return offset
    return -1


@kernel
def scan_records(data: Array, offset: int) -> tuple[Indices, Indices]:
    """Follows the records in `data` from `offset`, up to an invalid header or a truncated record.

    Returns:
        The start of each record followed by the end of the last, and the CRC32C that each record
        stores for its payload. The caller must verify those.
    """
    max_records = (len(data) - offset) // (_HEADER_BYTES + _FOOTER_BYTES)
    boundaries, checksums = np.empty(max_records + 1, np.int64), np.empty(max_records, np.int64)
    boundaries[0], record_count = offset, 0
    while offset + _HEADER_BYTES <= len(data) and _is_header(data, offset):
        footer_start = offset + _HEADER_BYTES + _read_uint32(data, offset)
        offset = footer_start + _FOOTER_BYTES
        if offset > len(data):
            break
        checksums[record_count] = _read_checksum(data, footer_start)
        record_count += 1
        boundaries[record_count] = offset
    return boundaries[: record_count + 1], checksums[:record_count]
