"""Parquet, Arrow files and saved Hugging Face datasets."""

import base64
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from pyarrow.parquet import encryption

from feedline import pipeline as fp
from source_helpers import (
    count_blocks,
    get_error_message,
    make_arrow_file,
    make_failing_function,
    read_rows,
    write_file,
)

ROWS = [
    {
        "id": index,
        "text": f"row {index}" * (index % 5),
        "tokens": list(range(index % 9)),
        "kind": "ab"[index % 2],
        "meta": {"score": index / 2},
        "maybe": index if index % 4 else None,
    }
    for index in range(200)
]
TABLE = pa.Table.from_pylist(ROWS)
TABLE = TABLE.set_column(3, "kind", TABLE["kind"].dictionary_encode())


def write_stream(table, path):
    write_file(path, make_arrow_file(table, "stream"))


FORMATS = {
    "parquet": (
        lambda table, path: pq.write_table(table, path, row_group_size=16),
        fp.read_parquet,
    ),
    "one-row-group": (pq.write_table, fp.read_parquet),
    "stream": (write_stream, fp.read_arrow),
    "file": (
        lambda table, path: feather.write_feather(table, path, "uncompressed", chunksize=16),
        fp.read_arrow,
    ),
    "lz4": (
        lambda table, path: feather.write_feather(table, path, "lz4", chunksize=16),
        fp.read_arrow,
    ),
}


@pytest.fixture(params=FORMATS)
def shard_writer(request, tmp_path):
    """A function that writes tables as shards, and returns a source of them with small blocks."""
    write_table, read_source = FORMATS[request.param]
    block_options = {"block_bytes": 300} if read_source is fp.read_parquet else {"block_size": 13}

    def write_tables(*tables, **options):
        for shard_index, table in enumerate(tables):
            write_table(table, tmp_path / f"{shard_index}.data")
        return read_source(tmp_path, **block_options, **options)

    return write_tables


def test_each_row_is_read_exactly_once(shard_writer, tmp_path):
    write_file(tmp_path / "empty", b"")
    write_file(tmp_path / "_SUCCESS", "a note")
    source = shard_writer(TABLE[:90], TABLE[:0], TABLE[90:91], TABLE[91:])
    assert read_rows(source) == ROWS and count_blocks(source) > 10
    shuffled = read_rows(source.shuffle(seed=1))
    assert shuffled != ROWS and sorted(shuffled, key=lambda row: row["id"]) == ROWS


@pytest.mark.parametrize("size", [7, 64, 500])
def test_an_inner_batch_crosses_blocks_and_files(shard_writer, size):
    source = shard_writer(TABLE[:90], TABLE[90:91], TABLE[91:])
    batches = source.batch(size).map(lambda batch: [row["id"] for row in batch])
    assert read_rows(batches) == [
        list(range(index, min(index + size, 200))) for index in range(0, 200, size)
    ]


def test_view_nested_tensor_and_null_types_are_read(shard_writer):
    vectors = pa.array([[index, -index] for index in range(40)], pa.list_(pa.float32(), 2))
    columns = {
        "view": pa.array(
            [f"more than twelve bytes {index}" for index in range(40)], pa.string_view()
        ),
        "nested": pa.array(
            [[[index], []] for index in range(40)], pa.large_list(pa.list_(pa.int8()))
        ),
        "views": pa.array([[str(index)] for index in range(40)], pa.large_list(pa.string_view())),
        "vector": vectors,
        "tensor": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2]), vectors),
        "nothing": pa.nulls(40),
    }
    table = pa.table(columns)
    assert read_rows(shard_writer(table)) == table.to_pylist()
    assert (
        sorted(read_rows(shard_writer().shuffle()), key=lambda row: row["vector"])
        == table.to_pylist()
    )


def test_schemas_of_files_are_unified(shard_writer):
    source = shard_writer(pa.table({"x": [1], "y": ["a"]}), pa.table({"z": [[1]], "x": [2.5]}))
    expected = [{"x": 1.0, "y": "a", "z": None}, {"x": 2.5, "y": None, "z": [1]}]
    assert repr(read_rows(source)) == repr(expected)
    assert "1.data has no column 'y', only ['z', 'x']" in get_error_message(source.select("y"))


def test_incompatible_column_types_are_rejected_only_if_used(shard_writer):
    source = shard_writer(pa.table({"x": [1], "y": [1]}), pa.table({"x": ["a"], "y": [2]}))
    assert "1.data does not go with" in get_error_message(source)
    assert read_rows(source.select("y")) == [{"y": 1}, {"y": 2}]
    assert read_rows(shard_writer(columns=["y"])) == [{"y": 1}, {"y": 2}]


