"""The pipelines that the tests' workers serve."""

import datetime
import os
import random
import signal
import time
from pathlib import Path

import numpy as np

from feedline import pipeline as fp
from pipeline_specs import bucketed, chain, mixed, processed
from reference_model import build_modelled

__all__ = ["bucketed", "build_modelled", "chain", "mixed", "processed"]  # Served from here too.


def is_long(row):
    return len(row["text"]) > 40


def uppercase_randomly(row, rng):
    return {**row, "text": row["text"].upper()} if rng.random() < 0.3 else row


def text(directory: str, seed: int = 0, length: int = 256, epochs: int | None = 2) -> fp.Pipeline:
    return (
        fp.read_jsonl(f"{directory}/train-*", block_bytes=8000)
        .filter(is_long)
        .shuffle(seed=seed)
        .repeat(epochs)
        .random_map(uppercase_randomly, seed=seed)
        .tokenize("text", f"{directory}/spiece.model", into="tokens", eos=True)
        .pack("tokens", length)
        .next_token("tokens")
    )


def numbered(count: int, block_size: int = 5, epochs: int | None = 1) -> fp.Pipeline:
    rows = fp.range(1, count + 1, block_size=block_size)
    return rows.map(
        lambda index: {"id": index, "x": np.arange(4, dtype=np.float32) + index}
    ).repeat(epochs)


def files(paths: str, block_bytes: int | None = None, seed: int | None = None) -> fp.Pipeline:
    rows = fp.read_jsonl(paths, block_bytes=block_bytes)
    return rows if seed is None else rows.shuffle(seed=seed)


def items(rows: list, block_size: int | None = None) -> fp.Pipeline:
    return fp.from_items(rows, block_size=block_size)


def large(count: int, row_bytes: int, block_size: int) -> fp.Pipeline:
    rows = fp.range(count, block_size=block_size)
    return rows.map(lambda index: {"id": index, "x": np.full(row_bytes, index % 251, np.uint8)})


def logged(log: str, count: int) -> fp.Pipeline:
    """Appends the index of each record that is read, out of `count`, to the file `log`."""

    def log_index(index):
        with open(log, "a") as log_file:
            log_file.write(f"{index}\n")
        return {"id": index}

    return (
        fp.range(count, block_size=8).map(log_index).filter(lambda row: row["id"] % 3 > 0).repeat()
    )


def invert(row):
    return {"y": 1 / row["x"]}


def failing(paths: str) -> fp.Pipeline:
    return fp.read_jsonl(paths, block_bytes=500).map(invert)


_seen_indices = []
_IMPURE_FUNCTIONS = {
    "clock": lambda index: {"x": time.time()},
    "seconds": lambda index: {"x": int(time.time())},
    "date": lambda index: {"x": datetime.datetime.now().second},
    "process": lambda index: {"x": os.getpid()},
    "entropy": lambda index: {"x": np.random.default_rng().random()},
    "memory": lambda index: {"x": _seen_indices.append(index) or len(_seen_indices)},
    "late": lambda index: {"x": time.time_ns() // 1000 % 2**31 if index >= 40 else 0},
    "global_generators": lambda index: {
        "x": random.random() + np.random.rand() + hash(str(index)) % 9
    },
}


def impure(kind: str) -> fp.Pipeline:
    return fp.range(4000, block_size=20).map(abs).map(_IMPURE_FUNCTIONS[kind]).map(dict)


def crashing(at: int, marker: str | None = None, hang: bool = False) -> fp.Pipeline:
    """Kills its process at record `at`, or hangs if `hang`. With a `marker` path, only once."""

    def crash_at_record(index):
        if index == at and not (marker and Path(marker).exists()):
            if marker:
                Path(marker).touch()
            time.sleep(3600) if hang else os.kill(os.getpid(), signal.SIGKILL)
        return {"id": index}

    return fp.range(100, block_size=20).map(crash_at_record)


_settings = {"factor": 1}


def scale_by_global(index):
    return index * _settings["factor"]


def through_a_global(factor: int) -> fp.Pipeline:
    _settings["factor"] = factor
    return fp.range(4).map(scale_by_global)
