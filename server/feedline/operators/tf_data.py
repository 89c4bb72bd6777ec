"""The operator that runs a user's tf.data function on each block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.common import hashing, optional_imports
from feedline.core import digesting
from feedline.core.interfaces import BlockContext, Operator, Requirements, Scope
from feedline.core.table import Table
from feedline.core.tracebacks import format_user_traceback
from feedline.protocol.errors import PipelineError

# The function is traced for each block, which takes tens of milliseconds.
_MIN_BLOCK_RECORDS = 1024
_PER_ROW_STEPS = {"Filter", "FlatMap", "Unbatch"}


def import_tf_backend() -> Any:
    """Returns the tf.data backend module. Raises ModuleNotFoundError without TensorFlow."""
    return optional_imports.import_optional(
        "feedline.backends.tf_data", "tensorflow", "Running tf.data code"
    )


@dataclass(frozen=True)
class ApplyTfData(Operator):
    """Calls `fn` on a data set of the block. Steps that combine rows require `per_block`."""

    name = "apply_tf_data"
    stored_names = ("fn", "per_block", "seed")
    ignores_order = False
    tracks_origins = False  # TensorFlow does not report which input a row came from.
    fn: Callable[[Any], Any]
    per_block: bool
    seed: int | None

    @property
    def scope(self) -> Scope:
        return Scope.BLOCK if self.per_block else Scope.ROW

    def get_requirements(self, downstream: Requirements) -> Requirements:
        records = max(downstream.min_records, _MIN_BLOCK_RECORDS)
        return replace(downstream, fields=None, min_records=records, has_row_function=True)

    def list_libraries(self) -> list[str]:
        return digesting.list_distributions("tensorflow")

    def apply(self, table: Table, context: BlockContext) -> Table:
        import_tf_backend()  # Names the missing extra.
        from feedline.backends import tf_data

        seed = None if self.seed is None else hashing.hash_values(self.seed, context.key)
        source = tf_data.make_dataset(table)
        try:
            dataset = tf_data.build_dataset(lambda: self.fn(source), seed)
            steps = tf_data.list_steps(source, dataset)
            if not self.per_block and (multi_row_steps := steps - _PER_ROW_STEPS):
                raise ValueError(
                    f"it uses {', '.join(sorted(multi_row_steps))}, which may combine several "
                    "rows, but it sees one block at a time. Write those steps on the pipeline, or "
                    "give it per_block=True to let them restart in each block"
                )
            column, row_count = tf_data.collect_rows(dataset)
        except Exception as error:  # TensorFlow does not report which row failed.
            raise PipelineError(
                f"{self.describe()} failed on block {context.block.index}: "
                f"{type(error).__name__}: {error}.{format_user_traceback(error)}"
            ) from error
        if steps == {"Filter"}:
            context.drops["filter"] += len(table) - row_count
        return Table(column, np.full(row_count, table.origin[0]) if steps else table.origin)
