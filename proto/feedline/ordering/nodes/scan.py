"""The leaf of an order: one epoch of blocks, read window by window."""

from collections.abc import Iterator
from typing import Any

from feedline.common import hashing
from feedline.ordering.block_index import ElementSequence
from feedline.ordering.nodes.base import (
    CORRUPT,
    Cursor,
    Node,
    OrderContext,
    SizeEstimate,
    join_elements,
    serve_run,
)
from feedline.ordering.windows import (
    FAN_IN,
    FULL_BLOCK_WEIGHT,
    BlockDescriptor,
    SequentialEpoch,
    ShuffledEpoch,
)
from feedline.protocol.columns import Array
from feedline.protocol.errors import PipelineError


class Scan(Node, frozen=True):
    """One epoch of a source, or of several that are shuffled together.

    The cursor's `fan_in` is the width of its windows. When a mixture allows more, the blocks that
    remain are divided into wider windows, numbered from 0 again. `widened` then lists each earlier
    width, with the number of windows that were read at that width.
    """

    sources: tuple[int, ...]
    seed: int | None = None

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Scan", "seed": self.seed}

    def make_start_cursor(self) -> Cursor:
        return {"window": 0, "offset": 0}

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        offset = cursor["offset"]
        current = context.block_index.get_latest(id(self), _get_window_key(context, cursor))
        if current and 0 < offset < len(current.elements) - count:  # A mixture does this often.
            return current.elements[offset : offset + count], {**cursor, "offset": offset + count}
        parts = []
        while count and (loaded := self._load_window(context, cursor)):
            window, cursor = loaded
            if not cursor["offset"]:
                cursor = self._count_skipped(context, cursor, window)
            part, offset = serve_run(context, window, cursor["offset"], count)
            parts.append(part)
            count -= len(part)
            cursor = {**cursor, "window": cursor["window"] + (offset == 0), "offset": offset}
        return join_elements(parts), cursor

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        while loaded := self._load_window(context, cursor):
            window, cursor = loaded
            if row_count := len(window.elements):
                current, later, total = self._weigh_blocks(context, cursor, len(window.blocks))
                remaining = row_count - cursor["offset"] + later * row_count // current
                return SizeEstimate(remaining, total * row_count // current)
            cursor = {**cursor, "window": cursor["window"] + 1, "offset": 0}
        return SizeEstimate(0, 0)

    def _weigh_blocks(
        self, context: OrderContext, cursor: Cursor, block_count: int
    ) -> tuple[int, int, int]:
        """Returns the relative sizes of the window at `cursor`, of later ones, and of the epoch."""
        partitions = [context.block_index.partitions[source] for source in self.sources]
        later_count = self._get_epoch(context, cursor).count_blocks_after(cursor["window"])
        # A shuffled window averages over many blocks, so only a sequential epoch is corrected.
        deficit = FULL_BLOCK_WEIGHT - partitions[0].last_block_weight if self.seed is None else 0
        return (
            block_count * FULL_BLOCK_WEIGHT - (0 if later_count else deficit),
            max(later_count * FULL_BLOCK_WEIGHT - deficit, 0),
            sum(partition.block_count for partition in partitions) * FULL_BLOCK_WEIGHT - deficit,
        )

    def list_windows(
        self, context: OrderContext, cursor: Cursor
    ) -> Iterator[list[BlockDescriptor]]:
        if (
            cursor["offset"]
            and cursor["window"] < (epoch := self._get_epoch(context, cursor)).window_count
        ):
            yield epoch.get_window(cursor["window"])
            cursor = {**cursor, "window": cursor["window"] + 1, "offset": 0}
        cursor = self._apply_fan_in(context, cursor)
        epoch = self._get_epoch(context, cursor)
        yield from map(epoch.get_window, range(cursor["window"], epoch.window_count))

    def _apply_fan_in(self, context: OrderContext, cursor: Cursor) -> Cursor:
        """Returns `cursor` at the width `at.fan_in`, if it is where the width can change."""
        fan_in = cursor.get("fan_in", FAN_IN)
        if self.seed is None or cursor["offset"] or fan_in == context.fan_in:
            return cursor
        if not cursor["window"] and "widened" not in cursor:
            return {**cursor, "fan_in": context.fan_in}
        if context.fan_in < fan_in:  # Narrower windows only save memory, so they wait for an epoch.
            return cursor
        widened = [*cursor.get("widened", ()), [fan_in, cursor["window"]]]
        return {**cursor, "window": 0, "fan_in": context.fan_in, "widened": widened}

    def _load_window(
        self, context: OrderContext, cursor: Cursor
    ) -> tuple[ElementSequence, Cursor] | None:
        """Returns the window at `cursor` with the cursor that names it, or None at the end."""
        cursor = self._apply_fan_in(context, cursor)
        epoch, index = self._get_epoch(context, cursor), cursor["window"]
        if index >= epoch.window_count:
            return None

        def create() -> ElementSequence:
            seed = (
                None
                if self.seed is None
                else hashing.hash_values(self.seed, context.epoch, index, "rows")
            )
            return context.block_index.load_window(epoch.get_window(index), seed)

        return context.block_index.get_or_create(
            id(self), _get_window_key(context, cursor), create
        ), cursor

    def _get_epoch(self, context: OrderContext, cursor: Cursor) -> SequentialEpoch | ShuffledEpoch:
        def create() -> SequentialEpoch | ShuffledEpoch:
            partitions = [
                (source, context.block_index.partitions[source]) for source in self.sources
            ]
            if self.seed is None:
                return SequentialEpoch(*partitions[0], context.epoch)
            seed, fan_in = (
                hashing.hash_values(self.seed, context.epoch),
                cursor.get("fan_in", FAN_IN),
            )
            return ShuffledEpoch(partitions, context.epoch, seed, fan_in, cursor.get("widened", ()))

        return context.block_index.get_or_create(
            (id(self), "epoch"), _get_window_key(context, cursor)[:-1], create
        )

    def _count_skipped(
        self, context: OrderContext, cursor: Cursor, window: ElementSequence
    ) -> Cursor:
        """The cursor holds the epoch's total, so that it outlives a resume."""
        if not (skipped_count := sum(count for reason, count in window.drops if reason == CORRUPT)):
            return cursor
        total = cursor.get(CORRUPT, 0) + skipped_count
        partitions = context.block_index.partitions
        max_errors = sum(partitions[source].max_errors for source in self.sources)
        if 0 < max_errors < total:
            raise PipelineError(
                f"A source has {total} bad records in this epoch so far, which is more than "
                f'max_errors={max_errors}. Raise that to go on, or give on_error="raise" to see '
                "them."
            )
        return {**cursor, CORRUPT: total}


def _get_window_key(context: OrderContext, cursor: Cursor) -> tuple[Any, ...]:
    widened = tuple(map(tuple, cursor["widened"])) if "widened" in cursor else ()
    return context.epoch, cursor.get("fan_in", FAN_IN), widened, cursor["window"]
