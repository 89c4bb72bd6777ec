"""The compiled encoder from text to ids. Importing this module imports Numba."""

from collections.abc import Sequence

import numpy as np

from feedline.backends.tokenization.sentencepiece.model import Model
from feedline.backends.tokenization.sentencepiece.normalize import Normalizer
from feedline.backends.tokenization.sentencepiece.segment import Segmenter
from feedline.protocol.columns import Ragged, compute_offsets

_CACHE_ENTRIES = 1 << 17  # 8 MiB. Twice as many were no faster.


class Encoder:
    """Encodes with `model`, and caches the ids of up to `cache_entries` words."""

    def __init__(self, model: Model, cache_entries: int = _CACHE_ENTRIES) -> None:
        self._normalizer = Normalizer(model)
        self._segmenter = Segmenter(model, cache_entries)

    def encode(
        self, texts: list[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> Ragged | None:
        """Returns the int32 ids of each of `texts`, between the ids `before` and `after`.

        None means that the normalizer cannot handle a text, and the caller must use the library.

        Raises:
            UnicodeEncodeError: A text has a lone surrogate.
        """
        encoded = list(map(str.encode, texts))
        offsets = compute_offsets(list(map(len, encoded)))
        utf8 = Ragged(offsets, np.frombuffer(b"".join(encoded), np.uint8))
        if (normalized := self._normalizer.normalize_texts(utf8)) is None:
            return None
        prefix, suffix = np.array(before, np.int32), np.array(after, np.int32)
        return self._segmenter.segment_texts(normalized, prefix, suffix)
