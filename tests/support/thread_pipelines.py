"""Pipelines whose rows show the thread counts with which they were computed."""

import os

import numpy as np
import threadpoolctl

from feedline import pipeline as fp


def get_thread_count(_=None):
    return max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)


def describe_process(index):
    # The last bits of a product of this size depend on the BLAS thread count.
    values = np.random.default_rng(index).random((537, 201), np.float32)
    return {
        "thread_count": get_thread_count(),
        "jax_platforms": os.environ["JAX_PLATFORMS"],
        "product": (values @ values[:80].T).sum(axis=0),
    }


def described() -> fp.Pipeline:
    return fp.range(4).map(describe_process)
