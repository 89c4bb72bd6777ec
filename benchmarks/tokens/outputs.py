"""Checks a system's output: one small epoch, against the input records."""

import numpy as np

from benchmarks.case import Entry, OutputMismatchError
from benchmarks.tokens import BATCH_SIZE, KEYS, LENGTH, in_numpy, shards
from benchmarks.vocabularies import VOCABULARIES, load_encoder

VOCABULARY_SIZE = 2**16


def check_tokens(vocabulary: str | None, entry: Entry, batches) -> str:
    """Returns "same tokens" if `batches` hold the ids that the library gives for `vocabulary`.

    Raises:
        ValueError: If a batch has the wrong shapes, or its arrays are inconsistent.
        OutputMismatchError: If the count of any id differs.
    """
    counts = np.zeros(VOCABULARY_SIZE, np.int64)
    for batch in batches:
        batch = {key: np.asarray(leaf) for key, leaf in batch.items() if key != "valid"}
        _check_batch(batch)
        counts += np.bincount(batch["inputs"][batch["inputs_segmentation"] > 0], None, len(counts))
    tokenizer = VOCABULARIES[vocabulary or "t5"]
    texts = [
        text
        for shard in range(shards.SMALL_SHARD_COUNT)
        for text in shards.sample_records("text", shard)
    ]
    tokens, _ = in_numpy.concatenate_documents(load_encoder(tokenizer)(texts), tokenizer.eos)
    if mismatch_count := np.abs(counts - np.bincount(tokens, None, len(counts))).sum():
        raise OutputMismatchError(f"id counts differ by {mismatch_count / len(tokens):.1%}")
    return "same tokens"


def _check_batch(batch: dict[str, np.ndarray]) -> None:
    actual = {key: (leaf.shape, str(leaf.dtype)) for key, leaf in batch.items()}
    expected = dict.fromkeys(KEYS, ((min(len(batch["inputs"]), BATCH_SIZE), LENGTH), "int32"))
    if actual != expected:
        raise ValueError(f"A batch holds {actual}; expected {expected}.")

    segmentation, position = batch["inputs_segmentation"], batch["inputs_position"]
    is_token = segmentation > 0
    has_target = is_token & (_shift_left(segmentation) == segmentation)
    is_start = is_token & ~np.roll(has_target, 1, axis=1)
    rules = {
        "inputs_segmentation": (segmentation, np.cumsum(is_start, axis=1), is_token),
        "inputs_position": (position, ~is_start * (np.roll(position, 1, axis=1) + 1), is_token),
        "targets": (batch["targets"], _shift_left(batch["inputs"]), has_target),
        "targets_segmentation": (batch["targets_segmentation"], segmentation * has_target, ...),
        "targets_position": (batch["targets_position"], position, has_target),
    }
    for key, (values, expected_values, mask) in rules.items():
        if not np.array_equal(values[mask], expected_values[mask]):
            raise ValueError(f"{key} is inconsistent with the other arrays of its batch.")


def _shift_left(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows[:, 1:], [(0, 0), (0, 1)])
