"""Turns the order into steps: for each global batch, the refs of its rows."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from feedline.client.prefetch.manifest_fetcher import ManifestFetcher
from feedline.common.hashing import Indices
from feedline.ordering.block_index import ROW_BITS, BlockIndex, BlockNotReadyError, ComputedBlock
from feedline.ordering.buckets import Shape
from feedline.ordering.nodes import Cursor, OrderContext, list_upcoming_windows
from feedline.ordering.plan import Plan
from feedline.ordering.windows import BlockDescriptor
from feedline.protocol.errors import PipelineError


class Step(NamedTuple):
    """One global batch, before its rows are fetched."""

    refs: Indices  # Empty at the end of the stream.
    shape: Shape
    cursor: Cursor  # The position after the step.
    drops: list[tuple[str, int]]  # The reason and count of rows dropped since the previous step.


class BatchingConfig(NamedTuple):
    """The settings that determine a stream's steps."""

    plan: Plan
    batch_size: int | None  # None if each element of the pipeline is one whole batch.
    drop_last: bool
    # The 64-bit fields that devices will store in 32 bits, with their dtype there.
    narrowed_dtypes: Mapping[str, str]


def get_batch_shapes(plan: Plan, batch_size: int | None) -> list[Shape]:
    """Returns the shapes that the batches of `plan` can have with the loader's `batch_size`.

    Raises:
        ValueError: If `batch_size` is not None although the pipeline makes its own batches.
    """
    if batch_size is None:
        return plan.order.shapes or list(plan.block_shapes)
    if plan.order.shapes:
        raise ValueError(
            f"batch_size is {batch_size}, but the pipeline ends by making batches itself. Give "
            "batch_size=None, or remove the pipeline's last batch."
        )
    return [(batch_size, None)]


class StepPlanner:
    """Computes consecutive steps. Every host gets the same steps, and any error at the same step.

    It is the `BlockProvider` of its block index, and belongs to one thread.

    Args:
        batching: The plan and the batch settings.
        cursor: The position before the first step.
        manifest_fetcher: Supplies the blocks' manifests.
        timeout: The maximum seconds to wait for one window's manifests, or None for no limit.

    Attributes:
        block_index: Resolves the steps' refs to blocks and rows.
        max_ragged_bytes_per_row: The maximum over the manifests that have been loaded.
    """

    def __init__(
        self,
        batching: BatchingConfig,
        cursor: Cursor,
        manifest_fetcher: ManifestFetcher,
        timeout: float | None = None,
    ) -> None:
        self._batching, self._order = batching, batching.plan.order
        self._cursor, self._manifest_fetcher, self._timeout = cursor, manifest_fetcher, timeout
        self._may_wait = False
        self.block_index = BlockIndex(batching.plan.partitions, self)
        self.max_ragged_bytes_per_row = 0

    def plan_next_step(self, may_wait: bool) -> Step:
        """Returns the next step, and advances past it. After an error, the position is unchanged.

        Args:
            may_wait: Whether to wait for manifests that have not arrived.

        Raises:
            BlockNotReadyError: If a manifest is missing and `may_wait` is False.
            TimeoutError: If a wait exceeds the planner's timeout.
            FeedlineError: If a block has failed, or has a value that its device dtype cannot hold.
        """
        self._may_wait = may_wait
        batch_size, cursor = self._batching.batch_size, self._cursor
        context = OrderContext(self.block_index, [])
        while True:
            refs, cursor = self._order.take(context, cursor, batch_size or 1)
            shape: Shape = (batch_size or 0, None)
            if not len(refs):
                break
            if batch_size is None:
                refs, shape = self._expand_whole_batch(refs)
            if len(refs) >= (shape[0] if self._batching.drop_last else 1):
                break
            if len(refs):
                context.drops.append(("drop_last", len(refs)))
        self._cursor = cursor
        return Step(refs, shape, cursor, context.drops)

    def advance_lookahead(self) -> None:
        """Passes the windows after the current position to the manifest fetcher."""
        self._manifest_fetcher.advance_lookahead(
            list_upcoming_windows(self._order, self.block_index, self._cursor)
        )

    def load_blocks(self, descriptors: list[BlockDescriptor]) -> list[ComputedBlock]:
        """Implements `BlockProvider`, with the errors of `plan_next_step`."""
        if not self._manifest_fetcher.has_manifests(descriptors):
            if not self._may_wait:
                raise BlockNotReadyError
            self.advance_lookahead()
        blocks = self._manifest_fetcher.get_blocks(descriptors, self._timeout)
        narrowed_dtypes = self._batching.narrowed_dtypes
        for block in blocks:
            manifest = block.manifest
            self.max_ragged_bytes_per_row = max(
                self.max_ragged_bytes_per_row, manifest.ragged_bytes_per_row
            )
            if overflowing_fields := manifest.wide_values.keys() & narrowed_dtypes.keys():
                name = min(overflowing_fields)
                raise PipelineError(
                    f"Field {name!r} holds {manifest.wide_values[name]}, which JAX would silently "
                    f"wrap to {narrowed_dtypes[name]}. Drop the field, split it into two, or turn "
                    "on jax_enable_x64."
                )
        return blocks

    def _expand_whole_batch(self, elements: Indices) -> tuple[Indices, Shape]:
        """Returns the row refs and the shape of the batch that is the only one of `elements`."""
        if elements.dtype == object:
            batch = elements[0]
            return batch.rows, (batch.size, batch.width)
        ref = int(elements[0])
        block, batch_index = self.block_index.locate_ref(ref)
        row_counts = block.manifest.batch_row_counts
        first_ref = (ref >> ROW_BITS << ROW_BITS) + sum(row_counts[:batch_index])
        shape = self._batching.plan.block_shapes[block.manifest.batch_shape_indices[batch_index]]
        return np.arange(first_ref, first_ref + row_counts[batch_index]), shape
