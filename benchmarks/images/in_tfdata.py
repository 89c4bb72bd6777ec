"""The case in tf.data, which decodes only the box."""

import contextlib
import glob

import tensorflow as tf

from benchmarks.images import BATCH_SIZE, RATIO, SCALE, SIZE
from benchmarks.systems import in_tfdata


@contextlib.contextmanager
def start_system(pattern: str, once: bool, remote: bool):
    """Yields a function that opens `pattern` (one epoch if `once`), on a service if `remote`."""
    files = sorted(glob.glob(pattern))
    with in_tfdata.start_service(remote) as distribute:
        dataset = (
            tf.data.Dataset.from_tensor_slices(files)
            .repeat(1 if once else None)
            .interleave(tf.data.TFRecordDataset, cycle_length=len(files))
            .shuffle(1024)
            .map(_augment_image, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
            .batch(BATCH_SIZE, drop_remainder=True)
        )
        yield in_tfdata.make_stream_opener(distribute(dataset))


def crop_image(jpeg, box):
    """Returns the region `box` of `jpeg`, resized to SIZE x SIZE."""
    left, top, right, bottom = box
    # The fast DCT is no faster, and further from the true pixels.
    region = tf.io.decode_and_crop_jpeg(
        jpeg, [top, left, bottom - top, right - left], channels=3, dct_method="INTEGER_ACCURATE"
    )
    return tf.cast(tf.image.resize(region, (SIZE, SIZE), "area") + 0.5, tf.uint8)


def _augment_image(record):
    data = tf.io.parse_single_example(record, {"image": tf.io.FixedLenFeature([], tf.string)})
    start, size, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(data["image"]),
        tf.zeros([0, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=RATIO,
        area_range=SCALE,
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    box = (start[1], start[0], start[1] + size[1], start[0] + size[0])
    return {"image": crop_image(data["image"], box)}
