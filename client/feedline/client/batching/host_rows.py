"""The part of a global batch that one host holds."""

from collections.abc import Collection
from typing import NamedTuple


class HostRows(NamedTuple):
    """The `rows` that this host holds of a physical batch of `size` rows."""

    rows: Collection[int]
    size: int

    @property
    def host_count(self) -> int:
        """The number of hosts, assuming that each holds as many rows as this one."""
        return self.size // max(len(self.rows), 1)


ALL_ROWS = HostRows([0], 1)
