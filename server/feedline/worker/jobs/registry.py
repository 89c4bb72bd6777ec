"""The pipelines that a worker has open, and the loaders that hold leases on them."""

import asyncio
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from feedline.core import digesting
from feedline.core.tracebacks import format_user_traceback
from feedline.execution import bucket_fitting
from feedline.execution.probe import Probe, build_block_schema, compare_probes, probe_source
from feedline.execution.program import Program
from feedline.execution.side_inputs import summarize_inputs
from feedline.ordering.plan import Identity, Plan
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import FeedlineError, PipelineError, WorkerError
from feedline.protocol.grpc_options import LEASE_SECONDS
from feedline.worker.compute.main import CallResult, pickle_job
from feedline.worker.compute.verification import CodeRecord
from feedline.worker.jobs.catalog import Catalog
from feedline.worker.scheduling.job_queue import JobQueue, SideInputLog
from feedline.worker.scheduling.scheduler import Scheduler

MAX_OPEN_JOBS = 64
_MAX_LEASES = 16384
# A loader that found another version retries every few seconds, which renews its claim.
_CLAIM_SECONDS = 20.0

log = logging.getLogger(__name__)


class VersionMismatchError(Exception):
    """The worker's data or code is not the version that the loader runs."""


class _JobSpec(NamedTuple):
    """What a loader asks for, without the version."""

    pipeline: str
    args: str
    whole_batches: bool

    @classmethod
    def from_proto(cls, request: pb.Job) -> _JobSpec:
        return cls(request.pipeline, request.args, request.whole_batches)


@dataclass(eq=False)
class Job:
    """One version of a pipeline with its arguments, validated and ready to compute.

    Attributes:
        queue: The job's state in the scheduler.
        plan: The Plan, as JSON.
        version: Identifies the code, the data and the side inputs.
        static_version: The version without the side inputs, which only the probes can find.
        mtime_digest: A digest of the source files' modification times.
        probe_digest: A digest of each source's first rows.
        leases: By loader, the time of its last call.
        claims: By loader, another version that it asked for, and when. Such a loader may belong to
            the same trainer as those with leases.
        active_call_count: The number of calls that may be waiting for its blocks.
        may_have_blocks: Whether the scheduler may have blocks to free once the job is unused.
    """

    queue: JobQueue
    plan: bytes
    version: str
    static_version: str
    mtime_digest: str
    probe_digest: int
    leases: dict[str, float] = field(default_factory=dict)
    claims: dict[str, tuple[str, float]] = field(default_factory=dict)
    active_call_count: int = 0
    may_have_blocks: bool = False

    def renew_lease(self, loader: str) -> None:
        """Starts or extends the lease of `loader`."""
        if loader in self.leases or len(self.leases) < _MAX_LEASES:
            self.leases[loader] = time.monotonic()
        self.may_have_blocks = True

    def has_leases(self) -> bool:
        """Removes expired leases, and returns whether any remain."""
        cutoff = time.monotonic() - LEASE_SECONDS
        self.leases = {
            loader: last_seen for loader, last_seen in self.leases.items() if last_seen > cutoff
        }
        return bool(self.leases)

    def expire_claims(self) -> None:
        """Removes the claims that have not been renewed."""
        cutoff = time.monotonic() - _CLAIM_SECONDS
        self.claims = {loader: claim for loader, claim in self.claims.items() if claim[1] > cutoff}


class _BuiltProgram(NamedTuple):
    program: Program
    identity: Identity
    record: CodeRecord
    pickled_job: bytes


