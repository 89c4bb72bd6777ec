"""The chart's KEDA settings on real workers: `python -m benchmarks.autoscale`, after scripts/tools.

A real Prometheus evaluates the chart's query, and the HPA's formula, implemented below, starts and
drains workers under a running trainer. The chart's durations are divided by ten. Records cost sleep
time rather than CPU time, so that one small machine can run many workers. The run fails unless the
worker count converges to what each demand requires.
"""

import math
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

from feedline import pipeline as fp
from feedline.client import Loader
from tests.support.external_tools import render_chart, run_prometheus

SPEEDUP, SYNC_SECONDS, TOLERANCE = 10, 15, 0.1
BATCH_SIZE, ROW_SECONDS, ROW_BYTES = 3, 0.02, 24 << 10
# Each phase's duration in seconds, and the trainer's demand in workers.
PHASES = [(150, 2.4), (110, 0.9)]
DNS_NAME, HOSTS = "loaders.test", [f"127.0.70.{index}" for index in range(1, 9)]


def make_slow_row(index: int) -> dict:
    """Returns a row of zeros for any `index`, after sleeping for ROW_SECONDS."""
    time.sleep(ROW_SECONDS)
    return {"x": np.zeros(ROW_BYTES, np.uint8)}


def rows() -> fp.Pipeline:
    """The served pipeline: endless rows that each cost ROW_SECONDS."""
    return fp.range(10**6, block_size=BATCH_SIZE).map(make_slow_row).shuffle().repeat()


class Hpa:
    """Kubernetes' rule for a metric with an AverageValue target, and policies in percent."""

    def __init__(self, spec: dict) -> None:
        behavior = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
        self._up, self._down = behavior["scaleUp"], behavior["scaleDown"]
        self._target = float(spec["triggers"][0]["metadata"]["threshold"])
        self._min_replicas, self._max_replicas = spec["minReplicaCount"], spec["maxReplicaCount"]
        self._history = [(0.0, self._min_replicas, self._min_replicas)]  # Time, current, desired.

    def compute_replicas(self, now: float, replicas: int, value: float) -> int:
        """Returns the new replica count at time `now`, from `replicas` and the metric `value`."""
        is_within_tolerance = abs(value / (self._target * replicas) - 1) <= TOLERANCE
        self._history.append(
            (now, replicas, replicas if is_within_tolerance else math.ceil(value / self._target))
        )

        def list_recent_entries(seconds: float) -> list[tuple[float, int, int]]:
            return [entry for entry in self._history if entry[0] > now - seconds]

        def compute_limit(rules: dict, sign: int) -> float:
            (policy,) = rules["policies"]
            start_replicas = list_recent_entries(policy["periodSeconds"])[0][1]
            return start_replicas * (1 + sign * policy["value"] / 100)

        up = min(
            desired for *_, desired in list_recent_entries(self._up["stabilizationWindowSeconds"])
        )
        down = max(
            desired for *_, desired in list_recent_entries(self._down["stabilizationWindowSeconds"])
        )
        if up > replicas:
            return max(replicas, min(up, math.ceil(compute_limit(self._up, 1)), self._max_replicas))
        if down < replicas:
            return min(replicas, max(down, int(compute_limit(self._down, -1)), self._min_replicas))
        return replicas


class Deployment:
    """Worker processes, and a DNS name that resolves to the ready ones. `stack` stops them."""

    def __init__(self, stack: ExitStack) -> None:
        self.workers: list[subprocess.Popen] = []
        self._stack, self._ready = stack, set[subprocess.Popen]()
        self._resolve = socket.getaddrinfo
        stack.enter_context(mock.patch("socket.getaddrinfo", self._getaddrinfo))

    def set_replicas(self, replicas: int) -> None:
        """Starts or terminates workers until there are `replicas` of them."""
        while len(self.workers) > replicas:
            self.workers.pop().terminate()
        while len(self.workers) < replicas:
            command = [sys.executable, "-m", "feedline.cli", "serve", __file__, "--processes=1"]
            command += [f"--host={HOSTS[len(self.workers)]}", "--metrics-port=9070"]
            worker = subprocess.Popen([*command, "--log-level=error"], stdout=subprocess.PIPE)
            self._stack.enter_context(worker)
            self._stack.callback(worker.terminate)
            self.workers.append(worker)
            threading.Thread(target=self._wait_until_ready, args=[worker], daemon=True).start()

    def _wait_until_ready(self, worker: subprocess.Popen) -> None:
        if worker.stdout.readline():
            self._ready.add(worker)

    def _getaddrinfo(self, host: str, *args: object, **options: object) -> list:
        ready = [
            address
            for address, worker in zip(HOSTS, self.workers, strict=False)
            if worker in self._ready
        ]
        hosts = ready if host == DNS_NAME else [host]
        return [result for address in hosts for result in self._resolve(address, *args, **options)]


