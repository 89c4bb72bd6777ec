"""Integers reach a batch exactly, or reading fails with the record that has them."""

import json

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from feedline.core.exact_numbers import find_exact_casts
from feedline.core.table import RowError, as_dense, as_ragged
from harness import to_python
from source_helpers import write_file

UNSIGNED = [2**63 + 5, 2**62 + 1, 7]


def make_source(path, values, **options):
    write_file(path, "".join(json.dumps({"id": value}) + "\n" for value in values))
    return fp.read_jsonl(path, **options)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (UNSIGNED, "uint64"),
        ([[value, 1] for value in UNSIGNED], "uint64"),
        ([np.uint64(5), 2**62 + 1], "uint64"),
        ([np.uint64(2**62 + 1), -1], "int64"),
        ([np.array([2**63 + 5], np.uint64), np.array([1])], "uint64"),
        ([2**60, 0.5, 1e300], "float64"),
    ],
)
def test_as_dense_preserves_integer_values(values, dtype):
    column = as_dense(values, "id")
    assert column.dtype == dtype and column.tolist() == to_python(values)


def test_as_ragged_preserves_integer_values():
    column = as_ragged([[1], [], UNSIGNED], "id")
    assert column.values.dtype == "uint64" and column.values.tolist() == [1, *UNSIGNED]


@pytest.mark.parametrize(
    "values", [[float("nan"), 2**53 + 1], [0.5, np.int64(-(2**53) - 1)], [-1, 2**63 + 5]]
)
def test_inexact_integer_error_names_field_value_and_row(values):
    for convert, column in [(as_dense, values), (as_ragged, [[value] for value in values])]:
        with pytest.raises(RowError, match=f"'id'.* {values[1]} would be rounded") as caught:
            convert(column, "id")
        assert caught.value.row_index == 1


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_cast_to_floats_is_compared_exactly(dtype):
    values = np.array([3, 2**60, 2**53 + 1, np.iinfo(dtype).max], dtype)
    assert find_exact_casts(values, values.astype(float)).tolist() == [True, True, False, False]


def test_collate_preserves_integers(tmp_path):
    (batch,) = make_source(tmp_path / "a", UNSIGNED).batch(3).collate()
    assert batch["id"].tolist() == UNSIGNED
    source = make_source(tmp_path / "b", [0.5, 2**53 + 1])
    with pytest.raises(ValueError, match=f"{2**53 + 1} would be rounded"):
        list(source.batch(2).collate())


def test_loader_preserves_integers(tmp_path):
    columns = {
        "unsigned": UNSIGNED,
        "with_null": [2**53 + 1, None, 1],
        "with_infinity": [2**53 + 1, float("inf"), 1],
    }
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    path = write_file(tmp_path / "a", "\n".join(map(json.dumps, records)))
    with Loader(fp.read_jsonl(path), batch_size=3, processes=1) as loader:
        batch = next(loader)
    assert {name: to_python(batch[name]) for name in columns} == columns


def test_signed_and_unsigned_sources_concatenate_as_integers(tmp_path):
    sources = [make_source(tmp_path / "a", [2**62 + 1]), make_source(tmp_path / "b", UNSIGNED)]
    with Loader(sources[0].concat(sources[1]), batch_size=4, processes=1) as loader:
        assert next(loader)["id"].tolist() == [2**62 + 1, *UNSIGNED]


def test_a_later_integer_is_not_rounded_to_the_first_rows_type(tmp_path):
    source = make_source(tmp_path / "a", [0.5] * 200 + [2**53 + 1] * 200, block_bytes=12)
    with (
        pytest.raises(fp.PipelineError, match=rf"line 20\d: .*{2**53 + 1}"),
        Loader(source, batch_size=400, processes=1) as loader,
    ):
        next(loader)
