"""The rule by which every reader parses JSON."""

import json

import pytest

from feedline.sources.base.json_values import parse_json


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    "value",
    [
        {"ids": [2**64 - 1, -(2**63) - 1, 10**30]},
        [float("nan"), float("-inf"), 2**53 + 1, "\N{GRINNING FACE}"],
        "\\ud83d",
        None,
    ],
)
def test_values_that_python_writes_are_read_back(value, prefix):
    assert repr(parse_json(prefix + json.dumps(value).encode())) == repr(value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": }', r"is not JSON \(Expecting value: character 7\)"),
        (b"", "is not JSON"),
        (b'"\xe9"', "is not UTF-8"),
        ('"a"'.encode("utf-16"), "is not UTF-8"),
        (rb'{"a": ["x\ud83d"]}', r"lone surrogate '\\ud83d'"),
        (rb'{"\udc00": NaN}', r"lone surrogate '\\udc00'"),
        (b"[" * 1_000_000, "cannot be parsed"),
        (b"1" * 5000, "4300 digits"),
    ],
    ids=range(8),
)
def test_an_invalid_document_raises_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        parse_json(data)


def test_a_lone_surrogate_is_allowed_in_an_unused_field():
    data = rb'{"id": 1, "title": "\ud83d"}'
    assert parse_json(data, fields=["id"])["id"] == 1
    with pytest.raises(ValueError, match="lone surrogate"):
        parse_json(data, fields=["id", "title"])
