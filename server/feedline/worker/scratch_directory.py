"""A worker's scratch directory. If the worker is killed, the next one to start deletes it."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from feedline.common.hashing import digest_bytes
from feedline.storage import scratch_cache

_LOCK_FILE_NAME = "owner"


@contextmanager
def claim_directory(parent: Path | None) -> Iterator[Path]:
    """Yields a new, locked directory in `parent`, or in the temporary directory if that is None.

    A killed container cannot clean up, and restarts on the same volume, so unlocked directories
    are deleted first. Only this host's are, since a lock on a shared file system may not be visible
    from another host.
    """
    prefix = f"feedline-{digest_bytes(socket.gethostname().encode())}-"
    for path in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*/{_LOCK_FILE_NAME}"):
        with suppress(OSError):  # It is locked, or already deleted.
            if path.parent.lstat().st_uid == os.getuid():
                with path.open("r+b") as lock_file:
                    fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name,
        open(temporary_path := Path(name, f"new-{_LOCK_FILE_NAME}"), "wb") as lock_file,
    ):
        # It is renamed only once it is locked, or a starting worker could delete the directory.
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        temporary_path.rename(temporary_path.with_name(_LOCK_FILE_NAME))
        yield Path(name)


def get_default_limit(directory: Path) -> int:
    """Returns the default scratch limit in bytes for `directory`: at most half of its free space.

    Other programs need the disk too, and a temporary directory may be backed by memory.
    """
    return min(scratch_cache.DEFAULT_LIMIT, shutil.disk_usage(directory).free // 2)
