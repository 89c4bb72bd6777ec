"""Seeds the global generators of `random`, NumPy and PyTorch while a block is computed."""

import random
import sys
from contextlib import ExitStack
from typing import Self

import numpy as np

from feedline.common import hashing
from feedline.ordering.windows import BlockId


class GlobalGenerators:
    """A context that seeds the generators from `block`, and restores their state on exit."""

    def __init__(self, block: BlockId) -> None:
        self._block = block
        self._seeded_sequences: set[tuple[str, str]] = set()
        self._torch = sys.modules.get("torch")  # PyTorch datasets use its global generator.

    def __enter__(self) -> Self:
        self._exit_stack = ExitStack()
        self._exit_stack.callback(random.setstate, random.getstate())
        self._exit_stack.callback(np.random.set_state, np.random.get_state())
        if self._torch:
            self._exit_stack.enter_context(self._torch.random.fork_rng(devices=[]))
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def select_sequence(self, salt: str, scope: str) -> None:
        """Seeds the generators for a stage, unless an earlier stage had this `salt` and `scope`.

        In that case the stage continues the current random sequence.
        """
        if (salt, scope) in self._seeded_sequences:
            return
        self._seeded_sequences.add((salt, scope))
        names = (salt, scope) if salt or scope else ()
        seed = hashing.hash_values(self._block.epoch, self._block.index, *names)
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF])
        if self._torch:
            self._torch.default_generator.manual_seed(seed)
