"""Stacks a list of rows into arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.core.table import as_array, as_ragged
from feedline.operators.loss_masks import is_mask_name


def collate_rows(rows: Any, width: int | None = None) -> Any:
    """Returns `rows` stacked field by field: numbers become arrays, and text stays a list.

    Args:
        rows: A list of rows.
        width: If not None, sequences are padded to it, or to the longest if that is longer.

    Raises:
        TypeError: `rows` is not a list.
        ValueError: The rows differ in shape, or only some have a loss mask.
    """
    if not isinstance(rows, list):
        raise TypeError(f"collate needs lists, not {type(rows).__name__}. Write batch first")
    first_row = rows[0] if rows else None
    if isinstance(first_row, Mapping):
        for name in filter(is_mask_name, set().union(*rows)):
            if not all(name in row for row in rows):
                raise ValueError(f"only some rows have {name!r}. Give it to all rows with map")
        # bucket gives each of its keys a length. Only those and their masks are padded.
        widths = {
            name: width if f"{name}_length" in first_row or is_mask_name(name) else None
            for name in first_row
        }
        return {name: collate_rows([row[name] for row in rows], widths[name]) for name in first_row}
    if isinstance(first_row, tuple):
        return tuple(collate_rows(list(part), width) for part in zip(*rows, strict=True))
    if first_row is None or isinstance(first_row, str | bytes):
        return rows
    if width is not None and np.ndim(first_row):
        ragged = as_ragged(rows, "")
        return ragged.to_padded(max(width, int(ragged.lengths.max())), 0)
    if (array := as_array(rows)) is None:
        raise ValueError("the rows are not numbers of one shape. Pad them, or give a collate_fn")
    return array
