"""The functions that start a pipeline from files.

`paths` is a path, a directory, a glob, a brace range or a URL, or a list of them. With
`on_error="skip"`, bad records are left out and counted as "corrupt", up to `max_errors` an epoch.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from feedline.common.validation import (
    resolve_max_errors,
    validate_field_names,
    validate_integer,
    validate_optional_count,
)
from feedline.core.interfaces import Source
from feedline.pipeline.pipeline import Pipeline
from feedline.planner import pushdown
from feedline.sources import images, token_files, webdataset
from feedline.sources.arrow import ipc, parquet
from feedline.sources.tf_formats import array_record, tfds, tfrecord
from feedline.sources.tf_formats.example import ExampleDecoder
from feedline.storage.files import Paths, validate_patterns

OnError = Literal["raise", "skip"]


def read_webdataset(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns one dict for each sample in tar files: "__key__", and a field for each extension.

    Members that end in .txt, .json and .cls are decoded, and the others are bytes. A sample that
    lacks a member that an operator names is a bad record.

    Args:
        paths: A path, a directory, a glob, a brace range or a URL, or a list of them.
        on_error: "skip" leaves out a bad record and counts it as "corrupt". "raise" does not.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block, by default 2 MiB.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    return start_pipeline(
        webdataset.WebDataset(*validate_split_arguments(paths, block_bytes, on_error, max_errors))
    )


def read_tfrecord(
    paths: Paths,
    *,
    features: Mapping[str, Any] | None = None,
    raw: bool | type = False,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns one dict for each tf.train.Example in TFRecord files, plain or compressed.

    Args:
        paths: A path, a directory, a glob, a brace range or a URL, or a list of them.
        features: The features to read, with their types: int, float, bytes, str, a list[...] of one
            of those, or a NumPy type such as np.uint16 to read bytes as an array. Without it,
            numbers come as arrays, and bytes as one value or, unless there is exactly one, a list.
        raw: If True, records are not parsed, and each row is {"record": bytes}. A NumPy type reads
            each record as an array of that type.
        on_error: "skip" leaves out a bad record and counts it as "corrupt". "raise" does not.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block, by default 2 MiB.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    split_arguments = validate_split_arguments(paths, block_bytes, on_error, max_errors)
    return start_pipeline(tfrecord.TFRecord(*split_arguments, ExampleDecoder.create(features, raw)))


def read_parquet(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns one dict for each row of Parquet files. Unused columns are not read.

    Args:
        paths: A path, a directory, a glob or a URL, or a list of them.
        columns: The columns to read. By default, all that an operator can use.
        on_error: "skip" leaves out a row with a bad value, and every row of a damaged row group.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    patterns, size, error_limit = validate_split_arguments(paths, block_bytes, on_error, max_errors)
    return start_pipeline(
        parquet.Parquet(patterns, size, validate_names("columns", columns), error_limit)
    )


def read_arrow(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_size: int | None = None,
) -> Pipeline:
    """Returns one dict for each row of Arrow or Feather files, or of a saved Hugging Face dataset.

    Args:
        paths: A path, a directory, a glob or a URL, or a list of them.
        columns: The columns to read. By default, all that an operator can use.
        on_error: "skip" leaves out a bad row, and every row of a batch that cannot be decoded.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_size: The number of records in a block.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    options = _validate_mapped_arguments(block_size, on_error, max_errors)
    return start_pipeline(
        ipc.ArrowFiles(validate_patterns(paths), validate_names("columns", columns), **options)
    )


def read_array_record(
    paths: Paths,
    *,
    features: Mapping[str, Any] | None = None,
    raw: bool | type = False,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_size: int | None = None,
) -> Pipeline:
    """Returns one dict for each tf.train.Example in ArrayRecord files.

    Args:
        paths: A path, a directory, a glob or a URL, or a list of them.
        features: As for read_tfrecord.
        raw: As for read_tfrecord.
        on_error: "skip" leaves out a bad record, and every record of a damaged group.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_size: The number of records in a block.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    options = _validate_mapped_arguments(block_size, on_error, max_errors)
    decoder = ExampleDecoder.create(features, raw)
    return start_pipeline(array_record.ArrayRecord(validate_patterns(paths), decoder, **options))


def read_megatron(
    paths: Paths,
    *,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_size: int | None = None,
) -> Pipeline:
    """Returns a row {"tokens": ids} for each document of Megatron .bin and .idx pairs.

    In an index without document boundaries, each sequence is a document.

    Args:
        paths: The .idx files, the .bin files or their prefixes, as paths, globs or URLs.
        on_error: "skip" leaves out a document whose index entry is damaged, or that lies past the
            end of a truncated .bin file.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_size: The number of records in a block.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    options = _validate_mapped_arguments(block_size, on_error, max_errors)
    return start_pipeline(token_files.Megatron(validate_patterns(paths), **options))


