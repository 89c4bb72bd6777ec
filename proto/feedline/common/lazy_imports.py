"""Python 3.15's `lazy import` leaves a placeholder among a module's globals until its first use."""

import types
from typing import Any

_LAZY_IMPORT_TYPE: Any = getattr(types, "LazyImportType", ())


def is_lazy(value: Any) -> bool:
    """Returns whether `value` is the placeholder of a lazy import."""
    return isinstance(value, _LAZY_IMPORT_TYPE)


def resolve_lazy_import(value: Any) -> Any:
    """Returns what `value` imports if it is a placeholder, and otherwise `value` itself."""
    return value.resolve() if is_lazy(value) else value
