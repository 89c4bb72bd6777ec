"""Moves a block to the scratch disk, for a job whose shuffle window is larger than the store."""

import mmap
import tempfile
from pathlib import Path

from feedline.protocol.framing import ArrayReader, frame_arrays
from feedline.protocol.slots import join_slot, split_slot
from feedline.worker.scheduling.block_store import StoredBlock

# Each mapping holds a file descriptor.
_MAX_SPILLED_BLOCKS = 256
_ALIGNMENT = 64


def spill_block(block: StoredBlock, directory: Path, store_limit: int) -> StoredBlock:
    """Copies `block` to an unlinked file, whose space is freed with the last reference to it.

    Args:
        block: The block in memory.
        directory: Where the file is created.
        store_limit: The size in bytes of the store for spilled blocks. The copy counts for at least
            a fixed fraction of it, which bounds the number of open files.

    Returns:
        A block whose slots are read-only views of the file.

    Raises:
        OSError: If the file cannot be written or mapped.
    """
    slot_arrays = [split_slot(slot) for slot in block.slots]
    all_arrays = (array for arrays in slot_arrays for array in arrays)
    with tempfile.TemporaryFile(dir=directory) as file:
        file.writelines(frame_arrays(all_arrays, _ALIGNMENT))
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        reader = ArrayReader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), _ALIGNMENT)
    slots = [
        join_slot([reader.read_array(array.dtype, array.shape) for array in arrays])
        for arrays in slot_arrays
    ]
    spilled_block = StoredBlock(block.manifest, slots)
    spilled_block.size = max(spilled_block.size, store_limit // _MAX_SPILLED_BLOCKS)
    return spilled_block
