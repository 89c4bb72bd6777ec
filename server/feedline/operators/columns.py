"""The operator that calls a user's function on whole columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.core.interfaces import BlockContext, Operator
from feedline.core.table import (
    MISSING,
    Column,
    RowError,
    Table,
    as_dense,
    is_numeric,
    split_fields,
    to_rows,
)
from feedline.protocol.columns import has_variable_length


@dataclass(frozen=True)
class MapColumns(Operator):
    """Calls `fn` once for each block, with its columns as arrays or lists."""

    name = "map_columns"
    stored_names = ("fn",)
    fn: Callable[[Any], Any]

    def apply(self, table: Table, context: BlockContext) -> Table:
        columns = _export_column(table.data, len(table))
        try:
            return table.with_data(_import_column(self.fn(columns), len(table), "the result"))
        except Exception as error:
            message = f"{type(error).__name__}: {error}, in the {len(table)} rows that start there"
            raise RowError(0, message) from error


def _export_column(column: Column, row_count: int) -> Any:
    """Returns an array for each field whose rows are numbers of one shape, and else a list."""
    if (fields := split_fields(column)) is not None:
        return {name: _export_column(child, row_count) for name, child in fields.items()}
    if isinstance(column, tuple):
        return tuple(_export_column(child, row_count) for child in column)
    if not has_variable_length(column):  # A tokenizer's rows have one length only by chance.
        try:
            return as_dense(column, "").copy()
        except RowError:
            pass
    return [None if value is MISSING else value for value in to_rows(column, row_count)]


def _import_column(value: Any, row_count: int, name: str) -> Column:
    if isinstance(value, Mapping):
        return {key: _import_column(child, row_count, repr(key)) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(_import_column(child, row_count, name) for child in value)
    column = value if isinstance(value, list) else np.asarray(value)
    if not isinstance(column, list) and column.ndim == 0:
        raise ValueError(f"{name} is a single value, but it needs one for each row")
    if len(column) != row_count:
        raise ValueError(f"{name} has {len(column)} rows. To drop rows, use filter")
    return column if isinstance(column, list) or is_numeric(column.dtype) else column.tolist()
