"""Seeds that record whether the user passed them."""

from typing import Any, Self

from feedline.common import hashing
from feedline.common.validation import validate_integer


class DefaultSeed(int):
    """The seed of a call that had no `seed` argument. `call` identifies that call.

    `resolve_randomness` replaces it by a builtin int before a pipeline is compiled.
    """

    call: object

    def __new__(cls, value: int = 0, call: object = None) -> Self:
        seed = super().__new__(cls, value)
        seed.call = object() if call is None else call
        return seed


def validate_seed(seed: Any) -> int:
    """Returns the `seed` argument of one call as an int. None becomes a new DefaultSeed.

    Raises:
        TypeError: `seed` is neither None nor an integer.
    """
    if isinstance(seed, DefaultSeed):
        return seed
    return DefaultSeed() if seed is None else validate_integer("seed", seed)


def derive_seed(seed: int, *parts: int | str) -> int:
    """Returns a hash of `seed` and `parts`, as a seed that belongs to the same call."""
    value = hashing.hash_values(seed, *parts)
    return DefaultSeed(value, seed.call) if isinstance(seed, DefaultSeed) else value
