"""Limits numerical libraries to one thread while a user's own process computes blocks.

Compute processes have one thread, and the thread count changes the last bits of a floating-point
sum. The limits are removed between blocks, so the user's own code keeps its threads.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limits PyTorch and the BLAS and OpenMP libraries that are loaded, and restores them after."""
    # A count of 1 may be another thread's limit. To restore it later would make it permanent.
    with ExitStack() as stack:
        # PyTorch has its own count, which it also applies to the BLAS that is linked into it.
        if (torch := sys.modules.get("torch")) and (thread_count := torch.get_num_threads()) > 1:
            stack.callback(torch.set_num_threads, thread_count)
            torch.set_num_threads(1)
        pools = _find_thread_pools(len(sys.modules))
        if paths := [pool.filepath for pool in pools.lib_controllers if pool.num_threads != 1]:
            stack.enter_context(pools.select(filepath=paths).limit(limits=1))
        yield


@lru_cache(maxsize=1)
def _find_thread_pools(module_count: int) -> ThreadpoolController:
    """The search takes milliseconds, so it is repeated only after an import."""
    return ThreadpoolController()
