"""The Loader: batches from a pipeline, on every trainer host."""

import json
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from feedline.client import host_consistency
from feedline.client.batching import tf_dataset
from feedline.client.batching.assembler import BatchAssembler, BatchOptions
from feedline.client.batching.builder import PadValues
from feedline.client.metrics import publish_metrics
from feedline.client.prefetch.manifest_fetcher import ManifestFetcher
from feedline.client.prefetch.prefetcher import Prefetcher
from feedline.client.prefetch.step_planner import BatchingConfig, StepPlanner, get_batch_shapes
from feedline.client.session import Session
from feedline.client.state import restore_state, save_state
from feedline.client.stats import Stats, StatsCollector
from feedline.cluster.credentials import Credentials
from feedline.cluster.handshake import WARNING_INTERVAL_SECONDS
from feedline.cluster.rpc_group import RpcGroup
from feedline.common.hashing import digest_bytes
from feedline.common.validation import validate_integer, validate_optional_count
from feedline.ordering.nodes import Cursor
from feedline.protocol.errors import WorkerError
from feedline.protocol.transport import GrpcStreamReceiver

log = logging.getLogger(__name__)

# Larger timeouts, such as infinity, overflow the deadlines of locks and of gRPC.
_MAX_TIMEOUT_SECONDS = 1e8

_LOADERS: weakref.WeakSet[Loader] = weakref.WeakSet()


