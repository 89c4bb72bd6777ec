"""Writes a batch's images, as the model receives them, to one PNG file in a grid."""

import math
from pathlib import Path
from typing import Any

import click
import numpy as np

from feedline.cli import output, row_preview
from feedline.common import optional_imports
from feedline.protocol.columns import Array
from feedline.protocol.schema import Schema, is_float

# In pixels.
_THUMBNAIL_SIZE, _CAPTION_HEIGHT, _MARGIN, _MIN_IMAGE_SIZE = 160, 14, 4, 8
_MAX_CAPTION_LENGTH = 24
_NON_FINITE_COLOR = (255, 0, 255)


def list_images(batch: Any, schema: Schema, row_indices: list[int]) -> dict[str, Array]:
    """Finds the values that have the shape of an image.

    Args:
        batch: A batch of NumPy leaves.
        schema: The fields of `batch`.
        row_indices: The rows to search.

    Returns:
        Arrays of shape [height, width, channels], by a caption of the row index and field name.
    """
    images = {}
    for row_index in row_indices:
        for name, value in row_preview.list_leaves(batch, schema, row_index):
            if isinstance(value, np.ndarray) and (image := _to_channels_last(value)) is not None:
                images[f"{row_index} {name}"] = image
    return images


def write_contact_sheet(images: dict[str, Array], path: Path) -> None:
    """Writes `images`, a result of `list_images`, to `path` as a PNG file.

    Raises:
        click.ClickException: `images` is empty, or Pillow is not installed.
        OSError: `path` cannot be written.
    """
    if not images:
        raise click.UsageError(
            "--sheet needs a field of shape [height, width], with 1, 3 or 4 channels first or "
            "last if any, and there is none. `feedline check` shows the fields."
        )
    try:
        from PIL import Image, ImageDraw, ImageOps
    except ImportError:
        raise click.ClickException(
            optional_imports.format_install_hint("images", "--sheet", "Pillow")
        ) from None
    column_count = math.ceil(math.sqrt(len(images)))
    row_count = math.ceil(len(images) / column_count)
    cell_width, cell_height = _THUMBNAIL_SIZE + _MARGIN, _THUMBNAIL_SIZE + _CAPTION_HEIGHT + _MARGIN
    canvas = Image.new("RGB", (column_count * cell_width, row_count * cell_height), "white")
    for index, (caption, image) in enumerate(images.items()):
        left, top = index % column_count * cell_width, index // column_count * cell_height
        text = output.truncate_text(output.sanitize_line(caption), _MAX_CAPTION_LENGTH)
        ImageDraw.Draw(canvas).text((left, top), text, "black")
        thumbnail = ImageOps.contain(Image.fromarray(_to_rgb(image)), (_THUMBNAIL_SIZE,) * 2)
        canvas.paste(thumbnail, (left, top + _CAPTION_HEIGHT))
    canvas.save(path, "PNG")


def _to_channels_last(array: Array) -> Array | None:
    """Returns `array` with shape [height, width, channels], or None if it is not an image."""
    if array.dtype.kind not in "iub" and not is_float(array.dtype):
        return None
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3:
        return None
    for image in (array, np.moveaxis(array, 0, -1)):
        short_side, long_side = sorted(image.shape[:2])
        # The thumbnail must be at least one pixel in both dimensions.
        min_side = max(_MIN_IMAGE_SIZE, long_side / _THUMBNAIL_SIZE)
        if image.shape[2] in (1, 3, 4) and short_side >= min_side:
            return image
    return None


def _to_rgb(image: Array) -> Array:
    """Scales types other than uint8 to the range 0 to 255. NaN and infinity become magenta."""
    image = image[..., :3] if image.shape[2] > 1 else image.repeat(3, axis=2)
    if image.dtype == np.uint8:
        return np.ascontiguousarray(image)
    values = image.astype(np.float64)
    is_finite = np.asarray(np.isfinite(values).all(axis=2))
    finite_values = values[is_finite]
    minimum, span = (finite_values.min(), np.ptp(finite_values)) if is_finite.any() else (0, 0)
    scaled = (values - minimum) * (255 / (span or 1))
    return np.where(is_finite[..., None], scaled, _NON_FINITE_COLOR).round().astype(np.uint8)
