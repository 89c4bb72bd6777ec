"""Random-access formats in an object store yield the rows of a local copy, at a bounded cost."""

import datetime
import decimal
import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from feedline import pipeline as fp
from feedline.core.interfaces import BlockContext
from feedline.ordering.windows import BlockId
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from feedline.protocol.errors import WorkerError
from feedline.storage import file_views, object_store, scratch_cache
from feedline.storage.scratch_cache import ScratchCache
from harness import to_python
from source_helpers import (
    make_array_record,
    make_arrow_file,
    make_megatron_files,
    read_rows,
    write_file,
)

RNG = np.random.default_rng(0)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A function that saves files locally and in fsspec's memory store, and records fetches."""
    memory, fetch = fsspec.filesystem("memory"), object_store.fetch

    def record_fetch(url, start, stop, *arguments):
        save_files.fetched_sizes.append(stop - start)
        return fetch(url, start, stop, *arguments)

    def save_files(**files):
        for name, data in files.items():
            write_file(tmp_path / "data" / name.replace("_", "."), data)
            memory.pipe(f"/data/{name.replace('_', '.')}", data)
        return tmp_path / "data", "memory://data"

    save_files.fetched_sizes = []
    monkeypatch.setattr(object_store, "fetch", record_fetch)
    yield save_files
    memory.rm("/data", recursive=True)


def make_array(make, data_type=None, nulls=True):
    return pa.array(
        [None if nulls and index % 7 == 3 else make(index) for index in range(300)], data_type
    )


def make_words(index):
    return [f"wörd {index} {word_index}" for word_index in range(index % 4)]


COLUMNS = {
    "int": make_array(lambda index: index + 1),
    "half": make_array(lambda index: index + 0.5, pa.float32(), nulls=False),
    "bool": make_array(lambda index: index % 3 > 0),
    "text": make_array(lambda index: "é" * (index % 40)),
    "bytes": make_array(lambda index: b"%d" % index * 9, pa.large_binary()),
    "view": make_array(lambda index: f"longer than twelve bytes {index}", pa.string_view()),
    "ids": make_array(lambda index: list(range(1, index % 30)), pa.list_(pa.int16()), nulls=False),
    "holes": make_array(lambda index: [index + 1, None] * (index % 3), pa.large_list(pa.int64())),
    "words": make_array(make_words),
    "nested": make_array(lambda index: [[index + 1], None, [1, 2]]),
    "image": make_array(
        lambda index: {"bytes": b"%d" % index * 30, "path": str(index), "words": make_words(index)}
    ),
    "vector": make_array(lambda index: [index + 1, 2, 3], pa.list_(pa.int32(), 3)),
    "map": make_array(lambda index: [(str(index), index + 1)], pa.map_(pa.string(), pa.int64())),
    "date": make_array(lambda index: datetime.date.fromordinal(700_000 + index)),
    "money": make_array(lambda index: decimal.Decimal(index + 1)),
    "nothing": pa.nulls(300),
}
COLUMNS["tensor"] = pa.ExtensionArray.from_storage(
    pa.fixed_shape_tensor(pa.int32(), [2]),
    make_array(lambda index: [index + 1, 5], pa.list_(pa.int32(), 2), nulls=False),
)


def compute_first_blocks(source, directory, count):
    """Each block gets an empty scratch cache, so that none relies on pages that another fetched."""
    (chain,) = open_program(source).chains
    for block_index in range(count):
        (scratch_directory := directory / str(len(os.listdir(directory)))).mkdir()
        yield to_python(
            chain.compute(
                BlockContext(BlockId(0, 0, block_index), ScratchCache(scratch_directory))
            ).to_rows()
        )


