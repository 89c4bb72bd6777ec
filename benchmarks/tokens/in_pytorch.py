"""PyTorch: one process per core sends uint16 tokens and lengths, which the trainer expands."""

import contextlib
import functools

import torch

from benchmarks.systems import in_pytorch
from benchmarks.tokens import in_numpy


@contextlib.contextmanager
def start_system(vocabulary: str | None, pattern: str, once: bool):
    """Yields a function that opens `pattern` (one epoch if `once`), tokenized by `vocabulary`."""

    def open_stream():
        records, collate = (
            in_pytorch.MappedDataset(pattern),
            functools.partial(_tokenize_records, vocabulary),
        )
        chunks = in_pytorch.iterate_batches(records, in_numpy.DOCUMENTS_PER_CHUNK, collate, once)
        return in_numpy.pack_batches((tokens.numpy(), lengths) for tokens, lengths in chunks)

    yield open_stream


def _tokenize_records(vocabulary: str | None, records: list[memoryview]):
    tokens, lengths = in_numpy.tokenize_records(vocabulary, records)
    return torch.from_numpy(tokens), lengths
