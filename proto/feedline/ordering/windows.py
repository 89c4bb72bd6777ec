"""Which blocks make up each window of an epoch. This needs no manifests."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np

from feedline.common import hashing
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import compute_offsets, expand_ranges

# A shuffled window takes about one block from each of this many groups.
FAN_IN = 32
# The blocks in a group, where a source does not have groups of its own.
GROUP_BLOCKS = 16
FULL_BLOCK_WEIGHT = 1 << 16
# The fewest groups that a round has, unless it is the only one.
_MIN_FULL_ROUND_GROUPS = FAN_IN * 3 // 4


class BlockId(NamedTuple):
    """Names a block. Its rows are a pure function of these three numbers."""

    source: int
    epoch: int
    index: int  # type: ignore[assignment]

    @classmethod
    def from_proto(cls, block: pb.Block) -> BlockId:
        """Returns the id in the message `block`."""
        return _make_block_id((block.source, block.epoch, block.index))

    def to_proto(self) -> pb.Block:
        """Returns this id as a message."""
        return pb.Block(source=self.source, epoch=self.epoch, index=self.index)


class SourcePartition(msgspec.Struct, frozen=True):
    """How a source is partitioned: its blocks, and their number in each group, if it has groups."""

    block_count: int
    groups: tuple[int, ...] = ()
    max_errors: int = 0  # The bad records that an epoch may skip.
    # The size of the last block in units of 1 / FULL_BLOCK_WEIGHT, if it is known to be short.
    last_block_weight: int = FULL_BLOCK_WEIGHT

    def list_group_sizes(self) -> list[int]:
        """Returns the block count of each group. Without `groups`, they have GROUP_BLOCKS each."""
        full_count, remainder = divmod(self.block_count, GROUP_BLOCKS)
        return list(self.groups) or [GROUP_BLOCKS] * full_count + ([remainder] if remainder else [])


class BlockDescriptor(NamedTuple):
    """A block, with what hosts need to pick the same worker for it."""

    id: BlockId
    group: int  # Groups that are read together, or one after another, have consecutive numbers.
    member: int  # Counts the group's blocks in the order in which they are read.
    concurrent_group_count: int  # The groups that are read together with this one, itself included.
    group_size: int  # The blocks in its group.

    def count_sharing_workers(self, worker_count: int) -> int:
        """Returns how many of `worker_count` workers share this block's group.

        A group stays on one worker, which then decodes its file only once, unless too few groups
        are being read to keep all workers busy.
        """
        return (
            1
            if self.concurrent_group_count >= _MIN_FULL_ROUND_GROUPS
            else -(-min(worker_count, FAN_IN) // self.concurrent_group_count)
        )

    def get_worker_slot(self, worker_count: int) -> int:
        """Returns a number that, modulo `worker_count`, is the index of this block's worker."""
        if self.concurrent_group_count >= _MIN_FULL_ROUND_GROUPS:
            return self.group
        return (
            self.group
            + self.member % self.count_sharing_workers(worker_count) * self.concurrent_group_count
        )


# Every host makes these for every block, and a NamedTuple's own constructor is three times as slow.
_make_block_id: Any = partial(tuple.__new__, BlockId)
_make_descriptor: Any = partial(tuple.__new__, BlockDescriptor)


class SequentialEpoch:
    """An epoch without a shuffle: each block is a window."""

    def __init__(self, source: int, partition: SourcePartition, epoch: int) -> None:
        self.window_count = partition.block_count
        self._source, self._epoch = source, epoch
        self._starts = [0, *accumulate(partition.groups)] if partition.groups else None

    def get_window(self, index: int) -> list[BlockDescriptor]:
        """Returns the blocks of window `index`."""
        first, stop = index, index + 1
        if self._starts:
            after = bisect_right(self._starts, index)
            first, stop = self._starts[after - 1 : after + 1]
        block_id = BlockId(self._source, self._epoch, index)
        group = self._source + self._epoch * self.window_count + first
        return [BlockDescriptor(block_id, group, index - first, 1, stop - first)]

    def count_blocks_after(self, index: int) -> int:
        """Returns the number of blocks in the windows after window `index`."""
        return self.window_count - index - 1


