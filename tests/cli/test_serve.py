"""feedline serve, feedline demo, and the modules that the client and the worker import."""

import os
import signal
import socket
import subprocess
import sys
from collections import Counter

import click
import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from feedline.cli.serve import serve
from feedline.client import Loader
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol import feedline_pb2_grpc
from feedline.worker import scratch_directory
from feedline.worker.compute import resources
from harness import ROOT, SUPPORT_DIRECTORY, Worker, list_rows, run_feedline


@pytest.mark.slow
def test_workers_listen_on_loopback_and_need_only_distinct_ports():
    address = ("127.0.0.1", 0)
    with socket.create_server(address) as first, socket.create_server(address) as second:
        ports = [server.getsockname()[1] for server in (first, second)]
    with Worker(port=ports[0]) as first, Worker(port=ports[1]) as second:
        for worker in (first, second):
            assert worker.get_metric("processes") == 1
            connections = psutil.Process(worker.process.pid).net_connections()
            listening = [
                connection.laddr.ip for connection in connections if connection.status == "LISTEN"
            ]
            assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 2
        result = run_feedline(
            "serve", SUPPORT_DIRECTORY / "pipelines.py", "--port", first.port, status=1
        )
        assert "choose another --port" in result.stderr
    assert first.process.returncode == 0


def test_health_and_the_generated_stubs_work_with_a_plain_client(workers):
    with grpc.insecure_channel(workers[0]) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
        assert status == health_pb2.HealthCheckResponse.SERVING
        stub, job = feedline_pb2_grpc.WorkerStub(channel), pb.Job(pipeline="items")
        job.args = '{"rows": ["needle"]}'
        job.version = stub.Open(pb.OpenRequest(job=job)).version
        (manifest,) = stub.Prepare(pb.PrepareRequest(job=job, required=[pb.Block()])).manifests
        rows = pb.FetchRequest.Rows(block=manifest.block, digest=manifest.digest, rows=bytes(4))
        (frame,) = stub.Fetch(pb.FetchRequest(job=job, blocks=[rows]))
        assert b"needle" in frame.data
        stub.Close(job)


def test_store_is_bounded_and_prefetching_evicts_no_block_in_use():
    args = {"count": 400, "row_bytes": 50_000, "block_size": 4}
    with Worker(None, "--store-bytes=2Mi") as worker:
        with Loader(
            "large", args=args, workers=worker.address, batch_size=4, prefetch_bytes=1
        ) as loader:
            for step, batch in enumerate(loader):
                assert batch["id"][0] == 4 * step
                if step % 10 == 5:
                    assert 0 < worker.get_metric("store_bytes") <= 2 << 20
        assert worker.get_metric("blocks_total") == 100
        assert worker.get_metric("sent_rows_total") == 400


@pytest.mark.parametrize(
    ("code", "message"),
    [("def rows(): ...", "Annotate a function"), ("1 / 0", "ZeroDivisionError")],
)
def test_invalid_pipelines_file_is_reported(tmp_path, code, message):
    (tmp_path / "user_pipelines.py").write_text(code)
    result = run_feedline("serve", tmp_path / "user_pipelines.py", status=1)
    assert message in result.stderr
    assert "click" not in result.stderr


def test_new_worker_deletes_only_orphaned_scratch_directories(tmp_path):
    (tmp_path / "feedline-cache").mkdir()
    with scratch_directory.claim_directory(tmp_path) as active_directory:
        existing_paths = set(tmp_path.iterdir())
        with Worker(None, f"--scratch-dir={tmp_path}", start_new_session=True) as worker:
            assert worker.address
            os.killpg(worker.process.pid, signal.SIGKILL)
        (orphaned_directory,) = set(tmp_path.iterdir()) - existing_paths
        with scratch_directory.claim_directory(tmp_path):
            assert not orphaned_directory.exists() and active_directory.exists()
        assert set(tmp_path.iterdir()) == existing_paths


@pytest.mark.slow
def test_burst_of_rpcs_within_the_limit_succeeds():
    with Worker() as worker, grpc.insecure_channel(worker.address) as channel:
        close = feedline_pb2_grpc.WorkerStub(channel).Close
        close(pb.Job())
        # As when many hosts start at once, the calls all arrive before Python handles one.
        worker.process.send_signal(signal.SIGSTOP)
        calls = [close.future(pb.Job(), timeout=120) for _ in range(4000)]
        worker.process.send_signal(signal.SIGCONT)
        assert Counter(call.code() for call in calls) == {grpc.StatusCode.OK: 4000}


def test_worker_does_not_import_jax(worker_processes):
    with Loader(
        "numbered", args={"count": 3}, workers=worker_processes[0].address, batch_size=3
    ) as loader:
        assert len(list_rows(loader)) == 3
    front = psutil.Process(worker_processes[0].process.pid)
    for process in (front, *front.children()):
        libraries = " ".join(region.path for region in process.memory_maps())
        assert "numpy" in libraries
        assert "jaxlib" not in libraries


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("feedline.client", {"tensorflow", "pyarrow", "jax", "rich", "feedline.pipeline"}),
        ("feedline.cli.main", {"tensorflow", "jax", "rich"}),  # What `feedline serve` imports.
    ],
)
def test_import_does_not_load_unneeded_libraries(module, forbidden_modules):
    code = f"import sys, {module}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in modules
    assert not forbidden_modules & set(modules)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--store-bytes=1.5Gi", 3 << 29),
        ("--host=[::1]", "::1"),
        ("--drain-seconds=0", 0),
        ("--host=localhost:7070", ValueError("The port goes in --port")),
        ("--drain-seconds=", ValueError("seconds")),
        ("--drain-seconds=nan", ValueError("seconds")),
        ("--block-timeout=nan", ValueError("seconds")),
    ],
)
def test_flag_values_are_parsed_and_validated(flag, expected):
    def parse_flag():
        return serve.make_context("serve", [str(SUPPORT_DIRECTORY / "pipelines.py"), flag]).params

    if isinstance(expected, ValueError):
        with pytest.raises(click.BadParameter, match=str(expected)):
            parse_flag()
    else:
        assert parse_flag()[flag[2:].split("=")[0].replace("-", "_")] == expected


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, [3]),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, [2]),
        ("0::/a", {"b/cpu.max": "200000 100000"}, []),
        ("2:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "4", "cpu/cpu.cfs_period_us": "1"}, [4]),
        ("2:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "1"}, []),
    ],
)
def test_cpu_quota_is_read_from_cgroup_v1_and_v2(tmp_path, groups, files, cores):
    cgroup_files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (cgroup_files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(resources.read_cpu_quotas(tmp_path)) == cores


@pytest.mark.slow
def test_demo_keeps_the_pipelines_file_of_the_readme(tmp_path):
    environment = os.environ | {"FEEDLINE_TLS_CA": "other/ca", "FEEDLINE_TOKEN_FILE": "other/token"}
    result = run_feedline("demo", "--steps=600", "--keep", tmp_path, env=environment)
    assert (tmp_path / "pipelines.py").read_text() in (ROOT / "README.md").read_text()
    assert "Name a new directory" in run_feedline("demo", "--keep", tmp_path, status=2).stderr
    assert "tokens a second" in result.stdout
    assert "The stream did not change" in result.stdout
