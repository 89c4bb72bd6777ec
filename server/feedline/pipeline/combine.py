"""The functions that make one pipeline of several named ones."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any, Literal

import numpy as np

from feedline.common.validation import (
    validate_choice,
    validate_field_name,
    validate_field_names,
    validate_integer,
    validate_number,
    validate_optional_count,
)
from feedline.operators.fields import SourceId
from feedline.ordering import mixture
from feedline.ordering.nodes import Mix
from feedline.pipeline.pipeline import Pipeline, get_orders
from feedline.planner import pushdown
from feedline.planner.composite_sources import Sample, is_random_access
from feedline.planner.seeds import validate_seed
from feedline.protocol.errors import PipelineError

Weights = Mapping[str, float]


def mix(
    inputs: Mapping[str, Pipeline],
    weights: Weights | Mapping[int, Weights] | Mapping[str, Weights],
    *,
    when_exhausted: Literal["continue", "stop"] | None = None,
    restart_schedule: bool = False,
    into: str | None = "source_id",
) -> Pipeline:
    """Interleaves pipelines so that each has its share of the rows, over any prefix.

    Args:
        inputs: The pipelines by name.
        weights: A weight for each name. Or a schedule from a row number, which may be a string as
            in JSON, to the weights that hold from that row on.
        when_exhausted: When an input runs out, the others "continue" with their weights, which is
            the default, or the mixture comes to a "stop". An endless `repeat` after a mixture of
            finite inputs requires this argument.
        restart_schedule: Whether each epoch of a later `repeat` starts the schedule at row 0.
            By default the schedule counts rows across epochs.
        into: The field that gets the index of each row's input in `inputs`, or None for no field.

    Raises:
        ValueError: A weight is missing or invalid, or the schedule does not start at row 0.
    """
    names = _validate_input_names("mix", inputs)
    if when_exhausted is not None:
        validate_choice("when_exhausted", when_exhausted, ("continue", "stop"))
    schedule = tuple((row, _scale_weights(stage, names)) for row, stage in _parse_schedule(weights))
    orders = pushdown.unify_batching(get_orders("mix", inputs.values()))
    if into is not None:
        validate_field_name("into", into)
        orders = tuple(
            pushdown.push_to_rows(order, SourceId(into, index))
            for index, order in enumerate(orders)
        )
    return Pipeline(Mix(names, schedule, when_exhausted, bool(restart_schedule), inputs=orders))


def _parse_schedule(weights: Any) -> list[tuple[int, Weights]]:
    """Returns the first row and the weights of each stage, in ascending order."""
    values = weights.values() if isinstance(weights, Mapping) else ()
    if not any(isinstance(value, Mapping) for value in values):
        return [(0, weights)]
    stages: dict[int, Weights] = {}
    for key, stage in weights.items():
        row = int(key) if isinstance(key, str) and key.isdecimal() else key
        row = validate_integer("A row in the schedule of weights", row, 0)
        if row in stages:
            raise ValueError(f"The schedule of weights has row {row} twice. Remove one.")
        stages[row] = stage
    if min(stages) != 0:
        raise ValueError(f"A schedule of weights must start at row 0, not at row {min(stages)}.")
    return sorted(stages.items())


def sample(
    inputs: Mapping[str, Pipeline],
    *,
    fractions: Mapping[str, float] | None = None,
    caps: Mapping[str, int] | None = None,
    total: int | None = None,
    seed: int | None = None,
) -> Pipeline:
    """Draws part of each input, afresh in each epoch and without replacement, and shuffles it all.

    Args:
        inputs: The pipelines by name. Each must allow random access.
        fractions: The fraction of its own rows that an input gives, rounded up. The default is 1.
        caps: The maximum number of rows that an input gives.
        total: The maximum number of rows in all. Above it, all inputs shrink in proportion.
        seed: Fixes the draws and the order.

    Raises:
        PipelineError: An input does not allow random access.
        ValueError: A fraction or a cap is invalid, or names no input.
    """
    names, orders = _validate_input_names("sample", inputs), get_orders("sample", inputs.values())
    fractions, caps = (
        _validate_keys("fractions", fractions or {}, names),
        _validate_keys("caps", caps or {}, names),
    )
    for name, order in zip(names, orders, strict=True):
        if not is_random_access(order):
            raise PipelineError(
                f"sample cannot draw rows of {name!r} at random. Its inputs must be sources such "
                "as from_items, with no filter, batch or on_error='skip'. For files, use mix, or "
                "shuffle and take."
            )
        validate_number(f"The fraction of {name!r}", fractions.get(name, 1))
        if not 0 <= fractions.get(name, 1) <= 1:
            raise ValueError(f"The fraction of {name!r} is {fractions[name]}, not from 0 to 1.")
    source = Sample(
        names,
        tuple(orders),
        tuple(_to_decimal_fraction(fractions.get(name, 1)) for name in names),
        tuple(
            validate_integer(f"The cap of {name!r}", caps[name], 0) if name in caps else None
            for name in names
        ),
        validate_optional_count("total", total),
        int(seed := validate_seed(seed)),
    )
    return Pipeline(pushdown.make_scan(source)).shuffle(seed=seed)


def _to_decimal_fraction(share: float) -> Fraction:
    """Returns `share` as it was written, so that 0.07 of 100 is 7 although the float is larger."""
    value = float(str(share)) if isinstance(share, np.floating) else share
    return Fraction(value).limit_denominator(10**12)


def _validate_input_names(argument_name: str, inputs: Mapping[str, Pipeline]) -> tuple[str, ...]:
    if not isinstance(inputs, Mapping) or not inputs:
        raise TypeError(f"{argument_name} takes a dict from name to pipeline, not {inputs!r}.")
    return validate_field_names(f"The keys of {argument_name}'s inputs", inputs)


def _validate_keys(
    argument_name: str, values: Mapping[str, Any], names: tuple[str, ...]
) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"{argument_name} must be a dict with keys from {list(names)}, not {values!r}."
        )
    for name in values.keys() - set(names):
        raise ValueError(f"{argument_name} names {name!r}, but the inputs are {list(names)}.")
    return values


def _scale_weights(weights: Weights, names: tuple[str, ...]) -> tuple[int, ...]:
    for name in names:
        weight = _validate_keys("weights", weights, names).get(name)
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"The weight of {name!r} is {weight!r}, not a number from 0 up.")
    exact = [Fraction(float(weights[name])) for name in names]
    if not any(exact):
        raise ValueError(f"The weights are all 0: {dict(weights)}. Give one input a share.")
    return tuple(math.ceil(weight * mixture.SCALE / sum(exact)) for weight in exact)
