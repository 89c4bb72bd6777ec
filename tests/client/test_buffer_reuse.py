"""Memory is reused, and reuse never changes a batch."""

import itertools
import threading

import numpy as np

from feedline import pipeline as fp
from feedline.client import Loader
from feedline.client.prefetch.buffer_pool import BufferPool
from feedline.client.prefetch.fetch import Fetch
from feedline.cluster.worker_pool import WorkerPool
from feedline.core.table import ListColumn, take_rows
from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.worker.scheduling.block_store import BlockStore, StoredBlock


def test_retained_views_of_batches_never_change():
    def make_row(index):
        image = np.full(100_000, index, np.float32)
        return {"image": image, "tokens": np.arange(index % 7) + index}

    pipeline = fp.range(600, block_size=16).map(make_row)
    with Loader(pipeline, batch_size=4, prefetch_bytes=8 << 20) as loader:
        # A view alone must prevent the reuse of its buffer.
        views = [
            (batch["image"][1, ::1000], batch["tokens"][1])
            for step, batch in enumerate(loader)
            if step % 5 == 0
        ]
    assert len(views) == 30
    for index, (image, tokens) in zip(range(1, 600, 20), views, strict=True):
        assert set(image.tolist()) == {index}
        assert tokens.tolist() == make_row(index)["tokens"].tolist()


def test_buffer_is_reused_only_after_its_last_view_is_released():
    pool, shape, dtype = BufferPool(), (4, 1 << 20), np.dtype("uint8")
    view = pool.allocate_array(shape, dtype)[:1]
    address, second_array = view.ctypes.data, pool.allocate_array(shape, dtype)
    assert second_array.ctypes.data != address
    del view
    assert pool.allocate_array(shape, dtype).ctypes.data == address


def test_store_evicts_sent_blocks_early_until_a_cache_miss():
    store = BlockStore(64 << 20)

    def store_and_send_blocks(indices):
        for key in (("job", BlockId(0, 0, index)) for index in indices):
            store.put_block(key, StoredBlock(pb.Manifest(), [np.empty((1, 1 << 20), np.uint8)]))
            store.record_sent_rows(key, 1)

    store_and_send_blocks(range(40))
    assert store.total_bytes < 6 << 20
    assert store.get_block(("job", BlockId(0, 0, 0))) is None
    store_and_send_blocks(range(40, 80))
    assert store.get_block(("job", BlockId(0, 0, 40))) is not None


def test_ragged_rows_survive_a_second_call_of_the_same_fetch(monkeypatch):
    """A worker that recovers while a fetch assigns its blocks gets two calls for them."""
    assign_worker, run_fetch = WorkerPool.assign_worker, Fetch.run
    assignment_counter, thread_state = itertools.count(), threading.local()

    def run_with_unassigned_blocks(fetch, *arguments):
        for block, _, _ in fetch._row_requests:
            block.owner = None
        thread_state.is_fetching = True
        return run_fetch(fetch, *arguments)

    def assign_every_second_block(worker_pool, *arguments):
        if getattr(thread_state, "is_fetching", False) and next(assignment_counter) % 2:
            return None
        return assign_worker(worker_pool, *arguments)

    monkeypatch.setattr(Fetch, "run", run_with_unassigned_blocks)
    monkeypatch.setattr(WorkerPool, "assign_worker", assign_every_second_block)
    pipeline = fp.range(16, block_size=4).map(lambda index: {"tokens": [index] * (1 + index % 2)})
    with Loader(pipeline, batch_size=16, processes=1) as loader:
        rows = [row.tolist() for row in next(loader)["tokens"]]
    assert next(assignment_counter) > 4
    assert rows == [[index] * (1 + index % 2) for index in range(16)]


def test_duplicated_packed_fields_do_not_share_memory():
    documents = fp.range(8).map(lambda index: {"tokens": [index + 1] * 4})
    packed = documents.pack("tokens", 8).next_token("tokens")
    pipeline = packed.rekey({"a": "inputs", "b": "inputs", "targets": "targets"})
    with Loader(pipeline, batch_size=4, processes=1) as loader:
        batch = next(loader)
    batch["b"][:] = -100
    assert batch["a"].ravel().tolist() == np.arange(1, 9).repeat(4).tolist()


def test_take_rows_accepts_the_int32_offsets_of_tensorflow():
    lists = ListColumn(np.array([0, 1, 3], np.int32), np.arange(3))
    assert [row.tolist() for row in take_rows(lists, np.array([1, 0])).to_rows()] == [[1, 2], [0]]
