"""How long a trainer waits for one worker on gzip files, across the ends of rounds and epochs."""

import time

from benchmarks.scale import setup
from feedline.client import Loader

STEP_SECONDS, LOAD = 0.05, 0.8
# Blocks and the prefetch budget are an eighth of the defaults, so that rounds end within seconds.
BLOCK_BYTES, PREFETCH_BYTES = 256 << 10, 16 << 20
FILE_COUNT, BLOCKS_PER_FILE = 64, 100
_EPOCHS = 1.25


def measure_wait_fraction(args: dict) -> tuple[float, int]:
    """Trains on the text pipeline with `args`, at LOAD times the worker's measured throughput.

    Returns the fraction of time spent waiting after the first second, and the batch size.
    """
    options = {"args": args | {"block_bytes": BLOCK_BYTES}, "prefetch_bytes": PREFETCH_BYTES}
    # Each run has a new worker, which has decompressed no file yet.
    with (
        setup.start_workers(1) as (worker,),
        Loader("text", workers=worker.address, batch_size=64, **options) as loader,
    ):
        start_time = time.monotonic()
        row_count = sum(int(batch["valid"].sum()) for batch in loader)
        batch_size = round(row_count / (time.monotonic() - start_time) * LOAD * STEP_SECONDS)
    options["args"]["epochs"] = 2
    with (
        setup.start_workers(1) as (worker,),
        Loader("text", workers=worker.address, batch_size=batch_size, **options) as loader,
    ):
        _run_steps(loader, round(1 / STEP_SECONDS))
        start_time, initial_wait_seconds = time.monotonic(), loader.stats().wait_seconds
        _run_steps(loader, round(_EPOCHS * row_count / batch_size))
        wait_seconds = loader.stats().wait_seconds - initial_wait_seconds
        return wait_seconds / (time.monotonic() - start_time), batch_size


def _run_steps(loader: Loader, step_count: int) -> None:
    for _ in range(step_count):
        next(loader)
        time.sleep(STEP_SECONDS)
