"""Decodes and resizes images. Importing it needs the `images` extra.

Pixels are uint8 RGB of shape [height, width, 3].
"""

import io
import math
import struct
import warnings
from collections.abc import Callable

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from feedline.backends.image.jpeg import header
from feedline.backends.image.jpeg.kernel_loader import Region, load_region_decoder
from feedline.backends.image.jpeg.parameters import get_scan_parameters
from feedline.backends.image.resize import Edges, resize_image
from feedline.protocol.columns import Array
from feedline.storage.signatures import identify_format

# Above ImageNet's largest, and 200 MB when decoded.
MAX_PIXELS = 1 << 26
# libjpeg makes a full pass for each scan, which can be ten bytes. Real files have a dozen.
MAX_SCANS = 500

# Pillow supports more formats, but reads some of them by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# libjpeg's warnings for missing pixel data. Its other warnings are harmless. simplejpeg raises
# ValueError for all of them and exposes no message code, so only the text distinguishes them.
_CORRUPTION_WARNINGS = ("premature end", "bad huffman", "instead of rst")
_TRAILING_DATA_WARNING = "extraneous bytes before marker 0xd9"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA_CHUNKS = (b"iCCP", b"iTXt", b"tEXt", b"zTXt")
# For each EXIF orientation, the inverse of the transposition that displays the image upright.
_INVERSE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
_TIFF_SIGNED_INTEGER, _TIFF_WHITE_IS_ZERO = 2, 0


class ImageError(ValueError):
    """The bytes are corrupt, in an unsupported format, or past a size limit."""


def decode_image(data: bytes) -> Array:
    """Returns the pixels of the image file `data`, or raises ImageError."""
    if jpeg := _read_jpeg_header(data):
        if region := _decode_jpeg(data, jpeg, (0, 0, jpeg.width, jpeg.height), 1):
            return np.ascontiguousarray(region[0][:, : jpeg.width])
    return _decode_with_pillow(data)


def crop_image(image: bytes | Array, choose_box: Callable[[int, int], Edges], out: Array) -> None:
    """Fills `out` with a box of `image`, resized with an antialiased bilinear filter.

    Of a JPEG only the box is decoded, and at 1/2, 1/4 or 1/8 of its size if it then still has as
    many pixels as `out`.

    Args:
        image: An image file, or pixels.
        choose_box: Maps the image's height and width to the box's left, top, right and bottom.
        out: Contiguous uint8 of shape [height, width, 3].

    Raises:
        ImageError: The file cannot be decoded.
        ValueError: The box is not inside the image.
    """
    if isinstance(image, bytes) and (jpeg := _read_jpeg_header(image)):
        left, top, right, bottom = box = choose_box(jpeg.height, jpeg.width)
        max_shrink = min((bottom - top) / out.shape[0], (right - left) / out.shape[1])
        shrink = next((factor for factor in (8, 4, 2) if factor <= max_shrink), 1)
        left, top, right, bottom = (edge / shrink for edge in box)
        if region := _decode_jpeg(image, jpeg, (left, top, right, bottom), shrink):
            pixels, x, y = region
            return resize_image(pixels, (left - x, top - y, right - x, bottom - y), out)
    pixels = _decode_with_pillow(image) if isinstance(image, bytes) else image
    return resize_image(pixels, choose_box(*pixels.shape[:2]), out)


def _read_jpeg_header(data: bytes) -> header.Header | None:
    if jpeg := header.read_header(data):
        _check_size(jpeg.height, jpeg.width)
        # Checked here, because otherwise a truncated file would fail only with some crops.
        if data.rfind(b"\xff\xd9", jpeg.scan_offset) < 0:
            raise ImageError("the JPEG is cut short: it has no end-of-image marker")
    return jpeg


def _decode_jpeg(data: bytes, jpeg: header.Header, box: Edges, shrink: int) -> Region | None:
    """Returns a region that covers `box` of the image downscaled by `shrink`.

    None means that the file is left to Pillow.
    """
    left, top, right, bottom = int(box[0]), int(box[1]), math.ceil(box[2]), math.ceil(box[3])
    # Chroma is interpolated from the next row too.
    row_count = min((bottom + 2) * shrink, jpeg.height) if jpeg.height_offset else jpeg.height
    if decode_region := load_region_decoder():
        if region := decode_region(data, jpeg, (left, top, right, bottom), shrink, row_count):
            return region
    pixels = _decode_with_libjpeg(data, jpeg, row_count, shrink)
    return None if pixels is None else (pixels, 0, 0)


