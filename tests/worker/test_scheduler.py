"""The scheduler as a state machine. Processes, the clock and spills complete only when told to."""

import asyncio
import math
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from feedline.execution.blocks import EncodedBlock
from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Ragged
from feedline.protocol.errors import PipelineError, WorkerError
from feedline.protocol.grpc_options import MAX_ATTEMPTS
from feedline.worker.compute.main import CallResult
from feedline.worker.metrics import Metrics
from feedline.worker.scheduling import block_runner, block_table
from feedline.worker.scheduling.block_store import BlockStore, StoredBlock
from feedline.worker.scheduling.block_table import BlockState, BlockTable
from feedline.worker.scheduling.job_queue import JobQueue
from feedline.worker.scheduling.scheduler import Scheduler
from feedline.worker.scheduling.spill import spill_block

ROW_BYTES = 4096
BLOCK_BYTES = StoredBlock(pb.Manifest(), [np.zeros((1, ROW_BYTES), np.uint8)]).size
BLOCK_IDS = [BlockId(0, 0, index) for index in range(12)]
FAILED_BLOCK = StoredBlock(pb.Manifest(failure=pb.Failure(kind=pb.Failure.TRANSIENT)), [])


@dataclass
class FakeCall:
    job_key: str
    block_ids: list[BlockId]
    future: asyncio.Future

    def succeed(self, block_count=None):
        encoded_blocks = [
            EncodedBlock(
                pb.Manifest(block=block_id.to_proto()).SerializeToString(),
                [np.full((1, ROW_BYTES), get_fill_value(self.job_key, block_id), np.uint8)],
                {},
            )
            for block_id in self.block_ids[:block_count]
        ]
        self.future.set_result(CallResult(encoded_blocks, []))


def get_fill_value(job_key, block_id):
    return int(job_key) * len(BLOCK_IDS) + block_id.index


class FakeProcess:
    is_closed = False

    def __init__(self):
        self.calls = []

    async def call_function(self, function, job_key, pickled_job, block_ids, *_, **__):
        self.calls.append(FakeCall(job_key, block_ids, asyncio.get_running_loop().create_future()))
        return await self.calls[-1].future

    def release_free_memory(self):
        pass


class Simulation:
    """A real Scheduler with two jobs, on fake processes and a virtual clock."""

    def __init__(self, monkeypatch, spill_directory, *, concurrency, store_bytes):
        self.now, self.concurrency, self.spill_gates = 0.0, concurrency, []
        monkeypatch.setattr(time, "monotonic", lambda: self.now)  # The event loop's clock, too.
        monkeypatch.setattr(asyncio, "to_thread", self._run_spill)
        monkeypatch.setattr(block_runner.log, "disabled", True)
        self.processes = [FakeProcess() for _ in range(max(concurrency, 2))]
        self.store, self.disk = BlockStore(store_bytes), BlockStore(1 << 20)
        self.scheduler = Scheduler(
            self.processes, concurrency, self.store, (self.disk, spill_directory), Metrics([], list)
        )
        program = SimpleNamespace(chains=[SimpleNamespace(source="rows")])
        self.jobs = [JobQueue(key, b"", None, program, block_seconds=1e-6) for key in "01"]

    async def _run_spill(self, function, *arguments):
        self.spill_gates.append(gate := asyncio.get_running_loop().create_future())
        await gate
        return function(*arguments)

    def list_pending_calls(self):
        calls = (call for process in self.processes for call in process.calls[-2:])
        return [call for call in calls if not call.future.done()]

    def list_pending_spills(self):
        return [gate for gate in self.spill_gates if not gate.done()]

    async def advance_clock(self, seconds):
        self.now += seconds
        self.scheduler.run_maintenance(seconds)
        await run_ready_callbacks()

    async def finish_all_work(self):
        await run_ready_callbacks()
        while self.list_pending_calls() or self.list_pending_spills():
            for call in self.list_pending_calls():
                call.succeed()
            for gate in self.list_pending_spills():
                gate.set_result(None)
            await run_ready_callbacks()


async def run_ready_callbacks():
    """Yields to the event loop until nothing else can run. No time passes."""
    await asyncio.sleep(0)  # Timers that are due become ready.
    while asyncio.get_running_loop()._ready:
        await asyncio.sleep(0)


