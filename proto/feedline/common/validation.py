"""Checks of arguments that pipelines and loaders share.

Each raises TypeError or ValueError with a message that calls the argument `name`.
"""

import operator
from collections.abc import Iterable
from typing import Any

_DEFAULT_MAX_ERRORS = 10


def validate_integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Returns `value` as an int of at least `minimum`. Floats and bools are rejected."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return operator.index(value)


def validate_optional_count(name: str, value: Any) -> int | None:
    """Returns `value` as a positive int, or None if it is None."""
    return None if value is None else validate_integer(name, value, 1)


def validate_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Requires `value` to be one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def resolve_max_errors(on_error: str, max_errors: Any) -> int:
    """Returns the bad records that an epoch may skip: 0 unless `on_error` is "skip".

    Otherwise it is `max_errors`, or 10 if that is None.
    """
    validate_choice("on_error", on_error, ("raise", "skip"))
    if on_error == "skip":
        return validate_optional_count("max_errors", max_errors) or _DEFAULT_MAX_ERRORS
    if max_errors is not None:
        raise ValueError('max_errors needs on_error="skip".')
    return 0


def validate_function(name: str, value: Any) -> None:
    """Requires `value` to be callable."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")


def validate_field_names(name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    """Returns `value`, which is one field name or several, as a tuple."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} must be field names, not {value!r}.")
    return names


def validate_field_name(name: str, value: Any) -> str:
    """Returns `value`, which must be a string."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a field's name, not {value!r}.")
    return value


def validate_number(name: str, value: Any) -> None:
    """Requires `value` to be convertible to a float."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}.")
