"""The nodes that keep their inputs' elements in sequence."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from feedline.common import hashing
from feedline.ordering.block_index import Batch
from feedline.ordering.buckets import Shape
from feedline.ordering.nodes.base import (
    MAX_EMPTY_EPOCHS,
    NO_ELEMENTS,
    Cursor,
    Node,
    OrderContext,
    SizeEstimate,
    join_elements,
    to_elements,
)
from feedline.ordering.windows import BlockDescriptor
from feedline.protocol.columns import Array
from feedline.protocol.errors import PipelineError, StateError

if TYPE_CHECKING:
    from feedline.ordering.nodes import Order


class _Sequence(Node, frozen=True):
    """Passes that follow one another. The cursor counts them under the name `_counter_key`."""

    @property
    def _counter_key(self) -> str:
        raise NotImplementedError

    def _get_pass(self, context: OrderContext, index: int) -> tuple[Order, OrderContext] | None:
        raise NotImplementedError

    def _start_pass(self, node: Order, previous: Cursor) -> Cursor:
        """Returns the first cursor of `node`, whose pass follows one that ended at `previous`."""
        return node.make_start_cursor()

    def make_start_cursor(self) -> Cursor:
        return {self._counter_key: 0, "input": self.inputs[0].make_start_cursor()}

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        index, inner = cursor[self._counter_key], cursor["input"]
        parts, empty_count = [], 0
        current = self._get_pass(context, index)
        while current is not None:
            part, inner = current[0].take(current[1], inner, count)
            parts.append(part)
            count -= len(part)
            if not count or (current := self._get_pass(context, index + 1)) is None:
                break
            index, inner = index + 1, self._start_pass(current[0], inner)
            empty_count = 0 if len(part) else empty_count + 1
            if empty_count > MAX_EMPTY_EPOCHS and isinstance(self, Repeat) and self.count is None:
                raise PipelineError(
                    "repeat() has nothing to repeat: its input has no rows. Check that the "
                    "source has records, and that no filter or drop_last removes them all."
                )
        return join_elements(parts), {self._counter_key: index, "input": inner}

    def list_windows(
        self, context: OrderContext, cursor: Cursor
    ) -> Iterator[list[BlockDescriptor]]:
        first = cursor[self._counter_key]
        for index in itertools.count(first):
            if (current := self._get_pass(context, index)) is None:
                return
            node, inner = current
            yield from node.list_windows(
                inner, cursor["input"] if index == first else node.make_start_cursor()
            )
            yield []  # Lets the caller give up on endless passes that have no blocks.


class Repeat(_Sequence, frozen=True):
    """Goes over its input `count` times, or without end if that is None."""

    count: int | None

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Repeat", "count": self.count}

    @property
    def _counter_key(self) -> str:
        return "epoch"

    def _get_pass(self, context: OrderContext, index: int) -> tuple[Order, OrderContext] | None:
        if self.count is not None and index >= self.count:
            return None
        # Each later pass of an outer repeat has epochs of its own, whatever this one's count is.
        epoch = (hashing.hash_values(context.epoch) >> 1) + index if context.epoch else index
        return self.inputs[0], OrderContext(
            context.block_index, context.drops, epoch, context.fan_in
        )

    def _start_pass(self, node: Order, previous: Cursor) -> Cursor:
        return node.make_next_epoch_cursor(previous)

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        inner = cursor["input"]
        for index in itertools.count(cursor["epoch"]):
            if (current := self._get_pass(context, index)) is None:
                break
            remaining, total = current[0].estimate_size(current[1], inner)
            if remaining:
                # Below a take, an endless repeat is only required to look longer than the take.
                count = self.count or index + (1 << 64)
                return SizeEstimate(remaining + (count - index - 1) * total, count * total)
            if index > cursor["epoch"] + MAX_EMPTY_EPOCHS and self.count is None:
                break
            inner = current[0].make_next_epoch_cursor(inner)
        return SizeEstimate(0, 0)

    @property
    def is_endless(self) -> bool:
        return self.count is None or self.inputs[0].is_endless


class Concat(_Sequence, frozen=True):
    """Gives the elements of each input in turn."""

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Concat"}

    @property
    def _counter_key(self) -> str:
        return "part"

    def _get_pass(self, context: OrderContext, index: int) -> tuple[Order, OrderContext] | None:
        return (self.inputs[index], context) if index < len(self.inputs) else None

    def make_next_epoch_cursor(self, final: Cursor) -> Cursor:
        return self.make_start_cursor()

    def _get_current_input(self, cursor: Cursor) -> Order:
        if cursor["part"] >= len(self.inputs):
            raise StateError(f"The state is in input {cursor['part']} of a concat; it is gone.")
        return self.inputs[cursor["part"]]


class Take(Node, frozen=True):
    """Gives the first `count` elements of its input."""

    count: int

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Take", "count": self.count}

    def make_start_cursor(self) -> Cursor:
        return {"taken": 0, "input": self.inputs[0].make_start_cursor()}

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        count = min(count, self.count - cursor["taken"])
        if count <= 0:
            return NO_ELEMENTS, cursor
        elements, inner = self.inputs[0].take(context, cursor["input"], count)
        return elements, {"taken": cursor["taken"] + len(elements), "input": inner}

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        if cursor["taken"] >= self.count:
            return SizeEstimate(0, 0)
        remaining, total = self.inputs[0].estimate_size(context, cursor["input"])
        return SizeEstimate(min(remaining, self.count - cursor["taken"]), min(total, self.count))

    @property
    def is_endless(self) -> bool:
        return False


class Batches(Node, frozen=True):
    """The pipeline's last `batch`. Unlike one that runs on workers, it crosses blocks."""

    size: int
    drop_last: bool
    collate: bool = False

    def get_stored_settings(self) -> dict[str, Any]:
        settings = {"size": self.size, "drop_last": self.drop_last, "collate": self.collate}
        return {"type": "Batches", **settings}

    def make_start_cursor(self) -> Cursor:
        return {"input": self.inputs[0].make_start_cursor()}

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        rows, inner = self.inputs[0].take(context, cursor["input"], count * self.size)
        if self.drop_last and (remainder := len(rows) % self.size):
            context.drops.append(("drop_last", remainder))
            rows = rows[:-remainder]
        starts = range(0, len(rows), self.size)
        batches = [
            Batch(rows[index : index + self.size], self.size, None, self.collate)
            for index in starts
        ]
        return to_elements(batches), {"input": inner}

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        rows = self.inputs[0].estimate_size(context, cursor["input"])
        return SizeEstimate(*(-(-count // self.size) for count in rows))

    @property
    def shapes(self) -> list[Shape]:
        return [(self.size, None)]
