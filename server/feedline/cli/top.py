"""feedline top"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import click

from feedline.cli import options, output
from feedline.cli.session import convert_usage_errors
from feedline.cluster.rpc_errors import describe_rpc_error
from feedline.cluster.worker_pool import WorkerPool
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import WorkerError

_STATUS_TIMEOUT_SECONDS = 5
# The fractions of time from which a trainer counts as waiting, and a worker as fully busy.
_WAITING_THRESHOLD, _BUSY_THRESHOLD = 0.05, 0.85
_MAX_LISTED_ERRORS, _MAX_LISTED_OPERATORS, _MAX_ARGS_LENGTH = 4, 4, 40


class StatusSample(NamedTuple):
    """The results of one Status RPC to every worker, by address, and their monotonic time."""

    time: float
    replies: dict[str, pb.StatusReply]
    errors: dict[str, str]


@click.command(context_settings={"show_default": True})
@click.argument("workers", nargs=-1, required=True)
@click.option(
    "--interval",
    type=options.parse_seconds,
    default="2",
    metavar="SECONDS",
    help="Time between updates.",
)
@click.option("--once", is_flag=True, help="Print one report, and exit.")
@options.json_option
def top(workers: tuple[str, ...], interval: float, once: bool, as_json: bool) -> None:
    """Monitor the WORKERS and their jobs, and report whether trainers are waiting.

    Each is a host:port, and a name with many addresses means all of them. Credentials come from
    FEEDLINE_TLS_CA, FEEDLINE_TOKEN_FILE and the other variables that a Loader reads.

    \b
    feedline top loaders.ml.svc:7070
    """
    with convert_usage_errors():
        worker_pool = WorkerPool(workers, pb.Job())
    with closing(worker_pool):
        reports = _poll_reports(worker_pool, interval)
        if not (once or as_json) and output.is_interactive(sys.stdout):
            output.show_live_reports(reports, _format_report)
        else:
            for report in islice(reports, 1 if once else None):
                output.print_report(report, as_json, _format_report)


def _poll_reports(worker_pool: WorkerPool, interval: float) -> Iterator[output.Report]:
    previous = _sample_status(worker_pool)
    if not previous.replies:
        errors = islice(previous.errors.items(), _MAX_LISTED_ERRORS)
        description = "; ".join(f"{address}: {error}" for address, error in errors)
        raise WorkerError(
            f"No worker answered. {description or worker_pool.describe_unavailable()}. Check that "
            "`feedline serve` runs there, and check FEEDLINE_TLS_CA and FEEDLINE_TOKEN_FILE."
        )
    while True:
        time.sleep(interval)
        current = _sample_status(worker_pool)
        yield _build_report(previous, current)
        previous = current


def _sample_status(worker_pool: WorkerPool) -> StatusSample:
    worker_pool.resolve_addresses()
    request = pb.StatusRequest()
    calls = {
        worker.address: worker.stub.Status.future(request, timeout=_STATUS_TIMEOUT_SECONDS)
        for worker in worker_pool.workers
    }
    sample = StatusSample(time.monotonic(), {}, {})
    for address, call in calls.items():
        if call.exception() is None:
            sample.replies[address] = call.result()
        else:
            sample.errors[address] = describe_rpc_error(call)
    return sample


def _build_report(previous: StatusSample, current: StatusSample) -> output.Report:
    seconds = current.time - previous.time
    workers: list[dict[str, Any]] = []
    cores_by_operator: dict[str, float] = defaultdict(float)
    for address, reply in current.replies.items():
        # A worker that has just joined or restarted is its own baseline, so its rates are 0.
        baseline = previous.replies.get(address, reply)
        if reply.front_cpu_seconds < baseline.front_cpu_seconds:
            baseline = reply
        metrics = reply.metrics
        rates = {name: (metrics[name] - baseline.metrics[name]) / seconds for name in metrics}
        for operator, total in reply.operator_seconds.items():
            if operator_seconds := total - baseline.operator_seconds.get(operator, 0):
                cores_by_operator[operator] += operator_seconds / seconds
        workers.append(
            {
                "address": address,
                "processes": int(metrics["processes"]),
                "busy": min(rates["busy_seconds_total"] / metrics["processes"], 1),
                "bytes_per_second": rates["sent_bytes_total"],
                "backlog": int(metrics["wanted_blocks"]),
                "store": metrics["store_in_use_bytes"] / max(metrics["store_limit_bytes"], 1),
            }
        )
    report: output.Report = {
        "jobs": _summarize_jobs(current),
        "workers": workers,
        "lost": current.errors,
        "cores_by_operator": dict(sorted(cores_by_operator.items(), key=lambda item: -item[1])),
    }
    is_waiting = any(job["waiting"] >= _WAITING_THRESHOLD for job in report["jobs"])
    return {"trainers_waiting": is_waiting, "verdict": _diagnose_waiting(report), **report}


def _summarize_jobs(sample: StatusSample) -> list[dict[str, Any]]:
    loaders = [loader for reply in sample.replies.values() for loader in reply.loaders]
    # A loader that has just switched workers is listed by both. Its highest step is the latest.
    loaders.sort(key=lambda loader: loader.step)
    hosts_by_job: dict[tuple[str, str, str], list[pb.Progress]] = defaultdict(list)
    for host in {loader.job.loader: loader for loader in loaders}.values():
        hosts_by_job[host.job.pipeline, host.job.args, host.job.version].append(host)
    return [
        {
            "pipeline": pipeline,
            "args": args,
            "version": version,
            "hosts": len(hosts),
            "step": max(host.step for host in hosts),
            "steps_per_second": (
                sum(host.batch_count for host in hosts)
                / sum(host.interval_seconds for host in hosts)
            ),
            # All hosts wait for the slowest.
            "waiting": max(host.wait_seconds / host.interval_seconds for host in hosts),
        }
        for (pipeline, args, version), hosts in sorted(hosts_by_job.items())
    ]


def _diagnose_waiting(report: output.Report) -> str:
    workers = report["workers"]
    if not workers:
        return "No worker answers."
    if not report["jobs"]:
        return "No trainer is reading."
    job = max(report["jobs"], key=lambda job: job["waiting"])
    if job["waiting"] < _WAITING_THRESHOLD:
        return "Trainers are not waiting for data."
    busy_processes = sum(worker["busy"] * worker["processes"] for worker in workers)
    utilization = busy_processes / sum(worker["processes"] for worker in workers)
    busiest = max(workers, key=lambda worker: worker["busy"])
    slowest_operator = next(iter(report["cores_by_operator"]), "the pipeline")
    if utilization >= _BUSY_THRESHOLD:
        hint = f"The workers are fully busy. Add workers, or speed up {slowest_operator}."
    elif busiest["backlog"] and busiest["busy"] >= _BUSY_THRESHOLD:
        hint = f"They wait for {busiest['address']}. It is slow, or the data has too few blocks."
    else:
        hint = "The workers have time to spare. Look at the network and the trainer's own CPU."
    return f"Trainers of {job['pipeline']} are WAITING {job['waiting']:.0%} of the time. {hint}"


def _format_report(report: output.Report) -> Iterator[str]:
    yield from (report["verdict"], "")
    job_rows = [
        (
            job["pipeline"],
            str(job["hosts"]),
            str(job["step"]),
            f"{job['steps_per_second']:.2f}",
            f"{job['waiting']:.0%}",
            job["version"],
            output.truncate_text(job["args"], _MAX_ARGS_LENGTH),
        )
        for job in report["jobs"]
    ]
    yield from output.format_table(
        [("PIPELINE", "HOSTS", "STEP", "STEPS/S", "WAITING", "VERSION", "ARGS"), *job_rows]
    )
    operators = islice(report["cores_by_operator"].items(), _MAX_LISTED_OPERATORS)
    usage = ", ".join(f"{operator} {cores:.2f}" for operator, cores in operators)
    yield from ("", f"Cores by operator: {usage or 'none'}", "")
    yield from (f"LOST {address}: {error}" for address, error in report["lost"].items())
    worker_rows = [
        (
            worker["address"],
            str(worker["processes"]),
            f"{worker['busy']:.0%}",
            f"{output.format_size(worker['bytes_per_second'])}/s",
            str(worker["backlog"]),
            f"{worker['store']:.0%}",
        )
        for worker in report["workers"]
    ]
    yield from output.format_table(
        [("WORKER", "PROCESSES", "BUSY", "SENT", "BACKLOG", "STORE"), *worker_rows]
    )
