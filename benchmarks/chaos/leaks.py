"""Checks that memory, threads and file descriptors do not grow, on the trainer and on workers."""

import itertools
import random
import statistics
import time

import psutil

from benchmarks.chaos import cluster
from feedline.client import Loader

_OPTIONS = {"batch_size": 32, "prefetch_bytes": 1 << 20}
# Small enough to fill early, after which it must not grow.
_STORE_FLAG = "--store-bytes=4Mi"
# The tolerated growth. Allocators retain some memory, and gRPC's thread count varies.
_TOLERANCES = {"MiB": 16, "threads": 4, "descriptors": 4}
_SAMPLE_COUNT = 200


def run_soak(seed, minutes):
    """Reads the pipeline for `seed` for `minutes`, at 20 batches a second: far below capacity.

    Returns the measurements, and whether resource usage was stable.
    """
    with cluster.start_nodes(2, _STORE_FLAG) as nodes:
        workers, samples = [node.address for node in nodes], []
        with Loader("packed", args={"seed": seed}, workers=workers, **_OPTIONS) as loader:
            started = time.monotonic()
            while (elapsed := (time.monotonic() - started) / 60) < minutes:
                next(loader)
                time.sleep(0.05)
                if len(samples) < _SAMPLE_COUNT * elapsed / minutes:
                    samples.append(_sample_usage(nodes))
        return _check_growth(samples, {"batches": loader.step})


def run_cycles(seed, cycle_count):
    """Opens `cycle_count` loaders, and closes or drops each after a few batches, as `seed` selects.

    Returns the measurements, and whether resource usage was stable.
    """
    rng, samples = random.Random(seed), []
    with cluster.start_nodes(2, _STORE_FLAG) as nodes:
        workers = [node.address for node in nodes]
        for cycle in range(cycle_count):
            # Different arguments in each cycle, so that workers must evict old pipelines.
            loader = Loader("packed", args={"seed": seed + cycle}, workers=workers, **_OPTIONS)
            for _ in itertools.islice(loader, rng.randrange(20)):
                pass
            if rng.random() < 0.8:
                loader.close()
            del loader
            samples.append(_sample_usage(nodes))
    return _check_growth(samples, {"cycles": cycle_count})


def _sample_usage(nodes):
    processes_by_role = {"trainer": [psutil.Process()]}
    processes_by_role |= {
        f"worker {index}": node.list_processes() for index, node in enumerate(nodes)
    }
    sample = {}
    for role, processes in processes_by_role.items():
        sample[role, "MiB"] = sum(process.memory_info().rss for process in processes) / 2**20
        sample[role, "threads"] = sum(process.num_threads() for process in processes)
        sample[role, "descriptors"] = sum(process.num_fds() for process in processes)
    return sample


def _check_growth(samples, measurements):
    """Compares the medians of the second and the last fifth. The first is the warm-up."""
    segment_size, is_stable = len(samples) // 5, True
    for role, resource in samples[0]:
        early, late = (
            round(statistics.median(sample[role, resource] for sample in segment), 1)
            for segment in (samples[segment_size : 2 * segment_size], samples[-segment_size:])
        )
        measurements[f"{role}, {resource}"] = f"{early:g} -> {late:g}"
        is_stable &= late - early <= _TOLERANCES[resource]
    return measurements, is_stable
