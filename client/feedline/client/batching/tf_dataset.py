"""Batches as a tf.data.Dataset."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from feedline.client.batching.builder import Spec
from feedline.common import optional_imports
from feedline.protocol.columns import Ragged
from feedline.protocol.schema import Field, Schema


def make_dataset(
    iterate_batches: Callable[[], Iterator[Any]], schema: Schema, specs: Sequence[Any]
) -> Any:
    """Returns a `tf.data.Dataset` of NumPy batches.

    Args:
        iterate_batches: Called for each iteration over the dataset.
        schema: The fields of a row.
        specs: A tree of Spec for each shape that a batch can have.

    Raises:
        ImportError: TensorFlow is not installed.
        ValueError: The batches are JAX arrays, or a field has no TensorFlow dtype.
    """
    tf = optional_imports.import_optional("tensorflow", "tensorflow", "as_tf_dataset")
    # Flattening loses the paths, so each leaf's field is looked up by the id of its first Spec.
    specs_by_leaf = list(zip(*map(tf.nest.flatten, specs), strict=True))
    fields = {id(reduce(getitem, field.path, specs[0])): field for field in schema}
    signature = [
        _build_tensor_spec(tf, leaf_specs, fields.get(id(leaf_specs[0])))
        for leaf_specs in specs_by_leaf
    ]

    def convert_leaf(leaf: Any, spec: Any) -> Any:
        if not isinstance(spec, tf.RaggedTensorSpec):
            return leaf
        rows = Ragged.from_rows(list(leaf), spec.dtype.as_numpy_dtype)
        return tf.RaggedTensor.from_row_splits(rows.values, rows.offsets, validate=False)

    def iterate_elements() -> Iterator[Any]:
        for batch in iterate_batches():
            leaves = map(convert_leaf, tf.nest.flatten(batch), signature, strict=True)
            yield tf.nest.pack_sequence_as(batch, list(leaves))

    options = tf.data.Options()
    # The loader prefetches, and its state must count only the batches that were used. A map that
    # TensorFlow has made parallel reads ahead too.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return tf.data.Dataset.from_generator(
        iterate_elements, output_signature=tf.nest.pack_sequence_as(specs[0], signature)
    ).with_options(options)


def _build_tensor_spec(tf: Any, specs: Sequence[Any], field: Field | None) -> Any:
    if not isinstance(specs[0], Spec):
        raise ValueError("as_tf_dataset needs NumPy batches. Give the Loader feed=, not sharding=.")
    sizes = zip(*(spec.shape for spec in specs), strict=True)
    shape = [size[0] if len({*size}) == 1 else None for size in sizes]
    if field is None or specs[0].dtype.kind not in "OmM":
        return tf.TensorSpec(shape, specs[0].dtype)
    if field.kind == "ragged":
        return tf.RaggedTensorSpec([*shape, None, *field.shape], np.dtype(field.dtype), 1)
    if field.dtype not in ("str", "bytes"):
        raise ValueError(
            f"Field {field.name!r} holds {field.describe()}, for which TensorFlow has no type. "
            "Drop it with select, or turn it into text or numbers with map."
        )
    return tf.TensorSpec(shape, tf.string)
