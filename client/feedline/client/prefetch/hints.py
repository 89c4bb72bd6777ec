"""Sends workers prefetch hints for blocks beyond those whose manifests hosts request.

Two cases need hints. A window reads from few groups, so a large worker pool is busy only if it
works on later rounds. And a group's first block may decompress a whole file, so it must start well
before the others. No manifest is needed yet, so each worker gets its hints from one host only.

Positions and distances count blocks of the stream. A rotation is the distance within which every
worker is assigned a group.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from feedline.client.batching.host_rows import HostRows
from feedline.cluster.assignments import HINT_TIMEOUT_SECONDS, RequestedBlock, list_block_messages
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.worker_pool import WorkerPool
from feedline.ordering.windows import FAN_IN, GROUP_BLOCKS, BlockDescriptor
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import LEASE_SECONDS

_HINTED_ROTATIONS = 2
_MAX_ROTATION_BLOCKS = 1 << 18
# Hints are batched, and sent this many times while the stream advances by the hint distance.
_SENDS_PER_HINT_DISTANCE = 8


class _PlannedHint(NamedTuple):
    send_position: int
    block_position: int
    descriptor: BlockDescriptor


class PrefetchHinter:
    """Plans and sends one host's hints. It belongs to the planner thread.

    Args:
        worker_pool: The workers.
        host_rows: The host's rows of the global batch. It hints the same fraction of the workers.
    """

    def __init__(self, worker_pool: WorkerPool, host_rows: HostRows) -> None:
        self._worker_pool, self._host_rows = worker_pool, host_rows
        self._pending_hints: deque[_PlannedHint] = deque()
        # With their positions. The references keep the blocks in the pool's assignments.
        self._hinted_blocks: dict[RequestedBlock, int] = {}
        self._hint_calls: list[Any] = []  # Referenced, because gRPC cancels an unreferenced call.
        self._next_plan_position = self._next_send_position = self._send_interval = 0
        self._last_renewal_time = time.monotonic()

    def plan_hints(
        self, position: int, windows: Iterable[list[BlockDescriptor]], lookahead_blocks: int
    ) -> None:
        """Replaces the pending hints, unless the previous plan still covers `position`.

        Args:
            position: The stream's current position.
            windows: The upcoming windows, starting at `position`.
            lookahead_blocks: The distance up to which hosts request manifests.
        """
        if position < self._next_plan_position:
            return
        host_rows, worker_count = self._host_rows, len(self._worker_pool.workers)
        local_worker_slots = {
            slot
            for slot in range(worker_count)
            if slot * host_rows.size // worker_count in host_rows.rows
        }
        if not local_worker_slots:
            return
        # With many hosts each calls rarely, and a worker's queue must not empty between calls.
        hint_distance = 2 * lookahead_blocks if host_rows.host_count > FAN_IN else 0
        max_lead, window_position = 0, position
        # Each block's start position, its position in the stream, and its descriptor.
        candidates: list[tuple[int, int, BlockDescriptor]] = []
        for window in windows:
            for block in {block.group_size: block for block in window}.values():
                rotation_blocks = _count_rotation_blocks(block, worker_count)
                if block.group_size > GROUP_BLOCKS:
                    max_lead = max(max_lead, rotation_blocks)
                workers_per_group = block.count_sharing_workers(worker_count)
                if worker_count > block.concurrent_group_count * workers_per_group:
                    hint_distance = max(hint_distance, _HINTED_ROTATIONS * rotation_blocks)
            if not max_lead and hint_distance <= lookahead_blocks:
                break
            for block in window:
                if block.get_worker_slot(worker_count) % worker_count in local_worker_slots:
                    lead = _count_lead_blocks(block, worker_count)
                    if lead or hint_distance > lookahead_blocks:
                        candidates.append((window_position - lead, window_position, block))
            window_position += len(window)
            # The next plan may be late by up to `lookahead_blocks`.
            until_next_plan = max(max_lead, hint_distance // 2) + lookahead_blocks
            plan_distance = max_lead + max(hint_distance, lookahead_blocks) + until_next_plan
            if window_position > position + plan_distance:
                break
        plan_interval = max(max_lead, hint_distance // 2, lookahead_blocks // 2)
        self._next_plan_position = position + plan_interval
        self._send_interval = hint_distance // _SENDS_PER_HINT_DISTANCE
        hint_distance = max(hint_distance, lookahead_blocks)
        hinted_ids = {block.descriptor.id for block in self._hinted_blocks}
        candidates.sort(key=lambda candidate: candidate[0])
        self._pending_hints = deque(
            _PlannedHint(start_position - hint_distance, block_position, descriptor)
            for start_position, block_position, descriptor in candidates
            if descriptor.id not in hinted_ids
        )

    def send_due_hints(self, position: int) -> None:
        """Sends the hints that are due at the stream's `position`, without awaiting replies."""
        if position < self._next_send_position:
            return
        self._next_send_position = position + self._send_interval
        self._hinted_blocks = {
            block: block_position
            for block, block_position in self._hinted_blocks.items()
            if block_position >= position
        }
        due_blocks = []
        if (now := time.monotonic()) > self._last_renewal_time + LEASE_SECONDS / 3:
            # A worker releases blocks that no request has named for a while.
            due_blocks, self._last_renewal_time = list(self._hinted_blocks), now
        while self._pending_hints and self._pending_hints[0].send_position <= position:
            _, block_position, descriptor = self._pending_hints.popleft()
            if block_position < position:
                continue
            if (worker := self._worker_pool.assign_worker(descriptor)) is not None:
                due_blocks.append(block := RequestedBlock(descriptor, worker))
                self._hinted_blocks[block] = block_position
                self._worker_pool.assignments.add_block(block)
        blocks_by_worker: dict[WorkerConnection, list[RequestedBlock]] = defaultdict(list)
        for block in due_blocks:
            blocks_by_worker[block.owner].append(block)
        self._hint_calls = [call for call in self._hint_calls if not call.done()] + [
            worker.prepare(
                pb.PrepareRequest(job=self._worker_pool.job, prefetch=list_block_messages(blocks)),
                HINT_TIMEOUT_SECONDS,
            )
            for worker, blocks in blocks_by_worker.items()
        ]


def _count_rotation_blocks(block: BlockDescriptor, worker_count: int) -> int:
    group_count = max(
        worker_count // block.count_sharing_workers(worker_count), block.concurrent_group_count
    )
    return min(group_count * block.group_size, _MAX_ROTATION_BLOCKS)


def _count_lead_blocks(block: BlockDescriptor, worker_count: int) -> int:
    """Returns how much earlier than the rest of its window `block` should start.

    Only a file that must be decompressed makes a group larger than GROUP_BLOCKS. A worker's files
    in one round are staggered, so that they do not occupy all of its processes at once.
    """
    if block.group_size <= GROUP_BLOCKS or block.member >= block.count_sharing_workers(
        worker_count
    ):
        return 0
    earlier_groups = block.group % block.concurrent_group_count // worker_count * worker_count
    stagger_blocks = earlier_groups * block.group_size * 7 // 8
    return max(_count_rotation_blocks(block, worker_count) - stagger_blocks, 1)
