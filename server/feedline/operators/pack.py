"""Packs sequences of tokens into rows of one length."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Requirements, Scope
from feedline.core.table import Column, RowError, Table
from feedline.operators import loss_masks
from feedline.operators.lineage import SequenceOperator, get_sequences
from feedline.protocol.columns import Array, Packed, Ragged

# A block's last row is half empty on average, so blocks of this many rows are 99.8% full.
_ROWS_PER_BLOCK = 256


@dataclass(frozen=True)
class Pack(SequenceOperator):
    """Concatenates documents and splits them into rows. Each part of a document is a segment."""

    name = "pack"
    stored_names = ("key", "length", "pad_id", "companions")
    splits_records = True
    ignores_order = False
    writes_segmentation = True
    key: str
    length: int
    pad_id: int = 0
    companions: tuple[str, ...] = ()

    @property
    def scope(self) -> Scope:
        return Scope.BLOCK

    @property
    def order_uses_lengths(self) -> bool:
        return True

    @property
    def accepts_narrow_integers(self) -> bool:
        return not self.companions  # Tokens become int32, but companions keep their dtype.

    def list_layout_keys(self, table: Table) -> list[str]:
        return [self.key]

    def get_requirements(self, downstream: Requirements) -> Requirements:
        requirements = get_block_requirements((self.key, *self.companions), self.length, downstream)
        return loss_masks.add_mask_requirements(requirements, [self.key], self.lineage)

    def apply(self, table: Table, context: BlockContext) -> Table:
        table = table.with_data(table.get_fields(self.key))
        tokens = get_tokens(table, self.key)
        owners = loss_masks.find_masks(table.get_fields(), [self.key], self.lineage)
        companions = read_companions(table, self.companions, owners, {self.key: tokens})
        token_count = len(tokens.values)
        row_count = -(-token_count // self.length)
        row_starts = np.arange(row_count) * self.length
        starts = np.sort(np.concatenate([tokens.offsets[:-1], row_starts]))
        starts = starts[np.diff(starts, append=token_count) > 0]
        lengths = compute_segment_lengths(
            starts // self.length, np.diff(starts, append=token_count), row_count
        )

        def reshape_to_rows(values: Array, fill: int, dtype: DTypeLike | None = None) -> Array:
            packed = np.empty((row_count * self.length, *values.shape[1:]), dtype or values.dtype)
            packed[:token_count], packed[token_count:] = values, fill
            return packed.reshape(row_count, self.length, *values.shape[1:])

        ids = reshape_to_rows(tokens.values, self.pad_id, np.int32)
        fields = make_packed_fields(self.key, ids, lengths, self.pad_id)
        fields.update(
            (name, reshape_to_rows(column.values, 0)) for name, column in companions.items()
        )
        return Table(fields, table.origin[np.searchsorted(tokens.offsets, row_starts, "right") - 1])


def get_block_requirements(
    fields: tuple[str, ...], length: int, downstream: Requirements
) -> Requirements:
    """Returns what packing `fields` into rows of `length` tokens for `downstream` requires."""
    return Requirements(frozenset(fields), max(_ROWS_PER_BLOCK, downstream.min_records) * length)


def read_companions(
    table: Table, names: tuple[str, ...], mask_owners: dict[str, str], tokens: dict[str, Ragged]
) -> dict[str, Ragged]:
    """Returns the fields of `table` that are packed along with `tokens`.

    Args:
        table: The input rows.
        names: Fields with one value for each token of the first key, unless they are masks.
        mask_owners: Maps each loss mask to its key in `tokens`.
        tokens: The token columns, by key.

    Raises:
        RowError: A field does not have one value for each token.
    """
    masks = loss_masks.read_masks(table.get_fields(), mask_owners, tokens)
    key, first_column = next(iter(tokens.items()))
    companions = {}
    for name in names:
        if name in masks:
            companions[name] = masks.pop(name)
            continue
        companions[name] = column = get_sequences(table, name)
        for row in np.flatnonzero(column.lengths != first_column.lengths)[:1]:
            raise RowError(
                row,
                f"{name!r} has {column.lengths[row]} values for the {first_column.lengths[row]} "
                f"tokens of {key!r}. A companion needs one value for each token",
            )
    for name, mask in masks.items():
        # A cache returns integers to pack in their narrow stored dtype.
        is_integer = mask.values.dtype.kind in "iu"
        companions[name] = (
            Ragged(mask.offsets, mask.values.astype(np.int32)) if is_integer else mask
        )
    return companions


def get_tokens(table: Table, name: str) -> Ragged:
    """Returns field `name` of `table`. Raises RowError unless it holds sequences of int32."""
    ragged = get_sequences(table, name)
    if ragged.values.ndim != 1:
        raise RowError(0, f"field {name!r} has {ragged.values.ndim} dimensions, not one")
    values = ragged.values
    if np.can_cast(values.dtype, np.int32):
        return ragged
    if values.dtype.kind in "iu" and 0 <= np.bitwise_or.reduce(values) < 2**31:  # One pass.
        return ragged
    with np.errstate(invalid="ignore"):
        values = values.astype(np.int32)
    for index in np.flatnonzero(values != ragged.values)[:1]:
        raise RowError(
            int(np.searchsorted(ragged.offsets, index, "right")) - 1,
            f"field {name!r} holds {ragged.values[index]}, but tokens must be 32-bit integers",
        )
    return Ragged(ragged.offsets, values)


def compute_segment_lengths(segment_rows: Indices, lengths: Indices, row_count: int) -> Array:
    """Returns the segment lengths of a Packed column, of shape [row_count, max segments per row].

    Args:
        segment_rows: The row index of each segment, ascending.
        lengths: The length of each segment.
        row_count: The number of packed rows.
    """
    index = np.arange(len(segment_rows)) - np.searchsorted(segment_rows, segment_rows)
    table = np.zeros((row_count, index.max(initial=0) + 1), np.int32)
    table[segment_rows, index] = lengths
    return table


def make_packed_fields(key: str, tokens: Array, lengths: Array, pad_id: int) -> dict[str, Column]:
    """Returns the field `key` with its segmentation and positions.

    Args:
        key: The name of the token field.
        tokens: The packed tokens, of shape [rows, length].
        lengths: The result of `compute_segment_lengths`.
        pad_id: The id that pads `tokens`.
    """
    width = tokens.shape[1]
    return {
        key: tokens,
        f"{key}_segmentation": Packed("segmentation", lengths, width, pad_id),
        f"{key}_position": Packed("position", lengths, width, pad_id),
    }
