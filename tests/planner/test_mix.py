"""Mixtures, and samples of several data sets."""

import collections
import json
import threading

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.client import Loader, StateError
from harness import list_rows, take


def make_endless_inputs(names):
    return {name: fp.range(10**9) for name in names}


def list_source_ids(mixture, count):
    return np.array([row["source_id"] for row in take(mixture, count)])


@pytest.mark.parametrize(
    "weights",
    [
        [1, 1],
        [0.7, 0.2, 0.1],
        [9999, 1],
        [99] + [1] * 99,
        list(range(1, 31)),
        [2**-index for index in range(12)],
    ],
)
def test_shares_hold_over_every_prefix(weights):
    names = [f"s{index}" for index in range(len(weights))]
    chosen = list_source_ids(
        fp.mix(make_endless_inputs(names), dict(zip(names, weights, strict=True))), 20_000
    )
    for source, weight in enumerate(weights):
        expected = np.arange(1, len(chosen) + 1) * weight / sum(weights)
        assert np.abs(np.cumsum(chosen == source) - expected).max() <= 2
        assert source in chosen


def test_every_hosts_slice_sees_the_mixture():
    # One row a host, and a share of one row a batch: a fixed pattern would hit one host only.
    chosen = list_source_ids(fp.mix(make_endless_inputs("ab"), {"a": 7, "b": 1}), 8 * 2000).reshape(
        -1, 8
    )
    assert np.abs(chosen.mean(axis=0) - 1 / 8).max() < 0.03


def test_weights_follow_a_schedule():
    weights = {0: {"a": 1, "b": 0}, 10: {"a": 1, "b": 1}, 30: {"a": 0, "b": 5}}
    chosen = list_source_ids(fp.mix(make_endless_inputs("ab"), weights), 40)
    assert [part.sum() for part in np.split(chosen, [10, 30])] == [0, 10, 10]


def test_a_schedule_may_have_the_string_keys_of_json():
    weights = json.loads(
        json.dumps({0: {"a": 1, "b": 0}, 10: {"a": 0, "b": 1}, 9: {"a": 1, "b": 0}})
    )
    assert (
        list_source_ids(fp.mix(make_endless_inputs("ab"), weights), 12).tolist()
        == [0] * 10 + [1] * 2
    )


@pytest.mark.parametrize(
    "follow",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(buffer_size=4).batch(2),
        lambda rows: rows.concat(fp.range(3)),
        lambda rows: rows.repeat(2),
        lambda rows: rows.batch(2).map(len),
    ],
)
def test_an_endless_repeat_must_not_override_the_weights(follow):
    inputs, weights = {"web": fp.range(90), "code": fp.range(10)}, {"web": 1, "code": 1}
    with pytest.raises(fp.PipelineError, match=r"\['web', 'code'\] would ignore the weights"):
        follow(fp.mix(inputs, weights)).repeat()
    assert (
        len(take(follow(fp.mix(inputs, weights, when_exhausted="continue")).repeat(), 300)) == 300
    )


@pytest.mark.parametrize(
    ("restart_schedule", "expected_shares"), [(False, [0.1, 0.9]), (True, [0.1, 0.1])]
)
@pytest.mark.parametrize("has_take", [False, True])
def test_a_schedule_counts_rows_across_epochs(restart_schedule, expected_shares, has_take):
    inputs = make_endless_inputs("ab") if has_take else {"a": fp.range(900), "b": fp.range(900)}
    weights = {0: {"a": 9, "b": 1}, 2500: {"a": 1, "b": 9}}
    rows = fp.mix(inputs, weights, when_exhausted="stop", restart_schedule=restart_schedule)
    chosen = list_source_ids((rows.take(1000) if has_take else rows).repeat(), 5000)
    assert chosen.reshape(2, -1).mean(axis=1) == pytest.approx(expected_shares, abs=0.005)


def test_a_schedule_that_cannot_count_across_epochs_is_refused():
    weights = {0: {"a": 9, "b": 1}, 25: {"a": 1, "b": 9}}
    rows = fp.mix(make_endless_inputs("ab"), weights).take(10) + fp.range(3)
    with pytest.raises(fp.PipelineError, match="restart_schedule=True"):
        rows.repeat(2)


def test_an_exhausted_input_continues_or_stops_the_mixture():
    inputs, weights = {"a": fp.range(3), "b": fp.range(10, 30, block_size=4)}, {"a": 1, "b": 1}
    rows = list(fp.mix(inputs, weights, into=None))
    assert sorted(rows) == [0, 1, 2, *range(10, 30)]
    stopped = list(fp.mix(inputs, weights, into=None, when_exhausted="stop"))
    assert stopped == rows[: len(stopped)]
    assert len(stopped) in (6, 7)


