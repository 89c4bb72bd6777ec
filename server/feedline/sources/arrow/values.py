"""Converts Arrow arrays to columns.

A value's type follows from the schema and the value alone. It does not depend on whether another
row of the block is null, or on whether pandas is installed.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.table import Column, ListColumn, to_rows
from feedline.protocol.columns import Array

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType
# A row holds these as built-in Python values, which `to_pylist` already returns.
_PYTHON_TYPES = (pa.int64(), pa.float64(), pa.bool_())


def to_column(array: pa.Array) -> Column:
    """Returns `array` as a column. Numbers and lists of numbers without nulls are not copied.

    Raises:
        ValueError, OverflowError: A value is invalid, or Python's type cannot hold it exactly.
    """
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        return to_column(array.dictionary_decode())
    if array.null_count:
        if data_type in _PYTHON_TYPES or not _has_arrays(data_type):
            return _to_python(array)
        return _convert_with_nulls(array, array.is_null().to_numpy(zero_copy_only=False))
    if pa.types.is_struct(data_type):
        return dict(zip(_get_field_names(data_type), map(to_column, array.flatten()), strict=True))
    if _is_number(data_type):
        return array.to_numpy(zero_copy_only=False)
    if not _has_arrays(data_type):
        return _to_python(array)
    lists = array.storage if isinstance(data_type, pa.FixedShapeTensorType) else array
    values = to_column(lists.flatten())
    if not isinstance(values, np.ndarray):
        return _convert_with_nulls(array, _find_null_rows(lists))
    if isinstance(data_type, pa.FixedShapeTensorType):
        return array.to_numpy_ndarray() if len(array) else []
    if pa.types.is_fixed_size_list(data_type):
        return values.reshape(len(array), data_type.list_size, *values.shape[1:])
    offsets = array.offsets.to_numpy().astype(np.int64)
    return ListColumn(offsets - offsets[0], values)


def iterate_leaf_types(
    data_type: pa.DataType, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], pa.DataType]]:
    """Yields each leaf of `data_type`, with `path` plus the struct fields that lead to it."""
    if isinstance(data_type, pa.BaseExtensionType):
        yield from iterate_leaf_types(data_type.storage_type, path)
    elif pa.types.is_dictionary(data_type):
        yield from iterate_leaf_types(data_type.value_type, path)
    elif not data_type.num_fields:
        yield path, data_type
    else:
        for field in map(data_type.field, range(data_type.num_fields)):
            name = (field.name,) if pa.types.is_struct(data_type) else ()
            yield from iterate_leaf_types(field.type, (*path, *name))


def _is_number(data_type: pa.DataType) -> bool:
    types = pa.types
    predicates = (types.is_integer, types.is_floating, types.is_boolean)
    return any(
        predicate(data_type)
        for predicate in (*predicates, types.is_timestamp, types.is_date, types.is_duration)
    )


def _has_arrays(data_type: pa.DataType) -> bool:
    """Returns whether a column of this type, or a field of it, is an array unless it has nulls."""
    if pa.types.is_struct(data_type):
        return any(_has_arrays(field.type) for field in data_type)
    if isinstance(data_type, _LISTS):
        data_type = data_type.value_type
        while pa.types.is_fixed_size_list(data_type):
            data_type = data_type.value_type
        return _is_number(data_type)
    return _is_number(data_type) or isinstance(data_type, pa.FixedShapeTensorType)


def _find_null_rows(array: pa.Array) -> Array:
    """Returns for each row whether it is null, or a list with a null at any depth."""
    has_null = array.is_null().to_numpy(zero_copy_only=False).copy()
    if isinstance(array.type, _LISTS):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        has_null[np.arange(len(array)).repeat(lengths)[_find_null_rows(array.flatten())]] = True
    return has_null


def _convert_with_nulls(array: pa.Array, has_null: Array) -> list[Any]:
    """Returns Python values for the rows in `has_null`, and the usual values for the others."""
    complete = array.filter(~has_null)
    values = np.empty(len(array), object)  # All None.
    values[~has_null] = np.fromiter(to_rows(to_column(complete), len(complete)), object)
    if has_null.sum() > array.null_count:
        values[has_null] = np.fromiter(_to_python(array.filter(has_null)), object)
    return values.tolist()


def _get_field_names(data_type: pa.StructType) -> list[str]:
    if len({*data_type.names}) < len(data_type.names):
        raise ValueError(f"a struct has duplicate field names: {data_type.names}")
    return data_type.names


def _to_python(array: pa.Array) -> list[Any]:
    """Like `to_pylist`, but exact for nanoseconds, which Python's time types cannot hold."""
    data_type = array.type
    if array.null_count == len(array):
        return [None] * len(array)
    if all(getattr(leaf, "unit", None) != "ns" for _, leaf in iterate_leaf_types(data_type)):
        return array.to_pylist()
    values: list[Any]
    if isinstance(data_type, pa.BaseExtensionType):
        return _to_python(array.storage)
    if pa.types.is_dictionary(data_type):
        return _to_python(array.dictionary_decode())
    if pa.types.is_time64(data_type):
        return array.cast(pa.time64("us")).to_pylist()  # The cast raises if it would truncate.
    if _is_number(data_type):
        values = list(array.to_numpy(zero_copy_only=False))
    elif pa.types.is_struct(data_type):
        children = zip(_get_field_names(data_type), map(_to_python, array.flatten()), strict=True)
        values = to_rows(dict(children), len(array))
    elif pa.types.is_map(data_type):
        entries = _to_python(array.cast(pa.list_(data_type.field(0))))
        values = [row and [tuple(entry.values()) for entry in row] for row in entries]
    elif isinstance(data_type, _LISTS | pa.ListViewType | pa.LargeListViewType):
        items = _to_python(array.flatten())
        stops = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy()).tolist()
        values = [items[start:stop] for start, stop in pairwise([0, *stops])]
    else:
        return array.to_pylist()
    pairs = zip(values, array.is_valid().to_pylist(), strict=True)
    return [value if is_valid else None for value, is_valid in pairs]
