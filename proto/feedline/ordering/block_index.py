"""What the order knows about blocks: their manifests, and the windows built from them."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from feedline.common import hashing
from feedline.common.hashing import Indices
from feedline.ordering.windows import BlockDescriptor, SourcePartition
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Array, expand_ranges

# A ref names one element as an int64: its block's serial number, then its row in the block.
ROW_BITS = 31
_ROW_MASK = (1 << ROW_BITS) - 1


@dataclass(eq=False)
class ComputedBlock:
    """A computed block. It lives as long as a window, a run or a fetch refers to it."""

    descriptor: BlockDescriptor
    manifest: pb.Manifest
    owner: Any = None  # What holds its rows: a worker connection, or the table itself.


class BlockNotReadyError(Exception):
    """A provider would have to wait for a block, or compute it, and is not allowed to now."""


class BlockProvider(Protocol):
    """Supplies the order with blocks: from workers on a host, and by computing them in-process."""

    def load_blocks(self, descriptors: list[BlockDescriptor]) -> list[ComputedBlock]:
        """Returns the block for each of `descriptors`, which are one window.

        The order changes nothing until this has succeeded, so a step that fails can be retried.

        Raises:
            BlockNotReadyError: A block is not available without waiting.
            FeedlineError: A block cannot be computed.
        """


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """An element that the order has made of other elements."""

    rows: Array
    size: int  # The row count of a full batch.
    width: int | None = None  # The length that ragged rows are padded to.
    collate: bool = False  # In-process, it is returned as arrays rather than as a list.


@dataclass(frozen=True, slots=True, eq=False)
class ElementSequence:
    """A window or a run: elements in serving order, with the drops that preceded them."""

    elements: Array  # Refs, or Batch objects.
    blocks: Sequence[ComputedBlock]
    drops: Sequence[tuple[str, int]]


def flatten_refs(elements: Array) -> Indices:
    """Returns the refs in `elements`, in order, however deeply they are batched."""
    if elements.dtype != object:
        return elements
    batches = (flatten_refs(batch.rows) for batch in elements)
    return np.concatenate([np.empty(0, np.int64), *batches])


class BlockIndex:
    """Caches the windows and runs in use, and resolves refs to blocks.

    Args:
        partitions: How each source is partitioned into blocks.
        provider: Supplies the blocks of a window.
    """

    def __init__(self, partitions: Sequence[SourcePartition], provider: BlockProvider) -> None:
        self.partitions = partitions
        self._provider = provider
        self._serials = itertools.count()
        self._blocks: WeakValueDictionary[int, ComputedBlock] = WeakValueDictionary()
        self._latest: dict[Hashable, tuple[Hashable, Any]] = {}
        # Values that were replaced since the last `release`, and in the period before that.
        self._replaced: dict[Hashable, Any] = {}
        self._previously_replaced: dict[Hashable, Any] = {}

    def get_or_create[T](self, owner: Hashable, key: Hashable, create: Callable[[], T]) -> T:
        """Returns the value that `owner` has under `key`, and calls `create` if there is none.

        A value is retained while it is the owner's latest, and then until the second `release`.
        """
        latest = self._latest.get(owner)
        if latest is not None:
            if latest[0] == key:
                return latest[1]
            self._replaced[owner, latest[0]] = latest[1]
        entry = (owner, key)
        value = self._replaced.get(entry) or self._previously_replaced.get(entry) or create()
        self._latest[owner] = (key, value)
        return value

    def get_latest(self, owner: Hashable, key: Hashable) -> Any:
        """Returns the latest value of `owner` if it has `key`, and None otherwise."""
        latest = self._latest.get(owner)
        return latest[1] if latest is not None and latest[0] == key else None

    def release(self) -> None:
        """Declares that the refs returned so far have been resolved."""
        self._previously_replaced, self._replaced = self._replaced, {}

    def load_window(self, descriptors: list[BlockDescriptor], seed: int | None) -> ElementSequence:
        """Returns the rows of the blocks in `descriptors`, permuted if there is a `seed`."""
        blocks = self._provider.load_blocks(descriptors)
        # Serial numbers wrap long after the blocks that had them are gone.
        serials = [next(self._serials) % 2**32 for _ in blocks]
        self._blocks.update(zip(serials, blocks, strict=True))
        row_counts = np.array([block.manifest.element_count for block in blocks], np.int64)
        refs = expand_ranges(np.array(serials, np.int64) << ROW_BITS, row_counts)
        if seed is not None:
            refs = refs[hashing.make_permutation(seed, len(refs))]
        drops = [drop for block in blocks for drop in block.manifest.drops.items()]
        return ElementSequence(refs, blocks, drops)

    def locate_ref(self, ref: int) -> tuple[ComputedBlock, int]:
        """Returns the block of `ref`, and its row in that block."""
        return self._blocks[ref >> ROW_BITS], ref & _ROW_MASK

    def group_by_block(self, refs: Indices) -> list[tuple[ComputedBlock, Indices, Indices]]:
        """Returns each block among `refs`, with its rows ascending and their indices in `refs`."""
        indices = np.argsort(refs)
        sorted_refs = refs[indices]
        serials, rows = sorted_refs >> ROW_BITS, sorted_refs & _ROW_MASK
        edges = np.flatnonzero(np.diff(serials, prepend=-1, append=-1)).tolist()
        return [
            (self._blocks[int(serials[start])], rows[start:stop], indices[start:stop])
            for start, stop in itertools.pairwise(edges)
        ]

    def list_blocks(self, elements: Array) -> list[ComputedBlock]:
        """Returns the distinct blocks that `elements` refer to."""
        serials = np.unique(flatten_refs(elements) >> ROW_BITS)
        return [self._blocks[serial] for serial in serials.tolist()]

    def get_lengths(self, refs: Indices) -> Indices:
        """Returns the length that its block's manifest has for each of `refs`."""
        lengths = np.empty(len(refs), np.int64)
        for block, rows, indices in self.group_by_block(refs):
            lengths[indices] = np.array(block.manifest.lengths)[rows]
        return lengths
