"""A worker's Prometheus metrics, and its status for `feedline top`, kept in the front process."""

import asyncio
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline.common.metrics import REPORT_SECONDS, LabelLimiter, Stopwatch
from feedline.common.redaction import redact_secrets
from feedline.protocol import feedline_pb2 as pb

_PREFIX = "feedline_worker_"
_MAX_LOADERS = 4096
# A loader's arguments are redacted before they are truncated, which might split a password.
_MAX_REDACTED_CHARACTERS = 16384
# A loader's rates are averaged over this many reports, since a step may last longer than one.
_AVERAGED_REPORTS = 5


class Metrics:
    """A worker's counters. The event loop updates them, and the metrics server's thread reads them.

    Args:
        pipelines: The names of the served pipelines. Reports for other names are ignored.
        get_pids: Returns the IDs of the compute processes.

    Attributes:
        registry: The Prometheus registry to serve.
        busy_stopwatch: Runs once for each call that is computing blocks.
        sent_rows: Counts the rows sent to hosts.
        sent_bytes: Counts their bytes.
    """

    def __init__(self, pipelines: Iterable[str], get_pids: Callable[[], list[int]]) -> None:
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self.busy_stopwatch = Stopwatch()
        self.registry.register(_ComputeTimeCollector(self.busy_stopwatch, get_pids))
        self._trainer_wait_seconds = self._add_counter(
            "trainer_wait_seconds", "Time that reporting hosts waited for data.", "pipeline"
        )
        self._trainer_seconds = self._add_counter(
            "trainer_seconds", "Time that their reports cover.", "pipeline"
        )
        self._pipelines = set(pipelines)
        for pipeline in self._pipelines:
            self._trainer_wait_seconds.labels(pipeline)
            self._trainer_seconds.labels(pipeline)
        self._blocks = self._add_counter("blocks", "Blocks computed, by outcome.", "outcome")
        for outcome in ("ok", *map(str.lower, pb.Failure.Kind.keys())):
            self._blocks.labels(outcome)
        self._recomputed_blocks = self._add_counter(
            "recomputed_blocks", "Blocks that a host came to fetch, and that were not held."
        )
        self._compute_seconds = self._add_counter(
            "compute_seconds", "Compute time, by operator.", "operator"
        )
        self._drops = self._add_counter("dropped", "Rows dropped in computed blocks.", "reason")
        self.sent_rows = self._add_counter("sent_rows", "Rows sent to hosts.")
        self.sent_bytes = self._add_counter("sent_bytes", "Bytes of rows sent to hosts.")
        self._operator_labels, self._reason_labels = LabelLimiter(), LabelLimiter()
        self._counted_futures: WeakSet[asyncio.Future[Any]] = WeakSet()
        # By loader, least recently seen first: the time of its last report, and its latest reports.
        self._loaders: OrderedDict[str, tuple[float, deque[pb.Progress]]] = OrderedDict()

    def add_gauge(self, name: str, description: str, get_value: Callable[[], float]) -> None:
        """Registers the gauge `name` with `description`. Any thread may call `get_value`."""
        prometheus.Gauge(_PREFIX + name, description, registry=self.registry).set_function(
            get_value
        )

    def record_block(self, manifest: pb.Manifest, seconds: dict[str, float]) -> None:
        """Counts a computed block, the drops in its `manifest`, and its `seconds` by operator."""
        self._blocks.labels("ok").inc()
        for operator, elapsed_seconds in seconds.items():
            self._compute_seconds.labels(self._operator_labels(operator)).inc(elapsed_seconds)
        for reason, count in manifest.drops.items():
            self._drops.labels(self._reason_labels(reason)).inc(count)

    def record_failure(self, failure: pb.Failure) -> None:
        """Counts a block that ended in `failure`."""
        self._blocks.labels(pb.Failure.Kind.Name(failure.kind).lower()).inc()

    def track_fetch(self, futures: Iterable[asyncio.Future[Any]]) -> None:
        """Counts each pending one of a fetch's block `futures` as a recomputed block, once.

        The host already has the blocks' manifests, so they were computed before.
        """
        for future in futures:
            if not future.done() and future not in self._counted_futures:
                self._counted_futures.add(future)
                self._recomputed_blocks.inc()

    def record_progress(self, progress: pb.Progress) -> None:
        """Records a loader's `progress`, unless its times are invalid or its pipeline unknown."""
        job, seconds = progress.job, progress.interval_seconds
        is_valid = 0 < seconds < 3600 and progress.wait_seconds >= 0
        if not is_valid or job.pipeline not in self._pipelines:
            return
        wait_seconds = min(progress.wait_seconds, seconds)
        self._trainer_wait_seconds.labels(job.pipeline).inc(wait_seconds)
        self._trainer_seconds.labels(job.pipeline).inc(seconds)
        job = pb.Job(
            pipeline=job.pipeline,
            args=redact_secrets(job.args[:_MAX_REDACTED_CHARACTERS])[:200],
            version=job.version[:64],
            loader=job.loader[:64],
        )
        _, reports = self._loaders.pop(
            job.loader, (0, deque[pb.Progress](maxlen=_AVERAGED_REPORTS))
        )
        reports.append(
            pb.Progress(
                job=job,
                step=progress.step,
                interval_seconds=seconds,
                wait_seconds=wait_seconds,
                batch_count=min(progress.batch_count, 1 << 32),
            )
        )
        self._loaders[job.loader] = time.monotonic(), reports
        if len(self._loaders) > _MAX_LOADERS:
            self._loaders.popitem(last=False)

    def get_status(self) -> pb.StatusReply:
        """Returns the unlabeled metrics, the time by operator, and active loaders' progress."""
        reply = pb.StatusReply(front_cpu_seconds=time.process_time())
        for family in self.registry.collect():
            for name, labels, value, *_ in family.samples:
                if "operator" in labels:
                    reply.operator_seconds[labels["operator"]] = value
                elif name.startswith(_PREFIX) and not labels:
                    reply.metrics[name.removeprefix(_PREFIX)] = value
        for last_seen, reports in self._loaders.values():
            if time.monotonic() - last_seen < 3 * REPORT_SECONDS:
                reply.loaders.add(
                    job=reports[-1].job,
                    step=reports[-1].step,
                    interval_seconds=sum(report.interval_seconds for report in reports),
                    wait_seconds=sum(report.wait_seconds for report in reports),
                    batch_count=sum(report.batch_count for report in reports),
                )
        return reply

    def _add_counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(_PREFIX + name, description, labels, registry=self.registry)


