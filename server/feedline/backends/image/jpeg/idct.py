"""The inverse DCT of blocks, to 8, 4, 2 or 1 pixels a side, with libjpeg's rounding."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from feedline.backends.image import simd
from feedline.backends.image.simd import Pointer, Vector, vectorized
from feedline.core.jit import inlined, linked_kernel
from feedline.protocol.columns import Array

# Adjacent blocks are transformed as a group, whose coefficients are laid out like its pixels.
GROUP_BLOCKS = 4
GROUP_WIDTH = 8 * GROUP_BLOCKS

# By side: each coefficient's weight in the pixels of the first half of a line, times 2¹⁶ / side.
# The second half mirrors the first, with the odd coefficients negated. These are products of the
# constants in libjpeg's accurate integer method, so some differ from the cosines in the last digit.
_WEIGHTS = {
    8: (
        (8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260),
        (8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436),
        (8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633),
        (8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363),
    ),
    4: (
        (16384, 20995, 15137, 7373, 0, -4926, -6270, -4176),
        (16384, 8697, -15137, -17799, 0, 11893, 6270, -1730),
    ),
    2: ((32768, 29692, 0, -10426, 0, 6967, 0, -5906),),
}
_PAIRS = ((0, 4), (2, 6), (1, 3), (5, 7))  # The even coefficients, and then the odd ones.


@inlined
def get_block_offset(block_index: int) -> int:
    """Returns the offset of the DC coefficient of block `block_index` in a row of blocks."""
    return block_index // GROUP_BLOCKS * 8 * GROUP_WIDTH + block_index % GROUP_BLOCKS * 8


def _transform_lines(coefficients: list[Vector], side: int, shift: int, bias: int) -> list[Vector]:
    """Runs one pass of the transform on all the lines of a group at once."""
    shift += (8 // side).bit_length() - 1
    halves, lanes = [], range(GROUP_WIDTH)
    for half in (0, 4):  # Sums have twice as many bits, so each vector gives two.
        mask = [lane - lane % 8 + half + lane % 8 // 2 + lane % 2 * GROUP_WIDTH for lane in lanes]
        pairs = [(a, b, coefficients[a].shuffle(mask, coefficients[b])) for a, b in _PAIRS]
        first, second = [], []
        for weights in _WEIGHTS[side]:
            terms = [pair.sum_pairs(weights[a], weights[b]) for a, b, pair in pairs]
            even = terms[0] + ((2 * bias + 1) << (shift - 1)) + terms[1]
            odd = terms[2] + terms[3]
            first.append((even + odd) >> shift)
            second.append((even - odd) >> shift)
        halves.append(first + second[::-1])
    mask = [lane // 8 * 4 + lane % 4 + lane % 8 // 4 * GROUP_WIDTH // 2 for lane in lanes]
    return [low.shuffle(mask, high).saturate(16) for low, high in zip(*halves, strict=True)]


def _find_overflow(vectors: list[Vector], bits: int) -> Vector:
    """Returns the first lane with an int16 value outside ±2**bits, or else the lane count."""
    biased = reduce(or_, (vector + (1 << bits) for vector in vectors))
    return ((biased | biased + (0x8000 - (2 << bits))) >> 15).find_lane(-1)


def _make_transform(side: int) -> Callable[..., int]:
    def transform_group(
        blocks: Pointer,
        offset: Vector,
        quantization: Pointer,
        table_offset: Vector,
        planes: Pointer,
        out_offset: Vector,
        pitch: Vector,
    ) -> Vector:
        rows = []
        for y in range(8):
            row = blocks.load(offset + y * GROUP_WIDTH, GROUP_WIDTH)
            blocks.store(offset + y * GROUP_WIDTH, row * 0)
            factors = quantization.load(table_offset + 8 * y, 8).shuffle([*range(8)] * GROUP_BLOCKS)
            # libjpeg multiplies in 16 bits, except for blocks of one pixel.
            rows.append(
                row.cast(32, signed=True) * factors.cast(32) if side == 1 else row * factors
            )
        if side == 1:
            samples = rows[0] + 4 >> 3
            first_overflow = _find_overflow([samples.saturate(16)], 9)
            rows = [samples + 128]
        else:
            rows = _transform_lines(rows, side, 11, 0)
            first_overflow = _find_overflow(rows, 14)
            columns = simd.transpose_tiles(rows * (8 // side))
            rows = simd.transpose_tiles(_transform_lines(columns, side, 18, 128) * (8 // side))
        mask = [x for x in range(GROUP_WIDTH) if x % 8 < side]
        for y, row in enumerate(rows[:side]):
            planes.store(out_offset + y * pitch, row.shuffle(mask).saturate())
        return first_overflow

    return vectorized(transform_group)


_IDCT_8, _IDCT_4, _IDCT_2, _IDCT_1 = map(_make_transform, (8, 4, 2, 1))


@linked_kernel
def transform_blocks(
    blocks: Array,
    offset: int,
    block_count: int,
    quantization: Array,
    table_offset: int,
    side: int,
    planes: Array,
    out_offset: int,
) -> bool:
    """Writes the samples of a row of blocks, in whole groups, and resets the blocks to zero.

    Args:
        blocks: Quantized coefficients.
        offset: The start of the row in `blocks`.
        block_count: The blocks in the row.
        quantization: The quantization tables.
        table_offset: The start of this row's table in `quantization`.
        side: The side of a decoded block: 8, 4, 2 or 1.
        planes: Receives the samples.
        out_offset: The flat index of the first sample in `planes`.

    Returns:
        False if the coefficients are larger than any image has. libjpeg's arithmetic overflows on
        such a corrupt file, and so its pixels would differ from these.
    """
    pitch = planes.shape[2]
    for _ in range(0, block_count, GROUP_BLOCKS):
        if side == 8:
            lane = _IDCT_8(blocks, offset, quantization, table_offset, planes, out_offset, pitch)
        elif side == 4:
            lane = _IDCT_4(blocks, offset, quantization, table_offset, planes, out_offset, pitch)
        elif side == 2:
            lane = _IDCT_2(blocks, offset, quantization, table_offset, planes, out_offset, pitch)
        else:
            lane = _IDCT_1(blocks, offset, quantization, table_offset, planes, out_offset, pitch)
        if lane < GROUP_WIDTH:  # The first lane that overflows.
            return False
        offset, out_offset = offset + 8 * GROUP_WIDTH, out_offset + GROUP_BLOCKS * side
    return True
