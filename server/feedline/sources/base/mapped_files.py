"""Base classes of the random-access sources that read memory-mapped files."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Reorder, Requirements
from feedline.core.table import Column, Table, concat_columns
from feedline.protocol.columns import compute_offsets
from feedline.sources.base.bad_records import read_valid_records, skip_records
from feedline.sources.base.random_access import RandomAccessReader, RandomAccessSource, Records
from feedline.storage import file_views, files
from feedline.storage.files import File


@dataclass(frozen=True)
class MappedSource(RandomAccessSource):
    """A source of files with random access. Its `open_records` returns a FileRecords.

    Attributes:
        patterns: Paths, globs or URLs.
        max_errors: The bad records that an epoch may skip.
    """

    patterns: tuple[str, ...]
    max_errors: int = field(default=0, kw_only=True)

    def apply_reorder(self, step: Reorder) -> Self | None:  # type: ignore[override]
        # take and repeat count rows, and row k is not record k once a record has been skipped.
        if self.max_errors and step.kind in ("take", "repeat"):
            return None
        return super().apply_reorder(step)

    def _create_reader(
        self, records: Records, block_size: int, requirements: Requirements
    ) -> RandomAccessReader:
        reader = _FileRecordsReader(
            self.describe(), records, block_size, self.steps, requirements.record_multiple
        )
        if self.max_errors:
            reader.max_errors, reader.count = self.max_errors, None  # type: ignore[assignment]
        return reader


class _FileRecordsReader(RandomAccessReader):
    """Reports or skips the records for which `Records.gather` raises BadRecordError."""

    def read(self, context: BlockContext) -> Table:
        runs = [self._gather_valid_records(*run) for run in self._iterate_record_runs(context)]
        counts = [len(indices) for _, indices in runs]
        return Table.from_records(
            concat_columns([column for column, _ in runs], counts), sum(counts)
        )

    def _gather_valid_records(
        self, indices: Indices, context: BlockContext
    ) -> tuple[Column, Indices]:
        """Returns the records at `indices` that are not skipped, and the indices of those."""

        def reject_record(position: int, message: str) -> None:
            location = self.records.locate_record(indices[position], context)
            skip_records(context, self.max_errors, location, message)

        column, valid_positions = read_valid_records(
            lambda start, stop: self.records.gather(indices[start:stop], context),
            len(indices),
            reject_record,
        )
        return column, indices[valid_positions]

    def locate_record(self, context: BlockContext, row_index: int) -> str:
        return self.locate_records(context, [row_index])[0]

    def locate_records(self, context: BlockContext, row_indices: list[int]) -> list[str]:
        # A new context, so that skipped records are not counted twice.
        runs = self._iterate_record_runs(BlockContext(context.block, context.scratch))
        indices = np.concatenate(
            [self._gather_valid_records(*run)[1] if self.max_errors else run[0] for run in runs]
        )
        return [
            f"{self._description}, {self.records.locate_record(indices[row], context)}"
            for row in row_indices
        ]


def read_metadata[Metadata](
    parse_metadata: Callable[[file_views.FileView], Metadata], data_files: list[File]
) -> dict[File, Metadata]:
    """Returns the result of `parse_metadata` for each of `data_files` that is not empty.

    Remote files are read concurrently, so `parse_metadata` must be thread-safe.
    """

    def read_file_metadata(file: File) -> Metadata:
        with file_views.open_view(file) as view:
            return parse_metadata(view)

    nonempty_files = [file for file in data_files if file.size]
    has_remote_files = any(file.is_remote for file in nonempty_files)
    results = files.map_concurrently(read_file_metadata, nonempty_files, has_remote_files)
    return dict(zip(nonempty_files, results, strict=True))


class FileRecords(Records):
    """The concatenated records of several files. A format implements the two abstract methods.

    Args:
        data_files: All files of the source, which enter its digest.
        record_counts: The number of records in each file that can have any, in reading order.
        total_bytes: The approximate size of all records.
        arguments: Plain values that decide which records the files give. They enter the digest.
    """

    def __init__(
        self,
        data_files: list[File],
        record_counts: dict[File, int],
        total_bytes: int,
        arguments: Any = None,
    ) -> None:
        self._files = list(record_counts)
        self._record_offsets = compute_offsets(list(record_counts.values()))
        self._digest = files.digest_files(data_files, arguments)
        self.mtime_digest = files.digest_mtimes(data_files)
        self._total_bytes = total_bytes
        self._has_remote_files = any(file.is_remote for file in data_files)

    @abstractmethod
    def read_records(self, file: File, indices: Indices, context: BlockContext) -> Any:
        """Reads records of one file. Calls for remote files run on several threads.

        Args:
            file: A key of `record_counts`.
            indices: Ascending indices of records, counted from the start of `file`.
            context: The block that is being computed.

        Returns:
            The records, in any representation that `join_records` accepts.

        Raises:
            BadRecordError: Any of the records is bad.
        """

    @abstractmethod
    def join_records(self, parts: list[Any], order: Indices) -> Column:
        """Returns a copy of the concatenated results of `read_records`, indexed by `order`.

        Raises:
            BadRecordError: Any of the records in `parts` is bad.
        """

    def list_backing_files(self, file: File) -> tuple[File, ...]:
        """Returns all files that are read for the records of `file`."""
        return (file,)

    def __len__(self) -> int:
        return int(self._record_offsets[-1])

    def compute_digest(self) -> str:
        return self._digest

    def estimate_record_bytes(self) -> int:
        return self._total_bytes // max(len(self), 1)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        sort_order = np.argsort(indices)
        groups = group_by_range(self._record_offsets, indices[sort_order])
        requests = [(self._files[file_index], in_file) for file_index, in_file in groups]
        # A remote file is checked for changes whenever a range of it is fetched.
        local_files = [
            backing_file
            for file, _ in requests
            for backing_file in self.list_backing_files(file)
            if not backing_file.is_remote
        ]
        for file in local_files:
            file.check()  # Reading past the end of a mapped file that has shrunk raises SIGBUS.
        try:
            parts = files.map_concurrently(
                lambda request: self.read_records(*request, context),
                requests,
                self._has_remote_files,
            )
            return self.join_records(parts, np.argsort(sort_order))
        finally:
            for file in local_files:
                file.check()

    def locate_record(self, index: int, context: BlockContext) -> str:
        ((file_index, in_file),) = group_by_range(self._record_offsets, np.array([index]))
        return f"{self._files[file_index]}, record {in_file[0]} (counting from 0)"


def group_by_range(offsets: Indices, indices: Indices) -> Iterator[tuple[int, Indices]]:
    """Groups ascending `indices` by the ranges from `offsets[i]` up to `offsets[i + 1]`.

    Yields:
        Each `i` whose range contains indices, and those indices minus `offsets[i]`.
    """
    range_indices = offsets.searchsorted(indices, "right") - 1
    # A single range is the common case for one file's batches in a shuffle of many files.
    if len(range_indices) and (range_index := range_indices.item(0)) == range_indices.item(-1):
        yield range_index, indices - offsets.item(range_index)
        return
    relative_indices = indices - offsets[range_indices]
    starts = np.flatnonzero(np.diff(range_indices, prepend=-1))
    spans = pairwise([*starts.tolist(), len(indices)])
    for range_index, (start, stop) in zip(range_indices[starts].tolist(), spans, strict=True):
        yield range_index, relative_indices[start:stop]


def restore_order(parts: list[list[Any]], order: Indices) -> list[Any]:
    """Returns the concatenated lists of `parts`, indexed by `order`."""
    records = list(chain.from_iterable(parts))
    return [records[index] for index in order.tolist()]
