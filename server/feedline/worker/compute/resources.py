"""Operating system facilities for a worker's processes: CPU limits, environment and lifetime."""

import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from feedline.common.environment import PIPELINE_ENVIRONMENT

_PARENT_PID_VARIABLE = "FEEDLINE_PARENT"
# By mount point, for cgroups version 2 and version 1.
_QUOTA_FILES = {
    "sys/fs/cgroup": ["cpu.max"],
    "sys/fs/cgroup/cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"],
}


def get_cpu_count() -> int:
    """Returns the number of usable cores. Unlike Python's counts, it respects a cgroup quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([count, *read_cpu_quotas(Path("/"))])


def read_cpu_quotas(root: Path) -> Iterator[int]:
    """Yields the CPU quotas, in cores, of this process's cgroup and its ancestors under `root`."""
    cgroups = {Path()}  # A container may see only its own cgroup, as the root.
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
                cgroups |= {cgroup, *cgroup.parents}
    for cgroup, (mount, file_names) in itertools.product(cgroups, _QUOTA_FILES.items()):
        with suppress(OSError, ValueError):  # It is not mounted, or the quota is "max".
            text = " ".join((root / mount / cgroup / name).read_text() for name in file_names)
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def make_compute_environment() -> dict[str, str]:
    """Returns the environment variables for a compute process that this process starts."""
    return {**os.environ, **PIPELINE_ENVIRONMENT, _PARENT_PID_VARIABLE: str(os.getpid())}


def raise_oom_score() -> None:
    """Asks Linux to kill this process rather than the front process, which can restart it."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def watch_parent(on_exit: Callable[[], None], parent_pid: int | None = None) -> None:
    """Calls `on_exit` from a thread once the parent process has exited or been killed.

    Args:
        on_exit: The callback.
        parent_pid: The parent's ID. By default, the one set by `make_compute_environment`.
    """
    expected_pid = parent_pid or int(os.environ[_PARENT_PID_VARIABLE])

    def poll_parent() -> None:
        while os.getppid() == expected_pid:
            time.sleep(0.25)
        on_exit()

    threading.Thread(target=poll_parent, name="orphan-watch", daemon=True).start()