class JobRegistry:
    """Opens the pipelines of `catalog` on request, and frees unused jobs' blocks in `scheduler`.

    It belongs to the event loop. Each pipeline's function runs in a thread of its own.
    """

    def __init__(self, catalog: Catalog, scheduler: Scheduler) -> None:
        self._catalog, self._scheduler = catalog, scheduler
        self._jobs: dict[tuple[_JobSpec, str], Job] = {}  # By spec and version.
        self._open_tasks: dict[_JobSpec, asyncio.Task[Job]] = {}
        self._retired_jobs: list[Job] = []  # No longer served, but calls or blocks may remain.
        self._job_keys = map(str, itertools.count())
        self._initial_environment = dict(os.environ)

    def __len__(self) -> int:
        return len(self._jobs)

    async def get_or_open_job(self, request: pb.Job) -> Job:
        """Returns the job that `request` names, opening it if needed, and renews the lease.

        Without a version in `request`, the job is planned from the files as they are now.

        Raises:
            VersionMismatchError: If opening the pipeline gives another version than requested.
            FeedlineError: If the pipeline does not open, or MAX_OPEN_JOBS jobs have leases.
        """
        spec = _JobSpec.from_proto(request)
        job = self._jobs.get((spec, request.version))
        if job is None:
            if spec not in self._open_tasks:  # The hosts of one trainer all ask at once.
                task = self._open_tasks[spec] = asyncio.create_task(self._open_job(spec))
                task.add_done_callback(lambda _: self._remove_open_task(spec))
            job = await asyncio.shield(self._open_tasks[spec])
            if request.version not in ("", job.version):
                if len(job.claims) < _MAX_LEASES:
                    job.claims[request.loader] = (request.version, time.monotonic())
                raise VersionMismatchError(f"it has version {job.version}, not {request.version}")
        job.renew_lease(request.loader)
        return job

    def renew_lease(self, request: pb.Job) -> None:
        """Renews the loader's lease on the job that `request` names, if it is open."""
        if (job := self._jobs.get((_JobSpec.from_proto(request), request.version))) is not None:
            job.renew_lease(request.loader)

    def list_other_versions(self, request: pb.Job, job: Job) -> list[str]:
        """Returns the versions of `request`'s pipeline, besides `job`'s, that loaders now use."""
        leased_versions = [
            other.version
            for other in self._list_jobs(_JobSpec.from_proto(request))
            if other is not job and other.has_leases()
        ]
        job.expire_claims()
        return leased_versions + sorted({version for version, _ in job.claims.values()})

    def end_lease(self, request: pb.Job) -> None:
        """Ends the loader's leases and claims on all versions of `request`'s pipeline."""
        for job in self._list_jobs(_JobSpec.from_proto(request)):
            job.claims.pop(request.loader, None)
            job.leases.pop(request.loader, None)
            self._free_blocks_if_unused(job)

    def free_unused_jobs(self) -> None:
        """Frees the blocks of jobs whose loaders disconnected without a Close call."""
        for job in (*self._jobs.values(), *self._retired_jobs):
            job.expire_claims()
            self._free_blocks_if_unused(job)
        self._retired_jobs = [job for job in self._retired_jobs if job.may_have_blocks]

    def _list_jobs(self, spec: _JobSpec) -> list[Job]:
        return [job for (job_spec, _), job in self._jobs.items() if job_spec == spec]

    def _free_blocks_if_unused(self, job: Job) -> None:
        if not job.has_leases() and not job.active_call_count and job.may_have_blocks:
            self._scheduler.abandon_job(job.queue)
            job.may_have_blocks = bool(job.queue.batches)

    def _remove_open_task(self, spec: _JobSpec) -> None:
        task = self._open_tasks.pop(spec)
        if not task.cancelled() and (error := task.exception()):
            log.warning("Pipeline %r did not open: %s", spec.pipeline[:100], error)

    async def _open_job(self, spec: _JobSpec) -> Job:
        self._retire_idle_jobs()
        built = await _run_in_daemon_thread(self._build_program, spec)
        static_version, mtime_digest = built.identity.version, built.program.digest_mtimes()
        for job in self._list_jobs(spec):
            is_same = (job.static_version, job.mtime_digest) == (static_version, mtime_digest)
            if is_same and await _are_inputs_current(job.queue.side_inputs):
                return job
        if bucket_fitting.requires_fitting(built.program):
            built = await self._fit_widths(built)
        job_key, program = next(self._job_keys), built.program
        whole_batches = spec.whole_batches and not program.order.shapes
        start_time = time.monotonic()
        replies = await self._probe_sources(built, job_key, whole_batches)
        if any(reply.has_read_own_output for reply in replies):
            # A file that is downloaded on first use must count as on a worker that already has it.
            job_key = next(self._job_keys)
            replies = await self._probe_sources(built, job_key, whole_batches)
        probes = [reply.result for reply in replies]
        inputs = [side_input for reply in replies for side_input in reply.side_inputs]
        identity = msgspec.structs.replace(built.identity, side_inputs=summarize_inputs(inputs))
        version = identity.version
        block_schema = build_block_schema(program, probes, whole_batches)
        plan = Plan(
            identity, program.partitions, program.order, block_schema.schema, block_schema.shapes
        )
        probe_digest = int(digesting.digest_data([probe.digest for probe in probes]), 16)
        queue = JobQueue(
            job_key,
            built.pickled_job,
            block_schema,
            program,
            # Until it has computed blocks, the probes are the only estimate of their duration.
            max_batch_seconds=(time.monotonic() - start_time) / 2,
            side_inputs=SideInputLog(inputs),
        )
        # If this version is open, its files have been modified since, so its blocks may be stale.
        if previous_job := self._jobs.get((spec, version)):
            previous_job.leases.clear()
            self._retired_jobs.append(previous_job)
        job = self._jobs[spec, version] = Job(
            queue, msgspec.json.encode(plan), version, static_version, mtime_digest, probe_digest
        )
        log.info(
            "Opened pipeline %r with args %s as version %s",
            spec.pipeline,
            spec.args,
            version,
            extra={"pipeline": spec.pipeline, "version": version},
        )
        return job

    def _retire_idle_jobs(self) -> None:
        """Retires jobs without leases, oldest first, until at most MAX_OPEN_JOBS are open."""
        idle_keys = [key for key, job in self._jobs.items() if not job.has_leases()]
        while len(self._jobs) + len(self._open_tasks) > MAX_OPEN_JOBS:
            if not idle_keys:
                raise WorkerError(
                    f"The worker has {MAX_OPEN_JOBS} pipelines open, which is its limit. Close "
                    "loaders that are no longer used."
                )
            self._retired_jobs.append(self._jobs.pop(idle_keys.pop(0)))

    def _build_program(self, spec: _JobSpec) -> _BuiltProgram:
        """Builds the pipeline in the front process.

        This process never calls row functions, so their globals are as they were on import, and
        the identity is the same on every worker.
        """
        pipeline = self._catalog.build_pipeline(spec.pipeline, spec.args)
        try:
            program = open_program(pipeline)
            identity = compute_identity(program)
            if self._catalog.globals_snapshot is not None:
                self._catalog.globals_snapshot.verify_globals(
                    [function for chain in program.chains for function in chain.list_functions()]
                )
            changes = self._initial_environment.items() ^ dict(os.environ).items()
            changed_variables = {name for name, _ in changes}
            record = CodeRecord.from_program(program, self._catalog.assignments, changed_variables)
        except FeedlineError:
            raise
        except Exception as error:
            raise PipelineError(
                f"The pipeline did not open: {error}{format_user_traceback(error)}"
            ) from None
        try:
            return _BuiltProgram(program, identity, record, pickle_job(program, record))
        except Exception as error:
            raise PipelineError(
                f"The pipeline cannot be handed to the compute processes: {error}. Use functions "
                "defined with def at the top level of the file, and let them open such objects."
            ) from None

    async def _fit_widths(self, built: _BuiltProgram) -> _BuiltProgram:
        reply = await self._scheduler.call_function(
            bucket_fitting.fit_widths, next(self._job_keys), built.pickled_job
        )
        program = bucket_fitting.apply_widths(built.program, reply.result)
        pickled_job = await asyncio.to_thread(pickle_job, program, built.record)
        return built._replace(program=program, pickled_job=pickled_job)

    async def _probe_sources(
        self, built: _BuiltProgram, job_key: str, whole_batches: bool
    ) -> list[CallResult[Probe]]:
        """Computes each source's first rows in two processes, and checks that they are equal."""
        replies = []
        for source_index in range(len(built.program.chains)):
            used_pids = set[int]()
            calls = (
                self._scheduler.call_function(
                    probe_source,
                    job_key,
                    built.pickled_job,
                    source_index,
                    whole_batches,
                    is_thorough,
                    excluded_pids=used_pids,
                )
                for is_thorough in (False, True)
            )
            first, second = await asyncio.gather(*calls, return_exceptions=True)
            if isinstance(first, BaseException):
                raise first
            if isinstance(second, BaseException):
                raise second
            compare_probes(first.result, second.result, "in two processes")
            has_read_own_output = first.has_read_own_output or second.has_read_own_output
            replies.append(first._replace(has_read_own_output=has_read_own_output))
        return replies


async def _are_inputs_current(side_inputs: SideInputLog) -> bool:
    if side_inputs.has_conflict:
        return False
    # A compute process's environment is constant, and differs from the front process's.
    inputs = [
        side_input
        for side_input in side_inputs.inputs.values()
        if side_input.kind != "environment variable"
    ]
    return await asyncio.to_thread(lambda: all(side_input.is_current() for side_input in inputs))


async def _run_in_daemon_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but user code that hangs cannot keep the worker from exiting."""
    future: Future[T] = Future()

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
            except SystemExit as error:
                future.set_exception(PipelineError(f"The pipeline's function called {error!r}."))

    threading.Thread(target=run_function, name="open", daemon=True).start()
    return await asyncio.wrap_future(future)
