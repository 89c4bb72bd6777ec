"""Derives the tokenizer and loss mask of each token field from the upstream operators.

A function turns columns into plain values, and a cache stores plain columns. So which tokenizer
and which loss mask belong to a field is derived from the chain, not stored in the columns.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from feedline.core.interfaces import BlockContext, Operator, Upstream
from feedline.core.table import RowError, Table, as_ragged, is_untyped
from feedline.operators.fields import Rekey
from feedline.ordering.windows import BlockId
from feedline.protocol.columns import Array, Ragged
from feedline.protocol.errors import PipelineError

if TYPE_CHECKING:
    from feedline.operators.tokenize import Tokenize

# Part of the fingerprint where a position depends on the token counts of prompt + completion.
_JOINT_ARGUMENT = "joint_completion"
_MAX_SEARCHED_BLOCKS = 64


@dataclass
class Lineage:
    """The origin of the token fields at one point of a chain."""

    # For each token field, the operators that made it. Inputs of a mixture can differ.
    tokenizers: dict[str, tuple[Tokenize, ...]] = field(default_factory=dict)
    mask_names: dict[str, str] = field(default_factory=dict)  # By token field.
    masked_keys: set[str] = field(default_factory=set)  # Even if their mask was dropped later.
    selected_names: tuple[str, ...] = ()  # The fields that the last rekey kept.
    padded_lengths: dict[str, int] = field(default_factory=dict)
    # A user's function can move tokens and masks to any field. These record what preceded one.
    has_function: bool = False
    untraced_tokenizers: tuple[Tokenize, ...] = ()
    has_untraced_mask: bool = False
    has_joint_completion: bool = False

    @classmethod
    def from_upstream(cls, upstream: Upstream) -> Lineage:
        """Returns the lineage of the output of `upstream`."""
        lineage = cls._merge_inputs(list(map(cls.from_upstream, upstream.reader.nested_upstreams)))
        for operator in upstream.operators:
            if isinstance(operator, SequenceOperator):
                operator.update_lineage(lineage)
            elif isinstance(operator, Rekey):
                lineage._rename_fields(operator.key_map)
            elif operator.list_functions():
                lineage.has_function = True
                lineage.untraced_tokenizers += sum(lineage.tokenizers.values(), ())
                lineage.has_untraced_mask |= bool(lineage.masked_keys)
        return lineage

    @classmethod
    def _merge_inputs(cls, inputs: list[Lineage]) -> Lineage:
        merged = cls()
        if inputs:
            merged.masked_keys = set.intersection(*(lineage.masked_keys for lineage in inputs))
            merged.has_untraced_mask = all(lineage.has_untraced_mask for lineage in inputs)
        for lineage in inputs:
            for key, tokenizers in lineage.tokenizers.items():
                merged.tokenizers[key] = merged.tokenizers.get(key, ()) + tokenizers
            merged.mask_names |= lineage.mask_names
            merged.has_function |= lineage.has_function
            merged.untraced_tokenizers += lineage.untraced_tokenizers
            merged.has_joint_completion |= lineage.has_joint_completion
        return merged

    def _rename_fields(self, key_map: tuple[tuple[str, str], ...]) -> None:
        new_names = {old: new for new, old in reversed(key_map)}
        new_names |= {old: new for new, old in key_map if new == old}

        def rename_keys[Value](values: dict[str, Value]) -> dict[str, Value]:
            return {new: values[old] for new, old in key_map if old in values}

        masks = rename_keys(self.mask_names)
        self.mask_names = {key: new_names[old] for key, old in masks.items() if old in new_names}
        self.masked_keys = {new for new, old in key_map if old in self.masked_keys}
        self.tokenizers = rename_keys(self.tokenizers)
        self.padded_lengths = rename_keys(self.padded_lengths)
        self.selected_names = tuple(new for new, _ in key_map)

    def get_tokenizers(self, key: str) -> tuple[Tokenize, ...]:
        """Returns the operators that may have made the tokens in field `key`."""
        return self.tokenizers.get(key, self.untraced_tokenizers)

    def expects_mask(self, key: str) -> bool:
        """Returns whether the tokens in field `key` come from a prompt and its completion."""
        return key in self.masked_keys if key in self.tokenizers else self.has_untraced_mask


@dataclass
class _ItemTypeProbe:
    """Finds the item type of a field in other blocks, for a block that has only empty lists."""

    upstream: Upstream
    _empty_values: dict[str, Array | None] = field(default_factory=dict)

    def find_empty_values(self, key: str, context: BlockContext) -> Array | None:
        """Returns an empty array with the item shape and dtype that `key` has in other blocks."""
        if key not in self._empty_values:
            self._empty_values[key] = self._search_blocks(key, context)
        return self._empty_values[key]

    def _search_blocks(self, key: str, context: BlockContext) -> Array | None:
        last_index = self.upstream.reader.partition.block_count - 1
        # The blocks are evenly spaced and fixed, so that every process finds the same type.
        step_count = _MAX_SEARCHED_BLOCKS - 1
        indices = [last_index * step // step_count for step in range(step_count + 1)]
        for index in dict.fromkeys([0, last_index, *indices]):
            block_id = BlockId(context.block.source, 0, index)
            try:
                table = self.upstream.compute_block(BlockContext(block_id, context.scratch))
                if len(table) and not is_untyped(column := get_sequences(table, key)):
                    return np.empty_like(column.values[:0])
            except PipelineError, RowError:
                continue  # That block raises the error when the stream reaches it.
        return None


@dataclass(frozen=True)
class SequenceOperator(Operator):
    """An operator whose result depends on `lineage`, which is empty until it is bound."""

    lineage: Lineage = field(default_factory=Lineage, compare=False, repr=False, kw_only=True)
    _item_type_probe: _ItemTypeProbe | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

    @property
    def order_uses_lengths(self) -> bool:
        """Whether the number or order of the output rows depends on the sequences' lengths."""
        return False

    @property
    def truncates_sequences(self) -> bool:
        """Whether it truncates sequences that exceed a limit."""
        return False

    @property
    def cache_revision(self) -> int:
        # The first release dropped masks here, and truncated the tokenizer's appended ids.
        tokenizers = sum(self.lineage.tokenizers.values(), self.lineage.untraced_tokenizers)
        has_suffix = any(tokenize.suffix_ids for tokenize in tokenizers)
        return int(bool(self.lineage.masked_keys) or (self.truncates_sequences and has_suffix))

    def bind(self, upstream: Upstream) -> Self:
        return replace(
            super().bind(upstream),
            lineage=Lineage.from_upstream(upstream),
            _item_type_probe=_ItemTypeProbe(upstream),
        )

    def update_lineage(self, lineage: Lineage) -> None:
        """Changes the `lineage` of this operator's input into that of its output, in place."""

    def get_arguments(self) -> dict[str, Any]:
        if self.lineage.has_joint_completion and self.order_uses_lengths:
            return {**super().get_arguments(), _JOINT_ARGUMENT: True}
        return super().get_arguments()

    def read_sequences(self, table: Table, key: str, context: BlockContext) -> Ragged:
        """Returns field `key` of `table`, which is the block of `context`, as sequences.

        If the field holds only empty lists, other blocks determine the item type.

        Raises:
            RowError: The field is missing, or a value is not a sequence of numbers.
        """
        column = get_sequences(table, key)
        if self._item_type_probe and is_untyped(column):
            if (values := self._item_type_probe.find_empty_values(key, context)) is not None:
                return type(column)(column.offsets, values)
        return column


def get_sequences(table: Table, key: str) -> Ragged:
    """Returns field `key` of `table`. Raises RowError unless it holds sequences of numbers."""
    return as_ragged(table.get_fields(key)[key], key)


def list_token_keys(table: Table, keys: Iterable[str]) -> list[str]:
    """Returns those `keys` of `table` whose sequences hold scalar integers."""
    values = {key: get_sequences(table, key).values for key in keys}
    return [key for key, array in values.items() if array.ndim == 1 and array.dtype.kind in "iu"]
