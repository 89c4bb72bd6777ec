"""Batches that cost almost nothing to produce, so that only their transfer is timed."""

import functools

import numpy as np

# By case: a batch's shape and type, and the number of distinct batches.
SHAPES = {"large": ((128, 224, 224, 3), "uint8", 4), "small": ((8, 128), "float32", 4096)}


@functools.cache
def generate_batches(size: str) -> np.ndarray:
    """Returns the batches of the case `size`: random, so that no system can compress them."""
    shape, dtype, count = SHAPES[size]
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(count, *shape), dtype=np.uint8).astype(dtype, copy=False)
