"""Turns the results of RPCs into connection events, and keeps Watch and Open RPCs running."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from feedline.cluster.assignments import BlockAssignments
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.connection_state import ConnectionEvent, ConnectionState
from feedline.cluster.membership import Membership
from feedline.cluster.rpc_errors import describe_rpc_error, is_busy
from feedline.cluster.stall_detector import StallDetector
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import (
    LEASE_SECONDS,
    MAX_ATTEMPTS,
    MAX_WATCH_SECONDS,
    WATCH_WAIT_SECONDS,
)

CLOSE_TIMEOUT_SECONDS = 0.5
_TICK_SECONDS = 0.25
# The interval between scans of all assigned blocks while every worker is active.
_IDLE_SCAN_SECONDS = 5.0
_BACKOFF_SECONDS = 5.0
# Open lists the files and computes the first blocks, so it may be slow on a healthy worker.
_OPEN_TIMEOUT_SECONDS = 600.0
# Keepalive pings detect a frozen machine. The Watch deadline detects a worker whose Python is
# blocked while gRPC still answers pings. Its grace period grows with the host count: RPCs of other
# hosts may be queued first, and failing over from a busy worker duplicates its work.
_MIN_GRACE_SECONDS, _GRACE_SECONDS_PER_HOST, _MAX_GRACE_SECONDS = 5, 0.25, 30
_WATCHES_PER_SECOND = 16
# A leaving worker is retained at least this long, for the RPCs that were in flight to it.
_MIN_LEAVING_SECONDS = 0.5
# How long a worker is excluded if its processes or disk fail where those of others do not.
_QUARANTINE_SECONDS = 30.0

log = logging.getLogger("feedline.client")  # The name that trainers configure.


class HealthMonitor:
    """Decides when a worker has failed, is draining, can be released, or is usable again.

    Any thread may call the `report_` methods. The Watch and Open RPCs belong to the thread that
    calls `run_loop`.

    Args:
        job: The loader's job. Workers must serve its version.
        membership: The workers to monitor.
        assignments: The blocks to move off workers that are not active.
        closed: Set when the pool closes.
    """

    def __init__(
        self,
        job: pb.Job,
        membership: Membership,
        assignments: BlockAssignments,
        closed: threading.Event,
    ) -> None:
        self.probe_digest = 0  # The digest of the first rows, which every worker must match.
        self.host_count = 1
        self.failover_count = 0
        self.wakeup_event = threading.Event()  # Set it to start the next iteration early.
        self._job, self._membership, self._assignments = job, membership, assignments
        self._closed = closed
        self._failover_lock = threading.Lock()
        self._stall_detector = StallDetector()
        self._open_calls: dict[WorkerConnection, Any] = {}
        self._watch_calls: dict[WorkerConnection, Any] = {}
        self._workers_with_blocks: set[WorkerConnection] = set()
        self._scanned_at = 0.0

    def report_open_result(self, worker: WorkerConnection, call: Any) -> None:
        """Activates `worker` if its finished Open `call` matches the job, or records why not."""
        event, reason = ConnectionEvent.OPEN_REJECTED, ""
        if call.exception() is not None:
            reason = describe_rpc_error(call)
            if call.code() != grpc.StatusCode.FAILED_PRECONDITION:
                event = ConnectionEvent.OPEN_FAILED
        elif (reply := call.result()).HasField("failure"):
            reason = reply.failure.message
        elif reply.version != self._job.version:
            reason = f"it has version {reply.version}, not {self._job.version}"
        elif reply.probe_digest != self.probe_digest:
            reason = "its first rows differ from those of the other workers"
        else:
            event, worker.process_count = ConnectionEvent.OPEN_SUCCEEDED, reply.process_count
        worker.state_machine.apply_event(event, time.monotonic(), reason)

    def report_failed_call(self, worker: WorkerConnection, call: Any) -> None:
        """Marks `worker` unavailable, or sleeps before a retry if `call` failed transiently."""
        if _is_transient_failure(call, self._stall_detector):
            self._closed.wait(_TICK_SECONDS)
        elif not call.cancelled():
            self._mark_unavailable(worker, describe_rpc_error(call))

    def report_block_failure(self, worker: WorkerConnection, error_message: str) -> None:
        """Counts a block that failed on `worker` with `error_message` and succeeded elsewhere.

        After MAX_ATTEMPTS consecutive failures the worker is quarantined, if another is active.
        """
        worker.consecutive_failure_count += 1
        if worker.consecutive_failure_count >= MAX_ATTEMPTS and any(
            other.accepts_blocks for other in self._membership.listed_workers if other is not worker
        ):
            worker.consecutive_failure_count = 0
            worker.state_machine.defer_reopening(time.monotonic() + _QUARANTINE_SECONDS)
            self._mark_unavailable(worker, error_message)

    def run_loop(self, on_tick: Callable[[], None] | None) -> None:
        """Calls `on_tick` and polls the workers several times a second, until the pool closes."""
        while not self._closed.is_set():
            self.wakeup_event.clear()
            self._stall_detector.record_tick()
            try:
                if on_tick is not None:
                    on_tick()
                self._poll_workers(time.monotonic())
            except Exception:  # Without this thread, no unavailable worker would be reopened.
                if not self._closed.is_set():
                    log.exception("Monitoring the workers failed; retry in %g s", _BACKOFF_SECONDS)
                    self._closed.wait(_BACKOFF_SECONDS)
            self.wakeup_event.wait(_TICK_SECONDS)

    def _poll_workers(self, now: float) -> None:
        workers = self._membership.list_all_workers()
        for worker in workers:
            self._poll_watch_call(worker, now)
        active_workers = [worker for worker in workers if worker.accepts_blocks]
        # The scan visits every block, so it is rare while there is nothing to reassign. A worker
        # with a recent assignment is watched in any case.
        scan_interval = _IDLE_SCAN_SECONDS if active_workers == workers else _TICK_SECONDS
        if now >= self._scanned_at + scan_interval:
            self._workers_with_blocks, self._scanned_at = self._assignments.reassign_blocks(), now
        # Only workers in use are watched, or the connection count would be hosts times workers.
        # One is always watched, so that hosts which start later learn of this loader's version.
        last_assigned = max(
            active_workers, key=lambda worker: worker.last_assigned_at, default=None
        )
        for worker in workers:
            status = worker.state_machine.status
            is_needed = (
                worker in self._workers_with_blocks or worker is last_assigned or not active_workers
            )
            if status.state is ConnectionState.REMOVED:
                self._open_calls.pop(worker, None)
                self._watch_calls.pop(worker, None)
                self._membership.discard_worker(worker)
            elif status.unavailable_reason is not None:
                self._reopen_worker(worker, now)
            elif status.leaving_since is not None:
                if is_needed or now <= status.leaving_since + _MIN_LEAVING_SECONDS:
                    self._start_watch_call(worker)
                else:
                    self._release_worker(worker, now)
            elif is_needed or worker.last_assigned_at > now - LEASE_SECONDS:
                self._start_watch_call(worker)

    def _start_watch_call(self, worker: WorkerConnection) -> None:
        if worker in self._watch_calls:
            return
        wait_seconds = get_watch_seconds(len(self._membership.listed_workers))
        grace_seconds = min(
            _MIN_GRACE_SECONDS + _GRACE_SECONDS_PER_HOST * (self.host_count - 1), _MAX_GRACE_SECONDS
        )
        is_draining = worker.state_machine.status.is_draining
        request = pb.WatchRequest(job=self._job, draining=is_draining, wait_seconds=wait_seconds)
        call = worker.stub.Watch.future(request, timeout=wait_seconds + grace_seconds)
        self._watch_calls[worker] = call
        # A bound method would let gRPC's thread keep the whole pool alive.
        call.add_done_callback(partial(_wake_monitor, self.wakeup_event, self._stall_detector))

    def _poll_watch_call(self, worker: WorkerConnection, now: float) -> None:
        if (call := self._watch_calls.get(worker)) is None or not call.done():
            return
        del self._watch_calls[worker]
        if call.exception() is not None:
            if not _is_transient_failure(call, self._stall_detector):
                self._mark_unavailable(worker, describe_rpc_error(call))
        elif call.result().draining:
            if self._apply_failover_event(worker, ConnectionEvent.DRAIN_STARTED, now):
                log.info("Worker %s is draining", worker.address)

    def _mark_unavailable(self, worker: WorkerConnection, reason: str) -> None:
        if self._closed.is_set():
            return
        if self._apply_failover_event(worker, ConnectionEvent.FAILED, time.monotonic(), reason):
            log.warning("Worker %s is unavailable: %s", worker.address, reason)
            worker.cancel_calls()
            self.wakeup_event.set()

    def _apply_failover_event(
        self, worker: WorkerConnection, event: ConnectionEvent, now: float, reason: str = ""
    ) -> bool:
        """Returns whether `event` applied. A worker that drains and then fails counts once."""
        with self._failover_lock:
            previous_state = worker.state_machine.apply_event(event, now, reason)
            if previous_state is ConnectionState.ACTIVE:
                self.failover_count += 1
        return previous_state is not None

    def _release_worker(self, worker: WorkerConnection, now: float) -> None:
        worker.state_machine.apply_event(ConnectionEvent.RELEASED, now, "it has shut down")
        if (call := self._watch_calls.pop(worker, None)) is not None:
            call.cancel()
        # Cancelling Watch ends the lease only if the worker was handling the call at that time.
        worker.stub.Close.future(self._job, timeout=CLOSE_TIMEOUT_SECONDS).exception()

    def _reopen_worker(self, worker: WorkerConnection, now: float) -> None:
        if (call := self._open_calls.get(worker)) is None:
            if now >= worker.state_machine.status.reopen_at:
                worker.reload_certificates()
                request = pb.OpenRequest(job=self._job, omit_plan=True)
                call = worker.stub.Open.future(request, timeout=_OPEN_TIMEOUT_SECONDS)
                self._open_calls[worker] = call
        elif call.done():
            del self._open_calls[worker]
            self.report_open_result(worker, call)
            if worker.unavailable_reason is None:
                log.info("Worker %s is usable", worker.address)
            elif call.code() != grpc.StatusCode.UNAVAILABLE:
                # Each attempt makes the worker list the files again.
                worker.state_machine.defer_reopening(now + _BACKOFF_SECONDS)


def get_watch_seconds(worker_count: int) -> float:
    """Returns how long a Watch RPC waits on the worker in a pool of `worker_count` workers.

    Watch returns as soon as a worker drains, so a large pool can use fewer, longer calls.
    """
    return min(max(worker_count / _WATCHES_PER_SECOND, WATCH_WAIT_SECONDS), MAX_WATCH_SECONDS)


def _is_transient_failure(call: Any, stall_detector: StallDetector) -> bool:
    """Returns whether the failed `call` should be retried on the same worker after a delay."""
    return is_busy(call) or stall_detector.explains_failure(call)


def _wake_monitor(wakeup_event: threading.Event, stall_detector: StallDetector, call: Any) -> None:
    if not _is_transient_failure(call, stall_detector):
        wakeup_event.set()
