"""Server processes that end with the run that started them."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator


def count_cores() -> int:
    """Returns the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def find_free_port() -> int:
    """Returns a loopback TCP port that is currently unused."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def run_servers(*commands: list[str]) -> Iterator[None]:
    """Runs `python -m` on each of `commands`, and waits until each prints `serving...`.

    Raises:
        RuntimeError: If a server exits before it is ready.
    """
    servers = [
        subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        for server in servers:
            if not any(line.startswith("serving") for line in server.stdout):
                raise RuntimeError(f"{' '.join(server.args)} exited before it was ready.")
        yield
    finally:
        for server in servers:
            server.terminate()
        for server in servers:
            try:
                server.wait(timeout=10)
            except subprocess.TimeoutExpired:
                server.kill()
            server.stdout.close()
