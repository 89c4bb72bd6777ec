"""Reads the Huffman codes of a block: ITU-T T.81, annex C and section F.2.2.

A symbol is a code for a run of zeros and a size, followed by a value of that many bits. Each table
lookup depends on the bit count from the previous one, so latency is the limit. One lookup therefore
decodes two symbols where it can, and a block outside the crop is skipped without its values.
"""

from typing import Any

import numpy as np

from feedline.backends.image.jpeg import idct
from feedline.backends.image.simd import Pointer, Vector, vectorized
from feedline.core.jit import inlined, linked_kernel
from feedline.protocol.columns import Array

# A table has an entry for each value of the next `_INDEX_BITS` bits. Three sections for longer
# codes follow: the first 16-bit value past the codes of each length, what to add to a code of each
# length to get its symbol's index, and an entry for each symbol.
_INDEX_BITS = 11
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_LIMITS = 1 << _INDEX_BITS
_OFFSETS = _LIMITS + 17
_SYMBOLS = _OFFSETS + 17
TABLE_SIZE = _SYMBOLS + 256

# The bit fields of an entry, by their lowest bit. The six lowest bits count the bits that it
# consumes. A step is the number of coefficients by which the first symbol, or both, advance.
_FIRST_BITS, _FIRST_SIZE, _SECOND_SIZE, _FIRST_STEP, _STEP = 6, 11, 15, 19, 25
_FIRST_VALUE_MASK = (1 << _SECOND_SIZE) - (1 << _FIRST_BITS)
_END_OF_BLOCK = 64  # The step of the symbol that ends a block.
_UNKNOWN = 63 << _FIRST_STEP  # The code is longer than the index, or invalid.

