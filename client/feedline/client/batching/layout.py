"""Maps the rows of the logical batch to the physical batch, and to this host's arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.common.hashing import Indices
from feedline.common.validation import validate_integer


class Feeds(NamedTuple):
    """The assignment of the physical batch's shards to feeds.

    Attributes:
        shard_count: The number of equal, consecutive row ranges in the physical batch.
        shards_by_feed: The shards that each feed holds, ascending.
        local_shards: The shards that this host holds, ascending.
    """

    shard_count: int
    shards_by_feed: Mapping[int, Sequence[int]]
    local_shards: Sequence[int]

    @classmethod
    def from_feed(cls, feed: tuple[int, int] | None) -> Feeds:
        """Returns one shard per feed. `feed` is (index, count), or None for a single feed.

        Raises:
            TypeError: `feed` is not a pair of integers.
            ValueError: The index or the count is out of range.
        """
        if feed is not None and (not isinstance(feed, Sequence) or len(feed) != 2):
            raise TypeError(f"feed must be (index, count), not {feed!r}.")
        index, count = feed or (0, 1)
        count = validate_integer("feed's count", count, 1)
        if validate_integer("feed's index", index, 0) >= count:
            raise ValueError(f"feed is {feed}, but its index must be below its count.")
        return cls(count, {feed_index: [feed_index] for feed_index in range(count)}, [index])


@dataclass(frozen=True)
class BatchLayout:
    """The positions of the logical rows in batches of one size.

    Attributes:
        physical_size: The row count of the physical batch, including padding.
        physical_rows: The physical row of each logical row.
        host_rows: The physical rows that this host holds, ascending.
        host_logical_rows: The logical rows among `host_rows`.
        host_indices: The index of each of `host_logical_rows` in this host's arrays.
    """

    physical_size: int
    physical_rows: Indices
    host_rows: Indices
    host_logical_rows: Indices
    host_indices: Indices

    @classmethod
    def create(
        cls,
        batch_size: int,
        feeds: Feeds,
        physical_size: int | None,
        feed_indices: Sequence[int] | None,
    ) -> BatchLayout:
        """Returns the layout of a batch.

        Args:
            batch_size: The row count of the logical batch.
            feeds: The shards of each feed.
            physical_size: The Loader's `physical_batch_size`, or None for the smallest valid one.
            feed_indices: The Loader's `logical_feed_indices`, or None to put logical rows first.

        Raises:
            ValueError: `physical_size` or `feed_indices` is invalid for `batch_size` and `feeds`.
        """
        # The minimum rows per shard with which the physical batch holds every logical row.
        min_shard_rows = -(-batch_size // feeds.shard_count)
        if feed_indices is not None:
            _validate_feed_indices(feed_indices, batch_size, feeds)
            min_shard_rows = max(
                -(-batch_size // len(feed_indices) // len(feeds.shards_by_feed[feed]))
                for feed in feed_indices
            )
        min_size = min_shard_rows * feeds.shard_count
        physical_size = min_size if physical_size is None else physical_size
        if physical_size % feeds.shard_count or physical_size < min_size:
            raise ValueError(
                f"physical_batch_size is {physical_size}, but for a batch of {batch_size} it must "
                f"be a multiple of the {feeds.shard_count} batch shards, and at least {min_size}."
            )
        shard_rows = np.arange(physical_size).reshape(feeds.shard_count, -1)
        physical_of = np.arange(batch_size)
        if feed_indices is not None:
            rows_per_feed = batch_size // len(feed_indices)
            physical_of = np.concatenate(
                [
                    shard_rows[feeds.shards_by_feed[feed], :].ravel()[:rows_per_feed]
                    for feed in feed_indices
                ]
            )
        logical_rows = np.full(physical_size, -1)
        logical_rows[physical_of] = np.arange(batch_size)
        host_rows = shard_rows[list(feeds.local_shards)].ravel()
        host_indices = np.flatnonzero(logical_rows[host_rows] >= 0)
        return cls(
            physical_size,
            physical_of,
            host_rows,
            logical_rows[host_rows][host_indices],
            host_indices,
        )

    def select_existing_rows(self, row_count: int) -> tuple[Indices, Indices]:
        """Returns `host_logical_rows` and `host_indices` for a batch with only `row_count` rows."""
        if row_count == len(self.physical_rows):
            return self.host_logical_rows, self.host_indices
        exists = self.host_logical_rows < row_count
        return self.host_logical_rows[exists], self.host_indices[exists]


def _validate_feed_indices(feed_indices: Sequence[int], batch_size: int, feeds: Feeds) -> None:
    subject = f"logical_feed_indices is {list(feed_indices)}"
    for feed in feed_indices:
        if validate_integer("each of logical_feed_indices", feed) not in feeds.shards_by_feed:
            raise ValueError(f"{subject}, but the feeds are {_format_feeds(feeds)}.")
    if not len(feed_indices) or batch_size % len(feed_indices):
        raise ValueError(f"{subject}, but their number must divide the batch size, {batch_size}.")
    shards = [shard for feed in feed_indices for shard in feeds.shards_by_feed[feed]]
    if len(set(shards)) < len(shards):
        raise ValueError(
            f"{subject}, but some of them hold the same rows. List one of those, once."
        )


def _format_feeds(feeds: Feeds) -> str:
    feed_indices = sorted(feeds.shards_by_feed)
    return (
        f"0 to {feed_indices[-1]}"
        if len(feed_indices) == feed_indices[-1] + 1
        else str(feed_indices)
    )
