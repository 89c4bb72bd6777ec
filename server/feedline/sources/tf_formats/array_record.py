"""Reads ArrayRecord files with the ArrayRecord library."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import numpy as np

from feedline.common import optional_imports
from feedline.common.hashing import Indices
from feedline.common.open_files import raise_open_file_limit
from feedline.core.interfaces import BlockContext, Requirements
from feedline.core.table import Column
from feedline.protocol.columns import compute_offsets
from feedline.protocol.errors import PipelineError
from feedline.sources.base.bad_records import BadRecordError
from feedline.sources.base.mapped_files import (
    FileRecords,
    MappedSource,
    read_metadata,
    restore_order,
)
from feedline.sources.base.other_formats import reject_other_format
from feedline.sources.base.random_access import Records
from feedline.sources.tf_formats import riegeli
from feedline.sources.tf_formats.example import ExampleDecoder
from feedline.storage import file_views, files, limits
from feedline.storage.file_views import MAX_MAPS, FileView
from feedline.storage.files import File
from feedline.storage.scratch_cache import ScratchCache

# An index takes 8 bytes a record in each process. Left on disk, it makes reads ten times slower.
_MAX_RECORDS_INDEXED_IN_MEMORY = 1 << 26
_MEMORY_INDEX_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_DISK_INDEX_OPTIONS = _MEMORY_INDEX_OPTIONS + ",index_storage_option:offloaded"
_BUFFER_BYTES = 4 << 10
_LIBRARY_ERRORS = (RuntimeError, ValueError)


@dataclass(frozen=True)
class ArrayRecord(MappedSource):
    """The source of `read_array_record`. `decoder` turns its records into rows."""

    decoder: ExampleDecoder

    def describe(self) -> str:
        return files.describe_call("read_array_record", self.patterns)

    def open_records(self, requirements: Requirements) -> Records:
        data_files = files.find_files(self.patterns)
        return _ArrayRecords(data_files, self.decoder, requirements)


class _ArrayRecords(FileRecords):
    def __init__(
        self, data_files: list[File], decoder: ExampleDecoder, requirements: Requirements
    ) -> None:
        self._decoder = decoder.select_features(requirements)
        record_counts = read_metadata(_count_records, data_files)
        total_bytes = sum(file.size for file in data_files)
        super().__init__(data_files, record_counts, total_bytes, decoder.get_arguments())

    def read_records(self, file: File, indices: Indices, context: BlockContext) -> list[bytes]:
        is_large = len(self) > _MAX_RECORDS_INDEXED_IN_MEMORY
        options = _DISK_INDEX_OPTIONS if is_large else _MEMORY_INDEX_OPTIONS
        with _report_corruption(file), file_views.open_view(file, context.scratch) as view:
            read = _get_cached_reader(view, options).read
            if view.is_sparse:
                view.fetch_ranges(*_get_group_ranges(view, indices, context.scratch))
            try:
                # A call for each record is faster than one call for all.
                records = [read([index])[0] for index in indices.tolist()]
            except _LIBRARY_ERRORS as error:
                # A reader fails on every call after its first error.
                _readers.pop(view.get_or_create(_MappedFileHandle, view), None)
                if len(indices) > 1:  # The caller then bisects the request, down to one record.
                    raise BadRecordError(str(error)) from None
                records = [_read_from_copy(view, indices, context.scratch)]
        limits.check_record(file, max(map(len, records)))
        return records

    def join_records(self, parts: list[Any], order: Indices) -> Column:
        return restore_order(parts, order)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        def reject_record(index: int, message: str) -> None:
            raise BadRecordError(message)

        records: Any = super().gather(indices, context)
        return self._decoder.decode(records, reject_record)[0]


def _count_records(view: FileView) -> int:
    library = _import_library()
    with _report_corruption(view.file):
        riegeli.fetch_footer(view)
        # The index of a large file is megabytes, and only the count is needed.
        return _open_reader(library, view.path, _DISK_INDEX_OPTIONS).num_records()


def _read_from_copy(view: FileView, indices: Indices, scratch: ScratchCache) -> bytes:
    """Reads one record again, from a private copy of its group and the file's index.

    The library raises the same error for corruption as for a failed read. Here a failed read raises
    OSError instead, so a BadRecordError means that the stored bytes are wrong.
    """
    (start,), (stop,) = _get_group_ranges(view, indices, scratch)
    ranges = (0, 1), (start, stop), (riegeli.fetch_footer(view), view.file.size)
    with tempfile.TemporaryFile(dir=scratch.directory) as copy:
        with view.file.open() as stream:
            for start, stop in ranges:
                start -= start % riegeli.BLOCK_BYTES
                stop += -stop % riegeli.BLOCK_BYTES
                stream.seek(copy.seek(start))
                copy.write(stream.read(stop - start))
        copy.flush()
        reader = _open_reader(_import_library(), file_views.get_path(copy), _DISK_INDEX_OPTIONS)
        try:
            return reader.read(indices.tolist())[0]
        except _LIBRARY_ERRORS as error:
            raise BadRecordError(f"the ArrayRecord data is damaged: {error}") from None


def _get_group_ranges(
    view: FileView, indices: Indices, scratch: ScratchCache
) -> tuple[Indices, Indices]:
    """Returns the byte offsets at which the group of each record starts and stops."""

    def write_offsets(output: BinaryIO) -> None:
        groups = riegeli.read_groups(view)
        output.write(np.stack([compute_offsets(groups.record_counts), groups.byte_offsets]).data)

    # In scratch, the processes share what would take each of them 16 bytes a record.
    with scratch.open(f"{view.file.key}-groups", write_offsets) as copy:
        record_offsets, byte_offsets = np.frombuffer(
            file_views.map_path(file_views.get_path(copy)), np.int64
        ).reshape(2, -1)
    next_groups = np.searchsorted(record_offsets, indices, "right")
    return byte_offsets[next_groups - 1], byte_offsets.take(next_groups, mode="clip")


class _MappedFileHandle:
    """The key of a file's cached reader. It lives as long as the file stays mapped.

    Creating it checks the file's groups against the size limits.
    """

    def __init__(self, view: FileView) -> None:
        try:
            groups = riegeli.read_groups(view)
        except OSError:
            if view.is_sparse:
                raise
            return  # Arrow lacks Brotli's large windows. The library reports real corruption.
        mean_record_sizes = groups.decoded_sizes // np.maximum(groups.record_counts, 1)
        limits.check_record(view.file, int(mean_record_sizes.max(initial=0)))
        max_group_size = int(groups.decoded_sizes.max(initial=0))
        limits.check_decoded(view.file, max_group_size, "a group of records")


# Files stay open, because a shuffle cycles through all of them and would miss a small LRU cache.
_readers: WeakKeyDictionary[_MappedFileHandle, Any] = WeakKeyDictionary()


def _get_cached_reader(view: FileView, options: str) -> Any:
    handle = view.get_or_create(_MappedFileHandle, view)
    if (reader := _readers.get(handle)) is None:
        if len(_readers) >= _get_max_readers():
            with suppress(KeyError):  # Another thread has emptied the cache.
                _readers.popitem()
        reader = _readers[handle] = _open_reader(_import_library(), view.path, options)
    return reader


@cache
def _get_max_readers() -> int:
    """Each reader holds a descriptor. Half of the limit is left for the rest of the process."""
    return raise_open_file_limit(2 * MAX_MAPS) // 2


def _import_library() -> Any:
    try:
        return optional_imports.import_optional(
            "array_record.python.array_record_module", "array-record", "read_array_record"
        )
    except ModuleNotFoundError as error:
        raise PipelineError(str(error)) from None


def _open_reader(library: Any, path: str, options: str) -> Any:
    reader = library.ArrayRecordReader(path, options, file_reader_buffer_size=_BUFFER_BYTES)
    if not reader.ok():
        reader.close()  # Raises the reader's error.
    return reader


@contextmanager
def _report_corruption(file: File) -> Iterator[None]:
    try:
        yield
    except (*_LIBRARY_ERRORS, OSError) as error:
        if files.is_io_error(error):
            raise
        reject_other_format(file, "ArrayRecord")
        raise PipelineError(f"{file} is not ArrayRecord, or is damaged: {error}") from None
