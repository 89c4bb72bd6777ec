"""Every operator and reader through every interface, briefly. It is for finding slow paths."""

import functools
import sys
import time
from collections.abc import Iterator

from benchmarks import corpus, isolation, report
from benchmarks.case import DATA_DIRECTORY
from benchmarks.readers.data import BenchmarkFiles
from benchmarks.standalone import pipelines
from benchmarks.systems.in_feedline import start_worker
from feedline.client import Loader

BATCH_SIZES = {"tiny": 256, "large": 8}
WARMUP_SECONDS, SECONDS = 0.3, 0.5


def generate_rows(*names: str) -> Iterator[list[str]]:
    """Yields the header, and the rows of the operators and readers in `names` (default: all)."""
    yield ["Rows a second", "In-process", "Embedded", "Embedded, JAX", "Remote", "Remote, JAX"]
    data = BenchmarkFiles(
        corpus.fetch_debian_docs(DATA_DIRECTORY / "debian"), DATA_DIRECTORY / "readers-debian"
    )
    for name in names or [*pipelines.OPERATORS, *pipelines.SOURCES]:
        if name in pipelines.SOURCES:
            runs = {name: ("reader", {"name": name, "paths": data.prepare_shards(name)}, 256)}
        else:
            runs = {
                f"{name}, {size}": ("operator", {"name": name, "size": size}, batch_size)
                for size, batch_size in BATCH_SIZES.items()
            }
        for label, run in runs.items():
            row = [label, *isolation.call_in_subprocess(measure_interfaces, *run, timeout=300)]
            print(*row, file=sys.stderr, flush=True)
            yield row


def measure_interfaces(function: str, args: dict, batch_size: int) -> list[str]:
    """Returns the rate of the pipeline `function` with `args` and `batch_size`, per interface."""
    import jax

    pipeline = getattr(pipelines, function)(**args)
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    rates = [_measure_rate(iter(pipeline), 1)]
    with start_worker("standalone.pipelines") as connect:
        remote = functools.partial(connect, function, args=args)
        for make_loader in (functools.partial(Loader, pipeline), remote):
            with make_loader(batch_size=batch_size) as loader:
                rates.append(_measure_rate(loader, batch_size))
                is_numeric = all(
                    spec.dtype != object for spec in jax.tree.leaves(loader.element_spec)
                )
            if not is_numeric:  # Text and ragged rows cannot go to a device.
                rates.append("")
                continue
            with make_loader(batch_size=batch_size, sharding=sharding) as loader:
                rates.append(_measure_rate(loader, batch_size))
    return rates


def _measure_rate(stream, rows_per_item: int) -> str:
    next(stream)
    for seconds in (WARMUP_SECONDS, SECONDS):
        row_count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            next(stream)
            row_count += rows_per_item
    return report.format_si(row_count / elapsed)
