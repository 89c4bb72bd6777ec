"""Client and worker metrics, logs, and feedline top."""

import json
import logging
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from prometheus_client import REGISTRY

from feedline.cli import logs, top
from feedline.client import Loader
from feedline.common.metrics import LabelLimiter
from feedline.protocol import feedline_pb2 as pb
from feedline.worker.metrics import Metrics
from harness import SUPPORT_DIRECTORY, Worker, run_feedline, take, wait_until

COMMAND_PIPELINES = SUPPORT_DIRECTORY / "command_pipelines.py"


def get_client_metric(name, **labels):
    return REGISTRY.get_sample_value(f"feedline_client_{name}_total", labels) or 0


def test_client_metrics_match_the_stream_and_outlive_the_loader(corpus, workers):
    names = ("batches", "rows", "padding_rows", "fetched_tokens", "padding_tokens")

    def read_counters():
        dropped = get_client_metric("dropped", pipeline="text", reason="filter")
        return np.array([*(get_client_metric(name, pipeline="text") for name in names), dropped])

    before = read_counters()
    args = {"directory": corpus, "epochs": 1}
    with Loader("text", args=args, workers=workers, batch_size=50) as loader:
        batches = list(loader)
        open_totals = read_counters() - before
    valid = np.concatenate([batch["valid"] for batch in batches])
    is_token = np.concatenate([batch["inputs_segmentation"] for batch in batches])[valid] != 0
    counts = [len(batches), valid.sum(), (~valid).sum(), is_token.sum(), (~is_token).sum()]
    assert open_totals.tolist() == [*counts, loader.stats().dropped["filter"]]
    assert (read_counters() - before == open_totals).all() and open_totals.all()


def test_labels_are_bounded_and_can_be_encoded():
    limit_label = LabelLimiter()
    assert limit_label("\udc80").encode() and len(limit_label("x" * 999)) <= 80
    assert len({limit_label(str(index)) for index in range(999)}) <= 32
    assert limit_label("0") == "0"


def test_worker_ignores_invalid_progress_reports_and_bounds_their_number():
    metrics = Metrics(["train"], list)

    def record_progress(pipeline="train", loader="a", **values):
        metrics.record_progress(pb.Progress(job=pb.Job(pipeline=pipeline, loader=loader), **values))

    record_progress(interval_seconds=2, wait_seconds=9)
    record_progress(pipeline="unknown", interval_seconds=2, wait_seconds=1)
    for invalid_value in (float("nan"), -1):
        record_progress(interval_seconds=invalid_value)
        record_progress(interval_seconds=2, wait_seconds=invalid_value)
    (family,) = (
        family
        for family in metrics.registry.collect()
        if family.name.endswith("trainer_wait_seconds")
    )
    samples = [(sample.labels, sample.value) for sample in family.samples]
    assert samples == [({"pipeline": "train"}, 2)]
    for index in range(4200):
        record_progress(loader=str(index), interval_seconds=1)
    assert len(metrics.get_status().loaders) <= 4096


@pytest.mark.parametrize("log_format", logs.FORMATS)
def test_user_text_cannot_forge_a_log_line(log_format):
    record = logging.makeLogRecord({"msg": "%s", "args": ("a\n\x1b[2Jb",), "block": 7})
    text = logs.FORMATS[log_format].format(record)
    assert "\x1b" not in text and "\n" not in text.replace("\n  ", "")
    if log_format == "json":
        assert json.loads(text).items() >= {"message": "a\n\x1b[2Jb", "block": 7}.items()


