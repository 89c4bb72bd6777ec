"""The scheduling state of one job's blocks: one record per block, and its transitions.

A block has a record from its first request until it is computed. The block store then takes over.

    From                         Event                 To
    no record, CRASHED           prefetch_block        PREFETCH
    those two, PREFETCH          require_block         REQUIRED
    PREFETCH                     release_block         no record, or CRASHED if it has crashed
    REQUIRED, PREFETCH           start_blocks          RUNNING
    RUNNING                      complete_block        no record, CRASHED or QUARANTINED
    RUNNING                      requeue_blocks        REQUIRED, PREFETCH, or as for a release
    QUARANTINED                  end_quarantine        no record
    all but RUNNING              clear_requests        no record
"""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from feedline.ordering.windows import BlockId
from feedline.protocol.grpc_options import MAX_ATTEMPTS, MAX_BLOCKS
from feedline.worker.scheduling.block_store import StoredBlock


class BlockState(StrEnum):
    """Where a block that is not stored is in its scheduling."""

    PREFETCH = auto()  # Queued for when there is an idle process and capacity in the store.
    REQUIRED = auto()  # Queued, and a call waits for it.
    RUNNING = auto()  # Assigned to a compute process.
    CRASHED = auto()  # Not queued. The record only retains `crash_count` for the next request.
    QUARANTINED = auto()  # Crashed MAX_ATTEMPTS times. Requests get `failure` without a retry.


@dataclass(eq=False, slots=True)
class BlockRecord:
    """The scheduling state of one block. Only BlockTable modifies it.

    Attributes:
        state: The current state.
        future: Resolves to the block. Always set in REQUIRED, and in RUNNING if a call waits.
        is_released: Whether a host released it since its last request. Only true in RUNNING.
        crash_count: The number of consecutive attempts that ended in a transient failure.
        failure: The result of the last attempt. Only set in QUARANTINED.
    """

    state: BlockState
    future: asyncio.Future[StoredBlock] | None = None
    is_released: bool = False
    crash_count: int = 0
    failure: StoredBlock | None = None


