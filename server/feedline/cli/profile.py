"""feedline profile"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from feedline.cli import options, output
from feedline.cli.cost_model import measure_step_cost
from feedline.cli.session import CommandSession, get_only_name, load_catalog

# The default autoscaling target of the Helm chart.
_TARGET_UTILIZATION = 0.7


@click.command(context_settings={"show_default": True})
@options.add_pipeline_options
@click.option(
    "--step-time",
    type=options.parse_seconds,
    metavar="SECONDS",
    help="The trainer's step time, to compute the cores that it needs.",
)
@click.option(
    "--seconds",
    type=options.parse_seconds,
    default="20",  # Half of it must outlast the tokenizer's switch to its compiled encoder.
    metavar="SECONDS",
    help="The compute time to sample. The first half is a warm-up.",
)
@options.json_option
def profile(
    pipelines: Path,
    name: str | None,
    args: dict[str, Any],
    batch_size: options.BatchSize,
    step_time: float | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure what a step of the pipeline NAME costs, by operator.

    It computes a sample of blocks on an embedded worker with one process. Run it on an idle
    machine with the workers' hardware and their latency to the data.

    \b
    feedline profile pipelines.py train --batch-size 256 --step-time 0.5
    """
    with load_catalog(pipelines) as catalog, output.show_progress() as report_progress:
        report_progress("Opening the pipeline")
        name = name or get_only_name(catalog)
        with CommandSession(catalog, name, args, batch_size, processes=1) as session:
            cost, block_count = measure_step_cost(session, seconds, report_progress)
    operators = sorted(filter(cost.seconds.get, cost.seconds), key=lambda op: -cost.seconds[op])
    total_seconds = sum(cost.seconds.values())
    report = {
        "blocks_measured": block_count,
        "rows_per_step": cost.row_count,
        "bytes_per_step": cost.byte_count,
        "core_seconds_per_step": total_seconds,
        "operators": {operator: cost.seconds[operator] for operator in operators},
        "bottleneck": operators[0],
        "step_time": step_time,
        "cores": None if step_time is None else total_seconds / step_time,
    }
    output.print_report(report, as_json, _format_report)


def _format_report(report: output.Report) -> Iterator[str]:
    total_seconds, step_bytes = report["core_seconds_per_step"], report["bytes_per_step"]
    rows = [
        (operator, f"{1000 * seconds:9.3f}", f"{seconds / total_seconds:5.0%}")
        for operator, seconds in [*report["operators"].items(), ("total", total_seconds)]
    ]
    yield from output.format_table([("OPERATOR", "MS A STEP", "SHARE"), *rows])
    yield ""
    yield f"The bottleneck is {report['bottleneck']}, over {report['blocks_measured']} blocks."
    yield (
        f"A step is {report['rows_per_step']:,.0f} rows, and {output.format_size(step_bytes)} on "
        "the wire."
    )
    yield f"One core makes {1 / total_seconds:,.2f} steps a second."
    if step_time := report["step_time"]:
        core_count = math.ceil(report["cores"] / _TARGET_UTILIZATION)
        yield (
            f"A step every {step_time:g} s keeps {report['cores']:,.2f} cores busy, and sends "
            f"{output.format_size(step_bytes / step_time)} a second. Give it {core_count:,}, to be "
            f"{_TARGET_UTILIZATION:.0%} busy at most."
        )
    else:
        yield "Give --step-time for the cores that a trainer needs."
