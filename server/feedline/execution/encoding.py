"""Infers the schema of a table, and encodes tables as the slots that the wire carries."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from feedline.core.exact_numbers import find_exact_casts, narrow_integers, promote_dtypes
from feedline.core.table import (
    MISSING,
    Column,
    RowError,
    Table,
    as_dense,
    as_ragged,
    format_value,
    split_fields,
)
from feedline.protocol import codec
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import (
    Array,
    CompactForm,
    CompositeColumn,
    Ragged,
    compute_offsets,
    has_variable_length,
    view_as_bytes,
)
from feedline.protocol.errors import PipelineError
from feedline.protocol.schema import (
    VALID,
    Field,
    Path,
    Schema,
    Slot,
    format_path,
    is_float,
    nest_leaves,
)
from feedline.protocol.slots import find_value_row, get_values, replace_values, split_slot

# The narrower dtypes for each integer dtype, by its kind and item size. Unsigned values stay
# unsigned: NumPy would promote int32 and another block's uint64 to float.
_NARROW_DTYPES: dict[tuple[str, int], tuple[str, ...]] = {
    ("i", 2): ("uint8", "int8"),
    ("i", 4): ("uint8", "int8", "uint16", "int16"),
    ("i", 8): ("uint8", "int8", "uint16", "int16", "int32"),
    ("u", 2): ("uint8",),
    ("u", 4): ("uint8", "uint16"),
    ("u", 8): ("uint8", "uint16", "uint32"),
}


def infer_schema(table: Table) -> Schema:
    """Returns the schema of the rows in `table`.

    Raises:
        RowError: A field's name is reserved or is not a string.
    """
    fields = table.get_fields()
    if VALID in fields:
        raise RowError(0, f"the field name {VALID!r} is taken by the loader. Rename it with rekey")
    leaves = dict(_iterate_leaves(fields, ()))
    compact_forms = {path: _get_compact_form(column) for path, column in leaves.items()}
    array_ids = [id(array) for form in compact_forms.values() if form for array in form.arrays]
    shared_slots = {array_id: index for index, array_id in enumerate(dict.fromkeys(array_ids))}
    schema, slot_count = [], len(shared_slots)
    for path, column in leaves.items():
        if (form := compact_forms[path]) is not None:
            slots = tuple(shared_slots[id(array)] for array in form.arrays)
            schema.append(Field(path, form.kind, form.dtype, form.shape, slots, form.pad_id))
            continue
        if (slot_index := shared_slots.get(id(column))) is None:
            slot_index, slot_count = slot_count, slot_count + 1
        schema.append(msgspec.structs.replace(_infer_field(path, column), slots=(slot_index,)))
    return tuple(schema)


def _get_compact_form(column: Column) -> CompactForm | None:
    return column.to_compact_form() if isinstance(column, CompositeColumn) else None


def _iterate_leaves(column: Column, path: Path) -> Iterator[tuple[Path, Column]]:
    children = split_fields(column) or _split_tuples(column)
    if not children:
        yield path, column if not isinstance(column, dict) else []
        return
    for name, child in children.items():
        if not isinstance(name, str) and split_fields(column):
            raise RowError(0, f"a field's name must be text, not {name!r}")
        yield from _iterate_leaves(child, (*path, name))


def _split_tuples(column: Column) -> dict[Any, Column] | None:
    if isinstance(column, tuple):
        return dict(enumerate(column))
    if isinstance(column, list) and all(isinstance(row, tuple) for row in column):
        if len({*map(len, column)}) == 1:
            return dict(enumerate(map(list, zip(*column, strict=True))))
    return None


def _infer_field(path: Path, column: Column) -> Field:
    column = _replace_null_times(column)
    for convert in [as_ragged] if has_variable_length(column) else [as_dense, as_ragged]:
        try:
            slot: Any = convert(column, "")
        except RowError:
            continue
        values = get_values(slot)
        # If all lists are empty, neither the dtype nor the length can be inferred.
        if values.size or not isinstance(column, list):
            kind: Any = "ragged" if convert is as_ragged else "dense"
            return Field(path, kind, values.dtype.name, values.shape[1:])
    kinds = {type(value).__name__ for value in column} if isinstance(column, list) else set()
    return Field(path, "object", kinds.pop() if kinds in ({"str"}, {"bytes"}) else "object")


def _replace_null_times(column: Column, dtype: str | None = None) -> Column:
    """Returns a list of NumPy times and None as an array with NaT, and any other column as it is.

    `dtype` is the field's type, which a column of nothing but None does not show.
    """
    if not isinstance(column, list):
        return column
    first = next((value for value in column if value is not None), None)
    if first is None and dtype is not None and dtype.startswith(("datetime64", "timedelta64")):
        return np.array(column, dtype)
    if isinstance(first, np.datetime64 | np.timedelta64):
        if all(value is None or type(value) is type(first) for value in column):
            missing = np.array(None, first.dtype)[()]
            return np.array([missing if value is None else value for value in column])
    return column


def merge_schemas(schemas: Sequence[tuple[str, Schema]]) -> Schema:
    """Returns one schema that can hold the rows of all `schemas`.

    Args:
        schemas: Each schema, after a description of its rows for error messages.

    Raises:
        PipelineError: A field has incompatible types, or is numeric and absent from a schema.
    """
    if not schemas:
        return ()
    (first_name, first), *others = schemas
    if all(set(schema) == set(first) for _, schema in others):
        return first
    merged = {field.path: field for field in first}
    for name, schema in others:
        fields = {field.path: field for field in schema}
        for path in dict.fromkeys([*merged, *fields]):
            if (merged_field := _merge_fields(merged.get(path), fields.get(path))) is None:
                first_type, other_type = (
                    field.describe() if (field := side.get(path)) else "absent"
                    for side in (merged, fields)
                )
                raise PipelineError(
                    f"Field {format_path(path)!r} is {first_type} in {first_name}, but "
                    f"{other_type} in {name}. Give all rows the same fields, with rekey or map."
                )
            merged[path] = merged_field
    return tuple(
        Field(
            field.path,
            "dense" if field.is_array else field.kind,
            field.dtype,
            field.shape,
            (slot_index,),
        )
        for slot_index, field in enumerate(merged.values())
    )


def _merge_fields(first: Field | None, second: Field | None) -> Field | None:
    """Returns a field for the values of both, or None. Only an object field may be absent."""
    if first is None or second is None:
        present = first or second
        return present if present is not None and present.kind == "object" else None
    if "object" in (first.kind, second.kind):
        return Field(first.path, "object", first.dtype if first.dtype == second.dtype else "object")
    try:
        dtype = promote_dtypes(first.dtype, second.dtype)
    except TypeError:
        return None
    if first.is_array and second.is_array and first.shape == second.shape:
        return Field(first.path, "dense", dtype, first.shape)
    item_shapes = {field.shape[1:] if field.is_array else field.shape for field in (first, second)}
    has_scalar = any(field.is_array and not field.shape for field in (first, second))
    return (
        None
        if has_scalar or len(item_shapes) > 1
        else Field(first.path, "ragged", dtype, item_shapes.pop())
    )


def encode_table(table: Table, schema: Schema, manifest: pb.Manifest) -> list[Slot]:
    """Returns the slots of `table`, and records their digest and sizes in `manifest`.

    Raises:
        RowError: A row does not conform to `schema`, or holds a value that cannot be sent.
    """
    if not len(table):
        return []
    slots: dict[int, Slot] = {}
    tree = nest_leaves((field.path, field) for field in schema)
    for field, column in _pair_columns(table.get_fields(), tree, (), len(table)):
        if field.kind == "object":
            slots[field.slots[0]] = _encode_objects(column, field, len(table))
        elif field.kind in ("dense", "ragged"):
            slots[field.slots[0]] = _encode_numbers(column, field, manifest)
        else:
            form = _get_compact_form(column)
            assert form is not None
            for index, array in zip(field.slots, form.arrays, strict=False):
                if index not in slots:
                    slots[index] = _narrow_for_wire(array)[0]
    ordered_slots = [slots[index] for index in range(len(slots))]
    hasher = xxhash.xxh3_64()
    for slot in ordered_slots:
        for array in split_slot(slot):
            hasher.update(repr((array.dtype.str, array.shape)).encode())
            hasher.update(view_as_bytes(array))
    manifest.digest = hasher.intdigest()
    # The factor of 4 allows for widening the narrowed values to the field's dtype.
    ragged_slots = [slots[field.slots[0]] for field in schema if not field.is_array]
    manifest.ragged_bytes_per_row = sum(4 * slot.nbytes for slot in ragged_slots) // len(table)
    return ordered_slots


def _pair_columns(
    column: Column, tree: Any, path: Path, row_count: int
) -> Iterator[tuple[Field, Column]]:
    """Pairs each field of the schema with its column."""
    if isinstance(tree, Field):
        yield tree, column
        return
    expected: dict[Any, Any] = tree if isinstance(tree, dict) else dict(enumerate(tree))
    if isinstance(tree, dict) and isinstance(column, list):
        column = [{} if row is None or row is MISSING else row for row in column]
    children = split_fields(column) if isinstance(tree, dict) else _split_tuples(column)
    if children is None:
        values = column if isinstance(column, list) else []
        row = next(
            (index for index, value in enumerate(values) if not isinstance(value, type(tree))), 0
        )
        raise RowError(row, f"field {format_path(path)!r} is not a {type(tree).__name__} as before")
    for name in (name for name in children if name not in expected):
        child = children[name]
        row = (
            next(index for index, value in enumerate(child) if value is not MISSING)
            if type(child) is list
            else 0
        )
        raise RowError(
            row,
            f"there is a field {format_path((*path, name))!r}, which the first rows did not have. "
            "Name the fields to keep with select, or give it to all rows with map",
        )
    for name, subtree in expected.items():
        child = children[name] if name in children else [MISSING] * row_count
        yield from _pair_columns(child, subtree, (*path, name), row_count)


def _encode_objects(column: Column, field: Field, row_count: int) -> Ragged:
    encoded = []
    for row, value in enumerate(Table.from_records(column, row_count).to_rows()):
        try:
            encoded.append(codec.write_object(None if value is MISSING else value))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise RowError(
                row,
                f"field {field.name!r} is {format_value(value)}: {error}. Rows may hold numbers, "
                "arrays, text, bytes, None, lists and dicts",
            ) from None
    return Ragged(
        compute_offsets(list(map(len, encoded))), np.frombuffer(b"".join(encoded), np.uint8)
    )


def _encode_numbers(column: Column, field: Field, manifest: pb.Manifest) -> Slot:
    column = _replace_null_times(column, field.dtype)
    slot = (as_ragged if field.kind == "ragged" else as_dense)(column, field.name)
    values = get_values(slot)
    if not len(values):
        values = np.empty((0, *field.shape), field.dtype)
    if values.shape[1:] != field.shape:
        raise RowError(
            0,
            f"field {field.name!r} has the shape {values.shape[1:]}, but {field.shape} in the "
            "first rows. Give all rows one shape with pad, pack or bucket",
        )
    if values.dtype != field.dtype:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(field.dtype)
        is_exact = find_exact_casts(values, cast) | (values != values) & is_float(cast.dtype)
        for value_index in np.flatnonzero(~is_exact.reshape(len(values), -1).all(axis=1))[:1]:
            raise RowError(
                find_value_row(slot, int(value_index)),
                f"field {field.name!r} is {values[value_index]}, which does not fit "
                f"{field.dtype}, its type in the first rows. Give it one type with map",
            )
        values = cast
    values, wide_value = _narrow_for_wire(values)
    if wide_value is not None:
        manifest.wide_values[field.name] = str(wide_value)
    return replace_values(slot, values)


def _narrow_for_wire(values: Array) -> tuple[Array, int | None]:
    """Returns `values` in their wire dtype, and an integer that exceeds JAX's 32 bits, if any."""
    if values.size and (dtypes := _NARROW_DTYPES.get((values.dtype.kind, values.itemsize))):
        values, extreme_value = narrow_integers(values, dtypes)
        if values.itemsize > 4:
            return np.ascontiguousarray(values), extreme_value
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<")), None
