"""Files of consecutive records, plain or compressed.

A split is a range of bytes. The format moves each end of it to a boundary between records, by a
rule that depends only on the position, so that adjacent splits meet.
"""

import io
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, NamedTuple

from feedline.core.interfaces import BlockContext, Requirements
from feedline.core.table import Column
from feedline.ordering.nodes import CORRUPT
from feedline.protocol.errors import PipelineError
from feedline.sources.base.file_partitioning import FileReader, FileSource, FileSplit, ReadUnit
from feedline.storage import compression, files
from feedline.storage.files import File

_HEAD_BYTES = 16


@dataclass(frozen=True)
class SplitSource(FileSource):
    """A source whose files are split into byte ranges."""

    max_errors: int  # The bad records that an epoch may skip.


class UnreadableFileError(Exception):
    """The file cannot be read on from here, so the record cannot be skipped either."""

    def __init__(self, position: int, error_message: str) -> None:
        super().__init__(error_message)
        self.position = position


class DecodedFile(NamedTuple):
    """A file's decoded bytes, opened for one of its splits."""

    stream: BinaryIO
    size: int
    split: FileSplit
    context: BlockContext

    def read(self, start: int, count: int) -> bytes:
        """Returns `count` bytes from `start`, or fewer at the end."""
        self.stream.seek(start)
        return self.stream.read(count)


@dataclass(frozen=True)
class RecordRange:
    """The whole records of a split."""

    content: DecodedFile
    start: int  # In the content.
    data: bytes
    reader: SplitReader

    @property
    def is_last(self) -> bool:
        return self.start + len(self.data) == self.content.size

    def reject(self, offset: int, error_message: str) -> None:
        """Counts the record at that offset of `data` as skipped, or raises if it may not be.

        The order adds up the blocks' counts. A block that exceeds the limit alone raises here,
        where the record can be named.
        """
        drops, max_errors = self.content.context.drops, self.reader.max_errors
        drops[CORRUPT] += 1
        if drops[CORRUPT] > max_errors:
            hint = (
                f"There are more bad records than max_errors={max_errors}"
                if max_errors
                else 'To leave out and count such records, give the source on_error="skip"'
            )
            raise UnreadableFileError(self.start + offset, f"{error_message}. {hint}")


class ParseResult(NamedTuple):
    """The records that a format has parsed from a RecordRange."""

    records: Column
    total: int
    starts: Iterable[int]  # Each record's offset in the range. Only an error looks at them.


class SplitReader(FileReader):
    """Reads splits. A format finds record boundaries, parses records and names positions."""

    def __init__(self, source: SplitSource, requirements: Requirements) -> None:
        self.max_errors = source.max_errors
        source_files = files.find_files(source.patterns)
        super().__init__(
            source_files,
            [self.make_unit(file) for file in source_files if file.size],
            source.get_target_bytes(requirements),
        )

    def make_unit(self, file: File) -> ReadUnit:
        """Returns the estimated decoded size of `file`, and whether it is seekable."""
        if compression.is_expected(file):
            return ReadUnit(file, file.size * compression.RATIO, False)
        return ReadUnit(file, file.size, True)

    def detect_codec(self, head: bytes) -> compression.Codec | None:
        """Returns the codec of a file that starts with `head`, or None if it is uncompressed."""
        return compression.detect_codec(head)

    @abstractmethod
    def find_boundary(self, content: DecodedFile, position: int) -> int:
        """Returns where a record of `content` starts near `position`, or the end.

        The result must never decrease as `position` increases.
        """

    @abstractmethod
    def parse(self, record_range: RecordRange) -> ParseResult:
        """Returns the records of `record_range`, except those that it passes to its `reject`."""

    @abstractmethod
    def describe_position(self, content: DecodedFile, position: int) -> str:
        """Names the record at `position` of `content`, such as "line 7". It may be slow."""

    def describe_positions(self, content: DecodedFile, positions: list[int]) -> list[str]:
        """Like `describe_position`, for many `positions` in ascending order."""
        return [self.describe_position(content, position) for position in positions]

    def read_split(self, split: FileSplit, context: BlockContext) -> tuple[Column, int]:
        with self._open_content(split, context) as content:
            return self.parse(self._read_record_range(content))[:2]

    def locate_in_split(self, split: FileSplit, context: BlockContext, record: int) -> str:
        return self.locate_all_in_split(split, context, [record])[0]

    def locate_all_in_split(
        self, split: FileSplit, context: BlockContext, records: list[int]
    ) -> list[str]:
        with self._open_content(split, BlockContext(context.block, context.scratch)) as content:
            record_range = self._read_record_range(content)
            starts = list(islice(self.parse(record_range).starts, records[-1] + 1))
            return self.describe_positions(
                content, [record_range.start + starts[record] for record in records]
            )

    def _read_record_range(self, content: DecodedFile) -> RecordRange:
        start, stop = (
            self.find_boundary(content, end) if 0 < end < content.size else end
            for end in content.split.get_range(content.size)
        )
        return RecordRange(content, start, content.read(start, stop - start), self)

    @contextmanager
    def _open_content(self, split: FileSplit, context: BlockContext) -> Iterator[DecodedFile]:
        with self._open_decoded(split, context) as stream:
            content = DecodedFile(stream, stream.seek(0, os.SEEK_END), split, context)
            try:
                yield content
            except UnreadableFileError as error:
                location = self.describe_position(content, error.position)
                raise PipelineError(f"{split.unit.file}, {location}: {error}.") from None

    @contextmanager
    def _open_decoded(self, split: FileSplit, context: BlockContext) -> Iterator[BinaryIO]:
        file = split.unit.file
        # A copy is of the file as it was listed, even if the file has changed since.
        if split.split_count > 1 and (copy := context.scratch.find(file.key)):
            with copy:
                yield copy
            return
        with file.open(
            expect=split.get_range(file.size) if split.unit.seekable else None
        ) as stream:
            codec = self.detect_codec(stream.read(_HEAD_BYTES))
            if codec is None:
                yield stream
                return
            chunks = compression.decompress_chunks(file, stream, codec)
            if split.split_count == 1:
                yield io.BytesIO(b"".join(chunks))
                return
            with context.scratch.open(
                file.key, lambda scratch_file: scratch_file.writelines(chunks)
            ) as copy:
                yield copy
