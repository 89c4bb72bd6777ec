"""Assigns compute processes to jobs by fair share."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from feedline.ordering.windows import BlockId
from feedline.worker.compute.main import CallResult
from feedline.worker.compute.pool import ComputeProcess, run_hedged
from feedline.worker.metrics import Metrics
from feedline.worker.scheduling import backoff
from feedline.worker.scheduling.block_runner import BATCH_SECONDS, BlockRunner
from feedline.worker.scheduling.block_store import BlockStore, StoredBlock
from feedline.worker.scheduling.block_table import BlockState, make_resolved_future
from feedline.worker.scheduling.job_queue import (
    MIN_STRAGGLER_SECONDS,
    STRAGGLER_FACTOR,
    BlockBatch,
    FairShareGroup,
    JobQueue,
)
from feedline.worker.scheduling.tiered_store import TieredStore

# `max_batch_seconds` decays, so that one outlier does not raise a job's timeout for weeks.
_HALF_LIFE_SECONDS = 3600
_QUARANTINE_SECONDS = 10.0
_MAX_BATCH_BLOCKS = 16


class Scheduler:
    """Gives each idle process to the job with the least compute time, required blocks first.

    Args:
        processes: The compute processes.
        max_concurrency: How many batches may run at once, not counting overdue ones.
        store: The store for blocks in memory.
        disk: The store for spilled blocks, and the directory for their files.
        metrics: The worker's metrics.
    """

    def __init__(
        self,
        processes: list[ComputeProcess],
        max_concurrency: int,
        store: BlockStore,
        disk: tuple[BlockStore, Path],
        metrics: Metrics,
    ) -> None:
        self._idle_processes, self._process_count = list(processes), len(processes)
        self._max_concurrency = max_concurrency
        self._store = TieredStore(store, *disk)
        self._runner = BlockRunner(self._acquire_process, store.limit, metrics)
        self._opening_group = FairShareGroup()
        self._active_jobs: dict[JobQueue, None] = {}  # An ordered set.
        self._virtual_time = 0.0  # The `busy_seconds` of the group that was selected last.

    def count_queued_blocks(self, required: bool) -> int:
        """Returns the number of queued blocks: `required` ones, or else prefetched ones."""
        state = BlockState.REQUIRED if required else BlockState.PREFETCH
        # The metrics server's thread calls this, so it iterates over a copy.
        return sum(job.blocks.count_blocks(state) for job in list(self._active_jobs))

    def require_block(self, job: JobQueue, block_id: BlockId) -> asyncio.Future[StoredBlock]:
        """Schedules `block_id` of `job` ahead of its prefetches, unless it is stored.

        Returns:
            A future for the block, whose manifest may hold a failure. Callers share the future,
            so none may cancel it.
        """
        if job.blocks.get_future(block_id) is not None:
            return job.blocks.require_block(block_id)
        if (block := self._store.get_block(job, block_id)) is not None:
            return make_resolved_future(block)
        future = job.blocks.require_block(block_id)
        if not future.done():
            self._store.record_miss(job, block_id)
            self._active_jobs[job] = None
            self._dispatch_work()
        return future

    def prefetch_blocks(self, job: JobQueue, block_ids: list[BlockId]) -> list[StoredBlock]:
        """Returns those of `block_ids` that `job` has available, and prefetches the others."""
        # Every host lists every block, so the common cases (in use, or queued) must be fast.
        blocks = self._store.memory.get_blocks_in_use(job.key, block_ids)
        prefetch_queue = job.blocks.by_state[BlockState.PREFETCH]
        for index, block_id in enumerate(block_ids):
            if blocks[index] is None and block_id not in prefetch_queue:
                stored_block = self._store.get_block(job, block_id)
                blocks[index] = stored_block or job.blocks.prefetch_block(block_id)
        if prefetch_queue:
            self._active_jobs[job] = None
        self._dispatch_work()
        return list(filter(None, blocks))

    def get_backoff_seconds(self, job: JobQueue, loader_count: int, missing_count: int) -> float:
        """Returns how long one of `loader_count` loaders of `job` should wait to ask again.

        Args:
            job: The loader's job.
            loader_count: The number of loaders with a lease on it.
            missing_count: The number of blocks that the loader requested and did not get.
        """
        memory = self._store.memory
        free_blocks = max(memory.limit - memory.bytes_in_use, 0) // max(job.block_bytes, 1)
        seconds = job.block_seconds / self._max_concurrency if job.block_bytes else 0
        return backoff.compute_backoff_seconds(loader_count, missing_count, free_blocks, seconds)

    def list_overdue_blocks(self, job: JobQueue) -> list[BlockId]:
        """Returns the blocks of `job` in overdue batches, and required ones if all are overdue."""
        block_ids = [
            block_id for batch in job.list_overdue_batches() for block_id in batch.pending_ids
        ]
        overdue_count = sum(len(other.list_overdue_batches()) for other in self._active_jobs)
        if overdue_count >= self._process_count:
            block_ids += job.blocks.by_state[BlockState.REQUIRED]
        return block_ids

    def record_sent_rows(self, job: JobQueue, block_id: BlockId, row_count: int) -> None:
        """Records that `row_count` rows of `block_id` of `job` were sent to a host."""
        if self._store.record_sent_rows(job, block_id, row_count):
            self._dispatch_work()

    def release_blocks(self, job: JobQueue, block_ids: list[BlockId]) -> None:
        """Cancels the prefetches of `block_ids` of `job`, and makes stored ones evictable."""
        for block_id in block_ids:
            job.blocks.release_block(block_id)
            self._store.mark_evictable(job, block_id)
        self._dispatch_work()

    def abandon_job(self, job: JobQueue) -> None:
        """Frees the requests and blocks of `job`, which must have no loaders or waiting calls.

        Batches that are not overdue finish, so call it again while `job.batches` is not empty.
        """
        job.blocks.clear_requests()
        for batch in job.list_overdue_batches():
            job.batches[batch].cancel()
        self._store.discard_job(job)

    def run_maintenance(self, elapsed_seconds: float) -> None:
        """Does the periodic maintenance. `elapsed_seconds` is the time since the last call."""
        self._store.expire_blocks()
        for process in self._idle_processes:
            process.release_free_memory()
        for job in self._active_jobs:
            job.max_batch_seconds *= 0.5 ** (elapsed_seconds / _HALF_LIFE_SECONDS)
        self._dispatch_work()

    async def call_function[T](
        self,
        function: Callable[..., T],
        job_key: str,
        pickled_job: bytes,
        *arguments: Any,
        excluded_pids: set[int] | None = None,
    ) -> CallResult[T]:
        """Runs `ComputeProcess.call_function` in the next idle process, for a job being opened.

        The arguments, result and errors are those of that method. An overdue call is hedged.
        """

        async def call_process() -> CallResult[T]:
            async with self._acquire_process(self._opening_group) as process:
                return await process.call_function(
                    function, job_key, pickled_job, *arguments, excluded_pids=excluded_pids
                )

        hedge_delay = STRAGGLER_FACTOR * MIN_STRAGGLER_SECONDS
        return await run_hedged(call_process(), call_process, hedge_delay)

    def _dispatch_work(self) -> None:
        while self._idle_processes and (group := self._select_group()):
            if not group.process_requests:
                assert isinstance(group, JobQueue)
                self._start_batch(group, self._idle_processes.pop())
            elif not (request := group.process_requests.popleft()).done():
                request.set_result(self._idle_processes.pop())

    def _select_group(self) -> FairShareGroup | None:
        """Returns the group with the least compute time among those that can use a process."""
        jobs = self._active_jobs = {
            job: None for job in self._active_jobs if job.batches or job.queued_count
        }
        candidates = [group for group in (self._opening_group, *jobs) if group.process_requests]
        on_time_count = sum(len(job.batches) - len(job.list_overdue_batches()) for job in jobs)
        if on_time_count < self._max_concurrency:
            running_bytes = sum(job.running_bytes for job in jobs)
            candidates += [job for job in jobs if self._can_start_batch(job, running_bytes)]
        for group in candidates:  # A group earns no credit while it is idle.
            group.busy_seconds = max(group.busy_seconds, self._virtual_time)
        selected = min(
            candidates,
            key=lambda group: (group.busy_seconds, not group.has_required_blocks),
            default=None,
        )
        if selected is not None:
            self._virtual_time = selected.busy_seconds
        return selected

    def _can_start_batch(self, job: JobQueue, running_bytes: int) -> bool:
        return job.has_required_blocks or (
            job.queued_count > 0
            and self._store.memory.has_capacity(job.key, running_bytes + job.block_bytes)
        )

    def _choose_batch_size(self, job: JobQueue) -> int:
        # The other processes must get their share of the queued blocks.
        blocks_per_process = (job.queued_count - 1) // self._max_concurrency
        size = min(int(BATCH_SECONDS / job.block_seconds), _MAX_BATCH_BLOCKS, blocks_per_process)
        expected_bytes = job.running_bytes + size * job.block_bytes
        if job.has_crashed or not self._store.memory.has_capacity(job.key, expected_bytes):
            return 1
        return max(size, 1)

    def _start_batch(self, job: JobQueue, process: ComputeProcess) -> None:
        block_ids = job.blocks.start_blocks(self._choose_batch_size(job))
        batch = BlockBatch(deque(block_ids), time.monotonic())
        job.batches[batch] = asyncio.create_task(self._run_batch(job, batch, process))

    async def _run_batch(self, job: JobQueue, batch: BlockBatch, process: ComputeProcess) -> None:
        is_cancelled = False
        try:
            for block in await self._runner.compute_blocks(job, list(batch.pending_ids), process):
                await self._complete_block(job, batch.pending_ids[0], block)
                batch.pending_ids.popleft()
        except asyncio.CancelledError:
            # The job was abandoned, so only what a new loader has required since then is needed.
            is_cancelled = True
            raise
        finally:
            job.blocks.requeue_blocks(batch.pending_ids, only_required=is_cancelled)
            del job.batches[batch]
            job.busy_seconds += time.monotonic() - batch.start_time
            self._idle_processes.append(process)
            if not process.is_closed:
                self._dispatch_work()

    async def _complete_block(self, job: JobQueue, block_id: BlockId, block: StoredBlock) -> None:
        if not block.has_transient_failure:  # The next attempt may succeed, so it is not stored.
            await self._store.put_block(job, block_id, block)
            if job.blocks.records[block_id].is_released:
                self._store.mark_evictable(job, block_id)
        if job.blocks.complete_block(block_id, block) is BlockState.QUARANTINED:
            loop = asyncio.get_running_loop()
            loop.call_later(_QUARANTINE_SECONDS, job.blocks.end_quarantine, block_id)

    @asynccontextmanager
    async def _acquire_process(self, group: FairShareGroup) -> AsyncIterator[ComputeProcess]:
        """Waits for an idle process, and charges `group` for the time that it holds it."""
        request: asyncio.Future[ComputeProcess] = asyncio.get_running_loop().create_future()
        group.process_requests.append(request)
        self._dispatch_work()
        start_time = math.inf
        try:
            process = await request
            start_time = time.monotonic()
            yield process
        finally:
            # A task can be cancelled after its request was granted, and before it resumes.
            if not request.cancel() and not request.cancelled():
                group.busy_seconds += max(time.monotonic() - start_time, 0)
                self._idle_processes.append(request.result())
                self._dispatch_work()
