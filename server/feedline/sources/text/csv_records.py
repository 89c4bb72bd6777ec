"""Splits CSV into records with Python's strict parser, which knows where each one starts."""

import csv
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.sources.base.json_values import describe_invalid_utf8
from feedline.sources.text import csv_quoting
from feedline.storage.limits import MAX_RECORD_BYTES


class Record(NamedTuple):
    start: int
    stop: int
    cells: list[str]
    problem: str | None


def parse_records(data: bytes, delimiter: str, quote: str | None) -> Iterator[Record]:
    """Yields the records that are not blank, bad ones too."""
    stop, undecodable = 0, None

    def lines() -> Iterator[str]:
        nonlocal stop, undecodable
        for line in data.splitlines(keepends=True):
            stop += len(line)
            try:
                yield line.decode()
            except UnicodeDecodeError as error:
                undecodable = describe_invalid_utf8(error)
                yield line.decode(errors="replace")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    style: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=delimiter, quotechar=quote, quoting=style, strict=True)
    while stop < len(data):
        start, undecodable = stop, None
        try:
            row = next(reader)
        except csv.Error as error:
            problem = (
                f"the record's quotes or line breaks are wrong ({error}). {csv_quoting.QUOTE_HINT}"
            )
            yield Record(start, stop, [], problem)
            continue
        # Spreadsheets write an empty row as its delimiters alone.
        if any(map(str.strip, row)) or (quote and quote.encode() in data[start:stop]):
            yield Record(start, stop, row, undecodable)
