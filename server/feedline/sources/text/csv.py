"""CSV and TSV, parsed strictly, so that a stray quote cannot swallow the records after it."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import csv as arrow_csv

from feedline.common.hashing import digest_bytes
from feedline.core.interfaces import Reader, Requirements
from feedline.core.table import Column
from feedline.protocol.errors import PipelineError
from feedline.sources.arrow import conversion
from feedline.sources.base.byte_ranges import (
    DecodedFile,
    ParseResult,
    RecordRange,
    SplitSource,
    UnreadableFileError,
)
from feedline.sources.base.file_partitioning import ReadUnit
from feedline.sources.text import csv_quoting, csv_types
from feedline.sources.text.csv_header import HEADER_BYTES, Header, parse_header
from feedline.sources.text.csv_records import parse_records
from feedline.sources.text.lines import LineReader
from feedline.storage import compression
from feedline.storage.files import File

# Types are taken from the first bytes of this many files.
_SAMPLE_FILES, _SAMPLE_BYTES = 16, 256 << 10
_OFFSET = struct.Struct("<Q")


@dataclass(frozen=True)
class Csv(SplitSource):
    """The arguments of `read_csv`."""

    columns: tuple[str, ...] | None
    types: tuple[tuple[str, type], ...]
    names: tuple[str, ...] | None
    delimiter: str | None
    quote: str | None
    trusts_quotes: bool  # The user gave `quote`. It changes no row, only what is refused.
    skip_lines: int

    def describe(self) -> str:
        return self._describe_call("read_csv")

    def open(self, requirements: Requirements) -> Reader:
        return _CsvReader(self, requirements)


class _CsvReader(LineReader):
    def __init__(self, source: Csv, requirements: Requirements) -> None:
        self._source = source
        self._headers: dict[File, Header] = {}
        super().__init__(source, requirements)
        self._columns = conversion.select_columns(source.columns, requirements)
        nonempty_files = [file for file in self._files if file.size]
        sampled = nonempty_files[:: len(nonempty_files) // _SAMPLE_FILES + 1]
        samples: dict[str, list[str]] = {}
        for file in sampled:
            for name, values in self._sample_cells(file).items():
                samples.setdefault(name, []).extend(values)
        self._declared = declared = dict(source.types)
        for name in [name for name in declared if samples and name not in samples]:
            raise PipelineError(f"types names {name!r}, but the columns are {list(samples)}.")
        try:
            self._types = {
                name: declared.get(name) or csv_types.infer_type(name, samples.get(name, []))
                for name in self._columns or filter(None, samples)
            }
        except ValueError as error:
            raise PipelineError(f"{source.describe()}: {error}.") from None

    def get_arguments(self) -> Any:
        source = self._source
        types = [(name, column_type.__name__) for name, column_type in source.types]
        arguments = source.columns, types, source.names, source.delimiter, source.quote
        # The default is left out, so that stored fingerprints stay valid.
        return (*arguments, source.skip_lines) if source.skip_lines else arguments

    def make_unit(self, file: File) -> ReadUnit:
        # Only a pass from the start tells which line breaks are inside quotes.
        unit = super().make_unit(file)
        return unit._replace(seekable=unit.seekable and self._source.quote is None)

    def find_boundary(self, content: DecodedFile, position: int) -> int:
        if self._source.quote is None:
            return super().find_boundary(content, position)
        split, source = content.split, self._source
        header = self._get_header(content)
        name = repr(
            (split.unit.file.key, split.split_count, header.delimiter, header.end, source.quote)
        )
        with content.context.scratch.open(
            digest_bytes(name.encode()), lambda stream: self._write_boundaries(content, stream)
        ) as boundaries:
            boundaries.seek(
                _OFFSET.size * (split.index + (position > split.get_range(content.size)[0]))
            )
            return _OFFSET.unpack(boundaries.read(_OFFSET.size))[0]

    def _write_boundaries(self, content: DecodedFile, stream: BinaryIO) -> None:
        header = self._get_header(content)
        starts = (
            content.split._replace(index=index).get_range(content.size)[0]
            for index in range(content.split.split_count)
        )
        for boundary in csv_quoting.find_record_boundaries(
            content, header.end, starts, header.delimiter, self._source.quote or ""
        ):
            stream.write(_OFFSET.pack(boundary))
        content.split.unit.file.check()

    def _get_header(self, content: DecodedFile) -> Header:
        file = content.split.unit.file
        if file not in self._headers:
            self._headers[file] = parse_header(
                content.read(0, HEADER_BYTES), self._source, self._columns
            )
        return self._headers[file]

    def parse(self, record_range: RecordRange) -> ParseResult:
        header = self._get_header(record_range.content)
        skipped = max(header.end - record_range.start, 0)
        if (table := self._parse_regular(memoryview(record_range.data)[skipped:], header)) is None:
            return self._parse_strictly(record_range, skipped, header)

        def iterate_starts() -> Iterator[int]:
            yield from self._parse_strictly(record_range, skipped, header).starts

        return ParseResult(*table, iterate_starts())

    def _parse_regular(self, data: memoryview, header: Header) -> tuple[Column, int] | None:
        """Arrow is several times faster than Python, but lenient, and does not know lines."""
        quote = self._source.quote
        if not data or (
            quote
            and not csv_quoting.is_regular(data, header.delimiter, quote, header.trusts_quotes)
        ):
            return None
        column_indices = self._get_column_indices(header.names)
        # Arrow's own conversion would hide the spelling of the numbers whose type is a guess.
        inferred = {
            name
            for name in column_indices
            if name not in self._declared and self._types[name] in (int, float)
        }
        types = {
            str(index): csv_types.ARROW_TYPES[str if name in inferred else self._types[name]]
            for name, index in column_indices.items()
        }
        names = list(map(str, range(len(header.names))))
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(delimiter=header.delimiter, quote_char=quote or False),
                arrow_csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[""],
                    check_utf8=False,
                ),
            )
            arrays = [
                csv_types.cast_inferred(array, self._types[name]) if name in inferred else array
                for name, array in zip(column_indices, table.columns, strict=True)
            ]
            columns: dict[str, Any] = conversion.to_columns(
                pa.table(arrays, names=list(column_indices))
            )
        except ValueError:  # From Arrow, from a cast, or from text that is not UTF-8.
            return None
        if all(isinstance(column, list) for column in columns.values()):
            if any(all(map(_is_blank, row)) for row in zip(*columns.values(), strict=True)):
                return None  # It may be an empty row, which is no record.
            name, column = next(iter(columns.items()), ("", []))
            if len(header.names) > 1 and (name in column or f"\ufeff{name}" in column):
                return None  # It may be a repeated header.
        return columns, len(table)

    def _parse_strictly(
        self, record_range: RecordRange, skipped: int, header: Header
    ) -> ParseResult:
        starts, table, data = [], [], record_range.data[skipped:]
        for record in parse_records(data, header.delimiter, self._source.quote):
            if not header.trusts_quotes and record.cells:
                raw = data[record.start : record.stop]
                if csv_quoting.joins_records(raw, header.delimiter, len(header.names)):
                    position = record_range.start + skipped + record.start
                    raise UnreadableFileError(position, csv_quoting.describe_joined_records(raw))
            if error_message := record.problem or _check_cells(record.cells, header.names):
                if record.problem and not record.cells:
                    # With its quotes wrong, several lines may be as many records.
                    if (
                        b"\n"
                        in record_range.data[skipped + record.start : skipped + record.stop - 1]
                    ):
                        raise UnreadableFileError(
                            record_range.start + skipped + record.start, error_message
                        )
                record_range.reject(skipped + record.start, error_message)
            else:
                starts.append(skipped + record.start)
                table.append(record.cells)
        if not table:
            return ParseResult([], 0, [])
        column_indices = self._get_column_indices(header.names)
        texts = list(zip(*table, strict=True))
        columns, errors = self._convert_columns(
            {name: texts[index] for name, index in column_indices.items()}
        )
        if errors:
            for row in sorted(errors):
                record_range.reject(starts[row], errors[row])
            valid_rows = [row for row in range(len(table)) if row not in errors]
            starts = [starts[row] for row in valid_rows]
            columns, _ = self._convert_columns(
                {
                    name: [texts[index][row] for row in valid_rows]
                    for name, index in column_indices.items()
                }
            )
        return ParseResult(columns, len(starts), starts)

    def _convert_columns(
        self, texts: dict[str, Sequence[str]]
    ) -> tuple[dict[str, Column], dict[int, str]]:
        errors: dict[int, str] = {}
        return {
            name: csv_types.convert_cells(
                name, column, self._types[name], name not in self._declared, errors
            )
            for name, column in texts.items()
        }, errors

    def _get_column_indices(self, names: list[str]) -> dict[str, int]:
        if self._columns is None and {*names} - {""} != {*self._types}:
            raise UnreadableFileError(
                0,
                f"the columns are {names}, but the files before it have {list(self._types)}. "
                "Pick those that all have with columns=",
            )
        if self._columns is None and self._source.names is None:
            if any(csv_types.is_number(name) for name in names):
                raise UnreadableFileError(
                    0,
                    f"{names[:20]} looks like a record, not a header. If it is one, name the "
                    "columns with names=. If it is a header, pick columns with columns=",
                )
        for name in self._types:
            if name not in names:
                raise UnreadableFileError(0, f"there is no column {name!r}, only {names}")
            if names.count(name) > 1:
                raise UnreadableFileError(
                    0, f"two columns are named {name!r}. Pick others with columns="
                )
        return {name: names.index(name) for name in self._types}

    def _sample_cells(self, file: File) -> dict[str, list[str]]:
        with file.open(expect=(0, HEADER_BYTES)) as stream:
            if codec := self.detect_codec(stream.read(16)):
                head = next(compression.decompress_chunks(file, stream, codec), b"")
            else:
                stream.seek(0)
                head = stream.read(HEADER_BYTES)
        try:
            header = parse_header(head, self._source, self._columns)
        except UnreadableFileError as error:
            line = head.count(b"\n", 0, error.position) + 1
            raise PipelineError(f"{file}, line {line}: {error}.") from None
        data = head[header.end : header.end + _SAMPLE_BYTES]
        records = list(parse_records(data, header.delimiter, self._source.quote))
        complete_records = records[:-1] if len(data) == _SAMPLE_BYTES else records
        table = [
            row.cells
            for row in complete_records
            if not row.problem and not _check_cells(row.cells, header.names)
        ]
        return {name: [row[index] for row in table] for index, name in enumerate(header.names)}


def _is_blank(value: Any) -> bool:
    return value in (None, "") or (isinstance(value, str) and value.isspace())


def _check_cells(row: list[str], names: list[str]) -> str | None:
    """Returns the reason why `row` is not a record of a table with these columns, or None."""
    if len(row) != len(names):
        return (
            f"the record has {len(row)} fields, but there are {len(names)} columns: {names[:20]}. "
            "The first line must name them, or the first after skip_lines=, and a field with a "
            "delimiter in it must be quoted"
        )
    if len(row) > 1 and row[-1] == names[-1] and [row[0].removeprefix("\ufeff"), *row[1:]] == names:
        return (
            "the record repeats the header. If files were concatenated, read them as separate "
            "files. To replace a header with names=, give skip_lines=1 too"
        )
    return None
