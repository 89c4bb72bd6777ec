"""One whole epoch of shuffled, tokenized and packed text, from a new worker each time."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks import isolation, report, timing
from benchmarks.systems.in_feedline import start_worker
from benchmarks.tokens import BATCH_SIZE, shards

RUN_COUNT = 3
EPOCHS = ("Uncached", "Filling the cache", "Cached")


def generate_rows() -> Iterator[list[str]]:
    """Yields the header, and one row per kind of epoch."""
    yield ["Epoch", "M tokens a second", "CPU of all processes, ns a token"]
    # The first 16 files.
    pattern = shards.prepare_shards("text", "jsonl", small=False).replace("*", "{00..15}")
    runs = np.array(
        [
            isolation.call_in_subprocess(measure_epochs, pattern, timeout=300)
            for _ in range(RUN_COUNT)
        ]
    )
    if len(counts := np.unique(runs[..., 2])) > 1:
        raise isolation.RunFailedError(f"The epochs differ in their tokens: {counts}.")
    for name, (rates, cpu, _) in zip(EPOCHS, runs.transpose(1, 2, 0), strict=True):
        yield [name, report.format_range(rates), report.format_number(np.median(cpu))]


def measure_epochs(pattern: str) -> list[list[float]]:
    """Returns M tokens/s, CPU ns per token and the token count, for each epoch of `pattern`."""
    results = []
    for seed in range(len(EPOCHS)):
        args = {"pattern": pattern, "vocabulary": "t5", "cache": seed > 0, "seed": seed}
        with start_worker("tokens.in_feedline") as connect:
            loader = connect("packed", args=args, batch_size=BATCH_SIZE)
            cpu, started = timing.get_total_cpu_seconds(), time.perf_counter()
            token_count = sum(
                int(np.count_nonzero(batch["inputs_segmentation"])) for batch in loader
            )
            elapsed, cpu = time.perf_counter() - started, timing.get_total_cpu_seconds() - cpu
        results.append([token_count / elapsed / 1e6, 1e9 * cpu / token_count, token_count])
    return results
