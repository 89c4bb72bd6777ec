"""Segments normalized text into ids, with a cache of words.

Text is split into *words* at boundaries that no piece can span, so each is encoded independently.
With a unigram model, a word affects the next through the running score. That score is reproduced
bit for bit, and a cache entry is used only below its score limit, so ids never depend on the cache.
"""

import numpy as np

from feedline.backends.tokenization.sentencepiece import bpe, trie, unigram
from feedline.backends.tokenization.sentencepiece.model import Model
from feedline.core.jit import linked_kernel
from feedline.protocol.columns import Array, Ragged

_KEY_BYTES, _MAX_IDS = 24, 8
# One CPU cache line. The key is the word, padded with 0xFF, which UTF-8 never contains.
_ENTRY = np.dtype(
    [(f"key{index}", "u8") for index in range(3)]
    + [("score_limit", "f4"), ("count", "i4"), ("ids", "u4", _MAX_IDS)],
    align=True,
)
_PADDING = np.array(
    [[0] * length + [0xFF] * (_KEY_BYTES - length) for length in range(_KEY_BYTES + 1)], np.uint8
).view(np.uint64)
_HASH_FACTORS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)))


class Segmenter:
    """Segments with `model`, and keeps a direct-mapped cache of `cache_entries` words."""

    def __init__(self, model: Model, cache_entries: int) -> None:
        self._model = model
        self._nodes = trie.build_trie(model.pieces, model.scores)
        self._is_boundary = trie.build_boundary_table(model.pieces)
        # A BPE model's scores only rank its pieces, so its running score stays 0.
        self._scores = np.zeros_like(model.scores) if model.is_bpe else model.scores
        self._max_score = float(np.abs(model.scores).max())
        memory = np.zeros((cache_entries + 1) * _ENTRY.itemsize, np.uint8)
        aligned = memory[-memory.ctypes.data % _ENTRY.itemsize :]
        self._cache = aligned[: cache_entries * _ENTRY.itemsize].view(_ENTRY)

    def segment_texts(self, texts: Ragged, before: Array, after: Array) -> Ragged:
        """Returns the ids of each of the normalized `texts`, between `before` and `after`."""
        model, size = self._model, len(texts.values)
        text = np.concatenate([texts.values, np.zeros(_KEY_BYTES, np.uint8)])
        # Views of the 2 and the 8 bytes that start at each byte.
        text_u16 = np.ndarray(size, "<u2", text.data, strides=(1,))
        text_u64 = np.ndarray(len(text) - 7, np.uint64, text.data, strides=(1,))
        max_length = int(texts.lengths.max(initial=0))
        word_ends = np.empty(max_length + 1, np.int64)
        paths = None if model.is_bpe else np.empty(max_length + 1, unigram.PATH)
        spans = np.empty(max_length, bpe.SPAN) if model.is_bpe else None
        heap = np.empty(bpe.CANDIDATES_PER_BYTE * max_length if model.is_bpe else 0, np.int64)
        out = np.empty(size + len(texts) * (len(before) + len(after)) + _MAX_IDS, np.int32)
        offsets = np.zeros_like(texts.offsets)
        _segment_rows(
            text,
            text_u16,
            text_u64,
            texts.offsets,
            before,
            after,
            self._is_boundary,
            self._nodes,
            self._scores,
            model.unknown_id,
            model.byte_ids,
            self._max_score,
            model.is_symbol,
            self._cache,
            word_ends,
            heap,
            out,
            offsets,
            paths=paths,
            spans=spans,
        )
        out.resize(offsets[-1], refcheck=False)
        return Ragged(offsets, out)


@linked_kernel
def _segment_rows(
    text: Array,
    text_u16: Array,
    text_u64: Array,
    offsets: Array,
    before: Array,
    after: Array,
    is_boundary: Array,
    nodes: Array,
    scores: Array,
    unknown_id: int,
    byte_ids: Array,
    max_score: float,
    is_symbol: Array,
    cache: Array,
    word_ends: Array,
    heap: Array,
    out: Array,
    out_offsets: Array,
    paths: Array | None,  # Numba compiles only the code for the one of these two that is not None.
    spans: Array | None,
) -> None:
    unsigned = np.uint64  # An unsigned index avoids Numba's test for a negative one.
    size = 0
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        # Finding all boundaries first, without a branch, lets the CPU overlap the cache lookups.
        word_count = 0
        for index in range(start + 1, end):
            word_ends[unsigned(word_count)] = index
            word_count += is_boundary[text_u16[unsigned(index - 1)]]
        word_ends[word_count] = end
        word_count += end > start

        for index in range(len(before)):
            out[size + index] = before[index]
        ids_start = size = size + len(before)
        score = np.float32(0)
        for word_index in range(word_count):
            stop = word_ends[unsigned(word_index)]
            length = stop - start
            key_length = unsigned(min(length, _KEY_BYTES))
            key0 = text_u64[unsigned(start)] | _PADDING[key_length, 0]
            key1 = text_u64[unsigned(start + 8)] | _PADDING[key_length, 1]
            key2 = text_u64[unsigned(start + 16)] | _PADDING[key_length, 2]
            key_hash = key0 * _HASH_FACTORS[0] + key1 * _HASH_FACTORS[1] + key2 * _HASH_FACTORS[2]
            entry = cache[((key_hash >> unsigned(32)) * unsigned(len(cache))) >> unsigned(32)]
            is_hit = (entry["key0"] == key0) & (entry["key1"] == key1) & (entry["key2"] == key2)
            if is_hit & (length <= _KEY_BYTES) & (abs(score) < entry["score_limit"]):
                # Most words fit in three ids, and copying padding is cheaper than a branch.
                for index in range(3):
                    out[unsigned(size + index)] = entry["ids"][index]
                    score += scores[entry["ids"][index]]
                for index in range(3, entry["count"]):
                    out[unsigned(size + index)] = entry["ids"][index]
                    score += scores[entry["ids"][index]]
                size += entry["count"]
            else:
                count, limit = 0, np.inf
                if spans is not None:
                    word = text[start:stop]
                    bpe.merge_spans(word, nodes, is_symbol, spans, heap)
                    count = bpe.write_ids(word, nodes, spans, unknown_id, byte_ids, out, size)
                if paths is not None:
                    unigram.search_paths(
                        text, start, length, score, nodes, unknown_id, scores[unknown_id], paths
                    )
                    count, margin = unigram.write_best_path(
                        text, start, length, paths, unknown_id, byte_ids, out, size
                    )
                    magnitude = abs(float(score))
                    limit = unigram.compute_score_limit(margin, magnitude, length, max_score)
                    score = paths[length]["best"]
                if length <= _KEY_BYTES and count <= _MAX_IDS:
                    if limit > (entry["score_limit"] if is_hit else 0):
                        entry["key0"], entry["key1"], entry["key2"] = key0, key1, key2
                        entry["score_limit"], entry["count"] = limit, count
                        padding_id = len(scores) - 1
                        for index in range(_MAX_IDS):
                            entry["ids"][index] = out[size + index] if index < count else padding_id
                size += count
            start = stop

        # Collapses each run of unknown ids to one.
        ids_end, size, previous_id = size, ids_start, -1
        for index in range(ids_start, ids_end):
            out[unsigned(size)] = piece_id = out[unsigned(index)]
            size += (piece_id != unknown_id) | (previous_id != unknown_id)
            previous_id = piece_id
        for index in range(len(after)):
            out[size + index] = after[index]
        out_offsets[row + 1] = size = size + len(after)
