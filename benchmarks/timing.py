"""One run of one system, in the process that acts as the trainer."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

import psutil

from benchmarks.case import Entry, OutputMismatchError, UnitCounter
from benchmarks.cases import CASES

_MEMORY_SAMPLES = 6


def check_output(case: str, name: str, pattern: str) -> str:
    """Returns how one epoch of system `name` on `pattern` compares with the input of `case`.

    Raises:
        OutputMismatchError: If it differs, and the system should be exact.
    """
    entry = find_entry(case, name)
    with entry.call_function(pattern, once=True) as open_stream:
        try:
            return CASES[case].check(entry, open_stream())
        except OutputMismatchError as difference:
            if entry.is_exact:
                raise
            return str(difference)


def measure_system(case: str, name: str, pattern: str, seconds: float) -> dict[str, float]:
    """Returns the metrics of system `name` on `case` and `pattern`, timed for `seconds`."""
    entry = find_entry(case, name)
    if entry.is_bound:
        return entry.call_function(pattern, warmup=entry.warmup, seconds=seconds)
    with entry.call_function(pattern, once=False) as open_stream:
        opened_at = time.perf_counter()
        next(batches := open_stream())
        return measure_stream(CASES[case].count, batches, opened_at, entry.warmup, seconds)


def measure_stream(
    count: UnitCounter, batches: Iterator, opened_at: float, warmup: float, seconds: float
) -> dict:
    """Returns the metrics of a stream that has just yielded its first batch.

    Args:
        count: Returns the number of units in a batch.
        batches: The stream.
        opened_at: The value of `time.perf_counter()` when it was opened.
        warmup: Untimed seconds.
        seconds: Timed seconds.
    """
    first_batch, memory = time.perf_counter() - opened_at, []
    # Reading the memory maps is slow, so it is done only outside the timed seconds.
    for _ in range(_MEMORY_SAMPLES):
        memory.append(_measure_memory())
        consume_batches(count, batches, warmup / _MEMORY_SAMPLES)

    start_cpu = get_total_cpu_seconds()
    start, trainer_cpu = time.perf_counter(), time.process_time()
    unit_count = consume_batches(count, batches, seconds)
    elapsed, trainer_cpu = time.perf_counter() - start, time.process_time() - trainer_cpu
    return {
        "rate": unit_count / elapsed,
        "trainer_cpu": trainer_cpu / unit_count,
        "cores_busy": (get_total_cpu_seconds() - start_cpu) / elapsed,
        "first_batch": first_batch,
        "memory": max(*memory, _measure_memory()),
    }


def find_entry(case: str, name: str) -> Entry:
    """Returns the entry `name` of `case`. A suffix such as "@embedded" selects an interface."""
    name, _, interface = name.partition("@")
    entry = next(entry for entry in CASES[case].entries if entry.name == name)
    return replace(entry, args={**entry.args, "interface": interface}) if interface else entry


def consume_batches(count: UnitCounter, batches: Iterator[dict], seconds: float) -> int:
    """Returns the sum of `count` over `batches`, up to the first that arrives after `seconds`.

    Stopping on an arrival keeps a system that delivers in bursts from gaining or losing part of
    one: the warm-up and the timing both tend to end on the first batch of a burst.
    """
    unit_count, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        unit_count += count(next(batches))
    return unit_count


def get_total_cpu_seconds() -> float:
    """Returns the CPU seconds of this process and its live descendants."""
    seconds = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def _measure_memory() -> int:
    """Returns the bytes of all processes, with shared pages counted once, and no mapped files."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/smaps_rollup") as lines:
            kinds = ("Pss_Anon:", "Pss_Shmem:")
            total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(kinds))
    return total
