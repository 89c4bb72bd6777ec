"""Starts a worker, and shuts it down in order: notify loaders, drain to a deadline, clean up."""

import asyncio
import errno
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from feedline.common import malloc_tuning
from feedline.core import digesting
from feedline.protocol.errors import WorkerError
from feedline.protocol.grpc_options import SERVER_OPTIONS, SERVICE
from feedline.protocol.transport import GrpcStreamSender, Sender
from feedline.storage import scratch_cache
from feedline.worker import scratch_directory
from feedline.worker.compute import arena, oom_guard
from feedline.worker.compute.main import ProcessConfig
from feedline.worker.compute.pool import ComputeProcess
from feedline.worker.jobs.catalog import Catalog
from feedline.worker.jobs.registry import JobRegistry
from feedline.worker.metrics import Metrics
from feedline.worker.rpc.admission import MAX_CALLS, AdmissionController
from feedline.worker.rpc.security import SecurityConfig
from feedline.worker.rpc.service import Service
from feedline.worker.scheduling.block_store import BlockStore
from feedline.worker.scheduling.scheduler import Scheduler

# By default, metrics are on the gRPC port plus this, so that each worker has its own.
METRICS_PORT_OFFSET = 2000

_TICK_SECONDS = 0.5
# Without a grace period, gRPC makes every client log an error.
_SHUTDOWN_GRACE_SECONDS = 0.2
# Spilled blocks may use the scratch space divided by this.
_SPILL_DIVISOR = 4
# gRPC would cancel calls at random once 1,000 wait for Python, far below MAX_CALLS.
_BACKLOG_OPTIONS = [
    ("grpc.server.max_pending_requests", MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_CALLS),
]
_HEALTH_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4096)]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """A worker's configuration. Attributes that are not listed are `feedline serve` flags.

    Attributes:
        socket: A Unix socket to listen on instead of `host` and `port`. It disables metrics.
        security: TLS and authentication.
        sender: The worker's side of the transport for Fetch replies.
    """

    processes: int
    host: str = "127.0.0.1"
    port: int = 7070
    socket: Path | None = None
    metrics_port: int | None = None
    health_port: int | None = None
    security: SecurityConfig = field(default_factory=SecurityConfig)
    store_bytes: int = 1 << 30
    scratch_dir: Path | None = None
    scratch_bytes: int | None = None
    block_timeout: float = 240
    drain_seconds: float = 10
    sender: Sender = field(default_factory=GrpcStreamSender)


@dataclass(frozen=True)
class ListenAddresses:
    """The bound addresses of the gRPC service and, if enabled, of metrics and health checks."""

    address: str
    metrics_address: str | None
    health_address: str | None = None


