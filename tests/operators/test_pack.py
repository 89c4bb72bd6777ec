"""pack preserves every token and every document boundary."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import pipeline as fp
from feedline.client import Loader
from harness import list_rows, to_python
from packing_helpers import extract_segments, make_documents

ROW_LENGTH = 8


def pack_documents(documents, length=ROW_LENGTH, block_size=None):
    return fp.from_items([{"t": document} for document in documents], block_size=block_size).pack(
        "t", length
    )


def assert_segments_match(documents, segments):
    """Asserts that each document is one or more consecutive segments."""
    segments = iter(segments)
    for document in filter(None, documents):
        joined = []
        while len(joined) < len(document):
            joined += next(segments)
        assert joined == document
    assert next(segments, None) is None


@pytest.mark.parametrize("block_size", [None, 1, 2])
def test_boundary_lengths_are_preserved_in_every_order(block_size):
    for lengths in itertools.permutations([0, 1, ROW_LENGTH, ROW_LENGTH + 1, 3 * ROW_LENGTH]):
        documents = make_documents(lengths)
        assert_segments_match(
            documents, extract_segments(list(pack_documents(documents, ROW_LENGTH, block_size)))
        )


def test_boundary_lengths_are_preserved_by_a_worker():
    documents = make_documents(
        [0, 1, ROW_LENGTH, ROW_LENGTH + 1, 3 * ROW_LENGTH, 0, 0, ROW_LENGTH, 1] * 3
    )
    with Loader(pack_documents(documents, block_size=4), batch_size=4) as loader:
        assert_segments_match(documents, extract_segments(list_rows(loader)))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40), max_size=20), st.integers(1, 12), st.booleans())
def test_next_token_targets_stay_within_a_segment(lengths, length, has_function):
    rows = pack_documents(make_documents(lengths), length)
    rows = rows.map(dict) if has_function else rows
    for row, actual in zip(
        to_python(list(rows)), to_python(list(rows.next_token("t"))), strict=True
    ):
        tokens, ids = [*row["t"], 0], [*row["t_segmentation"], 0]
        has_target = [ids[index] != 0 and ids[index] == ids[index + 1] for index in range(length)]
        assert actual == {
            "inputs": row["t"],
            "inputs_segmentation": row["t_segmentation"],
            "inputs_position": row["t_position"],
            "targets": [tokens[index + 1] * has_target[index] for index in range(length)],
            "targets_segmentation": [ids[index] * has_target[index] for index in range(length)],
            "targets_position": row["t_position"],
        }


@pytest.mark.parametrize("length", [2048, 32768])
def test_rows_are_full_by_default(tmp_path, length):
    import pyarrow as pa
    import pyarrow.parquet as pq

    offsets = np.cumsum([0, *np.random.default_rng(0).integers(1, 2000, length * 3 // 5)])
    tokens = pa.ListArray.from_arrays(offsets.astype(np.int32), np.ones(offsets[-1], np.int32))
    pq.write_table(pa.table({"t": tokens}), tmp_path / "a.parquet", row_group_size=300)
    rows = sum(1 for _ in fp.read_parquet(tmp_path).pack("t", length).select("t"))
    assert offsets[-1] / (rows * length) >= 0.995


def test_tokens_that_are_not_int32_are_rejected():
    for invalid_token in (2**31, 0.5):
        with pytest.raises(fp.PipelineError, match=rf"record 1: field 't' holds {invalid_token}"):
            list(pack_documents([[1], [2, invalid_token]]))


def test_next_token_requires_a_packed_field():
    with pytest.raises(fp.PipelineError, match=r"Write pack\('t', n\) first"):
        list(fp.from_items([{"t": [1, 2]}]).next_token("t"))
