"""Serializes rows for the wire.

A Fetch response is a sequence of packets. A packet is two little-endian uint64 (its size and the
size of its header), a MessagePack header that lists its row slices, and their arrays, each starting
at a multiple of 8 bytes. A packet is sent as one Frame message, or as several if it is large.
Decoding cannot run code: the reader builds only arrays and plain values.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.protocol.columns import Array, Ragged, compute_offsets, view_as_bytes
from feedline.protocol.errors import WorkerError
from feedline.protocol.framing import ArrayReader, frame_arrays
from feedline.protocol.schema import Slot, parse_dtype
from feedline.protocol.slots import split_wire_slot

PACKET_BYTES = 2 << 20
# Holds the largest typical packet, and is below the 4 MiB that gRPC's clients accept by default.
MAX_FRAME_BYTES = 7 << 19

_ALIGNMENT = 8
_SIZES = struct.Struct("<QQ")
# A Frame's protobuf tag, its length as a five-byte varint, and two bytes that align the rest.
_FRAME_PREFIX_BYTES = 8
_ARRAY_EXTENSION, _TIME_EXTENSION, _DECIMAL_EXTENSION = 1, 2, 3
_DTYPE_NAME = re.compile(r"[a-z]{3}\w{1,20}(\[\w{1,8}\])?", re.ASCII)
_DECODING_ERRORS = (
    ValueError,
    TypeError,
    OverflowError,
    RecursionError,
    struct.error,
    InvalidOperation,
)


class RowSlice(NamedTuple):
    """Rows `start .. start + row_count` of entry `request_index` in a Fetch request."""

    request_index: int
    start: int
    row_count: int
    slots: Sequence[Slot]


_ArrayHeader = tuple[str, tuple[int, ...]]
_SliceHeader = tuple[int, int, int, list[list[_ArrayHeader]]]
_read_header = msgspec.msgpack.Decoder(list[_SliceHeader]).decode


@lru_cache(maxsize=64)
def _get_dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


@lru_cache(maxsize=64)
def _parse_wire_dtype(name: str) -> np.dtype[Any]:
    # NumPy parses some other names as Python literals.
    dtype = parse_dtype(name) if _DTYPE_NAME.fullmatch(name) else None
    if dtype is None or dtype.hasobject or dtype.name != name or not dtype.itemsize:
        raise ValueError(f"{name[:40]!r} is not a numeric type")
    return dtype


def write_packet(row_slices: Sequence[RowSlice]) -> list[bytes | memoryview]:
    """Returns the parts of one packet that holds `row_slices`.

    The parts are views of the arrays, so that the data is copied only when they are joined.
    """
    headers: list[_SliceHeader] = []
    all_arrays: list[Array] = []
    for row_slice in row_slices:
        slots = []
        for slot in row_slice.slots:
            arrays = split_wire_slot(slot)
            slots.append([(_get_dtype_name(array.dtype), array.shape) for array in arrays])
            all_arrays += arrays
        headers.append((row_slice.request_index, row_slice.start, row_slice.row_count, slots))
    header = msgspec.msgpack.encode(headers)
    body = frame_arrays(all_arrays, _ALIGNMENT, header)
    body.insert(0, _SIZES.pack(_SIZES.size + sum(map(len, body)), len(header)))
    return body


def write_frames(packet: Sequence[bytes | memoryview]) -> Iterator[bytes]:
    """Yields the serialized Frame messages that carry `packet`, a result of `write_packet`."""
    frame: list[bytes | memoryview] = []
    free_bytes = MAX_FRAME_BYTES
    for part in packet:
        while len(part) > free_bytes:
            yield _serialize_frame([*frame, part[:free_bytes]], MAX_FRAME_BYTES)
            frame, part, free_bytes = [], part[free_bytes:], MAX_FRAME_BYTES
        frame.append(part)
        free_bytes -= len(part)
    yield _serialize_frame(frame, MAX_FRAME_BYTES - free_bytes)


def _serialize_frame(parts: list[bytes | memoryview], size: int) -> bytes:
    length = size + 2
    varint = [length >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)]
    return b"".join([bytes([0x0A, *varint, 0, 0, 0]), *parts])


def read_row_slices(frames: Iterable[bytes | memoryview]) -> Iterator[RowSlice]:
    """Yields the row slices in `frames`, the serialized Frame messages of a complete response.

    Their arrays are read-only views of the frames.

    Raises:
        WorkerError: The response is malformed or truncated.
    """
    chunks: list[memoryview] = []
    missing_bytes = 0
    try:
        for frame in frames:
            data = memoryview(frame)[_FRAME_PREFIX_BYTES:]
            if not chunks:
                missing_bytes = _SIZES.unpack_from(data)[0]
            chunks.append(data)
            missing_bytes -= len(data)
            if missing_bytes <= 0:
                yield from _read_packet(
                    chunks[0] if len(chunks) == 1 else memoryview(b"".join(chunks))
                )
                chunks = []
        if chunks:
            raise ValueError(f"it ends {missing_bytes} bytes before the end of a packet")
    except _DECODING_ERRORS as error:
        raise WorkerError(f"A worker's reply is malformed: {error}") from error


def _read_packet(packet: memoryview) -> Iterator[RowSlice]:
    header_end = _SIZES.size + _SIZES.unpack_from(packet)[1]
    reader = ArrayReader(packet, _ALIGNMENT, header_end)
    for request_index, start, row_count, headers in _read_header(packet[_SIZES.size : header_end]):
        slots: list[Slot] = []
        for header in headers:
            arrays = []
            for name, shape in header:
                if min(shape) < 0:
                    raise ValueError(f"an array has the shape {shape}")
                arrays.append(reader.read_array(_parse_wire_dtype(name), shape))
            slots.append(_build_slot(arrays, row_count))
        yield RowSlice(request_index, start, row_count, slots)


def _build_slot(arrays: list[Array], row_count: int) -> Slot:
    if not arrays or len(arrays[0]) != row_count:
        raise ValueError(f"a slot does not have row_count={row_count} rows")
    if len(arrays) == 1:
        return arrays[0]
    lengths, values = arrays
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu":
        raise ValueError(f"row lengths are {lengths.dtype}{list(lengths.shape)}")
    ragged = Ragged(compute_offsets(lengths), values)
    if (ragged.offsets[1:] < ragged.offsets[:-1]).any() or ragged.offsets[-1] != len(values):
        raise ValueError(f"row lengths are negative or do not sum to the {len(values)} values")
    return ragged


def _write_extension(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        # `item` would give an int for nanoseconds, and MessagePack makes text of other units.
        parts = (value.dtype.name, (), value.tobytes())
        return msgspec.msgpack.Ext(_TIME_EXTENSION, msgspec.msgpack.encode(parts))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSU":
            return value.tolist()
        encoded = msgspec.msgpack.encode((value.dtype.name, value.shape, view_as_bytes(value)))
        return msgspec.msgpack.Ext(_ARRAY_EXTENSION, encoded)
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _write_decimal(value: Decimal) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(_DECIMAL_EXTENSION, str(value).encode())


def _read_extension(code: int, data: memoryview) -> Any:
    if code == _DECIMAL_EXTENSION:
        return Decimal(str(data, "ascii"))
    name, shape, content = msgspec.msgpack.decode(data, type=tuple[str, tuple[int, ...], bytes])
    array = np.frombuffer(content, _parse_wire_dtype(name)).reshape(shape).copy()
    return array[()] if code == _TIME_EXTENSION else array


write_object = msgspec.msgpack.Encoder(
    enc_hook=_write_extension, decimal_format=_write_decimal, order="deterministic"
).encode
_read_object = msgspec.msgpack.Decoder(ext_hook=_read_extension).decode


def read_objects(slot: Ragged) -> list[Any]:
    """Returns the value of each row of `slot`, which `write_object` encoded.

    Raises:
        WorkerError: A row is malformed.
    """
    data = slot.values.data
    try:
        return [_read_object(data[start:stop]) for start, stop in pairwise(slot.offsets.tolist())]
    except _DECODING_ERRORS as error:
        raise WorkerError(f"A worker's reply is malformed: {error}") from error
