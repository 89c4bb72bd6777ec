"""on_error="skip" in the formats whose records are counted in advance."""

import errno
import io
import json
import os
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from feedline.protocol.errors import WorkerError
from feedline.sources.arrow import parquet as parquet_source
from feedline.sources.tf_formats import array_record as array_record_source
from feedline.storage.files import File
from harness import list_rows
from source_helpers import (
    frame_record,
    get_error_message,
    make_array_record,
    make_arrow_file,
    make_example,
    make_failing_function,
    make_megatron_files,
    read_rows,
    read_rows_and_drops,
    write_file,
)

IDS = range(40)
TABLE = pa.table({"id": IDS, "text": [f"text-{index:02}" for index in IDS]})
EXAMPLES = [make_example(id=[index], text=[b"text-%02d" % index]) for index in IDS]
SKIP = {"on_error": "skip"}


def replace_once(data, old, new):
    assert data.count(old) == 1
    return data.replace(old, new)


def encode_parquet(**options):
    uncompressed_options = {
        "compression": "none",
        "use_dictionary": False,
        "write_statistics": False,
    }
    pq.write_table(TABLE, output := io.BytesIO(), **uncompressed_options, **options)
    return output.getvalue()


def open_parquet(path, data, block_bytes=100):
    write_file(path, data)
    return lambda **options: fp.read_parquet(path, block_bytes=block_bytes, **options)


def open_arrow(path, data):
    write_file(path, data)
    return lambda **options: fp.read_arrow(path, block_size=7, **options)


def open_array_record(path, data):
    write_file(path, data)
    features = {"id": int, "text": str}
    return lambda **options: fp.read_array_record(path, features=features, block_size=7, **options)


def open_tokens(read, *arguments):
    return lambda **options: read(*arguments, block_size=7, **options).map(
        lambda row: {"id": int(row["tokens"][0])}
    )


def corrupt_parquet_page(path, block_bytes=100):
    data = encode_parquet(row_group_size=8, write_page_checksum=True)
    return open_parquet(path, replace_once(data, b"text-10", b"text-1!"), block_bytes), range(8, 16)


def corrupt_split_parquet_page(path):
    return corrupt_parquet_page(path, block_bytes=30)


def corrupt_parquet_text(path):
    return open_parquet(path, replace_once(encode_parquet(), b"text-10", b"text-1\xff")), [10]


def corrupt_arrow_text(path):
    return open_arrow(
        path, replace_once(make_arrow_file(TABLE, "file"), b"text-10", b"text-1\xff")
    ), [10]


def corrupt_compressed_arrow(path, ipc_format, batch_index):
    magic = b"\x28\xb5\x2f\xfd"
    frames = make_arrow_file(TABLE.select(["id"]), ipc_format, "zstd", batch_rows=8).split(magic)
    data = magic.join(frames[: batch_index + 1]) + bytes(4) + magic.join(frames[batch_index + 1 :])
    return open_arrow(path, data), range(8 * batch_index, 8 * batch_index + 8)


def corrupt_first_arrow_batch(path):
    return corrupt_compressed_arrow(path, "file", 0)


def corrupt_arrow_stream_batch(path):
    return corrupt_compressed_arrow(path, "stream", 1)


def corrupt_array_record_group(path):
    data = make_array_record(EXAMPLES, "group_size:4,uncompressed")
    return open_array_record(path, replace_once(data, b"text-10", b"text-1!")), range(8, 12)


def corrupt_array_record_example(path):
    return open_array_record(path, make_array_record([*EXAMPLES[:10], b"?", *EXAMPLES[11:]])), [10]


def open_megatron(path, index, tokens):
    write_file(path.with_suffix(".idx"), index)
    write_file(path.with_suffix(".bin"), tokens)
    return open_tokens(fp.read_megatron, path)


def corrupt_megatron_index(path):
    index, tokens = make_megatron_files([[[index, index]] for index in IDS])
    return open_megatron(path, index[:74] + b"\x09" + index[75:], tokens), [10]


