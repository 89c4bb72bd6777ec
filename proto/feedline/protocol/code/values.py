"""Digests the values that user code refers to, up to the next user function, class or module."""

import _thread
import contextvars
import copyreg
import functools
import io
import logging
import mmap
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash

from feedline.common import lazy_imports
from feedline.protocol.code import modules
from feedline.protocol.code.bytecode import normalize_code
from feedline.protocol.code.files import hash_file
from feedline.protocol.code.references import MISSING, get_closure
from feedline.protocol.columns import Ragged, view_as_bytes

CACHED_FUNCTION: Any = type(functools.cache(len))

_SCALARS = {int, float, complex, bytes, bool, type(None), type(...), range}
_ATOMS = {*_SCALARS, str}
_DICT_VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
# No row can depend on their state. Environment variables are recorded when they are read.
_STATELESS = (
    _thread.LockType,
    _thread.RLock,
    threading.Thread,
    logging.Logger,
    logging.Handler,
    weakref.WeakKeyDictionary,
    weakref.WeakSet,
    type(os.environ),
)
_FILE_OBJECTS = (
    io.TextIOWrapper,
    io.BufferedReader,
    io.BufferedWriter,
    io.BufferedRandom,
    io.FileIO,
)


class ValueHasher:
    """Hashes one value. User functions, classes and modules are listed instead of followed.

    Args:
        installed_packages: As for `modules.is_user_module`.
        root_directory: Paths below it are hashed relative to it.
        is_pickled: Whether compute processes get the value by pickle. If not, attributes that
            `__getstate__` omits are visible to them too.
    """

    def __init__(
        self, installed_packages: Collection[str], root_directory: str | None, is_pickled: bool
    ) -> None:
        self.definitions: list[Any] = []
        self.packages: set[str] = set()
        self.cached_functions: list[Any] = []
        self.opaque_types: list[str] = []  # Of values whose state cannot be read.
        # A library object that holds a lock or a connection has state of its own in each process.
        self.is_process_specific = False
        self.has_relative_path = False
        self.root_directory = root_directory
        self._installed_packages, self._is_pickled = installed_packages, is_pickled
        self._library_depth = 0
        self._sorts_by_name = False
        # Holds the values too, so that their ids are not reused.
        self._digests: dict[int, tuple[str, Any]] = {}

    def hash(self, value: Any) -> str:
        """Returns a digest of `value`, and appends the user definitions in it to `definitions`."""
        value = lazy_imports.resolve_lazy_import(value)
        if type(value) in _SCALARS:
            return hex(value) if type(value) is int else repr(value)
        if type(value) is str:
            return repr(self._make_relative(value))
        if self.is_user_definition(value):
            self.definitions.append(value)
            return _get_sort_name(value) if self._sorts_by_name else "definition"
        if id(value) not in self._digests:
            self._digests[id(value)] = ("cycle", value)
            is_library_object = self._is_library_object(value)
            self._library_depth += is_library_object
            state = xxhash.xxh3_64()
            for part in self._list_parts(value):
                state.update(part if type(part) is memoryview else self.hash(part).encode())
                state.update(b",")
            self._library_depth -= is_library_object
            self._digests[id(value)] = (state.hexdigest(), value)
        return self._digests[id(value)][0]

    def is_user_definition(self, value: Any) -> bool:
        """Returns whether `value` is a function, class or module of user code."""
        return issubclass(type(value), ModuleType | FunctionType | type) and modules.is_user_module(
            modules.get_module_name(value), self._installed_packages
        )

    def _is_library_object(self, value: Any) -> bool:
        package = modules.get_package(str(type(value).__module__))
        return package not in sys.stdlib_module_names and not self.is_user_definition(type(value))

    def _make_relative(self, text: str) -> str:
        root = self.root_directory
        if root and text.startswith(root) and text[len(root) : len(root) + 1] in ("", os.sep):
            self.has_relative_path = True
            return f"\0{text.removeprefix(root)}"
        return text

    def _list_parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is list or kind is tuple:
            if {*map(type, value)} <= _ATOMS:
                text = repr(value)
                if not (self.root_directory and self.root_directory in text):
                    return [memoryview(text.encode())]
            return [kind.__name__, *value]
        if kind is dict:
            return ["dict", list(value), list(value.values())]
        if kind is set or kind is frozenset:
            return ["set", self._sort_members(value)]
        if issubclass(kind, set | frozenset):
            return [kind, frozenset(value), getattr(value, "__dict__", None)]
        if issubclass(kind, np.ndarray):
            return _list_array_parts(value)
        if issubclass(kind, ModuleType | FunctionType | type):
            return self._list_library_parts(value)
        if issubclass(kind, _STATELESS):
            self.is_process_specific |= self._library_depth > 0
            return ["stateless"]
        if _is_global_generator(value):  # As in `from random import choice`. Each block seeds it.
            return [kind]
        if kind is CACHED_FUNCTION:
            self.cached_functions.append(value)
            return ["cached", value.__wrapped__]
        for kinds, list_parts in _PARTS_BY_TYPE:
            if issubclass(kind, kinds):
                return [kind.__name__, *list_parts(value)]
        if (torch := sys.modules.get("torch")) and issubclass(kind, getattr(torch, "Tensor", ())):
            if value.layout == torch.strided:  # Its pickle holds a memory address.
                content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return [kind, str(value.dtype), tuple(value.shape), content]
        if str(kind.__module__).startswith("numba.") and hasattr(value, "__wrapped__"):
            # Its pickle holds a random id.
            return [kind, value.__wrapped__, getattr(value, "targetoptions", None)]
        if value is MISSING:
            return ["missing"]
        if kind is BuiltinFunctionType and value.__module__:
            self.packages.add(modules.get_package(value.__module__))
        return self._list_instance_parts(value)

    def _sort_members(self, members: Collection[Any]) -> list[Any]:
        if {*map(type, members)} <= _ATOMS:
            return sorted(members, key=repr)

        def get_sort_key(member: Any) -> str:
            hasher = ValueHasher(self._installed_packages, self.root_directory, self._is_pickled)
            hasher._sorts_by_name = True
            hasher._digests = {id(members): ("cycle", members)} | {
                key: entry for key, entry in self._digests.items() if entry[0] == "cycle"
            }
            return hasher.hash(member)

        return sorted(members, key=get_sort_key)

    def _list_library_parts(self, value: ModuleType | FunctionType | type) -> list[Any]:
        package = modules.get_package(modules.get_module_name(value))
        self.packages.add(package)
        if not isinstance(value, FunctionType):
            return [package, value.__name__]
        # It may wrap a user's function, or be made by a factory from a user's arguments.
        kinds = (
            () if package in sys.stdlib_module_names else (*_ATOMS, tuple, list, dict, np.ndarray)
        )
        closure = [
            item for item in get_closure(value).values() if callable(item) or type(item) in kinds
        ]
        # functools.singledispatch keeps its implementations in `registry`.
        return [package, value.__code__.co_name, closure, vars(value).get("registry")]

    def _list_instance_parts(self, value: Any) -> list[Any]:
        kind = type(value)
        is_user_object = self.is_user_definition(kind)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
            if isinstance(reduced, str):
                parts = [reduced, getattr(value, "__dict__", {}).get("__wrapped__")]
            else:
                parts = [
                    *reduced[:3],
                    *(list(items) for items in reduced[3:5] if items is not None),
                ]
        except Exception:
            parts = []
            if not (is_user_object and all(map(self._is_plain_class, kind.__mro__))):
                self.opaque_types.append(f"{kind.__module__}.{kind.__qualname__}")
                self.is_process_specific |= self._library_depth > 0
        if is_user_object and not (parts and self._is_pickled):
            parts.append(_get_attributes(value))
        return [kind, *parts]

    def _is_plain_class(self, kind: type) -> bool:
        return (
            self.is_user_definition(kind) or kind.__module__ in ("abc", "typing") or kind is object
        )


