"""Operators that group rows into lists on the workers, and flatten or collate those lists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from feedline.core.interfaces import BlockContext, Operator, Requirements, Scope, Upstream
from feedline.core.table import RowError, Table
from feedline.operators.collate import collate_rows
from feedline.operators.row_functions import call_per_row, flatten_groups, should_descend
from feedline.ordering.buckets import Shape
from feedline.protocol.errors import PipelineError


@dataclass(frozen=True)
class Grouping(Operator):
    """An operator that must see the whole stream, unless `per_block` is set."""

    ignores_order = False
    per_block: bool

    @property
    def scope(self) -> Scope:
        return Scope.BLOCK if self.per_block else Scope.STREAM

    @property
    def hint(self) -> str:
        return f"Give {self.name} per_block=True, to let it restart in each block."

    def bind(self, upstream: Upstream) -> Self:
        block_count = upstream.reader.partition.block_count
        if not self.per_block and block_count > 1 and not self._has_aligned_blocks(upstream):
            raise PipelineError(
                f"{self.describe()} cannot give its documented result on a stream of "
                f"{block_count} blocks, which are computed independently. {self.hint}"
            )
        return super().bind(upstream)

    def _has_aligned_blocks(self, upstream: Upstream) -> bool:
        """Returns whether every block of `upstream` ends where a group ends.

        By default that relies on the `Requirements.record_multiple` that the subclass requests.
        """
        return upstream.reader.count is not None and all(
            operator.preserves_record_ranges for operator in upstream.operators
        )


@dataclass(frozen=True)
class BatchRows(Grouping):
    """Groups each run of `size` rows into a list. `drop_last` drops a shorter last one."""

    name = "batch"
    stored_names = ("per_block", "size", "drop_last")
    batches_across_epochs = True
    size: int
    drop_last: bool = False

    @property
    def shapes(self) -> list[Shape]:
        return [(self.size, None)]

    @property
    def preserves_record_ranges(self) -> bool:
        return not self.per_block

    @property
    def is_undone_by_unbatch(self) -> bool:
        return not self.drop_last

    @property
    def hint(self) -> str:
        return (
            "Make batch the last operator, or give it per_block=True, which ends each block "
            "with a short batch."
        )

    def get_requirements(self, downstream: Requirements) -> Requirements:
        if self.per_block:  # Few of a block's batches should be short.
            return Requirements(
                None,
                downstream.min_tokens,
                self.size * max(downstream.min_records, 32),
                1,
                downstream.has_row_function,
            )
        records, multiple = (
            self.size * downstream.min_records,
            self.size * downstream.record_multiple,
        )
        return Requirements(
            None, downstream.min_tokens, records, multiple, downstream.has_row_function
        )

    def apply(self, table: Table, context: BlockContext) -> Table:
        rows, size = table.to_rows(), self.size
        stop = len(rows) - len(rows) % size if self.drop_last else len(rows)
        context.drops["drop_last"] += len(rows) - stop
        batches = [rows[start : start + size] for start in range(0, stop, size)]
        return Table(batches, table.origin[:stop:size])


@dataclass(frozen=True)
class Unbatch(Operator):
    """Removes `level` levels of list nesting, or all of them if `level` is -1."""

    name = "unbatch"
    stored_names = ("level",)
    ignores_order = False
    flattens_batches = True
    level: int

    @property
    def scope(self) -> Scope:
        return Scope.ROW

    def apply(self, table: Table, context: BlockContext) -> Table:
        if self.level < 0 and not isinstance(table.data, list):
            return table
        return flatten_groups(
            table, call_per_row(lambda row: [*_iterate_members(row, self.level)], table.to_rows())
        )


def _iterate_members(value: Any, level: int) -> Iterator[Any]:
    if should_descend(value, level):
        for item in value:
            yield from _iterate_members(item, level - 1)
    else:
        yield value


@dataclass(frozen=True)
class Collate(Operator):
    """Applies `fn` to each batch, or by default stacks its rows into arrays."""

    name = "collate"
    stored_names = ("fn", "pad")
    fn: Callable[[list[Any]], Any] | None = None
    pad: bool = False  # Whether sequences are padded to the longest of their batch.

    def apply(self, table: Table, context: BlockContext) -> Table:
        default_collate = partial(collate_rows, width=0 if self.pad else None)
        return table.with_data(call_per_row(self.fn or default_collate, table.to_rows()))


@dataclass(frozen=True)
class GroupBy(Grouping):
    """Groups rows with an equal `fn(row)` into lists, buffering at most `buffer_size` rows."""

    name = "groupby"
    stored_names = ("per_block", "fn", "buffer_size", "group_size", "least", "drop_remaining")
    fn: Callable[[Any], Any]
    buffer_size: int
    group_size: int | None
    min_group_size: int
    drop_remaining: bool

    @property
    def shapes(self) -> list[Shape]:
        return [(self.group_size or self.buffer_size, None)]

    def get_requirements(self, downstream: Requirements) -> Requirements:
        return replace(
            downstream,
            fields=None,
            min_records=self.buffer_size,
            record_multiple=1,
            has_row_function=True,
        )

    def apply(self, table: Table, context: BlockContext) -> Table:
        rows, groups = table.to_rows(), []
        for group in self._iterate_groups(call_per_row(self._compute_key, rows)):
            if len(group) >= self.min_group_size:
                groups.append(group)
            elif self.drop_remaining:
                context.drops["groupby"] += len(group)
            else:
                raise RowError(
                    group[0],
                    f"Failed to group items: its group has {len(group)} rows, and the minimum is "
                    f"{self.min_group_size}. Raise buffer_size, or allow the loss with "
                    "drop_remaining=True",
                )
        first_rows = np.array([group[0] for group in groups], np.int64)
        return Table([[rows[row] for row in group] for group in groups], table.origin[first_rows])

    def _has_aligned_blocks(self, upstream: Upstream) -> bool:
        return False

    def _compute_key(self, row: Any) -> Any:
        hash(key := self.fn(row))  # An unhashable key raises here, where its row is known.
        return key

    def _iterate_groups(self, keys: list[Any]) -> Iterator[list[int]]:
        """Yields the row indices of each group.

        A group is emitted when it is full. When the buffer is full, the largest group is emitted,
        and the oldest one wins a tie.
        """
        groups: dict[Any, list[int]] = {}
        buffered_count = 0
        for row, key in enumerate(keys):
            groups.setdefault(key, []).append(row)
            buffered_count += 1
            if len(groups[key]) != self.group_size:
                if buffered_count < self.buffer_size:
                    continue
                sizes = list(map(len, groups.values()))
                key = list(groups)[sizes.index(max(sizes))]
            buffered_count -= len(groups[key])
            yield groups.pop(key)
        yield from sorted(groups.values(), key=len, reverse=True)
