"""A fast decoder of Parquet columns of integer lists, such as token ids, without nulls or empties.

Arrow spends most of its time on the repetition and definition level of each value, which in such a
column are long runs. This decoder leaves anything unexpected to Arrow, including all corruption.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.protocol.columns import Array

# Fewer values are not worth the import of Numba.
MIN_VALUE_COUNT = 1 << 15
_DTYPES = {"INT32": "<i4", "INT64": "<i8"}
_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD")
_LEVELS = np.arange(4, dtype=np.uint8)
# From the format's parquet.thrift: the encodings, and the field ids of PageHeader.
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_PAGE_TYPE, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _CRC = 1, 2, 3, 4
_DATA_HEADER, _DICTIONARY_HEADER, _DATA_HEADER_V2 = 5, 7, 8
_HEADER_BY_PAGE_TYPE = {0: _DATA_HEADER, 2: _DICTIONARY_HEADER, 3: _DATA_HEADER_V2}
# The types of Thrift's compact protocol.
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12


class _DataPage(NamedTuple):
    value_count: int
    encoding: int
    repetition_levels: memoryview
    definition_levels: memoryview
    encoded_values: memoryview


def is_supported(data_type: pa.DataType, column: pq.ColumnSchema) -> bool:
    """Returns whether `read_column` accepts a field of `data_type` that is stored as `column`."""
    return (
        (pa.types.is_list(data_type) or pa.types.is_large_list(data_type))
        and pa.types.is_integer(data_type.value_type)
        and column.physical_type in _DTYPES
        and column.max_repetition_level == 1
    )


def read_column(
    stream: Any, footer: pq.FileMetaData, row_group: int, leaf: int, data_type: pa.DataType
) -> pa.Array | None:
    """Reads one column chunk.

    Args:
        stream: The open Parquet file.
        footer: Its metadata.
        row_group: The index of the row group.
        leaf: The index of a leaf column for which `is_supported` is true.
        data_type: The type of the result.

    Returns:
        The lists, or None if the caller must read the column with Arrow.
    """
    chunk = footer.row_group(row_group).column(leaf)
    if chunk.num_values < MIN_VALUE_COUNT or chunk.compression not in _CODECS:
        return None
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    if start < 0 or not 0 < chunk.total_compressed_size < 2 * chunk.total_uncompressed_size:
        return None
    stream.seek(start)
    data = memoryview(stream.read(chunk.total_compressed_size))
    max_definition_level = footer.schema.column(leaf).max_definition_level
    try:
        offsets, values = _decode_chunk(data, chunk, max_definition_level)
        _require_true(len(offsets) == footer.row_group(row_group).num_rows + 1 and offsets[0] == 0)
    except ValueError, LookupError, TypeError, RecursionError, OSError, pa.ArrowException:
        return None
    values = values.astype(data_type.value_type.to_pandas_dtype(), copy=False)
    offset_dtype = np.int64 if pa.types.is_large_list(data_type) else np.int32
    buffers = [None, pa.py_buffer(offsets.astype(offset_dtype))]
    child = pa.Array.from_buffers(data_type.value_type, len(values), [None, pa.py_buffer(values)])
    return pa.Array.from_buffers(data_type, len(offsets) - 1, buffers, children=[child])


def _decode_chunk(
    data: memoryview, chunk: pq.ColumnChunkMetaData, max_definition_level: int
) -> tuple[Array, Array]:
    """Returns the list offsets and the values."""
    dtype = np.dtype(_DTYPES[chunk.physical_type])
    values, list_starts, decoded_count = np.empty(chunk.num_values, dtype), [], 0
    dictionary = values[:0]
    for header, body in _iterate_pages(data, chunk):
        if _DICTIONARY_HEADER in header:
            entry_count, encoding = header[_DICTIONARY_HEADER][1], header[_DICTIONARY_HEADER][2]
            _require_true(encoding in (_PLAIN, _PLAIN_DICTIONARY) and not len(dictionary))
            entries = _decompress_page(body, header[_UNCOMPRESSED_SIZE], chunk)
            dictionary = np.frombuffer(entries, dtype, entry_count).copy()
            continue
        page = _parse_data_page(header, body, chunk)
        _require_true(0 <= page.value_count <= len(values) - decoded_count)
        if not page.value_count:
            continue
        levels = np.empty(page.value_count, np.uint8)
        _decode_rle(page.definition_levels, max_definition_level.bit_length(), _LEVELS, levels)
        _require_true(levels.min() == levels.max() == max_definition_level)
        _decode_rle(page.repetition_levels, 1, _LEVELS[:2], levels)
        list_starts.append(decoded_count + np.flatnonzero(levels == 0))
        page_values = values[decoded_count : decoded_count + page.value_count]
        if page.encoding == _PLAIN:
            page_values[:] = np.frombuffer(page.encoded_values, dtype, page.value_count)
        else:
            _require_true(page.encoding in (_RLE_DICTIONARY, _PLAIN_DICTIONARY))
            _decode_rle(page.encoded_values[1:], page.encoded_values[0], dictionary, page_values)
        decoded_count += page.value_count
    _require_true(decoded_count == len(values))
    return np.concatenate([*list_starts, [decoded_count]]), values


def _iterate_pages(
    data: memoryview, chunk: pq.ColumnChunkMetaData
) -> Iterator[tuple[Any, memoryview]]:
    """Yields the header and the stored body of each page."""
    offset = 0
    while offset < len(data):
        header, offset = _parse_thrift_struct(data, offset)
        body = data[offset : offset + header[_COMPRESSED_SIZE]]
        _require_true(len(body) == header[_COMPRESSED_SIZE])
        present_headers = header.keys() & _HEADER_BY_PAGE_TYPE.values()
        _require_true(present_headers == {_HEADER_BY_PAGE_TYPE[header[_PAGE_TYPE]]})
        _require_true(0 <= header[_UNCOMPRESSED_SIZE] <= chunk.total_uncompressed_size)
        _require_true(_CRC not in header or zlib.crc32(body) == header[_CRC] % 2**32)
        yield header, body
        offset += len(body)


def _parse_data_page(header: Any, body: memoryview, chunk: pq.ColumnChunkMetaData) -> _DataPage:
    if fields := header.get(_DATA_HEADER_V2):
        value_count, null_count, row_count, encoding = fields[1], fields[2], fields[3], fields[4]
        definitions_start, values_start = fields[6], fields[6] + fields[5]
        _require_true(0 <= definitions_start <= values_start <= len(body))
        _require_true(null_count == 0 and row_count >= 0)
        values, is_compressed = body[values_start:], fields.get(7, True)
        if is_compressed:
            values = _decompress_page(values, header[_UNCOMPRESSED_SIZE] - values_start, chunk)
        levels = body[:definitions_start], body[definitions_start:values_start]
        return _DataPage(value_count, encoding, *levels, values)
    fields = header[_DATA_HEADER]
    value_count, encoding, level_encodings = fields[1], fields[2], (fields[3], fields[4])
    _require_true(level_encodings == (_RLE, _RLE))
    body = _decompress_page(body, header[_UNCOMPRESSED_SIZE], chunk)
    # In version 1, each section of levels starts with its size in 4 bytes.
    definitions_start = 4 + int.from_bytes(body[:4], "little")
    definitions_size = int.from_bytes(body[definitions_start : definitions_start + 4], "little")
    values_start = definitions_start + 4 + definitions_size
    levels = body[4:definitions_start], body[definitions_start + 4 : values_start]
    return _DataPage(value_count, encoding, *levels, body[values_start:])


def _decompress_page(data: memoryview, size: int, chunk: pq.ColumnChunkMetaData) -> memoryview:
    from feedline.sources.encodings.varint import read_varint

    if chunk.compression == "UNCOMPRESSED":
        return data
    # For Snappy, Arrow does not report output that is shorter than `size`.
    _require_true(chunk.compression != "SNAPPY" or read_varint(data, 0)[0] == size)
    return memoryview(pa.decompress(data, size, chunk.compression)).cast("B")


def _decode_rle(data: memoryview, bit_width: int, table: Array, output: Array) -> None:
    from feedline.sources.encodings import rle

    _require_true(bit_width <= rle.MAX_BIT_WIDTH)
    _require_true(rle.decode_hybrid(np.frombuffer(data, np.uint8), bit_width, table, output))


def _parse_thrift_struct(data: memoryview, offset: int) -> tuple[dict[int, Any], int]:
    """Returns the fields by id of the struct at `offset`, and the offset at which it ends."""
    from feedline.sources.encodings.varint import read_varint

    fields, field_id = dict[int, Any](), 0
    while byte := data[offset]:
        id_delta, field_type, offset = byte >> 4, byte & 15, offset + 1
        _require_true(id_delta > 0 and field_type in (_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT))
        field_id += id_delta
        if field_type == _STRUCT:
            fields[field_id], offset = _parse_thrift_struct(data, offset)
        elif field_type in (_TRUE, _FALSE):
            fields[field_id] = field_type == _TRUE
        else:
            value, offset = read_varint(data, offset)
            if field_type == _BINARY:
                offset += value
            else:
                fields[field_id] = (value >> 1) ^ -(value & 1)  # Zigzag encoding.
    return fields, offset + 1


def _require_true(condition: Any) -> None:
    if not condition:
        raise ValueError
