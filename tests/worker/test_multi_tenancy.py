"""Several jobs on one worker, and the limits that keep one job from exhausting it."""

import json
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest

from feedline.client import Loader, PipelineError, WorkerError
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.feedline_pb2_grpc import WorkerStub
from feedline.protocol.grpc_options import MAX_BLOCKS, MAX_REQUEST_BYTES
from feedline.worker.jobs.registry import MAX_OPEN_JOBS
from feedline.worker.rpc.admission import MAX_CALLS_PER_LOADER
from harness import list_ids, start_faulty_worker, take, wait_until

STORE_BYTES = 8 << 20


@pytest.fixture(scope="module")
def worker():
    with start_faulty_worker(f"--store-bytes={STORE_BYTES}") as worker:
        yield worker


@pytest.fixture
def stub(worker):
    # Without probing for bandwidth, a client that does not read buffers only a few kilobytes.
    with grpc.insecure_channel(worker.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        yield WorkerStub(channel)


@pytest.fixture
def open_job(stub):
    with ExitStack() as stack:

        def open_counting_job(**args):
            job = pb.Job(pipeline="counting", args=json.dumps(args), loader="test")
            job.version = stub.Open(pb.OpenRequest(job=job)).version
            assert job.version
            stack.callback(stub.Close, job)
            return job

        yield open_counting_job


def make_blocks(start, stop):
    return [pb.Block(index=index) for index in range(start, stop)]


def count_ready_blocks(stub, job, block_count):
    """Prefetches the first `block_count` blocks, and returns how many of them are computed."""
    request = pb.PrepareRequest(job=job, prefetch=make_blocks(0, block_count))
    return len(stub.Prepare(request).manifests)


def open_loader(worker, batch_size=10, **args):
    options = {"workers": worker.address, "prefetch_bytes": 1, "timeout": 60}
    return Loader("counting", args=args, batch_size=batch_size, **options)


def test_burst_of_required_blocks_does_not_starve_a_prefetching_job(stub, open_job):
    burst, training = open_job(block_size=1, sleep=0.02), open_job(block_size=1, sleep=0.019)

    pending_call = stub.Prepare.future(pb.PrepareRequest(job=burst, required=make_blocks(0, 2000)))
    wait_until(lambda: count_ready_blocks(stub, burst, 3) == 3)
    wait_until(lambda: count_ready_blocks(stub, training, 10) == 10)
    assert count_ready_blocks(stub, burst, 2000) < 500
    pending_call.cancel()


def test_stalled_job_is_evicted_down_to_its_share_of_the_store(worker, stub, open_job):
    stalled, training = open_job(row_bytes=50_000), open_job(row_bytes=50_001)
    wait_until(lambda: count_ready_blocks(stub, stalled, 100) >= 15)
    wait_until(lambda: count_ready_blocks(stub, training, 7) == 7)
    assert worker.get_metric("store_bytes") <= STORE_BYTES


@pytest.mark.slow
def test_unread_fetches_use_bounded_memory(worker, stub, open_job):
    job, front_process = open_job(row_bytes=100_000), psutil.Process(worker.process.pid)
    request, rows = pb.FetchRequest(job=job), np.arange(10, dtype="<u4").tobytes()
    for start in range(0, 300, 4):
        prepare = pb.PrepareRequest(job=job, required=make_blocks(start, start + 4))
        while len(manifests := stub.Prepare(prepare).manifests) < 4:
            pass
        for manifest in manifests:
            request.blocks.add(block=manifest.block, digest=manifest.digest, rows=rows)
    initial_rss, calls = front_process.memory_info().rss, [stub.Fetch(request) for _ in range(4)]
    with open_loader(worker) as loader:
        assert list_ids(take(loader, 300)) == list(range(3000))
    assert front_process.memory_info().rss - initial_rss < 100 << 20  # Each fetch requests 300 MB.
    for call in calls:
        call.cancel()


def test_reset_and_skip_release_prefetched_blocks(worker):
    wait_until(lambda: worker.get_metric("store_in_use_bytes") == 0)
    with open_loader(worker, row_bytes=1000) as loader:
        next(loader)
        wait_until(lambda: worker.get_metric("store_in_use_bytes") > 600_000)
        loader.reset()
        wait_until(lambda: worker.get_metric("store_in_use_bytes") == 0)
        loader.skip(300)
        wait_until(lambda: worker.get_metric("store_in_use_bytes") < 1_000_000)  # Not 4 MB.
        assert list_ids(take(loader, 1)) == list(range(3000, 3010))


@pytest.mark.slow
def test_too_many_pipelines_are_rejected_until_some_close(worker, stub):
    def open_tagged_job(tag):
        job = pb.Job(pipeline="counting", args=json.dumps({"tag": tag}), loader="test")
        assert stub.Open(pb.OpenRequest(job=job)).version
        return job

    jobs = list(map(open_tagged_job, range(1, MAX_OPEN_JOBS + 1)))
    with pytest.raises(WorkerError, match=f"{MAX_OPEN_JOBS} pipelines open"):
        open_loader(worker, tag=-1)
    for job in jobs:
        stub.Close(job)
    open_loader(worker, tag=-1).close()


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("[" * 32 + "]" * 32, "nested more than 32 deep"),
        ("[" * 30_000 + "]" * 30_000, "nested more than 32 deep"),
        (f'"{"é" * 40_000}"', "over the limit of 65536 bytes"),
        ('"os.system"', "tag is 'os.system': Expected `int`"),
    ],
    ids=["deep", "very deep", "long", "mistyped"],
)
def test_arguments_beyond_the_limits_are_rejected(stub, value, expected_message):
    job = pb.Job(pipeline="counting", args=f'{{"tag": {value}}}')
    assert expected_message in stub.Open(pb.OpenRequest(job=job)).failure.message


