"""Parses tar headers. Common ones take a fast path, and `tarfile` parses all others."""

import re
import tarfile
import zlib
from typing import Any, BinaryIO, NamedTuple

BLOCK_BYTES = tarfile.BLOCKSIZE
MAGIC, MAGIC_OFFSET = b"ustar", 257
_MAX_EXTENDED_HEADER_BYTES = 64 << 10
# Captures the size, checksum and type of a regular file or an extended header with no name prefix.
_COMMON_HEADER = re.compile(
    rb"(?s).{124}([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([0x]).{100}ustar.{83}\0"
)
# Python's tarfile, and so webdataset, writes such an extended header before every member.
_ONLY_TIMESTAMPS = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)+")


class Header(NamedTuple):
    """A member's name and type, and its byte offsets in the archive."""

    name: str
    start: int  # Of its first header block.
    data_start: int
    size: int  # Of its data.
    end: int  # After the padding of its data.
    is_directory: bool = False
    is_file: bool = True


def read_header(stream: BinaryIO, offset: int) -> Header | None:
    """Returns the header at byte `offset` of `stream`, or None if there is no valid one."""
    stream.seek(offset)
    block, data_start = stream.read(BLOCK_BYTES), offset + BLOCK_BYTES
    size, type_flag = _parse_common_header(block)
    if (
        type_flag == tarfile.XHDTYPE
        and size <= BLOCK_BYTES
        and _ONLY_TIMESTAMPS.fullmatch(stream.read(BLOCK_BYTES), 0, size)
    ):
        block, data_start = stream.read(BLOCK_BYTES), data_start + 2 * BLOCK_BYTES
        size, type_flag = _parse_common_header(block)
    if type_flag != tarfile.REGTYPE:
        return _read_header_with_tarfile(stream, offset)
    name = block[:100].partition(b"\0")[0].decode(errors="replace")
    return Header(name, offset, data_start, size, data_start + size + -size % BLOCK_BYTES)


def _parse_common_header(block: bytes) -> tuple[int, bytes]:
    """Returns the size and the type flag, which is empty unless `block` is a common header."""
    if len(block) == BLOCK_BYTES and (match := _COMMON_HEADER.match(block)):
        size, checksum, type_flag = match.groups()
        # The checksum is the sum of the bytes, with spaces in its own field. The low half of
        # Adler-32 is 1 plus the sum of the bytes, and is faster than `sum`.
        byte_sum = (zlib.adler32(block) & 0xFFFF) - 1
        if int(checksum, 8) == byte_sum - sum(checksum) + 7 * ord(" "):
            return int(size, 8), type_flag
    return 0, b""


class _BoundedStream:
    """Limits the size of a read, because tarfile would read an extended header of any size."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_EXTENDED_HEADER_BYTES:
            raise tarfile.ReadError
        return self._stream.read(size)


def _read_header_with_tarfile(stream: BinaryIO, offset: int) -> Header | None:
    stream.seek(offset)
    bounded: Any = _BoundedStream(stream)
    try:
        with tarfile.TarFile(fileobj=bounded, encoding="utf-8", errors="replace") as archive:
            if (info := archive.next()) is None or info.size < 0:
                return None
            extent = info.offset, info.offset_data, info.size, archive.offset
            return Header(info.name, *extent, info.isdir(), info.isreg() and not info.issparse())
    except tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError:
        return None


def is_header(block: bytes) -> bool:
    """Returns whether `block` is a header of any type, judging by its checksum."""
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True
