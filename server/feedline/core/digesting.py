"""Digests of a user's code and data that are equal in every process and on every machine.

`feedline.protocol.code` analyzes code. The digest of data is part of stored fingerprints and cache
keys, so its value must not change. Data can hold instances of a user's classes, which is why
`_Hasher` has its own traversal of classes and functions: the code graph would give other digests.
"""

import copyreg
import dis
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from feedline.common import lazy_imports
from feedline.protocol.code.graph import CodeGraph
from feedline.protocol.code.modules import LIBRARY_DIRECTORIES, list_user_modules
from feedline.protocol.columns import Ragged, view_as_bytes

_ATOMIC_TYPES = {int, float, complex, str, bytes, bool, type(None), type(...), range}
# Python creates these for a class with annotations. They refer to its line number and its caches.
_ANNOTATORS = ("__annotate__", "__annotate_func__")
_STORE_LINE_NUMBER = ("STORE_NAME", "__firstlineno__")


@dataclass(frozen=True)
class StoredInstance:
    """Has the digest of an instance of a Feedline class, whatever that class is called by now.

    Attributes:
        class_name: The name that saved states have for the class.
        state: The instance's attributes by their stored names, or its constructor's arguments.
    """

    class_name: str
    state: dict[str, Any] | tuple[Any, ...]


@dataclass(frozen=True)
class _StoredClass:
    name: str


def digest_data(value: Any) -> str:
    """Returns a hexadecimal digest of `value`, or its repr if it is a scalar or a string."""
    return _Hasher().digest(value)


def digest_code(functions: list[Any]) -> tuple[str, set[str]]:
    """Returns a digest of `functions`, and the names of the distributions that they use."""
    if not functions:
        return digest_data([]), set()
    graph, root = CodeGraph.from_functions(functions)
    packages = graph.packages - {"feedline", *sys.stdlib_module_names}  # States outlive releases.
    return graph.hash_reachable(root), {
        name for package in packages for name in list_distributions(package)
    }


def list_distributions(package: str) -> list[str]:
    """Returns the names of the installed distributions that provide the top-level `package`."""
    return _map_packages_to_distributions().get(package, [])


def get_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Returns the installed version of each of `libraries`, sorted by name.

    Raises:
        importlib.metadata.PackageNotFoundError: One of them is not installed.
    """
    return {name: importlib.metadata.version(name) for name in sorted(libraries)}


def digest_loaded_user_files() -> dict[str, str]:
    """Returns a digest of each file of the user's code that this process has imported, by path."""
    paths = {vars(module).get("__file__") for module in list_user_modules()}
    return {path: _digest_file(path) for path in paths if path and os.path.isfile(path)}


@cache
def _map_packages_to_distributions() -> Any:
    return importlib.metadata.packages_distributions()


@cache  # The digest is that of the file when it was first used, and ignores later edits.
def _digest_file(path: str) -> str:
    return xxhash.xxh3_64_hexdigest(Path(path).read_bytes())


def _get_package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