def assert_remote_equals_local(read, locations, tmp_path, monkeypatch, block_count=3):
    """With tiny pages, any byte that is read and was not fetched is zero."""
    monkeypatch.setattr(file_views, "PAGE", 8)
    monkeypatch.setattr(file_views, "_REQUEST_PAGES", 1 << 20)
    local, remote = map(read, locations)
    assert compute_identity(open_program(local)) == compute_identity(open_program(remote))
    for transform in (lambda source: source, fp.Pipeline.shuffle):
        expected, actual = (
            list(compute_first_blocks(transform(source), tmp_path, block_count))
            for source in (local, remote)
        )
        assert actual == expected and all(expected)


@pytest.mark.parametrize("kind", ["plain", "dictionary", "lz4"])
@pytest.mark.parametrize("ipc_format", ["stream", "file"])
def test_remote_arrow_equals_local_for_every_type(store, tmp_path, monkeypatch, ipc_format, kind):
    dictionary_column = {
        "kind": make_array(lambda index: "abc"[index % 3] * 20).dictionary_encode()
    }
    table = pa.table(COLUMNS | dictionary_column if kind == "dictionary" else COLUMNS)
    data = make_arrow_file(table, ipc_format, "lz4" if kind == "lz4" else None, batch_rows=130)
    locations = store(a=data, b=make_arrow_file(table[:0], ipc_format))
    assert_remote_equals_local(
        lambda location: fp.read_arrow(location, block_size=6), locations, tmp_path, monkeypatch
    )
    local, remote = (
        compute_identity(open_program(fp.read_arrow(location))) for location in locations
    )
    assert remote == local  # Here the size of blocks follows from the rows.


@pytest.mark.parametrize(
    "options",
    ["group_size:1", "group_size:3,snappy", "group_size:1,uncompressed", "group_size:9,brotli"],
)
def test_remote_array_record_equals_local(store, tmp_path, monkeypatch, options):
    records = [
        RNG.bytes(index % 50) for index in range(9000)
    ]  # Its footer crosses a Riegeli block.
    locations = store(
        a=make_array_record(records, options), b=make_array_record([RNG.bytes(70_000)] * 3)
    )
    assert_remote_equals_local(
        lambda location: fp.read_array_record(location, raw=True, block_size=9),
        locations,
        tmp_path,
        monkeypatch,
    )


def test_remote_megatron_equals_local(store, tmp_path, monkeypatch):
    index, tokens = make_megatron_files(
        [[range(1, index % 9 + 2)] * (index % 3) for index in range(200)]
    )
    locations = store(a_idx=index, a_bin=tokens, b_idx=make_megatron_files([[], []])[0], b_bin=b"")
    assert_remote_equals_local(
        lambda location: fp.read_megatron(location, block_size=11), locations, tmp_path, monkeypatch
    )
    assert read_rows(fp.read_megatron(locations[1])) == read_rows(fp.read_megatron(locations[0]))


def test_remote_flat_tokens_equal_local(store, tmp_path, monkeypatch):
    np.save(npy := io.BytesIO(), np.arange(1, 500, dtype=np.uint16))
    locations = store(a=npy.getvalue(), b=np.arange(1, 99, dtype=np.uint16).tobytes())
    assert_remote_equals_local(
        lambda location: fp.read_tokens(location, 7, dtype="u2", block_size=5),
        locations,
        tmp_path,
        monkeypatch,
    )


RECORDS = [RNG.bytes(1000) for _ in range(32)] * 500
IDS = [np.frombuffer(record, "<u2") for record in RECORDS]
LARGE_DATASETS = {
    "arrow": (
        lambda: {"a": make_arrow_file(pa.table({"x": RECORDS}), "stream", batch_rows=4000)},
        fp.read_arrow,
    ),
    "array_record": (
        lambda: {"a": make_array_record(RECORDS, "group_size:1,uncompressed")},
        lambda url, **options: fp.read_array_record(url, raw=True, **options),
    ),
    "megatron": (
        lambda: dict(
            zip(("a_idx", "a_bin"), make_megatron_files([[ids] for ids in IDS]), strict=True)
        ),
        fp.read_megatron,
    ),
    "tokens": (
        lambda: {"a": b"".join(RECORDS)},
        lambda url, **options: fp.read_tokens(url, 500, dtype="u2", **options),
    ),
}


