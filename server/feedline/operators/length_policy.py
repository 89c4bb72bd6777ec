"""Rejects, truncates or drops sequences that exceed a length limit, and counts them."""

from collections.abc import Mapping
from typing import Literal, get_args

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext
from feedline.core.table import RowError, Table, as_ragged
from feedline.operators.lineage import Lineage
from feedline.protocol.columns import Ragged, compute_offsets, expand_ranges

LengthPolicy = Literal["error", "truncate", "drop"]
LENGTH_POLICIES: tuple[str, ...] = get_args(LengthPolicy)


def apply_length_policy(
    table: Table,
    limits: Mapping[str, int],
    owners: Mapping[str, str],
    policy: LengthPolicy,
    lineage: Lineage,
    context: BlockContext,
) -> Table:
    """Returns `table` with no sequence longer than its field's limit.

    Args:
        table: The input rows.
        limits: The maximum length, by field.
        owners: Maps each field that has one value per token to the token field with which it is
            truncated.
        policy: What to do with a row that exceeds a limit.
        lineage: The lineage of `table`. Truncation keeps the ids that its tokenizers appended.
        context: Its `drops` count the truncated or dropped rows.

    Raises:
        RowError: A sequence exceeds its limit, and `policy` is "error".
    """
    fields = table.get_fields(*limits)
    columns = {name: as_ragged(fields[name], name) for name in (*limits, *owners)}
    fields.update(columns)
    exceeds_limit = np.zeros(len(table), bool)
    for name, limit in limits.items():
        column = columns[name]
        is_too_long = column.lengths > limit
        if not is_too_long.any():
            continue
        exceeds_limit |= is_too_long
        if policy == "error":
            row = int(is_too_long.argmax())
            raise RowError(
                row,
                f"{name!r} has length {column.lengths[row]}, over the limit of {limit}. Raise the "
                "limit, or choose too_long='truncate' or too_long='drop'",
            )
        if policy == "truncate" and name not in owners:
            suffixes = {tokenize.suffix_ids for tokenize in lineage.get_tokenizers(name)}
            offsets, indices = _select_tokens(column, limit, suffixes)
            companions = (companion for companion, key in owners.items() if key == name)
            for field_name in (name, *companions):
                fields[field_name] = Ragged(offsets, columns[field_name].values[indices])
    context.drops["truncated" if policy == "truncate" else "too_long"] += int(exceeds_limit.sum())
    table = table.with_data(fields)
    if policy == "drop" and exceeds_limit.any():
        return table.take(np.flatnonzero(~exceeds_limit))
    return table


def _select_tokens(
    column: Ragged, limit: int, suffixes: set[tuple[int, ...]]
) -> tuple[Indices, Indices]:
    """Returns the offsets of the truncated rows, and the indices of their values."""
    lengths = np.minimum(column.lengths, limit)
    offsets, indices = compute_offsets(lengths), expand_ranges(column.offsets[:-1], lengths)
    rows = np.flatnonzero(column.lengths > limit)
    for suffix in suffixes if column.values.ndim == 1 else ():
        suffix = suffix[-limit:]
        window = np.arange(-len(suffix), 0)
        # A chunk that split made, or a function's result, may not end in the suffix.
        tails = column.offsets[rows + 1, None] + window
        matches = (column.values[tails] == suffix).all(axis=1)
        indices[offsets[rows[matches] + 1, None] + window] = tails[matches]
    return offsets, indices
