"""A bounded directory of local copies: of files that are not seekable, and of remote ones."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

DEFAULT_LIMIT = 64 << 30
# Listing the copies for each new one would take quadratic time. So a process lists them whenever it
# has written limit / _TRIM_DIVISOR bytes, and leaves limit / _RESERVE_DIVISOR free for the others.
_TRIM_DIVISOR, _RESERVE_DIVISOR = 1024, 8
_SWEEP_SECONDS, _MAX_RETAINED = 2, 16384


class ScratchCache:
    """A directory that the compute processes of one worker share."""

    def __init__(self, directory: Path, limit: int = DEFAULT_LIMIT) -> None:
        self.directory, self.limit = directory, limit
        self._written_bytes, self._swept_at = 0, 0.0
        self._retained: dict[str, tuple[int, dict[Any, Any]]] = {}  # By path, with the inode.

    def find(self, name: str, mode: str = "rb") -> BinaryIO | None:
        """Opens the copy `name` in `mode`, or returns None if there is none."""
        with suppress(FileNotFoundError):
            os.utime(path := self._get_path(name))
            return open(path, mode)  # type: ignore[return-value]
        return None

    def open(self, name: str, write: Callable[[BinaryIO], None]) -> BinaryIO:
        """Opens the copy `name`. If there is none, one process calls `write` and others wait.

        The least recently used copies are then deleted until the rest fit the limit. A copy that
        is open stays readable.
        """
        with self._lock_name(name), self.evict_while_writing():
            if copy := self.find(name):
                return copy
            partial = self.directory / f"{name[:3]}.partial"
            try:
                with partial.open("wb") as stream:
                    write(stream)
                self.record_growth(size := partial.stat().st_size, size)
                copy = partial.open("rb")
                partial.rename(self._get_path(name))
                copy.raw.name = self._get_path(name)  # type: ignore[attr-defined]
            finally:
                partial.unlink(missing_ok=True)
            return copy

    def open_pair(self, name: str) -> tuple[BinaryIO, BinaryIO]:
        """Opens two writable copies for `name`. If either has been deleted, both start empty."""
        names = (f"{name}-0", f"{name}-1")
        with self._lock_name(name):
            first, second = (self.find(copy_name, "r+b") for copy_name in names)
            if first and second:
                return first, second
            for copy in filter(None, (first, second)):
                copy.close()
                Path(copy.name).unlink(missing_ok=True)
            return open(self._get_path(names[0]), "x+b"), open(self._get_path(names[1]), "x+b")

    def record_growth(self, size: int, unlisted: int = 0) -> None:
        """Counts `size` written bytes, of which `unlisted` are not in a finished copy yet."""
        self._written_bytes += size
        if self._written_bytes * _TRIM_DIVISOR >= self.limit:
            self._written_bytes = 0
            self._evict_copies(self.limit - self.limit // _RESERVE_DIVISOR - unlisted)

    def get_retained_values(self, copy: BinaryIO) -> dict[Any, Any]:
        """Returns this process's dict for a map of `copy`, and for values built on that map.

        It is forgotten soon after the copy is deleted, as a map keeps the disk from being freed.
        The map also keeps the inode's number from being given to the next copy of that name.
        """
        if time.monotonic() > self._swept_at + _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            for path in list(self._retained):
                if not os.path.exists(path):
                    self._retained.pop(path, None)
        inode, values = self._retained.pop(copy.name, (None, {}))
        if inode != (current_inode := os.fstat(copy.fileno()).st_ino):
            values = {}
        if len(self._retained) >= _MAX_RETAINED:
            self._retained.pop(list(self._retained)[0], None)  # noqa: RUF015 (other threads add to it)
        self._retained[copy.name] = current_inode, values
        return values

    @contextmanager
    def evict_while_writing(self) -> Iterator[None]:
        """Deletes all copies if the disk fills up inside the context, so that a retry has space."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._evict_copies(0)
                self._retained.clear()
            raise

    def _get_path(self, name: str) -> str:
        return f"{self.directory}/{name}.copy"

    @contextmanager
    def _lock_name(self, name: str) -> Iterator[None]:
        # A few locks serve all names, so that lock files need never be deleted.
        with open(f"{self.directory}/{name[:3]}.lock", "wb", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _evict_copies(self, free_bytes: int) -> None:
        copies = []
        for path in self.directory.glob("*.copy"):
            with suppress(FileNotFoundError):
                copies.append((path.stat(), path))
        for stat, path in sorted(copies, key=lambda copy: -copy[0].st_mtime_ns):
            free_bytes -= min(stat.st_size, 512 * stat.st_blocks)  # A sparse copy takes less.
            if free_bytes < 0:
                path.unlink(missing_ok=True)