class ShuffledEpoch:
    """A shuffled epoch.

    The groups are permuted and divided into rounds of about `fan_in`. A round's blocks are
    interleaved, so that each group lasts the whole round, and split into windows of about `fan_in`.
    Finding a window costs one pass over the groups and one over its round, wherever it lies.

    `earlier` lists (fan_in, window count) for the parts of the epoch that were read at other
    widths. The windows here hold the blocks that those left.
    """

    def __init__(
        self,
        partitions: Sequence[tuple[int, SourcePartition]],
        epoch: int,
        seed: int,
        fan_in: int,
        earlier: Iterable[Sequence[int]] = (),
    ) -> None:
        self._epoch, self._seed = epoch, seed
        per_source = [
            np.array(partition.list_group_sizes(), np.int64) for _, partition in partitions
        ]
        order = hashing.make_permutation(seed, sum(map(len, per_source)))
        self._sizes = np.concatenate(per_source)[order]
        self._firsts = np.concatenate([compute_offsets(sizes)[:-1] for sizes in per_source])[order]
        self._sources = np.repeat([source for source, _ in partitions], list(map(len, per_source)))[
            order
        ]
        self._first_group = partitions[0][0] + epoch * len(order)
        # The unread blocks of each of the first groups, if those were partly read.
        self._partial_groups: list[hashing.Indices] = []
        for earlier_fan_in, window_count in earlier:
            self._divide_into_rounds(earlier_fan_in)
            self._remove_windows(window_count)
        self._divide_into_rounds(fan_in)

    def _divide_into_rounds(self, fan_in: int) -> None:
        group_count = len(self._sizes)
        rounds = _count_parts(group_count, fan_in)
        self._rounds = np.arange(rounds + 1) * group_count // max(rounds, 1)
        self._round_starts = compute_offsets(self._sizes)[self._rounds].tolist()
        blocks = np.diff(self._round_starts).tolist()
        self._windows = compute_offsets([_count_parts(count, fan_in) for count in blocks]).tolist()
        self.window_count: int = self._windows[-1]
        self._get_round = lru_cache(maxsize=4)(self._interleave_round)

    def _remove_windows(self, count: int) -> None:
        """Leaves only the blocks that are not in the first `count` windows."""
        retained, partial_groups = np.arange(0), []
        if count < self.window_count:
            round_index, start, _ = self._locate_window(count)
            _, blocks, groups, _, _ = self._get_round(round_index)[0][start:].T
            first_later = int(self._rounds[round_index + 1])
            started = np.unique(groups)
            partial_groups = [np.sort(blocks[groups == group]) for group in started.tolist()]
            partial_groups += self._partial_groups[first_later:]
            retained = np.concatenate([started, np.arange(first_later, len(self._sizes))])
            self._first_group += first_later - len(started)
        self._sizes, self._firsts = self._sizes[retained], self._firsts[retained]
        self._sources, self._partial_groups = self._sources[retained], partial_groups
        self._sizes[: len(partial_groups)] = list(map(len, partial_groups))

    def _locate_window(self, index: int) -> tuple[int, int, int]:
        """Returns the round of a window, and the range of that round's blocks that it holds."""
        round_index = bisect_right(self._windows, index) - 1
        first, stop = self._windows[round_index : round_index + 2]
        block_count = self._round_starts[round_index + 1] - self._round_starts[round_index]
        start, end = (block_count * (index - first + offset) // (stop - first) for offset in (0, 1))
        return round_index, start, end

    def count_blocks_after(self, index: int) -> int:
        """Returns the number of blocks in the windows after window `index`."""
        round_index, _, end = self._locate_window(index)
        return self._round_starts[-1] - self._round_starts[round_index] - end

    def get_window(self, index: int) -> list[BlockDescriptor]:
        """Returns the blocks of window `index`."""
        round_index, start, end = self._locate_window(index)
        blocks, group_count = self._get_round(round_index)
        sources, indices, groups, members, sizes = blocks[start:end].T.tolist()
        block_ids = map(_make_block_id, zip(sources, repeat(self._epoch), indices))
        groups = [self._first_group + group for group in groups]  # It can exceed 64 bits.
        return list(
            map(_make_descriptor, zip(block_ids, groups, members, repeat(group_count), sizes))
        )

    def _interleave_round(self, index: int) -> tuple[hashing.Indices, int]:
        groups = np.arange(*self._rounds[index : index + 2])
        sizes = self._sizes[groups]
        group, member = np.repeat(groups, sizes), expand_ranges(np.zeros_like(sizes), sizes)
        noise = hashing.hash_indices(hashing.hash_values(self._seed, index), np.arange(len(group)))
        block = self._firsts[group] + member
        if partial_groups := self._partial_groups[groups[0] : groups[-1] + 1]:
            unread = np.concatenate(partial_groups)
            block[: len(unread)] = unread
        block = block[np.lexsort((noise, group))]
        # Member k of a group of n comes (k + 1/2) / n of the way through the round.
        progress = ((2 * member + 1) << 31) // self._sizes[group]
        table = np.stack([self._sources[group], block, group, member, self._sizes[group]], axis=1)
        return table[np.argsort(progress, kind="stable")], len(groups)


def _count_parts(total: int, size: int) -> int:
    """Returns into how many equal parts to divide `total`, so that each is nearest to `size`."""
    return max(min(total, 1), (total + size // 2) // size)
