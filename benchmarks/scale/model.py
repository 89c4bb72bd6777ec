"""The simulated components: a clock, and workers whose processes incur measured costs."""

import heapq
import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.scale.costs import BlockProfile, RpcCosts
from feedline.ordering.windows import SourcePartition
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import PREPARE_WAIT_SECONDS
from feedline.worker.scheduling.backoff import compute_backoff_seconds

Callback = Callable[[], object]


@dataclass(frozen=True)
class Scenario:
    """The cluster, the data and the costs to simulate."""

    host_count: int
    worker_count: int
    gzip: bool
    block_profile: BlockProfile
    rpc_costs: RpcCosts
    blocks_per_file: int = 450  # One of C4's gzip shards of 320 MB.
    file_count: int = 8192
    partition: SourcePartition | None = None  # Of real files. It replaces the two fields above.
    rows_per_host: int = 8  # In each batch.
    # Also the core count, as in the Helm chart. The front process shares these cores.
    process_count: int = 4
    store_bytes: int = 2 << 30
    prefetch_bytes: int | None = None
    round_trip_seconds: float = 0.001
    link_bytes_per_second: float = 10e9 / 8


class Clock:
    """A discrete-event clock. It also advances by the host's real CPU time, times `host_slowdown`.

    Simulation code runs inside `with clock:`, so that its own CPU time is excluded.
    """

    def __init__(self, host_slowdown: float = 1) -> None:
        self.now = self.host_seconds = 0.0
        self._host_slowdown = host_slowdown
        self._events: list[tuple[float, int, Callback]] = []
        self._sequence_numbers = itertools.count()
        self._pending_host_seconds, self._resumed_at = 0.0, time.thread_time()

    def monotonic(self) -> float:
        """Returns the simulated time. With this method, the clock can replace the time module."""
        return self.now

    def call_at(self, when: float, callback: Callback) -> None:
        """Schedules `callback` for the simulated time `when`."""
        heapq.heappush(self._events, (when, next(self._sequence_numbers), callback))

    def add_host_seconds(self, seconds: float) -> None:
        """Adds `seconds` of CPU time on the host's other threads, which all share one core."""
        self._pending_host_seconds += seconds

    def run_until(self, predicate: Callable[[], bool]) -> None:
        """Runs scheduled callbacks until `predicate` is true."""
        while not predicate():
            self.now, _, callback = heapq.heappop(self._events)
            callback()

    def sleep(self, seconds: float) -> None:
        """Runs scheduled callbacks for `seconds` of simulated time."""
        expired = []
        self.call_at(self.now + seconds, lambda: expired.append(True))
        self.run_until(lambda: bool(expired))

    def __enter__(self) -> None:
        seconds = self._pending_host_seconds + time.thread_time() - self._resumed_at
        self._pending_host_seconds = 0
        self.host_seconds += seconds
        self.sleep(seconds * self._host_slowdown)

    def __exit__(self, *_: object) -> None:
        self._resumed_at = time.thread_time()