@pytest.mark.parametrize(
    ("wait_seconds", "busy_seconds", "expected"),
    [
        (0.0, (2, 2), "not waiting"),
        (5.0, (2, 2), "WAITING 50% of the time. The workers are fully busy"),
        (5.0, (2, 0), "They wait for w0"),
        (5.0, (0.2, 0.2), "Look at the network"),
    ],
)
def test_top_diagnoses_why_trainers_wait(wait_seconds, busy_seconds, expected):
    def make_sample(time):
        names = ("processes", "wanted_blocks", "sent_bytes_total", "store_in_use_bytes")
        constant_metrics = dict.fromkeys((*names, "store_limit_bytes"), 1)
        loaders = [pb.Progress(interval_seconds=10, wait_seconds=wait_seconds)]
        replies = {
            f"w{index}": pb.StatusReply(
                metrics={**constant_metrics, "busy_seconds_total": seconds * time / 2},
                loaders=loaders,
            )
            for index, seconds in enumerate(busy_seconds)
        }
        return top.StatusSample(time, replies, {})

    report = top._build_report(make_sample(0), make_sample(2))
    assert expected in report["verdict"] and report["jobs"][0]["hosts"] == 1


@contextmanager
def read_in_background(loader):
    stop_event = threading.Event()

    def read_batches():
        while not stop_event.is_set():
            next(loader)

    (thread := threading.Thread(target=read_batches)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@pytest.mark.slow
def test_top_reports_when_a_trainer_starts_and_stops_waiting():
    def run_top():
        return json.loads(run_feedline("top", worker.address, "--once", "--json").stdout)

    with Worker(COMMAND_PIPELINES) as worker:
        assert run_top()["verdict"] == "No trainer is reading."
        with Loader("delayed", workers=worker.address, batch_size=20) as loader:
            with read_in_background(loader):
                wait_until(
                    lambda: worker.get_metric("trainer_wait_seconds_total", pipeline="delayed")
                )
                report = run_top()
                assert "Add workers, or speed up map(make_row_slowly)" in report["verdict"]
                assert report["jobs"][0]["version"] == loader.version
            wait_until(lambda: not run_top()["trainers_waiting"], 60)
            stdout = run_feedline("top", worker.address, "--once").stdout
            assert f"delayed 1 {loader.step} " in " ".join(stdout.split())
    assert "No worker answered" in run_feedline("top", worker.address, "--once", status=1).stderr


@pytest.mark.slow
def test_wait_seconds_grows_during_a_wait_and_the_block_timeout_is_logged():
    flags = ("--log-format=json", "--block-timeout=4")
    with Worker(None, *flags, stderr=subprocess.PIPE) as worker:
        args, wait_samples = {"at": 50, "hang": True}, []
        with Loader("crashing", args=args, workers=worker.address, batch_size=20) as loader:
            take(loader, 2)
            before = loader.stats().wait_seconds
            timer = threading.Timer(0.5, lambda: wait_samples.append(loader.stats().wait_seconds))
            timer.start()
            with pytest.raises(Exception, match="did not finish"):
                next(loader)
            assert before < wait_samples[0] < loader.stats().wait_seconds
        worker.process.terminate()
        entries = [json.loads(line) for line in worker.process.stderr if line.startswith("{")]
    assert any(
        entry.get("block") == 2 and "did not finish" in entry["message"] for entry in entries
    )


@pytest.mark.slow
def test_blocks_that_do_not_fit_the_store_count_as_recomputed(corpus):
    with Worker() as large_store, Worker(None, "--store-bytes=50Ki") as small_store:
        for worker in (large_store, small_store):
            args = {"directory": corpus, "epochs": 1}
            with Loader("text", args=args, workers=worker.address, batch_size=64) as loader:
                list(loader)
        assert large_store.get_metric("recomputed_blocks_total") == 0
        assert small_store.get_metric("recomputed_blocks_total") > 0


@pytest.mark.slow
def test_padding_of_buckets_is_counted():
    with (
        Worker(COMMAND_PIPELINES) as worker,
        Loader("bucketed", workers=worker.address, batch_size=None) as loader,
    ):
        is_token = np.concatenate([batch["t"][batch["valid"]].ravel() != 0 for batch in loader])
        stats = loader.stats()
    assert (stats.fetched_tokens, stats.padding_tokens) == (is_token.sum(), (~is_token).sum())