def truncate_megatron_tokens(path):
    index, tokens = make_megatron_files([[[index, index]] for index in IDS])
    return open_megatron(path, index, tokens[:-9]), [37, 38, 39]


def truncate_npy(path):
    np.save(output := io.BytesIO(), np.repeat(np.uint16(IDS), 2))
    return open_tokens(fp.read_tokens, write_file(path, output.getvalue()[:-5]), 2), [38, 39]


def truncate_llmc(path):
    data = struct.pack("<3i1012x", 20240520, 1, 80) + np.repeat(np.uint16(IDS), 2).tobytes()
    return open_tokens(fp.read_tokens, write_file(path, data[:-5]), 2), [38, 39]


def open_tfds(path, file_format, data):
    directory = path / "things" / "1.0.0"
    splits = [{"name": "train", "shardLengths": ["40"]}]
    info = {"name": "things", "fileFormat": file_format, "splits": splits}
    write_file(directory / "dataset_info.json", json.dumps(info))
    features = {"featuresDict": {"features": {"id": {"tensor": {"dtype": "uint8"}}}}}
    write_file(directory / "features.json", json.dumps(features))
    write_file(directory / f"things-train.{file_format}-00000-of-00001", data)
    return lambda **options: fp.read_tfds(
        "things", "train", data_dir=path, block_bytes=400, **options
    )


def corrupt_tfds_tfrecord(path):
    records = [*EXAMPLES[:20], make_example(id=[256]), *EXAMPLES[21:]]
    data = replace_once(b"".join(map(frame_record, records)), b"text-10", b"text-1!")
    return open_tfds(path, "tfrecord", data), [10, 20]


def corrupt_tfds_array_record(path):
    records = [*EXAMPLES[:20], make_example(id=[-1]), *EXAMPLES[21:]]
    return open_tfds(path, "array_record", make_array_record(records)), [20]


CORRUPTIONS = [
    corrupt_parquet_page,
    corrupt_split_parquet_page,
    corrupt_parquet_text,
    corrupt_arrow_text,
    corrupt_first_arrow_batch,
    corrupt_arrow_stream_batch,
    corrupt_array_record_group,
    corrupt_array_record_example,
    corrupt_megatron_index,
    truncate_megatron_tokens,
    truncate_npy,
    truncate_llmc,
    corrupt_tfds_tfrecord,
    corrupt_tfds_array_record,
]


def get_ids(pipeline):
    return [row["id"] for row in read_rows(pipeline)]


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_exactly_the_lost_records_are_skipped_and_counted(tmp_path, corrupt):
    read, lost_ids = corrupt(tmp_path / "a")
    expected = [index for index in IDS if index not in lost_ids]
    assert str(tmp_path / "a") in get_error_message(read())
    source = read(**SKIP, max_errors=len(lost_ids))
    for pipeline, normalize_order in ((source, list), (source.shuffle(seed=1), sorted)):
        actual, drops = read_rows_and_drops(pipeline)
        assert normalize_order(row["id"] for row in actual) == expected and drops == {
            "corrupt": len(lost_ids)
        }
    if len(lost_ids) > 1:
        assert f"max_errors={len(lost_ids) - 1}" in get_error_message(
            read(**SKIP, max_errors=len(lost_ids) - 1)
        )


@pytest.mark.parametrize("corrupt", [corrupt_parquet_text, corrupt_arrow_text])
def test_errors_name_the_record_in_the_file(tmp_path, corrupt):
    read, _ = corrupt(tmp_path / "a")
    message = get_error_message(read())
    assert " 10 (counting from 0): " in message and 'on_error="skip"' in message
    assert " 11 (counting from 0)" in get_error_message(
        read(**SKIP).map(make_failing_function("id", 11))
    )


@pytest.mark.parametrize("corrupt", [corrupt_parquet_text, corrupt_arrow_text])
def test_later_operators_count_rows_rather_than_records(tmp_path, corrupt):
    read, _ = corrupt(tmp_path / "a")
    source, expected = read(**SKIP), [index for index in IDS if index != 10]
    assert get_ids(source.take(20)) == expected[:20]
    assert len(get_ids(source.shuffle().take(39))) == 39
    assert get_ids(source.repeat(2)) == 2 * expected
    assert get_ids(source.shuffle().cache(tmp_path / "cache").take(39)) != expected
    assert [len(batch) for batch in source.batch(16)] == [16, 16, 7]
    for batches in (source.batch(2), source.repeat(2).batch(2)):
        assert "per_block=True" in get_error_message(batches.map(len))


