"""Sources whose records can be read by index. Their shuffle is a permutation of the whole epoch."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from feedline.common import hashing
from feedline.common.hashing import Indices
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Reader, Reorder, Requirements, Source
from feedline.core.row_copies import copy_row
from feedline.core.table import Column, ListColumn, Table, concat_columns, is_numeric, take_rows
from feedline.ordering.windows import FULL_BLOCK_WEIGHT, SourcePartition
from feedline.protocol.columns import compute_offsets
from feedline.sources.base.file_partitioning import BLOCK_BYTES, BYTES_PER_TOKEN

_MAX_BLOCK_SIZE = 65536
# A user's function may be slow, and may turn a small record, such as a file name, into a large
# row. Blocks are then smaller, and twice this size for a source of _LARGE_SOURCE_RECORDS or more.
_USER_CODE_BLOCK_SIZE, _LARGE_SOURCE_RECORDS = 256, 1 << 17
_ASSUMED_TOKENS_PER_RECORD = 256


class Records:
    """Records that can be read by index. They are pickled and sent to the compute processes."""

    mtime_digest = ""  # The result of `Reader.digest_mtimes`.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, indices: Indices, context: BlockContext) -> Column:
        """Returns the records at `indices`, in that order, for the block of `context`.

        Later operators may modify the result in place.
        """

    @abstractmethod
    def compute_digest(self) -> str:
        """Returns a digest that differs if the records differ, and is equal on all workers."""

    @abstractmethod
    def estimate_record_bytes(self) -> int | None:
        """Returns the mean size of a record, or None if a user's code creates the records."""

    def locate_record(self, index: int, context: BlockContext) -> str:
        """Returns the location of the record at `index`, for an error in the block of `context`."""
        return f"record {index}"

    def list_functions(self) -> list[Any]:
        """Returns the user's code that `gather` runs."""
        return []


