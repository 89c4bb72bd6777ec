"""The state machine of a loader's connection to one worker."""

import threading
from enum import Enum, auto
from typing import NamedTuple


class ConnectionState(Enum):
    """What a loader may use a worker for."""

    UNAVAILABLE = auto()  # Not opened yet, failed or released. Open is retried.
    REJECTED = auto()  # It answered Open with an error or another version. Open is retried.
    ACTIVE = auto()  # It is assigned new blocks.
    # In these three states the worker is leaving. It still serves the blocks that it has.
    DRAINING = auto()  # It has announced its shutdown.
    UNLISTED = auto()  # No target resolves to its address any more.
    UNLISTED_DRAINING = auto()  # Both.
    REMOVED = auto()  # Unlisted and not usable. If the address returns, it gets a new connection.


class ConnectionEvent(Enum):
    """What a loader has observed about a worker."""

    OPEN_SUCCEEDED = auto()
    OPEN_REJECTED = auto()
    OPEN_FAILED = auto()
    FAILED = auto()  # Another RPC failed, or the worker is quarantined.
    DRAIN_STARTED = auto()
    UNLISTED = auto()
    RELEASED = auto()  # The loader no longer needs a leaving worker.


_State, _Event = ConnectionState, ConnectionEvent
_OPEN_RESULTS = {
    _Event.OPEN_SUCCEEDED: _State.ACTIVE,
    _Event.OPEN_REJECTED: _State.REJECTED,
    _Event.OPEN_FAILED: _State.UNAVAILABLE,
}
# Events come from several threads, so they may be stale. One that is not listed is ignored.
_TRANSITIONS: dict[ConnectionState, dict[ConnectionEvent, ConnectionState]] = {
    _State.UNAVAILABLE: {**_OPEN_RESULTS, _Event.UNLISTED: _State.REMOVED},
    _State.REJECTED: {**_OPEN_RESULTS, _Event.UNLISTED: _State.REMOVED},
    _State.ACTIVE: {
        **_OPEN_RESULTS,  # The handshake may open a worker more than once.
        _Event.FAILED: _State.UNAVAILABLE,
        _Event.DRAIN_STARTED: _State.DRAINING,
        _Event.UNLISTED: _State.UNLISTED,
    },
    _State.DRAINING: {
        _Event.FAILED: _State.UNAVAILABLE,
        _Event.RELEASED: _State.UNAVAILABLE,
        _Event.UNLISTED: _State.UNLISTED_DRAINING,
    },
    _State.UNLISTED: {
        _Event.FAILED: _State.REMOVED,
        _Event.RELEASED: _State.REMOVED,
        _Event.DRAIN_STARTED: _State.UNLISTED_DRAINING,
    },
    _State.UNLISTED_DRAINING: {_Event.FAILED: _State.REMOVED, _Event.RELEASED: _State.REMOVED},
    _State.REMOVED: {},
}
_LEAVING_STATES = (_State.DRAINING, _State.UNLISTED, _State.UNLISTED_DRAINING)


class ConnectionStatus(NamedTuple):
    """An immutable snapshot of a connection's state. Times are those of `time.monotonic`."""

    state: ConnectionState = ConnectionState.UNAVAILABLE
    unavailable_reason: str | None = "it has not answered yet"  # None if active or leaving.
    leaving_since: float | None = None  # None unless it is leaving.
    reopen_at: float = 0.0  # The earliest time for the next Open.

    @property
    def is_draining(self) -> bool:
        """Whether the worker itself has announced its shutdown."""
        return self.state in (_State.DRAINING, _State.UNLISTED_DRAINING)

    @property
    def may_hold_lease(self) -> bool:
        """Whether the worker may hold a lease for this loader, which Close should end."""
        return self.state not in (_State.UNAVAILABLE, _State.REMOVED)


class ConnectionStateMachine:
    """The only writer of a connection's status. Any thread may apply events or read `status`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._status = ConnectionStatus()

    @property
    def status(self) -> ConnectionStatus:
        """The current snapshot."""
        return self._status

    def apply_event(
        self, event: ConnectionEvent, now: float, reason: str = ""
    ) -> ConnectionState | None:
        """Performs the transition for `event` atomically.

        Args:
            event: What was observed.
            now: When it was observed.
            reason: Why the worker is not usable, for events that make it so.

        Returns:
            The previous state, or None if `event` does not apply to the state and was ignored.
        """
        with self._lock:
            previous = self._status
            if (state := _TRANSITIONS[previous.state].get(event)) is None:
                return None
            unavailable_reason = leaving_since = None
            if state in _LEAVING_STATES:
                leaving_since = now if previous.leaving_since is None else previous.leaving_since
            elif state is not _State.ACTIVE:
                unavailable_reason = reason
            self._status = ConnectionStatus(
                state, unavailable_reason, leaving_since, previous.reopen_at
            )
            return previous.state

    def defer_reopening(self, reopen_at: float) -> None:
        """Sets `reopen_at` as the earliest time for the next Open."""
        with self._lock:
            self._status = self._status._replace(reopen_at=reopen_at)
