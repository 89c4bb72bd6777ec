"""The entry point of the feedline command."""

import os
import sys
from typing import Any

import click

from feedline.cli import output
from feedline.cli.check import check
from feedline.cli.demo import demo
from feedline.cli.inspect import inspect
from feedline.cli.profile import profile
from feedline.cli.serve import serve
from feedline.cli.top import top
from feedline.common.environment import PIPELINE_ENVIRONMENT
from feedline.protocol.errors import FeedlineError


class _CommandGroup(click.Group):
    """Reports Feedline and OS errors as messages instead of tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click exits silently on this error.
            raise
        except (FeedlineError, OSError) as error:
            raise click.ClickException(output.sanitize_lines(str(error))) from error


@click.group(cls=_CommandGroup, commands=[serve, check, profile, top, inspect, demo])
@click.version_option(package_name="feedline")
def feedline() -> None:
    """Feedline: a data-loading service for JAX training."""


def main() -> None:
    """Runs the command line, after re-executing the process in the pipeline environment."""
    # Commands import the user's module and compute blocks, and must get the same values as a
    # compute process does.
    if any(os.environ.get(name) != value for name, value in PIPELINE_ENVIRONMENT.items()):
        environment = {**os.environ, **PIPELINE_ENVIRONMENT}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    feedline(prog_name="feedline", max_content_width=100)
