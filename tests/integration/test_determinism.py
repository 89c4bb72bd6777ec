"""The logical batches depend only on the pipeline, its data and the batch size."""

import collections

import numpy as np
import pytest

import pipelines
from feedline import pipeline as fp
from feedline.client import Loader
from harness import join_batches, list_rows, take, to_comparable, to_python, write_jsonl

BATCH_SIZE = 8


@pytest.fixture(scope="module")
def args(corpus):
    return {"directory": str(corpus)}


@pytest.fixture(scope="module")
def expected(args):
    """The batches, stacked manually from the rows of an in-process run."""
    rows = list(pipelines.text(**args))
    assert len(rows) > 100 * BATCH_SIZE
    batches = []
    for start in range(0, len(rows), BATCH_SIZE):
        batch_rows = rows[start : start + BATCH_SIZE]
        padding = [(0, BATCH_SIZE - len(batch_rows)), (0, 0)]
        batch = {name: np.pad([row[name] for row in batch_rows], padding) for name in rows[0]}
        batches.append(to_comparable({**batch, "valid": np.arange(BATCH_SIZE) < len(batch_rows)}))
    return batches


def test_embedded_worker_matches_in_process_run(args, expected):
    with Loader(pipelines.text(**args), batch_size=BATCH_SIZE) as loader:
        assert list(map(to_comparable, loader)) == expected


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize("feed_count", [1, 2, 4])
def test_batches_are_independent_of_worker_and_feed_count(
    args, expected, workers, worker_count, feed_count
):
    streams = []
    for feed in range(feed_count):
        options = {
            "workers": workers[:worker_count],
            "batch_size": BATCH_SIZE,
            "feed": (feed, feed_count),
        }
        with Loader("text", args=args, **options) as loader:
            streams.append(list(loader))
            assert loader.stats().fetched_rows == sum(batch["valid"].sum() for batch in streams[-1])
    assert [
        to_comparable(join_batches(feed_batches)) for feed_batches in zip(*streams, strict=True)
    ] == expected


def test_batches_are_independent_of_prefetch_budget(args, expected, workers):
    with Loader(
        "text", args=args, workers=workers, batch_size=BATCH_SIZE, prefetch_bytes=1
    ) as loader:
        assert list(map(to_comparable, loader)) == expected


def test_hosts_assign_each_block_to_same_worker(corpus, worker_processes, workers):
    args = {"directory": str(corpus), "seed": 77}
    initial_counts = [worker.get_metric("blocks_total") for worker in worker_processes]
    with (
        Loader("text", args=args, workers=workers, batch_size=BATCH_SIZE, feed=(0, 2)) as first,
        Loader(
            "text", args=args, workers=workers[::-1], batch_size=BATCH_SIZE, feed=(1, 2)
        ) as second,
    ):
        assert len(list(first)) == len(list(second))
        block_count = 2 * first._plan.partitions[0].block_count
    computed_counts = [
        worker.get_metric("blocks_total") - initial_count
        for worker, initial_count in zip(worker_processes, initial_counts, strict=True)
    ]
    assert sum(computed_counts) == block_count
    assert min(computed_counts) > block_count / 6


def test_each_epoch_has_each_record_once_in_a_new_order(corpus, texts):
    rows = fp.read_jsonl(corpus / "train-*", block_bytes=4000).shuffle(seed=3).repeat(3)
    ids = np.array([row["id"] for row in rows]).reshape(3, -1).tolist()
    assert all(sorted(epoch) == list(range(len(texts))) for epoch in ids)
    assert len({tuple(epoch[:20]) for epoch in ids}) == 3


def test_seed_and_epoch_are_not_added():
    def read_epochs(seed):
        return np.reshape(list(fp.range(50).shuffle(seed=seed).repeat(2)), (2, 50)).tolist()

    assert read_epochs(0)[1] != read_epochs(1)[0]


def test_random_map_differs_by_row_epoch_and_seed():
    def draw_values(seed):
        rows = fp.range(300, block_size=7).random_map(lambda _, rng: rng.random(), seed=seed)
        return list(rows.repeat(2))

    assert len({*draw_values(0), *draw_values(1)}) == 1200
    assert draw_values(0) == draw_values(0)
    assert abs(np.mean(draw_values(0)) - 0.5) < 0.05


def test_drops_are_counted(args, texts, workers):
    short_count = sum(not pipelines.is_long({"text": text}) for text in texts)
    with Loader("text", args=args, workers=workers, batch_size=97, drop_last=True) as loader:
        row_count = len(list_rows(loader))
        remainder_count = len(list(pipelines.text(**args))) - row_count
        assert loader.stats().dropped == {"filter": 2 * short_count, "drop_last": remainder_count}
        assert 0 < remainder_count < 97


def test_default_shuffle_mixes_many_files_into_each_batch(tmp_path, workers):
    for file_index in range(64):  # Each file is larger than a block.
        write_jsonl(
            tmp_path / f"{file_index:02}.jsonl", [{"label": file_index, "pad": "x" * 8500}] * 256
        )
    args = {"paths": str(tmp_path), "seed": 0}
    with Loader("files", args=args, workers=workers, batch_size=256) as loader:
        labels = [batch["label"] for batch in loader]
    assert min(len(set(batch)) for batch in labels) >= 16
    assert set(collections.Counter(np.concatenate(labels)).values()) == {256}


def test_functions_cannot_mutate_source_items():
    def increment_in_place(row):
        row["list"][0] += 1
        row["array"] += 1
        return row

    rows = (
        fp.from_items([{"list": [0], "array": np.zeros(1)}] * 2).map(increment_in_place).repeat(2)
    )
    assert to_python(take(rows, 4)) == [{"list": [1], "array": [1.0]}] * 4
