"""The background threads of a loader, from one position in the stream on.

The planner thread walks the order and groups its steps into chunks. Fetch threads get each chunk's
rows. The builder thread turns them into batches, and starts their transfer to devices while the
trainer computes.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feedline.client.batching.assembler import BatchAssembler
from feedline.client.batching.builder import FetchedRows
from feedline.client.prefetch.buffer_pool import BufferPool
from feedline.client.prefetch.fetch import Fetch
from feedline.client.prefetch.manifest_fetcher import ManifestFetcher
from feedline.client.prefetch.step_planner import BatchingConfig, Step, StepPlanner
from feedline.client.stats import Stats, count_tokens
from feedline.cluster.rpc_group import RpcGroup, StoppedError
from feedline.cluster.worker_pool import WorkerPool
from feedline.common import malloc_tuning
from feedline.ordering.block_index import BlockNotReadyError
from feedline.ordering.nodes import Cursor
from feedline.protocol.errors import FeedlineError
from feedline.protocol.schema import Slot
from feedline.protocol.transport import Receiver

_FETCH_THREAD_COUNT = 2
# The prefetch budget is divided among this many chunks, so that several are in flight at once.
_CHUNKS_PER_BUDGET = 5
_MAX_STEPS_PER_CHUNK = 1024
# Ready batches use device memory, so few are buffered: two, or more if they are small.
_MAX_READY_BYTES, _MAX_READY_BATCHES = 8 << 20, 256
_MAX_BATCHES_PER_WAKEUP = 32
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.5
_JOIN_TIMEOUT_SECONDS = 2


class ReadyBatch(NamedTuple):
    """An assembled batch, and the step that it was built from."""

    batch: Any  # None at the end of the stream.
    step: Step


@dataclass
class _Chunk:
    """Consecutive steps whose rows are fetched together."""

    steps: list[Step]
    row_counts: list[int]  # This host's rows in each step.
    fetch: Fetch
    slots: Future[list[Slot]] = field(default_factory=Future)


def get_default_budget(host_count: int) -> int:
    """Returns the default prefetch budget in bytes for each of `host_count` hosts.

    With many hosts each has few rows in a block, so a fetch must cover more blocks.
    """
    return min(max(host_count, 128), 1024) << 20


class Prefetcher:
    """Starts the threads, and hands their batches to the trainer's thread.

    Args:
        worker_pool: The workers.
        batching: The plan and the batch settings.
        assembler: Selects this host's rows of a step, and builds its batch.
        cursor: The position before the first batch.
        budget_bytes: The limit on fetched rows that are not yet in batches, which two chunks may
            always exceed. None for `get_default_budget`.
        stats: The loader's counters, to which fetched rows, bytes and tokens are added.
        receiver: The transport that delivers the rows.
    """

    def __init__(
        self,
        worker_pool: WorkerPool,
        batching: BatchingConfig,
        assembler: BatchAssembler,
        cursor: Cursor,
        budget_bytes: int | None,
        stats: Stats,
        receiver: Receiver,
    ) -> None:
        self._worker_pool, self._assembler, self._stats = worker_pool, assembler, stats
        malloc_tuning.reuse_large_buffers()
        self._rpc_group, self._buffer_pool, self._receiver = RpcGroup(), BufferPool(), receiver
        host_rows = assembler.get_host_rows()
        self._budget_bytes = budget_bytes or get_default_budget(host_rows.host_count)
        self._chunk_target_bytes = max(self._budget_bytes // _CHUNKS_PER_BUDGET, 1)
        self._manifest_fetcher = ManifestFetcher(worker_pool, self._rpc_group, host_rows)
        self._step_planner = StepPlanner(batching, cursor, self._manifest_fetcher)
        self._fetch_queue: queue.SimpleQueue[_Chunk | None] = queue.SimpleQueue()
        self._build_queue: queue.SimpleQueue[_Chunk | Step | BaseException] = queue.SimpleQueue()
        self._awaited_chunk: _Chunk | None = None  # The builder thread is waiting for its rows.
        # Guards the state below. Each thread has its own condition, because wakeups are expensive.
        self._lock = threading.RLock()
        self._planner_wakeup = threading.Condition(self._lock)
        self._builder_wakeup = threading.Condition(self._lock)
        self._trainer_wakeup = threading.Condition(self._lock)
        self._unbuilt_chunk_bytes: deque[int] = deque()
        self._ready_batches: deque[ReadyBatch | BaseException] = deque()
        ready_bytes = min(_MAX_READY_BYTES, self._chunk_target_bytes)
        fitting_batches = ready_bytes // max(assembler.count_batch_bytes(), 1)
        self._max_ready_batches = min(max(fitting_batches, 2), _MAX_READY_BATCHES)
        self._batches_per_wakeup = (
            min(self._max_ready_batches, _MAX_BATCHES_PER_WAKEUP) if fitting_batches > 2 else 1
        )
        loops = [self._run_planner, self._run_builder, *[self._run_fetcher] * _FETCH_THREAD_COUNT]
        self._threads = [
            threading.Thread(target=_run_until_stopped, args=[loop], name="feedline", daemon=True)
            for loop in loops
        ]
        for thread in self._threads:
            thread.start()

    def is_ready(self) -> bool:
        """Returns whether the next batch, the end of the stream or an error is available."""
        return bool(self._ready_batches)

    def wait_until_ready(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for `is_ready`, and returns its result."""
        with self._lock:
            return self._trainer_wakeup.wait_for(self.is_ready, timeout)

    def pop_batch(self) -> ReadyBatch:
        """Removes and returns the next batch. `is_ready` must be true.

        The end of the stream and errors are not removed, so later calls repeat them.

        Raises:
            Exception: The error that a background thread had at this step.
        """
        item = self._ready_batches[0]
        if isinstance(item, BaseException):
            raise item.with_traceback(None) if isinstance(item, FeedlineError) else item
        if item.batch is not None:
            self._ready_batches.popleft()
            if not self._ready_batches:
                _notify_conditions(self._builder_wakeup)
        return item

    def describe_wait(self) -> str:
        """Returns what the next batch is waiting for, for a timeout's message."""
        chunk = self._awaited_chunk
        if chunk is not None and chunk.fetch.wait_description:
            return chunk.fetch.wait_description
        return self._manifest_fetcher.wait_description or "the next batch"

    def stop(self) -> None:
        """Cancels the calls in flight, and waits briefly for the threads to exit."""
        self._rpc_group.stop()
        for _ in range(_FETCH_THREAD_COUNT):
            self._fetch_queue.put(None)
        self._build_queue.put(StoppedError())
        _notify_conditions(self._planner_wakeup, self._builder_wakeup, self._trainer_wakeup)
        for thread in self._threads:
            # The garbage collector can finalize the loader on any thread.
            if thread is not threading.current_thread():
                thread.join(_JOIN_TIMEOUT_SECONDS)

    def _wait_until(self, condition: threading.Condition, predicate: Callable[[], bool]) -> None:
        with self._lock:
            condition.wait_for(lambda: predicate() or self._rpc_group.stopped.is_set())
        self._rpc_group.sleep_unless_stopped()

    def _has_budget_for_chunk(self) -> bool:
        sizes = self._unbuilt_chunk_bytes
        return len(sizes) < 2 or sum(sizes) + self._chunk_target_bytes <= self._budget_bytes

    def _run_planner(self) -> None:
        final_item: Step | BaseException | None = None
        try:
            while final_item is None:
                self._wait_until(self._planner_wakeup, self._has_budget_for_chunk)
                final_item = self._plan_chunk()
                if final_item is None:
                    self._step_planner.advance_lookahead()
                    self._manifest_fetcher.prefetch_blocks()
        except Exception as error:
            final_item = error
        self._build_queue.put(final_item)

    def _plan_chunk(self) -> Step | BaseException | None:
        """Queues a chunk of the steps whose manifests have arrived. It waits only for the first.

        Returns:
            The empty step or the error that ends the stream after the chunk, if any.
        """
        planner, assembler = self._step_planner, self._assembler
        steps, local_refs = list[Step](), []
        chunk_bytes, fixed_row_bytes = 0, assembler.count_slot_bytes()
        final_item: Step | BaseException | None = None
        try:
            while chunk_bytes < self._chunk_target_bytes and len(steps) < _MAX_STEPS_PER_CHUNK:
                step = planner.plan_next_step(may_wait=not steps)
                if not len(step.refs):
                    final_item = step
                    break
                logical_indices, _ = assembler.get_layout(step.shape).select_existing_rows(
                    len(step.refs)
                )
                steps.append(step)
                local_refs.append(step.refs[logical_indices])
                row_bytes = fixed_row_bytes + planner.max_ragged_bytes_per_row
                chunk_bytes += step.refs.nbytes + len(logical_indices) * row_bytes
        except BlockNotReadyError:
            pass
        except FeedlineError as error:  # The steps before it are still served.
            final_item = error
        if steps:
            row_requests = planner.block_index.group_by_block(np.concatenate(local_refs))
            planner.block_index.release()
            chunk = _Chunk(steps, list(map(len, local_refs)), Fetch(row_requests, assembler.schema))
            with self._lock:
                self._unbuilt_chunk_bytes.append(chunk_bytes)
            self._fetch_queue.put(chunk)
            self._build_queue.put(chunk)
        return final_item

    def _run_fetcher(self) -> None:
        while (chunk := self._fetch_queue.get()) is not None:
            try:
                slots = chunk.fetch.run(
                    self._worker_pool, self._rpc_group, self._buffer_pool, self._receiver
                )
            except Exception as error:
                chunk.slots.set_exception(error)
                continue
            with self._lock:
                self._stats.fetched_rows += chunk.fetch.row_count
                self._stats.fetched_bytes += chunk.fetch.received_bytes
            chunk.slots.set_result(slots)
            del chunk, slots  # Otherwise they would stay in memory while this thread waits.

    def _run_builder(self) -> None:
        try:
            while isinstance(item := self._build_queue.get(), _Chunk):
                self._build_batches(item)
        except Exception as error:
            item = error
        self._ready_batches.append(ReadyBatch(None, item) if isinstance(item, Step) else item)
        _notify_conditions(self._trainer_wakeup)

    def _build_batches(self, chunk: _Chunk) -> None:
        self._awaited_chunk = chunk
        chunk.slots.add_done_callback(lambda _: _notify_conditions(self._builder_wakeup))
        self._wait_until(self._builder_wakeup, chunk.slots.done)
        slots, start = chunk.slots.result(), 0
        self._awaited_chunk = None
        padded_token_count = sum(
            (step.shape[1] or 0) * row_count
            for step, row_count in zip(chunk.steps, chunk.row_counts, strict=True)
        )
        count_tokens(self._stats, self._assembler.schema, slots, padded_token_count)
        fetched_rows = FetchedRows(self._assembler.schema, slots)
        for step, row_count in zip(chunk.steps, chunk.row_counts, strict=True):
            if len(self._ready_batches) >= self._max_ready_batches:
                self._wait_for_capacity()
            batch = self._assembler.assemble_batch(step.shape, fetched_rows, start, len(step.refs))
            self._ready_batches.append(ReadyBatch(batch, step))
            # A waiting trainer is woken once for several small batches, and at the chunk's end.
            if len(self._ready_batches) == self._batches_per_wakeup:
                _notify_conditions(self._trainer_wakeup)
            start += row_count
        with self._lock:
            self._unbuilt_chunk_bytes.popleft()
            _notify_conditions(self._planner_wakeup, self._trainer_wakeup)

    def _wait_for_capacity(self) -> None:
        """Polls, with exponential backoff, until the trainer has taken half of the ready batches.

        Waking this thread would be the most expensive part of next(), and could cost the trainer
        its core or the GIL. The interval grows slowly enough to end before the other half is taken.
        """
        poll_seconds = _MIN_POLL_SECONDS
        with self._lock:
            while (
                len(self._ready_batches) > self._max_ready_batches // 2
                and not self._rpc_group.stopped.is_set()
            ):
                self._builder_wakeup.wait(poll_seconds)
                poll_seconds = min(1.5 * poll_seconds, _MAX_POLL_SECONDS)
        self._rpc_group.sleep_unless_stopped()


def _notify_conditions(*conditions: threading.Condition) -> None:
    for condition in conditions:
        with condition:
            condition.notify()


def _run_until_stopped(loop: Callable[[], None]) -> None:
    with suppress(StoppedError):
        loop()
