"""Runs one host's real order, lookahead, block assignment and chunking against simulated workers.

All hosts run the same code on the same manifests, so one host represents all: each of its RPCs is
charged once for every host.
"""

import gc
import sys
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import tee
from types import FunctionType, ModuleType, SimpleNamespace
from unittest import mock

import msgspec

from benchmarks.scale.model import Callback, Clock, Scenario, SimulatedWorker
from feedline.client.batching.assembler import BatchAssembler, BatchOptions
from feedline.client.batching.host_rows import HostRows
from feedline.client.prefetch import hints, manifest_fetcher, prefetcher
from feedline.client.prefetch.step_planner import BatchingConfig, get_batch_shapes
from feedline.client.stats import Stats
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.connection_state import ConnectionEvent
from feedline.cluster.credentials import Credentials
from feedline.cluster.health_monitor import get_watch_seconds
from feedline.cluster.rpc_group import RpcGroup, StoppedError
from feedline.cluster.worker_pool import WorkerPool
from feedline.ordering.nodes import Scan
from feedline.ordering.windows import SourcePartition
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.transport import GrpcStreamReceiver

# Hosts drift apart as far as their prefetched rows allow. They fetch in this many cohorts.
_COHORT_COUNT = 8
_TICK_SECONDS = 0.25


@dataclass(frozen=True)
class SimulationResult:
    """The measurements of one simulation."""

    totals: Counter  # Summed over all hosts and workers, for the whole run.
    seconds: float
    rates: dict[str, float]  # The same counters per second, after a warm-up.
    connections_per_host: int
    planning_bytes: int  # The memory of one host's planner, at the end.
    max_stored_bytes: float  # The peak on any worker.

    @property
    def blocks_per_second(self) -> float:
        """The sustained throughput, which excludes both filling and emptying the block stores."""
        return min(self.rates["computed"], self.rates["delivered"])


class _SimulatedConnection(WorkerConnection):
    """An active connection without a channel. `send_prepare` handles its Prepare requests."""

    def __init__(self, simulation: _Simulation, index: int, send_prepare: Callable) -> None:
        super().__init__(str(index), "", channel_factory=None)
        self.worker, self._send_prepare = simulation.workers[index], send_prepare
        self.process_count = simulation.scenario.process_count
        self.state_machine.apply_event(ConnectionEvent.OPEN_SUCCEEDED, 0)

    def prepare(self, request: pb.PrepareRequest, timeout: float):
        return self._send_prepare(self.worker, request)

    def _open_channel(self) -> None:
        pass


class _SimulatedCall:
    """The future of a Prepare RPC."""

    def __init__(self, simulation: _Simulation) -> None:
        self._simulation, self._serialized_reply = simulation, None

    def set_reply(self, block_indices: list[int], backoff_seconds: float) -> None:
        reply = pb.PrepareReply(backoff_seconds=backoff_seconds)
        row_count = self._simulation.scenario.block_profile.row_count
        for index in block_indices:
            reply.manifests.add(element_count=row_count, digest=1).block.index = index
        self._serialized_reply = reply.SerializeToString()

    def done(self) -> bool:
        return self._serialized_reply is not None

    def result(self) -> pb.PrepareReply:
        with self._simulation.clock:
            self._simulation.clock.run_until(self.done)
        return pb.PrepareReply.FromString(self._serialized_reply)


class _SimulatedRpcGroup(RpcGroup):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def sleep_unless_stopped(self, seconds: float = 0) -> None:
        with self._clock:
            self._clock.sleep(seconds)


class _HinterPair:
    """Runs this host's hinter for its CPU time, and another that sends the hints of all hosts."""

    def __init__(self, simulation: _Simulation, host_rows: HostRows) -> None:
        self._clock = simulation.clock
        local_pool = simulation.create_pool(simulation.discard_prepare)
        self.local_hinter = hints.PrefetchHinter(local_pool, host_rows)
        all_rows = host_rows._replace(rows=range(host_rows.size))
        self._global_hinter = hints.PrefetchHinter(simulation.create_pool(_send_hint), all_rows)

    def plan_hints(self, position: int, windows, lookahead_blocks: int) -> None:
        local_windows, global_windows = tee(windows)
        self.local_hinter.plan_hints(position, local_windows, lookahead_blocks)
        with self._clock:
            self._global_hinter.plan_hints(position, global_windows, lookahead_blocks)

    def send_due_hints(self, position: int) -> None:
        self.local_hinter.send_due_hints(position)
        with self._clock:
            self._global_hinter.send_due_hints(position)


def _send_hint(worker: SimulatedWorker, request: pb.PrepareRequest):
    worker.handle_prepare(request, 1, lambda *_: None)
    return SimpleNamespace(done=lambda: True)


