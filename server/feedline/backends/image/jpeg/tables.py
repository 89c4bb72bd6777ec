"""Builds the lookup tables with which the kernels decode a scan."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from feedline.backends.image.jpeg import huffman
from feedline.backends.image.jpeg.parameters import ScanParameters
from feedline.protocol.columns import Array


class ScanTables(NamedTuple):
    """A scan's tables, in the layout that the kernels read."""

    quantization: Array  # Shape [components, 64], in row-major order.
    huffman: Array  # Shape [2 * components, TABLE_SIZE]: DC and then AC for each component.


@lru_cache(maxsize=8)
def build_scan_tables(parameters: ScanParameters) -> ScanTables | None:
    """Returns the tables for `parameters`, or None if a Huffman table is invalid."""
    component_count = len(parameters.quantization_tables)
    tables = ScanTables(
        np.empty((component_count, 64), np.int16),
        np.empty((2 * component_count, huffman.TABLE_SIZE), np.uint32),
    )
    tables.quantization[:, huffman.ZIGZAG] = [
        np.frombuffer(table, np.uint8) for table in parameters.quantization_tables
    ]
    definitions = parameters.huffman_tables
    for index, definition in enumerate(definitions):
        table, is_ac = tables.huffman[index], index % 2 == 1
        if index >= 2 and definition == definitions[index - 2]:  # Cb and Cr usually share tables.
            table[:] = tables.huffman[index - 2]
        elif not huffman.fill_table(table, np.frombuffer(definition, np.uint8), is_ac):
            return None
    return tables
