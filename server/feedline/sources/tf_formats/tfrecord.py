"""TFRecord: records framed by their length and two checksums, both of which are verified.

The format has no index. A split starts at the first twelve bytes that are a length followed by its
checksum, and the previous split must end exactly there.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from google_crc32c import value as compute_crc32c

from feedline.common.hashing import Indices
from feedline.core.interfaces import Reader, Requirements
from feedline.sources.base.byte_ranges import (
    DecodedFile,
    ParseResult,
    RecordRange,
    SplitReader,
    SplitSource,
    UnreadableFileError,
)
from feedline.sources.base.other_formats import describe_other_format
from feedline.sources.tf_formats.example import ExampleDecoder
from feedline.sources.tf_formats.example_parser import Spans
from feedline.storage import compression
from feedline.storage.limits import MAX_RECORD_BYTES, TOO_LONG
from feedline.storage.signatures import SIGNATURE_BYTES

_HEADER = struct.Struct("<QI")
_HEADER_BYTES, _FOOTER_BYTES = _HEADER.size, 4
_FRAMING_BYTES = _HEADER_BYTES + _FOOTER_BYTES
_MIN_SEARCH_BYTES, _MAX_SEARCH_BYTES = 8 << 10, 1 << 20


@dataclass(frozen=True)
class TFRecord(SplitSource):
    """The source of `read_tfrecord`. `decoder` turns its records into rows."""

    decoder: ExampleDecoder

    def describe(self) -> str:
        return self._describe_call("read_tfrecord")

    def open(self, requirements: Requirements) -> Reader:
        return _TFRecordReader(self, requirements)


class _TFRecordReader(SplitReader):
    def __init__(self, source: TFRecord, requirements: Requirements) -> None:
        super().__init__(source, requirements)
        self._arguments = source.decoder.get_arguments()
        self._decoder = source.decoder.select_features(requirements)

    def get_arguments(self) -> Any:
        return self._arguments

    def detect_codec(self, head: bytes) -> compression.Codec | None:
        # The first record's length may equal a codec's magic number by chance.
        is_uncompressed = _read_length(head, 0) is not None
        return None if is_uncompressed else compression.detect_codec(head, compression.ZLIB)

    def find_boundary(self, content: DecodedFile, position: int) -> int:
        offset, size = position, _MIN_SEARCH_BYTES
        while offset < content.size:
            window = content.read(offset, size + _HEADER_BYTES - 1)
            if (header_offset := _find_header(window)) is not None:
                return offset + header_offset
            offset, size = offset + size, min(4 * size, _MAX_SEARCH_BYTES)
            if offset - position > MAX_RECORD_BYTES + _MAX_SEARCH_BYTES:
                _reject_other_format(content)
                raise UnreadableFileError(position, f"the file is not TFRecord, or {TOO_LONG}")
        return content.size

    def parse(self, record_range: RecordRange) -> ParseResult:
        data = record_range.data
        if not record_range.start and len(data) >= _HEADER_BYTES and _read_length(data, 0) is None:
            if _find_header(data, 0, _MAX_SEARCH_BYTES) is None:
                _reject_other_format(record_range.content)
                raise UnreadableFileError(
                    0, "the file is not TFRecord, plain or compressed. Check the glob"
                )
        runs, offset = [np.zeros(1, np.int64)], 0
        while offset < len(data):
            for boundaries in _iterate_valid_runs(data, offset):
                runs.append(boundaries)
                if (offset := boundaries.item(-1)) < len(data):
                    record_range.reject(offset, _diagnose_record(record_range, offset))
                    offset = _find_next_record(data, offset)
        starts = np.concatenate([boundaries[:-1] for boundaries in runs])
        stops = np.concatenate([boundaries[1:] for boundaries in runs])
        column, valid_indices = self._decoder.decode(
            Spans(data, starts + _HEADER_BYTES, stops - _FOOTER_BYTES),
            lambda index, message: record_range.reject(starts.item(index), message),
        )
        return ParseResult(column, len(valid_indices), map(starts.item, valid_indices))

    def describe_position(self, content: DecodedFile, position: int) -> str:
        for index, start in enumerate(_iterate_record_starts(content)):
            if start == position:
                return f"record {index} (counting from 0) at byte {position}"
            if start > position:
                break
        return f"the record at byte {position}"


def _reject_other_format(content: DecodedFile) -> None:
    head = content.read(0, SIGNATURE_BYTES)
    if _read_length(head, 0) is None and (description := describe_other_format(head, "TFRecord")):
        raise UnreadableFileError(0, f"the file is not TFRecord. It is {description}")


def _find_header(data: bytes, start: int = 0, stop: int | None = None) -> int | None:
    from feedline.sources.tf_formats import tfrecord_kernels

    offset = tfrecord_kernels.find_first_header(np.frombuffer(data, np.uint8)[start:stop])
    return None if offset < 0 else start + offset


def _read_length(data: bytes, offset: int) -> int | None:
    """Returns the payload length in the header at `offset`, or None if no valid one is there."""
    if offset + _HEADER_BYTES > len(data):
        return None
    length, checksum = _HEADER.unpack_from(data, offset)
    crc = compute_crc32c(data[offset : offset + 8])
    return length if checksum == ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF else None


def _iterate_valid_runs(data: bytes, offset: int) -> Iterator[Indices]:
    """Yields the boundaries of runs of valid records from `offset`, as far as headers are valid.

    Each run, which may be empty, ends at a bad record or at the end of `data`.
    """
    from feedline.sources.tf_formats import tfrecord_kernels

    boundaries, stored_crcs = tfrecord_kernels.scan_records(np.frombuffer(data, np.uint8), offset)
    actual_crcs = [
        compute_crc32c(data[start + _HEADER_BYTES : stop - _FOOTER_BYTES])
        for start, stop in pairwise(boundaries.tolist())
    ]
    run_start = 0
    for bad_index in np.flatnonzero(stored_crcs != actual_crcs).tolist():
        yield boundaries[run_start : bad_index + 1]
        run_start = bad_index + 1
    # If the last record is bad, no valid header follows it, and the caller searches for the next.
    if not 0 < run_start == len(stored_crcs):
        yield boundaries[run_start:]


def _diagnose_record(record_range: RecordRange, offset: int) -> str:
    """Returns the error message for the bad record at `offset`.

    Raises:
        UnreadableFileError: The record cannot be skipped.
    """
    length, position = _read_length(record_range.data, offset), record_range.start + offset
    if offset + _FRAMING_BYTES + (length or 0) > len(record_range.data) and record_range.is_last:
        return "the file ends in the middle of the record. Copy it again"
    if length is None:
        return "the checksum of the record's length is wrong. Copy the file again"
    if length > MAX_RECORD_BYTES:
        raise UnreadableFileError(position, TOO_LONG)
    # If the complete record is valid, the next split starts at a header inside its payload.
    record = record_range.content.read(position, length + _FRAMING_BYTES)
    if len(next(_iterate_valid_runs(record, 0))) > 1:
        raise UnreadableFileError(
            position,
            "the record has TFRecords inside it, so the file cannot be split. Give the source a "
            "block_bytes that is larger than the file",
        )
    return "the record's checksum is wrong. Copy the file again"


def _find_next_record(data: bytes, bad_offset: int) -> int:
    if (length := _read_length(data, bad_offset)) is not None:
        next_offset = bad_offset + _FRAMING_BYTES + length
        if _read_length(data, next_offset) is not None:
            return next_offset
    return _find_header(data, bad_offset + 1) or len(data)


def _iterate_record_starts(content: DecodedFile) -> Iterator[int]:
    """Yields the offset of each record, up to the first whose header is corrupt."""
    yield (offset := 0)
    while (length := _read_length(content.read(offset, _HEADER_BYTES), 0)) is not None:
        yield (offset := offset + _FRAMING_BYTES + length)
        if offset >= content.size:
            return
