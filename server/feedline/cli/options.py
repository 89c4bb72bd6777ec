"""The options that several commands share. A parser raises ValueError, which click reports."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

BatchSize = int | Literal["none"] | None  # None if the option was omitted.

_MAX_SECONDS = 1e6

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def add_pipeline_options[F: Callable[..., Any]](command: F) -> F:
    """Returns `command` with the arguments PIPELINES and NAME, --args and --batch-size."""
    decorators = [
        click.argument("pipelines", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
        click.argument("name", required=False),
        click.option(
            "--args",
            type=_parse_json_object,
            default="{}",
            metavar="JSON",
            help="The Loader's args.",
        ),
        click.option(
            "--batch-size",
            type=_parse_batch_size,
            metavar="N|none",
            help="The Loader's batch_size. Not needed if the pipeline ends in batch or bucket.",
        ),
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def parse_seconds(text: str) -> float:
    """Returns `text` as a positive duration. Unlike click.FloatRange, it rejects nan."""
    with suppress(ValueError):
        if 0 < float(text) < _MAX_SECONDS:
            return float(text)
    raise ValueError(f"{text!r} is not a positive number of seconds, such as 0.5")


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(
            f"""{text!r} is not a JSON object like '{{"seed": 1}}': {error}"""
        ) from None


def _parse_batch_size(text: str) -> BatchSize:
    if text.lower() == "none":
        return "none"
    if not (text.isdecimal() and int(text)):
        raise ValueError(f"{text!r} is neither a positive integer nor none")
    return int(text)
