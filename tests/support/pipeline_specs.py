"""Pipelines that are described as JSON, so that a test and its workers build the same one."""

import numpy as np

from feedline import pipeline as fp

FUNCTIONS = {
    "double": lambda x: x * 2,
    "times_10": lambda x: x * 10,
    "times_100": lambda x: x * 100,
    "even": lambda x: x % 2 == 0,
    "over_4": lambda x: x > 4,
    "outside_4_to_9": lambda x: not 4 <= x <= 9,
    "three_or_more": lambda x: len(x) > 2,
    "mod_3": lambda x: x % 3,
    "len": len,
}


def build_from_steps(steps, block_size):
    """Returns the pipeline that `steps` describes, over a range with blocks of `block_size`.

    The first step is a record count. The others are `[operator, arguments..., {keywords}]`.
    """

    def resolve_argument(value):
        return (
            build_from_steps(value, block_size)
            if isinstance(value, list)
            else FUNCTIONS.get(value, value)
        )

    rows = fp.range(steps[0], block_size=block_size)
    for name, *arguments in steps[1:]:
        keywords = arguments.pop() if arguments and isinstance(arguments[-1], dict) else {}
        if name == "pick":
            rows = rows[arguments[0]]
        elif name == "join":
            rows = rows[0].concat(*rows[1:])
        else:
            rows = getattr(rows, name)(*map(resolve_argument, arguments), **keywords)
    return rows


def chain(steps: list, block_size: int | None) -> fp.Pipeline:
    return build_from_steps(steps, block_size)


def mixed(
    weights: dict[str, float], size: int = 3000, buffer_size: int | None = None
) -> fp.Pipeline:
    def build_source(name):
        first_id = 10_000 * (ord(name[0]) - ord("a"))
        rows = fp.range(first_id, first_id + size, block_size=16).flat_map(
            lambda index: [{"id": index}]
        )
        rows = rows.shuffle(seed=5)
        return (rows.shuffle(buffer_size=buffer_size) if buffer_size else rows).repeat()

    return fp.mix({name: build_source(name) for name in weights}, weights)


def make_log_normal_rows(count: int, sigma: float = 1.0, max_length: int = 4096) -> fp.Pipeline:
    lengths = np.random.default_rng(1).lognormal(5, sigma, count).clip(1, max_length).astype(int)
    rows = fp.from_items(np.stack([np.arange(count), lengths], axis=1))
    return rows.map(lambda row: {"id": row[0], "t": np.ones(row[1], np.int32)})


def _pad_with_sevens(rows):
    max_length = max(row["t_length"] for row in rows)
    tokens = [np.pad(row["t"], (0, max_length - len(row["t"])), constant_values=7) for row in rows]
    return {"t": np.stack(tokens), "id": np.array([row["id"] for row in rows])}


def bucketed(count: int, options: dict, sigma: float = 1.0, collate: bool = False) -> fp.Pipeline:
    batches = (
        make_log_normal_rows(count, sigma, options.get("max_length", 4096))
        .shuffle(seed=1)
        .bucket("t", **options)
    )
    return batches.collate(_pad_with_sevens) if collate else batches


def processed(count: int, size: int, epochs: int = 1) -> fp.Pipeline:
    """`epochs` of `count` rows in batches of `size`, with a function that maps whole batches."""

    def subtract_first_row(batch):
        return {"x": batch["x"] - batch["x"][0], "first": np.full_like(batch["x"], batch["x"][0])}

    rows = fp.range(count, block_size=3).map(lambda index: {"x": index}).repeat(epochs)
    return rows.batch(size).collate().map(subtract_first_row)
