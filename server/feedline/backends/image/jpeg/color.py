"""Converts planes of Y, Cb and Cr to RGB, with libjpeg's chroma interpolation and rounding."""

from feedline.backends.image.simd import Pointer, Vector, vectorized
from feedline.core.jit import linked_kernel
from feedline.protocol.columns import Array

LANES = 32  # The pixels that are converted at once.
MARGIN = 16  # The columns of padding on each side of a plane.


@linked_kernel
def convert_to_rgb(
    planes: Array, chroma_step: tuple[int, int], chroma_shape: tuple[int, int], top: int, rgb: Array
) -> None:
    """Fills `rgb` from `planes`.

    Args:
        planes: uint8 of shape [1 or 3, height, MARGIN + width + MARGIN].
        chroma_step: The rows and columns of pixels that one chroma sample covers.
        chroma_shape: The rows and columns of chroma samples that lie inside the image.
        top: The row of `planes` that becomes the first of `rgb`.
        rgb: uint8 of shape [rows, width, 3]. The width must be a multiple of `LANES`.
    """
    plane_count, height, pitch = planes.shape
    y_step, x_step = chroma_step
    if x_step == 2:  # Repeats the edge samples, which have no neighbor to interpolate with.
        end = MARGIN + chroma_shape[1]
        for plane in range(1, 3):
            for row in range(chroma_shape[0]):
                planes[plane, row, MARGIN - 1] = planes[plane, row, MARGIN]
                planes[plane, row, end] = planes[plane, row, end - 1]
    plane_size = height * pitch
    for row in range(top, top + len(rgb)):
        near_row = far_row = row
        if y_step == 2:
            near_row = row >> 1
            far_row = min(max(near_row + 2 * (row & 1) - 1, 0), chroma_shape[0] - 1)
        near, far = plane_size + near_row * pitch + MARGIN, plane_size + far_row * pitch + MARGIN
        for x in range(0, rgb.shape[1], LANES):
            offset, rgb_offset = row * pitch + MARGIN + x, 3 * ((row - top) * rgb.shape[1] + x)
            if plane_count == 1:
                _convert_gray(planes, offset, rgb, rgb_offset)
            elif x_step == 1:
                _convert_full_chroma(planes, offset, plane_size, rgb, rgb_offset)
            else:
                near_offset, far_offset = near + (x >> 1), far + (x >> 1)
                _convert_subsampled(
                    planes, offset, near_offset, far_offset, plane_size, y_step, rgb, rgb_offset
                )


@vectorized
def _convert_gray(planes: Pointer, offset: Vector, rgb: Pointer, rgb_offset: Vector) -> None:
    mask = (lane // 3 for lane in range(3 * LANES))
    rgb.store(rgb_offset, planes.load(offset, LANES).shuffle(mask))


@vectorized
def _convert_full_chroma(
    planes: Pointer, offset: Vector, plane_size: Vector, rgb: Pointer, rgb_offset: Vector
) -> None:
    samples = (planes.load(offset + plane * plane_size, LANES) for plane in range(3))
    rgb.store(rgb_offset, _compute_rgb(*samples))


@vectorized
def _convert_subsampled(
    planes: Pointer,
    offset: Vector,
    near_offset: Vector,
    far_offset: Vector,
    plane_size: Vector,
    y_step: Vector,
    rgb: Pointer,
    rgb_offset: Vector,
) -> None:
    """In each direction, the nearest chroma sample has weight 3 and the next has weight 1."""
    half = LANES // 2

    def interpolate_rows(delta: Vector) -> Vector:
        near, far = (planes.load(row + delta, half).cast(16) for row in (near_offset, far_offset))
        return 3 * near + far

    def upsample_plane(plane_offset: Vector) -> Vector:
        left, center, right = (interpolate_rows(plane_offset + x) for x in (-1, 0, 1))
        # The rounding bias of even and odd pixels is 4 and 8 for 4:2:2, and 8 and 7 for 4:2:0.
        step = y_step.cast(16).broadcast(half)
        even, odd = 3 * center + left + 4 * step, 3 * center + right + 9 - step
        return even.shuffle((lane // 2 + lane % 2 * half for lane in range(LANES)), odd) >> 4

    luma = planes.load(offset, LANES)
    cb, cr = upsample_plane(plane_size * 0), upsample_plane(plane_size)
    rgb.store(rgb_offset, _compute_rgb(luma, cb, cr))


def _compute_rgb(y: Vector, cb: Vector, cr: Vector) -> Vector:
    """Returns interleaved RGB by JFIF's conversion, whose factors are scaled by 2¹⁶."""
    y, cb, cr = (y.cast(32) << 16) + (1 << 15), cb.cast(32) - 128, cr.cast(32) - 128
    red, green, blue = (
        (scaled >> 16).saturate()
        for scaled in (y + 91881 * cr, y - 22554 * cb - 46802 * cr, y + 116130 * cb)
    )
    concatenated = range(2 * LANES)
    interleaved = (lane // 3 + lane % 3 * LANES for lane in range(3 * LANES))
    return red.shuffle(concatenated, green).shuffle(interleaved, blue.shuffle(concatenated, blue))
