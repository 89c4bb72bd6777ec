"""Reads the byte ranges and decoded sizes of the messages in an Arrow IPC file or stream.

Arrow exposes neither without reading a message's body. So the few fields that are needed are
parsed here, from the FlatBuffers of the format's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.storage.file_views import FileView

FILE_MAGIC = b"ARROW1"
DICTIONARY, BATCH = 2, 3  # Values of `Message.kind`.
HEADER_PREFETCH_BYTES = 1024  # Most message headers are smaller.
_CONTINUATION = -1
_MAX_HEADER_BYTES = 256 << 20
_INT32, _INT64, _UINT16, _UINT8 = map(struct.Struct, ("<i", "<q", "<H", "B"))
# Field indices of the tables Footer, Message, DictionaryBatch and RecordBatch.
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_MESSAGE_TYPE, _MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 1, 2, 3
_DICTIONARY_DATA = 1
_BATCH_LENGTH, _BATCH_BUFFERS, _BATCH_COMPRESSION = 0, 2, 3


class _FlatBuffersTable:
    """The table that the offset at byte `pointer` of `data` refers to."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data, self._start = data, pointer + _INT32.unpack_from(data, pointer)[0]
        self._vtable_start = self._start - _INT32.unpack_from(data, self._start)[0]
        self._field_count = _UINT16.unpack_from(data, self._vtable_start)[0] // 2 - 2

    def get_offset(self, field: int) -> int:
        """Returns the byte offset of `field`, or 0 if it has its default."""
        if field >= self._field_count:
            return 0
        offset = _UINT16.unpack_from(self._data, self._vtable_start + 4 + 2 * field)[0]
        return self._start + offset if offset else 0

    def read_integer(self, field: int, layout: struct.Struct) -> int:
        offset = self.get_offset(field)
        return layout.unpack_from(self._data, offset)[0] if offset else 0

    def read_table(self, field: int) -> _FlatBuffersTable:
        return _FlatBuffersTable(self._data, self.get_offset(field))

    def read_int64_structs(self, field: int, width: int) -> list[int]:
        """Returns the flattened values of a vector of structs that have `width` int64 each."""
        if not (offset := self.get_offset(field)):
            return []
        offset += _INT32.unpack_from(self._data, offset)[0]
        count = _INT32.unpack_from(self._data, offset)[0]
        return [*struct.unpack_from(f"<{count * width}q", self._data, offset + 4)]


class Message(NamedTuple):
    """The type of an IPC message, and its byte offsets in the file."""

    kind: int
    start: int
    body_start: int
    stop: int
    row_count: int = 0
    compressed_buffers: tuple[int, ...] = ()  # Their offsets. Empty without compression.


def list_messages(view: FileView) -> list[Message]:
    """Returns all messages of `view`. In the file format, the dictionaries come first.

    Raises:
        pyarrow.ArrowInvalid: The footer or a message header is corrupt.
    """
    has_footer = view.read(0, len(FILE_MAGIC)) == FILE_MAGIC
    try:
        return list(_iterate_file_messages(view) if has_footer else _iterate_stream_messages(view))
    except struct.error:
        raise pa.ArrowInvalid("a header is truncated, or points outside itself") from None


def _iterate_file_messages(view: FileView) -> Iterator[Message]:
    footer_end = view.file.size - len(FILE_MAGIC) - _INT32.size
    if (tail := view.read(footer_end, 16))[_INT32.size :] != FILE_MAGIC:
        raise pa.ArrowInvalid("it has no footer")
    (size,) = _INT32.unpack_from(tail)
    footer = _FlatBuffersTable(view.read(footer_end - size, min(size, _MAX_HEADER_BYTES)))
    blocks = footer.read_int64_structs(_FOOTER_DICTIONARIES, 3)
    blocks += footer.read_int64_structs(_FOOTER_BATCHES, 3)
    starts = np.array(blocks[::3], np.int64)
    view.fetch_ranges(starts, starts + HEADER_PREFETCH_BYTES)  # In concurrent requests.
    for start in starts.tolist():
        if (message := read_message(view, start)) is None:
            raise pa.ArrowInvalid("its footer lists a batch that is not there")
        yield message


def _iterate_stream_messages(view: FileView) -> Iterator[Message]:
    offset = 0
    while offset < view.file.size and (message := read_message(view, offset)):
        yield message
        offset = message.stop


def read_message(view: FileView, start: int) -> Message | None:
    """Returns the message at byte `start` of `view`, or None at the end-of-stream marker.

    Raises:
        pyarrow.ArrowInvalid, struct.error: The message's header is corrupt.
    """
    (size,), header_start = _INT32.unpack_from(prefix := view.read(start, 8)), start + 4
    if size == _CONTINUATION:  # Arrow wrote none before 0.15.
        (size,), header_start = _INT32.unpack_from(prefix, 4), start + 8
    if not size:
        return None
    if not 0 < size <= min(view.file.size - header_start, _MAX_HEADER_BYTES):
        raise pa.ArrowInvalid(f"there is no header at byte {start}")
    root, body_start = _FlatBuffersTable(view.read(header_start, size)), header_start + size
    kind = root.read_integer(_MESSAGE_TYPE, _UINT8)
    stop = body_start + root.read_integer(_MESSAGE_BODY_LENGTH, _INT64)
    if not body_start <= stop <= view.file.size:
        raise pa.ArrowInvalid(f"it ends in the middle of the batch at byte {start}")
    if kind not in (DICTIONARY, BATCH):
        return Message(kind, start, body_start, stop)
    batch = root.read_table(_MESSAGE_HEADER)
    if kind == DICTIONARY:
        batch = batch.read_table(_DICTIONARY_DATA)
    is_compressed = batch.get_offset(_BATCH_COMPRESSION) != 0
    buffers = batch.read_int64_structs(_BATCH_BUFFERS, 2) if is_compressed else []
    compressed_buffers = tuple(
        body_start + offset
        for offset, length in zip(buffers[::2], buffers[1::2], strict=True)
        if length
    )
    if (row_count := batch.read_integer(_BATCH_LENGTH, _INT64)) < 0:
        raise pa.ArrowInvalid(f"the batch at byte {start} has {row_count} rows")
    return Message(kind, start, body_start, stop, row_count, compressed_buffers)


def read_decoded_size(view: FileView, message: Message) -> int:
    """Returns the bytes that the body of `message` in `view` takes after decompression."""
    # A compressed buffer starts with its decoded size, or with -1 if it is stored uncompressed.
    sizes = (
        int.from_bytes(view.read(offset, 8), "little", signed=True)
        for offset in message.compressed_buffers
    )
    return max(sum(max(size, 0) for size in sizes), message.stop - message.body_start)
