"""Operators that concatenate, split and pad sequences, without packing them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Requirements, Scope
from feedline.core.table import Column, Table, as_ragged
from feedline.operators import loss_masks
from feedline.operators.batch import Grouping
from feedline.operators.length_policy import LengthPolicy, apply_length_policy
from feedline.operators.lineage import Lineage, SequenceOperator, get_sequences, list_token_keys
from feedline.protocol.columns import Array, Ragged, compute_offsets, expand_ranges


def _regroup_sequences(
    table: Table, key: str, column: Ragged, offsets: Indices, lineage: Lineage
) -> Column:
    """Returns `column` and its loss mask, with rows that start at `offsets`."""
    fields = table.get_fields()
    owners = loss_masks.find_masks(fields, [key], lineage)
    columns = {key: column, **loss_masks.read_masks(fields, owners, {key: column})}
    return {name: Ragged(offsets, sequences.values) for name, sequences in columns.items()}


@dataclass(frozen=True)
class ConcatDocuments(SequenceOperator, Grouping):
    """Concatenates the sequences in field `key` of each run of `count` rows."""

    name = "concat_documents"
    stored_names = ("per_block", "key", "count")
    key: str
    count: int

    def get_requirements(self, downstream: Requirements) -> Requirements:
        multiple = 1 if self.per_block else self.count
        requirements = Requirements(
            frozenset([self.key]), downstream.min_tokens, self.count, multiple
        )
        return loss_masks.add_mask_requirements(requirements, [self.key], self.lineage)

    def list_layout_keys(self, table: Table) -> list[str]:
        return [self.key]  # Even if the values are not tokens, a row has several records.

    def apply(self, table: Table, context: BlockContext) -> Table:
        column = self.read_sequences(table, self.key, context)
        offsets = np.append(column.offsets[: -1 : self.count], column.offsets[-1])
        fields = _regroup_sequences(table, self.key, column, offsets, self.lineage)
        return Table(fields, table.origin[:: self.count])


@dataclass(frozen=True)
class Split(SequenceOperator):
    """Splits each sequence in field `key` into rows of at most `length` values."""

    name = "split"
    stored_names = ("key", "length")
    splits_records = True
    ignores_order = False
    key: str
    length: int

    @property
    def scope(self) -> Scope:
        return Scope.ROW

    @property
    def order_uses_lengths(self) -> bool:
        return True

    def list_layout_keys(self, table: Table) -> list[str]:
        return list_token_keys(table, [self.key])

    def get_requirements(self, downstream: Requirements) -> Requirements:
        requirements = Requirements(
            frozenset([self.key]), max(downstream.min_tokens, downstream.min_records * self.length)
        )
        return loss_masks.add_mask_requirements(requirements, [self.key], self.lineage)

    def apply(self, table: Table, context: BlockContext) -> Table:
        column = get_sequences(table, self.key)
        chunk_counts = -(-column.lengths // self.length)
        chunk_offsets = expand_ranges(np.zeros_like(chunk_counts), chunk_counts) * self.length
        offsets = np.append(
            np.repeat(column.offsets[:-1], chunk_counts) + chunk_offsets, column.offsets[-1]
        )
        fields = _regroup_sequences(table, self.key, column, offsets, self.lineage)
        return Table(fields, np.repeat(table.origin, chunk_counts))


@dataclass(frozen=True)
class Pad(SequenceOperator):
    """Pads each sequence in field `key` to `length`, and adds the field KEY_length."""

    name = "pad"
    stored_names = ("key", "length", "pad_id", "too_long")
    key: str
    length: int
    pad_id: int | float
    too_long: LengthPolicy

    @property
    def scope(self) -> Scope:
        return Scope.ROW if self.too_long == "drop" else Scope.ONE_TO_ONE

    @property
    def order_uses_lengths(self) -> bool:
        return self.too_long == "drop"

    @property
    def truncates_sequences(self) -> bool:
        return self.too_long == "truncate"

    def list_layout_keys(self, table: Table) -> list[str]:
        return list_token_keys(table, [self.key])

    def get_requirements(self, downstream: Requirements) -> Requirements:
        return replace(
            downstream,
            fields=downstream.fields and downstream.fields - {self._length_field} | {self.key},
        )

    @property
    def _length_field(self) -> str:
        return f"{self.key}_length"

    def update_lineage(self, lineage: Lineage) -> None:
        lineage.padded_lengths[self.key] = self.length

    def apply(self, table: Table, context: BlockContext) -> Table:
        key, lineage = self.key, self.lineage
        column, fields = self.read_sequences(table, key, context), table.get_fields()
        is_mask = loss_masks.is_mask_name(key) or key in lineage.mask_names.values()
        if is_mask:
            column = self._remove_padding(column, fields)
        owners, masks = loss_masks.read_aligned_masks(fields, {key: column}, lineage)
        table = table.with_data({**fields, key: column, **masks})
        table = apply_length_policy(
            table, {key: self.length}, owners, self.too_long, lineage, context
        )
        fields = table.get_fields()
        column, pad_id = as_ragged(fields[key], key), 0 if is_mask else self.pad_id
        fields[key] = column.to_padded(self.length, pad_id, _promote_dtype(column.values, pad_id))
        fields[self._length_field] = column.lengths.astype(np.int32)
        for name in masks:
            fields[name] = as_ragged(fields[name], name).to_padded(self.length, 0)
        return table.with_data(fields)

    def _remove_padding(self, mask: Ragged, fields: dict[str, Column]) -> Ragged:
        """Returns `mask` as it was before an earlier `pad` padded it along with its tokens."""
        for key, width in reversed(self.lineage.padded_lengths.items()):
            lengths = fields.get(f"{key}_length")
            if (
                isinstance(lengths, np.ndarray)
                and self.key in loss_masks.find_masks(fields, [key], self.lineage)
                and (mask.lengths == width).all()
            ):
                is_token = (np.arange(width) < lengths[:, None]).ravel()
                if not mask.values[~is_token].any():
                    return Ragged(compute_offsets(lengths), mask.values[is_token])
        return mask


def _promote_dtype(values: Array, pad_id: float) -> np.dtype[Any]:
    """Returns the dtype of `values`, or a wider one if that cannot hold `pad_id`."""
    with np.errstate(invalid="ignore"):
        if values.dtype.kind not in "biu" or np.asarray(pad_id).astype(values.dtype) == pad_id:
            return values.dtype
    if not float(pad_id).is_integer():
        return np.promote_types(values.dtype, np.float32)
    return np.promote_types(values.dtype, np.min_scalar_type(int(pad_id)))
