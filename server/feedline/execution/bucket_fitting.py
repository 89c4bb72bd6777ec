"""Chooses the widths of length buckets from a sample of the data.

A fixed geometric series would put most widths at lengths that few rows have.
"""

from dataclasses import replace

import numpy as np
from msgspec.structs import replace as with_fields

from feedline.core.interfaces import BlockContext
from feedline.execution.cached_chain import CachedChain
from feedline.execution.chain import OpenChain, Stage
from feedline.execution.program import Program
from feedline.ordering.buckets import Buckets
from feedline.ordering.nodes import Bucket, Order, Scan
from feedline.ordering.windows import BlockId
from feedline.protocol.columns import Array
from feedline.storage.scratch_cache import ScratchCache

_SAMPLE_ROWS, _SAMPLE_BLOCKS = 4096, 16

# Each Buckets without widths, and its copy with the fitted widths.
FittedBuckets = dict[Buckets, Buckets]


def _find_unfitted_buckets(program: Program) -> dict[Buckets, list[int]]:
    """Returns the buckets that have no widths yet, each with the indices of its sources."""
    sources_by_buckets: dict[Buckets, list[int]] = {}
    for node in program.order.walk():
        if isinstance(node, Bucket):
            scans = (descendant for descendant in node.walk() if isinstance(descendant, Scan))
            sources_by_buckets.setdefault(node.buckets, []).extend(
                source for scan in scans for source in scan.sources
            )
    for source, chain in enumerate(program.chains):
        for operator in chain.operators:
            if (buckets := operator.get_buckets()) is not None:
                sources_by_buckets.setdefault(buckets, []).append(source)
    return {
        buckets: sources for buckets, sources in sources_by_buckets.items() if not buckets.widths
    }


def requires_fitting(program: Program) -> bool:
    """Returns whether `program` has buckets without widths."""
    return bool(_find_unfitted_buckets(program))


def fit_widths(program: Program, scratch: ScratchCache) -> FittedBuckets:
    """Returns widths for the buckets of `program` that have none.

    It computes a few blocks with `scratch`, so a worker must call it in a compute process. Its
    errors are those of `OpenChain.compute`.
    """
    fitted = {}
    for buckets, sources in _find_unfitted_buckets(program).items():
        rows_per_source = -(-_SAMPLE_ROWS // len(sources))
        lengths = [
            length
            for source in sources
            for length in _sample_lengths(program.chains[source], source, scratch, rows_per_source)
        ]
        fitted[buckets] = with_fields(buckets, widths=_choose_widths(lengths, buckets))
    return fitted


def apply_widths(program: Program, fitted: FittedBuckets) -> Program:
    """Returns `program` with the widths in `fitted`, a result of `fit_widths`."""

    def apply_to_order(node: Order) -> Order:
        if isinstance(node, Bucket):
            node = with_fields(node, buckets=fitted.get(node.buckets, node.buckets))
        return node.map_inputs(apply_to_order)

    def apply_to_stage(stage: Stage) -> Stage:
        buckets = stage.operator.get_buckets()
        if buckets is None or buckets not in fitted:
            return stage
        return stage._replace(operator=stage.operator.replace_buckets(fitted[buckets]))

    def apply_to_chain(chain: OpenChain) -> OpenChain:
        return replace(chain, stages=tuple(map(apply_to_stage, chain.stages)))

    return Program(apply_to_order(program.order), tuple(map(apply_to_chain, program.chains)))


def _sample_lengths(
    chain: OpenChain, source: int, scratch: ScratchCache, min_rows: int
) -> list[int]:
    chain, block_count = _truncate_at_lengths(chain), chain.reader.partition.block_count
    # The blocks are far apart, in case the data is sorted by length.
    strata = [0, 8, 15, 4, 12, 2, 6, 10, 14, 1, 3, 5, 7, 9, 11, 13]
    lengths: list[int] = []
    for block_index in dict.fromkeys(
        stratum * block_count // _SAMPLE_BLOCKS for stratum in strata if block_count
    ):
        chain.compute(context := BlockContext(BlockId(source, 0, block_index), scratch))
        lengths += context.lengths
        if len(lengths) >= min_rows:
            break
    return lengths


def _truncate_at_lengths(chain: OpenChain) -> OpenChain:
    """Returns the first stages of `chain`, of which the last reports the lengths of its rows."""
    index, length_probe = max(
        (index, length_probe)
        for index, operator in enumerate(chain.operators)
        if (length_probe := operator.get_length_probe()) is not None
    )
    stages = (*chain.stages[:index], Stage(length_probe))
    if isinstance(chain, CachedChain) and chain.prefix_length <= index:
        return replace(chain, stages=stages)
    # Part of a cached prefix must not be stored as if it were all of it.
    return chain.without_cache(stages)


def _choose_widths(lengths: list[int], buckets: Buckets) -> tuple[int, ...]:
    """Returns the widths with minimal expected padding. The last is the limit, so all rows fit."""
    sample, step = np.sort([1, *lengths]), buckets.multiple_of
    # Only arithmetic that is exact or correctly rounded, so that all machines choose the same.
    candidates = [1]
    while candidates[-1] < buckets.limit:
        candidates.append(min(candidates[-1] + 1 + candidates[-1] // 64, buckets.limit))
    widths = np.unique(-(-np.array(candidates) // step) * step)
    # The rows per buffer that exceed each width. The sample has too few to estimate the tail.
    longer_rows: Array = len(sample) - np.searchsorted(sample, widths, "right")
    tail = np.square(np.square(np.minimum(sample[-1] / widths, 1)))
    longer_rows = np.maximum(longer_rows, tail) * buckets.buffer_size / len(sample)
    # Their last batch is filled with shorter rows, which are then padded to the same width.
    batch_sizes = np.array([buckets.get_row_count(width) for width in widths.tolist()])
    filler_rows = np.maximum(batch_sizes / 2, batch_sizes - longer_rows) * np.minimum(
        longer_rows, 1
    )
    wider_rows = np.round(np.minimum(longer_rows + filler_rows, buckets.buffer_size) * 1024).astype(
        np.int64
    )

    # cost[j] is the minimum padded size of a buffer up to width j, if j is chosen.
    cost, choices = widths * buckets.buffer_size * 1024, []
    transition_costs = (widths[None, :] - widths[:, None]) * wider_rows[:, None]
    transition_costs[np.tril_indices(len(widths), -1)] = np.iinfo(np.int64).max // 2
    for _ in range(buckets.max_shapes - 1):
        totals = cost[:, None] + transition_costs
        cost = totals.min(axis=0)
        choices.append(totals.argmin(axis=0))
    chosen = [len(widths) - 1]
    for choice in reversed(choices):
        chosen.append(int(choice[chosen[-1]]))
    return tuple(sorted({*widths[chosen].tolist()}))
