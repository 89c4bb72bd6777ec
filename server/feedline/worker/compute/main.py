"""A compute process: runs the calls that its front process sends, one at a time."""

import gc
import importlib
import io
import os
import pickle
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from feedline.common import malloc_tuning, serialization
from feedline.core import digesting
from feedline.core.tracebacks import format_user_traceback
from feedline.execution import recording
from feedline.execution.program import Program
from feedline.execution.side_inputs import SideInput
from feedline.protocol import shared_memory
from feedline.protocol.errors import FeedlineError, PipelineError, WorkerError
from feedline.storage.scratch_cache import ScratchCache
from feedline.worker.compute import arena, resources, tf_limits
from feedline.worker.compute.ipc import IpcChannel
from feedline.worker.compute.verification import CodeRecord, StaleProcessError, Verifier

_MAX_LOADED_JOBS = 16
_GC_THRESHOLD = 20_000
_OUT_OF_MEMORY_MESSAGE = "A compute process ran out of memory. Give the source smaller blocks."


class ProcessConfig(NamedTuple):
    """The first message to a compute process.

    Attributes:
        sys_path: The front process's `sys.path`.
        module: The served module, which is imported before the first call.
        user_files: By path, the digests of the user's code as the front process imported it.
        scratch: The worker's scratch cache.
    """

    sys_path: list[str]
    module: str | None
    user_files: dict[str, str]
    scratch: ScratchCache


class Call(NamedTuple):
    """A request to run `function(program, scratch, *arguments)`.

    The reply is a CallResult, a FeedlineError, or None if the process needs `pickled_job`.

    Attributes:
        function: The function.
        job_key: Identifies the job whose program is passed.
        pickled_job: The result of `pickle_job`, or None on the first attempt.
        arguments: The remaining arguments.
        is_probe: Whether the side inputs that it reads become part of the job's version.
    """

    function: Callable[..., Any]
    job_key: str
    pickled_job: bytes | None
    arguments: tuple[Any, ...]
    is_probe: bool = False


class CallResult[T](NamedTuple):
    """The reply to a Call that succeeded.

    Attributes:
        result: The function's return value.
        side_inputs: The side inputs that the user's functions read.
        has_read_own_output: Whether they read a file that they had written, such as a download.
    """

    result: T
    side_inputs: list[SideInput]
    has_read_own_output: bool = False


class _LoadedJob(NamedTuple):
    program: Program
    record: CodeRecord


def pickle_job(program: Program, record: CodeRecord) -> bytes:
    """Returns `program` and the `record` of its code, serialized for `Call.pickled_job`."""
    return pickle.dumps(record) + serialization.serialize_value(program)


def _serve_calls(channel: IpcChannel, arena_memory: memoryview) -> None:
    config: ProcessConfig = channel.receive_message()

    def exit_process() -> None:
        shutil.rmtree(config.scratch.directory, ignore_errors=True)
        os._exit(0)

    resources.watch_parent(exit_process)
    sys.path[:] = config.sys_path
    jobs: dict[str, _LoadedJob] = {}
    verifier = Verifier()
    try:
        _import_served_module(config)
        # A block allocates thousands of containers, which the default threshold scans repeatedly.
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        while True:
            call, free_ranges = channel.receive_message()
            # The reply has no variable, which would keep its blocks alive during the next call.
            channel.send_message(
                _handle_call(call, jobs, verifier, config),
                partial(arena.allocate_buffer, arena_memory, free_ranges),
            )
    except EOFError, ConnectionError:
        exit_process()


def _import_served_module(config: ProcessConfig) -> None:
    if config.module is not None:
        importlib.import_module(config.module)
    for path, digest in digesting.digest_loaded_user_files().items():
        if config.user_files.get(path, digest) != digest:
            raise SystemExit(f"{path} has changed since the worker started. Restart the worker.")


def _load_job(pickled_job: bytes, job_key: str, verifier: Verifier) -> _LoadedJob:
    record = pickle.load(stream := io.BytesIO(pickled_job))
    verifier.apply_assignments(record)
    program = pickle.load(stream)
    verifier.verify_code(record, job_key)
    return _LoadedJob(program, record)


def _handle_call(
    call: Call, jobs: dict[str, _LoadedJob], verifier: Verifier, config: ProcessConfig
) -> CallResult[Any] | FeedlineError | None:
    job_key = call.job_key
    try:
        if job_key not in jobs:
            if call.pickled_job is None:
                return None
            if len(jobs) >= _MAX_LOADED_JOBS:
                del jobs[next(iter(jobs))]
            jobs[job_key] = _load_job(call.pickled_job, job_key, verifier)
        job = jobs[job_key] = jobs.pop(job_key)  # The last is the most recently used.
        if not any(chain.list_functions() for chain in job.program.chains):
            return CallResult(call.function(job.program, config.scratch, *call.arguments), [])
        # A function that has memoized a file for another job would not open it again.
        if call.is_probe and recording.has_other_owners(job.record.scope, job_key):
            raise StaleProcessError
        with recording.record_inputs(job.record.scope, job_key) as reads:
            result = call.function(job.program, config.scratch, *call.arguments)
        inputs = reads.list_first_inputs() if call.is_probe else reads.list_shared_inputs()
        verifier.verify_variables(job.record, inputs)
        return CallResult(result, inputs, reads.has_read_own_output)
    except FeedlineError as error:
        if isinstance(error.__cause__, MemoryError):  # It is transient: a retry may have memory.
            return WorkerError(f"{_OUT_OF_MEMORY_MESSAGE} {error}")
        return error
    except MemoryError:
        return WorkerError(_OUT_OF_MEMORY_MESSAGE)
    except Exception as error:
        return PipelineError(f"The pipeline failed: {error!r}{format_user_traceback(error)}")


def main() -> None:
    """Serves calls. `sys.argv` holds the file descriptors of the socket and of the arena."""
    # A terminal or a cluster scheduler signals the whole process group, but only the front process
    # may stop this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    malloc_tuning.keep_freed_memory()
    tf_limits.confine_tensorflow()
    resources.raise_oom_score()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    with os.fdopen(int(sys.argv[2]), "r+b") as arena_file:
        arena_memory = shared_memory.map_shared_file(arena_file)
    _serve_calls(IpcChannel(connection), arena_memory)
