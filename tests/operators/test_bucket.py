"""Batches of rows of similar length."""

import json

import jax
import numpy as np
import pytest

import pipeline_specs
from feedline import pipeline as fp
from feedline.client import Loader
from harness import join_batches, take, to_comparable


def open_loader(workers, count=3000, sigma=1.0, collate=False, loader_options=None, **options):
    args = {"count": count, "sigma": sigma, "collate": collate, "options": options}
    return Loader("bucketed", args=args, workers=workers, batch_size=None, **loader_options or {})


def list_ids(batches):
    return [index for batch in batches for index in batch["id"][batch["valid"]].tolist()]


@pytest.mark.parametrize(("sigma", "max_length"), [(0.4, 4096), (1.0, 1024)])
@pytest.mark.parametrize("options", [{"batch_size": 16}, {"batch_size": 64, "max_tokens": 8192}])
def test_fitted_widths_keep_padding_below_ten_percent(workers, sigma, max_length, options):
    with open_loader(workers[0], 8192, sigma, max_length=max_length, **options) as loader:
        shapes = {spec["t"].shape for spec in loader.element_spec}
        batches = list(loader)
    assert len(shapes) <= 16
    assert {batch["t"].shape for batch in batches} <= shapes
    assert all(rows * width <= options.get("max_tokens", np.inf) for rows, width in shapes)
    assert sorted(list_ids(batches)) == list(range(8192))
    assert all((batch["t"].sum(axis=1) == batch["t_length"]).all() for batch in batches)
    assert sum(b["t"].sum() for b in batches) / sum(b["t"].size for b in batches) > 0.9


OPTIONS = {"batch_size": 12, "max_tokens": 8192, "multiple_of": 64, "batch_multiple_of": 2}


@pytest.mark.parametrize("collate", [False, True])
def test_feeds_agree_with_each_other_and_with_an_in_process_run(workers, collate):
    streams = []
    for feed in range(2):
        with open_loader(
            workers, collate=collate, loader_options={"feed": (feed, 2)}, **OPTIONS
        ) as loader:
            streams.append(list(loader))
            shapes = {spec["t"].shape for spec in loader.element_spec}
    assert [b["t"].shape for b in streams[0]] == [b["t"].shape for b in streams[1]]
    assert {b["t"].shape for b in streams[0]} <= shapes
    assert all(width % 64 == 0 for _, width in shapes)
    batches = list(map(join_batches, zip(*streams, strict=True)))
    local_batches = pipeline_specs.bucketed(3000, OPTIONS, collate=collate)
    local_batches = list(local_batches if collate else local_batches.collate())
    assert [list_ids([batch]) for batch in batches] == [
        batch["id"].tolist() for batch in local_batches
    ]
    for batch, rows in zip(batches, local_batches, strict=True):
        assert (batch["t"][: len(rows["t"]), : rows["t"].shape[1]] == rows["t"]).all()
    assert any((batch["t"] == 7).any() for batch in batches) == collate


@pytest.mark.parametrize("collate", [False, True])
def test_restored_state_continues_the_stream(workers, collate):
    options = {"collate": collate, "buffer_size": 500, **OPTIONS}
    with open_loader(workers, **options) as loader:
        states, batches = [], []
        for batch in loader:
            states.append(json.dumps(loader.get_state()))
            batches.append(to_comparable(batch))
    with open_loader(workers, **options) as loader:
        for step in range(0, len(states), 23):
            loader.set_state(json.loads(states[step]))
            assert list(map(to_comparable, take(loader, 60))) == batches[step + 1 : step + 61]


def test_jit_compiles_once_per_shape(workers):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    sharding, traced_shapes = jax.NamedSharding(mesh, jax.P("data")), []
    options = {"batch_size": 10, "max_tokens": 8192, "lengths": [128, 1024, 4096]}
    with open_loader(workers, 400, loader_options={"sharding": sharding}, **options) as loader:

        @jax.jit
        def count_valid_rows(batch):
            traced_shapes.append(loader.to_logical(batch)["t"].shape)
            return batch["valid"].sum()

        assert sum(int(count_valid_rows(batch)) for batch in loader) == 400
        assert [spec["t"].shape for spec in loader.element_spec] == [
            (12, 128),
            (8, 1024),
            (4, 4096),
        ]
    assert sorted(traced_shapes) == [(2, 4096), (8, 1024), (10, 128)]


def make_sequences(*lengths):
    return fp.from_items([{"t": [1] * length} for length in lengths])


def list_lengths(batches):
    return [[int(row["t_length"]) for row in batch] for batch in batches]


def test_sorted_batches_ascend_and_change_with_the_epoch():
    rows = make_sequences(11, 2, 9, 4, 10, 3)
    options = {"max_length": 11, "sort": True, "shuffle": False}
    assert list_lengths(rows.bucket("t", 3, **options)) == [[9, 10, 11], [2, 3, 4]]
    tied = fp.range(40).map(lambda index: {"id": index, "t": [1, 2]})
    batches = tied.repeat(2).bucket("t", 4, max_length=2, sort=True)
    assert len({frozenset(row["id"] for row in batch) for batch in batches}) > 15


