"""Computes blocks and encodes them for hosts, as a manifest and slots."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.core.interfaces import BlockContext
from feedline.core.table import RowError, Table, format_value, to_rows
from feedline.execution import encoding
from feedline.execution.chain import OpenChain
from feedline.execution.program import Program
from feedline.operators.row_functions import call_per_row, flatten_groups
from feedline.ordering.buckets import Shape
from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import get_row_lengths
from feedline.protocol.schema import Schema, Slot
from feedline.storage.scratch_cache import ScratchCache


@dataclass(frozen=True)
class BlockSchema:
    """The schema that all blocks of a job must conform to.

    Attributes:
        schema: The fields of a row.
        shapes: If not empty, each element is a batch of one of these shapes, and is sent as rows.
    """

    schema: Schema
    shapes: tuple[Shape, ...]


class EncodedBlock(NamedTuple):
    """A computed block: its serialized Manifest, its slots, and the seconds of each stage."""

    manifest: bytes
    slots: list[Slot]
    seconds: dict[str, float]


def compute_block(
    program: Program, scratch: ScratchCache, block_id: BlockId, block_schema: BlockSchema
) -> EncodedBlock:
    """Computes and encodes one block.

    Args:
        program: The opened pipeline.
        scratch: The cache for the sources' temporary files.
        block_id: The block to compute.
        block_schema: The job's schema.

    Raises:
        PipelineError: An operator failed, or a row does not conform to `block_schema`.
        WorkerError: The source's data could not be read.
    """
    chain, context = program.chains[block_id.source], BlockContext(block_id, scratch)
    table = chain.compute(context)
    started = time.perf_counter()
    manifest = pb.Manifest(
        block=block_id.to_proto(), element_count=len(table), drops=+context.drops
    )
    if block_schema.shapes:
        batches, (table, batch_sizes) = table, unbatch_table(chain, table, context)
    with locate_row_errors(chain, table, context):
        slots = encoding.encode_table(table, block_schema.schema, manifest)
    if block_schema.shapes:
        manifest.batch_row_counts.extend(batch_sizes)
        with locate_row_errors(chain, batches, context):
            manifest.batch_shape_indices.extend(_select_shapes(batch_sizes, slots, block_schema))
    else:
        manifest.lengths.extend(context.lengths)
    context.stage_seconds["encode"] = time.perf_counter() - started
    return EncodedBlock(manifest.SerializeToString(), slots, context.stage_seconds)


def compute_blocks(
    program: Program,
    scratch: ScratchCache,
    block_ids: list[BlockId],
    block_schema: BlockSchema,
    budget_seconds: float,
) -> list[EncodedBlock]:
    """Returns the first of `block_ids`, and the following ones until `budget_seconds` elapse.

    The other arguments and the errors are as for `compute_block`. Only the first block's error is
    raised: a later error ends the list.
    """
    deadline = time.monotonic() + budget_seconds
    computed = [compute_block(program, scratch, block_ids[0], block_schema)]
    with suppress(Exception):  # The error is raised when that block is requested first.
        while len(computed) < len(block_ids) and time.monotonic() < deadline:
            computed.append(compute_block(program, scratch, block_ids[len(computed)], block_schema))
    return computed


@contextmanager
def locate_row_errors(chain: OpenChain, table: Table, context: BlockContext) -> Iterator[None]:
    """Converts a RowError in `table` to a PipelineError that names the record.

    `chain` and `context` are those that computed the table.
    """
    try:
        yield
    except RowError as error:
        chain.raise_row_error("Batching", table, context, error)


def unbatch_table(chain: OpenChain, table: Table, context: BlockContext) -> tuple[Table, list[int]]:
    """Returns the rows of the batches in `table`, and the size of each batch.

    Raises:
        PipelineError: An element is not a batch. `chain` and `context` locate its record.
    """
    with locate_row_errors(chain, table, context):
        groups = call_per_row(_unstack_batch, table.to_rows() if len(table) else [])
    return flatten_groups(table, groups), list(map(len, groups))


def _unstack_batch(batch: Any) -> list[Any]:
    if isinstance(batch, dict | tuple):
        names = list(batch) if isinstance(batch, dict) else range(len(batch))
        parts = {name: _unstack_batch(batch[name]) for name in names}
        counts = {name: len(part) for name, part in parts.items()}
        if len({*counts.values()}) != 1:
            raise ValueError(f"a batch's fields must have equally many rows, not {counts}")
        column: Any = parts if isinstance(batch, dict) else tuple(parts.values())
        return to_rows(column, max(counts.values()))
    if isinstance(batch, list):
        return batch
    if np.ndim(batch) == 0:
        raise TypeError(
            f"with batch_size=None each element must be a batch, and {format_value(batch)} has no "
            "rows. Give the Loader a batch_size"
        )
    return list(np.asarray(batch))


def _select_shapes(
    batch_sizes: list[int], slots: list[Slot], block_schema: BlockSchema
) -> Iterator[int]:
    """Yields the index of the smallest shape in `block_schema` that holds each batch."""
    ragged = [
        slots[field.slots[0]] for field in block_schema.schema if field.kind == "ragged" and slots
    ]
    row_lengths = [lengths for lengths in map(get_row_lengths, ragged) if lengths is not None]
    shapes = block_schema.shapes
    by_size = sorted(enumerate(shapes), key=lambda item: (item[1][1] or 0, item[1][0]))
    start = 0
    for batch_index, size in enumerate(batch_sizes):
        max_length = max(
            (int(lengths[start : start + size].max(initial=0)) for lengths in row_lengths),
            default=0,
        )
        start += size
        for shape_index, (row_count, width) in by_size:
            if size <= row_count and (width is None or max_length <= width):
                yield shape_index
                break
        else:
            raise RowError(
                batch_index,
                f"a batch of {size} rows, the longest of length {max_length}, fits none of the "
                f"shapes (rows, length) {list(shapes)}, which the first batches set",
            )
