"""JPEGs of ImageNet's typical size, cropped from the photographs in Debian's mate-backgrounds."""

from pathlib import Path

import numpy as np

from benchmarks import corpus, formats
from benchmarks.case import DATA_DIRECTORY

WIDTH, HEIGHT = 500, 375
DISTINCT_IMAGE_COUNT, SHARD_COUNT, IMAGES_PER_SHARD = 256, 8, 512
# Without chroma subsampling, as in most of ImageNet, this makes files of about 74 KB.
QUALITY = 96


def load_jpegs() -> list[bytes]:
    """Returns the distinct JPEGs, which are generated on first use."""
    directory = corpus.ensure_directory(DATA_DIRECTORY / "jpegs", _write_crops)
    return [path.read_bytes() for path in sorted(directory.iterdir())]


def prepare_shards(suffix: str, small: bool) -> str:
    """Returns a glob of the shards in the format `suffix`, which are written on first use.

    If `small`, it matches one shard only.
    """

    def write_shards(directory: Path) -> None:
        # The Python peers get raw JPEGs, so that they have nothing to parse.
        records = (
            list(map(_serialize_example, load_jpegs())) if suffix == "tfrecord" else load_jpegs()
        )
        for shard in range(SHARD_COUNT):
            indices = np.random.default_rng(shard).integers(
                DISTINCT_IMAGE_COUNT, size=IMAGES_PER_SHARD
            )
            formats.WRITERS[suffix](
                directory / f"{shard}.{suffix}", [records[index] for index in indices]
            )

    directory = corpus.ensure_directory(DATA_DIRECTORY / f"photos-{suffix}", write_shards)
    return f"{directory}/{0 if small else '*'}.{suffix}"


def _write_crops(directory: Path) -> None:
    from PIL import Image

    source = corpus.fetch_debian_docs(DATA_DIRECTORY / "backgrounds", ("mate-backgrounds",))
    photos = list(map(Image.open, sorted(source.rglob("nature/*.jpg"))))
    rng = np.random.default_rng(0)
    for index in range(DISTINCT_IMAGE_COUNT):
        photo = photos[index % len(photos)]
        height = int(photo.height * rng.uniform(0.4, 0.9))
        width = height * WIDTH // HEIGHT
        left, top = rng.integers(photo.width - width), rng.integers(photo.height - height)
        region = photo.resize((WIDTH, HEIGHT), box=(left, top, left + width, top + height))
        region.save(directory / f"{index:03}.jpg", quality=QUALITY, subsampling=0)


def _serialize_example(jpeg: bytes) -> bytes:
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature["image"].bytes_list.value.append(jpeg)
    return example.SerializeToString()
