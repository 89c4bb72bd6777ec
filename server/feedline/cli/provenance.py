"""Describes the provenance of rows: their files, records and decoded text."""

from typing import Any

import msgspec

from feedline.backends.tokenization import tokenizer
from feedline.cli import output
from feedline.cli.session import CommandSession
from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext
from feedline.execution import blocks, bucket_fitting
from feedline.execution.chain import OpenChain
from feedline.execution.provenance import RowProvenance, Span, trace_block
from feedline.operators.tokenize import Tokenize
from feedline.ordering.block_index import ComputedBlock
from feedline.planner.fingerprint import compute_identity
from feedline.protocol.columns import Array
from feedline.protocol.errors import NotDeterministicError, PipelineError
from feedline.storage.scratch_cache import ScratchCache


class ProvenanceReporter:
    """Recomputes blocks in this process, with tracing, to find the records behind their rows.

    Args:
        session: The session whose blocks are traced.
        scratch: The cache for decoded copies of compressed files.
        tokenizer_path: The tokenizer to decode tokens with, or None for the pipeline's.
        max_text_length: The length at which decoded text is truncated, or 0 for no limit.

    Raises:
        PipelineError: The local pipeline differs from that of the workers.
    """

    def __init__(
        self,
        session: CommandSession,
        scratch: ScratchCache,
        tokenizer_path: str | None,
        max_text_length: int,
    ) -> None:
        program, plan = session.program, session.plan
        # Only workers record side inputs. A block that reads other ones fails its digest check.
        expected = msgspec.structs.replace(plan.identity, side_inputs={})
        if changes := compute_identity(program).list_differences(expected):
            description = "; ".join(text for _, text in changes)
            raise PipelineError(
                f"The pipeline here is not the workers': {description}. Run this where their code "
                "and data are, or leave out --workers."
            )
        self._program = bucket_fitting.apply_widths(
            program, bucket_fitting.fit_widths(program, scratch)
        )
        self._block_schema = blocks.BlockSchema(plan.schema, plan.block_shapes)
        self._scratch, self._max_text_length = scratch, max_text_length
        self._tokenizer = tokenizer.load_tokenizer(tokenizer_path)[0] if tokenizer_path else None

    def describe_rows(self, block: ComputedBlock, row_indices: Indices) -> list[dict[str, Any]]:
        """Returns the source, epoch, block and parts of each of `row_indices` in `block`, as JSON.

        Raises:
            NotDeterministicError: The recomputed block differs from the worker's.
        """
        block_id = block.descriptor.id
        chain = self._program.chains[block_id.source]
        manifest, all_rows = trace_block(self._program, self._scratch, block_id, self._block_schema)
        if manifest.digest != block.manifest.digest:
            raise NotDeterministicError(
                f"Block {block_id.index} of {chain.source} gave other rows when it was traced. Its "
                "data has changed, or one of its functions is not deterministic."
            )
        rows = [all_rows[index] for index in row_indices.tolist()]
        records = sorted({record for row in rows for span in row.spans for record in span.records})
        context = BlockContext(block_id, self._scratch)
        locations = dict(zip(records, chain.reader.locate_records(context, records), strict=True))
        return [
            {
                "source": chain.label or chain.source,
                "epoch": block_id.epoch,
                "block": block_id.index,
                "parts": [
                    {
                        "records": [locations[record] for record in span.records],
                        **self._describe_tokens(chain, row, span),
                    }
                    for span in row.spans
                ],
            }
            for row in rows
        ]

    def _describe_tokens(self, chain: OpenChain, row: RowProvenance, span: Span) -> dict[str, Any]:
        if span.key is None:
            return {}
        text = self._decode_tokens(chain, span.key, row.tokens[span.key][span.start : span.stop])
        return {
            "field": span.key,
            "segment": span.segment,
            "start": span.start,
            "stop": span.stop,
            "text": output.truncate_text(text, self._max_text_length),
        }

    def _decode_tokens(self, chain: OpenChain, key: str, tokens: Array) -> str:
        """Returns the text of `tokens`, or their ids if no tokenizer can decode them."""
        models = {op.into: op.model for op in chain.operators if isinstance(op, Tokenize)}
        model = self._tokenizer or models.get(key) or next(reversed(models.values()), None)
        try:
            if model is not None:
                return model.decode(tokens.tolist())
        except IndexError, OverflowError, RuntimeError, TypeError, ValueError:
            pass  # A function has added ids that are not in the tokenizer's vocabulary.
        return " ".join(map(str, tokens.tolist()))
