"""How much of an accelerator's time goes to waiting for batches. It needs a GPU or a TPU.

A step reads every value of its batch, and then multiplies matrices for a set time. The same step
on a batch that is already on the device gives the baseline.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import isolation
from benchmarks.standalone import pipelines
from benchmarks.systems.in_feedline import start_worker
from feedline.client import Loader

# By name: a function of pipelines.py, the batch size, and a batch count above the prefetch depth.
WORKLOADS = {"tokens": ("packed_documents", 256, 256), "images": ("pixels", 128, 32)}
STEP_SECONDS = (0.05, 0.02)
WARMUP_SECONDS, SECONDS, RUN_COUNT = 1, 2, 3
_MATRIX_WIDTH, _COMPARED_BATCH_COUNT = 8192, 8


def generate_rows(*names: str) -> Iterator[list[str]]:
    """Yields the header, and the rows of the workloads in `names` (default: all)."""
    yield ["Batch", "Step", "Loss is read", "Remote", "Embedded", "NumPy and device_put"]
    for name in names or WORKLOADS:
        yield from isolation.call_in_subprocess(measure_workload, name, timeout=900)


def measure_workload(name: str) -> list[list[str]]:
    """Returns the table rows of the workload `name`."""
    import jax

    if jax.default_backend() == "cpu":
        raise SystemExit("JAX finds no accelerator here.")
    function, batch_size, discard_count = WORKLOADS[name]
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data"))
    pipeline = getattr(pipelines, function)()
    with (
        start_worker("standalone.pipelines") as connect,
        Loader(pipeline, batch_size=batch_size, sharding=sharding) as embedded,
    ):
        remote = connect(function, batch_size=batch_size, sharding=sharding)
        numpy_loader = connect(function, batch_size=batch_size)
        for _ in range(_COMPARED_BATCH_COUNT):
            expected = next(numpy_loader)
            for batch in (next(remote), next(embedded)):
                jax.tree.map(np.testing.assert_array_equal, batch, expected)
        streams = [
            itertools.repeat(batch),
            remote,
            embedded,
            (jax.device_put(item, sharding) for item in numpy_loader),
        ]
        label = f"{name}, {sum(leaf.nbytes for leaf in batch.values()) / 1e6:.0f} MB"
        rows = []
        for seconds, reads_loss in itertools.product(STEP_SECONDS, (True, False)):
            step = _make_step(seconds, batch)
            times = [
                [
                    _time_step(step, _discard_prefetched(item, discard_count), reads_loss)
                    for item in streams
                ]
                for _ in range(RUN_COUNT)
            ]
            # Each run has its own baseline, as the device's clock rate varies with its temperature.
            idle = [
                statistics.median(1 - run[0] / run[index] for run in times) for index in (1, 2, 3)
            ]
            baseline = f"{1e3 * statistics.median(run[0] for run in times):.0f} ms"
            loss_timing = "at once" if reads_loss else "a step later"
            rows.append([label, baseline, loss_timing, *(f"{fraction:.1%}" for fraction in idle)])
    return rows


def _make_step(seconds: float, batch: dict) -> Callable:
    import jax
    import jax.numpy as jnp

    # Zeros draw little power. At its power limit a device would offset pauses by a higher clock.
    weights = jnp.zeros((_MATRIX_WIDTH, _MATRIX_WIDTH), jnp.bfloat16)

    @functools.partial(jax.jit, static_argnums=0)
    def step(layer_count: int, weights, batch: dict):
        x = weights * sum(leaf.sum(dtype=weights.dtype) for leaf in batch.values())
        for _ in range(layer_count):
            x = x @ weights
        return x.sum()

    layer_seconds = (
        _time_step(functools.partial(step, 16, weights), itertools.repeat(batch), True) / 16
    )
    return functools.partial(step, max(round(seconds / layer_seconds), 1), weights)


def _discard_prefetched(batches: Iterator[dict], count: int) -> Iterator[dict]:
    """Discards batches prefetched while other streams ran, which would hide a slow loader."""
    for _ in range(count):
        next(batches)
    return batches


def _time_step(step: Callable, batches: Iterator[dict], reads_loss: bool) -> float:
    """Returns the mean seconds per step. Unless `reads_loss`, the loss is read a step later."""
    loss = step(next(batches)).block_until_ready()
    for seconds in (WARMUP_SECONDS, SECONDS):
        step_count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            previous_loss, loss = loss, step(next(batches))
            float(loss if reads_loss else previous_loss)
            step_count += 1
    loss.block_until_ready()
    return elapsed / step_count