class BlockTable:
    """The records of one job's blocks. It does no I/O and reads no clock.

    Attributes:
        records: Every record, by block ID. Read-only.
        by_state: An index of `records` by state, in queue order. Read-only.
    """

    def __init__(self) -> None:
        self.records: dict[BlockId, BlockRecord] = {}
        self.by_state = {state: OrderedDict[BlockId, BlockRecord]() for state in BlockState}

    def count_blocks(self, state: BlockState) -> int:
        """Returns the number of blocks in `state`."""
        return len(self.by_state[state])

    def get_future(self, block_id: BlockId) -> asyncio.Future[StoredBlock] | None:
        """Returns the future of `block_id`, or None if no call waits for it."""
        record = self.records.get(block_id)
        return None if record is None else record.future

    def require_block(self, block_id: BlockId) -> asyncio.Future[StoredBlock]:
        """Queues `block_id` ahead of all prefetches, unless it is running or quarantined.

        Returns:
            A future for the block, which all callers share.
        """
        record = self.records.get(block_id) or self._add_record(block_id, BlockState.REQUIRED)
        if record.failure is not None:
            return make_resolved_future(record.failure)
        if record.state in (BlockState.PREFETCH, BlockState.CRASHED):
            self._set_state(block_id, BlockState.REQUIRED)
        record.is_released = False
        if record.future is None:
            record.future = asyncio.get_running_loop().create_future()
        return record.future

    def prefetch_block(self, block_id: BlockId) -> StoredBlock | None:
        """Queues `block_id`, unless it is already scheduled or MAX_BLOCKS prefetches are queued.

        Returns:
            The block's failure if it is quarantined, and otherwise None.
        """
        record = self.records.get(block_id)
        if record is not None and record.state is not BlockState.CRASHED:
            record.is_released = False
            return record.failure
        if self.count_blocks(BlockState.PREFETCH) < MAX_BLOCKS:
            if record is None:
                self._add_record(block_id, BlockState.PREFETCH)
            else:
                self._set_state(block_id, BlockState.PREFETCH)
        return None

    def release_block(self, block_id: BlockId) -> None:
        """Cancels the prefetch of `block_id`. If it is required, another host may wait for it."""
        if (record := self.records.get(block_id)) is None:
            return
        if record.state is BlockState.PREFETCH:
            self._unschedule_block(block_id)
        elif record.state is BlockState.RUNNING:
            record.is_released = True

    def start_blocks(self, count: int) -> list[BlockId]:
        """Moves the first `count` queued blocks to RUNNING, required ones first, and lists them."""
        required, prefetch = self.by_state[BlockState.REQUIRED], self.by_state[BlockState.PREFETCH]
        block_ids = []
        for _ in range(count):
            block_ids.append(next(iter(required or prefetch)))
            self._set_state(block_ids[-1], BlockState.RUNNING)
        return block_ids

    def complete_block(self, block_id: BlockId, block: StoredBlock) -> BlockState | None:
        """Resolves the future of the running block `block_id` to `block`, which may be a failure.

        Returns:
            The block's new state, or None if it no longer has a record.
        """
        record = self.records[block_id]
        if record.future is not None:
            record.future.set_result(block)
        record.future, record.is_released = None, False
        record.crash_count = record.crash_count + 1 if block.has_transient_failure else 0
        if record.crash_count >= MAX_ATTEMPTS:
            record.failure = block
            self._set_state(block_id, BlockState.QUARANTINED)
        else:
            self._unschedule_block(block_id)
        return record.state if block_id in self.records else None

    def requeue_blocks(self, block_ids: Sequence[BlockId], *, only_required: bool) -> None:
        """Returns running blocks that were not computed to the front of their queues, in order.

        Args:
            block_ids: The blocks. Released ones are unscheduled, unless a call waits for them.
            only_required: Whether to unschedule all blocks for which no call waits.
        """
        for block_id in reversed(block_ids):
            record = self.records[block_id]
            is_obsolete, record.is_released = only_required or record.is_released, False
            if record.future is None and is_obsolete:
                self._unschedule_block(block_id)
                continue
            state = BlockState.PREFETCH if record.future is None else BlockState.REQUIRED
            self._set_state(block_id, state)
            self.by_state[state].move_to_end(block_id, last=False)

    def end_quarantine(self, block_id: BlockId) -> None:
        """Lets the next request for `block_id` compute it again, if it is quarantined."""
        if block_id in self.by_state[BlockState.QUARANTINED]:
            self._remove_record(block_id)

    def clear_requests(self) -> None:
        """Forgets all requests and crashes. Futures stay pending, so no call may be waiting."""
        for block_id, record in list(self.records.items()):
            if record.state is BlockState.RUNNING:
                record.future, record.crash_count = None, 0
            else:
                self._remove_record(block_id)

    def _unschedule_block(self, block_id: BlockId) -> None:
        if not self.records[block_id].crash_count:
            self._remove_record(block_id)
            return
        crashed = self.by_state[BlockState.CRASHED]
        if len(crashed) >= MAX_BLOCKS:  # Another worker has long since computed the oldest.
            self._remove_record(next(iter(crashed)))
        self._set_state(block_id, BlockState.CRASHED)

    # Only these three methods add to or remove from the index.

    def _add_record(self, block_id: BlockId, state: BlockState) -> BlockRecord:
        record = self.records[block_id] = self.by_state[state][block_id] = BlockRecord(state)
        return record

    def _set_state(self, block_id: BlockId, state: BlockState) -> None:
        record = self.records[block_id]
        self.by_state[state][block_id] = self.by_state[record.state].pop(block_id)
        record.state = state

    def _remove_record(self, block_id: BlockId) -> None:
        del self.by_state[self.records.pop(block_id).state][block_id]


class AwaitedBlocks:
    """A view of `table` that contains the IDs of the blocks for which a call waits."""

    def __init__(self, table: BlockTable) -> None:
        self._table = table

    def __contains__(self, block_id: BlockId) -> bool:
        return self._table.get_future(block_id) is not None


def make_resolved_future(block: StoredBlock) -> asyncio.Future[StoredBlock]:
    """Returns a future whose result is already `block`."""
    future: asyncio.Future[StoredBlock] = asyncio.get_running_loop().create_future()
    future.set_result(block)
    return future