def _decode_with_libjpeg(
    data: bytes, jpeg: header.Header, row_count: int, shrink: int
) -> Array | None:
    """Returns the first `row_count` rows, downscaled by `shrink`, or None after a harmless warning.

    libjpeg stops early if the height in the header is reduced.
    """
    stops_early = row_count < jpeg.height
    source: bytes | bytearray = data
    if get_scan_parameters(jpeg, shrink):
        # These files must get the kernels' pixels. So libjpeg sees no metadata to warn about, and
        # a whole block of rows: simplejpeg infers the scale from the size, and with fewer than 8
        # rows several scales can give one size.
        row_count = max(row_count, 8) if shrink > 1 else row_count
        source = header.serialize_header(jpeg._replace(height=row_count)) + data[jpeg.scan_offset :]
    else:
        _check_scan_count(data)
        if stops_early:
            source = bytearray(data)
            struct.pack_into(">H", source, jpeg.height_offset or 0, row_count)
    height, width = -(-row_count // shrink), -(-jpeg.width // shrink)
    pixels = np.empty((height, width, 3), np.uint8)
    size_options = {"min_height": height, "min_width": width} if shrink > 1 else {}
    try:
        simplejpeg.decode_jpeg(source, buffer=pixels, **size_options)
    except ValueError as error:
        message = str(error).lower()
        if any(warning in message for warning in _CORRUPTION_WARNINGS):
            raise ImageError(f"the JPEG is damaged ({error})") from None
        # With a reduced height, libjpeg warns about the data of the remaining rows.
        if not (stops_early and _TRAILING_DATA_WARNING in message):
            return None
    return pixels


def _decode_with_pillow(data: bytes) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern unused metadata.
            image = Image.open(io.BytesIO(_strip_png_metadata(data)), formats=_FORMATS)
            _check_size(image.height, image.width)
            if data.startswith(b"\xff\xd8"):
                _check_scan_count(data)
            if isinstance(image, TiffImageFile):
                return _decode_tiff(image)
            return _convert_to_rgb(image)
    except UnidentifiedImageError:
        raise ImageError(_describe_unidentified(data)) from None
    except Image.DecompressionBombError:
        raise ImageError(f"it has more than the limit of {MAX_PIXELS} pixels") from None
    except ImageError, MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise ImageError(f"it is damaged ({error})") from None


def _strip_png_metadata(data: bytes) -> bytes:
    """Returns a PNG without its color profile and text, and any other file unchanged.

    They do not affect the pixels, and Pillow rejects a file in which one inflates to over 1 MiB.
    """
    if not data.startswith(_PNG_SIGNATURE):
        return data
    retained, retained_start, offset = [], 0, len(_PNG_SIGNATURE)
    while offset + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        end = offset + 12 + length  # With the length, the type and the checksum.
        if end > len(data) or chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        if chunk_type in _PNG_METADATA_CHUNKS:
            retained.append(data[retained_start:offset])
            retained_start = end
        offset = end
    return b"".join([*retained, data[retained_start:]])


def _decode_tiff(image: TiffImageFile) -> Array:
    """Returns the pixels in stored order. Pillow applies the orientation in this format alone."""
    tags = image.tag_v2
    if image.mode in ("I", "F") or _TIFF_SIGNED_INTEGER in tags.get(ExifTags.Base.SampleFormat, ()):
        raise ImageError("it has signed, floating-point or 32-bit pixels, whose range is not known")
    inverse = _INVERSE_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    stored = image if inverse is None else image.transpose(inverse)
    if not image.mode.startswith("I;16"):
        return _convert_to_rgb(stored)
    # Pillow neither scales 12-bit samples, nor inverts 16-bit ones as it does narrower ones.
    pixels = _convert_to_rgb(stored, bit_depth=tags[ExifTags.Base.BitsPerSample][0])
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
    return ~pixels if is_inverted else pixels


def _convert_to_rgb(image: Image.Image, bit_depth: int = 16) -> Array:
    """`bit_depth` is the number of bits in use if the image has 16-bit grayscale samples."""
    if image.mode.startswith("I;16"):  # `convert` would clip these, not scale them.
        return np.dstack([(np.asarray(image) >> (bit_depth - 8)).astype(np.uint8)] * 3)
    return np.array(image.convert("RGB"))


def _describe_unidentified(data: bytes) -> str:
    """Returns the error message for a file that Pillow cannot open as one of `_FORMATS`."""
    supported = ", ".join(_FORMATS)
    if (file_format := identify_format(data)) is None:
        return f"its {len(data)} bytes, which start with {data[:8]!r}, are not {supported}"
    if file_format.is_supported_image:
        return (
            f"it is {file_format.description} with an unsupported bit depth, channel layout or "
            "compression, or with a damaged header"
        )
    return f"it is {file_format.description}, and the supported formats are {supported}"


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ImageError(f"it has {width} x {height} pixels, and the limit is 1 to {MAX_PIXELS}")


def _check_scan_count(data: bytes) -> None:
    """The limit grows with the size: metadata and appended videos hold the marker by chance."""
    if data.count(b"\xff\xda") > MAX_SCANS + (len(data) >> 15):
        raise ImageError(f"the JPEG has more than the limit of {MAX_SCANS} scans")
