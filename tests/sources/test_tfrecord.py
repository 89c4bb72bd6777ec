import gzip
import zlib

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.sources.tf_formats import tfrecord_kernels
from source_helpers import (
    count_blocks,
    frame_record,
    get_error_message,
    make_example,
    make_failing_function,
    read_rows,
    read_rows_and_drops,
    write_file,
)

FEATURES = {"id": int, "text": str, "ids": list[int], "score": float}
ROWS = [
    {
        "id": index - 3,
        "text": "é" * (index % 7),
        "ids": [2**40, *range(index)][: index % 30],
        "score": index / 4,
    }
    for index in range(60)
]
RECORDS = [
    make_example(id=[row["id"]], ids=row["ids"], score=[row["score"]], text=[row["text"].encode()])
    for row in ROWS
]
FRAMES = list(map(frame_record, RECORDS))
DATA = b"".join(FRAMES)


def get_record_offset(record_index):
    return sum(map(len, FRAMES[:record_index]))


@pytest.mark.parametrize("block_bytes", [None, 31, 500])
@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz", "gzip-00000-of-00001"])
def test_any_block_size_yields_each_record_once(tmp_path, name, block_bytes):
    path = write_file(tmp_path / name, gzip.compress(DATA) if "gz" in name else DATA)
    source = fp.read_tfrecord(path, features=FEATURES, block_bytes=block_bytes)
    assert read_rows(source) == ROWS
    assert block_bytes != 31 or count_blocks(source) > 20


def test_zlib_stream_is_read_and_its_truncation_is_detected(tmp_path):
    path = write_file(tmp_path / "a", data := zlib.compress(DATA))
    assert read_rows(fp.read_tfrecord(path, features=FEATURES, block_bytes=100)) == ROWS
    assert "incomplete zlib" in get_error_message(
        fp.read_tfrecord(write_file(tmp_path / "b", data[:-9]))
    )


def test_undeclared_features_are_arrays_and_bytes(tmp_path):
    records = [make_example(a=[1], b=[b"x"], c=[0.5]), make_example(a=[2, 3], b=[b"y", b"z"])]
    first, second = fp.read_tfrecord(
        write_file(tmp_path / "a", b"".join(map(frame_record, records)))
    )
    assert (first["a"].dtype, first["c"].dtype) == (np.int64, np.float32)
    assert read_rows([first, second]) == [
        {"a": [1], "b": b"x", "c": [0.5]},
        {"a": [2, 3], "b": [b"y", b"z"]},
    ]


def test_any_valid_layout_is_read(tmp_path):
    unpacked = bytes.fromhex("0a0d0a0b0a016112061a0408010802")
    value_first = bytes.fromhex("0a0c0a0a12051a030a01030a0161")
    merged = make_example(a=[9]) + make_example(a=[4])
    path = write_file(tmp_path / "a", b"".join(map(frame_record, [unpacked, value_first, merged])))
    assert read_rows(fp.read_tfrecord(path)) == [{"a": [1, 2]}, {"a": [3]}, {"a": [4]}]


def test_only_features_in_use_are_decoded(tmp_path):
    source = fp.read_tfrecord(write_file(tmp_path / "a", DATA), features={"id": int, "absent": int})
    assert read_rows(source.select("id")) == [{"id": row["id"]} for row in ROWS]
    assert "no feature 'absent', only ['id', 'ids', 'score', 'text']" in get_error_message(source)
    assert "only ['id', 'ids'" in get_error_message(fp.read_tfrecord(tmp_path / "a").select("idd"))


def test_a_wrong_type_names_the_record(tmp_path):
    path = write_file(tmp_path / "a", DATA)
    assert "declared as float, but is an int64_list" in get_error_message(
        fp.read_tfrecord(path, features={"id": float})
    )
    message = get_error_message(fp.read_tfrecord(path, features={"ids": int}))
    assert f"{path}, record 0 (counting from 0)" in message


def test_a_users_error_names_the_record(tmp_path):
    source = fp.read_tfrecord(write_file(tmp_path / "a", DATA), features=FEATURES, block_bytes=500)
    assert f"record 43 (counting from 0) at byte {get_record_offset(43)}" in get_error_message(
        source.map(make_failing_function("id", 40))
    )


def test_non_example_records_require_raw(tmp_path):
    # The first length equals gzip's magic number.
    records = [b"x" * 0x088B1F, b"", b"plain text"]
    path = write_file(tmp_path / "a", b"".join(map(frame_record, records)))
    assert "raw=True" in get_error_message(fp.read_tfrecord(path))
    assert read_rows(fp.read_tfrecord(path, raw=True)) == [{"record": record} for record in records]


@pytest.mark.parametrize("max_length", [5, 40_000])
def test_bytes_are_read_as_numbers(tmp_path, max_length):
    arrays = [np.arange(length, dtype="<u2") for length in (3, 0, max_length)]
    payloads = [*(array.tobytes() for array in arrays), b"odd"]
    raw_path = write_file(tmp_path / "bare", b"".join(map(frame_record, payloads)))
    feature_path = write_file(
        tmp_path / "inside",
        b"".join(frame_record(make_example(record=[payload])) for payload in payloads),
    )
    for path, options in [
        (raw_path, {"raw": np.uint16}),
        (feature_path, {"features": {"record": np.uint16}}),
    ]:
        assert "has 3 bytes, which does not fit uint16" in get_error_message(
            fp.read_tfrecord(path, **options)
        )
        source = fp.read_tfrecord(path, on_error="skip", **options)
        assert read_rows(source) == [{"record": array.tolist()} for array in arrays]
        assert next(iter(source))["record"].dtype == np.uint16
    with pytest.raises(TypeError, match="not 'uint16'"):
        fp.read_tfrecord(raw_path, raw="uint16")


