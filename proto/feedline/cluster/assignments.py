"""Assigns blocks to workers, and reassigns them before the trainer has to wait for them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from feedline.cluster.connection import WorkerConnection
from feedline.cluster.membership import Membership
from feedline.common import hashing
from feedline.ordering.block_index import ComputedBlock
from feedline.ordering.windows import BlockDescriptor, BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import MAX_BLOCKS

HINT_TIMEOUT_SECONDS = 10


@dataclass(eq=False)
class RequestedBlock:
    """A block that has been requested from `owner`. Its manifest may not have arrived."""

    descriptor: BlockDescriptor
    owner: WorkerConnection


AssignedBlock = RequestedBlock | ComputedBlock


def select_worker(
    membership: Membership, descriptor: BlockDescriptor, avoid: Collection[WorkerConnection]
) -> WorkerConnection | None:
    """Selects the worker for a block, and records the time of the assignment on it.

    The block's slot determines its primary worker. If that is not active, rendezvous hashing
    selects a fallback, so that hosts which observe the same failures select the same one.

    Args:
        membership: The workers to select from.
        descriptor: The block.
        avoid: Workers to select only if no other is active.

    Returns:
        The worker, which is a leaving one only if none is active. None if no worker is usable.
    """
    workers = membership.listed_workers
    if not workers:
        return None
    slot = descriptor.get_worker_slot(len(workers))
    selected = workers[slot % len(workers)]
    if not selected.accepts_blocks or selected in avoid:
        usable_workers = [
            worker for worker in membership.list_all_workers() if worker.unavailable_reason is None
        ]
        if not usable_workers:
            return None
        selected = max(
            usable_workers,
            key=lambda worker: (
                worker.accepts_blocks,
                worker not in avoid,
                hashing.hash_values(slot, worker.address),
            ),
        )
    selected.last_assigned_at = time.monotonic()
    return selected


class BlockAssignments:
    """Tracks each assigned block for as long as the loader's threads hold a reference to it.

    Args:
        job: The job that Prepare requests name.
        assign_worker: Returns the worker for a block, or None if no worker is usable.
    """

    def __init__(
        self, job: pb.Job, assign_worker: Callable[[BlockDescriptor], WorkerConnection | None]
    ) -> None:
        self._job, self._assign_worker = job, assign_worker
        self._lock = threading.Lock()
        self._blocks: WeakKeyDictionary[AssignedBlock, None] = WeakKeyDictionary()
        # For each fallback worker, the Prepare RPC that requests the blocks to be moved to it.
        self._reassignment_calls: dict[WorkerConnection, Any] = {}
        self._release_calls: list[Any] = []  # Retained, because gRPC cancels unreferenced calls.

    def add_block(self, block: AssignedBlock) -> None:
        """Starts to track `block`."""
        with self._lock:
            self._blocks[block] = None

    def list_blocks(self) -> list[AssignedBlock]:
        """Returns the tracked blocks, in the order in which they were added."""
        with self._lock:
            return list(self._blocks)

    def reassign_blocks(self) -> set[WorkerConnection]:
        """Requests the blocks of unavailable and leaving workers from fallback workers.

        A leaving worker owns a block until the fallback has computed it, so no fetch has to wait.

        Returns:
            The workers that owned blocks before this call.
        """
        answered = [worker for worker, call in self._reassignment_calls.items() if call.done()]
        computed = {
            (worker, block_id)
            for worker in answered
            for block_id in _list_computed_ids(self._reassignment_calls.pop(worker))
        }
        owners: set[WorkerConnection] = set()
        blocks_by_fallback = defaultdict[WorkerConnection, list[AssignedBlock]](list)
        for block in self.list_blocks():
            if (owner := block.owner) is None:
                continue
            owners.add(owner)
            if owner.accepts_blocks or (fallback := self._assign_worker(block.descriptor)) is None:
                continue
            if (fallback, block.descriptor.id) in computed:
                block.owner = fallback
            elif fallback.accepts_blocks and fallback not in self._reassignment_calls:
                blocks_by_fallback[fallback].append(block)
        for fallback, blocks in blocks_by_fallback.items():
            request = pb.PrepareRequest(job=self._job, prefetch=list_block_messages(blocks))
            self._reassignment_calls[fallback] = fallback.prepare(request, HINT_TIMEOUT_SECONDS)
            for block in blocks:
                if (owner := block.owner) is None or owner.unavailable_reason is not None:
                    block.owner = fallback
        return owners

    def release_blocks(self, blocks: Iterable[AssignedBlock]) -> None:
        """Stops tracking `blocks`, and notifies their owners that they may evict them."""
        blocks_by_owner = defaultdict[WorkerConnection | None, list[AssignedBlock]](list)
        for block in blocks:
            blocks_by_owner[block.owner].append(block)
            with self._lock:
                self._blocks.pop(block, None)
        self._release_calls = [call for call in self._release_calls if not call.done()] + [
            owner.prepare(
                pb.PrepareRequest(job=self._job, released=list_block_messages(owned_blocks)),
                HINT_TIMEOUT_SECONDS,
            )
            for owner, owned_blocks in blocks_by_owner.items()
            if owner is not None and owner.unavailable_reason is None
        ]


def list_block_messages(blocks: Iterable[AssignedBlock]) -> list[pb.Block]:
    """Returns the first MAX_BLOCKS distinct ids of `blocks` as protobuf messages."""
    block_ids = list(dict.fromkeys(block.descriptor.id for block in blocks))
    return [block_id.to_proto() for block_id in block_ids[:MAX_BLOCKS]]


def _list_computed_ids(prepare_call: Any) -> list[BlockId]:
    if prepare_call.cancelled() or prepare_call.exception():
        return []
    return [BlockId.from_proto(manifest.block) for manifest in prepare_call.result().manifests]
