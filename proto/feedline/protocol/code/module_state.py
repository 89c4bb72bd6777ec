"""Transfers the globals that a trainer has set to its embedded worker.

Functions of importable modules are pickled by name, and the worker imports those modules again. It
would otherwise see their globals and class attributes as they are on import.
"""

import importlib
import io
import pickle
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from feedline.common import serialization
from feedline.protocol.code.graph import Address, CodeGraph, find_value
from feedline.protocol.code.modules import list_packages
from feedline.protocol.code.references import MISSING
from feedline.protocol.errors import PipelineError

# Values are pickled before it is known whether the worker needs them.
_MAX_VALUE_BYTES = 64 << 20

Assignments = dict[Address, bytes]


class ModuleState(NamedTuple):
    """The digest of each definition and variable in a process, and the picklable variables."""

    installed_packages: frozenset[str]
    digests: dict[Address, str]
    pickled_values: Assignments


class _LimitedBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_VALUE_BYTES:
            raise OverflowError
        return super().write(data)


def pickle_with_state(pipeline: Any) -> tuple[bytes, ModuleState]:
    """Returns the pickled `pipeline`, and the state of the modules that its functions refer to."""
    pickler = serialization.Pickler(buffer := io.BytesIO())
    pickler.dump(pipeline)
    return buffer.getvalue(), _capture_state(pickler)


def _capture_state(pickler: serialization.Pickler) -> ModuleState:
    # A module that the trainer has not imported has no state, and may be costly to import.
    graph = CodeGraph(list_packages(pickler.operator_arguments), may_import=False)
    root = graph.add_root(pickler.definitions)
    state = ModuleState(graph.installed_packages, {}, {})
    for address, node in graph.list_imported_nodes(root).items():
        if node.value is MISSING or (digest := graph.hash_local(node)) is None:
            continue
        if not address.is_variable:
            # An import hook, such as pytest's, compiles different bytecode from the worker's.
            if type(getattr(sys.modules[address.module], "__loader__", None)) is SourceFileLoader:
                state.digests[address] = digest
            continue
        try:
            serialization.Pickler(buffer := _LimitedBuffer()).dump(node.value)
            state.pickled_values[address] = buffer.getvalue()
        except Exception:
            if address in graph.assigned_globals:  # The row functions load it on first use.
                continue
        state.digests[address] = digest
    return state


def restore_state(state: ModuleState) -> Assignments:
    """Sets the variables that differ from `state`, and returns those assignments.

    Raises:
        PipelineError: If one differs and was not pickled, or if a function or class differs.
    """
    for module in {address.module for address in state.digests}:
        with suppress(ModuleNotFoundError):  # Its functions were then pickled by value.
            importlib.import_module(module)
    digests = {
        address: digest
        for address, digest in state.digests.items()
        if address.module in sys.modules
    }
    graph = CodeGraph(state.installed_packages, may_import=False)
    assignments = {}
    for address, digest in digests.items():
        if not address.is_variable or graph.hash_local(graph.find_node(address)) == digest:
            continue
        if address not in state.pickled_values:
            raise PipelineError(
                f"The {address.describe()} was changed after its import, and cannot be handed to "
                f"the worker process: it cannot be pickled, or exceeds {_MAX_VALUE_BYTES >> 20} "
                "MiB. Pass its path with functools.partial, and load it in the function."
            )
        assignments[address] = state.pickled_values[address]
    apply_assignments(assignments)
    graph = CodeGraph(state.installed_packages, may_import=False)
    for address, digest in digests.items():
        if not address.is_variable and graph.hash_local(graph.find_node(address)) != digest:
            raise PipelineError(
                f"The {address.describe()} is not what importing {address.module} gives, so the "
                "worker process would run other code than this one. If its file was edited, reload "
                "the module or restart this process."
            )
    return assignments


def apply_assignments(assignments: Assignments) -> None:
    """Imports the module of each address in `assignments`, and sets its variable."""
    for (module, path, _), pickled_value in assignments.items():
        importlib.import_module(module)
        setattr(find_value(module, path[:-1]), path[-1], pickle.loads(pickled_value))
