"""Kills one compute process before the kernel's OOM killer would kill the whole container.

Kubernetes configures the kernel to kill all of a container's processes when it runs out of memory.
Hosts would treat that as a lost worker, and request the offending block from one worker after
another.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTAINER_CGROUP = Path("/sys/fs/cgroup")
# Of an 8 GiB limit, this fraction is more than a few processes can allocate between two polls.
_MARGIN_FRACTION, _POLL_SECONDS = 0.05, 0.05
_RECLAIM_SECONDS = 0.5  # The time allowed for the kernel to free a killed process's memory.

log = logging.getLogger(__name__)


@contextmanager
def guard_memory(
    get_pids: Callable[[], list[int]], cgroup: Path = _CONTAINER_CGROUP
) -> Iterator[None]:
    """Polls memory usage in a thread while the context is open, if `cgroup` is killed as a whole.

    Args:
        get_pids: Returns the processes of which the largest is killed near the limit.
        cgroup: The directory of the cgroup (version 2) to monitor.
    """
    stop_event = threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(_POLL_SECONDS):
            limit = _read_limit(cgroup)  # A pod can be resized while it runs.
            margin = _MARGIN_FRACTION * limit
            is_near_limit = _read_usage(cgroup) > (1 - _MARGIN_FRACTION) * limit
            if is_near_limit and _kill_largest_process(get_pids(), min_bytes=margin):
                stop_event.wait(_RECLAIM_SECONDS)

    with suppress(OSError):  # There is no such cgroup.
        if int((cgroup / "memory.oom.group").read_text()):
            threading.Thread(target=poll_memory, name="memory-watch", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _read_limit(cgroup: Path) -> float:
    return float((cgroup / "memory.max").read_text().replace("max", "inf"))


def _read_usage(cgroup: Path) -> int:
    """Returns the bytes in use without the page cache, which is reclaimed before any kill."""
    counters = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return int(counters["anon"]) + int(counters["shmem"])


def _kill_largest_process(pids: list[int], min_bytes: float) -> bool:
    """Returns whether one was killed. Killing one of `min_bytes` or less would not help."""
    size, pid = max((_read_private_bytes(pid), pid) for pid in pids)
    if size <= min_bytes:
        return False
    log.warning("Memory is nearly full, so a compute process of %d MiB is killed", size >> 20)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    return True


def _read_private_bytes(pid: int) -> int:
    with suppress(OSError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0
