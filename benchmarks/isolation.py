"""Calls a function in a fresh process, and leaves none of that process's children behind."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


class RunFailedError(Exception):
    """A run failed. The message ends with the tail of its process's output."""


def call_in_subprocess(function: Callable[..., Any], *args, timeout: float) -> Any:
    """Returns `function(*args)` from a new process. Arguments and result are JSON values.

    Raises:
        RunFailedError: If the process exits without a result, or runs for `timeout` seconds.
    """
    with tempfile.TemporaryDirectory() as directory:
        result, log = Path(directory, "result.json"), Path(directory, "log")
        module = sys.modules[function.__module__].__spec__.name  # Also that of a main module.
        request = json.dumps([module, function.__name__, args, str(result)])
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, request],
                cwd=ROOT,
                # Served modules import from here, and the directory is removed after the run.
                env={**os.environ, "PYTHONPATH": path, "BENCHMARK_TMP": directory},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            outcome = f"exited with status {process.wait(timeout)}"
        except subprocess.TimeoutExpired:
            outcome = f"timed out after {timeout:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not result.exists():
            tail = log.read_text(errors="replace")[-3000:]
            raise RunFailedError(f"{function.__name__}{args} {outcome}:\n{tail}")
        return json.loads(result.read_text())


if __name__ == "__main__":
    module, name, arguments, path = json.loads(sys.argv[1])
    value = getattr(importlib.import_module(module), name)(*arguments)
    Path(path).write_text(json.dumps(value))
