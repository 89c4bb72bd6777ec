"""A cache's directory, which many processes on many machines may use at once.

It holds `v<format>/<identity>/<block>.block`. Reading takes no lock. Writers count bytes in a
usage file, under its lock, so that a write need not list the directory.
"""

import fcntl
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from feedline.execution import cache_format

FORMAT = 1

# Entries that have been unused for this long may be evicted for those of another identity.
_IDLE_SECONDS = 600
# The interval at which a process marks its entries as used, and retries after a failed write.
_RETRY_SECONDS = 60
_LOCK_TIMEOUT_SECONDS = 2
# The cache leaves this much of a disk free, or a tenth if that is less, for all other users.
_RESERVED_DISK_BYTES = 2 << 30
# The usage file holds two counters: the bytes in use, and when a scan last found the cache full.
_COUNTER_DIGITS = 20
# Nothing else is counted or deleted, so unrelated files in the directory are safe.
_ENTRY_DIRECTORY_PATTERN = re.compile(r"v\d+/[0-9a-f]{16}")

log = logging.getLogger(__name__)


class BlockCache:
    """The entries of one identity. An I/O error causes a cache miss, and is never raised.

    Args:
        directory: The root of the cache.
        identity: A digest of everything that determines the entries, as 16 hexadecimal digits.
        max_bytes: The limit on the entries of all identities in `directory`.
        mode: The permissions with which `directory` is created.
    """

    def __init__(self, directory: Path, identity: str, max_bytes: int, mode: int = 0o777) -> None:
        self._directory, self._max_bytes, self._mode = directory, max_bytes, mode
        self.entry_directory = directory / f"v{FORMAT}" / identity
        self._next_touch_time = self._next_write_time = 0.0

    def get(self, block_index: int, narrow: bool = False) -> Any:
        """Returns the value of block `block_index`, or None on a miss.

        `narrow` is passed to `cache_format.loads`.
        """
        if time.monotonic() >= self._next_touch_time:
            self._next_touch_time = time.monotonic() + _RETRY_SECONDS
            with suppress(OSError):
                os.utime(self.entry_directory)
        path = self._get_entry_path(block_index)
        try:
            return cache_format.loads(np.fromfile(path, np.uint8), narrow)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("Cache entry %s is computed again: %s", path, error)
            # A corrupt entry is deleted, as its replacement may need the space. An entry that this
            # process could not read may be valid, and in use by others.
            if isinstance(error, ValueError):
                with suppress(OSError):
                    path.unlink()
            return None

    def put(self, block_index: int, parts: list[bytes | memoryview]) -> None:
        """Stores `parts`, from `cache_format.dumps`, for block `block_index` if there is space."""
        if time.monotonic() < self._next_write_time:
            return
        partial_path = self.entry_directory / f"{block_index}.{secrets.token_hex(8)}.partial"
        try:
            with self._lock_usage_file() as usage_file:
                self._reserve_bytes(usage_file, size := sum(map(len, parts)))
                self.entry_directory.mkdir(parents=True, exist_ok=True)
                # It has its full size from the start, so that a concurrent scan counts it.
                partial_path.touch()
                os.truncate(partial_path, size)
            with partial_path.open("r+b") as file:
                file.writelines(parts)
            # No fsync: an entry that is incomplete after a power failure fails its checksum.
            with self._lock_usage_file():  # A scan could miss a file that is being renamed.
                partial_path.replace(self._get_entry_path(block_index))
        except OSError as error:
            if not self._next_write_time:
                log.warning("The cache in %s takes no new blocks: %s", self._directory, error)
            self._next_write_time = time.monotonic() + _RETRY_SECONDS
            with suppress(OSError):
                partial_path.unlink()

    def _get_entry_path(self, block_index: int) -> Path:
        return self.entry_directory / f"{block_index}.block"

    @contextmanager
    def _lock_usage_file(self) -> Iterator[int]:
        self._directory.mkdir(self._mode, parents=True, exist_ok=True)
        usage_file = os.open(self._directory / "feedline.ledger", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            while not _try_lock(usage_file):
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"its usage file has been locked for {_LOCK_TIMEOUT_SECONDS} s"
                    )
                time.sleep(0.002)
            yield usage_file
        finally:
            os.close(usage_file)

    def _reserve_bytes(self, usage_file: int, size: int) -> None:
        """Adds `size` to the usage file. Raises OSError if the cache or its disk is full.

        The file never undercounts. A scan corrects it when it indicates a full cache.
        """
        disk = shutil.disk_usage(self._directory)
        if disk.free - size < min(_RESERVED_DISK_BYTES, disk.total // 10):
            raise OSError(f"its disk has only {disk.free} bytes left")
        used_bytes, full_time = (
            _parse_counter(os.pread(usage_file, _COUNTER_DIGITS, offset))
            for offset in (0, _COUNTER_DIGITS)
        )
        max_used_bytes = self._max_bytes - size
        if used_bytes is None or used_bytes > max_used_bytes:
            directories = self._list_entry_directories()
            # A scan calls stat on every entry, so it is skipped for a cache that is still full.
            if (
                used_bytes is None
                or _is_idle(full_time or 0)
                or any(is_evictable for _, is_evictable in directories)
            ):
                used_bytes = _evict_idle_directories(directories, max_used_bytes)
                full_time = int(time.time()) if used_bytes > max_used_bytes else 0
        new_bytes = used_bytes + size if used_bytes <= max_used_bytes else used_bytes
        counters = [b"%0*d" % (_COUNTER_DIGITS, value) for value in (new_bytes, full_time or 0)]
        os.pwrite(usage_file, b"".join(counters), 0)
        if used_bytes > max_used_bytes:
            raise OSError(f"it has reached max_bytes={self._max_bytes}")

    def _list_entry_directories(self) -> list[tuple[Path, bool]]:
        """Returns each identity's directory and whether it is evictable, by ascending last use."""
        by_mtime = sorted(
            (directory.stat().st_mtime, directory)
            for directory in self._directory.glob("v*/*")
            if _ENTRY_DIRECTORY_PATTERN.fullmatch(f"{directory.parent.name}/{directory.name}")
        )
        return [
            (directory, _is_idle(mtime) and directory != self.entry_directory)
            for mtime, directory in by_mtime
        ]


def _evict_idle_directories(directories: list[tuple[Path, bool]], max_used_bytes: int) -> int:
    """Deletes evictable `directories` until `max_used_bytes` is met. Returns the bytes in use.

    Entries in use are never evicted: each epoch reads all of them, so an evicted entry would cause
    a miss before its replacement caused a hit.
    """
    sizes = [_measure_directory(directory) for directory, _ in directories]
    for index, (directory, is_evictable) in enumerate(directories):
        if sum(sizes) > max_used_bytes >= 0 and is_evictable:
            # It may be another user's, and NFS keeps a deleted file for as long as it is open.
            shutil.rmtree(directory, ignore_errors=True)
            sizes[index] = _measure_directory(directory) if directory.exists() else 0
    return sum(sizes)


def _parse_counter(digits: bytes) -> int | None:
    return int(digits) if digits.isdigit() else None


def _is_idle(last_used: float) -> bool:
    return last_used < time.time() - _IDLE_SECONDS


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _measure_directory(directory: Path) -> int:
    """Deletes the partial files of dead writers in `directory`, and returns the remaining bytes."""
    size = 0
    for entry in list(os.scandir(directory)):
        with suppress(FileNotFoundError, PermissionError):
            if entry.name.endswith(".partial") and _is_idle(entry.stat().st_mtime):
                os.unlink(entry.path)
            else:
                size += entry.stat().st_size
    return size
