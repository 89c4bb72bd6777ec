"""The computed blocks that a worker stores, bounded in bytes."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import LEASE_SECONDS
from feedline.protocol.schema import Slot

BlockKey = tuple[str, BlockId]  # A job's key, and the ID of one of its blocks.

# What a block costs besides its arrays, so that empty and failed blocks are bounded too.
_OVERHEAD_BYTES = 4096
_MAX_HISTORY_KEYS = 4096
# Evictable blocks are limited to the store's size divided by this, until a host requests one that
# was dropped. Reusing their memory is faster than faulting in new pages.
_EVICTABLE_DIVISOR = 16


@dataclass(eq=False)
class StoredBlock:
    """A computed block, or the failure to compute it.

    Attributes:
        manifest: Describes the rows, or holds the failure.
        slots: The columns. Empty for a failure.
        unsent_rows: The number of rows that no host has fetched yet.
        size: The number of bytes that it counts for in a store.
        last_access: When it was last requested, by its job's clock.
    """

    manifest: pb.Manifest
    slots: list[Slot]
    unsent_rows: int = field(init=False)
    size: int = field(init=False)
    last_access: float = 0

    def __post_init__(self) -> None:
        self.unsent_rows = len(self.slots[0]) if self.slots else 0
        self.size = _OVERHEAD_BYTES + sum(slot.nbytes for slot in self.slots)

    @property
    def has_transient_failure(self) -> bool:
        """Whether it failed in a way that another attempt may not, such as a process crash."""
        return self.manifest.failure.kind == pb.Failure.TRANSIENT


@dataclass(eq=False)
class _JobBlocks:
    """A job's blocks in use, oldest first."""

    blocks: dict[BlockId, StoredBlock] = field(default_factory=dict)
    total_bytes: int = 0
    # It advances only while rows are fetched, so that no block expires while a trainer pauses.
    clock: float = 0
    last_fetch_time: float = field(default_factory=time.monotonic)


