"""The waits of a trainer with a 50 ms step that consumes 80% of the loader's capacity."""

import time
from collections.abc import Iterator

import numpy as np

from benchmarks import isolation, runner, timing
from benchmarks.cases import CASES
from benchmarks.systems.in_feedline import start_worker

STEP_SECONDS, LOAD_FRACTION = 0.05, 0.8
CAPACITY_SECONDS, SECONDS = 3, 15
WORKLOADS = {
    "text": ("sentencepiece", "feedline", "remote"),
    "gzip": ("sentencepiece", "feedline-gzip", "remote"),
    "ids": ("ids", "feedline", "remote"),
    "ids-jax": ("ids", "feedline", "jax"),
    "images": ("images", "feedline", "remote"),
}


def generate_rows(*names: str) -> Iterator[list[str]]:
    """Yields the header, and the rows of the workloads in `names` (default: all)."""
    yield ["Work", "Rows a batch", "Waiting", "next(), median µs", "99th percentile"]
    for name in names or WORKLOADS:
        case, system, _ = WORKLOADS[name]
        (pattern,) = runner.prepare_patterns(CASES[case], [system], once=False).values()
        batch_size, wait_fraction, *delays = isolation.call_in_subprocess(
            measure_waits, name, pattern, timeout=300
        )
        yield [
            name,
            f"{batch_size:,}",
            f"{wait_fraction:.2%}",
            *(f"{1e6 * delay:.0f}" for delay in delays),
        ]


def measure_waits(name: str, pattern: str) -> list[float]:
    """Measures the workload `name` on the files of `pattern`.

    Returns:
        The batch size, the fraction of time spent in next(), and the median and 99th percentile of
        the seconds in next() when a batch was ready.
    """
    case, system, interface = WORKLOADS[name]
    entry = timing.find_entry(case, system)
    args = {**entry.args, "pattern": pattern, "once": False}
    module, function = args.pop("pipeline").split(":")
    batch_size, settings = args.pop("batch_size"), {"args": args}
    del args["interface"]
    if interface == "jax":
        import jax

        settings["sharding"] = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    with start_worker(module) as connect:
        # Capacity depends on the batch size, so it is measured again near the final size.
        for warmup in (entry.warmup, 2):
            with connect(function, batch_size=batch_size, **settings) as loader:
                _run_steps(loader, warmup, 0)
                started = time.perf_counter()
                step_count = len(_run_steps(loader, CAPACITY_SECONDS, 0))
                rows_per_second = batch_size * step_count / (time.perf_counter() - started)
                batch_size = int(LOAD_FRACTION * STEP_SECONDS * rows_per_second)
        with connect(function, batch_size=batch_size, **settings) as loader:
            _run_steps(loader, 3, STEP_SECONDS)
            delays, waited = np.array(_run_steps(loader, SECONDS, STEP_SECONDS)).T
    return [batch_size, delays.sum() / SECONDS, *np.percentile(delays[waited == 0], [50, 99])]


def _run_steps(loader, seconds: float, step_seconds: float) -> list[tuple[float, float]]:
    """Returns, per step, the seconds in next(), and the part spent waiting for a batch."""
    batch, steps = next(loader), []
    deadline, waited = time.perf_counter() + seconds, loader.stats().wait_seconds
    while (started := time.perf_counter()) < deadline:
        next_batch = next(loader)
        delay, total = time.perf_counter() - started, loader.stats().wait_seconds
        steps.append((delay, total - waited))
        batch, waited = next_batch, total
        time.sleep(step_seconds)
    del batch  # As in training, each was held during its step.
    return steps
