"""An upper bound: one process per core does only the work that no loader can avoid, in memory."""

import functools
import multiprocessing
import time
from collections.abc import Callable

from benchmarks import processes

# Takes a core index. Returns a function that does one step and returns the units it processed.
Setup = Callable[[int], Callable[[], int]]


def measure_on_all_cores(setup: Setup, warmup: float, seconds: float) -> dict[str, float]:
    """Returns the total rate and CPU use of `setup`'s steps, over `seconds` after `warmup`."""
    core_count, context = processes.count_cores(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(core_count) as pool:
        task = functools.partial(_measure_core, setup, manager.Barrier(core_count), warmup, seconds)
        rate, cpu = map(sum, zip(*pool.map(task, range(core_count), chunksize=1), strict=True))
    return {"rate": rate, "cores_busy": cpu}


def _measure_core(setup: Setup, barrier, warmup: float, seconds: float, core_index: int):
    step = setup(core_index)
    barrier.wait()
    for duration in (warmup, seconds):
        unit_count, start, cpu = 0, time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - start) < duration or not unit_count:
            unit_count += step()
    return unit_count / elapsed, (time.process_time() - cpu) / elapsed
