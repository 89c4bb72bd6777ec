"""Operations on slots, the dense or ragged columns that a worker stores and sends."""

from collections.abc import Sequence

import numpy as np

from feedline.common.hashing import Indices
from feedline.protocol.columns import Array, GatherKernel, Ragged
from feedline.protocol.schema import Slot

_ROW_LENGTH_BYTES = 8


def split_slot(slot: Slot) -> tuple[Array, ...]:
    """Returns the arrays that `slot` consists of, without copying them."""
    return (slot,) if isinstance(slot, np.ndarray) else (slot.offsets, slot.values)


def join_slot(arrays: Sequence[Array]) -> Slot:
    """Returns the slot that consists of `arrays`. This is the inverse of `split_slot`."""
    return arrays[0] if len(arrays) == 1 else Ragged(*arrays)


def split_wire_slot(slot: Slot) -> tuple[Array, ...]:
    """Returns the arrays that represent `slot` on the wire, where lengths replace offsets."""
    return (slot,) if isinstance(slot, np.ndarray) else (slot.lengths, slot.values)


def get_values(slot: Slot) -> Array:
    """Returns a dense `slot` itself, or the concatenated rows of a ragged one."""
    return slot if isinstance(slot, np.ndarray) else slot.values


def replace_values(slot: Slot, values: Array) -> Slot:
    """Returns a slot with the row boundaries of `slot`, and `values` instead of its values."""
    return values if isinstance(slot, np.ndarray) else Ragged(slot.offsets, values)


def find_value_row(slot: Slot, value_index: int) -> int:
    """Returns the index of the row of `slot` that holds `get_values(slot)[value_index]`."""
    if isinstance(slot, np.ndarray):
        return value_index
    return int(slot.offsets.searchsorted(value_index, "right")) - 1


def gather_rows(slot: Slot, indices: Indices, kernel: GatherKernel | None = None) -> Slot:
    """Returns a copy of the rows of `slot` at `indices`. `kernel` is as for `Ragged.take`."""
    return slot.take(indices, 0) if isinstance(slot, np.ndarray) else slot.take(indices, kernel)


def get_fixed_row_bytes(slot: Slot) -> int:
    """Returns the bytes on the wire that every row of the nonempty `slot` takes."""
    return slot.nbytes // len(slot) if isinstance(slot, np.ndarray) else _ROW_LENGTH_BYTES


def compute_variable_row_bytes(slots: Sequence[Slot], indices: Indices) -> Indices | None:
    """Returns the bytes on the wire that each row takes in addition to its fixed bytes.

    Args:
        slots: The slots of one block.
        indices: The rows to measure.

    Returns:
        For each of `indices`, the sum over all `slots`. None if all slots are dense.
    """
    total: Indices | None = None
    for slot in slots:
        if not isinstance(slot, np.ndarray):
            lengths = np.subtract(slot.offsets[indices + 1], slot.offsets[indices], dtype=np.int64)
            sizes = lengths * slot.values[:1].nbytes
            total = sizes if total is None else total + sizes
    return total
