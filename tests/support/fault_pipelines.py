"""Pipelines that misbehave, or that exhaust a worker's resources."""

import ctypes
import os
import resource
import time
from pathlib import Path

import numpy as np
import psutil

from feedline import pipeline as fp


def counting(
    block_size: int = 10, row_bytes: int = 1, sleep: float = 0, tag: int = 0
) -> fp.Pipeline:
    """A million rows of `row_bytes` that each take `sleep` seconds. `tag` makes a distinct job."""

    def make_row(index):
        time.sleep(sleep)
        return {"id": index, "x": np.full(row_bytes, index % 251, np.uint8)}

    return fp.range(10**6, block_size=block_size).map(make_row)


def one_window(row_bytes: int) -> fp.Pipeline:
    """One shuffle window of 32 blocks with rows of `row_bytes`. Each batch needs many blocks."""
    rows = fp.range(512, block_size=16)
    rows = rows.flat_map(
        lambda index: [{"id": index, "x": np.full(row_bytes, index % 251, np.uint8)}]
    )
    return rows.shuffle()


def harmful(at: int, how: str, marker: str | None = None) -> fp.Pipeline:
    """Injects the fault `how` at record `at`: always, or once if `marker` is a file path."""

    def make_row(index):
        if index == at and not (marker and Path(marker).exists()):
            if marker:
                Path(marker).touch()
            _FAULTS[how]()
        return {"id": index}

    return fp.range(100, block_size=20).map(make_row)


def sick(at: int) -> fp.Pipeline:
    """Hangs at record `at` on workers that have SICK set, like a read from a stuck mount."""

    def make_row(index):
        if index == at and _is_unhealthy():
            time.sleep(3600)
        return {"id": index}

    return fp.range(100, block_size=20).map(make_row)


def failing(marker: str) -> fp.Pipeline:
    """Exits the compute process on workers that have SICK set, while the file `marker` exists."""

    def make_row(index):
        if _is_unhealthy() and Path(marker).exists():
            os._exit(7)
        return {"id": index}

    return fp.range(10**6, block_size=20).map(make_row)


def stuck() -> fp.Pipeline:
    """Holds the front process's interpreter lock, while gRPC's own threads answer pings."""
    ctypes.PyDLL(None).sleep(3600)


def files(paths: str) -> fp.Pipeline:
    return fp.read_jsonl(paths, block_bytes=100_000)


def _is_unhealthy():
    """Avoids os.environ, because variables read through it enter the pipeline's version."""
    return "SICK" in psutil.Process().environ()


def _exhaust_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, limits[1]))
    try:
        np.empty(16 << 30, np.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


_FAULTS = {
    "hang": lambda: time.sleep(3600),
    "exit": lambda: os._exit(7),
    "memory": _exhaust_memory,
}
