"""The timed functions. Each runs in a separate process."""

import contextlib
import os
import statistics
import threading
import time

import psutil

from benchmarks.tokens import BATCH_SIZE, LENGTH
from feedline.common import malloc_tuning

RUN_COUNT, RUN_SECONDS = 3, 0.4
BUSY_SECONDS = 8


def measure_rates(shards: dict[str, list[str]]) -> dict[str, tuple[str, float, float]]:
    """Returns, per format of `shards`, the peer's name and both rates in records per CPU second.

    Feedline's rate comes first.

    Raises:
        RuntimeError: If the two read different record counts.
    """
    if hasattr(os, "sched_setaffinity"):  # Thread handoffs are cheapest on one core.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from benchmarks.readers import in_feedline, in_peers

    malloc_tuning.keep_freed_memory()  # As in a compute process, and for the peers too.
    results = {}
    for suffix, paths in shards.items():
        feedline_epochs, peer_epochs = (
            in_feedline.read_epochs(suffix, paths),
            in_peers.read_epochs(suffix, paths),
        )
        if (actual := next(feedline_epochs)) != (expected := next(peer_epochs)):
            raise RuntimeError(f"Feedline read {actual} {suffix} records; peer: {expected}.")
        runs = [
            (_measure_rate(feedline_epochs), _measure_rate(peer_epochs)) for _ in range(RUN_COUNT)
        ]
        results[suffix] = (
            in_peers.PEERS[suffix][0],
            *map(statistics.median, zip(*runs, strict=True)),
        )
    return results


def _measure_rate(epochs) -> float:
    record_count, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < RUN_SECONDS:
        record_count += next(epochs)
    return record_count / elapsed


def measure_large_file(path: str) -> tuple[float, float, int]:
    """Returns the seconds to the first batch of `path`, busy cores, and peak private bytes.

    The text is shuffled, tokenized and packed by a worker, as in the main benchmark.
    """
    from benchmarks.systems.in_feedline import start_worker

    args = {"pattern": path, "vocabulary": "t5", "length": LENGTH}
    peak, done = [0], threading.Event()

    def track_peak_memory() -> None:
        while not done.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    memory = child.memory_info()
                    peak[0] = max(peak[0], memory.rss - memory.shared)

    threading.Thread(target=track_peak_memory, daemon=True).start()
    with start_worker("tokens.in_feedline") as connect:
        opened_at = time.perf_counter()
        loader = connect("packed", args=args, batch_size=BATCH_SIZE)
        next(loader)
        start, cpu = time.perf_counter(), _get_worker_cpu_seconds()
        while time.perf_counter() - start < BUSY_SECONDS:
            if next(loader, None) is None:
                break
        busy_cores = (_get_worker_cpu_seconds() - cpu) / (time.perf_counter() - start)
        done.set()
    return start - opened_at, busy_cores, peak[0]


def _get_worker_cpu_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
