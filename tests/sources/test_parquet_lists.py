"""The decoder of integer lists returns the same values as Arrow, or falls back to Arrow."""

import io
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.sources.arrow import parquet_lists
from source_helpers import get_error_message, read_rows, write_file


@pytest.fixture(autouse=True)
def no_minimum_size(monkeypatch):
    monkeypatch.setattr(parquet_lists, "MIN_VALUE_COUNT", 1)


def make_lists(dtype, distinct_count, seed=0):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    ids = rng.integers(limits.min, limits.max, distinct_count, dtype, endpoint=True)
    return [rng.choice(ids, size).repeat(1 + size % 3 * 9) for size in rng.integers(1, 60, 40)]


def encode_parquet(column, nullable=True, **options):
    schema = pa.schema([pa.field("x", column.type, nullable)])
    pq.write_table(pa.table([column], schema=schema), output := io.BytesIO(), **options)
    return output.getvalue()


def decode_column(data, data_type):
    return parquet_lists.read_column(
        io.BytesIO(data), pq.read_metadata(io.BytesIO(data)), 0, 0, data_type
    )


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_every_supported_page_layout_is_decoded(version, compression):
    pages = {"data_page_size": 300, "write_batch_size": 50, "write_page_checksum": True}
    layouts = [
        {},
        {"use_dictionary": False},
        {"dictionary_pagesize_limit": 200},
        {"version": "1.0"},
    ]
    for dtype, distinct_count, layout in itertools.product(
        ("i1", "u2", "i4", "u8"), (1, 700), layouts
    ):
        value_field = pa.field(
            "element", pa.from_numpy_dtype(np.dtype(dtype)), nullable=distinct_count > 1
        )
        data_type = (pa.large_list if dtype == "u2" else pa.list_)(value_field)
        column = pa.array(make_lists(dtype, distinct_count), data_type)
        options = {"compression": compression, "data_page_version": version, **pages, **layout}
        assert decode_column(encode_parquet(column, dtype != "i4", **options), data_type).equals(
            column
        ), (dtype, options)


@pytest.mark.parametrize(
    ("unsupported_row", "options"),
    [
        (None, {}),
        ([], {}),
        ([1, None], {}),
        ([1], {"compression": "gzip"}),
        ([1], {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}),
    ],
)
def test_unsupported_columns_fall_back_to_arrow(tmp_path, unsupported_row, options):
    column = pa.array([[1, 2], unsupported_row, [3] * 50])
    assert decode_column(data := encode_parquet(column, **options), column.type) is None
    assert (
        read_rows(fp.read_parquet(write_file(tmp_path / "a", data)))
        == pa.table({"x": column}).to_pylist()
    )


def test_decoded_lists_combine_with_other_columns_and_files(tmp_path):
    tables = [
        pa.table(
            {
                "id": range(40),
                "x": make_lists(dtype, 9),
                "x.y": [[1.5]] * 40,
                "z": make_lists("u1", 3),
            }
        )
        for dtype in ("i2", "i4")
    ]
    for shard_index, table in enumerate(tables):
        pq.write_table(table, tmp_path / str(shard_index), row_group_size=15)
    assert read_rows(fp.read_parquet(tmp_path)) == [
        row for table in tables for row in table.to_pylist()
    ]


def test_a_wrong_checksum_is_an_error(tmp_path):
    data = encode_parquet(pa.array([[0x4141] * 9]), compression="none", write_page_checksum=True)
    path = write_file(tmp_path / "a", data.replace(b"AA", b"AB", 1))
    assert "checksum" in get_error_message(fp.read_parquet(path))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_corruption_never_yields_values_that_differ_from_arrow(version, compression):
    column, rng = pa.array(make_lists("i4", 20)[:6]), np.random.default_rng(0)
    clean = encode_parquet(column, compression=compression, data_page_version=version)
    end = 4 + pq.read_metadata(io.BytesIO(clean)).row_group(0).column(0).total_compressed_size
    decoded_count = 0
    for offset in np.arange(4, end).repeat(2):
        data = clean[:offset] + bytes([clean[offset] ^ 1 << rng.integers(8)]) + clean[offset + 1 :]
        if (actual := decode_column(data, column.type)) is not None:
            decoded_count += 1
            assert actual.equals(pq.ParquetFile(io.BytesIO(data)).read()["x"].chunk(0)), offset
    assert 0 < decoded_count < 2 * (end - 4)
