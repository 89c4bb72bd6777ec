"""Makes glibc's malloc reuse large freed buffers instead of returning them to the kernel.

The kernel zeroes every new page, which can cost as much as receiving the data for it.
"""

import ctypes
from contextlib import suppress

import numpy as np

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# Smaller buffers come from the heap. This is the largest threshold that glibc sets by itself.
_MMAP_THRESHOLD_BYTES = 32 << 20
_MALLOPT_VALUES = {
    _M_TRIM_THRESHOLD: 256 << 20,
    _M_TOP_PAD: 64 << 20,
    _M_MMAP_THRESHOLD: _MMAP_THRESHOLD_BYTES,
}


def keep_freed_memory() -> None:
    """Sets malloc's thresholds for the whole process. Use it only in Feedline's own processes."""
    with suppress(AttributeError):  # The C library is not glibc.
        for parameter, value in _MALLOPT_VALUES.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def reuse_large_buffers() -> None:
    """Raises the mmap threshold in a user's process, without overriding its malloc settings.

    glibc raises the threshold to the size of the largest mapped buffer that was freed, so this
    allocates and frees one just under the maximum, without touching its pages.
    """
    np.empty(_MMAP_THRESHOLD_BYTES - (1 << 20), np.uint8)
