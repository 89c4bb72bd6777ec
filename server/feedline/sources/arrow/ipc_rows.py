"""Fetches only the bytes that Arrow reads to validate and copy some rows of a remote batch.

A shuffled block needs about one row of each batch, so fetching complete batches would multiply the
bytes that are downloaded.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.common.hashing import Indices
from feedline.storage.file_views import FileView

_BINARY_ARRAYS = pa.BinaryArray | pa.LargeBinaryArray
_STRING_ARRAYS = pa.StringArray | pa.LargeStringArray
_LIST_ARRAYS = pa.ListArray | pa.LargeListArray
_ARRAYS_WITH_OFFSETS = _BINARY_ARRAYS | _STRING_ARRAYS | _LIST_ARRAYS
_ARRAYS_WITH_INT64_OFFSETS = pa.LargeBinaryArray | pa.LargeStringArray | pa.LargeListArray


class ArrayRanges(NamedTuple):
    """The row ranges from `starts[i]` up to `stops[i]` of an array whose buffers are in a view."""

    array: pa.Array
    starts: Indices
    stops: Indices
    all_offsets: bool = False  # Whether to fetch the validity and offsets of the other rows too.
    # Arrow validates all of a child array: its offsets and its text.
    is_child: bool = False


def fetch_rows(view: FileView, requests: list[ArrayRanges]) -> None:
    """Fetches the bytes of `requests` into `view`, with a round trip for each level of offsets."""
    while requests := [request._replace(array=_get_storage(request.array)) for request in requests]:
        starts, stops = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for request in requests:
            for buffer, buffer_starts, buffer_stops in _iterate_buffer_ranges(request):
                if buffer:
                    offset = buffer.address - view.data.address
                    starts.append(offset + np.ravel(buffer_starts).clip(0, len(buffer)))
                    stops.append(offset + np.ravel(buffer_stops).clip(0, len(buffer)))
        view.fetch_ranges(np.concatenate(starts), np.concatenate(stops))
        requests = [child for request in requests for child in _iterate_child_ranges(request)]


def _get_storage(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _iterate_buffer_ranges(request: ArrayRanges) -> Iterator[tuple[pa.Buffer | None, Any, Any]]:
    """Yields buffers with the starts and stops in bytes that are known without reading offsets."""
    array, starts, stops, all_offsets, is_child = request
    buffers = array.buffers()
    offset_starts, offset_stops = (0, len(array)) if all_offsets or is_child else (starts, stops)
    yield buffers[0], offset_starts // 8, offset_stops // 8 + 1  # The validity bitmap.
    if isinstance(array, pa.IntegerArray | pa.FloatingPointArray):
        yield buffers[1], starts * array.type.byte_width, stops * array.type.byte_width
    elif isinstance(array, _ARRAYS_WITH_OFFSETS):
        width = 8 if isinstance(array, _ARRAYS_WITH_INT64_OFFSETS) else 4
        yield buffers[1], offset_starts * width, (offset_stops + 1) * width
    elif not isinstance(array, pa.StructArray | pa.FixedSizeListArray):
        yield from ((buffer, 0, len(buffer)) for buffer in buffers if buffer)
    if isinstance(array, _STRING_ARRAYS) and is_child and buffers[2]:
        yield buffers[2], 0, len(buffers[2])


def _iterate_child_ranges(request: ArrayRanges) -> Iterator[ArrayRanges]:
    """Yields the requests of the next level. The offsets of `request` must have been fetched."""
    array, starts, stops, *_ = request
    if isinstance(array, pa.StructArray):
        for field_index in range(array.type.num_fields):
            yield ArrayRanges(array.field(field_index), starts, stops, is_child=True)
    elif isinstance(array, pa.FixedSizeListArray):
        size = array.type.list_size
        yield ArrayRanges(array.values, starts * size, stops * size, is_child=True)
    elif isinstance(array, _ARRAYS_WITH_OFFSETS) and len(array):
        buffers = array.buffers()
        offset_dtype = "<i8" if isinstance(array, _ARRAYS_WITH_INT64_OFFSETS) else "<i4"
        offsets = np.frombuffer(buffers[1], offset_dtype)
        # Corrupt offsets fetch the wrong bytes, and Arrow's validation then rejects them.
        starts, stops = (
            offsets.take(rows, mode="clip").astype(np.int64) for rows in (starts, stops)
        )
        if isinstance(array, _LIST_ARRAYS):
            yield ArrayRanges(array.values, starts, stops, is_child=True)
        elif data := buffers[2]:
            byte_array = pa.Array.from_buffers(pa.uint8(), len(data), [None, data])
            yield ArrayRanges(byte_array, starts, stops)
