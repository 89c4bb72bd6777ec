"""WebDataset: adjacent tar members whose names agree up to the first dot form one record."""

import io
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice, pairwise, permutations
from typing import Any, BinaryIO, NamedTuple

import msgspec

from feedline.core.interfaces import Reader, Requirements
from feedline.sources import tar
from feedline.sources.base.byte_ranges import (
    DecodedFile,
    ParseResult,
    RecordRange,
    SplitReader,
    SplitSource,
    UnreadableFileError,
)
from feedline.sources.base.json_values import parse_json
from feedline.sources.base.other_formats import describe_other_format
from feedline.sources.tar import BLOCK_BYTES
from feedline.storage.limits import MAX_RECORD_BYTES, TOO_LONG
from feedline.storage.signatures import SIGNATURE_BYTES

_KEY_FIELD = "__key__"
_SEARCH_BYTES = 64 << 10
_MAX_PADDING_BYTES = 16 << 20  # Writers pad an archive's end, usually to a multiple of 10 KiB.
_SMALL_FILE_BYTES = 64 << 20
_MAX_FIELD_SETS = 64  # Only the smallest are compared, as the cost is quadratic.
_MAX_TAIL_BYTES = 16 << 20  # How far from the end of a file its last record is searched for.
_MEMBER_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA_NAME = re.compile(r"__[^/]*__($|/)")
_NONZERO_BYTE = re.compile(rb"[^\0]")
# By the last extension. Others stay bytes: nothing is unpickled.
_DECODERS: dict[str, Any] = {
    "txt": lambda data: data.removeprefix(BOM_UTF8).decode(),
    "json": parse_json,
    "cls": int,
}


@dataclass(frozen=True)
class WebDataset(SplitSource):
    """The source of `read_webdataset`."""

    def describe(self) -> str:
        return self._describe_call("read_webdataset")

    def open(self, requirements: Requirements) -> Reader:
        return _TarReader(self, requirements)


class _Member(NamedTuple):
    start: int  # Of its first header.
    key: str
    field: str
    data: slice