class BlockStore:
    """Blocks by key, with a fair share of `limit` bytes for each job.

    A block is *in use* until all its rows are sent, or it is released or expires. It is then
    *evictable*: retained for slower hosts and replicas, and evicted first. A fetch holds its own
    reference to the block that it sends, so eviction does not affect it. One job may fill the
    store, but is evicted down to an equal share when others need capacity.

    Attributes:
        limit: The capacity in bytes.
        total_bytes: The size of all blocks.
        bytes_in_use: The size of the blocks in use.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total_bytes = self.bytes_in_use = 0
        self._jobs: dict[str, _JobBlocks] = {}
        self._evictable: OrderedDict[BlockKey, StoredBlock] = OrderedDict()
        self._evictable_limit = limit // _EVICTABLE_DIVISOR
        self._evicted_keys: OrderedDict[BlockKey, None] = OrderedDict()  # Evicted while in use.
        self._dropped_keys: OrderedDict[BlockKey, None] = OrderedDict()  # Over `_evictable_limit`.

    def get_block(self, key: BlockKey) -> StoredBlock | None:
        """Returns the block at `key`, or None. One with unsent rows is in use afterwards."""
        if (block := self._find_block_in_use(key)) is not None:
            block.last_access = self._jobs[key[0]].clock
        elif (block := self._evictable.get(key)) is not None:
            self._evictable.move_to_end(key)
            if block.unsent_rows > 0:
                self._mark_in_use(key, self._evictable.pop(key))
        elif key in self._dropped_keys:
            self._evictable_limit = self.limit
        return block

    def get_blocks_in_use(self, job_key: str, block_ids: list[BlockId]) -> list[StoredBlock | None]:
        """Returns the block of `job_key` for each of `block_ids`, or None if it is not in use."""
        job = self._jobs.get(job_key) or _JobBlocks()
        blocks = list(map(job.blocks.get, block_ids))
        for block in filter(None, blocks):
            block.last_access = job.clock
        return blocks

    def was_evicted(self, key: BlockKey) -> bool:
        """Returns whether the block at `key` was recently evicted while it was in use."""
        return key in self._evicted_keys

    def has_capacity(self, job_key: str, size: int) -> bool:
        """Returns whether `size` bytes fit beside the blocks in use, or in `job_key`'s share."""
        if self.bytes_in_use + size <= self.limit:
            return True
        job_bytes = self._jobs[job_key].total_bytes if job_key in self._jobs else 0
        return (job_bytes + size) * len({job_key, *self._jobs}) <= self.limit

    def put_block(self, key: BlockKey, block: StoredBlock) -> None:
        """Adds `block` at the new `key`, evicting as needed. One over the limit is stored alone."""
        while self.total_bytes - self.bytes_in_use > self._evictable_limit:
            dropped_key, dropped_block = self._evictable.popitem(last=False)
            self.total_bytes -= dropped_block.size
            _append_to_history(self._dropped_keys, dropped_key)
        while self.total_bytes + block.size > self.limit and (self._evictable or self._jobs):
            if not self._evictable:
                self._evict_from_largest_job(key[0])
            self.total_bytes -= self._evictable.popitem(last=False)[1].size
        self.total_bytes += block.size
        self._mark_in_use(key, block)
        if block.unsent_rows <= 0:
            self.mark_evictable(key)

    def record_sent_rows(self, key: BlockKey, row_count: int) -> bool:
        """Returns whether these `row_count` rows were the last of the block in use at `key`."""
        if (block := self._find_block_in_use(key)) is None:
            return False
        job, now = self._jobs[key[0]], time.monotonic()
        job.clock += min(now - job.last_fetch_time, 1)
        job.last_fetch_time = now
        block.unsent_rows -= row_count
        if block.unsent_rows <= 0:
            self.mark_evictable(key)
        return block.unsent_rows <= 0

    def mark_evictable(self, key: BlockKey) -> None:
        """Makes the block at `key` evictable, if it is in use."""
        if (block := self._find_block_in_use(key)) is not None:
            job_key, block_id = key
            job = self._jobs[job_key]
            self._evictable[key] = job.blocks.pop(block_id)
            job.total_bytes -= block.size
            self.bytes_in_use -= block.size
            if not job.blocks:
                del self._jobs[job_key]

    def expire_blocks(self) -> None:
        """Makes blocks evictable whose remaining rows no host requests, as after a failover."""
        for job_key, job in list(self._jobs.items()):
            cutoff = job.clock - LEASE_SECONDS
            expired_ids = [
                block_id for block_id, block in job.blocks.items() if block.last_access < cutoff
            ]
            for block_id in expired_ids:
                self.mark_evictable((job_key, block_id))

    def discard_job(self, job_key: str) -> None:
        """Removes all blocks of `job_key`."""
        if job_key in self._jobs:
            for block_id in list(self._jobs[job_key].blocks):
                self.mark_evictable((job_key, block_id))
        for key in [key for key in self._evictable if key[0] == job_key]:
            self.total_bytes -= self._evictable.pop(key).size

    def _find_block_in_use(self, key: BlockKey) -> StoredBlock | None:
        job = self._jobs.get(key[0])
        return None if job is None else job.blocks.get(key[1])

    def _mark_in_use(self, key: BlockKey, block: StoredBlock) -> None:
        job_key, block_id = key
        job = self._jobs.get(job_key) or self._jobs.setdefault(job_key, _JobBlocks())
        job.blocks[block_id], block.last_access = block, job.clock
        job.total_bytes += block.size
        self.bytes_in_use += block.size

    def _evict_from_largest_job(self, requesting_job_key: str) -> None:
        job_key = max(self._jobs, key=lambda job_key: self._jobs[job_key].total_bytes)
        blocks = self._jobs[job_key].blocks
        # The requesting job is advancing past its oldest block. Another job needs its newest last.
        block_id = next(iter(blocks) if job_key == requesting_job_key else reversed(blocks))
        self.mark_evictable((job_key, block_id))
        _append_to_history(self._evicted_keys, (job_key, block_id))


def _append_to_history(history: OrderedDict[BlockKey, None], key: BlockKey) -> None:
    history[key] = None
    if len(history) > _MAX_HISTORY_KEYS:
        history.popitem(last=False)
