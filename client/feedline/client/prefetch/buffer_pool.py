"""Memory for fetched rows, which is reused once no batch refers to it.

The allocator would return arrays of this size to the kernel, and zeroing new pages for the next
ones can cost more than receiving the rows.
"""

import math
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from feedline.protocol.columns import Array

_MIN_POOLED_BYTES = 1 << 20
# JAX uses an array with this alignment without a copy, if the device shares the host's memory.
_ALIGNMENT = 64
_MAX_FREE_BUFFERS = 8


class BufferPool:
    """Allocates the arrays that a loader's fetches fill. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Appended to by finalizers, which may run on any thread at any time and so take no lock.
        self._free_buffers: deque[Array] = deque(maxlen=_MAX_FREE_BUFFERS)

    def allocate_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Returns an uninitialized array of `shape` and `dtype`, reused after its last view."""
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        buffer = self._acquire_buffer(size + _ALIGNMENT)
        # Through a memoryview, so that all views refer to `base` and not directly to `buffer`.
        base = np.frombuffer(buffer.data, np.uint8, size, -buffer.ctypes.data % _ALIGNMENT)
        weakref.finalize(base, _release_buffer, weakref.ref(self), buffer).atexit = False
        return base.view(dtype).reshape(shape)

    def _acquire_buffer(self, size: int) -> Array:
        with self._lock:
            for _ in range(len(self._free_buffers)):
                # A batch that the caller retains pins its whole buffer, so the excess is bounded.
                if size <= len(buffer := self._free_buffers.pop()) <= 2 * size:
                    return buffer
                self._free_buffers.appendleft(buffer)
        return np.empty(size + size // 8, np.uint8)


def _release_buffer(pool_reference: weakref.ref[BufferPool], buffer: Array) -> None:
    if (pool := pool_reference()) is not None:
        pool._free_buffers.append(buffer)