@dataclass(frozen=True, kw_only=True)
class RandomAccessSource(Source):
    """A source that applies shuffle, take and repeat itself, by mapping record indices.

    Attributes:
        block_size: The records in a block. By default it follows from the size of a record.
        steps: The reorderings that the planner has pushed into the source, in pipeline order.
    """

    is_cacheable = True
    block_size: int | None = None
    steps: tuple[Reorder, ...] = ()

    @abstractmethod
    def open_records(self, requirements: Requirements) -> Records:
        """Returns the records, which may omit the fields that `requirements` does not name.

        Raises:
            PipelineError: The data is missing or invalid.
        """

    def apply_reorder(self, step: Reorder) -> Self:
        return replace(self, steps=(*self.steps, step))

    def open(self, requirements: Requirements) -> RandomAccessReader:
        records, multiple = self.open_records(requirements), requirements.record_multiple
        block_size = self.block_size or _choose_block_size(
            len(records), records.estimate_record_bytes(), requirements
        )
        return self._create_reader(records, -(-block_size // multiple) * multiple, requirements)

    def _create_reader(
        self, records: Records, block_size: int, requirements: Requirements
    ) -> RandomAccessReader:
        return RandomAccessReader(
            self.describe(), records, block_size, self.steps, requirements.record_multiple
        )


def _choose_block_size(
    record_count: int, record_bytes: int | None, requirements: Requirements
) -> int:
    block_size = min(_MAX_BLOCK_SIZE, BLOCK_BYTES // max(record_bytes or 0, 1))
    record_tokens = max((record_bytes or 0) // BYTES_PER_TOKEN, 1)
    if requirements.has_row_function or record_bytes is None:
        factor = 1 if record_count < _LARGE_SOURCE_RECORDS else 2
        block_size = min(block_size, _USER_CODE_BLOCK_SIZE * factor)
        if record_tokens < 32:
            record_tokens = _ASSUMED_TOKENS_PER_RECORD
    return max(1, block_size, requirements.min_records, requirements.min_tokens // record_tokens)


class RandomAccessReader(Reader):
    """Reads blocks of consecutive positions in the epoch, which `steps` map to record indices.

    Args:
        description: The call that created the source, for error messages.
        records: The records.
        block_size: The positions in a block.
        steps: The reorderings, in pipeline order.
        multiple: An endless repeat must make each epoch a multiple of this many records.
    """

    count: int

    def __init__(
        self,
        description: str,
        records: Records,
        block_size: int,
        steps: tuple[Reorder, ...],
        multiple: int,
    ) -> None:
        self._description, self.records, self.block_size = description, records, block_size
        self._positions: Indices | None = None
        self.count = len(records)
        self._steps: list[tuple[str, int, int]] = []  # The kind, the value and the input's length.
        for kind, value in steps:
            # An epoch of an endless repeat has the fewest passes that end on a complete batch.
            value = multiple // math.gcd(multiple, self.count) if value is None else value
            self._steps.append((kind, value, self.count))
            if kind in ("take", "repeat"):
                self.count = min(self.count, value) if kind == "take" else self.count * value
        self._position_count = self.count

    @property
    def partition(self) -> SourcePartition:  # type: ignore[override]
        full_count, remainder = divmod(self._position_count, self.block_size)
        if not remainder:
            return SourcePartition(full_count)
        weight = -(-remainder * FULL_BLOCK_WEIGHT // self.block_size)
        return SourcePartition(full_count + 1, last_block_weight=weight)

    def compute_fingerprint(self) -> tuple[str, Any]:
        return self.records.compute_digest(), (self.block_size, self._steps)

    def digest_mtimes(self) -> str:
        return self.records.mtime_digest

    def list_functions(self) -> list[Any]:
        return self.records.list_functions()

    def select_positions(self, positions: Indices) -> RandomAccessReader:
        """Returns a reader whose every block consists of these `positions` of the epoch."""
        reader = copy.copy(self)
        reader._positions = positions
        return reader

    def select_range(self, start: int, stop: int) -> RandomAccessReader:
        return self.select_positions(np.arange(start, stop))

    def read(self, context: BlockContext) -> Table:
        runs = list(self._iterate_record_runs(context))
        counts = [len(indices) for indices, _ in runs]
        return Table.from_records(
            concat_columns([self.records.gather(*run) for run in runs], counts), sum(counts)
        )

    def locate_record(self, context: BlockContext, row_index: int) -> str:
        rows = [
            (index, run_context)
            for indices, run_context in self._iterate_record_runs(context)
            for index in indices.tolist()
        ]
        return f"{self._description}, {self.records.locate_record(*rows[row_index])}"

    def _iterate_record_runs(self, context: BlockContext) -> Iterator[tuple[Indices, BlockContext]]:
        """Yields the block's record indices in runs of one epoch, with a context of that epoch."""
        start = context.block.index * self.block_size
        positions = self._positions
        if positions is None:
            positions = np.arange(start, min(start + self.block_size, self._position_count))
        for indices, epoch in self._invert_steps(len(self._steps), positions, context.block.epoch):
            yield indices, replace(context, block=context.block._replace(epoch=epoch))

    def _invert_steps(
        self, step_count: int, positions: Indices, epoch: int
    ) -> Iterator[tuple[Indices, int]]:
        """Maps `positions` after the first `step_count` steps to record indices and epochs."""
        if not step_count:
            yield positions, epoch
            return
        kind, value, count = self._steps[step_count - 1]
        if kind == "shuffle":
            positions = hashing.permute_indices(hashing.hash_values(value, epoch), count, positions)
        elif kind == "deal":  # The stored name of a shuffle that is the same in every epoch.
            positions = hashing.permute_indices(hashing.hash_values(value), count, positions)
        if kind != "repeat":
            yield from self._invert_steps(step_count - 1, positions, epoch)
            return
        for run in np.split(positions, np.flatnonzero(np.diff(positions // count)) + 1):
            input_epoch = epoch * value + int(run[0]) // count
            yield from self._invert_steps(step_count - 1, run % count, input_epoch)


@dataclass(frozen=True)
class Range(RandomAccessSource, Records):
    """The source of `range`, whose records are the integers in `values`."""

    values: range

    def describe(self) -> str:
        if self.values.start == 0 and self.values.step == 1:
            return f"range({self.values.stop})"
        return repr(self.values)

    def open_records(self, requirements: Requirements) -> Records:
        return self

    def __len__(self) -> int:
        return len(self.values)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        return self.values.start + indices * self.values.step

    def compute_digest(self) -> str:
        return hashing.digest_bytes(repr(self.values).encode())

    def estimate_record_bytes(self) -> int:
        return 8


@dataclass(frozen=True)
class Items(RandomAccessSource):
    """The source of `from_items`. `items` is a list, or an array with a record in each row."""

    items: Any = field(repr=False)

    def describe(self) -> str:
        return f"from_items({len(self.items)} items)"

    def open_records(self, requirements: Requirements) -> Records:
        return _InMemoryRecords(self.items)


class _InMemoryRecords(Records):
    def __init__(self, items: Any) -> None:
        self._record_count, self._column = len(items), _convert_to_column(items)
        sample = items[:: len(items) // 256 + 1]
        self._record_bytes = sum(map(_estimate_bytes, sample)) // max(len(sample), 1)

    def __len__(self) -> int:
        return self._record_count

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        return _copy_objects(take_rows(self._column, indices))

    def compute_digest(self) -> str:
        return digesting.digest_data(self._column)

    def estimate_record_bytes(self) -> int:
        return self._record_bytes


def _convert_to_column(items: Any) -> Column:
    """Stores dicts with equal keys by field, and compatible arrays as one. The rows stay equal."""
    item_types = {*map(type, items)} if isinstance(items, list) else None
    if item_types == {dict} and len({*map(tuple, items)}) == 1:
        return {name: _convert_to_column([item[name] for item in items]) for name in items[0]}
    if item_types == {np.ndarray}:
        layouts = {(item.dtype, item.ndim, item.shape[1:]) for item in items}
        if len(layouts) == 1 and items[0].ndim and is_numeric(items[0].dtype):
            return ListColumn(compute_offsets(list(map(len, items))), np.concatenate(items))
    return items


def _copy_objects(column: Column) -> Column:
    """Copies the Python objects in `column`. `take_rows` has already copied its arrays."""
    if isinstance(column, dict):
        return {name: _copy_objects(child) for name, child in column.items()}
    return copy_row(column) if isinstance(column, list) else column


def _estimate_bytes(value: Any) -> int:
    """Unlike `sys.getsizeof`, this is the same in all Python releases. A number is one token."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, np.ndarray):
        return value.size * min(value.itemsize, BYTES_PER_TOKEN)
    if isinstance(value, dict | list | tuple):
        return sum(map(_estimate_bytes, value.values() if isinstance(value, dict) else value))
    return BYTES_PER_TOKEN
