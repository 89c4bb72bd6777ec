"""Functions that hang or crash, and workers that run out of memory or disk space."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys

import grpc
import psutil
import pytest

from feedline.client import Loader, WorkerError
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol import feedline_pb2_grpc
from harness import ROOT, list_ids, start_faulty_worker, take, wait_until

# Far below --block-timeout, so that only hedged requests can pass these tests.
OPTIONS = {"batch_size": 20, "timeout": 90}


@pytest.fixture(scope="module")
def worker():
    with start_faulty_worker("--store-bytes=1Mi") as worker:
        yield worker


def open_faulty_loader(worker, record_index, fault, marker=None):
    args = {"at": record_index, "how": fault, "marker": marker}
    return Loader("harmful", args=args, workers=worker.address, **OPTIONS)


@pytest.mark.parametrize(("record_index", "fault"), [(50, "memory"), (0, "exit")])
def test_a_single_process_failure_is_retried(worker, tmp_path, record_index, fault):
    with open_faulty_loader(worker, record_index, fault, tmp_path / "marker") as loader:
        assert list_ids(loader) == list(range(100))
    assert (tmp_path / "marker").exists()


def test_compute_processes_have_a_higher_oom_score_than_the_front_process(worker):
    def read_oom_score(process):
        with open(f"/proc/{process.pid}/oom_score_adj") as file:
            return int(file.read())

    assert worker.address
    front_process = psutil.Process(worker.process.pid)
    wait_until(
        lambda: min(map(read_oom_score, front_process.children())) > read_oom_score(front_process)
    )


@pytest.mark.slow
def test_a_record_that_always_crashes_does_not_affect_other_jobs(worker):
    with Loader("counting", workers=worker.address, prefetch_bytes=1, **OPTIONS) as other_loader:
        batches = take(other_loader, 5)
        for record_index, fault, pattern in [
            (50, "memory", "Block 2.*out of memory"),
            (0, "exit", "status 7"),
        ]:
            with (
                pytest.raises(WorkerError, match=pattern),
                open_faulty_loader(worker, record_index, fault) as loader,
            ):
                list(loader)
            batches += take(other_loader, 50)
        assert other_loader.stats().failovers == 0
    assert list_ids(batches) == list(range(2100))


@pytest.mark.slow
def test_a_block_that_hangs_on_one_worker_is_hedged_on_another(worker):
    with start_faulty_worker(env={**os.environ, "SICK": "1"}) as unhealthy:
        workers = [unhealthy.address, worker.address]
        record_index = 50 if workers == sorted(workers) else 70  # In a block of `unhealthy`.
        with Loader("sick", args={"at": record_index}, workers=workers, **OPTIONS) as loader:
            assert list_ids(loader) == list(range(100))
        assert unhealthy.get_metric("busy_seconds_total") > 4

        def get_busy_seconds():
            return unhealthy.get_metric("busy_seconds_total")

        # Once the loader has closed, the hung process is reclaimed.
        wait_until(lambda: get_busy_seconds() == get_busy_seconds())


@pytest.mark.slow
def test_a_worker_with_repeated_failures_is_quarantined_and_readmitted(
    worker, tmp_path, monkeypatch
):
    monkeypatch.setattr("feedline.cluster.health_monitor._QUARANTINE_SECONDS", 3)
    marker, batches = tmp_path / "marker", []

    def sends_rows():
        initial_count = unhealthy.get_metric("sent_rows_total")
        batches.extend(take(loader, 20))
        return unhealthy.get_metric("sent_rows_total") > initial_count

    with start_faulty_worker(env={**os.environ, "SICK": "1"}) as unhealthy:
        options = {"args": {"marker": marker}, "workers": [unhealthy.address, worker.address]}
        with Loader("failing", prefetch_bytes=1, **options, **OPTIONS) as loader:
            marker.touch()
            while not loader.stats().failovers:
                batches += take(loader, 1)
                assert len(batches) < 20
            assert f"{unhealthy.address}: Block" in loader._worker_pool.describe_unavailable()
            marker.unlink()
            wait_until(sends_rows, 60)
    assert list_ids(batches) == list(range(20 * len(batches)))


@pytest.mark.slow
def test_a_single_worker_hedges_a_hung_block_on_another_process(worker, tmp_path):
    with open_faulty_loader(worker, 50, "hang", tmp_path / "marker") as loader:
        assert list_ids(loader) == list(range(100))


@pytest.mark.slow
def test_a_worker_that_answers_only_pings_causes_a_failover(worker):
    with (
        start_faulty_worker() as blocked_worker,
        grpc.insecure_channel(blocked_worker.address) as channel,
    ):
        workers = [blocked_worker.address, worker.address]
        with Loader("counting", workers=workers, prefetch_bytes=1, **OPTIONS) as loader:
            batches = take(loader, 5)
            with pytest.raises(grpc.RpcError):
                request = pb.OpenRequest(job=pb.Job(pipeline="stuck"))
                feedline_pb2_grpc.WorkerStub(channel).Open(request, timeout=1)
            batches += take(loader, 100)
            assert loader.stats().failovers == 1
        blocked_worker.kill()
    assert list_ids(batches) == list(range(2100))


def test_a_window_larger_than_the_store_is_not_computed_again_for_each_fetch(worker):
    initial_count = worker.get_metric("blocks_total")
    options = {"workers": worker.address, "prefetch_bytes": 1, "batch_size": 16}
    with Loader("one_window", args={"row_bytes": 8000}, **options) as loader:
        batches = list(loader)
    assert 32 < worker.get_metric("blocks_total") - initial_count <= 3 * 32
    assert sorted(list_ids(batches)) == list(range(512))
    assert all((batch["x"] == batch["id"][:, None] % 251).all() for batch in batches)


@pytest.fixture
def small_disk_factory(tmp_path, monkeypatch):
    """A function that starts a worker whose scratch directory is a tmpfs of `size` bytes."""
    mount = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    script = 'mount -t tmpfs -o size="$0" scratch "$1" && shift && exec "$@"'
    (directory := tmp_path / "scratch").mkdir()
    if not shutil.which("unshare") or subprocess.call([*mount, script, "1m", directory, "true"]):
        pytest.skip("this machine cannot mount a file system in a namespace")

    def start_worker(size):
        def popen_with_mount(command, **options):
            return real_popen([*mount, script, size, directory, *command], **options)

        with monkeypatch.context() as patch:
            real_popen = subprocess.Popen
            patch.setattr(subprocess, "Popen", popen_with_mount)
            return start_faulty_worker(f"--scratch-dir={directory}", "--scratch-bytes=1Gi")

    return start_worker


@pytest.mark.slow
def test_a_full_scratch_disk_causes_eviction_then_failover_then_an_error(
    worker, small_disk_factory, tmp_path
):
    rng = random.Random(0)
    for shard in range(6):  # Each is 2 MB when decoded.
        row_ids = range(2000 * shard, 2000 * (shard + 1))
        rows = ({"id": row_id, "text": rng.randbytes(500).hex()} for row_id in row_ids)
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / f"{shard}.json.gz").write_bytes(gzip.compress(lines.encode(), 1))

    def read_ids(*workers):
        options = {"args": {"paths": f"{tmp_path}/*.gz"}, "batch_size": 100, "timeout": 90}
        with Loader("files", workers=[worker.address for worker in workers], **options) as loader:
            return list_ids(loader)

    with small_disk_factory("5m") as small, small_disk_factory("1m") as full:
        assert read_ids(small) == list(range(12000))  # Older scratch files are evicted.
        assert read_ids(full, worker) == list(range(12000))
        with pytest.raises(WorkerError, match="No space left on device"):
            read_ids(full)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["faults --faults=12 --batches=2400", "cycles --cycles=40", "soak --minutes=0.2"],
)
def test_short_chaos_run_passes(command):
    argv = [sys.executable, "-m", "benchmarks.chaos", *command.split()]
    result = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    if "no network faults" in result.stdout:
        pytest.skip("the other faults passed, but this machine cannot make network namespaces")
