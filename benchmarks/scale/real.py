"""Reads many feeds from real workers, verifies the stream, and counts block computations."""

import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from threading import Barrier, Lock
from typing import NamedTuple
from unittest import mock

import numpy as np
import xxhash

from benchmarks.scale import pipelines, setup
from benchmarks.scale.costs import BlockProfile, RpcCosts
from benchmarks.scale.model import Scenario
from benchmarks.scale.simulation import SimulationResult, simulate_scenario
from feedline.client import Loader
from feedline.cluster.connection import WorkerConnection
from feedline.ordering.windows import SourcePartition

HOST_COUNT, WORKER_COUNT = 64, 8
_OPEN_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class EpochResult:
    """The measurements of one epoch on all hosts and workers."""

    partition: SourcePartition
    row_count: int
    is_correct: bool  # The feeds' concatenated batches equal the rows of in-process iteration.
    counters: Counter  # RPCs and computed blocks.
    compute_seconds: float
    seconds: float

    @property
    def computations_per_block(self) -> float:
        """It is 1 if no block was recomputed."""
        return self.counters["computed"] / self.partition.block_count


class _FeedResult(NamedTuple):
    """The measurements of one host."""

    partition: SourcePartition
    row_digests: list[list[int]]  # One list for each batch.
    counters: Counter
    seconds: float


def read_epoch(workers: list[setup.WorkerProcess], args: dict) -> EpochResult:
    """Reads one epoch of the text pipeline with `args` from `workers`, on HOST_COUNT loaders.

    Each loader has its own process, since their 900 threads would otherwise contend for one GIL.
    """
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__])
    initial_totals, addresses = _read_worker_totals(workers), [worker.address for worker in workers]
    with context.Manager() as manager, ProcessPoolExecutor(HOST_COUNT, context) as executor:
        barrier = manager.Barrier(HOST_COUNT, timeout=_OPEN_TIMEOUT_SECONDS)
        feeds = list(executor.map(partial(_read_feed, addresses, args, barrier), range(HOST_COUNT)))
    counters = sum((feed.counters for feed in feeds), Counter())
    counters["computed"], compute_seconds = _read_worker_totals(workers) - initial_totals
    batches = zip(*(feed.row_digests for feed in feeds), strict=True)
    digests = [digest for batch in batches for feed_digests in batch for digest in feed_digests]
    expected = list(map(_hash_row, pipelines.text(**args | {"sleep_seconds": 0})))
    seconds = max(feed.seconds for feed in feeds)
    return EpochResult(
        feeds[0].partition, len(digests), digests == expected, counters, compute_seconds, seconds
    )


def simulate_epoch(
    measured: EpochResult, gzip: bool, profile: BlockProfile, rpc_costs: RpcCosts
) -> SimulationResult:
    """Simulates the `measured` epoch on `gzip` or plain files, with `rpc_costs`.

    The row count and compute time in `profile` are replaced by those measured on the shared cores.
    """
    partition = measured.partition
    profile = replace(
        profile,
        row_count=round(measured.row_count / partition.block_count),
        compute_seconds=measured.compute_seconds / partition.block_count,
        decompress_seconds=0,
    )
    scenario = Scenario(
        HOST_COUNT, WORKER_COUNT, gzip, profile, rpc_costs, partition=partition, process_count=1
    )
    return simulate_scenario(scenario, sys.maxsize, host_slowdown=HOST_COUNT)


def _read_feed(addresses: list[str], args: dict, barrier: Barrier, feed_index: int) -> _FeedResult:
    counters, lock = Counter(), Lock()

    def count_calls(method, counter_name: str):
        def call_method(*arguments, **options):
            with lock:
                counters[counter_name] += 1
            return method(*arguments, **options)

        return mock.patch.object(WorkerConnection, method.__name__, call_method)

    options = {"batch_size": HOST_COUNT * Scenario.rows_per_host, "feed": (feed_index, HOST_COUNT)}
    with Loader("text", args=args, workers=addresses, **options) as loader:
        barrier.wait()
        start_time = time.monotonic()
        with (
            count_calls(WorkerConnection.prepare, "prepares"),
            count_calls(WorkerConnection.fetch, "fetches"),
        ):
            row_digests = list(map(_hash_valid_rows, loader))
        (partition,) = loader._plan.partitions
        return _FeedResult(partition, row_digests, counters, time.monotonic() - start_time)


def _hash_row(row: dict) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(row[name].tobytes() for name in sorted(row)))


def _hash_valid_rows(batch: dict) -> list[int]:
    indices = np.flatnonzero(batch.pop("valid"))
    return [_hash_row({name: array[index] for name, array in batch.items()}) for index in indices]


def _read_worker_totals(workers: list[setup.WorkerProcess]) -> np.ndarray:
    """Returns the number of blocks that `workers` have computed, and their busy seconds."""
    names = ("blocks_total", "busy_seconds_total")
    return np.array([sum(worker.get_metric(name) for worker in workers) for name in names])
