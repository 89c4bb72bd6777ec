"""A loader's connection to one worker: its channel, its data RPCs and its state."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from feedline.cluster.connection_state import ConnectionState, ConnectionStateMachine
from feedline.cluster.credentials import ChannelFactory
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol import feedline_pb2_grpc
from feedline.protocol.grpc_options import SERVICE


class WorkerConnection:
    """A channel to one worker. It is unavailable until an Open has succeeded.

    Args:
        address: The worker's resolved address.
        host_name: The name that resolved to `address`, which its certificate must have.
        channel_factory: Opens the channel.
    """

    def __init__(self, address: str, host_name: str, channel_factory: ChannelFactory) -> None:
        self.address, self.host_name = address, host_name
        self.state_machine = ConnectionStateMachine()
        self.process_count = 0  # The number of compute processes, from the worker's OpenReply.
        self.last_assigned_at = -math.inf
        # Consecutive blocks that failed on this worker and then succeeded on another. Only the
        # thread that fetches manifests uses it.
        self.consecutive_failure_count = 0
        self._channel_factory = channel_factory
        self._calls_lock = threading.Lock()
        self._calls: WeakSet[Any] = WeakSet()
        self._open_channel()

    @property
    def accepts_blocks(self) -> bool:
        """Whether the worker may be assigned new blocks."""
        return self.state_machine.status.state is ConnectionState.ACTIVE

    @property
    def unavailable_reason(self) -> str | None:
        """Why the worker is not usable, or None if it is active or leaving."""
        return self.state_machine.status.unavailable_reason

    def prepare(self, request: pb.PrepareRequest, timeout: float) -> Any:
        """Starts a Prepare RPC for `request` with `timeout` in seconds, and returns its future."""
        return self._track_call(self.stub.Prepare.future(request, timeout=timeout))

    @contextmanager
    def fetch(self, request: pb.FetchRequest, timeout: float) -> Iterator[Any]:
        """Starts a Fetch RPC for `request` with `timeout` in seconds, and cancels it on exit.

        Yields:
            The call, which iterates over the serialized responses.
        """
        call = self._track_call(self._fetch_method(request, timeout=timeout))
        try:
            yield call
        finally:
            # gRPC never collects the last events of a cancelled single-threaded stream, and has
            # no public API to do so. They would keep its connection open indefinitely.
            call.cancel()
            with suppress(AttributeError):  # Another gRPC release may have other private names.
                while call._state.due:
                    call._consume_next_event()

    def cancel_calls(self) -> None:
        """Cancels all Prepare and Fetch RPCs, which unblocks the threads that wait for them."""
        with self._calls_lock:
            calls = list(self._calls)
        for call in calls:
            call.cancel()

    def reload_certificates(self) -> None:
        """Replaces the channel if certificates were rotated. The old one closes once unused."""
        if self._tls != self._channel_factory.load_tls():
            self._open_channel()

    def _track_call(self, call: Any) -> Any:
        with self._calls_lock:
            self._calls.add(call)
        # If the worker has just failed, `cancel_calls` may have run before `call` was added.
        if self.unavailable_reason is not None:
            call.cancel()
        return call

    def _open_channel(self) -> None:
        self._tls = self._channel_factory.load_tls()
        self.channel = self._channel_factory.open_channel(self.address, self.host_name)
        self.stub: Any = feedline_pb2_grpc.WorkerStub(self.channel)
        # Without a deserializer, the codec reads rows from gRPC's buffer without a copy.
        self._fetch_method: Any = self.channel.unary_stream(
            f"/{SERVICE}/Fetch", pb.FetchRequest.SerializeToString
        )
