"""Opens a pipeline from a file in the Loader's session, so that commands see what trainers do."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from feedline.cli.options import BatchSize
from feedline.client import Loader
from feedline.client.prefetch.step_planner import BatchingConfig
from feedline.client.session import Session, encode_args
from feedline.operators.batch import Unbatch
from feedline.pipeline import Pipeline
from feedline.pipeline.pipeline import get_orders, open_program
from feedline.planner.logical_plan import ChainScan
from feedline.worker.compute import tf_limits
from feedline.worker.jobs.catalog import Catalog

TIMEOUT_SECONDS = 600
_REMOTE_HANDSHAKE_SECONDS = 60


class CommandSession(Session):
    """A started session whose pipeline is also compiled in this process, to explain or trace it.

    Args:
        catalog: The pipelines of the user's file.
        name: The name of the pipeline in `catalog`.
        args: Keyword arguments for its function.
        batch_size: The value of --batch-size.
        default_batch_size: The size to use if the pipeline yields rows and `batch_size` is None.
        processes: The number of compute processes of the embedded worker.
        workers: The addresses of workers that serve `name`. Without any, an embedded one starts.

    Attributes:
        program: The compiled pipeline.
        batch_size: The batch size for a Loader, which is None if the pipeline yields batches.

    Raises:
        click.UsageError: `batch_size` does not suit the pipeline, or an address is invalid.
        FeedlineError: The pipeline cannot be built or opened.
        TimeoutError: No worker opened the pipeline.
    """

    def __init__(
        self,
        catalog: Catalog,
        name: str,
        args: dict[str, Any],
        batch_size: BatchSize,
        *,
        default_batch_size: int | None = None,
        processes: int | None = None,
        workers: tuple[str, ...] = (),
    ) -> None:
        pipeline = catalog.build_pipeline(name, encode_args(args))
        self.batch_size = _resolve_batch_size(name, pipeline, batch_size, default_batch_size)
        self.program = open_program(pipeline)
        # `serve` rejects modified globals, but an embedded worker would receive a copy of them.
        if catalog.globals_snapshot is not None:
            catalog.globals_snapshot.verify_globals(
                [function for chain in self.program.chains for function in chain.list_functions()]
            )
        whole_batches = self.batch_size is None
        if workers:
            with convert_usage_errors():
                super().__init__(
                    name,
                    whole_batches=whole_batches,
                    timeout=_REMOTE_HANDSHAKE_SECONDS,
                    args=args,
                    workers=workers,
                )
        else:
            super().__init__(
                pipeline, whole_batches=whole_batches, timeout=TIMEOUT_SECONDS, processes=processes
            )
        self.start_monitoring()

    @property
    def batching(self) -> BatchingConfig:
        """The batching of the Loader that `open_loader` returns."""
        return BatchingConfig(self.plan, self.batch_size, False, {})

    def open_loader(self) -> Loader:
        """Returns a Loader on the same workers and version, with minimal prefetching."""
        job = self.worker_pool.job
        return Loader(
            job.pipeline,
            args=json.loads(job.args),
            workers=self.addresses,
            batch_size=self.batch_size,
            credentials=self.credentials,
            version=self.version,
            prefetch_bytes=1,
            timeout=TIMEOUT_SECONDS,
        )


@contextmanager
def load_catalog(path: Path) -> Iterator[Catalog]:
    """Imports the file at `path`, and yields its pipelines.

    Within the context, stdout is redirected to stderr, so that what the user's code prints cannot
    corrupt a JSON report.

    Raises:
        PipelineError: The file cannot be imported, or has no pipeline.
    """
    tf_limits.confine_tensorflow()  # The module and traced blocks run here as they do on a worker.
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield Catalog.load(path)
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


def get_only_name(catalog: Catalog) -> str:
    """Returns the name of the only pipeline in `catalog`. Raises UsageError if it has several."""
    if len(catalog.functions) > 1:
        raise click.UsageError(f"Give the pipeline's NAME: one of {', '.join(catalog.functions)}.")
    return next(iter(catalog.functions))


@contextmanager
def convert_usage_errors() -> Iterator[None]:
    """Reraises the ValueError for an invalid address or credential as click.UsageError."""
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _resolve_batch_size(
    name: str, pipeline: Pipeline, batch_size: BatchSize, default: int | None
) -> int | None:
    (order,) = get_orders(name, [pipeline])
    if batch_size == "none":
        return None
    if batch_size is not None:
        if order.shapes:
            raise click.UsageError(
                f"{name} makes its own batches. Leave out --batch-size {batch_size}."
            )
        return batch_size
    chain = next(node for node in order.walk() if isinstance(node, ChainScan)).chains[0]
    batching_operators = [op for op in chain.operators if op.shapes or isinstance(op, Unbatch)]
    if order.shapes or (batching_operators and batching_operators[-1].shapes):
        return None
    if default is None:
        raise click.UsageError(f"{name} yields rows. Give --batch-size, as for the Loader.")
    return default
