"""The index arithmetic that every host runs."""

import collections

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.common import hashing
from feedline.ordering.windows import SequentialEpoch, ShuffledEpoch, SourcePartition
from harness import take


def test_the_hash_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert hashing.hash_indices(0, np.arange(1, 4)).tolist() == published
    assert hashing.hash_values(0) == published[0]


@pytest.mark.parametrize("size", [1, 2, 4095, 4096, 4097, 70_001])
def test_permute_is_a_bijection(size):
    assert np.sort(hashing.permute_indices(7, size, np.arange(size))).tolist() == list(range(size))


def test_a_huge_range_is_shuffled_as_a_whole():
    rows = np.array(take(fp.range(10**15).shuffle(seed=1), 2000))
    assert np.bincount(rows // 10**14).min() > 150
    assert abs(np.corrcoef(rows[:-1], rows[1:])[0, 1]) < 0.1


def list_windows(epoch):
    return [epoch.get_window(index) for index in range(epoch.window_count)]


@pytest.mark.parametrize("groups", [(1,), (3, 1, 400), (1,) * 33, (7, 2) * 90, (400,) * 70])
def test_windows_hold_each_block_once_and_draw_on_few_groups(groups):
    partition = SourcePartition(sum(groups), groups)
    for epoch in (SequentialEpoch(0, partition, 0), ShuffledEpoch([(0, partition)], 0, 5, 32)):
        indices = [descriptor.id.index for window in list_windows(epoch) for descriptor in window]
        assert sorted(indices) == list(range(partition.block_count))
        assert max(map(len, list_windows(epoch))) < 48


@pytest.mark.parametrize("worker_count", [1, 3, 32, 256])
def test_a_group_has_one_worker_and_groups_are_balanced(worker_count):
    epoch = ShuffledEpoch([(0, SourcePartition(1024 * 10, (10,) * 1024))], 0, 5, 32)
    descriptors = [descriptor for window in list_windows(epoch) for descriptor in window]
    assignments = {
        (descriptor.id.index // 10, descriptor.get_worker_slot(worker_count) % worker_count)
        for descriptor in descriptors
    }
    loads = collections.Counter(worker for _, worker in assignments)
    assert len(assignments) == 1024
    assert len(loads) == worker_count
    assert max(loads.values()) - min(loads.values()) <= 1


def test_one_large_file_is_spread_over_all_workers():
    for epoch in (
        SequentialEpoch(0, SourcePartition(64, (64,)), 0),
        ShuffledEpoch([(0, SourcePartition(64, (64,)))], 0, 5, 32),
    ):
        slots = [
            descriptor.get_worker_slot(4) % 4
            for window in list_windows(epoch)
            for descriptor in window
        ]
        assert collections.Counter(slots) == dict.fromkeys(range(4), 16)