def test_a_random_function_after_a_mix_differs_by_input():
    mixture = fp.mix({"a": fp.range(50), "b": fp.range(50)}, {"a": 1, "b": 1})
    assert len(set(mixture.random_map(lambda _, rng: rng.random()))) == 100


def test_inputs_continue_when_weights_or_other_inputs_change(workers):
    def open_loader(weights):
        return Loader("mixed", args={"weights": weights}, workers=workers, batch_size=50)

    def list_ids(batches, source):
        return [row["id"] for row in list_rows(batches) if row["id"] // 10_000 == source]

    with open_loader({"a": 10, "b": 1, "c": 9}) as loader:
        before = take(loader, 9)
        state = loader.get_state()
        undisturbed = take(loader, 150)
    with open_loader({"a": 1, "b": 1, "c": 9}) as loader:
        with pytest.raises(StateError, match=r"other weights.*allow=\['weights'\]"):
            loader.set_state(state)
        loader.set_state(state, allow="weights")
        assert list_ids(take(loader, 11), 0) == list_ids(undisturbed, 0)[:50]
    with open_loader({"d": 1, "b": 2, "a": 1}) as loader:
        with pytest.raises(StateError, match="'c' is gone; source 'd' is new"):
            loader.set_state(state)
        loader.set_state(state, allow="sources")
        changed = take(loader, 12)
    assert [len(list_ids(changed, source)) for source in range(4)] == [150, 300, 0, 150]
    assert list_ids(changed, 0) == list_ids(undisturbed, 0)[:150]
    # The weight of b has risen, so it goes on in wider windows after the current one.
    assert list_ids(changed, 1)[:50] == list_ids(undisturbed, 1)[:50]
    assert len({*list_ids(before, 1), *list_ids(changed, 1)}) == len(list_ids(before, 1)) + 300


def test_threads_do_not_grow_with_the_sources(workers):
    def count_threads(count):
        args = {"weights": {f"a{index}": 1 for index in range(count)}, "size": 100}
        before = set(threading.enumerate())
        with Loader("mixed", args=args, workers=workers[0], batch_size=200) as loader:
            assert len(set(next(loader)["source_id"])) == count
            return sum(t.name.startswith("feedline") for t in set(threading.enumerate()) - before)

    assert count_threads(100) == count_threads(1) > 0


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1}, "weight of 'b' is None"),
        ({"a": 1, "b": -1}, "weight of 'b' is -1"),
        ({"a": 1, "b": float("nan")}, "weight of 'b' is nan"),
        ({"a": 0, "b": 0}, "all 0"),
        ({"a": 1, "b": 1, "c": 1}, "names 'c'"),
        ({0: {"a": 1, "b": 1}, "0": {"a": 1, "b": 2}}, "has row 0 twice"),
        ({5: {"a": 1, "b": 1}}, "must start at row 0"),
    ],
)
def test_wrong_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        fp.mix(make_endless_inputs("ab"), weights)


def test_pack_after_mix_is_rejected_with_a_hint():
    with pytest.raises(fp.PipelineError, match="Write pack before mix, on each input"):
        fp.mix({"a": fp.range(9).repeat(), "b": fp.range(9)}, {"a": 1, "b": 1}).pack("value", 4)


def sample_inputs(sizes, **options):
    inputs = {
        name: fp.range(size).map(lambda index, name=name: (name, index))
        for name, size in sizes.items()
    }
    return fp.sample(inputs, **options)


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ({"a": 100, "b": 200}, {"fractions": {"a": 0.3, "b": 0.5}}, {"a": 30, "b": 100}),
        (
            {"a": 100, "b": 200},
            {"fractions": {"a": 0.3, "b": 0.5}, "total": 65},
            {"a": 15, "b": 50},
        ),
        ({"a": 100, "b": 0}, {"caps": {"a": 7, "b": 3}}, {"a": 7}),
        ({"a": 100}, {"fractions": {"a": 0.07}}, {"a": 7}),
        ({"a": 10, "b": 10, "c": 10}, {"total": 10}, {"a": 4, "b": 3, "c": 3}),
    ],
)
def test_sample_sizes_are_exact(sizes, options, expected):
    rows = list(sample_inputs(sizes, **options))
    assert len(set(rows)) == len(rows)
    assert collections.Counter(name for name, _ in rows) == expected


def test_each_epoch_is_drawn_afresh_and_batches_mix_the_data_sets():
    batches = sample_inputs({"a": 1000, "b": 1000}, caps={"a": 300, "b": 300}).batch(600).map(set)
    first, second = batches.repeat(2)
    assert 120 < len(first & second) < 240
    rows = take(sample_inputs({"a": 1000, "b": 1000}), 40)
    assert 10 < sum(name == "a" for name, _ in rows) < 30
