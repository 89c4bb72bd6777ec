"""The rows of a block, held as columns.

A column is an array, a CompositeColumn, a dict or tuple of columns, or a list of Python values.
A list is what a user's function returns; it is split into fields or turned into arrays only when
an operator or the wire needs that, so consecutive user functions need no conversion.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.common.hashing import Indices
from feedline.core.exact_numbers import InexactIntegerError, restore_integers
from feedline.protocol.columns import (
    Array,
    CompositeColumn,
    Ragged,
    compute_offsets,
    have_same_item_type,
    view_as_bytes,
)
from feedline.protocol.schema import Slot, is_float
from feedline.protocol.slots import gather_rows

Column = Array | CompositeColumn | list[Any] | dict[str, "Column"] | tuple["Column", ...]

# The field name of a row that is not a dict, where a dict is required.
VALUE = "value"


class Missing(Enum):
    """The placeholder in a field's column for the rows that lack the field."""

    MISSING = 0


MISSING = Missing.MISSING


class ListColumn(Ragged):
    """A column of lists from a file. Unlike a tokenizer's output, it is dense if lengths agree."""

    __slots__ = ()

    cache_tag = "lists"
    has_variable_length = False


class RowError(Exception):
    """An error in one row of a table. The chain adds the operator, the file and the record.

    Args:
        row: The index of the row in the operator's input.
        message: What is wrong with it, without a final period.
    """

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row_index = int(row)


@dataclass(frozen=True, slots=True)
class Table:
    """The rows of a block.

    Attributes:
        data: The rows as a column.
        origin: For each row, the index in the block of the first record that it is derived from.
    """

    data: Column
    origin: Indices

    @classmethod
    def from_records(cls, data: Column, record_count: int) -> Table:
        """Returns a table of `record_count` rows in `data`, in which row i is record i."""
        return cls(data, np.arange(record_count))

    def __len__(self) -> int:
        return len(self.origin)

    def take(self, indices: Indices) -> Table:
        """Returns a table of the rows at `indices`."""
        return Table(take_rows(self.data, indices), self.origin[indices])

    def with_data(self, data: Column) -> Table:
        """Returns a table of `data`, whose rows correspond one to one to those of this table."""
        return Table(data, self.origin)

    def to_rows(self) -> list[Any]:
        """Returns the rows as Python values, which a user's function may modify in place."""
        return to_rows(self.data, len(self))

    def get_fields(self, *required: str) -> dict[str, Column]:
        """Returns a new dict of columns by field. Rows that are not dicts have the field "value".

        Raises:
            RowError: One of the names in `required` is not a field.
        """
        fields = split_fields(self.data)
        fields = {VALUE: self.data} if fields is None else fields
        for name in required:
            if name not in fields:
                raise RowError(0, f"there is no field {name!r}, only {sorted(fields, key=str)}")
        return fields


def take_rows(column: Column, indices: Indices) -> Column:
    """Returns the rows of `column` at `indices`.

    An array that several columns share is still shared in the result, so that it is sent once.
    """
    return _take_shared(column, indices, {})


def _take_shared(column: Column, indices: Indices, memo: dict[int, Any]) -> Any:
    """`memo` has the result for each column or slot that has been visited, by its id."""
    if id(column) in memo:
        return memo[id(column)]
    result: Any
    if isinstance(column, np.ndarray):
        result = column.take(indices, 0)
    elif isinstance(column, dict):
        result = {name: _take_shared(child, indices, memo) for name, child in column.items()}
    elif isinstance(column, tuple):
        result = tuple(_take_shared(child, indices, memo) for child in column)
    elif isinstance(column, list):
        result = [column[index] for index in indices.tolist()]
    else:
        result = column.map_slots(lambda slot: _take_shared_slot(slot, indices, memo))
    memo[id(column)] = result
    return result


def _take_shared_slot(slot: Slot, indices: Indices, memo: dict[int, Any]) -> Any:
    if id(slot) not in memo:
        memo[id(slot)] = take_slot(slot, indices)
    return memo[id(slot)]


