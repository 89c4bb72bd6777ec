"""zip: tuples of the rows of several plans, until the shortest ends.

The inputs determine which records make up a block. If all have random access, so has the zip. If
one is small, the zip is materialized as one block. Otherwise each block is the same range of
records in every input.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext, Reader, Requirements, is_index_preserving
from feedline.core.table import Column, Table
from feedline.execution.cached_chain import CachedChain
from feedline.execution.program import Program
from feedline.ordering.nodes import Order, Scan
from feedline.ordering.windows import SourcePartition
from feedline.planner.composite_sources import (
    CompositeRecords,
    RandomAccessComposite,
    is_random_access,
)
from feedline.planner.logical_plan import CompositeSource
from feedline.planner.materialized_source import MaterializedReader, is_small
from feedline.planner.nested_programs import NestedPrograms, NestedReader
from feedline.protocol.errors import PipelineError
from feedline.sources.base.random_access import Records

_UNALIGNED_MESSAGE = (
    "zip cannot pair the rows of streams of many blocks whose sizes are unknown. Zip sources "
    "such as from_items or read_parquet, before any filter, batch or shuffle of files. Or make "
    "the pairs with map, or with from_shards."
)


def make_zip_source(trees: tuple[Order, ...]) -> CompositeSource:
    """Returns the source that zips `trees`. Raises PipelineError if all of them are endless."""
    if all(map(is_random_access, trees)):
        return _RandomAccessZip(trees)
    if all(tree.is_endless for tree in trees):
        raise PipelineError(f"{_UNALIGNED_MESSAGE} Write repeat after zip.")
    return _SequentialZip(trees)


def _zip_rows(inputs: NestedPrograms, selections: list[Reader], context: BlockContext) -> Table:
    """Returns tuples of the rows of `inputs` for `selections`, which have equal record counts."""
    tables = [
        inputs.compute_rows(index, selection, context) for index, selection in enumerate(selections)
    ]
    return Table.from_records(tuple(table.data for table in tables), len(tables[0]))


def _locate_zipped_record(selections: list[Reader], context: BlockContext, record: int) -> str:
    return " with ".join(selection.locate_record(context, record) for selection in selections)


@dataclass(frozen=True)
class _RandomAccessZip(RandomAccessComposite):
    trees: tuple[Order, ...]

    def describe(self) -> str:
        return f"zip({len(self.trees)} inputs)"

    def open_records(self, requirements: Requirements) -> Records:
        return _ZippedRecords(self.trees)


class _ZippedRecords(CompositeRecords):
    def __len__(self) -> int:
        return min(reader.count for reader in self.readers)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        return _zip_rows(self.inputs, self._select_records(indices), context).data

    def locate_record(self, index: int, context: BlockContext) -> str:
        return _locate_zipped_record(self._select_records(np.array([index])), context, 0)

    def _select_records(self, indices: Indices) -> list[Reader]:
        return [reader.select_positions(indices) for reader in self.readers]


@dataclass(frozen=True)
class _SequentialZip(CompositeSource):
    trees: tuple[Order, ...]

    def describe(self) -> str:
        return "zip(...)"

    def open(self, requirements: Requirements) -> Reader:
        inputs = NestedPrograms(self.trees)
        if any(map(is_small, inputs.programs)):
            return MaterializedReader(inputs)
        if all(map(_supports_ranges, inputs.programs)):
            return _AlignedZipReader(inputs, requirements.record_multiple)
        raise PipelineError(_UNALIGNED_MESSAGE)


def _supports_ranges(program: Program) -> bool:
    """Returns whether a range of the rows of `program` can be computed from that of records."""
    match program.order, program.chains:
        case Scan(seed=None), [chain] if not isinstance(chain, CachedChain):
            return chain.reader.count is not None and is_index_preserving(chain.operators)
    return False


class _AlignedZipReader(NestedReader):
    """Each block is the same range of records in every input."""

    count: int

    def __init__(self, inputs: NestedPrograms, record_multiple: int) -> None:
        super().__init__(inputs)
        self._readers = [program.chains[0].reader for program in inputs.programs]
        self.count = min(reader.count or 0 for reader in self._readers)
        min_block_size = min(
            -(-(reader.count or 0) // reader.partition.block_count) for reader in self._readers
        )
        self._block_size = -(-min_block_size // record_multiple) * record_multiple
        self.partition = SourcePartition(-(-self.count // self._block_size))

    def compute_fingerprint(self) -> tuple[str, Any]:
        data_digest, settings = super().compute_fingerprint()
        return data_digest, (settings, self._block_size)

    def read(self, context: BlockContext) -> Table:
        return _zip_rows(self.inputs, self._select_records(context), context)

    def locate_record(self, context: BlockContext, record: int) -> str:
        return _locate_zipped_record(self._select_records(context), context, record)

    def _select_records(self, context: BlockContext) -> list[Reader]:
        start = context.block.index * self._block_size
        stop = min(start + self._block_size, self.count)
        return [reader.select_range(start, stop) for reader in self._readers]
