"""The same job at ten times the data, the file count, the batch size and the sources."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import corpus, formats, isolation, report, timing
from benchmarks.case import DATA_DIRECTORY
from benchmarks.systems.in_feedline import start_worker
from benchmarks.tokens import shards

# File count, shards (8 MB of text) per file, batch size, and source count.
BASE = (64, 1, 32, 1)
CONFIGURATIONS = {
    "base": BASE,
    "files": (640, 1, 32, 1),
    "file-size": (64, 10, 32, 1),
    "batch": (64, 1, 320, 1),
    "batch-100": (64, 1, 3200, 1),
    "sources": (64, 1, 32, 10),
    "sources-100": (64, 1, 32, 100),
}
WARMUP_SECONDS, SECONDS = 3, 3


def generate_rows(*names: str) -> Iterator[list[str]]:
    """Yields the header, and the rows of the configurations in `names` (default: all)."""
    yield ["Files", "MB each", "Batch", "Sources", "M tokens/s", "First batch, s", "Peak MiB"]
    for file_count, shards_per_file, batch_size, source_count in (
        CONFIGURATIONS[name] for name in names or CONFIGURATIONS
    ):
        pattern = _write_files(file_count, shards_per_file)
        megabytes = next(Path(pattern).parent.iterdir()).stat().st_size / 1e6
        metrics = isolation.call_in_subprocess(
            measure_configuration, pattern, batch_size, source_count, timeout=300
        )
        yield [
            *(f"{value:,.0f}" for value in (file_count, megabytes, batch_size, source_count)),
            *metrics,
        ]


def measure_configuration(pattern: str, batch_size: int, source_count: int) -> list[str]:
    """Returns the metric cells for a mix of `source_count` readers of `pattern` at `batch_size`."""

    def count_tokens(batch) -> int:
        return int(np.count_nonzero(batch["inputs_segmentation"]))

    with start_worker("standalone.pipelines") as connect:
        opened_at = time.perf_counter()
        args = {"pattern": pattern, "sources": source_count}
        next(loader := connect("packed_files", args=args, batch_size=batch_size))
        metrics = timing.measure_stream(count_tokens, loader, opened_at, WARMUP_SECONDS, SECONDS)
    units = {"rate": 1e6, "first_batch": 1, "memory": 2**20}
    return [report.format_number(metrics[key] / unit) for key, unit in units.items()]


def _write_files(file_count: int, shards_per_file: int) -> str:
    """Returns a glob of Parquet files of ids. They are hard links, to fit the page cache."""

    def write_shards(directory: Path) -> None:
        records = [
            record
            for shard in range(shards_per_file)
            for record in shards.sample_records("ids", shard)
        ]
        formats.write_parquet(first := directory / "0.parquet", records)
        for index in range(1, file_count):
            os.link(first, directory / f"{index}.parquet")

    directory = DATA_DIRECTORY / f"growth-{file_count}-{shards_per_file}"
    return f"{corpus.ensure_directory(directory, write_shards)}/*.parquet"
