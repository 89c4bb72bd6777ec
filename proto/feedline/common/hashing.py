"""The integer hash behind every random choice.

It is written out here because saved states depend on it: NumPy's generators may change their
output between releases, and this must not.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_MASK = 2**64 - 1
_GOLDEN, _MULTIPLIER_1, _MULTIPLIER_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# Below this size a Feistel network has too few bits to look random, and sorting is cheap.
_SORT_BELOW = 4096
# Within these bounds, a lookup table for each round is faster than hashing each value.
_MAX_TABLE_BITS, _MIN_TABLE_LOOKUPS = 26, 128


def hash_values(*parts: int | str) -> int:
    """Returns a 64-bit hash of `parts`. Unlike a sum, it keeps (1, 0) and (0, 1) unrelated."""
    state = 0
    for part in parts:
        value = xxhash.xxh3_64_intdigest(part.encode()) if isinstance(part, str) else int(part)
        state = (state * _MULTIPLIER_1 + value + _GOLDEN) & _MASK
        state = ((state ^ (state >> 30)) * _MULTIPLIER_1) & _MASK
        state = ((state ^ (state >> 27)) * _MULTIPLIER_2) & _MASK
        state ^= state >> 31
    return state


def hash_indices(seed: int, values: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Returns SplitMix64's outputs for `seed` at the indices `values`. Distinct ones differ."""
    state = values.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(seed)
    state = (state ^ (state >> 30)) * np.uint64(_MULTIPLIER_1)
    state = (state ^ (state >> 27)) * np.uint64(_MULTIPLIER_2)
    return state ^ (state >> 31)


def make_permutation(seed: int, size: int) -> Indices:
    """Returns the order of `range(size)` for `seed`. There are no ties, so any sort gives it."""
    return np.argsort(hash_indices(seed, np.arange(size)))


def permute_indices(seed: int, size: int, positions: Indices) -> Indices:
    """Returns the values at `positions` of a permutation of `range(size)` that is never built.

    `seed` selects the permutation.
    """
    if size < _SORT_BELOW:
        return make_permutation(seed, size)[positions]
    bits = (size - 1).bit_length()
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    rounds = _make_rounds(seed, bits, bits <= _MAX_TABLE_BITS and len(values) >= _MIN_TABLE_LOOKUPS)
    while len(outside):  # The network permutes 2**bits values: walk on until inside `size`.
        walked: NDArray[Any] = values[outside]
        for low, mask, mix in rounds:
            walked = mix(walked & mask) ^ (walked >> low)
        values[outside] = walked
        outside = outside[walked >= size]
    return values.astype(np.int64)


@lru_cache(maxsize=32)
def _make_rounds(
    seed: int, bits: int, as_tables: bool
) -> list[tuple[Any, Any, Callable[[Any], Any]]]:
    """For each round of the network, the bits of a value's right part, and what that part adds."""
    rounds, low = [], bits // 2
    for round_index in range(6):
        mix: Any = partial(_mix_bits, hash_values(seed, round_index), bits - low)
        if as_tables:
            mix = mix(np.arange(1 << low, dtype=np.uint64)).__getitem__
        rounds.append((np.uint64(low), np.uint64((1 << low) - 1), mix))
        low = bits - low
    return rounds


def _mix_bits(round_key: int, high: int, right: NDArray[Any]) -> NDArray[Any]:
    return (right << high) | (hash_indices(round_key, right) & ((1 << high) - 1))


def digest_bytes(data: bytes) -> str:
    """Returns the hexadecimal digest that identities and states hold for `data`."""
    return xxhash.xxh3_64_hexdigest(data)
