"""The cases in tf.data service. Its worker holds whole batches, and only sends them."""

import contextlib

import tensorflow as tf

from benchmarks.systems import in_tfdata
from benchmarks.transport import generate_batches


@contextlib.contextmanager
def start_system(size: str, once: bool):
    """Yields a function that opens the batches of the case `size`: one epoch if `once`."""
    with in_tfdata.start_service(remote=True) as distribute:
        dataset = tf.data.Dataset.from_tensor_slices({"value": generate_batches(size)}).cache()
        yield in_tfdata.make_stream_opener(distribute(dataset.repeat(1 if once else None)))