def test_a_batch_never_spans_two_epochs():
    batches = make_sequences(1, 1, 1).repeat(2).bucket("t", 2, max_length=1, shuffle=False)
    assert list_lengths(batches) == [[1, 1], [1]] * 2


@pytest.mark.parametrize(
    ("policy", "expected_lengths", "dropped"),
    [("truncate", [2, 3, 25, 25], {"truncated": 1}), ("drop", [2, 3, 25], {"too_long": 1})],
)
def test_a_row_over_max_tokens_is_rejected_or_counted(policy, expected_lengths, dropped):
    rows = make_sequences(2, 30, 3, 25)
    with pytest.raises(fp.PipelineError, match="record 1: 't' has length 30, over the limit of 25"):
        list(rows.bucket("t", 4, max_tokens=25))
    with Loader(rows.bucket("t", 4, max_tokens=25, too_long=policy), batch_size=None) as loader:
        assert sorted(n for b in loader for n in b["t_length"][b["valid"]]) == expected_lengths
        assert loader.stats().dropped == dropped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs max_length, max_tokens or lengths"),
        ({"max_length": 100, "max_tokens": 99}, "1 x 100"),
        ({"lengths": [10], "multiple_of": 8}, "multiples of 8"),
        ({"max_length": 9, "batch_multiple_of": 3}, "not a multiple of batch_multiple_of"),
    ],
)
def test_inconsistent_sizes_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        make_sequences(1).bucket("t", 4, **options)


def test_a_bucket_without_shuffle_can_be_cached(tmp_path):
    def make_batches(shuffle):
        rows = make_sequences(5, 2, 9, 4, 8, 3)
        return rows.bucket("t", 2, max_length=9, shuffle=shuffle).map(list)

    expected = list_lengths(make_batches(False))
    assert list_lengths(make_batches(False).cache(tmp_path).repeat(2)) == expected * 2
    assert list(tmp_path.rglob("*.block"))
    with pytest.raises(fp.PipelineError, match="draws new random numbers"):
        list(make_batches(True).cache(tmp_path))


def test_cached_batches_follow_widths_fitted_to_other_inputs(tmp_path):
    options = {"max_length": 64, "max_tokens": 64, "max_shapes": 2, "shuffle": False}
    results = []
    for other_length in (4, 16):
        rows = make_sequences(*[4] * 16) + make_sequences(*[other_length] * 400)
        batches = rows.bucket("t", 16, per_block=True, **options)
        results.append(list_lengths(batches))
        assert list_lengths(batches.cache(tmp_path)) == results[-1]
    assert results[0][0] != results[1][0]


def test_pad_fills_with_pad_id_and_records_the_length():
    (row,) = make_sequences(2).pad("t", 4, pad_id=-1)
    assert (row["t"].tolist(), row["t_length"]) == ([1, 1, -1, -1], 2)


BOX = [0.5, 1.0, 2.0, 3.0]


@pytest.mark.parametrize("index", [0, 21, 39])
def test_empty_lists_get_the_item_type_of_other_blocks(index):
    items = [{"boxes": [BOX] if row == index else []} for row in range(40)]
    source = fp.from_items(items, block_size=2)
    rows = list(source.pad("boxes", 3, pad_id=0.25))
    assert {(row["boxes"].shape, row["boxes"].dtype.name) for row in rows} == {((3, 4), "float64")}
    assert rows[index]["boxes"].tolist() == [BOX, [0.25] * 4, [0.25] * 4]
    assert rows[index - 1]["boxes"].tolist() == [[0.25] * 4] * 3
    batches = source.bucket("boxes", 2, lengths=[3]).collate()
    assert {batch["boxes"].shape for batch in batches} == {(2, 3, 4)}


def test_a_loader_pads_empty_lists_in_its_first_blocks():
    source = fp.from_items(
        [{"boxes": [BOX] if index == 39 else []} for index in range(40)], block_size=2
    )
    with Loader(source.pad("boxes", 3), batch_size=8, processes=1) as loader:
        assert [batch["boxes"].shape for batch in loader] == [(8, 3, 4)] * 5


def test_an_empty_array_keeps_its_item_type():
    (row,) = fp.range(1).map(lambda _: {"boxes": np.empty((0, 4), np.float32)}).pad("boxes", 3)
    assert (row["boxes"].shape, row["boxes"].dtype) == ((3, 4), np.float32)


@pytest.mark.parametrize(("dtype", "pad_id"), [("uint16", -1), ("int64", 0.5), ("bool", -100)])
def test_pad_id_is_never_rounded(dtype, pad_id):
    (row,) = fp.from_items([{"t": np.ones(1, dtype)}]).pad("t", 2, pad_id=pad_id)
    assert row["t"].tolist() == [1, pad_id]