class _Hasher:
    """Digests one value recursively. Each object is visited once, so cycles terminate."""

    def __init__(self) -> None:
        # The digest of each value by its id. It holds the values too, so that ids are not reused.
        self._memo: dict[int, tuple[str, Any]] = {}

    def digest(self, value: Any) -> str:
        if type(value) in _ATOMIC_TYPES:
            return repr(value)
        if id(value) not in self._memo:
            self._memo[id(value)] = ("cycle", value)
            state = xxhash.xxh3_64()
            for part in self._list_parts(value):
                state.update(part if isinstance(part, memoryview) else self.digest(part).encode())
                state.update(b",")
            self._memo[id(value)] = (state.hexdigest(), value)
        return self._memo[id(value)][0]

    def _is_user_defined(self, value: Any) -> bool:
        package = _get_package(value)
        if package == "feedline" or package in sys.stdlib_module_names:
            return False
        module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        is_installed = package != "__main__" and path and path.startswith(LIBRARY_DIRECTORIES)
        return not is_installed

    def _list_parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is list or kind is tuple:
            return (
                [repr(value)] if {*map(type, value)} <= _ATOMIC_TYPES else [kind.__name__, *value]
            )
        if kind is dict:
            return ["dict", *value, *value.values()]
        if kind is set or kind is frozenset:
            return ["set", *sorted(map(self.digest, value))]
        if isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.kind in "OT" else view_as_bytes(value)
            return [str(value.dtype), value.shape, content]
        if kind is StoredInstance:  # The same parts as from `_list_instance_parts`.
            stored = _StoredClass(value.class_name)
            state = ((stored,), value.state) if isinstance(value.state, dict) else (value.state,)
            return [stored, None, state]
        if kind is _StoredClass:
            return ["feedline", value.name]
        if isinstance(value, Ragged):  # Not by its class, whose name may change.
            return [value.offsets, value.values]
        if isinstance(value, PurePath):  # How it pickles depends on its spelling, and on Python.
            return [kind, None, (value.parts,)]
        if isinstance(value, CodeType):
            return _list_code_parts(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, ModuleType | FunctionType | type):
            return self._list_definition_parts(value)
        return self._list_instance_parts(value)

    def _list_definition_parts(self, value: ModuleType | FunctionType | type) -> Iterator[Any]:
        if not self._is_user_defined(value):
            yield from (_get_package(value), value.__name__)
            if isinstance(value, FunctionType):  # It may be a library's wrapper of a user's.
                yield [
                    cell
                    for cell in _list_closure_values(value)
                    if callable(cell) and not isinstance(cell, type)
                ]
        elif isinstance(value, FunctionType):
            yield from (
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                _list_closure_values(value),
            )
            yield from self._list_references(value, value.__code__)
        elif isinstance(value, type):
            yield value.__bases__
            for name, member in sorted(vars(value).items()):
                member = getattr(member, "__func__", getattr(member, "fget", member))
                is_method = isinstance(member, FunctionType) and name not in _ANNOTATORS
                if is_method or not name.startswith("_"):
                    yield from (name, member)
        else:
            yield _digest_file(value.__file__) if getattr(value, "__file__", None) else None

    def _list_references(self, function: FunctionType, code: CodeType) -> Iterator[Any]:
        """Yields the globals that `code` reads, their attributes if modules, and its imports."""
        module = None
        for instruction in dis.get_instructions(code):
            name, target = instruction.argval, None
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                target = _resolve_global(function.__globals__, name)
            elif module is not None and instruction.opname == "LOAD_ATTR":
                target = _resolve_global(vars(module), name)
            elif instruction.opname == "IMPORT_NAME":
                yield self._digest_import(name.partition(".")[0])
            module = (
                target if isinstance(target, ModuleType) and self._is_user_defined(target) else None
            )
            if target is not None:
                yield target
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._list_references(function, constant)

    def _digest_import(self, package: str) -> str | None:
        """Returns a digest of a user's `package` that a function imports, without importing it."""
        is_candidate = package and package not in (*sys.stdlib_module_names, "feedline", "__main__")
        spec = importlib.util.find_spec(package) if is_candidate else None
        if spec is None or spec.origin is None or spec.origin.startswith(LIBRARY_DIRECTORIES):
            return None
        return _digest_file(spec.origin)

    def _list_instance_parts(self, value: Any) -> Iterator[Any]:
        yield from (type(value), getattr(value, "__dict__", {}).get("__wrapped__"))
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # A lock, a file, a connection: it has no state that affects rows.
            return
        if isinstance(reduced, str):
            yield reduced
        else:
            yield reduced[1:3]
            yield from (list(items) for items in reduced[3:5] if items is not None)


def _list_code_parts(code: CodeType) -> list[Any]:
    if _STORE_LINE_NUMBER[1] not in code.co_names:
        return [code.co_code, code.co_names, code.co_consts]
    # The body of a class inside a function, which loads its own line number as a constant.
    instructions = [
        (instruction.opname, instruction.argval) for instruction in dis.get_instructions(code)
    ]
    return [
        instruction
        for instruction, successor in pairwise([*instructions, None])
        if successor != _STORE_LINE_NUMBER
    ]


def _resolve_global(namespace: dict[str, Any], name: str) -> Any:
    try:
        return lazy_imports.resolve_lazy_import(namespace.get(name))
    except ImportError:  # As with an import inside a function, only its use may fail.
        return None


def _list_closure_values(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Not assigned yet.
            values.append(None)
    return values
