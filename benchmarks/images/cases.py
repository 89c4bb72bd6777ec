"""The image case."""

import importlib
import math

import numpy as np

from benchmarks.case import PEERS, Case, Entry, OutputMismatchError, Target
from benchmarks.images import BATCH_SIZE, SIZE, in_numpy, photos
from benchmarks.systems import in_feedline

_COMPARED_IMAGE_COUNT = 64
_MIN_PSNR = 35


def _check_images(entry: Entry, batches) -> str:
    """Checks the image count, and compares the system's crops of fixed boxes with Pillow's.

    The batches' pixels cannot be compared, since random boxes differ between systems.
    """
    image_count = 0
    for batch in batches:
        images = np.asarray(batch["image"])
        if (images.shape[1:], images.dtype) != ((SIZE, SIZE, 3), np.uint8):
            raise ValueError(
                f"A batch is {images.dtype}{list(images.shape)}; "
                f"expected uint8[N, {SIZE}, {SIZE}, 3]."
            )
        image_count += int(np.sum(batch["valid"])) if "valid" in batch else len(images)
    if image_count != photos.IMAGES_PER_SHARD:
        raise OutputMismatchError(f"{image_count} images of {photos.IMAGES_PER_SHARD}")
    module = entry.args.get("pipeline", entry.function).partition(":")[0]
    crop_image = importlib.import_module(f"benchmarks.{module}").crop_image
    rng = np.random.default_rng(0)
    pairs = [
        (jpeg, in_numpy.sample_box(rng)) for jpeg in photos.load_jpegs()[:_COMPARED_IMAGE_COUNT]
    ]
    expected = np.array([in_numpy.crop_with_pillow(*pair) for pair in pairs], float)
    mean_squared_error = np.mean((np.array([crop_image(*pair) for pair in pairs]) - expected) ** 2)
    description = (
        f"{10 * math.log10(255**2 / mean_squared_error):.0f} dB"
        if mean_squared_error
        else "same pixels"
    )
    if mean_squared_error > 255**2 / 10 ** (_MIN_PSNR / 10):
        raise OutputMismatchError(description)
    return description


def _make_feedline_entry(name: str, **settings) -> Entry:
    pipeline = "images.in_feedline:images"
    return in_feedline.make_entry(name, pipeline, BATCH_SIZE, files="tfrecord", **settings)


_ENTRIES = [
    _make_feedline_entry("feedline"),
    _make_feedline_entry("feedline-tls", interface="tls"),
    Entry("tfdata-service", "images.in_tfdata:start_system", {"remote": True}, "tfrecord"),
    Entry("tfdata-local", "images.in_tfdata:start_system", {"remote": False}, "tfrecord"),
    Entry("grain", "images.in_grain:start_system", files="array_record"),
    Entry("pytorch", "images.in_pytorch:start_system", files="mapped"),
    Entry("bound-entropy", "images.entropy:measure_bound"),
]
_TARGETS = [
    Target("feedline", PEERS, 2),
    Target("feedline", ("bound*",), 0.85),
    Target("feedline-tls", ("feedline",), 0.85),
]
CASES = [
    Case(
        "images",
        "image",
        lambda batch: len(batch["image"]),
        _ENTRIES,
        _TARGETS,
        _check_images,
        photos.prepare_shards,
    )
]
