"""JSON Lines and text, and what all files of records laid end to end share."""

import bz2
import gzip
import io
import json
import lzma
import math
import os
import pickle
import tracemalloc
import zipfile
from compression import zstd as stdlib_zstd

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from feedline.sources.text import lines
from feedline.storage import compression
from feedline.storage.scratch_cache import ScratchCache
from harness import list_rows, take
from source_helpers import (
    count_blocks,
    frame_record,
    get_error_message,
    make_arrow_file,
    make_example,
    make_failing_function,
    make_tar,
    read_rows,
    read_rows_and_drops,
    write_file,
)

ROWS = [{"id": index, "text": "né\u2028 " * (index * index % 23)} for index in range(80)]
LINES = [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in ROWS]
DATA = b"".join(LINES)


def compress_zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def compress_with_long_window(data):
    """Returns a frame that declares a window of 2 GiB, as `zstd --long=31` writes from a pipe."""
    compressor = stdlib_zstd.ZstdCompressor(
        options={stdlib_zstd.CompressionParameter.window_log: 10}
    )
    compressed = bytearray(compressor.compress(data) + compressor.flush())
    compressed[5] = (31 - 10) << 3  # Compressing with this window would allocate all of it.
    return bytes(compressed)


def damage_stream_header(compressed):
    return b"?" + compressed[1:]


SAVED = {
    "clean.jsonl": DATA,
    "marked.jsonl": b"\xef\xbb\xbf" + DATA,
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in LINES),
    "crlf.jsonl": DATA.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + DATA.replace(b"\n", b"\n \r\n\n"),
    "unfinished.jsonl": DATA[:-1],
    "reordered.jsonl": "".join(json.dumps(dict(reversed(r.items()))) + "\n" for r in ROWS),
    "UPPER.JSON.GZ": gzip.compress(DATA),
    "members.gz": gzip.compress(DATA[:999]) + gzip.compress(b"") + gzip.compress(DATA[999:]),
    "frames.zst": compress_zstd(DATA[:999]) + compress_zstd(DATA[999:]),
    "a.bz2": bz2.compress(DATA),
    "a.xz": lzma.compress(DATA),
    "long-window.zst": compress_with_long_window(DATA),
    "skippable-frame.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + compress_zstd(DATA),
    "streams.bz2": bz2.compress(DATA[:999]) + bz2.compress(b"") + bz2.compress(DATA[999:]),
    "padded.xz": lzma.compress(DATA[:999]) + bytes(16) + lzma.compress(DATA[999:]) + bytes(4),
    "gzip-in-disguise.jsonl": gzip.compress(DATA),
    "already-unpacked.gz": DATA,
}


@pytest.mark.parametrize("block_bytes", [None, 60])
@pytest.mark.parametrize("name", SAVED)
def test_encoding_variants_give_the_same_rows(tmp_path, name, block_bytes):
    source = fp.read_jsonl(write_file(tmp_path / name, SAVED[name]), block_bytes=block_bytes)
    assert read_rows(source) == ROWS
    assert read_rows(source.select("text")) == [{"text": row["text"]} for row in ROWS]
    assert block_bytes is None or count_blocks(source) > 5


def test_a_block_boundary_may_be_at_any_byte(tmp_path):
    path = write_file(tmp_path / "a", b"".join(LINES[:4]).replace(b"\n", b"\r\n"))
    for block_bytes in range(1, 40):
        assert read_rows(fp.read_jsonl(path, block_bytes=block_bytes)) == ROWS[:4]


def test_empty_shards_hold_no_records(tmp_path):
    for name, data in {"a": b"", "b.gz": gzip.compress(b""), "c": DATA, "d": b"\n"}.items():
        write_file(tmp_path / name, data)
    assert read_rows(fp.read_jsonl(tmp_path)) == ROWS


def test_nulls_missing_fields_and_nan(tmp_path):
    path = write_file(tmp_path / "a", '{"a": 1, "b": null}\n{"a": NaN}\n')
    first, second = fp.read_jsonl(path)
    assert first == {"a": 1, "b": None} and math.isnan(second["a"])
    assert read_rows(fp.read_jsonl(path).select("b")) == [{"b": None}, {}]
    assert "no field 'c', only ['a', 'b']" in get_error_message(fp.read_jsonl(path).select("c"))


