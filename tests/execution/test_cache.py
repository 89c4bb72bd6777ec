"""cache() gives the stream that there would be without it, and never a stale or corrupt block."""

import base64
import errno
import os
import random
import shutil
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.client import Loader, NotDeterministicError
from feedline.core.table import MISSING, ListColumn
from feedline.execution import block_cache, cache_format
from feedline.execution.chain import OpenChain
from feedline.protocol.columns import Packed, Ragged
from harness import take, to_comparable, to_python, write_jsonl


@pytest.fixture
def reads(monkeypatch):
    """The blocks that were read from their source."""
    block_indices, read = [], OpenChain._read_block

    def record_read(self, context):
        block_indices.append(context.block.index)
        return read(self, context)

    monkeypatch.setattr(OpenChain, "_read_block", record_read)
    return block_indices


@pytest.fixture
def data(tmp_path, texts):
    records = [{"id": index, "text": text[:200]} for index, text in enumerate(texts[:200])]
    return fp.read_jsonl(write_jsonl(tmp_path / "data.jsonl", records), block_bytes=4000)


def list_entries(directory):
    return sorted(Path(directory).glob("v*/*/*"))


def has_odd_id(row):
    return row["id"] % 2 == 1


def duplicate_row(row):
    return [row, {**row, "id": -row["id"]}]


def add_noise(row, rng):
    return {**row, "noise": int(rng.integers(1000))}


def pack_text(pipeline):
    return pipeline.pack("text", 64).next_token("text")