def take_slot(slot: Slot, indices: Indices) -> Any:
    """Returns the rows of `slot` at `indices`, with Arrow's kernel if it is ragged."""
    return gather_rows(slot, indices, _gather_with_arrow)


def _gather_with_arrow(ragged: Ragged, indices: Indices) -> tuple[Indices, Array]:
    """Copies each row as one binary value, which is several times faster than NumPy's indexing."""
    values = ragged.values
    item_bytes = values.nbytes // len(values)
    byte_offsets = np.multiply(ragged.offsets, item_bytes, dtype=np.int64)
    buffers = [None, *map(pa.py_buffer, (byte_offsets, view_as_bytes(values)))]
    binary = pa.Array.from_buffers(pa.large_binary(), len(ragged), buffers)
    _, offset_buffer, value_buffer = binary.take(indices).buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(indices) + 1) // item_bytes
    gathered = np.frombuffer(value_buffer, np.uint8, offsets[-1] * item_bytes).view(values.dtype)
    return offsets, gathered.reshape(offsets[-1], *values.shape[1:])


def concat_columns(columns: list[Column], row_counts: list[int]) -> Column:
    """Returns the rows of all `columns`, which have `row_counts` rows, as one column.

    The result is a list if the columns differ in type.
    """
    columns = [column for column, count in zip(columns, row_counts, strict=True) if count]
    row_counts = [count for count in row_counts if count]
    if len(columns) == 1:
        return columns[0]
    parts: list[Any] = columns
    if parts and all(type(part) is type(parts[0]) for part in parts):
        first = parts[0]
        if isinstance(first, dict) and all(part.keys() == first.keys() for part in parts):
            return {
                name: concat_columns([part[name] for part in parts], row_counts) for name in first
            }
        if isinstance(first, np.ndarray) and have_same_item_type(parts):
            return np.concatenate(parts)
        if isinstance(first, CompositeColumn):
            if (concatenated := first.try_concatenate(parts)) is not None:
                return concatenated
    return list(chain.from_iterable(map(to_rows, columns, row_counts, strict=True)))


def to_rows(column: Column, row_count: int) -> list[Any]:
    """Returns the `row_count` rows of `column` as Python values, which may be modified in place."""
    if isinstance(column, list):
        return column
    if isinstance(column, dict):
        if not column:
            return [{} for _ in range(row_count)]
        names = list(column)
        children = [to_rows(child, row_count) for child in column.values()]
        rows = [dict(zip(names, values, strict=True)) for values in zip(*children, strict=True)]
        for name, child in column.items():
            if isinstance(child, list):
                for row, value in zip(rows, child, strict=True):
                    if value is MISSING:
                        del row[name]
        return rows
    if isinstance(column, tuple):
        return list(zip(*(to_rows(child, row_count) for child in column), strict=True))
    if not isinstance(column, np.ndarray):
        return column.copy().to_rows()
    if column.ndim == 1 and column.dtype in (np.int64, np.float64, np.bool_):
        return column.tolist()  # Other types stay NumPy scalars, so that they keep their width.
    return list(column.copy())


