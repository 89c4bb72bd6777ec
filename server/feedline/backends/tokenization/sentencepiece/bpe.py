"""Byte-pair encoding of one word, as the library does it.

The word starts as characters. Of all adjacent pairs that form a piece, the one with the best piece
is merged, the leftmost first, until none is left. A user-defined symbol is never merged.
"""

import numpy as np

from feedline.backends.tokenization.sentencepiece import trie
from feedline.backends.tokenization.sentencepiece.model import MAX_SYMBOL_MATCHES
from feedline.core.jit import inlined
from feedline.protocol.columns import Array

# A span of the word, stored at the index of its first byte. `node` is its trie node, or -1.
# `candidate` is the heap key of its merge with the next span, or -1. That gives `merged_node`.
SPAN = np.dtype(
    [(name, "i4") for name in ("previous", "next", "node", "merged_node")]
    + [("candidate", "i8"), ("is_symbol", "?")],
    align=True,
)
# Each initial span adds one candidate, and each merge adds two.
CANDIDATES_PER_BYTE = 3


@inlined
def merge_spans(word: Array, nodes: Array, is_symbol: Array, spans: Array, heap: Array) -> None:
    """Splits a word into pieces.

    Args:
        word: Normalized UTF-8.
        nodes: The trie of pieces.
        is_symbol: `Model.is_symbol`.
        spans: A `SPAN` per byte. It receives the pieces, as a linked list from index 0.
        heap: Scratch space of `CANDIDATES_PER_BYTE` int64 per byte.
    """
    start, previous, heap_size = 0, -1, 0
    while start < len(word):
        spans[start]["previous"], spans[start]["candidate"] = previous, -1
        _initialize_span(word, start, nodes, is_symbol, spans[start])
        if previous >= 0:
            heap_size = _push_candidate(word, previous, nodes, spans, heap, heap_size)
        previous, start = start, spans[start]["next"]

    while heap_size:
        candidate = heap[0]
        heap_size = _pop_candidate(heap, heap_size)
        start = candidate & 0xFFFFFFFF
        left = spans[start]
        if left["candidate"] == candidate:
            right = spans[left["next"]]
            left["node"], left["next"] = left["merged_node"], right["next"]
            left["candidate"] = right["candidate"] = -1
            if left["next"] < len(word):
                spans[left["next"]]["previous"] = start
                heap_size = _push_candidate(word, start, nodes, spans, heap, heap_size)
            if left["previous"] >= 0:
                heap_size = _push_candidate(word, left["previous"], nodes, spans, heap, heap_size)


@inlined
def write_ids(
    word: Array,
    nodes: Array,
    spans: Array,
    unknown_id: int,
    byte_ids: Array,
    out: Array,
    offset: int,
) -> int:
    """Writes the ids of `word` to `out` from `offset` on, and returns their count.

    `nodes` and `spans` are those of `merge_spans`. `unknown_id` and `byte_ids` are the Model's.
    """
    start = count = 0
    while start < len(word):
        node, stop = spans[start]["node"], spans[start]["next"]
        piece_id = nodes[node]["id"] if node >= 0 else -1
        if piece_id < 0 and len(byte_ids):
            for index in range(start, stop):
                out[offset + count] = byte_ids[word[index]]
                count += 1
        else:
            out[offset + count] = piece_id if piece_id >= 0 else unknown_id
            count += 1
        start = stop
    return count


@inlined
def _initialize_span(
    word: Array, start: int, nodes: Array, is_symbol: Array, span: np.void
) -> None:
    """Sets `span` to the longest symbol at `start`, or else to the character there."""
    stop = start + trie.get_character_length(word[start])
    span["next"], span["node"], span["is_symbol"] = stop, -1, False
    node = match_count = 0
    for index in range(start, len(word) if len(is_symbol) else stop):
        node = trie.find_child(nodes, node, word[index])
        if node < 0 or match_count == MAX_SYMBOL_MATCHES:
            break
        if len(is_symbol) and is_symbol[nodes[node]["id"]]:
            span["next"], span["node"], span["is_symbol"] = index + 1, node, True
            match_count += 1
        elif index + 1 == stop:
            span["node"] = node


@inlined
def _push_candidate(
    word: Array, start: int, nodes: Array, spans: Array, heap: Array, heap_size: int
) -> int:
    """Queues the merge of a span with the next, if they form a piece. Returns the heap's size."""
    left = spans[start]
    right, node = spans[left["next"]], int(left["node"])
    left["candidate"] = -1
    if left["is_symbol"] or right["is_symbol"]:
        return heap_size
    for index in range(left["next"], right["next"]):
        if node >= 0:
            node = trie.find_child(nodes, node, word[index])
    if node < 0 or nodes[node]["id"] < 0:
        return heap_size
    candidate = np.int64(-nodes[node]["score"]) << 32 | start  # The smallest key is the best.
    left["candidate"], left["merged_node"] = candidate, node
    index = heap_size
    while index > 0 and heap[(index - 1) >> 1] > candidate:
        heap[index] = heap[(index - 1) >> 1]
        index = (index - 1) >> 1
    heap[index] = candidate
    return heap_size + 1


@inlined
def _pop_candidate(heap: Array, heap_size: int) -> int:
    """Removes the smallest key, and returns the heap's size."""
    heap_size -= 1
    last, index = heap[heap_size], 0
    while 2 * index + 1 < heap_size:
        child = 2 * index + 1
        child += child + 1 < heap_size and heap[child + 1] < heap[child]
        if heap[child] >= last:
            break
        heap[index], index = heap[child], child
    heap[index] = last
    return heap_size
