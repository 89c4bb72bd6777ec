"""Computes the first blocks of each source, to infer a job's schema and to check determinism."""

import datetime
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from feedline.core import digesting
from feedline.core.interfaces import BlockContext
from feedline.core.table import Table
from feedline.execution import encoding
from feedline.execution.blocks import BlockSchema, locate_row_errors, unbatch_table
from feedline.execution.chain import OpenChain
from feedline.execution.program import Program
from feedline.ordering.buckets import Shape
from feedline.ordering.nodes import MAX_EMPTY_EPOCHS
from feedline.ordering.windows import BlockId
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import NotDeterministicError, PipelineError
from feedline.protocol.schema import Schema
from feedline.storage.scratch_cache import ScratchCache

# The schema is inferred from this many rows, if the first few blocks have them.
_PROBE_ROWS, _PROBE_BLOCKS = 16, 16
_CLOCK_NAMES = ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")
# Their clock calls only time Feedline's own work.
_INTERNAL_MODULES = ("feedline.", "numba.", "llvmlite.")


class Probe(NamedTuple):
    """A summary of a source's first blocks.

    Attributes:
        schemas: The description and the schema of each nonempty block.
        max_batch_size: The largest batch's row count, or 0 if the elements are rows.
        digest: A digest of the encoded blocks.
        stages: The description of the source and of each operator, with a digest of its output.
    """

    schemas: list[tuple[str, Schema]]
    max_batch_size: int
    digest: int
    stages: list[tuple[str, str]]


def probe_source(
    program: Program, scratch: ScratchCache, source: int, is_batched: bool, check_determinism: bool
) -> Probe:
    """Computes the first blocks of a source, and returns their summary.

    Args:
        program: The opened pipeline.
        scratch: The cache for the sources' temporary files.
        source: An index into `program.chains`.
        is_batched: Whether each element is a batch.
        check_determinism: Whether to compute them twice, which detects a function that keeps state
            between rows. If a function reads the clock, the second run is a second later.

    Raises:
        NotDeterministicError: The two runs differ.
        PipelineError: A block failed before any row was computed, or rows cannot be encoded.
        WorkerError: The source's data could not be read.
    """
    chain = program.chains[source]
    if not (check_determinism and chain.list_functions()):
        return _run_probe(chain, scratch, source, is_batched)
    with _record_clock_calls() as clock_calls:
        first = _run_probe(chain, scratch, source, is_batched)
    if clock_calls:
        time.sleep(1.05)
    second = _run_probe(chain, scratch, source, is_batched)
    compare_probes(first, second, "twice in one process")
    return second


def compare_probes(first: Probe, second: Probe, description: str) -> None:
    """Raises NotDeterministicError, naming the stage, if `first` and `second` differ.

    `description` says how they were run, such as "in two processes".
    """
    if first.digest != second.digest:
        pairs = zip(first.stages, second.stages, strict=False)
        stage_name = next(
            (stage[0] for stage, other_stage in pairs if stage != other_stage), first.stages[-1][0]
        )
        raise NotDeterministicError(
            f"{stage_name} is not deterministic: it gave different results for the same rows when "
            f"run {description}. Its result must not depend on the clock, the process or "
            "earlier rows. For random numbers, use random_map and its rng."
        )


def build_block_schema(program: Program, probes: list[Probe], is_batched: bool) -> BlockSchema:
    """Returns the schema of a job.

    Args:
        program: The opened pipeline.
        probes: One probe for each of its sources.
        is_batched: Whether each element is a batch.

    Raises:
        PipelineError: The probed blocks have incompatible fields.
    """
    schema = encoding.merge_schemas([named for probe in probes for named in probe.schemas])
    shapes: list[Shape] = []
    for chain, probe in zip(program.chains, probes, strict=True) if is_batched else ():
        declared = next(
            (operator.shapes for operator in reversed(chain.operators) if operator.shapes), []
        )
        if all(size < probe.max_batch_size for size, _ in declared):
            declared = [(probe.max_batch_size, None)]
        shapes += declared
    unique_shapes = tuple(dict.fromkeys(shape for shape in shapes if shape[0]))
    if is_batched and not unique_shapes:
        unique_shapes = ((1, None),)
    return BlockSchema(schema, unique_shapes)


def _run_probe(chain: OpenChain, scratch: ScratchCache, source: int, is_batched: bool) -> Probe:
    block_count = chain.reader.partition.block_count
    schemas, stages, digests, row_count, max_batch_size = [], [], [], 0, 0

    def record_stage(stage_name: str, table: Table) -> None:
        digest = digesting.digest_data(table.data) if chain.list_functions() else ""
        stages.append((stage_name, digest))

    def iterate_positions() -> Iterator[int]:
        for position in range(max(block_count, MAX_EMPTY_EPOCHS) if block_count else 0):
            is_past_limit = position >= min(block_count, _PROBE_BLOCKS)
            if row_count >= _PROBE_ROWS or (row_count and is_past_limit):
                if position < block_count and any(operator.shapes for operator in chain.operators):
                    yield block_count - 1  # It has the short batch, which shows that lengths vary.
                return
            yield position

    for position in iterate_positions():
        context = BlockContext(BlockId(source, *divmod(position, block_count)), scratch)
        try:
            table = chain.compute(context, record_stage)
        except PipelineError:
            if row_count:  # Earlier rows are still served, and the error is raised at its step.
                break
            raise
        if is_batched:
            table, batch_sizes = unbatch_table(chain, table, context)
            max_batch_size = max([max_batch_size, *batch_sizes])
        if len(table):
            with locate_row_errors(chain, table, context):
                schema = encoding.infer_schema(table)
                encoding.encode_table(table, schema, manifest := pb.Manifest())
            schemas.append((f"block {context.block.index} of {chain.source}", schema))
            digests.append(manifest.digest)
            row_count += len(table)
    return Probe(schemas, max_batch_size, int(digesting.digest_data(digests), 16), stages)


@contextmanager
def _record_clock_calls() -> Iterator[list[Any]]:
    clocks = {getattr(time, name) for name in (*_CLOCK_NAMES, "gmtime", "localtime", "strftime")}
    clocks |= {datetime.datetime.now, datetime.datetime.utcnow, datetime.datetime.today}
    clock_calls = []

    def handle_profile_event(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and function in clocks:
            if not frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
                clock_calls.append(function)
                sys.setprofile(None)

    sys.setprofile(handle_profile_event)
    try:
        yield clock_calls
    finally:
        sys.setprofile(None)
