"""Imports that need one of the package's extras."""

import importlib
from typing import Any


def import_optional(module: str, extra: str, feature: str) -> Any:
    """Imports and returns `module`.

    Raises:
        ModuleNotFoundError: It says that `feature` needs the package's extra `extra`.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            format_install_hint(extra, feature, error.name), name=error.name
        ) from None


def format_install_hint(extra: str, feature: str, missing_module: str | None) -> str:
    """Returns a message that `feature` needs `missing_module`, which `extra` installs."""
    return (
        f"{feature} needs {missing_module}, which is not installed. In a clone of Feedline, run: "
        f'pip install ".[{extra}]"'
    )
