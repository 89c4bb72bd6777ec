"""Implements the RPCs of feedline.proto, which documents their requests and replies."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Array
from feedline.protocol.errors import FeedlineError, to_failure
from feedline.protocol.grpc_options import (
    FETCH_FAILURES,
    MAX_BLOCKS,
    MAX_WATCH_SECONDS,
    PREPARE_WAIT_SECONDS,
    SERVICE,
    WATCH_WAIT_SECONDS,
)
from feedline.protocol.transport import Sender
from feedline.worker.jobs.registry import Job, JobRegistry, VersionMismatchError
from feedline.worker.metrics import Metrics
from feedline.worker.rpc.admission import AdmissionController, Context, reject_call
from feedline.worker.rpc.fetch_response import FetchResponse
from feedline.worker.scheduling.block_store import StoredBlock
from feedline.worker.scheduling.scheduler import Scheduler

type _Method[Request, Reply] = Callable[[Request, Context], Awaitable[Reply]]

# Status details are sent in a header, and headers are limited to a few kilobytes.
_MAX_DETAILS_BYTES = 1500


class Service:
    """The Worker service. All of its methods run on the front process's event loop.

    Each RPC method takes the request and the call's context, and returns the reply. It reports
    errors by aborting the call with a status code.

    Args:
        jobs: Opens pipelines and tracks their leases.
        scheduler: Computes and stores blocks.
        admission: Limits concurrent calls, and signals draining.
        metrics: The worker's metrics.
        process_count: The number of blocks that can be computed concurrently.
        sender: The transport for Fetch replies.
    """

    def __init__(
        self,
        jobs: JobRegistry,
        scheduler: Scheduler,
        admission: AdmissionController,
        metrics: Metrics,
        process_count: int,
        sender: Sender,
    ) -> None:
        self._jobs, self._scheduler, self._metrics = jobs, scheduler, metrics
        self._admission, self._process_count, self._sender = admission, process_count, sender

    def make_handler(self) -> grpc.GenericRpcHandler:
        """Returns the handler that routes each RPC to its method."""
        handlers = {
            "Open": _make_unary_handler(self.open_job, pb.OpenRequest, pb.OpenReply),
            "Prepare": _make_unary_handler(self.prepare_blocks, pb.PrepareRequest, pb.PrepareReply),
            # Unlike the generated handler it has no serializer, because the codec writes Frames.
            "Fetch": grpc.unary_stream_rpc_method_handler(
                _add_request_parsing(self.fetch_rows, pb.FetchRequest)
            ),
            "Watch": _make_unary_handler(self.watch_for_drain, pb.WatchRequest, pb.WatchReply),
            "Close": _make_unary_handler(self.close_lease, pb.Job, pb.CloseReply),
            "Report": _make_unary_handler(self.record_progress, pb.Progress, pb.ReportReply),
            "Status": _make_unary_handler(self.get_status, pb.StatusRequest, pb.StatusReply),
        }
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def open_job(self, request: pb.OpenRequest, context: Context) -> pb.OpenReply:
        """Builds `request.job` if necessary, and returns its plan and version, or its failure."""
        if self._admission.draining.done():
            await context.abort(StatusCode.UNAVAILABLE, "it is shutting down")
        async with self._admission.admit_call(request.job, context):
            try:
                job = await self._jobs.get_or_open_job(request.job)
            except VersionMismatchError as error:
                await context.abort(StatusCode.FAILED_PRECONDITION, str(error))
            except FeedlineError as error:
                return pb.OpenReply(failure=to_failure(error))
        return pb.OpenReply(
            plan=None if request.omit_plan else job.plan,
            version=job.version,
            other_versions=self._jobs.list_other_versions(request.job, job),
            probe_digest=job.probe_digest,
            process_count=self._process_count,
        )

    async def prepare_blocks(self, request: pb.PrepareRequest, context: Context) -> pb.PrepareReply:
        """Queues the blocks of `request`, and returns the manifests of those that are computed."""
        async with self._use_job(request.job, context) as job:
            queue = job.queue
            self._scheduler.release_blocks(
                queue, await _parse_block_ids(job, request.released, context)
            )
            block_ids = await _parse_block_ids(job, [*request.required, *request.prefetch], context)
            required_ids = block_ids[: len(request.required)]
            prefetch_ids = block_ids[len(request.required) :]
            futures = [
                await self._require_block(job, block_id, context) for block_id in required_ids
            ]
            blocks = self._scheduler.prefetch_blocks(queue, prefetch_ids)
            if not all(future.done() for future in futures):
                await asyncio.wait(futures, timeout=PREPARE_WAIT_SECONDS)
                blocks = self._scheduler.prefetch_blocks(queue, prefetch_ids)
            blocks += [future.result() for future in futures if future.done()]
            overdue_ids = {*self._scheduler.list_overdue_blocks(queue)} & {*required_ids}
            return pb.PrepareReply(
                manifests=[block.manifest for block in blocks],
                overdue=[block_id.to_proto() for block_id in overdue_ids],
                backoff_seconds=self._scheduler.get_backoff_seconds(
                    queue, len(job.leases), len(block_ids) - len(blocks)
                ),
            )

    async def fetch_rows(self, request: pb.FetchRequest, context: Context) -> None:
        """Sends the rows of `request` through the transport, recomputing evicted blocks."""
        # It is not a generator, so that a cancelled call releases its blocks immediately.
        async with self._use_job(request.job, context, is_fetch=True) as job:
            entries = request.blocks
            block_ids = await _parse_block_ids(job, [entry.block for entry in entries], context)
            pending_ids, futures = deque(block_ids), deque[asyncio.Future[StoredBlock]]()
            writer = self._sender.open_writer(request, context.write)
            response = FetchResponse(writer, self._metrics)
            for request_index, (entry, block_id) in enumerate(zip(entries, block_ids, strict=True)):
                # Enough to keep all processes busy if blocks must be recomputed, and no more,
                # because they stay in memory for as long as the host takes to read.
                while pending_ids and len(futures) <= self._process_count:
                    futures.append(await self._require_block(job, pending_ids.popleft(), context))
                    self._metrics.track_fetch([futures[-1]])
                block = await self._wait_for_block(job, block_id, futures.popleft(), context)
                await _check_manifest(job, block_id, block.manifest, entry.digest, context)
                row_indices = await _parse_row_indices(entry.rows, block, context)
                await response.add_rows(request_index, block.slots, row_indices)
                self._scheduler.record_sent_rows(job.queue, block_id, len(row_indices))
            await response.flush()

    async def watch_for_drain(self, request: pb.WatchRequest, context: Context) -> pb.WatchReply:
        """Renews the lease of `request.job`, waits, and returns whether the worker is draining."""
        draining = self._admission.draining
        timeout = min(max(WATCH_WAIT_SECONDS, request.wait_seconds), MAX_WATCH_SECONDS)
        async with self._admission.admit_call(request.job, context):
            self._jobs.renew_lease(request.job)
            try:
                if request.draining:
                    await asyncio.sleep(WATCH_WAIT_SECONDS)
                else:
                    await asyncio.wait([draining], timeout=timeout)
            except asyncio.CancelledError:
                self._jobs.end_lease(request.job)
                raise
        return pb.WatchReply(draining=draining.done())

    async def close_lease(self, request: pb.Job, context: Context) -> pb.CloseReply:
        """Ends the lease of the loader in `request`."""
        self._jobs.end_lease(request)
        return pb.CloseReply()

    async def record_progress(self, request: pb.Progress, context: Context) -> pb.ReportReply:
        """Adds the loader's progress in `request` to the metrics."""
        self._metrics.record_progress(request)
        return pb.ReportReply()

    async def get_status(self, request: pb.StatusRequest, context: Context) -> pb.StatusReply:
        """Returns the worker's metrics and its loaders' recent progress."""
        return self._metrics.get_status()

    @asynccontextmanager
    async def _use_job(
        self, job_message: pb.Job, context: Context, is_fetch: bool = False
    ) -> AsyncIterator[Job]:
        """Admits a call, and keeps its job open until the call ends."""
        async with self._admission.admit_call(job_message, context, is_fetch):
            if not job_message.version:
                await context.abort(
                    StatusCode.INVALID_ARGUMENT,
                    "The request's job.version is empty. Set it to the version that Open returns.",
                )
            try:
                job = await self._jobs.get_or_open_job(job_message)
            except (VersionMismatchError, FeedlineError) as error:
                await context.abort(StatusCode.FAILED_PRECONDITION, _truncate_details(str(error)))
            job.active_call_count += 1
            try:
                yield job
            finally:
                job.active_call_count -= 1

    async def _require_block(
        self, job: Job, block_id: BlockId, context: Context
    ) -> asyncio.Future[StoredBlock]:
        if (
            len(job.queue.required_blocks) >= MAX_BLOCKS
            and block_id not in job.queue.awaited_blocks
        ):
            await reject_call(context, f"{MAX_BLOCKS} awaited blocks of one pipeline")
        return self._scheduler.require_block(job.queue, block_id)

    async def _wait_for_block(
        self, job: Job, block_id: BlockId, future: asyncio.Future[StoredBlock], context: Context
    ) -> StoredBlock:
        """Aborts the call if the block is a straggler, so that the host tries another worker."""
        while not future.done():
            await asyncio.wait([future], timeout=PREPARE_WAIT_SECONDS)
            if not future.done() and block_id in self._scheduler.list_overdue_blocks(job.queue):
                await context.abort(
                    StatusCode.UNAVAILABLE, f"its block {block_id.index} is overdue"
                )
        return future.result()