class _TarReader(SplitReader):
    def __init__(self, source: WebDataset, requirements: Requirements) -> None:
        super().__init__(source, requirements)
        self._fields, self._optional_fields = requirements.fields, requirements.optional_fields
        self._outer_fields: dict[str, set[frozenset[str]]] = {}  # By `File.key`.

    def find_boundary(self, content: DecodedFile, position: int) -> int:
        header = _find_next_header(content, position)
        members = _iterate_members(content.stream, header, content.size)
        # The first member may have a long name in an extended header before `position`.
        for previous, member in pairwise(islice(members, 1, None)):
            if member.key != previous.key:
                return member.start
            if member.start - header > MAX_RECORD_BYTES:
                raise UnreadableFileError(previous.start, TOO_LONG)
        return content.size

    def parse(self, record_range: RecordRange) -> ParseResult:
        data = record_range.data
        try:
            members = list(_iterate_members(io.BytesIO(data), 0, len(data), record_range))
        except UnreadableFileError as error:
            _reject_other_format(record_range.content)
            raise UnreadableFileError(record_range.start + error.position, str(error)) from None
        samples = [list(group) for _, group in groupby(members, lambda member: member.key)]
        # Without its end marker, an archive may be truncated between two members of a record.
        if record_range.is_last and data and not _has_end_marker(data, members):
            sample_start = samples.pop()[0].start if samples else 0
            record_range.reject(
                sample_start, "the archive ends in or right after this record. Copy it again"
            )
        self._check_adjacency(record_range, samples)
        rows = {}
        for sample in samples:
            try:
                rows[sample[0].start] = self._decode_sample(sample, data)
            except ValueError as error:
                record_range.reject(sample[0].start, str(error))
        return ParseResult(list(rows.values()), len(rows), rows)

    def _check_adjacency(self, record_range: RecordRange, samples: list[list[_Member]]) -> None:
        """Raises UnreadableFileError if a key's members are not adjacent, which splits its row.

        Proving that takes a scan of all headers in the file. The scan runs only if the fields of
        `samples`, and of the file's first and last records, differ as such a split would cause.
        """
        content, file = record_range.content, record_range.content.split.unit.file
        field_sets = {*map(_get_fields, samples)}
        required_fields = (self._fields or frozenset()) - {_KEY_FIELD}
        if not samples or (
            required_fields and all(required_fields <= fields for fields in field_sets)
        ):
            return
        if len(record_range.data) < content.size:
            if file.key not in self._outer_fields:
                self._outer_fields[file.key] = self._read_outer_fields(content)
            field_sets |= self._outer_fields[file.key]
        # Optional members make subsets too, which must not make each worker download a large file.
        is_downloaded = len(record_range.data) == content.size or not content.split.unit.seekable
        checks_subsets = is_downloaded or not file.is_remote or file.size <= _SMALL_FILE_BYTES
        pairs = permutations(islice(sorted(field_sets, key=len), _MAX_FIELD_SETS), 2)
        if not any(
            first.isdisjoint(second) or (checks_subsets and first < second)
            for first, second in pairs
        ):
            return

        def write_result(output: BinaryIO) -> None:
            output.write(msgspec.json.encode(_find_split_record(content)))
            file.check()

        with content.context.scratch.open(f"{file.key}-split-record", write_result) as result:
            if split_record := msgspec.json.decode(result.read()):
                raise UnreadableFileError(*split_record)

    def _read_outer_fields(self, content: DecodedFile) -> set[frozenset[str]]:
        """Returns the fields of the file's first and last records, where those can be read."""
        field_sets = set[frozenset[str]]()
        # The block that contains the corruption reports it.
        with suppress(UnreadableFileError):
            field_sets.update(map(_get_fields, islice(_iterate_samples(content, 0), 1)))
        with suppress(UnreadableFileError):
            tail_bytes, start = _SEARCH_BYTES // 4, content.size
            while start == content.size and tail_bytes < min(4 * content.size, _MAX_TAIL_BYTES):
                start = self.find_boundary(content, max(content.size - tail_bytes, 0))
                tail_bytes *= 4
            field_sets.update(map(_get_fields, _iterate_samples(content, start)))
        return field_sets

    def _decode_sample(self, sample: list[_Member], data: bytes) -> dict[str, Any]:
        row: dict[str, Any] = {_KEY_FIELD: sample[0].key}
        present_fields = set(field_names := [member.field for member in sample])
        missing = self._fields and self._fields - {_KEY_FIELD, *present_fields}
        if missing and self.max_errors:
            raise ValueError(f"it has no member {min(missing)!r}, only {sorted(present_fields)}")
        # A record that lacks a field keeps the others, so that the error can list them.
        requested_fields = (
            self._fields | self._optional_fields if self._fields and not missing else present_fields
        )
        if len(present_fields) < len(field_names):
            duplicate = Counter(field_names).most_common(1)[0][0]
            raise ValueError(f"it has the field {duplicate!r} twice. Give each its own name")
        for member in sample:
            if member.field in requested_fields:
                decode = _DECODERS.get(member.field.rpartition(".")[2], bytes)
                try:
                    row[member.field] = decode(data[member.data])
                except ValueError as error:
                    raise ValueError(f"its {member.field!r} cannot be decoded: {error}") from None
        return row

    def describe_position(self, content: DecodedFile, position: int) -> str:
        try:
            member = next(_iterate_members(content.stream, position, content.size))
        except UnreadableFileError, StopIteration:
            return f"byte {position}"
        return f"record {member.key!r} at byte {position}"


def _reject_other_format(content: DecodedFile) -> None:
    if tar.read_header(content.stream, 0) is None:
        if description := describe_other_format(content.read(0, SIGNATURE_BYTES), "tar"):
            raise UnreadableFileError(0, f"the file is {description}")


def _get_fields(sample: list[_Member]) -> frozenset[str]:
    return frozenset([member.field for member in sample])