def run_worker(
    catalog: Catalog, settings: Settings, on_ready: Callable[[ListenAddresses], None]
) -> None:
    """Serves until SIGTERM, which drains, or until SIGINT or a second signal, which do not.

    Args:
        catalog: The pipelines to serve.
        settings: The worker's configuration.
        on_ready: Called once the worker accepts connections.

    Raises:
        WorkerError: If a port cannot be bound.
    """
    malloc_tuning.keep_freed_memory()
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(scratch_directory.claim_directory(settings.scratch_dir))
        scratch_bytes = settings.scratch_bytes
        if scratch_bytes is None:
            scratch_bytes = scratch_directory.get_default_limit(directory)
        spill_store = BlockStore(scratch_bytes // _SPILL_DIVISOR)
        cache = scratch_cache.ScratchCache(directory, scratch_bytes - spill_store.limit)
        config = ProcessConfig(
            sys.path, catalog.module, digesting.digest_loaded_user_files(), cache
        )
        processes = []
        # The determinism check needs a second process, even if only one may be busy.
        process_count = max(settings.processes, 2)
        # Twice a process's share of the store, plus a reserve for blocks in transit.
        arena_bytes = 2 * settings.store_bytes // process_count + arena.RESERVE_BYTES
        for _ in range(process_count):
            processes.append(ComputeProcess(config, settings.block_timeout, arena_bytes))
            cleanup.callback(processes[-1].close)
        cleanup.enter_context(
            oom_guard.guard_memory(lambda: [process.pid for process in processes])
        )
        asyncio.run(_serve_rpcs(catalog, settings, processes, (spill_store, directory), on_ready))


async def _serve_rpcs(
    catalog: Catalog,
    settings: Settings,
    processes: list[ComputeProcess],
    spill_storage: tuple[BlockStore, Path],
    on_ready: Callable[[ListenAddresses], None],
) -> None:
    stop_requested, force_stop = asyncio.Event(), asyncio.Event()

    def handle_signal(signal_number: int) -> None:
        if stop_requested.is_set() or signal_number == signal.SIGINT:
            force_stop.set()
        stop_requested.set()

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, handle_signal, signal_number)

    metrics = Metrics(catalog.functions, lambda: [process.pid for process in processes])
    store = BlockStore(settings.store_bytes)
    scheduler = Scheduler(processes, settings.processes, store, spill_storage, metrics)
    jobs = JobRegistry(catalog, scheduler)
    metrics.add_gauge(
        "processes", "Blocks that can be computed at once.", lambda: settings.processes
    )
    metrics.add_gauge("jobs", "Open pipelines.", lambda: len(jobs))
    metrics.add_gauge(
        "wanted_blocks",
        "Queued blocks that hosts wait for.",
        lambda: scheduler.count_queued_blocks(True),
    )
    metrics.add_gauge(
        "ahead_blocks", "Queued blocks for later.", lambda: scheduler.count_queued_blocks(False)
    )
    metrics.add_gauge("store_bytes", "Size of the stored blocks.", lambda: store.total_bytes)
    metrics.add_gauge(
        "store_in_use_bytes", "Size of those not yet sent.", lambda: store.bytes_in_use
    )
    metrics.add_gauge("store_limit_bytes", "Limit of the block store.", lambda: store.limit)

    admission = AdmissionController()
    service = Service(jobs, scheduler, admission, metrics, settings.processes, settings.sender)
    interceptors = settings.security.make_interceptors()
    server = grpc.aio.server(
        None, [service.make_handler()], interceptors, SERVER_OPTIONS + _BACKLOG_OPTIONS
    )
    health_server = grpc.aio.server(options=_HEALTH_OPTIONS)
    health_servicer = health.aio.HealthServicer()
    for grpc_server in (server, health_server):
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, grpc_server)
    await health_servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    addresses = _bind_addresses(server, health_server, settings, metrics)
    await server.start()
    await health_server.start()
    on_ready(addresses)
    maintenance_task = asyncio.create_task(_run_maintenance(jobs, scheduler))
    # Without this task no block would time out, so the worker must stop if it fails.
    maintenance_task.add_done_callback(lambda _: stop_requested.set())
    await stop_requested.wait()
    log.info("Draining")
    await health_servicer.enter_graceful_shutdown()
    await admission.drain(settings.drain_seconds, force_stop)
    await server.stop(_SHUTDOWN_GRACE_SECONDS)
    await health_server.stop(None)
    for process in processes:
        process.kill()
    if not maintenance_task.cancel():
        maintenance_task.result()


async def _run_maintenance(jobs: JobRegistry, scheduler: Scheduler) -> None:
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        jobs.free_unused_jobs()
        scheduler.run_maintenance(_TICK_SECONDS)


def _bind_addresses(
    server: grpc.aio.Server, health_server: grpc.aio.Server, settings: Settings, metrics: Metrics
) -> ListenAddresses:
    if settings.socket is not None:
        server.add_insecure_port(address := f"unix:{settings.socket}")
        return ListenAddresses(address, None)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = _bind_port(
        server, host, settings.port, "--port", settings.security.make_credentials()
    )
    health_address = None
    if settings.health_port is not None:
        health_address = _bind_port(
            health_server, host, settings.health_port, "--health-port", None
        )
    return ListenAddresses(address, f"{host}:{_serve_metrics(settings, metrics)}", health_address)


def _bind_port(
    server: grpc.aio.Server,
    host: str,
    port: int,
    flag: str,
    credentials: grpc.ServerCredentials | None,
) -> str:
    address = f"{host}:{port}"
    try:
        if credentials is None:
            bound_port = server.add_insecure_port(address)
        else:
            bound_port = server.add_secure_port(address, credentials)
    except RuntimeError:
        raise WorkerError(
            f"Cannot listen on {address}. If it is in use, choose another {flag}. Otherwise, check "
            "that --host is an address of this machine."
        ) from None
    return f"{host}:{bound_port}"


def _serve_metrics(settings: Settings, metrics: Metrics) -> int:
    """Starts the metrics server and returns its port: any free one if the default is in use."""
    default_port = settings.port + METRICS_PORT_OFFSET
    if settings.metrics_port is not None:
        ports = [settings.metrics_port]
    elif settings.port > 0 and default_port < 65536:
        ports = [default_port, 0]
    else:
        ports = [0]
    for port in ports:
        try:
            http_server, _ = prometheus_client.start_http_server(
                port, settings.host, metrics.registry
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise WorkerError(f"Cannot serve metrics on port {port}: {error}") from None
        else:
            return http_server.server_port
    raise WorkerError(f"Port {settings.metrics_port} is in use. Choose another --metrics-port.")
