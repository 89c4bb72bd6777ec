"""A small stream as a source of one block, so that an operator can see all of its rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.interfaces import BlockContext, Reader, Requirements
from feedline.core.table import Table
from feedline.execution.in_process import InProcessRun
from feedline.execution.program import Program
from feedline.ordering.nodes import Order, Take
from feedline.ordering.windows import SourcePartition
from feedline.planner.logical_plan import CompositeSource
from feedline.planner.nested_programs import NestedPrograms, NestedReader
from feedline.protocol.errors import PipelineError

# A take of up to this many rows counts as small, whatever its input.
_MAX_TAKE_COUNT = 100_000


@dataclass(frozen=True)
class MaterializedSource(CompositeSource):
    """The rows of one plan. `open` raises PipelineError(`rejection_message`) unless it is small."""

    trees: tuple[Order]
    rejection_message: str

    def describe(self) -> str:
        return f"{type(self.trees[0]).__name__.lower()}(...) as one block"

    def open(self, requirements: Requirements) -> Reader:
        inputs = NestedPrograms(self.trees)
        if not is_small(inputs.programs[0]):
            raise PipelineError(self.rejection_message)
        return MaterializedReader(inputs)


def is_small(program: Program) -> bool:
    """Returns whether one epoch of `program` may be computed as a single block."""
    match program.order:
        case Take(count=count) if count <= _MAX_TAKE_COUNT:
            return True
    has_single_blocks = all(partition.block_count <= 1 for partition in program.partitions)
    return has_single_blocks and not program.order.is_endless


class MaterializedReader(NestedReader):
    """One block with the rows of its input, or with the zipped rows of its several inputs."""

    partition = SourcePartition(1)

    def read(self, context: BlockContext) -> Table:
        runs = [
            InProcessRun(program, context.scratch, context.block.epoch)
            for program in self.inputs.programs
        ]
        streams = [_iterate_rows(run) for run in runs]
        rows = list(zip(*streams, strict=False) if len(streams) > 1 else streams[0])
        for run in runs:
            context.drops.update(run.drops)
        return Table.from_records(rows, len(rows))

    def locate_record(self, context: BlockContext, record: int) -> str:
        program = self.inputs.programs[0]
        run = InProcessRun(program, context.scratch, context.block.epoch)
        for elements in run.iterate_elements():
            if record < len(elements):
                break
            record -= len(elements)
        row_ref = elements[record].rows[0] if elements.dtype == object else elements[record]
        block, row = run.block_index.locate_ref(int(row_ref))
        block_id = block.descriptor.id
        return program.chains[block_id.source].reader.locate_record(
            BlockContext(block_id, context.scratch), int(block.owner.origin[row])
        )


def _iterate_rows(run: InProcessRun) -> Iterator[Any]:
    for elements in run.iterate_elements():
        yield from run.resolve_rows(elements)
