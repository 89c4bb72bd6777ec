"""Shared memory into which a compute process writes its blocks, and where they stay while stored.

The front process tracks the free ranges, and sends them with each call. Both sides then allocate
the reply's arrays with the same first-fit rule, so only their sizes are sent.
"""

import mmap
import os
import resource
import time
import weakref
from bisect import bisect
from collections import deque
from contextlib import suppress
from typing import BinaryIO

import numpy as np

from feedline.protocol import shared_memory

FreeRanges = list[tuple[int, int]]  # Start and stop offsets, in ascending order.

# Faulting in new pages is slow, so this much free memory stays resident. More than that is returned
# to the system after `_TRIM_DELAY_SECONDS`.
RESERVE_BYTES = 64 << 20
_TRIM_DELAY_SECONDS = 5
# RLIMIT_AS counts mapped pages even if they are never touched.
_MAX_BYTES_UNDER_RLIMIT = 32 << 20


def allocate_buffer(memory: memoryview, free_ranges: FreeRanges, size: int) -> memoryview | None:
    """Allocates `size` bytes of `memory` in a compute process, removing them from `free_ranges`.

    Returns:
        The buffer, or None if no range is large enough.
    """
    start = _allocate_range(free_ranges, size)
    return None if start is None else memory[start : start + size]


class Arena:
    """The front process's side of an arena of `size` bytes.

    One thread calls its methods. Its buffers may be garbage-collected on any thread.

    Attributes:
        file: The shared memory file, which the compute process maps too.
    """

    def __init__(self, size: int) -> None:
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            size = min(size, _MAX_BYTES_UNDER_RLIMIT)
        self.file: BinaryIO = shared_memory.create_shared_file(_round_up_to_page(size))
        self._memory = shared_memory.map_shared_file(self.file)
        self._free_ranges: FreeRanges = [(0, len(self._memory))]
        self._used_bytes = 0
        self._excess_since = time.monotonic()  # When free memory last fitted RESERVE_BYTES.
        # Finalizers append to it. They can interrupt any code, so a lock could deadlock.
        self._released_ranges = deque[tuple[int, int]]()

    def list_free_ranges(self) -> FreeRanges:
        """Returns the free ranges, and trims them. The compute process must not be writing."""
        ranges = self._free_ranges
        while self._released_ranges:
            start, stop = self._released_ranges.popleft()
            self._used_bytes -= stop - start
            first = last = bisect(ranges, (start, stop))
            if first and ranges[first - 1][1] == start:
                first -= 1
                start = ranges[first][0]
            if last < len(ranges) and ranges[last][0] == stop:
                stop = ranges[last][1]
                last += 1
            ranges[first:last] = [(start, stop)]
        resident_bytes = 512 * os.fstat(self.file.fileno()).st_blocks
        if resident_bytes <= self._used_bytes + RESERVE_BYTES:
            self._excess_since = time.monotonic()
        elif time.monotonic() > self._excess_since + _TRIM_DELAY_SECONDS:
            self._trim_free_pages()
        return ranges

    def claim_buffer(self, size: int) -> memoryview | None:
        """Returns the reply's next buffer of `size` bytes, or None if it did not fit the arena.

        Its range is free again once nothing refers to it.
        """
        if (start := _allocate_range(self._free_ranges, size)) is None:
            return None
        padded_size = _round_up_to_page(size)
        self._used_bytes += padded_size
        owner = np.frombuffer(self._memory, np.uint8, size, start)
        byte_range = start, start + padded_size
        weakref.finalize(owner, self._released_ranges.append, byte_range).atexit = False
        return owner.data

    def _trim_free_pages(self) -> None:
        """Returns all free memory but the lowest RESERVE_BYTES to the system."""
        reserve, self._excess_since = RESERVE_BYTES, time.monotonic()
        for start, stop in self._free_ranges:
            start, reserve = start + reserve, max(reserve - (stop - start), 0)
            if start < stop:
                with suppress(AttributeError, OSError):  # Only Linux has MADV_REMOVE.
                    self._memory.obj.madvise(mmap.MADV_REMOVE, start, stop - start)  # type: ignore[attr-defined]


def _allocate_range(free_ranges: FreeRanges, size: int) -> int | None:
    """Returns the lowest offset with `size` free bytes, which minimizes the resident pages."""
    size = _round_up_to_page(size)
    for index, (start, stop) in enumerate(free_ranges):
        if start + size < stop:
            free_ranges[index] = (start + size, stop)
            return start
        if start + size == stop:
            del free_ranges[index]
            return start
    return None


def _round_up_to_page(size: int) -> int:
    return size + -size % mmap.PAGESIZE
