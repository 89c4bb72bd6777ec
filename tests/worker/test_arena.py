"""An array stays valid in the shared arena for as long as anything refers to it."""

import os
import random
import socket
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from feedline.client import Loader
from feedline.protocol import shared_memory
from feedline.worker.compute import arena
from feedline.worker.compute.ipc import IpcChannel
from harness import Worker, wait_until

KB = 1 << 10


@pytest.fixture
def arena_channel():
    """An arena of 2 MiB, and a function that sends a reply through it and returns what arrives."""
    front_arena, (receiver_socket, sender_socket) = arena.Arena(2048 * KB), socket.socketpair()
    memory = shared_memory.map_shared_file(front_arena.file)

    def transfer_reply(message):
        allocate = partial(arena.allocate_buffer, memory, list(front_arena.list_free_ranges()))
        sender = threading.Thread(
            target=IpcChannel(sender_socket).send_message, args=[message, allocate]
        )
        sender.start()
        received = IpcChannel(receiver_socket).receive_message(front_arena.claim_buffer)
        sender.join()
        return received

    with front_arena.file, receiver_socket, sender_socket:
        yield front_arena, transfer_reply


def test_replies_never_overwrite_live_arrays(arena_channel):
    front_arena, transfer_reply = arena_channel
    rng, live_arrays, initial_ranges = random.Random(0), {}, list(front_arena.list_free_ranges())
    for first_value in range(0, 900, 3):
        sizes = {
            first_value + index: rng.choice([1, 20, 50, 100, 600]) * KB + index
            for index in range(3)
        }
        arrays = transfer_reply(
            {value: np.full(size, value, np.int32) for value, size in sizes.items()}
        )
        live_arrays |= {
            value: array[::7] for value, array in arrays.items()
        }  # A view must keep it alive.
        del arrays
        assert all((array == value).all() for value, array in live_arrays.items())
        live_arrays = {value: array for value, array in live_arrays.items() if rng.random() < 0.7}
    assert front_arena.list_free_ranges() != initial_ranges
    live_arrays.clear()
    assert front_arena.list_free_ranges() == initial_ranges


def test_range_of_a_released_array_is_reused(arena_channel):
    _, transfer_reply = arena_channel
    first, second = transfer_reply([np.zeros(100 * KB, np.uint8), np.ones(100 * KB, np.uint8)])
    address = first.ctypes.data
    del first
    assert transfer_reply(np.full(90 * KB, 2, np.uint8)).ctypes.data == address
    assert (second == 1).all()


@pytest.mark.skipif(not hasattr(arena.mmap, "MADV_REMOVE"), reason="Only Linux has MADV_REMOVE.")
def test_trimming_returns_free_pages_and_preserves_live_arrays(arena_channel, monkeypatch):
    front_arena, transfer_reply = arena_channel
    monkeypatch.setattr(arena, "RESERVE_BYTES", 128 * KB)
    monkeypatch.setattr(arena, "_TRIM_DELAY_SECONDS", -1)
    live_arrays = transfer_reply([np.full(192 * KB, value, np.uint8) for value in range(10)])[4::5]
    assert os.fstat(front_arena.file.fileno()).st_blocks * 512 >= 1920 * KB
    front_arena.list_free_ranges()
    assert os.fstat(front_arena.file.fileno()).st_blocks * 512 == (2 * 192 + 128) * KB
    assert [np.unique(array).tolist() for array in live_arrays] == [[4], [9]]


LARGE_BLOCKS = """
import numpy as np
from feedline import pipeline as fp

def rows() -> fp.Pipeline:
    source = fp.range(10**6, block_size=6)
    return source.map(lambda value: {"x": np.full(1 << 18, value, np.float32)})
"""


@pytest.mark.skipif(not hasattr(arena.mmap, "MADV_REMOVE"), reason="Only Linux has MADV_REMOVE.")
@pytest.mark.slow
def test_worker_without_loaders_releases_arena_memory(tmp_path):
    def get_resident_bytes():
        file_stats = [
            os.stat(path) for path in list_memfd_paths(Path(f"/proc/{worker.process.pid}/fd"))
        ]
        return 512 * sum({file.st_ino: file.st_blocks for file in file_stats}.values())

    (tmp_path / "large.py").write_text(LARGE_BLOCKS)
    with Worker(tmp_path / "large.py") as worker:
        with Loader("rows", workers=worker.address, batch_size=2) as loader:
            assert next(loader)["x"][:, -1].tolist() == [0, 1]
            wait_until(lambda: get_resident_bytes() > 4 * arena.RESERVE_BYTES)
        wait_until(lambda: get_resident_bytes() <= 2 * arena.RESERVE_BYTES)


def list_memfd_paths(fd_directory):
    return [path for path in fd_directory.iterdir() if "memfd:" in os.path.realpath(path)]