def test_only_served_functions_can_be_named(worker):
    for name in ("os.getpid", "fault_pipelines:counting", "_exhaust_memory", "fp"):
        with pytest.raises(PipelineError, match="There is no pipeline"):
            Loader(name, workers=worker.address, batch_size=1)


def test_requests_beyond_the_limits_are_rejected(worker, stub, open_job):
    job = open_job(block_size=1, sleep=0.1)

    def get_rejection_message(call, request):
        with pytest.raises(grpc.RpcError) as error_info:
            call(request, timeout=60)
        return error_info.value.details()

    oversized_request = pb.OpenRequest(job=pb.Job(args=" " * MAX_REQUEST_BYTES))
    assert "larger than max" in get_rejection_message(stub.Open, oversized_request)
    assert "256 characters" in get_rejection_message(
        stub.Open, pb.OpenRequest(job=pb.Job(loader="x" * 257))
    )
    too_many_blocks = pb.PrepareRequest(job=job, prefetch=make_blocks(0, MAX_BLOCKS + 1))
    assert f"{MAX_BLOCKS} blocks" in get_rejection_message(stub.Prepare, too_many_blocks)
    first_call = stub.Prepare.future(
        pb.PrepareRequest(job=job, required=make_blocks(0, MAX_BLOCKS))
    )
    wait_until(lambda: worker.get_metric("wanted_blocks") > MAX_BLOCKS // 2)
    excess_request = pb.PrepareRequest(job=job, required=make_blocks(MAX_BLOCKS, 2 * MAX_BLOCKS))
    assert "limit of 16384 awaited blocks" in get_rejection_message(stub.Prepare, excess_request)
    blocked_fetch = pb.FetchRequest(job=job, blocks=[{"block": {"index": MAX_BLOCKS - 1}}])
    calls = [stub.Fetch(blocked_fetch) for _ in range(MAX_CALLS_PER_LOADER + 1)]
    wait_until(lambda: any(call.done() for call in calls))
    assert "64 calls from this loader" in next(call for call in calls if call.done()).details()
    for call in (first_call, *calls):
        call.cancel()
