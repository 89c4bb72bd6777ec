"""The functions that start a pipeline from text files."""

import re
from collections.abc import Iterable, Mapping

from feedline.common.validation import validate_integer
from feedline.pipeline.file_sources import (
    OnError,
    start_pipeline,
    validate_names,
    validate_split_arguments,
)
from feedline.pipeline.pipeline import Pipeline
from feedline.sources.text import csv, csv_types, jsonl, lines
from feedline.storage.files import Paths


def read_jsonl(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns one dict for each line of JSON Lines files, plain or compressed.

    Args:
        paths: A path, a directory, a glob, a brace range or a URL, or a list of them.
        on_error: "skip" leaves out a bad record and counts it as "corrupt". "raise" does not.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block, by default 2 MiB.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    return start_pipeline(
        jsonl.JsonLines(*validate_split_arguments(paths, block_bytes, on_error, max_errors))
    )


def read_text(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns a row {"text": line} for each line that is not blank, without its line break.

    Args:
        paths: A path, a directory, a glob, a brace range or a URL, or a list of them.
        on_error: "skip" leaves out a bad record and counts it as "corrupt". "raise" does not.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block, by default 2 MiB.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    return start_pipeline(
        lines.Text(*validate_split_arguments(paths, block_bytes, on_error, max_errors))
    )


def read_csv(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    types: Mapping[str, type] | None = None,
    names: Iterable[str] | None = None,
    delimiter: str | None = None,
    quote: str | None = "auto",
    skip_lines: int = 0,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns one dict for each record of CSV or TSV files, plain or compressed.

    Args:
        paths: A path, a directory, a glob, a brace range or a URL, or a list of them.
        columns: The columns to read. By default, all that have a name.
        types: The type of some columns: int, float, bool or str. The others are inferred from the
            files' first records.
        names: The column names of files that have no header line.
        delimiter: The character between fields. By default each file's header shows it.
        quote: The character that encloses fields, or None if there is none. "auto" is '"', but
            reading raises PipelineError where a pair of quotes may have joined separate records.
        skip_lines: The number of lines, such as a title, to leave out at the start of each file.
        on_error: "skip" leaves out a bad record and counts it as "corrupt". "raise" does not.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block, by default 2 MiB.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    trusts_quotes = quote != "auto"
    quote = quote if trusts_quotes else '"'
    skip_lines = validate_integer("skip_lines", skip_lines, 0)
    for name, char in (("delimiter", delimiter), ("quote", quote)):
        if char is not None and not (isinstance(char, str) and re.fullmatch("[ -~\t]", char)):
            raise ValueError(f"{name} must be one ASCII character or None, not {char!r}.")
    for name, column_type in (types or {}).items():
        if column_type not in csv_types.ARROW_TYPES:
            raise TypeError(
                f"Column {name!r} must be int, float, bool or str, not {column_type!r}."
            )
    split_arguments = validate_split_arguments(paths, block_bytes, on_error, max_errors)
    column_arguments = (
        validate_names("columns", columns),
        tuple((types or {}).items()),
        validate_names("names", names),
    )
    return start_pipeline(
        csv.Csv(*split_arguments, *column_arguments, delimiter, quote, trusts_quotes, skip_lines)
    )
