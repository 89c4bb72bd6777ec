"""Runs a user's tf.data code on one block. Importing it needs the `tensorflow` extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import config  # The public API can only turn determinism on.

from feedline.core.table import (
    Column,
    ListColumn,
    RowError,
    Table,
    as_dense,
    as_ragged,
    concat_columns,
    split_fields,
)
from feedline.protocol.columns import has_variable_length

# Limits on what one block's dataset yields, because it is held in memory and may be infinite.
MAX_ROWS, MAX_BYTES = 10_000_000, 2 << 30

_SEED_MODULUS = 2**31 - 1  # TensorFlow reduces its seeds by this.
# Fetching an element into Python costs over 100 microseconds, so elements are fetched in batches.
_FETCH_BATCH_SIZE = 256
_ONE_TO_ONE_STEPS = {"Map", "ParallelMap", "Prefetch", "Options", "Name", "Restructured"}


def make_dataset(table: Table) -> tf.data.Dataset:
    """Returns a dataset of the rows of `table`, or raises RowError if they cannot be tensors."""
    dataset = tf.data.Dataset.from_tensor_slices(_convert_to_tensors(table.data, ""))
    specs = tf.nest.flatten(dataset.element_spec)
    if not any(isinstance(spec, tf.RaggedTensorSpec) for spec in specs):
        return dataset
    # A slice of a ragged tensor is dense, but its spec says so only after a map.
    is_tuple = isinstance(dataset.element_spec, tuple)
    return dataset.map(lambda *row: row if is_tuple else row[0])


def _convert_to_tensors(column: Column, name: str) -> Any:
    if (fields := split_fields(column)) is not None:
        return {key: _convert_to_tensors(child, key) for key, child in fields.items()}
    if isinstance(column, list) and all(isinstance(row, tuple) for row in column):
        column = tuple(map(list, zip(*column, strict=True)))
    if isinstance(column, tuple):
        return tuple(_convert_to_tensors(child, name) for child in column)
    if isinstance(column, list):
        if all(isinstance(row, str | bytes) for row in column):
            return tf.constant(column, tf.string)
        if _has_lists_of_text(column):
            texts = tf.constant([text for row in column for text in row], tf.string)
            return tf.RaggedTensor.from_row_lengths(texts, list(map(len, column)))
    if not has_variable_length(column):
        try:
            return tf.constant(as_dense(column, name))
        except RowError:
            if isinstance(column, list) and len({np.shape(row)[1:] for row in column}) > 1:
                raise
    ragged = as_ragged(column, name)
    return tf.RaggedTensor.from_row_splits(ragged.values, ragged.offsets, validate=False)


def _has_lists_of_text(column: list[Any]) -> bool:
    has_lists = all(isinstance(row, list) for row in column) and any(column)
    return has_lists and all(isinstance(text, str | bytes) for row in column for text in row)


@contextmanager
def _enable_determinism() -> Iterator[None]:
    """Keeps parallel maps in order, and makes random operations fail if there is no seed.

    The setting is global to the process, which may be a user's own, so it is restored.
    """
    was_enabled = config.is_op_determinism_enabled()
    config.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            config.disable_op_determinism()


@_enable_determinism()
def build_dataset(factory: Callable[[], Any], seed: int | None) -> tf.data.Dataset:
    """Returns the dataset from a user's `factory`, with all its randomness fixed by `seed`.

    If `seed` is None, random operations fail.

    Raises:
        TypeError: `factory` does not return a dataset.
        ValueError: The dataset is infinite, or has a function that was traced with another seed.
    """
    seed = None if seed is None else seed % (_SEED_MODULUS - 1) + 1
    tf.random.set_seed(seed)
    dataset = factory()
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(f"it must return a tf.data.Dataset, not a {type(dataset).__name__}")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("its dataset is infinite. Call repeat() on the pipeline instead")
    for step in _walk_steps(dataset):
        for function in step._functions():
            _check_seeds(function.function.graph.as_graph_def().library, seed)
    return dataset


def _check_seeds(library: Any, seed: int | None) -> None:
    for node in (node for function in library.function for node in function.node_def):
        if "seed2" in node.attr and node.attr["seed"].i != seed:
            raise ValueError(
                f"a tf.function draws random numbers ({node.op}), and keeps the seed that it was "
                "first traced with, so blocks would repeat each other. Remove its @tf.function: "
                "tf.data traces it anyway"
            )


def list_steps(source: tf.data.Dataset, dataset: tf.data.Dataset) -> set[str]:
    """Returns the names of the transformations from `source` to `dataset` that are not 1:1."""
    class_names = (type(step).__name__ for step in _walk_steps(dataset, source))
    return {name.strip("_").removesuffix("Dataset") for name in class_names} - _ONE_TO_ONE_STEPS


def _walk_steps(dataset: tf.data.Dataset, stop: Any = None) -> Iterator[Any]:
    # TensorFlow has no public way to inspect a dataset, except by serializing its data too.
    if dataset is not stop:
        yield dataset
        for step in dataset._inputs():
            yield from _walk_steps(step, stop)


@_enable_determinism()
def collect_rows(dataset: tf.data.Dataset) -> tuple[Column, int]:
    """Runs `dataset` on one thread, and returns its elements as a column and their count.

    Raises:
        TypeError: An element is not made of dense tensors.
        ValueError: The dataset yields more than `MAX_ROWS` or `MAX_BYTES`.
    """
    specs = tf.nest.flatten(dataset.element_spec)
    for spec in specs:
        if not isinstance(spec, tf.TensorSpec):
            raise TypeError(f"its elements must be dense tensors, not {spec}. Use to_tensor()")
    is_batched = all(map(_can_batch, specs))
    if is_batched:
        dataset = dataset.ragged_batch(_FETCH_BATCH_SIZE)
    options = tf.data.Options()
    options.autotune.enabled = False
    options.threading.private_threadpool_size = options.threading.max_intra_op_parallelism = 1
    columns: list[Column] = []
    counts: list[int] = []
    row_count = byte_count = 0
    for element in dataset.with_options(options):
        leaves = list(map(_convert_from_tensor, tf.nest.flatten(element)))
        tree = _convert_to_builtins(tf.nest.pack_sequence_as(element, leaves))
        columns.append(tree if is_batched else [tree])
        counts.append(len(leaves[0]) if is_batched else 1)
        row_count += counts[-1]
        byte_count += sum(map(_count_bytes, leaves))
        if row_count > MAX_ROWS or byte_count > MAX_BYTES:
            raise ValueError(
                f"its dataset exceeds the limit of one block, {MAX_ROWS} rows or {MAX_BYTES} "
                "bytes. Use more shards or smaller blocks, and call repeat() on the pipeline"
            )
    return concat_columns(columns, counts), row_count


def _can_batch(spec: tf.TensorSpec) -> bool:
    if spec.dtype == tf.string or not spec.shape.rank:
        return spec.shape.rank == 0
    return spec.shape.is_fully_defined() or spec.shape.rank == 1


def _convert_from_tensor(tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):  # Only `ragged_batch` makes these.
        return ListColumn(tensor.row_splits.numpy(), tensor.values.numpy())
    value = tensor.numpy()
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


def _convert_to_builtins(tree: Any) -> Any:
    """Columns are built-in dicts and tuples, never an OrderedDict or a named tuple."""
    if isinstance(tree, dict):
        return {name: _convert_to_builtins(child) for name, child in tree.items()}
    return tuple(map(_convert_to_builtins, tree)) if isinstance(tree, tuple) else tree


def _count_bytes(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_count_bytes, value))
    return len(value) if isinstance(value, bytes) else value.nbytes