def _iterate_samples(content: DecodedFile, start: int) -> Iterator[list[_Member]]:
    members = _iterate_members(content.stream, start, content.size)
    return (list(group) for _, group in groupby(members, lambda member: member.key))


def _find_split_record(content: DecodedFile) -> tuple[int, str] | None:
    """Returns the offset and an error message for the first members that continue a prior record.

    A key that recurs with one of the same fields is another record, as in concatenated archives.
    """
    earlier_fields: dict[str, frozenset[str]] = {}
    with suppress(UnreadableFileError):  # The block that contains the corruption reports it.
        for sample in _iterate_samples(content, 0):
            key, fields = sample[0].key, _get_fields(sample)
            if fields.isdisjoint(earlier_fields.get(key, fields)):
                return sample[0].start, (
                    f"its members {sorted(fields)} are not adjacent to its members "
                    f"{sorted(earlier_fields[key])}, so the record would be read as incomplete "
                    "rows. Write the archive in order of names, as tar --sort=name does"
                )
            earlier_fields[key] = fields
    return None


def _has_end_marker(data: bytes, members: list[_Member]) -> bool:
    end = members[-1].data.stop if members else 0
    return len(data) >= end + BLOCK_BYTES + -end % BLOCK_BYTES and not any(data[-BLOCK_BYTES:])


def _find_next_header(content: DecodedFile, position: int) -> int:
    for offset in range(position + -position % BLOCK_BYTES, content.size, _SEARCH_BYTES):
        window = content.read(offset, _SEARCH_BYTES)
        for start in range(0, len(window), BLOCK_BYTES):
            if window.startswith(tar.MAGIC, start + tar.MAGIC_OFFSET):
                if tar.is_header(window[start : start + BLOCK_BYTES]):
                    return offset + start
        if offset - position > MAX_RECORD_BYTES:
            _reject_other_format(content)
            raise UnreadableFileError(position, f"the file is not a tar archive, or {TOO_LONG}")
    return content.size


def _iterate_members(
    stream: BinaryIO, offset: int, size: int, record_range: RecordRange | None = None
) -> Iterator[_Member]:
    """Yields the members that are fields, from `offset` on, across concatenated archives."""
    while offset < size:
        while header := tar.read_header(stream, offset):
            if header.size > MAX_RECORD_BYTES:
                raise UnreadableFileError(header.start, TOO_LONG)
            if header.end > size and record_range is not None and not record_range.is_last:
                raise UnreadableFileError(
                    header.start,
                    "the member has a tar archive inside it or is truncated, so the file cannot "
                    "be split. Give the source a block_bytes that is larger than the file",
                )
            name = _MEMBER_NAME.fullmatch(header.name)
            if name and not _METADATA_NAME.match(header.name) and not header.is_directory:
                if not header.is_file:
                    raise UnreadableFileError(
                        header.start,
                        f"{header.name!r} is a link or a special file. Write the archive with "
                        "tar --dereference --hard-dereference",
                    )
                data = slice(header.data_start, header.data_start + header.size)
                yield _Member(header.start, name[1], name[2].lower(), data)
            offset = header.end
        stream.seek(offset)
        if _NONZERO_BYTE.search(stream.read(BLOCK_BYTES)):
            if (
                size - offset <= 3 * BLOCK_BYTES and offset
            ):  # It is truncated in a member's headers.
                return
            raise UnreadableFileError(
                offset, "this is not a tar header. The file is damaged, or is not a tar archive"
            )
        offset = _skip_padding(stream, offset, size)


def _skip_padding(stream: BinaryIO, start: int, size: int) -> int:
    stream.seek(start)
    for offset in range(start, size, _SEARCH_BYTES):
        if match := _NONZERO_BYTE.search(stream.read(_SEARCH_BYTES)):
            return offset + match.start() // BLOCK_BYTES * BLOCK_BYTES
        if offset - start > _MAX_PADDING_BYTES:
            raise UnreadableFileError(start, "the file holds only zeros here. Copy the file again")
    return size
