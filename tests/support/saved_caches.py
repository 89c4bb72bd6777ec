"""Pipelines whose cache entries, in saved_states/caches.zip, every later release must hit.

They have no functions, so their keys hold no code digest. Together their entries use every tag of
the cache format.
"""

import contextlib
from unittest import mock

import numpy as np

from feedline import pipeline as fp
from saved_data import STATE_DIRECTORY

CACHE_ARCHIVE = STATE_DIRECTORY / "caches.zip"
# A key includes each file's absolute path. This one is the same for every working directory.
_ROOT = "/proc/self/cwd"


def _read_records(*fields):
    return fp.read_jsonl(f"{_ROOT}/records", block_bytes=2000).select(*fields)


def _make_values():
    objects = np.array(["a", None], object)
    rows = [
        {
            "pair": (index, "a"),
            "nested": [[index], b"b"],
            "scalar": np.float16(index),
            "objects": objects,
        }
        for index in range(5)
    ]
    return fp.from_items([*rows, {"pair": (5, "b")}], block_size=3)


CACHED_PIPELINES = {
    "values": _make_values,
    "narrowed_array": lambda: fp.from_items(np.arange(1200).reshape(4, 300) % 7),
    "missing_field": lambda: fp.from_items([{"a": [1], "b": 2}, {"a": [3]}]).pad("a", 2),
    "dealt_items": lambda: fp.range(20, block_size=8).shuffle(seed=1),
    "shuffled_jsonl": lambda: _read_records("id", "text").shuffle(seed=2),
    "corrupt_jsonl": lambda: fp.read_jsonl(f"{_ROOT}/corrupt.json", on_error="skip"),
    "parquet": lambda: fp.read_parquet(f"{_ROOT}/table.parquet"),
    "megatron": lambda: fp.read_megatron(f"{_ROOT}/megatron.idx"),
    "image_files": lambda: fp.read_images(f"{_ROOT}/images").select("label", "index"),
    "packed": lambda: _read_records("tokens").pack("tokens", 8).next_token("tokens"),
    "tokenized": lambda: _read_records("text").tokenize("text", f"{_ROOT}/word_level", eos=True),
}


def read_through_cache(name, data_directory, cache_directory):
    """Returns the rows of two epochs as built-in values, with the name of each type."""
    pipeline = CACHED_PIPELINES[name]().cache(cache_directory).repeat(2)
    # A key also includes the version of the tokenizer's library.
    with contextlib.chdir(data_directory), mock.patch("importlib.metadata.version", lambda _: "1"):
        return [_describe_value(row) for row in pipeline]


def _describe_value(value):
    if isinstance(value, dict):
        return {name: _describe_value(child) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_describe_value, value)]
    if isinstance(value, np.ndarray | np.generic):
        return [type(value).__name__, value.dtype.str, value.tolist()]
    return value
