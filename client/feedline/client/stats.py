"""A loader's counters."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from feedline.cluster.worker_pool import WorkerPool
from feedline.common.metrics import Stopwatch
from feedline.protocol.schema import Schema, Slot
from feedline.protocol.slots import get_values


@dataclass
class Stats:
    """Totals since the Loader was opened.

    Attributes:
        batches: Batches returned to the caller. Skipped and prefetched batches do not count.
        rows: Valid rows of those global batches.
        padding_rows: The remaining rows of those global, physical batches.
        wait_seconds: How long `next()` has waited for data.
        dropped: What the pipeline or `drop_last` dropped, by reason. Equal on all hosts.
        fetched_rows: Rows that this host has received, including prefetched ones.
        fetched_bytes: The size of those rows on the wire.
        fetched_tokens: Tokens in the packed or bucketed fields of those rows.
        padding_tokens: Padding positions in those fields.
        failovers: How often a worker became unavailable to this host.
    """

    batches: int = 0
    rows: int = 0
    padding_rows: int = 0
    wait_seconds: float = 0
    dropped: dict[str, int] = field(default_factory=dict)
    fetched_rows: int = 0
    fetched_bytes: int = 0
    fetched_tokens: int = 0
    padding_tokens: int = 0
    failovers: int = 0


class StatsCollector:
    """The running totals of the loader that uses `worker_pool`.

    Any thread may read them, and they outlive the loader.
    """

    def __init__(self, worker_pool: WorkerPool) -> None:
        self.worker_pool = worker_pool
        self.stats = Stats()
        self.wait_stopwatch = Stopwatch()
        self.step_offset = 0  # The loader's step minus `stats.batches`.

    def get_stats(self) -> Stats:
        """Returns a snapshot, which includes a wait that is still in progress."""
        return replace(
            self.stats,
            dropped=self.stats.dropped.copy(),
            wait_seconds=self.wait_stopwatch.get_seconds(),
            failovers=self.worker_pool.failover_count,
        )


def count_tokens(stats: Stats, schema: Schema, slots: Sequence[Slot], bucket_capacity: int) -> None:
    """Adds the tokens and the padding of fetched rows to `stats`.

    Args:
        stats: The totals to update.
        schema: The fields of the rows.
        slots: The stored arrays of the rows.
        bucket_capacity: The sum of the rows' bucket widths, or 0 if they are not bucketed.
    """
    packed_widths = {leaf.slots[0]: leaf.shape[0] for leaf in schema if "segmentation" in leaf.kind}
    bucketed_slots = {leaf.slots[0] for leaf in schema if leaf.kind == "ragged" and bucket_capacity}
    for index in packed_widths.keys() | bucketed_slots:
        values = get_values(slots[index])
        if index in packed_widths:  # The values are the segment lengths of each row.
            token_count, capacity = int(values.sum()), len(values) * packed_widths[index]
        else:
            token_count, capacity = len(values), bucket_capacity
        stats.fetched_tokens += token_count
        stats.padding_tokens += max(capacity - token_count, 0)
