"""Finds what a function's bytecode refers to: globals, imports, files and environment variables.

It follows expressions whose value is known without running anything, such as `helpers.clean` or
`DIRECTORY / "labels.json"`.
"""

import dis
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from feedline.common import lazy_imports
from feedline.protocol.code import modules
from feedline.protocol.code.bytecode import Instruction, list_instructions

MISSING: Any = type("Missing", (), {})()

# Callables that read the file in their first argument, or the path that they are a method of.
_READ_FUNCTION = re.compile(r"open|(load|read)(_\w+)?|loadtxt|imread|from_?file")
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec"}
_VARIABLE_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF"}
_STORES = {"STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL"}
_OPERATORS = {
    instruction.argrepr: instruction.arg
    for instruction in dis.get_instructions(lambda a, b: (a[b], a / b, a + b))
    if instruction.opname == "BINARY_OP"
}


class GlobalReference(NamedTuple):
    """A read of the global `name` in `namespace`."""

    namespace: dict[str, Any]
    name: str
    is_attribute: bool  # It is read through a module object, which is never pickled by value.


class _Operand(NamedTuple):
    value: Any = MISSING
    name: str = ""  # The global or attribute that it was loaded from.
    owner: Any = MISSING  # The object that it is an attribute of.


def get_global(namespace: dict[str, Any], name: str) -> Any:
    """Returns `namespace[name]` with any lazy import resolved, or MISSING."""
    try:
        return lazy_imports.resolve_lazy_import(namespace.get(name, MISSING))
    except ImportError:  # As with an import inside a function, only its use may fail.
        return MISSING


