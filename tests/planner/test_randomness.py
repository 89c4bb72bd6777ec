"""Different calls draw independent random numbers, and uses of one call draw the same."""

import itertools
import pickle
import random

import numpy as np
import pytest

from feedline import pipeline as fp

ROW_COUNT = 600


class RandomDataset:
    def __len__(self):
        return ROW_COUNT

    def __getitem__(self, index):
        return np.random.random()


def make_source():
    return fp.range(ROW_COUNT, block_size=64)


def flip_images(rows, **options):
    images = rows.map(lambda _: {"image": np.arange(6, dtype=np.uint8).reshape(1, 2, 3)})
    return images.random_flip("image", **options).map(lambda row: float(row["image"][0, 0, 0]))


DRAWS = {
    "rng": lambda rows: rows.random_map(lambda _, rng: rng.random()),
    "rng_with_seed": lambda rows: rows.random_map(lambda _, rng: rng.random(), seed=3),
    "numpy": lambda rows: rows.map(lambda _: np.random.random()),
    "numpy_with_seed": lambda rows: rows.random_map(lambda *_: np.random.random(), seed=3),
    "python": lambda rows: rows.map(lambda _: random.random()),
    "dataset": lambda _: fp.from_items(RandomDataset(), block_size=64),
    "flip": flip_images,
}


def mix_inputs(**inputs):
    return fp.mix(inputs, dict.fromkeys(inputs, 1))


def split_mixture(mixture, count):
    rows = list(mixture)
    return [[row["value"] for row in rows if row["source_id"] == k] for k in range(count)]


COMBINATIONS = {
    "zip": lambda a, b, c: np.transpose(list(a.zip(b, c))),
    "nested_zip": lambda a, b, c: np.transpose([(x, *yz) for x, yz in a.zip(b.zip(c))]),
    "concat": lambda a, b, c: np.reshape(list(a + b + c), (3, -1)),
    "nested_concat": lambda a, b, c: np.reshape(list(a + (b + c)), (3, -1)),
    "mux": lambda a, b, c: np.reshape(list(a.mux(b, c)), (-1, 3)).T,
    "mix": lambda a, b, c: split_mixture(mix_inputs(a=a, b=b, c=c), 3),
}


def assert_independent(streams):
    for first, second in itertools.combinations(streams, 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.15


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("combine", COMBINATIONS)
def test_branches_draw_independently(draw, combine):
    assert_independent(COMBINATIONS[combine](*map(DRAWS[draw], make_source().fork(3))))


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("combine", COMBINATIONS)
def test_the_branches_of_a_fork_have_the_same_draws(draw, combine):
    branches = [branch.map(float) for branch in DRAWS[draw](make_source()).fork(3)]
    first, second, third = map(list, COMBINATIONS[combine](*branches))
    assert first == second == third


@pytest.mark.parametrize("draw", ["rng", "numpy", "python"])
def test_a_call_after_a_combination_differs_by_input_and_from_calls_before_it(draw):
    assert len(set(DRAWS[draw](make_source() + make_source()))) == 2 * ROW_COUNT
    assert len(set(DRAWS[draw](mix_inputs(a=make_source(), b=make_source())))) == 2 * ROW_COUNT
    pairs = DRAWS[draw](make_source()).zip(make_source())
    drawn = pairs.random_map(lambda row, rng: (row[0], rng.random(), np.random.random()))
    assert_independent(np.transpose(list(drawn)))


def test_the_inputs_of_sample_draw_independently():
    inputs = {name: DRAWS["rng"](make_source()) for name in "ab"}
    assert len(set(fp.sample(inputs))) == 2 * ROW_COUNT


def test_a_random_demux_partitions_its_input():
    first, second = make_source().demux(2, lambda _: random.random() < 0.5)
    assert sorted(first + second) == list(range(ROW_COUNT))


@pytest.mark.parametrize("draw", ["rng", "numpy", "flip"])
def test_a_new_input_of_a_mix_leaves_the_others_draws(draw):
    a, b, c = (DRAWS[draw](make_source()) for _ in range(3))
    (alone,) = split_mixture(mix_inputs(a=a), 1)
    pair = split_mixture(mix_inputs(a=a, b=b), 2)
    assert pair[0] == alone
    assert split_mixture(mix_inputs(c=c, a=a, b=b), 3)[1:] == pair


def test_a_seed_that_no_other_call_has_keeps_its_draws_everywhere():
    a, b = (make_source().random_map(lambda _, rng: rng.random(), seed=seed) for seed in (1, 2))
    assert split_mixture(mix_inputs(a=a, b=b), 2) == [list(a), list(b)]


SHUFFLES = {
    "at_random": lambda **options: make_source().shuffle(**options),
    "blocks": lambda **options: (
        make_source().flat_map(lambda row: [row]).shuffle(**options).take(ROW_COUNT)
    ),
    "buffer": lambda **options: (
        make_source().shuffle(buffer_size=ROW_COUNT, **options).take(ROW_COUNT)
    ),
    "sample": lambda **options: fp.sample({"a": make_source()}, **options),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_zipped_shuffles_are_aligned_only_by_a_seed_or_by_being_one_call(name):
    shuffle = SHUFFLES[name]
    assert_independent(np.transpose(list(shuffle().zip(shuffle(), shuffle()))))
    assert_independent(np.transpose(list(shuffle().zip(shuffle(seed=0)))))
    assert all(a == b for a, b in shuffle(seed=0).zip(shuffle(seed=0)))
    shared = shuffle()
    rows = list(shuffle().zip(shared.map(int), shared.map(int)))
    assert all(b == c for _, b, c in rows)
    assert_independent(np.transpose(rows)[:2])


def test_calls_keep_their_identity_in_a_pickle():
    shared = make_source().shuffle()
    zipped = shared.zip(shared, make_source().shuffle())
    assert list(pickle.loads(pickle.dumps(zipped))) == list(zipped)


def test_a_shuffle_keeps_the_branches_of_a_random_demux_disjoint():
    drawn = make_source().random_map(lambda row, rng: (int(row), int(rng.integers(2))))
    first, second = drawn.demux(2, lambda row: row[1])
    assert sorted(row for row, _ in (first + second).shuffle()) == list(range(ROW_COUNT))
    assert sorted(first.shuffle(seed=1)) == list(first)


def test_spawned_generators_are_deterministic_and_distinct():
    rows = fp.range(5).random_map(lambda _, rng: rng.spawn(1)[0].random())
    assert list(rows) == list(rows)
    assert len(set(rows)) == 5