def test_unused_fields_are_not_decoded(tmp_path):
    path = write_file(tmp_path / "a", json.dumps({"id": 1, "junk": [[]] * 100_000}))

    def peak(pipeline):
        tracemalloc.start()
        try:
            list(pipeline)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(fp.read_jsonl(path).select("id")) < peak(fp.read_jsonl(path)) / 4


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 3', "is not JSON"),
        (b"[1]", "not an object"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (rb'{"text": "\ud83d"}', "lone surrogate"),
    ],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, cause, suffix):
    data = b"".join([b"\n", *LINES[:50], line + b"\n", *LINES[50:]])
    path = write_file(tmp_path / f"a{suffix}", gzip.compress(data) if suffix else data)
    message = get_error_message(fp.read_jsonl(path, block_bytes=200))
    assert f"{path}, line 52: " in message and cause in message and 'on_error="skip"' in message
    skipping = fp.read_jsonl(path, block_bytes=200, on_error="skip", max_errors=1)
    assert read_rows_and_drops(skipping) == (ROWS, {"corrupt": 1})
    assert f"{path}, line 53" in get_error_message(skipping.map(make_failing_function("id", 50)))


def test_a_lone_surrogate_in_an_unused_field_is_not_an_error(tmp_path):
    path = write_file(tmp_path / "a", rb'{"id": 1, "title": "\ud83d"}')
    assert read_rows(fp.read_jsonl(path).select("id")) == [{"id": 1}]


def test_errors_name_the_line_when_objects_share_or_span_lines(tmp_path):
    path = write_file(
        tmp_path / "a", '{"id": 0, "é": "{"}{"id": 1}{\n"id": 2\n}\n{"id": 3}{"id": 4}'
    )
    for record_id, line in enumerate([1, 1, 1, 4, 4]):
        assert f"line {line}:" in get_error_message(
            fp.read_jsonl(path).map(make_failing_function("id", record_id))
        )


def test_max_errors_is_a_limit(tmp_path):
    path = write_file(tmp_path / "a", b"x\ny\nz\n" + DATA)
    message = get_error_message(fp.read_jsonl(path, on_error="skip", max_errors=2))
    assert "line 3" in message and "max_errors=2" in message
    with pytest.raises(ValueError, match="needs on_error"):
        fp.read_jsonl(path, max_errors=2)


@pytest.fixture
def five_bad_lines(tmp_path):
    """No block has more than one."""
    data = b"".join(line + b"?\n" * (index % 16 == 8) for index, line in enumerate(LINES))
    path = write_file(tmp_path / "a", data)
    return lambda most: fp.read_jsonl(path, on_error="skip", max_errors=most, block_bytes=200)


def test_max_errors_bounds_an_epoch(five_bad_lines):
    assert read_rows_and_drops(five_bad_lines(5).repeat(3)) == (ROWS * 3, {"corrupt": 15})
    for source in (five_bad_lines(4), five_bad_lines(4).shuffle()):
        assert "has 5 bad records in this epoch" in get_error_message(source)


def test_the_count_of_bad_records_is_restored(five_bad_lines):
    with Loader(five_bad_lines(4), batch_size=10) as loader:
        batches = take(loader, 5)
        loader.set_state(json.loads(json.dumps(loader.get_state())))
        with pytest.raises(fp.PipelineError, match="more than max_errors=4"):
            while True:
                batches.append(next(loader))
        state = loader.get_state()
    with Loader(five_bad_lines(5), batch_size=10) as loader:
        loader.set_state(state)
        assert len(batches) == 7 and list_rows([*batches, *loader]) == ROWS


