"""How full packed rows are, and how well a shuffle mixes files."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import isolation
from benchmarks.systems.in_feedline import start_worker
from benchmarks.tokens import BATCH_SIZE, shards

LENGTHS = (2048, 32768)
CLASS_COUNT = 64
CLASS_FILE_BYTES = 8 * 2**20
SHUFFLED_BATCH_SIZE = 256


def generate_rows() -> Iterator[list[str]]:
    """Yields the header, the packing efficiencies, and the shuffle's file count."""
    yield ["Figure", "Measured"]
    pattern = shards.prepare_shards("text", "jsonl", small=False).replace("*", "{00..15}")
    fractions = isolation.call_in_subprocess(measure_fill_fractions, pattern, timeout=300)
    for length, fraction in fractions.items():
        yield [f"Share of a row that is filled, at length {length}", f"{fraction:.2%}"]
    file_count = isolation.call_in_subprocess(count_min_files_per_batch, timeout=300)
    yield ["Fewest files in a shuffled batch", str(file_count)]


def measure_fill_fractions(pattern: str) -> dict[str, float]:
    """Returns, by row length, the non-padding fraction of valid rows in an epoch of `pattern`."""
    fractions = {}
    with start_worker("tokens.in_feedline") as connect:
        for length in LENGTHS:
            args = {"pattern": pattern, "vocabulary": "t5", "length": length}
            token_count = row_count = 0
            for batch in connect("packed", args=args, batch_size=BATCH_SIZE):
                token_count += int(np.count_nonzero(batch["inputs_segmentation"]))
                row_count += int(batch["valid"].sum())
            fractions[str(length)] = token_count / (row_count * length)
    return fractions


def count_min_files_per_batch() -> int:
    """Returns the minimum number of files in a full shuffled batch, over one epoch."""
    with tempfile.TemporaryDirectory() as directory, start_worker("tokens.in_feedline") as connect:
        for label in range(CLASS_COUNT):
            line = json.dumps({"label": label, "text": "x" * 3000}) + "\n"
            Path(directory, f"{label:02}.jsonl").write_text(line * (CLASS_FILE_BYTES // len(line)))
        args = {"pattern": f"{directory}/*.jsonl"}
        batches = connect("shuffled", args=args, batch_size=SHUFFLED_BATCH_SIZE, drop_last=True)
        return min(len(np.unique(batch["label"])) for batch in batches)
