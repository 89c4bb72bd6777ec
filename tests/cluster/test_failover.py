"""The stream is identical regardless of which workers fail."""

import signal

import pytest

import pipelines
from feedline.client import Loader, WorkerError
from harness import Worker, list_rows, take, to_python, wait_until


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_stream_is_unchanged_by_a_worker_failure(corpus, workers, signal_number):
    args = {"directory": str(corpus), "epochs": None, "length": 512}
    with Worker() as failing_worker:
        options = {"workers": [failing_worker.address, workers[0]], "prefetch_bytes": 1 << 18}
        with Loader("text", args=args, batch_size=16, **options) as loader:
            batches = take(loader, 5)
            failing_worker.process.send_signal(signal_number)
            batches += take(loader, 60)
            assert loader.stats().failovers == 1
        failing_worker.kill()
    assert list_rows(batches) == to_python(take(pipelines.text(**args), 65 * 16))


@pytest.mark.slow
def test_timeout_names_the_unavailable_worker_and_next_can_be_retried():
    args = {"count": 10**6, "block_size": 100}
    with Worker() as first:
        options = {"workers": first.address, "batch_size": 100, "prefetch_bytes": 1}
        with Loader("numbered", args=args, **options) as loader:
            batches = take(loader, 3)
            first.kill()
            loader._timeout = 0.5
            with pytest.raises(TimeoutError, match=rf"Step \d+ has waited.*{first.address}: UNAV"):
                while True:
                    batches.append(next(loader))
            loader._timeout = 60
            with Worker(None, "--drain-seconds=0", port=first.port):
                batches += take(loader, 100)
    assert [row["id"] for row in list_rows(batches)] == list(range(1, 100 * len(batches) + 1))


def test_first_watch_deadline_grows_with_host_count(workers):
    def get_watch_timeout(host_count):
        options = {"workers": workers[0], "batch_size": 256, "feed": (0, host_count)}
        with Loader("numbered", args={"count": 1000}, **options) as loader:
            watch_calls, calls = loader._worker_pool.health_monitor._watch_calls, []
            wait_until(lambda: calls.extend(watch_calls.copy().values()) or calls)
            return calls[0].time_remaining()

    assert get_watch_timeout(host_count=1) < 10 < get_watch_timeout(host_count=256)


def test_open_without_workers_times_out_with_the_rpc_status():
    with Worker() as stopped_worker:
        address = stopped_worker.address
    with pytest.raises(TimeoutError, match=f"No worker opened.*{address}: UNAVAILABLE"):
        Loader("numbered", args={"count": 1}, workers=address, batch_size=1, timeout=0.5)


@pytest.mark.slow
def test_a_crash_is_retried_and_a_record_that_always_crashes_fails_only_its_job(tmp_path):
    with Worker(None, "--block-timeout=3") as worker:
        options = {"workers": worker.address, "batch_size": 20}
        for hang in (False, True):
            args = {"at": 50, "marker": str(tmp_path / f"marker-{hang}"), "hang": hang}
            with Loader("crashing", args=args, **options) as loader:
                assert [row["id"] for row in list_rows(loader)] == list(range(100))
        with Loader("crashing", args={"at": 50}, **options) as loader:
            with pytest.raises(WorkerError, match=r"Block 2 of range\(100\).*SIGKILL.*3 times"):
                list(loader)
            assert loader.step == 2
        with Loader("numbered", args={"count": 30}, **options) as loader:
            assert len(list_rows(loader)) == 30


PIPELINE_SOURCE = """
from feedline import pipeline as fp
def rows() -> fp.Pipeline:
    return fp.range(4000, block_size=10).map(lambda index: {{"x": index * {factor}}})
"""


def test_one_stream_never_mixes_versions(tmp_path):
    for factor in (2, 3):
        (tmp_path / f"code{factor}.py").write_text(PIPELINE_SOURCE.format(factor=factor))
    with Worker(tmp_path / "code2.py") as old, Worker(tmp_path / "code3.py") as new:
        addresses = [old.address, new.address]
        with pytest.raises(WorkerError, match=r"different versions.*other functions.*version="):
            Loader("rows", workers=addresses, batch_size=100)
        with Loader("rows", workers=old.address, batch_size=100) as loader:
            version = loader.version
        with Loader("rows", workers=addresses, batch_size=100, version=version) as loader:
            assert [row["x"] for row in list_rows(loader)] == list(range(0, 8000, 2))
        with pytest.raises(WorkerError, match=f"not {version}"):
            Loader("rows", workers=new.address, batch_size=100, version=version)


def test_a_new_file_is_rejected_while_another_host_reads_the_old_version(tmp_path, workers):
    options = {"args": {"paths": str(tmp_path)}, "workers": workers, "batch_size": 2}
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n')
    with Loader("files", **options) as first:
        (tmp_path / "b.jsonl").write_text('{"id": 2}\n')
        with pytest.raises(WorkerError, match=f"still read version {first.version}"):
            Loader("files", **options)
        assert list_rows(first) == [{"id": 1}]

    def reads_both_files():
        with Loader("files", **options) as later:
            return list_rows(later) == [{"id": 1}, {"id": 2}]

    wait_until(reads_both_files)
