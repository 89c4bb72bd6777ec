"""The part of a shuffle that runs inside a block."""

from dataclasses import dataclass, replace

import numpy as np

from feedline.common import hashing
from feedline.core.interfaces import BlockContext, Operator, Requirements
from feedline.core.table import Table


@dataclass(frozen=True)
class ShuffleBlock(Operator):
    """Permutes a block's rows, or each run of `buffer_size` of them."""

    name = "shuffle"
    stored_names = ("seed", "buffer_size")
    is_shuffle = True
    seed: int
    buffer_size: int | None = None

    @property
    def random_seed(self) -> None:
        return None  # Its seed belongs to the order, so it gets no random scope.

    @property
    def shuffles_whole_block(self) -> bool:
        return self.buffer_size is None

    def apply(self, table: Table, context: BlockContext) -> Table:
        order = hashing.make_permutation(hashing.hash_values(self.seed, context.key), len(table))
        if self.buffer_size is not None:
            order = order[np.argsort(order // self.buffer_size, kind="stable")]
        return table.take(order)

    def get_requirements(self, downstream: Requirements) -> Requirements:
        return replace(downstream, min_records=max(downstream.min_records, self.buffer_size or 0))
