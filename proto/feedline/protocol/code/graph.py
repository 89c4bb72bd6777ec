"""The graph of everything that a pipeline's functions refer to, and its digests.

Nodes are user functions, classes and modules, and the variables in them: globals and attributes.
A node's own digest covers its bytecode or value, and its edges lead to the definitions in those.
Comments, docstrings, line numbers, directories and unrelated code do not affect it.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from feedline.common.hashing import digest_bytes
from feedline.protocol.code import modules
from feedline.protocol.code.files import hash_file
from feedline.protocol.code.references import MISSING, References, get_closure, get_global
from feedline.protocol.code.values import ValueHasher

# Python and its class builders derive these from the rest, or use them as caches.
_DERIVED_ATTRIBUTES = {
    *("__doc__", "__module__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__"),
    *("__dict__", "__weakref__", "__signature__", "__abstractmethods__", "_abc_impl"),
    *("__orig_bases__", "__parameters__", "__type_params__", "__dataclass_params__"),
    *("_value2member_map_", "_hashable_values_", "__protocol_attrs__", "__attrs_attrs__"),
    *("__attrs_props__", "__class_vars__", "__private_attributes__", "__warningregistry__"),
}
_MODULE_METADATA = {
    *("__name__", "__doc__", "__package__", "__loader__", "__spec__", "__path__", "__file__"),
    *("__cached__", "__builtins__", "__conditional_annotations__", *_DERIVED_ATTRIBUTES),
}
# They enter the digest only for code that reads an attribute of that name.
_INTROSPECTED_ATTRIBUTES = ("__name__", "__qualname__", "__doc__")

CodeLocation = tuple[str, int]  # A code object's file name and first line.


class Address(NamedTuple):
    """The location at which another process that imports `module` finds a node."""

    module: str
    path: tuple[str, ...]
    is_variable: bool  # Otherwise it is the function or class that is defined there.

    def describe(self) -> str:
        """Returns the address as text for error messages."""
        kind = "global" if len(self.path) == 1 else "attribute"
        return (
            f"{kind if self.is_variable else 'definition'} {'.'.join(self.path)!r} of {self.module}"
        )


@dataclass(eq=False)
class Node:
    """A definition or a variable. `digest` covers `value` only, not the targets of `edges`."""

    value: Any
    address: Address | None = None
    variable_name: str | None = None  # None for a definition, and for the root.
    root_directory: str | None = None
    digest: str = ""  # Empty until the node is expanded.
    edges: list[Node] = field(default_factory=list)
    is_process_specific: bool = False


class CodeGraph:
    """Expands nodes on demand, and collects the packages, files and variables that they use.

    Args:
        installed_packages: As for `modules.is_user_module`.
        may_import: Whether to import the user modules that functions import when called.
    """

    def __init__(self, installed_packages: Collection[str], may_import: bool = True) -> None:
        self.installed_packages = frozenset(installed_packages)
        self.packages: set[str] = set()
        self.locations: set[CodeLocation] = set()
        self.files: set[tuple[CodeLocation, str]] = set()
        self.environment_variables: set[tuple[CodeLocation, str]] = set()
        self.assigned_globals: set[Address] = set()
        self.cached_functions: list[Any] = []
        self.opaque_values: list[str] = []  # Descriptions of the values that no digest covers.
        self.root_directories: set[str] = set()  # Those that were left out of digests.
        self._may_import = may_import
        self._attribute_names: set[str] = set()
        self._nodes: dict[tuple[int, str | None], Node] = {}
        self._shared_nodes: set[Node] = set()
        self._bound_arguments: dict[FunctionType, dict[str, Any]] = {}

    @classmethod
    def from_functions(cls, functions: list[Any]) -> tuple[CodeGraph, Node]:
        """Returns the fully expanded graph of a pipeline's `functions`, and its root."""
        graph = cls(modules.list_packages(functions))
        return graph, graph.add_root(functions)

    def add_root(self, values: list[Any]) -> Node:
        """Returns a node with an edge to each of `values`, and expands all reachable nodes."""
        edges = [Node(value, root_directory=self._bind_arguments(value)) for value in values]
        self.list_reachable([root := Node(None, digest="root", edges=edges)])
        return root

    def list_reachable(
        self, starts: Iterable[Node], stops_at_addresses: bool = False
    ) -> list[Node]:
        """Expands and returns `starts` and the nodes reachable from them, breadth first.

        With `stops_at_addresses`, edges to nodes that have an address are not followed.
        """
        nodes = list(dict.fromkeys(starts))
        seen = set(nodes)
        for node in nodes:
            self._expand(node)
            for target in node.edges:
                if target not in seen and not (stops_at_addresses and target.address):
                    seen.add(target)
                    nodes.append(target)
        return nodes

    def hash_reachable(self, root: Node) -> str:
        """Returns a digest of everything that `root` refers to, transitively."""
        nodes = self.list_reachable([root])
        names = [name for name in _INTROSPECTED_ATTRIBUTES if name in self._attribute_names]
        digests = {node: node.digest for node in nodes}
        for node in nodes:
            if names and node.variable_name is None and isinstance(node.value, FunctionType | type):
                digests[node] += repr([getattr(node.value, name) for name in names])
        return _combine_digests(root, digests)

    def hash_local(self, start: Node) -> str | None:
        """Returns a digest of `start` up to other addresses, or None if it is process-specific."""
        nodes = self.list_reachable([start], stops_at_addresses=True)
        if any(node.is_process_specific for node in nodes):
            return None
        return _combine_digests(start, {node: node.digest for node in nodes})

    def list_imported_nodes(self, root: Node) -> dict[Address, Node]:
        """Returns the nodes that another process gets by import, not from a pickle of `root`."""
        starts = [
            node
            for node in self.list_reachable([root])
            if node in self._shared_nodes or (node.address and node.variable_name is None)
        ]
        return {node.address: node for node in self.list_reachable(starts) if node.address}

    def find_node(self, address: Address) -> Node:
        """Returns the node at `address` in this process. Its module must have been imported."""
        if not address.is_variable:
            value = find_value(address.module, address.path)
            is_definition = isinstance(value, FunctionType | type)
            return self._get_definition(value) if is_definition else Node(MISSING)
        owner = find_value(address.module, address.path[:-1])
        if isinstance(owner, ModuleType):
            return self._get_global(vars(owner), address.path[-1])
        return Node(MISSING) if owner is MISSING else self._get_attribute(owner, address.path[-1])

    def _bind_arguments(self, function: Any) -> str | None:
        """Records the arguments that `function` binds, and returns its root directory."""
        arguments: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        if isinstance(function, functools.partial):
            function, arguments, keywords = function.func, function.args, function.keywords
        if isinstance(function, MethodType):
            function = function.__self__
        if isinstance(function, FunctionType):
            methods = [function]
        else:
            members = [item for kind in type(function).__mro__ for item in vars(kind).values()]
            methods = [member for member in members if isinstance(member, FunctionType)]
            arguments, keywords = (function,), {}
        for method in methods:
            bound = dict(zip(method.__code__.co_varnames, arguments, strict=False)) | keywords
            self._bound_arguments.setdefault(method, bound)
        return modules.get_relocatable_root(methods[0].__globals__) if methods else None

    def _get_definition(self, value: ModuleType | FunctionType | type) -> Node:
        if (key := (id(value), None)) not in self._nodes:
            root_directory = modules.get_relocatable_root(_get_namespace(value))
            self._nodes[key] = Node(value, _get_address(value), None, root_directory)
        return self._nodes[key]

    def _get_global(self, namespace: dict[str, Any], name: str) -> Node:
        if (key := (id(namespace), name)) not in self._nodes:
            module_name = str(namespace.get("__name__"))
            module = sys.modules.get(module_name)
            is_imported = module_name != "__main__" and getattr(module, "__dict__", 0) is namespace
            address = Address(module_name, (name,), True) if is_imported else None
            value = None if name == "__name__" else get_global(namespace, name)
            self._nodes[key] = Node(value, address, name, modules.get_relocatable_root(namespace))
        return self._nodes[key]

    def _get_attribute(self, owner: Any, name: str) -> Node:
        if (key := (id(owner), name)) not in self._nodes:
            parent, value = self._get_definition(owner), vars(owner).get(name, MISSING)
            if name == "__dataclass_fields__" and dataclasses.is_dataclass(owner):
                value = [(item.name, item.metadata) for item in dataclasses.fields(owner)]
            address = parent.address and Address(
                parent.address[0], (*parent.address[1], name), True
            )
            self._nodes[key] = Node(value, address, name, parent.root_directory)
        return self._nodes[key]

    def _expand(self, node: Node) -> None:
        if node.digest:
            return
        value, is_variable = node.value, node.variable_name is not None
        hasher = ValueHasher(self.installed_packages, node.root_directory, not is_variable)
        if is_variable and issubclass(type(value), ModuleType) and hasher.is_user_definition(value):
            # Each use of it has an edge to what it reads.
            parts: list[Any] = [node.variable_name, "module"]
        elif self._nodes.get((id(value), None)) is not node:
            parts = [node.variable_name, value]
        elif isinstance(value, FunctionType):
            parts = self._expand_function(node, value, hasher)
        elif isinstance(value, type):
            parts = [value.__name__, value.__bases__, type(value)]
            node.edges += self._list_attributes(value)
        else:
            parts = self._expand_module(node, value)
        node.digest = hasher.hash(parts)
        node.edges += map(self._get_definition, hasher.definitions)
        node.is_process_specific = hasher.is_process_specific
        self.packages |= hasher.packages
        self.cached_functions += hasher.cached_functions
        for kind in hasher.opaque_types:
            owner_name = node.variable_name or getattr(
                value, "__qualname__", type(value).__qualname__
            )
            self.opaque_values.append(f"a {kind} in {owner_name!r}")
        if hasher.has_relative_path and node.root_directory:
            self.root_directories.add(node.root_directory)

    def _expand_function(
        self, node: Node, function: FunctionType, hasher: ValueHasher
    ) -> list[Any]:
        code = function.__code__
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]),
            reversed(function.__defaults__ or ()),
            strict=False,
        )
        arguments = dict(defaults) | (function.__kwdefaults__ or {})
        arguments |= self._bound_arguments.get(function, {})
        # Only paths are looked for in arguments. The edges must not depend on the caller.
        references = References(function, self.installed_packages, self._may_import, {})
        bound_references = (
            References(function, self.installed_packages, False, arguments)
            if arguments
            else references
        )
        for namespace, name, is_attribute in references.globals:
            target = self._get_global(namespace, name)
            if not is_attribute and name in references.assigned_globals and target.address:
                self.assigned_globals.add(target.address)
            if is_attribute:
                self._shared_nodes.add(target)
            node.edges.append(target)
        node.edges += map(self._get_definition, references.whole_modules)
        node.edges += self._list_attributes(function)
        location = (code.co_filename, code.co_firstlineno)
        self.packages |= references.packages
        self.locations |= {
            (nested.co_filename, nested.co_firstlineno) for nested in references.code_objects
        }
        self.files |= {(location, path) for path in bound_references.files}
        self.environment_variables |= {
            (location, name) for name in bound_references.environment_variables
        }
        self._attribute_names |= references.attribute_names
        closure = [
            "module" if inspect.ismodule(value) and hasher.is_user_definition(value) else value
            for value in get_closure(function).values()
        ]
        return [code, function.__defaults__, function.__kwdefaults__, closure]

    def _expand_module(self, node: Node, module: ModuleType) -> list[Any]:
        names = sorted(vars(module).keys() - _MODULE_METADATA)
        variables = [self._get_global(vars(module), name) for name in names]
        self._shared_nodes.update(variables)
        node.edges += self._append_module_nodes(variables)
        path = vars(module).get("__file__") or ".py"
        return ["module", None if path.endswith(".py") else hash_file(path)]

    def _list_attributes(self, owner: FunctionType | type) -> list[Node]:
        names = sorted(vars(owner).keys() - _DERIVED_ATTRIBUTES)
        return self._append_module_nodes(
            [
                self._get_attribute(owner, name)
                for name in names
                if not name.startswith("__pydantic_")
            ]
        )

    def _append_module_nodes(self, variables: list[Node]) -> list[Node]:
        """Appends the user modules in `variables`, whose uses no bytecode scan can follow."""
        referenced_modules = [
            variable.value for variable in variables if issubclass(type(variable.value), ModuleType)
        ]
        return variables + [
            self._get_definition(module)
            for module in referenced_modules
            if modules.is_user_module(module.__name__, self.installed_packages)
        ]