def _is_global_generator(value: Any) -> bool:
    names = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
    return any(value is getattr(sys.modules.get(module), name, None) for module, name in names)


def _get_sort_name(definition: Any) -> str:
    """Returns a sort key for `definition` in a set, where functions may share a name."""
    if not isinstance(definition, FunctionType):
        return str(definition.__name__)
    atoms = [value for value in get_closure(definition).values() if type(value) in _ATOMS]
    return ValueHasher((), None, False).hash([definition.__name__, definition.__code__, atoms])


def _get_attributes(value: Any) -> Any:
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return [getattr(value, "__dict__", None), [getattr(value, name, MISSING) for name in slots]]


def _list_array_parts(array: Any) -> list[Any]:
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.mode == "r":
        return [
            str(array.dtype),
            array.shape,
            array.strides,
            array.offset,
            hash_file(str(array.filename)),
        ]
    mask = np.ma.getmaskarray(array) if hasattr(array, "mask") else None
    array = np.asarray(array)
    content = (
        array.tolist() if array.dtype.hasobject or array.dtype.kind == "T" else view_as_bytes(array)
    )
    return [str(array.dtype), array.shape, content, mask]


def _list_file_parts(file: Any) -> list[Any]:
    """Returns the digest of an input `file`. A log or `sys.stderr` is output, and has none."""
    name: Any = getattr(file, "name", None)
    is_input = isinstance(name, str) and getattr(file, "mode", "") in ("r", "rb", "rt")
    return [hash_file(name)] if is_input else []


_PARTS_BY_TYPE: list[tuple[Any, Callable[[Any], list[Any]]]] = [
    (Ragged, lambda value: [value.offsets, value.values]),
    (PurePath, lambda value: [str(value)]),
    (CodeType, normalize_code),
    (MethodType, lambda value: [value.__func__, value.__self__]),
    ((staticmethod, classmethod), lambda value: [value.__func__]),
    (property, lambda value: [type(value), value.fget, value.fset, value.fdel]),
    (functools.cached_property, lambda value: [value.func]),
    (functools.partial, lambda value: [value.func, value.args, value.keywords]),
    (MappingProxyType, lambda value: [dict(value)]),
    (_DICT_VIEWS, lambda value: [list(value)]),
    (memoryview, lambda value: [value.format, value.shape, value.tobytes()]),
    (mmap.mmap, lambda value: [] if value.closed else [memoryview(value)]),
    (struct.Struct, lambda value: [value.format]),
    (weakref.ref, lambda value: [value()]),
    (contextvars.ContextVar, lambda value: [contextvars.Context().run(_get_default, value)]),
    (threading.local, lambda value: [type(value), dict(vars(value))]),
    (_FILE_OBJECTS, _list_file_parts),
]


def _get_default(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING
