"""Arrow IPC files and streams, and the directories in which Hugging Face datasets saves them."""

import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from feedline.common.hashing import Indices, digest_bytes
from feedline.core.interfaces import BlockContext, Requirements
from feedline.core.table import Column
from feedline.protocol.columns import compute_offsets
from feedline.protocol.errors import PipelineError
from feedline.sources.arrow import conversion, ipc_metadata, row_sizes
from feedline.sources.arrow.ipc_metadata import BATCH, Message
from feedline.sources.arrow.ipc_rows import ArrayRanges, fetch_rows
from feedline.sources.base.bad_records import BadRecordError
from feedline.sources.base.mapped_files import (
    FileRecords,
    MappedSource,
    group_by_range,
    read_metadata,
)
from feedline.sources.base.random_access import Records
from feedline.storage import file_views, files, limits, object_store
from feedline.storage.file_views import FileView
from feedline.storage.files import File
from feedline.storage.scratch_cache import ScratchCache

_MAX_DENSE_STRIDE = 16  # Up to this mean distance, one slice of all rows is faster.
_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
# Remote files are fetched concurrently, but decoded one at a time to bound memory.
_DECODE_LOCK = threading.Lock()
# Hugging Face datasets keeps the results of map, filter and shuffle beside the data.
_CACHE_FILE = re.compile(r"(.*/)?cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
# In a decoded copy, an empty batch with this metadata key replaces a corrupt one.
_CORRUPTION_KEY = b"damage"


@dataclass(frozen=True)
class ArrowFiles(MappedSource):
    """The source of `read_arrow`. `columns` names those to read, or is None for all."""

    columns: tuple[str, ...] | None

    def describe(self) -> str:
        return files.describe_call("read_arrow", self.patterns)

    def open_records(self, requirements: Requirements) -> Records:
        saved_files = files.map_concurrently(
            _list_saved_files, self.patterns, any(map(object_store.is_url, self.patterns))
        )
        data_files = files.find_files(tuple(chain.from_iterable(saved_files)))
        caches = [file for file in data_files if _CACHE_FILE.fullmatch(file.name)]
        if 0 < len(caches) < len(data_files):
            raise PipelineError(
                f"{caches[0]} is a cache that Hugging Face datasets derived from the files beside "
                "it. Give a glob that matches only the data or only the caches, or the directory "
                "that save_to_disk wrote."
            )
        return _IpcRecords(data_files, self.columns, requirements)


class _DataFileEntry(msgspec.Struct):
    filename: str


class _DatasetState(msgspec.Struct):
    data_files: list[_DataFileEntry] = msgspec.field(name="_data_files")


class _DatasetDict(msgspec.Struct):
    splits: list[str]


def _list_saved_files(pattern: str) -> list[str]:
    """Returns the data files if `pattern` is a saved dataset, and otherwise `[pattern]`.

    Its state.json lists them. The directory may hold other files, such as the caches of `map`.
    """

    def join_path(name: str) -> str:
        path, query = object_store.split_url(pattern)
        return f"{path.rstrip('/')}/{name}{query}"

    def read_sidecar(name: str, struct_type: type) -> Any:
        if not files.exists(join_path(name)):
            return None
        (file,) = files.find_files((join_path(name),))
        try:
            with file.open() as stream:
                return msgspec.json.decode(stream.read(), type=struct_type)
        except msgspec.DecodeError as error:
            raise PipelineError(f"{file} is not that of a saved dataset: {error}.") from None

    redacted = object_store.redact_url(pattern)
    if object_store.is_url(pattern) and redacted.lower().endswith(_SUFFIXES):
        return [pattern]  # This saves two requests for each file of a long list.
    if dataset_dict := read_sidecar("dataset_dict.json", _DatasetDict):
        raise PipelineError(
            f"{redacted} holds the splits {sorted(dataset_dict.splits)}. Give the directory of one "
            "of them."
        )
    state = read_sidecar("state.json", _DatasetState)
    return [join_path(entry.filename) for entry in state.data_files] if state else [pattern]


class _IpcFileLayout(NamedTuple):
    """The batches of a file that have rows."""

    row_offsets: Indices
    byte_offsets: Indices
    # None if the file has dictionaries, since a batch then depends on the preceding messages.
    schema: pa.Schema | None
    is_mapped: bool  # Whether Arrow reads it without a copy, which rules out compression.
    may_be_large: bool  # Whether a row may exceed the size limit.


class _IpcMetadata(NamedTuple):
    layout: _IpcFileLayout
    schema: pa.Schema  # Of the columns in use.
    size: int  # Their approximate bytes.


class _ColumnSelection(NamedTuple):
    required: tuple[str, ...] | None
    optional: tuple[str, ...]


class _IpcRecords(FileRecords):
    def __init__(
        self,
        data_files: list[File],
        requested_columns: tuple[str, ...] | None,
        requirements: Requirements,
    ) -> None:
        columns = (
            conversion.select_columns(requested_columns, requirements),
            conversion.list_optional_columns(requested_columns, requirements),
        )
        all_metadata = read_metadata(
            partial(_read_ipc_metadata, columns=_ColumnSelection(*columns)), data_files
        )
        nonempty_metadata = {file: metadata for file, metadata in all_metadata.items() if metadata}
        self._schema = conversion.unify_schemas(
            (file, metadata.schema) for file, metadata in nonempty_metadata.items()
        )
        self._names = tuple(self._schema.names)
        self._layouts: dict[File, _IpcFileLayout] = {}
        previous_schema = None
        for file, (layout, _, _) in nonempty_metadata.items():
            if (
                previous_schema is not None
                and layout.schema is not None
                and previous_schema.equals(layout.schema)
            ):
                # One shared schema object is pickled only once for all files.
                layout = layout._replace(schema=previous_schema)
            self._layouts[file], previous_schema = layout, layout.schema
        row_counts = {file: layout.row_offsets.item(-1) for file, layout in self._layouts.items()}
        super().__init__(
            data_files,
            row_counts,
            sum(metadata.size for metadata in nonempty_metadata.values()),
            requested_columns,
        )

    def read_records(self, file: File, indices: Indices, context: BlockContext) -> list[pa.Table]:
        layout = self._layouts[file]
        rows_by_batch = dict(group_by_range(layout.row_offsets, indices))
        with conversion.detect_corruption(file, "Arrow"):
            if layout.is_mapped:
                with file_views.open_view(file, context.scratch) as view:
                    batches = self._get_mapped_batches(view, layout, rows_by_batch)
            else:
                decoded = self._get_decoded_batches(file, context.scratch)
                for index in rows_by_batch:
                    if marker := decoded[index].custom_metadata:
                        raise BadRecordError(marker[_CORRUPTION_KEY].decode())
                batches = [decoded[index].batch for index in rows_by_batch]
            pairs = zip(batches, rows_by_batch.values(), strict=True)
            return [
                self._take_rows(file, batch, batch_rows, layout.may_be_large)
                for batch, batch_rows in pairs
            ]

    def _get_mapped_batches(
        self, view: FileView, layout: _IpcFileLayout, rows_by_batch: dict[int, Indices]
    ) -> list[pa.RecordBatch]:
        cached_batches: dict[int, pa.RecordBatch] = view.get_or_create(dict, name=self._names)
        if missing := [index for index in rows_by_batch if index not in cached_batches]:
            if layout.schema is None:
                # Batches depend on the preceding messages, so none can be skipped.
                with conversion.report_corruption(view.file, "Arrow"):
                    _fetch_headers(view, ipc_metadata.list_messages(view))
                    cached_batches.update(
                        enumerate(map(self._select_columns, _iterate_batches(view.data)))
                    )
            else:
                starts = layout.byte_offsets[missing]
                view.fetch_ranges(starts, starts + ipc_metadata.HEADER_PREFETCH_BYTES)
                for batch_index in missing:
                    message = ipc_metadata.read_message(view, layout.byte_offsets.item(batch_index))
                    assert message is not None
                    data = view.data[message.start : message.stop]
                    cached_batches[batch_index] = self._select_columns(
                        pa.ipc.read_record_batch(data, layout.schema)
                    )
        if view.is_sparse:
            requests = []
            for batch_index, batch_rows in rows_by_batch.items():
                starts, lengths = np.array(_plan_slices(batch_rows)).T
                arrays = cached_batches[batch_index].columns
                requests += [ArrayRanges(array, starts, starts + lengths) for array in arrays]
            fetch_rows(view, requests)
        return [cached_batches[batch_index] for batch_index in rows_by_batch]

    def _get_decoded_batches(
        self, file: File, scratch: ScratchCache
    ) -> list[pa.ipc.RecordBatchWithMetadata]:
        """Returns the batches of a mapped copy of `file`, which is decoded into scratch once."""

        def write_copy(view: FileView, output: BinaryIO) -> None:
            view.fetch_ranges(0, file.size)
            _check_decoded(view, messages := ipc_metadata.list_messages(view))
            with _DECODE_LOCK, file.unchanged(), conversion.report_corruption(file, "Arrow"):
                empty = self._select_columns(
                    pa.RecordBatch.from_pylist([], _open_reader(view.data).schema)
                )
                with pa.ipc.new_stream(output, empty.schema) as writer:
                    for batch in _decode_batches(view, messages):
                        if isinstance(batch, BadRecordError):
                            writer.write_batch(empty, {_CORRUPTION_KEY: str(batch)})
                        else:
                            writer.write_batch(self._select_columns(batch))

        name = digest_bytes(repr((file.key, self._names)).encode())
        if not (copy := scratch.find(name)):
            with file_views.open_view(file, scratch) as view:
                copy = scratch.open(name, partial(write_copy, view))
        with copy:
            view = FileView(file, file_views.get_path(copy), scratch.get_retained_values(copy))
        # Corruption of the copy must not skip records, since other workers would not skip them.
        with conversion.report_corruption(file, "Arrow"):
            return view.get_or_create(_read_copy, view.data)

    def _select_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        names = batch.schema.names
        return batch.select([name for name in self._names if name in names])

    def _take_rows(
        self, file: File, batch: pa.RecordBatch, indices: Indices, may_be_large: bool
    ) -> pa.Table:
        slices = _plan_slices(indices)
        table = pa.Table.from_batches([batch.slice(*run) for run in slices])
        # Arrow trusts the offsets that it maps. To check a whole batch would read all of it.
        table.validate(full=True)
        if may_be_large:
            row_sizes.check_limits(file, table, "a block of its rows")
        table = conversion.conform_table(table, self._schema)
        has_slice_per_row = len(table) == len(indices) == len(slices)
        return table if has_slice_per_row else table.take(indices - slices[0][0])

    def join_records(self, parts: list[Any], order: Indices) -> Column:
        return conversion.convert_records(pa.concat_tables(chain.from_iterable(parts)).take(order))


def _plan_slices(indices: Indices) -> list[tuple[int, int]]:
    """Returns the starts and lengths of slices that cover `indices`: one each, or one for all."""
    start, span = indices.item(0), indices.item(-1) - indices.item(0) + 1
    is_dense = len(indices) > 2 and span <= _MAX_DENSE_STRIDE * len(indices)
    return [(start, span)] if is_dense else [(index, 1) for index in indices.tolist()]


def _read_ipc_metadata(view: FileView, columns: _ColumnSelection) -> _IpcMetadata | None:
    """Returns None if the file has no rows."""
    with conversion.report_corruption(view.file, "Arrow"):
        messages = ipc_metadata.list_messages(view)
        batches = [message for message in messages if message.kind == BATCH and message.row_count]
        if not batches:
            next(_iterate_batches(view.data), None)  # Raises if the file is not Arrow at all.
            return None
        head = messages[: messages.index(batches[0]) + 1]
        _fetch_headers(view, head)
        _check_decoded(view, head)
        if batches[0].compressed_buffers:
            return _build_compressed_metadata(view, messages, batches, columns)
        return _build_metadata(view, next(_iterate_batches(view.data)), messages, batches, columns)


def _build_compressed_metadata(
    view: FileView, messages: list[Message], batches: list[Message], columns: _ColumnSelection
) -> _IpcMetadata:
    """Measures the first batch that is not corrupt. The others fail when their rows are read."""
    with _DECODE_LOCK:
        decoded = _decode_batches(view, messages)
        if isinstance(first_batch := next(decoded), BadRecordError):
            view.fetch_ranges(0, view.file.size)
            _check_decoded(view, messages)
            first_batch = next(
                (batch for batch in decoded if isinstance(batch, pa.RecordBatch)), first_batch
            )
        if isinstance(first_batch, BadRecordError):
            raise first_batch
        return _build_metadata(view, first_batch, messages, batches, columns)


def _build_metadata(
    view: FileView,
    first_batch: pa.RecordBatch,
    messages: list[Message],
    batches: list[Message],
    columns: _ColumnSelection,
) -> _IpcMetadata:
    if not (is_zero_copy := _is_zero_copy(view, first_batch)) and not batches[0].compressed_buffers:
        # Arrow has copied the batch, as it does for another byte order, so it needs all bytes.
        view.fetch_ranges(0, batches[0].stop)
        first_batch = next(_iterate_batches(view.data))
    schema = conversion.project_schema(view.file, first_batch.schema, *columns)
    selected = first_batch.select(schema.names)
    if view.is_sparse and is_zero_copy:
        no_rows = np.zeros(0, np.int64)
        fetch_rows(
            view,
            [ArrayRanges(array, no_rows, no_rows, all_offsets=True) for array in selected.columns],
        )
    selected.validate()
    row_offsets = compute_offsets([message.row_count for message in batches])
    has_independent_batches = not any(
        message.kind == ipc_metadata.DICTIONARY for message in messages
    )
    is_mapped = is_zero_copy and not any(message.compressed_buffers for message in messages)
    max_body_bytes = max(message.stop - message.body_start for message in batches)
    layout = _IpcFileLayout(
        row_offsets,
        np.array([message.start for message in batches]),
        first_batch.schema if has_independent_batches else None,
        is_mapped,
        not is_mapped
        or max_body_bytes > limits.MAX_RECORD_BYTES
        or row_sizes.can_expand(selected.schema),
    )
    sized = selected.select([name for name in schema.names if name not in columns.optional])
    return _IpcMetadata(
        layout, schema, row_offsets.item(-1) * row_sizes.estimate_bytes(sized) // len(first_batch)
    )


def _fetch_headers(view: FileView, messages: list[Message]) -> None:
    """Fetches the bytes that Arrow reads to create zero-copy batches of `messages`."""
    stops = [
        message.body_start
        if message.kind == BATCH and not message.compressed_buffers
        else message.stop
        for message in messages
    ]
    view.fetch_ranges([message.start for message in messages], stops)


def _check_decoded(view: FileView, messages: list[Message]) -> None:
    limits.check_decoded(
        view.file, sum(ipc_metadata.read_decoded_size(view, message) for message in messages)
    )


def _is_zero_copy(view: FileView, batch: pa.RecordBatch) -> bool:
    buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
    return all(0 <= buffer.address - view.data.address < len(view.data) for buffer in buffers)


def _open_reader(data: pa.Buffer) -> Any:
    is_file = data[: len(ipc_metadata.FILE_MAGIC)].to_pybytes() == ipc_metadata.FILE_MAGIC
    open_reader = pa.ipc.open_file if is_file else pa.ipc.open_stream
    return open_reader(data, options=pa.ipc.IpcReadOptions(use_threads=False))


def _iterate_batches(data: pa.Buffer) -> Iterator[pa.RecordBatch]:
    """Yields the batches that have rows. Unless they are compressed, only headers are read."""
    reader = _open_reader(data)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from filter(len, map(reader.get_batch, range(reader.num_record_batches)))
    else:
        yield from filter(len, reader)


def _decode_batches(
    view: FileView, messages: list[Message]
) -> Iterator[pa.RecordBatch | BadRecordError]:
    """Yields each batch that has rows, or a BadRecordError for one that is corrupt."""
    reader = _open_reader(view.data)
    is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
    has_dictionaries = any(message.kind == ipc_metadata.DICTIONARY for message in messages)
    for index, message in enumerate(message for message in messages if message.kind == BATCH):
        try:
            with conversion.detect_corruption(view.file, "Arrow"):
                batch = reader.get_batch(index) if is_file else next(reader, None)
        except BadRecordError as error:
            if has_dictionaries:  # After a corrupt dictionary, later batches would be wrong.
                raise
            batch = error
        if batch is None or (isinstance(batch, pa.RecordBatch) and len(batch) != message.row_count):
            raise pa.ArrowInvalid(f"the batch at byte {message.start} does not match its header")
        if message.row_count:
            yield batch


def _read_copy(data: pa.Buffer) -> list[pa.ipc.RecordBatchWithMetadata]:
    return list(pa.ipc.open_stream(data).iter_batches_with_custom_metadata())
