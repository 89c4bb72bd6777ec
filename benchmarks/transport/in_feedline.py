"""The cases in Feedline. The benchmark's workers serve this file."""

from benchmarks.transport import generate_batches
from feedline import pipeline as fp


def rows(size: str, once: bool) -> fp.Pipeline:
    """The rows of the batches of the case `size`: one epoch if `once`, else endless."""
    data = generate_batches(size)
    return fp.from_items(data.reshape(-1, *data.shape[2:])).repeat(1 if once else None)
