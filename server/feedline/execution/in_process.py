"""Runs a pipeline in the calling process, with the same blocks and order as on workers."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from feedline.core.interfaces import BlockContext
from feedline.core.thread_limits import limit_to_one_thread
from feedline.execution import bucket_fitting
from feedline.execution.program import Program
from feedline.operators.collate import collate_rows
from feedline.ordering.block_index import (
    BlockIndex,
    BlockNotReadyError,
    ComputedBlock,
    flatten_refs,
)
from feedline.ordering.nodes import OrderContext
from feedline.ordering.windows import BlockDescriptor
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Array
from feedline.storage.scratch_cache import ScratchCache

# A shuffle spreads rows over many blocks, and each visit to a block has a fixed cost.
_TARGET_CHUNK_ROWS = 1024


class InProcessRun:
    """One pass over a program's stream, which provides the blocks for its own BlockIndex.

    Args:
        program: The opened pipeline. The constructor fits its bucket widths.
        scratch: The cache for the sources' temporary files.
        epoch: The epoch at which the order starts.
        limit_threads: Whether numerical libraries have one thread while a block is computed.
    """

    def __init__(
        self,
        program: Program,
        scratch: ScratchCache,
        epoch: int = 0,
        *,
        limit_threads: bool = False,
    ) -> None:
        self._thread_limit = limit_to_one_thread if limit_threads else nullcontext
        with self._thread_limit():  # Fitting computes blocks.
            self._program = bucket_fitting.apply_widths(
                program, bucket_fitting.fit_widths(program, scratch)
            )
        self._scratch, self._epoch = scratch, epoch
        self._may_compute = False
        self.block_index = BlockIndex(program.partitions, self)
        self.drops: Counter[str] = Counter()

    def iterate_elements(self) -> Iterator[Array]:
        """Yields arrays of row refs or batches. A block is computed when the next one needs it."""
        order = self._program.order
        cursor, element_count = order.make_start_cursor(), 1
        while True:
            self._may_compute = element_count == 1
            context = OrderContext(self.block_index, [], self._epoch)
            try:
                elements, cursor = order.take(context, cursor, element_count)
            except BlockNotReadyError:
                element_count //= 2
                continue
            for reason, dropped in context.drops:
                self.drops[reason] += dropped
            if not len(elements):
                return
            yield elements
            self.block_index.release()
            element_count = max(
                min(
                    2 * element_count,
                    element_count * _TARGET_CHUNK_ROWS // len(flatten_refs(elements)),
                ),
                1,
            )

    def resolve_rows(self, elements: Array) -> Iterator[Any]:
        """Returns the rows or batches of `elements`, the latest array from `iterate_elements`."""
        refs = flatten_refs(elements)
        rows = [None] * len(refs)
        for block, row_indices, output_indices in self.block_index.group_by_block(refs):
            for output_index, row in zip(
                output_indices.tolist(), block.owner.take(row_indices).to_rows(), strict=True
            ):
                rows[output_index] = row
        return _regroup_rows(elements, iter(rows))

    def load_blocks(self, descriptors: list[BlockDescriptor]) -> list[ComputedBlock]:
        """Computes and returns the blocks of `descriptors`.

        Raises:
            BlockNotReadyError: The order is reading ahead of the next element.
        """
        if not self._may_compute:
            raise BlockNotReadyError
        blocks = []
        for descriptor in descriptors:
            context = BlockContext(descriptor.id, self._scratch)
            with self._thread_limit():
                table = self._program.chains[descriptor.id.source].compute(context)
            manifest = pb.Manifest(
                element_count=len(table), drops=+context.drops, lengths=context.lengths
            )
            blocks.append(ComputedBlock(descriptor, manifest, table))
        return blocks


def _regroup_rows(elements: Array, rows: Iterator[Any]) -> Iterator[Any]:
    """Yields `rows`, which are those of `flatten_refs(elements)`, grouped into their batches."""
    if elements.dtype != object:
        yield from islice(rows, len(elements))
        return
    for batch in elements:
        members = list(_regroup_rows(batch.rows, rows))
        yield collate_rows(members, batch.width) if batch.collate else members


def iterate_rows(program: Program) -> Iterator[Any]:
    """Yields the elements of `program`. Its errors are those of `OpenChain.compute`."""
    with tempfile.TemporaryDirectory(prefix="feedline-") as directory:
        # No built-in operator's result depends on a thread count.
        has_functions = any(chain.list_functions() for chain in program.chains)
        run = InProcessRun(program, ScratchCache(Path(directory)), limit_threads=has_functions)
        for elements in run.iterate_elements():
            yield from run.resolve_rows(elements)
