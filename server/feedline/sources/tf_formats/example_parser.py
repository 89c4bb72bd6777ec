"""Locates the features of many serialized tf.train.Example records at once, with NumPy.

Protobuf would create several Python objects for each feature of each record. This parser accepts
only the canonical layout that writers produce. Protobuf converts any other layout to that one, and
decides whether a record is valid.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from feedline.common.hashing import Indices
from feedline.core.table import ListColumn
from feedline.protocol.columns import Array, compute_offsets, expand_ranges

# A feature's kind is the protobuf tag of its list.
ABSENT, EMPTY, BYTES, FLOATS, INTS = -1, 0, 0x0A, 0x12, 0x1A
_FIELD_1_TAG, _FIELD_2_TAG = 0x0A, 0x12  # Of length-delimited fields.
_MAX_LENGTH_BYTES = 5
# Below this mean size in bytes, indexing every byte is faster than slicing each value.
_MIN_SLICED_BYTES = 64
# TensorFlow's example.proto and feature.proto, as far as the wire format goes.
_PROTO = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Ints" oneof_index: 0 }
}
message_type {
  name: "Features" field { name: "feature" number: 1 label: 3 type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type {
  name: "Example" field { name: "features" number: 1 type_name: "Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES }
}
"""


class IrregularLayoutError(Exception):
    """At least one record is invalid, or is not in the canonical layout."""


