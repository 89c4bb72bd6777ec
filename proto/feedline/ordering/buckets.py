"""Sorts rows into batches by length. Every batch has one of a few shapes, known in advance."""

from typing import Any

import msgspec
import numpy as np

from feedline.common import hashing
from feedline.common.hashing import Indices

Shape = tuple[int, int | None]  # The rows of a batch, and the width of its ragged fields.


class Buckets(msgspec.Struct, frozen=True):
    """The arguments of `Pipeline.bucket`, and the batch shapes that follow from them."""

    # Ascending. Empty until the pipeline is opened, if they are to be fitted to the data.
    widths: tuple[int, ...]
    limit: int  # No row is longer.
    max_shapes: int
    multiple_of: int
    batch_size: int
    max_tokens: int | None
    batch_multiple_of: int
    buffer_size: int = 0  # The rows that are arranged together.
    sort: bool = False
    shuffle: bool = True
    drop_last: bool = False
    seed: int = 0

    def get_stored_settings(self) -> dict[str, Any]:
        """Returns what fingerprints hold. Saved states fix the keys and their order."""
        return {
            "widths": self.widths,
            "limit": self.limit,
            "max_shapes": self.max_shapes,
            "multiple_of": self.multiple_of,
            "batch_size": self.batch_size,
            "max_tokens": self.max_tokens,
            "batch_multiple_of": self.batch_multiple_of,
            "buffer_size": self.buffer_size,
            "sort": self.sort,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "seed": self.seed,
        }

    @property
    def shapes(self) -> list[Shape]:
        return [(self.get_row_count(width), width) for width in self.widths or (self.limit,)]

    def get_row_count(self, width: int) -> int:
        """Returns the number of rows in a full batch that is padded to `width`."""
        max_rows = min(
            self.batch_size, self.max_tokens // width if self.max_tokens else self.batch_size
        )
        return max_rows - max_rows % self.batch_multiple_of

    def arrange(self, lengths: Indices, seed: int) -> list[tuple[Indices, int]]:
        """Returns the row indices and the bucket of each batch, for rows of `lengths`.

        `seed` fixes the permutations. Rows in no batch were dropped by `drop_last`.
        """
        rows = (
            hashing.make_permutation(seed, len(lengths))
            if self.shuffle
            else np.arange(len(lengths))
        )
        bucket_indices = np.searchsorted(self.widths, lengths)
        # Longest first: a bucket's last batch is filled with shorter rows, which fit its
        # width. Only the very last batch can then be short.
        rows = rows[np.argsort(-(lengths if self.sort else bucket_indices)[rows], kind="stable")]
        sizes = [size for size, _ in self.shapes]
        batches = []
        start = 0
        while start < len(rows):
            bucket = int(bucket_indices[rows[start]])
            members = rows[start : start + sizes[bucket]]
            start += len(members)
            if len(members) == sizes[bucket] or not self.drop_last:
                batches.append((members[::-1] if self.sort else members, bucket))
        if self.shuffle:
            return [
                batches[index]
                for index in hashing.make_permutation(hashing.hash_values(seed), len(batches))
            ]
        return sorted(batches, key=lambda batch: batch[0].min())