@pytest.mark.parametrize("name", LARGE_DATASETS)
def test_only_required_pages_are_fetched_and_only_once(store, name):
    make, read = LARGE_DATASETS[name]
    stream = iter(read(store(**(files := make()))[1], block_size=4).shuffle())
    assert sum(store.fetched_sizes) < 1 << 20
    store.fetched_sizes.clear()
    next(stream)
    assert sum(store.fetched_sizes) < 1 << 20
    store.fetched_sizes.clear()
    stream = iter(read("memory://data", block_size=4000).shuffle().repeat(2))
    store.fetched_sizes.clear()
    assert sum(1 for _ in stream) == 2 * len(RECORDS)
    assert sum(store.fetched_sizes) <= sum(map(len, files.values()))


@pytest.mark.parametrize("name", LARGE_DATASETS)
def test_dataset_larger_than_scratch_is_read_within_the_limit(store, tmp_path, monkeypatch, name):
    monkeypatch.setattr(scratch_cache, "_SWEEP_SECONDS", 0)
    make, read = LARGE_DATASETS[name]
    local, remote = (
        open_program(read(location, block_size=8).shuffle()) for location in store(**make())
    )
    (directory := tmp_path / "scratch").mkdir()
    scratch = ScratchCache(directory, limit=2 << 20)
    for block_index in range(20):
        expected, actual = (
            to_python(
                program.chains[0]
                .compute(BlockContext(BlockId(0, 0, block_index), scratch))
                .to_rows()
            )
            for program in (local, remote)
        )
        assert actual == expected
        assert sum(path.stat().st_blocks * 512 for path in directory.iterdir()) <= scratch.limit
    assert sum(store.fetched_sizes) > 2 * scratch.limit


def test_deleting_the_sparse_copy_or_its_page_bitmap_causes_a_refetch(store, tmp_path):
    source = fp.read_tokens(store(a=bytes(range(200)))[1], 50, dtype="u1")
    (chain,), scratch = open_program(source).chains, ScratchCache(tmp_path)
    for deleted_copy in ("none", 0, 1):
        for path in tmp_path.glob(f"*-{deleted_copy}.copy"):
            path.unlink()
        actual = chain.compute(BlockContext(BlockId(0, 0, 0), scratch)).data["tokens"].values
        assert actual.tolist() == list(range(200))


@pytest.mark.parametrize("name", LARGE_DATASETS)
def test_concurrent_eviction_never_exposes_unfetched_pages(store, tmp_path, name):
    """Each thread has its own ScratchCache, and so its own maps and locks, as a process does."""
    make, read = LARGE_DATASETS[name]
    local, remote = (
        open_program(read(location, block_size=4).shuffle()) for location in store(**make())
    )
    (directory := tmp_path / "scratch").mkdir()

    def compute_blocks(program):
        scratch = ScratchCache(directory, limit=1 << 20)
        contexts = (BlockContext(BlockId(0, 0, block_index), scratch) for block_index in range(12))
        return [to_python(program.chains[0].compute(context).to_rows()) for context in contexts]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(compute_blocks, [remote] * 3)) == [compute_blocks(local)] * 3


def test_page_partially_written_to_a_full_disk_is_fetched_again(store, tmp_path, monkeypatch):
    source = fp.read_tokens(store(a=bytes(range(200)))[1], 50, dtype="u1")
    (chain,), context = (
        open_program(source).chains,
        BlockContext(BlockId(0, 0, 0), ScratchCache(tmp_path)),
    )
    pwrite = os.pwrite

    def write_until_full(descriptor, data, offset):
        if offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data[:100], offset)

    with monkeypatch.context() as patch, pytest.raises(WorkerError, match="No space"):
        patch.setattr(os, "pwrite", write_until_full)
        chain.compute(context)
    assert not list(tmp_path.glob("*.copy"))
    assert chain.compute(context).data["tokens"].values.tolist() == list(range(200))