def check_table(table):
    indexed_states = [
        (block_id, state) for state, index in table.by_state.items() for block_id in index
    ]
    assert len(indexed_states) == len(table.records)
    assert dict(indexed_states) == {key: record.state for key, record in table.records.items()}
    for record in table.records.values():
        if record.state is not BlockState.RUNNING:
            assert (record.future is not None) == (record.state is BlockState.REQUIRED)
            assert not record.is_released
        assert record.future is None or not record.future.done()
        is_quarantined = record.state is BlockState.QUARANTINED
        assert (record.failure is not None) == is_quarantined
        assert (record.crash_count == MAX_ATTEMPTS) == is_quarantined
        assert record.crash_count > 0 or record.state is not BlockState.CRASHED


def check_invariants(simulation, requests):
    calls, spills = simulation.list_pending_calls(), simulation.list_pending_spills()
    idle_processes = simulation.scheduler._idle_processes
    # No process is leaked, or assigned twice.
    assert len(set(idle_processes)) == len(idle_processes)
    assert len(idle_processes) + len(calls) + len(spills) == len(simulation.processes)
    for process in simulation.processes:
        pending_count = sum(not call.future.done() for call in process.calls[-2:])
        assert pending_count <= (0 if process in idle_processes else 1)
    for job in simulation.jobs:
        check_table(job.blocks)
        # The running blocks are exactly those of the batches, and each is in one batch.
        batched_ids = [block_id for batch in job.batches for block_id in batch.pending_ids]
        assert Counter(batched_ids) == Counter(job.blocks.by_state[BlockState.RUNNING].keys())
    # A required block never waits while a process could take it.
    on_time_count = sum(
        len(job.batches) - len(job.list_overdue_batches()) for job in simulation.jobs
    )
    if idle_processes and on_time_count < simulation.concurrency:
        assert not any(job.has_required_blocks for job in simulation.jobs)
    for store in (simulation.store, simulation.disk):
        in_use = {
            (job_key, block_id): block
            for job_key, job in store._jobs.items()
            for block_id, block in job.blocks.items()
        }
        assert not in_use.keys() & store._evictable.keys()
        stored_blocks = {**in_use, **store._evictable}
        assert store.bytes_in_use == sum(block.size for block in in_use.values())
        assert store.total_bytes == sum(block.size for block in stored_blocks.values())
        assert store.total_bytes <= store.limit or len(stored_blocks) == 1
        # A stored block is not scheduled again.
        assert not any(
            block_id in simulation.jobs[int(job_key)].blocks.records
            for job_key, block_id in stored_blocks
        )
    for job, block_id, future in requests:
        if not future.done():
            assert job.blocks.get_future(block_id) is future
            continue
        block = future.result()
        assert block.manifest.block == block_id.to_proto()
        if not block.manifest.HasField("failure"):
            assert block.slots[0][0, -1] == get_fill_value(job.key, block_id)


EVENT_WEIGHTS = {
    "require": 6,
    "prefetch": 4,
    "release": 3,
    "send": 3,
    "succeed": 7,
    "crash": 3,
    "fail": 0.3,
    "spill": 3,
    "tick": 2,
    "abandon": 0.5,
    "probe": 0.5,
    "cancel_probe": 0.3,
}


