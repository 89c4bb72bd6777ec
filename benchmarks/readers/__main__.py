"""Times the file readers, and prints Markdown tables."""

import argparse
import os
from pathlib import Path

from benchmarks import corpus, isolation, processes
from benchmarks.case import DATA_DIRECTORY
from benchmarks.readers import in_feedline, measuring
from benchmarks.readers.data import SHARD_COUNT, WRITERS, BenchmarkFiles

OPEN_FILE_COUNT, SHUFFLE_FILE_COUNT = 10_000, 1024
RANDOM_ACCESS_SUFFIXES = ("array_record", "arrow", "idx", "tokens")
# One of each format.
OPEN_SUFFIXES = (
    "jsonl.gz",
    "text.csv",
    "text.parquet",
    "text.tfrecord",
    "array_record",
    "arrow",
    "tar",
)


def print_large_file_table(data: BenchmarkFiles, suffixes: list[str]) -> None:
    """Prints the metrics of reading each large file of `data`. `suffixes` is ignored."""
    print(f"| One file | First batch (s) | Cores busy, of {processes.count_cores()} | Private MB |")
    print("|---|---|---|---|")
    files = {
        "300 MB of gzip": data.prepare_large_gzip(),
        "A row group of 1 GB": data.prepare_large_row_group(),
    }
    for name, path in files.items():
        first_batch_seconds, busy_cores, private_bytes = isolation.call_in_subprocess(
            measuring.measure_large_file, path, timeout=120
        )
        cells = f"{first_batch_seconds:.1f} | {busy_cores:.2f} | {private_bytes / 1e6:.0f}"
        print(f"| {name} | {cells} |", flush=True)


def print_open_cost_table(data: BenchmarkFiles, suffixes: list[str]) -> None:
    """Prints the cost of opening many shards of `data`, for the formats in `suffixes`."""
    patterns = {
        suffix: data.link_shards(suffix, OPEN_FILE_COUNT)
        for suffix in (*OPEN_SUFFIXES, "idx", "tokens")
        if suffix in suffixes
    }
    print(f"| {OPEN_FILE_COUNT:,} shards | Opening (s) | KB read a shard | KB a shard |")
    print("|---|---|---|---|")
    results = isolation.call_in_subprocess(in_feedline.measure_open_cost, patterns, timeout=240)
    for suffix, (seconds, read_bytes) in results.items():
        size = os.path.getsize(data.prepare_shards(suffix)[0])
        read_kilobytes = read_bytes / OPEN_FILE_COUNT / 1e3
        print(f"| {suffix} | {seconds:.2f} | {read_kilobytes:.0f} | {size / 1e3:,.0f} |")


def print_shuffle_cost_table(data: BenchmarkFiles, suffixes: list[str]) -> None:
    """Prints the cost of a shuffle over few and many files of `data`, for `suffixes`."""
    print(f"| A shuffle, in CPU µs a record | {SHARD_COUNT} files | {SHUFFLE_FILE_COUNT:,} files |")
    print("|---|---|---|")
    for suffix in filter(suffixes.__contains__, RANDOM_ACCESS_SUFFIXES):
        patterns = (data.link_shards(suffix, count) for count in (SHARD_COUNT, SHUFFLE_FILE_COUNT))
        costs = (
            isolation.call_in_subprocess(
                in_feedline.measure_record_cost, suffix, pattern, timeout=60
            )
            for pattern in patterns
        )
        print(f"| {suffix} | {' | '.join(f'{cost * 1e6:.1f}' for cost in costs)} |", flush=True)


def print_peer_table(data: BenchmarkFiles, suffixes: list[str]) -> None:
    """Prints the rates of Feedline and its peers on `data`, for the formats in `suffixes`."""
    shards = {suffix: data.prepare_shards(suffix) for suffix in suffixes}
    print("| Files | Feedline (records a CPU second) | Peer | Its records | Ratio |")
    print("|---|---|---|---|---|")
    results = isolation.call_in_subprocess(measuring.measure_rates, shards, timeout=600)
    for suffix, (peer, feedline_rate, peer_rate) in results.items():
        ratio = feedline_rate / peer_rate
        print(f"| {suffix} | {feedline_rate:,.0f} | {peer} | {peer_rate:,.0f} | {ratio:.1f} |")


def main() -> None:
    tables = {
        "large": print_large_file_table,
        "many": print_open_cost_table,
        "spread": print_shuffle_cost_table,
        "peers": print_peer_table,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.readers", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    add_argument("--files", nargs="+", choices=WRITERS, default=list(WRITERS), metavar="SUFFIX")
    add_argument(
        "--corpus", type=Path, metavar="DIR", help="a directory of text (default: Debian's manuals)"
    )
    arguments = parser.parse_args()
    corpus_directory = arguments.corpus or corpus.fetch_debian_docs(DATA_DIRECTORY / "debian")
    data = BenchmarkFiles(
        corpus_directory, DATA_DIRECTORY / f"readers-{corpus_directory.resolve().name}"
    )
    try:
        for name in arguments.tables:
            tables[name](data, arguments.files)
            print(flush=True)
    except isolation.RunFailedError as failure:
        raise SystemExit(str(failure)) from None


if __name__ == "__main__":
    main()
