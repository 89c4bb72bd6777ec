"""Files of one record a line. A line belongs to the split that it starts in."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from feedline.core.interfaces import Reader, Requirements
from feedline.sources.base.byte_ranges import (
    DecodedFile,
    ParseResult,
    RecordRange,
    SplitReader,
    SplitSource,
    UnreadableFileError,
)
from feedline.sources.base.json_values import describe_invalid_utf8
from feedline.storage.limits import MAX_RECORD_BYTES, TOO_LONG
from feedline.storage.signatures import SIGNATURE_BYTES, identify_format

_CHUNK_BYTES = 1 << 20


class LineReader(SplitReader):
    """The base of the formats that have one record a line."""

    def find_boundary(self, content: DecodedFile, position: int) -> int:
        check_is_text(content.read(0, SIGNATURE_BYTES))
        content.stream.seek(position - 1)
        end = position - 1
        while chunk := content.stream.readline(_CHUNK_BYTES):
            end += len(chunk)
            if chunk.endswith(b"\n"):
                break
            if end - position >= MAX_RECORD_BYTES:
                raise UnreadableFileError(position, TOO_LONG)
        return end

    def describe_position(self, content: DecodedFile, position: int) -> str:
        return self.describe_positions(content, [position])[0]

    def describe_positions(self, content: DecodedFile, positions: list[int]) -> list[str]:
        locations, line = [], 1
        for start, stop in pairwise([0, *positions]):
            chunks = (
                content.read(offset, min(_CHUNK_BYTES, stop - offset))
                for offset in range(start, stop, _CHUNK_BYTES)
            )
            line += sum(chunk.count(b"\n") for chunk in chunks)
            locations.append(f"line {line}")
        return locations


def check_is_text(head: bytes) -> None:
    """Raises UnreadableFileError if `head`, the start of a file, is that of another format."""
    if file_format := identify_format(head):
        raise UnreadableFileError(
            0, f"the file is {file_format.description}, not UTF-8 text. {file_format.advice}"
        )


def split_lines(record_range: RecordRange) -> Iterator[tuple[int, str]]:
    """Yields the offset and text of each line of `record_range` that is not blank."""
    if not record_range.start:
        check_is_text(record_range.data)
    offset = 0
    for line in record_range.data.splitlines(keepends=True):
        try:
            # Files that were joined with cat have a byte-order mark on later lines too.
            text = line.decode().rstrip("\r\n").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            record_range.reject(offset, describe_invalid_utf8(error))
        else:
            if text and not text.isspace():
                yield offset, text
        offset += len(line)


@dataclass(frozen=True)
class Text(SplitSource):
    """The arguments of `read_text`."""

    def describe(self) -> str:
        return self._describe_call("read_text")

    def open(self, requirements: Requirements) -> Reader:
        return _TextReader(self, requirements)


class _TextReader(LineReader):
    def parse(self, record_range: RecordRange) -> ParseResult:
        lines = dict(split_lines(record_range))
        return ParseResult({"text": list(lines.values())}, len(lines), lines)
