"""Random-access sources whose records are the rows of other random-access plans."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np

from feedline.common import hashing
from feedline.common.hashing import Indices
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Reorder, Requirements
from feedline.core.table import Column, concat_columns, take_rows
from feedline.execution.cached_chain import CachedChain
from feedline.ordering.nodes import Order
from feedline.planner.logical_plan import CompositeSource, fold_into_source
from feedline.planner.nested_programs import NestedPrograms
from feedline.protocol.columns import compute_offsets
from feedline.protocol.errors import PipelineError
from feedline.sources.base.random_access import RandomAccessReader, RandomAccessSource, Records


def is_random_access(tree: Order) -> bool:
    """Returns whether any row of `tree` can be computed from its index alone."""
    # A source that may skip records does not support a take, as its row i need not be record i.
    scan = fold_into_source(tree, Reorder("take", 0))
    return scan is not None and isinstance(scan.chains[0].source, RandomAccessSource)


class CompositeRecords(Records):
    """Records that are computed from the rows of `trees`, which all have random access.

    Raises:
        PipelineError: One of `trees` has a cache.
    """

    def __init__(self, trees: tuple[Order, ...]) -> None:
        self.inputs = NestedPrograms(trees)
        chains = [program.chains[0] for program in self.inputs.programs]
        if any(isinstance(chain, CachedChain) for chain in chains):
            raise PipelineError(
                "zip and sample read single rows of their inputs, and cache() stores whole blocks. "
                "Leave cache() out of these inputs, or combine them with mix."
            )
        self.readers = [cast(RandomAccessReader, chain.reader) for chain in chains]
        self.mtime_digest = self.inputs.digest_mtimes()

    def compute_digest(self) -> str:
        return digesting.digest_data(self.inputs.compute_fingerprint())

    def estimate_record_bytes(self) -> int | None:
        sizes = [reader.records.estimate_record_bytes() for reader in self.readers]
        return None if None in sizes or self.list_functions() else sum(filter(None, sizes))

    def list_functions(self) -> list[Any]:
        return self.inputs.list_functions()


class RandomAccessComposite(CompositeSource, RandomAccessSource):
    """A source whose `open_records` returns CompositeRecords."""

    def open(self, requirements: Requirements) -> RandomAccessReader:
        reader = super().open(requirements)
        reader.nested_upstreams = cast(CompositeRecords, reader.records).inputs.upstreams
        return reader


@dataclass(frozen=True)
class Sample(RandomAccessComposite):
    """A new random subset of each input in each epoch.

    Attributes:
        names: The name of each input.
        trees: The plan of each input.
        fractions: The fraction of each input's rows that an epoch has.
        caps: The maximum row count of each input in an epoch.
        total: The maximum row count of an epoch.
        seed: The seed of the subsets.
    """

    is_mixture = True
    names: tuple[str, ...]
    trees: tuple[Order, ...]
    fractions: tuple[Fraction, ...]
    caps: tuple[int | None, ...]
    total: int | None
    seed: int

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.names

    def describe(self) -> str:
        return f"sample({', '.join(self.names)})"

    def open_records(self, requirements: Requirements) -> Records:
        return _SampledRecords(self)

    def compute_quotas(self, sizes: list[int]) -> list[int]:
        """Returns the row count per epoch of each input, given their total row counts `sizes`.

        The arithmetic is exact, so no cap is exceeded.
        """
        quotas = [
            min(math.ceil(size * fraction), size if cap is None else cap)
            for size, fraction, cap in zip(sizes, self.fractions, self.caps, strict=True)
        ]
        if self.total is None or sum(quotas) <= self.total:
            return quotas
        # The largest remainder method.
        scaled = [divmod(quota * self.total, sum(quotas)) for quota in quotas]
        by_remainder = sorted(range(len(sizes)), key=lambda index: -scaled[index][1])
        rounded_up = by_remainder[: self.total - sum(quotient for quotient, _ in scaled)]
        return [quotient + (index in rounded_up) for index, (quotient, _) in enumerate(scaled)]


class _Selection(NamedTuple):
    """The part of a request for records that one input serves."""

    input_index: int
    reader: RandomAccessReader  # Restricted to the sampled rows.
    request_indices: Indices  # The index in the request of each of those rows.


class _SampledRecords(CompositeRecords):
    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.trees)
        self._seeds = [hashing.hash_values(sample.seed, name) for name in sample.names]
        sizes = [reader.count for reader in self.readers]
        self._offsets = compute_offsets(sample.compute_quotas(sizes))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def compute_digest(self) -> str:
        parts = [super().compute_digest(), self._seeds, self._offsets.tolist()]
        return digesting.digest_data(parts)

    def gather(self, indices: Indices, context: BlockContext) -> Column:
        selections = self._select_rows(indices, context.block.epoch)
        columns = [
            self.inputs.compute_rows(input_index, reader, context).data
            for input_index, reader, _ in selections
        ]
        request_indices = [selection.request_indices for selection in selections]
        column = concat_columns(columns, list(map(len, request_indices)))
        return take_rows(column, np.argsort(np.concatenate(request_indices)))

    def locate_record(self, index: int, context: BlockContext) -> str:
        (selection,) = self._select_rows(np.array([index]), context.block.epoch)
        return selection.reader.locate_record(context, 0)

    def _select_rows(self, indices: Indices, epoch: int) -> list[_Selection]:
        input_indices = np.searchsorted(self._offsets, indices, "right") - 1
        selections = []
        for input_index in np.unique(input_indices).tolist():
            reader = self.readers[input_index]
            request_indices = np.flatnonzero(input_indices == input_index)
            positions = hashing.permute_indices(
                hashing.hash_values(self._seeds[input_index], epoch),
                reader.count,
                indices[request_indices] - self._offsets[input_index],
            )
            selections.append(
                _Selection(input_index, reader.select_positions(positions), request_indices)
            )
        return selections
