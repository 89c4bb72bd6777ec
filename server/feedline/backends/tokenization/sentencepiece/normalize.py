"""SentencePiece's normalizer: applies the model's longest matching rule, and collapses spaces.

A user-defined symbol takes precedence over all rules, and is copied unchanged.

The rules are a darts-clone trie of 32-bit units. Bits 0-7 and 31 of a unit are the byte that leads
to it, bit 8 says that a rule ends there, and the other bits locate its children.
"""

import numpy as np

from feedline.backends.tokenization.sentencepiece import trie
from feedline.backends.tokenization.sentencepiece.model import MAX_SYMBOL_MATCHES, Model
from feedline.core.jit import inlined, kernel, linked_kernel
from feedline.protocol.columns import Array, Ragged, compute_offsets

_SPACE = 0x20
_LABEL_MASK = 0x800000FF
_MAX_RULE_MATCHES = 32  # After this many, the library stops searching for a longer rule.
# Few characters grow more than threefold, and pages that are never written use no memory.
_GROWTH_FACTOR, _EXTRA_BYTES = 3, 4096


class Normalizer:
    """Normalizes text by the rules and symbols of `model`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._ascii_map = np.array([_map_ascii(model, byte) for byte in range(128)], np.uint8)
        self._ascii_map[[symbol[0] for symbol in model.symbols if symbol[0] < 128]] = 0
        # The symbols precede the rules' replacements. A symbol's id in its trie is its offset.
        offsets = compute_offsets([len(symbol) + 1 for symbol in model.symbols])
        *symbol_offsets, self._rule_offset = offsets.tolist()
        symbol_bytes = np.frombuffer(b"\0".join([*model.symbols, b""]), np.uint8)
        self._replacements = np.concatenate([symbol_bytes, model.replacements])
        self._symbols = trie.build_trie(
            dict(zip(model.symbols, symbol_offsets, strict=True)), np.zeros(self._rule_offset + 1)
        )

    def normalize_texts(self, texts: Ragged) -> Ragged | None:
        """Returns the UTF-8 `texts` normalized.

        None means that the output does not fit its buffer, or that a rule splits a character.
        """
        model = self._model
        out = np.empty(_GROWTH_FACTOR * len(texts.values) + len(texts) + _EXTRA_BYTES, np.uint8)
        offsets = np.zeros_like(texts.offsets)
        tables = self._ascii_map, self._symbols, model.rules, self._replacements, self._rule_offset
        flags = model.add_dummy_prefix, model.remove_extra_whitespaces
        is_complete = _normalize_rows(texts.values, texts.offsets, *tables, *flags, out, offsets)
        return Ragged(offsets, out[: offsets[-1]]) if is_complete else None


def _map_ascii(model: Model, byte: int) -> int:
    """Returns the single byte that `byte` becomes whichever ASCII byte follows it, or else 0."""
    rules = model.rules
    if not len(rules):
        return byte
    node = _get_child_offset(int(rules[0])) ^ byte
    unit = int(rules[node])
    if unit & _LABEL_MASK != byte:
        return byte
    node ^= _get_child_offset(unit)
    next_bytes = np.arange(128)
    if (rules[node ^ next_bytes] & _LABEL_MASK == next_bytes).any():
        return 0
    if not unit & 0x100:
        return byte
    replacement = model.replacements[int(rules[node]) & 0x7FFFFFFF :][:2].tolist()
    return replacement[0] if replacement[1:] == [0] and replacement[0] < 128 else 0


@kernel
def _get_child_offset(unit: int) -> int:
    return (unit >> 10) << ((unit & 0x200) >> 6)


@kernel
def _is_space_mark(text: Array, offset: int) -> bool:
    """U+2581 in the text matches pieces as a space does, but is never collapsed."""
    return text[offset] == 0xE2 and text[offset + 1] == 0x96 and text[offset + 2] == 0x81


@inlined
def _match_symbol(symbols: Array, text: Array, start: int, end: int) -> tuple[int, int]:
    """Returns the length of the longest symbol at `start`, or 0, and its id."""
    node = length = symbol_id = match_count = 0
    for index in range(start, end):
        node = trie.find_child(symbols, node, text[index])
        if node < 0 or match_count == MAX_SYMBOL_MATCHES:
            break
        if symbols[node]["id"] >= 0:
            length, symbol_id = index + 1 - start, symbols[node]["id"]
            match_count += 1
    return length, symbol_id


@linked_kernel
def _normalize_rows(
    text: Array,
    offsets: Array,
    ascii_map: Array,
    symbols: Array,
    rules: Array,
    replacements: Array,
    rule_offset: int,
    add_dummy_prefix: bool,
    collapse_spaces: bool,
    out: Array,
    out_offsets: Array,
) -> bool:
    unsigned = np.uint64  # An unsigned index avoids Numba's test for a negative one.
    size = 0
    for row in range(len(offsets) - 1):
        offset, end, row_start = offsets[row], offsets[row + 1], size
        if add_dummy_prefix and offset < end:
            out[size] = _SPACE
            size += 1
        skip_space = collapse_spaces
        while offset < end:
            while offset + 1 < end and (text[unsigned(offset)] | text[unsigned(offset + 1)]) < 0x80:
                byte = ascii_map[text[unsigned(offset)]]
                if byte == 0:
                    break
                out[unsigned(size)] = byte
                is_space = byte == _SPACE
                size += 1 - (is_space & skip_space)
                skip_space = is_space & collapse_spaces
                offset += 1

            # `source` is the offset of the match's replacement in `replacements`.
            match_length, source = _match_symbol(symbols, text, offset, end)
            if len(rules) and not match_length:
                node, match_count = _get_child_offset(rules[0]), 0
                for index in range(offset, end):
                    label = text[unsigned(index)]
                    node ^= label
                    unit = rules[unsigned(node)]
                    if unit & _LABEL_MASK != label or match_count == _MAX_RULE_MATCHES:
                        break
                    node ^= _get_child_offset(unit)
                    if unit & 0x100:
                        match_length = index + 1 - offset
                        source = rule_offset + (rules[unsigned(node)] & 0x7FFFFFFF)
                        match_count += 1

            if match_length:
                offset += match_length
                if source >= len(replacements) - 1 or replacements[source] & 0xC0 == 0x80:
                    return False
                if offset < end and text[offset] & 0xC0 == 0x80:
                    return False
                while skip_space and replacements[source] == _SPACE:
                    source += 1
                # The remaining text must still fit, with a dummy prefix for each row.
                max_size = len(out) - (len(text) - offset) - len(offsets)
                while replacements[source]:
                    if size >= max_size:
                        return False
                    is_mark = _is_space_mark(replacements, source)
                    out[size] = _SPACE if is_mark else replacements[source]
                    skip_space = collapse_spaces and replacements[source] == _SPACE
                    size += 1
                    source += 3 if is_mark else 1
                continue

            byte = text[unsigned(offset)]
            if _is_space_mark(text, offset):
                out[size] = _SPACE
                size += 1
                offset += 3
            elif byte == _SPACE and skip_space:
                offset += 1
            else:
                for _ in range(trie.get_character_length(byte)):
                    out[unsigned(size)] = text[unsigned(offset)]
                    size += 1
                    offset += 1
            skip_space = collapse_spaces and byte == _SPACE

        while collapse_spaces and size > row_start and out[size - 1] == _SPACE:
            size -= 1
        out_offsets[row + 1] = size
    return True
