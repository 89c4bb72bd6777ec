"""Fetches this host's rows for a chunk of steps, with failover between workers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import grpc

from feedline.client.prefetch.buffer_pool import BufferPool
from feedline.client.prefetch.merge import Merger, RowRequest
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.rpc_group import RpcGroup
from feedline.cluster.worker_pool import WorkerPool
from feedline.ordering.block_index import ComputedBlock
from feedline.protocol import codec
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import from_failure
from feedline.protocol.grpc_options import FETCH_FAILURES, MAX_ATTEMPTS
from feedline.protocol.schema import Schema, Slot
from feedline.protocol.transport import FrameReader, Receiver

# Keepalive pings detect a dead worker, so this only has to exceed the time to recompute blocks.
_FETCH_TIMEOUT_SECONDS = 1800
_NO_WORKER_BACKOFF_SECONDS = 0.05
_FAILURE_KINDS = {status: kind for kind, status in FETCH_FAILURES.items()}


class Fetch:
    """Gets the rows of `row_requests`, which have `schema`, with one Fetch call for each worker.

    Attributes:
        row_count: The number of requested rows.
        bytes: The number of bytes received so far.
        wait_description: What the fetch is waiting for, for a timeout's message.
    """

    def __init__(self, row_requests: list[RowRequest], schema: Schema) -> None:
        self._row_requests, self._schema = row_requests, schema
        self._failed_workers: dict[ComputedBlock, list[WorkerConnection]] = defaultdict(list)
        self.row_count = sum(len(row_indices) for _, row_indices, _ in row_requests)
        self.received_bytes = 0
        self.wait_description = ""

    def run(
        self,
        worker_pool: WorkerPool,
        rpc_group: RpcGroup,
        buffer_pool: BufferPool,
        receiver: Receiver,
    ) -> list[Slot]:
        """Fetches the rows, and retries for as long as workers are unavailable.

        Args:
            worker_pool: The workers, among which the blocks of a failed worker are reassigned.
            rpc_group: Tracks the calls, so that another thread can cancel them.
            buffer_pool: Provides the result's memory.
            receiver: The transport that delivers the rows.

        Returns:
            The schema's slots, with the rows at their output indices.

        Raises:
            FeedlineError: If a block cannot be computed, or a reply is malformed.
            StoppedError: If `rpc_group` is stopped.
        """
        merger = Merger(self._schema, self.row_count, buffer_pool)
        with receiver.open_reader() as reader:
            pending = self._row_requests
            while pending:
                pending = self._call_workers(pending, worker_pool, rpc_group, reader, merger)
            return merger.build_slots()

    def _call_workers(
        self,
        row_requests: list[RowRequest],
        worker_pool: WorkerPool,
        rpc_group: RpcGroup,
        reader: FrameReader,
        merger: Merger,
    ) -> list[RowRequest]:
        """Makes one attempt for `row_requests`. Returns those that must be retried."""
        requests_by_worker: dict[WorkerConnection, list[RowRequest]] = defaultdict(list)
        pending = []
        for row_request in row_requests:
            block = row_request[0]
            # Read once, because the pool's monitor thread reassigns blocks too.
            worker = block.owner
            if worker is None or worker.unavailable_reason is not None:
                failed_workers = self._failed_workers.get(block, ())
                worker = block.owner = worker_pool.assign_worker(block.descriptor, failed_workers)
            if worker is None:
                pending.append(row_request)
            else:
                requests_by_worker[worker].append(row_request)
        addresses = ", ".join(worker.address for worker in requests_by_worker)
        self.wait_description = f"rows from {addresses or 'any worker'}"
        rpc_group.sleep_unless_stopped(0 if requests_by_worker else _NO_WORKER_BACKOFF_SECONDS)
        with ExitStack() as stack:
            # All calls start now, so that the others fill their receive buffers while one is read.
            calls = []
            for worker, worker_requests in requests_by_worker.items():
                request = _make_fetch_request(worker_pool.job, worker_requests)
                reader.prepare_request(
                    request, is_last_call=not pending and len(requests_by_worker) == 1
                )
                call = stack.enter_context(worker.fetch(request, timeout=_FETCH_TIMEOUT_SECONDS))
                calls.append((worker, request, rpc_group.track_call(call)))
            for worker, request, call in calls:
                worker_requests = requests_by_worker[worker]
                try:
                    frames = self._count_bytes(reader.read_frames(request, call))
                    merger.add_reply(codec.read_row_slices(frames), worker_requests)
                except grpc.RpcError:
                    rpc_group.sleep_unless_stopped()
                    self._record_failure(worker_pool, worker, call, worker_requests)
                    pending += worker_requests
        return pending

    def _count_bytes(self, frames: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for frame in frames:
            self.received_bytes += len(frame)
            yield frame

    def _record_failure(
        self,
        worker_pool: WorkerPool,
        worker: WorkerConnection,
        call: Any,
        row_requests: list[RowRequest],
    ) -> None:
        """Prepares the retry of a failed call, or raises its error if no retry can succeed."""
        kind = _FAILURE_KINDS.get(call.code())
        if kind is None:
            worker_pool.report_failed_call(worker, call)
            return
        for block, _, _ in row_requests:
            self._failed_workers[block].append(worker)
            block.owner = None
            if kind != pb.Failure.TRANSIENT or len(self._failed_workers[block]) >= MAX_ATTEMPTS:
                raise from_failure(pb.Failure(kind=kind, message=call.details()))


def _make_fetch_request(job: pb.Job, row_requests: list[RowRequest]) -> pb.FetchRequest:
    request = pb.FetchRequest(job=job)
    for block, row_indices, _ in row_requests:
        manifest = block.manifest
        request.blocks.add(
            block=manifest.block, digest=manifest.digest, rows=row_indices.astype("<u4").tobytes()
        )
    return request
