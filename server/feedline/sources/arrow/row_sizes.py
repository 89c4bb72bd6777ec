"""Computes the decoded sizes of Arrow rows, without decoding them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.common.hashing import Indices
from feedline.protocol.columns import compute_offsets
from feedline.storage import limits
from feedline.storage.files import File

_STRINGS = pa.StringArray | pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray
_VIEWS = pa.StringViewArray | pa.BinaryViewArray  # As Polars writes them.
_LISTS = pa.ListArray | pa.LargeListArray


def estimate_bytes(value: Any) -> int:
    """Returns the approximate size of `value`, a record batch or an array.

    It decides block boundaries, which saved states depend on, so the formula must not change.
    """
    if isinstance(value, pa.RecordBatch):
        return sum(map(estimate_bytes, value.columns))
    if isinstance(value, pa.ExtensionArray):
        return estimate_bytes(value.storage)
    if isinstance(value, pa.StructArray):
        return sum(map(estimate_bytes, value.flatten()))
    if isinstance(value, _LISTS | pa.FixedSizeListArray):
        return estimate_bytes(value.values)
    if isinstance(value, _STRINGS | _VIEWS):
        return int(compute_row_bytes(value).sum()) + len(value)
    return 4 * len(value)


def compute_row_bytes(array: pa.Array) -> Indices:
    """Returns the size of each row of `array`. A shared value counts for every row that has it."""
    if isinstance(array, pa.ExtensionArray):
        return compute_row_bytes(array.storage)
    if not len(array):
        return np.zeros(0, np.int64)
    if isinstance(array, _STRINGS):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if isinstance(array, _VIEWS):  # Each is 16 bytes, and starts with its length.
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * len(array), 16 * array.offset)
        return views[::4].astype(np.int64) * array.is_valid().to_numpy(zero_copy_only=False)
    if isinstance(array, pa.DictionaryArray):
        return (
            pa.array(compute_row_bytes(array.dictionary))
            .take(array.indices)
            .fill_null(0)
            .to_numpy()
        )
    if isinstance(array, pa.StructArray):
        fields = map(array.field, range(array.type.num_fields))
        return sum(map(compute_row_bytes, fields), np.zeros(len(array), np.int64))
    if isinstance(array, _LISTS | pa.FixedSizeListArray):
        if isinstance(array, _LISTS):
            offsets = array.offsets.to_numpy().astype(np.int64)
        else:
            offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
        values = array.values[offsets.item(0) : offsets.item(-1)]
        if width := _get_fixed_width(values.type):
            return np.diff(offsets) * width
        return np.diff(compute_offsets(compute_row_bytes(values))[offsets - offsets[0]])
    return np.full(len(array), _get_fixed_width(array.type) or array.nbytes // len(array))


def _get_fixed_width(data_type: pa.DataType) -> int:
    """Returns the bytes of a value, or 0 if they vary."""
    if pa.types.is_null(data_type):
        return 8  # Nothing is stored, but Python's list has a pointer for each.
    is_fixed = pa.types.is_primitive(data_type) or pa.types.is_fixed_size_binary(data_type)
    return -(-data_type.bit_width // 8) if is_fixed else 0


def can_expand(schema_or_type: pa.Schema | pa.DataType) -> bool:
    """Returns whether decoded rows of `schema_or_type` can be larger than their stored bytes."""
    if isinstance(schema_or_type, pa.Schema):
        return any(map(can_expand, schema_or_type.types))
    if isinstance(schema_or_type, pa.BaseExtensionType):
        return can_expand(schema_or_type.storage_type)
    predicates = pa.types.is_dictionary, pa.types.is_string_view, pa.types.is_binary_view
    child_types = (schema_or_type.field(index).type for index in range(schema_or_type.num_fields))
    return any(predicate(schema_or_type) for predicate in (*predicates, pa.types.is_null)) or any(
        map(can_expand, child_types)
    )


def check_limits(file: File, table: pa.Table, description: str) -> None:
    """Checks the decoded size of each row, and of all rows together.

    Args:
        file: The file that the rows are from.
        table: The rows.
        description: Names the rows in an error message, such as "row group 3".

    Raises:
        PipelineError: A size exceeds its limit.
    """
    columns = (
        np.concatenate(list(map(compute_row_bytes, column.chunks))) for column in table.columns
    )
    sizes = sum(columns, np.zeros(len(table), np.int64))
    limits.check_record(file, int(sizes.max(initial=0)))
    limits.check_decoded(file, int(sizes.sum()), description)
