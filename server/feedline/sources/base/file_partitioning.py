"""Partitions files into blocks, from their sizes alone.

A unit is what a format can read by itself: a file, or a row group. Small units are joined into
one block, and a large one is divided into splits.
"""

import copy
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from feedline.common.hashing import digest_bytes
from feedline.core.interfaces import BlockContext, Reader, Requirements, Source
from feedline.core.table import Column, Table, concat_columns
from feedline.ordering.windows import GROUP_BLOCKS, SourcePartition
from feedline.storage import files
from feedline.storage.files import File

BLOCK_BYTES = 2 << 20
BYTES_PER_TOKEN = 4
_ASSUMED_RECORD_BYTES = 2048
# A unit that must be decoded from its start stays whole up to this many blocks' worth.
_MAX_UNSPLIT_BLOCKS = 4


@dataclass(frozen=True)
class FileSource(Source):
    """A source that reads the files of `patterns`, in blocks of about `block_bytes`."""

    is_cacheable = True
    patterns: tuple[str, ...]
    block_bytes: int | None

    def _describe_call(self, name: str) -> str:
        return files.describe_call(name, self.patterns)

    def get_target_bytes(self, requirements: Requirements) -> int:
        """Returns the size of a block: `block_bytes`, or else enough for `requirements`."""
        required_bytes = (
            requirements.min_tokens * BYTES_PER_TOKEN,
            requirements.min_records * _ASSUMED_RECORD_BYTES,
        )
        return self.block_bytes or max(BLOCK_BYTES, *required_bytes)


class ReadUnit(NamedTuple):
    """What a format can read by itself: a file, or a row group."""

    file: File
    size: int  # About its decoded bytes.
    seekable: bool
    index: int = 0  # type: ignore[assignment]  # Its index in the file.
    records: int | None = None


class FileSplit(NamedTuple):
    """One of `split_count` equal parts of a unit."""

    unit: ReadUnit
    index: int  # type: ignore[assignment]
    split_count: int
    records: tuple[int, int] | None = None  # Its record range, where blocks are aligned instead.

    def get_range(self, total: int) -> tuple[int, int]:
        """Returns this split's start and stop within `total` bytes or records."""
        if self.records is not None:
            return self.records
        return total * self.index // self.split_count, total * (self.index + 1) // self.split_count


