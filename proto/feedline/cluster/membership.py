"""Keeps one connection for each address that the user's targets resolve to."""

import threading
import time
from collections.abc import Mapping, Sequence

from feedline.cluster import addresses
from feedline.cluster.connection import WorkerConnection
from feedline.cluster.connection_state import ConnectionEvent
from feedline.cluster.credentials import ChannelFactory


class Membership:
    """The workers behind `targets`. Lists are replaced, never mutated, so readers need no lock.

    Args:
        targets: `host:port` strings. A host name may resolve to many workers.
        channel_factory: Opens the channels of new connections.

    Raises:
        ValueError: A target is malformed.
    """

    def __init__(self, targets: Sequence[str], channel_factory: ChannelFactory) -> None:
        self.listed_workers: list[WorkerConnection] = []  # Sorted by address, so hosts agree.
        self._unlisted_workers: list[WorkerConnection] = []  # No longer in DNS, but still in use.
        self._addresses_by_target = {
            target: list[str]() for target in map(addresses.validate_address, targets)
        }
        self._channel_factory = channel_factory
        self._lock = threading.Lock()

    def list_all_workers(self) -> list[WorkerConnection]:
        """Returns the listed workers, and then the unlisted ones that are not discarded yet."""
        return [*self.listed_workers, *self._unlisted_workers]

    def list_unresolved_targets(self) -> list[str]:
        """Returns the targets that have never resolved to an address."""
        return [target for target, resolved in self._addresses_by_target.items() if not resolved]

    def resolve_targets(self) -> dict[str, str]:
        """Returns the host name of each address. A failed lookup keeps a target's last result."""
        for target, previous in self._addresses_by_target.items():
            self._addresses_by_target[target] = addresses.resolve_address(target) or previous
        return {
            address: addresses.get_host(target)
            for target, resolved in self._addresses_by_target.items()
            for address in resolved
        }

    def update_workers(self, host_names: Mapping[str, str]) -> None:
        """Lists a worker for each address in `host_names`, and unlists all others."""
        with self._lock:
            remaining = {worker.address: worker for worker in self.listed_workers}
            self.listed_workers = [
                remaining.pop(address)
                if address in remaining
                else WorkerConnection(address, host_names[address], self._channel_factory)
                for address in sorted(host_names)
            ]
            # Kubernetes removes a pod from DNS when it starts to drain, so it still has blocks.
            for worker in remaining.values():
                worker.state_machine.apply_event(
                    ConnectionEvent.UNLISTED, time.monotonic(), "it is no longer in DNS"
                )
            self._unlisted_workers = [*self._unlisted_workers, *remaining.values()]

    def discard_worker(self, worker: WorkerConnection) -> None:
        """Forgets the unlisted `worker`. Its channel closes once its last RPCs have ended."""
        with self._lock:
            self._unlisted_workers = [
                other for other in self._unlisted_workers if other is not worker
            ]
