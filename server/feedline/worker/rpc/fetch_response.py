"""Gathers the rows of one Fetch reply into packets, and passes them to the transport."""

from collections.abc import Iterator

from feedline.core.table import take_slot
from feedline.protocol import codec
from feedline.protocol.columns import Array, compute_offsets
from feedline.protocol.schema import Slot
from feedline.protocol.slots import compute_variable_row_bytes, get_fixed_row_bytes
from feedline.protocol.transport import PacketWriter
from feedline.worker.metrics import Metrics

# Row slices share a packet up to this size. A single row may exceed it.
_MAX_PACKET_BYTES = codec.PACKET_BYTES * 3 // 2


class FetchResponse:
    """Buffers the rows of one reply, writes them to `writer`, and counts them in `metrics`."""

    def __init__(self, writer: PacketWriter, metrics: Metrics) -> None:
        self._writer, self._metrics = writer, metrics
        self._row_slices: list[codec.RowSlice] = []
        self._buffered_bytes = 0

    async def add_rows(self, request_index: int, slots: list[Slot], row_indices: Array) -> None:
        """Adds rows of one block, and writes the packets that become full.

        Args:
            request_index: The index of the block's entry in the Fetch request.
            slots: The block's data.
            row_indices: The rows to send: at least one, in ascending order.
        """
        for start, stop, byte_count in _split_rows(slots, row_indices):
            if self._row_slices and self._buffered_bytes + byte_count > _MAX_PACKET_BYTES:
                await self.flush()
            gathered_slots = _gather_rows(slots, row_indices[start:stop])
            self._row_slices.append(
                codec.RowSlice(request_index, start, stop - start, gathered_slots)
            )
            self._buffered_bytes += byte_count

    async def flush(self) -> None:
        """Writes the buffered rows as one packet."""
        packet = codec.write_packet(self._row_slices)
        self._metrics.sent_bytes.inc(self._buffered_bytes)
        self._metrics.sent_rows.inc(sum(row_slice.row_count for row_slice in self._row_slices))
        self._row_slices, self._buffered_bytes = [], 0
        await self._writer.write_packet(packet)


def _split_rows(slots: list[Slot], row_indices: Array) -> Iterator[tuple[int, int, int]]:
    """Yields `(start, stop, byte_count)` for ranges of `row_indices` of about one packet each."""
    row_count = len(row_indices)
    fixed_bytes = sum(map(get_fixed_row_bytes, slots))
    if (variable_bytes := compute_variable_row_bytes(slots, row_indices)) is None:
        range_count = min(max(round(row_count * fixed_bytes / codec.PACKET_BYTES), 1), row_count)
        for index in range(range_count):
            start, stop = row_count * index // range_count, row_count * (index + 1) // range_count
            yield start, stop, (stop - start) * fixed_bytes
        return
    offsets, start = compute_offsets(variable_bytes + fixed_bytes), 0
    while start < row_count:
        max_stop = int(offsets.searchsorted(offsets[start] + codec.PACKET_BYTES, "right")) - 1
        stop = max(max_stop, start + 1)
        yield start, stop, int(offsets[stop] - offsets[start])
        start = stop


def _gather_rows(slots: list[Slot], row_indices: Array) -> list[Slot]:
    first, last = int(row_indices[0]), int(row_indices[-1])
    if last - first + 1 == len(row_indices):  # A slice needs no copy.
        return [slot[first : last + 1] for slot in slots]
    return [take_slot(slot, row_indices) for slot in slots]
