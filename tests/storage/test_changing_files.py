"""Shards that appear, change or are deleted while two hosts read them from two workers."""

import os
from contextlib import ExitStack

import pytest

from feedline.client import Loader, PipelineError, WorkerError
from harness import Worker, join_batches, list_rows, take, wait_until, write_jsonl

pytestmark = pytest.mark.slow

CODE = """
from feedline import pipeline as fp
def rows(pattern: str) -> fp.Pipeline:
    return fp.read_jsonl({directory!r} + "/" + pattern, block_bytes=150, on_error="skip")
"""
SHARDS, SHARD_ROWS, BATCH = 4, 1000, 20
ROWS = [{"id": 1000 + index} for index in range(SHARDS * SHARD_ROWS)]


class Deployment:
    def __init__(self, stack, directory):
        self._stack, self.directory = stack, directory
        for shard in range(SHARDS):
            write_jsonl(directory / f"{shard}.jsonl", ROWS[shard * SHARD_ROWS :][:SHARD_ROWS])
        (directory / "served.py").write_text(CODE.format(directory=str(directory)))
        self.workers = [self._start_worker(), self._start_worker()]

    def _start_worker(self, port=0):
        return self._stack.enter_context(Worker(self.directory / "served.py", port=port))

    def restart_worker(self, index):
        port = self.workers[index].port
        self.workers[index].kill()
        self.workers[index] = self._start_worker(port)
        assert self.workers[index].port == port

    def open_feed(self, index, pattern="*.jsonl", **options):
        options |= {"args": {"pattern": pattern}, "feed": (index, 2), "prefetch_bytes": 1}
        workers = [worker.address for worker in self.workers]
        return self._stack.enter_context(
            Loader("rows", workers=workers, batch_size=BATCH, **options)
        )


@pytest.fixture
def deployment(tmp_path):
    with ExitStack() as stack:
        yield Deployment(stack, tmp_path)


def join_feeds(parts):
    return list_rows(map(join_batches, zip(*parts, strict=True)))


def test_a_new_shard_reaches_no_host(deployment):
    feeds = [deployment.open_feed(0), deployment.open_feed(1)]
    parts = [take(feeds[0], 3), take(feeds[1], 1)]
    write_jsonl(deployment.directory / "2b.jsonl", [{"id": -1}] * 100)
    deployment.restart_worker(0)  # It lists the new shard, and the other worker does not.
    for feed in feeds:
        wait_until(
            lambda feed=feed: "it has version" in feed._worker_pool.describe_unavailable(), 60
        )
    # A host that starts now is refused, unless it names the others' version.
    with pytest.raises(WorkerError, match="version"):
        deployment.open_feed(1)
    state, version = feeds[1].get_state(), feeds[1].version
    feeds[1].close()
    feeds[1] = deployment.open_feed(1, version=version)
    feeds[1].set_state(state)
    assert join_feeds([*part, *feed] for part, feed in zip(parts, feeds, strict=True)) == ROWS


def test_a_pinned_list_outlives_the_workers_that_opened_it(deployment):
    feeds = [deployment.open_feed(index, "{0..3}.jsonl") for index in range(2)]
    parts = [take(feed, 2) for feed in feeds]
    write_jsonl(deployment.directory / "2b.jsonl", [{"id": -1}] * 100)
    deployment.restart_worker(0)
    deployment.restart_worker(1)
    assert join_feeds([*part, *feed] for part, feed in zip(parts, feeds, strict=True)) == ROWS


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("change", ["changed", "deleted"])
def test_a_changed_or_deleted_shard_stops_both_hosts_on_one_step(deployment, change, restart):
    feeds = [deployment.open_feed(0), deployment.open_feed(1)]
    parts = [take(feeds[0], 5), take(feeds[1], 1)]
    if change == "deleted":
        os.remove(deployment.directory / "3.jsonl")
    else:
        write_jsonl(deployment.directory / "3.jsonl", ROWS[:SHARD_ROWS])  # It keeps its size.
    if restart:
        deployment.restart_worker(0)
    error, cause = (
        (WorkerError, "No such file") if change == "deleted" else (PipelineError, "changed")
    )
    for part, feed in zip(parts, feeds, strict=True):
        with pytest.raises(error, match=cause) as caught:
            while True:
                part.append(next(feed))
        assert "3.jsonl" in str(caught.value)
    assert join_feeds(parts) == ROWS[: 3 * SHARD_ROWS]
