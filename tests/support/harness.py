"""Worker processes for tests, and helpers that compare streams."""

import itertools
import json
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

SUPPORT_DIRECTORY = Path(__file__).parent
ROOT = SUPPORT_DIRECTORY.parent.parent


class Worker:
    """A `feedline serve` process, which the context manager terminates.

    Args:
        pipelines: The file to serve. The default is support/pipelines.py.
        *flags: Additional command-line flags.
        port: The gRPC port, or 0 for a free one.
        processes: The number of compute processes.
        through: A command prefix that executes the worker, such as a shell that sets limits.
        **popen_options: Passed to `subprocess.Popen`.
    """

    def __init__(self, pipelines=None, *flags, port=0, processes=1, through=(), **popen_options):
        pipelines = pipelines or SUPPORT_DIRECTORY / "pipelines.py"
        command = [*through, sys.executable, "-m", "feedline.cli", "serve", str(pipelines)]
        command += [f"--port={port}", f"--processes={processes}", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options)
        self._startup_line = None

    def read_startup_line(self):
        # Read lazily, so that several workers can start concurrently.
        self._startup_line = self._startup_line or self.process.stdout.readline()
        assert self._startup_line.startswith("serving"), "the worker did not start"
        return self._startup_line

    @property
    def address(self):
        return re.search(r" on (\S+) with", self.read_startup_line())[1]

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    @property
    def metrics_url(self):
        return self.read_startup_line().split()[-1]

    def get_metric(self, name, **labels):
        """Returns the sum of the samples of `feedline_worker_<name>` that have `labels`."""
        with urllib.request.urlopen(self.metrics_url, timeout=10) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = [
            sample
            for family in families
            for sample in family.samples
            if sample.name == f"feedline_worker_{name}"
        ]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def kill(self):
        """Sends SIGKILL, and waits for the process to exit."""
        self.process.kill()
        self.process.wait()

    def close(self):
        """Sends SIGTERM, and kills the process if it has not exited after 30 s."""
        self.process.terminate()
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def to_python(value):
    """Converts the arrays and tuples in `value` to nested lists, so that == compares them."""
    if isinstance(value, dict):
        return {name: to_python(child) for name, child in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return [to_python(child) for child in value]
    return np.asarray(value).tolist() if hasattr(value, "dtype") else value


def to_comparable(batch):
    """Returns the dtype, shape and bytes of each array of `batch`, for exact comparison."""
    arrays = {name: np.asarray(leaf) for name, leaf in batch.items()}
    return {
        name: (str(array.dtype), array.shape, array.tobytes()) for name, array in arrays.items()
    }


def take(stream, count):
    """Returns the first `count` items of `stream` as a list."""
    return list(itertools.islice(stream, count))


def list_rows(batches):
    """Returns the valid rows of `batches` as built-in Python values."""

    def select_row(tree, index):
        if isinstance(tree, dict):
            return {
                name: select_row(child, index) for name, child in tree.items() if name != "valid"
            }
        if isinstance(tree, tuple):
            return [select_row(child, index) for child in tree]
        return to_python(tree[index])

    return [
        select_row(batch, index) for batch in batches for index in np.flatnonzero(batch["valid"])
    ]


def join_batches(feed_batches):
    """Concatenates `feed_batches`, one for each feed, into the global batch."""
    return {
        name: np.concatenate([batch[name] for batch in feed_batches]) for name in feed_batches[0]
    }


def write_jsonl(path, records):
    """Writes `records` to `path` as JSON lines, and returns the path as a string."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def wait_until(condition, seconds=20):
    """Polls `condition` until it is true. Fails after a timeout of `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(0.02)


def has_exited(process):
    """Returns whether the psutil `process` has exited, reaped or not."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_feedline(*arguments, status=0, **run_options):
    """Runs `feedline` with `arguments` and `run_options`, and returns the CompletedProcess.

    Asserts that it exits with `status`, and prints no traceback of the command's own code.
    """
    command = [sys.executable, "-m", "feedline.cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, **run_options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "feedline/cli/" not in result.stderr, result.stderr
    return result


def start_faulty_worker(*flags, **options):
    """Returns a Worker with `flags` and `options` that serves support/fault_pipelines.py."""
    return Worker(SUPPORT_DIRECTORY / "fault_pipelines.py", *flags, **options)


def list_ids(batches):
    """Returns the "id" field of the valid rows of `batches`."""
    return [row_id for batch in batches for row_id in batch["id"][batch["valid"]].tolist()]
