"""Operators that call a user's function on each row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.common import hashing
from feedline.core.interfaces import BlockContext, Operator, Requirements, Scope
from feedline.core.row_copies import copy_containers
from feedline.core.table import RowError, Table, format_value


def call_per_row(function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
    """Returns the result of `function` for each row, with one argument from each of `columns`.

    Raises:
        RowError: `function` raised an exception for that row.
    """
    results: list[Any] = []
    try:
        # A loop rather than map(), which would treat a user's StopIteration as the end of input.
        for arguments in zip(*columns, strict=False):
            results.append(function(*arguments))
    except Exception as error:
        raise RowError(len(results), f"{type(error).__name__}: {error}") from error
    return results


def _compute_rows(
    function: Callable[..., Any], rows: list[Any], *extra_columns: Iterable[Any]
) -> list[Any]:
    """Like `call_per_row`, but copies each result, as `function` may reuse a dict or buffer."""
    return call_per_row(
        lambda *arguments: copy_containers(function(*arguments)), rows, *extra_columns
    )


@dataclass(frozen=True)
class PerRow(Operator):
    """An operator that calls the user's function `fn` on each row."""

    fn: Callable[..., Any]

    def get_requirements(self, downstream: Requirements) -> Requirements:
        return replace(downstream, fields=None, has_row_function=True)


@dataclass(frozen=True)
class Map(PerRow):
    """Replaces each value at depth `nesting_level` by `fn(value)`. -1 means the leaves."""

    name = "map"
    stored_names = ("fn", "nesting_level")
    nesting_level: int = 0

    @property
    def may_reorder_members(self) -> bool:
        return not self.nesting_level

    def get_member_operator(self) -> Operator | None:
        if not self.nesting_level:
            return None
        return replace(self, nesting_level=max(self.nesting_level - 1, -1))

    def apply(self, table: Table, context: BlockContext) -> Table:
        if not self.nesting_level:
            return table.with_data(_compute_rows(self.fn, table.to_rows()))
        return table.with_data(
            call_per_row(lambda row: self._map_nested(row, self.nesting_level), table.to_rows())
        )

    def _map_nested(self, value: Any, level: int) -> Any:
        if should_descend(value, level):
            return [self._map_nested(item, level - 1) for item in value]
        return copy_containers(self.fn(value))


@dataclass(frozen=True)
class RandomMap(PerRow):
    """Replaces each row by `fn(row, generator)`."""

    name = "random_map"
    stored_names = ("fn", "seed")
    seed: int

    def apply(self, table: Table, context: BlockContext) -> Table:
        generators = _iterate_generators(hashing.hash_values(self.seed, context.key), len(table))
        return table.with_data(_compute_rows(self.fn, table.to_rows(), generators))

    def list_libraries(self) -> list[str]:
        return ["numpy"]


def _iterate_generators(seed: int, count: int) -> Iterator[np.random.Generator]:
    """Yields one generator, reseeded for each row, which is ten times cheaper than a new one."""
    bit_generator = np.random.PCG64(seed)  # `Generator.spawn` derives from this seed.
    generator = np.random.Generator(bit_generator)
    words = hashing.hash_indices(seed, np.arange(2 * count)).reshape(count, 2).tolist()
    for state, stream in words:
        bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": state << 64 | stream, "inc": stream << 1 | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        yield generator


