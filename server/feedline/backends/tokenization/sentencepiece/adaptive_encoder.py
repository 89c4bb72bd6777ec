"""Decides when the compiled encoder replaces the library. The ids are the same with either."""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from feedline.backends.self_check import SelfCheckError, run_self_check
from feedline.backends.tokenization.sentencepiece import model
from feedline.protocol.columns import Ragged

if TYPE_CHECKING:
    from feedline.backends.tokenization.sentencepiece.encoder import Encoder

# Compiling takes seconds, which a small job never recovers and a first batch must not wait for.
MIN_CHARACTERS = 32 << 20
MIN_SECONDS = 5.0

_SAMPLE_CHARACTERS = 50_000
_SAMPLE_PIECES = 2000
_EDGE_CASES = ["", " ", " a\t\u3000b\0\x01 ", "e\u0301\ufb01\ufdfa\ufffd\U0010ffff\U0010fffe\u2581"]
# Runs of one character have many paths of equal score, so rounding alone chooses among them.
_TIES = "".join(
    f"{character * length} x{character * length}\n"
    for length in range(1, 24)
    for character in "-=.0a*é日\u2581"
)

log = logging.getLogger(__name__)


class AdaptiveEncoder:
    """Switches to the compiled encoder after enough text and time, if it passes a self-check.

    Args:
        content: The model file.
        library: The SentencePieceProcessor that has loaded `content`.
    """

    def __init__(self, content: bytes, library: Any) -> None:
        self._content, self._library = content, library
        self._character_count = 0
        self._first_call_time: float | None = None
        self._is_decided = False
        self._encoder: Encoder | None = None

    def encode(
        self, texts: list[str], before: Sequence[int] = (), after: Sequence[int] = ()
    ) -> Ragged | None:
        """Returns the int32 ids of each of `texts`, between the ids `before` and `after`.

        None means that the caller must use the library.
        """
        if not self._is_decided:
            self._character_count += sum(map(len, texts))
            if self._should_compile():
                self._is_decided = True
                self._encoder = run_self_check(
                    "SentencePiece encoder", lambda: self._load_encoder(texts)
                )
        return self._encoder.encode(texts, before, after) if self._encoder else None

    def _should_compile(self) -> bool:
        now = time.monotonic()
        if self._first_call_time is None:
            self._first_call_time = now
        elapsed_seconds = now - self._first_call_time
        return self._character_count >= MIN_CHARACTERS and elapsed_seconds >= MIN_SECONDS

    def _load_encoder(self, texts: list[str]) -> Encoder | None:
        try:
            tables = model.read_model(self._content)
        except model.UnsupportedModelError as reason:
            log.info("The sentencepiece library encodes with this model, because %s.", reason)
            return None
        from feedline.backends.tokenization.sentencepiece.encoder import Encoder

        encoder = Encoder(tables)
        for text in _build_check_texts(tables, texts):
            ids = encoder.encode([text])
            if ids is not None and ids.values.tolist() != self._library.encode(text):
                raise SelfCheckError(f"its ids differ from the library's for {text[:40]!r}")
        return encoder


def _build_check_texts(tables: model.Model, texts: list[str]) -> list[str]:
    """Returns texts that expose a release or build of the library whose behavior differs."""
    pieces = list(tables.pieces)[:: len(tables.pieces) // _SAMPLE_PIECES + 1]
    # Symbols alone, inside a word, and in runs past the limit on matches.
    symbols = [b"%b a%bs " % (symbol, symbol) for symbol in tables.symbols[:_SAMPLE_PIECES]]
    symbols += [symbol * 2 * model.MAX_SYMBOL_MATCHES for symbol in sorted(tables.symbols)[:4]]
    # For the normalizer and for unknown characters: the alphabets, and a sample of other scripts.
    code_points = (*range(0x500), *range(0x500, 0xD800, 53), *range(0xF900, 0x20000, 53))
    return [
        *_EDGE_CASES,
        " ".join(texts[:1000])[:_SAMPLE_CHARACTERS].encode(errors="replace").decode(),
        b"".join(pieces).decode(),
        b"".join(symbols).decode(),
        "".join(map(chr, code_points)),
        _TIES * 40,  # Long enough for a unigram model's running score to be reset.
    ]
