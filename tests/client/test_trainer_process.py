"""Signals, forks and garbage collection in a trainer process that has an open Loader."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from feedline import pipeline as fp
from feedline.client import Loader, WorkerError
from harness import has_exited, list_ids, start_faulty_worker, take, wait_until


def start_trainer(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


EMBEDDED_SCRIPT = """
from feedline import pipeline as fp
from feedline.client import Loader
loader = Loader(fp.range(10**6).map(lambda index: {"id": index}), batch_size=4, processes=1)
print(next(loader)["id"], flush=True)
input()
"""


@pytest.mark.parametrize("phase", [pytest.param("starting", marks=pytest.mark.slow), "running"])
def test_killed_trainer_leaks_no_process_or_file(tmp_path, phase):
    with start_trainer(EMBEDDED_SCRIPT, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        if phase == "running":
            assert process.stdout.readline() == "[0 1 2 3]\n"
        wait_until(lambda: psutil.Process(process.pid).children())
        children = psutil.Process(process.pid).children(recursive=True)
        assert list(tmp_path.iterdir())
        process.kill()
    wait_until(lambda: all(map(has_exited, children)))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_embedded_worker_is_restarted_up_to_a_limit():
    rows = fp.range(10**6, block_size=10).map(lambda index: {"id": index})
    with Loader(rows, batch_size=10, processes=1, prefetch_bytes=1) as loader:
        batches = take(loader, 3)
        loader._embedded_worker._process.kill()
        batches += take(loader, 20)
        assert list_ids(batches) == list(range(230))
        with pytest.raises(WorkerError, match="ended 3 times in a row"):
            for _ in range(10_000):
                loader._embedded_worker._process.kill()
                threading.Timer(0.5, lambda: loader._embedded_worker._process.kill()).start()
                next(loader)


FORKING_SCRIPT = """
import grpc, multiprocessing, os, subprocess, sys
from feedline.client import Loader
options = {"args": {"count": 10**6}, "batch_size": 5, "prefetch_bytes": 1, "timeout": 60}
loader, row_ids = Loader("numbered", workers=sys.argv[1:], **options), []
for iteration in range(5):
    row_ids += [row_id for _ in range(10) for row_id in next(loader)["id"].tolist()]
    subprocess.run(["true"], check=True, preexec_fn=lambda: None)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(abs, [-1]) == 1
    if not (child := os.fork()):
        try:
            next(loader)
        except RuntimeError as error:
            loader.close()
            sys.exit(0 if "forked" in str(error) else 2)
        sys.exit(3)
    assert os.waitpid(child, 0)[1] == 0
assert row_ids == list(range(1, 251))
assert loader.stats().failovers == 0
"""


def test_trainer_can_fork_and_run_subprocesses(workers):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    with start_trainer(FORKING_SCRIPT, *workers, env=env, start_new_session=True) as process:
        try:
            stderr = process.communicate(timeout=90)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, stderr
    assert "fork_posix" not in stderr


WAITING_SCRIPT = """
import signal, sys
from feedline.client import Loader
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = Loader("counting", workers=sys.argv[1], batch_size=5, prefetch_bytes=1, timeout=3600)
print("open", flush=True)
input()
print("waiting", flush=True)
next(loader)
"""


@pytest.mark.slow
def test_sigint_interrupts_a_wait_for_a_suspended_worker():
    with start_faulty_worker() as worker, start_trainer(WAITING_SCRIPT, worker.address) as process:
        assert process.stdout.readline() == "open\n"
        worker.process.send_signal(signal.SIGSTOP)
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "waiting\n"
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        try:
            stderr = process.communicate(timeout=30)[1]
        finally:
            process.kill()
            worker.kill()
    assert stderr.endswith("KeyboardInterrupt\n")


STEPPING_SCRIPT = """
import sys
from feedline.client import Loader
loader = Loader("counting", workers=sys.argv[1:], batch_size=10, prefetch_bytes=1)
for _ in sys.stdin:
    print(next(loader)["id"][0], loader.stats().failovers, flush=True)
"""


@pytest.mark.slow
def test_resumed_trainer_fails_over_only_from_the_killed_worker():
    def run_step():
        print(file=process.stdin, flush=True)
        return tuple(map(int, process.stdout.readline().split()))

    with (
        start_faulty_worker() as healthy,
        start_faulty_worker() as killed,
        start_trainer(STEPPING_SCRIPT, healthy.address, killed.address) as process,
    ):
        assert run_step() == (0, 0)
        time.sleep(1)  # Until both workers are watched.
        process.send_signal(signal.SIGSTOP)
        killed.kill()
        time.sleep(9)  # Past the deadlines of the RPCs in flight.
        process.send_signal(signal.SIGCONT)
        first_ids, failovers = zip(*(run_step() for _ in range(100)), strict=True)
    assert first_ids == tuple(range(10, 1010, 10))
    assert failovers[-1] == 1


def test_cancelled_fetches_leak_no_connection(workers):
    def count_connections():
        peers = (connection.raddr for connection in psutil.Process().net_connections())
        return sum(f"127.0.0.1:{peer.port}" in workers for peer in peers if peer)

    before, args = count_connections(), {"count": 10**5, "row_bytes": 50_000, "block_size": 4}
    with Loader("large", args=args, workers=workers, batch_size=16) as loader:
        for _ in range(5):
            next(loader)
            loader.reset()
    wait_until(lambda: count_connections() <= before, 5)


def test_garbage_collection_under_the_worker_pool_lock_does_not_deadlock(workers):
    def get_feedline_threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("feedline")}

    before = get_feedline_threads()
    loaders = [Loader("numbered", args={"count": 10**6}, workers=workers, batch_size=5)]
    next(loaders[0])
    lock = loaders[0]._worker_pool._lock

    def collect_loader():
        with lock:
            loaders.clear()
            gc.collect()

    (thread := threading.Thread(target=collect_loader, daemon=True)).start()
    thread.join(30)
    assert not thread.is_alive()
    wait_until(lambda: get_feedline_threads() <= before)


@pytest.mark.slow
def test_idle_trainer_keeps_its_blocks_beyond_the_lease_duration():
    with start_faulty_worker() as worker:
        options = {"workers": worker.address, "batch_size": 10, "prefetch_bytes": 1}
        with Loader("counting", args={"block_size": 100}, timeout=30, **options) as loader:
            batches = take(loader, 3)
            time.sleep(63)
            batches += take(loader, 100)
            assert loader.stats().failovers == 0
        assert worker.get_metric("recomputed_blocks_total") == 0
    assert list_ids(batches) == list(range(1030))


CACHED_SCRIPT = """
import functools
from feedline import pipeline as fp
from feedline.client import Loader

@functools.cache
def compute_fibonacci(index):
    return index if index < 2 else compute_fibonacci(index - 1) + compute_fibonacci(index - 2)

rows = fp.range(38, 41).map(compute_fibonacci).map(functools.lru_cache(2)(lambda value: -value))
with Loader(rows, batch_size=3, processes=1) as loader:
    assert next(loader)["value"].tolist() == [-39088169, -63245986, -102334155]
"""


def test_pipeline_can_use_cached_functions_of_the_main_script():
    with start_trainer(CACHED_SCRIPT) as process:
        stderr = process.communicate(timeout=90)[1]
    assert process.returncode == 0, stderr
