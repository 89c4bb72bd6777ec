"""The nodes that draw on several named inputs in a fixed pattern."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from feedline.ordering import mixture
from feedline.ordering.nodes.base import (
    NO_ELEMENTS,
    Cursor,
    Node,
    OrderContext,
    SizeEstimate,
    join_elements,
    zip_windows,
)
from feedline.ordering.windows import FAN_IN, BlockDescriptor
from feedline.protocol.columns import Array

# An input with this share of the rows, or more, has windows of the full width.
_FULL_WIDTH_SHARE = 1 / 4


class _Interleave(Node, frozen=True):
    """Draws on its inputs in a pattern, which starts afresh when one of them runs out."""

    names: tuple[str, ...]

    def _make_pattern(self, cursor: Cursor, live: list[bool], max_count: int) -> Array:
        """The inputs of the next elements: at most `max_count`, and none only at the end."""
        raise NotImplementedError

    def _reset_phase(self, cursor: Cursor, ended: int) -> int:
        """Returns the cursor's `phase` once input `ended` has run out."""
        raise NotImplementedError

    def _get_shares(self, live: tuple[bool, ...]) -> list[float]:
        """Returns the largest share of the rows that each input has while those are `live`."""
        return [1 / max(sum(live), 1)] * len(live)

    def make_start_cursor(self) -> Cursor:
        pairs = zip(self.names, self.inputs, strict=True)
        inputs = {name: {"live": True, "input": node.make_start_cursor()} for name, node in pairs}
        return {"rows": 0, "phase": 0, "inputs": inputs}

    def make_next_epoch_cursor(self, final: Cursor) -> Cursor:
        cursor = self.make_start_cursor()
        for name, node in zip(self.names, self.inputs, strict=True):
            cursor["inputs"][name]["input"] = node.make_next_epoch_cursor(
                final["inputs"][name]["input"]
            )
            if "fan_in" in final["inputs"][name]:  # The fixed width of a state of format 1.
                cursor["inputs"][name]["fan_in"] = final["inputs"][name]["fan_in"]
        return cursor

    def adopt_cursor(self, saved: Cursor) -> Cursor:
        saved, inputs = super().adopt_cursor(saved), self.make_start_cursor()["inputs"]
        for name, node in zip(self.names, self.inputs, strict=True):
            if (saved_entry := saved["inputs"].get(name)) is not None:
                inputs[name] = {**saved_entry, "input": node.adopt_cursor(saved_entry["input"])}
        return {**saved, "inputs": inputs}

    def take(self, context: OrderContext, cursor: Cursor, count: int) -> tuple[Array, Cursor]:
        parts = []
        while count:
            live = [cursor["inputs"][name]["live"] for name in self.names]
            pattern = self._make_pattern(cursor, live, count)
            if not len(pattern):
                break
            part, cursor = self._follow_pattern(
                context, cursor, pattern, self._get_fan_ins(context, tuple(live))
            )
            parts.append(part)
            count -= len(part)
        return join_elements(parts), cursor

    def _get_fan_ins(self, context: OrderContext, live: tuple[bool, ...]) -> list[int]:
        """Small inputs get narrower windows, so that memory does not grow with their number."""

        def get_fan_in(share: float) -> int:
            return min(FAN_IN, max(1, int(FAN_IN / _FULL_WIDTH_SHARE * share)))

        def create() -> list[int]:
            initial = map(get_fan_in, self._get_shares((True,) * len(live)))
            current = map(get_fan_in, self._get_shares(live))
            # Each widening adds to the state, so inputs that run out cause only a few.
            return [max(a, 1 << b.bit_length() - 1) for a, b in zip(initial, current, strict=True)]

        return context.block_index.get_or_create((id(self), "fan_in"), live, create)

    def _follow_pattern(
        self,
        context: OrderContext,
        cursor: Cursor,
        pattern: Array,
        fan_ins: list[int],
        ended: int | None = None,
    ) -> tuple[Array, Cursor]:
        """Follows the pattern as far as the inputs allow. `ended` runs out right after it."""
        counts = np.bincount(pattern, minlength=len(self.inputs)).tolist()
        if ended is not None:
            counts[ended] += 1
        inputs, drops_before, taken = dict(cursor["inputs"]), len(context.drops), []
        for index, count in enumerate(counts):
            if not count:
                continue
            entry = inputs[self.names[index]]
            inner = _make_input_pass(context, entry, fan_ins[index])
            part, after = self.inputs[index].take(inner, entry["input"], count)
            if len(part) < count - (index == ended):
                del context.drops[drops_before:]
                stop = np.flatnonzero(pattern == index)[len(part)]
                return self._follow_pattern(context, cursor, pattern[:stop], fan_ins, index)
            inputs[self.names[index]] = {**entry, "live": index != ended, "input": after}
            taken.append(part)
        joined = join_elements(taken)
        elements = np.empty_like(joined)
        elements[np.argsort(pattern, kind="stable")] = joined
        rows, phase = cursor["rows"] + len(pattern), cursor["phase"] + len(pattern)
        cursor = {"rows": rows, "phase": phase, "inputs": inputs}
        if ended is not None:
            cursor["phase"] = self._reset_phase(cursor, ended)
        return elements, cursor

    def _list_inputs(
        self, context: OrderContext, cursor: Cursor
    ) -> list[tuple[Node, OrderContext, Cursor]]:
        entries = [cursor["inputs"][name] for name in self.names]
        fan_ins = self._get_fan_ins(context, tuple(entry["live"] for entry in entries))
        return [
            (node, _make_input_pass(context, entry, fan_in), entry["input"])
            for node, entry, fan_in in zip(self.inputs, entries, fan_ins, strict=True)
        ]

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        inputs = self._list_inputs(context, cursor)
        remaining = sum(
            node.estimate_size(inner, position).remaining for node, inner, position in inputs
        )
        return SizeEstimate(remaining, cursor["rows"] + remaining)

    def list_windows(
        self, context: OrderContext, cursor: Cursor
    ) -> Iterator[list[BlockDescriptor]]:
        inputs = self._list_inputs(context, cursor)
        return zip_windows(node.list_windows(inner, position) for node, inner, position in inputs)


