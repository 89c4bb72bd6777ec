"""Vectorized packing, for the peers that run Python."""

from collections.abc import Iterable, Iterator

import numpy as np

from benchmarks.tokens import BATCH_SIZE, LENGTH
from benchmarks.vocabularies import VOCABULARIES, load_encoder

DOCUMENTS_PER_CHUNK = 1024

Chunk = tuple[np.ndarray, np.ndarray]  # The concatenated tokens, and each document's length.


def tokenize_records(vocabulary: str | None, records: list) -> Chunk:
    """Returns the Chunk of `records`: UTF-8 text, or uint16 ids if `vocabulary` is None."""
    if vocabulary is None:
        lengths = np.fromiter(map(len, records), np.int32) // 2
        return np.frombuffer(bytearray().join(records), "<u2"), lengths
    tokenizer = VOCABULARIES[vocabulary]
    return concatenate_documents(
        load_encoder(tokenizer)([str(text, "utf-8") for text in records]), tokenizer.eos
    )


def pack_batches(chunks: Iterable[Chunk]) -> Iterator[dict[str, np.ndarray]]:
    """Yields the packed batches of `chunks`, one at a time so that they stay in the CPU's cache."""
    size, tokens, starts = BATCH_SIZE * LENGTH, np.empty(0, np.uint16), np.empty(0, np.int64)
    for chunk_tokens, lengths in chunks:
        starts = np.concatenate([starts, len(tokens) + np.cumsum(lengths) - lengths])
        tokens = np.concatenate([tokens, chunk_tokens])
        while len(tokens) >= size:
            count = np.searchsorted(starts, size)
            yield _expand_batch(tokens[:size], starts[:count])
            tokens, starts = tokens[size:], starts[count:] - size
    if len(tokens):
        yield _expand_batch(tokens, starts)


def concatenate_documents(documents: list[np.ndarray], eos: int | None) -> Chunk:
    """Returns the Chunk of `documents` as uint16, each followed by `eos` unless that is None."""
    lengths = np.fromiter(map(len, documents), np.int32)
    if eos is not None:
        end = np.array([eos], documents[0].dtype)
        documents = [part for ids in documents for part in (ids, end)]
        lengths += 1
    return np.concatenate(documents, dtype=np.uint16, casting="unsafe"), lengths


def _expand_batch(tokens: np.ndarray, starts: np.ndarray) -> dict[str, np.ndarray]:
    """Returns rows of LENGTH, filled by splitting the documents that begin at `starts`."""
    size = len(tokens)
    padding = BATCH_SIZE * LENGTH - size
    starts = np.union1d(starts, np.arange(0, size, LENGTH)).astype(np.int32)
    rows = starts // LENGTH
    segments = np.arange(1, len(starts) + 1) - np.searchsorted(rows, rows)
    widths = np.diff(starts, append=size + padding)

    inputs = np.empty(size + padding, np.int32)
    inputs[:size] = tokens
    segmentation = np.repeat(segments.astype(np.int32), widths)
    position = np.arange(size + padding, dtype=np.int32)
    position -= np.repeat(starts, widths)
    inputs[size:] = segmentation[size:] = position[size:] = 0

    targets = np.roll(inputs, -1)
    targets_segmentation = segmentation.copy()
    last = np.append(starts[1:], size) - 1
    targets[last] = targets_segmentation[last] = targets[-1] = 0
    columns = {
        "inputs": inputs,
        "inputs_segmentation": segmentation,
        "inputs_position": position,
        "targets": targets,
        "targets_segmentation": targets_segmentation,
        "targets_position": position,
    }
    return {key: column.reshape(-1, LENGTH) for key, column in columns.items()}
