"""Measures, on a real worker, the CPU time and memory that the simulation charges."""

import io
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from isal import igzip

from benchmarks.scale import setup
from feedline.client import Loader
from feedline.client.prefetch.buffer_pool import BufferPool
from feedline.client.prefetch.fetch import Fetch
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.connection_state import ConnectionEvent
from feedline.cluster.handshake import open_plan
from feedline.cluster.rpc_group import RpcGroup
from feedline.cluster.worker_pool import WorkerPool
from feedline.ordering.block_index import ComputedBlock
from feedline.ordering.plan import Plan
from feedline.ordering.windows import SequentialEpoch
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.transport import GrpcStreamReceiver
from feedline.sources.base.file_partitioning import BLOCK_BYTES

_BLOCK_COUNT = 48
_CONNECTION_COUNT, _PING_SECONDS = 256, 3
# Measurements of both sides are arrays with these indices.
_WORKER, _HOST = 0, 1


@dataclass(frozen=True)
class CallCost:
    """The CPU seconds of an RPC, of each block in its request, and of each row in its response."""

    per_call: float
    per_block: float = 0
    per_row: float = 0

    def get_seconds(self, block_count: float = 0, row_count: float = 0) -> float:
        """Returns the CPU seconds of one RPC for `block_count` blocks and `row_count` rows."""
        return self.per_call + self.per_block * block_count + self.per_row * row_count


@dataclass(frozen=True)
class BlockProfile:
    """The size and the CPU cost of one block of a pipeline."""

    plan: Plan
    row_count: int
    row_bytes: float
    compute_seconds: float  # In a compute process.
    front_seconds: float  # In the front process, to receive and store it.
    decompress_seconds: float  # If it is part of a gzip file.

    @property
    def block_bytes(self) -> float:
        """The size of all its rows."""
        return self.row_count * self.row_bytes


@dataclass(frozen=True)
class RpcCosts:
    """The costs of RPCs and connections, in a worker's front process and on a host."""

    worker_prepare: CallCost
    worker_fetch: CallCost
    worker_ping_load: float  # CPU seconds per second, for one connection's keepalive pings.
    worker_connection_bytes: float
    host_prepare_seconds: float  # Only gRPC's share. The simulation runs the other code.
    host_fetch: CallCost  # Its per-row cost includes building batches.
    host_ping_load: float
    host_connection_bytes: float


