"""A new user's mistakes are refused where they are written, with the thing, value and fix."""

import numpy as np
import pyarrow as pa
import pytest

from feedline import pipeline as fp
from feedline.pipeline import method_hints

ROWS = fp.range(100)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: fp.Pipeline([1, 2]), "Start a pipeline with a source"),
        (lambda: ROWS.prefetch(2), "no 'prefetch'. Leave it out"),
        (lambda: ROWS.shard(2, 0), "no 'shard'.*sharding or a feed"),
        (lambda: ROWS.shufle(), "no 'shufle'.$"),
        (lambda: ROWS.tokenize("text", object()), "a path or a hub name, not a object"),
        (lambda: ROWS.tokenize(["text"], "m"), r"key must be a field's name, not \['text'\]"),
        (lambda: ROWS.tokenize("text", "m", eos="</s>"), "eos, if not True or False, must be"),
        (lambda: ROWS.pack(16, "tokens"), "key must be field names, not 16"),
        (lambda: ROWS.pack("t", 16, pad_id=1 << 40), "int32 tokens cannot hold"),
        (lambda: ROWS.split(4, 4), "key must be a field's name, not 4"),
        (lambda: ROWS.pad("t", 4, pad_id="<pad>"), "pad_id must be a number, not '<pad>'"),
        (lambda: ROWS.bucket("t", 4, max_length=9, seed=None), "seed must be an integer"),
        (lambda: ROWS.bucket([], 4, max_length=9), "bucket needs a key"),
        (lambda: ROWS.batch(None), "batch_size must be a number, not None"),
        (lambda: ROWS.rekey(["text"]), "dict from new name to old name"),
        (lambda: fp.range(1e6), "bound of range must be an integer, not 1000000.0"),
        (lambda: fp.mix({"a": ROWS}, [1]), r"weights must be a dict with keys from \['a'\]"),
        (lambda: fp.mix({"a": ROWS}, {0: {"a": 1}, 5: 3}), "weights must be a dict.*not 3"),
        (lambda: fp.mix({"a": ROWS}, {"a": 1}, into=False), "into must be a field's name"),
        (lambda: fp.sample({"a": ROWS}, fractions=0.3), "fractions must be a dict"),
        (lambda: fp.from_items(pa.table({"a": [1], "b": [2]})), "not a Table.*read_parquet"),
        (lambda: fp.from_items(ROWS.repeat()), "has no end"),
        (lambda: fp.from_items("data.jsonl"), "use read_jsonl"),
        (lambda: fp.from_items(print), "use from_reader"),
    ],
)
def test_an_invalid_argument_is_named(invalid_call, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        invalid_call()


def test_no_hint_is_about_a_method_that_exists():
    assert not method_hints.HINTS.keys() & set(dir(fp.Pipeline))


def test_a_float32_fraction_counts_as_written():
    assert len(list(fp.sample({"a": ROWS}, fractions={"a": np.float32(0.07)}))) == 7
