"""The interface of order nodes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
import numpy as np

from feedline.ordering.block_index import Batch, BlockIndex, ElementSequence
from feedline.ordering.buckets import Shape
from feedline.ordering.windows import FAN_IN, BlockDescriptor
from feedline.protocol.columns import Array
from feedline.protocol.errors import StateError

if TYPE_CHECKING:
    from feedline.ordering.nodes import Order

Cursor = dict[str, Any]

NO_ELEMENTS = np.empty(0, np.int64)
# A random filter can empty a tiny epoch by chance, but hardly this many in a row.
MAX_EMPTY_EPOCHS = 16
# The reason under which bad records that were skipped are counted.
CORRUPT = "corrupt"
# A cursor has these keys only while their values differ from the defaults.
_OPTIONAL_KEYS = {CORRUPT, "fan_in", "widened"}


class OrderContext(NamedTuple):
    """What a node gets from its parent."""

    block_index: BlockIndex
    drops: list[tuple[str, int]]  # Collects what is dropped on the way to the elements taken.
    epoch: int = 0
    fan_in: int = FAN_IN  # The groups that a shuffled window may draw on.


class SizeEstimate(NamedTuple):
    """Element counts, extrapolated from the current windows. Equal on all hosts."""

    remaining: int  # 0 only if no element remains.
    total: int


class Node(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """An immutable step of an order. Its position is a cursor, which the caller holds.

    An element is a ref to a row of a block, or a Batch of elements.
    """

    inputs: tuple[Order, ...] = ()

    def get_stored_settings(self) -> dict[str, Any]:
        """Returns what fingerprints hold of this node. Saved states fix the keys and order."""
        raise NotImplementedError

    def make_start_cursor(self) -> Cursor:
        """Returns the cursor before the first element."""
        raise NotImplementedError

    def make_next_epoch_cursor(self, final: Cursor) -> Cursor:
        """Returns the cursor that starts the next epoch, given the `final` one of this epoch."""
        cursor = self.make_start_cursor()
        if "input" in cursor:
            cursor["input"] = self.inputs[0].make_next_epoch_cursor(final["input"])
        return cursor

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        """Returns the `count` elements after `cursor`, or fewer at the end, and the next cursor.

        Raises:
            BlockNotReadyError: A window is not available yet. The call can be repeated.
            PipelineError: A block failed, or the stream broke a limit such as `max_errors`.
        """
        raise NotImplementedError

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        """Estimates what follows `cursor` in a finite node, from the windows that come next."""
        raise NotImplementedError

    def list_windows(
        self, context: OrderContext, cursor: Cursor
    ) -> Iterator[list[BlockDescriptor]]:
        """Yields the windows from `cursor` on, roughly in the order in which they are needed."""
        return self.inputs[0].list_windows(context, cursor["input"])

    def adopt_cursor(self, saved: Cursor) -> Cursor:
        """Returns the cursor that continues `saved`, whose order may have had other settings.

        Raises:
            StateError: `saved` belongs to a tree of another shape.
        """
        if saved.keys() - _OPTIONAL_KEYS != self.make_start_cursor().keys():
            raise StateError(
                f"The state has no position for this pipeline's {type(self).__name__.lower()}: "
                "operators that order rows were added, removed or moved. Start without the state."
            )
        if "input" in saved:
            return {**saved, "input": self._get_current_input(saved).adopt_cursor(saved["input"])}
        return saved

    def _get_current_input(self, cursor: Cursor) -> Order:
        return self.inputs[0]

    @property
    def is_endless(self) -> bool:
        return any(node.is_endless for node in self.inputs)

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the batches that this order makes. Empty if its elements are refs."""
        return list(dict.fromkeys(shape for node in self.inputs for shape in node.shapes))

    def map_inputs(self, change: Callable[[Order], Order]) -> Self:
        """Returns this node with `change` applied to each of its inputs."""
        return msgspec.structs.replace(self, inputs=tuple(map(change, self.inputs)))

    def walk(self) -> Iterator[Node]:
        """Yields this node and all nodes below it, parents first."""
        yield self
        for node in self.inputs:
            yield from node.walk()


def list_upcoming_windows(
    order: Order, block_index: BlockIndex, cursor: Cursor
) -> Iterator[list[BlockDescriptor]]:
    """Yields the window of `order` at `cursor` and those that follow, except for empty ones."""
    return skip_empty_windows(order.list_windows(OrderContext(block_index, []), cursor))


def skip_empty_windows(windows: Iterable[list[BlockDescriptor]]) -> Iterator[list[BlockDescriptor]]:
    """Yields the windows that have blocks, and ends where only empty ones seem to follow."""
    empty_count = 0
    for window in windows:
        empty_count = 0 if window else empty_count + 1
        if empty_count > MAX_EMPTY_EPOCHS:
            return
        if window:
            yield window


def zip_windows(
    streams: Iterable[Iterator[list[BlockDescriptor]]],
) -> Iterator[list[BlockDescriptor]]:
    """Joins one window of each input at a time, as a step may need all of them at once."""
    for windows in itertools.zip_longest(*map(skip_empty_windows, streams)):
        yield [descriptor for window in windows if window for descriptor in window]


def serve_run(
    context: OrderContext, run: ElementSequence, offset: int, max_count: int
) -> tuple[Array, int]:
    """Returns elements of `run`, and the next offset, which is 0 if the run is exhausted."""
    if offset == 0:
        context.drops.extend(run.drops)
    stop = offset + max_count
    return run.elements[offset:stop], stop if stop < len(run.elements) else 0


def join_elements(parts: Sequence[Array]) -> Array:
    """Returns the concatenation of `parts`. Empty ones may have another dtype."""
    if len(parts) == 1:
        return parts[0]
    parts = [part for part in parts if len(part)]
    return np.concatenate(parts) if parts else NO_ELEMENTS


def to_elements(batches: list[Batch]) -> Array:
    """Returns `batches` as an array of elements."""
    return np.fromiter(batches, object, len(batches))