class _CostProfiler:
    """Opens the text pipeline with `args` on `worker`, and measures operations on its blocks."""

    def __init__(self, worker: setup.WorkerProcess, args: dict) -> None:
        self._address, self._args = worker.address, args
        job = pb.Job(pipeline="text", args=json.dumps(args, separators=",:"), loader="costs")
        self._pool = WorkerPool([worker.address], job)
        self._plan = open_plan(self._pool, 120, lambda: None)
        (self._connection,) = self._pool.workers
        self._blocks: list[ComputedBlock] = []
        self._buffer_pool = BufferPool()
        self._front_process = psutil.Process(worker.pid)

    def close(self) -> None:
        self._pool.close()

    def profile_blocks(self, max_blocks: int) -> BlockProfile:
        self._compute_blocks(1, max_blocks // 4)  # Fills the tokenizer's caches.
        front_start, compute_start = self._read_cpu_clocks()[_WORKER], self._read_compute_clock()
        self._blocks = self._compute_blocks(0, max_blocks)
        front_seconds = self._read_cpu_clocks()[_WORKER] - front_start
        compute_seconds = self._read_compute_clock() - compute_start
        block_count = len(self._blocks)
        row_count = sum(block.manifest.element_count for block in self._blocks)
        return BlockProfile(
            self._plan,
            row_count=row_count // block_count,
            row_bytes=self._fetch_rows(block_count, None).received_bytes / row_count,
            compute_seconds=compute_seconds / block_count,
            front_seconds=front_seconds / block_count,
            decompress_seconds=_measure_decompression(self._args["pattern"]),
        )

    def measure_rpc_costs(self) -> RpcCosts:
        """Uses the blocks that `profile_blocks` has computed."""
        block_count = len(self._blocks)
        row_count = sum(block.manifest.element_count for block in self._blocks)
        prepare_one = self._measure_cpu(lambda: self._prepare_blocks(1), 300)
        prepare_all = self._measure_cpu(lambda: self._prepare_blocks(block_count), 300)
        prepare_per_block = (prepare_all - prepare_one) / (block_count - 1)
        fetch_one = self._measure_cpu(lambda: self._fetch_rows(1, 1), 150)
        fetch_first_rows = self._measure_cpu(lambda: self._fetch_rows(block_count, 1), 150)
        fetch_all = self._measure_cpu(lambda: self._fetch_rows(block_count, None), 8)
        per_block = (fetch_first_rows - fetch_one) / (block_count - 1)
        per_call = fetch_one - per_block
        per_row = (fetch_all - fetch_first_rows)[_WORKER] / (row_count - block_count)
        ping_load, connection_bytes = self._measure_connections()
        return RpcCosts(
            worker_prepare=CallCost(
                (prepare_one - prepare_per_block)[_WORKER], prepare_per_block[_WORKER]
            ),
            worker_fetch=CallCost(per_call[_WORKER], per_block[_WORKER] - per_row, per_row),
            worker_ping_load=ping_load[_WORKER],
            worker_connection_bytes=connection_bytes[_WORKER],
            host_prepare_seconds=prepare_one[_HOST],
            host_fetch=CallCost(per_call[_HOST], per_block[_HOST], self._measure_loader_row()),
            host_ping_load=ping_load[_HOST],
            host_connection_bytes=connection_bytes[_HOST],
        )

    def _compute_blocks(self, epoch: int, max_blocks: int) -> list[ComputedBlock]:
        order = SequentialEpoch(0, self._plan.partitions[0], epoch)
        block_count = min(max_blocks, order.window_count)
        descriptors = [order.get_window(index)[0] for index in range(block_count)]
        block_ids = [descriptor.id.to_proto() for descriptor in descriptors]
        request = pb.PrepareRequest(job=self._pool.job, required=block_ids)
        manifests = []
        while len(manifests) < block_count:
            manifests = self._connection.prepare(request, 60).result().manifests
        return [
            ComputedBlock(descriptors[manifest.block.index], manifest, self._connection)
            for manifest in manifests
        ]

    def _prepare_blocks(self, block_count: int) -> None:
        block_ids = [block.manifest.block for block in self._blocks[:block_count]]
        request = pb.PrepareRequest(job=self._pool.job, prefetch=block_ids)
        self._connection.prepare(request, 60).result()

    def _fetch_rows(self, block_count: int, rows_per_block: int | None) -> Fetch:
        row_requests, start = [], 0
        for block in self._blocks[:block_count]:
            row_indices = np.arange(rows_per_block or block.manifest.element_count)
            row_requests.append((block, row_indices, start + row_indices))
            start += len(row_indices)
        fetch = Fetch(row_requests, self._plan.schema)
        fetch.run(self._pool, RpcGroup(), self._buffer_pool, GrpcStreamReceiver())
        return fetch

    def _read_cpu_clocks(self) -> np.ndarray:
        status = self._connection.stub.Status(pb.StatusRequest(), timeout=60)
        return np.array([status.front_cpu_seconds, time.process_time()])

    def _read_compute_clock(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._front_process.children())

    def _measure_cpu(self, function: Callable[[], object], call_count: int) -> np.ndarray:
        """Returns each side's CPU seconds per call. Calls overlap, as those of many hosts do."""
        samples = []
        with ThreadPoolExecutor(4) as executor:
            for _ in range(3):
                start_clocks = self._read_cpu_clocks()
                list(executor.map(lambda _: function(), range(call_count)))
                samples.append((self._read_cpu_clocks() - start_clocks) / call_count)
        return np.median(samples, axis=0)

    def _measure_loader_row(self) -> float:
        """Returns a Loader's CPU seconds per row."""
        with Loader("text", args=self._args, workers=self._address, batch_size=8) as loader:
            start_time = time.process_time()
            row_count = sum(len(batch["valid"]) for batch in loader)
            return (time.process_time() - start_time) / row_count

    def _measure_connections(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each side's CPU load and memory for one connection."""
        processes = [self._front_process, psutil.Process()]
        memory_bytes = -np.array([process.memory_info().rss for process in processes])
        connections = [
            WorkerConnection(self._address, "", self._pool.channel_factory)
            for _ in range(_CONNECTION_COUNT)
        ]
        request = pb.FetchRequest(job=self._pool.job)
        for block in self._blocks:
            request.blocks.add(
                block=block.manifest.block, digest=block.manifest.digest, rows=bytes(4)
            )
        for connection in connections:  # Buffers grow with use.
            connection.state_machine.apply_event(ConnectionEvent.OPEN_SUCCEEDED, time.monotonic())
            with connection.fetch(request, 60) as frames:
                list(frames)
        watch_calls = [
            connection.stub.Watch.future(
                pb.WatchRequest(job={"loader": str(index)}, wait_seconds=10)
            )
            for index, connection in enumerate(connections)
        ]
        time.sleep(1)
        start_clocks = self._read_cpu_clocks()
        time.sleep(_PING_SECONDS)
        cpu_load = (self._read_cpu_clocks() - start_clocks) / _PING_SECONDS
        memory_bytes += [process.memory_info().rss for process in processes]
        for connection, call in zip(connections, watch_calls, strict=True):
            call.cancel()
            connection.channel.close()
        return cpu_load / _CONNECTION_COUNT, memory_bytes.clip(0) / _CONNECTION_COUNT


def measure_costs(
    pattern: str, tokenizers: dict[str, str]
) -> tuple[dict[str, BlockProfile], RpcCosts]:
    """Returns a block profile for each of `tokenizers` on the files in `pattern`, and RPC costs."""
    profiles, rpc_costs = {}, None
    with setup.start_workers(1) as (worker,):
        for name, tokenizer in tokenizers.items():
            args = {"pattern": pattern, "tokenizer": tokenizer}
            with closing(_CostProfiler(worker, args)) as profiler:
                max_blocks = _BLOCK_COUNT // 4 if rpc_costs else _BLOCK_COUNT
                profiles[name] = profiler.profile_blocks(max_blocks)
                rpc_costs = rpc_costs or profiler.measure_rpc_costs()
    return profiles, rpc_costs


def _measure_decompression(pattern: str) -> float:
    """Returns the CPU seconds to decompress one block of the files in `pattern` to disk."""
    text = min(Path(pattern).parent.iterdir()).read_bytes()[: 8 * BLOCK_BYTES]
    compressed = igzip.compress(text)
    with tempfile.TemporaryFile() as scratch_file, igzip.open(io.BytesIO(compressed)) as file:
        start_time = time.process_time()
        shutil.copyfileobj(file, scratch_file, 1 << 20)
        scratch_file.flush()
        return (time.process_time() - start_time) * BLOCK_BYTES / len(text)
