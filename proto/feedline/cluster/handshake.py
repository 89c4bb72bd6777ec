"""Opens a pipeline on all workers, and verifies that they serve the same version of it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
import msgspec

from feedline.cluster.connection import WorkerConnection
from feedline.cluster.rpc_errors import is_busy
from feedline.cluster.tls_diagnosis import is_tls_misconfigured
from feedline.cluster.worker_pool import WorkerPool
from feedline.common import hashing
from feedline.ordering.plan import Plan
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import NotDeterministicError, WorkerError, from_failure
from feedline.protocol.grpc_options import MAX_ATTEMPTS

WARNING_INTERVAL_SECONDS = 30
# Once one worker has opened the pipeline, the others get this timeout, or this multiple of its
# latency if that is longer.
_MIN_STRAGGLER_SECONDS, _STRAGGLER_FACTOR = 15, 3
# The plan grows with the data, so it is requested from only this many workers. If none of them
# returns it, it is requested from all.
_PLAN_REQUEST_COUNT = 4
_RETRYABLE_CODES = (
    grpc.StatusCode.OK,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)

type _OpenCalls = dict[WorkerConnection, Any]
type _OpenReplies = dict[WorkerConnection, pb.OpenReply]

log = logging.getLogger("feedline.client")  # The name that trainers configure.


def open_plan(pool: WorkerPool, timeout: float, check_aborted: Callable[[], None]) -> Plan:
    """Waits until a worker serves the pool's job, and sets the job's version.

    Args:
        pool: The workers. Those that serve the job become active.
        timeout: The maximum time to wait, in seconds.
        check_aborted: Called periodically. It may raise to end the wait.

    Returns:
        The pipeline's plan.

    Raises:
        TimeoutError: No worker opened the pipeline within `timeout`.
        PipelineError: The pipeline or its arguments are invalid.
        NotDeterministicError: Workers of one version computed different first rows.
        WorkerError: The workers reject this client, keep crashing, or serve different versions.
    """
    deadline, backoff_seconds, crash_count = time.monotonic() + timeout, 0.02, 0
    warned_at, plan_request_count = time.monotonic(), _PLAN_REQUEST_COUNT
    while True:
        pool.resolve_addresses()
        calls = _start_open_calls(pool, plan_request_count, max(deadline - time.monotonic(), 0.05))
        calls = _wait_for_calls(calls, check_aborted)
        replies = {worker: call.result() for worker, call in calls.items() if not call.exception()}
        successes = {
            worker: reply for worker, reply in replies.items() if not reply.HasField("failure")
        }
        failures = [reply.failure for reply in replies.values() if reply.HasField("failure")]
        fatal_failures = [failure for failure in failures if failure.kind != pb.Failure.TRANSIENT]
        # If the version is pinned, a worker that cannot open the pipeline is only excluded.
        if fatal_failures and not (successes and pool.job.version):
            raise from_failure(fatal_failures[0])
        if successes:
            # The plan of each version is needed, either to use it or to report how it differs.
            plans = {reply.version: reply.plan for reply in successes.values() if reply.plan}
            if all(reply.version in plans for reply in successes.values()):
                plan = _select_plan(pool, successes, plans)
                _report_results(pool, calls)
                return plan
            if plan_request_count < len(pool.workers):
                plan_request_count = len(pool.workers)
                continue
        crash_count += len(failures)
        if crash_count >= MAX_ATTEMPTS:
            raise from_failure(failures[0])
        _report_results(pool, calls)
        _raise_if_not_retryable(pool, calls)
        check_aborted()
        if time.monotonic() + backoff_seconds > deadline:
            raise TimeoutError(
                f"No worker opened pipeline {pool.job.pipeline!r} in {timeout:g} s. "
                f"{pool.describe_unavailable()}. {_format_hint(pool)}"
            )
        if time.monotonic() > warned_at + WARNING_INTERVAL_SECONDS:
            warned_at = time.monotonic()
            log.warning(
                "Waiting for a worker. %s. %s", pool.describe_unavailable(), _format_hint(pool)
            )
        time.sleep(backoff_seconds)
        backoff_seconds = min(backoff_seconds * 1.5, 1)


def _start_open_calls(pool: WorkerPool, plan_request_count: int, timeout: float) -> _OpenCalls:
    """Requests the version from every worker, and the plan from `plan_request_count` of them."""
    plan_providers = sorted(
        pool.workers, key=lambda worker: hashing.hash_values(pool.job.loader, worker.address)
    )[:plan_request_count]
    calls = {}
    for worker in pool.workers:
        worker.reload_certificates()
        request = pb.OpenRequest(job=pool.job, omit_plan=worker not in plan_providers)
        calls[worker] = worker.stub.Open.future(request, timeout=timeout)
    return calls


def _wait_for_calls(calls: _OpenCalls, check_aborted: Callable[[], None]) -> _OpenCalls:
    """Returns the `calls` that finish. Stragglers are cancelled; their workers may join later."""
    wakeup_event, started_at, deadline = threading.Event(), time.monotonic(), math.inf
    for call in calls.values():
        call.add_done_callback(lambda _: wakeup_event.set())
    while not all(call.done() for call in calls.values()) and time.monotonic() < deadline:
        wakeup_event.wait(0.25)
        wakeup_event.clear()
        check_aborted()
        replies = (call.result() for call in calls.values() if call.done() and not call.exception())
        if deadline == math.inf and any(reply.version for reply in replies):
            now = time.monotonic()
            deadline = now + max(_MIN_STRAGGLER_SECONDS, _STRAGGLER_FACTOR * (now - started_at))
    return {worker: call for worker, call in calls.items() if not call.cancel()}


def _report_results(pool: WorkerPool, calls: _OpenCalls) -> None:
    for worker, call in calls.items():
        pool.health_monitor.report_open_result(worker, call)


def _raise_if_not_retryable(pool: WorkerPool, calls: _OpenCalls) -> None:
    if not calls:
        return
    if not any(call.code() in _RETRYABLE_CODES or is_busy(call) for call in calls.values()):
        raise WorkerError(f"No worker serves {pool.job.pipeline!r}. {pool.describe_unavailable()}.")
    are_unavailable = all(call.code() == grpc.StatusCode.UNAVAILABLE for call in calls.values())
    if are_unavailable and is_tls_misconfigured(calls, pool.channel_factory):
        raise WorkerError(
            f"TLS failed with every worker. {pool.describe_unavailable()}. Check that they have "
            "--tls-cert, and check FEEDLINE_TLS_CA and FEEDLINE_TLS_SERVER_NAME against it."
        )


def _format_hint(pool: WorkerPool) -> str:
    """Includes TLS settings, since a worker disconnects a rejected client without a reason."""
    if (tls := pool.channel_factory.load_tls()) is None:
        tls_hint = "set FEEDLINE_TLS_CA if it has --tls-cert"
    elif tls.cert is None:
        tls_hint = "set FEEDLINE_TLS_CERT and FEEDLINE_TLS_KEY if it has --tls-client-ca"
    else:
        tls_hint = "that its --tls-client-ca has signed this client's certificate"
    return f"Check that `feedline serve` runs there, and {tls_hint}."


def _select_plan(pool: WorkerPool, replies: _OpenReplies, plans: dict[str, bytes]) -> Plan:
    """Returns the plan that `replies` agree on, and pins its version and probe digest in `pool`."""
    first_reply = next(iter(replies.values()))
    plan = _decode_plan(plans[first_reply.version])
    if not pool.job.version:
        _check_single_version(replies, plans, plan)
    if len({reply.probe_digest for reply in replies.values()}) > 1:
        raise NotDeterministicError(
            f"Workers {', '.join(worker.address for worker in replies)} run the same code on the "
            "same files, but their first rows differ. A function depends on its machine or its "
            "environment."
        )
    pool.job.version = first_reply.version
    pool.health_monitor.probe_digest = first_reply.probe_digest
    return plan


def _check_single_version(replies: _OpenReplies, plans: dict[str, bytes], plan: Plan) -> None:
    """Hosts do not communicate, so a host that chose between versions could diverge from others."""
    version = plan.identity.version
    for worker, reply in replies.items():
        if reply.version != version:
            other_identity = _decode_plan(plans[reply.version]).identity
            changes = "; ".join(text for _, text in other_identity.list_differences(plan.identity))
            raise WorkerError(
                f"The workers serve different versions: {next(iter(replies)).address} has "
                f"{version}, and {worker.address} has {reply.version}, in which {changes}. Wait "
                "until they agree, or give every host the same version=."
            )
    for reply in replies.values():
        if reply.other_versions:
            raise WorkerError(
                f"The pipeline's files or code have changed, which makes it version {version}, "
                f"while other loaders still read version {reply.other_versions[0]}. Close those, "
                "or give every host the same version=."
            )


def _decode_plan(encoded_plan: bytes) -> Plan:
    try:
        return msgspec.json.decode(encoded_plan, type=Plan)
    except msgspec.DecodeError as error:
        raise WorkerError(
            f"A worker's plan cannot be read: {error}. Use one release of Feedline on both sides."
        ) from None
