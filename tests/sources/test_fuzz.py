"""Any bytes give rows or an error that names the file, and any block size gives the same rows."""

import csv
import functools
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import pipeline as fp
from feedline.core.table import to_rows
from feedline.sources.tar import _read_header_with_tarfile, read_header
from feedline.sources.tf_formats.example import ExampleDecoder
from feedline.sources.tf_formats.example_parser import _get_message_class, canonicalize_record
from harness import to_python
from source_helpers import (
    frame_record,
    make_array_record,
    make_arrow_file,
    make_example,
    make_megatron_files,
    make_tar,
    read_rows,
    read_rows_and_drops,
    write_file,
)

# FUZZ_EXAMPLES=5000 searches further, and with new examples each time.
_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=_EXAMPLES or 25, derandomize=not _EXAMPLES, deadline=None, database=None
)
SKIP = {"on_error": "skip", "max_errors": 1000}
EXAMPLES = [make_example(id=[k], ids=[*range(k)], text=[b"t" * k], score=[k / 2]) for k in range(6)]
FEATURES = {"id": int, "ids": list[int], "text": str, "score": float}
INDEX, TOKENS = make_megatron_files([[[1, 2], [3]], [], [[4, 5, 6]], [[7]]])
TABLE = pa.table({"text": ["a", None, "ccc"], "ids": [[1], [], [2, 3]]})
np.save(NPY := io.BytesIO(), np.arange(20, dtype=np.uint16))


def read_index(path, size):
    write_file(Path(path).with_suffix(".bin"), TOKENS)
    return fp.read_megatron(path, block_size=size % 3 + 1)


def read_arrow(path, size):
    return fp.read_arrow(path, block_size=size % 3 + 1)


def read_payload(features):
    def read(path, size):
        write_file(Path(path), frame_record(Path(path).read_bytes()) + frame_record(EXAMPLES[1]))
        return fp.read_tfrecord(path, features=features, **SKIP)

    return read


PARSERS = {
    "jsonl": (
        b'{"a": [1, 2.5], "b": "\\u00e9"}\n' * 5,
        lambda p, n: fp.read_jsonl(p, block_bytes=n, **SKIP),
    ),
    "csv": (
        b"a,b,c\n" + b'1,"x\n""y""",0.5\n' * 5,
        lambda p, n: fp.read_csv(p, block_bytes=n, **SKIP),
    ),
    "tar": (
        make_tar((f"{k // 2}.{('cls', 'json')[k % 2]}", b"1") for k in range(6)),
        lambda p, n: fp.read_webdataset(p, block_bytes=40 * n, **SKIP),
    ),
    "declared": (EXAMPLES[3], read_payload(FEATURES)),
    "undeclared": (EXAMPLES[3], read_payload(None)),
    "arrows": (make_arrow_file(TABLE, "stream", batch_rows=2), read_arrow),
    "feather": (make_arrow_file(TABLE, "file", batch_rows=2), read_arrow),
    "lz4": (make_arrow_file(TABLE, "file", "lz4", batch_rows=2), read_arrow),
    "array_record": (make_array_record(EXAMPLES), lambda p, n: fp.read_array_record(p, raw=True)),
    "idx": (INDEX, read_index),
    "npy": (NPY.getvalue(), lambda p, n: fp.read_tokens(p, n)),
}


@functools.cache
def list_content_offsets(data):
    """Most of a tar archive or an ArrayRecord file is padding."""
    return [k for k in range(len(data)) if any(data[max(k - 8, 0) : k + 1])]


@st.composite
def corrupt_bytes(draw, data):
    data = bytearray(data)
    offsets = st.sampled_from(list_content_offsets(bytes(data)))
    for _ in range(draw(st.integers(1, 3))):
        at, new = draw(offsets), draw(st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b"\r"]))
        data[at : at + draw(st.sampled_from([len(new), len(new), 0, 9, len(data)]))] = new
    return bytes(data)


@pytest.mark.parametrize("name", PARSERS)
@fuzz
@given(st.data(), st.integers(20, 400))
def test_damage_gives_rows_or_a_clear_error(name, data, size):
    clean, read = PARSERS[name]
    with tempfile.TemporaryDirectory() as directory:
        path = write_file(Path(directory, f"a.{name}"), data.draw(corrupt_bytes(clean)))
        try:
            list(read(path, size))
        except fp.PipelineError as error:
            assert directory in str(error)


@fuzz
@given(corrupt_bytes(make_example(a=[1, -5, 300], b=[b"x", b"yy"], c=[b"z"], d=[0.5], e=[])))
def test_examples_are_read_as_protobuf_reads_them(record):
    rejected = []
    columns, _ = ExampleDecoder().decode([record, b""], lambda number, _: rejected.append(number))
    if canonicalize_record(record) is None:
        assert rejected == [0]
        return
    expected = {}
    for name, feature in sorted(
        _get_message_class("Example").FromString(record).features.feature.items()
    ):
        kind = feature.WhichOneof("kind")
        values = list(getattr(feature, kind).value) if kind else []
        expected[name] = values[0] if kind == "bytes_list" and len(values) == 1 else values
    assert not rejected and repr(to_python(to_rows(columns, 2))) == repr([expected, {}])


@fuzz
@given(corrupt_bytes(b"".join(map(frame_record, EXAMPLES))), st.integers(20, 400))
def test_a_damaged_tfrecord_never_gives_a_wrong_record(data, size):
    with tempfile.TemporaryDirectory() as directory:
        source = fp.read_tfrecord(
            write_file(Path(directory, "a"), data), raw=True, block_bytes=size, **SKIP
        )
        try:
            actual, drops = read_rows_and_drops(source)
        except fp.PipelineError as error:
            assert "is not TFRecord" in str(error)
            return
    intact = [record for record in EXAMPLES if frame_record(record) in data]
    assert [row["record"] for row in actual] == intact
    assert bool(drops) == (data != b"".join(map(frame_record, intact)))


@fuzz
@given(st.text("aé/.\n", min_size=1, max_size=110), st.sampled_from([0, 1, 2]), st.data())
def test_tar_headers_are_read_as_tarfile_reads_them(name, form, data):
    clean = make_tar([(name if form else "a.txt", b"x" * 600)], form)
    for archive in (clean, data.draw(corrupt_bytes(clean))):
        actual, expected = (
            read(io.BytesIO(archive), 0) for read in (read_header, _read_header_with_tarfile)
        )
        # A time that tarfile cannot read is no reason to refuse a member.
        assert actual == expected or (actual and actual[:2] == (name, 0) and archive != clean)


@fuzz
@given(st.lists(st.tuples(*[st.text('a,"\n\r é', max_size=5)] * 2), max_size=8), st.integers(3, 30))
def test_csv_reads_back_what_python_writes(records, size):
    records = [(x, k, y) for k, (x, y) in enumerate(records)]
    csv.writer(out := io.StringIO()).writerows([("x", "k", "y"), *records])
    with tempfile.TemporaryDirectory() as directory:
        source = fp.read_csv(write_file(Path(directory, "a"), out.getvalue()), block_bytes=size)
        assert [tuple(row.values()) for row in read_rows(source)] == records