class Loader:
    """An iterator over the batches of a pipeline. Use it from one thread.

    The logical batches depend only on the pipeline, its data and `batch_size`. Every batch is a
    dict with a `"valid"` leaf, which is False on padding rows.

    Args:
        pipeline: The name of a pipeline that `workers` serve, or a Pipeline object, which then
            runs in an embedded worker process.
        batch_size: Rows in the global, logical batch. None if each element of the pipeline is one
            whole batch.
        args: Keyword arguments for the named pipeline's function, as JSON values.
        workers: "host:port", or a list of them. A name with many addresses means all of them.
        sharding: A sharding, which is trimmed to each leaf's rank, or a dict of them. With it the
            leaves are global jax.Arrays, and without it NumPy arrays.
        feed: For NumPy batches, `(index, count)` selects one of `count` equal, consecutive slices.
        drop_last: Drop a short last batch instead of padding it.
        physical_batch_size: Rows after padding. By default the minimum that the shards allow.
        logical_feed_indices: The feeds (JAX processes, or indices of `feed`) that get equal,
            consecutive parts of the logical batch, in this order. Other feeds get only padding.
        pad_values: The value of each field in padding, 0 by default. Also a function that is
            given the Specs of a row and returns such a dict.
        dispatch_matrix: Add AXLearn's physical-to-logical matrix to each batch.
        timeout: Seconds that opening, and each `next()`, may wait.
        prefetch_bytes: The maximum size of the prefetched rows, or two batches if that is larger.
            By default 128 MiB, or 1 MiB per host up to 1 GiB.
        credentials: TLS and a token for `workers`. By default, from the environment.
        version: The version to use where workers serve several.
        processes: The compute processes of the embedded worker. By default one per core, up to 16.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or conflicts with another or with the pipeline.
        PipelineError: The pipeline cannot be built or opened, or is not deterministic.
        WorkerError: The workers reject the client, or serve different versions.
        TimeoutError: No worker opened the pipeline within `timeout`.
    """

    def __init__(
        self,
        pipeline: Any,
        *,
        batch_size: int | None,
        args: Mapping[str, Any] | None = None,
        workers: str | Sequence[str] | None = None,
        sharding: Any = None,
        feed: tuple[int, int] | None = None,
        drop_last: bool = False,
        physical_batch_size: int | None = None,
        logical_feed_indices: Sequence[int] | None = None,
        pad_values: PadValues | None = None,
        dispatch_matrix: bool = False,
        timeout: float = 300,
        prefetch_bytes: int | None = None,
        credentials: Credentials | None = None,
        version: str | None = None,
        processes: int | None = None,
    ) -> None:
        batch_size = validate_optional_count("batch_size", batch_size)
        physical_batch_size = validate_optional_count("physical_batch_size", physical_batch_size)
        if sharding is not None and feed is not None:
            raise ValueError("Give sharding or feed, not both: a sharding says which rows to get.")
        if not (isinstance(timeout, int | float | np.number) and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._timeout = min(timeout, _MAX_TIMEOUT_SECONDS)
        self._prefetch_bytes = validate_optional_count("prefetch_bytes", prefetch_bytes)
        options = BatchOptions(
            sharding, feed, physical_batch_size, logical_feed_indices, pad_values, dispatch_matrix
        )
        # At most one. The finalizer needs it, and must not refer to the loader.
        self._prefetchers: list[Prefetcher] = []
        with ExitStack() as resources:
            self._session = session = resources.enter_context(
                Session(
                    pipeline,
                    whole_batches=batch_size is None,
                    timeout=self._timeout,
                    args=args,
                    workers=workers,
                    credentials=credentials,
                    version=version,
                    processes=processes,
                )
            )
            self._plan, self._worker_pool = session.plan, session.worker_pool
            self._embedded_worker = session.embedded_worker
            self._assembler = BatchAssembler(
                self._plan.schema, get_batch_shapes(self._plan, batch_size), options
            )
            session.start_monitoring(self._assembler.get_host_rows().host_count)
            self._collector = StatsCollector(self._worker_pool)
            resources.enter_context(publish_metrics(self._collector))
            resources.callback(_stop_prefetchers, self._prefetchers)
            self._resources, self._owner_pid = resources.pop_all(), os.getpid()
            self._finalizer = weakref.finalize(
                self, _release_resources, self._resources, self._owner_pid
            )
            _LOADERS.add(self)
        self._batching = BatchingConfig(
            self._plan, batch_size, drop_last, self._assembler.narrowed_dtypes
        )
        self._stats = self._collector.stats
        self._step, self._cursor, self._exhausted = 0, self._plan.order.make_start_cursor(), False

    @property
    def step(self) -> int:
        """The number of batches returned or skipped since the start of the stream."""
        return self._step

    @property
    def version(self) -> str:
        """A digest of the data, operators and code that this loader reads."""
        return self._session.version

    @property
    def element_spec(self) -> Any:
        """A batch with shapes and types as leaves. A tuple of them if batches have several."""
        specs = self._assembler.get_specs()
        return specs[0] if len(specs) == 1 else tuple(specs)

    def __iter__(self) -> Self:
        """Starts prefetching, and returns the loader. Raises RuntimeError if it is exhausted."""
        if self._exhausted:
            raise RuntimeError(
                f"The loader ended at step {self._step}, so this loop would do nothing. Call "
                "reset() to start over, or add repeat() to the pipeline."
            )
        self._ensure_prefetcher()
        return self

    def __next__(self) -> Any:
        """Returns the next batch. After an error, the position is unchanged.

        Raises:
            PipelineError: A block of this step cannot be computed.
            WorkerError: The workers failed on a block repeatedly, or disagree on its rows.
            TimeoutError: The batch did not arrive within `timeout`.
            RuntimeError: The loader is closed, or was opened before this process forked.
        """
        prefetcher = self._ensure_prefetcher()
        if not prefetcher.is_ready():
            self._wait_for_batch(prefetcher)
        try:
            batch, step = prefetcher.pop_batch()
            if batch is not None:
                self._step, self._cursor = self._step + 1, step.cursor
        except WorkerError, KeyboardInterrupt:
            # The next call restarts prefetching at the cursor: workers may have recovered by then,
            # and an interrupt may have arrived between pop() and the update of the cursor.
            _stop_prefetchers(self._prefetchers)
            raise
        stats = self._stats
        if not self._exhausted:
            for reason, count in step.drops:
                stats.dropped[reason] = stats.dropped.get(reason, 0) + count
        if batch is None:
            self._exhausted = True
            raise StopIteration
        stats.batches += 1
        stats.rows += len(step.refs)
        stats.padding_rows += self._assembler.get_layout(step.shape).physical_size - len(step.refs)
        return batch

    def get_state(self) -> dict[str, Any]:
        """Returns the position after the last returned batch, as a small JSON value."""
        return save_state(self._plan, self._step, self._cursor)

    def set_state(self, state: dict[str, Any], *, allow: str | Iterable[str] = ()) -> None:
        """Resumes from a saved position.

        Args:
            state: A value of `get_state()`. It may be from another host count, mesh or batch size.
            allow: The changes to the stream to accept: "data", "blocks", "operators", "order",
                "build", "sources" or "weights".

        Raises:
            StateError: `state` is corrupt, or the stream has a change that `allow` does not name.
            ValueError: `allow` has an unknown name.
        """
        self._set_position(*restore_state(self._plan, state, allow))
        self._ensure_prefetcher()

    def check_hosts_agree(self) -> None:
        """Checks that all JAX processes are at the same position in the same stream.

        It is a collective: every process must call it at the same point, for instance after
        opening or restoring, and before saving.

        Raises:
            StateError: The version, step, position, `batch_size` or `drop_last` differs.
            TimeoutError: Another process did not call it within `timeout`.
        """
        position = json.dumps(self.get_state()["position"], sort_keys=True).encode()
        fields = {
            "version": self.version,
            "step": self._step,
            "position": digest_bytes(position),
            "batch_size": self._batching.batch_size,
            "drop_last": self._batching.drop_last,
        }
        host_consistency.check_consistency(fields, self._timeout)

    def reset(self) -> None:
        """Returns to step 0, the start of the stream."""
        self._set_position(0, self._plan.order.make_start_cursor())

    def skip(self, batches: int) -> None:
        """Advances the position. Workers compute the skipped batches, but send no rows.

        Args:
            batches: The number of batches to skip. If fewer remain, all of them are skipped.

        Raises:
            PipelineError: A block of the skipped steps cannot be computed.
            TimeoutError: A block was not computed within `timeout`. The position is unchanged.
        """
        validate_integer("skip's count", batches, 0)
        self._check_open()
        manifests = ManifestFetcher(self._worker_pool, RpcGroup(), skipping=True)
        planner = StepPlanner(self._batching, self._cursor, manifests, self._timeout)
        step, cursor = self._step, self._cursor
        try:
            while step < self._step + batches:
                skipped_step = planner.plan_next_step(may_wait=True)
                if not len(skipped_step.refs):
                    break
                step, cursor = step + 1, skipped_step.cursor
                planner.block_index.release()
        except TimeoutError:
            message = self._format_wait_message(self._timeout, step, manifests.wait_description)
            raise TimeoutError(message) from None
        if step != self._step:
            self._set_position(step, cursor)

    def to_logical(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the logical batch, gathered from the physical `batch`. It works inside jit."""
        return self._assembler.to_logical(batch)

    def as_tf_dataset(self) -> Any:
        """Returns a tf.data.Dataset that continues from this position, or restarts if exhausted."""

        def get_iterator() -> Loader:
            if self._exhausted:
                self.reset()
            return self

        return tf_dataset.make_dataset(get_iterator, self._plan.schema, self._assembler.get_specs())

    def stats(self) -> Stats:
        """Returns a snapshot of the totals since the loader was opened. Any thread may call it."""
        return self._collector.get_stats()

    def close(self) -> None:
        """Stops the threads and the embedded worker. `get_state` and `stats` still work."""
        if self._finalizer.detach() and os.getpid() == self._owner_pid:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_position(self, step: int, cursor: Cursor) -> None:
        self._check_open()
        prefetched_blocks = self._worker_pool.assignments.list_blocks()
        _stop_prefetchers(self._prefetchers)
        self._worker_pool.assignments.release_blocks(prefetched_blocks)
        self._step, self._cursor, self._exhausted = step, cursor, False
        self._collector.step_offset = step - self._stats.batches

    def _ensure_prefetcher(self) -> Prefetcher:
        # It starts on first use, so that a loader which is about to be restored fetches nothing.
        if not self._prefetchers:
            self._check_open()
            self._prefetchers.append(
                Prefetcher(
                    self._worker_pool,
                    self._batching,
                    self._assembler,
                    self._cursor,
                    self._prefetch_bytes,
                    self._stats,
                    self._embedded_worker.receiver
                    if self._embedded_worker
                    else GrpcStreamReceiver(),
                )
            )
        return self._prefetchers[0]

    def _wait_for_batch(self, prefetcher: Prefetcher) -> None:
        start_time, warning_count = time.monotonic(), 0
        with self._collector.wait_stopwatch:
            while not prefetcher.wait_until_ready(
                min(1, self._timeout - (time.monotonic() - start_time))
            ):
                self._check_open()
                self._session.check_embedded_worker()
                elapsed = time.monotonic() - start_time
                message = self._format_wait_message(elapsed, self._step, prefetcher.describe_wait())
                if elapsed >= self._timeout:
                    raise TimeoutError(message)
                if elapsed // WARNING_INTERVAL_SECONDS > warning_count:
                    warning_count += 1
                    log.warning("%s", message)

    def _format_wait_message(self, seconds: float, step: int, wait_description: str) -> str:
        message = f"Step {step} has waited {seconds:.1f} s for {wait_description}."
        unavailable_workers = self._worker_pool.describe_unavailable()
        return f"{message} Lost: {unavailable_workers}." if unavailable_workers else message

    def _check_open(self) -> None:
        if os.getpid() != self._owner_pid:
            raise RuntimeError(
                "This loader was opened before the process forked, and a child does not inherit "
                "its threads. Use it in the parent, or spawn the child and open a Loader there."
            )
        if not self._finalizer.alive:
            raise RuntimeError(
                "The loader is closed. Open a new one, and give it this one's state."
            )


def _stop_prefetchers(prefetchers: list[Prefetcher]) -> None:
    while prefetchers:
        prefetchers.pop().stop()


def _release_resources(resources: ExitStack, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # A forked child must not stop its parent's worker.
        return
    if threading.current_thread() is threading.main_thread():
        resources.close()
    else:
        # Garbage collection may have interrupted a Feedline or gRPC thread that holds a lock.
        threading.Thread(target=resources.close, name="feedline-close", daemon=False).start()


def _detach_prefetchers() -> None:
    """Makes next() raise in a forked child, rather than repeat the parent's batches and hang."""
    for loader in _LOADERS:
        # The finalizer keeps the old list alive, because freeing its RPCs would call into gRPC.
        loader._prefetchers = []


os.register_at_fork(after_in_child=_detach_prefetchers)
