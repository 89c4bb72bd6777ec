"""Estimates the cost of a step from a sample of each source's blocks, weighted by the order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import grpc
import numpy as np

from feedline.cli.output import ProgressCallback
from feedline.cli.session import TIMEOUT_SECONDS, CommandSession
from feedline.client.prefetch.manifest_fetcher import ManifestFetcher
from feedline.client.prefetch.step_planner import StepPlanner
from feedline.cluster.rpc_errors import describe_rpc_error
from feedline.common import hashing
from feedline.ordering.block_index import ComputedBlock
from feedline.ordering.windows import BlockDescriptor, BlockId, SourcePartition
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import PipelineError, WorkerError, from_failure

_MAX_SAMPLES_PER_GROUP, _SIMULATED_STEPS = 6, 1000
# The RPC overhead of measuring a block, however cheap the block is.
_MIN_MEASUREMENT_SECONDS = 0.01

_GroupIterator = Iterator[tuple[int, range]]  # An epoch, and the block indices of one group.


@dataclass
class Cost:
    """The rows, wire bytes and core seconds by operator of a block, a sample or a step."""

    row_count: float = 0
    byte_count: float = 0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add_scaled(self, other: Cost, weight: float) -> None:
        """Adds `weight` times `other` to this cost."""
        self.row_count += weight * other.row_count
        self.byte_count += weight * other.byte_count
        for operator, seconds in other.seconds.items():
            self.seconds[operator] += weight * seconds


def measure_step_cost(
    session: CommandSession, seconds: float, report_progress: ProgressCallback
) -> tuple[Cost, int]:
    """Computes and fetches sample blocks, and scales their cost to one step.

    Args:
        session: A session on an embedded worker with one compute process and no other job.
        seconds: The worker time to use. The first half is a warm-up.
        report_progress: Called with a description of the current phase.

    Returns:
        The mean cost of a step, and the number of blocks that were measured.

    Raises:
        PipelineError: A block fails, or the sample yields no rows or no batch.
        WorkerError: An RPC to the worker fails.
    """
    groups = [_iterate_groups(partition) for partition in session.plan.partitions]
    # Code that is JIT-compiled or fills a cache, as the tokenizer does, is slower at first.
    _measure_sources(
        session, groups, seconds / 2, lambda share: report_progress(f"Warming up: {share:.0%}")
    )
    source_costs, manifests = _measure_sources(
        session, groups, seconds / 2, lambda share: report_progress(f"Measuring: {share:.0%}")
    )
    if not any(cost.row_count for cost in source_costs):
        raise PipelineError("The measured blocks have no rows. Check filters, or raise --seconds.")
    step_cost = Cost()
    for source, row_count in _estimate_rows_per_step(session, manifests).items():
        step_cost.add_scaled(source_costs[source], row_count / source_costs[source].row_count)
    return step_cost, sum(map(len, manifests))


def _measure_sources(
    session: CommandSession,
    groups: list[_GroupIterator],
    seconds: float,
    report_fraction: Callable[[float], None],
) -> tuple[list[Cost], list[list[pb.Manifest]]]:
    """Measures one group per source, round-robin, until the worker has used `seconds`."""
    source_costs = [Cost() for _ in groups]
    manifests: list[list[pb.Manifest]] = [[] for _ in groups]
    has_blocks = any(partition.block_count for partition in session.plan.partitions)
    elapsed_seconds = 0.0
    while has_blocks and elapsed_seconds < seconds:
        for source, source_groups in enumerate(groups):
            epoch, group = next(source_groups, (0, range(0)))
            for block_index, weight in _sample_blocks(group):
                report_fraction(min(elapsed_seconds / seconds, 0.99))
                manifest, cost = _measure_block(session, BlockId(source, epoch, block_index))
                manifests[source].append(manifest)
                source_costs[source].add_scaled(cost, weight)
                elapsed_seconds += max(sum(cost.seconds.values()), _MIN_MEASUREMENT_SECONDS)
    return source_costs, manifests


def _iterate_groups(partition: SourcePartition) -> _GroupIterator:
    """Yields the groups of each epoch in random order, because the data may be sorted.

    Group 0 comes last, because opening the pipeline has already decoded it.
    """
    if not partition.block_count:
        return
    starts = [0, *itertools.accumulate(partition.list_group_sizes())]
    for epoch in itertools.count():
        for group in [*(1 + hashing.make_permutation(epoch, len(starts) - 2)).tolist(), 0]:
            yield epoch, range(starts[group], starts[group + 1])


def _sample_blocks(group: range) -> list[tuple[int, float]]:
    """Returns block indices of `group`, each with the number of blocks that it represents.

    The first block represents only itself, because it may decode a file for the whole group.
    """
    first, remaining = group[:1], group[1:]
    sample = remaining[:: max(1, math.ceil(len(remaining) / (_MAX_SAMPLES_PER_GROUP - 1)))]
    return [(index, 1.0) for index in first] + [
        (index, len(remaining) / len(sample)) for index in sample
    ]


def _measure_block(session: CommandSession, block_id: BlockId) -> tuple[pb.Manifest, Cost]:
    (worker,), job = session.worker_pool.workers, session.worker_pool.job
    prepare_request = pb.PrepareRequest(job=job, required=[block_id.to_proto()])

    def get_status() -> pb.StatusReply:
        return worker.stub.Status(pb.StatusRequest(), timeout=TIMEOUT_SECONDS)

    def fetch_block(max_rows: int | None) -> tuple[pb.Manifest, int, int]:
        """Returns the manifest, the block's row count and the bytes received."""
        manifests: Sequence[pb.Manifest] = ()
        while not manifests:  # The worker's block timeout ends this loop.
            manifests = worker.stub.Prepare(prepare_request, timeout=TIMEOUT_SECONDS).manifests
        if (manifest := manifests[0]).HasField("failure"):
            raise from_failure(manifest.failure)
        row_count = (
            sum(manifest.batch_row_counts) if session.plan.block_shapes else manifest.element_count
        )
        if not row_count:
            return manifest, 0, 0
        rows = np.arange(row_count, dtype="<u4")[:max_rows]
        fetch_request = pb.FetchRequest(job=job)
        fetch_request.blocks.add(block=manifest.block, digest=manifest.digest, rows=rows.tobytes())
        with worker.fetch(fetch_request, timeout=TIMEOUT_SECONDS) as frames:
            return manifest, row_count, sum(map(len, frames))

    try:
        before = get_status()
        manifest, row_count, byte_count = fetch_block(None)
        after = get_status()
        # A Loader requests many blocks per RPC, so the fixed cost of the RPCs is subtracted.
        fetch_block(1)
        before.front_cpu_seconds += get_status().front_cpu_seconds - after.front_cpu_seconds
    except grpc.RpcError as error:
        raise WorkerError(f"The embedded worker failed: {describe_rpc_error(error)}") from None
    return manifest, Cost(row_count, byte_count, _compute_operator_seconds(before, after))


