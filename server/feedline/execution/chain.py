"""A source with the operators that run on each of its blocks."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from feedline.common import hashing
from feedline.core.global_generators import GlobalGenerators
from feedline.core.interfaces import BlockContext, Operator, Reader
from feedline.core.table import RowError, Table
from feedline.core.tracebacks import format_user_traceback
from feedline.protocol.errors import FeedlineError, PipelineError, WorkerError

# Called with the description and the output of the source and of each operator.
StageObserver = Callable[[str, Table], None]


class RandomScopes(NamedTuple):
    """Distinguishes the random draws of two calls that have the same seed. Usually empty."""

    seeded: str = ""  # For the operator's own seed.
    unseeded: str = ""  # For the global generators.


NO_SCOPES = RandomScopes()


class Stage(NamedTuple):
    """An operator in a chain, with the values that its random draws depend on."""

    operator: Operator
    # Where an operator was written once and moved into several inputs, this distinguishes them.
    salt: str = ""
    scopes: RandomScopes = NO_SCOPES


@dataclass(frozen=True)
class OpenChain:
    """A chain whose data has been listed and partitioned. Any process can compute its blocks.

    Attributes:
        label: The input's path among the pipeline's inputs, or empty.
        source: The call that created the source, for messages.
        reader: The opened source.
        stages: The operators, in order.
        source_scopes: The random scopes of the source.
    """

    label: str
    source: str
    reader: Reader
    stages: tuple[Stage, ...]
    source_scopes: RandomScopes = field(default=NO_SCOPES, kw_only=True)

    @property
    def operators(self) -> list[Operator]:
        """The operator of each stage."""
        return [stage.operator for stage in self.stages]

    def list_functions(self) -> list[Any]:
        """Returns the user's functions that the source and the operators call."""
        return self.reader.list_functions() + [
            function for operator in self.operators for function in operator.list_functions()
        ]

    def without_cache(self, stages: tuple[Stage, ...]) -> OpenChain:
        """Returns a chain of this source and `stages` that neither reads nor fills a cache."""
        return OpenChain(
            self.label, self.source, self.reader, stages, source_scopes=self.source_scopes
        )

    def compute(self, context: BlockContext, observer: StageObserver | None = None) -> Table:
        """Reads a block and applies all stages to it.

        Args:
            context: Identifies the block, and receives its drop counts and timings.
            observer: Called with the output of the source and of each operator.

        Returns:
            The block's rows.

        Raises:
            PipelineError: A record is invalid, or an operator failed on a row.
            WorkerError: The source's data could not be read.
        """
        with (
            GlobalGenerators(context.block)
            if self.list_functions()
            else nullcontext() as generators
        ):
            if generators:
                generators.select_sequence("", self.source_scopes.unseeded)
            table, stage_count = self.start_block(context, observer)
            for stage_index, (operator, salt, scopes) in enumerate(
                self.stages[stage_count:], stage_count
            ):
                if generators and operator.list_functions():
                    generators.select_sequence(salt, scopes.unseeded)
                table = self.run_stage(stage_index, table, context, observer)
        return table

    def start_block(
        self, context: BlockContext, observer: StageObserver | None
    ) -> tuple[Table, int]:
        """Returns a block's first table, and the number of stages already applied to it.

        `context`, `observer` and the errors are as for `compute`.
        """
        started = time.perf_counter()
        context.source_scope = self.source_scopes.seeded
        table = self._read_block(context)
        context.stage_seconds["read"] = time.perf_counter() - started
        if observer:
            observer(self.source, table)
        return table, 0

    def run_stage(
        self, stage_index: int, table: Table, context: BlockContext, observer: StageObserver | None
    ) -> Table:
        """Returns the output of stage `stage_index` for `table`.

        `context`, `observer` and the errors are as for `compute`.
        """
        if not len(table):
            return table
        operator, salt, scopes = self.stages[stage_index]
        started = time.perf_counter()
        key = hashing.hash_values(salt, stage_index, context.block.epoch, context.block.index)
        context.key = hashing.hash_values(key, scopes.seeded) if scopes.seeded else key
        try:
            table = operator.apply(table, context)
        except RowError as error:
            self.raise_row_error(operator.describe(), table, context, error)
        elapsed_seconds = time.perf_counter() - started
        context.stage_seconds[operator.label] = (
            context.stage_seconds.get(operator.label, 0) + elapsed_seconds
        )
        if observer:
            observer(operator.describe(), table)
        return table

    def describe(self) -> list[str]:
        """Returns one line for the source and one for each operator."""
        return [self.source, *(operator.describe() for operator in self.operators)]

    def raise_row_error(
        self, stage_name: str, table: Table, context: BlockContext, error: RowError
    ) -> NoReturn:
        """Raises a PipelineError for `error` that names the record of the failing row.

        Args:
            stage_name: The description of the stage that failed.
            table: The stage's input, which `error.row_index` indexes.
            context: The block's context.
            error: The stage's error.
        """
        location = self.reader.locate_record(context, int(table.origin[error.row_index]))
        message = f"{stage_name} failed on {location}: {error}."
        raise PipelineError(message + format_user_traceback(error.__cause__)) from error.__cause__

    def _read_block(self, context: BlockContext) -> Table:
        try:
            return self.reader.read(context)
        except FeedlineError:
            raise
        except OSError as error:
            raise WorkerError(f"{self.source} could not read its data: {error}") from error