MAX_BLOCK_BYTES = 64 * 27 // 8
# The row-major index of each coefficient in a block, in the order of the file.
ZIGZAG = np.array(
    [
        8 * y + diagonal - y
        for diagonal in range(15)
        for y in (range(8) if diagonal % 2 else reversed(range(8)))
        if 0 <= diagonal - y < 8
    ]
)
# Values past the end of a block go to the DC coefficient, which is written afterwards.
_COEFFICIENT_OFFSETS = np.pad(ZIGZAG // 8 * idct.GROUP_WIDTH + ZIGZAG % 8, (0, 192)).astype("u1")


@linked_kernel
def fill_table(table: Array, definition: Array, is_ac: bool) -> bool:
    """Builds a lookup table.

    Args:
        table: Receives `TABLE_SIZE` entries.
        definition: The count of codes of each of the 16 lengths, and then at most 256 symbols.
        is_ac: Whether the table is for AC coefficients.

    Returns:
        False if some length has too many codes.
    """
    for index in range(_LIMITS):
        table[index] = _UNKNOWN
    code = symbol_index = 0
    for length in range(1, 17):
        if code + definition[length - 1] >= 1 << length:
            return False
        table[_OFFSETS + length] = (symbol_index - code) & 255
        for _ in range(definition[length - 1]):
            entry = _make_entry(length, definition[16 + symbol_index], is_ac)
            table[_SYMBOLS + symbol_index] = entry
            if length <= _INDEX_BITS:
                for index in range(code << _INDEX_BITS - length, code + 1 << _INDEX_BITS - length):
                    table[index & _INDEX_MASK] = entry
            code, symbol_index = code + 1, symbol_index + 1
        table[_LIMITS + length] = code << 16 - length
        code <<= 1
    if is_ac:
        _pair_symbols(table)
    return True


@inlined
def _pair_symbols(table: Array) -> None:
    """Adds a second symbol to each entry whose index also holds that symbol's code."""
    for index in range(_LIMITS):
        first = np.int64(table[index])
        # This entry may be paired already, which does not change the fields of its first symbol.
        second = np.int64(table[index << (first & 63) & _INDEX_MASK])
        bits, size = second >> _FIRST_BITS & 31, second >> _FIRST_SIZE & 15
        second_step = second >> _FIRST_STEP & 63
        step = _END_OF_BLOCK if second_step == 1 and not size else second_step
        second_fields = bits + (size << _SECOND_SIZE) + (step << _STEP)
        is_known = (first != _UNKNOWN) & (second != _UNKNOWN)
        fits = (first >> _STEP < _END_OF_BLOCK) & ((first & 63) + bits - size <= _INDEX_BITS)
        table[index] = first + second_fields * (is_known & fits)  # Avoids a branch.


@inlined
def _make_entry(length: int, symbol: int, is_ac: bool) -> int:
    run, size = symbol >> 4, symbol & 15
    if size > 10 if is_ac else symbol > 11:
        return _UNKNOWN
    bits = length + size
    # The end of a block is read as one more zero, so that it needs no branch of its own.
    first, step = (run + 1, run + 1) if size or run == 15 else (1, _END_OF_BLOCK)
    return bits | bits << _FIRST_BITS | size << _FIRST_SIZE | first << _FIRST_STEP | step << _STEP


@vectorized
def peek_bits(stream: Pointer, position: Vector) -> Vector:
    """Returns the `64 - position % 8` bits of `stream` from bit `position` on, left-aligned."""
    return stream.load(position >> 3, 8).to_big_endian_word() << (position & 7)


@inlined
def _consume_bits(stream: Array, position: int, word: int, entry: int) -> tuple[int, int, int]:
    """Returns the position after the bits of `entry`, the 64 bits there, and their table index."""
    # The CPU masks shift counts for free. The sum uses another mask, so that LLVM does not share
    # one masking instruction and make the shift wait for it.
    shifted = word << (entry & 63)
    refill: Any = np.int64(np.uint64(peek_bits(stream, position + 64)) >> np.uint64(-entry & 63))
    # The index comes from `shifted`, so the next lookup does not wait for the refill.
    return position + (entry & 31), shifted | refill, shifted >> 64 - _INDEX_BITS & _INDEX_MASK


@inlined
def _search_codes(tables: Array, table_index: int, word: int) -> int:
    """Returns the entry of the one symbol at the start of `word`, whatever its code's length."""
    prefix = word >> 48 & 0xFFFF
    for length in range(1, 17):
        if prefix < _get_entry(tables, table_index, _LIMITS + length):
            offset = _get_entry(tables, table_index, _OFFSETS + length)
            symbol_index = (prefix >> 16 - length) + offset & 255
            return _get_entry(tables, table_index, _SYMBOLS + symbol_index)
    return _UNKNOWN


@vectorized
def _get_entry(tables: Pointer, table_index: Vector, index: Vector) -> Vector:
    return tables.add_offset(table_index * TABLE_SIZE).load_scalar(index)


@inlined
def _extract_value(word: int, stop: int, size: int) -> int:
    """Returns the value of the `size` bits before bit `stop`. A leading 0 makes it negative."""
    mask = (1 << size) - 1
    bits = word >> (-stop & 63) & mask
    return bits - (mask & (2 * bits - mask) >> 63)


@inlined
def read_block(
    stream: Array,
    position: int,
    word: int,
    tables: Array,
    component: int,
    blocks: Array | None,
    offset: int,
) -> tuple[int, int, int]:
    """Reads the coefficients of one block.

    Args:
        stream: The unstuffed scan. It must have `MAX_BLOCK_BYTES` after `position`.
        position: The index of the block's first bit.
        word: The 64 bits at `position`.
        tables: `ScanTables.huffman`.
        component: The index of the block's component.
        blocks: Receives the AC coefficients in the layout of `idct`. None skips them.
        offset: The start of the block in `blocks`.

    Returns:
        The next `position` (-1 for invalid codes), the next `word`, and the DC difference.
    """
    entry = _get_entry(tables, 2 * component, word >> 64 - _INDEX_BITS & _INDEX_MASK)
    if entry == _UNKNOWN:
        entry = _search_codes(tables, 2 * component, word)
        if entry == _UNKNOWN:
            return -1, 0, 0
    dc_difference = _extract_value(word, entry & 63, entry >> _FIRST_SIZE & 15)
    position, word, index = _consume_bits(stream, position, word, entry)
    last = 0  # `first` and `last` are the zigzag indices of an entry's two coefficients.
    while last < 63:
        entry = _get_entry(tables, 2 * component + 1, index)
        first = last + (entry >> _FIRST_STEP & 63)
        if first >= 63:
            if entry == _UNKNOWN:
                entry = _search_codes(tables, 2 * component + 1, word)
                first = last + (entry >> _FIRST_STEP & 63)
            if first > 63 or entry == _UNKNOWN:
                return -1, 0, 0
            if first == 63:
                # A full block has no end symbol, so a second symbol belongs to the next block.
                first_bits = entry >> _FIRST_BITS & 31
                entry = entry & _FIRST_VALUE_MASK | first_bits | _END_OF_BLOCK << _STEP
        last += entry >> _STEP
        if blocks is not None:
            # An entry of one symbol has a second value of 0, which the first overwrites.
            value = _extract_value(word, entry & 63, entry >> _SECOND_SIZE & 15)
            blocks[np.uint64(offset + _COEFFICIENT_OFFSETS[last & 255])] = value
            value = _extract_value(word, entry >> _FIRST_BITS & 31, entry >> _FIRST_SIZE & 15)
            blocks[np.uint64(offset + _COEFFICIENT_OFFSETS[first & 255])] = value
        position, word, index = _consume_bits(stream, position, word, entry)
    return position if last == 63 or entry >> _STEP >= _END_OF_BLOCK else -1, word, dc_difference
