"""Copies rows, so that a function that changes one cannot change another."""

from collections import UserDict
from collections.abc import Callable, MutableMapping
from copy import copy, deepcopy
from typing import Any

import numpy as np

_ATOMIC_TYPES = {int, float, str, bytes, bool, type(None)}
_MUTABLE_TYPES = (MutableMapping, list, bytearray, np.ndarray)


def copy_row(value: Any, copy_object: Callable[[Any], Any] = deepcopy) -> Any:
    """Returns a deep copy of `value`, several times faster than `copy.deepcopy`.

    `copy_object` copies what is neither a plain value, a built-in container nor a writable array.
    """
    kind = type(value)
    if kind in _ATOMIC_TYPES:
        return value
    if kind is dict:
        return {
            key: item if type(item) in _ATOMIC_TYPES else copy_row(item, copy_object)
            for key, item in value.items()
        }
    if kind is list or kind is tuple:
        if {*map(type, value)} <= _ATOMIC_TYPES:
            return kind(value)
        return kind(copy_row(item, copy_object) for item in value)
    return value.copy() if kind is np.ndarray and value.flags.writeable else copy_object(value)


def copy_containers(value: Any) -> Any:
    """Returns a copy of the containers in `value`. Other objects may be large or uncopyable."""
    return copy_row(value, _copy_other_container)


def _copy_other_container(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(copy_containers, value))
    # A read-only array, such as a mapped file that the next function slices, cannot be reused.
    is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    if is_read_only or not isinstance(value, _MUTABLE_TYPES):
        return value
    result = copy(value)
    if isinstance(result, dict | UserDict):
        for key, item in list(result.items()):
            result[key] = copy_containers(item)
    return result
