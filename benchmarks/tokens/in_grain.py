"""Grain: a global shuffle of ArrayRecord files, and one process per core."""

import contextlib
import functools

from benchmarks.systems import in_grain
from benchmarks.tokens import in_numpy


@contextlib.contextmanager
def start_system(vocabulary: str | None, pattern: str, once: bool):
    """Yields a function that opens `pattern` (one epoch if `once`), tokenized by `vocabulary`."""

    def open_stream():
        chunks = (
            in_grain.shuffle_records(in_grain.open_array_records(pattern), once)
            .batch(in_numpy.DOCUMENTS_PER_CHUNK, batch_fn=list)
            .map(functools.partial(in_numpy.tokenize_records, vocabulary))
            .to_iter_dataset(in_grain.READ_OPTIONS)
        )
        # Only uint16 tokens and lengths pass between processes.
        return in_numpy.pack_batches(in_grain.prefetch_on_all_cores(chunks))

    yield open_stream