@dataclass(frozen=True)
class Spans(Sequence[bytes]):
    """The byte strings `data[starts[i] : stops[i]]`, which are copied only on access."""

    data: bytes
    starts: Indices
    stops: Indices

    @classmethod
    def from_values(cls, values: Sequence[bytes]) -> Spans:
        """Returns `values` as Spans. They are concatenated unless they already are Spans."""
        if isinstance(values, Spans):
            return values
        offsets = compute_offsets(list(map(len, values)))
        return cls(b"".join(values), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, row: Any) -> Any:
        return self.data[self.starts[row] : self.stops[row]]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._slice_values(self.data))

    def to_arrays(self, dtype: np.dtype[Any]) -> ListColumn:
        """Returns each value as an array of `dtype`, whose itemsize must divide its size."""
        sizes = self.stops - self.starts
        if sizes.sum() < _MIN_SLICED_BYTES * len(sizes):
            packed: Any = np.frombuffer(self.data, np.uint8)[expand_ranges(self.starts, sizes)]
        else:
            packed = bytearray().join(self._slice_values(memoryview(self.data)))
        return ListColumn(compute_offsets(sizes // dtype.itemsize), np.frombuffer(packed, dtype))

    def _slice_values(self, data: Any) -> list[Any]:
        ranges = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        return [data[start:stop] for start, stop in ranges]


class FeatureLocations(NamedTuple):
    """The kind of one feature in each record, and the byte range of its list message."""

    kinds: Indices
    starts: Indices
    stops: Indices

    def select_rows(self, rows: Array) -> FeatureLocations:
        """Returns the locations at the indices `rows`."""
        return FeatureLocations(self.kinds[rows], self.starts[rows], self.stops[rows])


@cache
def _get_message_class(name: str) -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_PROTO, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _parse_message(name: str, data: bytes) -> Any:
    try:
        return _get_message_class(name).FromString(data)
    except DecodeError:
        raise IrregularLayoutError from None


def canonicalize_record(record: bytes) -> bytes | None:
    """Returns `record` in the canonical layout, or None if it is not an Example."""
    try:
        example = _parse_message("Example", record)
    except IrregularLayoutError:
        return None
    # Protobuf accepts many other byte strings, as messages that have only unknown fields.
    if example.feature_lists or (record and record[0] != _FIELD_1_TAG):
        return None
    example.DiscardUnknownFields()
    return example.SerializeToString()


class Examples:
    """An index of the feature map entries in `records`.

    The constructor and every method may raise IrregularLayoutError.
    """

    def __init__(self, records: Spans) -> None:
        self._data = records.data
        self._bytes = np.frombuffer(self._data, np.uint8)
        self._record_count = len(records)
        offsets, stops = self._enter_single_fields(records.starts, records.stops), records.stops
        rows = np.arange(len(records))
        # Each iteration finds the next entry of every record that has one.
        entries = [(rows[:0], offsets[:0], offsets[:0])]
        while (has_more := offsets < stops).any():
            rows, offsets, stops = rows[has_more], offsets[has_more], stops[has_more]
            starts, offsets = self._parse_fields(offsets, stops, _FIELD_1_TAG)
            entries.append((rows, starts, offsets))
        self._entry_rows, starts, stops = map(np.concatenate, zip(*entries, strict=True))
        self._name_starts, name_stops = self._parse_fields(starts, stops, _FIELD_1_TAG)
        self._name_sizes = name_stops - self._name_starts
        starts, feature_stops = self._parse_fields(name_stops, stops, _FIELD_2_TAG)
        kinds = np.where(starts < stops, self._read_tags(starts), EMPTY).astype(np.int64)
        _require_all(feature_stops == stops)
        _require_all((starts == stops) | (kinds == BYTES) | (kinds == FLOATS) | (kinds == INTS))
        self._entries = FeatureLocations(
            kinds, self._enter_single_fields(starts, stops, None), stops
        )

    def list_names(self) -> list[str]:
        """Returns the sorted names of the features that any record has."""
        entries, names = np.arange(len(self._entry_rows)), []
        while len(entries):
            start = self._name_starts[entries[0]]
            name = self._data[start : start + self._name_sizes[entries[0]]]
            entries = entries[~self._match_name(entries, name)]
            try:
                names.append(name.decode())
            except UnicodeDecodeError:
                raise IrregularLayoutError from None
        return sorted(names)

    def find_feature(self, name: str) -> FeatureLocations:
        """Returns the location of the feature `name` in each record. Its kind may be ABSENT."""
        entries = np.flatnonzero(self._match_name(np.arange(len(self._entry_rows)), name.encode()))
        rows = self._entry_rows[entries]
        _require_all(np.bincount(rows) <= 1)
        locations = FeatureLocations(
            np.full(self._record_count, ABSENT), *np.zeros((2, self._record_count), np.int64)
        )
        for column, values in zip(locations, self._entries.select_rows(entries), strict=True):
            column[rows] = values
        return locations

    def decode_numbers(self, locations: FeatureLocations, kind: int) -> ListColumn:
        """Returns the lists at `locations`. Each must be EMPTY or of `kind`: INTS or FLOATS."""
        from feedline.sources.encodings import varint

        starts = self._enter_single_fields(locations.starts, locations.stops)
        if kind == FLOATS:
            _require_all((locations.stops - starts) % 4 == 0)
            return Spans(self._data, starts, locations.stops).to_arrays(np.dtype("<f4"))
        offsets, values, is_valid = varint.decode_ranges(self._bytes, starts, locations.stops)
        if not is_valid:
            raise IrregularLayoutError
        return ListColumn(offsets, values)

    def decode_bytes(self, locations: FeatureLocations) -> Sequence[Any]:
        """Returns the lists at `locations`, each of which must be EMPTY or BYTES.

        A list of exactly one value is returned as that value. If all lists are so, the result is
        Spans, and nothing is copied.
        """
        nonempty = np.flatnonzero(locations.starts < locations.stops)
        starts, stops = locations.starts.copy(), np.full(len(locations.stops), -1)
        starts[nonempty], stops[nonempty] = self._parse_fields(
            starts[nonempty], locations.stops[nonempty], _FIELD_1_TAG
        )
        single_values = Spans(self._data, starts, locations.stops)
        if not (other_rows := np.flatnonzero(stops != locations.stops).tolist()):
            return single_values
        values: list[Any] = list(single_values)
        for row in other_rows:
            message = self._data[locations.starts[row] : locations.stops[row]]
            items = _parse_message("Bytes", message).value
            values[row] = items[0] if len(items) == 1 else list(items)
        return values

    def _read_tags(self, offsets: Indices) -> Array:
        """Clipping is safe: a field past the end of the data fails the check of its size."""
        return self._bytes.take(offsets, mode="clip")

    def _match_name(self, entries: Indices, name: bytes) -> Array:
        """Returns for each of `entries` whether its key is `name`."""
        matches = self._name_sizes[entries] == len(name)
        if name and matches.any():
            substrings = np.ndarray(
                len(self._data) - len(name) + 1, f"S{len(name)}", self._data, strides=1
            )
            keys = substrings[self._name_starts[entries[matches]]]
            matches[matches] = keys == name.rstrip(b"\0")
        return matches

    def _parse_fields(
        self, offsets: Indices, limits: Indices, tag: int | None
    ) -> tuple[Indices, Indices]:
        """Returns the starts and stops of the payloads of length-delimited fields at `offsets`."""
        from feedline.sources.encodings import varint

        if tag is not None:
            _require_all(self._read_tags(offsets) == tag)
        sizes, starts = varint.decode_at_offsets(self._bytes, offsets + 1, _MAX_LENGTH_BYTES)
        _require_all((sizes >= 0) & (starts + sizes <= limits))
        return starts, starts + sizes

    def _enter_single_fields(
        self, starts: Indices, stops: Indices, tag: int | None = _FIELD_1_TAG
    ) -> Indices:
        """Returns the payload's start in each message, which must have at most one field."""
        nonempty, payload_starts = starts < stops, stops.copy()
        payload_starts[nonempty], payload_stops = self._parse_fields(
            starts[nonempty], stops[nonempty], tag
        )
        _require_all(payload_stops == stops[nonempty])
        return payload_starts


def _require_all(conditions: Array) -> None:
    if not conditions.all():
        raise IrregularLayoutError
