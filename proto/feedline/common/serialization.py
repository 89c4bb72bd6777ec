"""Pickles a pipeline for a child process on the same machine. It never goes on the network."""

import functools
import io
import linecache
import marshal
import os
import sys
from annotationlib import Format, ForwardRef, get_annotations
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from feedline.common import lazy_imports

_CACHED_FUNCTION = type(functools.cache(len))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also lists the functions and classes that it has pickled, in `definitions`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.operator_arguments: list[Any] = []  # The fields of Feedline's own objects.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (FunctionType, type, _CACHED_FUNCTION)):
            self.definitions.append(value)
        elif str(type(value).__module__).startswith("feedline."):
            self.operator_arguments += getattr(value, "__dict__", {}).values()
        # cloudpickle erases the file names of code, which a user's traceback needs.
        if isinstance(value, CodeType):
            return _restore_code, (marshal.dumps(value), _get_cell_source(value))
        # These are pickled by name, which the child cannot look up in a script or a notebook.
        if isinstance(value, _CACHED_FUNCTION) and not _is_importable(value):
            return _restore_cached_function, (value.__wrapped__, value.cache_parameters())
        # An annotation that did not resolve holds all the names of its module and class.
        if isinstance(value, ForwardRef):
            return ForwardRef, (value.__forward_arg__,)
        if value is os.environ:  # The reads of a copy would not be recorded.
            return getattr, (os, "environ")
        if lazy_imports.is_lazy(value):
            return lazy_imports.resolve_lazy_import, (value.resolve(),)
        if isinstance(value, FunctionType) and not _is_importable(value):
            _stringify_annotations(value)
        return super().reducer_override(value)


def serialize_value(value: Any) -> bytes:
    """Returns `value` as a pickle that includes the functions of scripts and notebooks."""
    Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _stringify_annotations(function: FunctionType) -> None:
    """cloudpickle evaluates them. Those that name what only a type checker imports become text."""
    try:
        get_annotations(function)
    except NameError:
        function.__annotations__ = get_annotations(function, format=Format.STRING)


def _get_cell_source(code: CodeType) -> Any:
    """The source of a notebook's cell. linecache holds it, with no time as it is in no file."""
    entry: Any = linecache.cache.get(code.co_filename, ())
    return entry if entry[1:2] == (None,) else None


def _restore_code(marshalled: bytes, cell: Any) -> CodeType:
    code = marshal.loads(marshalled)
    if cell is not None:
        linecache.cache[code.co_filename] = cell
    return code


def _is_importable(function: Any) -> bool:
    value = None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    for name in getattr(function, "__qualname__", "").split("."):
        value = getattr(value, name, None)
    return value is function


def _restore_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
