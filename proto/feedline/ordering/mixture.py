"""Which input supplies each row of a mixture, as a pure function of the weights and the row.

The inputs are the leaves of a Huffman tree. Each inner node divides its rows into intervals of
total weight / lighter weight rows, and gives its lighter child one row of each interval, at a
hashed offset. So each node is always within one row of its share, the errors of the nodes above it
shrink geometrically, and no input keeps landing on the same host.
"""

import heapq
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.common import hashing
from feedline.common.hashing import Indices

# Weights are integers that sum to about this, so that the arithmetic is exact.
SCALE = 1 << 40
_PAGE_ROWS = 1 << 14


def choose_inputs(weights: tuple[int, ...], start: int, max_count: int) -> Indices:
    """Returns the input index of 1 to `max_count` rows from row `start` on, under `weights`."""
    page, offset = divmod(start, _PAGE_ROWS)
    return _compute_page(weights, page)[offset : offset + max_count]


@lru_cache(maxsize=32)
def _compute_page(weights: tuple[int, ...], page: int) -> Indices:
    # A node is (weight, lowest input below it, children).
    heap: list[tuple[int, int, Any]] = [
        (weight, index, None) for index, weight in enumerate(weights) if weight
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        light, heavy = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light[0] + heavy[0], min(light[1], heavy[1]), (light, heavy)))

    chosen = np.empty(_PAGE_ROWS, np.int64)
    # Each entry: a node, the rows that it had before this page, and its indices in the page.
    pending = [(heap[0], page * _PAGE_ROWS, np.arange(_PAGE_ROWS))]
    while pending:
        (total, lowest, children), start, indices = pending.pop()
        if children is None:
            chosen[indices] = lowest
        elif len(indices):
            light, heavy = children
            before, hits = _select_light_rows(light[0], total, light[1], start, len(indices))
            pending.append((light, before, indices[hits]))
            pending.append((heavy, start - before, np.delete(indices, hits)))
    return chosen


def _select_light_rows(
    light: int, total: int, salt: int, start: int, count: int
) -> tuple[int, Indices]:
    """Returns how many of a node's first `start` rows are its light child's, and the next ones."""
    first, last = start * light // total, (start + count - 1) * light // total
    # Interval k starts at row k * total / light, rounded up. That product can pass 64 bits.
    quotient, remainder = divmod(first * total, light)
    edges = quotient - start - -(remainder + np.arange(last + 2 - first) * total) // light
    noise = hashing.hash_indices(hashing.hash_values(salt, total), np.arange(first, last + 1))
    rows = edges[:-1] + (noise >> 1).astype(np.int64) % np.diff(edges)
    return first + int(rows[0] < 0), rows[(rows >= 0) & (rows < count)]
