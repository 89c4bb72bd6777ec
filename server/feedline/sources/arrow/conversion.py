"""Shared by the formats that Arrow reads: schema unification, errors and column conversion."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from feedline.core.interfaces import Requirements
from feedline.core.table import Column
from feedline.protocol.errors import PipelineError
from feedline.sources.arrow.values import iterate_leaf_types, to_column
from feedline.sources.base.bad_records import BadRecordError
from feedline.sources.base.other_formats import reject_other_format
from feedline.storage.files import File, is_io_error

# These errors do not imply that the file's bytes are invalid, so they never count as corruption.
_UNSUPPORTED_ERRORS = (pa.ArrowNotImplementedError, pa.ArrowCapacityError)
_TRANSIENT_ERRORS = (MemoryError, pa.ArrowCancelled)


def select_columns(
    requested: tuple[str, ...] | None, requirements: Requirements
) -> tuple[str, ...] | None:
    """Returns the `requested` columns that `requirements` names. In both, None means all."""
    used_columns = requirements.fields or frozenset()
    return tuple(sorted(used_columns.intersection(requested or used_columns))) or requested


def list_optional_columns(
    requested: tuple[str, ...] | None, requirements: Requirements
) -> tuple[str, ...]:
    """Returns the `requested` columns that are optional in `requirements`: a file may lack them."""
    if (used_columns := select_columns(requested, requirements)) is None:
        return ()
    optional = requirements.optional_fields.difference(used_columns)
    return tuple(sorted(optional.intersection(requested or optional)))


def project_schema(
    file: File, schema: pa.Schema, columns: Sequence[str] | None, optional: Sequence[str] = ()
) -> pa.Schema:
    """Returns a schema of selected columns, in the types in which they are read.

    Args:
        file: The file, for error messages.
        schema: Its stored schema.
        columns: The required columns, or None for all.
        optional: More columns, which are included if `schema` has them.

    Raises:
        PipelineError: A required column is missing, or a selected name occurs more than once.
    """
    names = schema.names
    columns = columns and [*columns, *(name for name in optional if name in names)]
    for name in columns or names:
        if (count := names.count(name)) != 1:
            raise PipelineError(
                f"{file} has {count} columns named {name!r}. Rename one, or leave them out with "
                "columns=."
                if count
                else f"{file} has no column {name!r}, only {names}."
            )
    return pa.schema((name, _normalize_type(schema.field(name).type)) for name in columns or names)


def _normalize_type(data_type: pa.DataType, keep_dictionaries: bool = False) -> pa.DataType:
    """Replaces dictionaries, which differ by file, and views, for which Arrow has no `take`."""
    types = pa.types
    if types.is_dictionary(data_type):
        values = _normalize_type(data_type.value_type)
        return pa.dictionary(data_type.index_type, values) if keep_dictionaries else values
    if types.is_struct(data_type):
        return pa.struct(
            [field.with_type(_normalize_type(field.type, keep_dictionaries)) for field in data_type]
        )
    if types.is_list(data_type) or types.is_large_list(data_type):
        value_field = data_type.value_field.with_type(
            _normalize_type(data_type.value_type, keep_dictionaries)
        )
        return pa.list_(value_field) if types.is_list(data_type) else pa.large_list(value_field)
    if types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if types.is_binary_view(data_type) else data_type


def unify_schemas(schemas: Iterable[tuple[File, pa.Schema]]) -> pa.Schema:
    """Returns a schema for the values of all `schemas`. Integers and floats merge to floats.

    Raises:
        PipelineError: Two files have incompatible types for a column.
    """
    unified, first_file = pa.schema([]), None
    for file, schema in schemas:
        first_file = first_file or file
        if not schema.equals(unified):
            try:
                merged = pa.unify_schemas([unified, schema], promote_options="permissive")
                _check_decimals([unified, schema], merged)
            except pa.ArrowException as error:
                raise PipelineError(
                    f"{file} does not go with the files before it, such as {first_file}: {error}. "
                    "Leave that column out with columns=, or read the files as two sources."
                ) from None
            unified = merged
    return unified


def _check_decimals(schemas: list[pa.Schema], merged: pa.Schema) -> None:
    """Arrow merges decimals with floats, and that cast rounds without an error."""
    merged_types = dict(iterate_leaf_types(pa.struct(merged)))
    for schema in schemas:
        for path, data_type in iterate_leaf_types(pa.struct(schema)):
            if pa.types.is_decimal(data_type) and pa.types.is_floating(
                merged_types.get(path, data_type)
            ):
                raise pa.ArrowInvalid(
                    f"column {'.'.join(path)!r} is {data_type} in one file and a float in another, "
                    "which would round the decimals"
                )


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns `table` in `schema`. A column that it lacks is null.

    Raises:
        BadRecordError: The type in `schema` cannot hold a value exactly.
    """
    if table.schema.equals(schema):
        return table
    names, columns = table.column_names, []
    for field in schema:
        try:
            column = table[field.name] if field.name in names else pa.nulls(len(table))
            columns.append(_cast_column(column, field.type))
        except pa.ArrowInvalid as error:
            raise BadRecordError(
                f"column {field.name!r} does not fit {field.type}, its type in other files: "
                f"{error}. Read the files as two sources"
            ) from None
    return pa.table(columns, schema=schema)


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    # Arrow cannot decode a dictionary of views, such as Polars writes, in one step.
    column = column.cast(_normalize_type(column.type, keep_dictionaries=True))
    try:
        return column.cast(data_type)
    except pa.ArrowInvalid:
        # The cast of a slice also checks the nested values of other rows, which a copy lacks.
        return (
            column.cast(_normalize_type(column.type)).take(np.arange(len(column))).cast(data_type)
        )