class Trainer(threading.Thread):
    """Reads from `loader` at the rate of `demand` workers, until `demand` is 0."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(daemon=True)
        self.loader, self.demand = loader, PHASES[0][1]

    def run(self) -> None:
        while demand := self.demand:
            next(self.loader)
            time.sleep(BATCH_SIZE * ROW_SECONDS / demand)


def main() -> None:
    scaling = {"mode": "keda", "prometheus": "unused", "min": 1, "max": len(HOSTS)}
    spec = render_chart(autoscaling=scaling)["ScaledObject"]["spec"]
    trigger = spec["triggers"][0]["metadata"]
    query_text = trigger["query"].replace("[1m]", f"[{60 // SPEEDUP}s]")
    hpa, converged = Hpa(spec), True
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        deployment = Deployment(stack)
        deployment.set_replicas(1)
        query = stack.enter_context(
            run_prometheus(directory, [f"{host}:9070" for host in HOSTS], "1500ms")
        )
        # The default prefetch_bytes holds seconds of a real pipeline, but minutes of this one.
        loader = Loader(
            "rows", workers=f"{DNS_NAME}:7070", batch_size=BATCH_SIZE, prefetch_bytes=1 << 20
        )
        trainer, started = Trainer(stack.enter_context(loader)), time.monotonic()
        trainer.start()
        print("seconds  demand  signal  workers")
        for seconds, trainer.demand in PHASES:
            log, end = [], time.monotonic() + seconds
            while (now := time.monotonic()) < end:
                replicas = len(deployment.workers)
                for value in query(query_text):
                    deployment.set_replicas(
                        hpa.compute_replicas((now - started) * SPEEDUP, replicas, value)
                    )
                    if len(deployment.workers) != replicas or len(log) % 10 == 0:
                        row = f"{now - started:7.0f} {trainer.demand:7} {value:7.2f}"
                        print(f"{row} {len(deployment.workers):8}", flush=True)
                log.append((now, len(deployment.workers), loader.stats().wait_seconds))
                time.sleep(SYNC_SECONDS / SPEEDUP)
            converged &= report_convergence(
                np.array(log), math.ceil(trainer.demand / float(trigger["threshold"]))
            )
        trainer.demand = 0
        trainer.join()
    sys.exit(0 if converged else "The worker count did not converge.")


def report_convergence(log: np.ndarray, required_count: int) -> bool:
    """Prints a summary of `log`, and returns whether it converged to `required_count` workers.

    One overshoot is allowed. A second change of direction, or any change in the last third of the
    phase, is flapping. The rows of `log` are time, worker count and cumulative wait seconds.
    """
    directions = np.sign(np.diff(log[:, 1]))
    reversal_count = np.count_nonzero(np.diff(directions[directions != 0]))
    times, sizes, waits = log[len(log) * 2 // 3 :].T
    wait_fraction = (waits[-1] - waits[0]) / (times[-1] - times[0])
    print(
        f"{required_count} needed; {reversal_count} changes of direction; "
        f"in the last third, {sizes.min():.0f} to {sizes.max():.0f} workers, "
        f"and the trainer waited {wait_fraction:.1%} of the time"
    )
    return (
        reversal_count <= 1
        and required_count <= sizes.min() == sizes.max() <= required_count + 1
        and wait_fraction < 0.05
    )


if __name__ == "__main__":
    main()
