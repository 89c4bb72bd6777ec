"""Serializes columns as a cache entry, and restores them with their exact types.

An entry is the XXH3-64 of all that follows it, the size of its header (both little-endian uint64),
a MessagePack header, and the arrays that the header lists, each starting at a multiple of 16
bytes. Reading builds only arrays and plain values. Users keep these files: a change that an
earlier release could misread, or that misreads its files, needs a new `block_cache.FORMAT`.
"""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import numpy as np
import xxhash

from feedline.core.exact_numbers import narrow_integers
from feedline.core.table import MISSING, format_value, is_numeric
from feedline.protocol.columns import COLUMN_TYPES, Array
from feedline.protocol.framing import ArrayReader, frame_arrays
from feedline.protocol.schema import parse_dtype

_UINT64 = struct.Struct("<Q")
_ALIGNMENT = 16
# MessagePack keeps these as they are. Any other value is a list that starts with a tag.
_ATOMIC_TYPES = {str, bytes, int, float, bool, type(None)}
_MIN_NARROWED_SIZE = 1024
_NARROW_DTYPES = ("uint8", "uint16", "uint32", "uint64")

# For each array its dtype, its stored dtype and its shape. Then the tree of tagged values.
_Header = tuple[list[tuple[str, str, tuple[int, ...]]], Any]


def dumps(value: Any) -> list[bytes | memoryview]:
    """Returns the parts of an entry that holds `value`. They may be views of its arrays.

    Raises:
        TypeError: `value` holds an object that cannot be stored.
    """
    arrays: dict[int, tuple[int, Array]] = {}
    tree = _flatten(value, arrays)
    stored = [(array, _narrow_for_storage(array)) for _, array in arrays.values()]
    array_headers = [
        (_format_dtype(array), _format_dtype(narrowed), array.shape) for array, narrowed in stored
    ]
    try:
        header = msgspec.msgpack.encode((array_headers, tree))
    except (OverflowError, UnicodeError) as error:
        raise TypeError(str(error)) from None
    parts = frame_arrays((narrowed for _, narrowed in stored), _ALIGNMENT, header)
    parts.insert(0, _UINT64.pack(len(header)))
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return [_UINT64.pack(hasher.intdigest()), *parts]


def loads(entry: Array, narrow: bool = False) -> Any:
    """Returns the value in an entry.

    Args:
        entry: The entry's bytes. Arrays of the result may be views of them.
        narrow: Whether the `narrow_fields` of composite columns stay in their stored dtype.

    Raises:
        ValueError: The entry is corrupt.
    """
    data = entry.data
    if len(data) < 16 or _UINT64.unpack_from(data)[0] != xxhash.xxh3_64_intdigest(data[8:]):
        raise ValueError("its checksum is wrong")
    header_end = 16 + _UINT64.unpack_from(data, 8)[0]
    try:
        array_headers, tree = msgspec.msgpack.decode(data[16:header_end], type=_Header)
        reader = ArrayReader(data, _ALIGNMENT, header_end)
        stored = [
            reader.read_array(_parse_stored_dtype(stored_dtype), shape)
            for _, stored_dtype, shape in array_headers
        ]
        get_widened = cache(
            lambda index: stored[index].astype(
                _parse_stored_dtype(array_headers[index][0]), copy=False
            )
        )
        return _unflatten(tree, get_widened, stored.__getitem__ if narrow else get_widened)
    except (TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"it is malformed: {error}") from None


def _format_dtype(array: Array) -> str:
    # Only `name` distinguishes the dtypes of `ml_dtypes`, and only `str` has the byte order.
    return array.dtype.str if array.dtype.isbuiltin != 2 else array.dtype.name


def _parse_stored_dtype(name: str) -> np.dtype[Any]:
    if (dtype := parse_dtype(name)).hasobject:
        raise ValueError(f"an array has the type {name}")
    return dtype


def _narrow_for_storage(array: Array) -> Array:
    """Narrows large arrays of non-negative integers. Token ids take half the space as uint16."""
    if array.dtype.kind == "i" and array.size >= _MIN_NARROWED_SIZE:
        return narrow_integers(array, _NARROW_DTYPES)[0]
    return array


def _flatten(value: Any, arrays: dict[int, tuple[int, Array]]) -> Any:
    """Returns `value` as a tagged tree. `arrays` collects each array and its index, by its id."""
    kind = type(value)
    if kind in _ATOMIC_TYPES:
        return value
    if kind is list and {*map(type, value)} <= _ATOMIC_TYPES:
        return ["atoms", value]
    if kind is np.ndarray and (is_numeric(value.dtype) or value.dtype.kind in "SU"):
        # An array that several columns share stays shared, as the wire format relies on that.
        return ["array", arrays.setdefault(id(value), (len(arrays), value))[0]]
    if value is MISSING:
        return ["missing"]
    children: Any
    if kind is list or kind is tuple:
        tag, children = "list" if kind is list else "tuple", value
    elif kind is dict:
        tag, children = "dict", (list(value), list(value.values()))
    elif COLUMN_TYPES.get(getattr(kind, "cache_tag", "")) is kind:
        tag, children = value.cache_tag, [getattr(value, name) for name in value.__match_args__]
    elif kind is np.ndarray and value.dtype == object:
        tag, children = "objects", (value.shape, list(value.flat))
    elif isinstance(value, np.generic) and not isinstance(value, np.void):
        tag, children = "scalar", (np.asarray(value),)
    else:
        raise TypeError(f"{format_value(value)} is a {kind.__name__}")
    return [tag, *(_flatten(child, arrays) for child in children)]


def _build_object_array(shape: tuple[int, ...], values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values)).reshape(shape)


_CONSTRUCTORS: dict[str, Any] = {
    "missing": lambda: MISSING,
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": lambda names, values: dict(zip(names, values, strict=True)),
    "objects": _build_object_array,
    "scalar": lambda array: array[()],
}


def _unflatten(
    node: Any, get_array: Callable[[int], Array], get_narrow: Callable[[int], Array]
) -> Any:
    """Inverts `_flatten`. `get_narrow` replaces `get_array` for a column's `narrow_fields`."""
    if type(node) is not list:
        return node
    if node[0] == "atoms":
        return node[1]
    if node[0] == "array":
        return get_array(node[1])
    if (column_type := COLUMN_TYPES.get(node[0])) is not None:
        arguments = [
            _unflatten(
                child,
                get_narrow if name in column_type.narrow_fields else get_array,
                get_narrow,
            )
            for name, child in zip(column_type.__match_args__, node[1:], strict=True)
        ]
        return column_type(*arguments)
    return _CONSTRUCTORS[node[0]](*(_unflatten(child, get_array, get_narrow) for child in node[1:]))
