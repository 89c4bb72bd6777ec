"""Decodes varints, the base-128 integers of protobuf, Thrift, Parquet and Riegeli."""

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.jit import inlined, kernel
from feedline.protocol.columns import Array

_MAX_NONNEGATIVE_BYTES = 9  # 63 bits.


@inlined
def _decode_byte(
    byte: np.uint64, value: np.uint64, shift: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Returns `value` with the bits of `byte`, the next shift, and 1 if more bytes follow, or 0."""
    continues = byte >> np.uint64(7)
    value |= (byte & np.uint64(0x7F)) << (shift & np.uint64(63))
    return value, (shift + np.uint64(7)) & (np.uint64(0) - continues), continues


@inlined
def decode_value(data: Array, offset: int, max_bytes: int) -> tuple[int, int]:
    """For use in kernels. Decodes the varint at `offset` of the uint8 array `data`.

    Returns:
        The value and the offset at which it ends. The value is -1 if the varint is truncated or is
        longer than `max_bytes`, which must be at most 9.
    """
    value = shift = np.uint64(0)
    for index in range(offset, min(offset + max_bytes, len(data))):
        value, shift, continues = _decode_byte(np.uint64(data[index]), value, shift)
        if not continues:
            return int(np.int64(value)), index + 1
    return -1, offset


@kernel
def decode_at_offsets(data: Array, offsets: Indices, max_bytes: int) -> tuple[Indices, Indices]:
    """Returns both results of `decode_value(data, offset, max_bytes)` for each of `offsets`."""
    values, stops = np.empty(len(offsets), np.int64), np.empty(len(offsets), np.int64)
    for row in range(len(offsets)):
        values[row], stops[row] = decode_value(data, offsets[row], max_bytes)
    return values, stops


@kernel
def decode_ranges(data: Array, starts: Indices, stops: Indices) -> tuple[Indices, Indices, bool]:
    """Decodes the consecutive varints in each range `data[starts[i] : stops[i]]` of uint8.

    Returns:
        The offsets of each range's values, the values as int64, and whether all are valid. If any
        is truncated or has more than ten bytes, the arrays are meaningless.
    """
    offsets = np.zeros(len(starts) + 1, np.int64)
    for row in range(len(starts)):
        encoded, value_count = data[starts[row] : stops[row]], 0
        for index in range(len(encoded)):
            value_count += encoded[index] < 0x80
        offsets[row + 1] = offsets[row] + value_count
    # The lengths of varints vary too much for branch prediction. So the value is stored after
    # every byte, and only a varint's last byte advances the output index.
    values = np.empty(offsets[-1] + 1, np.uint64)
    output_index = value = shift = all_shifts = np.uint64(0)
    for row in range(len(starts)):
        encoded = data[starts[row] : stops[row]]
        for index in range(len(encoded)):
            value, shift, continues = _decode_byte(np.uint64(encoded[index]), value, shift)
            values[output_index] = value
            output_index += continues ^ np.uint64(1)
            value &= np.uint64(0) - continues
            all_shifts |= shift
        if shift or all_shifts >= 64:
            return offsets, offsets, False
    return offsets, values[:-1].view(np.int64), True


def read_varint(data: bytes | memoryview, offset: int) -> tuple[int, int]:
    """Returns the non-negative varint at `offset` of `data`, and the offset at which it ends.

    Raises:
        ValueError: The varint is truncated, or has more than 63 bits.
    """
    encoded = np.frombuffer(bytes(data[offset : offset + _MAX_NONNEGATIVE_BYTES]), np.uint8)
    values, sizes = decode_at_offsets(encoded, np.zeros(1, np.int64), _MAX_NONNEGATIVE_BYTES)
    if values.item(0) < 0:
        raise ValueError(f"the varint at byte {offset} is truncated or too long")
    return values.item(0), offset + sizes.item(0)
