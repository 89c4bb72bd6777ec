"""Every operator as a step from integers to integers, paired with the same step on a Python list.

A specification is JSON, so that a test and its workers build the same pipeline:
`[source, record count, [step name, arguments...], ...]`. An argument that is a list is another one.
"""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline import pipeline as fp

SOURCES = ("range", "items", "shards", "jsonl")
MAX_RECORDS = 12
_PADDING = -1


class Step(NamedTuple):
    build: Callable  # Takes a pipeline and the step's arguments.
    model: Callable  # Takes a list and the step's arguments.
    reads_order: bool = False  # The set of output rows depends on the order of its input.
    randomizes_order: bool = False


def to_tokens(value):
    return {"tokens": [int(value)] * (1 + value % 3)}


def from_tokens(row):
    return [int(token) for token in row["tokens"] if token != _PADDING]


def expand_tokens(rows, *_):
    return [token for row in rows for token in to_tokens(row)["tokens"]]


def make_batches(rows, size, drop_last):
    batches = map(list, itertools.batched(rows, size, strict=False))
    return [batch for batch in batches if len(batch) == size or not drop_last]


def flatten(batches):
    return [row for batch in batches for row in batch]


def interleave(*inputs):
    return [row for group in itertools.zip_longest(*inputs) for row in group if row is not None]


def keep_rows(rows, *_):
    return rows


def make_token_step(apply, **options):
    return Step(
        lambda p, n: apply(p.map(to_tokens), n).flat_map(from_tokens), expand_tokens, **options
    )


def bucket_rows(pipeline, size):
    return pipeline.map(to_tokens).bucket("tokens", size, max_length=3, buffer_size=2 * size)


def join_branches(pipeline, _):
    even, odd = pipeline.demux(2, lambda row: row % 2)
    return even + odd


STEPS = {
    "map": Step(lambda p, n: p.map(lambda row: row + n), lambda rows, n: [r + n for r in rows]),
    "random_map": Step(
        lambda p, _: p.random_map(lambda row, rng: row + rng.integers(1)), keep_rows
    ),
    "map_columns": Step(
        lambda p, n: p.map_columns(lambda column: column * n), lambda rows, n: [r * n for r in rows]
    ),
    "rekey": Step(
        lambda p, _: p.rekey({"a": "value", "b": "value"}).select("b").map(lambda row: row["b"]),
        keep_rows,
    ),
    "filter": Step(
        lambda p, n: p.filter(lambda row: row % 3 != n % 3),
        lambda rows, n: [row for row in rows if row % 3 != n % 3],
    ),
    "flat_map": Step(
        lambda p, _: p.flat_map(lambda row: [row] * (row % 3)),
        lambda rows, _: flatten([row] * (row % 3) for row in rows),
    ),
    "take": Step(lambda p, n: p.take(4 * n - 4), lambda rows, n: rows[: 4 * n - 4], True),
    "repeat": Step(lambda p, n: p.repeat(n), lambda rows, n: rows * n),
    "shuffle": Step(lambda p, _: p.shuffle(), keep_rows, randomizes_order=True),
    "shuffle_runs": Step(lambda p, n: p.shuffle(buffer_size=n), keep_rows, randomizes_order=True),
    "cache": Step(lambda p, directory: p.cache(directory), keep_rows),
    "fork": Step(lambda p, _: fp.Pipeline.mux(*p.fork(2)), lambda rows, _: interleave(rows, rows)),
    "demux": Step(join_branches, lambda rows, _: sorted(rows, key=lambda row: row % 2)),
    "unbatch": Step(lambda p, n: p.batch(n).unbatch(), keep_rows),
    "drop_last": Step(
        lambda p, n: p.batch(n, True).unbatch(),
        lambda r, n: flatten(make_batches(r, n, True)),
        True,
    ),
    "batch_sum": Step(
        lambda p, n: p.batch(n).map(sum), lambda r, n: [*map(sum, make_batches(r, n, False))], True
    ),
    "batch_take": Step(lambda p, n: p.batch(n).take(3).unbatch(), lambda r, n: r[: 3 * n], True),
    "batch_repeat": Step(
        lambda p, n: p.batch(n).repeat(2).map(len),
        lambda rows, n: [*map(len, make_batches(rows, n, False))] * 2,
        True,
    ),
    "batch_shuffle": Step(lambda p, n: p.batch(n).shuffle().unbatch(), keep_rows, False, True),
    "per_block": Step(lambda p, n: p.batch(n, per_block=True).collate().flat_map(list), keep_rows),
    "nested_filter": Step(
        lambda p, n: p.batch(n).filter(lambda row: row % 2 == 0, 1).map(abs, 1).unbatch(),
        lambda rows, _: [row for row in rows if row % 2 == 0],
    ),
    "groupby": Step(
        lambda p, n: p.groupby(lambda row: row % 2, n).unbatch(), keep_rows, False, True
    ),
    "bucket": Step(
        lambda p, n: bucket_rows(p, n).unbatch().flat_map(from_tokens), expand_tokens, False, True
    ),
    "bucket_take": Step(
        lambda p, n: bucket_rows(p, n).take(10**4).unbatch().flat_map(from_tokens),
        expand_tokens,
        randomizes_order=True,
    ),
    "pack": make_token_step(lambda p, n: p.pack("tokens", n, pad_id=_PADDING)),
    "pack_whole": make_token_step(
        lambda p, n: p.pack("tokens", 2 + n, split=False, pad_id=_PADDING), randomizes_order=True
    ),
    "pack_in_order": make_token_step(
        lambda p, n: p.pack("tokens", 2 + n, split=False, in_order=True, pad_id=_PADDING)
    ),
    "pad": make_token_step(lambda p, n: p.pad("tokens", 2 + n, pad_id=_PADDING)),
    "split": make_token_step(lambda p, n: p.split("tokens", n)),
    "concat_documents": make_token_step(lambda p, n: p.concat_documents("tokens", n)),
}
# Their argument is a second pipeline.
BINARY_STEPS = {
    "concat": Step(lambda a, b: a + b, lambda a, b: a + b),
    "mux": Step(lambda a, b: a.mux(b), interleave),
    "zip": Step(
        lambda a, b: a.zip(b).map(sum), lambda a, b: [*map(sum, zip(a, b, strict=False))], True
    ),
    "mix": Step(
        lambda a, b: fp.mix({"a": a, "b": b}, {"a": 1, "b": 6}, into=None),
        lambda a, b: a + b,
        randomizes_order=True,
    ),
    "sample": Step(lambda a, b: fp.sample({"a": a, "b": b}), lambda a, b: a + b, False, True),
}


