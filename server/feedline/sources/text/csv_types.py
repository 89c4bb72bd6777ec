"""The types of columns that are written as text. The rules are our own, so they never change."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.exact_numbers import FLOAT_EXACT_LIMIT
from feedline.core.table import Column, format_value

ARROW_TYPES = {int: "int64", float: "float64", bool: "bool", str: "string"}
_DTYPES = {int: np.int64, float: np.float64, bool: np.bool_}
_BOOLS = {"true": True, "false": False, "1": True, "0": False}
# What R, spreadsheets and databases write for no value. In a column of text, they are text.
_NULLS = {"", "na", "n/a", "#n/a", "null", "none", "\\n"}
# A leading zero marks a code, such as a postcode, and too many digits mark an id.
_INTEGER_PATTERN = r"[+-]?(?:0|[1-9][0-9]{0,18})"
_PATTERNS = {
    int: re.compile(_INTEGER_PATTERN),
    float: re.compile(
        rf"(?:{_INTEGER_PATTERN}(?:\.[0-9]*)?|[+-]?\.[0-9]+)(?:e[+-]?[0-9]+)?|[+-]?(?:nan|inf|infinity)"
    ),
    bool: re.compile("true|false"),
}
_CODE = re.compile("[0-9]+")
# Python reads these as numbers, but `infer_type` takes them for text: 007 and 1_000.
_CODE_SPELLING = re.compile(r"^[^\S\n]*[+-]?0[0-9]|_", re.MULTILINE)
_INTEGER = re.compile(r"[+-]?[0-9]+")
_LOCAL_NUMBER = re.compile(r"[+-]?[0-9][0-9.\s]*,[0-9.,]*[0-9]")


def is_number(text: str) -> bool:
    """Returns whether `text` is a number without a leading zero."""
    return _PATTERNS[float].fullmatch(text) is not None


def infer_type(name: str, cells: Sequence[str]) -> type:
    """Returns the type of column `name`, from its first `cells`.

    Raises:
        ValueError: The cells leave the type ambiguous.
    """
    values = {cell.strip().lower() for cell in cells} - _NULLS
    column_type = next(
        (
            candidate
            for candidate, pattern in _PATTERNS.items()
            if values and all(map(pattern.fullmatch, values))
        ),
        str,
    )
    if column_type is int and not all(-(2**63) <= int(value) < 2**63 for value in values):
        return str
    non_numbers = sorted(
        value for value in values if not is_number(value) and not _CODE.fullmatch(value)
    )
    if non_numbers and all(map(_LOCAL_NUMBER.fullmatch, non_numbers)):
        raise ValueError(
            f"column {name!r} has numbers such as {non_numbers[0]!r}, whose comma may be a decimal "
            f"point or not. Give read_csv types={{{name!r}: str}}, and convert them with map"
        )
    if 0 < len(non_numbers) < len(values) / 2:
        raise ValueError(
            f"column {name!r} holds mostly numbers, but also {format_value(non_numbers[0])}. "
            f"Give read_csv types={{{name!r}: str}} if it is text, or float to be told the lines "
            "that are not. If a title, units or totals lie above or below the records, remove "
            "those lines"
        )
    return column_type


def convert_cells(
    name: str, cells: Sequence[str], column_type: type, is_inferred: bool, errors: dict[int, str]
) -> Column:
    """Returns the `cells` of column `name` as `column_type`, with None for no value.

    A cell that does not fit gets a message in `errors`, by its row. If the type `is_inferred`, so
    does one that would lose a leading zero or be rounded.
    """
    if column_type is str:
        return list(cells)
    is_checked = is_inferred and column_type is not bool
    if column_type is not bool and not (is_checked and _CODE_SPELLING.search("\n".join(cells))):
        with suppress(ValueError, OverflowError):
            array: Any = np.fromiter(map(column_type, cells), _DTYPES[column_type], len(cells))
            if not (is_checked and any(_is_rounded(cells[row]) for row in _find_large(array))):
                return array
    values: list[Any] = []
    for row, cell in enumerate(cells):
        text = cell.strip().lower()
        try:
            values.append(_parse_cell(text, column_type))
        except ValueError, KeyError, OverflowError:
            values.append(None)
            is_fraction = column_type is int and is_number(text) and not _INTEGER.fullmatch(text)
            errors[row] = (
                f"{format_value(cell)} does not fit {column_type.__name__}, the type of column "
                f"{name!r}. If it is right, give read_csv "
                f"types={{{name!r}: {'float' if is_fraction else 'str'}}}"
            )
            continue
        if is_checked and (
            _CODE_SPELLING.search(text) or (column_type is float and _is_rounded(text))
        ):
            errors[row] = (
                f"{format_value(cell)} would become {values[-1]!r}, because the first records of "
                f"column {name!r} are {column_type.__name__}. Give read_csv "
                f"types={{{name!r}: str}} to keep it, or {column_type.__name__} to convert it"
            )
    return values if None in values else np.array(values, _DTYPES[column_type])


def cast_inferred(cells: pa.ChunkedArray, column_type: type) -> pa.Array:
    """Returns Arrow strings as numbers of the inferred type `column_type`, with null for no value.

    Raises ValueError if any cell needs `convert_cells`, which then accepts or names it.
    """
    texts = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    offsets, chars = _get_buffers(texts)
    if chars.min() <= ord(" "):
        texts = pc.ascii_trim_whitespace(texts)
        offsets, chars = _get_buffers(texts)
    first_chars = chars.take(offsets[:-1], mode="clip")
    is_null = offsets[:-1] == offsets[1:]
    if len(words := np.flatnonzero(first_chars > ord("9"))):
        lowered = pc.ascii_lower(texts.take(words))
        is_null[words] |= np.asarray(pc.is_in(lowered, pa.array(_NULLS)))
    if is_null.any():
        validity = pa.py_buffer(np.packbits(~is_null, bitorder="little"))
        texts = pa.Array.from_buffers(texts.type, len(texts), [validity, *texts.buffers()[1:]])
    # Looks for 007 and 0x1F, after any sign. A regular expression is many times slower.
    starts = offsets[:-1] + (first_chars < ord("."))
    second_chars = chars.take(starts + 1, mode="clip")
    is_padded = (chars.take(starts, mode="clip") == ord("0")) & (starts + 1 < offsets[1:])
    if (is_padded & (second_chars != ord(".")) & (second_chars | 0x20 != ord("e"))).any():
        raise ValueError("a cell has a leading zero")
    numbers = texts.cast(ARROW_TYPES[column_type])
    if column_type is float and len(large := _find_large(numbers.to_numpy(zero_copy_only=False))):
        if any(map(_is_rounded, texts.take(large).to_pylist())):
            raise ValueError("a cell would be rounded")
    return numbers


def _get_buffers(texts: pa.Array) -> tuple[Any, Any]:
    """Returns the offsets and the bytes of an unsliced string array. The bytes are never empty."""
    _, offset_buffer, char_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1).astype(np.intp)
    return offsets, np.frombuffer(char_buffer if offsets[-1] else b"0", np.uint8)[
        : offsets[-1] or 1
    ]


def _find_large(values: Any) -> Any:
    """Returns the indices of the floats that may be rounded integers."""
    return np.flatnonzero(np.abs(values) >= FLOAT_EXACT_LIMIT) if values.dtype.kind == "f" else []


def _is_rounded(cell: str) -> bool:
    """Whether `cell` is an integer that float64 does not hold exactly."""
    return bool(_INTEGER.fullmatch(text := cell.strip())) and Decimal(text) != Decimal(float(text))


def _parse_cell(text: str, column_type: type) -> Any:
    if text in _NULLS:
        return None
    return _BOOLS[text] if column_type is bool else _DTYPES[column_type](column_type(text)).item()
