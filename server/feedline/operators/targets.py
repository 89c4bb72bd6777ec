"""Turns packed tokens into the six arrays that a language model trains on."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from feedline.core.interfaces import BlockContext, Upstream
from feedline.core.table import Column, RowError, Table, as_dense
from feedline.operators import loss_masks
from feedline.operators.lineage import SequenceOperator
from feedline.protocol.columns import Array, Ragged, copy_column, derive_targets
from feedline.protocol.errors import PipelineError
from feedline.protocol.schema import is_float

_MLPERF_EOS_ID = 1


@dataclass(frozen=True)
class _TargetsOperator(SequenceOperator):
    key: str
    loss_mask: str | None = None  # By default, the mask of `key`, if it has one.
    applies_mask: bool = field(default=True, compare=False)

    @abstractmethod
    def _compute_targets(
        self, inputs: Array, segmentation: Column
    ) -> tuple[Column, Column, Column]:
        """Returns `inputs_segmentation`, `targets` and `targets_segmentation`."""

    def apply(self, table: Table, context: BlockContext) -> Table:
        segmentation_key, position_key = f"{self.key}_segmentation", f"{self.key}_position"
        if segmentation_key not in table.get_fields(self.key):
            raise RowError(
                0, f"there is no field {segmentation_key!r}. Write pack({self.key!r}, n) first"
            )
        fields = table.get_fields(self.key, segmentation_key, position_key)
        inputs = as_dense(fields.pop(self.key), self.key)
        segmentation, position = fields.pop(segmentation_key), fields.pop(position_key)
        inputs_segmentation, targets, targets_segmentation = self._compute_targets(
            inputs, segmentation
        )
        outputs = {
            "inputs": inputs,
            "inputs_segmentation": inputs_segmentation,
            "inputs_position": position,
            "targets": targets,
            "targets_segmentation": targets_segmentation,
            "targets_position": copy_column(position),
        }
        if (mask_name := self._find_mask(fields)) is not None:
            outputs |= self._apply_mask(
                fields.pop(mask_name), mask_name, inputs, targets_segmentation
            )
        for name in outputs.keys() & fields.keys():
            raise RowError(0, f"rows already have a field {name!r}. Rename it with rekey")
        return table.with_data({**outputs, **fields})

    def _find_mask(self, fields: dict[str, Column]) -> str | None:
        if not self.applies_mask:
            return None
        if self.loss_mask is not None:
            if self.loss_mask not in fields:
                raise RowError(0, f"there is no field {self.loss_mask!r}. List it in companions")
            return self.loss_mask
        name = next(iter(loss_masks.find_masks(fields, [self.key], self.lineage)), None)
        if name is None and self.lineage.expects_mask(self.key):
            raise RowError(
                0,
                f"the loss mask that tokenize(completion=) made for {self.key!r} was dropped. Keep "
                f"it in select, rekey and map, or give {self.name} loss_mask=False to train on "
                "the prompts too",
            )
        return name

    def _apply_mask(
        self, column: Column, name: str, inputs: Array, targets_segmentation: Column
    ) -> dict[str, Column]:
        """Returns the masked `targets_segmentation`, and `targets_weights` for a float mask."""
        tokens = {self.key: Ragged.from_dense(inputs)}
        values = loss_masks.read_masks({name: column}, {name: self.key}, tokens)[name].values
        if values.ndim != 1:
            raise RowError(0, f"the loss mask {name!r} has {values.ndim} dimensions, not one")
        mask = values.reshape(inputs.shape)
        has_weights = is_float(mask.dtype)
        if mask.dtype != bool:
            is_invalid = ~np.isfinite(mask) if has_weights else (mask < 0) | (mask > 1)
            for row, index in np.argwhere(is_invalid)[:1]:
                raise RowError(
                    row,
                    f"the loss mask {name!r} holds {mask[row, index]}. A mask of integers must "
                    "hold 0 and 1, and weights must be finite floats",
                )
        mask = _shift_left(mask)
        segmentation = as_dense(targets_segmentation, "") * (mask != 0)
        if not has_weights:
            return {"targets_segmentation": segmentation}
        weights = np.where(segmentation != 0, mask, 0).astype(np.float32)
        return {"targets_segmentation": segmentation, "targets_weights": weights}


@dataclass(frozen=True)
class NextToken(_TargetsOperator):
    """The target of each token is the next token of its segment."""

    name = "next_token"
    stored_names = ("key", "loss_mask")

    def _compute_targets(
        self, inputs: Array, segmentation: Column
    ) -> tuple[Column, Column, Column]:
        if (derived := derive_targets(segmentation, inputs)) is not None:
            return segmentation, *derived
        # A function has rewritten the rows, and may have changed the segments too.
        ids = as_dense(segmentation, f"{self.key}_segmentation")
        has_target = (_shift_left(ids) == ids) & (ids != 0)
        return segmentation, _shift_left(inputs) * has_target, ids * has_target


@dataclass(frozen=True)
class MlperfTargets(_TargetsOperator):
    """The target of each token is the next token of its row, and `eos_id` for the last one."""

    name = "mlperf_targets"
    stored_names = ("key", "loss_mask", "eos_id")
    eos_id: int | None = None  # `bind` replaces None.

    def bind(self, upstream: Upstream) -> Self:
        bound = super().bind(upstream)
        if self.eos_id is not None:
            return bound
        ids = {tokenize.find_eos_id() for tokenize in bound.lineage.get_tokenizers(self.key)}
        if None in ids or len(ids) > 1:
            raise PipelineError(
                f"mlperf_targets needs one EOS id for {self.key!r}, but its tokenizers give "
                f"{sorted(ids, key=str)}. Give the id itself, as in eos_id=1."
            )
        return replace(bound, eos_id=ids.pop() if ids else _MLPERF_EOS_ID)

    def _compute_targets(
        self, inputs: Array, segmentation: Column
    ) -> tuple[Column, Column, Column]:
        ids, targets = as_dense(segmentation, f"{self.key}_segmentation"), _shift_left(inputs)
        targets[:, -1] = self.eos_id
        # Segment id 0 identifies padding, so a real token that equals the pad id still counts.
        targets_segmentation = ids * ((targets != self.eos_id) & (_shift_left(ids) != 0))
        return targets_segmentation, targets, targets_segmentation.copy()


def _shift_left(array: Array) -> Array:
    shifted = np.zeros_like(array)
    shifted[:, :-1] = array[:, 1:]
    return shifted
