"""JSON Lines: one object a line. Fields that no operator uses are skipped, not decoded."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec

from feedline.core.interfaces import Reader, Requirements
from feedline.core.table import MISSING, format_value
from feedline.sources.base.byte_ranges import (
    ParseResult,
    RecordRange,
    SplitSource,
    UnreadableFileError,
)
from feedline.sources.base.json_values import parse_json
from feedline.sources.text.lines import LineReader, split_lines

_decode_lines = msgspec.json.Decoder(dict[str, Any]).decode_lines
_OBJECT_START = re.compile("{")


@dataclass(frozen=True)
class JsonLines(SplitSource):
    """The arguments of `read_jsonl`."""

    def describe(self) -> str:
        return self._describe_call("read_jsonl")

    def open(self, requirements: Requirements) -> Reader:
        return _JsonReader(self, requirements)


class _JsonReader(LineReader):
    def __init__(self, source: JsonLines, requirements: Requirements) -> None:
        super().__init__(source, requirements)
        self._fields = tuple(sorted(requirements.fields or ()))
        self._optional = tuple(
            sorted(requirements.optional_fields - {*self._fields} if self._fields else ())
        )

    def parse(self, record_range: RecordRange) -> ParseResult:
        has_bom = record_range.data.startswith(codecs.BOM_UTF8)
        lines = memoryview(record_range.data)[len(codecs.BOM_UTF8) if has_bom else 0 :]
        starts = _find_object_starts(record_range.data)
        if self._fields:
            # Where a record lacks a field, all are decoded, so that the error can list the others.
            with suppress(ValueError, RecursionError):
                structs = _make_field_decoder(self._fields, self._optional)(lines)
                columns: dict[str, Any] = {
                    name: list(map(attrgetter(f"f{index}"), structs))
                    for index, name in enumerate(self._fields + self._optional)
                }
                for name in self._optional:
                    if columns[name].count(MISSING) == len(structs):
                        del columns[name]
                return ParseResult(columns, len(structs), starts)
        with suppress(ValueError, RecursionError):
            records = _decode_lines(lines)
            return ParseResult(records, len(records), starts)
        return _parse_by_line(record_range, self._fields + self._optional)


@lru_cache(maxsize=64)
def _make_field_decoder(
    required: tuple[str, ...], optional: tuple[str, ...]
) -> Callable[[memoryview], list[Any]]:
    renamed = {f"f{index}": name for index, name in enumerate(required + optional)}
    fields: list[Any] = [
        (key, Any, MISSING) if name in optional else key for key, name in renamed.items()
    ]
    struct = msgspec.defstruct("Record", fields, rename=renamed, gc=False)
    return msgspec.json.Decoder(struct).decode_lines


def _find_object_starts(data: bytes) -> Iterator[int]:
    """Yields the offset of each object in `data`, which msgspec has accepted.

    It accepts two objects on a line and one on several, so the lines do not give the offsets.
    """
    text, end = data.decode("latin-1"), 0  # One character for each byte.
    decoder = json.JSONDecoder(parse_int=str)
    while match := _OBJECT_START.search(text, end):
        yield match.start()
        _, end = decoder.raw_decode(text, match.start())


def _parse_by_line(record_range: RecordRange, fields: tuple[str, ...]) -> ParseResult:
    """Parses line by line, which finds the bad lines and reads what msgspec does not, as NaN."""
    records = {}
    for offset, line in split_lines(record_range):
        if record_range.start + offset == 0 and line.lstrip().startswith("["):
            raise UnreadableFileError(
                0,
                "the file starts with a list, and each line must be an object, in braces. "
                "Convert it, for example with jq -c '.[]'",
            )
        try:
            record = parse_json(line.encode(), fields)
        except ValueError as error:
            record_range.reject(offset, f"{error}. Each line must be one whole, valid object")
            continue
        if isinstance(record, dict):
            records[offset] = record
        else:
            record_range.reject(
                offset, f"{format_value(line)} is not an object. Each line must be one, in braces"
            )
    return ParseResult(list(records.values()), len(records), records)
