"""The workers of one loader: the entry point to membership, health and block assignment."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from feedline.cluster.assignments import BlockAssignments, select_worker
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.credentials import ChannelFactory, Credentials
from feedline.cluster.health_monitor import CLOSE_TIMEOUT_SECONDS, HealthMonitor
from feedline.cluster.membership import Membership
from feedline.cluster.side_inputs import SideInputChecker
from feedline.ordering.windows import BlockDescriptor
from feedline.protocol import feedline_pb2 as pb

_RESOLVE_INTERVAL_SECONDS = 5.0
_MAX_REPORTED_WORKERS = 8


class WorkerPool:
    """A worker is usable once it has answered Open with the job's version, and until an RPC fails.

    Args:
        targets: `host:port` strings. A host name may resolve to many workers.
        job: The job that every RPC names. The handshake sets its version.
        credentials: For TLS and tokens. By default, those in the environment.

    Raises:
        ValueError: A target is malformed, or a credential file is invalid.
        TypeError: `credentials` is not a Credentials.
    """

    def __init__(
        self, targets: Sequence[str], job: pb.Job, credentials: Credentials | None = None
    ) -> None:
        self.job, self.channel_factory = job, ChannelFactory(credentials)
        self._closed = threading.Event()
        self._lock = threading.Lock()  # Prevents new connections once `close` has started.
        self._threads: list[threading.Thread] = []
        self._membership = Membership(targets, self.channel_factory)
        self._side_input_checker = SideInputChecker()
        self.assignments = BlockAssignments(job, self.assign_worker)
        self.health_monitor = HealthMonitor(job, self._membership, self.assignments, self._closed)

    @property
    def workers(self) -> list[WorkerConnection]:
        """The workers that the targets resolve to, usable or not, sorted by address."""
        return self._membership.listed_workers

    @property
    def failover_count(self) -> int:
        """How often an active worker has failed or started to drain."""
        return self.health_monitor.failover_count

    @property
    def host_count(self) -> int:
        """The approximate number of hosts that read the same blocks."""
        return self.health_monitor.host_count

    @host_count.setter
    def host_count(self, host_count: int) -> None:
        self.health_monitor.host_count = host_count

    def resolve_addresses(self) -> None:
        """Resolves the targets, and updates `workers`. A failed lookup keeps its last result."""
        host_names = self._membership.resolve_targets()
        with self._lock:
            if not self._closed.is_set():
                self._membership.update_workers(host_names)

    def start(self, on_tick: Callable[[], None] | None = None) -> None:
        """Starts the health and DNS threads. The first calls `on_tick` several times a second."""
        run_monitor = self.health_monitor.run_loop
        self._threads = [
            threading.Thread(
                target=run_monitor, args=[on_tick], name="feedline-health", daemon=True
            ),
            # A separate thread, because a lookup can block for many seconds.
            threading.Thread(target=self._run_resolver, name="feedline-dns", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def assign_worker(
        self, descriptor: BlockDescriptor, avoid: Collection[WorkerConnection] = ()
    ) -> WorkerConnection | None:
        """Returns the worker for `descriptor`, if possible not in `avoid`. See `select_worker`."""
        return select_worker(self._membership, descriptor, avoid)

    def report_failed_call(self, worker: WorkerConnection, call: Any) -> None:
        """Marks `worker` unavailable, or sleeps before a retry if `call` failed transiently."""
        self.health_monitor.report_failed_call(worker, call)

    def report_block_failure(self, worker: WorkerConnection, error_message: str) -> None:
        """Counts a block that failed on `worker` with `error_message` and succeeded elsewhere."""
        self.health_monitor.report_block_failure(worker, error_message)

    def check_side_inputs(self, worker: WorkerConnection, manifest: pb.Manifest) -> None:
        """Raises WorkerError if a side input in `worker`'s `manifest` differs from earlier ones."""
        self._side_input_checker.check_manifest(manifest, worker.address)

    def describe_unavailable(self) -> str:
        """Returns the unavailable workers and unresolved targets with reasons, or "" if none."""
        descriptions = [
            f"{worker.address}: {reason}"
            for worker in self.workers
            if (reason := worker.unavailable_reason) is not None
        ]
        descriptions += [
            f"{target}: it has no address" for target in self._membership.list_unresolved_targets()
        ]
        if (omitted_count := len(descriptions) - _MAX_REPORTED_WORKERS) > 0:
            descriptions[_MAX_REPORTED_WORKERS:] = [f"and {omitted_count} more"]
        return "; ".join(descriptions)

    def close(self) -> None:
        """Stops the threads, ends this loader's leases and closes all channels."""
        with self._lock:
            self._closed.set()
        self.health_monitor.wakeup_event.set()
        for thread in self._threads:
            thread.join(0.2)
        workers = self._membership.list_all_workers()
        close_calls = [
            worker.stub.Close.future(self.job, timeout=CLOSE_TIMEOUT_SECONDS)
            for worker in workers
            if worker.state_machine.status.may_hold_lease
        ]
        for call in close_calls:
            call.exception()  # If Close fails, the lease expires instead.
        for worker in workers:
            worker.channel.close()

    def _run_resolver(self) -> None:
        while not self._closed.wait(_RESOLVE_INTERVAL_SECONDS):
            self.resolve_addresses()