def read_tokens(
    paths: Paths,
    length: int,
    *,
    dtype: DTypeLike | None = None,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_size: int | None = None,
) -> Pipeline:
    """Returns a row {"tokens": ids} for each `length` ids in .npy or raw files of `dtype`.

    Args:
        paths: A path, a directory, a glob or a URL, or a list of them.
        length: The ids in a row. A file's last row may be shorter.
        dtype: The integer type of files that have no header.
        on_error: "skip" leaves out the rows that a truncated .npy or llm.c file has lost.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_size: The number of records in a block.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    if dtype is not None and np.dtype(dtype).kind not in "iu":
        raise ValueError(f"dtype must be an integer type, not {dtype!r}.")
    layout = (
        validate_integer("length", length, 1),
        None if dtype is None else np.dtype(dtype).str,
    )
    options = _validate_mapped_arguments(block_size, on_error, max_errors)
    return start_pipeline(token_files.FlatTokens(validate_patterns(paths), *layout, **options))


def read_images(
    folder: str | os.PathLike[str],
    *,
    classes: Iterable[str] | None = None,
    block_size: int | None = None,
) -> Pipeline:
    """Returns a row {"image": bytes, "label": int32, "index": int32} for each image file.

    The index is that of the file among the sorted file names.

    Args:
        folder: The directory or URL that holds a subdirectory for each class.
        classes: The subdirectories to read. A file's label is the index of its own in this list. By
            default it has all of them, sorted.
        block_size: The number of records in a block.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    names = validate_names("classes", classes)
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes has {duplicates[0]!r} twice. Name each directory once.")
    (path,) = validate_patterns(os.fspath(folder))
    size = validate_optional_count("block_size", block_size)
    return start_pipeline(images.ImageDirectory(path, names, block_size=size))


def read_tfds(
    name: str,
    split: str,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    on_error: OnError = "raise",
    max_errors: int | None = None,
    block_bytes: int | None = None,
) -> Pipeline:
    """Returns the examples of a prepared TFDS data set, as in read_tfds("c4/en:3.0.1", "train").

    Text comes as bytes, and images as their encoded bytes. It needs no TensorFlow.

    Args:
        name: The data set, with an optional config and version.
        split: A split, several joined with "+", or "all".
        data_dir: By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.
        on_error: "skip" leaves out a record that is corrupt or does not fit features.json.
        max_errors: The number of records that an epoch may skip, by default 10.
        block_bytes: The approximate size of a block of TFRecord files.

    Raises:
        ValueError, TypeError: An argument is invalid. Bad files raise PipelineError when read.
    """
    directory = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    patterns, size, error_limit = validate_split_arguments(
        directory, block_bytes, on_error, max_errors
    )
    return start_pipeline(tfds.Tfds(patterns, size, name, str(split), error_limit))


def start_pipeline(source: Source) -> Pipeline:
    """Returns the pipeline that reads `source` and does nothing else."""
    return Pipeline(pushdown.make_scan(source))


def validate_split_arguments(
    paths: Paths, block_bytes: int | None, on_error: OnError, max_errors: int | None
) -> tuple[tuple[str, ...], int | None, int]:
    """Returns the patterns, block size and error limit of a source that is split by bytes."""
    error_limit = resolve_max_errors(on_error, max_errors)
    return (
        validate_patterns(paths),
        validate_optional_count("block_bytes", block_bytes),
        error_limit,
    )


def _validate_mapped_arguments(
    block_size: int | None, on_error: OnError, max_errors: int | None
) -> dict[str, Any]:
    """Returns the keyword arguments of a MappedSource."""
    return {
        "block_size": validate_optional_count("block_size", block_size),
        "max_errors": resolve_max_errors(on_error, max_errors),
    }


def validate_names(argument_name: str, names: Iterable[str] | None) -> tuple[str, ...] | None:
    """Returns `names` as a tuple that is not empty, or None. Errors call it `argument_name`."""
    if names is not None and not (names := validate_field_names(argument_name, names)):
        raise ValueError(f"{argument_name} is empty. Name at least one column, or leave it out.")
    return names
