"""Groups the RPCs of one run of a loader, so that they can be cancelled together."""

import threading
from typing import Any
from weakref import WeakSet


class StoppedError(Exception):
    """Unwinds a background thread whose run has ended."""


class RpcGroup:
    """A thread-safe cancellation scope for RPCs and sleeps."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._calls: WeakSet[Any] = WeakSet()

    def track_call[T](self, call: T) -> T:
        """Adds `call` to the group and returns it. Cancels it if the group has stopped."""
        with self._lock:
            self._calls.add(call)
        if self.stopped.is_set():
            self.stop()
        return call

    def sleep_unless_stopped(self, seconds: float = 0) -> None:
        """Sleeps for `seconds`. Raises StoppedError as soon as the group has stopped."""
        if self.stopped.wait(seconds):
            raise StoppedError

    def stop(self) -> None:
        """Cancels all current and future calls of the group, and interrupts its sleeps."""
        self.stopped.set()
        with self._lock:
            calls = list(self._calls)
        for call in calls:
            call.cancel()