class FileReader(Reader):
    """Reads blocks that are made of splits. A format says how to read one split."""

    def __init__(self, source_files: list[File], units: Sequence[ReadUnit], target: int) -> None:
        self._files = source_files
        self._runs: list[tuple[list[ReadUnit], int]] = []  # Units, and the blocks that they make.
        joined_bytes = target
        for unit in units:
            if unit.size >= target or joined_bytes >= target:
                stays_whole = not unit.seekable and unit.size < _MAX_UNSPLIT_BLOCKS * target
                split_count = 1 if stays_whole else max(1, unit.size // target)
                self._runs.append(([], min(split_count, unit.records or split_count)))
                joined_bytes = 0
            self._runs[-1][0].append(unit)
            joined_bytes += unit.size
        # A last small run would end in a row that is mostly padding, and cost a block of its own.
        if joined_bytes < target // 2 and len(self._runs) > 1 and self._runs[-2][1] == 1:
            last, _ = self._runs.pop()
            self._runs[-1][0].extend(last)
        self._starts = [0, *accumulate(split_count for _, split_count in self._runs)]
        self.partition = SourcePartition(self._starts[-1], self._compute_groups())

    def _compute_groups(self) -> tuple[int, ...]:
        """A unit that is decoded into scratch is one group. Others are runs within a file."""
        groups: list[int] = []
        current_file = None
        for (unit, *_), split_count in self._runs:
            if split_count > 1:
                groups += (
                    [split_count]
                    if not unit.seekable
                    else SourcePartition(split_count).list_group_sizes()
                )
            elif unit.file is current_file and groups[-1] < GROUP_BLOCKS:
                groups[-1] += 1
            else:
                groups.append(1)
            current_file = unit.file if split_count == 1 else None
        return tuple(groups)

    @abstractmethod
    def read_split(self, split: FileSplit, context: BlockContext) -> tuple[Column, int]:
        """Returns the records of `split`, and their count."""

    @abstractmethod
    def locate_in_split(self, split: FileSplit, context: BlockContext, record: int) -> str:
        """Returns the location of the `record` with that index in `split`, such as "line 7"."""

    def locate_all_in_split(
        self, split: FileSplit, context: BlockContext, records: list[int]
    ) -> list[str]:
        """Like `locate_in_split`, for many `records` in ascending order."""
        return [self.locate_in_split(split, context, record) for record in records]

    def get_arguments(self) -> Any:
        """Returns plain values that decide which records the files give, for the fingerprint."""
        return None

    def list_splits(self, block: int) -> list[FileSplit]:
        """Returns the splits of the block with index `block`."""
        run = bisect_right(self._starts, block) - 1
        units, split_count = self._runs[run]
        return [FileSplit(unit, block - self._starts[run], split_count) for unit in units]

    def read(self, context: BlockContext) -> Table:
        results = [
            self.read_split(split, context) for split in self.list_splits(context.block.index)
        ]
        counts = [count for _, count in results]
        return Table.from_records(
            concat_columns([column for column, _ in results], counts), sum(counts)
        )

    def locate_record(self, context: BlockContext, record: int) -> str:
        return self.locate_records(context, [record])[0]

    def locate_records(self, context: BlockContext, records: list[int]) -> list[str]:
        locations, first = list[str](), 0
        for split in self.list_splits(context.block.index):
            if len(locations) == len(records):
                break
            count = self.read_split(split, BlockContext(context.block, context.scratch))[1]
            if contained := [record - first for record in records if 0 <= record - first < count]:
                in_file = self.locate_all_in_split(split, context, contained)
                locations += [f"{split.unit.file}, {location}" for location in in_file]
            first += count
        return locations

    def compute_fingerprint(self) -> tuple[str, Any]:
        runs = repr([(len(units), split_count) for units, split_count in self._runs])
        return files.digest_files(self._files, self.get_arguments()), digest_bytes(runs.encode())

    def digest_mtimes(self) -> str:
        return files.digest_mtimes(self._files)


class CountedReader(FileReader):
    """Units whose records are counted, so that blocks can end on a multiple of them."""

    _record_range: tuple[int, int] | None = None

    def __init__(
        self,
        source_files: list[File],
        units: Sequence[ReadUnit],
        target: int,
        multiple: int,
        max_errors: int,
    ) -> None:
        self._firsts = [0, *accumulate(unit.records or 0 for unit in units)]
        self.max_errors, self._multiple = max_errors, multiple
        # The rows of an epoch are unknown if records may be skipped.
        self.count = None if max_errors else self._firsts[-1]
        if multiple > 1 and units:
            target = max(target, multiple * sum(unit.size for unit in units) // self._firsts[-1])
        super().__init__(source_files, units, target)
        runs = [(unit, split_count) for run, split_count in self._runs for unit in run]
        self._units = [FileSplit(unit, 0, split_count) for unit, split_count in runs]
        self._first_units = [0, *accumulate(len(run) for run, _ in self._runs)]

    def select_range(self, start: int, stop: int) -> CountedReader:
        reader = copy.copy(self)
        reader._record_range = (start, stop)
        return reader

    def list_splits(self, block: int) -> list[FileSplit]:
        if self._multiple == 1 and self._record_range is None:
            return super().list_splits(block)
        start, stop = self._record_range or (
            self._get_block_start(block),
            self._get_block_start(block + 1),
        )
        firsts = self._firsts
        return [
            self._units[index]._replace(
                records=(
                    max(start - firsts[index], 0),
                    min(stop, firsts[index + 1]) - firsts[index],
                )
            )
            for index in range(bisect_right(firsts, start) - 1, bisect_left(firsts, stop))
            if start < stop
        ]

    def _get_block_start(self, block: int) -> int:
        if block == self.partition.block_count:
            return self._firsts[-1]
        first = super().list_splits(block)[0]
        unit = self._first_units[bisect_right(self._starts, block) - 1]
        start = self._firsts[unit] + first.get_range(first.unit.records or 0)[0]
        return start - start % self._multiple

    def compute_fingerprint(self) -> tuple[str, Any]:
        data, blocks = super().compute_fingerprint()
        return data, (blocks, self._multiple)