def test_zip_and_sample_do_not_assume_one_row_per_record(tmp_path):
    read, _ = corrupt_arrow_text(tmp_path / "a")
    assert "zip cannot pair" in get_error_message(read(**SKIP).zip(fp.range(40, block_size=7)))
    with pytest.raises(fp.PipelineError, match="sample cannot draw"):
        fp.sample({"a": read(**SKIP)})
    pairs = read_rows(read(**SKIP).take(12).zip(fp.range(40)))
    assert [(row["id"], index) for row, index in pairs[-3:]] == [(9, 9), (11, 10), (12, 11)]


def test_a_state_resumes_with_skipping_turned_on(tmp_path):
    read, lost_ids = corrupt_array_record_example(tmp_path / "a")
    expected = get_ids(read(**SKIP).shuffle(seed=4))
    assert expected == [index for index in fp.range(40).shuffle(seed=4) if index not in lost_ids]
    with Loader(read().shuffle(seed=4), batch_size=4, processes=1) as loader:
        actual = list_rows([next(loader)])
        state = loader.get_state()
    with Loader(read(**SKIP).shuffle(seed=4), batch_size=4, processes=1) as loader:
        loader.set_state(state)
        actual += list_rows(loader)
        assert loader.stats().dropped["corrupt"] == 1
    assert [row["id"] for row in actual] == expected


def test_a_file_without_its_footer_is_never_skipped(tmp_path):
    for open_source, data in [
        (open_parquet, encode_parquet()),
        (open_arrow, make_arrow_file(TABLE, "file")),
        (open_array_record, make_array_record(EXAMPLES)),
    ]:
        read = open_source(tmp_path / "a", data[:-100])
        assert "or is damaged" in get_error_message(read(**SKIP, max_errors=1000))


@pytest.mark.parametrize("block_bytes", [30, None])
@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError(errno.EIO, os.strerror(errno.EIO)), WorkerError), (MemoryError(), MemoryError)],
)
def test_a_failed_parquet_read_is_not_skipped(tmp_path, monkeypatch, block_bytes, error, expected):
    class FailingStream(io.BytesIO):
        def read(self, count=-1):
            if self.tell() == 4:  # The first page. The footer's read starts at 0.
                raise error
            return super().read(count)

    read = open_parquet(tmp_path / "a", data := encode_parquet(), block_bytes)
    monkeypatch.setattr(parquet_source, "_open_stream", lambda file: FailingStream(data))
    with pytest.raises(expected):
        list(read(**SKIP, max_errors=1000))


def test_a_failed_array_record_read_is_not_skipped(tmp_path, monkeypatch):
    class FailingReader:
        def read(self, indices):
            raise RuntimeError("pread() failed: Input/output error")

    def fail_to_open(file, expect=None):
        raise OSError(errno.EIO, os.strerror(errno.EIO), Path(file.path).name)

    read = open_array_record(tmp_path / "a", make_array_record(EXAMPLES))
    monkeypatch.setattr(
        array_record_source, "_get_cached_reader", lambda view, options: FailingReader()
    )
    assert read_rows_and_drops(read(**SKIP, max_errors=1000)) == (TABLE.to_pylist(), {})
    monkeypatch.setattr(File, "open", fail_to_open)
    with pytest.raises(WorkerError, match="Input/output error"):
        list(read(**SKIP, max_errors=1000))


def test_tfds_features_file_without_a_feature_is_reported(tmp_path):
    read = open_tfds(tmp_path, "tfrecord", b"".join(map(frame_record, EXAMPLES)))
    write_file(tmp_path / "things" / "1.0.0" / "features.json", "{}")
    assert "is not as TFDS writes it" in get_error_message(read(**SKIP))
