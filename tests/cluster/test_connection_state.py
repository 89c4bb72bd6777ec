"""The connection state machine, compared with a model of independent flags."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from feedline.cluster.connection_state import ConnectionEvent as Event
from feedline.cluster.connection_state import ConnectionState as State
from feedline.cluster.connection_state import ConnectionStateMachine

OPEN_EVENTS = (Event.OPEN_SUCCEEDED, Event.OPEN_REJECTED, Event.OPEN_FAILED)


@dataclass
class ReferenceModel:
    is_listed: bool = True
    is_usable: bool = False
    is_draining: bool = False
    has_lease: bool = False
    leaving_since: float | None = None
    reason: str | None = "it has not answered yet"

    def apply_event(self, event, now, reason):
        """Returns whether `event` applies."""
        is_leaving = self.leaving_since is not None
        if event in OPEN_EVENTS and self.is_listed and not is_leaving:
            self.is_usable = event is Event.OPEN_SUCCEEDED
            self.has_lease = event is not Event.OPEN_FAILED
        elif (event is Event.FAILED and self.is_usable) or (event is Event.RELEASED and is_leaving):
            self.is_usable = self.is_draining = self.has_lease = False
        elif event is Event.DRAIN_STARTED and self.is_usable and not self.is_draining:
            self.is_draining = True
        elif event is Event.UNLISTED and self.is_listed:
            self.is_listed, self.has_lease = False, self.is_usable
        else:
            return False
        if not self.is_usable:
            self.leaving_since = None
        elif not is_leaving and (self.is_draining or not self.is_listed):
            self.leaving_since = now
        self.reason = None if self.is_usable else reason
        return True


def test_random_event_sequences_match_the_reference_model():
    covered = set()
    for seed in range(300):
        rng, machine, model = random.Random(seed), ConnectionStateMachine(), ReferenceModel()
        reopen_at = 0
        for now in range(30):
            if rng.random() < 0.1:
                machine.defer_reopening(reopen_at := now + 30)
            event, state = rng.choice(list(Event)), machine.status.state
            covered.add((state, event))
            expected = state if model.apply_event(event, now, f"event {now}") else None
            assert machine.apply_event(event, now, f"event {now}") is expected, (seed, now)
            status = machine.status
            assert (
                ReferenceModel(
                    is_listed=model.is_listed,
                    is_usable=status.unavailable_reason is None,
                    is_draining=status.is_draining,
                    has_lease=status.may_hold_lease,
                    leaving_since=status.leaving_since,
                    reason=status.unavailable_reason,
                )
                == model
            ), (seed, now)
            assert status.reopen_at == reopen_at
            is_active = model.is_usable and model.leaving_since is None
            assert (status.state is State.ACTIVE) == is_active
            assert (status.state is State.REMOVED) == (not model.is_usable and not model.is_listed)
    assert len(covered) == len(State) * len(Event)


def test_a_late_open_reply_does_not_activate_an_unlisted_worker():
    machine = ConnectionStateMachine()
    machine.apply_event(Event.UNLISTED, 0, "unlisted")
    assert machine.apply_event(Event.OPEN_SUCCEEDED, 1) is None
    assert machine.status.state is State.REMOVED


def test_exactly_one_of_concurrent_failures_leaves_the_active_state():
    machine, barrier = ConnectionStateMachine(), threading.Barrier(4)

    def report_failure(thread_index):
        barrier.wait()
        return machine.apply_event(Event.FAILED, 0, str(thread_index))

    with ThreadPoolExecutor(4) as executor:
        for _ in range(10):
            machine.apply_event(Event.OPEN_SUCCEEDED, 0)
            previous_states = list(executor.map(report_failure, range(4)))
            assert previous_states.count(None) == 3
            assert machine.status.unavailable_reason == str(previous_states.index(State.ACTIVE))