class _ComputeTimeCollector(Collector):
    """The compute processes' busy, CPU and run-queue time. Only Linux reports the last two."""

    def __init__(self, busy_stopwatch: Stopwatch, get_pids: Callable[[], list[int]]) -> None:
        self._busy_stopwatch, self._get_pids = busy_stopwatch, get_pids
        self._lock = threading.Lock()
        # Processes restart, so the totals are sums of increments since each one's last sample.
        self._last_samples: dict[int, tuple[int, int]] = {}
        self._cpu_ns = self._run_queue_ns = 0

    def collect(self) -> Iterator[Metric]:
        description = "Time that compute processes have had a block to work on."
        yield CounterMetricFamily(
            _PREFIX + "busy_seconds", description, self._busy_stopwatch.get_seconds()
        )
        with self._lock:
            self._last_samples = {pid: self._sample_process(pid) for pid in self._get_pids()}
            cpu_seconds, run_queue_seconds = self._cpu_ns / 1e9, self._run_queue_ns / 1e9
        description = "CPU time of the compute processes' main threads."
        yield CounterMetricFamily(_PREFIX + "compute_cpu_seconds", description, cpu_seconds)
        description = "Time that they could have run, but had no core."
        yield CounterMetricFamily(_PREFIX + "core_wait_seconds", description, run_queue_seconds)

    def _sample_process(self, pid: int) -> tuple[int, int]:
        cpu_ns, run_queue_ns = previous = self._last_samples.get(pid, (0, 0))
        with suppress(OSError, ValueError):
            cpu_ns, run_queue_ns = map(int, Path(f"/proc/{pid}/schedstat").read_text().split()[:2])
        self._cpu_ns += max(cpu_ns - previous[0], 0)
        self._run_queue_ns += max(run_queue_ns - previous[1], 0)
        return cpu_ns, run_queue_ns
