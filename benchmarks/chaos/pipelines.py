"""The pipelines that the workers serve."""

import time

import numpy as np

from feedline import pipeline as fp


def make_document(record):
    """Returns a row of 20 to 319 tokens that depends only on `record`."""
    return {"tokens": np.arange(record, record + 20 + record * 7919 % 300, dtype=np.int32)}


def mask_tokens(row, rng):
    """Returns `row` with a tenth of its tokens, drawn by `rng`, replaced by 1."""
    return {"tokens": np.where(rng.random(len(row["tokens"])) < 0.1, 1, row["tokens"])}


def packed(seed: int = 0) -> fp.Pipeline:
    """Filters, shuffles, augments with `seed` and packs, so any error shifts all later rows."""
    return (
        fp.range(100_000, block_size=25)
        .filter(lambda record: record % 11 > 0)
        .shuffle(seed=seed)
        .repeat()
        .map(make_document)
        .random_map(mask_tokens, seed=seed)
        .pack("tokens", 64)
        .next_token("tokens")
    )


def costly(seconds: float) -> fp.Pipeline:
    """Sleeps `seconds` for each record, which occupies a compute process but not a core."""

    def make_row(record):
        time.sleep(seconds)
        return {"id": record, "x": np.full(1024, record % 251, np.uint8)}

    return fp.range(10**6, block_size=64).shuffle(seed=0).map(make_row)
