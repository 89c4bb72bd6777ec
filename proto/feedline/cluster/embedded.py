"""Starts and stops the private worker of a Loader that was given a Pipeline object."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.common.environment import PIPELINE_ENVIRONMENT
from feedline.protocol import shared_memory
from feedline.protocol.code import module_state
from feedline.protocol.errors import PipelineError, WorkerError

_START_TIMEOUT_SECONDS = 120
_TERMINATE_TIMEOUT_SECONDS = 2
_MAX_RESTARTS, _RESTART_WINDOW_SECONDS = 2, 60

log = logging.getLogger("feedline.client")  # The name that trainers configure.


class EmbeddedWorker:
    """A worker subprocess that serves one pipeline on a Unix socket.

    Args:
        pipeline: The Pipeline object, which is pickled with the module state that it reads.
        processes: The number of compute processes, or None for the worker's default.

    Attributes:
        address: The gRPC target of the socket.
        receiver: The loader's side of the shared-memory transport to this worker.

    Raises:
        PipelineError: If `pipeline` cannot be pickled.
    """

    def __init__(self, pipeline: Any, processes: int | None) -> None:
        try:
            pickled_pipeline, state = module_state.pickle_with_state(pipeline)
        except Exception as error:
            raise PipelineError(
                f"The pipeline cannot be handed to its worker process: {error}. Let its functions "
                "open such objects themselves, instead of referring to open ones."
            ) from error
        self._directory = Path(tempfile.mkdtemp(prefix="feedline-"))
        self._socket_path = self._directory / "socket"
        self.address = f"unix:{self._socket_path}"
        import_paths = [os.path.abspath(entry) for entry in sys.path]
        self._stdin_payload = (import_paths, pickled_pipeline, state)
        self._shared_file = shared_memory.create_shared_file()
        self.receiver = shared_memory.SharedMemoryReceiver(self._shared_file)
        arguments = (self._directory, os.getpid(), processes or 0, self._shared_file.fileno())
        self._arguments = list(map(str, arguments))
        # A restart uses the original directory, because the pipeline's paths may be relative.
        self._working_directory = os.getcwd()
        self._environment = {**os.environ, **PIPELINE_ENVIRONMENT}
        self._lock, self._is_closed = threading.Lock(), False
        self._start_times: deque[float] = deque(maxlen=1 + _MAX_RESTARTS)
        self._start_process()

    def wait_until_listening(self) -> None:
        """Waits up to two minutes for the socket. Connecting earlier would incur gRPC's backoff.

        Raises:
            WorkerError: If the worker exits repeatedly.
        """
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self._socket_path.exists() and time.monotonic() < deadline:
            self.check_running()
            time.sleep(0.01)

    def restart_if_exited(self) -> None:
        """Restarts the worker if it has exited, unless it is in a crash loop. Thread-safe."""
        with self._lock:
            has_exited = self._process.poll() is not None
            if has_exited and not self._is_closed and not self._has_reached_restart_limit():
                log.warning("The embedded worker ended with status %d", self._process.returncode)
                self._start_process()

    def check_running(self) -> None:
        """Restarts the worker if it has exited, or raises WorkerError if it is in a crash loop."""
        self.restart_if_exited()
        if (status := self._process.poll()) is not None and self._has_reached_restart_limit():
            raise WorkerError(
                f"The embedded worker has ended {len(self._start_times)} times in a row, the last "
                f"with status {status}. Check its output for the cause."
            )

    def close(self) -> None:
        """Stops the worker, releases the shared memory and removes the worker's directory."""
        with self._lock:
            self._is_closed = True
        self._process.terminate()
        try:
            self._process.wait(_TERMINATE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.receiver.close()
        self._shared_file.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _has_reached_restart_limit(self) -> bool:
        return (
            len(self._start_times) > _MAX_RESTARTS
            and time.monotonic() < self._start_times[0] + _RESTART_WINDOW_SECONDS
        )

    def _start_process(self) -> None:
        self._start_times.append(time.monotonic())
        self._socket_path.unlink(missing_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "feedline.worker.embedded", *self._arguments],
            stdin=subprocess.PIPE,
            cwd=self._working_directory,
            env=self._environment,
            pass_fds=[self._shared_file.fileno()],
            # Only the trainer must get Ctrl-C, because it may catch it and then save its state.
            start_new_session=True,
        )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            pickle.dump(self._stdin_payload, stdin)
