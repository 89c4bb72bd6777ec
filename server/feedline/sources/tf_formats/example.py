"""Decodes tf.train.Example records to columns, without TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from feedline.core.interfaces import Requirements
from feedline.core.table import MISSING, Column, format_value, to_rows
from feedline.sources.tf_formats.example_parser import (
    ABSENT,
    BYTES,
    EMPTY,
    FLOATS,
    INTS,
    Examples,
    FeatureLocations,
    IrregularLayoutError,
    Spans,
    canonicalize_record,
)

RejectCallback = Callable[[int, str], None]  # Takes a record's index and an error message.

_KIND_BY_TYPE = {int: INTS, float: FLOATS, bytes: BYTES, str: BYTES}
_KIND_NAMES = {INTS: "an int64_list", FLOATS: "a float_list", BYTES: "a bytes_list"}


class Feature(NamedTuple):
    """A declared feature. Its `str` is the type as the user wrote it, and enters fingerprints."""

    name: str
    value_type: type  # int, float, bytes, str, or the NumPy type of numbers stored as bytes.
    is_list: bool

    def __str__(self) -> str:
        type_name = self.value_type.__name__
        return f"list[{type_name}]" if self.is_list else type_name


class _InvalidRecordsError(Exception):
    def __init__(self, messages: dict[int, str]) -> None:
        self.messages = messages  # By row.


@dataclass(frozen=True)
class ExampleDecoder:
    """Turns serialized records into rows of their features, or of the one field "record".

    Attributes:
        raw: True keeps each record as bytes, and a NumPy type reads it as an array of that type.
        features: The declared features, or None to decode those that the records have.
        required_names: Without `features`, the features to decode. None means all.
        optional_names: Without `features`, more features to decode if any record has them.
    """

    raw: bool | type = False
    features: tuple[Feature, ...] | None = None
    required_names: frozenset[str] | None = None
    optional_names: frozenset[str] = frozenset()

    @classmethod
    def create(cls, features: Mapping[str, Any] | None, raw: bool | type) -> ExampleDecoder:
        """Returns the decoder for the `features` and `raw` arguments of `read_tfrecord`.

        Raises:
            TypeError: An argument is invalid, or both are given.
        """
        if features is None:
            if not (isinstance(raw, int) or _is_numpy_type(raw)):
                raise TypeError(
                    f"raw must be True, False or a type such as np.uint16, not {raw!r}."
                )
            return cls(raw if isinstance(raw, type) else bool(raw))
        if raw or not isinstance(features, Mapping) or not features:
            raise TypeError(
                "features maps names to types, as in {'label': int, 'tokens': list[int]}, and "
                "cannot go with raw."
            )
        return cls(False, tuple(_parse_feature(*item) for item in features.items()))

    def get_arguments(self) -> Any:
        """Returns the plain values that identify this decoder in a fingerprint."""
        raw = getattr(self.raw, "__name__", self.raw)
        return raw, [(feature.name, str(feature)) for feature in self.features or ()]

    def select_features(self, requirements: Requirements) -> ExampleDecoder:
        """Returns a decoder that omits the features that `requirements` does not name."""
        if not requirements.fields or self.features is None:
            return replace(
                self,
                required_names=requirements.fields or None,
                optional_names=requirements.optional_fields,
            )
        names = requirements.fields | requirements.optional_fields
        selected = tuple(feature for feature in self.features if feature.name in names)
        return replace(self, features=selected or self.features)

    def decode(
        self, records: Sequence[bytes], reject: RejectCallback
    ) -> tuple[Column, Sequence[int]]:
        """Decodes `records`, and calls `reject`, which may raise, for each invalid one.

        Returns:
            A column of the valid records, and their indices.
        """
        indices: Sequence[int] = range(len(records))
        while True:
            try:
                return self._decode_all(records), indices
            except _InvalidRecordsError as error:
                for row, message in sorted(error.messages.items()):
                    reject(indices[row], message)
                valid_rows = [row for row in range(len(indices)) if row not in error.messages]
                indices = [indices[row] for row in valid_rows]
                records = [records[row] for row in valid_rows]

    def _decode_all(self, records: Sequence[bytes]) -> Column:
        if isinstance(self.raw, type):
            return {"record": _decode_arrays("the record", self.raw, records)}
        if self.raw:
            return {"record": list(records)}
        try:
            return self._decode_features(Examples(Spans.from_values(records)))
        except IrregularLayoutError:
            canonical_records = _canonicalize_records(records)
            return self._decode_features(Examples(Spans.from_values(canonical_records)))

    def _decode_features(self, examples: Examples) -> dict[str, Column]:
        if self.features is not None:
            return {feature.name: _decode_declared(feature, examples) for feature in self.features}
        by_name = {name: examples.find_feature(name) for name in sorted(self.required_names or ())}
        # If a feature is missing, all are decoded, so that the later error can list them.
        if not by_name or any((locations.kinds == ABSENT).all() for locations in by_name.values()):
            by_name = {name: examples.find_feature(name) for name in examples.list_names()}
        for name in sorted(self.optional_names - by_name.keys()):
            if ((locations := examples.find_feature(name)).kinds != ABSENT).any():
                by_name[name] = locations
        return {
            name: _decode_undeclared(locations, examples) for name, locations in by_name.items()
        }


def _parse_feature(name: str, type_hint: Any) -> Feature:
    is_list = get_origin(type_hint) is list
    value_type = get_args(type_hint)[0] if is_list else type_hint
    is_builtin = isinstance(value_type, type) and value_type in _KIND_BY_TYPE
    if not is_builtin and not _is_numpy_type(type_hint):
        raise TypeError(
            f"Feature {name!r} must be int, float, bytes, str, a list[...] of one, or a type such "
            f"as np.uint16 for numbers that are stored as bytes, not {type_hint!r}."
        )
    return Feature(name, value_type, is_list)


def _is_numpy_type(type_hint: Any) -> bool:
    return (
        isinstance(type_hint, type)
        and type_hint in np.sctypeDict.values()
        and np.dtype(type_hint).kind in "iuf"
    )


def _reject_rows(messages: dict[int, str]) -> None:
    if messages:
        raise _InvalidRecordsError(messages)


def _canonicalize_records(records: Sequence[bytes]) -> list[bytes]:
    canonical_records: list[Any] = list(map(canonicalize_record, records))
    _reject_rows(
        {
            row: f"{format_value(records[row][:100])} is not a tf.train.Example. To get other "
            "records as bytes, give the source raw=True"
            for row, record in enumerate(canonical_records)
            if record is None
        }
    )
    return canonical_records


def _decode_undeclared(locations: FeatureLocations, examples: Examples) -> Column:
    column: list[Any] = [MISSING] * len(locations.kinds)
    for kind in {*locations.kinds.tolist()} - {ABSENT}:
        rows = np.flatnonzero(locations.kinds == kind)
        selected = locations.select_rows(rows)
        values = (
            examples.decode_numbers(selected, kind)
            if kind in (INTS, FLOATS)
            else list(examples.decode_bytes(selected))
        )
        if len(rows) == len(column):
            return values
        for row, value in zip(rows.tolist(), to_rows(values, len(rows)), strict=True):
            column[row] = value
    return column


def _decode_declared(feature: Feature, examples: Examples) -> Column:
    kind = _KIND_BY_TYPE.get(feature.value_type, BYTES)
    locations = examples.find_feature(feature.name)
    kinds = locations.kinds
    if missing_rows := np.flatnonzero(kinds == ABSENT).tolist():
        other_names = [name for name in examples.list_names() if name != feature.name]
        message = f"there is no feature {feature.name!r}, only {other_names}"
        _reject_rows(dict.fromkeys(missing_rows, message))
    rows = np.flatnonzero((kinds != kind) & (kinds != EMPTY)).tolist()
    _reject_mismatches(feature, {row: f"is {_KIND_NAMES[kinds[row]]}" for row in rows})
    if kind != BYTES:
        lists = examples.decode_numbers(locations, kind)
        if feature.is_list:
            return lists
        lengths = lists.lengths
        rows = np.flatnonzero(lengths != 1).tolist()
        _reject_mismatches(feature, {row: f"has {lengths[row]} values" for row in rows})
        return lists.values
    values = examples.decode_bytes(locations)
    if feature.is_list:
        values = [value if type(value) is list else [value] for value in values]
    elif not isinstance(values, Spans):
        rows = [row for row, value in enumerate(values) if type(value) is list]
        _reject_mismatches(feature, {row: f"has {len(values[row])} values" for row in rows})
    if feature.value_type in _KIND_BY_TYPE:
        return _decode_texts(feature, values) if feature.value_type is str else list(values)
    return _decode_arrays(f"feature {feature.name!r}", feature.value_type, values)


def _decode_arrays(subject: str, value_type: type, values: Sequence[bytes]) -> Column:
    spans, dtype = Spans.from_values(values), np.dtype(value_type).newbyteorder("<")
    sizes = spans.stops - spans.starts
    rows = np.flatnonzero(sizes % dtype.itemsize).tolist()
    _reject_rows(
        {row: f"{subject} has {sizes[row]} bytes, which does not fit {dtype}" for row in rows}
    )
    return spans.to_arrays(dtype)


def _decode_texts(feature: Feature, values: Sequence[Any]) -> list[Any]:
    texts, mismatches = [], {}
    for row, value in enumerate(values):
        try:
            texts.append([item.decode() for item in value] if feature.is_list else value.decode())
        except UnicodeDecodeError:
            mismatches[row] = "is not UTF-8"
    _reject_mismatches(feature, mismatches)
    return texts


def _reject_mismatches(feature: Feature, mismatches: dict[int, str]) -> None:
    """Rejects the rows in `mismatches`, whose values say how each differs from `feature`."""
    _reject_rows(
        {
            row: f"feature {feature.name!r} is declared as {feature}, but {mismatch} here. Correct "
            "its type in features="
            for row, mismatch in mismatches.items()
        }
    )
