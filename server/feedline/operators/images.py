"""Operators on images: encoded bytes in, uint8 RGB of shape [height, width, 3] out."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from feedline.common import hashing, optional_imports
from feedline.common.validation import validate_integer
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Operator, Requirements, Scope
from feedline.core.table import MISSING, RowError, Table, format_value, to_rows
from feedline.ordering.nodes import CORRUPT
from feedline.protocol.columns import Array

# The number of attempts to sample a box that fits in the image, as in torchvision.
_MAX_BOX_ATTEMPTS = 10
# With fewer images in a block, the per-block overhead becomes significant.
_MIN_BLOCK_RECORDS = 64

_Edges = tuple[float, float, float, float]  # Left, top, right, bottom.
_BoxSelector = Callable[[int, int], _Edges]  # From the height and width of an image.


def validate_size(size: int | tuple[int, int]) -> tuple[int, int]:
    """Returns `size` as (height, width). Raises TypeError or ValueError unless both are above 0."""
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return (
        validate_integer("size", height, 1),
        validate_integer("size", width, 1),
    )


def validate_bounds(name: str, bounds: Any, maximum: float = math.inf) -> tuple[float, float]:
    """Returns `bounds`, the argument called `name`, as the floats (low, high).

    Raises:
        ValueError: Unless 0 < low <= high <= `maximum`, and high is finite.
    """
    is_valid = np.shape(bounds) == (2,) and 0 < bounds[0] <= bounds[1] <= maximum
    if not is_valid or bounds[1] == math.inf:
        limit = f" <= {maximum:g}" if maximum < math.inf else ""
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


@dataclass(frozen=True)
class _ImageOperator(Operator):
    key: str

    def get_requirements(self, downstream: Requirements) -> Requirements:
        fields = None if downstream.fields is None else downstream.fields | {self.key}
        records = max(downstream.min_records, _MIN_BLOCK_RECORDS)
        return replace(downstream, fields=fields, min_records=records, has_row_function=True)


@dataclass(frozen=True)
class _PixelOperator(_ImageOperator):
    """Needs the optional image libraries. Its methods import them after `open` has checked them."""

    def open(self) -> Self:
        optional_imports.import_optional(
            "feedline.backends.image.decode", "images", "Working on images"
        )
        return self

    def list_libraries(self) -> list[str]:
        return ["pillow", "simplejpeg"]


@dataclass(frozen=True)
class DecodeImage(_PixelOperator):
    """Decodes the image file in field `key`."""

    name = "decode_image"
    stored_names = ("key", "max_errors")
    max_errors: int = 0  # The limit on skipped images in an epoch, and therefore in a block.

    @property
    def scope(self) -> Scope:
        return Scope.ROW if self.max_errors else Scope.ONE_TO_ONE

    def apply(self, table: Table, context: BlockContext) -> Table:
        from feedline.backends.image import decode

        fields = table.get_fields(self.key)
        images = list(to_rows(fields[self.key], len(table)))

        def decode_row(row: int, data: bytes) -> None:
            images[row] = decode.decode_image(data)

        valid_rows = self.decode_rows(images, decode_row, context)
        return _select_rows(table.with_data({**fields, self.key: images}), valid_rows)

    def decode_rows(
        self, images: list[Any], decode_row: Callable[[int, bytes], None], context: BlockContext
    ) -> list[int]:
        """Calls `decode_row(row, data)` for `images`, and returns the rows that were not skipped.

        Skipped images are counted in `context.drops`.

        Raises:
            RowError: A value is not an image, or more than `max_errors` images are corrupt.
        """
        from feedline.backends.image import decode

        valid_rows: list[int] = []
        for row, value in enumerate(images):
            try:
                decode_row(
                    row, value if isinstance(value, bytes) else self._extract_bytes(row, value)
                )
            except decode.ImageError as error:
                if row - len(valid_rows) >= self.max_errors:
                    raise RowError(row, f"{error}. {self._get_error_hint()}") from None
                context.drops[CORRUPT] += 1
            else:
                valid_rows.append(row)
        return valid_rows

    def _extract_bytes(self, row: int, value: Any) -> bytes:
        """Returns the encoded image in a Hugging Face {"bytes": ..., "path": ...} value.

        Raises ImageError, which may be skipped, if the row has no image, and RowError for a value
        of any other type.
        """
        from feedline.backends.image import decode

        data = value
        if isinstance(value, Mapping) and "bytes" in value:
            data = value["bytes"]
            if data is None and value.get("path"):
                raise RowError(
                    row,
                    f"field {self.key!r} has the path {format_value(value['path'])} but no "
                    "bytes. Read the file with map, or save the data set with its images embedded",
                )
        if data is None or data is MISSING:
            raise decode.ImageError(f"field {self.key!r} is {format_value(value)}")
        if not isinstance(data, bytes):
            raise RowError(
                row, f"field {self.key!r} is {format_value(value)}, not an image's bytes"
            )
        return data

    def _get_error_hint(self) -> str:
        if self.max_errors:
            return f"Its block has more bad images than max_errors={self.max_errors} allows"
        return "Repair or remove it, or give decode_image on_error='skip'"


@dataclass(frozen=True)
class _Crop(_PixelOperator):
    """Crops a box and resizes it to `size`. With a fused `decoder`, only that box is decoded."""

    size: tuple[int, int]
    decoder: DecodeImage | None = field(default=None, kw_only=True)

    @abstractmethod
    def _make_box_selectors(self, row_count: int, context: BlockContext) -> list[_BoxSelector]:
        """Returns, for each of `row_count` rows of the block, the function that selects its box."""

    @property
    def scope(self) -> Scope:
        return self.decoder.scope if self.decoder else Scope.ONE_TO_ONE

    @property
    def max_errors(self) -> int:  # type: ignore[override]
        return self.decoder.max_errors if self.decoder else 0

    def fuse_with(self, previous: Operator) -> Operator | None:
        if isinstance(previous, DecodeImage) and previous.key == self.key:
            return replace(self, decoder=previous)
        return None

    def get_stored_arguments(self) -> dict[str, Any]:
        if self.decoder is None:
            return self.get_arguments()
        state = {"key": self.decoder.key, "max_errors": self.decoder.max_errors}
        return self.get_arguments() | {"decoder": digesting.StoredInstance("DecodeImage", state)}

    def describe(self) -> str:
        description = Operator.describe(replace(self, decoder=None))
        return f"{self.decoder.describe()}.{description}" if self.decoder else description

    def apply(self, table: Table, context: BlockContext) -> Table:
        from feedline.backends.image import decode

        fields = table.get_fields(self.key)
        images = to_rows(fields[self.key], len(table))
        box_selectors = self._make_box_selectors(len(table), context)
        output = np.empty((len(table), *self.size, 3), np.uint8)

        def crop_row(row: int, image: bytes | Array) -> None:
            decode.crop_image(image, box_selectors[row], output[row])

        table = table.with_data({**fields, self.key: output})
        if self.decoder:
            return _select_rows(table, self.decoder.decode_rows(images, crop_row, context))
        for row, image in enumerate(images):
            crop_row(row, _validate_pixels(image, row, self.key))
        return table


@dataclass(frozen=True)
class RandomResizedCrop(_Crop):
    """Crops a random box whose area fraction is in `scale` and aspect ratio is in `ratio`."""

    name = "random_resized_crop"
    stored_names = ("key", "size", "decoder", "scale", "ratio", "seed")
    scale: tuple[float, float]
    ratio: tuple[float, float]
    seed: int

    def _make_box_selectors(self, row_count: int, context: BlockContext) -> list[_BoxSelector]:
        draws = _draw_uniform(
            hashing.hash_values(self.seed, context.key), row_count, 2 + 2 * _MAX_BOX_ATTEMPTS
        )
        return [partial(self._sample_box, row_draws) for row_draws in draws.tolist()]

    def _sample_box(self, draws: list[float], height: int, width: int) -> _Edges:
        (min_scale, max_scale), (min_ratio, max_ratio) = self.scale, self.ratio
        for area_draw, ratio_draw in zip(draws[2::2], draws[3::2], strict=True):
            area = height * width * (min_scale + (max_scale - min_scale) * area_draw)
            ratio = min_ratio * (max_ratio / min_ratio) ** ratio_draw
            box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < box_width <= width and 0 < box_height <= height:
                left, top = (
                    int(draws[0] * (width - box_width + 1)),
                    int(draws[1] * (height - box_height + 1)),
                )
                return left, top, left + box_width, top + box_height
        return _get_central_box(min(max(width / height, min_ratio), max_ratio), 1, height, width)


@dataclass(frozen=True)
class CenterCrop(_Crop):
    """Crops the central `fraction` of the largest box with the aspect ratio of `size`."""

    name = "center_crop"
    stored_names = ("key", "size", "decoder", "fraction")
    fraction: float

    def _make_box_selectors(self, row_count: int, context: BlockContext) -> list[_BoxSelector]:
        return [partial(_get_central_box, self.size[1] / self.size[0], self.fraction)] * row_count


@dataclass(frozen=True)
class RandomFlip(_ImageOperator):
    """Flips each image horizontally with probability 0.5."""

    name = "random_flip"
    stored_names = ("key", "seed")
    seed: int

    def apply(self, table: Table, context: BlockContext) -> Table:
        from feedline.backends.image.flip import flip_image  # Only compute processes load Numba.

        fields = table.get_fields(self.key)
        column = fields[self.key]
        is_dense = isinstance(column, np.ndarray) and column.dtype != object
        images: Any = column if is_dense else to_rows(column, len(table))
        # A new column, as another field may share the old one.
        output: Any = np.empty(images.shape, images.dtype) if is_dense else [*images]
        flips = (
            _draw_uniform(hashing.hash_values(self.seed, context.key), len(table), 1)[:, 0] < 0.5
        )
        for row, is_flipped in enumerate(flips.tolist()):
            image = _validate_pixels(images[row], row, self.key)
            if not is_flipped:
                output[row] = image
                continue
            if not is_dense:
                output[row] = np.empty(image.shape, np.uint8)
            flip_image(image, output[row])
        return table.with_data({**fields, self.key: output})


def _get_central_box(ratio: float, fraction: float, height: int, width: int) -> _Edges:
    """Returns the central `fraction` of the largest box whose width / height is `ratio`."""
    box_width, box_height = (
        min(width, height * ratio) * fraction,
        min(height, width / ratio) * fraction,
    )
    return (
        (width - box_width) / 2,
        (height - box_height) / 2,
        (width + box_width) / 2,
        (height + box_height) / 2,
    )


def _draw_uniform(seed: int, row_count: int, draws_per_row: int) -> Array:
    """Returns floats in [0, 1) of shape [row_count, draws_per_row]."""
    bits = hashing.hash_indices(seed, np.arange(row_count * draws_per_row)) >> 11
    return bits.reshape(row_count, draws_per_row) / 2.0**53


def _validate_pixels(image: Any, row: int, key: str) -> Array:
    if isinstance(image, np.ndarray):
        if image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
            return image
        actual = f"{image.dtype} of shape {image.shape}"
    else:
        actual = format_value(image)
    hint = f". Write decode_image({key!r}) first" if isinstance(image, bytes) else ""
    raise RowError(row, f"field {key!r} is {actual}, not uint8 of shape (height, width, 3){hint}")


def _select_rows(table: Table, rows: list[int]) -> Table:
    return table if len(rows) == len(table) else table.take(np.array(rows, np.int64))
