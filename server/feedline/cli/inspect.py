"""feedline inspect"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click
import numpy as np

from feedline.cli import contact_sheet, options, output, row_preview
from feedline.cli.provenance import ProvenanceReporter
from feedline.cli.session import TIMEOUT_SECONDS, CommandSession, get_only_name, load_catalog
from feedline.client import Loader
from feedline.client.prefetch.manifest_fetcher import ManifestFetcher
from feedline.client.prefetch.step_planner import StepPlanner
from feedline.client.state import restore_state
from feedline.cluster.rpc_group import RpcGroup
from feedline.ordering.plan import CHANGES
from feedline.protocol.errors import StateError
from feedline.storage.scratch_cache import ScratchCache

_STEPS_PER_PROGRESS_UPDATE, _MAX_LISTED_RECORDS = 64, 4


@click.command(context_settings={"show_default": True})
@options.add_pipeline_options
@click.option(
    "--state",
    "state_file",
    type=click.File("rb"),
    show_default="the start",
    help="A JSON file with a value of get_state(), from the step or before it.",
)
@click.option(
    "--step",
    type=click.IntRange(0),
    show_default="the state's",
    help="The value of loader.step before the batch was taken. The first is 0.",
)
@click.option(
    "--row",
    "row_indices",
    type=click.IntRange(0),
    multiple=True,
    show_default="all",
    help="A row of the logical batch. It may be repeated.",
)
@click.option(
    "--allow", type=click.Choice(CHANGES), multiple=True, help="The run's allow for set_state."
)
@click.option(
    "--workers",
    multiple=True,
    metavar="HOST:PORT",
    help="Let these workers compute the steps up to it, instead of this machine.",
)
@click.option(
    "--tokenizer", show_default="the pipeline's", help="The tokenizer to decode tokens with."
)
@click.option(
    "--characters",
    "max_text_length",
    default=200,
    type=click.IntRange(0),
    help="The length at which texts are truncated; 0 for no limit.",
)
@click.option(
    "--sheet",
    "sheet_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the rows' images to this PNG file, as a contact sheet.",
)
@options.json_option
def inspect(
    pipelines: Path,
    name: str | None,
    args: dict[str, Any],
    batch_size: options.BatchSize,
    state_file: BinaryIO | None,
    step: int | None,
    row_indices: tuple[int, ...],
    allow: tuple[str, ...],
    workers: tuple[str, ...],
    tokenizer: str | None,
    max_text_length: int,
    sheet_path: Path | None,
    as_json: bool,
) -> None:
    """Show the source, file, record and text behind each row and segment of a step.

    Give the pipeline NAME, and the args and batch size that the run had. No stream is changed.

    \b
    feedline inspect pipelines.py train --batch-size 256 --state state.json --step 41230
    """
    state: Any = None if state_file is None else _load_state(state_file)
    with (
        load_catalog(pipelines) as catalog,
        output.show_progress() as report_progress,
        tempfile.TemporaryDirectory(prefix="feedline-") as scratch_directory,
    ):
        report_progress("Opening the pipeline")
        name = name or get_only_name(catalog)
        with CommandSession(catalog, name, args, batch_size, workers=workers) as session:
            scratch = ScratchCache(Path(scratch_directory))
            reporter = ProvenanceReporter(session, scratch, tokenizer, max_text_length)
            with session.open_loader() as loader:
                if state_file is not None:
                    loader.set_state(state, allow=allow)
                step = loader.step if step is None else step
                step_state, batch = _read_step(loader, step, report_progress)
            provenance = _trace_rows(session, step_state, reporter, row_indices, report_progress)
    schema = session.plan.schema
    images = contact_sheet.list_images(batch, schema, list(provenance))
    if sheet_path is not None:
        contact_sheet.write_contact_sheet(images, sheet_path)
    rows = [
        {
            "row": row_index,
            **description,
            "fields": row_preview.preview_row(batch, schema, row_index, max_text_length),
        }
        for row_index, description in provenance.items()
    ]
    report = {"step": step, "version": session.version, "rows": rows}
    output.print_report(report, as_json, _format_report)
    if images:
        note = f"Wrote {sheet_path}." if sheet_path else "Add --sheet FILE.png to see the images."
        click.echo(output.sanitize_line(note), err=True)


def _load_state(file: BinaryIO) -> Any:
    try:
        return json.load(file)
    except (ValueError, RecursionError) as error:
        raise StateError(
            f"{file.name} is not JSON: {error}. Write it with json.dump(loader.get_state(), file)."
        ) from None


def _read_step(
    loader: Loader, step: int, report_progress: output.ProgressCallback
) -> tuple[dict[str, Any], Any]:
    """Advances `loader` to `step`, and returns the state before that step and its batch."""
    if step < loader.step:
        raise click.UsageError(
            f"--step is {step}, but the state is at step {loader.step}. Give an earlier state."
        )
    while (current_step := loader.step) < step:
        report_progress(f"At step {current_step}, skipping to {step}")
        loader.skip(min(step - current_step, _STEPS_PER_PROGRESS_UPDATE))
        if loader.step == current_step:  # The stream has ended.
            break
    report_progress(f"Reading step {step}")
    state = loader.get_state()
    if (batch := next(loader, None)) is None:
        raise click.UsageError(f"There is no step {step}: the stream has {loader.step} steps.")
    return state, batch


def _trace_rows(
    session: CommandSession,
    state: dict[str, Any],
    reporter: ProvenanceReporter,
    row_indices: tuple[int, ...],
    report_progress: output.ProgressCallback,
) -> dict[int, dict[str, Any]]:
    """Returns the provenance of `row_indices`, or of all rows, in the step that follows `state`."""
    _, cursor = restore_state(session.plan, state, ())
    manifests = ManifestFetcher(session.worker_pool, RpcGroup())
    planner = StepPlanner(session.batching, cursor, manifests, TIMEOUT_SECONDS)
    refs = planner.plan_next_step(may_wait=True).refs
    if row_indices and max(row_indices) >= len(refs):
        raise click.UsageError(
            f"--row is {max(row_indices)}, but the rows are 0 to {len(refs) - 1}."
        )
    requested = np.unique(row_indices) if row_indices else np.arange(len(refs))
    provenance: dict[int, dict[str, Any]] = {}
    for block, block_rows, indices in planner.block_index.group_by_block(refs[requested]):
        report_progress(f"Traced {len(provenance)} of {len(requested)} rows")
        descriptions = reporter.describe_rows(block, block_rows)
        provenance.update(zip(requested[indices].tolist(), descriptions, strict=True))
    return dict(sorted(provenance.items()))


def _format_report(report: output.Report) -> Iterator[str]:
    yield f"Step {report['step']} of version {report['version']}"
    for row in report["rows"]:
        yield f"Row {row['row']}: source {row['source']}, epoch {row['epoch']}"
        for part in row["parts"]:
            location = _format_records(part["records"])
            if "field" not in part:
                yield f"  {location}"
                continue
            segment = "" if part["segment"] is None else f"segment {part['segment']}, "
            yield f"  {segment}{part['field']}[{part['start']}:{part['stop']}]: {location}"
            yield f"    {row_preview.format_value(part['text'])}"
        if not any("field" in part for part in row["parts"]):
            yield from row_preview.format_preview(row["fields"])


def _format_records(records: list[str]) -> str:
    prefix = f"among {len(records)} records: " if len(records) > 1 else ""
    suffix = "; ..." if len(records) > _MAX_LISTED_RECORDS else ""
    return f"{prefix}{'; '.join(records[:_MAX_LISTED_RECORDS])}{suffix}"