def _make_input_pass(context: OrderContext, entry: Cursor, fan_in: int) -> OrderContext:
    # An entry's own `fan_in` comes from a state of format 1, whose order depends on it.
    return OrderContext(
        context.block_index,
        context.drops,
        context.epoch,
        min(context.fan_in, entry.get("fan_in", fan_in)),
    )


class Mux(_Interleave, frozen=True):
    """Round robin. The phase counts turns from the first live input."""

    def get_stored_settings(self) -> dict[str, Any]:
        return {"type": "Mux"}

    def _make_pattern(self, cursor: Cursor, live: list[bool], max_count: int) -> Array:
        indices = np.flatnonzero(live)
        if not len(indices):
            return indices
        return indices[(cursor["phase"] + np.arange(max_count)) % len(indices)]

    def _reset_phase(self, cursor: Cursor, ended: int) -> int:
        return sum(cursor["inputs"][name]["live"] for name in self.names[:ended])


class Mix(_Interleave, frozen=True):
    """A weighted mixture. The phase counts rows since an input last ran out."""

    # From each row on, the inputs' weights in units of 1 / mixture.SCALE.
    schedule: tuple[tuple[int, tuple[int, ...]], ...]
    when_exhausted: str | None  # None, if the user did not choose, is "continue".
    restart_schedule: bool = False  # The user asked for the schedule to restart in each epoch.
    # A repeat follows, and the schedule counts the rows of its earlier epochs too.
    spans_epochs: bool = False

    def get_stored_settings(self) -> dict[str, Any]:
        settings = {"type": "Mix", "stop_at_first": self.stop_at_first}
        return {**settings, "spans_epochs": True} if self.spans_epochs else settings

    @property
    def stop_at_first(self) -> bool:
        return self.when_exhausted == "stop"

    def make_next_epoch_cursor(self, final: Cursor) -> Cursor:
        return {
            **super().make_next_epoch_cursor(final),
            "rows": final["rows"] if self.spans_epochs else 0,
        }

    def _get_stage(self, rows: int) -> tuple[int, tuple[int, ...]]:
        return next(stage for stage in reversed(self.schedule) if stage[0] <= rows)

    def _make_pattern(self, cursor: Cursor, live: list[bool], max_count: int) -> Array:
        rows = cursor["rows"]
        since, weights = self._get_stage(rows)
        max_count = min([max_count] + [first - rows for first, _ in self.schedule if first > rows])
        weights = tuple(weight * is_live for weight, is_live in zip(weights, live, strict=True))
        if not any(weights) or (self.stop_at_first and not all(live)):
            return NO_ELEMENTS
        return mixture.choose_inputs(weights, min(cursor["phase"], rows - since), max_count)

    def _reset_phase(self, cursor: Cursor, ended: int) -> int:
        return 0

    def _get_shares(self, live: tuple[bool, ...]) -> list[float]:
        weights = np.array([stage_weights for _, stage_weights in self.schedule])
        totals = np.maximum(mixture.SCALE - weights @ np.logical_not(live), 1)
        return (weights / totals[:, None]).max(axis=0).tolist()

    def estimate_size(self, context: OrderContext, cursor: Cursor) -> SizeEstimate:
        live = [cursor["inputs"][name]["live"] for name in self.names]
        if not len(self._make_pattern(cursor, live, 1)):
            return SizeEstimate(0, 0)
        rows = cursor["rows"]
        sizes = [
            node.estimate_size(inner, position).remaining
            for node, inner, position in self._list_inputs(context, cursor)
        ]
        if self.stop_at_first:
            pairs = zip(sizes, self._get_stage(rows)[1], strict=True)
            remaining = min(size * mixture.SCALE // weight for size, weight in pairs if weight)
        else:
            remaining = sum(self._cap_size(rows, index, size) for index, size in enumerate(sizes))
        remaining = max(remaining, 1)
        return SizeEstimate(remaining, (cursor["phase"] if self.spans_epochs else rows) + remaining)

    def _cap_size(self, rows: int, index: int, size: int) -> int:
        """Returns how many of the `size` elements of input `index` follow row `rows`."""
        if self.schedule[-1][1][index]:
            return size
        scheduled = sum(
            max(stop - max(start, rows), 0) * weights[index]
            for (start, weights), (stop, _) in pairwise(self.schedule)
        )
        return min(size, scheduled // mixture.SCALE)

    @property
    def is_endless(self) -> bool:
        used = [
            node for node, weight in zip(self.inputs, self.schedule[-1][1], strict=True) if weight
        ]
        return (all if self.stop_at_first else any)(node.is_endless for node in used)
