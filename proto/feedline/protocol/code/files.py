"""Digests of the files that user code reads."""

import os
import stat
from functools import lru_cache

import xxhash

ABSENT = "absent"

# A larger file is identified by its size and this many bytes, sampled at even intervals.
MAX_HASHED_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20


def get_file_signature(path: str) -> str | None:
    """Returns size and modification time, ABSENT, or None if `path` is not a regular file."""
    try:
        status = os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return ABSENT
    except OSError, ValueError:
        return None
    return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None


def hash_file(path: str) -> str:
    """Returns a digest of the current contents of `path`, or ABSENT if it cannot be read."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return ABSENT
        # Unlike the modification time, st_ctime cannot be set back.
        return _hash_contents(path, status.st_size, (status.st_ino, status.st_ctime_ns))
    except OSError:
        return ABSENT


@lru_cache(4096)
def _hash_contents(path: str, size: int, version: tuple[int, int]) -> str:
    state, sample_count = xxhash.xxh3_64(b"%d" % size), MAX_HASHED_BYTES // _CHUNK_BYTES
    stride = max((size - _CHUNK_BYTES) // (sample_count - 1), _CHUNK_BYTES)
    with open(path, "rb", buffering=0) as file:
        for offset in range(0, size, stride):
            state.update(os.pread(file.fileno(), _CHUNK_BYTES, offset))
    return state.hexdigest()
