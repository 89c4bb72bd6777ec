"""Where the quotes of a CSV file open and close."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from feedline.sources.base.byte_ranges import DecodedFile, UnreadableFileError
from feedline.sources.text.csv_types import is_number
from feedline.storage.limits import MAX_RECORD_BYTES, TOO_LONG

QUOTE_HINT = "If quotes are plain characters in this file, give the source quote=None"
_INITIAL_WINDOW_BYTES = 16 << 10


def is_regular(data: memoryview, delimiter: str, quote: str, allow_line_breaks: bool) -> bool:
    """Whether each quote opens a field, closes one, or is doubled inside one.

    Without `allow_line_breaks`, each quoted field must also end on the line that it starts on.
    """
    chars = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(chars == ord(quote))
    if len(quotes) and not allow_line_breaks:
        line_breaks = np.flatnonzero((chars == ord("\n")) | (chars == ord("\r")))
        if (np.searchsorted(quotes, line_breaks) % 2).any():
            return False
    # At either end of the data, a quote is its own neighbor.
    outside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1]).clip(0, len(chars) - 1)
    allowed = np.zeros(256, bool)
    allowed[list(f"{delimiter}{quote}\r\n".encode())] = True
    return len(quotes) % 2 == 0 and bool(allowed[chars[outside]].all())


def joins_records(raw: bytes, delimiter: str, column_count: int) -> bool:
    """Whether `raw`, one record by its quotes, is also several whole records if quotes are text."""
    lines = [line for line in raw.splitlines() if line.strip()]
    if len(lines) < 2 or column_count < 2:
        return False
    rows = [line.decode(errors="replace").split(delimiter) for line in lines]
    if any(len(row) != column_count for row in rows):
        return False
    # Lines of prose often have the right number of commas by chance, but not a column of numbers.
    return delimiter == "\t" or any(all(map(is_number, cells)) for cells in zip(*rows, strict=True))


def shows_quoting(raw: bytes, delimiter: str, column_count: int) -> bool:
    """Whether `raw`, a record of `column_count` fields, is from a writer that quotes its fields.

    It is if a field contains a doubled quote, or the record falls apart without its quotes.
    """
    if b'"' not in raw or joins_records(raw, delimiter, column_count):
        return False
    line, *other_lines = raw.splitlines()
    fields = line.split(delimiter.encode())
    has_escape = any(field.startswith(b'"') and b'""' in field[1:-1] for field in fields)
    return bool(other_lines) or len(fields) != column_count or has_escape


def describe_joined_records(raw: bytes) -> str:
    """Returns the error message for the record `raw`, of which `joins_records` is true."""
    return (
        f"a quote joins {len(raw.splitlines())} lines into one record, but each of them is a whole "
        f"record too. {QUOTE_HINT}. If it is one record, give quote='\"'"
    )


def find_record_boundaries(
    content: DecodedFile,
    first_record_offset: int,
    positions: Iterable[int],
    delimiter: str,
    quote: str,
) -> Iterator[int]:
    """Yields the start of a record near each of `positions`, in one pass over `content`.

    The pass starts at `first_record_offset`, and follows the file's `delimiter` and `quote`.

    Raises:
        UnreadableFileError: A quote is not closed within the limit on a record's size.
    """
    d, q = re.escape(delimiter), re.escape(quote)
    # A quote opens a field only at its start.
    quoted = rf"(?<![^{d}\r\n]){q}[^{q}]*+(?:{q}{q}[^{q}]*+)*+{q}|(?<=[^{d}\r\n]){q}"
    closed = re.compile(rf"(?:[^{q}]++|{quoted})*+".encode())
    rest_of_record = re.compile(rf"(?:[^{q}\n]++|{quoted})*+\n".encode())
    offset = first_record_offset
    for position in positions:
        if offset < position:
            data = content.read(offset, position - offset)
            lines = data.rfind(b"\n") + 1
            if quote.encode() in data and (match := closed.match(data, 0, lines)):
                lines = match.end()  # Before a quote that is still open, if there is one.
            offset = _find_match_end(rest_of_record, content, offset + lines)
        yield offset


def _find_match_end(pattern: re.Pattern[bytes], content: DecodedFile, offset: int) -> int:
    window = _INITIAL_WINDOW_BYTES
    while not (match := pattern.match(content.read(offset, window))):
        if offset + window >= content.size:
            return content.size
        if window >= MAX_RECORD_BYTES:
            raise UnreadableFileError(offset, f"a quote is not closed, or {TOO_LONG}. {QUOTE_HINT}")
        window *= 4
    return offset + match.end()
