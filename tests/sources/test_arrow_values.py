"""Values of Parquet and Arrow files are exact, and their types do not depend on other rows."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from feedline.core.table import to_rows
from feedline.sources.arrow.values import to_column
from source_helpers import get_error_message, read_rows, write_file

NANOSECONDS = 1_700_000_000_123_456_789
TIME, TIMESTAMP = np.datetime64(NANOSECONDS, "ns"), pa.timestamp("ns")
VECTOR = pa.list_(pa.float32(), 2)
# A type, an input value for Arrow, and the expected value in a row.
VALUES = [
    (pa.int64(), 2**62 + 1, 2**62 + 1),
    (pa.uint64(), 2**64 - 1, np.uint64(2**64 - 1)),
    (pa.float32(), 0.1, np.float32(0.1)),
    (pa.decimal128(30, 2), Decimal(f"{10**27}.01"), Decimal(f"{10**27}.01")),
    (TIMESTAMP, NANOSECONDS, TIME),
    (pa.timestamp("us", "UTC"), 2**62, np.datetime64(2**62, "us")),
    (pa.duration("ns"), 1, np.timedelta64(1, "ns")),
    (pa.date32(), 1, np.datetime64("1970-01-02")),
    (pa.time64("ns"), 1000, datetime.time(microsecond=1)),
    (pa.list_(pa.uint64()), [1, 2**63 + 1], np.array([1, 2**63 + 1], np.uint64)),
    (pa.list_(pa.int8()), [1, None], [1, None]),
    (pa.list_(VECTOR), [[1, 2]], np.float32([[1, 2]])),
    (pa.fixed_shape_tensor(pa.float32(), [2]), [1, 2], np.float32([1, 2])),
    (pa.struct({"n": pa.int8(), "t": TIMESTAMP}), (1, NANOSECONDS), {"n": np.int8(1), "t": TIME}),
    (pa.list_(TIMESTAMP), [NANOSECONDS, None], [TIME, None]),
    (pa.list_(pa.struct({"t": TIMESTAMP})), [(NANOSECONDS,), None], [{"t": TIME}, None]),
    (pa.map_(pa.string(), TIMESTAMP), [("a", NANOSECONDS)], [("a", TIME)]),
]


def convert_to_rows(array):
    return to_rows(to_column(array), len(array))


def write_column(path, values, data_type=None, **options):
    pq.write_table(pa.table({"x": pa.array(values, data_type)}), path, **options)
    return path


@pytest.mark.parametrize(
    ("data_type", "value", "expected"), VALUES, ids=[str(case[0]) for case in VALUES]
)
def test_a_null_does_not_change_other_rows(data_type, value, expected):
    array = pa.array([None, value, None, value], data_type)
    assert repr(convert_to_rows(array[3:])) == repr([expected])
    assert repr(convert_to_rows(array[1:])) == repr([expected, None, expected])
    assert convert_to_rows(array[:1]) == [None]


def test_a_null_inside_a_list_does_not_change_other_lists():
    array = pa.array([[[1, 2]], [[3, None]], [None], []], pa.list_(VECTOR))
    expected = [np.float32([[1, 2]]), [[3.0, None]], [None], np.empty((0, 2), np.float32)]
    assert repr(convert_to_rows(array)) == repr(expected)


def test_batches_keep_the_types_of_times_and_decimals(tmp_path):
    times = [NANOSECONDS, None] * 8 + [None] * 16 + [NANOSECONDS] * 16
    events = pa.array([[(NANOSECONDS,)]] * 48, pa.list_(pa.struct({"t": TIMESTAMP})))
    table = pa.table({"x": pa.array(times, TIMESTAMP), "events": events})
    table = table.append_column("price", pa.array([Decimal("0.10")] * 48))
    pq.write_table(table, tmp_path / "a", row_group_size=16)
    source = fp.read_parquet(tmp_path / "a", block_bytes=100)
    with Loader(source, batch_size=48, processes=1) as loader:
        batch = next(loader)
    np.testing.assert_array_equal(batch["x"], np.array(times, "datetime64[ns]"), strict=True)
    assert repr(batch["events"][47]) == repr([{"t": TIME}])
    assert repr(batch["price"][0]) == repr(Decimal("0.10"))


def test_nanosecond_timestamps_with_nulls_do_not_require_pandas(tmp_path):
    path = write_column(tmp_path / "a", [NANOSECONDS, None], TIMESTAMP)
    script = (
        "import sys\n"
        "class NoPandas:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'pandas':\n"
        "            raise ModuleNotFoundError(name)\n"
        "sys.meta_path.insert(0, NoPandas())\n"
        "from feedline import pipeline as fp\n"
        "print([row['x'] for row in fp.read_parquet(sys.argv[1])])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.strip() == repr([TIME, None])


@pytest.mark.parametrize(
    ("data_type", "values"),
    [
        (pa.time64("ns"), [1000, 1001]),
        (pa.list_(pa.struct({"t": pa.timestamp("us")})), [[(0,)], [(2**62,)]]),
    ],
)
def test_error_names_a_value_that_python_cannot_represent(tmp_path, data_type, values):
    message = get_error_message(fp.read_parquet(write_column(tmp_path / "a", values, data_type)))
    assert "a, row 1 (counting from 0): column 'x'" in message and "exactly" in message


@pytest.mark.parametrize("block_bytes", [None, 1])
@pytest.mark.parametrize("nest", [lambda time: time, lambda time: [{"t": time}]])
def test_an_int96_timestamp_does_not_wrap_around(tmp_path, nest, block_bytes):
    times = [nest(datetime.datetime(2024, 1, 1)), None, nest(datetime.datetime(9999, 12, 31))]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    source = fp.read_parquet(tmp_path / "a", block_bytes=block_bytes)
    write_column(tmp_path / "a", times[:2], **options)
    assert [row["x"] for row in source] == [nest(np.datetime64("2024-01-01", "ns")), None]
    write_column(tmp_path / "a", times, **options)
    message = get_error_message(source)
    assert "row 2 (counting from 0)" in message and "9999-12-31" in message


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("nest", [lambda value: value, lambda value: [{"price": value}]])
def test_decimals_are_not_merged_with_floats(tmp_path, nest, order):
    write_column(tmp_path / order[0], [nest(Decimal("0.10"))])
    write_column(tmp_path / order[1], [nest(0.5)])
    assert "would round the decimals" in get_error_message(fp.read_parquet(tmp_path))


def test_unsigned_ids_do_not_wrap_around_in_another_files_type(tmp_path):
    write_column(tmp_path / "a", [[-1]])
    write_column(tmp_path / "b", [[1], [2**63]], pa.list_(pa.uint64()))
    assert "b, row 1 (counting from 0): column 'x' does not fit" in get_error_message(
        fp.read_parquet(tmp_path)
    )


@pytest.mark.parametrize("block_bytes", [None, 1])
def test_row_counts_come_from_row_groups(tmp_path, block_bytes):
    data = write_column(path := tmp_path / "a", range(6)).read_bytes()
    source = fp.read_parquet(path, block_bytes=block_bytes)
    # In Thrift's compact encoding, 16 0c is a count of 6. The file's total comes first.
    total, row_group = data.index(b"\x16\x0c\x19\x1c"), data.rindex(b"\x16\x0c")
    write_file(path, data[: total + 1] + b"\0" + data[total + 2 :])
    assert pq.read_metadata(path).num_rows == 0
    assert read_rows(source) == [{"x": index} for index in range(6)]
    write_file(path, data[: row_group + 1] + b"\x0e" + data[row_group + 2 :])
    assert "decodes 6 rows, but the footer counts 7" in get_error_message(source)
