"""A unigram model's best path through one word, with the library's rounding errors.

The library accumulates the running score in float32 along the whole text, and its rounding decides
near-ties. So a word's path is valid only up to a *score limit*: while the magnitude of the running
score is smaller, rounding cannot favor another path.
"""

import numpy as np

from feedline.backends.tokenization.sentencepiece import trie
from feedline.core.jit import inlined
from feedline.protocol.columns import Array

_RESET_THRESHOLD = 100_000.0  # Past this magnitude, the library resets the running score to 0.
_UNIT_ROUNDOFF = 2.0**-24  # The largest relative error of a float32 sum.
_UNREACHED = np.float32(-np.inf)

# The best path that ends at a byte: its score, the second-best score, and its last piece.
PATH = np.dtype([("best", "f4"), ("second", "f4"), ("id", "i4"), ("length", "i4")], align=True)


@inlined
def search_paths(
    text: Array,
    start: int,
    length: int,
    score: np.float32,
    nodes: Array,
    unknown_id: int,
    unknown_score: np.float32,
    paths: Array,
) -> None:
    """Runs the Viterbi search on one word. Of paths with equal scores, the earliest wins.

    Args:
        text: Normalized UTF-8.
        start: The offset of the word in `text`.
        length: The word's length in bytes.
        score: The running score before the word.
        nodes: The trie of pieces.
        unknown_id: The id of a character that is not a piece.
        unknown_score: The score of such a character.
        paths: Receives a `PATH` for each prefix length from 0 to `length`.
    """
    unsigned = np.uint64  # An unsigned index avoids Numba's test for a negative one.
    for end in range(length + 1):
        paths[end]["best"] = paths[end]["second"] = _UNREACHED
    paths[0]["best"] = score
    offset = max_end = 0
    while offset < length:
        prefix_score = paths[unsigned(offset)]["best"]
        if abs(prefix_score) > _RESET_THRESHOLD:
            for end in range(offset, max_end + 1):
                paths[end]["best"] -= prefix_score
            prefix_score = np.float32(0)
        width = trie.get_character_length(text[unsigned(start + offset)])
        node, is_known, end = 0, False, offset
        while end < length:
            child_index = nodes[unsigned(node)]["base"] + text[unsigned(start + end)]
            child = nodes[unsigned(child_index)]
            if child["parent"] != node:
                break
            node = child_index
            end += 1
            if child["id"] >= 0:
                path_score = prefix_score + child["score"]
                _update_path(paths[unsigned(end)], path_score, child["id"], end - offset)
                is_known |= end - offset == width
        if not is_known:
            path_score = prefix_score + unknown_score
            _update_path(paths[unsigned(offset + width)], path_score, np.int32(unknown_id), width)
        offset += width
        max_end = max(max_end, end, offset)


@inlined
def _update_path(path: np.void, score: np.float32, piece_id: np.int32, length: int) -> None:
    best = path["best"]
    is_better = score > best
    path["second"] = max(path["second"], best if is_better else score)
    path["best"] = score if is_better else best
    path["id"] = piece_id if is_better else path["id"]
    path["length"] = length if is_better else path["length"]


@inlined
def write_best_path(
    text: Array,
    start: int,
    length: int,
    paths: Array,
    unknown_id: int,
    byte_ids: Array,
    out: Array,
    offset: int,
) -> tuple[int, float]:
    """Writes the ids of the best path to `out` from `offset` on.

    `text`, `start`, `length`, `paths` and `unknown_id` are those of `search_paths`, and `byte_ids`
    is the Model's.

    Returns:
        The id count, and the smallest margin of the path over a second-best one.
    """
    count, margin = 0, np.inf
    while length:
        path = paths[length]
        margin = min(margin, np.float64(path["best"]) - np.float64(path["second"]))
        as_bytes = path["id"] == unknown_id and len(byte_ids) > 0
        last_byte = start + length - 1
        for index in range(path["length"] if as_bytes else 1):
            out[offset + count] = byte_ids[text[last_byte - index]] if as_bytes else path["id"]
            count += 1
        length -= path["length"]
    for index in range(count // 2):
        low, high = offset + index, offset + count - 1 - index
        out[low], out[high] = out[high], out[low]
    return count, margin


@inlined
def compute_score_limit(margin: float, magnitude: float, length: int, max_score: float) -> float:
    """Returns the magnitude of running score below which a word's best path stays the best.

    A path has at most `length` pieces, so from a score s its sums stay below |s| + growth, and its
    error is at most length * _UNIT_ROUNDOFF * (|s| + growth). The margin must cover that error for
    both the best and the second-best path, in both the search that ran and the one that is skipped.
    Neither search may reach a reset. The 1s and the 1% absorb the errors' own size and the rounding
    of the limit.

    Args:
        margin: From `write_best_path`.
        magnitude: The absolute running score that the search started with.
        length: The word's length in bytes.
        max_score: The largest absolute score of a piece.
    """
    growth = length * (max_score + 1) + 1
    if magnitude + growth > _RESET_THRESHOLD:
        return 0.0
    max_sum = 0.99 * margin / (2 * length * _UNIT_ROUNDOFF) - (magnitude + growth)
    return min(max_sum, _RESET_THRESHOLD) - growth
