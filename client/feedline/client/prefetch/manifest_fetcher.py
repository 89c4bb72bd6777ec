"""Requests the blocks that the order will need ahead of time, and collects their manifests."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import grpc

from feedline.client.batching.host_rows import ALL_ROWS, HostRows
from feedline.client.prefetch.hints import PrefetchHinter
from feedline.cluster.assignments import RequestedBlock
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.rpc_group import RpcGroup
from feedline.cluster.worker_pool import WorkerPool
from feedline.ordering.block_index import ComputedBlock
from feedline.ordering.windows import FAN_IN, BlockDescriptor, BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import WorkerError, from_failure
from feedline.protocol.grpc_options import MAX_ATTEMPTS, MAX_BLOCKS, PREPARE_WAIT_SECONDS

# A worker replies to Prepare within PREPARE_WAIT_SECONDS, unless it must first open the pipeline.
_PREPARE_TIMEOUT_SECONDS = PREPARE_WAIT_SECONDS + 30
_BLOCKS_PER_PROCESS = 4
# Every host requests every block. To keep the calls per block independent of the host count, each
# call covers more blocks: the lookahead has this many per host for each worker.
_BLOCKS_PER_HOST = 2
_MAX_BLOCKS_PER_WORKER, _MAX_LOOKAHEAD_BLOCKS = 512, 1 << 16
# The interval between calls to a worker, unless the host is blocked on it or has new blocks for it.
_POLL_SECONDS = 0.1
# The limit on the backoff that a worker can request.
_MAX_BACKOFF_SECONDS = 10.0


@dataclass
class _RetryState:
    """The workers on which one block has had a transient failure, or is overdue."""

    failed_workers: list[WorkerConnection] = field(default_factory=list)
    slow_workers: list[WorkerConnection] = field(default_factory=list)
    failure_message: str = ""


@dataclass
class _WorkerRequestState:
    """The requests to one worker, which has at most one call in flight."""

    requested_blocks: list[RequestedBlock] = field(default_factory=list)  # In stream order.
    has_unsent_blocks: bool = False
    call: Any = None
    call_block_ids: set[BlockId] = field(default_factory=set)
    call_required_ids: set[BlockId] = field(default_factory=set)
    call_start_time: float = float("-inf")
    is_backing_off: bool = False


class ManifestFetcher:
    """Keeps Prepare calls in flight for the lookahead: the next blocks of the stream.

    It belongs to one thread.

    Args:
        worker_pool: The workers.
        rpc_group: Tracks the calls, so that another thread can cancel them.
        host_rows: The host's rows of the global batch, which select the workers that it hints.
        skipping: No rows will be fetched, so blocks are released once their manifests are used.

    Attributes:
        wait_description: What `get_blocks` is waiting for, for a timeout's message.
    """

    def __init__(
        self,
        worker_pool: WorkerPool,
        rpc_group: RpcGroup,
        host_rows: HostRows = ALL_ROWS,
        skipping: bool = False,
    ) -> None:
        self._worker_pool, self._rpc_group, self._is_skipping = worker_pool, rpc_group, skipping
        self.wait_description = ""
        self._lookahead: list[BlockDescriptor] = []
        self._is_lookahead_assigned = True  # Every block of the lookahead has a worker.
        # A block is requested until its manifest arrives, then ready until `get_blocks` returns it.
        self._requested_blocks: dict[BlockId, RequestedBlock] = {}
        self._ready_blocks: dict[BlockId, ComputedBlock] = {}
        self._consumed_ids: set[BlockId] = set()
        self._retry_states: dict[BlockId, _RetryState] = defaultdict(_RetryState)
        self._worker_states: dict[WorkerConnection, _WorkerRequestState] = defaultdict(
            _WorkerRequestState
        )
        # Shared by all workers, so that their manifests arrive together and make one large fetch.
        self._backoff_deadline = 0.0
        # Positions count the blocks that `get_blocks` has returned.
        self._position = self._next_lookahead_position = 0
        self._hinter = PrefetchHinter(worker_pool, host_rows)
        # The position and the windows of a lookahead that the hinter has not seen yet.
        self._hinter_input: tuple[int, Iterator[list[BlockDescriptor]]] | None = None

    def advance_lookahead(self, windows: Iterable[list[BlockDescriptor]]) -> None:
        """Moves the lookahead to the start of `windows`, once a quarter of it has been consumed."""
        if self._position < self._next_lookahead_position:
            return
        lookahead, consumed_ids = list[BlockDescriptor](), set[BlockId]()
        target_size, windows = self._compute_lookahead_size(), iter(windows)
        for window in windows:
            if self._consumed_ids.isdisjoint(block_ids := [block.id for block in window]):
                lookahead += window
            else:
                consumed_ids.update(self._consumed_ids.intersection(block_ids))
                lookahead += [block for block in window if block.id not in consumed_ids]
            if len(lookahead) >= target_size:
                break
        self._lookahead, self._consumed_ids = lookahead, consumed_ids
        self._is_lookahead_assigned = False
        self._next_lookahead_position = self._position + len(lookahead) // 4
        self._hinter_input = self._position, chain([lookahead], windows)
        tracked_ids = self._requested_blocks.keys() | self._ready_blocks.keys()
        for block_id in tracked_ids - {block.id for block in lookahead}:
            self._requested_blocks.pop(block_id, None)
            self._ready_blocks.pop(block_id, None)

    def prefetch_blocks(self) -> None:
        """Collects finished calls, and starts the calls and hints that are due. It never waits."""
        self._collect_finished_calls()
        self._start_due_calls([])
        if self._hinter_input is not None:
            self._hinter.plan_hints(*self._hinter_input, self._compute_lookahead_size())
            self._hinter_input = None
        self._hinter.send_due_hints(self._position)

    def has_manifests(self, descriptors: list[BlockDescriptor]) -> bool:
        """Returns whether `get_blocks(descriptors)` would return without waiting."""
        if all(descriptor.id in self._ready_blocks for descriptor in descriptors):
            return True
        self._collect_finished_calls()
        missing = self._list_missing(descriptors)
        if any(descriptor.id not in self._requested_blocks for descriptor in missing):
            self._next_lookahead_position = 0  # One input of a mixture has passed the lookahead.
        return not missing

    def get_blocks(
        self, descriptors: list[BlockDescriptor], timeout: float | None = None
    ) -> list[ComputedBlock]:
        """Waits until the blocks of a window are computed.

        Args:
            descriptors: The window's blocks.
            timeout: The maximum seconds to wait, or None for no limit.

        Returns:
            The block for each descriptor.

        Raises:
            FeedlineError: If a block has failed, or its side inputs differ from earlier blocks'.
            TimeoutError: After `timeout`.
            StoppedError: If the RPC group is stopped.
        """
        self._wait_for_manifests(descriptors, timeout)
        self._retry_states.clear()
        for descriptor in descriptors:
            block = self._ready_blocks[descriptor.id]
            if block.manifest.HasField("failure"):
                raise from_failure(block.manifest.failure)
            if block.manifest.side_inputs:
                self._worker_pool.check_side_inputs(block.owner, block.manifest)
        blocks = [self._ready_blocks.pop(descriptor.id) for descriptor in descriptors]
        self._consumed_ids.update(descriptor.id for descriptor in descriptors)
        self._position += len(descriptors)
        if self._is_skipping:
            self._worker_pool.assignments.release_blocks(blocks)
        return blocks

    def _list_missing(self, descriptors: list[BlockDescriptor]) -> list[BlockDescriptor]:
        return [descriptor for descriptor in descriptors if descriptor.id not in self._ready_blocks]

    def _wait_for_manifests(
        self, descriptors: list[BlockDescriptor], timeout: float | None
    ) -> None:
        start_time = time.monotonic()
        while missing := self._list_missing(descriptors):
            workers = self._start_due_calls(missing)
            addresses = ", ".join(worker.address for worker in workers) or "any worker"
            self.wait_description = f"{len(missing)} blocks to be computed by {addresses}"
            if timeout is not None and time.monotonic() > start_time + timeout:
                raise TimeoutError
            called_workers = [
                worker for worker in workers if self._worker_states[worker].call is not None
            ]
            if called_workers:
                delay = 0.0
            elif workers:
                delay = min(max(self._backoff_deadline - time.monotonic(), 0), _POLL_SECONDS)
            else:
                delay = _POLL_SECONDS / 2
            self._rpc_group.sleep_unless_stopped(delay)
            for worker in called_workers:
                self._collect_reply(worker)
            self._collect_finished_calls()
        self.wait_description = ""

    def _compute_lookahead_size(self) -> int:
        workers = self._worker_pool.workers
        blocks_for_processes = _BLOCKS_PER_PROCESS * sum(worker.process_count for worker in workers)
        blocks_for_hosts = len(workers) * min(
            _BLOCKS_PER_HOST * self._worker_pool.host_count, _MAX_BLOCKS_PER_WORKER
        )
        return min(max(2 * FAN_IN, blocks_for_processes, blocks_for_hosts), _MAX_LOOKAHEAD_BLOCKS)

    def _start_due_calls(self, required: list[BlockDescriptor]) -> list[WorkerConnection]:
        """Calls the workers that are due. Returns those that are assigned `required` blocks."""
        required_ids_by_worker: dict[WorkerConnection, list[BlockId]] = defaultdict(list)
        for descriptor in required:
            if (block := self._assign_block(descriptor)) is None:
                return []
            required_ids_by_worker[block.owner].append(descriptor.id)
        # The pool's monitor thread also moves blocks off unavailable and draining workers.
        if not self._is_lookahead_assigned or any(
            state.requested_blocks and not worker.accepts_blocks
            for worker, state in self._worker_states.items()
        ):
            self._assign_lookahead()
        now = time.monotonic()
        for worker, state in self._worker_states.items():
            if state.call is not None or (state.is_backing_off and now < self._backoff_deadline):
                continue
            is_due = state.has_unsent_blocks or now >= state.call_start_time + _POLL_SECONDS
            if worker in required_ids_by_worker or (state.requested_blocks and is_due):
                self._start_call(worker, state, required_ids_by_worker.get(worker, []), now)
        return list(required_ids_by_worker)

    def _assign_block(self, descriptor: BlockDescriptor) -> RequestedBlock | None:
        """Returns the block's assignment, made now if necessary. None if no worker is available."""
        block = self._requested_blocks.get(descriptor.id)
        if block is None or block.owner.unavailable_reason is not None:
            retries = self._retry_states.get(descriptor.id)
            avoided_workers = [*retries.failed_workers, *retries.slow_workers] if retries else ()
            worker = self._worker_pool.assign_worker(descriptor, avoided_workers)
            if worker is None:
                return None
            block = self._requested_blocks[descriptor.id] = RequestedBlock(descriptor, worker)
            self._worker_pool.assignments.add_block(block)
            self._worker_states[worker].has_unsent_blocks = True
        return block

    def _assign_lookahead(self) -> None:
        """Rebuilds each worker's list of requested blocks."""
        self._is_lookahead_assigned = False
        for worker, state in list(self._worker_states.items()):
            state.requested_blocks = []
            if worker.unavailable_reason is not None and state.call is None:
                del self._worker_states[worker]
        for descriptor in self._lookahead:
            if descriptor.id not in self._ready_blocks and descriptor.id not in self._consumed_ids:
                if (block := self._assign_block(descriptor)) is None:
                    return
                self._worker_states[block.owner].requested_blocks.append(block)
        self._is_lookahead_assigned = True

    def _start_call(
        self,
        worker: WorkerConnection,
        state: _WorkerRequestState,
        required_ids: list[BlockId],
        now: float,
    ) -> None:
        state.call_required_ids = set(required_ids)
        assigned_ids = (
            block.descriptor.id for block in state.requested_blocks if block.owner is worker
        )
        prefetch_ids = [
            block_id
            for block_id in assigned_ids
            if block_id in self._requested_blocks and block_id not in state.call_required_ids
        ]
        del prefetch_ids[max(MAX_BLOCKS - len(required_ids), 0) :]
        request = pb.PrepareRequest(job=self._worker_pool.job)
        for messages, ids in ((request.required, required_ids), (request.prefetch, prefetch_ids)):
            for source, epoch, index in ids:
                messages.add(source=source, epoch=epoch, index=index)
        state.call = self._rpc_group.track_call(worker.prepare(request, _PREPARE_TIMEOUT_SECONDS))
        state.call_block_ids = {*required_ids, *prefetch_ids}
        state.call_start_time, state.has_unsent_blocks = now, False

    def _collect_finished_calls(self) -> None:
        for worker, state in list(self._worker_states.items()):
            if state.call is not None and state.call.done():
                self._collect_reply(worker)

    def _collect_reply(self, worker: WorkerConnection) -> None:
        """Waits for the worker's call, and records its manifests or its failure."""
        state = self._worker_states[worker]
        call, state.call = state.call, None
        try:
            reply = call.result()
        except grpc.RpcError, grpc.FutureCancelledError:
            self._rpc_group.sleep_unless_stopped()
            state.has_unsent_blocks = True
            # Any other call may have failed long ago, and the worker may have recovered since.
            if state.call_required_ids:
                self._worker_pool.report_failed_call(worker, call)
            return
        for manifest in reply.manifests:
            self._record_manifest(worker, state, manifest)
        for block_id in map(BlockId.from_proto, reply.overdue):
            self._hedge_request(block_id, worker)
        state.requested_blocks = [
            block
            for block in state.requested_blocks
            if self._requested_blocks.get(block.descriptor.id) is block
        ]
        state.call_block_ids, state.is_backing_off = set(), reply.backoff_seconds > 0
        if state.is_backing_off:
            deadline = state.call_start_time + min(reply.backoff_seconds, _MAX_BACKOFF_SECONDS)
            self._backoff_deadline = max(self._backoff_deadline, deadline)

    def _record_manifest(
        self, worker: WorkerConnection, state: _WorkerRequestState, manifest: pb.Manifest
    ) -> None:
        """Makes the manifest's block ready, unless it is no longer needed or will be retried."""
        if (block_id := BlockId.from_proto(manifest.block)) not in state.call_block_ids:
            raise WorkerError(
                f"Worker {worker.address} sent a manifest for {block_id}, which was not requested."
            )
        if block_id not in self._requested_blocks:
            return
        if manifest.HasField("failure") and manifest.failure.kind == pb.Failure.TRANSIENT:
            is_required = block_id in state.call_required_ids
            if not is_required or self._schedule_retry(block_id, worker, manifest.failure):
                return
        else:
            worker.consecutive_failure_count = 0
            if (retries := self._retry_states.get(block_id)) is not None:
                for failed_worker in {*retries.failed_workers} - {worker}:
                    self._worker_pool.report_block_failure(failed_worker, retries.failure_message)
        descriptor = self._requested_blocks.pop(block_id).descriptor
        block = self._ready_blocks[block_id] = ComputedBlock(descriptor, manifest, worker)
        self._worker_pool.assignments.add_block(block)

    def _schedule_retry(
        self, block_id: BlockId, worker: WorkerConnection, failure: pb.Failure
    ) -> bool:
        """Returns False after the last attempt, and then lists the attempts in `failure`."""
        retries = self._retry_states[block_id]
        retries.failed_workers.append(worker)
        retries.failure_message = failure.message
        if len(retries.failed_workers) < MAX_ATTEMPTS:
            del self._requested_blocks[block_id]
            return True
        addresses = ", ".join(failed_worker.address for failed_worker in retries.failed_workers)
        failure.message += f" It was tried {MAX_ATTEMPTS} times, on {addresses}."
        return False

    def _hedge_request(self, block_id: BlockId, worker: WorkerConnection) -> None:
        """Moves an overdue block to the next worker, cyclically. All of them keep computing it."""
        slow_workers = self._retry_states[block_id].slow_workers
        slow_workers.append(worker)
        available_count = sum(candidate.accepts_blocks for candidate in self._worker_pool.workers)
        if len(slow_workers) >= min(MAX_ATTEMPTS, available_count):
            slow_workers.clear()
        self._requested_blocks.pop(block_id, None)
