"""Logical and physical batches, in NumPy."""

import numpy as np
import pytest

from feedline.client import Loader, Spec
from harness import join_batches

DISPATCH = "__physical_to_logical_batch_dispatch"


@pytest.fixture
def feed_runner(workers):
    """A function that runs each feed, and returns physical batches, row counts and a loader."""

    def run_all_feeds(record_count, feed_count, **options):
        streams, fetched = [], []
        for feed in range(feed_count):
            args = {"count": record_count}
            with Loader(
                "numbered", args=args, workers=workers, feed=(feed, feed_count), **options
            ) as loader:
                streams.append(list(loader))
                fetched.append(loader.stats().fetched_rows)
        return [join_batches(parts) for parts in zip(*streams, strict=True)], fetched, loader

    return run_all_feeds


def list_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def test_logical_feed_indices_determine_row_order(feed_runner):
    batches, fetched, loader = feed_runner(
        3, 4, batch_size=2, physical_batch_size=8, logical_feed_indices=[2, 0], dispatch_matrix=True
    )
    assert list_ids(batches) == [[2, 0, 0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 3, 0, 0, 0]]
    assert np.flatnonzero(batches[1]["valid"]).tolist() == [4]
    assert np.argwhere(batches[1][DISPATCH]).tolist() == [[0, 1], [4, 0]]
    assert fetched == [1, 0, 2, 0]
    logical = [loader.to_logical(batch) for batch in batches]
    assert list_ids(logical) == [[1, 2], [3, 0]]
    assert logical[1].keys() == {"id", "x", "valid"}


def test_logical_feed_indices_apply_without_padding(feed_runner):
    batches, _, loader = feed_runner(4, 2, batch_size=4, logical_feed_indices=[1, 0])
    assert list_ids(batches) == [[3, 4, 1, 2]]
    assert list_ids([loader.to_logical(batches[0])]) == [[1, 2, 3, 4]]


def test_default_physical_size_is_the_next_multiple_of_the_feed_count(feed_runner):
    batches, fetched, _ = feed_runner(7, 4, batch_size=6, pad_values={"id": -1, "x": np.nan})
    assert list_ids(batches) == [[1, 2, 3, 4, 5, 6, -1, -1], [7] + [-1] * 7]
    assert np.isnan(batches[0]["x"]).all(axis=1).tolist() == (~batches[0]["valid"]).tolist()
    assert fetched == [3, 2, 2, 0]


@pytest.mark.parametrize("record_count", [0, 1, 3, 4, 9])
def test_evaluation_sees_each_record_once_and_ends_on_all_feeds_together(feed_runner, record_count):
    batches, _, _ = feed_runner(record_count, 4, batch_size=4)
    assert len(batches) == -(-record_count // 4)
    assert [row_id for batch in batches for row_id in batch["id"][batch["valid"]]] == list(
        range(1, record_count + 1)
    )


def test_pad_values_accepts_a_function(feed_runner):
    def make_padding_row(spec):
        assert spec == {"id": Spec((), np.dtype("int64")), "x": Spec((4,), np.dtype("float32"))}
        return {"id": -1, "x": -np.arange(*spec["x"].shape)}

    (batch,), _, _ = feed_runner(1, 1, batch_size=2, pad_values=make_padding_row)
    assert (batch["id"][1], batch["x"][1].tolist()) == (-1, [0, -1, -2, -3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logical_feed_indices": []}, "must divide the batch size"),
        ({"logical_feed_indices": [0, 1, 2]}, "must divide the batch size"),
        ({"logical_feed_indices": [1, 1]}, "hold the same rows"),
        ({"logical_feed_indices": [4]}, "the feeds are 0 to 3"),
        ({"logical_feed_indices": [-1]}, "the feeds are 0 to 3"),
        ({"logical_feed_indices": [0], "physical_batch_size": 8}, "at least 16"),
        ({"physical_batch_size": 6}, "multiple of the 4 batch shards"),
        ({"pad_values": {"idd": 1}}, "names 'idd', but the fields are: id, x"),
        ({"pad_values": {"id": 0.5}}, "gives 'id' 0.5; it is int64"),
        ({"pad_values": {"x": [1, 2]}}, r"it is float32\[4\]"),
        ({"feed": (4, 4)}, "index must be below its count"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_constructor_rejects_invalid_options(workers, options, message):
    options = {"batch_size": 4, "feed": (0, 4), **options}
    with pytest.raises(ValueError, match=message):
        Loader("numbered", args={"count": 9}, workers=workers, **options)


def test_padding_rows_are_always_segment_0(corpus, workers):
    options = {"args": {"directory": str(corpus)}, "workers": workers, "batch_size": 1}
    with Loader("text", physical_batch_size=2, pad_values={"inputs": -1}, **options) as loader:
        batch = next(loader)
    assert (batch["inputs"][1] == -1).all()
    assert not (batch["inputs_segmentation"][1].any() or batch["targets_segmentation"][1].any())
    with pytest.raises(ValueError, match="always segment 0"):
        Loader("text", pad_values={"targets_segmentation": -1}, **options)
