"""The pieces as a double-array trie, and the boundaries in text that no piece can span."""

import numpy as np

from feedline.core.jit import inlined, kernel
from feedline.protocol.columns import Array, compute_offsets

# Byte b leads from node n to node `base[n] + b`, if that node's parent is n. The root is node 0.
_NODE = np.dtype([("base", "i4"), ("parent", "i4"), ("id", "i4"), ("score", "f4")], align=True)

# Searching further back for free nodes would make building quadratic, and save little memory.
_MAX_LOOKBACK = 512


def build_trie(pieces: dict[bytes, int], scores: Array) -> Array:
    """Returns the nodes of a trie of `pieces`, each with its id (or -1) and `scores[id]`."""
    keys = sorted(pieces)
    text = np.frombuffer(b"".join(keys), np.uint8)
    offsets = compute_offsets(list(map(len, keys)))
    ids = np.array([pieces[key] for key in keys], np.int32)
    stack = np.empty((len(keys) + 1, 4), np.int64)
    capacity, node_count = len(text) + 1024, 0
    while not node_count:
        nodes = np.full(capacity, np.array((0, -1, -1, 0), _NODE))
        node_count = _insert_keys(text, offsets, ids, nodes, stack, np.empty((2, 257), np.int64))
        capacity *= 2
    nodes = nodes[:node_count].copy()
    nodes["score"] = scores[nodes["id"]]
    return nodes


def build_boundary_table(pieces: dict[bytes, int]) -> Array:
    """Returns 1 at `a + 256 * b` if byte b starts a character and follows a in none of `pieces`."""
    table = np.ones((256, 256), np.uint8)
    text = np.frombuffer(b"\xff".join(pieces), np.uint8)  # UTF-8 never contains this byte.
    table[text[1:], text[:-1]] = 0
    table[0x80:0xC0] = 0
    return table.ravel()


@inlined
def find_child(nodes: Array, node: int, byte: int) -> int:
    """Returns the index in `nodes` that `byte` leads to from `node`, or -1."""
    child = nodes[node]["base"] + byte
    return child if nodes[child]["parent"] == node else -1


@inlined
def get_character_length(byte: int) -> int:
    """Returns the length of the UTF-8 sequence that starts with `byte`."""
    return 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)


@kernel
def _insert_keys(
    text: Array, offsets: Array, ids: Array, nodes: Array, stack: Array, children: Array
) -> int:
    """Fills `nodes` from sorted keys. Returns how many a lookup can reach, or 0 if they run out."""
    labels, first_keys = children[0], children[1]
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, len(ids), 0
    stack_size, node_count = int(len(ids) > 0), 256
    while stack_size:
        stack_size -= 1
        node, low = stack[stack_size, 0], stack[stack_size, 1]
        high, depth = stack[stack_size, 2], stack[stack_size, 3]
        if offsets[low + 1] - offsets[low] == depth:
            nodes[node]["id"] = ids[low]
            low += 1
        child_count = 0
        for key in range(low, high):
            label = text[offsets[key] + depth]
            if child_count == 0 or label != labels[child_count - 1]:
                labels[child_count], first_keys[child_count] = label, key
                child_count += 1
        if child_count == 0:
            continue
        first_keys[child_count] = high
        if node_count + 512 > len(nodes):
            return 0

        base, free_count = max(1, node_count - _MAX_LOOKBACK), 0
        while free_count < child_count:
            if nodes[base + labels[free_count]]["parent"] < 0:
                free_count += 1
            else:
                base, free_count = base + 1, 0
        nodes[node]["base"] = base
        node_count = max(node_count, base + 256)
        for child in range(child_count):
            nodes[base + labels[child]]["parent"] = node
            stack[stack_size, 0], stack[stack_size, 1] = base + labels[child], first_keys[child]
            stack[stack_size, 2], stack[stack_size, 3] = first_keys[child + 1], depth + 1
            stack_size += 1
    return node_count
