"""Finds a CSV file's header and delimiter, and refuses a title or comment in the header's place."""

import re
from codecs import BOM_UTF8
from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from feedline.core.table import format_value
from feedline.sources.base.byte_ranges import UnreadableFileError
from feedline.sources.text import csv_quoting, csv_types
from feedline.sources.text.csv_records import Record, parse_records
from feedline.sources.text.lines import check_is_text

if TYPE_CHECKING:
    from feedline.sources.text.csv import Csv

HEADER_BYTES = 1 << 20
_DELIMITERS = ",;\t|"
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)")
# The layout is judged from at most this much of the file, from the header on.
_LAYOUT_BYTES, _LAYOUT_RECORDS = 64 << 10, 100


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    end: int  # Where the records start.
    # Whether the user or the first records show that quotes enclose fields in this file.
    trusts_quotes: bool


def parse_header(head: bytes, source: Csv, columns: tuple[str, ...] | None) -> Header:
    """Returns the header of a file, which has no names if the file is blank.

    Args:
        head: The first `HEADER_BYTES` of the decoded file.
        source: The arguments of read_csv.
        columns: The columns in use, or None for all. A line that names them is the header.

    Raises:
        Unreadable: The file is not text, or its header or delimiter is invalid or ambiguous.
    """
    check_is_text(head)
    start = _skip_lines(head, source.skip_lines)
    delimiter = source.delimiter
    if hint := re.match(rb"sep=([ -~\t])\r?\n", head[start : start + 7]):  # Excel's.
        delimiter, start = hint[1].decode(), start + hint.end()
    candidates = delimiter or _DELIMITERS
    delimiter = delimiter or _detect_delimiter(head, start)
    sample = head[start : start + _LAYOUT_BYTES]
    records = _parse_sample(sample, delimiter, source.quote)
    if source.names is not None:
        names, end = list(source.names), start
    elif first := next(parse_records(head[start:], delimiter, source.quote), None):
        names, end = [name.strip() for name in first.cells], start + first.stop
        if first.problem or end >= HEADER_BYTES:
            raise UnreadableFileError(
                start, first.problem or "the header is longer than the limit of 1 MiB"
            )
        if records and (columns is None or not {*columns} <= {*names}):
            if offset := _find_later_header(sample, records, delimiter, candidates, source.quote):
                raise UnreadableFileError(
                    start, _describe_title(head, start + first.start, start + offset)
                )
    else:
        names, end = [], len(head)
    trusts_quotes = source.trusts_quotes or any(
        csv_quoting.shows_quoting(sample[record.start : record.stop], delimiter, len(names))
        for record in records
        if len(record.cells) == len(names)
    )
    return Header(names, delimiter, end, trusts_quotes)


def _skip_lines(head: bytes, line_count: int) -> int:
    """Returns the offset after the byte-order mark, `line_count` lines, and any empty lines."""
    offset = len(BOM_UTF8) * head.startswith(BOM_UTF8)
    for _ in range(line_count):
        if line := _LINE.match(head, offset):
            offset = line.end()
        elif len(head) < HEADER_BYTES:
            return len(head)
        else:
            raise UnreadableFileError(
                0, f"skip_lines={line_count} skips more than the limit of 1 MiB"
            )
    return len(head) - len(head[offset:].lstrip(b"\r\n"))


def _detect_delimiter(head: bytes, start: int) -> str:
    # A line of spaces is blank, and no header.
    line = re.match(rb'(?: *+[\r\n])*+((?:"[^"]*+"|[^\r\n])*+)', head[start:])
    unquoted = re.sub(rb'"[^"]*"', b"", line[1] if line else b"")
    delimiters = [char for char in _DELIMITERS if char.encode() in unquoted]
    if len(delimiters) > 1 and "\t" not in delimiters:
        raise UnreadableFileError(
            start,
            f"the delimiter may be any of {delimiters}. Give the source delimiter=, or "
            "skip_lines= if this line is not the header",
        )
    return "\t" if "\t" in delimiters else (*delimiters, ",")[0]


def _parse_sample(sample: bytes, delimiter: str, quote: str | None) -> list[Record]:
    records = islice(parse_records(sample, delimiter, quote), _LAYOUT_RECORDS)
    return [record for record in records if record.stop < _LAYOUT_BYTES]  # The last may be cut.


def _find_later_header(
    sample: bytes, records: list[Record], delimiter: str, candidates: str, quote: str | None
) -> int | None:
    """Returns the offset of the likely header if the first record looks like a title or comment.

    A title need not contain the table's delimiter, so each of `candidates` is tried unless the
    first record agrees with those below it.
    """
    field_counts = Counter(len(record.cells) for record in records[1:] or records)
    is_table = 1 < len(records[0].cells) == field_counts.most_common(1)[0][0]
    for candidate in delimiter if is_table else candidates:
        table = records if candidate == delimiter else _parse_sample(sample, candidate, quote)
        if offset := _find_table_start(table):
            return offset
    # "#id,text" and NumPy's "# x,y" above numbers are headers.
    if records[0].cells[0].startswith(("# ", "##")):
        below = next((r for r in records if not "".join(r.cells).startswith("#")), None)
        if below is not None and not any(map(_is_number, below.cells)):
            return below.start
    return None


def _find_table_start(records: list[Record]) -> int | None:
    """Returns the offset of the header of a table of several columns that `records` end with."""
    if len(records) < 3:
        return None
    field_counts = Counter(len(record.cells) for record in records[len(records) // 2 :])
    ((width, _),) = field_counts.most_common(1)
    # A spreadsheet pads a title with empty cells to the width of the table.
    is_full = [
        len(record.cells) == width > 1 and any(map(str.strip, record.cells[width // 2 :]))
        for record in records
    ]
    if is_full[0] or True not in is_full[: _LAYOUT_RECORDS // 2]:
        return None
    index = is_full.index(True)
    below = is_full[index + 1 :]
    is_header = sum(below) > len(below) / 2 and not _is_number(records[index].cells[0])
    return records[index].start if is_header else None


def _is_number(cell: str) -> bool:
    return csv_types.is_number(cell.strip())


def _describe_title(head: bytes, title_start: int, header_start: int) -> str:
    title, header = (
        head[offset:].splitlines()[0].decode(errors="replace")
        for offset in (title_start, header_start)
    )
    line_count = len(head[:header_start].splitlines())
    return (
        f"{format_value(title)} looks like a title or comment above the header "
        f"{format_value(header)}. If so, give read_csv skip_lines={line_count}. If it is the "
        "header, pick columns with columns="
    )
