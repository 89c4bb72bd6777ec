"""Builds this host's part of a physical batch, as NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.client.batching.layout import BatchLayout
from feedline.protocol import codec
from feedline.protocol.columns import Array, Ragged, Segments
from feedline.protocol.errors import PipelineError
from feedline.protocol.schema import VALID, Field, Path, Schema, format_path, is_float, nest_leaves

DISPATCH = "__physical_to_logical_batch_dispatch"

PadValues = Mapping[str, Any] | Callable[[Any], Mapping[str, Any]]

_EMPTY_OBJECTS = {"str": "", "bytes": b"", "object": None}


@dataclass(frozen=True)
class Spec:
    """The shape and type of an array. Text, objects and ragged rows have the type `object`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _get_row_spec(field: Field, width: int | None) -> Spec:
    if field.is_array:
        return Spec(field.shape, np.dtype(field.dtype))
    if field.kind == "ragged" and width is not None:
        return Spec((width, *field.shape), np.dtype(field.dtype))
    return Spec((), np.dtype(object))


def resolve_by_path(
    option_name: str, option: Mapping[str, Any], paths: Sequence[Path]
) -> dict[Path, Any]:
    """Resolves a per-field option of the Loader.

    Args:
        option_name: The option's name, for the error message.
        option: A nested dict. A key names a leaf, or a subtree whose leaves all get its value.
        paths: The paths of all leaves.

    Returns:
        The value of each leaf that `option` covers.

    Raises:
        ValueError: A key matches no leaf.
    """
    values_by_path: dict[Path, Any] = {}

    def visit_entry(prefix: str, value: Any) -> None:
        matching_paths = [path for path in paths if f"{format_path(path)}.".startswith(prefix)]
        if not matching_paths:
            fields = ", ".join(map(format_path, paths))
            raise ValueError(f"{option_name} names {prefix[:-1]!r}, but the fields are: {fields}.")
        if isinstance(value, Mapping):
            for key, child in value.items():
                visit_entry(f"{prefix}{key}.", child)
        else:
            values_by_path.update(dict.fromkeys(matching_paths, value))

    if paths:
        visit_entry("", option)
    return values_by_path


class FetchedRows:
    """This host's rows for consecutive steps, as the merged `slots` of `schema`."""

    def __init__(self, schema: Schema, slots: Sequence[Any]) -> None:
        self.slots = slots
        self.segments = {
            slot_index: Segments(slots[slot_index], fields[0].shape[0])
            for slot_index, fields in _group_packed_fields(schema).items()
        }


def _group_packed_fields(schema: Schema) -> dict[int, list[Field]]:
    """Returns the fields that are expanded from each slot of segment lengths."""
    fields_by_slot: dict[int, list[Field]] = {}
    for field in schema:
        if field.is_array and field.kind != "dense":
            fields_by_slot.setdefault(field.slots[0], []).append(field)
    return fields_by_slot