@dataclass(frozen=True)
class Filter(PerRow):
    """Keeps the values at depth `nesting_level` for which `fn` is true. -1 means the leaves."""

    name = "filter"
    stored_names = ("fn", "nesting_level", "drop_empty_batches")
    nesting_level: int = 0
    drop_empty_batches: bool = True

    @property
    def scope(self) -> Scope:
        keeps_all = self.nesting_level > 0 and not self.drop_empty_batches
        return Scope.ONE_TO_ONE if keeps_all else Scope.ROW

    @property
    def may_precede_buffered_shuffle(self) -> bool:
        return True

    @property
    def may_reorder_members(self) -> bool:
        return False

    def apply(self, table: Table, context: BlockContext) -> Table:
        rows = table.to_rows()
        if self.nesting_level:
            retained = call_per_row(
                lambda row: self._filter_nested([row], self.nesting_level, context), rows
            )
            table = table.with_data([row and row[0] for row in retained])
            predicate_results = list(map(bool, retained))
        else:
            predicate_results = call_per_row(self.fn, rows)
            if {*map(type, predicate_results)} - {bool, np.bool_}:
                call_per_row(_validate_predicate_result, predicate_results)
            context.drops["filter"] += len(rows) - sum(predicate_results)
        return table.take(np.flatnonzero(predicate_results))

    def _filter_nested(self, items: list[Any], level: int, context: BlockContext) -> list[Any]:
        retained = []
        for item in items:
            if should_descend(item, level):
                if (
                    inner := self._filter_nested(item, level - 1, context)
                ) or not self.drop_empty_batches:
                    retained.append(inner)
            elif _validate_predicate_result(self.fn(item)):
                retained.append(item)
            else:
                context.drops["filter"] += 1
        return retained


def _validate_predicate_result(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"the function must return True or False, not {format_value(value)}")
    return bool(value)


@dataclass(frozen=True)
class FlatMap(PerRow):
    """Replaces each row by the rows of the iterable `fn(row)`."""

    name = "flat_map"
    stored_names = ("fn",)
    ignores_order = False

    @property
    def scope(self) -> Scope:
        return Scope.ROW

    def apply(self, table: Table, context: BlockContext) -> Table:
        return flatten_groups(table, call_per_row(self._list_outputs, table.to_rows()))

    def _list_outputs(self, row: Any) -> list[Any]:
        outputs = self.fn(row)
        if isinstance(outputs, dict | str | bytes):
            raise TypeError(
                f"the function must return rows, such as a list, not {format_value(outputs)}"
            )
        # A generator may fill the same dict again, and `[row] * 3` holds one object three times.
        return [copy_containers(output) for output in outputs]


def flatten_groups(table: Table, groups: list[list[Any]]) -> Table:
    """Returns the rows of all `groups`. Group i has the origin of row i of `table`."""
    origin = np.repeat(table.origin, list(map(len, groups)))
    return Table([row for group in groups for row in group], origin)


def should_descend(value: Any, level: int) -> bool:
    """Returns whether nesting `level` is inside `value`. 0 is `value`, and below 0 its leaves.

    Raises:
        IndexError: `level` is positive, but `value` is not a list.
    """
    if level > 0 and not isinstance(value, list):
        raise IndexError(f"the level is {level} deeper than the data, at {format_value(value)}")
    return level != 0 and isinstance(value, list)


@dataclass(frozen=True)
class Demux(PerRow):
    """Keeps the rows for which `fn` returns `branch_index`. The others do not count as drops."""

    name = "demux"
    stored_names = ("fn", "branches", "number")
    branch_count: int
    branch_index: int
    call: object = field(compare=False)  # Shared by all branches, which must draw the same numbers.

    @property
    def call_id(self) -> int:
        return id(self.call)

    @property
    def may_reorder_members(self) -> bool:
        return False

    @property
    def scope(self) -> Scope:
        return Scope.ROW

    def apply(self, table: Table, context: BlockContext) -> Table:
        return table.take(np.flatnonzero(call_per_row(self._is_in_branch, table.to_rows())))

    def _is_in_branch(self, row: Any) -> bool:
        branch = self.fn(row)
        if (
            not isinstance(branch, int | np.integer | np.bool_)
            or not 0 <= branch < self.branch_count
        ):
            raise ValueError(
                f"the function gave {format_value(branch)}, not 0 to {self.branch_count - 1}"
            )
        return bool(branch == self.branch_index)