def split_fields(column: Column) -> dict[str, Column] | None:
    """Returns a new dict of the fields of `column`, or None unless all its rows are dicts."""
    if isinstance(column, dict):
        return dict(column)
    if not isinstance(column, list):
        return None
    if not all(issubclass(row_type, Mapping) for row_type in {*map(type, column)}):
        return None
    names = dict.fromkeys(chain.from_iterable(column))
    return {name: [row.get(name, MISSING) for row in column] for name in names}


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Returns whether `dtype` is a boolean, number or time type."""
    return dtype.kind in "biufcmM" or is_float(dtype)


def as_array(value: Any) -> Array | None:
    """Returns `value` as an array, or None unless it is a number or nested sequences of numbers.

    Raises:
        InexactIntegerError: The array would round an integer.
    """
    array = _convert_to_array(value)
    if array is None or not isinstance(value, list | tuple):
        return array
    return restore_integers(array, value)


def _restore_column_integers(array: Array, column: list[Any], name: str) -> Array:
    try:
        return restore_integers(array, column)
    except InexactIntegerError as error:
        raise RowError(error.row_index, f"in field {name!r}, {error}") from None


def _convert_to_array(value: Any) -> Array | None:
    if isinstance(value, str | bytes):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # The nested sequences differ in length.
        return None
    return array if is_numeric(array.dtype) else None


def as_dense(column: Column, name: str) -> Array:
    """Returns `column` as an array of shape [rows, ...], which may share its memory.

    Raises:
        RowError: A row is not numeric, differs in shape, or has an integer that would be rounded.
            The message calls the field `name`.
    """
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, CompositeColumn):
        if (dense := column.to_dense()) is not None:
            return dense
        column = column.to_rows()
    if not isinstance(column, list):
        raise RowError(0, f"field {name!r} is a {type(column).__name__}, not numbers")
    # Text is ruled out first: NumPy would allocate the longest string's size for every row.
    if not {str, bytes} & {*map(type, column)}:
        if (array := _convert_to_array(column)) is not None:
            return _restore_column_integers(array, column, name)
    arrays = _convert_rows_to_arrays(column, name)
    row = next((index for index, array in enumerate(arrays) if array.shape != arrays[0].shape), 0)
    raise RowError(
        row,
        f"field {name!r} has the shape {arrays[row].shape} here and {arrays[0].shape} in another "
        "row. Give all rows one shape with pad, pack or bucket",
    )


def as_ragged(column: Column, name: str) -> Ragged:
    """Returns `column` as a Ragged, which may share its memory.

    Raises:
        RowError: A row is not a numeric sequence, differs in its items' shape, or has an integer
            that would be rounded. The message calls the field `name`.
    """
    if isinstance(column, CompositeColumn):
        if (ragged := column.to_ragged()) is not None:
            return ragged
        dense = column.to_dense()
        column = column.to_rows() if dense is None else dense
    if not isinstance(column, list):
        dense = as_dense(column, name)
        if dense.ndim > 1:
            return Ragged.from_dense(dense)
        column = dense.tolist()
    assert isinstance(column, list)
    arrays = _convert_rows_to_arrays(column, name)
    # An empty list has no dtype, although NumPy converts it to float64. An empty array has one.
    typed_arrays = [array for array in arrays if array.ndim and len(array)]
    typed_arrays = (
        typed_arrays
        or [value for value in column if isinstance(value, np.ndarray) and value.ndim][:1]
    )
    item_shape = typed_arrays[0].shape[1:] if typed_arrays else ()
    for row, array in enumerate(arrays):
        if array.ndim == 0 or (len(array) and array.shape[1:] != item_shape):
            raise RowError(
                row, f"field {name!r} is {format_value(column[row])}, not a sequence like others"
            )
    values = np.concatenate(typed_arrays or [np.empty(0, np.int64)])
    return ListColumn(
        compute_offsets(list(map(len, arrays))), _restore_column_integers(values, column, name)
    )


def is_untyped(column: Ragged) -> bool:
    """Returns whether `column` has no values, and NumPy's default dtype and item shape."""
    return column.values.shape == (0,) and column.values.dtype in (np.int64, np.float64)


def _convert_rows_to_arrays(values: list[Any], name: str) -> list[Array]:
    arrays = []
    for row, value in enumerate(values):
        if (array := _convert_to_array(value)) is None:
            raise RowError(
                row,
                f"field {name!r} is {format_value(value)}, not numbers. Fill it in with map, or "
                "drop the row with filter",
            )
        arrays.append(array)
    return arrays


def format_value(value: Any) -> str:
    """Returns the repr of `value` for an error message, truncated to 80 characters."""
    text = "missing" if value is MISSING else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