class BatchBuilder:
    """Builds the leaves of batches of one shape.

    Args:
        schema: The fields of a row.
        layout: The positions of the rows.
        width: The length to which ragged fields are padded, or None to give arrays of rows.
        pad_values: The Loader's option of that name.
        has_dispatch_matrix: Whether a batch has the dispatch matrix as its last leaf.

    Raises:
        TypeError: `pad_values` is not a dict, or a function that returns one.
        ValueError: `pad_values` names an unknown field, or has a value that does not fit its field.
    """

    def __init__(
        self,
        schema: Schema,
        layout: BatchLayout,
        width: int | None,
        pad_values: PadValues | None,
        has_dispatch_matrix: bool,
    ) -> None:
        self._schema, self.layout, self._width, self._has_dispatch_matrix = (
            schema,
            layout,
            width,
            has_dispatch_matrix,
        )
        specs = {field.path: _get_row_spec(field, width) for field in schema}
        option = (
            pad_values(nest_leaves(specs.items())) if callable(pad_values) else pad_values or {}
        )
        if not isinstance(option, Mapping):
            raise TypeError(f"pad_values must be a dict from field to value, not {option!r}.")
        pad_values_by_path = resolve_by_path("pad_values", option, list(specs))
        self._fill_values = [
            _resolve_fill_value(field, specs[field.path], pad_values_by_path) for field in schema
        ]
        dense_fields = (field for field in schema if field.kind in ("dense", "targets"))
        self._dense_slots = list(
            {field.slots[-1]: np.dtype(field.dtype) for field in dense_fields}.items()
        )
        self._packed_fields: dict[int, list[Any]] = _group_packed_fields(schema)
        specs[VALID,] = Spec((), np.dtype(bool))
        if has_dispatch_matrix:
            specs[DISPATCH,] = Spec((len(layout.physical_rows),), np.dtype(bool))
        self.row_specs = specs
        is_flat = all(len(path) == 1 for path in specs)
        self._flat_names = [path[0] for path in specs] if is_flat else None

    def build_tree(self, leaves: Sequence[Any]) -> Any:
        """Returns the nested batch that has `leaves`, which are in the order of `row_specs`."""
        if self._flat_names is not None:
            return dict(zip(self._flat_names, leaves, strict=True))
        return nest_leaves(zip(self.row_specs, leaves, strict=True))

    def build_leaves(self, fetched: FetchedRows, start: int, global_row_count: int) -> list[Array]:
        """Returns this host's leaves of one batch, in the order of `row_specs`.

        Args:
            fetched: This host's rows.
            start: The index in `fetched` of the batch's first row.
            global_row_count: The batch's logical rows on all hosts. It is less in a short batch.

        Raises:
            PipelineError: A ragged row is longer than the batch's width.
        """
        _, host_indices = self.layout.select_existing_rows(global_row_count)
        row_count, host_row_count = len(host_indices), len(self.layout.host_rows)
        slots, local_rows = fetched.slots, slice(start, start + row_count)
        dense = {
            index: slots[index][local_rows].astype(dtype, copy=False)
            for index, dtype in self._dense_slots
        }
        expanded = {}
        for slot_index, fields in self._packed_fields.items():
            requests = [(field.kind, dense.get(field.slots[-1]), field.pad_id) for field in fields]
            expanded[slot_index] = iter(
                fetched.segments[slot_index].expand(range(start, local_rows.stop), requests)
            )
        leaves, used_slots = [], set[int]()
        for field, fill in zip(self._schema, self._fill_values, strict=True):
            slot_index = field.slots[0]
            if slot_index in dense:
                # Copies of a field can share a slot, and the caller may change one of them.
                values = dense[slot_index].copy() if slot_index in used_slots else dense[slot_index]
                used_slots.add(slot_index)
            elif slot_index in expanded:
                values = next(expanded[slot_index])
            else:
                values = self._build_ragged_leaf(field, slots[slot_index][local_rows], fill)
            if row_count < host_row_count:
                padded = np.empty((host_row_count, *values.shape[1:]), values.dtype)
                padded[...] = fill
                padded[host_indices] = values
                values = padded
            leaves.append(values)
        leaves.append(np.zeros(host_row_count, bool))
        leaves[-1][host_indices] = True
        if self._has_dispatch_matrix:
            leaves.append(np.zeros((host_row_count, len(self.layout.physical_rows)), bool))
            leaves[-1][self.layout.host_indices, self.layout.host_logical_rows] = True
        return leaves

    def _build_ragged_leaf(self, field: Field, slot: Ragged, fill: Array) -> Array:
        if field.kind == "object":
            return np.fromiter(codec.read_objects(slot), object, len(slot))
        if self._width is None:
            typed = Ragged(slot.offsets, slot.values.astype(field.dtype, copy=False))
            return np.fromiter(typed.to_rows(), object, len(slot))
        max_length = int(slot.lengths.max(initial=0))
        if max_length > self._width:
            raise PipelineError(
                f"Field {field.name!r} has length {max_length} in a batch of width {self._width}. "
                "List it among bucket's keys, or drop it."
            )
        return slot.to_padded(self._width, fill, field.dtype)


def _resolve_fill_value(field: Field, spec: Spec, pad_values: Mapping[Path, Any]) -> Array:
    """Returns the value of `field` in a padding row. Raises ValueError if it does not fit."""
    if spec.dtype == object:
        is_ragged = field.kind == "ragged"
        empty = (
            np.empty((0, *field.shape), field.dtype) if is_ragged else _EMPTY_OBJECTS[field.dtype]
        )
        return np.fromiter([pad_values.get(field.path, empty)], object, 1)
    value = pad_values.get(field.path, 0)
    try:
        with np.errstate(all="raise"):
            fill = np.asarray(value).astype(spec.dtype)
        np.broadcast_to(fill, spec.shape)
        is_exact = is_float(spec.dtype) or field.path not in pad_values or (fill == value).all()
    except ValueError, TypeError, OverflowError, FloatingPointError:
        is_exact = False
    if not is_exact:
        raise ValueError(f"pad_values gives {field.name!r} {value!r}; it is {field.describe()}.")
    if "segmentation" in field.kind and fill.any():
        raise ValueError(f"pad_values gives {field.name!r} {value!r}; padding is always segment 0.")
    return fill