async def run_random_events(simulation: Simulation, rng, event_count):
    """Applies random events, checks the invariants after each, and returns the states reached."""
    scheduler: Scheduler = simulation.scheduler
    requests, probes, reached_states = [], [], set()
    candidate_ids = BLOCK_IDS[: rng.choice([2, 6, 12])]
    # Each sequence has its own mix of events. For example, one crash would disable batching.
    weights = [weight * rng.choice([0, 1, 1, 3]) for weight in EVENT_WEIGHTS.values()]
    for event in rng.choices(list(EVENT_WEIGHTS), weights, k=event_count):
        job, block_id = rng.choice(simulation.jobs), rng.choice(candidate_ids)
        block_ids = rng.sample(candidate_ids, rng.randint(1, len(candidate_ids)))
        calls, spills = simulation.list_pending_calls(), simulation.list_pending_spills()
        match event:
            case "require":
                requests.append((job, block_id, scheduler.require_block(job, block_id)))
            case "prefetch":
                scheduler.prefetch_blocks(job, block_ids)
            case "release":
                scheduler.release_blocks(job, block_ids[:3])
            case "send":
                scheduler.record_sent_rows(job, block_id, 1)
            case "succeed" if calls:
                rng.choice(calls).succeed(rng.choice([1, 2, None]))
            case "crash" if calls:
                rng.choice(calls).future.set_exception(WorkerError("killed"))
            case "fail" if calls:
                rng.choice(calls).future.set_exception(PipelineError("invalid row"))
            case "spill" if spills:
                if rng.random() < 0.8:
                    spills[0].set_result(None)
                else:
                    spills[0].set_exception(OSError("disk full"))
            case "tick":
                await simulation.advance_clock(rng.choice([0.5, 6, 11]))
            case "abandon":
                requests = [request for request in requests if request[0] is not job]
                scheduler.abandon_job(job)
            case "probe":
                probes.append(asyncio.create_task(scheduler.call_function(len, "0", b"", [])))
            case "cancel_probe" if probes:
                probes[-1].cancel()
        await run_ready_callbacks()
        check_invariants(simulation, requests)
        requests = [request for request in requests if not request[2].done()]
        reached_states.update(record.state for record in job.blocks.records.values())

    await simulation.finish_all_work()
    check_invariants(simulation, requests)
    assert all(future.done() for _, _, future in requests)
    for probe in probes:
        assert probe.done()
        with suppress(asyncio.CancelledError):
            probe.exception()
    for job in simulation.jobs:
        scheduler.abandon_job(job)
        assert not job.blocks.records
        assert not job.batches
    assert simulation.store.total_bytes == simulation.disk.total_bytes == 0
    return reached_states


@pytest.fixture
def make_simulation(monkeypatch, tmp_path):
    def create_simulation(concurrency=1, store_bytes=100 * BLOCK_BYTES) -> Simulation:
        return Simulation(monkeypatch, tmp_path, concurrency=concurrency, store_bytes=store_bytes)

    return create_simulation


