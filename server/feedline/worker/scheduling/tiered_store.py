"""Decides whether a computed block is stored in memory, spilled to disk, or dropped."""

import asyncio
import logging
import time
from pathlib import Path

from feedline.ordering.windows import BlockId
from feedline.worker.scheduling.block_store import BlockStore, StoredBlock
from feedline.worker.scheduling.job_queue import JobQueue
from feedline.worker.scheduling.spill import spill_block

# How long a job spills after one of its blocks was evicted too early.
_SPILL_SECONDS = 600.0

log = logging.getLogger(__name__)


class TieredStore:
    """A block store in memory, and one on disk for jobs whose shuffle window exceeds the first.

    Args:
        memory: The store for blocks in memory.
        disk: The store for spilled blocks.
        spill_directory: Where the files of spilled blocks are created.
    """

    def __init__(self, memory: BlockStore, disk: BlockStore, spill_directory: Path) -> None:
        self.memory, self._disk, self._spill_directory = memory, disk, spill_directory

    def get_block(self, job: JobQueue, block_id: BlockId) -> StoredBlock | None:
        """Returns the block `block_id` of `job` from either tier, or None."""
        key = (job.key, block_id)
        return self.memory.get_block(key) or self._disk.get_block(key)

    def record_miss(self, job: JobQueue, block_id: BlockId) -> None:
        """Makes `job` spill if its required block `block_id` was evicted before it was sent.

        Otherwise its shuffle window could be computed again for every fetch.
        """
        if self.memory.was_evicted((job.key, block_id)):
            job.spill_deadline = time.monotonic() + _SPILL_SECONDS

    async def put_block(self, job: JobQueue, block_id: BlockId, block: StoredBlock) -> None:
        """Stores `block` as `block_id` of `job`. If it does not fit, only an awaited one stays."""
        key = (job.key, block_id)
        if self.memory.has_capacity(job.key, block.size):
            self.memory.put_block(key, block)
            return
        if job.blocks.get_future(block_id) is None:
            return
        if time.monotonic() < job.spill_deadline and self._disk.has_capacity(job.key, block.size):
            try:
                spilled_block = await asyncio.to_thread(
                    spill_block, block, self._spill_directory, self._disk.limit
                )
            except OSError as error:
                log.warning("A block fits neither the store nor the scratch directory: %s", error)
            else:
                self._disk.put_block(key, spilled_block)
                return
        self.memory.put_block(key, block)

    def record_sent_rows(self, job: JobQueue, block_id: BlockId, row_count: int) -> bool:
        """Returns whether sending `row_count` rows made `block_id` of `job` evictable."""
        key = (job.key, block_id)
        was_in_memory = self.memory.record_sent_rows(key, row_count)
        return self._disk.record_sent_rows(key, row_count) or was_in_memory

    def mark_evictable(self, job: JobQueue, block_id: BlockId) -> None:
        """Lets the block `block_id` of `job` be evicted, if it is stored."""
        self.memory.mark_evictable((job.key, block_id))
        self._disk.mark_evictable((job.key, block_id))

    def expire_blocks(self) -> None:
        """Calls `BlockStore.expire_blocks` on both tiers."""
        self.memory.expire_blocks()
        self._disk.expire_blocks()

    def discard_job(self, job: JobQueue) -> None:
        """Removes all blocks of `job`."""
        self.memory.discard_job(job.key)
        self._disk.discard_job(job.key)
