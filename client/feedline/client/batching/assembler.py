"""Applies a loader's options to fetched rows, to produce the batches that the caller gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.client.batching.builder import DISPATCH, BatchBuilder, FetchedRows, PadValues, Spec
from feedline.client.batching.host_rows import HostRows
from feedline.client.batching.layout import BatchLayout, Feeds
from feedline.common.hashing import Indices
from feedline.ordering.buckets import Shape
from feedline.protocol.schema import Schema


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `Loader` that have these names."""

    sharding: Any
    feed: tuple[int, int] | None
    physical_batch_size: int | None
    logical_feed_indices: Sequence[int] | None
    pad_values: PadValues | None
    dispatch_matrix: bool


class BatchAssembler:
    """Builds batches of all shapes. It validates all options before the first batch.

    Args:
        schema: The fields of a row.
        shapes: The row count and the width of each kind of batch.
        options: The Loader's options.

    Attributes:
        schema: The fields of a row, with the dtypes that batches have.
        narrowed_dtypes: The dtype of each field that JAX narrows to 32 bits, by field name.

    Raises:
        TypeError, ValueError: An option is invalid.
        PipelineError: `options.sharding` is set, and a field cannot be a `jax.Array`.
    """

    def __init__(self, schema: Schema, shapes: list[Shape], options: BatchOptions) -> None:
        self.schema, self._transfers = schema, {}
        if options.sharding is None:
            feeds = Feeds.from_feed(options.feed)
        else:
            from feedline.client.batching import devices  # NumPy batches need no JAX.

            self.schema = devices.get_device_schema(schema, all(width for _, width in shapes))
            shardings = devices.Shardings(options.sharding, schema)
            feeds = shardings.compute_feeds()
        self.narrowed_dtypes = {
            device_field.name: device_field.dtype
            for field, device_field in zip(schema, self.schema, strict=True)
            if field != device_field
        }
        self._builders: dict[Shape, BatchBuilder] = {}
        for batch_size, width in shapes:
            layout = BatchLayout.create(
                batch_size, feeds, options.physical_batch_size, options.logical_feed_indices
            )
            builder = BatchBuilder(
                self.schema, layout, width, options.pad_values, options.dispatch_matrix
            )
            self._builders[batch_size, width] = builder
            if options.sharding is not None:
                self._transfers[batch_size, width] = devices.DeviceTransfer(shardings, builder)

    def get_layout(self, shape: Shape) -> BatchLayout:
        """Returns the layout of the batches of `shape`."""
        return self._builders[shape].layout

    def get_host_rows(self) -> HostRows:
        """Returns this host's rows of a batch of the first shape."""
        layout = next(iter(self._builders.values())).layout
        return HostRows(set(layout.host_rows.tolist()), layout.physical_size)

    def count_slot_bytes(self) -> int:
        """Returns the size of a fetched row, excluding ragged values."""
        dense = [field for field in self.schema if field.kind == "dense"]
        return 16 + sum(math.prod(field.shape) * np.dtype(field.dtype).itemsize for field in dense)

    def count_batch_bytes(self) -> int:
        """Returns this host's bytes of the largest batch, excluding objects and ragged values."""
        return max(
            len(builder.layout.host_rows)
            * sum(
                math.prod(spec.shape) * spec.dtype.itemsize for spec in builder.row_specs.values()
            )
            for builder in self._builders.values()
        )

    def assemble_batch(
        self, shape: Shape, fetched: FetchedRows, start: int, global_row_count: int
    ) -> Any:
        """Returns a batch of `shape`, on devices if there is a sharding.

        The other arguments and the errors are as for `BatchBuilder.build_leaves`.
        """
        builder = self._builders[shape]
        leaves: Sequence[Any] = builder.build_leaves(fetched, start, global_row_count)
        return builder.build_tree(
            self._transfers[shape].put_on_devices(leaves) if self._transfers else leaves
        )

    def get_specs(self) -> list[Any]:
        """Returns a tree of Spec, or of `jax.ShapeDtypeStruct` with a sharding, for each shape."""
        specs = []
        for shape, builder in self._builders.items():
            leaves: Sequence[Any]
            if self._transfers:
                leaves = self._transfers[shape].specs
            else:
                row_count = len(builder.layout.host_rows)
                row_specs = builder.row_specs.values()
                leaves = [Spec((row_count, *spec.shape), spec.dtype) for spec in row_specs]
            specs.append(builder.build_tree(leaves))
        return specs

    def to_logical(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the logical rows of the physical `batch`, without the dispatch matrix.

        Raises:
            ValueError: `batch` is not a complete physical batch.
        """
        leaves = {name: leaf for name, leaf in batch.items() if name != DISPATCH}
        layout = self._find_layout(leaves)
        rows = layout.physical_rows
        if len(rows) == layout.physical_size and (rows == np.arange(len(rows))).all():
            return leaves
        return _gather_tree(leaves, rows, layout.physical_size)

    def _find_layout(self, batch: Mapping[str, Any]) -> BatchLayout:
        builders = list(self._builders.values())
        if len(builders) > 1:  # Buckets can share a physical size, but then differ in width.
            builders = [builder for builder in builders if _matches_shapes(batch, builder)]
        if not builders:
            raise ValueError("to_logical needs a whole batch with one of element_spec's shapes.")
        return builders[0].layout


def _matches_shapes(batch: Any, builder: BatchBuilder) -> bool:
    for path, spec in builder.row_specs.items():
        leaf = batch
        try:
            for key in path:
                leaf = leaf[key]
        except KeyError:
            continue
        if leaf.shape != (builder.layout.physical_size, *spec.shape):
            return False
    return True


def _gather_tree(tree: Any, rows: Indices, physical_size: int) -> Any:
    if isinstance(tree, Mapping):
        return {name: _gather_tree(child, rows, physical_size) for name, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_gather_tree(child, rows, physical_size) for child in tree)
    if tree.shape[:1] != (physical_size,):
        raise ValueError(
            f"to_logical needs the whole physical batch, of {physical_size} rows, but a leaf has "
            f"the shape {tree.shape}. With feed=, join the feeds' batches first."
        )
    if isinstance(tree, np.ndarray):
        return tree[rows]
    from feedline.client.batching import devices

    return devices.gather_rows(tree, rows)
