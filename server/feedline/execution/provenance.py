"""Finds the records behind a block's rows, by recomputing the block with each operator traced.

Operators track only the first record of a row, so provenance costs a normal stream nothing. An
operator that rearranges tokens is run a second time, with each token replaced by its index, which
shows where each token ends up.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline.core.interfaces import BlockContext, Operator
from feedline.core.table import Table
from feedline.execution import blocks
from feedline.execution.program import Program
from feedline.operators.lineage import get_sequences
from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Array, Ragged
from feedline.storage.scratch_cache import ScratchCache

# Added to token indices, so that they are larger than any practical pad_id.
_TOKEN_INDEX_OFFSET = 1 << 30


class Span(NamedTuple):
    """A range of a row's tokens, and the records that it comes from.

    Attributes:
        records: Record indices in the block. There are several if a function hides the exact one.
        key: The token field. If None, the span is the whole row.
        start: The index of the first token.
        stop: The index after the last token.
        segment: The segment id, if the row is packed.
    """

    records: tuple[int, ...]
    key: str | None = None
    start: int = 0
    stop: int = 0
    segment: int | None = None


@dataclass(frozen=True)
class RowProvenance:
    """The records that one row comes from.

    Attributes:
        spans: The parts of the row.
        tokens: The token arrays that `spans` index, by field.
        members: The provenance of each member, if the row is a batch.
    """

    spans: list[Span]
    tokens: dict[str, Array] = field(default_factory=dict)
    members: list[RowProvenance] | None = None

    def merge_spans(self) -> RowProvenance:
        """Returns a provenance with one span, which covers the row and has all its records."""
        records = (record for span in self.spans for record in span.records)
        return RowProvenance([Span(tuple(dict.fromkeys(records)))])

    def split_members(self, row_count: int) -> list[RowProvenance]:
        """Returns the provenance of each of the `row_count` rows that this row is flattened to."""
        parts = [self]
        while parts and all(part.members is not None for part in parts):
            parts = [member for part in parts for member in part.members or ()]
            if len(parts) == row_count:
                return parts
        return [self.merge_spans()] * row_count


def trace_block(
    program: Program, scratch: ScratchCache, block_id: BlockId, block_schema: blocks.BlockSchema
) -> tuple[pb.Manifest, list[RowProvenance]]:
    """Recomputes a block, and returns its manifest and the provenance of each row in it.

    Args:
        program: The program, with its bucket widths fitted.
        scratch: The cache of temporary files for the source.
        block_id: The block to trace.
        block_schema: The schema with which workers encode the program's blocks.

    Raises:
        PipelineError: The block cannot be computed.
    """
    provenances: list[RowProvenance] = []
    chain = program.chains[block_id.source]
    stages = tuple(
        stage._replace(operator=_TracedOperator(stage.operator, provenances))
        for stage in chain.stages
    )
    chains = list(program.chains)
    chains[block_id.source] = chain.without_cache(stages)  # Every stage must run.
    traced_program = replace(program, chains=tuple(chains))
    block = blocks.compute_block(traced_program, scratch, block_id, block_schema)
    manifest = pb.Manifest.FromString(block.manifest)
    provenances = provenances or _trace_records(manifest.element_count)
    if block_schema.shapes:
        batches = zip(provenances, manifest.batch_row_counts, strict=True)
        provenances = [row for batch, size in batches for row in batch.split_members(size)]
    return manifest, provenances


def _trace_records(record_count: int) -> list[RowProvenance]:
    return [RowProvenance([Span((record,))]) for record in range(record_count)]


@dataclass(frozen=True)
class _TracedOperator(Operator):
    name = "traced"
    operator: Operator
    # One for each row that the last executed stage returned. All stages of a chain share the list.
    provenances: list[RowProvenance]

    def list_functions(self) -> list[Any]:
        return self.operator.list_functions()

    def describe(self) -> str:
        return self.operator.describe()

    def apply(self, table: Table, context: BlockContext) -> Table:
        operator, sources = self.operator, self.provenances or _trace_records(len(table))
        layout_keys = operator.list_layout_keys(table)
        # With new origins, those of the result are row indices in this stage's input.
        inputs = Table.from_records(table.to_rows() if operator.shapes else table.data, len(table))
        result = operator.apply(inputs, context)
        if not len(result):
            provenances = []
        elif layout_keys:
            provenances = _trace_tokens(operator, layout_keys, inputs, result, sources, context)
        elif operator.shapes:
            provenances = _trace_batches(inputs.to_rows(), result.to_rows(), sources)
        elif operator.flattens_batches:
            counts = np.bincount(result.origin, minlength=len(sources)).tolist()
            provenances = [
                row
                for source, count in zip(sources, counts, strict=True)
                for row in (
                    source.split_members(count) if source.members or count != 1 else [source]
                )
            ]
        else:
            provenances = [sources[row] for row in result.origin.tolist()]
            if operator.may_reorder_members:
                provenances = [
                    row if row.members is None else row.merge_spans() for row in provenances
                ]
        self.provenances[:] = provenances
        return Table(result.data, table.origin[result.origin])


def _trace_tokens(
    operator: Operator,
    keys: list[str],
    inputs: Table,
    result: Table,
    sources: list[RowProvenance],
    context: BlockContext,
) -> list[RowProvenance]:
    """Returns the provenance of the rows of `result`, given the `sources` of `inputs`."""
    columns = {key: get_sequences(inputs, key) for key in keys}
    index_columns = {
        key: Ragged(
            column.offsets, _TOKEN_INDEX_OFFSET + np.arange(len(column.values), dtype=np.int32)
        )
        for key, column in columns.items()
    }
    index_result = operator.apply(
        inputs.with_data({**inputs.get_fields(), **index_columns}),
        BlockContext(context.block, context.scratch, key=context.key),
    )
    provenances = [RowProvenance([]) for _ in range(len(result))]
    for key, column in columns.items():
        offsets, sequences = column.offsets, column.to_rows()
        segments = None
        if operator.writes_segmentation:
            segments = get_sequences(result, f"{key}_segmentation").to_rows()
        index_rows = get_sequences(index_result, key).to_rows()
        token_rows = get_sequences(result, key).to_rows()
        for row, (indices, tokens) in enumerate(zip(index_rows, token_rows, strict=True)):
            provenances[row].tokens[key] = tokens.copy()
            # Padding gets the input row -1.
            input_rows = np.searchsorted(offsets, indices - _TOKEN_INDEX_OFFSET, "right") - 1
            boundaries = np.flatnonzero(np.diff(input_rows, prepend=-2, append=-2)).tolist()
            for start, stop in pairwise(boundaries):
                if (input_row := int(input_rows[start])) < 0:
                    continue
                shift = start - int(indices[start] - _TOKEN_INDEX_OFFSET - offsets[input_row])
                segment = None if segments is None else int(segments[row][start])
                span = Span((), key, start, stop, segment)
                provenances[row].spans.extend(
                    _split_span(span, shift, sources[input_row], sequences[input_row])
                )
    for provenance, first_row in zip(provenances, result.origin.tolist(), strict=True):
        if not provenance.spans:
            provenance.spans.extend(sources[first_row].merge_spans().spans)
    return provenances


def _split_span(span: Span, shift: int, source: RowProvenance, tokens: Array) -> Iterator[Span]:
    """Yields the parts of `span` that come from different records.

    `span` holds a range of `tokens`, which belong to the row of `source`, moved by `shift`.
    """
    key = next((key for key, array in source.tokens.items() if np.array_equal(array, tokens)), None)
    if key is None:  # No earlier operator arranged these tokens, or a function has changed them.
        yield span._replace(records=source.merge_spans().spans[0].records)
    for source_span in source.spans:
        start = max(source_span.start + shift, span.start)
        stop = min(source_span.stop + shift, span.stop)
        if source_span.key == key and start < stop:
            yield span._replace(records=source_span.records, start=start, stop=stop)


def _trace_batches(
    rows: list[Any], batches: list[Any], sources: list[RowProvenance]
) -> list[RowProvenance]:
    """Returns the provenance of `batches`, given the `sources` of their members `rows`."""
    # Members are matched by identity. Equal small integers can be one object, hence the queues.
    pending: dict[int, deque[RowProvenance]] = defaultdict(deque)
    for row, source in zip(rows, sources, strict=True):
        pending[id(row)].append(source)
    provenances = []
    for batch in batches:
        members = [pending[id(row)].popleft() for row in batch]
        spans = [span for member in members for span in member.merge_spans().spans]
        provenances.append(RowProvenance(spans, members=members))
    return provenances
