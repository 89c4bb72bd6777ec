"""Finds the loss mask of a token field, so that operators move the two together."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from feedline.core.interfaces import Requirements
from feedline.core.table import MISSING, Column, RowError, as_ragged
from feedline.operators.lineage import Lineage
from feedline.protocol.columns import Array, Ragged

LOSS_MASK = "loss_mask"


def get_qualified_name(key: str) -> str:
    """Returns the name of a mask that belongs to field `key` and to no other."""
    return f"{key}_{LOSS_MASK}"


def is_mask_name(name: object) -> bool:
    """Returns whether a field called `name` is a loss mask."""
    return isinstance(name, str) and (name == LOSS_MASK or name.endswith(f"_{LOSS_MASK}"))


def find_masks(names: Collection[str], keys: Collection[str], lineage: Lineage) -> dict[str, str]:
    """Maps each mask among the field `names` to its token field in `keys`, using `lineage`."""
    keys = [key for key in keys if not is_mask_name(key)]
    owners: dict[str, str] = {}
    for key in keys:
        for name in (get_qualified_name(key), lineage.mask_names.get(key)):
            if name is not None and name in names:
                owners.setdefault(name, key)
                break
    if LOSS_MASK in names and LOSS_MASK not in owners:
        is_owned = LOSS_MASK in lineage.mask_names.values()
        for key in keys:
            may_be_copy = lineage.has_function and key not in lineage.tokenizers
            if key not in owners.values() and (may_be_copy or not is_owned):
                return owners | {LOSS_MASK: key}
    return owners


def list_mask_names(keys: Collection[str]) -> frozenset[str]:
    """Returns the names that make a field the mask of one of `keys`."""
    return frozenset([LOSS_MASK, *map(get_qualified_name, keys)])


def add_mask_requirements(
    requirements: Requirements, keys: Collection[str], lineage: Lineage
) -> Requirements:
    """Returns `requirements` plus the masks of `keys`: those in `lineage`, and stored ones."""
    known_masks = find_masks({*lineage.mask_names.values(), *lineage.selected_names}, keys, lineage)
    fields = requirements.fields and requirements.fields.union(known_masks)
    return replace(requirements, fields=fields, optional_fields=list_mask_names(keys))


def _read_mask(column: Column, name: str, lengths: Array) -> Ragged:
    """Returns the mask `column`, called `name`. A row without one gets `lengths[row]` ones."""
    if isinstance(column, list) and any(value is MISSING for value in column):
        pairs = zip(column, lengths.tolist(), strict=True)
        column = [np.ones(length, bool) if value is MISSING else value for value, length in pairs]
    return as_ragged(column, name)


def read_masks(
    fields: Mapping[str, Column], owners: Mapping[str, str], tokens: Mapping[str, Ragged]
) -> dict[str, Ragged]:
    """Returns the masks in `fields` that `owners` maps to a field of `tokens`.

    Raises:
        RowError: A mask does not have one value for each token.
    """
    masks = {}
    for name, key in owners.items():
        lengths = tokens[key].lengths
        masks[name] = mask = _read_mask(fields[name], name, lengths)
        for row in np.flatnonzero(mask.lengths != lengths)[:1]:
            raise RowError(
                row,
                f"the loss mask {name!r} has {mask.lengths[row]} values for the {lengths[row]} "
                f"tokens of {key!r}. Give it one value for each token. If it is the mask of "
                f"another field, rename it to {get_qualified_name('FIELD')!r} with rekey",
            )
    return masks


def read_aligned_masks(
    fields: Mapping[str, Column], tokens: Mapping[str, Ragged], lineage: Lineage
) -> tuple[dict[str, str], dict[str, Ragged]]:
    """Returns the masks in `fields` that have one value for each token of a field of `tokens`.

    The results map each mask's name to its token field, found using `lineage`, and to its values.
    Other masks are ignored, which is correct for operators that keep all fields.
    """
    owners: dict[str, str] = {}
    masks: dict[str, Ragged] = {}
    known_masks = find_masks(
        fields.keys() - {LOSS_MASK} | {*lineage.mask_names.values()}, tokens, lineage
    )
    for key in tokens:
        for name in find_masks(fields, [key], lineage).keys() - masks.keys():
            if known_masks.get(name, key) != key:
                continue
            try:
                masks |= read_masks(fields, {name: key}, tokens)
            except RowError:
                continue
            owners[name] = key
    return owners, masks