def get_closure(function: FunctionType) -> dict[str, Any]:
    """Returns the free variables of `function` by name. An unassigned one is None."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            values[name] = None
    return values


class References:
    """The references of one function, including those of the code nested in it.

    Args:
        function: The function to scan.
        installed_packages: As for `modules.is_user_module`.
        may_import: Whether to import the user modules that `function` would import when called.
        bound_arguments: The known values of parameters, such as those of a `partial`.
    """

    def __init__(
        self,
        function: FunctionType,
        installed_packages: Collection[str],
        may_import: bool,
        bound_arguments: dict[str, Any],
    ) -> None:
        self.globals: list[GlobalReference] = []
        self.whole_modules: list[ModuleType] = []  # Used as values, so any attribute may be read.
        self.packages: set[str] = set()
        self.assigned_globals: set[str] = set()
        self.attribute_names: set[str] = set()
        self.code_objects: list[CodeType] = []
        self.files: set[str] = set()
        self.environment_variables: set[str] = set()
        self._namespace = function.__globals__
        self._installed_packages, self._may_import = installed_packages, may_import
        self._scan_code(function.__code__, get_closure(function) | bound_arguments)

    def _scan_code(self, code: CodeType, variables: dict[str, Any]) -> None:
        self.code_objects.append(code)
        instructions = list_instructions(code)
        stack: list[_Operand] = []  # The top of the value stack, as far as it is known.
        for index, (opname, value, _, _) in enumerate(instructions):
            next_opname = instructions[index + 1].opname if index + 1 < len(instructions) else ""
            if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                stack.append(self._load_global(value, variables))
            elif opname in _VARIABLE_LOADS:
                stack.append(_Operand(variables.get(value, MISSING)))
            elif opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                stack.append(_Operand(value))
            elif opname == "LOAD_ATTR":
                self.attribute_names.add(value)
                stack.append(self._load_attribute(_pop_operands(stack, 1)[0].value, value))
            elif opname == "IMPORT_NAME":
                stack[:] = [_Operand(self._import_module(instructions, index))]
                continue
            elif opname == "IMPORT_FROM":
                stack.append(self._import_attribute(stack[-1].value if stack else MISSING, value))
                continue
            elif opname == "SWAP" and value == 2:
                stack += reversed(_pop_operands(stack, 2))
                continue
            elif opname == "POP_TOP" or opname in _STORES:
                self._store_variable(opname, value, _pop_operands(stack, 1)[0].value, variables)
                continue
            elif opname in ("CALL", "CALL_KW"):
                names = _pop_operands(stack, 1)[0].value if opname == "CALL_KW" else ()
                stack.append(_Operand(self._scan_call(_pop_operands(stack, value + 1), names)))
            elif opname == "BINARY_OP":
                left, right = _pop_operands(stack, 2)
                stack.append(_Operand(self._scan_operator(value, left.value, right.value)))
            elif opname == "CONTAINS_OP":
                left, right = _pop_operands(stack, 2)
                self._scan_operator(_OPERATORS["[]"], right.value, left.value)
                stack.append(_Operand())
            elif opname != "PUSH_NULL":
                stack.clear()
            if stack and self._is_user_module(stack[-1].value) and next_opname != "LOAD_ATTR":
                self.whole_modules.append(stack[-1].value)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                inherited = {
                    name: value
                    for name, value in variables.items()
                    if name not in constant.co_varnames
                }
                self._scan_code(constant, inherited)

    def _is_user_module(self, value: Any) -> bool:
        return issubclass(type(value), ModuleType) and modules.is_user_module(
            value.__name__, self._installed_packages
        )

    def _load_global(self, name: str, variables: dict[str, Any]) -> _Operand:
        self.globals.append(GlobalReference(self._namespace, name, False))
        value = get_global(self._namespace, name)
        if value is MISSING and name in _DYNAMIC_LOOKUPS:
            module = sys.modules.get(self._namespace.get("__name__", ""))
            # A script's functions are pickled with only the globals that they name.
            if module and module.__name__ != "__main__":
                self.whole_modules.append(module)
        if name in self.assigned_globals:
            value = variables.get(name, value)
        return _Operand(value, name)

    def _load_attribute(self, owner: Any, name: str) -> _Operand:
        if owner is MISSING:
            return _Operand(name=name)
        if not self._is_user_module(owner):
            return _Operand(inspect.getattr_static(owner, name, MISSING), name, owner)
        value = get_global(vars(owner), name)
        self.globals.append(GlobalReference(vars(owner), name, True))
        if name == "__dict__" or (value is MISSING and "__getattr__" in vars(owner)):
            self.whole_modules.append(owner)
        return _Operand(value, name, owner)

    def _store_variable(
        self, opname: str, name: str, value: Any, variables: dict[str, Any]
    ) -> None:
        if opname == "STORE_GLOBAL":
            self.assigned_globals.add(name)
        if opname != "POP_TOP" and value is not MISSING:
            if self._is_user_module(previous := variables.get(name)) and previous is not value:
                self.whole_modules.append(variables[name])  # Another branch may use either.
            variables[name] = value

    def _import_module(self, instructions: list[Instruction], index: int) -> Any:
        level, from_names, name = (
            instruction.value for instruction in instructions[index - 2 : index + 1]
        )
        try:
            package = self._namespace.get("__package__")
            name = importlib.util.resolve_name("." * level + name, package)
        except ImportError:
            return MISSING
        module = self._load_module(name)
        return module if from_names else sys.modules.get(modules.get_package(name), MISSING)

    def _import_attribute(self, module: Any, name: str) -> _Operand:
        if self._is_user_module(module) and name not in vars(module) and "__path__" in vars(module):
            self._load_module(f"{module.__name__}.{name}")
        return self._load_attribute(module, name)

    def _load_module(self, name: str) -> Any:
        if not modules.is_user_import(name, self._installed_packages):
            self.packages.add(modules.get_package(name))
        elif self._may_import:
            try:
                return importlib.import_module(name)
            except Exception, SystemExit:  # The function raises it, if it reaches the import.
                return MISSING
        return sys.modules.get(name, MISSING)

    def _scan_call(self, operands: list[_Operand], keyword_names: Any) -> Any:
        """Records what the call reads, and returns its result if that is a known path or module."""
        callee, values = operands[0], [operand.value for operand in operands[1:]]
        first_argument = values[0] if values else MISSING
        if callee.value is os.getenv or (callee.owner is os.environ and callee.name == "get"):
            self._scan_operator(_OPERATORS["[]"], os.environ, first_argument)
        elif (
            callee.value is importlib.import_module
            and len(values) == 1
            and type(first_argument) is str
        ):
            return (
                self._load_module(first_argument) if first_argument[:1].isidentifier() else MISSING
            )
        elif _READ_FUNCTION.fullmatch(callee.name):
            path, options = (
                (callee.owner, values) if _is_path(callee.owner) else (first_argument, values[1:])
            )
            positional = options[: len(options) - len(keyword_names)]
            keywords = dict(
                zip(keyword_names, values[len(values) - len(keyword_names) :], strict=True)
            )
            mode = keywords.get("mode", positional[0] if positional else "r")
            is_read = callee.name != "open" or (type(mode) is str and mode in ("r", "rb", "rt"))
            if _is_path(path) and is_read:
                self.files.add(os.fspath(path))
        elif values and all(map(_is_path, values)) and not keyword_names:
            if callee.value is Path:
                return Path(*values)
            if callee.value is os.path.join or (callee.value is MISSING and callee.name == "str"):
                return os.path.join(*values)
        return MISSING

    def _scan_operator(self, operator: int | None, left: Any, right: Any) -> Any:
        if operator == _OPERATORS["[]"] and type(right) is str:
            if left is os.environ:
                self.environment_variables.add(right)
            elif left is sys.modules:
                return sys.modules.get(right, MISSING) if right != "__main__" else MISSING
            elif type(left) is dict and _is_path(left.get(right)):
                return left[right]
        elif operator == _OPERATORS["/"] and _is_path(left) and _is_path(right):
            return Path(left, right)
        elif operator == _OPERATORS["+"] and type(left) is type(right) is str:
            return left + right
        return MISSING


def _is_path(value: Any) -> bool:
    return issubclass(type(value), str | PurePath)


def _pop_operands(stack: list[_Operand], count: int) -> list[_Operand]:
    return [stack.pop() if stack else _Operand() for _ in range(count)][::-1]
