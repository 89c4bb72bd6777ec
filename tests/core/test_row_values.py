"""A row keeps the value that it had when a function returned it."""

import collections

import numpy as np
import pytest

from feedline import pipeline as fp


def test_a_generator_may_reuse_its_dict_and_its_array():
    def split_words(row):
        buffer = np.zeros(1, np.int64)
        for word in row["text"].split():
            row["text"], row["size"], buffer[0] = word, buffer, len(word)
            yield row

    rows = fp.from_items([{"text": "a bb"}, {"text": "ccc"}]).flat_map(split_words)
    assert [(row["text"], row["size"][0]) for row in rows] == [("a", 1), ("bb", 2), ("ccc", 3)]


@pytest.mark.parametrize("method", ["map", "random_map", "flat_map"])
@pytest.mark.parametrize("reused", ["dict", "array", "view"])
def test_a_function_may_reuse_its_result(method, reused):
    row, buffer = {}, np.zeros(2, np.int64)

    def fill_row(index, *_):
        row["value"], buffer[:] = [index], index
        result = {"dict": row, "array": {"value": buffer}, "view": {"value": buffer[:1]}}[reused]
        return [result] if method == "flat_map" else result

    rows = getattr(fp.range(7, block_size=5), method)(fill_row)
    assert [row["value"][0] for row in rows] == list(range(7))


@pytest.mark.parametrize("method", ["map", "flat_map", "nested_map"])
def test_a_function_may_reuse_its_result_for_some_rows_only(method):
    reused = collections.OrderedDict(value=np.zeros(1, np.int64))

    def build_row(index):
        if index < 3:
            return collections.OrderedDict(value=np.array([index]))
        reused["value"][0] = index
        return reused

    if method == "map":
        rows = fp.range(8).map(build_row)
    elif method == "flat_map":
        rows = fp.range(8).flat_map(lambda index: [build_row(index)])
    else:
        groups = fp.range(4).map(lambda index: [2 * index, 2 * index + 1])
        rows = groups.map(build_row, nesting_level=1).flat_map(lambda group: group)
    assert [row["value"][0] for row in rows] == list(range(8))


def test_repeated_rows_are_independent_copies():
    def increment_value(row):
        row["value"] += 1
        return row

    rows = fp.from_items([{"value": index} for index in range(5)]).flat_map(lambda row: [row] * 2)
    assert [row["value"] for row in rows.map(increment_value)] == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_failure_after_the_first_rows_names_its_own_record():
    with pytest.raises(fp.PipelineError, match="record 5: ZeroDivisionError"):
        list(fp.range(9).map(lambda index: 1 // (int(index) - 5)))


@pytest.mark.slow
def test_from_items_skips_rows_that_a_grain_dataset_filters():
    import grain

    dataset = grain.MapDataset.range(50).filter(lambda index: index % 3 == 0).map(str)
    rows = fp.from_items(dataset, block_size=8)
    assert list(rows) == list(dataset)
    assert list(rows.take(5)) == list(dataset)[:5]
    assert sorted(rows.shuffle()) == sorted(dataset)
    with pytest.raises(fp.PipelineError, match="record 1, is None"):
        list(fp.from_items(grain.MapDataset.range(5).map(lambda index: None if index else 0)))
