"""feedline check"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

from feedline.cli import options, output, row_preview
from feedline.cli.session import CommandSession, load_catalog
from feedline.client.prefetch.step_planner import get_batch_shapes
from feedline.planner.explain import explain_program
from feedline.protocol.errors import FeedlineError, PipelineError
from feedline.protocol.schema import VALID

_DEFAULT_BATCH_SIZE, _MAX_TEXT_LENGTH = 8, 100


@click.command(context_settings={"show_default": True})
@options.add_pipeline_options
@click.option("--steps", "step_count", default=1, type=click.IntRange(1), help="Batches to read.")
@click.option("--rows", "row_count", default=2, type=click.IntRange(0), help="Rows to print.")
@options.json_option
def check(
    pipelines: Path,
    name: str | None,
    args: dict[str, Any],
    batch_size: options.BatchSize,
    step_count: int,
    row_count: int,
    as_json: bool,
) -> None:
    """Validate the pipeline NAME in the file PIPELINES, or all of them.

    It opens each on an embedded worker, which tests that it is deterministic, and reads its first
    batch. It prints the schema, plan, fingerprint and a few rows. The exit status is 1 if any
    pipeline fails.

    \b
    feedline check pipelines.py train --args '{"seed": 1}'
    """
    reports: dict[str, output.Report] = {}
    with load_catalog(pipelines) as catalog, output.show_progress() as report_progress:
        for pipeline_name in [name] if name else catalog.functions:
            report_progress(f"Opening {pipeline_name}")
            try:
                with CommandSession(
                    catalog, pipeline_name, args, batch_size, default_batch_size=_DEFAULT_BATCH_SIZE
                ) as session:
                    reports[pipeline_name] = {
                        "ok": True,
                        **_describe_pipeline(session),
                        **_read_batches(session, step_count, row_count, report_progress),
                    }
            except (FeedlineError, TimeoutError) as error:
                reports[pipeline_name] = {"ok": False, "error": str(error)}
    output.print_report(reports, as_json, _format_reports)
    if failed_names := [name for name, report in reports.items() if not report["ok"]]:
        raise click.ClickException(f"{', '.join(failed_names)} failed the check.")


def _describe_pipeline(session: CommandSession) -> output.Report:
    plan = session.plan
    return {
        "version": plan.identity.version,
        "fingerprint": msgspec.to_builtins(plan.identity),
        "schema": {field.name: field.describe() for field in plan.schema},
        "batch_shapes": get_batch_shapes(plan, None) if session.batch_size is None else [],
        "plan": explain_program(session.program).split("\n"),
    }


def _read_batches(
    session: CommandSession,
    step_count: int,
    row_count: int,
    report_progress: output.ProgressCallback,
) -> output.Report:
    previews: list[dict[str, Any]] = []
    with session.open_loader() as loader:
        for batch in itertools.islice(loader, step_count):
            report_progress(f"Read {loader.step} of {step_count} batches")
            previews += [
                row_preview.preview_row(batch, session.plan.schema, row_index, _MAX_TEXT_LENGTH)
                for row_index in np.flatnonzero(batch[VALID])[: row_count - len(previews)]
            ]
        if not loader.step:
            raise PipelineError("The pipeline yields no rows. Check its source and its filters.")
        return {"steps": loader.step, "dropped": loader.stats().dropped, "rows": previews}


def _format_reports(reports: dict[str, output.Report]) -> Iterator[str]:
    for name, report in reports.items():
        if not report["ok"]:
            yield f"{name}: FAILED"
            yield from (f"  {line}" for line in report["error"].split("\n"))
            continue
        yield f"{name}: ok, version {report['version']}"
        yield "  Schema"
        yield from output.format_table(report["schema"].items(), "    ")
        if shapes := report["batch_shapes"]:
            labels = (f"{size} x {width}" if width else f"{size} rows" for size, width in shapes)
            yield f"    in batches of {', '.join(labels)}"
        yield "  Plan"
        yield from (f"    {line}" for line in report["plan"])
        yield "  Fingerprint"
        for label, digests in report["fingerprint"]["sources"].items():
            yield f"    {label or 'source'}: {', '.join(_format_items(digests))}"
        yield from (f"    {item}" for item in _format_items(report["fingerprint"]["libraries"]))
        for reason, count in report["dropped"].items():
            yield f"  Dropped so far: {count} by {reason}"
        for row_index, preview in enumerate(report["rows"]):
            yield f"  Row {row_index}"
            yield from row_preview.format_preview(preview)


def _format_items(mapping: Mapping[str, Any]) -> list[str]:
    return [f"{key} {value}" for key, value in mapping.items()]