class _SimulatedHost(prefetcher.Prefetcher):
    """A loader's planner without its other threads. The trainer consumes batches immediately."""

    def __init__(self, simulation: _Simulation) -> None:
        scenario, self._simulation = simulation.scenario, simulation
        groups = (scenario.blocks_per_file,) * scenario.file_count if scenario.gzip else ()
        block_count = scenario.blocks_per_file * scenario.file_count
        partition = scenario.partition or SourcePartition(block_count, groups)
        plan = msgspec.structs.replace(
            scenario.block_profile.plan, partitions=(partition,), order=Scan((0,), seed=0)
        )
        batch_size = scenario.host_count * scenario.rows_per_host
        options = BatchOptions(None, (0, scenario.host_count), None, None, None, False)

        def create_hinters(_, host_rows: HostRows) -> _HinterPair:
            self._hinters = _HinterPair(simulation, host_rows)
            return self._hinters

        with (
            mock.patch.object(prefetcher.threading, "Thread"),
            mock.patch.object(
                prefetcher, "RpcGroup", partial(_SimulatedRpcGroup, simulation.clock)
            ),
            mock.patch.object(manifest_fetcher, "PrefetchHinter", create_hinters),
        ):
            super().__init__(
                simulation.create_pool(simulation.send_prepare),
                BatchingConfig(plan, batch_size, False, {}),
                BatchAssembler(plan.schema, get_batch_shapes(plan, batch_size), options),
                plan.order.make_start_cursor(),
                scenario.prefetch_bytes,
                Stats(),
                GrpcStreamReceiver(),
            )
        self._fetch_queue = SimpleNamespace(put=self._fetch_chunk)
        self._build_queue = SimpleNamespace(put=self._raise_if_error)
        self._windows: list[list] = []
        get_blocks = self._manifest_fetcher.get_blocks

        def record_window(*args):
            self._windows.append(window := get_blocks(*args))
            return window

        self._manifest_fetcher.get_blocks = record_window

    def plan_stream(self) -> None:
        with suppress(StoppedError):
            self._run_planner()

    def measure_planning_bytes(self) -> int:
        return _measure_reachable_bytes(
            [self._step_planner, self._hinters.local_hinter, self._worker_pool.assignments]
        )

    def _wait_until(self, _, predicate) -> None:
        with self._simulation.clock:
            self._simulation.clock.run_until(predicate)
            if self._simulation.record_progress():
                raise StoppedError

    def _fetch_chunk(self, chunk) -> None:
        with self._simulation.clock:
            sizes_by_worker = {}
            for block, row_indices, _ in chunk.fetch._row_requests:
                sizes = sizes_by_worker.setdefault(block.owner.worker, Counter())
                sizes.update(block_count=1, row_count=len(row_indices))
            consumed_blocks = Counter(
                block.owner.worker for window in self._windows[:-1] for block in window
            )
            del self._windows[:-1]
            on_done = self._unbuilt_chunk_bytes.popleft
            self._simulation.fetch_chunk(_ChunkFetch(sizes_by_worker, consumed_blocks, on_done))

    def _raise_if_error(self, item) -> None:
        if isinstance(item, BaseException):
            raise item


@dataclass
class _ChunkFetch:
    """One chunk, which all hosts fetch."""

    sizes_by_worker: dict[SimulatedWorker, Counter]  # The block_count and row_count of each call.
    consumed_blocks: Counter  # For each worker, the number of blocks that it can evict afterwards.
    on_done: Callback
    pending_cohort_count: int = 0