def test_integer_that_float64_cannot_represent_is_rejected(shard_writer):
    message = get_error_message(
        shard_writer(pa.table({"x": [1, 2**60 + 1]}), pa.table({"x": [0.5]}))
    )
    assert "0.data, " in message
    assert " 1 (counting from 0): column 'x' does not fit double" in message


def test_an_error_names_the_row(shard_writer):
    message = get_error_message(
        shard_writer(TABLE[:90], TABLE[90:]).map(make_failing_function("id", 150))
    )
    assert "1.data, " in message and " 60 (counting from 0)" in message


def test_error_names_a_truncated_file(shard_writer, tmp_path):
    source = shard_writer(TABLE)
    os.truncate(path := tmp_path / "0.data", path.stat().st_size // 2 + 1)
    assert f"{path} is not " in get_error_message(source)


def test_a_changed_file_stops_the_run(shard_writer):
    stream = iter(shard_writer(TABLE[:100], TABLE[100:]))
    next(stream)
    shard_writer(TABLE[:100], TABLE[:100])
    with pytest.raises(fp.PipelineError, match="was changed after"):
        list(stream)


def test_parquet_summary_file_is_rejected(tmp_path):
    pq.write_table(TABLE, tmp_path / "part.parquet", metadata_collector=(footers := []))
    footers[0].set_file_path("part.parquet")
    footers[0].write_metadata_file(path := tmp_path / "_metadata")
    assert "is a summary of other Parquet files" in get_error_message(
        fp.read_parquet(path, on_error="skip")
    )


def test_encrypted_parquet_column_is_rejected_only_if_used(tmp_path):
    class KeyStore(encryption.KmsClient):
        def wrap_key(self, key, master_key_identifier):
            return base64.b64encode(key)

    options = encryption.EncryptionConfiguration(
        footer_key="a", column_keys={"b": ["text"]}, plaintext_footer=True
    )
    properties = encryption.CryptoFactory(lambda _: KeyStore()).file_encryption_properties(
        encryption.KmsConnectionConfig(), options
    )
    pq.write_table(TABLE, path := tmp_path / "a", encryption_properties=properties)
    assert "has encrypted columns, and 'text'" in get_error_message(fp.read_parquet(path))
    assert read_rows(fp.read_parquet(path).select("id")) == [{"id": index} for index in range(200)]


def test_hugging_face_caches_are_not_read_beside_their_data(tmp_path):
    write_stream(TABLE, tmp_path / "imdb-train.arrow")
    write_stream(TABLE[:3], tmp_path / "cache-0123456789abcdef.arrow")
    assert "abcdef.arrow is a cache" in get_error_message(fp.read_arrow(tmp_path / "*.arrow"))
    assert read_rows(fp.read_arrow(tmp_path / "cache-*")) == ROWS[:3]


def test_dictionary_of_string_views_is_read(tmp_path):
    categories = pa.DictionaryArray.from_arrays([0, 1, 0], pa.array(["a", "b"], pa.string_view()))
    write_stream(table := pa.table({"kind": categories}), tmp_path / "a")
    assert read_rows(fp.read_arrow(tmp_path)) == table.to_pylist()


def test_parquet_reads_only_the_columns_in_use(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a", write_page_checksum=True, use_dictionary=False)
    text = pq.read_metadata(path).row_group(0).column(1)
    data = bytearray(path.read_bytes())
    data[text.data_page_offset + text.total_compressed_size - 5] ^= 1
    write_file(path, data)
    assert read_rows(fp.read_parquet(path).select("id")) == [{"id": index} for index in range(200)]
    assert "checksum" in get_error_message(fp.read_parquet(path))


@pytest.mark.parametrize("block_size", [1, 10])
def test_out_of_bounds_arrow_offsets_are_rejected(tmp_path, block_size):
    write_stream(pa.table({"text": ["x" * 77] * 4}), path := tmp_path / "a")
    write_file(path, path.read_bytes().replace(bytes([154, 0, 0, 0]), bytes([154, 0, 0, 127])))
    assert "is damaged" in get_error_message(fp.read_arrow(path, block_size=block_size))


def test_arrow_shuffle_permutes_the_whole_dataset(tmp_path):
    write_stream(TABLE, tmp_path / "a")
    shuffled = fp.read_arrow(tmp_path, block_size=10).shuffle(seed=3)
    assert [row["id"] for row in shuffled] == read_rows(fp.range(200).shuffle(seed=3))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_dataset_saved_by_hugging_face_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    train = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=train, test=train).save_to_disk(tmp_path, num_shards={"train": 3})
    # This leaves a cache file beside the shards.
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"id": -1})
    assert len(list(tmp_path.glob("train/*.arrow"))) > 3
    assert read_rows(fp.read_arrow(tmp_path / "train")) == ROWS
    assert "holds the splits ['test', 'train']" in get_error_message(fp.read_arrow(tmp_path))