@contextmanager
def detect_corruption(file: File, format_name: str) -> Iterator[None]:
    """Translates the errors of Arrow while it reads `file`, which has the format `format_name`.

    Raises:
        BadRecordError: The data is corrupt.
        PipelineError: Arrow does not support a feature of the file.
    """
    try:
        yield
    except _TRANSIENT_ERRORS:
        raise
    except _UNSUPPORTED_ERRORS as error:
        raise PipelineError(
            f"{file} uses a feature of {format_name} that Arrow does not support: {error}. "
            "Leave that column out with columns=, or rewrite the file."
        ) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if is_io_error(error):
            raise
        message = f"the {format_name} data is damaged, or too new for Arrow: {str(error).strip()}"
        raise BadRecordError(message) from error


@contextmanager
def report_corruption(file: File, format_name: str) -> Iterator[None]:
    """Like `detect_corruption(file, format_name)`, but raises PipelineError for corruption too.

    It is for metadata, without which the lost records cannot be counted, and so cannot be skipped.
    """
    try:
        with detect_corruption(file, format_name):
            yield
    except BadRecordError as error:
        reject_other_format(file, format_name)
        message = str(error.__cause__ or error).strip()
        raise PipelineError(
            f"{file} is not {format_name}, or is damaged, or too new for Arrow: {message}"
        ) from None


def to_columns(table: pa.Table) -> dict[str, Column]:
    """Returns the columns of `table` by name. Numbers and lists of numbers are not copied."""
    named_chunks = zip(table.column_names, table.columns, strict=True)
    return {name: to_column(_combine_chunks(chunks)) for name, chunks in named_chunks}


def convert_records(table: pa.Table) -> dict[str, Column]:
    """Like `to_columns(table)`, but raises BadRecordError if a value cannot be read exactly."""
    columns = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        array = _combine_chunks(chunks)
        try:
            columns[name] = to_column(array)
        except (ValueError, OverflowError) as error:
            raise BadRecordError(
                f"column {name!r} has a value of type {array.type} that cannot be read exactly: "
                f"{error}. Correct it, or leave the column out with columns="
            ) from None
    return columns


def _combine_chunks(chunks: pa.ChunkedArray) -> pa.Array:
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
