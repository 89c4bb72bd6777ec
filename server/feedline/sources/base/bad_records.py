"""Finds, locates and skips bad records in the formats whose records are counted in advance."""

from collections.abc import Callable

import numpy as np

from feedline.common.hashing import Indices
from feedline.core.interfaces import BlockContext
from feedline.core.table import Column, concat_columns
from feedline.ordering.nodes import CORRUPT
from feedline.protocol.errors import PipelineError


class BadRecordError(Exception):
    """At least one of the requested records is bad. The caller adds the file and the record.

    It must follow from the file's bytes alone, so that every worker skips the same records. An I/O
    error, a lack of memory or an exceeded limit is never a BadRecordError.
    """


def read_valid_records(
    read_range: Callable[[int, int], Column], record_count: int, reject: Callable[[int, str], None]
) -> tuple[Column, Indices]:
    """Reads all records in one call, and bisects the range if that raises BadRecordError.

    Args:
        read_range: Returns the records from a start index up to a stop index.
        record_count: The number of records.
        reject: Is called with the index and error message of each bad record, in ascending order.

    Returns:
        The records that were not rejected, and their indices.
    """
    columns, indices, pending = [], [np.zeros(0, np.int64)], [(0, record_count)]
    while pending:
        start, stop = pending.pop()
        try:
            columns.append(read_range(start, stop))
            indices.append(np.arange(start, stop))
            continue
        except BadRecordError as error:
            message = str(error)
        if stop - start > 1:
            middle = (start + stop) // 2
            pending += [(middle, stop), (start, middle)]
        else:
            reject(start, message)
    return concat_columns(columns, list(map(len, indices[1:]))), np.concatenate(indices)


def skip_records(
    context: BlockContext, max_errors: int, location: str, message: str, record_count: int = 1
) -> None:
    """Adds `record_count` to the corrupt records in `context.drops`.

    Raises:
        PipelineError: The block's total exceeds `max_errors`. It quotes `location` and `message`.
    """
    context.drops[CORRUPT] += record_count
    if context.drops[CORRUPT] > max_errors:
        hint = (
            f"There are more bad records than max_errors={max_errors}"
            if max_errors
            else 'To leave out and count such records, give the source on_error="skip"'
        )
        raise PipelineError(f"{location}: {message.rstrip('.')}. {hint}.") from None
