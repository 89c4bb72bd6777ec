"""The nodes that read a run of elements, and rearrange it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.common import hashing
from feedline.ordering.block_index import Batch, ElementSequence
from feedline.ordering.buckets import Buckets, Shape
from feedline.ordering.nodes.base import (
    Cursor,
    Node,
    OrderContext,
    SizeEstimate,
    join_elements,
    serve_run,
    to_elements,
    zip_windows,
)
from feedline.ordering.windows import FAN_IN, BlockDescriptor
from feedline.protocol.columns import Array
from feedline.protocol.errors import PipelineError, StateError


class _LoadedRun(NamedTuple):
    run: ElementSequence
    input_count: int  # The elements that were read to make it.
    end: Any  # The position of the input after them.


class _Rearrange(Node, frozen=True):
    """Rearranges its input in runs of `size` elements.

    The cursor's `input` points at the start of the run, so that a restore can read the run again.
    That gives the same elements only at the same `fan_in`, which the cursor therefore holds too.
    """

    size: int

    def _read_run(self, context: OrderContext, start: Any, index: int) -> tuple[Array, Any]:
        return self.inputs[0].take(context, start, self.size)

    def _arrange_run(self, context: OrderContext, elements: Array, index: int) -> Array:
        raise NotImplementedError

    def _list_input_windows(
        self, context: OrderContext, position: Any
    ) -> Iterator[list[BlockDescriptor]]:
        return self.inputs[0].list_windows(context, position)

    def make_start_cursor(self) -> Cursor:
        return {"run": 0, "offset": 0, "input": self.inputs[0].make_start_cursor()}

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        parts = []
        while count:
            run, input_count, end = self._load_run(context, cursor)
            part, offset = serve_run(context, run, cursor["offset"], count)
            parts.append(part)
            count -= len(part)
            if offset:
                fan_in = _get_fan_in(context, cursor)
                cursor = {**cursor, "offset": offset}
                if fan_in != FAN_IN:
                    cursor["fan_in"] = fan_in
                continue
            cursor = {"run": cursor["run"] + bool(input_count), "offset": 0, "input": end}
            if not input_count:
                break
        return join_elements(parts), cursor

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        while True:
            run, input_count, end = self._load_run(context, cursor)
            if not input_count:
                return SizeEstimate(0, 0)
            if count := len(run.elements):
                break
            cursor = {"run": cursor["run"] + 1, "offset": 0, "input": end}
        later = self._estimate_later_input(context, end) * count // input_count
        total = cursor["run"] * self.size * count // input_count + count + later
        return SizeEstimate(count - cursor["offset"] + later, total)

    def _estimate_later_input(self, context: OrderContext, position: Any) -> int:
        return self.inputs[0].estimate_size(context, position).remaining

    def _load_run(self, context: OrderContext, cursor: Cursor) -> _LoadedRun:
        def create() -> _LoadedRun:
            inner = context._replace(drops=[], fan_in=_get_fan_in(context, cursor))
            elements, end = self._read_run(inner, cursor["input"], cursor["run"])
            blocks = context.block_index.list_blocks(elements)
            arranged = self._arrange_run(inner, elements, cursor["run"])
            return _LoadedRun(ElementSequence(arranged, blocks, inner.drops), len(elements), end)

        return context.block_index.get_or_create(id(self), _get_run_key(context, cursor), create)

    def list_windows(
        self, context: OrderContext, cursor: Cursor
    ) -> Iterator[list[BlockDescriptor]]:
        if loaded := context.block_index.get_latest(id(self), _get_run_key(context, cursor)):
            return self._list_input_windows(context, loaded.end)
        inner = context._replace(fan_in=_get_fan_in(context, cursor))
        return self._list_input_windows(inner, cursor["input"])


def _get_fan_in(context: OrderContext, cursor: Cursor) -> int:
    return cursor.get("fan_in", FAN_IN) if cursor["offset"] else context.fan_in


def _get_run_key(context: OrderContext, cursor: Cursor) -> tuple[int, int, int]:
    return context.epoch, cursor["run"], _get_fan_in(context, cursor)


def _permute_run(seed: int, context: OrderContext, elements: Array, index: int) -> Array:
    return elements[
        hashing.make_permutation(hashing.hash_values(seed, context.epoch, index), len(elements))
    ]


class Shuffle(_Rearrange, frozen=True):
    """Permutes each run."""

    seed: int
    # The user asked for a shuffle of the whole epoch, so a second run is an error.
    is_single_run: bool = False

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Shuffle", "size": self.size, "seed": self.seed}

    def _read_run(self, context: OrderContext, start: Cursor, index: int) -> tuple[Array, Cursor]:
        elements, end = self.inputs[0].take(context, start, self.size + self.is_single_run)
        if len(elements) > self.size:
            unit = "batches" if self.shapes else "rows"
            raise PipelineError(
                f"shuffle() after take or batch permutes at most {self.size} {unit}, and this "
                "stream has more. Write shuffle() before the take or batch. Or write "
                f"shuffle(buffer_size={self.size}), which permutes each run of that many {unit}."
            )
        return elements, end

    def _arrange_run(self, context: OrderContext, elements: Array, index: int) -> Array:
        return _permute_run(self.seed, context, elements, index)

    def _estimate_later_input(self, context: OrderContext, position: Cursor) -> int:
        return 0 if self.is_single_run else super()._estimate_later_input(context, position)


class Bucket(_Rearrange, frozen=True):
    """Arranges each run into batches of rows of similar length."""

    buckets: Buckets
    collate: bool = False

    def get_stored_settings(self) -> dict[str, Any]:
        buckets = self.buckets.get_stored_settings()
        return {"type": "Bucket", "size": self.size, "buckets": buckets, "collate": self.collate}

    def _arrange_run(self, context: OrderContext, elements: Array, index: int) -> Array:
        seed = hashing.hash_values(self.buckets.seed, context.epoch, index)
        batches = self.buckets.arrange(context.block_index.get_lengths(elements), seed)
        if dropped := len(elements) - sum(len(rows) for rows, _ in batches):
            context.drops.append(("drop_last", dropped))
        shapes = self.buckets.shapes
        return to_elements(
            [Batch(elements[rows], *shapes[index], self.collate) for rows, index in batches]
        )

    @property
    def shapes(self) -> list[Shape]:
        return self.buckets.shapes


class Merge(_Rearrange, frozen=True):
    """A shuffled concat of finite inputs that are each shuffled already.

    Each run draws on every input in proportion to the elements that it has left, so that all
    inputs last the whole epoch. Those numbers are estimates, but each run makes new ones, and no
    element depends on them to be served. The cursor's `input` is a list of the inputs' cursors.
    """

    seed: int

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Merge", "size": self.size, "seed": self.seed}

    def make_start_cursor(self) -> Cursor:
        return {"run": 0, "offset": 0, "input": [node.make_start_cursor() for node in self.inputs]}

    def make_next_epoch_cursor(self, final: Cursor) -> Cursor:
        return self.make_start_cursor()

    def adopt_cursor(self, saved: Cursor) -> Cursor:
        cursors = saved.get("input")
        if not isinstance(cursors, list) or len(cursors) != len(self.inputs):
            raise StateError(
                f"The state has no position for a shuffled concat of {len(self.inputs)} inputs. "
                "Restore the pipeline that saved it, or start without the state."
            )
        pairs = zip(self.inputs, cursors, strict=True)
        return {**saved, "input": [node.adopt_cursor(cursor) for node, cursor in pairs]}

    def _read_run(
        self, context: OrderContext, start: list[Cursor], index: int
    ) -> tuple[Array, list[Cursor]]:
        parts: list[Array] = []
        cursors, is_exhausted = list(start), False
        # An estimate can be too high, such as for a batch that drop_last removes.
        while not is_exhausted and not any(map(len, parts)):
            counts = self._apportion(context, cursors, index)
            if is_exhausted := not counts:  # Last windows with no rows may still have drops.
                counts = dict.fromkeys(range(len(cursors)), 1)
            for input_index, count in counts.items():
                node = self.inputs[input_index]
                part, cursors[input_index] = node.take(context, cursors[input_index], count)
                parts.append(part)
        return join_elements(parts), cursors

    def _apportion(
        self, context: OrderContext, cursors: list[Cursor], index: int
    ) -> dict[int, int]:
        """Returns the number of elements that the next run takes from each input that gives any."""
        sizes = self._estimate_remaining(context, cursors)
        total = max(sum(sizes), self.size)
        # Rounding from a random offset keeps the expected share of even a tiny input.
        numerator, counts = (
            hashing.hash_values(self.seed, context.epoch, index, "rounding") % total,
            {},
        )
        for input_index, size in enumerate(sizes):
            count, numerator = divmod(numerator + size * self.size, total)
            if count:
                counts[input_index] = count
        return counts

    def _estimate_remaining(self, context: OrderContext, cursors: list[Cursor]) -> list[int]:
        pairs = zip(self.inputs, cursors, strict=True)
        return [node.estimate_size(context, cursor).remaining for node, cursor in pairs]

    def _arrange_run(self, context: OrderContext, elements: Array, index: int) -> Array:
        return _permute_run(self.seed, context, elements, index)

    def _estimate_later_input(self, context: OrderContext, position: list[Cursor]) -> int:
        return sum(self._estimate_remaining(context, position))

    def _list_input_windows(
        self, context: OrderContext, position: list[Cursor]
    ) -> Iterator[list[BlockDescriptor]]:
        pairs = zip(self.inputs, position, strict=True)
        return zip_windows(node.list_windows(context, cursor) for node, cursor in pairs)