async def _parse_block_ids(job: Job, blocks: Sequence[pb.Block], context: Context) -> list[BlockId]:
    if len(blocks) > MAX_BLOCKS:
        await context.abort(
            StatusCode.INVALID_ARGUMENT,
            f"A call may name {MAX_BLOCKS} blocks, but this one names {len(blocks)}.",
        )
    block_ids, partitions = list(map(BlockId.from_proto, blocks)), job.queue.program.partitions
    for block_id in block_ids:
        source = block_id.source
        if source >= len(partitions) or block_id.index >= partitions[source].block_count:
            await context.abort(StatusCode.INVALID_ARGUMENT, f"The pipeline has no {block_id}.")
    return block_ids


async def _check_manifest(
    job: Job, block_id: BlockId, manifest: pb.Manifest, expected_digest: int, context: Context
) -> None:
    """Aborts the call if the block has failed, or differs from the one that the host planned on."""
    if manifest.HasField("failure"):
        failure = manifest.failure
        await context.abort(FETCH_FAILURES[failure.kind], _truncate_details(failure.message))
    if manifest.digest != expected_digest:
        chain = job.queue.program.chains[block_id.source]
        user_operators = " or ".join(
            operator.describe() for operator in chain.operators if operator.list_functions()
        )
        await context.abort(
            FETCH_FAILURES[pb.Failure.NOT_DETERMINISTIC],
            f"Block {block_id.index} of {chain.source} gave other rows when it was computed again. "
            f"Its data has changed, or {_truncate_details(user_operators) or 'its source'} is not "
            "deterministic.",
        )


