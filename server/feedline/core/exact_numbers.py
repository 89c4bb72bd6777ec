"""Keeps integers exact where NumPy's type promotion would turn them into float64.

NumPy promotes an integer beside a float, and an unsigned 64-bit integer beside a signed one.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from feedline.protocol.columns import Array

# From this magnitude on, float64 cannot represent every integer.
FLOAT_EXACT_LIMIT = 2.0**53
_INTEGER_TYPES = (int, np.integer, np.bool_)


class InexactIntegerError(ValueError):
    """No numeric dtype holds the integer in row `row` together with the other values."""

    def __init__(self, row: int, value: int) -> None:
        super().__init__(
            f"the integer {value} would be rounded to {float(value):.0f}, because only float64 "
            "holds the other values too. Give them one type with map"
        )
        self.row_index = row


def restore_integers(array: Array, rows: list[Any] | tuple[Any, ...]) -> Array:
    """Returns `array`, or an integer array of its shape if `rows` holds only integers.

    Args:
        array: NumPy's conversion of the numbers in `rows`, in their order.
        rows: Numbers, arrays, or nested lists of them.

    Raises:
        InexactIntegerError: The values need floats, and one is an integer that a float rounds.
    """
    if array.dtype != np.float64 or not array.size:
        return array
    if all(isinstance(row, np.ndarray) and row.dtype.kind == "f" for row in rows):
        return array
    if all(isinstance(number, _INTEGER_TYPES) for number in _iterate_numbers(rows)):
        integers = list(map(int, _iterate_numbers(rows)))
        if min(integers) >= 0 or max(integers) < 2**63:
            dtype = np.uint64 if min(integers) >= 0 else np.int64
            return np.array(integers, dtype).reshape(array.shape)
    if max(np.fmax.reduce(array, None), -np.fmin.reduce(array, None)) >= FLOAT_EXACT_LIMIT:
        for index, row in enumerate(rows):
            for number in _iterate_numbers(row):
                if isinstance(number, _INTEGER_TYPES) and float(number) != int(number):
                    raise InexactIntegerError(index, int(number))
    return array


def _iterate_numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_numbers(item)
    elif isinstance(value, (float, *_INTEGER_TYPES)):
        yield value
    else:
        yield from np.asarray(value).flat


def find_exact_casts(values: Array, cast: Array) -> Array:
    """Returns a mask of the elements of `cast` that equal those of `values`, its source."""
    is_equal: Array = cast == values
    if values.dtype.kind in "iu" and cast.dtype.kind == "f":
        # That comparison rounds `values` as the cast did. The type's maximum rounds out of range.
        with np.errstate(invalid="ignore"):
            is_equal &= cast.astype(values.dtype) == values
        is_equal &= cast.astype(np.float64) < float(np.iinfo(values.dtype).max + 1)
    return is_equal


def promote_dtypes(first: str, second: str) -> str:
    """Returns the common dtype of `first` and `second`, which is an integer type if both are.

    Raises TypeError if there is none. The caller must check each cast to it.
    """
    promoted = np.promote_types(first, second)
    kinds = {np.dtype(first).kind, np.dtype(second).kind}
    return "uint64" if kinds == {"i", "u"} and promoted.kind == "f" else promoted.name


def narrow_integers(values: Array, dtypes: tuple[str, ...]) -> tuple[Array, int | None]:
    """Casts the nonempty integer array `values` to the first of `dtypes` that holds all of them.

    Returns:
        The contiguous cast and None. If none of `dtypes` holds them, `values` itself and its value
        of the largest magnitude.
    """
    low, high = int(values.min()), int(values.max())
    for dtype, min_value, max_value in _list_integer_ranges(dtypes):
        if min_value <= low and high <= max_value:
            return np.ascontiguousarray(values, dtype), None
    return values, max(low, high, key=abs)


@cache
def _list_integer_ranges(dtypes: tuple[str, ...]) -> list[tuple[np.dtype[Any], int, int]]:
    return [(np.dtype(name), np.iinfo(name).min, np.iinfo(name).max) for name in dtypes]
