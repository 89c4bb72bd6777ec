"""Limits concurrent RPCs, so that no client can exhaust a worker's resources."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from feedline.common.open_files import raise_open_file_limit
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.grpc_options import BUSY_TRAILER

Context = grpc.aio.ServicerContext[Any, Any]

# A Fetch holds memory while its host is slow to read. Other RPCs hold almost none.
MAX_FETCHES, MAX_CALLS, MAX_CALLS_PER_LOADER = 2048, 16384, 64
MAX_NAME_LENGTH = 256
# A loader that still needs a worker never goes this long without an RPC to it.
_IDLE_SECONDS = 0.3


class AdmissionController:
    """Counts the RPCs in flight. It must be created and used on the server's event loop."""

    def __init__(self) -> None:
        self.draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._call_counts_by_loader = Counter[str]()
        self._call_count = self._fetch_count = 0
        self._last_call_ended_at = 0.0
        # Each host has a connection, and the soft limit is often only 1,024 descriptors.
        raise_open_file_limit(MAX_CALLS)

    @asynccontextmanager
    async def admit_call(
        self, job: pb.Job, context: Context, is_fetch: bool = False
    ) -> AsyncIterator[None]:
        """Counts an RPC while the `async with` block runs.

        Args:
            job: The request's job, which identifies the loader.
            context: The RPC's context.
            is_fetch: Whether the RPC also counts towards MAX_FETCHES.

        Raises:
            grpc.aio.AbortError: A name in `job` is too long, or a concurrency limit is reached.
        """
        loader = job.loader
        if max(map(len, (job.pipeline, job.version, loader))) > MAX_NAME_LENGTH:
            message = f"A pipeline's name or version may have {MAX_NAME_LENGTH} characters."
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
        if self._call_counts_by_loader[loader] >= MAX_CALLS_PER_LOADER:
            await reject_call(context, f"{MAX_CALLS_PER_LOADER} calls from this loader")
        if self._call_count >= MAX_CALLS or (is_fetch and self._fetch_count >= MAX_FETCHES):
            await reject_call(context, f"{MAX_FETCHES} fetches or {MAX_CALLS} calls")
        self._update_counts(loader, is_fetch, 1)
        try:
            yield
        finally:
            self._update_counts(loader, is_fetch, -1)
            self._last_call_ended_at = time.monotonic()

    async def drain(self, timeout: float, force_stop: asyncio.Event) -> None:
        """Announces the drain, and waits until idle, `timeout` seconds or `force_stop` is set."""
        self.draining.set_result(None)
        deadline = time.monotonic() + timeout
        while (now := time.monotonic()) < deadline and not force_stop.is_set():
            if not self._call_count and now > self._last_call_ended_at + _IDLE_SECONDS:
                return
            await asyncio.sleep(0.02)

    def _update_counts(self, loader: str, is_fetch: bool, delta: int) -> None:
        self._call_count += delta
        if is_fetch:
            self._fetch_count += delta
        self._call_counts_by_loader[loader] += delta
        if not self._call_counts_by_loader[loader]:
            del self._call_counts_by_loader[loader]


async def reject_call(context: Context, limit_description: str) -> None:
    """Aborts the RPC of `context` with a retryable status that names `limit_description`."""
    message = f"the worker is at its limit of {limit_description}"
    await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message, (BUSY_TRAILER,))
