"""The functions that start a pipeline from Python objects."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from feedline.common.validation import validate_function, validate_integer, validate_optional_count
from feedline.core.table import is_numeric
from feedline.pipeline.file_sources import start_pipeline
from feedline.pipeline.pipeline import Pipeline, get_orders
from feedline.sources import python, tf_data
from feedline.sources.base import random_access

# An index into their tables picks a column, and not a row.
_TABLE_LIBRARIES = ("pandas", "polars", "pyarrow")


def range(*bounds: int, block_size: int | None = None) -> Pipeline:
    """Returns the integers of Python's `range(*bounds)`, in blocks of `block_size` records."""
    numbers = builtins.range(*(validate_integer("A bound of range", bound) for bound in bounds))
    return start_pipeline(
        random_access.Range(numbers, block_size=validate_optional_count("block_size", block_size))
    )


def from_items(items: Iterable[Any], *, block_size: int | None = None) -> Pipeline:
    """Returns the items of a collection as rows. Functions get copies, never the items themselves.

    Args:
        items: A list, an array, any other finite iterable, or an object with `__len__` and
            `__getitem__`. The rows that a Grain data set filters out are left out.
        block_size: The number of records in a block.

    Raises:
        TypeError: `items` is a string, a mapping, a set or a table, whose items are not rows.
    """
    _validate_rows(items)
    size = validate_optional_count("block_size", block_size)
    is_builtin = isinstance(items, list | tuple | builtins.range | np.ndarray)
    if not is_builtin and hasattr(items, "__len__") and hasattr(items, "__getitem__"):
        dataset = python.Dataset(items, block_size=size)
        return (
            start_pipeline(dataset).filter(_is_present)
            if dataset.is_sparse
            else start_pipeline(dataset)
        )
    is_array = isinstance(items, np.ndarray) and is_numeric(items.dtype)
    records = np.asarray(items) if is_array else list(items)
    return start_pipeline(random_access.Items(records, block_size=size))


def _is_present(row: Any) -> bool:
    return row is not None


def _validate_rows(items: Any) -> None:
    items_type = type(items)
    if items_type.__module__.split(".")[0] in _TABLE_LIBRARIES and hasattr(items, "columns"):
        hint = "Give its rows as dicts, or save it and use read_parquet."
    elif isinstance(items, Pipeline) and get_orders("from_items", [items])[0].is_endless:
        hint = "This one has no end. Use it as it is."
    elif isinstance(items, str | os.PathLike):
        hint = "For a file, use read_jsonl or another reader."
    elif isinstance(items, Mapping | bytes | set | frozenset):
        hint = "Make one, in the order that you want."
    elif not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        hint = "For a function that yields rows, use from_reader or from_shards."
    else:
        return
    raise TypeError(f"from_items takes a list of rows, not a {items_type.__name__}. {hint}")


def from_shards(fn: Callable[[int, int], Iterable[Any]], count: int) -> Pipeline:
    """Returns the rows of `fn(shard, epoch)` for each of `count` shards.

    Each call must give a fresh, finite, deterministic iterable. A shard is one block, so it is held
    in memory: keep it under about 100 MB.
    """
    validate_function("from_shards' fn", fn)
    return start_pipeline(python.Shards(fn, validate_integer("count", count, 0)))


def from_tf_data(fn: Callable[[int, int], Any], count: int) -> Pipeline:
    """Returns the rows of the finite tf.data.Dataset `fn(shard, epoch)`, for `count` shards.

    TensorFlow's random operations get a seed for that shard and epoch. Strings come as bytes.
    """
    validate_function("from_tf_data's fn", fn)
    return start_pipeline(tf_data.TfShards(fn, validate_integer("count", count, 0)))


def from_reader(reader: Callable[[], Iterable[Any]]) -> Pipeline:
    """Returns the rows of `reader()`, which starts a fresh pass at each call, as one shard."""
    validate_function("reader", reader)
    return start_pipeline(python.Shards(reader, None))
