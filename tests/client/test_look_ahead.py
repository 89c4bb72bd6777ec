"""Lookahead and backoff keep workers busy with few calls, given many hosts or large files."""

import gzip
import json
import threading
from contextlib import ExitStack

import grpc
import pytest

from feedline.client import Loader
from feedline.ordering.windows import ShuffledEpoch, SourcePartition
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.feedline_pb2_grpc import WorkerStub
from feedline.worker.rpc.admission import MAX_CALLS_PER_LOADER
from harness import Worker, list_ids, start_faulty_worker, take, wait_until

PIPELINE_CODE = """
from feedline import pipeline as fp
def rows(paths: str) -> fp.Pipeline:
    return fp.read_jsonl(paths, block_bytes=100).shuffle(seed=0).repeat()
"""


@pytest.fixture(scope="module")
def worker():
    with start_faulty_worker(through=["sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh"]) as worker:
        yield worker


def open_stub(stack, worker):
    options = [("grpc.use_local_subchannel_pool", 1)]
    return WorkerStub(stack.enter_context(grpc.insecure_channel(worker.address, options)))


def test_gzip_files_of_the_next_round_are_decompressed_incrementally(tmp_path):
    (tmp_path / "code.py").write_text(PIPELINE_CODE)
    (scratch_directory := tmp_path / "scratch").mkdir()
    for shard in range(64):
        lines = "".join(json.dumps({"id": 400 * shard + index}) + "\n" for index in range(400))
        (tmp_path / f"{shard:02}.json.gz").write_bytes(gzip.compress(lines.encode()))

    def count_decompressed_files():
        return len(list(scratch_directory.rglob("*.copy")))

    options = {"args": {"paths": f"{tmp_path}/*.gz"}, "batch_size": 400, "prefetch_bytes": 1}
    with (
        Worker(tmp_path / "code.py", f"--scratch-dir={scratch_directory}") as worker,
        Loader("rows", workers=worker.address, **options) as loader,
    ):
        assert min(loader._plan.partitions[0].groups) > 16
        batches = take(loader, 8)  # A quarter of the round.
        wait_until(lambda: count_decompressed_files() > 38)
        assert count_decompressed_files() < 60
        batches += take(loader, 18)
        wait_until(lambda: count_decompressed_files() >= 64)
        batches += take(loader, 38)
    assert sorted(list_ids(batches)) == list(range(64 * 400))


@pytest.mark.parametrize("file_count", [49, 62, 95, 1010])
def test_each_file_is_assigned_to_one_worker_even_in_short_rounds(file_count):
    epoch = ShuffledEpoch([(0, SourcePartition(file_count * 4, (4,) * file_count))], 0, 5, 32)
    blocks = [block for index in range(epoch.window_count) for block in epoch.get_window(index)]
    assignments = {(block.id.index // 4, block.get_worker_slot(256) % 256) for block in blocks}
    assert len(assignments) == file_count


def test_backlogged_worker_requests_backoff_only_with_many_hosts(worker):
    args = json.dumps({"block_size": 1, "sleep": 0.02})
    with ExitStack() as stack:
        # More connections than the worker's initial limit of 128 open files.
        stubs = [open_stub(stack, worker) for _ in range(200)]
        version = stubs[0].Open(pb.OpenRequest(job={"pipeline": "counting", "args": args})).version

        def request_backoff(host, required=(), prefetch=()):
            job = pb.Job(pipeline="counting", args=args, version=version, loader=str(host or ""))
            stack.callback(stubs[host].Close, job)
            request = pb.PrepareRequest(
                job=job,
                required=[{"index": index} for index in required],
                prefetch=[{"index": index} for index in prefetch],
            )
            return stubs[host].Prepare(request, timeout=20).backoff_seconds

        assert request_backoff(0, required=[0], prefetch=range(1, 1000)) == 0
        assert {request_backoff(host, required=[0]) for host in range(1, 200)} == {0}
        assert 1 < request_backoff(0, prefetch=range(1, 1000)) < 2


def test_loader_retries_rejected_calls_without_a_failover(worker):
    options = {"workers": worker.address, "batch_size": 10, "prefetch_bytes": 1}
    with Loader("counting", **options) as loader, ExitStack() as stack:
        stub, request = open_stub(stack, worker), pb.WatchRequest(job=loader._worker_pool.job)
        request.wait_seconds = 15
        rejected, report_failed_call = threading.Event(), loader._worker_pool.report_failed_call
        calls = [stub.Watch.future(request) for _ in range(MAX_CALLS_PER_LOADER + 1)]
        wait_until(lambda: any(call.done() for call in calls))

        def cancel_calls_on_rejection(*arguments):
            rejected.set()
            for call in calls:
                call.cancel()
            report_failed_call(*arguments)

        loader._worker_pool.report_failed_call = cancel_calls_on_rejection
        assert list_ids(take(loader, 20)) == list(range(200))
        assert rejected.is_set()
        assert loader.stats().failovers == 0
