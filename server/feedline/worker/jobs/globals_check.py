"""Detects a pipeline's function that passes its arguments to row functions through globals.

That function runs in the front process, but compute processes import the module separately. They
would see the globals as they were on import, and so compute different rows.
"""

import sys
from argparse import Namespace
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from feedline.common import lazy_imports
from feedline.core import digesting
from feedline.protocol.code.graph import CodeGraph
from feedline.protocol.code.modules import list_user_modules
from feedline.protocol.errors import PipelineError


class GlobalsSnapshot:
    """The globals of `served_module` and the user's other modules, as they were on import."""

    def __init__(self, served_module: str) -> None:
        modules = {module.__name__: module for module in list_user_modules()}
        self._fingerprints = {
            (module_name, name): _fingerprint_value(value)
            for module_name, module in (
                modules | {served_module: sys.modules[served_module]}
            ).items()
            for name, value in list(vars(module).items())
            if not name.startswith("__") and not lazy_imports.is_lazy(value)
        }

    def verify_globals(self, functions: list[Any]) -> None:
        """Compares the globals that `functions` refer to with the snapshot.

        Raises:
            PipelineError: If one has changed.
        """
        graph, root = CodeGraph.from_functions(functions)
        addresses = [node.address for node in graph.list_reachable([root]) if node.address]
        referenced_keys = {(address.module, *address.path) for address in addresses}
        for module, name in sorted(key for key in self._fingerprints if key in referenced_keys):
            if (
                _fingerprint_value(vars(sys.modules[module]).get(name))
                != self._fingerprints[module, name]
            ):
                raise PipelineError(
                    f"The global {name!r} of {module} was changed while a pipeline was built, but "
                    "the processes that run its row functions do not see that. Give them the "
                    "value with functools.partial, or define them inside the pipeline's function."
                )


def _fingerprint_value(value: Any) -> Any:
    """Returns a digest for data. Other objects may hold caches, so only their identity counts."""
    data_types = (dict, list, set, tuple, str, int, float, SimpleNamespace, Namespace)
    is_data = isinstance(value, data_types) or is_dataclass(type(value))
    return digesting.digest_data(value) if is_data else id(value)
