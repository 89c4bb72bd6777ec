"""Sources whose records come from a user's code."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Reader, Requirements, Source, describe_function
from feedline.core.row_copies import copy_row
from feedline.core.table import Column, Table
from feedline.core.tracebacks import format_user_traceback
from feedline.ordering.windows import SourcePartition
from feedline.protocol.errors import PipelineError, WorkerError
from feedline.sources.base.random_access import RandomAccessSource, Records

MAX_SHARD_RECORDS = 10_000_000


def wrap_user_error(location: str, error: Exception) -> Exception:
    """Returns the error to raise for `error` in a user's code at `location`.

    A connection failure or a timeout becomes a WorkerError, so that the block is retried.
    """
    error_type = WorkerError if isinstance(error, ConnectionError | TimeoutError) else PipelineError
    return error_type(
        f"{location} failed: {type(error).__name__}: {error}.{format_user_traceback(error)}"
    )


def is_grain_dataset(value: Any) -> bool:
    """Returns whether `value` has the interface of a Grain data set."""
    return hasattr(value, "to_iter_dataset") and hasattr(value, "parents")


@dataclass(frozen=True)
class Dataset(RandomAccessSource, Records):
    """Any object with __len__ and __getitem__. It counts as code, so its state is in the build."""

    uses_global_generators = True
    dataset: Any = field(repr=False)

    def describe(self) -> str:
        return f"from_items({type(self.dataset).__name__})"

    @cached_property
    def is_sparse(self) -> bool:
        """Whether it is a Grain data set with a filter, whose removed rows are None by index."""
        pending = [self.dataset] if is_grain_dataset(self.dataset) else []
        while pending and not type(pending[-1]).__name__.startswith("Filter"):
            pending += pending.pop().parents
        return bool(pending)

    def open_records(self, requirements: Requirements) -> Records:
        return self

    def __len__(self) -> int:
        return len(self.dataset)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        rows = []
        for index in indices.tolist():
            try:
                rows.append(copy_row(self.dataset[index]))
            except Exception as error:
                raise wrap_user_error(f"{self.describe()}, record {index},", error) from error
            if rows[-1] is None and is_grain_dataset(self.dataset) and not self.is_sparse:
                raise PipelineError(
                    f"{self.describe()}, record {index}, is None, which Grain takes for a row to "
                    "leave out. Leave it out with the data set's filter method instead."
                )
        return rows

    def compute_digest(self) -> str:
        return f"{len(self)} items"

    def estimate_record_bytes(self) -> None:
        return None

    def list_functions(self) -> list[Any]:
        return [self.dataset]


@dataclass(frozen=True)
class Shards(Source):
    """The arguments of `from_shards` or `from_reader`."""

    uses_global_generators = True
    fn: Callable[..., Iterable[Any]]
    count: int | None  # None for a reader, which takes no arguments.

    def describe(self) -> str:
        if self.count is None:
            return f"from_reader({describe_function(self.fn)})"
        return f"from_shards({describe_function(self.fn)}, {self.count})"

    def open(self, requirements: Requirements) -> Reader:
        return ShardReader(self)


class ShardReader(Reader):
    """Each shard is one block, and one group."""

    def __init__(self, source: Shards) -> None:
        self._source = source
        count = 1 if source.count is None else source.count
        self.partition = SourcePartition(count, (1,) * count)

    def compute_fingerprint(self) -> tuple[str, Any]:
        return f"{self.partition.block_count} shards", None

    def list_functions(self) -> list[Any]:
        return [self._source.fn]

    def read(self, context: BlockContext) -> Table:
        arguments = () if self._source.count is None else (context.block.index, context.block.epoch)
        rows = []
        try:
            # Copied at once, because a generator may fill the same dict or array again.
            for row in itertools.islice(self._source.fn(*arguments), MAX_SHARD_RECORDS + 1):
                rows.append(copy_row(row))
        except Exception as error:
            raise wrap_user_error(f"{self.locate_record(context, len(rows))},", error) from error
        if len(rows) > MAX_SHARD_RECORDS:
            raise PipelineError(
                f"{self.locate_record(context, MAX_SHARD_RECORDS)} is past the limit of a shard, "
                "which is held in memory. Use from_shards with more shards, and repeat() for "
                "endless data."
            )
        return Table.from_records(rows, len(rows))

    def locate_record(self, context: BlockContext, record: int) -> str:
        return f"{self._source.describe()}, shard {context.block.index}, record {record}"
