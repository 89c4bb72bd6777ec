"""The pipelines that a worker was started with. It serves no others."""

import importlib
import inspect
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from feedline.common import lazy_imports
from feedline.core.tracebacks import format_user_traceback
from feedline.pipeline import Pipeline
from feedline.protocol.code.module_state import Assignments
from feedline.protocol.errors import PipelineError
from feedline.worker.jobs import arguments
from feedline.worker.jobs.globals_check import GlobalsSnapshot

_SERVING_HINT = (
    "Annotate a function with `-> fp.Pipeline`, and list it in `__all__` if it is imported."
)


@dataclass(frozen=True)
class Catalog:
    """The functions that build a worker's pipelines.

    Attributes:
        functions: The functions, by pipeline name.
        module: The module that compute processes import at startup, if any.
        globals_snapshot: The user's globals as they were after that module's import.
        assignments: The variables that compute processes must set in the modules they import.
    """

    functions: dict[str, Callable[..., Pipeline]]
    module: str | None = None
    globals_snapshot: GlobalsSnapshot | None = None
    assignments: Assignments = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Catalog:
        """Imports the file at `path`, and returns a catalog of its functions that return Pipeline.

        Raises:
            PipelineError: If the file cannot be imported, or has no such function.
        """
        path = path.absolute()
        module = _import_file(path)
        exported_names = getattr(module, "__all__", ())
        attributes = {
            name: lazy_imports.resolve_lazy_import(value) if name in exported_names else value
            for name, value in vars(module).copy().items()
        }
        functions = {
            name: value
            for name, value in attributes.items()
            if not name.startswith("_") and _returns_pipeline(value)
            if name in exported_names or not _is_imported(value, module)
        }
        if not functions:
            raise PipelineError(f"{path} has no pipeline to serve. {_SERVING_HINT}")
        return cls(functions, path.stem, GlobalsSnapshot(path.stem))

    def build_pipeline(self, name: str, args: str) -> Pipeline:
        """Returns the pipeline that the function `name` builds from the JSON object `args`.

        Raises:
            PipelineError: If `name` is unknown, `args` does not match the function's signature, or
                the function fails or returns no Pipeline.
        """
        if name not in self.functions:
            known_names = sorted(self.functions)
            raise PipelineError(
                f"There is no pipeline {name[:100]!r}, only {known_names}. {_SERVING_HINT}"
            )
        function = self.functions[name]
        keywords = arguments.validate_arguments(name, function, args)
        try:
            pipeline = function(**keywords)
        except PipelineError:
            raise
        except Exception as error:
            raise PipelineError(
                f"{name}() failed: {error}{format_user_traceback(error)}"
            ) from error
        if not isinstance(pipeline, Pipeline):
            raise PipelineError(f"{name}() returned a {type(pipeline).__name__}, not a Pipeline.")
        return pipeline


def _returns_pipeline(value: Any) -> bool:
    if not inspect.isfunction(value) or inspect.unwrap(value).__module__.startswith("feedline."):
        return False
    # An annotation may name a TYPE_CHECKING import.
    annotation = get_annotations(value, format=Format.FORWARDREF).get("return")
    text = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else annotation
    return annotation is Pipeline or (isinstance(text, str) and text.split(".")[-1] == "Pipeline")


def _is_imported(function: Any, module: ModuleType) -> bool:
    """Imported functions are not served by default: a helper might let clients read any path."""
    defining_module = sys.modules.get(function.__module__)
    return (
        defining_module is not module
        and getattr(defining_module, function.__name__, None) is function
    )


def _import_file(path: Path) -> ModuleType:
    if path.suffix != ".py" or "." in path.stem:
        raise PipelineError(f"{path} cannot be imported. Name it NAME.py, with no other dot.")
    sys.path.insert(0, str(path.parent))
    try:
        module = importlib.import_module(path.stem)
    except Exception as error:
        raise PipelineError(f"{path} cannot be imported.{format_user_traceback(error)}") from error
    except SystemExit:
        raise PipelineError(
            f"{path} exits when it is imported. Put what it does as a script, such as parsing "
            'flags, under `if __name__ == "__main__":`.'
        ) from None
    if Path(getattr(module, "__file__", None) or "") != path:
        raise PipelineError(f"Another module is named {path.stem!r}. Rename {path}.")
    return module
