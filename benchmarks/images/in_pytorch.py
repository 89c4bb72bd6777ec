"""The case in PyTorch, with OpenCV."""

import contextlib

import numpy as np
import torch

from benchmarks.images import BATCH_SIZE
from benchmarks.images.in_numpy import crop_image, sample_box
from benchmarks.systems import in_pytorch


@contextlib.contextmanager
def start_system(pattern: str, once: bool):
    """Yields a function that opens the batches of `pattern`: one epoch if `once`."""
    yield lambda: in_pytorch.iterate_batches(
        in_pytorch.MappedDataset(pattern), BATCH_SIZE, _augment_images, once
    )


def _augment_images(jpegs: list[memoryview]):
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    # The default collation stacks straight into shared memory.
    return torch.utils.data.default_collate(
        [{"image": crop_image(jpeg, sample_box(rng))} for jpeg in jpegs]
    )
