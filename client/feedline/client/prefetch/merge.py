"""Merges the row slices that workers send into the order of the steps.

Integers keep the narrow type in which they arrive. They get the schema's type in the batch.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.client.prefetch.buffer_pool import BufferPool
from feedline.common.hashing import Indices
from feedline.ordering.block_index import ComputedBlock
from feedline.protocol.codec import RowSlice
from feedline.protocol.columns import Array, Ragged, compute_offsets
from feedline.protocol.errors import WorkerError
from feedline.protocol.schema import Field, Schema, Slot

# A block, the indices of the requested rows in it, and their indices in the output.
RowRequest = tuple[ComputedBlock, Indices, Indices]


class _DenseSlotBuilder:
    """Copies rows to their output indices as they arrive."""

    def __init__(self, field: Field, row_count: int, buffer_pool: BufferPool) -> None:
        self._row_count, self._buffer_pool = row_count, buffer_pool
        self._array = np.empty((0, *field.shape), field.dtype)

    def add_rows(self, output_indices: Indices, values: Any) -> None:
        array = self._array
        if values.shape != (expected_shape := (len(output_indices), *array.shape[1:])):
            raise ValueError(f"an array has shape {values.shape}; expected {expected_shape}")
        if not len(array):
            dtype = min(array.dtype, values.dtype, key=lambda dtype: dtype.itemsize)
            array = self._buffer_pool.allocate_array((self._row_count, *array.shape[1:]), dtype)
        elif values.dtype != array.dtype and array.dtype.kind in "iu":
            array = array.astype(np.promote_types(array.dtype, values.dtype), copy=False)
        array[output_indices] = values
        self._array = array

    def build_slot(self) -> Array:
        return self._array


class _RaggedSlotBuilder:
    """Retains the received rows, whose output offsets are unknown until all have arrived."""

    def __init__(self, field: Field, row_count: int) -> None:
        dtype = "uint8" if field.kind == "object" else field.dtype
        self._row_count, self._empty_values = row_count, np.empty((0, *field.shape), dtype)
        self._parts: list[tuple[Indices, Ragged]] = []

    def add_rows(self, output_indices: Indices, ragged: Any) -> None:
        item_shape, expected_shape = ragged.values.shape[1:], self._empty_values.shape[1:]
        if item_shape != expected_shape:
            raise ValueError(f"ragged items have shape {item_shape}; expected {expected_shape}")
        self._parts.append((output_indices, ragged))

    def build_slot(self) -> Ragged:
        if not self._parts:
            return Ragged(compute_offsets([]), self._empty_values)
        output_indices, parts = zip(*self._parts, strict=True)
        # An empty part's dtype is not narrowed, so it would widen all other values.
        values = np.concatenate(
            [part.values for part in parts if len(part.values)] or [self._empty_values]
        )
        lengths = np.concatenate([part.lengths for part in parts])
        received_rows = Ragged(compute_offsets(lengths), values)
        # If a retry has sent a row again, the later copy overwrites the earlier one's index.
        source_indices = np.empty(self._row_count, np.int64)
        source_indices[np.concatenate(output_indices)] = np.arange(len(received_rows))
        return received_rows.take(source_indices)


class _SegmentLengthsBuilder:
    """Widens the table as needed: each block's has a column per segment of its fullest row."""

    def __init__(self, row_count: int) -> None:
        self._table = np.zeros((row_count, 1), np.int32)

    def add_rows(self, output_indices: Indices, lengths: Any) -> None:
        if (missing_columns := lengths.shape[1] - self._table.shape[1]) > 0:
            self._table = np.pad(self._table, [(0, 0), (0, missing_columns)])
        self._table[output_indices, : lengths.shape[1]] = lengths

    def build_slot(self) -> Array:
        return self._table


class Merger:
    """Builds the slots of `schema` for `row_count` rows, with memory from `buffer_pool`."""

    def __init__(self, schema: Schema, row_count: int, buffer_pool: BufferPool) -> None:
        builders: dict[int, _DenseSlotBuilder | _RaggedSlotBuilder | _SegmentLengthsBuilder] = {}
        for field in schema:
            for index, kind in zip(field.slots, field.slot_kinds, strict=True):
                match kind:
                    case "dense":
                        builders[index] = _DenseSlotBuilder(field, row_count, buffer_pool)
                    case "ragged":
                        builders[index] = _RaggedSlotBuilder(field, row_count)
                    case "segment_lengths":
                        builders[index] = _SegmentLengthsBuilder(row_count)
        self._builders = [builders[index] for index in range(len(builders))]

    def add_reply(self, row_slices: Iterable[RowSlice], row_requests: list[RowRequest]) -> None:
        """Adds the rows of one reply. If the reply is interrupted, they may be added again.

        Args:
            row_slices: The decoded reply.
            row_requests: The entries of the Fetch request, in its order.

        Raises:
            WorkerError: If the reply does not match `row_requests` or the schema.
        """
        received_counts = [0] * len(row_requests)
        for request_index, start, row_count, slots in row_slices:
            try:
                output_indices = row_requests[request_index][2][start : start + row_count]
                if start != received_counts[request_index] or len(output_indices) != row_count:
                    raise ValueError(
                        f"row slice for request {request_index} has start={start}, "
                        f"row_count={row_count}; expected start={received_counts[request_index]} "
                        f"and row_count={len(output_indices)}"
                    )
                for builder, slot in zip(self._builders, slots, strict=True):
                    builder.add_rows(output_indices, slot)
            except (ValueError, TypeError, IndexError, AttributeError) as error:
                raise WorkerError(f"A worker's reply does not fit the request: {error}") from error
            received_counts[request_index] += row_count
        expected_counts = [len(row_indices) for _, row_indices, _ in row_requests]
        if received_counts != expected_counts:
            raise WorkerError(
                f"A worker's reply has {sum(received_counts)} of the {sum(expected_counts)} "
                "requested rows."
            )

    def build_slots(self) -> list[Slot]:
        """Returns the merged slots, which do not refer to the replies' memory."""
        return [builder.build_slot() for builder in self._builders]
