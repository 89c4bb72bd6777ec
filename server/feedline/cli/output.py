"""Formats and prints the commands' output. Control characters in any text are escaped.

rich is imported inside the functions that use it, so that `feedline serve` does not load it. It is
given only Text objects, in which it interprets neither markup nor emoji codes.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import click

Report = dict[str, Any]  # What --json prints.
ReportFormatter = Callable[[Report], Iterable[str]]  # Returns the lines of a report's text.
ProgressCallback = Callable[[str], None]

_PROGRESS_LOG_SECONDS = 10


def sanitize_line(text: str) -> str:
    """Returns `text` as one line, with each unprintable character replaced by its escape."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def sanitize_lines(text: str) -> str:
    """Returns `text` sanitized, with later lines indented so that none looks like a new message."""
    return "\n  ".join(map(sanitize_line, text.split("\n")))


def truncate_text(text: str, max_length: int) -> str:
    """Returns at most `max_length` characters of `text` plus "...", or all if `max_length` is 0."""
    return text if not max_length or len(text) <= max_length else f"{text[:max_length]}..."


def format_size(byte_count: float) -> str:
    """Returns `byte_count` with three significant digits and a decimal unit, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5 or unit == "GB":
            break
        byte_count /= 1000
    return f"{byte_count:.3g} {unit}"


def format_table(rows: Iterable[Sequence[str]], indent: str = "") -> list[str]:
    """Returns one line for each of `rows`, after `indent`. No cell is wrapped or truncated."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(sanitize_line(cell)) for cell in row))
    if not table.rows:
        return []
    for column in table.columns:
        column.min_width = 1  # rich omits a column of zero width, such as combining characters.
    lines = Console(width=sys.maxsize).render_lines(table, pad=False)
    return [indent + "".join(segment.text for segment in line).rstrip() for line in lines]


def print_report(report: Report, as_json: bool, format_report: ReportFormatter) -> None:
    """Prints `report` to stdout: as JSON if `as_json`, and otherwise through `format_report`."""
    click.echo(json.dumps(report) if as_json else _join_lines(format_report(report)))


def show_live_reports(reports: Iterable[Report], format_report: ReportFormatter) -> None:
    """Shows each of `reports` on the terminal in place of the last, through `format_report`.

    Lines beyond the terminal's height are omitted, so that the first ones stay visible.
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(
        console=Console(), auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as live:
        for report in reports:
            live.update(Text(_join_lines(format_report(report))), refresh=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yields a function that reports the current activity on stderr.

    A terminal shows one line that is updated in place. A log gets at most one line per 10 seconds.
    """
    from rich.console import Console
    from rich.progress import Progress, TextColumn, TimeElapsedColumn

    if not is_interactive(sys.stderr):
        yield _make_progress_logger()
        return
    with Progress(
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        # Redirection would pass what the user's code prints through rich's markup and ANSI parsers.
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task("", total=None)
        yield lambda activity: progress.update(task, description=sanitize_line(activity))


def is_interactive(stream: TextIO) -> bool:
    """Returns whether `stream` is a terminal on which rich can redraw lines."""
    from rich.console import Console

    # rich alone would also accept a pipe if FORCE_COLOR is set.
    return stream.isatty() and Console(file=stream).is_interactive


def _make_progress_logger() -> ProgressCallback:
    next_log_time = time.monotonic() + _PROGRESS_LOG_SECONDS

    def log_progress(activity: str) -> None:
        nonlocal next_log_time
        if (now := time.monotonic()) >= next_log_time:
            next_log_time = now + _PROGRESS_LOG_SECONDS
            click.echo(sanitize_line(activity), err=True)

    return log_progress


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(sanitize_line, lines))