def write_data(directory):
    """Writes a JSONL file for each record count to `directory`, and returns it as a string."""
    for count in range(MAX_RECORDS + 1):
        lines = (json.dumps({"id": index}) + "\n" for index in range(count))
        Path(directory, f"{count}.jsonl").write_text("".join(lines) or "\n")
    return str(directory)


def _build_source(name, count, block_size, directory):
    if name == "range":
        return fp.range(count, block_size=block_size)
    if name == "items":
        return fp.from_items(np.arange(count), block_size=block_size)
    if name == "shards":
        shards = list(itertools.batched(range(count), block_size, strict=False))
        return fp.from_shards(lambda shard, _: shards[shard], len(shards))
    records = fp.read_jsonl(f"{directory}/{count}.jsonl", block_bytes=10 * block_size)
    return records.map(lambda record: record["id"])


def build_modelled(specification: list, block_size: int, directory: str) -> fp.Pipeline:
    """Returns the pipeline of `specification`, with its files and cache in `directory`.

    Blocks have about `block_size` records.
    """
    source, count, *steps = specification
    pipeline = _build_source(source, count, block_size, directory)
    for name, argument in steps:
        if name in BINARY_STEPS:
            argument = build_modelled(argument, block_size, directory)
        elif name == "cache":
            argument = f"{directory}/cache"
        pipeline = (STEPS | BINARY_STEPS)[name].build(pipeline, argument)
    return pipeline


class Prediction(NamedTuple):
    specification: list  # Without the steps whose rows would depend on a random order.
    rows: list
    is_ordered: bool


def predict(specification):
    """Returns the Prediction of the list model for `specification`."""
    source, count, *steps = specification
    retained_steps, rows, is_ordered = [source, count], list(range(count)), True
    for name, argument in steps:
        step, value, is_other_ordered = (STEPS | BINARY_STEPS)[name], argument, True
        if name in BINARY_STEPS:
            argument, value, is_other_ordered = predict(argument)
        if step.reads_order and not (is_ordered and is_other_ordered):
            continue
        retained_steps.append([name, argument])
        rows = step.model(rows, value)
        is_ordered = is_ordered and is_other_ordered and not step.randomizes_order
    return Prediction(retained_steps, rows, is_ordered)
