"""Distinguishes user modules, whose code is hashed, from libraries, identified by version."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

LIBRARY_DIRECTORIES = tuple(
    os.path.join(directory, "")
    for directory in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
# Binding generators define their base classes in modules that have no file.
_RUNTIMES = ("_cython_", "pybind11_", "nanobind")


def get_module_name(value: ModuleType | FunctionType | type) -> str:
    """Returns the module that defines `value`, even if `functools.wraps` changed `__module__`."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return value.__name__ if isinstance(value, ModuleType) else str(value.__module__)


def get_package(module_name: str) -> str:
    """Returns the top-level package of `module_name`."""
    return module_name.partition(".")[0]


def is_user_module(name: str, installed_packages: Collection[str] = ()) -> bool:
    """Returns whether the loaded module `name` is user code.

    Args:
        name: The module's name.
        installed_packages: Packages that are user code although they are in site-packages.
    """
    package = get_package(name)
    if package == "feedline" or package in sys.stdlib_module_names or package.startswith(_RUNTIMES):
        return False
    if package == "__main__" or package in installed_packages:
        return True
    # Extension modules define classes in submodules that are not in sys.modules.
    module = sys.modules.get(name) or sys.modules.get(package)
    namespace = vars(module) if isinstance(module, ModuleType) else {}
    if not (paths := _get_paths(namespace)) and name != package:
        return is_user_module(package)
    return not _is_installed(paths)


def is_user_import(name: str, installed_packages: Collection[str]) -> bool:
    """Returns whether `import name` would load user code, without importing anything.

    `installed_packages` is as for `is_user_module`.
    """
    package = get_package(name)
    if package in sys.modules or package in sys.stdlib_module_names:
        return is_user_module(name, installed_packages)
    if (spec := importlib.util.find_spec(package)) is None:
        return False
    paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return not _is_installed(paths)


def list_packages(functions: Iterable[Any]) -> set[str]:
    """Returns the packages of an operator's `functions`, which are user code even if installed."""
    return {
        get_package(str(function.__module__))
        for function in functions
        if type(function) is FunctionType
    }


def list_user_modules() -> list[ModuleType]:
    """Returns the loaded user modules, except `__main__`."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name != "__main__" and isinstance(module, ModuleType) and is_user_module(module.__name__)
    ]


def get_import_root(namespace: dict[str, Any]) -> str | None:
    """Returns the `sys.path` entry of the module with globals `namespace`; None without a file."""
    if not isinstance(path := namespace.get("__file__"), str):
        return None
    directory = os.path.dirname(os.path.abspath(path))
    for _ in filter(None, (namespace.get("__package__") or "").split(".")):
        directory = os.path.dirname(directory)
    return directory


def get_relocatable_root(namespace: dict[str, Any]) -> str | None:
    """Returns the import root for `namespace` if its module mentions `__file__`, else None.

    Paths below it depend on where the code is checked out. A literal path does not.
    """
    root = get_import_root(namespace)
    return root if root and _mentions_file_attribute(namespace["__file__"]) else None


@cache
def _mentions_file_attribute(path: str) -> bool:
    return os.path.isfile(path) and b"__file__" in Path(path).read_bytes()


def _get_paths(namespace: dict[str, Any]) -> list[str]:
    path = namespace.get("__file__")
    return [path] if isinstance(path, str) else list(namespace.get("__path__") or ())


def _is_installed(paths: list[str]) -> bool:
    return bool(paths) and all(path.startswith(LIBRARY_DIRECTORIES) for path in paths)
