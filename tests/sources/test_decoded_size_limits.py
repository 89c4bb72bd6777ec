"""Small files with a huge decoded size are rejected, in a process with a memory limit."""

import io
import os
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.storage import limits
from source_helpers import (
    get_error_message,
    make_array_record,
    make_arrow_file,
    make_megatron_files,
    write_file,
)

MB = 1 << 20
DECODED_LIMIT_MESSAGE, RECORD_LIMIT_MESSAGE = (
    "decompresses to more than the limit",
    "and the limit is 256 MiB",
)
READ_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from feedline import pipeline as fp
for path in sys.argv[1:]:
    try:
        list(getattr(fp, "read_" + path.rpartition(".")[2])(path))
    except fp.PipelineError as error:
        print(error)
"""


def make_repeated_strings(count, size=MB):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * size])


def encode_parquet(column, **options):
    table = pa.table({"x": column})
    pq.write_table(table, output := io.BytesIO(), compression="zstd", store_schema=False, **options)
    return output.getvalue()


def make_repeated_views(count):
    view = struct.pack("<i4sii", MB, b"xxxx", 0, 0)
    buffers = [None, pa.py_buffer(view * count), pa.py_buffer(b"x" * MB)]
    return pa.Array.from_buffers(pa.string_view(), count, buffers)


def generate_bombs():
    one_long_row = pa.ListArray.from_arrays([0, 300], make_repeated_strings(300))
    in_lists = pa.ListArray.from_arrays(np.arange(0, 50_001, 10), make_repeated_strings(50_000))
    zeros = pa.table({"x": np.zeros(MB // 8)})
    # A compressed buffer starts with its size, which Arrow allocates before it decodes.
    overstated_size = make_arrow_file(zeros, "file", "zstd", MB).replace(
        struct.pack("<q", MB), struct.pack("<q", 2**35)
    )
    yield "dictionary.parquet", encode_parquet(make_repeated_strings(50_000)), DECODED_LIMIT_MESSAGE
    yield "lists.parquet", encode_parquet(in_lists), DECODED_LIMIT_MESSAGE
    yield "claims.arrow", overstated_size, DECODED_LIMIT_MESSAGE
    yield (
        "dictionary.arrow",
        make_arrow_file(pa.table({"x": make_repeated_strings(50_000)}), "file", None, MB),
        DECODED_LIMIT_MESSAGE,
    )
    yield (
        "row.arrow",
        make_arrow_file(pa.table({"x": one_long_row}), "stream"),
        RECORD_LIMIT_MESSAGE,
    )
    yield (
        "views.arrow",
        make_arrow_file(
            pa.table({"x": pa.ListArray.from_arrays([0, 50_000], make_repeated_views(50_000))}),
            "stream",
        ),
        RECORD_LIMIT_MESSAGE,
    )
    yield "a.text", pa.compress(bytes(16 * MB), "zstd", asbytes=True) * 1000, DECODED_LIMIT_MESSAGE


def generate_large_bombs():
    yield "record.parquet", encode_parquet(["x" * 300 * MB]), RECORD_LIMIT_MESSAGE
    yield (
        "plain.parquet",
        encode_parquet(pa.chunked_array([["x" * MB] * 10] * 200), use_dictionary=False),
        DECODED_LIMIT_MESSAGE,
    )
    yield (
        "runs.parquet",
        encode_parquet(pa.chunked_array([[np.zeros(MB, np.int8)] * 10] * 30)),
        DECODED_LIMIT_MESSAGE,
    )
    yield (
        "zeros.arrow",
        make_arrow_file(
            pa.table({"x": pa.chunked_array([np.zeros(MB)] * 300)}), "stream", "zstd", MB
        ),
        DECODED_LIMIT_MESSAGE,
    )
    yield "record.array_record", make_array_record([bytes(300 * MB)]), RECORD_LIMIT_MESSAGE
    yield (
        "group.array_record",
        make_array_record([bytes(MB)] * 1200, "group_size:1200"),
        DECODED_LIMIT_MESSAGE,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
@pytest.mark.parametrize(
    "generate_cases", [generate_bombs, pytest.param(generate_large_bombs, marks=pytest.mark.slow)]
)
def test_decompression_bombs_are_rejected_under_a_memory_limit(tmp_path, generate_cases):
    cases = [
        (write_file(tmp_path / name, data), expected_message)
        for name, data, expected_message in generate_cases()
    ]
    process = subprocess.run(
        [sys.executable, "-c", READ_SCRIPT, *(path for path, _ in cases)],
        env={**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    for (path, expected_message), message in zip(cases, process.stdout.splitlines(), strict=True):
        assert message.startswith(path) and expected_message in message


RECORDS = [b"short"] * 20 + [b"x" * 5000]
ONE_LONG_RECORD = {
    "parquet": (encode_parquet(RECORDS), fp.read_parquet),
    "large group": (encode_parquet(RECORDS), lambda path: fp.read_parquet(path, block_bytes=100)),
    "arrow": (make_arrow_file(pa.table({"x": RECORDS}), "stream"), fp.read_arrow),
    "lz4": (
        make_arrow_file(pa.table({"x": [{"y": [x]} for x in RECORDS]}), "file", "lz4"),
        fp.read_arrow,
    ),
    "array_record": (
        make_array_record(RECORDS, "group_size:50"),
        lambda path: fp.read_array_record(path, raw=True),
    ),
    "idx": (make_megatron_files([[[1]], [range(2500)]])[0], fp.read_megatron),
}


@pytest.mark.parametrize("name", ONE_LONG_RECORD)
def test_record_limit_applies_to_one_long_record_among_short_ones(tmp_path, monkeypatch, name):
    data, read = ONE_LONG_RECORD[name]
    write_file(tmp_path / "a.bin", bytes(5002))
    path = write_file(tmp_path / f"a.{name}", data)
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 5000)
    assert list(read(path))
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 4999)
    assert f"{path} has a record of 5000 bytes" in get_error_message(read(path))


def test_ordinary_files_that_compress_well_are_read(tmp_path):
    """A dictionary with one long value, which few rows repeat, and a column of one number."""
    texts = [
        "x" * MB,
        *(str(index % 50) for index in range(20_000)),
        *(f"{index}" * 99 for index in range(5000)),
    ]
    for column in (texts, [None, *texts], [[text] for text in texts], np.ones(10**6, np.int64)):
        source = fp.read_parquet(write_file(tmp_path / "a", encode_parquet(column)))
        assert sum(map(len, source.batch(5000))) == len(column)


def test_fallback_from_dictionary_to_delta_encoding_is_read(tmp_path):
    """Java's writer does this in version 2. Arrow's falls back to PLAIN, so its file is patched."""
    texts = ["x" * MB, *"ab" * 1000]
    schema = pa.schema([pa.field("x", pa.string(), nullable=False)])
    table = pa.table([pa.chunked_array([texts, ["hello"]])], schema=schema)
    options = {"write_batch_size": len(texts), "data_page_version": "1.0"}
    pq.write_table(table, output := io.BytesIO(), compression="none", **options)
    data = output.getvalue()
    for old, new in [
        (b"\x2c\x15\x02\x15\x00", b"\x2c\x15\x02\x15\x0c"),  # One value, and its encoding.
        (b"\x19\x35\x00\x06\x10", b"\x19\x35\x00\x0c\x10"),  # The footer's list of encodings.
        (b"\x05\0\0\0hello", b"\x80\x01\x04\x01\x08ello"),
    ]:
        assert data.count(old) == 1
        data = data.replace(old, new)
    source = fp.read_parquet(write_file(tmp_path / "a", data))
    assert [row["x"] for row in source] == [*texts, "ello"]


def test_array_record_with_a_large_brotli_window_is_read(tmp_path):
    records = [b"%d" % index for index in range(60)]
    path = write_file(
        tmp_path / "a", make_array_record(records, "group_size:20,brotli:3,window_log:25")
    )
    assert [row["record"] for row in fp.read_array_record(path, raw=True)] == records