async def _parse_row_indices(data: bytes, block: StoredBlock, context: Context) -> Array:
    indices = np.frombuffer(data, "<u4", len(data) // 4).astype(np.int64)
    row_count = len(block.slots[0]) if block.slots else 0
    if not len(indices) or indices[-1] >= row_count or (indices[1:] <= indices[:-1]).any():
        await context.abort(
            StatusCode.INVALID_ARGUMENT,
            f"Row indices must be non-empty, ascending, and below the row count {row_count}.",
        )
    return indices


def _make_unary_handler[Request: Message, Reply: Message](
    method: _Method[Request, Reply], request_type: type[Request], reply_type: type[Reply]
) -> grpc.RpcMethodHandler[Any, Any]:
    return grpc.unary_unary_rpc_method_handler(
        _add_request_parsing(method, request_type), response_serializer=reply_type.SerializeToString
    )


def _add_request_parsing[Request: Message, Reply](
    method: _Method[Request, Reply], request_type: type[Request]
) -> _Method[bytes, Reply]:
    """Wraps `method` so that it takes bytes, and rejects malformed ones with INVALID_ARGUMENT.

    With a deserializer, gRPC would report them as an internal error and log a traceback.
    """

    async def handle_call(data: bytes, context: Context) -> Reply:
        try:
            request = request_type.FromString(data)
        except DecodeError:
            await context.abort(
                StatusCode.INVALID_ARGUMENT, f"The request is not a valid {request_type.__name__}."
            )
        return await method(request, context)

    return handle_call


def _truncate_details(text: str) -> str:
    return text.encode(errors="backslashreplace")[:_MAX_DETAILS_BYTES].decode(errors="ignore")