def find_value(module: str, path: Iterable[str]) -> Any:
    """Returns the value at `path` in the imported `module`, or MISSING. It runs no descriptor."""
    value = sys.modules.get(module, MISSING)
    for name in path:
        value = get_global(getattr(value, "__dict__", {}), name)
    return value


def _get_address(value: ModuleType | FunctionType | type) -> Address | None:
    if isinstance(value, ModuleType) or value.__module__ == "__main__":
        return None
    path = tuple(value.__qualname__.split("."))
    resolved = find_value(value.__module__, path)
    return Address(value.__module__, path, False) if resolved is value else None


def _get_namespace(value: ModuleType | FunctionType | type) -> dict[str, Any]:
    if isinstance(value, FunctionType):
        return value.__globals__
    return getattr(sys.modules.get(modules.get_module_name(value)), "__dict__", {})


def _combine_digests(start: Node, digests: dict[Node, str]) -> str:
    """Folds each node's targets into its digest, until that distinguishes no more nodes.

    The result does not depend on whether equal nodes are one object or several, which pickling
    changes. A target that is not in `digests` is identified by its address.
    """
    distinct_count = 0
    while distinct_count < (distinct_count := len({*digests.values()})):
        digests = {
            node: digest_bytes(
                repr(
                    [digest, *(digests.get(target, target.address) for target in node.edges)]
                ).encode()
            )
            for node, digest in digests.items()
        }
    return digest_bytes(repr([digests[start], sorted({*digests.values()})]).encode())
