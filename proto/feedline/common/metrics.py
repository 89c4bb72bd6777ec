"""What the metrics of both sides have in common."""

import threading
import time

# How often a loader tells one of its workers how the trainer is doing.
REPORT_SECONDS = 2.0

_MAX_LABEL_COUNT, _MAX_LABEL_LENGTH = 32, 80


class Stopwatch:
    """Adds up the time inside `with` blocks, which may overlap.

    Open blocks count too, so that a stall shows while it lasts.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may read it in the middle of a change.
        self._seconds, self._open_count, self._changed_at = 0.0, 0, 0.0

    def __enter__(self) -> None:
        self._advance(1)

    def __exit__(self, *_: object) -> None:
        self._advance(-1)

    def get_seconds(self) -> float:
        """Returns the total time so far."""
        return self._advance(0)

    def _advance(self, count_change: int) -> float:
        with self._lock:
            now = time.monotonic()
            self._seconds += self._open_count * (now - self._changed_at)
            self._open_count, self._changed_at = self._open_count + count_change, now
            return self._seconds


class LabelLimiter:
    """Bounds the values of a label that users name. Late ones all become "other"."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def __call__(self, value: str) -> str:
        if value not in self._known and len(self._known) < _MAX_LABEL_COUNT:
            # A lone surrogate would make the whole page of metrics fail to encode.
            self._known[value] = (
                value[:_MAX_LABEL_LENGTH].encode(errors="backslashreplace").decode()
            )
        return self._known.get(value, "other")
