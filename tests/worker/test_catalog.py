"""Which functions a worker serves, and which arguments it accepts for them."""

import json
import sys

import pytest

from feedline import pipeline as fp
from feedline.worker.jobs.catalog import Catalog

HELPERS_SOURCE = """
from feedline import pipeline as fp
def any_file(path: str) -> fp.Pipeline: return fp.read_text(path)
def shared() -> fp.Pipeline: return fp.range(1)
def make_function():
    def generated() -> fp.Pipeline: return fp.range(1)
    return generated
"""
SERVED_SOURCE = """
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal
import msgspec
from feedline import pipeline as fp
from catalog_helpers import any_file, any_file as renamed, make_function, shared
if TYPE_CHECKING:
    from decimal import Decimal
    from feedline.pipeline import Pipeline
__all__ = ["shared"]
generated = make_function()
def helper(rate: Decimal) -> Decimal: return rate
def typed() -> Pipeline: return fp.range(1)
def train(
    split: Literal["a", "b"] = "a",
    rate: Decimal = 1,
    path: str | Path = "",
    count: Annotated[int, msgspec.Meta(le=9)] = 1,
    **weights: float,
) -> fp.Pipeline:
    return fp.from_items([[split, path, weights]])
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "stringified"])
def load_catalog(request, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "catalog_helpers.py").write_text(HELPERS_SOURCE)

    def load_source(code=SERVED_SOURCE, name="catalog_served.py"):
        (tmp_path / name).write_text(f"{request.param}\n{code}")
        return Catalog.load(tmp_path / name)

    yield load_source
    for name in ("catalog_helpers", "catalog_served"):
        sys.modules.pop(name, None)


def test_imported_function_is_served_only_if_in_dunder_all(load_catalog):
    catalog = load_catalog()
    assert sorted(catalog.functions) == ["generated", "shared", "train", "typed"]
    with pytest.raises(fp.PipelineError, match=r"no pipeline 'any_file'.*__all__"):
        catalog.build_pipeline("any_file", "{}")


def test_valid_arguments_are_passed_to_the_function(load_catalog):
    rows = load_catalog().build_pipeline("train", '{"split": "b", "path": "x", "web": 1}')
    assert list(rows) == [["b", "x", {"web": 1}]]


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        ({"split": "../secret"}, "split is '../secret'"),
        ({"rate": 2}, "'Decimal' is not defined. Import that outside TYPE_CHECKING"),
        ({"path": 3}, "path is 3"),
        ({"count": 10}, "count is 10: Expected `int` <= 9"),
        ({"web": "half"}, "web is 'half'"),
    ],
)
def test_invalid_arguments_are_rejected_for_every_kind_of_annotation(
    load_catalog, args, expected_message
):
    with pytest.raises(fp.PipelineError, match=expected_message):
        load_catalog().build_pipeline("train", json.dumps(args))


def test_file_that_cannot_be_imported_is_rejected(load_catalog):
    with pytest.raises(fp.PipelineError, match="with no other dot"):
        load_catalog(name="pipelines.v2.py")
    with pytest.raises(fp.PipelineError, match=r"exits when it is imported.*__main__"):
        load_catalog("raise SystemExit(2)")