def _compute_operator_seconds(before: pb.StatusReply, after: pb.StatusReply) -> dict[str, float]:
    """Counts time blocked on storage, which occupies a process, but not time in the run queue."""
    wall_seconds = {
        operator: seconds - before.operator_seconds.get(operator, 0)
        for operator, seconds in after.operator_seconds.items()
    }
    cpu_seconds, queue_seconds = (
        after.metrics[name] - before.metrics[name]
        for name in ("compute_cpu_seconds_total", "core_wait_seconds_total")
    )
    total_seconds = sum(wall_seconds.values())
    # Without storage waits, the operators ran for the same fraction of time as the whole process.
    running_seconds = (
        total_seconds * cpu_seconds / (cpu_seconds + queue_seconds) if cpu_seconds else 0
    )
    active_seconds = max(total_seconds - queue_seconds, running_seconds)
    operator_seconds = {
        operator: seconds * active_seconds / total_seconds
        for operator, seconds in wall_seconds.items()
    }
    front_seconds = max(after.front_cpu_seconds - before.front_cpu_seconds, 0)
    return {**operator_seconds, "send": max(cpu_seconds - active_seconds, 0) + front_seconds}


class _ReplayedManifests(ManifestFetcher):
    """Cycles through each source's measured `manifests`, so that steps are planned without RPCs."""

    def __init__(self, manifests: list[list[pb.Manifest]]) -> None:
        self._manifests = list(map(itertools.cycle, manifests))

    def has_manifests(self, descriptors: list[BlockDescriptor]) -> bool:
        return True

    def advance_lookahead(self, windows: Iterable[list[BlockDescriptor]]) -> None:
        pass

    def get_blocks(
        self, descriptors: list[BlockDescriptor], timeout: float | None = None
    ) -> list[ComputedBlock]:
        return [
            ComputedBlock(descriptor, next(self._manifests[descriptor.id.source]))
            for descriptor in descriptors
        ]


def _estimate_rows_per_step(
    session: CommandSession, manifests: list[list[pb.Manifest]]
) -> dict[int, float]:
    """Returns the mean number of rows that a step takes from each source, by source index."""
    cursor = session.plan.order.make_start_cursor()
    planner = StepPlanner(session.batching, cursor, _ReplayedManifests(manifests))
    row_counts: dict[int, int] = defaultdict(int)
    step_count = 0
    while step_count < _SIMULATED_STEPS and len(refs := planner.plan_next_step(may_wait=True).refs):
        step_count += 1
        for block, rows, _ in planner.block_index.group_by_block(refs):
            row_counts[block.descriptor.id.source] += len(rows)
        planner.block_index.release()
    if not step_count:
        raise PipelineError("The pipeline yields no batch. Check its take and its drop_last.")
    return {source: row_count / step_count for source, row_count in row_counts.items()}
