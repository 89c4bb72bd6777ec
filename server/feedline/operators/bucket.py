"""The operators that workers run to batch rows by length."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline.common import hashing
from feedline.common.validation import validate_integer, validate_optional_count
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Operator, Requirements, Scope, Upstream
from feedline.core.table import Table, as_ragged
from feedline.operators import loss_masks
from feedline.operators.batch import Grouping
from feedline.operators.length_policy import LengthPolicy, apply_length_policy
from feedline.operators.lineage import SequenceOperator, list_token_keys
from feedline.ordering.buckets import Buckets, Shape
from feedline.protocol.columns import Ragged


def make_buckets(
    batch_size: int,
    max_length: int | None,
    max_tokens: int | None,
    lengths: Iterable[int] | None,
    max_shapes: int,
    multiple_of: int,
    batch_multiple_of: int,
) -> Buckets:
    """Returns the buckets for the arguments of `Pipeline.bucket` that have these names.

    Raises:
        TypeError: A size is not an integer.
        ValueError: The sizes are inconsistent, or a batch of some width would have no rows.
    """
    width_multiple = validate_integer("multiple_of", multiple_of, 1)
    row_multiple = validate_integer("batch_multiple_of", batch_multiple_of, 1)
    if validate_integer("batch_size", batch_size, 1) % row_multiple:
        raise ValueError(
            f"batch_size is {batch_size}, not a multiple of batch_multiple_of, {row_multiple}."
        )
    max_tokens = validate_optional_count("max_tokens", max_tokens)
    widths = tuple(
        sorted({validate_integer("Each of lengths", length, 1) for length in lengths or ()})
    )
    if widths and (max_length is not None or any(width % width_multiple for width in widths)):
        raise ValueError(
            f"lengths {list(widths)} take no max_length, and must be multiples of {width_multiple}."
        )
    limit = widths[-1] if widths else validate_optional_count("max_length", max_length)
    if limit is None and max_tokens is None:
        raise ValueError("bucket needs max_length, max_tokens or lengths, to fix its shapes.")
    max_width = limit and -(-limit // width_multiple) * width_multiple
    if max_tokens is not None:
        if (max_width or width_multiple) * row_multiple > max_tokens:
            raise ValueError(
                f"max_tokens is {max_tokens}, but the smallest batch of the longest rows is "
                f"{row_multiple} x {max_width or width_multiple}. Raise max_tokens, or lower the "
                "length."
            )
        limit = limit or max_tokens // row_multiple // width_multiple * width_multiple
    max_shapes = validate_integer("max_shapes", max_shapes, 1)
    return Buckets(
        widths, limit or 0, max_shapes, width_multiple, int(batch_size), max_tokens, row_multiple
    )


def get_default_buffer_size(batch_size: int) -> int:
    """Returns the number of rows that `bucket` arranges together, a multiple of `batch_size`.

    A larger buffer fills fewer batches with shorter rows, but delays the first batch.
    """
    return batch_size * max(4096 // batch_size, min(256, 32768 // batch_size), 32)


@dataclass(frozen=True)
class MeasureLengths(SequenceOperator):
    """Adds a field KEY_length for each of `keys`, and reports each row's maximum to the order."""

    name = "measure"
    stored_names = ("keys", "limit", "too_long")
    keys: tuple[str, ...]
    limit: int
    too_long: LengthPolicy

    @property
    def scope(self) -> Scope:
        return Scope.ROW if self.too_long == "drop" else Scope.ONE_TO_ONE

    @property
    def order_uses_lengths(self) -> bool:
        return True

    @property
    def measured_keys(self) -> tuple[str, ...]:
        return self.keys

    @property
    def truncates_sequences(self) -> bool:
        return self.too_long == "truncate"

    def list_layout_keys(self, table: Table) -> list[str]:
        return list_token_keys(table, self.keys)

    def apply(self, table: Table, context: BlockContext) -> Table:
        table = table.with_data(fields := table.get_fields(*self.keys))
        columns = {key: self.read_sequences(table, key, context) for key in self.keys}
        owners, masks = loss_masks.read_aligned_masks(fields, columns, self.lineage)
        table = table.with_data({**fields, **columns, **masks})
        limits = dict.fromkeys(self.keys, self.limit)
        table = apply_length_policy(table, limits, owners, self.too_long, self.lineage, context)
        if not len(table):
            return table
        fields, lengths = table.get_fields(), []
        for name in (*self.keys, *masks):  # They are ragged even if all rows have one length.
            column = as_ragged(fields[name], name)
            fields[name] = Ragged(column.offsets, column.values)
        for key in self.keys:
            column = as_ragged(fields[key], key)
            fields[f"{key}_length"] = column.lengths.astype(np.int32)
            lengths.append(column.lengths)
        context.lengths = np.max(lengths, axis=0).tolist()
        return table.with_data(fields)


@dataclass(frozen=True)
class BucketRows(Grouping):
    """Batches the rows of each block by length, for a later operator that needs whole batches."""

    name = "bucket"
    stored_names = ("per_block", "keys", "buckets")
    batches_across_epochs = True
    keys: tuple[str, ...]
    buckets: Buckets

    @property
    def shapes(self) -> list[Shape]:
        return self.buckets.shapes

    def get_requirements(self, downstream: Requirements) -> Requirements:
        multiple = 1 if self.per_block else self.buckets.buffer_size
        return replace(
            downstream, fields=None, min_records=self.buckets.buffer_size, record_multiple=multiple
        )

    def get_length_probe(self) -> Operator:
        # The preceding MeasureLengths may be inside the source, such as a materialized take.
        return MeasureLengths(self.keys, self.buckets.limit, "error")

    def get_buckets(self) -> Buckets:
        return self.buckets

    def replace_buckets(self, buckets: Buckets) -> Self:
        return replace(self, buckets=buckets)

    def get_stored_arguments(self) -> dict[str, Any]:
        settings = tuple(self.buckets.get_stored_settings().values())
        return self.get_arguments() | {"buckets": digesting.StoredInstance("Buckets", settings)}

    def _has_aligned_blocks(self, upstream: Upstream) -> bool:
        # The blocks of a random-access source are the same runs that the order would arrange.
        has_shuffle = any(operator.is_shuffle for operator in upstream.operators)
        return upstream.reader.count is not None and not has_shuffle

    def apply(self, table: Table, context: BlockContext) -> Table:
        fields, rows = table.get_fields(), table.to_rows()
        lengths = np.max([np.asarray(fields[f"{key}_length"]) for key in self.keys], axis=0)
        # Reading the key marks an operator as random, which cache() rejects.
        seed = hashing.hash_values(self.buckets.seed, context.key) if self.buckets.shuffle else 0
        batches = [members.tolist() for members, _ in self.buckets.arrange(lengths, seed)]
        context.drops["drop_last"] += len(rows) - sum(map(len, batches))
        first_rows = np.array([batch[0] for batch in batches], np.int64)
        return Table([[rows[row] for row in batch] for batch in batches], table.origin[first_rows])
