"""The case in Grain, with OpenCV."""

import contextlib

from benchmarks.images import BATCH_SIZE
from benchmarks.images.in_numpy import crop_image, sample_box
from benchmarks.systems import in_grain


@contextlib.contextmanager
def start_system(pattern: str, once: bool):
    """Yields a function that opens the batches of `pattern`: one epoch if `once`."""

    def open_stream():
        rows = in_grain.shuffle_records(in_grain.open_array_records(pattern), once).random_map(
            _augment_image
        )
        return iter(
            in_grain.prefetch_on_all_cores(
                rows.to_iter_dataset(in_grain.READ_OPTIONS).batch(BATCH_SIZE)
            )
        )

    yield open_stream


def _augment_image(jpeg: bytes, rng):
    return {"image": crop_image(jpeg, sample_box(rng))}
