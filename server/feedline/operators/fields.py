"""Operators that rename or add whole columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.core.interfaces import BlockContext, Operator, Requirements
from feedline.core.row_copies import copy_row
from feedline.core.table import RowError, Table


@dataclass(frozen=True)
class Rekey(Operator):
    """Keeps only the fields in `key_map`, under their new names."""

    name = "rekey"
    stored_names = ("key_map",)
    key_map: tuple[tuple[str, str], ...]  # Pairs of new name and old name.

    def apply(self, table: Table, context: BlockContext) -> Table:
        fields = table.get_fields(*(old_name for _, old_name in self.key_map))
        renamed: dict[str, Any] = {}
        for new_name, old_name in self.key_map:
            renamed[new_name] = fields[old_name]
            if isinstance(column := fields[old_name], list):
                # A second name gets a copy, since functions may modify values in place.
                fields[old_name] = (
                    column if self._count_new_names(old_name) == 1 else list(map(copy_row, column))
                )
        return table.with_data(renamed)

    def _count_new_names(self, old_name: str) -> int:
        return sum(name == old_name for _, name in self.key_map)

    def get_requirements(self, downstream: Requirements) -> Requirements:
        fields = frozenset(old_name for _, old_name in self.key_map)
        return replace(downstream, fields=fields, optional_fields=frozenset())


@dataclass(frozen=True)
class SourceId(Operator):
    """Adds the field `into`, which holds the index of a mixture's input."""

    name = "source_id"
    stored_names = ("into",)
    into: str
    # Not compared, so that a source keeps its fingerprint if earlier inputs are added or removed.
    input_index: int = field(compare=False)

    @property
    def mix_input_index(self) -> int:
        return self.input_index

    def apply(self, table: Table, context: BlockContext) -> Table:
        fields = table.get_fields()
        if self.into in fields:
            raise RowError(0, f"rows already have {self.into!r}. Give mix another name with into=")
        return table.with_data(
            {**fields, self.into: np.full(len(table), self.input_index, np.int32)}
        )

    def get_requirements(self, downstream: Requirements) -> Requirements:
        return replace(downstream, fields=downstream.fields and downstream.fields - {self.into})
