"""Shuffle documents, tokenize them if they are text, and pack them into the arrays of `KEYS`."""

BATCH_SIZE = 32
LENGTH = 2048
KEYS = (
    "inputs",
    "inputs_segmentation",
    "inputs_position",
    "targets",
    "targets_segmentation",
    "targets_position",
)
