"""The private worker that a Loader starts for a Pipeline object.

It reads its parent's `sys.path`, module state and pickled pipeline from standard input, and listens
on a Unix socket in a directory that only this user can access.
"""

import logging
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path

from feedline.pipeline import Pipeline
from feedline.protocol.code import module_state
from feedline.protocol.shared_memory import SharedMemorySender
from feedline.worker import server
from feedline.worker.compute import resources, tf_limits
from feedline.worker.jobs.catalog import Catalog

# Leaves cores for the trainer on a large machine.
_MAX_DEFAULT_PROCESSES = 16
_EXIT_TIMEOUT_SECONDS = 5


def main() -> None:
    """Serves the pipeline until SIGTERM, or until the parent process exits.

    The command-line arguments are the worker's directory, the parent's process ID, the number of
    compute processes (0 for the default), and the descriptor of the transport's shared file.
    """
    directory = Path(sys.argv[1])
    parent_pid, process_count, shared_descriptor = map(int, sys.argv[2:])
    with os.fdopen(shared_descriptor, "r+b") as shared_file:
        sender = SharedMemorySender(shared_file)

    def exit_process() -> None:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_EXIT_TIMEOUT_SECONDS)
        shutil.rmtree(directory, ignore_errors=True)
        os._exit(1)

    # Until the server installs its handler, SIGTERM would skip the `finally` clause below.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    tf_limits.confine_tensorflow()
    logging.disable(logging.WARNING)  # Failures are raised in the trainer.
    try:
        resources.watch_parent(exit_process, parent_pid)
        sys.path[:], pickled_pipeline, state = pickle.load(sys.stdin.buffer)
        assignments: module_state.Assignments = {}

        def load_pipeline() -> Pipeline:
            assignments.update(module_state.restore_state(state))
            return pickle.loads(pickled_pipeline)

        settings = server.Settings(
            process_count or min(resources.get_cpu_count(), _MAX_DEFAULT_PROCESSES),
            socket=directory / "socket",
            scratch_dir=directory,
            drain_seconds=0,
            sender=sender,
        )
        catalog = Catalog({"pipeline": load_pipeline}, assignments=assignments)
        server.run_worker(catalog, settings, on_ready=lambda _: None)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # A live parent removes the directory itself, or restarts the worker in it.
        if os.getppid() != parent_pid:
            shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main()
