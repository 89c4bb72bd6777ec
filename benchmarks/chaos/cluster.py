"""A cluster of worker processes, and the faults that can be injected into it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.chaos.network import NetworkLink

_PIPELINES_PATH = Path(__file__).with_name("pipelines.py")


class Node:
    """A worker process that keeps its address across restarts.

    Args:
        link: The NetworkLink to run behind, or None for loopback.
        flags: Additional flags for `feedline serve`.
    """

    def __init__(self, link, flags):
        self.link, self._flags = link, flags
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._host, self._port = link.host if link else "127.0.0.1", listener.getsockname()[1]
        self.address = f"{self._host}:{self._port}"
        self.start()

    def start(self):
        """Starts the process, without waiting for it."""
        command = [sys.executable, "-m", "feedline.cli", "serve", str(_PIPELINES_PATH)]
        command += [f"--host={self._host}", f"--port={self._port}", "--metrics-port=0"]
        command += ["--processes=1", "--log-level=error", *self._flags]
        if self.link:
            command = [*self.link.command_prefix, *command, "--insecure"]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, env={**os.environ, "PYTHONHASHSEED": "0"}
        )
        self._is_serving = False

    def wait_until_serving(self):
        """Blocks until the worker is listening. Raises AssertionError if it exits instead."""
        if not self._is_serving:
            with self.process.stdout as stdout:
                self._is_serving = bool(stdout.readline())  # It prints nothing before it listens.
        assert self._is_serving, f"the worker at {self.address} did not start"

    def list_processes(self):
        """Returns the front process, and then the compute processes."""
        front_process = psutil.Process(self.process.pid)
        return [front_process, *front_process.children()]

    def restart(self, signal_number):
        """Terminates the worker with `signal_number`, and waits until a new one is listening."""
        self.process.send_signal(signal_number)
        self.process.wait()
        self.start()
        self.wait_until_serving()

    def close(self):
        """Terminates the worker, even if it is suspended."""
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(signal.SIGINT)
        self.process.wait()


@contextmanager
def start_nodes(node_count, *flags, use_links=False):
    """Yields `node_count` serving Nodes with `flags`, behind NetworkLinks if `use_links`."""
    with ExitStack() as stack:
        nodes = []
        for index in range(node_count):
            nodes.append(Node(NetworkLink(index) if use_links else None, flags))
            stack.callback(nodes[-1].close)
        for node in nodes:
            node.wait_until_serving()
        yield nodes


# Each fault takes a `severity` between 0 and 1, and returns once it has ended.


def kill_worker(node, severity):
    """Restarts `node` with SIGKILL. `severity` is unused."""
    node.restart(signal.SIGKILL)


def drain_worker(node, severity):
    """Restarts `node` with SIGTERM. `severity` is unused."""
    node.restart(signal.SIGTERM)


def freeze_worker(node, severity):
    """Suspends all processes of `node`, for a time that grows with `severity`."""
    _suspend_processes(node.list_processes(), _get_outage_seconds(severity))


def kill_compute(node, severity):
    """Kills the compute process of `node` that `severity` selects."""
    children = node.list_processes()[1:]
    with suppress(psutil.NoSuchProcess, IndexError):  # The process was being replaced.
        children[int(severity * len(children))].kill()


def freeze_compute(node, severity):
    """Suspends the compute processes of `node`, for a time that grows with `severity`."""
    _suspend_processes(node.list_processes()[1:], _get_outage_seconds(severity))


def partition_network(node, severity):
    """Drops all packets of `node`, for a time that grows with `severity`."""
    _degrade_link(node.link, _get_outage_seconds(severity), loss_rate=1)


def drop_packets(node, severity):
    """Drops `severity` times 30% of the packets of `node`, for one second."""
    _degrade_link(node.link, 1, loss_rate=0.3 * severity)


def delay_packets(node, severity):
    """Delays the packets of `node` by `severity` times 200 ms, for one second."""
    _degrade_link(node.link, 1, delay_seconds=0.2 * severity)


def _get_outage_seconds(severity):
    """Most outages are short. One in five is long enough to cause a failover."""
    return severity if severity < 0.8 else 8 * severity


def _suspend_processes(processes, seconds):
    _send_signal(processes, signal.SIGSTOP)
    time.sleep(seconds)
    _send_signal(processes, signal.SIGCONT)


def _send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def _degrade_link(link, seconds, loss_rate=0, delay_seconds=0):
    link.loss_rate, link.delay_seconds = loss_rate, delay_seconds
    time.sleep(seconds)
    link.loss_rate, link.delay_seconds = 0, 0
