"""How widely shuffles mix: after concat, take and batch, and in the inputs of a mixture."""

import collections
import json

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from feedline.ordering.windows import ShuffledEpoch, SourcePartition
from harness import list_rows, take

SMALL_START = 10**6


def make_blocks(start, count, block_size=50):
    """Returns a source that, like a file, cannot be read at random."""
    return fp.range(start, start + count, block_size=block_size).flat_map(lambda row: [row])


def make_small(count):
    return make_blocks(SMALL_START, count)


CONCATS = {
    "repeat": lambda: (make_small(2000).repeat(3), 6000),
    "repeat_at_random": lambda: (fp.range(SMALL_START, SMALL_START + 2000).repeat(3), 6000),
    "take": lambda: (make_small(20_000).take(6000), 6000),
    "take_beyond_the_end": lambda: (make_small(6000).shuffle().take(10**9), 6000),
    "take_of_endless": lambda: (make_small(700).shuffle().repeat().take(6000), 6000),
    "take_then_repeat": lambda: (make_small(9000).take(1500).repeat(4), 6000),
    "filter": lambda: (make_small(12_000).filter(lambda row: row % 4 == 0).repeat(2), 6000),
    "mux": lambda: (make_small(2000).mux(make_small(4000)), 6000),
    "shuffled_concat": lambda: ((make_small(1000).repeat(2) + make_small(4000)).shuffle(), 6000),
    "mix": lambda: (
        fp.mix({"a": make_small(3000), "b": make_small(9000)}, {"a": 1, "b": 1}, into=None).take(
            6000
        ),
        6000,
    ),
}


@pytest.mark.parametrize("name", CONCATS)
def test_a_shuffle_spreads_each_input_of_a_concat_over_the_epoch(name):
    small, small_count = CONCATS[name]()
    rows = np.array(list((small + make_blocks(0, 24_000)).shuffle(seed=1)))
    is_small = rows >= SMALL_START
    assert sorted(rows[~is_small]) == list(range(24_000))
    assert is_small.sum() == small_count
    assert is_small.reshape(10, -1).mean(axis=1) == pytest.approx([0.2] * 10, abs=0.05)
    # Neither input is in its own order.
    for own in (rows[is_small], rows[~is_small]):
        assert abs(np.corrcoef(own, np.arange(len(own)))[0, 1]) < 0.35


def test_a_shuffled_concat_keeps_rows_and_drops_and_differs_by_epoch():
    unshuffled = make_blocks(0, 900).take(500) + make_small(300).repeat(2)
    first, second = np.reshape(list(unshuffled.shuffle().repeat(2)), (2, -1)).tolist()
    assert collections.Counter(first) == collections.Counter(second)
    assert collections.Counter(first) == collections.Counter(unshuffled)
    assert first != second


@pytest.mark.parametrize("name", ["short_last_block", "schedule", "repeated_mix"])
def test_inputs_whose_size_is_hard_to_estimate_are_spread_evenly(name):
    endless, finite = fp.range(100).repeat(), fp.range(8000)
    schedule = {0: {"a": 1, "b": 1}, 8000: {"a": 0, "b": 1}}
    pair = {"a": fp.range(500), "b": fp.range(1500)}
    rows = {
        "short_last_block": fp.range(6000, block_size=11_000).repeat(2),
        "schedule": fp.mix({"a": endless, "b": finite}, schedule, into=None),
        "repeated_mix": fp.mix(pair, {"a": 1, "b": 1}, into=None).repeat(6),
    }[name]
    is_other = np.array(list((rows + fp.range(-12_000, 0, block_size=11_000)).shuffle())) < 0
    assert is_other.reshape(6, -1).mean(axis=1) == pytest.approx([0.5] * 6, abs=0.05)


def test_a_shuffled_concat_of_batches():
    batches = (make_blocks(0, 3001).batch(4, True) + make_small(1000).batch(4)).shuffle()
    is_small = np.array([batch[0] >= SMALL_START for batch in batches])
    assert is_small.reshape(4, -1).mean(axis=1) == pytest.approx([0.25] * 4, abs=0.05)