class _Simulation:
    """The workers, and the RPCs that all hosts send to them."""

    def __init__(self, scenario: Scenario, block_count: int, clock: Clock) -> None:
        self.scenario, self.clock, self._block_count = scenario, clock, block_count
        self.counters, self.connected_workers = Counter(), set[SimulatedWorker]()
        self.workers = [
            SimulatedWorker(scenario, clock, self.counters) for _ in range(scenario.worker_count)
        ]
        self.warmup_snapshot: tuple[float, Counter] | None = None
        cohort_count = min(_COHORT_COUNT, scenario.host_count)
        self._cohort_queues = [deque() for _ in range(cohort_count)]
        self._idle_fetch_threads = [prefetcher._FETCH_THREAD_COUNT] * cohort_count
        self._pending_chunks = deque()
        self._charge_watch_calls()

    def create_pool(self, send_prepare: Callable) -> WorkerPool:
        pool = WorkerPool([], pb.Job(), Credentials())
        pool.host_count = self.scenario.host_count
        pool.workers.extend(
            _SimulatedConnection(self, index, send_prepare) for index in range(len(self.workers))
        )
        return pool

    def send_prepare(self, worker: SimulatedWorker, request: pb.PrepareRequest) -> _SimulatedCall:
        """Sends `request` to `worker` from all hosts."""
        call = _SimulatedCall(self)
        with self.clock:
            worker.handle_prepare(request, self.scenario.host_count, call.set_reply)
            self.connected_workers.add(worker)
            self.clock.add_host_seconds(self.scenario.rpc_costs.host_prepare_seconds)
        return call

    def discard_prepare(self, *_: object) -> _SimulatedCall:
        """Charges the host for a request that no worker receives."""
        with self.clock:
            self.clock.add_host_seconds(self.scenario.rpc_costs.host_prepare_seconds)
        return _SimulatedCall(self)

    def fetch_chunk(self, chunk: _ChunkFetch) -> None:
        cost = self.scenario.rpc_costs.host_fetch
        self.clock.add_host_seconds(
            sum(cost.get_seconds(**sizes) for sizes in chunk.sizes_by_worker.values())
        )
        chunk.pending_cohort_count = len(self._cohort_queues)
        self._pending_chunks.append(chunk)
        for cohort, queue in enumerate(self._cohort_queues):
            queue.append(chunk)
            self._start_fetches(cohort)

    def record_progress(self) -> bool:
        """Updates the host's counter and the warm-up snapshot. Returns whether the run is over."""
        self.counters["host_seconds"] = self.clock.host_seconds
        if self.warmup_snapshot is None and self.counters["delivered"] >= self._block_count // 3:
            self.warmup_snapshot = self.clock.now, self.counters.copy()
        return self.counters["delivered"] >= self._block_count

    def wait_for_fetches(self) -> None:
        self.clock.run_until(lambda: not self._pending_chunks)

    def _start_fetches(self, cohort: int) -> None:
        scenario = self.scenario
        host_count = scenario.host_count / len(self._cohort_queues)
        while self._idle_fetch_threads[cohort] and self._cohort_queues[cohort]:
            self._idle_fetch_threads[cohort] -= 1
            chunk = self._cohort_queues[cohort].popleft()
            pending_workers = set(chunk.sizes_by_worker)
            for worker, sizes in chunk.sizes_by_worker.items():
                self.counters["fetches"] += host_count
                worker.queue_front_work(
                    host_count * scenario.rpc_costs.worker_fetch.get_seconds(**sizes),
                    partial(self._finish_fetch, cohort, chunk, pending_workers, worker),
                    host_count * sizes["row_count"] * scenario.block_profile.row_bytes,
                )

    def _finish_fetch(
        self, cohort: int, chunk: _ChunkFetch, pending_workers: set, worker: SimulatedWorker
    ) -> None:
        pending_workers.remove(worker)
        if pending_workers:
            return
        self._idle_fetch_threads[cohort] += 1
        chunk.pending_cohort_count -= 1
        self._start_fetches(cohort)
        while self._pending_chunks and not self._pending_chunks[0].pending_cohort_count:
            chunk = self._pending_chunks.popleft()
            for owner, block_count in chunk.consumed_blocks.items():
                owner.evict_blocks(block_count)
            self.counters["delivered"] += chunk.consumed_blocks.total()
            chunk.on_done()

    def _charge_watch_calls(self) -> None:
        """Charges one tick of keepalive pings, and of Watch RPCs at an empty Prepare's cost."""
        host_count, costs = self.scenario.host_count, self.scenario.rpc_costs
        call_count = _TICK_SECONDS / get_watch_seconds(len(self.workers))
        worker_seconds = call_count * costs.worker_prepare.per_call
        worker_seconds += _TICK_SECONDS * costs.worker_ping_load
        for worker in self.connected_workers:
            worker.queue_front_work(host_count * worker_seconds)
        self.counters["watches"] += host_count * len(self.connected_workers) * call_count
        host_seconds = (
            call_count * costs.host_prepare_seconds + _TICK_SECONDS * costs.host_ping_load
        )
        self.clock.add_host_seconds(len(self.connected_workers) * host_seconds)
        self.clock.call_at(self.clock.now + _TICK_SECONDS, self._charge_watch_calls)


def simulate_scenario(
    scenario: Scenario, block_count: int, host_slowdown: float = 1
) -> SimulationResult:
    """Simulates `scenario` until `block_count` blocks are delivered, or the stream ends.

    The host's real CPU time is multiplied by `host_slowdown`.
    """
    simulation = _Simulation(scenario, block_count, clock := Clock(host_slowdown))
    with ExitStack() as stack:
        for module in (manifest_fetcher, hints):
            stack.enter_context(mock.patch.object(module, "time", clock))
        host = _SimulatedHost(simulation)
        host.plan_stream()
    if not simulation.record_progress():
        simulation.wait_for_fetches()
    warmup_seconds, warmup_totals = simulation.warmup_snapshot or (0, Counter())
    rates = {
        name: (total - warmup_totals[name]) / (clock.now - warmup_seconds)
        for name, total in simulation.counters.items()
    }
    max_stored_blocks = max(worker.max_stored_blocks for worker in simulation.workers)
    return SimulationResult(
        simulation.counters,
        clock.now,
        rates,
        len(simulation.connected_workers),
        host.measure_planning_bytes(),
        max_stored_blocks * scenario.block_profile.block_bytes,
    )


def _measure_reachable_bytes(roots: list) -> int:
    """Returns the size of the host's objects that are reachable from `roots`."""
    excluded_types = (
        type,
        ModuleType,
        FunctionType,
        WorkerConnection,
        _Simulation,
        _HinterPair,
        Clock,
    )
    visited_ids, total_bytes = set(), 0
    while roots:
        if id(value := roots.pop()) not in visited_ids and not isinstance(value, excluded_types):
            visited_ids.add(id(value))
            total_bytes += sys.getsizeof(value)
            roots += gc.get_referents(value)
    return total_bytes
