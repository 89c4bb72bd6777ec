"""Detects that this process was not scheduled, so that its RPC timeouts cause no failover."""

import math
import time
from typing import Any

import grpc

# A shorter stall cannot exhaust the timeout of a keepalive ping or an RPC.
_MIN_STALL_SECONDS = 3.0
# RPCs that timed out during a stall fail within this time after it ends.
_RECOVERY_SECONDS = 1.0
_TIMEOUT_CODES = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)


class StallDetector:
    """Deadlines keep running while a process is suspended, swapped out or starved of the GIL."""

    def __init__(self) -> None:
        self._last_tick_at, self._stall_ended_at = math.inf, -math.inf

    def record_tick(self) -> None:
        """Records that the process is running. One thread must call it several times a second."""
        if (now := time.monotonic()) > self._last_tick_at + _MIN_STALL_SECONDS:
            self._stall_ended_at = now
        self._last_tick_at = now

    def explains_failure(self, call: Any) -> bool:
        """Returns whether a stall may be the reason that `call` has just failed."""
        now = time.monotonic()
        # The calling thread may resume before the one that calls `record_tick`.
        is_tick_overdue = now > self._last_tick_at + _MIN_STALL_SECONDS
        is_recovering = now < self._stall_ended_at + _RECOVERY_SECONDS
        return (is_tick_overdue or is_recovering) and call.code() in _TIMEOUT_CODES
