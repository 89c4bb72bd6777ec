"""Pipelines whose order was wrong in format 1, with the arguments that reproduce that order.

`saved_states/respelled.json` holds the state that commit 5813459 saved for each without those
arguments, and the rows that followed.
"""

from feedline import pipeline as fp


def make_rows(start, count):
    return fp.range(start, start + count, block_size=8)


def shuffle_concat(**legacy_arguments):
    return (make_rows(0, 30).repeat(2) + make_rows(100, 50)).shuffle(seed=1, **legacy_arguments)


def zip_shuffles(**legacy_arguments):
    return (
        make_rows(0, 80)
        .shuffle(**legacy_arguments)
        .zip(make_rows(100, 80).shuffle(**legacy_arguments))
    )


def repeat_schedule(**legacy_arguments):
    inputs = {"a": make_rows(0, 12), "b": make_rows(100, 12)}
    weights = {0: {"a": 3, "b": 1}, 8: {"a": 1, "b": 3}}
    return fp.mix(inputs, weights, when_exhausted="stop", **legacy_arguments).repeat()


def mix_random_filter(**legacy_arguments):
    random_rows = make_rows(0, 200).random_map(
        lambda row, rng: row * rng.integers(2), **legacy_arguments
    )
    return fp.mix({"a": random_rows.filter(bool), "b": make_rows(1000, 80)}, {"a": 1, "b": 1})


RESPELLED_STREAMS = {
    "shuffle_concat": (shuffle_concat, {"buffer_size": 10000}),
    "zip_shuffles": (zip_shuffles, {"seed": 0}),
    "repeat_schedule": (repeat_schedule, {"restart_schedule": True}),
    "mix_random_filter": (mix_random_filter, {"seed": 0}),
}


def build_respelled(name: str, is_respelled: bool) -> fp.Pipeline:
    build, legacy_arguments = RESPELLED_STREAMS[name]
    return build(**legacy_arguments) if is_respelled else build()
