"""The front process's handles to its compute processes."""

import asyncio
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from feedline.protocol.errors import FeedlineError, WorkerError
from feedline.worker.compute import resources
from feedline.worker.compute.arena import Arena
from feedline.worker.compute.ipc import IpcChannel
from feedline.worker.compute.main import Call, CallResult, ProcessConfig
from feedline.worker.compute.verification import StaleProcessError

# Not multiprocessing's spawn, which would import the user's main script again.
_ENTRY_POINT = "from feedline.worker.compute.main import main; main()"
_POLL_MILLISECONDS = 100


class ComputeProcess:
    """One compute process, which is restarted when it dies or a call times out.

    The event loop calls the public methods. One thread per process owns its channel and arena.

    Args:
        config: Sent to the process when it starts.
        timeout_seconds: The maximum duration of a call.
        arena_bytes: The size of the shared memory for its blocks.

    Attributes:
        is_closed: Whether `kill` or `close` was called.
    """

    def __init__(self, config: ProcessConfig, timeout_seconds: float, arena_bytes: int) -> None:
        self._config, self._timeout_seconds = config, timeout_seconds
        self._arena = Arena(arena_bytes)
        # A restarted process must not see variables that a pipeline's function has set since.
        self._environment = resources.make_compute_environment()
        self.is_closed = False
        self._executor = ThreadPoolExecutor(1, "compute-ipc")
        self._start_child()

    @property
    def pid(self) -> int:
        """The current process ID, which a restart changes."""
        return self._child.pid

    async def call_function[T](
        self,
        function: Callable[..., T],
        job_key: str,
        pickled_job: bytes,
        *arguments: Any,
        excluded_pids: set[int] | None = None,
    ) -> CallResult[T]:
        """Calls `function(program, scratch, *arguments)` in the process. Cancelling restarts it.

        Args:
            function: A function that can be pickled by name.
            job_key: Identifies the job in the process's cache of programs.
            pickled_job: The result of `pickle_job`. It is sent only if that cache lacks the job.
            arguments: The function's remaining arguments.
            excluded_pids: Marks the call as a probe. The process is restarted if its ID is in the
                set, and its ID is then added, so calls that share a set never share a process.

        Returns:
            The function's result, with the side inputs that it read.

        Raises:
            WorkerError: If the process died, timed out, or ran out of a resource.
            FeedlineError: If the function raised an exception.
        """
        call = Call(function, job_key, None, arguments, is_probe=excluded_pids is not None)
        cancel_event = threading.Event()
        try:
            future = self._executor.submit(
                self._run_call, call, pickled_job, excluded_pids, cancel_event
            )
            reply = await asyncio.wrap_future(future)
        except Exception as error:  # The front process lacks memory, descriptors or threads.
            raise WorkerError(f"A compute process could not be used: {error!r}.") from error
        finally:
            cancel_event.set()
        if isinstance(reply, FeedlineError):
            raise reply
        return reply

    def release_free_memory(self) -> None:
        """Trims the arena's free memory, which otherwise happens only during a call."""
        self._executor.submit(self._arena.list_free_ranges)

    def kill(self) -> None:
        """Kills the process without waiting for it, and prevents restarts."""
        self.is_closed = True
        self._child.kill()

    def close(self) -> None:
        """Kills the process, waits for it, and frees its thread and its arena."""
        self.kill()
        self._executor.shutdown(cancel_futures=True)
        self._stop_child()
        self._arena.file.close()

    def _start_child(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        # For a process that hangs in the middle of a message. Python's own timeouts would cost a
        # poll before every read.
        timeval = struct.pack("ll", int(self._timeout_seconds) + 1, 0)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            parent_socket.setsockopt(socket.SOL_SOCKET, option, timeval)
        with child_socket:
            self._channel = IpcChannel(parent_socket)
            descriptors = [child_socket.fileno(), self._arena.file.fileno()]
            child_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY_POINT, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=self._environment,
            )
        self._channel.send_message(self._config)

    def _stop_child(self) -> None:
        self._child.kill()
        self._channel.socket.close()
        self._child.wait()

    def _restart_child(self) -> None:
        self._stop_child()
        if not self.is_closed:
            self._start_child()

    def _run_call(
        self,
        call: Call,
        pickled_job: bytes,
        excluded_pids: set[int] | None,
        cancel_event: threading.Event,
    ) -> Any:
        if self._child.poll() is not None or self._child.pid in (excluded_pids or ()):
            self._restart_child()  # This call did not cause it, so it does not fail.
        try:
            while True:
                if excluded_pids is not None:
                    excluded_pids.add(self._child.pid)
                if (reply := self._exchange_messages(call, cancel_event)) is None:
                    call_with_job = call._replace(pickled_job=pickled_job)
                    reply = self._exchange_messages(call_with_job, cancel_event)
                if not isinstance(reply, StaleProcessError):  # A new process is never stale.
                    return reply
                self._restart_child()
        except TimeoutError, BlockingIOError:
            reason = (
                f"did not finish within the limit of {self._timeout_seconds:g} s (--block-timeout)"
            )
        except MemoryError:
            reason = "sent a block that the worker has no memory for"
        except EOFError, OSError:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(5)
            reason = _describe_exit(self._child.returncode or 0)
        self._restart_child()
        return WorkerError(f"The compute process {reason}.")

    def _exchange_messages(self, call: Call, cancel_event: threading.Event) -> Any:
        self._channel.send_message((call, self._arena.list_free_ranges()))
        poller, deadline = select.poll(), time.monotonic() + self._timeout_seconds
        poller.register(self._channel.socket, select.POLLIN)
        while not poller.poll(_POLL_MILLISECONDS):
            if cancel_event.is_set() or time.monotonic() > deadline:
                raise TimeoutError
            if self._child.poll() is not None:  # A grandchild can keep the socket open.
                raise EOFError
        return self._channel.receive_message(self._arena.claim_buffer)


async def run_hedged[T](
    first_attempt: Awaitable[T], start_hedge: Callable[[], Awaitable[T]], delay_seconds: float
) -> T:
    """Awaits `first_attempt`, and races it against a second attempt if it is slow.

    Args:
        first_attempt: The work.
        start_hedge: Starts the same work again.
        delay_seconds: When to call `start_hedge`. The hedge is cancelled after the same time, since
            the work is then slow rather than hung.

    Returns:
        The hedge's result if it succeeds first. Otherwise, the outcome is that of `first_attempt`.
    """
    attempts = [asyncio.ensure_future(first_attempt)]
    try:
        await asyncio.wait(attempts, timeout=delay_seconds)
        if not attempts[0].done():
            attempts.append(hedge := asyncio.ensure_future(start_hedge()))
            await asyncio.wait(attempts, timeout=delay_seconds, return_when=asyncio.FIRST_COMPLETED)
            if not hedge.cancel() and hedge.exception() is None:
                return hedge.result()
        return await attempts[0]
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.cancelled():
                attempt.exception()  # Otherwise asyncio logs that it was never retrieved.


def _describe_exit(return_code: int) -> str:
    if return_code >= 0:
        return f"exited with status {return_code}; the worker's log may say why"
    signum = -return_code
    hint = ", perhaps for lack of memory" if signum == signal.SIGKILL else ""
    name = signal.Signals(signum).name if signum in set(signal.Signals) else f"signal {signum}"
    return f"was killed by {name}{hint}"
