"""Reads a SentencePiece model file, and decides whether the compiled encoder supports it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.protocol.columns import Array

# The library writes a space as this character. The encoder writes both as one space byte.
_SPACE_MARK = "\u2581"

# After this many matches, the library stops searching for a longer user-defined symbol.
MAX_SYMBOL_MATCHES = 64

_UNKNOWN_PENALTY = np.float32(10)
_SYMBOL_BONUS = 0.1  # A unigram model's score for each byte of a symbol after the first.
# Far from float32's overflow, which the bound on rounding errors does not cover.
_MAX_SCORE = 1e4


class UnsupportedModelError(Exception):
    """The compiled encoder cannot match the library on a model. The message gives the reason."""


@dataclass(frozen=True)
class Model:
    """The tables of a model, as the kernels read them. A symbol is a user-defined piece."""

    pieces: dict[bytes, int]  # The id of each piece that normalized text can match.
    is_bpe: bool
    # By id: what it adds to a path's score, or with BPE its negated rank. The last is padding.
    scores: Array
    is_symbol: Array  # By id, like `scores`. Empty if the model has no symbols.
    symbols: list[bytes]  # As the model file spells them. No normalization rule rewrites them.
    unknown_id: int
    byte_ids: Array  # The id of each byte of an unknown character. Empty without byte fallback.
    rules: Array  # The normalizer's trie. Empty if it has no rules.
    replacements: Array  # The rules' outputs, as NUL-terminated UTF-8.
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool


def read_model(content: bytes) -> Model:
    """Returns the tables of the model file `content`.

    The library must have loaded `content` first, because that validates the file and its trie.

    Raises:
        UnsupportedModelError: The compiled encoder does not support the model.
    """
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    proto, piece_types = messages.ModelProto.FromString(content), messages.ModelProto.SentencePiece
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    is_bpe = trainer.model_type == trainer.BPE
    if not is_bpe and trainer.model_type != trainer.UNIGRAM:
        raise UnsupportedModelError("it is neither a unigram nor a BPE model")
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise UnsupportedModelError("it sets treat_whitespace_as_suffix, or not escape_whitespaces")

    texts = [piece.piece for piece in proto.pieces]
    types = np.array([piece.type for piece in proto.pieces])
    scores = np.array([piece.score for piece in proto.pieces] + [0], np.float32)
    normal_ids = np.flatnonzero(types == piece_types.NORMAL)
    unknown_ids = np.flatnonzero(types == piece_types.UNKNOWN)
    symbol_ids = np.flatnonzero(types == piece_types.USER_DEFINED)
    if is_bpe and piece_types.UNUSED in types:
        raise UnsupportedModelError("it is a BPE model with unused pieces")
    if not all(isinstance(text, str) and "\0" not in text for text in texts):
        raise UnsupportedModelError("it has pieces that are not UTF-8, or that contain NUL")
    if len(unknown_ids) != 1 or not len(normal_ids):
        raise UnsupportedModelError(
            f"it has {len(unknown_ids)} unknown and {len(normal_ids)} normal pieces"
        )
    if not (is_bpe or np.abs(scores).max() <= _MAX_SCORE):
        raise UnsupportedModelError(f"it has scores outside -{_MAX_SCORE:g} to {_MAX_SCORE:g}")

    pieces = {
        texts[piece_id].replace(_SPACE_MARK, " ").encode(): piece_id
        for piece_id in (*normal_ids.tolist(), *symbol_ids.tolist())
        if " " not in texts[piece_id]  # The library's normalized text has no plain spaces.
    }
    symbols = [texts[piece_id].encode() for piece_id in symbol_ids]
    if is_bpe:
        scores = _rank_scores(scores)
    else:
        scores[symbol_ids] = [_SYMBOL_BONUS * (len(symbol) - 1) for symbol in symbols]
    scores[unknown_ids] = scores[normal_ids].min() - _UNKNOWN_PENALTY
    byte_ids = np.zeros(256 if trainer.byte_fallback else 0, np.int32)
    if trainer.byte_fallback:
        if b" " not in pieces:
            raise UnsupportedModelError("it encodes a space with byte fallback")
        for piece_id in np.flatnonzero(types == piece_types.BYTE):
            byte_ids[int(texts[piece_id][1:-1], 16)] = piece_id
        # An unknown character is scored once, so only its first byte counts.
        scores[byte_ids] = scores[unknown_ids]
        scores[byte_ids[0x80:0xC0]] = 0

    return Model(
        pieces,
        is_bpe,
        scores,
        np.isin(np.arange(len(scores) if symbols else 0), symbol_ids),
        symbols,
        int(unknown_ids[0]),
        byte_ids,
        *_split_charsmap(normalizer.precompiled_charsmap),
        add_dummy_prefix=normalizer.add_dummy_prefix,
        remove_extra_whitespaces=normalizer.remove_extra_whitespaces,
    )


def _rank_scores(scores: Array) -> Array:
    """Returns negated ranks. The library compares the bits of scores, so -0 ranks after 0."""
    bits = scores.view(np.int32)
    _, ranks = np.unique(~np.where(bits < 0, bits ^ 0x7FFFFFFF, bits), return_inverse=True)
    return -ranks.astype(np.float32)


def _split_charsmap(charsmap: bytes) -> tuple[Array, Array]:
    """Returns `Model.rules` and `Model.replacements`."""
    trie_end = 4 + int.from_bytes(charsmap[:4], "little")
    try:
        charsmap[trie_end:].decode()
    except UnicodeDecodeError:
        raise UnsupportedModelError("its normalizer writes invalid UTF-8") from None
    rules = np.frombuffer(charsmap[4:trie_end], "<u4").astype(np.uint32)
    return rules, np.frombuffer(charsmap[trie_end:] + b"\0", np.uint8)
