"""Decorators that compile functions with Numba.

Numba invalidates a cached kernel only when the file that defines it changes. So only a
`linked_kernel` may call another file's kernels, or read its constants.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import xxhash


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Returns `function`, compiled at its first call and cached if a directory is writable.

    Kernels hold the GIL, which is all that protects the tokenizer's word cache from other threads.
    """
    try:
        return cast(Function, numba.njit(cache=True)(function))
    except RuntimeError:
        return cast(Function, numba.njit(function))


def linked_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Returns `function` as a `kernel` that may use any file of its layer, such as `backends`.

    A digest of the layer's source files is part of the name of the kernel's cache entry.
    """
    subpackage_depth = function.__module__.count(".") - 2
    layer_directory = Path(function.__code__.co_filename).parents[subpackage_depth]
    function.__qualname__ += f"_{_digest_sources(layer_directory)}"
    return kernel(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Returns `function` for inlining into kernels.

    It is compiled without reference counting, so it must not allocate arrays.
    """
    options: Any = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, **options)(function)


@cache
def _digest_sources(directory: Path) -> str:
    sources = (path.read_bytes() for path in sorted(directory.rglob("*.py")))
    return xxhash.xxh32_hexdigest(b"".join(sources))