def test_a_shuffle_that_cannot_be_whole_is_refused():
    with pytest.raises(fp.PipelineError, match="cannot spread the other inputs of concat"):
        (fp.range(5) + fp.range(5).repeat()).shuffle()
    batches = fp.range(10_001).batch(1)
    with pytest.raises(fp.PipelineError, match=r"at most 10000 batches.*buffer_size=10000"):
        next(iter(batches.shuffle()))
    rows = fp.range(1 << 21, block_size=1 << 16).repeat().take((1 << 20) + 1)
    with pytest.raises(fp.PipelineError, match=r"at most 1048576 rows.*before the take"):
        next(iter(rows.shuffle()))


def test_batches_that_fit_are_shuffled_whole_and_shuffled_rows_need_no_limit():
    assert max(take(fp.range(10_000).batch(1).shuffle(), 20))[0] > 5000
    assert max(take(fp.range(10**6).shuffle().batch(1).shuffle(), 20))[0] > 500_000


def test_a_positional_argument_is_refused():
    with pytest.raises(TypeError, match=r"shuffle\(seed=42\), or shuffle\(buffer_size=42\)"):
        fp.range(9).shuffle(42)


@pytest.mark.parametrize("groups", [(1,) * 70, (3, 1, 400), (7, 2) * 90, (40,) * 70])
@pytest.mark.parametrize("widths", [(1, 32), (1, 2, 3, 32), (6, 7, 8), (31, 32)])
def test_widening_keeps_each_block_once(groups, widths):
    cuts, rng = [(0, SourcePartition(sum(groups), groups))], np.random.default_rng(len(groups))
    for _ in range(5):
        earlier, blocks = [], []
        for fan_in in widths:
            epoch = ShuffledEpoch(cuts, 0, 5, fan_in, earlier)
            count = (
                epoch.window_count
                if fan_in == widths[-1]
                else rng.integers(epoch.window_count // 2 + 2)
            )
            for index in range(min(count, epoch.window_count)):
                blocks += [descriptor.id.index for descriptor in epoch.get_window(index)]
                assert epoch.count_blocks_after(index) == sum(groups) - len(blocks)
            earlier.append((fan_in, count))
        assert sorted(blocks) == list(range(sum(groups)))


def count_groups(ids):
    """Returns how many groups of the `mixed` pipeline a run of 100 rows draws on, on average."""
    runs = np.reshape(ids[: len(ids) // 100 * 100], (-1, 100)) // 256
    return np.mean([len(set(run)) for run in runs.tolist()])


@pytest.mark.parametrize("buffer_size", [None, 40])
def test_an_input_whose_weight_rises_is_shuffled_as_if_it_had_started_there(workers, buffer_size):
    def open_loader(weights):
        args = {"weights": weights, "size": 8192, "buffer_size": buffer_size}
        return Loader("mixed", args=args, workers=workers, batch_size=500)

    def get_ids(batches):
        return [row["id"] for row in list_rows(batches) if row["id"] < 10_000]

    with open_loader({"a": 1, "b": 99}) as loader:
        before, state = get_ids(take(loader, 5)), loader.get_state()
    with open_loader({"a": 9, "b": 1}) as loader:
        expected = count_groups(get_ids(take(loader, 4)))
        loader.set_state(state, allow="weights")
        after, state = get_ids(take(loader, 4)), json.loads(json.dumps(loader.get_state()))
    with open_loader({"a": 9, "b": 1}) as loader:
        loader.set_state(state)
        after += get_ids(take(loader, 15))
    assert count_groups(after[100:2000]) > 0.9 * expected > 20
    assert sorted((before + after)[:8192]) == list(range(8192))


def test_an_input_that_outlasts_the_others_is_shuffled_widely():
    inputs = {"a": make_blocks(0, 8192, 16).shuffle(), "b": fp.range(10_000, 12_000)}
    ids = [row for row in fp.mix(inputs, {"a": 1, "b": 99}, into=None) if row < 10_000]
    assert sorted(ids) == list(range(8192))
    assert count_groups(ids[100:]) > 25
