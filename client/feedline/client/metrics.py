"""Exports a loader's totals to Prometheus, and reports its progress to a worker periodically.

Both only read the totals, from other threads, so they add no work to `next()`.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline.client.stats import StatsCollector
from feedline.common import hashing
from feedline.common.metrics import REPORT_SECONDS, LabelLimiter
from feedline.protocol import feedline_pb2 as pb

_PREFIX = "feedline_client_"
_COUNTER_DESCRIPTIONS = {  # By field name in Stats.
    "wait_seconds": "Time that the trainer waited for data.",
    "batches": "Batches returned to the trainer.",
    "rows": "Valid rows of those global batches.",
    "padding_rows": "Padding rows of those global batches.",
    "fetched_rows": "Rows that this host received.",
    "fetched_bytes": "Bytes that this host received.",
    "fetched_tokens": "Tokens in the packed or bucketed fields of those rows.",
    "padding_tokens": "Padding in those fields.",
    "failovers": "Times that a worker became unavailable.",
}

_Totals = Counter[tuple[str, ...]]  # By a counter's name and its label values.


class _ProcessMetrics(Collector):
    """Sums all loaders of the process. Closed ones still count, so that counters are monotonic."""

    def __init__(self) -> None:
        # Reentrant, because the garbage collector can close a loader during a scrape.
        self._lock = threading.RLock()
        self._open_collectors: set[StatsCollector] = set()
        self._closed_totals: _Totals = Counter()
        self._limit_pipeline_label, self._limit_reason_label = LabelLimiter(), LabelLimiter()

    def add_loader(self, collector: StatsCollector) -> None:
        """Includes the current totals of `collector` in every scrape."""
        with self._lock:
            self._open_collectors.add(collector)

    def remove_loader(self, collector: StatsCollector) -> None:
        """Retains the final totals of `collector`, and releases it."""
        with self._lock:
            self._open_collectors.remove(collector)
            self._closed_totals.update(self._read_totals(collector))

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            collectors, totals = list(self._open_collectors), self._closed_totals.copy()
            for collector in collectors:
                totals.update(self._read_totals(collector))
        families = {
            name: CounterMetricFamily(_PREFIX + name, description, labels=["pipeline"])
            for name, description in _COUNTER_DESCRIPTIONS.items()
        }
        families["dropped"] = CounterMetricFamily(
            _PREFIX + "dropped", "What the stream dropped so far.", labels=["pipeline", "reason"]
        )
        for (name, *labels), value in totals.items():
            families[name].add_metric(labels, value)
        yield from families.values()

    def _read_totals(self, collector: StatsCollector) -> _Totals:
        stats = collector.get_stats()
        pipeline = self._limit_pipeline_label(collector.worker_pool.job.pipeline)
        totals: _Totals = Counter(
            {(name, pipeline): getattr(stats, name) for name in _COUNTER_DESCRIPTIONS}
        )
        for reason, count in stats.dropped.items():
            totals["dropped", pipeline, self._limit_reason_label(reason)] += count
        return totals


_PROCESS_METRICS = _ProcessMetrics()
REGISTRY.register(_PROCESS_METRICS)


@contextmanager
def publish_metrics(collector: StatsCollector) -> Iterator[None]:
    """Exports the totals of `collector`, and reports them to a worker until the context exits."""
    stop_event = threading.Event()
    thread = threading.Thread(
        target=_report_progress, args=[collector, stop_event], name="feedline-report", daemon=True
    )
    _PROCESS_METRICS.add_loader(collector)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        if thread is not threading.current_thread():
            thread.join(1)
        _PROCESS_METRICS.remove_loader(collector)


def _report_progress(collector: StatsCollector, stop_event: threading.Event) -> None:
    """Sends the wait time, which only the trainer knows, for `top` and the autoscaler to read."""
    worker_pool, call = collector.worker_pool, None
    previous_time, previous_stats = time.monotonic(), collector.get_stats()
    while not stop_event.wait(REPORT_SECONDS):
        now, stats = time.monotonic(), collector.get_stats()
        progress = pb.Progress(
            job=worker_pool.job,
            step=stats.batches + collector.step_offset,
            interval_seconds=now - previous_time,
            wait_seconds=stats.wait_seconds - previous_stats.wait_seconds,
            batch_count=stats.batches - previous_stats.batches,
        )
        previous_time, previous_stats = now, stats
        # Rendezvous hashing spreads the loaders over the workers, and keeps each on one.
        recipient = max(
            (worker for worker in worker_pool.workers if worker.unavailable_reason is None),
            key=lambda worker: hashing.hash_values(worker_pool.job.loader, worker.address),
            default=None,
        )
        if recipient is not None:
            with suppress(ValueError):  # Its channel was closed concurrently.
                call = recipient.stub.Report.future(progress, timeout=REPORT_SECONDS)
    del call  # The reference was needed because gRPC cancels a call when it is garbage collected.