# Each takes the source, a function that tokenizes, and a function that caches or does not.
PIPELINES = {
    "shuffle first": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source.shuffle(seed=3).repeat(3)))
    ),
    "shuffle last": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source)).shuffle(seed=3).repeat(3)
    ),
    "shuffle between": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source).shuffle().repeat(3))
    ),
    "no pack": lambda source, tokenize, cache: cache(tokenize(source.shuffle().repeat(3))),
    "packed": lambda source, tokenize, cache: (
        cache(pack_text(tokenize(source))).shuffle().repeat(3)
    ),
    "filters": lambda source, tokenize, cache: pack_text(
        cache(
            tokenize(
                source.filter(lambda row: row["id"] % 3 > 0).shuffle().repeat(3).filter(has_odd_id)
            )
        )
    ),
    "two shuffles": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source.shuffle().filter(has_odd_id).shuffle(seed=1)))
    ).repeat(3),
    "flat_map": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source.shuffle().repeat(3).flat_map(duplicate_row)))
    ),
    "buffer": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source.shuffle(buffer_size=5).repeat(3).flat_map(duplicate_row)))
    ),
    "random after": lambda source, tokenize, cache: cache(
        tokenize(source.shuffle().repeat(3))
    ).random_map(add_noise),
    "bucket": lambda source, tokenize, cache: cache(
        tokenize(source.shuffle().repeat(3)).bucket("text", 4, lengths=[32, 256])
    ),
    "mix": lambda source, tokenize, cache: cache(
        fp.mix(
            {"a": tokenize(source).repeat(), "b": tokenize(source.filter(has_odd_id)).repeat()},
            weights={"a": 1, "b": 2},
        )
    ).take(900),
    "twice": lambda source, tokenize, cache: pack_text(
        cache(tokenize(cache(source).shuffle().repeat(3)))
    ),
    "nothing left": lambda source, tokenize, cache: pack_text(
        cache(tokenize(source.shuffle().filter(lambda row: row["id"] < 0)))
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_stream_is_unchanged_and_each_block_is_computed_once(
    name, data, corpus, tmp_path, reads
):
    def read_stream(cache):
        reads.clear()
        tokenize = lambda source: source.tokenize("text", corpus / "spiece.model")  # noqa: E731
        return to_python(list(PIPELINES[name](data, tokenize, cache)))

    expected = read_stream(lambda source: source)
    assert read_stream(lambda source: source.cache(tmp_path / "cache")) == expected
    assert 5 < len(reads) == len(list_entries(tmp_path / "cache"))
    assert read_stream(lambda source: source.cache(tmp_path / "cache")) == expected
    assert not reads


@pytest.mark.parametrize("shuffle_first", [False, True])
def test_random_access_source_is_reshuffled_in_each_epoch(shuffle_first, tmp_path, reads):
    def read_epochs(seed):
        source = fp.range(6400, block_size=64)
        if shuffle_first:
            pipeline = source.shuffle(seed=seed).repeat(2).map(abs).cache(tmp_path)
        else:
            pipeline = source.map(abs).cache(tmp_path).shuffle(seed=seed).repeat(2)
        return np.array(list(pipeline)).reshape(2, -1)

    orders = np.concatenate([read_epochs(0), read_epochs(1)])
    assert len(reads) == 100
    assert (np.sort(orders) == np.arange(6400)).all()
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.06
    # Sorted input, such as a directory for each class, must not show in a batch.
    assert min(len({*order[:256] // 64}) for order in orders) > 80


def test_an_error_in_a_later_epoch_names_its_record(tmp_path):
    def fail_randomly(number, rng):
        if rng.random() < 0.002:
            raise ValueError(f"number {number}")

    numbers = (
        fp.range(20, block_size=5).cache(tmp_path).shuffle().repeat().random_map(fail_randomly)
    )
    with pytest.raises(fp.PipelineError, match=r"record (\d+): ValueError: number \1\."):
        list(numbers)


def test_prefix_that_would_freeze_randomness_is_rejected(data, tmp_path):
    numbers = fp.range(100, block_size=10)
    rejected = {
        "random_map.* draws new random numbers": lambda: data.random_map(add_noise),
        "map.* draws new random numbers": lambda: data.map(lambda row: random.random()),
        "filter.* draws new random numbers": lambda: data.filter(lambda row: np.random.rand() < 2),
        "output of batch after shuffle": lambda: data.shuffle().batch(2, per_block=True),
        "output of filter after shuffle": lambda: (
            data.flat_map(duplicate_row)
            .shuffle(buffer_size=3)
            .flat_map(duplicate_row)
            .shuffle(buffer_size=2)
            .flat_map(duplicate_row)
            .filter(has_odd_id)
        ),
        "output of apply_tf_data after shuffle": lambda: data.shuffle(buffer_size=3).apply_tf_data(
            abs
        ),
        "output of take after shuffle": lambda: numbers.shuffle().take(5),
        "output of flat_map after shuffle": lambda: numbers.shuffle().flat_map(
            lambda value: [value]
        ),
        "rows of from_shards": lambda: fp.from_shards(lambda shard, epoch: [epoch], 2),
        "rows of zip": lambda: numbers.shuffle().zip(numbers),
        "is a set": lambda: numbers.map(lambda value: {value}),
    }
    for message, prefix in rejected.items():
        with pytest.raises(fp.PipelineError, match=message):
            list(prefix().cache(tmp_path / "cache"))
    assert not list_entries(tmp_path / "cache")
    with pytest.raises(fp.PipelineError, match="Leave cache"):
        list(numbers.cache(tmp_path).zip(numbers))
    with pytest.raises(ValueError, match="file system"):
        numbers.cache("s3://bucket/cache")
    with pytest.raises(fp.PipelineError, match="cannot make"):
        list(numbers.cache(tmp_path / "data.jsonl"))


def test_change_to_data_code_or_arguments_invalidates_entries(tmp_path):
    path = tmp_path / "data.jsonl"
    write_jsonl(path, [{"a": 1, "b": 5}] * 5000)

    def sum_field(change=lambda source: source, key="a"):
        cached = change(fp.read_jsonl(path)).cache(tmp_path / "cache")
        return sum(row[key] for row in cached.select(key))

    def scale_by(factor):
        return lambda source: source.map(lambda row: {"a": row["a"] * factor})

    assert [sum_field(), sum_field(key="b")] == [5000, 25000]
    assert [sum_field(scale_by(2)), sum_field(scale_by(3))] == [10000, 15000]
    assert sum_field(lambda source: source.map(lambda row: {"a": row["a"] + 3})) == 20000
    assert [sum_field(lambda source, key=key: source.rekey({"a": key})) for key in "ab"] == [
        5000,
        25000,
    ]
    # The size stays, and the edit is far from the start, the middle and the end.
    modified = path.stat().st_mtime_ns
    write_jsonl(path, [{"a": 1 + (index == 1250), "b": 5} for index in range(5000)])
    os.utime(path, ns=(0, modified + 1))
    assert sum_field() == 5001


def test_other_columns_and_another_library_version_get_their_own_entries(tmp_path, monkeypatch):
    pq.write_table(pa.table({"a": [1], "b": [2]}), path := tmp_path / "data.parquet")
    for name, value in (("a", 1), ("b", 2)):
        assert list(fp.read_parquet(path, columns=[name]).cache(tmp_path)) == [{name: value}]
    pipeline = fp.range(3).map(lambda value: np.add(value, 1)).cache(tmp_path)
    list(pipeline)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    list(pipeline)
    assert len(list_entries(tmp_path)) == 4


def test_a_skipped_record_is_still_an_error_where_skipping_is_not_allowed(tmp_path):
    (path := tmp_path / "data.jsonl").write_text('{"a": 1}\n{"a"\n')
    assert list(fp.read_jsonl(path, on_error="skip").cache(tmp_path)) == [{"a": 1}]
    with pytest.raises(fp.PipelineError, match="line 2"):
        list(fp.read_jsonl(path).cache(tmp_path))


def test_jobs_with_other_seeds_share_entries_without_unused_fields(data, corpus, tmp_path, reads):
    for seed in (0, 1):
        tokens = data.shuffle(seed=seed).tokenize("text", corpus / "spiece.model", into="tokens")
        list(tokens.cache(tmp_path / "cache").pack("tokens", 32))
    assert len(reads) == len({*reads}) == len(list_entries(tmp_path / "cache"))
    assert not any(b" the " in path.read_bytes() for path in list_entries(tmp_path / "cache"))


def test_corrupt_entries_are_recomputed(data, tmp_path, reads, caplog):
    pipeline = data.cache(tmp_path / "cache")
    expected = list(pipeline)
    empty, short, flipped, *_ = list_entries(tmp_path / "cache")
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:-16])
    flipped.write_bytes(flipped.read_bytes().replace(b"the", b"teh", 1))
    reads.clear()
    assert list(pipeline) == list(pipeline) == expected
    assert len(reads) == caplog.text.count("checksum is wrong") == 3


def test_full_cache_evicts_only_idle_entries(tmp_path, reads, caplog):
    def count_reads(start):
        reads.clear()
        numbers = fp.range(start, start + 2000, block_size=100).cache(tmp_path, max_bytes=20_000)
        assert list(numbers) == list(range(start, start + 2000))
        assert sum(path.stat().st_size for path in list_entries(tmp_path)) <= 20_000
        return len(reads)

    (unrelated_directory := tmp_path / "v1" / "notes").mkdir(parents=True)
    assert [count_reads(0), count_reads(0), count_reads(1), count_reads(1)] == [20, 9, 20, 20]
    assert "max_bytes=20000" in caplog.text
    for directory in tmp_path.glob("v1/*"):
        os.utime(directory, (0, time.time() - 3600))
    assert [count_reads(1), count_reads(1), count_reads(0)] == [20, 9, 20]
    assert unrelated_directory.exists()


def test_full_cache_is_not_rescanned_by_each_process(tmp_path, monkeypatch):
    scans, measure_directory = [], block_cache._measure_directory
    monkeypatch.setattr(
        block_cache,
        "_measure_directory",
        lambda directory: scans.append(directory) or measure_directory(directory),
    )
    for block in range(20):
        block_cache.BlockCache(tmp_path, "0" * 16, 5000).put(block, [bytes(1000)])
    assert (len(list_entries(tmp_path)), len(scans)) == (5, 1)
    list_entries(tmp_path)[0].unlink()
    monkeypatch.setattr(block_cache, "_IDLE_SECONDS", -5)
    block_cache.BlockCache(tmp_path, "0" * 16, 5000).put(20, [bytes(1000)])
    assert len(list_entries(tmp_path)) == 5


def test_eviction_continues_past_an_undeletable_directory(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    block_cache.BlockCache(tmp_path, "1" * 16, 1500).put(0, [bytes(1000)])
    (tmp_path / "v1" / ("0" * 16)).symlink_to(tmp_path / "elsewhere")
    for age, directory in enumerate(sorted(tmp_path.glob("v1/*"))):
        os.utime(directory, (0, age))
    block_cache.BlockCache(tmp_path, "2" * 16, 1500).put(0, [bytes(1000)])
    assert list_entries(tmp_path) == [tmp_path / "v1" / ("2" * 16) / "0.block"]


def test_cache_does_not_use_the_reserved_disk_space(data, tmp_path, monkeypatch, caplog):
    disk = shutil.disk_usage(tmp_path)._replace(total=100 << 30, free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    assert list(data.cache(tmp_path)) == list(data)
    assert not list_entries(tmp_path) and "its disk has only" in caplog.text


def test_entry_is_retained_after_a_transient_read_error(tmp_path, monkeypatch):
    def raise_stale_handle(path, dtype):
        raise OSError(errno.ESTALE, "Stale file handle")

    (cache := block_cache.BlockCache(tmp_path, "0" * 16, 5000)).put(0, cache_format.dumps(7))
    with monkeypatch.context() as patch:
        patch.setattr(np, "fromfile", raise_stale_handle)
        assert cache.get(0) is None
    assert cache.get(0) == 7


def test_the_default_directory_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    list(fp.range(3).cache())
    assert (
        list_entries(tmp_path / "feedline") and (tmp_path / "feedline").stat().st_mode & 0o077 == 0
    )


def test_shuffled_sequences_keep_their_types_and_may_be_changed(tmp_path):
    def negate_points(row):
        row["points"] *= -1
        return row

    points = [[[index, 0.5]] * (index % 4) for index in range(50)]
    arrow_type = pa.list_(pa.list_(pa.float32(), 2))
    table = pa.table(
        {"points": pa.array(points, arrow_type), "bits": [[True] * index for index in range(50)]}
    )
    pq.write_table(
        table.append_column("none", pa.array([[]] * 50, arrow_type)), tmp_path / "a.parquet"
    )
    rows = fp.read_parquet(tmp_path / "a.parquet").shuffle(buffer_size=9).repeat(2)
    assert repr(list(rows.cache(tmp_path).map(negate_points))) == repr(
        list(rows.map(negate_points))
    )


def test_narrowed_ids_give_the_same_dtypes_and_overflow_errors(tmp_path):
    def make_id_source(largest):
        rows = [[index, largest] * 40 for index in range(50)]
        pq.write_table(pa.table({"ids": rows}), path := tmp_path / f"{largest}.parquet")
        return fp.read_parquet(path).shuffle().repeat(2)

    source = make_id_source(60_000)
    for transform in (
        lambda source: source.pack("ids", 64),
        lambda source: source.map(lambda row: -row["ids"]),
    ):
        assert repr(list(transform(source.cache(tmp_path)))) == repr(list(transform(source)))
    too_large = make_id_source(2**31).cache(tmp_path).pack("ids", 64)
    for _ in range(2):
        with pytest.raises(fp.PipelineError, match="holds 2147483648"):
            list(too_large)


def test_concurrent_writers_respect_max_bytes_and_write_atomically(tmp_path, caplog):
    mismatched_blocks = []

    def read_and_write_blocks(seed):
        cache = block_cache.BlockCache(tmp_path, "0" * 16, 2_000_000)
        for block in np.random.default_rng(seed).integers(0, 40, 150).tolist():
            if (restored := cache.get(block)) is None:
                cache.put(block, cache_format.dumps(np.full(100_000, block, np.uint8)))
            elif (restored != block).any():
                mismatched_blocks.append(block)

    threads = [threading.Thread(target=read_and_write_blocks, args=[seed]) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not mismatched_blocks and "computed again" not in caplog.text
    assert 1_000_000 < sum(path.stat().st_size for path in list_entries(tmp_path)) <= 2_000_000


def test_unwritable_directory_logs_one_warning_and_gives_the_same_rows(data, tmp_path, caplog):
    (tmp_path / "cache" / "feedline.ledger").mkdir(parents=True)
    assert list(data.cache(tmp_path / "cache")) == list(data)
    assert caplog.text.count("takes no new blocks") == 1


def test_round_trip_preserves_types():
    lengths, offsets = np.array([[2, 1]]), np.array([0, 2000])
    value = {
        "rows": [{"b": (1, [2.5, None]), "a": MISSING, 3: b"x"}, 2**63, True, "é", [], ()],
        "scalars": [
            np.float16(1),
            np.int8(-1),
            np.bool_(True),
            np.str_("a"),
            np.datetime64(1, "s"),
        ],
        "arrays": [
            np.ones((2, 0)),
            np.array(7),
            np.arange(6, dtype=">i4").reshape(2, 3).T,
            np.ones(2, ml_dtypes.bfloat16),
            np.array(["a", None, [1]], object),
            np.arange(-1, 2000),
        ],
        "columns": (
            Ragged(offsets, np.arange(2000, dtype=np.int32)),
            ListColumn(offsets, np.ones(2000)),
        ),
        "packed": [Packed(kind, lengths, 4, 0) for kind in ("position", "segmentation")],
    }
    restored = cache_format.loads(np.frombuffer(b"".join(cache_format.dumps(value)), np.uint8))
    assert repr(restored) == repr(value)
    assert restored["packed"][0].lengths is restored["packed"][1].lengths


def test_an_entry_of_format_1_still_opens():
    entry = base64.b64decode(
        "T2yi6t00OP+6AAAAAAAAAJKUk6M8aTijPGk4kQOTozxpNKM8aTSRA5OjPGk4ozxpOJECk6M8aTijPGk4kQOWpXR1"
        "cGxlk6RkaWN0kqVhdG9tc5KmdG9rZW5zpHRleHSTpGxpc3STpnJhZ2dlZJKlYXJyYXkAkqVhcnJheQGTpGxpc3Sh"
        "YZGnbWlzc2luZ5KlYXJyYXkCkqRsaXN0kqVhcnJheQOTpGRpY3SSpWF0b21zkaZmaWx0ZXKSpWF0b21zkQGSpWF0"
        "b21zkAAAAAAAAAAAAAAAAAAAAQAAAAAAAAADAAAAAAAAAAAAAAAAAAAABQAAAAYAAAAHAAAAAAAAAAAAAAAAAAAA"
        "AgAAAAAAAAAAAAAAAAAAAAEAAAAAAAAAAgAAAAAAAAAAAAAAAAAAAA=="
    )
    data, origin, shuffled, drops, lengths = cache_format.loads(np.frombuffer(entry, np.uint8))
    assert block_cache.FORMAT == 1
    assert to_python(data["tokens"].to_rows()) == [[5], [6, 7]] and data["text"] == ["a", MISSING]
    assert (to_python([origin, shuffled]), drops, lengths) == (
        [[0, 2], [[0, 1, 2]]],
        {"filter": 1},
        [],
    )


def test_entries_are_found_where_earlier_releases_put_them(tmp_path):
    list(fp.range(10).rekey({"n": "value"}).cache(tmp_path).select("n"))
    assert list_entries(tmp_path) == [tmp_path / "v1" / "0e67ad0106174d39" / "0.block"]


def test_workers_fill_a_cache_that_others_read_and_states_ignore_it(data, corpus, tmp_path, reads):
    tokens = data.shuffle().repeat().filter(lambda row: row["id"] % 2 == 1)
    tokens = tokens.tokenize("text", corpus / "spiece.model")
    cached = pack_text(tokens.cache(tmp_path / "cache"))
    with Loader(pack_text(tokens), batch_size=4, processes=1) as loader:
        state, expected = loader.get_state(), list(map(to_comparable, take(loader, 100)))
        dropped = loader.stats().dropped
    with Loader(cached, batch_size=4, processes=2) as loader:
        loader.set_state(state)
        assert list(map(to_comparable, take(loader, 100))) == expected
        assert loader.stats().dropped == dropped != {}
    assert take(cached, 400) and not reads
    assert f"cache in {tmp_path}" in cached.explain()


@pytest.mark.slow
def test_a_cache_does_not_hide_a_function_that_is_not_deterministic(tmp_path):
    pipeline = fp.range(8).map(lambda value: {"n": os.getpid()}).cache(tmp_path)
    list(pipeline)
    with pytest.raises(NotDeterministicError):
        Loader(pipeline, batch_size=4, processes=2)
