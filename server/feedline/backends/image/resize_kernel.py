"""The compiled bilinear resize.

Both passes blend whole lines of bytes. For the horizontal pass, a strip of rows is transposed, so
that each column of pixels is such a line.
"""

import math

import numpy as np

from feedline.backends.image import simd
from feedline.backends.image.resize import MAX_PRECISION, Edges, count_taps
from feedline.backends.image.simd import Pointer, Vector, vectorized
from feedline.core.jit import inlined, linked_kernel
from feedline.protocol.columns import Array

_LANES = 32  # The bytes that are blended at once, and the rows in a strip.
_TILE = 16  # The side of the squares that are transposed.

# Each output pixel's first input index, its weights from there on, and the weights' precision.
_Filter = tuple[Array, Array, int]


def resize_with_kernel(pixels: Array, box: Edges, out: Array) -> None:
    """Implements `resize.resize_image`. `box` must be inside `pixels`."""
    left, top, right, bottom = box
    x, y = int(left), int(top)
    width, height = math.ceil(right) - x, math.ceil(bottom) - y
    if 3 * width < _LANES or not (pixels.flags.c_contiguous and pixels.flags.writeable):
        # Lines must be a vector long, and Numba would compile again for another array type.
        cropped = pixels[y : y + height, x : x + width]
        pixels = np.zeros((height, max(width, _LANES), 3), np.uint8)
        pixels[:, :width], offset = cropped, 0
    else:
        offset = 3 * (y * pixels.shape[1] + x)
    vertical = _build_filter(top - y, bottom - y, out.shape[0])
    horizontal = _build_filter(left - x, right - x, out.shape[1])
    row_bytes, out_row_bytes = max(3 * width, _LANES), 3 * out.shape[1]
    strips = np.empty((2, _LANES * (max(row_bytes, out_row_bytes) + 2 * _LANES)), np.uint8)
    out_rows = out.reshape(-1, out_row_bytes)
    _resize_strips(pixels, offset, row_bytes, vertical, horizontal, strips[0], strips[1], out_rows)


def _build_filter(start: float, stop: float, size: int) -> _Filter:
    shape = size, count_taps(start, stop, size)
    first_indices, weights = np.empty(size, np.int64), np.empty(shape, np.int16)
    exact = np.empty(shape, np.float64)
    precision = _compute_weights(float(start), float(stop), first_indices, exact, weights)
    return first_indices, weights, precision


@linked_kernel
def _compute_weights(
    start: float, stop: float, first_indices: Array, exact: Array, weights: Array
) -> int:
    size, tap_count = exact.shape
    scale = (stop - start) / size
    radius = max(scale, 1.0)
    slope, max_weight = 1 / radius, 0.0
    for index in range(size):
        center = start + (index + 0.5) * scale - 0.5
        first = max(min(math.floor(center - radius) + 1, math.ceil(stop) - tap_count), 0)
        first_indices[index] = first
        total = 0.0
        for tap in range(tap_count):
            exact[index, tap] = max(1 - abs((first + tap - center) * slope), 0.0)
            total += exact[index, tap]
        for tap in range(tap_count):
            exact[index, tap] /= total
            max_weight = max(max_weight, exact[index, tap])
    precision = MAX_PRECISION
    while max_weight * (1 << precision) + 0.5 >= 1 << 15:
        precision -= 1
    for index in range(size):
        for tap in range(tap_count):
            weights[index, tap] = int(exact[index, tap] * (1 << precision) + 0.5)
    return precision


@linked_kernel
def _resize_strips(
    pixels: Array,
    offset: int,
    row_bytes: int,
    vertical: _Filter,
    horizontal: _Filter,
    blended: Array,
    transposed: Array,
    out: Array,
) -> None:
    """The box starts at byte `offset`. Both strip buffers need two vectors of padding per row."""
    height, out_row_bytes = out.shape
    pitch = -(-max(row_bytes, out_row_bytes) // _LANES) * _LANES
    row_pitch, column_bytes = 3 * pixels.shape[1], 3 * _LANES
    for top in range(0, height, _LANES):
        row_count = min(_LANES, height - top)
        for y in range(row_count):
            _blend_line(pixels, offset, row_pitch, row_bytes, vertical, top + y, blended, y * pitch)
        _transpose_strip(blended, _LANES, row_bytes, pitch, transposed, _LANES)
        for x in range(out_row_bytes // 3):
            _blend_line(
                transposed, 0, column_bytes, column_bytes, horizontal, x, blended, x * column_bytes
            )
        _transpose_strip(blended, out_row_bytes, _LANES, _LANES, transposed, pitch)
        for y in range(row_count):
            for index in range(np.uint64(out_row_bytes)):
                out[top + y, index] = transposed[np.uint64(y * pitch) + index]


@inlined
def _blend_line(
    source: Array,
    offset: int,
    pitch: int,
    length: int,
    line_filter: _Filter,
    line_index: int,
    out: Array,
    out_offset: int,
) -> None:
    first_indices, weights, precision = line_filter
    offset, tap_count = offset + first_indices[line_index] * pitch, weights.shape[1]
    first_tap = line_index * tap_count
    for column in range(0, length, _LANES):
        x = min(column, length - _LANES)  # The last vector overlaps, to stay inside the line.
        _blend_vector(
            source, offset + x, pitch, weights, first_tap, tap_count, precision, out, out_offset + x
        )


@vectorized
def _blend_vector(
    source: Pointer,
    offset: Vector,
    pitch: Vector,
    weights: Pointer,
    first_tap: Vector,
    tap_count: Vector,
    precision: Vector,
    out: Pointer,
    out_offset: Vector,
) -> None:
    def compute_term(tap: Vector) -> Vector:
        # The mask tells LLVM that a weight has 15 bits, which allows a cheaper multiplication.
        weight = weights.load(first_tap + tap, 1).shuffle([0] * _LANES).cast(32) & 0x7FFF
        return source.load(offset + tap * pitch, _LANES).cast(32) * weight

    shift = precision.cast(32).broadcast(_LANES)
    half = (shift * 0 + 1) << (shift - 1)
    out.store(out_offset, (simd.sum_terms(half, tap_count, compute_term) >> shift).saturate())


@inlined
def _transpose_strip(
    source: Array, row_count: int, column_count: int, pitch: int, out: Array, out_pitch: int
) -> None:
    """Transposes whole tiles, from rows `pitch` bytes apart to rows `out_pitch` bytes apart."""
    for y in range(0, row_count, _TILE):
        for x in range(0, column_count, _LANES):
            _transpose_tiles(source, y * pitch + x, pitch, out, x * out_pitch + y, out_pitch)


@vectorized
def _transpose_tiles(
    source: Pointer,
    offset: Vector,
    pitch: Vector,
    out: Pointer,
    out_offset: Vector,
    out_pitch: Vector,
) -> None:
    rows = simd.transpose_tiles([source.load(offset + y * pitch, _LANES) for y in range(_TILE)])
    for x in range(0, _LANES, _TILE):
        for y, row in enumerate(rows):
            out.store(out_offset + (x + y) * out_pitch, row.shuffle(range(x, x + _TILE)))