def test_varints_of_every_width_and_records_of_any_length_are_read(tmp_path):
    numbers = [sign * (2**bits - 1) for bits in range(64) for sign in (1, -1)]
    path = write_file(
        tmp_path / "a",
        frame_record(make_example(a=numbers)) + frame_record(make_example(a=[-(2**63)])),
    )
    assert read_rows(fp.read_tfrecord(path)) == [{"a": numbers}, {"a": [-(2**63)]}]
    records = [b"\7" * length for length in (0, 255, 256, 65_536, 0x01020304)]
    path = write_file(tmp_path / "b", b"".join(map(frame_record, records)))
    assert [row["record"] for row in fp.read_tfrecord(path, raw=True)] == records


@pytest.mark.parametrize("block_bytes", [None, 90])
@pytest.mark.parametrize("offset", [0, 5, 9, 20, -1])
def test_a_flipped_bit_is_an_error_or_one_counted_skip(tmp_path, offset, block_bytes):
    data = bytearray(DATA)
    data[get_record_offset(17) + offset % len(FRAMES[17])] ^= 1
    path = write_file(tmp_path / "a", data)
    options = {"features": FEATURES, "block_bytes": block_bytes}
    message = get_error_message(fp.read_tfrecord(path, **options))
    assert f"{path}, record 17 " in message and "checksum" in message
    skipping = fp.read_tfrecord(path, on_error="skip", **options)
    assert read_rows_and_drops(skipping) == (ROWS[:17] + ROWS[18:], {"corrupt": 1})


def test_many_bad_records_are_skipped_in_linear_time(tmp_path, monkeypatch):
    records, scan_records, scanned_bytes = (
        [b"%03d" % index for index in range(300)],
        tfrecord_kernels.scan_records,
        [],
    )
    data = b"".join(
        frame_record(record)[:-4] + bytes(4) if int(record) % 3 else frame_record(record)
        for record in records
    )

    def count_scanned_bytes(data, offset):
        scanned_bytes.append(len(data) - offset)
        return scan_records(data, offset)

    source = fp.read_tfrecord(
        write_file(tmp_path / "a", data), raw=True, on_error="skip", max_errors=200
    )
    monkeypatch.setattr(tfrecord_kernels, "scan_records", count_scanned_bytes)
    assert read_rows_and_drops(source) == (
        [{"record": record} for record in records[::3]],
        {"corrupt": 200},
    )
    assert sum(scanned_bytes) < 10 * len(data)


@pytest.mark.parametrize("missing_bytes", [1, 30, len(FRAMES[-1]) - 5])
def test_truncated_file_is_reported_or_skipped(tmp_path, missing_bytes):
    path = write_file(tmp_path / "a", DATA[:-missing_bytes])
    assert "record 59 " in (message := get_error_message(fp.read_tfrecord(path)))
    assert "ends in the middle" in message
    skipping = fp.read_tfrecord(path, features=FEATURES, on_error="skip", block_bytes=200)
    assert read_rows_and_drops(skipping) == (ROWS[:-1], {"corrupt": 1})


def test_nested_records_are_not_read_as_top_level_records(tmp_path):
    path = write_file(tmp_path / "a", frame_record(DATA) * 2)
    source = fp.read_tfrecord(path, raw=True, block_bytes=1000, on_error="skip")
    assert "has TFRecords inside it" in get_error_message(source)
    assert read_rows(fp.read_tfrecord(path, raw=True)) == [{"record": DATA}] * 2


def test_another_format_is_rejected_even_when_skipping(tmp_path):
    path = write_file(tmp_path / "a", '{"text": "this is JSON"}\n')
    assert "is not TFRecord" in get_error_message(fp.read_tfrecord(path, on_error="skip"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_files_are_interchangeable_with_tensorflow(tmp_path, compression):
    import tensorflow as tf

    path = str(tmp_path / "train.tfrecord-00000-of-00001")
    with tf.io.TFRecordWriter(path, compression) as writer:
        for row, record in zip(ROWS, RECORDS, strict=True):
            example = tf.train.Example()
            features = example.features.feature
            features["id"].int64_list.value.append(row["id"])
            features["ids"].int64_list.value.extend(row["ids"])
            features["score"].float_list.value.append(row["score"])
            features["text"].bytes_list.value.append(row["text"].encode())
            assert tf.train.Example.FromString(record) == example
            writer.write(example.SerializeToString())
    assert read_rows(fp.read_tfrecord(path, features=FEATURES, block_bytes=300)) == ROWS
    dataset = tf.data.TFRecordDataset(write_file(tmp_path / "ours", DATA))
    assert list(dataset.as_numpy_iterator()) == RECORDS
