"""Packs whole documents into rows."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Requirements, Scope
from feedline.core.table import Column, Table, as_ragged, take_slot
from feedline.operators import loss_masks
from feedline.operators.length_policy import LengthPolicy, apply_length_policy
from feedline.operators.lineage import SequenceOperator
from feedline.operators.pack import (
    compute_segment_lengths,
    get_block_requirements,
    get_tokens,
    make_packed_fields,
    read_companions,
)
from feedline.protocol.columns import Array, Ragged
from feedline.protocol.schema import is_float


@dataclass(frozen=True)
class PackDocuments(SequenceOperator):
    """Packs documents without splitting them. Each has one row and segment id under all keys."""

    name = "pack"
    stored_names = ("lengths", "in_order", "too_long", "max_segments", "pad_id", "companions")
    ignores_order = False
    writes_segmentation = True
    lengths: tuple[tuple[str, int], ...]
    in_order: bool
    too_long: LengthPolicy
    max_segments: int | None = None
    pad_id: int = 0
    companions: tuple[str, ...] = ()  # Fields with one value for each token of the first key.

    @property
    def scope(self) -> Scope:
        return Scope.BLOCK

    @property
    def order_uses_lengths(self) -> bool:
        return True

    @property
    def truncates_sequences(self) -> bool:
        return self.too_long == "truncate"

    def list_layout_keys(self, table: Table) -> list[str]:
        return [key for key, _ in self.lengths]

    def get_requirements(self, downstream: Requirements) -> Requirements:
        limits = dict(self.lengths)
        requirements = get_block_requirements(
            (*limits, *self.companions), sum(limits.values()), downstream
        )
        return loss_masks.add_mask_requirements(requirements, limits, self.lineage)

    def apply(self, table: Table, context: BlockContext) -> Table:
        limits, lineage = dict(self.lengths), self.lineage
        first_key = next(iter(limits))
        input_fields = table.get_fields(*limits)
        table = table.with_data(input_fields)
        known_masks = lineage.mask_names.values()
        mask_keys = [key for key in limits if loss_masks.is_mask_name(key) or key in known_masks]
        masks = {key: as_ragged(input_fields[key], key) for key in mask_keys}
        weight_keys = [key for key in mask_keys if is_float(masks[key].values.dtype)]
        columns = {
            key: masks[key] if key in weight_keys else get_tokens(table, key) for key in limits
        }
        mask_owners = loss_masks.find_masks(input_fields, limits, lineage)
        owners = {name: key for name, key in mask_owners.items() if name not in limits}
        companions = read_companions(table, self.companions, owners, columns)
        owners = dict.fromkeys(self.companions, first_key) | owners
        widths = limits | {name: limits[owners[name]] for name in companions}
        # A mask that is listed as a key is still truncated with its tokens.
        aligned_owners, _ = loss_masks.read_aligned_masks(masks, columns, lineage)
        owners |= {name: key for name, key in aligned_owners.items() if limits[name] == limits[key]}
        table = table.with_data({**columns, **companions})
        table = apply_length_policy(table, limits, owners, self.too_long, lineage, context)
        limited_columns: dict[str, Ragged] = table.data  # type: ignore[assignment]
        sizes = np.stack([limited_columns[key].lengths for key in limits], axis=1)
        documents = np.flatnonzero(sizes.any(axis=1))
        if not len(documents):
            return table.take(documents)

        max_segments = self.max_segments or len(documents)
        if self.in_order:
            document_rows = _assign_next_fit(
                sizes[documents].tolist(), list(limits.values()), max_segments
            )
        else:
            document_rows = _assign_best_fit(sizes[documents, 0], limits[first_key], max_segments)
        order = np.argsort(document_rows, kind="stable")
        documents, document_rows = documents[order], document_rows[order]
        row_count = int(document_rows.max()) + 1
        first_documents = np.searchsorted(document_rows, np.arange(row_count + 1))

        fields: dict[str, Column] = {}
        for key, width in widths.items():
            column = take_slot(limited_columns[key], documents)
            packed = Ragged(column.offsets[first_documents], column.values)
            if key in limits:
                lengths = compute_segment_lengths(document_rows, column.lengths, row_count)
                pad_id = 0 if key in mask_keys else self.pad_id
                ids = packed.to_padded(width, pad_id, None if key in weight_keys else np.int32)
                fields |= make_packed_fields(key, ids, lengths, pad_id)
            else:
                fields[key] = packed.to_padded(width, 0)
        return Table(fields, table.origin[documents[first_documents[:-1]]])


def _assign_next_fit(sizes: list[list[int]], limits: list[int], max_segments: int) -> Indices:
    """Returns each document's row. It joins the last row if it fits there under every key."""
    rows, row, segment_count, capacity = [], 0, 0, limits
    for size in sizes:
        capacity = [free - length for free, length in zip(capacity, size, strict=True)]
        if min(capacity) < 0 or segment_count == max_segments:
            row, segment_count = row + 1, 0
            capacity = [limit - length for limit, length in zip(limits, size, strict=True)]
        rows.append(row)
        segment_count += 1
    return np.array(rows)


def _assign_best_fit(sizes: Array, limit: int, max_segments: int) -> Indices:
    """Returns each document's row, by best-fit decreasing bin packing."""
    order = np.argsort(-sizes, kind="stable")
    open_rows: list[tuple[int, int]] = []  # Pairs of free capacity and row index, ascending.
    segment_counts: list[int] = []
    assigned_rows = []
    for size in sizes[order].tolist():
        index = bisect_left(open_rows, (size, 0))
        if index < len(open_rows):
            capacity, row = open_rows.pop(index)
        else:
            capacity, row = limit, len(segment_counts)
            segment_counts.append(0)
        segment_counts[row] += 1
        assigned_rows.append(row)
        if capacity > size and segment_counts[row] < max_segments:
            insort(open_rows, (capacity - size, row))
    document_rows = np.empty(len(sizes), np.int64)
    document_rows[order] = assigned_rows
    # Rows are ordered by their first document. Otherwise all long documents would come first.
    _, first_documents = np.unique(document_rows, return_index=True)
    return np.argsort(np.argsort(first_documents))[document_rows]
