"""The OOM guard near a container's memory limit, with real processes and fake cgroup files."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from feedline.worker.compute import oom_guard

LIMIT = 1 << 30
ALLOCATE_MIB = (
    "import sys; data = b'x' * (int(sys.argv[1]) << 20); print(flush=True); sys.stdin.read()"
)


@pytest.mark.parametrize(
    ("oom_group", "anon_fraction", "sizes_mib", "is_limit_raised", "expected_killed"),
    [
        (1, 0.97, [1, 100, 60], False, [1]),
        (1, 0.5, [100], False, []),  # The remainder is page cache.
        (1, 0.97, [1], False, []),
        (0, 0.97, [100], False, []),  # The kernel will kill only one process.
        (1, 0.97, [100], True, []),  # The pod was resized in place.
    ],
)
def test_only_the_largest_process_is_killed(
    tmp_path, oom_group, anon_fraction, sizes_mib, is_limit_raised, expected_killed
):
    def write_atomically(name, text):
        (tmp_path / "new").write_text(f"{text}\n")
        (tmp_path / "new").replace(tmp_path / name)

    write_atomically("memory.oom.group", oom_group)
    write_atomically("memory.max", LIMIT)
    write_atomically("memory.stat", "anon 0\nshmem 0")
    anon = int(anon_fraction * LIMIT)
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        commands = ([sys.executable, "-c", ALLOCATE_MIB, str(size)] for size in sizes_mib)
        processes = [stack.enter_context(subprocess.Popen(argv, **pipes)) for argv in commands]
        assert all(process.stdout.readline() for process in processes)
        with oom_guard.guard_memory(lambda: [process.pid for process in processes], tmp_path):
            if is_limit_raised:
                write_atomically("memory.max", 2 * LIMIT)
            write_atomically("memory.stat", f"anon {anon}\nfile {LIMIT - anon}\nshmem 0")
            if expected_killed:
                processes[expected_killed[0]].wait(20)
            else:
                time.sleep(0.2)
    killed_indices = [
        index for index, process in enumerate(processes) if process.returncode == -signal.SIGKILL
    ]
    assert killed_indices == expected_killed