def test_skipped_records_reach_the_loaders_stats(tmp_path):
    path = write_file(tmp_path / "a", DATA + b'{"id": 80, "te')
    with Loader(fp.read_jsonl(path, on_error="skip", block_bytes=999), batch_size=16) as loader:
        assert list_rows(loader) == ROWS
        assert loader.stats().dropped == {"corrupt": 1}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DATA.decode().encode("utf-16"), "is UTF-16"),
        (json.dumps(ROWS, indent=2), "starts with a list"),
        (gzip.compress(DATA)[:-20], "incomplete gzip"),
        (gzip.compress(DATA)[:-8] + bytes(8), "incomplete gzip"),
        (compress_zstd(DATA)[:-20], "incomplete zstd"),
        (compress_zstd(DATA) + damage_stream_header(compress_zstd(DATA)), "incomplete zstd"),
        (gzip.compress(DATA) + damage_stream_header(gzip.compress(DATA)), "incomplete gzip"),
        (bz2.compress(DATA) + damage_stream_header(bz2.compress(DATA)), "incomplete bzip2"),
        (lzma.compress(DATA) + damage_stream_header(lzma.compress(DATA)), "incomplete xz"),
        (bz2.compress(DATA)[:-20], "incomplete bzip2"),
        (lzma.compress(DATA)[:-20], "incomplete xz"),
        (stdlib_zstd.compress(DATA, zstd_dict=stdlib_zstd.train_dict(LINES, 999)), "dictionary"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_read_is_never_skipped(tmp_path, data, cause):
    path = write_file(tmp_path / "a", data)
    message = get_error_message(fp.read_jsonl(path, on_error="skip"))
    assert path in message and cause in message


def build_zip(data):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", data)
    return output.getvalue()


def build_parquet(table):
    pq.write_table(table, output := io.BytesIO())
    return output.getvalue()


TABLE = pa.Table.from_pylist(ROWS)
OTHER_FORMATS = {
    "zip": (build_zip(DATA), "a zip archive"),
    "tar": (make_tar([("a.jsonl", DATA)]), "a tar archive"),
    "tar.gz": (gzip.compress(make_tar([("a.jsonl", DATA)])), "a tar archive"),
    "7z": (b"7z\xbc\xaf\x27\x1c\0\4" + DATA, "a 7z archive"),
    "gz.gz": (gzip.compress(gzip.compress(DATA)), "compressed with gzip"),
    "lz4": (pa.compress(DATA, "lz4", asbytes=True), "compressed with LZ4"),
    "lzma": (lzma.compress(DATA, lzma.FORMAT_ALONE), "compressed with LZMA"),
    "parquet": (build_parquet(TABLE), "a Parquet file"),
    "feather": (make_arrow_file(TABLE, "file"), "an Arrow file"),
    "arrows": (make_arrow_file(TABLE, "stream"), "an Arrow file"),
    "tfrecord": (frame_record(make_example(text=[DATA])), "a TFRecord file"),
    "pickle": (pickle.dumps(ROWS), "a Python pickle"),
    "utf16le": (DATA.decode().encode("utf-16-le"), "UTF-16"),
    "utf32be": (DATA.decode().encode("utf-32-be"), "UTF-16 or UTF-32"),
}


@pytest.mark.parametrize("read", [fp.read_jsonl, fp.read_text, fp.read_csv])
@pytest.mark.parametrize("suffix", OTHER_FORMATS)
def test_a_file_of_another_format_is_named(tmp_path, suffix, read):
    data, description = OTHER_FORMATS[suffix]
    path = write_file(tmp_path / f"a.{suffix}", data)
    for block_bytes in (None, 100):
        source = read(path, on_error="skip", max_errors=1000, block_bytes=block_bytes)
        assert f"{path}, line 1: the file is {description}" in get_error_message(source.shuffle())


@pytest.mark.parametrize("text", ["PAR1,PAR2", "ORCID", "PK", "ARROW1", "x" * 257 + "ustar  x"])
def test_text_may_start_like_a_signature(tmp_path, text):
    assert read_rows(fp.read_text(write_file(tmp_path / "a", text + "\n"))) == [{"text": text}]


def test_a_decompression_bomb_is_refused(tmp_path):
    path = write_file(tmp_path / "a.zst", compress_zstd(bytes(16 << 20)) * 1000)
    assert "decompresses to more than the limit" in get_error_message(fp.read_text(path))


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 4 << 20)
    os.truncate(path := write_file(tmp_path / "a", "first\n"), 8 << 30)
    assert f"{path}, line 2: the record is longer" in get_error_message(fp.read_text(path))


def test_a_large_gzip_file_is_decoded_once(tmp_path, monkeypatch):
    calls, chunks = [], compression.decompress_chunks

    def count_calls(*arguments):
        calls.append(arguments)
        yield from chunks(*arguments)

    monkeypatch.setattr(compression, "decompress_chunks", count_calls)
    source = fp.read_jsonl(write_file(tmp_path / "a.gz", gzip.compress(DATA)), block_bytes=100)
    assert sorted(row["id"] for row in source.shuffle().repeat(2)) == sorted([*range(80)] * 2)
    assert count_blocks(source) > 10 and len(calls) == 1


def test_scratch_keeps_the_latest_copies_within_its_limit(tmp_path):
    scratch = ScratchCache(tmp_path, limit=250)
    for time, name in enumerate(["aaa", "bbb", "ccc"]):
        with scratch.open(name, lambda out: out.write(bytes(100))) as copy:
            os.utime(copy.fileno(), (time, time))
    assert sorted(path.stem for path in tmp_path.glob("*.copy")) == ["bbb", "ccc"]
    with pytest.raises(ZeroDivisionError):
        scratch.open("ddd", lambda out: out.write(b"half") / 0)
    assert scratch.find("ddd") is None


@pytest.mark.parametrize("block_bytes", [None, 3])
def test_text_gives_the_lines_that_are_not_blank(tmp_path, block_bytes):
    path = write_file(tmp_path / "a.txt", "\ufeffone\r\n\n  \n two \u2028 halves\t\nthree")
    source = fp.read_text(path, block_bytes=block_bytes)
    assert [row["text"] for row in source] == ["one", " two \u2028 halves\t", "three"]
    assert f"{path}, line 5" in get_error_message(
        source.map(make_failing_function("text", "three"))
    )
