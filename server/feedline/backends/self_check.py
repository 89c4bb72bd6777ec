"""Decides whether a compiled kernel is used, by comparing it with its reference implementation.

Each kernel has a slower reference, in a library or in NumPy, that gives the same output. So a
worker on which a kernel is broken, by a new Numba for example, still produces the same stream.
"""

import logging
from collections.abc import Callable
from functools import cache, wraps

log = logging.getLogger(__name__)


class SelfCheckError(Exception):
    """A kernel's output differs from that of its reference implementation."""


def run_self_check[Kernel](name: str, load: Callable[[], Kernel]) -> Kernel | None:
    """Returns the kernel from `load`, or logs a warning and returns None if `load` raises.

    Args:
        name: What the warning calls the kernel.
        load: Imports the kernel, and compares it with its reference. It must call the kernel with
            the argument types of real use, because Numba compiles once for each combination.
    """
    try:
        return load()
    except Exception as error:  # Numba, LLVM and a corrupt cache raise errors of many types.
        log.warning(
            "The compiled %s failed its self-check, so a slower implementation with the same "
            "output is used: %r",
            name,
            error,
        )
        return None


def self_checked[Kernel](
    name: str,
) -> Callable[[Callable[[], Kernel]], Callable[[], Kernel | None]]:
    """Returns a decorator that runs a loader through `run_self_check(name, ...)`, only once."""

    def decorate_loader(load: Callable[[], Kernel]) -> Callable[[], Kernel | None]:
        return cache(wraps(load)(lambda: run_self_check(name, load)))

    return decorate_loader
