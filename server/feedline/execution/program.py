"""An opened pipeline: its files are listed, its blocks partitioned and its order fixed."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from feedline.execution.chain import OpenChain
from feedline.ordering.nodes import Order
from feedline.ordering.windows import SourcePartition


@dataclass(frozen=True)
class Program:
    """An opened pipeline, which any process can compute.

    Attributes:
        order: The order in which the rows of all blocks are served.
        chains: The source and operators that compute the blocks, for each source index.
    """

    order: Order
    chains: tuple[OpenChain, ...]

    @cached_property
    def partitions(self) -> tuple[SourcePartition, ...]:
        """Each source's partition, with `max_errors` summed over its reader and operators."""
        return tuple(
            msgspec.structs.replace(
                chain.reader.partition,
                max_errors=chain.reader.max_errors + sum(op.max_errors for op in chain.operators),
            )
            for chain in self.chains
        )

    def digest_mtimes(self) -> str:
        """Returns a digest of the modification times of all sources' files."""
        return "".join(chain.reader.digest_mtimes() for chain in self.chains)
