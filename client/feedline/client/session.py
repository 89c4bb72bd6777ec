"""A pipeline that is open on its workers. The Loader and the commands each use one."""

import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import msgspec

from feedline.cluster.credentials import Credentials
from feedline.cluster.embedded import EmbeddedWorker
from feedline.cluster.handshake import open_plan
from feedline.cluster.worker_pool import WorkerPool
from feedline.common.validation import validate_optional_count
from feedline.protocol import feedline_pb2 as pb

# The name under which an embedded worker serves its only pipeline.
_EMBEDDED_PIPELINE_NAME = "pipeline"


class Session:
    """Starts an embedded worker or connects to workers, and performs the handshake.

    The session owns the worker pool and the embedded worker. Call `start_monitoring` before
    requesting blocks, and `close` at the end. If the constructor raises, nothing is left running.

    Args:
        pipeline: The name of a pipeline that `workers` serve, or a Pipeline object, for which an
            embedded worker is started.
        whole_batches: Whether each element of the pipeline is one batch rather than one row.
        timeout: Seconds to wait for a worker to open the pipeline.
        args: Keyword arguments for the named pipeline's function, as JSON values.
        workers: "host:port", or a sequence of them. Only for a named pipeline.
        credentials: TLS and a token for `workers`. None reads them from the environment.
        version: The version to open where workers serve several.
        processes: The number of compute processes of the embedded worker.

    Attributes:
        plan: The order, schema, partitions and identity that the workers agree on.
        worker_pool: The connections to the workers. Its `job` has the negotiated version.
        embedded_worker: The worker process that this session started, if any.
        addresses: `workers`, or the address of the embedded worker.
        credentials: The credentials for `addresses`.

    Raises:
        TypeError: `pipeline` is neither a name nor a Pipeline, or `args` is not JSON.
        ValueError: The arguments conflict, or an address or a credential is invalid.
        PipelineError: The pipeline cannot be pickled or opened.
        WorkerError: The workers reject the client, or serve different versions.
        TimeoutError: No worker opened the pipeline within `timeout`.
    """

    def __init__(
        self,
        pipeline: Any,
        *,
        whole_batches: bool,
        timeout: float,
        args: Mapping[str, Any] | None = None,
        workers: str | Sequence[str] | None = None,
        credentials: Credentials | None = None,
        version: str | None = None,
        processes: int | None = None,
    ) -> None:
        _validate_pipeline_arguments(pipeline, args, workers, processes)
        job = pb.Job(
            pipeline=_EMBEDDED_PIPELINE_NAME if workers is None else pipeline,
            args=encode_args(args),
            whole_batches=whole_batches,
            version=version,
            loader=secrets.token_hex(8),
        )
        self.embedded_worker: EmbeddedWorker | None = None
        with ExitStack() as resources:
            if workers is None:
                processes = validate_optional_count("processes", processes)
                self.embedded_worker = EmbeddedWorker(pipeline, processes)
                resources.callback(self.embedded_worker.close)
                self.embedded_worker.wait_until_listening()
                # File permissions protect the socket, so the environment's credentials are unused.
                workers, credentials = self.embedded_worker.address, Credentials()
            # A bare port number is wrapped too, so that address validation reports it.
            self.addresses = [workers] if isinstance(workers, str | int) else list(workers)
            self.credentials = credentials
            self.worker_pool = WorkerPool(self.addresses, job, credentials)
            resources.callback(self.worker_pool.close)
            self.plan = open_plan(self.worker_pool, timeout, self.check_embedded_worker)
            self._resources = resources.pop_all()

    @property
    def version(self) -> str:
        """The version of the pipeline that the handshake selected."""
        return self.worker_pool.job.version

    def start_monitoring(self, host_count: int = 1) -> None:
        """Starts the threads that watch the workers and restart the embedded one.

        Args:
            host_count: About how many hosts read the same blocks. It must be known before the
                first Watch call, whose deadline allows for the calls of all hosts.
        """
        self.worker_pool.host_count = host_count
        embedded_worker = self.embedded_worker
        self.worker_pool.start(embedded_worker.restart_if_exited if embedded_worker else None)

    def check_embedded_worker(self) -> None:
        """Restarts the embedded worker if it has exited. Raises WorkerError if it keeps exiting."""
        if self.embedded_worker is not None:
            self.embedded_worker.check_running()

    def close(self) -> None:
        """Closes the connections, and then stops the embedded worker. It is idempotent."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def encode_args(args: Mapping[str, Any] | None) -> str:
    """Returns `args` as the canonical JSON that identifies a job. Paths become strings.

    Raises:
        TypeError: `args` is not a mapping, or holds a value that JSON cannot represent.
    """

    def encode_path(value: Any) -> str:
        if not isinstance(value, os.PathLike):
            raise TypeError(f"args must hold JSON values, not {value!r}.")
        return os.fspath(value)

    if not isinstance(args, Mapping | None):
        raise TypeError(f"args must be a dict from a parameter's name to its value, not {args!r}.")
    # Only the names are sorted: the order within a value, such as a mixture's, can matter.
    return msgspec.json.encode(dict(sorted((args or {}).items())), enc_hook=encode_path).decode()


def _validate_pipeline_arguments(
    pipeline: Any, args: Any, workers: Any, processes: int | None
) -> None:
    if isinstance(pipeline, str):
        if not workers:
            raise ValueError(f"Pipeline {pipeline!r} is a name, so give workers='host:port' too.")
        if processes is not None:
            raise ValueError("processes is for a Pipeline object. Give it to `feedline serve`.")
    elif not _is_pipeline(pipeline):
        hint = " Call it, and give the result." if callable(pipeline) else ""
        raise TypeError(f"pipeline must be a name or a Pipeline, not {pipeline!r}.{hint}")
    elif workers is not None or args:
        raise ValueError(
            "A Pipeline object takes neither workers nor args, as no code crosses the network. "
            "Serve its function with `feedline serve`, and give the function's name."
        )


def _is_pipeline(value: Any) -> bool:
    # The client must not import the module. If a Pipeline exists, it is already imported.
    module = sys.modules.get("feedline.pipeline")
    return module is not None and isinstance(value, module.Pipeline)
