"""Parquet. Only the columns that the pipeline uses are read."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.common.hashing import Indices, digest_bytes
from feedline.core.interfaces import BlockContext, Reader, Requirements
from feedline.core.table import Column
from feedline.ordering.windows import FAN_IN
from feedline.protocol.errors import PipelineError
from feedline.sources.arrow import conversion, parquet_lists, row_sizes
from feedline.sources.base.bad_records import BadRecordError, read_valid_records, skip_records
from feedline.sources.base.file_partitioning import (
    BYTES_PER_TOKEN,
    CountedReader,
    FileSource,
    FileSplit,
    ReadUnit,
)
from feedline.storage import file_views, files, limits
from feedline.storage.files import File

# A large row group's columns are each read in steps of this size.
_BUFFER_BYTES = 4 << 20
_DICTIONARY_BATCH_ROWS, _DICTIONARY_BUFFER_BYTES = 4096, 64 << 10
_DELTA_ENCODINGS = frozenset({"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"})
_MAX_NANOSECOND_TIMESTAMP_MS = 2**63 // 10**6


@dataclass(frozen=True)
class Parquet(FileSource):
    """The source of `read_parquet`. `columns` names those to read, or is None for all."""

    columns: tuple[str, ...] | None
    max_errors: int = 0  # The bad records that an epoch may skip.

    def describe(self) -> str:
        return self._describe_call("read_parquet")

    def open(self, requirements: Requirements) -> Reader:
        return _ParquetReader(self, requirements)


class _ParquetColumns(NamedTuple):
    schema: pa.Schema  # Of the columns in use.
    leaves: list[int]  # The indices of their leaf columns.
    byte_array_leaves: list[int]  # Leaves that may decode to far more than dictionary indices.
    list_leaves: dict[str, int]  # Leaves that are integer lists, by column name.
    int96_leaves: list[int]  # Leaves that are timestamps in the legacy type INT96.


class _FooterReader:
    """Reads footers. It resolves the columns again only if a schema differs from the previous."""

    def __init__(self, columns: tuple[str, ...] | None, optional: tuple[str, ...]) -> None:
        self._columns, self._optional = columns, optional
        self._previous: tuple[pq.ParquetSchema, _ParquetColumns] | None = None

    def read_metadata(self, file: File) -> tuple[_ParquetColumns | None, list[ReadUnit]]:
        """Returns the columns of `file`, or None without rows, and a unit for each row group."""
        with _open_stream(file) as stream, conversion.report_corruption(file, "Parquet"):
            footer = pq.read_metadata(stream)
            # Only a file that has encrypted columns has a signature after its footer.
            stream.seek(file.size - 8)
            is_signed = int.from_bytes(stream.read(4), "little") > footer.serialized_size
        # Some writers leave the footer's own total at 0.
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        if not any(group.num_rows for group in groups):
            return None, []
        previous = self._previous
        if previous is None or not previous[0].equals(footer.schema):
            previous = self._previous = footer.schema, self._resolve_columns(file, footer.schema)
        file_columns, units = previous[1], []
        if is_signed:
            _reject_encrypted_columns(file, footer, file_columns.leaves)
        _check_footer(file, groups)
        optional = tuple(f"{name}." for name in self._optional)
        paths = {leaf: f"{footer.schema.column(leaf).path}." for leaf in file_columns.leaves}
        sized_leaves = [leaf for leaf, path in paths.items() if not path.startswith(optional)]
        for group_index, group in enumerate(groups):
            # Dictionary indices are smaller than the values that they refer to.
            size = sum(
                max(chunk.total_uncompressed_size, chunk.num_values * BYTES_PER_TOKEN)
                for chunk in map(group.column, sized_leaves)
            )
            if group.num_rows:
                limits.check_record(file, size // group.num_rows)
                limits.check_decoded(file, size, f"row group {group_index}")
                units.append(ReadUnit(file, size, False, group_index, group.num_rows))
        return file_columns, units

    def _resolve_columns(self, file: File, stored_schema: pq.ParquetSchema) -> _ParquetColumns:
        with conversion.report_corruption(file, "Parquet"):
            schema = conversion.project_schema(
                file, stored_schema.to_arrow_schema(), self._columns, self._optional
            )
        prefixes = tuple(f"{name}." for name in schema.names)
        paths = [stored_schema.column(leaf).path for leaf in range(len(stored_schema))]
        leaves = [leaf for leaf, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
        byte_array_leaves = (
            leaf
            for leaf in leaves
            if stored_schema.column(leaf).physical_type.endswith("BYTE_ARRAY")
        )
        list_leaves = {}
        for field in schema:
            if field.type.num_fields == 1:
                prefix = f"{field.name}."
                field_leaves = [leaf for leaf in leaves if paths[leaf].startswith(prefix)]
                if len(field_leaves) == 1:
                    column = stored_schema.column(field_leaves[0])
                    if parquet_lists.is_supported(field.type, column):
                        list_leaves[field.name] = field_leaves[0]
        int96_leaves = [
            leaf for leaf in leaves if stored_schema.column(leaf).physical_type == "INT96"
        ]
        return _ParquetColumns(schema, leaves, list(byte_array_leaves), list_leaves, int96_leaves)


def _reject_encrypted_columns(file: File, footer: pq.FileMetaData, leaves: list[int]) -> None:
    """Arrow aborts the process if it is asked for the metadata of such a column, so read a row."""
    with _open_stream(file) as stream:
        reader = _create_parquet_file(stream, footer, buffer_size=_DICTIONARY_BUFFER_BYTES).reader
        for leaf in leaves:
            try:
                with conversion.detect_corruption(file, "Parquet"):
                    next(reader.iter_batches(1, [0], [leaf], use_threads=False), None)
            except BadRecordError as error:
                raise PipelineError(
                    f"{file} has encrypted columns, and {footer.schema.column(leaf).path!r} "
                    f"cannot be read: {error.__cause__}. Decrypt the file, or leave the column "
                    "out with columns=."
                ) from None


def _check_footer(file: File, groups: list[pq.RowGroupMetaData]) -> None:
    if (row_count := min(group.num_rows for group in groups)) < 0:
        raise PipelineError(f"{file} is damaged: a row group has {row_count} rows. Copy it again.")
    if file.name.endswith("_metadata") and groups[0].column(0).file_path:
        raise PipelineError(
            f"{file} is a summary of other Parquet files, and holds no rows itself. Give the "
            "directory, or a glob such as '*.parquet'."
        )


class _ParquetReader(CountedReader):
    def __init__(self, source: Parquet, requirements: Requirements) -> None:
        self._requested_columns = source.columns
        self._columns = conversion.select_columns(source.columns, requirements)
        data_files = files.find_files(source.patterns)
        nonempty_files = [file for file in data_files if file.size]
        footer_reader = _FooterReader(
            self._columns, conversion.list_optional_columns(source.columns, requirements)
        )
        has_remote_files = any(file.is_remote for file in nonempty_files)
        footers = files.map_concurrently(
            footer_reader.read_metadata, nonempty_files, has_remote_files
        )
        columns_by_file = {
            file: file_columns
            for file, (file_columns, _) in zip(nonempty_files, footers, strict=True)
            if file_columns
        }
        self._schema = conversion.unify_schemas(
            (file, file_columns.schema) for file, file_columns in columns_by_file.items()
        )
        self._file_columns = columns_by_file
        units = [unit for _, units in footers for unit in units]
        super().__init__(
            data_files,
            units,
            source.get_target_bytes(requirements),
            requirements.record_multiple,
            source.max_errors,
        )

    def get_arguments(self) -> Any:
        return self._requested_columns

    def read_split(self, split: FileSplit, context: BlockContext) -> tuple[Column, int]:
        column, valid_indices = self._read_valid_rows(split, context)
        return column, len(valid_indices)

    def _read_valid_rows(self, split: FileSplit, context: BlockContext) -> tuple[Column, Indices]:
        """Returns the rows of `split` that are not skipped, and their indices in it."""
        unit, file = split.unit, split.unit.file
        start, stop = split.get_range(unit.records or 0)
        try:
            with conversion.detect_corruption(file, "Parquet"):
                if split.split_count == 1:
                    table = self._read_row_group(unit).slice(start, stop - start)
                else:
                    table = self._read_from_copy(split, context, start, stop)
        except BadRecordError as error:
            # Arrow cannot resume after a corrupt page, so each split of the row group is lost.
            location = f"{file}, row group {unit.index} of {unit.records} rows"
            skip_records(context, self.max_errors, location, str(error), stop - start)
            return [], np.zeros(0, np.int64)

        def convert_rows(first: int, end: int) -> Column:
            with conversion.detect_corruption(file, "Parquet"):
                return conversion.convert_records(
                    conversion.conform_table(table[first:end], self._schema)
                )

        def reject_row(index: int, message: str) -> None:
            location = f"{file}, {_describe_row(unit, start + index)}"
            skip_records(context, self.max_errors, location, message)

        return read_valid_records(convert_rows, len(table), reject_row)

    def _read_row_group(self, unit: ReadUnit) -> pa.Table:
        file_columns, footer = self._file_columns[unit.file], _get_cached_footer(unit.file)
        _check_dictionaries(unit, file_columns.byte_array_leaves)
        _check_int96_range(unit, file_columns.int96_leaves)
        with _open_stream(unit.file) as stream:
            columns = {
                name: parquet_lists.read_column(
                    stream, footer, unit.index, leaf, file_columns.schema.field(name).type
                )
                for name, leaf in file_columns.list_leaves.items()
            }
            if remaining_names := [
                name for name in file_columns.schema.names if columns.get(name) is None
            ]:
                table = _create_parquet_file(stream, footer).read_row_group(
                    unit.index, remaining_names, use_threads=False
                )
                columns.update((name, table[name]) for name in remaining_names)
        table = pa.table({name: columns[name] for name in file_columns.schema.names})
        _check_row_sizes(unit, table)
        _check_row_count(unit, len(table))
        return table

    def _read_from_copy(
        self, split: FileSplit, context: BlockContext, start: int, stop: int
    ) -> pa.Table:
        """Reads rows of a row group from its decoded copy in scratch, which its splits share."""
        unit = split.unit
        batch_rows = -(-(unit.records or 1) // split.split_count)
        columns = self._file_columns[unit.file].schema.names
        name = digest_bytes(repr((unit.file.key, unit.index, batch_rows, columns)).encode())
        with context.scratch.open(
            name, lambda output: self._write_decoded_copy(unit, batch_rows, output)
        ) as copy:
            batches = pa.ipc.open_file(file_views.map_path(file_views.get_path(copy)))
        first, last = start // batch_rows, (stop - 1) // batch_rows
        table = pa.Table.from_batches(map(batches.get_batch, range(first, last + 1)))
        return table.slice(start - first * batch_rows, stop - start)

    def _write_decoded_copy(self, unit: ReadUnit, batch_rows: int, output: BinaryIO) -> None:
        """Streams a large row group to `output`, as an Arrow file with `batch_rows` a batch."""
        file_columns = self._file_columns[unit.file]
        _check_dictionaries(unit, file_columns.byte_array_leaves)
        _check_int96_range(unit, file_columns.int96_leaves)
        pending, size, row_count = file_columns.schema.empty_table(), 0, 0
        with (
            _open_parquet(unit.file, _BUFFER_BYTES) as parquet,
            pa.ipc.new_file(output, file_columns.schema) as writer,
        ):
            columns = self._columns and file_columns.schema.names
            for batch in parquet.iter_batches(batch_rows, [unit.index], columns, use_threads=False):
                _check_row_sizes(unit, table := pa.Table.from_batches([batch]))
                table = conversion.conform_table(table, file_columns.schema)
                size, row_count = size + table.nbytes, row_count + len(table)
                limits.check_decoded(unit.file, size, f"row group {unit.index}")
                pending = pa.concat_tables([pending, table]) if len(pending) else table
                while len(pending) >= batch_rows:
                    writer.write_table(pending.slice(0, batch_rows).combine_chunks())
                    pending = pending.slice(batch_rows)
            writer.write_table(pending.combine_chunks())
        _check_row_count(unit, row_count)

    def locate_in_split(self, split: FileSplit, context: BlockContext, row_index: int) -> str:
        return self.locate_all_in_split(split, context, [row_index])[0]

    def locate_all_in_split(
        self, split: FileSplit, context: BlockContext, row_indices: list[int]
    ) -> list[str]:
        if self.max_errors:
            _, valid_indices = self._read_valid_rows(
                split, BlockContext(context.block, context.scratch)
            )
            row_indices = valid_indices[row_indices].tolist()
        start, _ = split.get_range(split.unit.records or 0)
        return [_describe_row(split.unit, start + row_index) for row_index in row_indices]


def _describe_row(unit: ReadUnit, index: int) -> str:
    """Describes the row at `index` of a row group by its index in the file."""
    footer = _get_cached_footer(unit.file)
    preceding_rows = sum(footer.row_group(group).num_rows for group in range(unit.index))
    return f"row {preceding_rows + index} (counting from 0)"


def _check_row_count(unit: ReadUnit, row_count: int) -> None:
    if row_count != unit.records:
        raise BadRecordError(
            f"Arrow decodes {row_count} rows, but the footer counts {unit.records}. Copy or "
            "rewrite the file"
        )


def _check_int96_range(unit: ReadUnit, leaves: list[int]) -> None:
    """Arrow reads INT96 as nanoseconds, and a date such as 9999-12-31 wraps around in those."""

    def find_overflows(array: pa.Array) -> list[np.datetime64]:
        while array.type.num_fields:
            array = array.flatten()[0] if isinstance(array, pa.StructArray) else array.flatten()
        times = array.drop_null().to_numpy()
        return list(times[abs(times.view(np.int64)) >= _MAX_NANOSECOND_TIMESTAMP_MS])

    for leaf in leaves:
        with _open_parquet(unit.file, _BUFFER_BYTES, coerce_int96_timestamp_unit="ms") as parquet:
            column = parquet.reader.read_row_group(unit.index, [leaf], use_threads=False).column(0)
        if overflows := find_overflows(array := column.combine_chunks()):
            index = bisect_left(
                range(len(array)), True, key=lambda row: bool(find_overflows(array[: row + 1]))
            )
            path = _get_cached_footer(unit.file).schema.column(leaf).path
            raise PipelineError(
                f"{unit.file}, {_describe_row(unit, index)}: column {path!r} has the INT96 "
                f"timestamp {overflows[0]}, and nanoseconds cover only 1677 to 2262. Write the "
                "file with timestamps in microseconds, or leave the column out with columns=."
            )


def _check_row_sizes(unit: ReadUnit, table: pa.Table) -> None:
    if table.get_total_buffer_size() > limits.MAX_RECORD_BYTES:
        row_sizes.check_limits(unit.file, table, f"row group {unit.index}")


def _check_dictionaries(unit: ReadUnit, byte_array_leaves: list[int]) -> None:
    """Checks the decoded size, since the footer counts a dictionary entry only once."""
    footer, size = _get_cached_footer(unit.file), 0
    for leaf in byte_array_leaves:
        chunk = footer.row_group(unit.index).column(leaf)
        leaf_limit = limits.get_decoded_limit(unit.file) // len(byte_array_leaves)
        if chunk.physical_type != "BYTE_ARRAY":
            size += chunk.num_values * footer.schema.column(leaf).length
        elif (
            chunk.has_dictionary_page
            and chunk.num_values * chunk.total_uncompressed_size > leaf_limit
        ):
            first = next(_iterate_dictionary_batches(unit, leaf, 1), None)
            max_entry_bytes = (
                0 if first is None else row_sizes.compute_row_bytes(first.dictionary).max(initial=0)
            )
            if not max_entry_bytes or chunk.num_values * max_entry_bytes > leaf_limit:
                size += _measure_expanded_bytes(unit, leaf)
    limits.check_decoded(unit.file, size, f"row group {unit.index}")


def _measure_expanded_bytes(unit: ReadUnit, leaf: int) -> int:
    size, entry_count = 0, 0
    for batch in _iterate_dictionary_batches(unit, leaf, _DICTIONARY_BATCH_ROWS):
        size += int(row_sizes.compute_row_bytes(batch).sum())
        # Once the writer falls back from dictionary encoding, the footer counts all later values.
        if 0 < entry_count < len(batch.dictionary):
            break
        entry_count = len(batch.dictionary)
    return size


def _iterate_dictionary_batches(
    unit: ReadUnit, leaf: int, batch_rows: int
) -> Iterator[pa.DictionaryArray]:
    """Yields the column `leaf` in dictionary-encoded batches of `batch_rows`."""
    with _open_parquet(unit.file, _DICTIONARY_BUFFER_BYTES, read_dictionary=[leaf]) as parquet:
        batches = parquet.reader.iter_batches(batch_rows, [unit.index], [leaf], use_threads=False)
        try:
            yield from (_get_leaf_dictionary(batch.column(0)) for batch in batches)
        except OSError as error:
            # Java's writer may fall back to a delta encoding, which Arrow cannot read as a
            # dictionary. It raises the same OSError as for corruption, which a later read reports.
            encodings = _get_cached_footer(unit.file).row_group(unit.index).column(leaf).encodings
            if files.is_io_error(error) or _DELTA_ENCODINGS.isdisjoint(encodings):
                raise


def _get_leaf_dictionary(array: pa.Array) -> pa.DictionaryArray:
    while not isinstance(array, pa.DictionaryArray):
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.StructArray):
            array = array.field(0)
        elif hasattr(array, "values"):
            array = array.values
        else:  # Arrow never reads some types, such as decimals, as a dictionary.
            array = array.dictionary_encode()
    return array


def _read_footer(file: File) -> pq.FileMetaData:
    with _open_stream(file) as stream, conversion.report_corruption(file, "Parquet"):
        return pq.read_metadata(stream)


# A shuffle reads from about FAN_IN files at a time.
_get_cached_footer = lru_cache(maxsize=2 * FAN_IN)(_read_footer)


@contextmanager
def _open_stream(file: File) -> Iterator[Any]:
    # Arrow's own file is as fast as a memory map, and a file that shrinks cannot crash it.
    if file.is_remote:
        with file.open() as stream:
            yield stream
    else:
        with file.unchanged(), pa.OSFile(file.path) as stream:
            yield stream


@contextmanager
def _open_parquet(file: File, buffer_bytes: int, **options: Any) -> Iterator[pq.ParquetFile]:
    with _open_stream(file) as stream:
        yield _create_parquet_file(
            stream, _get_cached_footer(file), buffer_size=buffer_bytes, **options
        )


def _create_parquet_file(stream: Any, footer: pq.FileMetaData, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream, metadata=footer, pre_buffer=False, page_checksum_verification=True, **options
    )