class SimulatedWorker:
    """A front process that handles RPCs serially, and compute processes that compute blocks.

    Args:
        scenario: The worker's size and costs.
        clock: The simulation's clock.
        counters: The totals of the simulation, which the worker adds to.
    """

    def __init__(self, scenario: Scenario, clock: Clock, counters: Counter) -> None:
        self._scenario, self._profile, self._clock = scenario, scenario.block_profile, clock
        self._counters = counters
        self._capacity_blocks = int(scenario.store_bytes / self._profile.block_bytes)
        # Blocks that are being computed, or have rows that are not fetched yet.
        self._stored_blocks = self.max_stored_blocks = 0
        self._required_queue = OrderedDict[int, None]()
        self._prefetch_queue = OrderedDict[int, None]()
        self._started_blocks, self._computed_blocks = set[int](), set[int]()
        self._waiters: list[tuple[set[int], Callback]] = []
        self._file_decompressed_at: dict[int, float] = {}
        self._idle_since = [0.0] * scenario.process_count  # One entry for each idle process.
        self._front_busy_until = 0.0
        self._stolen_seconds = 0.0  # CPU time that the front process took from compute processes.

    def queue_front_work(
        self, cpu_seconds: float, on_done: Callback | None = None, sent_bytes: float = 0
    ) -> None:
        """Queues `cpu_seconds` of work that sends `sent_bytes`, and then calls `on_done`.

        The front process shares the cores evenly with the compute processes.
        """
        scenario, core_count = self._scenario, self._scenario.process_count
        duration = max(
            cpu_seconds * (core_count + 1) / core_count, sent_bytes / scenario.link_bytes_per_second
        )
        self._front_busy_until = max(self._front_busy_until, self._clock.now) + duration
        self._stolen_seconds += cpu_seconds
        self._counters["front_seconds"] += cpu_seconds
        if on_done is not None:
            self._clock.call_at(self._front_busy_until + scenario.round_trip_seconds, on_done)

    def handle_prepare(
        self, request: pb.PrepareRequest, caller_count: int, on_reply: Callable
    ) -> None:
        """Handles `request` from `caller_count` hosts at once.

        All get the first caller's reply, at the time when the last would get it. `on_reply` is
        called with the indices of the computed blocks and the backoff in seconds.
        """
        required = [block.index for block in request.required]
        prefetch = [block.index for block in request.prefetch]
        cost, block_count = self._scenario.rpc_costs.worker_prepare, len(required) + len(prefetch)
        self._counters["prepares"] += caller_count
        has_replied = False

        def send_reply(cpu_seconds: float) -> None:
            nonlocal has_replied
            if has_replied:
                return
            has_replied = True
            computed = [index for index in (*required, *prefetch) if index in self._computed_blocks]
            backoff_seconds = compute_backoff_seconds(
                self._scenario.host_count,
                block_count - len(computed),
                max(self._capacity_blocks - self._stored_blocks, 0),
                self._profile.compute_seconds / self._scenario.process_count,
            )
            self.queue_front_work(cpu_seconds, partial(on_reply, computed, backoff_seconds))

        def receive_request() -> None:
            for index in required:
                if index not in self._started_blocks:
                    self._prefetch_queue.pop(index, None)
                    self._required_queue[index] = None
            for index in prefetch:
                if index not in self._started_blocks and index not in self._required_queue:
                    self._prefetch_queue[index] = None
            self._dispatch_blocks()
            if not (missing := set(required) - self._computed_blocks):
                send_reply(caller_count * cost.get_seconds(block_count))
                return
            self.queue_front_work(caller_count * cost.get_seconds(block_count))
            # After waiting, the worker scans the request's blocks a second time.
            on_ready = partial(send_reply, caller_count * cost.per_block * block_count)
            self._waiters.append((missing, on_ready))
            self._clock.call_at(self._clock.now + PREPARE_WAIT_SECONDS, on_ready)

        self._clock.call_at(max(self._front_busy_until, self._clock.now), receive_request)

    def evict_blocks(self, block_count: int) -> None:
        """Frees the capacity of `block_count` blocks whose rows have all been fetched."""
        self._stored_blocks -= block_count
        self._dispatch_blocks()

    def _dispatch_blocks(self) -> None:
        scenario, now = self._scenario, self._clock.now
        while self._idle_since:
            may_prefetch = self._prefetch_queue and self._stored_blocks < self._capacity_blocks
            if not (self._required_queue or may_prefetch):
                return
            index, _ = (self._required_queue or self._prefetch_queue).popitem(last=False)
            self._started_blocks.add(index)
            self._stored_blocks += 1
            self.max_stored_blocks = max(self.max_stored_blocks, self._stored_blocks)
            start_time, file_index = now, index // scenario.blocks_per_file
            if scenario.gzip:  # One process decompresses the file, and others that need it wait.
                if file_index not in self._file_decompressed_at:
                    cpu_seconds = self._profile.decompress_seconds * scenario.blocks_per_file
                    self._file_decompressed_at[file_index] = now + self._add_contention(cpu_seconds)
                start_time = max(now, self._file_decompressed_at[file_index])
            self._stolen_seconds = max(self._stolen_seconds - (now - self._idle_since.pop()), 0)
            end_time = start_time + self._add_contention(self._profile.compute_seconds)
            self._clock.call_at(end_time, partial(self._finish_block, index))

    def _add_contention(self, cpu_seconds: float) -> float:
        """Returns the wall time of `cpu_seconds`, including a share of the front process's time."""
        delay = min(self._stolen_seconds, cpu_seconds / self._scenario.process_count)
        self._stolen_seconds -= delay
        return cpu_seconds + delay

    def _finish_block(self, index: int) -> None:
        self._computed_blocks.add(index)
        self._counters["computed"] += 1
        self._idle_since.append(self._clock.now)
        self.queue_front_work(self._profile.front_seconds)
        for missing, on_ready in self._waiters:
            missing.discard(index)
            if not missing:
                on_ready()
        self._waiters = [(missing, on_ready) for missing, on_ready in self._waiters if missing]
        self._dispatch_blocks()
