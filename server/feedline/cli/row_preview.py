"""Summarizes a batch's rows as short JSON values, and formats those for a terminal."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.cli import output
from feedline.protocol.schema import Schema, is_float

_MAX_ARRAY_VALUES = 12


def list_leaves(batch: Any, schema: Schema, row_index: int) -> Iterator[tuple[str, Any]]:
    """Yields the name of each field of `schema`, and its value in row `row_index` of `batch`."""
    for field in schema:
        leaf = batch
        for key in field.path:
            leaf = leaf[key]
        yield field.name, leaf[row_index]


def preview_row(batch: Any, schema: Schema, row_index: int, max_length: int) -> dict[str, Any]:
    """Returns a JSON value for each field of a row. An array becomes its shape and first values.

    Args:
        batch: A batch of NumPy leaves.
        schema: The fields of `batch`.
        row_index: The index of the row in `batch`.
        max_length: The length at which text is truncated, or 0 for no limit.
    """
    leaves = list_leaves(batch, schema, row_index)
    return {name: _preview_value(value, max_length) for name, value in leaves}


def format_preview(preview: dict[str, Any]) -> list[str]:
    """Returns `preview`, a result of `preview_row`, as an indented table with a line per field."""
    rows = ((name, format_value(value)) for name, value in preview.items())
    return output.format_table(rows, "    ")


def format_value(value: Any) -> str:
    """Returns `value`, which is one field of a preview, as text. Strings are quoted."""
    if isinstance(value, dict):
        suffix = ", ..." if math.prod(value["shape"]) > len(value["first"]) else ""
        return f"{value['shape']} {', '.join(map(str, value['first']))}{suffix}"
    return json.dumps(value, ensure_ascii=False)


def _preview_value(value: Any, max_length: int) -> Any:
    if isinstance(value, np.ndarray):
        first_values = [_preview_value(item, max_length) for item in value.flat[:_MAX_ARRAY_VALUES]]
        return {"shape": list(value.shape), "first": first_values}
    if isinstance(value, np.generic):
        value = float(f"{float(value):.6g}") if is_float(value.dtype) else value.item()
    if value is None or isinstance(value, int) or (type(value) is float and math.isfinite(value)):
        return value
    return output.truncate_text(value if isinstance(value, str) else repr(value), max_length)
