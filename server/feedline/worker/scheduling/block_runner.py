"""Computes one batch of blocks in a compute process, and converts its reply or failure."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from feedline.execution import blocks
from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import FeedlineError, WorkerError, to_failure
from feedline.worker.compute.main import CallResult
from feedline.worker.compute.pool import ComputeProcess, run_hedged
from feedline.worker.metrics import Metrics
from feedline.worker.scheduling.block_store import StoredBlock
from feedline.worker.scheduling.job_queue import JobQueue

# A call to a process costs about as much as a fast block, so those are batched up to this duration.
BATCH_SECONDS = 0.015

log = logging.getLogger(__name__)


class BlockRunner:
    """Runs batches, and updates their job's cost estimates.

    Args:
        acquire_process: Waits for a second process for a job, to hedge an overdue batch.
        store_limit: The size of the block store in bytes, to warn about large blocks.
        metrics: Receives the outcome and the compute time of every block.
    """

    def __init__(
        self,
        acquire_process: Callable[[JobQueue], AbstractAsyncContextManager[ComputeProcess]],
        store_limit: int,
        metrics: Metrics,
    ) -> None:
        self._acquire_process = acquire_process
        self._store_limit, self._metrics = store_limit, metrics

    async def compute_blocks(
        self, job: JobQueue, block_ids: list[BlockId], process: ComputeProcess
    ) -> list[StoredBlock]:
        """Computes `block_ids` of `job` in `process`.

        Returns:
            The blocks for a prefix of `block_ids`, which may be empty. The caller must schedule
            the rest again. A block that failed has the failure in its manifest.
        """
        first_id = block_ids[0]
        description = f"Block {first_id.index} of {job.program.chains[first_id.source].source}"

        async def call_second_process() -> CallResult[list[blocks.EncodedBlock]]:
            async with self._acquire_process(job) as second_process:
                return await self._call_process(job, block_ids, second_process)

        def start_hedge() -> Awaitable[CallResult[list[blocks.EncodedBlock]]]:
            log.warning("%s is overdue, and is started in a second process", description)
            return call_second_process()

        # After twice the timeout, hosts have had time to switch to another worker if there is one.
        hedge_delay = 2 * job.straggler_timeout_seconds
        try:
            reply = await run_hedged(
                self._call_process(job, block_ids, process), start_hedge, hedge_delay
            )
            digests = job.side_inputs.merge_inputs(reply.side_inputs)
        except WorkerError as error:
            job.has_crashed = True
            if len(block_ids) > 1:
                log.warning("%s, or one after it, failed: %s", description, error)
                return []
            located_error = WorkerError(f"{description}, epoch {first_id.epoch}: {error}")
            return [self._make_failed_block(first_id, located_error, description)]
        except FeedlineError as error:
            return [self._make_failed_block(first_id, error, description)]
        return [self._make_block(job, encoded, digests, description) for encoded in reply.result]

    async def _call_process(
        self, job: JobQueue, block_ids: list[BlockId], process: ComputeProcess
    ) -> CallResult[list[blocks.EncodedBlock]]:
        start_time = time.monotonic()
        arguments = (block_ids, job.block_schema, BATCH_SECONDS)
        with self._metrics.busy_stopwatch:
            reply = await process.call_function(
                blocks.compute_blocks, job.key, job.pickled_job, *arguments
            )
        job.max_batch_seconds = max(job.max_batch_seconds, time.monotonic() - start_time)
        return reply

    def _make_block(
        self, job: JobQueue, encoded: blocks.EncodedBlock, digests: dict[str, str], description: str
    ) -> StoredBlock:
        manifest = pb.Manifest.FromString(encoded.manifest)
        if digests:
            manifest.side_inputs.update(digests)
        block = StoredBlock(manifest, encoded.slots)
        if block.size > self._store_limit // 4 >= job.block_bytes:
            log.warning(
                "%s is %d MiB, and --store-bytes is %d MiB. Give the source smaller blocks.",
                description,
                block.size >> 20,
                self._store_limit >> 20,
            )
        job.block_bytes = block.size
        job.block_seconds = sum(encoded.seconds.values()) + 1e-6  # It is used as a divisor.
        self._metrics.record_block(manifest, encoded.seconds)
        return block

    def _make_failed_block(
        self, block_id: BlockId, error: FeedlineError, description: str
    ) -> StoredBlock:
        log_fields = {"source": block_id.source, "epoch": block_id.epoch, "block": block_id.index}
        log.warning("%s failed: %s", description, error, extra=log_fields)
        manifest = pb.Manifest(block=block_id.to_proto(), failure=to_failure(error))
        self._metrics.record_failure(manifest.failure)
        return StoredBlock(manifest, [])
