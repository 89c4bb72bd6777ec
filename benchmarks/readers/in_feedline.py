"""Feedline's readers: opening them, and computing their blocks as a compute process does."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.readers.data import FLAT_RECORD_TOKENS
from feedline import pipeline as fp
from feedline.common import malloc_tuning
from feedline.core.interfaces import BlockContext
from feedline.ordering.windows import BlockId
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from feedline.storage.scratch_cache import ScratchCache

_read_examples = partial(fp.read_tfrecord, features={"id": int, "text": bytes})

# Random-access formats are shuffled, here and in the peers.
SOURCES = {
    "txt": fp.read_text,
    "jsonl": lambda paths: fp.read_jsonl(paths).select("text"),
    "jsonl.gz": lambda paths: fp.read_jsonl(paths).select("text"),
    "text.csv": fp.read_csv,
    "numbers.csv": fp.read_csv,
    "text.parquet": fp.read_parquet,
    "ids.parquet": fp.read_parquet,
    "text.tfrecord": _read_examples,
    "text.tfrecord.gz": _read_examples,
    "short.tfrecord": _read_examples,
    "ids.tfrecord": partial(fp.read_tfrecord, features={"tokens": list[int]}),
    "array_record": lambda paths: fp.read_array_record(paths, raw=True).shuffle(),
    "arrow": lambda paths: fp.read_arrow(paths).shuffle(),
    "tar": fp.read_webdataset,
    "idx": lambda paths: fp.read_megatron(paths).shuffle(),
    "tokens": lambda paths: fp.read_tokens(paths, FLAT_RECORD_TOKENS, dtype="uint16").shuffle(),
}


def read_epochs(suffix: str, paths: list[str]) -> Iterator[int]:
    """Reads one epoch of `paths`, in the format `suffix`, per item. Yields its record count."""
    (chain,) = open_program(SOURCES[suffix](paths)).chains
    while True:
        with tempfile.TemporaryDirectory() as directory:  # No epoch reuses scratch files.
            block_ids = (
                BlockId(0, 0, index) for index in range(chain.reader.partition.block_count)
            )
            yield sum(
                len(chain.compute(BlockContext(block_id, ScratchCache(Path(directory)))))
                for block_id in block_ids
            )


def measure_record_cost(suffix: str, pattern: str) -> float:
    """Returns the CPU seconds per shuffled record of `pattern`, in the format `suffix`.

    The first pass, which maps the files, is excluded.
    """
    malloc_tuning.keep_freed_memory()  # As in a compute process.
    (chain,) = open_program(SOURCES[suffix](pattern)).chains
    with tempfile.TemporaryDirectory() as directory:
        block_ids = [
            BlockId(0, *divmod(index, chain.reader.partition.block_count)) for index in range(40)
        ]
        scratch, costs = ScratchCache(Path(directory)), []
        for _ in range(4):
            start = time.process_time()
            record_count = sum(
                len(chain.compute(BlockContext(block_id, scratch))) for block_id in block_ids
            )
            costs.append((time.process_time() - start) / record_count)
    return statistics.median(costs[1:])


def measure_open_cost(patterns: dict[str, str]) -> dict[str, tuple[float, int]]:
    """Returns, per format of `patterns`, the seconds and bytes read to open and fingerprint it.

    Pages that are touched through a memory map do not count as read.
    """
    results, process = {}, psutil.Process()
    for suffix, pattern in patterns.items():
        read_bytes, start = process.io_counters().read_chars, time.perf_counter()
        compute_identity(open_program(SOURCES[suffix](pattern)))
        results[suffix] = time.perf_counter() - start, process.io_counters().read_chars - read_bytes
    return results
