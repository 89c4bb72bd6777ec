"""The documented examples of PyTorch's DataPipes and Paddle's batch."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from harness import list_rows, to_python
from pipeline_specs import build_from_steps


def make_batches(items, *sizes):
    items = list(items)
    for size in sizes:
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items


BATCH_2, BATCH_3, BATCH_4 = ["batch", 2], ["batch", 3], ["batch", 4]
KEEP_EMPTY = {"nesting_level": -1, "drop_empty_batches": False}

EXAMPLES = {
    "batch": ([10, BATCH_3], [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]),
    "drop_last": ([10, ["batch", 3, True]], make_batches(range(9), 3)),
    "nested": ([30, BATCH_3, BATCH_2], make_batches(range(30), 3, 2)),
    "rebatch": (
        [30, BATCH_3, BATCH_2, ["batch", 10, {"unbatch_level": -1}]],
        make_batches(range(30), 10),
    ),
    "unbatch two": ([40, BATCH_2, BATCH_4, BATCH_3, ["unbatch", 2]], make_batches(range(40), 2)),
    "unbatch all": ([40, BATCH_2, BATCH_4, BATCH_3, ["unbatch", -1]], make_batches(range(40))),
    "map": ([10, ["map", "double"]], make_batches(range(0, 20, 2))),
    "map lists": ([10, BATCH_3, ["map", "double"]], [b + b for b in make_batches(range(10), 3)]),
    "map level 2": (
        [10, BATCH_3, BATCH_2, ["map", "double", 2]],
        make_batches(range(0, 20, 2), 3, 2),
    ),
    "map leaves": (
        [10, BATCH_3, BATCH_2, BATCH_2, ["map", "double", -1]],
        make_batches(range(0, 20, 2), 3, 2, 2),
    ),
    "filter": ([10, ["filter", "even"]], [0, 2, 4, 6, 8]),
    "filter lists": ([10, BATCH_3, ["filter", "three_or_more"]], make_batches(range(9), 3)),
    "filter level 1": ([10, BATCH_3, ["filter", "over_4", 1]], [[5], [6, 7, 8], [9]]),
    "keep empty": ([10, BATCH_3, ["filter", "over_4", KEEP_EMPTY]], [[], [5], [6, 7, 8], [9]]),
    "keep deep empty": (
        [20, BATCH_3, BATCH_2, BATCH_2, ["filter", "outside_4_to_9", KEEP_EMPTY]],
        [[[[0, 1, 2], [3]], [[], [10, 11]]], [[[12, 13, 14], [15, 16, 17]], [[18, 19]]]],
    ),
    "collate": ([10, BATCH_3, ["collate"]], make_batches(range(10), 3)),
    "groupby lists": ([10, BATCH_3, ["groupby", "len"]], [make_batches(range(9), 3), [[9]]]),
    "groupby rows": (
        [10, BATCH_3, ["groupby", "mod_3", {"unbatch_level": 1}]],
        [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]],
    ),
    "groupby eviction": (
        [15, ["groupby", "mod_3", {"guaranteed_group_size": 2, "buffer_size": 6}]],
        [[0, 3], [1, 4, 7], [2, 5, 8], [6, 9, 12], [10, 13], [11, 14]],
    ),
    "fork": ([2, ["fork", 3], ["join"]], [0, 1] * 3),
    "demux": ([10, ["demux", 3, "mod_3"], ["pick", 1]], [1, 4, 7]),
    "mux": (
        [3, ["mux", [3, ["map", "times_10"]], [3, ["map", "times_100"]]]],
        [0, 0, 0, 1, 10, 100, 2, 20, 200],
    ),
    "concat": ([4, ["concat", [3]]], [0, 1, 2, 3, 0, 1, 2]),
}


@pytest.mark.parametrize("block_size", [None, 1, 2, 7])
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_give_the_documented_rows(name, block_size):
    steps, expected = EXAMPLES[name]
    if name.startswith("groupby") and block_size:
        with pytest.raises(fp.PipelineError, match="Give groupby per_block=True"):
            iter(build_from_steps(steps, block_size))
    else:
        assert to_python(list(build_from_steps(steps, block_size))) == expected


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_give_the_documented_rows_on_workers(name, workers):
    steps, expected = EXAMPLES[name]
    args = {"steps": steps, "block_size": None if name.startswith("groupby") else 2}
    has_batches = isinstance(expected[0], list) and not name.startswith(("keep", "map lists"))
    with Loader(
        "chain", args=args, workers=workers, batch_size=None if has_batches else 4
    ) as loader:
        batches = [[row["value"] for row in list_rows([batch])] for batch in loader]
    assert batches == (expected if has_batches else make_batches(expected, 4))


def test_groups_below_the_minimum_size_are_rejected_or_counted():
    options = {"group_key_fn": lambda x: x % 3, "group_size": 2}
    with pytest.raises(fp.PipelineError, match="record 6: Failed to group items"):
        list(fp.range(8).groupby(**options))
    with Loader(fp.range(8).groupby(**options, drop_remaining=True), batch_size=None) as loader:
        assert [batch["value"].tolist() for batch in loader] == [[0, 3], [1, 4], [2, 5]]
        assert loader.stats().dropped == {"groupby": 2}
    assert list(fp.from_items([0, 1, 3, 5]).groupby(lambda x: x % 2)) == [[1, 3, 5], [0]]


def test_per_block_restarts_in_each_block():
    rows = fp.range(12, block_size=6)
    assert list(rows.groupby(lambda x: x % 2, per_block=True)) == [
        [0, 2, 4],
        [1, 3, 5],
        [6, 8, 10],
        [7, 9, 11],
    ]
    assert list(rows.filter(lambda x: x > 0).batch(4, per_block=True).map(len)) == [4, 1, 4, 2]


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_shuffle_buffer_bounds_how_far_a_row_moves(size):
    rows = list(fp.range(50, block_size=7).shuffle(buffer_size=size, seed=1))
    assert sorted(rows) == list(range(50))
    assert 0.3 * min(size - 1, 50) <= max(abs(row - index) for index, row in enumerate(rows)) < size


def test_batches_are_shuffled_whole_unless_flattened():
    batches = fp.range(30, block_size=4).batch(3)
    assert list(batches.shuffle()) != list(batches) == sorted(batches.shuffle())
    assert sorted(batches.shuffle(unbatch_level=1)) == list(range(30))


def test_a_shuffle_after_concat_mixes_the_inputs():
    rows = list((fp.range(100, block_size=5) + fp.range(100, 200, block_size=5)).shuffle())
    assert sorted(rows) == list(range(200))
    assert 10 < sum(row < 100 for row in rows[:50]) < 40


def test_zip_keeps_pairs_through_a_shuffle_and_through_forks():
    left, right = fp.range(50, block_size=3), fp.range(99, block_size=7).map(lambda x: -x)
    assert sorted(left.zip(right).shuffle()) == [(index, -index) for index in range(50)]
    first, second = left.shuffle(seed=3).random_map(lambda x, rng: x + rng.random()).fork(2)
    assert all(a == b for a, b in first.zip(second).repeat(2))


@pytest.mark.parametrize("block_bytes", [40, 400])
def test_zip_aligns_parquet_files_whose_row_groups_differ(tmp_path, block_bytes):
    def read_numbers(count, row_group_size):
        path = tmp_path / f"{row_group_size}.parquet"
        pq.write_table(pa.table({"x": range(count)}), path, row_group_size=row_group_size)
        return fp.read_parquet(path, block_bytes=block_bytes).map(lambda row: row["x"])

    triples = read_numbers(500, 7).zip(read_numbers(480, 200), fp.range(10**6))
    assert (
        list(triples)
        == sorted(triples.shuffle())
        == [(index, index, index) for index in range(480)]
    )
    assert list(triples.batch(9).map(len)) == [9] * 53 + [3]
    with pytest.raises(
        fp.PipelineError, match=r"7.parquet, row 300 .* with .*200.parquet, row 300"
    ):
        list(triples.map(lambda row: 1 // (row[0] - 300)))


def test_zip_rejects_an_input_that_is_shuffled_within_blocks():
    rows = fp.range(40, block_size=8).shuffle(buffer_size=4).batch(2, per_block=True).unbatch()
    with pytest.raises(fp.PipelineError, match="zip cannot pair"):
        list(rows.zip(fp.range(40, block_size=5)))


def test_collate_stacks_each_field():
    (batch,) = (
        fp.range(2).map(lambda index: {"a": (index, index / 2), "b": str(index)}).batch(2).collate()
    )
    assert to_python(batch) == {"a": [[0, 1], [0, 0.5]], "b": ["0", "1"]}
    assert batch["a"][0].dtype == "int64"


def test_filter_keeps_none_and_requires_a_bool():
    assert list(fp.from_items([None, 1]).filter(lambda x: x is None)) == [None]
    with pytest.raises(fp.PipelineError, match="must return True or False, not 1"):
        list(fp.range(1, 3).filter(lambda x: x))


@pytest.mark.parametrize(
    ("extend", "error", "message"),
    [
        (lambda rows: rows.batch(0), ValueError, "batch_size must be at least 1"),
        (lambda rows: rows.shuffle(buffer_size=0), ValueError, "buffer_size must be at least 1"),
        (lambda rows: rows.repeat(0), ValueError, "count must be at least 1"),
        (lambda rows: rows.repeat(1.5), TypeError, "must be an integer"),
        (lambda rows: rows.map(abs, -2), ValueError, "nesting_level must be at least -1"),
        (lambda rows: rows.concat(), ValueError, "at least one other"),
        (lambda rows: rows.zip([1]), TypeError, "takes pipelines"),
        (lambda rows: rows.repeat() + rows, ValueError, "Only concat's last input may be endless"),
        (lambda rows: rows.groupby(abs, 2, 3), ValueError, "must not decrease"),
        (
            lambda rows: rows.batch(2).map(abs, 2),
            fp.PipelineError,
            "IndexError: the level is 1 deeper",
        ),
        (lambda rows: rows.unbatch(), fp.PipelineError, "IndexError"),
        (lambda rows: rows.demux(2, abs)[0], fp.PipelineError, "record 2.*gave 2, not 0 to 1"),
        (lambda rows: rows.filter(bool).batch(2).map(len), fp.PipelineError, "per_block=True"),
        (lambda rows: rows.filter(bool).zip(rows), fp.PipelineError, "zip cannot pair"),
        (lambda rows: rows.mux(rows).filter(bool), fp.PipelineError, "Write filter before mux"),
    ],
)
def test_invalid_calls_raise_descriptive_errors(extend, error, message):
    with pytest.raises(error, match=message):
        list(extend(fp.range(5, block_size=2)))


def test_from_reader_batches_as_paddle_does():
    def read_rows():
        row = {}
        for row["k"] in range(5):  # The same dict each time.
            yield row

    rows = fp.from_reader(read_rows).map(lambda row: row["k"])
    for size, drop_last in [(2, False), (2.9, 0), ("2", None)]:
        assert list(rows.batch(size, drop_last)) == [[0, 1], [2, 3], [4]]
    assert list(rows.batch(2, drop_last=True).repeat(2)) == [[0, 1], [2, 3]] * 2


def test_from_shards_gets_its_shard_and_epoch():
    rows = fp.from_shards(lambda shard, epoch: [(epoch, shard)] * shard, 3).repeat(2)
    assert list(rows) == [(0, 1), (0, 2), (0, 2), (1, 1), (1, 2), (1, 2)]
    with pytest.raises(fp.PipelineError, match="shard 1, record 1, failed: ZeroDivisionError"):
        list(fp.from_shards(lambda shard, _: (1 // (2 - index - shard) for index in range(2)), 2))


def test_from_items_accepts_any_indexable_object():
    class Squares:
        def __len__(self):
            return 600

        def __getitem__(self, index):
            return {"x": index * index}

    with Loader(fp.from_items(Squares()).shuffle(), batch_size=64) as loader:
        assert sorted(row["x"] for row in list_rows(loader)) == [
            index * index for index in range(600)
        ]


def test_map_columns_receives_arrays_and_lists():
    def double_and_measure(columns):
        return {"x": columns["x"] * 2, "n": [len(text) for text in columns["text"]]}

    rows = fp.from_items(
        [{"x": [index, 1], "text": "a" * index} for index in range(5)], block_size=2
    )
    assert to_python(list(rows.map_columns(double_and_measure))) == [
        {"x": [2 * index, 2], "n": index} for index in range(5)
    ]
    with pytest.raises(fp.PipelineError, match="'x' has 1 rows"):
        list(rows.map_columns(lambda columns: {"x": columns["x"][:1]}))


def test_explain_lists_the_order_and_the_chains():
    inputs = {"a": fp.range(9, block_size=3).repeat(), "b": fp.range(2)}
    assert fp.mix(inputs, {"a": 3, "b": 1}, into=None).map(abs).batch(2).explain().splitlines() == [
        "Order, on every host:",
        "  batch(size=2)",
        "    mix(from row 0: 0.75, 0.25)",
        "      a: repeat()",
        "        source 0",
        "      b: source 1",
        "Source 0, on workers, in 3 blocks:",
        "  range(9)",
        "  map(abs)",
        "Source 1, on workers, in 1 block:",
        "  range(2)",
        "  map(abs)",
    ]