def test_invariants_hold_for_random_event_sequences(make_simulation):
    reached_states, spill_count = set(), 0
    for seed in range(32):
        rng = random.Random(seed)
        simulation = make_simulation(
            concurrency=rng.choice([1, 2, 3]),
            store_bytes=rng.choice([BLOCK_BYTES // 2, 3 * BLOCK_BYTES, 100 * BLOCK_BYTES]),
        )
        try:
            reached_states |= asyncio.run(run_random_events(simulation, rng, event_count=150))
        except AssertionError as error:
            error.add_note(f"seed={seed}")
            raise
        spill_count += len(simulation.spill_gates)
    assert reached_states == set(BlockState)
    assert spill_count > 0


def test_block_required_while_its_batch_spills_is_computed_again(make_simulation):
    async def run_scenario():
        simulation: Simulation = make_simulation(store_bytes=BLOCK_BYTES // 2)
        scheduler, job = simulation.scheduler, simulation.jobs[0]
        job.spill_deadline = math.inf
        scheduler.prefetch_blocks(job, BLOCK_IDS[:3])
        second_future = scheduler.require_block(job, BLOCK_IDS[1])
        await run_ready_callbacks()
        (call,) = simulation.list_pending_calls()
        assert call.block_ids == BLOCK_IDS[:2]
        call.succeed()  # The first block does not fit and no call waits for it, so it is dropped.
        await run_ready_callbacks()
        assert len(simulation.list_pending_spills()) == 1
        first_future = scheduler.require_block(job, BLOCK_IDS[0])
        await simulation.finish_all_work()
        assert first_future.result().manifest.block == BLOCK_IDS[0].to_proto()
        assert second_future.result().manifest.block == BLOCK_IDS[1].to_proto()

    asyncio.run(run_scenario())


def test_block_that_keeps_crashing_is_quarantined_for_a_limited_time(make_simulation):
    async def run_scenario():
        simulation: Simulation = make_simulation()
        scheduler, job = simulation.scheduler, simulation.jobs[0]
        for _ in range(MAX_ATTEMPTS):
            future = scheduler.require_block(job, BLOCK_IDS[0])
            await run_ready_callbacks()
            simulation.list_pending_calls()[0].future.set_exception(WorkerError("killed"))
            await run_ready_callbacks()
            assert future.result().has_transient_failure
        assert scheduler.require_block(job, BLOCK_IDS[0]).result() is future.result()
        assert scheduler.prefetch_blocks(job, BLOCK_IDS[:1]) == [future.result()]
        await simulation.advance_clock(11)
        future = scheduler.require_block(job, BLOCK_IDS[0])
        await simulation.finish_all_work()
        assert not future.result().has_transient_failure

    asyncio.run(run_scenario())


def test_only_blocks_of_an_overdue_batch_are_overdue(make_simulation):
    async def run_scenario():
        simulation: Simulation = make_simulation()
        scheduler, job = simulation.scheduler, simulation.jobs[0]
        scheduler.prefetch_blocks(job, BLOCK_IDS[:3])
        await run_ready_callbacks()
        await simulation.advance_clock(4)
        scheduler.prefetch_blocks(job, BLOCK_IDS)
        assert scheduler.list_overdue_blocks(job) == []
        await simulation.advance_clock(2)  # An overdue batch no longer counts as busy.
        assert [len(call.block_ids) for call in simulation.list_pending_calls()] == [9, 2]
        assert scheduler.list_overdue_blocks(job) == BLOCK_IDS[:2]
        await simulation.finish_all_work()

    asyncio.run(run_scenario())


@pytest.mark.parametrize("seed", range(3))
def test_no_transition_of_the_block_table_loses_a_waiting_call(seed):
    async def run_scenario():
        rng, table, futures = random.Random(seed), BlockTable(), {}
        for _ in range(2000):
            block_id = rng.choice(BLOCK_IDS[:4])
            is_running = block_id in table.by_state[BlockState.RUNNING]
            has_queued = table.by_state[BlockState.REQUIRED] or table.by_state[BlockState.PREFETCH]
            match rng.choice(["require", "prefetch", "release", "start", "complete", "requeue"]):
                case "require":
                    future = table.require_block(block_id)
                    assert future.done() or futures.setdefault(block_id, future) is future
                case "prefetch":
                    table.prefetch_block(block_id)
                case "release":
                    table.release_block(block_id)
                case "start" if has_queued:
                    table.start_blocks(1)
                case "complete" if is_running:
                    block = rng.choice([FAILED_BLOCK, FAILED_BLOCK, StoredBlock(pb.Manifest(), [])])
                    table.complete_block(block_id, block)
                    assert block_id not in futures or futures.pop(block_id).result() is block
                case "requeue" if is_running:
                    table.requeue_blocks([block_id], only_required=rng.random() < 0.5)
                case _:
                    table.end_quarantine(block_id)
            check_table(table)
            assert table.get_future(block_id) is futures.get(block_id)

    asyncio.run(run_scenario())


def test_required_blocks_start_first_and_requeued_blocks_keep_their_order():
    async def run_scenario():
        table = BlockTable()
        for block_id in BLOCK_IDS[:5]:
            table.prefetch_block(block_id)
        table.require_block(BLOCK_IDS[3])
        started_ids = table.start_blocks(4)
        assert [block_id.index for block_id in started_ids] == [3, 0, 1, 2]
        table.release_block(BLOCK_IDS[1])
        table.requeue_blocks(started_ids, only_required=False)
        assert [block_id.index for block_id in table.start_blocks(4)] == [3, 0, 2, 4]
        assert BLOCK_IDS[1] not in table.records

    asyncio.run(run_scenario())


def test_prefetch_queue_and_crash_history_are_bounded(monkeypatch):
    monkeypatch.setattr(block_table, "MAX_BLOCKS", 3)
    table = BlockTable()
    for block_id in BLOCK_IDS[:5]:
        table.prefetch_block(block_id)
        table.complete_block(*table.start_blocks(1), FAILED_BLOCK)
    assert list(table.by_state[BlockState.CRASHED]) == BLOCK_IDS[2:5]
    for block_id in BLOCK_IDS[5:]:
        table.prefetch_block(block_id)
    assert list(table.by_state[BlockState.PREFETCH]) == BLOCK_IDS[5:8]
    check_table(table)


def test_spilled_block_has_the_same_dense_ragged_and_empty_slots(tmp_path):
    dense, empty = np.arange(15, dtype=np.int16).reshape(3, 5), np.zeros((3, 0), np.float32)
    ragged = Ragged.from_rows([np.arange(length, dtype=np.uint8) for length in (3, 0, 70)])
    block = spill_block(StoredBlock(pb.Manifest(), [dense, ragged, empty]), tmp_path, 1 << 20)
    np.testing.assert_array_equal(block.slots[0], dense, strict=True)
    np.testing.assert_array_equal(block.slots[1].offsets, ragged.offsets, strict=True)
    np.testing.assert_array_equal(block.slots[1].values, ragged.values, strict=True)
    np.testing.assert_array_equal(block.slots[2], empty, strict=True)
    assert not list(tmp_path.iterdir())
