"""The pipelines that the tests of the commands and of monitoring use."""

import time

import numpy as np

from feedline import pipeline as fp


def make_row_slowly(index, seconds=0.002):
    time.sleep(seconds)
    return {"id": index}


def delayed() -> fp.Pipeline:
    return fp.range(10**6, block_size=20).map(make_row_slowly).map(dict)


def mixed() -> fp.Pipeline:
    slow = fp.range(10**6, block_size=20).map(make_row_slowly)
    slow = slow.filter(lambda row: row["id"] % 2 == 0)
    fast = fp.range(10**6, block_size=20).map(lambda index: {"id": index})
    return fp.mix({"slow": slow, "fast": fast}, {"slow": 1, "fast": 3})


def bucketed() -> fp.Pipeline:
    rows = fp.range(1, 200, block_size=16).map(lambda value: {"t": [value] * (value % 13 + 1)})
    return rows.bucket("t", 4, max_length=16)


def zipped() -> fp.Pipeline:
    pairs = fp.range(50, block_size=8).zip(fp.range(100, 150, block_size=8))
    return pairs.map(lambda pair: {"a": pair[0], "b": pair[1]})


def images() -> fp.Pipeline:
    return fp.range(20).map(lambda index: {"image": np.full((16, 16, 3), 10 * index, np.uint8)})


def control_characters() -> fp.Pipeline:
    print("building")
    rows = fp.from_items([{"text\x1b[2J": "a\x1b]0;b\x07\x9b\nRow 9", "x": float("nan")}] * 4)
    return rows.map(lambda row: print("mapping") or row)
