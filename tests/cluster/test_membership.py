"""Workers join and leave, and hosts have different views of the membership."""

import signal
import socket

import pytest

import pipelines
from feedline.client import Loader, WorkerError
from harness import (
    Worker,
    join_batches,
    list_ids,
    list_rows,
    start_faulty_worker,
    take,
    to_python,
    wait_until,
)


@pytest.mark.slow
def test_a_draining_worker_exits_only_after_its_blocks_are_reassigned():
    with (
        start_faulty_worker("--drain-seconds=600") as draining_worker,
        start_faulty_worker() as other_worker,
    ):
        options = {"workers": [draining_worker.address, other_worker.address], "prefetch_bytes": 1}
        with Loader("counting", args={"block_size": 100}, batch_size=10, **options) as loader:
            batches = take(loader, 25)
            assert draining_worker.get_metric("sent_rows_total") > 0
            draining_worker.process.terminate()
            assert draining_worker.process.wait(60) == 0
            batches += take(loader, 200)
            assert other_worker.get_metric("recomputed_blocks_total") == 0
    assert list_ids(batches) == list(range(2250))


@pytest.mark.slow
def test_membership_follows_dns_records(monkeypatch):
    dns_records, real_getaddrinfo = ["127.0.0.1"], socket.getaddrinfo

    def fake_getaddrinfo(host, *args, **options):
        if host == "workers.test" and not dns_records:
            raise socket.gaierror(
                socket.EAI_NONAME, "the result in Kubernetes when no pod is ready"
            )
        hosts = dns_records if host == "workers.test" else [host]
        return [record for name in hosts for record in real_getaddrinfo(name, *args, **options)]

    def receives_rows_from(worker):
        previous_row_count = worker.get_metric("sent_rows_total")
        batches.extend(take(loader, 20))
        return worker.get_metric("sent_rows_total") > previous_row_count

    monkeypatch.setattr(socket, "getaddrinfo", fake_getaddrinfo)
    monkeypatch.setattr("feedline.cluster.worker_pool._RESOLVE_INTERVAL_SECONDS", 0.05)
    batches, options = [], {"batch_size": 10, "prefetch_bytes": 1}
    with (
        start_faulty_worker() as first,
        start_faulty_worker("--host=127.0.0.2", port=first.port) as second,
        Loader("counting", workers=f"workers.test:{first.port}", **options) as loader,
    ):
        assert not receives_rows_from(second)
        dns_records.append("127.0.0.2")
        wait_until(lambda: receives_rows_from(second))
        dns_records.remove("127.0.0.1")
        wait_until(lambda: not receives_rows_from(first))
        wait_until(lambda: first.get_metric("store_bytes") == 0)
        dns_records.clear()
        assert all(receives_rows_from(second) for _ in range(5))
    assert list_ids(batches) == list(range(10 * len(batches)))


def test_hosts_with_different_worker_lists_read_the_same_stream(corpus, workers):
    args, batches_by_feed = {"directory": str(corpus), "seed": 5}, []
    for feed, addresses in enumerate([workers, workers[:1], workers[1:], workers[::2]]):
        with Loader("text", args=args, workers=addresses, batch_size=8, feed=(feed, 4)) as loader:
            batches_by_feed.append(take(loader, 12))
    batches = list(map(join_batches, zip(*batches_by_feed, strict=True)))
    assert list_rows(batches) == to_python(take(pipelines.text(**args), 96))


PIPELINE_SOURCE = """
from feedline import pipeline as fp
def rows() -> fp.Pipeline:
    return fp.range(10**6, block_size=10).map(lambda index: {{"id": index * {factor}}})
"""


def test_hosts_started_before_and_after_a_rollout_do_not_diverge(tmp_path):
    for factor in (1, 2):
        (tmp_path / f"code{factor}.py").write_text(PIPELINE_SOURCE.format(factor=factor))
    options = {"batch_size": 10, "prefetch_bytes": 1}
    with (
        Worker(tmp_path / "code1.py") as old,
        Loader("rows", workers=old.address, **options) as first_loader,
    ):
        batches = take(first_loader, 3)
        old.kill()
        with Worker(tmp_path / "code2.py", port=old.port) as new:
            wait_until(
                lambda: "it has version" in first_loader._worker_pool.describe_unavailable(), 60
            )
            with pytest.raises(WorkerError, match=f"still read version {first_loader.version}"):
                Loader("rows", workers=new.address, **options)
            first_loader._timeout = 0.3
            with pytest.raises(
                TimeoutError, match=f"it has version .*, not {first_loader.version}"
            ):
                while True:
                    batches.append(next(first_loader))
            assert list_ids(batches) == list(range(10 * len(batches)))
            first_loader.close()
            with Loader("rows", workers=new.address, **options) as second_loader:
                assert list_ids(take(second_loader, 1)) == list(range(0, 20, 2))


@pytest.mark.slow
def test_stream_resumes_after_all_workers_were_unavailable():
    with start_faulty_worker() as first, start_faulty_worker() as second:
        options = {"workers": [first.address, second.address], "prefetch_bytes": 1}
        with Loader("counting", batch_size=10, timeout=60, **options) as loader:
            batches = take(loader, 5)
            first.kill()
            second.process.send_signal(signal.SIGSTOP)
            loader._timeout = 8
            with pytest.raises(TimeoutError, match=r"Lost: .*; ") as caught:
                while True:
                    batches.append(next(loader))
            loader._timeout = 60
            second.process.send_signal(signal.SIGCONT)
            batches += take(loader, 100)
    assert first.address in str(caught.value)
    assert list_ids(batches) == list(range(10 * len(batches)))


def test_version_mismatch_is_detected_when_only_one_plan_is_requested(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.cluster.handshake._PLAN_REQUEST_COUNT", 1)
    for factor in (1, 2):
        (tmp_path / f"code{factor}.py").write_text(PIPELINE_SOURCE.format(factor=factor))
    with Worker(tmp_path / "code1.py") as old, Worker(tmp_path / "code2.py") as new:
        options = {"workers": [old.address, new.address], "batch_size": 10}
        with pytest.raises(WorkerError, match=r"different versions.*other functions"):
            Loader("rows", **options)
        old.kill()
        for _ in range(
            8
        ):  # Each loader requests the plan from a random worker, maybe the dead one.
            with Loader("rows", **options) as loader:
                assert list_ids(take(loader, 1)) == list(range(0, 20, 2))
