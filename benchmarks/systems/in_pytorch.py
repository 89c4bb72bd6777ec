"""PyTorch's DataLoader on the trainer's host: a global shuffle of memory-mapped records."""

import glob
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from benchmarks import processes


class MappedDataset(torch.utils.data.Dataset):
    """The records of the files that `formats.write_mapped` writes."""

    def __init__(self, pattern: str):
        paths = sorted(glob.glob(pattern))
        self._data = [np.memmap(path, np.uint8, "r").data for path in paths]
        ends = [np.load(f"{path}.npy") for path in paths]
        rows = [
            [np.full(len(end), file), end - np.diff(end, prepend=0), end]
            for file, end in enumerate(ends)
        ]
        self._index = np.concatenate(rows, axis=1).T.copy()

    def __len__(self) -> int:
        return len(self._index)

    def __getitems__(self, indices: list[int]) -> list[memoryview]:
        return [self._data[file][start:end] for file, start, end in self._index[indices].tolist()]


def iterate_batches(
    records, batch_size: int, collate: Callable, once: bool, use_workers: bool = True
) -> Iterator:
    """Returns shuffled batches of `batch_size` of `records`: one epoch if `once`, else endless.

    `collate` should return tensors, which the processes of `use_workers` pass in shared memory.
    """
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(
        records,
        batch_size,
        shuffle=True,
        collate_fn=collate,
        num_workers=processes.count_cores() if use_workers else 0,
        persistent_workers=use_workers,
        # Its workers then start at once, and share the files that are mapped here.
        multiprocessing_context="fork" if use_workers else None,
    )
    return itertools.chain.from_iterable([loader] if once else itertools.repeat(loader))
